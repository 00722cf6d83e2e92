SOURCES = "kernels/teeny-kernels/src"
