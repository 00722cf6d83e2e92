"""Loads machine code into this process.

llvmlite has one global lock, which a fork could leave held. So callers must block forks while they call this module,
and no finaliser here calls llvmlite.
"""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from typing import Any

from llvmlite import binding

from ...ir.processors import Processor

# As the x86-64 psABI defines its levels, and as LLVM names the features.
_V3 = "cx16 sahf popcnt sse3 sse4.1 sse4.2 ssse3 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_NEEDS = {"x86-64-v4": f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl", "x86-64-v3": _V3, "aarch64": ""}


def is_runnable(processor: Processor) -> bool:
    """Whether this machine can run the processor's code. LLVM's answer leaves out features that the OS has disabled."""
    if processor.machine != os.uname().machine:
        return False
    needs = _NEEDS[processor.name].split()
    return not needs or all(map(binding.get_host_cpu_features().get, needs))


_serial_numbers = itertools.count()
_unused: list[Any] = []


@functools.cache
def _jit() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler(suppress_errors=True)


class Loaded:
    """One loaded function of an object file. After this object is dropped, the next load frees the code."""

    def __init__(self, image: bytes, symbol: str) -> None:
        while _unused:
            _unused.pop().close()
        builder = binding.JITLibraryBuilder().add_object_img(image).export_symbol(symbol)
        library = builder.link(_jit(), f"teenyc{next(_serial_numbers)}")
        self.address: int = library[symbol]
        weakref.finalize(
            self, _unused.append, library
        ).atexit = False  # Other threads may still be running it.
