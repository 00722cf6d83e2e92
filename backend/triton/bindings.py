"""Triton's bindings, and every difference between the versions that teenyc supports."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget, Language
from triton.backends.nvidia.compiler import CUDABackend, get_ptxas

from .pass_list import Settings, TritonPass

__all__ = ["GLOBAL_MEMORY", "VERSION", "Toolchain", "cache_arguments", "disassembler", "get_ptxas", "ir"]

VERSION = int(triton.__version__.split(".")[1])
"""The minor version: 6 for Triton 3.6."""
GLOBAL_MEMORY = "global" if VERSION >= 9 else 1
_PASS_HOMES = (passes.common, passes.ttir, passes.ttgpuir, nvidia.passes.ttnvgpuir, nvidia.passes.hopper)


def cache_arguments(builder: Any, cache: str | None, evict: str | None) -> tuple[Any, ...]:
    if VERSION >= 9:
        return (builder.get_cache_policy(cache or "none", evict or "evict_normal"),)
    return getattr(ir.CACHE_MODIFIER, (cache or "none").upper()), getattr(
        ir.EVICTION_POLICY, (evict or "normal").upper()
    )


def disassembler() -> str:
    return str(triton.knobs.nvidia.nvdisasm.path)


class Toolchain:
    """Triton's passes and phases for one target.

    Running them directly also avoids Triton's slow hash of its own library.
    """

    def __init__(self, settings: Settings, fuses_floats: bool = False) -> None:
        self.settings = settings
        backend = CUDABackend(GPUTarget("cuda", settings.arch, 32))
        options = backend.parse_options(
            {
                "arch": f"sm{settings.arch}",
                "num_warps": settings.num_warps,
                "num_stages": settings.num_stages,
                "ptx_version": settings.ptx_version,
                "enable_fp_fusion": fuses_floats,
                "enable_reflect_ftz": False,  # Library functions keep subnormals, as the CPU does.
            }
        )
        self.context = ir.context()
        ir.load_dialects(self.context)
        backend.load_dialects(self.context)
        self.phases: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
        backend.add_stages(self.phases, options, Language.TRITON)
        self.metadata: dict[str, Any] = dict(options.__dict__)
        # The second flag works round a bug in the register allocator of ptxas 13.
        self.ptxas = (str(get_ptxas(settings.arch).path), "--fmad=false", "--regAllocOptLevel=2")

    def manager(self, chosen: Iterable[TritonPass]) -> Any:
        manager = ir.pass_manager(self.context)
        for each in chosen:
            adder = f"add_{each.name}"
            home = next(home for home in _PASS_HOMES if hasattr(home, adder))
            getattr(home, adder)(manager, *each.arguments(self.settings))
        return manager

    def run(self, module: Any, chosen: Iterable[TritonPass]) -> None:
        manager = self.manager(chosen)
        manager.enable_debug()  # This lets MLIR_ENABLE_DUMP take effect.
        manager.run(module, "teenyc")

    def parse(self, text: str) -> Any:
        # Triton parses only files. The `os` of conda's Python has no `memfd_create`.
        path = Path(f"/proc/self/fd/{ctypes.CDLL(None).memfd_create(b'ttgir', 0)}")
        path.write_text(text, encoding="utf-8")
        module = ir.parse_mlir_module(str(path), self.context)
        module.context = self.context
        return module
