"""The part of a CPU's cost model that serves formulas with no product: maps, windows and sums."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import expr
from ...ir.expr import Expr
from ...ir.opcodes import Opcode
from ...ir.processors import Processor

PROGRAM_WORK = 2**15
"""The elements that a program takes, or their addends: 5 to 20 µs."""
SHORTEST_ROW = 8
"""Lanes that lie along a shorter index would be mostly masked, and are better off gathered along another."""
STREAMS = 8
"""How many rows to read side by side. A processor fetches ahead in only a few places at once."""
TRANSPOSED_TILE = 32
TRANSPOSED_BLOCK = 128
"""A program's side, in a transpose."""
COSTLY = frozenset(map(Opcode, ("exp", "exp2", "log", "log2", "pow", "sin", "cos", "atan", "tanh", "erf")))
"""Slower to work out again than to store and load."""
_MOST_PARTS = 2**20
"""Of all the sums of a formula together."""


def is_short(length: Expr) -> Expr:
    return expr.apply("<", length, SHORTEST_ROW)


def is_short_for_map(length: Expr, lanes: int, *, has_windows: bool) -> Expr:
    """Whether several rows should share a vector. Every tap of a window would then be a gather."""
    return expr.apply("<", length, 4 if has_windows else lanes)


def share_of_program(*works: Expr) -> Expr:
    """How many things make a program, if each is the product of those works."""
    share: Expr = PROGRAM_WORK
    for work in works:
        share = expr.apply("/", share, work)
    return expr.apply("max", share, 1)


def accumulators(sums: int, ops: Sequence[Opcode]) -> int:
    """An addition waits 3 or 4 cycles for the last. A trip with more to do hides that by itself."""
    return 2 if 0 < sums <= 2 and len(ops) <= 4 and COSTLY.isdisjoint(ops) else 1


STREAMED_BYTES = 2**24


def streams(points: Expr, row: Expr, element_bytes: int, lanes: int) -> Expr:
    """Whether a result is too large for its reader to find it in the cache, and has few lines that rows share."""
    has_whole_lines = expr.any_of(expr.divides(lanes, row), expr.at_most(1024, row))
    return expr.all_of(expr.at_most(STREAMED_BYTES // element_bytes, points), has_whole_lines)


def window_copies(processor: Processor) -> int:
    """How many results share each load of a window, as a convolution's filters do: half of the registers."""
    return processor.registers * processor.vector_bytes // (8 * processor.lanes)


def splits_rows(results: Expr, addends: Expr, *, has_planes: bool, is_read_again: bool) -> Expr:
    """Rows that are read again should stay in one core's cache, unless they are too few for the cores."""
    if is_read_again:
        return expr.all_of(expr.apply("<", results, 8), expr.at_most(8 * PROGRAM_WORK, addends))
    return expr.at_most(2 * PROGRAM_WORK, expr.mul(results, addends) if has_planes else addends)


def splits_columns(rows: Expr, columns: Expr) -> Expr:
    """Whether a walk down each strip of columns would be too many streams, over more than the cache holds."""
    return expr.all_of(
        expr.apply("<", 2 * STREAMS, rows), expr.at_most(2 * PROGRAM_WORK, expr.mul(rows, columns))
    )


def _piece(length: Expr, least: Expr, most_pieces: int, results: Expr) -> Expr:
    pieces = expr.apply("max", expr.apply("min", expr.apply("/", _MOST_PARTS, results), most_pieces), 1)
    return expr.apply("max", least, expr.cdiv(length, pieces))


def piece_of_row(length: Expr, results: Expr) -> Expr:
    """In whole cache lines. No size of a piece may depend on the number of threads."""
    return expr.mul(expr.cdiv(_piece(length, PROGRAM_WORK, 1024, results), 64), 64)


def piece_of_planes(planes: Expr, row: Expr, results: Expr) -> Expr:
    return _piece(planes, expr.apply("min", share_of_program(row), STREAMS), 256, results)


def piece_of_columns(rows: Expr, columns: Expr, results: Expr) -> Expr:
    """Each piece leaves a row of sums, which should be small beside what it read."""
    return _piece(rows, expr.apply("max", share_of_program(columns), 8 * STREAMS), 256, results)


COLUMN_BLOCK = 2048
"""The columns whose running sums a program keeps in the first cache."""
