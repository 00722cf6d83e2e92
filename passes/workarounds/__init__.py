"""Passes that work round bugs in Triton, LLVM and ptxas. Only the GPU backend sees their result."""
