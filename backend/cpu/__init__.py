"""Takes IR to machine code for CPUs, through LLVM. Only this package imports llvmlite."""
