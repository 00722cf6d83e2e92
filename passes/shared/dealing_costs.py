"""The part of the cost model for a foreign host, which fixes how many programs there are, and gives each 4 warps.

An H100 starts a program every 0.6 ns, even one that does nothing. So no plan is quicker than its caller's grid allows.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.dependence import describe
from ...ir.analysis.indices import USER_GRID, Indices
from ...ir.analysis.structure import largest_tile
from ...ir.expr import Expr
from ...ir.nodes import Function, Op
from ...ir.opcodes import ATOMICS, LOOPS, Opcode
from .context import Draft
from .cost_model import FULL_BLOCK, SMALL_BLOCK, column_axis, reads_rows_again
from .map_costs import MAP_WARPS, RowClass, Tiling, holding_rows

BYTES_IN_FLIGHT, REGISTERS = 16 * 1024, 80
"""The bytes in flight for a program, and the registers for a thread.

With more registers, too few spares could start beside the workers.
"""
REGISTERS_FOR_COLUMNS = 128
"""The register cap for a kernel with a program for each column.

It has few programs, so each must keep more loads in flight.
"""
REGISTERS_FOR_ROWS_AGAIN = 96
"""The register cap for a kernel that reads each row twice, which is not limited by the rate at which programs start."""
BYTES_OF_A_LANE = 16
"""What a load of one element counts as, since its address and its mask take registers too."""
LONGEST_HELD = 4096
"""The longest row that 4 warps keep in their registers."""
_PIPELINE_BYTES = 64 * 1024
_MOST_PIECES, _MOST_LOOPS = 4096, 4
_PROGRAMS_TO_AN_SM, _FEWEST_TURNS = 4, 4
SMALL_BITS = 4
"""A worker takes on 2 to this power blocks of 128 elements, or more, for each guard that it tests."""


class Deal(NamedTuple):
    """Which of the launched programs are workers. Workers come in runs, with spare programs between the runs."""

    is_large: Expr
    """The condition that the launch is large. If it is not, every program is a worker and does its own work."""
    blocks: Expr
    """How many blocks of 128 elements a program of the source takes, from 1 to 2 ** SMALL_BITS."""
    is_spread: bool
    """Whether a small grid goes to runs that lie far apart, so that it works while the spare programs start."""
    run_bits: int = 7
    """A run has 2 to this power programs, about one for each SM. Two runs or more are left."""
    thinned_from: int = 12
    """From 2 to this power programs, only every second run works, however long programs are.

    Each fourfold increase halves that again.
    """


def deal_for(indices: Indices, *, eager: bool) -> Deal:
    has_dot, most = bool(indices.having(Opcode.DOT)), 2**SMALL_BITS
    if eager:
        return Deal(1, most, not has_dot, run_bits=1, thinned_from=2)
    turns = _turns(indices, most)
    # A launch is large if, as written, it would wait for memory several times in a row. A guard takes about as long
    # as one such wait.
    programs = expr.mul(*(expr.apply("min", size, 2**10 * most) for size in USER_GRID[:2]))
    waves = expr.cdiv(programs, expr.mul(expr.SM_COUNT, _PROGRAMS_TO_AN_SM))
    is_large = expr.at_most(_FEWEST_TURNS, expr.mul(waves, turns, expr.apply("min", USER_GRID[2], most)))
    if has_dot:
        return Deal(is_large, most, False, thinned_from=10)
    blocks = expr.mul(turns, max(1, largest_tile(indices.ops) // SMALL_BLOCK))
    return Deal(is_large, expr.apply("min", blocks, most), True)


def _turns(indices: Indices, most: int) -> Expr:
    """The iterations of the longest nest, clamped to 1..=`most`.

    Spare programs compute this too, so it must need no division.
    """

    def clamped(value: Expr) -> Expr:
        return expr.apply("min", value, most)

    def of_loop(loop: Op) -> Expr:
        if loop.code is not Opcode.FOR:
            return most
        start, end = map(indices.host, loop.operands[:2])
        if start is None or end is None or _divides(end) or _divides(start):
            return most
        return clamped(expr.apply("max", expr.sub(end, start), 1))

    nests = ([loop, *indices.loops_around(loop)] for loop in indices.having(*LOOPS)[:_MOST_LOOPS])
    lengths = [
        reduce(lambda a, b: clamped(expr.mul(a, b)), map(of_loop, nest[:_MOST_LOOPS])) for nest in nests
    ]
    return most if most in lengths else reduce(partial(expr.apply, "max"), dict.fromkeys(lengths or [1]))


def _divides(value: Expr) -> bool:
    """Whether the expression divides by something that is not a constant."""
    if isinstance(value, int) or value[0] in expr.LEAVES:
        return False
    return (value[0] in expr.DIVISIONS and not isinstance(value[2], int)) or any(map(_divides, value[1:]))


def is_best_as_written(indices: Indices) -> bool:
    """Whether each program just moves one whole block.

    The time is then set by memory or by the rate at which programs start.
    """
    if indices.having(*LOOPS, *ATOMICS, Opcode.DESCRIPTOR, Opcode.DOT):
        return False
    accesses = [access for op in indices.accesses if (access := describe(indices, op)).lanes]
    return largest_tile(indices.ops) >= SMALL_BLOCK and all(
        each.offset and each.offset.coefficient(each.lanes[-1]).constant == 1 for each in accesses
    )


def repays_overlap_test(indices: Indices) -> bool:
    """Whether an overlap test in every program costs less than the barrier that it saves.

    In a short program it does not.
    """
    return bool(indices.having(*LOOPS, Opcode.DESCRIPTOR)) or largest_tile(indices.ops) > SMALL_BLOCK


def most_registers(draft: Draft, whole: Function) -> int | None:
    """The register cap for the joined kernel. None if it has products, or large tiles of its own, which would spill."""
    if any(op.code is Opcode.DOT for op in whole.walk()) or largest_tile(draft.indices.ops) > 2 * FULL_BLOCK:
        return None
    if column_axis(draft) is not None:
        return REGISTERS_FOR_COLUMNS
    return REGISTERS_FOR_ROWS_AGAIN if reads_rows_again(draft) else REGISTERS


def depth_of(draft: Draft, bytes_in_flight: int) -> int:
    """How many times larger a schedule's tile should be, since fewer programs run at once than with a host."""
    if draft.context.has_host or draft.context.options.eager:
        return 1
    return 1 << max(0, (BYTES_IN_FLIGHT // bytes_in_flight).bit_length() - 1)


def pipelined(tiling: Tiling, element_bytes: int) -> Tiling:
    """A software-pipelined tiling for vectorised columns, so that a program always has loads in flight.

    `element_bytes` is the total that all the loads of one point read. Rows would gain less, and the shared memory
    would crowd out their spare programs.
    """
    chunk = tiling.kept * tiling.summed * element_bytes
    chunks = max(1, min(tiling.chunks, _PIPELINE_BYTES // 2 // chunk))
    ahead = min(3, _PIPELINE_BYTES // (chunks * chunk))
    return tiling._replace(chunks=chunks, stages=ahead + 1 if ahead else None)


def pieces_of_sum(programs: Expr, trips: Expr) -> Expr:
    """The pieces to split a sum into: one for each worker, since each ends in a reduction that nothing hides."""
    workers = expr.apply("min", expr.mul(*USER_GRID), _MOST_PIECES)
    wanted = expr.apply("max", expr.apply("/", workers, programs), 1)
    return expr.apply("min", wanted, trips)


def row_classes(vector: int, *, is_read_again: bool) -> list[RowClass]:
    """The classes of row length.

    The longest rows' registers limit occupancy for all, so a program takes several shorter rows.
    """
    if vector == 1:
        return [RowClass(512, Tiling(16, 32, 2, MAP_WARPS))]
    short = RowClass(64 * vector, Tiling(16, 8 * vector, 4, MAP_WARPS))
    middling = RowClass(256 * vector, Tiling(4, 32 * vector, 8, MAP_WARPS))
    held = RowClass(longest := min(LONGEST_HELD, 1024 * vector), holding_rows(longest, vector))
    return [short, middling, *[held] * is_read_again]
