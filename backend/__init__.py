"""Code generation: GPU code through Triton, CPU code through LLVM, host programs in Python, C and
Rust, and packages.
"""
