"""Which of Triton's passes run, from TTIR to the finished TTGIR. A test compares this table with Triton's own lists.

The passes after these only lower the TTGIR to LLVM, and all of them run.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from .workarounds import VERSIONS


class Way(IntEnum):
    """How many of Triton's optimisations a compile uses.

    Each way disables all that the one before it does, and more.
    """

    WITH_SPECIALIZED_WARPS = -1
    """Only for a kernel that asks for it."""
    USUAL = 0
    WITHOUT_PIPELINING = 1
    WITHOUT_ASYNCHRONOUS_PRODUCTS = 2
    WITHOUT_LAYOUT_OPTIMISATION = 3
    WITHOUT_TENSOR_CORES = 4

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Settings(NamedTuple):
    arch: int
    num_warps: int
    num_stages: int
    ptx_version: int | None = None
    max_registers: int | None = None
    way: Way = Way.USUAL


class TritonPass(NamedTuple):
    name: str
    """The pass's name in Triton, without its `add_`."""
    arguments: Callable[[Settings], tuple[Any, ...]] = lambda settings: ()
    versions: Container[int] = VERSIONS
    """The versions of Triton that run the pass at this position."""
    archs: Container[int] = range(1000)
    """The architectures for which they run it."""
    left_out: str = ""
    """Why teenyc does not run it."""
    fault: str = ""
    """If the pass is left out for giving wrong code, the name of that entry in `workarounds.py`."""
    dropped_by: Way | None = None


_AMPERE_AND_HOPPER, _BLACKWELL = range(80, 100), range(100, 1000)
_NOT_WRITTEN = "teenyc writes nothing that it looks for"
_ONE_CTA = "a program is one thread block"


def _stages(settings: Settings) -> tuple[Any, ...]:
    return (settings.num_stages,)


def _stages_and_no_dumps(settings: Settings) -> tuple[Any, ...]:
    return settings.num_stages, False


def _from_ampere(settings: Settings) -> tuple[Any, ...]:
    return (settings.arch >= 80,)


def _arch(settings: Settings) -> tuple[Any, ...]:
    return (settings.arch,)


_CANONICALISE = TritonPass("canonicalizer")
_LOOP_CSE = TritonPass("loop_aware_cse")
_LAYOUTS = TritonPass("remove_layout_conversions", dropped_by=Way.WITHOUT_LAYOUT_OPTIMISATION)
_DOT_OPERANDS = TritonPass("optimize_dot_operands", _from_ampere, dropped_by=Way.WITHOUT_LAYOUT_OPTIMISATION)
_SELECTS = TritonPass("combine_tensor_select_and_if")

TTIR = (
    TritonPass("inliner", left_out="the frontend has inlined every call"),
    TritonPass(
        "rewrite_tensor_pointer", versions=(6, 7), left_out="block pointers are plain pointers by now"
    ),
    TritonPass(
        "rewrite_tensor_descriptor_to_pointer", archs=range(90), left_out="`lower_descriptors` did it"
    ),
    _CANONICALISE,
    TritonPass(
        "combine",
        left_out="it moves a masked load past stores, makes a sum of products a TF32 `dot`, and shuffles a "
        "reshape under an `argmax`. `add_in_dots` and `mend_ttir.py` do what pays",
        fault="combine",
    ),
    TritonPass(
        "reorder_broadcast",
        left_out="it would shrink packed assembly to less than a pack. It runs if there is none",
        fault="packed_assembly",
    ),
    TritonPass("cse"),
    TritonPass("symbol_dce", left_out=_NOT_WRITTEN),
    TritonPass("loop_unroll", left_out=_NOT_WRITTEN),
)

TTGIR = (
    TritonPass("convert_to_ttgpuir", lambda settings: (f"cuda:{settings.arch}", settings.num_warps, 32, 1)),
    TritonPass("coalesce"),
    TritonPass("f32_dot_tc", _from_ampere, dropped_by=Way.WITHOUT_TENSOR_CORES),
    TritonPass("plan_cta", versions=(6, 7, 8), left_out=_ONE_CTA),
    TritonPass("assign_cga_layouts", versions=(9,), left_out=_ONE_CTA),
    _LAYOUTS,
    TritonPass("optimize_cta_locality", versions=(9,), left_out=_ONE_CTA),
    _LAYOUTS._replace(versions=(9,)),
    TritonPass(
        "optimize_thread_locality",
        left_out="it takes any fold of a reduction in a loop for that same reduction, and misses other users "
        "of the total. `defer_sums` does that job. It runs only for a `gather` that shared memory cannot hold",
        fault="thread_locality",
    ),
    TritonPass("accelerate_matmul", dropped_by=Way.WITHOUT_TENSOR_CORES),
    TritonPass("check_matmul_two_cta", versions=(9,)),
    _LAYOUTS,
    _DOT_OPERANDS,
    TritonPass("optimize_descriptor_encoding"),
    _LOOP_CSE,
    TritonPass("fuse_nested_loops", archs=range(80, 1000), left_out="`flatten_loops` does it for any nest"),
    _CANONICALISE._replace(archs=range(80, 1000)),
    TritonPass("triton_licm"),
    _CANONICALISE._replace(archs=_AMPERE_AND_HOPPER),
    _SELECTS._replace(archs=_AMPERE_AND_HOPPER),
    TritonPass("hopper_warpspec", _stages_and_no_dumps, archs=_AMPERE_AND_HOPPER, dropped_by=Way.USUAL),
    TritonPass("optimize_accumulator_init", archs=_BLACKWELL, dropped_by=Way.WITHOUT_PIPELINING),
    TritonPass("hoist_tmem_alloc", lambda settings: (False,), archs=_BLACKWELL),
    TritonPass("promote_lhs_to_tmem", archs=_BLACKWELL),
    TritonPass("assign_latencies", _stages, archs=range(80, 1000), dropped_by=Way.WITHOUT_PIPELINING),
    TritonPass("schedule_loops", archs=range(80, 1000), dropped_by=Way.WITHOUT_PIPELINING),
    TritonPass("warp_specialize", _stages, archs=_BLACKWELL, dropped_by=Way.USUAL),
    TritonPass("pipeline", _stages_and_no_dumps, archs=range(80, 1000), dropped_by=Way.WITHOUT_PIPELINING),
    TritonPass("optimize_partition_warps", archs=_BLACKWELL, dropped_by=Way.USUAL),
    _SELECTS._replace(archs=_BLACKWELL),
    TritonPass("hoist_tmem_alloc", lambda settings: (True,), archs=_BLACKWELL),
    TritonPass("remove_tmem_tokens", archs=_BLACKWELL),
    _CANONICALISE,
    _LOOP_CSE,
    TritonPass("prefetch", archs=range(80, 90), dropped_by=Way.WITHOUT_PIPELINING),
    TritonPass(
        "prefetch",
        versions=(6, 7),
        archs=(*range(80), *range(90, 1000)),
        left_out="it is written for Ampere, and Triton 3.8 runs it nowhere else",
    ),
    _DOT_OPERANDS,
    TritonPass("coalesce_async_copy"),
    TritonPass("optimize_tmem_layouts"),
    TritonPass("tmem_load_reduce", versions=(8, 9)),
    TritonPass("tma_lowering", archs=range(90, 1000)),
    TritonPass("lower_clc", versions=(9,), archs=_BLACKWELL, left_out=_NOT_WRITTEN),
    _LAYOUTS,
    TritonPass("interleave_tmem"),
    TritonPass("reduce_data_duplication"),
    TritonPass("reorder_instructions", dropped_by=Way.WITHOUT_LAYOUT_OPTIMISATION),
    _LOOP_CSE,
    TritonPass("symbol_dce", left_out=_NOT_WRITTEN),
    TritonPass("fence_insertion", _arch),
    TritonPass("lower_mma"),
    TritonPass("hoist_mbarrier_lifecycle", _arch, versions=(9,)),
    TritonPass("sccp"),
    TritonPass("cse"),
    _CANONICALISE,
)

BEFORE_CHECKS = (_SELECTS,)
"""Triton's lowering starts with this pass.

It moves a `select` of a running product back into the branch that waits for it.
"""


def of_triton(table: tuple[TritonPass, ...], version: int, arch: int) -> Iterator[TritonPass]:
    """What Triton itself would run."""
    return (each for each in table if version in each.versions and arch in each.archs)


def chosen(
    table: tuple[TritonPass, ...], version: int, settings: Settings, faults: Container[str]
) -> Iterator[TritonPass]:
    for each in of_triton(table, version, settings.arch):
        if each.fault:
            if each.fault not in faults:
                yield each
        elif not each.left_out and (each.dropped_by is None or settings.way < each.dropped_by):
            yield each
