"""The part of a CPU's cost model that serves formulas with no product: maps, windows and sums."""

from __future__ import annotations

from collections.abc import Collection

from ...ir import expr
from ...ir.expr import Expr
from ...ir.opcodes import FLOAT_FUNCTIONS, Opcode
from ...ir.processors import Processor

PROGRAM_WORK = 2**15
"""The elements, or addends, that one program takes: 5 to 20 µs of work."""
STREAMS = 8
"""How many rows to read side by side. A hardware prefetcher follows only a few streams at once."""
SHORTEST_SCATTERED_ROW = 4
"""Shorter rows share a vector even if their lanes must then be stored, or their windows loaded, one by one."""
FEWEST_COLUMNS = 8
"""A vector across fewer columns would be mostly masked, so each column is gathered instead."""
ADDENDS_IN_A_BLOCK = 32
"""A column is summed in blocks of this many rows. One running total over all its rows would lose precision."""
LINE_BYTES = 64
STREAMED_BYTES = 2**24
COLUMN_BLOCK = 2048
"""How many columns' running sums a program keeps in the L1 cache."""
TRANSPOSED_ROWS, TRANSPOSED_COLUMNS = 256, 64
"""The size of a program's block in a transpose. Reads gain more from long runs than writes do."""
MOST_TURNED = 4
"""The most operands of a transpose that get such a block each. Any others are gathered."""
_NO_POLYNOMIAL = {Opcode.SQRT, Opcode.SQRT_RN, Opcode.RSQRT, Opcode.FLOOR, Opcode.CEIL}
COSTLY = (FLOAT_FUNCTIONS - _NO_POLYNOMIAL) | {Opcode.POW}
"""The ops that are slower to recompute than to store and load."""
_PAGE_BYTES = 4096
_MOST_PARTS = 2**20
"""The most partial sums, for all the sums of a formula together."""


def shortest_row(ops: Collection[Opcode], *, is_written: bool) -> int:
    """The shortest row that is vectorised along its length.

    Shorter rows take a lane each, since one row's ops would wait on each other.
    """
    return 16 if COSTLY.isdisjoint(ops) else 24 if is_written else 56


def rows_with_totals(rows: Expr) -> Expr:
    """How many rows a program adds to one row of partial sums: enough to make those few, while every core has work."""
    return expr.apply("min", 64, expr.cdiv(rows, 32))


def share_of_program(*works: Expr) -> Expr:
    """How many items a program should take, if the work of each is the product of `works`."""
    share: Expr = PROGRAM_WORK
    for work in works:
        share = expr.apply("/", share, work)
    return expr.apply("max", share, 1)


def accumulators(sums: int, ops: Collection[Opcode]) -> int:
    """How many accumulators a sum needs to hide an addition's latency of 3 or 4 cycles.

    A longer loop body hides it anyway.
    """
    return 2 if 0 < sums <= 2 and len(ops) <= 4 and COSTLY.isdisjoint(ops) else 1


def outgrows_cache(points: Expr, element_bytes: int) -> Expr:
    """Whether a result is too large for its reader to find it in the cache."""
    return expr.at_most(STREAMED_BYTES // element_bytes, points)


def rows_share_few_lines(row: Expr, element_bytes: int) -> Expr:
    """The condition that few cache lines span two rows.

    A line with both streamed and ordinary stores costs more than either.
    """
    return expr.any_of(expr.divides(LINE_BYTES // element_bytes, row), expr.at_most(1024, row))


def is_clear_in_page(stored: Expr, loaded: Expr) -> Expr:
    """The condition that loads avoid 4K aliasing.

    That is a stall behind a recent store at the same offset in another page, as neighbours on the heap often have.
    """
    ours, theirs = (expr.apply("%", address, _PAGE_BYTES) for address in (stored, loaded))
    ahead = expr.apply("%", expr.sub(expr.add(ours, _PAGE_BYTES - 1), theirs), _PAGE_BYTES)
    return expr.at_most(3 * LINE_BYTES, ahead)


def square_side(processor: Processor, element_bytes: int) -> int:
    """The side of a square that is transposed in registers: one for each row, and no more rows than registers."""
    return min(processor.vector_bytes // element_bytes, 16)


def window_copies(processor: Processor) -> int:
    """How many results share each load of a window, as a convolution's filters do: half of the registers."""
    return processor.registers * processor.vector_bytes // (8 * processor.lanes)


def splits_rows(results: Expr, addends: Expr, *, has_planes: bool, is_read_again: bool) -> Expr:
    """The condition for splitting rows among programs.

    A row that is read again should stay in one core's cache, unless rows are few.
    """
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
    """The length of a piece of a row, in whole cache lines. It must not depend on the number of threads."""
    return expr.mul(expr.cdiv(_piece(length, PROGRAM_WORK, 1024, results), 64), 64)


def piece_of_planes(planes: Expr, row: Expr, results: Expr) -> Expr:
    return _piece(planes, expr.apply("min", share_of_program(row), STREAMS), 256, results)


def piece_of_columns(rows: Expr, columns: Expr, results: Expr) -> Expr:
    """The rows in a piece of a column sum.

    Each piece leaves a row of sums, which should be small beside what it read.
    """
    return _piece(rows, expr.apply("max", share_of_program(columns), 8 * STREAMS), 256, results)
