"""Rough estimates by which a package weighs variants of one kernel against each other, before any is compiled."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir.analysis.structure import Structure
from ...ir.nodes import Op
from ...ir.opcodes import ELEMENTWISE, Opcode
from ...ir.plans import Variant
from .vector_widths import VectorWidths

_TRIPS = 16
"""The assumed trip count of any loop."""
_INSTRUCTION_BYTES = 2
"""An access takes as long to issue for one lane as this many bytes take to arrive."""
_STALL_BYTES = 16
"""Like `_INSTRUCTION_BYTES`, for a loop around a `dot`, where narrow loads also starve the pipeline."""
_UNPIPELINED = 1.5
"""The slowdown of a loop that has a barrier, and so is not pipelined."""


def _steps(variant: Variant) -> Iterator[tuple[Structure, int, dict[Op, int]]]:
    """Each step's structure, its number of threads, and the vector width of each of its pointer accesses."""
    for step, function in zip(variant.plan.steps, variant.functions, strict=True):
        structure, threads = Structure(function), 32 * step.num_warps
        yield structure, threads, VectorWidths(structure, threads).given({})


def slowness_of(variant: Variant) -> float:
    """The estimated time of the variant's accesses, relative to what their bytes alone would take."""
    least = taken = 0.0
    for structure, threads, widths in _steps(variant):
        with_dot, with_barrier = (
            {loop for op in structure.having(code) for loop in structure.loops_around(op)}
            for code in (Opcode.DOT, Opcode.BARRIER)
        )
        for op in structure.accesses:
            tile, loops = op.operands[0].type, structure.loops_around(op)
            if tile.size < threads:
                continue
            lanes = tile.size * _TRIPS ** min(len(loops), 4)
            feeds_dot = bool(loops) and loops[0] in with_dot
            issue = (_STALL_BYTES if feeds_dot else _INSTRUCTION_BYTES) / widths[op] if op in widths else 0
            least += lanes * tile.dtype.bytes
            waits = bool(loops) and loops[0] in with_barrier
            taken += lanes * (tile.dtype.bytes + issue) * (_UNPIPELINED if waits else 1)
    return taken / least if least else 1.0


def bulk_of(variant: Variant) -> float:
    """Roughly how many KiB the variant adds to a package, by a fit to cubins for sm_90.

    Compile time is proportional.
    """
    bulk = 0.0
    for structure, threads, widths in _steps(variant):
        numbers = [op.result for op in structure.having(*ELEMENTWISE) if op.result.type.is_number]
        floats = sum(value.type.size for value in numbers if value.dtype.is_float)
        wide = sum(value.type.size for value in numbers if value.dtype.bits == 64)
        dots, accesses = structure.having(Opcode.DOT), 0.0
        for op, width in widths.items():
            tile = op.operands[0].type
            # A pipeline repeats a load for each stage, and takes only loads of 4 bytes or more.
            is_staged = dots and structure.loops_around(op) and width * tile.dtype.bytes >= 4
            accesses += tile.size / width * (3 if is_staged and op.code is Opcode.LOAD else 1)
        bulk += 9 + 0.15 * len(structure.ops) + 20 * len(dots)
        bulk += (0.04 * floats + 0.15 * wide + 0.35 * accesses) / threads
    return bulk
