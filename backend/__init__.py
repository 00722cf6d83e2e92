"""Code generation: GPU code through Triton, CPU code through LLVM, host programs, and packages."""
