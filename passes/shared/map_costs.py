"""The part of the cost model that tiles formulas with no product: maps, windows and sums."""

from __future__ import annotations

from typing import NamedTuple

from ...ir import expr
from ...ir.expr import Expr
from .cost_model import FULL_BLOCK, SMALL_BLOCK, fills_card, warps_for

MAP_WARPS = 4
MAP_THREADS = 32 * MAP_WARPS
VECTORS_EACH = 2
"""How many vectors a thread moves in each access."""
WINDOWS_EACH = 2
LINE_BYTES = 128
"""A range at an odd address is peeled up to a cache line, so that no two warps share a sector."""
SQUARE_TILE, FLAT_TILE = (64, 64), (4, 256)
SHORT_STRIDE = 8
MOST_TAPS = 32
"""The most addends (taps) of a window that are fully unrolled."""
MOST_NESTED_TAPS = 256
"""The most unrolled taps of a window and all the windows within it."""
LONGEST_WINDOW_SIDE = 16
WINDOW_COPIES = 16
"""How many results share each load of a window, as a convolution's filters do."""


def vectors_each(accesses: int) -> int:
    """The vectors that a thread moves in each access. With many accesses, one keeps enough bytes in flight."""
    return VECTORS_EACH if accesses <= 8 else 1


def elements_each(accesses: int) -> int:
    """The elements that a thread moves in each access, where they cannot be vectorised."""
    return 8 if accesses <= 2 else 4


def has_work_to_reshape(programs: Expr, tile: int) -> Expr:
    """Whether a kernel with no loop is more than the few short programs that any tiling would run as fast."""
    return fills_card(expr.mul(programs, max(tile, SMALL_BLOCK)), 4 * SMALL_BLOCK)


def is_narrow(side: Expr) -> Expr:
    """The condition that a side is so short that a square tile would be mostly masked."""
    return expr.apply("<", side, 16)


def gathers_as_fast(down: Expr, across: Expr) -> Expr:
    """For a transpose that reads `down` and writes `across`, the condition that a flat range does as well as tiles."""
    return expr.any_of(is_narrow(across), expr.equal(down, 1))


def walks_down_first(down: Expr, across: Expr) -> Expr:
    """The condition for ordering tiles down first.

    Tiles that share a written sector should run together, unless the rows read are short.
    """
    return expr.all_of(expr.apply("<", down, 1024), expr.apply("<", down, across))


def is_large_map(points: Expr, block: int) -> Expr:
    """Whether blocks of that size reach half of the SMs. If not, each thread takes one point."""
    return fills_card(points, block / 2)


def has_many_windows(points: Expr) -> Expr:
    return fills_card(points, 4 * MAP_THREADS)


class Tiling(NamedTuple):
    """A sum's tiling: a tile has `kept` results by `summed` addends, and a program takes `chunks` tiles at a time."""

    kept: int
    summed: int
    chunks: int
    warps: int
    stages: int | None = None
    """If given, the loop is software-pipelined through shared memory, with its loads `stages - 1` iterations ahead."""

    @property
    def span(self) -> int:
        return self.summed * self.chunks


def holding_rows(span: int, vector: int) -> Tiling:
    """A tiling that holds whole rows of up to `span` elements.

    A short row stays within a warp, so it needs no barrier.
    """
    steps = max(1, span // vector)
    if steps > (128 if vector > 1 else 256):
        return Tiling(max(1, FULL_BLOCK // span), span, 1, warps_for(span))
    # Single elements are added up within a thread first, or shuffles would take longer than memory.
    threads = min(32, steps if vector > 1 else max(steps // 4, min(steps, 4)))
    chunks = steps // threads
    each = VECTORS_EACH if vector > 1 else 16 if span <= 16 else 8
    return Tiling(MAP_THREADS // threads * max(1, each // chunks), span // chunks, chunks, MAP_WARPS)


class RowClass(NamedTuple):
    longest: int
    tiling: Tiling
    is_for_many: bool = False
    """Whether the class is only for many rows.

    A few do better with a program each, which leaves a variant free for a split sum.
    """

    def takes(self, rows: Expr, length: Expr) -> Expr:
        return expr.all_of(expr.at_most(length, self.longest), fills_card(rows, 4) if self.is_for_many else 1)


def row_classes(vector: int, *, is_read_again: bool, is_thrifty: bool) -> list[RowClass]:
    """The classes of row length, shortest first. They are few, since each is a variant. Longer rows get `long_rows`."""
    if vector == 1:
        short = RowClass(256, holding_rows(64, 1))
        held = [RowClass(span, holding_rows(span, 1)) for span in (1024, 4096)]
        swept = [RowClass(16, holding_rows(16, 1)), short, RowClass(2048, holding_rows(256, 1), True)]
    else:
        short = RowClass((64 if is_thrifty else 32) * vector, Tiling(16, 8 * vector, 4, MAP_WARPS))
        held = [RowClass(vector << n, holding_rows(vector << n, vector), n in (7, 10)) for n in range(7, 12)]
        tiny = RowClass(4 * vector, Tiling(MAP_THREADS, vector, 4, MAP_WARPS))
        swept = [tiny, short, RowClass(256 * vector, holding_rows(128 * vector, vector), True)]
    return [short] if is_thrifty else [short, *held] if is_read_again else swept


def long_rows(vector: int, *, is_read_again: bool) -> Tiling:
    """The tiling for long rows.

    Rows that are read again get large programs, so that few run at once and the rows stay in the cache.
    """
    if is_read_again:
        return Tiling(1, 512 * vector, 4, 16) if vector > 1 else Tiling(1, 4096, 1, 8)
    return Tiling(1, MAP_THREADS * vector, 4 if vector > 1 else 8, MAP_WARPS)


LONGEST_ROW_WITH_TOTALS = 8192
"""For rows whose columns are summed on the way. A longer row and its totals would spill."""


def tiling_with_totals(held: Tiling, *, has_vectors: bool) -> Tiling:
    """The tiling for a sweep that also keeps column totals.

    No thread holds more than 16 elements, and whole vectors are fetched two rows ahead.
    """
    return held._replace(warps=max(held.warps, held.span // 512), stages=3 if has_vectors else None)


def workers_with_totals(blocks: Expr, tiling: Tiling) -> Expr:
    """How many programs to launch: all that the SMs' registers hold at once. More would leave more parts to add."""
    elements_each = tiling.kept * tiling.span // (32 * tiling.warps)
    warps = 24 if elements_each <= 8 else 16
    return expr.apply("min", blocks, expr.mul(expr.SM_COUNT, max(1, warps // tiling.warps)))


def whole_columns(vector: int) -> Tiling:
    """The tiling in which each thread adds up whole columns."""
    return Tiling(MAP_THREADS * vector, 1, 8, MAP_WARPS)


def has_short_columns(programs: Expr, rows: Expr) -> Expr:
    return expr.all_of(expr.apply("<", rows, 64), fills_card(programs, 0.5))


def many_columns(vector: int) -> Tiling:
    return Tiling(16 * vector, 16, 4, 8)


def few_columns(vector: int) -> Tiling:
    """The tiling for few columns: a program takes one sector of each row, so that there are many programs."""
    return Tiling(2 * vector, 128, 4, 8)


def has_enough_columns(programs: Expr) -> Expr:
    return fills_card(programs, 2)


def worth_splitting_columns(rows: Expr, elements: Expr) -> Expr:
    """The condition that splitting a column sum repays a second step, which costs about 2 µs, and more on the host."""
    return expr.any_of(expr.at_most(2048, rows), expr.at_most(2**22, elements))


def worth_splitting_rows(programs: Expr, trips: Expr, *, is_read_again: bool) -> Expr:
    """The condition that splitting rows pays.

    Rows that are read again would drop out of the cache, so they must be leaving SMs idle.
    """
    starved = expr.apply("<", programs, expr.mul(expr.SM_COUNT, 1 if is_read_again else 4))
    return expr.all_of(starved, expr.at_most(8 if is_read_again else 12, trips))


def sums_planes_as_columns(planes: Expr, row: Expr, elements: Expr) -> Expr:
    """Whether `sum(plane, i) x[plane, k, i]` should first add whole planes, since its rows are short."""
    return expr.all_of(expr.at_most(32, planes), expr.at_most(row, 255), expr.at_most(2**19, elements))


def spreads_atomics(row: Expr) -> Expr:
    """The condition that a row is short enough to add atomically. Its atomics all contend for one address."""
    return expr.at_most(row, 32)


def rows_to_fold(rows: Expr, row: Expr, vector: int) -> Expr:
    """How many dense rows to treat as one: enough for whole tiles if they are many and short, else whole vectors."""
    tile = many_columns(vector).kept
    if_long = expr.apply("if", expr.divides(vector, row), 1, vector)
    is_short = expr.all_of(
        expr.at_most(row, 1024), expr.at_most(16 * tile, rows), expr.negation(expr.divides(tile, row))
    )
    return expr.apply("if", is_short, tile, if_long)


def pieces_of_sum(programs: Expr, trips: Expr, *, by_rows: bool, by_atomics: bool) -> Expr:
    """How many equal pieces to split a sum into.

    Many short ones even out the last wave, but each piece of columns leaves a row of sums.
    """
    per_sm = (16 if by_rows else 4) * (4 if by_atomics else 1)
    most = 2**13 if by_atomics else ROW_TOTALS.span
    wanted = expr.apply("min", expr.cdiv(expr.mul(expr.SM_COUNT, per_sm), programs), most)
    return expr.cdiv(trips, expr.cdiv(trips, wanted))


ROW_TOTALS, FEW_TOTALS, MANY_TOTALS = Tiling(1, 128, 8, 4), Tiling(1, 512, 8, 16), Tiling(4, 32, 8, 4)
"""The tilings of the step that adds up the pieces: of rows, of few columns and of many.

Fewer columns have more pieces each.
"""


def has_many_totals(totals: Expr) -> Expr:
    """The condition that there are many results.

    Pieces of columns may then use atomics, since few of those would contend.
    """
    return expr.at_most(64, totals)
