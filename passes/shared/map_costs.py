"""The part of the cost model that tiles formulas with no product: maps, windows and sums."""

from __future__ import annotations

from typing import NamedTuple

from ...ir import expr
from ...ir.expr import Expr
from .cost_model import SMALL_BLOCK, fills_card, warps_for

MAP_WARPS = 4
MAP_THREADS = 32 * MAP_WARPS
VECTORS_EACH = 2
"""What a thread of a map moves, for each access."""
ELEMENTS_EACH = 8
"""The same where it moves single elements."""
WINDOWS_EACH = 4
LINE_BYTES = 128
"""A range at an odd address is peeled up to a cache line, so that no two warps share a sector."""
TRANSPOSED_TILE = 64
NARROWEST_TILED = 16
"""With a shorter side than this, a 2-D tile is mostly masked, and the caches make up for a gather."""
SHORT_STRIDE = 8
MOST_TAPS = 32
"""Of a window, that are written out with no loop."""
LONGEST_WINDOW_SIDE = 16
WINDOW_COPIES = 8
"""How many results share each load of a window, as a convolution's filters do."""


def vectors_each(accesses: int) -> int:
    """Many accesses keep enough bytes in flight with one."""
    return VECTORS_EACH if accesses <= 8 else 1


def has_work_to_reshape(programs: Expr, tile: int) -> Expr:
    """Whether a kernel with no loop is more than the few short programs that any tiling would run as fast."""
    return fills_card(expr.mul(programs, max(tile, SMALL_BLOCK)), 4 * SMALL_BLOCK)


def is_large_map(points: Expr, block: int) -> Expr:
    """Whether blocks of that size reach half of the SMs. If not, each thread takes one point."""
    return fills_card(points, block / 2)


class Tiling(NamedTuple):
    """Of a sum: a tile has `kept` results by `summed` addends, and a program takes `chunks` tiles at a time."""

    kept: int
    summed: int
    chunks: int
    warps: int

    @property
    def span(self) -> int:
        return self.summed * self.chunks


def holding_rows(span: int, vector: int) -> Tiling:
    """Rows of up to that many elements, whole. A short one lies within a warp, which then needs no barrier."""
    steps = max(1, span // vector)
    if steps > (128 if vector > 1 else 256):
        return Tiling(1, span, 1, warps_for(span))
    threads = min(32, max(steps // 4, min(steps, 2 if vector > 1 else 4)))
    chunks = steps // threads
    rows_each = max(1, (VECTORS_EACH if vector > 1 else ELEMENTS_EACH) // chunks)
    return Tiling(MAP_THREADS // threads * rows_each, span // chunks, chunks, MAP_WARPS)


def row_classes(vector: int, *, is_read_again: bool, is_thrifty: bool) -> list[tuple[int, Tiling]]:
    """By the longest row that each takes. Few, since each is a variant. Longer rows get `long_rows`."""
    if vector == 1:
        short, held = (256, holding_rows(64, 1)), [1024, 4096]
        others = [(16, holding_rows(16, 1)), short]
    else:
        short, held = (64 * vector, holding_rows(32 * vector, vector)), [vector << n for n in range(7, 12)]
        others = [short, (512 * vector, holding_rows(128 * vector, vector))]
    if is_thrifty:
        return [short]
    return [short, *((span, holding_rows(span, vector)) for span in held)] if is_read_again else others


def long_rows(vector: int, *, is_read_again: bool) -> Tiling:
    """Large programs are few, so that the rows that they are to read again stay in the cache."""
    if is_read_again:
        return Tiling(1, 1024 * vector, 2 if vector > 1 else 4, 32)
    return Tiling(1, 256 * vector, 4 if vector > 1 else 8, 8)


def many_columns(vector: int) -> Tiling:
    return Tiling(16 * vector, 16, 4, 8)


def few_columns(vector: int) -> Tiling:
    """One sector of each row, so that there are many programs."""
    return Tiling(2 * vector, 128, 4, 8)


def has_enough_columns(programs: Expr) -> Expr:
    return fills_card(programs, 2)


def worth_splitting_columns(rows: Expr, elements: Expr) -> Expr:
    """A second step costs about 2 µs, and more on the host."""
    return expr.any_of(expr.at_most(2048, rows), expr.at_most(2**22, elements))


def worth_splitting_rows(programs: Expr, trips: Expr) -> Expr:
    return expr.all_of(expr.apply("<", programs, expr.mul(expr.SM_COUNT, 4)), expr.at_most(8, trips))


def sums_planes_as_columns(planes: Expr, row: Expr, elements: Expr) -> Expr:
    """Whether `sum(plane, i) x[plane, k, i]` should first add whole planes, since its rows are short."""
    return expr.all_of(expr.at_most(32, planes), expr.at_most(row, 255), expr.at_most(2**19, elements))


def rows_to_fold(row: Expr, vector: int) -> Expr:
    """How many dense rows to take as one, so that it is whole vectors, and few lanes of its last tile are masked."""
    least = 4 * many_columns(vector).kept
    in_groups = expr.mul(expr.cdiv(least, expr.mul(row, vector)), vector)
    return expr.apply("if", expr.divides(vector, row), expr.cdiv(least, row), in_groups)


def pieces_of_sum(programs: Expr, trips: Expr, *, by_rows: bool) -> Expr:
    """Equal pieces, of which there are enough to fill the card. Each piece of columns leaves a row of sums."""
    wanted = expr.apply("min", expr.cdiv(expr.mul(expr.SM_COUNT, 16 if by_rows else 4), programs), 2**12)
    return expr.cdiv(trips, expr.cdiv(trips, wanted))


FEW_TOTALS, MANY_TOTALS = Tiling(1, 512, 8, 16), Tiling(8, 16, 4, 4)
"""For the step that adds up the pieces. The fewer totals there are, the more pieces each has."""


def has_many_totals(totals: Expr) -> Expr:
    return fills_card(totals, 2)
