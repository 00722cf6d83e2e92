"""NAME_cpu.h and NAME_cpu.a: a package's CPU code as a static library, made with no C compiler, linker or `ar`."""
