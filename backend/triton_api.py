"""Triton's bindings, and every difference between the versions that teenyc supports."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import triton
from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget, Language
from triton.backends.nvidia.compiler import CUDABackend, get_ptxas

__all__ = ["GLOBAL_MEMORY", "Toolchain", "cache_arguments", "disassembler", "ir", "passes"]

_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
GLOBAL_MEMORY = "global" if _VERSION >= (3, 9) else 1


def cache_arguments(builder: Any, cache: str | None, evict: str | None) -> tuple[Any, ...]:
    if _VERSION >= (3, 9):
        return (builder.get_cache_policy(cache or "none", evict or "evict_normal"),)
    return getattr(ir.CACHE_MODIFIER, (cache or "none").upper()), getattr(
        ir.EVICTION_POLICY, (evict or "normal").upper()
    )


def disassembler() -> str:
    return str(triton.knobs.nvidia.nvdisasm.path)


class Toolchain:
    """Triton's stages for one target. Running them ourselves spares `triton.compile`'s hash of its own library."""

    def __init__(
        self, arch: int, num_warps: int, num_stages: int, ptx_version: int | None, max_registers: int | None
    ) -> None:
        backend = CUDABackend(GPUTarget("cuda", arch, 32))
        settings = {
            "num_warps": num_warps,
            "num_stages": num_stages,
            "ptx_version": ptx_version,
            "maxnreg": max_registers,
        }
        # Library functions keep subnormals, as the CPU does.
        options = backend.parse_options(
            settings | {"arch": f"sm{arch}", "enable_fp_fusion": True, "enable_reflect_ftz": False}
        )
        self.context = ir.context()
        ir.load_dialects(self.context)
        backend.load_dialects(self.context)
        self.stages: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
        backend.add_stages(self.stages, options, Language.TRITON)
        self.metadata: dict[str, Any] = dict(options.__dict__)
        self.ptxas = str(get_ptxas(arch).path)
