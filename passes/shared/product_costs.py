"""The part of the cost model for matrix products, fitted on an H100: their tiles, and when a copy or a split pays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from ...ir import expr
from ...ir.expr import Expr, all_of, at_most, cdiv, mul
from ...ir.targets import CARDS, PORTABLE_ARCH
from .context import Context
from .cost_model import LARGE_ACCUMULATOR
from .facts import Fact

COPY_TILE = 64
LINE_BYTES = 128
"""A cache line. Each K step is a multiple of this, and so is each row of a copy."""
SECTOR_BYTES = 32
"""A memory sector. TMA is half as fast on rows that do not start on one."""
ADDING_TILE = (4, 128)
PIECES_AT_ONCE = 16
TILES_IN_A_BAND = 8
_MOST_PIECES = 64
_MOST_COMPUTED_BYTES = 2**28
"""The largest copy of a computed operand, which may be far larger than its source."""
_RESERVED_SHARED_BYTES = 1024
_TOTALS_IN_A_WARP = 160 * 32
"""How many totals a warp's registers hold beside addresses and operands."""
_LONG_SIDE, _LONG_STEP = 256, 32
"""From these extents, one of an axis' indices gets the tile's lanes to itself."""

# For `eager`, which tests use, a small product stands for one that is this much larger, on a card of 8 SMs.
_MINIATURE_SIDE, _MINIATURE_DEPTH, _MINIATURE_SMS = 8, 64, 8


class Form(Enum):
    """What keeps an operand from streaming to the multipliers at full speed."""

    READY = auto()
    TURNED = auto()
    """The operand is contiguous along the wrong axis."""
    COMPUTED = auto()
    SCATTERED = auto()
    """The operand is loaded an element at a time."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    """If this is not a power of two, the tile is two products side by side."""
    depth: int
    """The length of a K step, in bytes."""
    warps: int
    stages: int
    part: int = 0
    """The bytes of a row that a persistent program stores at a time. With 0, each tile has its own program."""
    strip: int = 0
    """The rows of one `dot`, or 0 for all.

    A `dot` of under 64 uses the older tensor-core instructions, which take any layout.
    """
    is_swapped: bool = False
    """Whether the tile's rows are the formula's columns."""
    pieces: Expr = 1
    """How many programs share a tile's sum (split-K)."""
    may_be_whole: bool = False
    """Whether a launch may have one piece, which then needs no further step."""


SLIM = Tiling(64, 16, 256, 4, 5)
THIN = Tiling(64, 32, 256, 4, 4)
SMALL = Tiling(64, 64, 256, 4, 5)
NARROW = Tiling(64, 64, 128, 4, 4)
LOW = Tiling(64, 128, 256, 4, 4)
SQUARE = Tiling(128, 128, 128, 4, 5, part=256)
PAIRED = Tiling(128, 128, 128, 4, 3)
BROAD = Tiling(128, 160, 128, 4, 6)
BROADER = Tiling(128, 192, 128, 8, 5)
WIDE = Tiling(128, 256, 128, 8, 4, part=256)
PLAIN = Tiling(64, 64, 128, 4, 3)
TURN_COSTS = {WIDE: 188, SQUARE: 100, BROAD: 155, BROADER: 170}
"""The relative time that an SM takes for one tile of each tiling."""

Choices = Iterator[tuple[Expr, Tiling]]


@dataclass(frozen=True)
class Problem:
    rows: Expr
    columns: Expr
    depth: Expr
    """The depth (K) of all its sums together, in bytes."""
    count: Callable[[int, int], Expr]
    """Gives the number of tiles, for a tile of that many rows and columns."""
    items: Expr = 1
    sms: Expr = expr.SM_COUNT
    may_split: bool = True
    is_alone: bool = True
    """Whether the kernel has no other product, whose choices would multiply its variants."""
    is_left_uneven: bool = False
    """Whether the left operand's rows may not start on sectors. Only the widest tile hides that cost."""

    def in_miniature(self) -> Problem:
        def count(rows: int, columns: int) -> Expr:
            return self.count(_shrunk(rows), _shrunk(columns))

        rows, columns = mul(self.rows, _MINIATURE_SIDE), mul(self.columns, _MINIATURE_SIDE)
        depth = mul(self.depth, _MINIATURE_DEPTH)
        return replace(self, rows=rows, columns=columns, depth=depth, count=count, sms=_MINIATURE_SMS)

    def tiles(self, tiling: Tiling) -> Expr:
        sides = tiling.rows, tiling.columns
        return mul(self.items, self.count(*(sides[::-1] if tiling.is_swapped else sides)))

    def fit_at_once(self, tiling: Tiling, times: int = 1, per_sm: int = 1) -> Expr:
        return at_most(mul(self.tiles(tiling), times), mul(self.sms, per_sm))

    def split(self, tiling: Tiling, least_depth: Expr, given: Expr = 1, times: int = 2) -> Choices:
        """Split-K, for where the card has room for each tile `times` times over, and the sum repays a second launch."""
        is_long = at_most(least_depth, self.depth)
        if self.may_split:
            yield (
                all_of(given, is_long, self.fit_at_once(tiling, times)),
                tiling._replace(pieces=self._pieces(tiling, 1), part=0),
            )

    def split_at_launch(self, tiling: Tiling, least_depth: Expr, per_sm: int = 1) -> Tiling:
        """A tiling whose split is decided at each launch.

        That is one variant in place of two, but always takes scratch memory.
        """
        pieces = expr.apply("if", at_most(least_depth, self.depth), self._pieces(tiling, per_sm), 1)
        return tiling._replace(pieces=pieces, part=0, may_be_whole=True) if self.may_split else tiling

    def _pieces(self, tiling: Tiling, per_sm: int) -> Expr:
        room = expr.apply("/", mul(self.sms, per_sm), self.tiles(tiling))
        most = expr.apply("min", cdiv(self.depth, max(512 // per_sm, 2 * tiling.depth)), _MOST_PIECES)
        return expr.apply("max", expr.apply("min", room, most), 1)

    def is_quickest(self, tiling: Tiling, others: Sequence[Tiling]) -> Expr:
        """The condition that the tiling is quickest by whole waves. One loses if its last wave leaves most SMs idle."""
        own, *times = (mul(cdiv(self.tiles(each), self.sms), TURN_COSTS[each]) for each in (tiling, *others))
        is_filled = at_most(tiling.columns - 32, self.columns) if tiling is WIDE else 1
        return all_of(is_filled, *(at_most(own, time) for time in times))

    @property
    def least_side(self) -> Expr:
        return expr.apply("min", self.rows, self.columns)

    @property
    def fills_its_tiles(self) -> Expr:
        """The condition that the product fills these tiles or has few of them.

        Otherwise the author's tiles are likelier to suit it.
        """
        has_body = all_of(at_most(257, self.depth), at_most(33, expr.apply("max", self.rows, self.columns)))
        return expr.any_of(at_most(33, self.least_side), has_body, self.fit_at_once(SMALL, per_sm=2))

    @property
    def is_tiny(self) -> Expr:
        """Whether a second launch would cost more than any layout."""
        points = mul(self.items, self.rows, self.columns)
        if not self.is_alone:  # The products of one kernel tend to have the same sizes, permuted.
            return at_most(mul(points, self.depth), 4 * 260**3)
        return all_of(at_most(self.depth, 1200), at_most(points, 320 * 320))


def _shrunk(side: int) -> int:
    return max(side // _MINIATURE_SIDE, 2)


def asks(context: Context, condition: Expr) -> bool:
    """Asks whether a choice pays. Unlike `Context.pays`, it looks at the launch under `eager` too."""
    return context.assume(Fact.PROFIT, condition)


def is_worth_tiling(rows: Expr, columns: Expr, depth: Expr) -> Expr:
    """The condition that a sum of products with no `dot` is worth a GEMM. A thinner one is memory-bound."""
    return all_of(*(at_most(32, size) for size in (rows, columns, depth)))


def is_better_as_sum(rows: Expr, columns: Expr, depth: Expr) -> Expr:
    """The condition that an f32 product does better as a sum.

    One row leaves a tile mostly padding, which shows while the matrix is cached.
    """
    is_small = at_most(256, columns), at_most(256, depth), at_most(mul(columns, depth), 2**21)
    return all_of(expr.equal(rows, 1), *is_small, expr.divides(4, depth))


def fills_a_side(context: Context, extent: Expr) -> bool:
    return asks(context, at_most(_LONG_SIDE // (_MINIATURE_SIDE**2 if context.options.eager else 1), extent))


def fills_a_step(context: Context, extent: Expr) -> bool:
    return asks(context, at_most(_LONG_STEP // (_MINIATURE_SIDE if context.options.eager else 1), extent))


def leaves_rows_empty(context: Context, rows: Expr, tiling: Tiling) -> bool:
    """Whether there are too few rows to fill the LOW tile, whose steps take as long as TMA does."""
    is_low = (tiling.rows, tiling.columns) == (LOW.rows, LOW.columns)
    return is_low and not context.is_thrifty and asks(context, at_most(rows, LOW.rows - 8))


def is_worth_a_descriptor(context: Context, tiling: Tiling, element_bytes: int) -> bool:
    """Whether to store the result by TMA. A small tile is as fast through pointers, which need no descriptor.

    `element_bytes` is the total for all the results, which are in shared memory at once.
    """
    if not tiling.part and tiling.rows * tiling.columns * element_bytes > _shared_bytes(context):
        return False
    if tiling.may_be_whole:
        return False  # In a branch, Triton would not reuse the loop's shared memory for the store.
    return context.options.eager or tiling.rows * tiling.columns > SMALL.rows * SMALL.columns


def worth_a_copy(problem: Problem, form: Form, own: Expr, reuse: Expr) -> Expr:
    """The condition that copying an operand pays.

    It has `own` rows, each of which is multiplied by `reuse` rows of the other.
    """
    size = mul(problem.items, own, problem.depth)
    match form:
        case Form.SCATTERED:
            return at_most(65, reuse)
        case Form.COMPUTED:
            return all_of(at_most(512, reuse), at_most(size, _MOST_COMPUTED_BYTES))
        case Form.TURNED if not problem.is_alone:
            return at_most(1536, problem.least_side)
        case Form.TURNED:
            return expr.any_of(at_most(2048, reuse), all_of(at_most(512, reuse), at_most(size, 5 * 2**20)))
    return 0


def worth_evening(problem: Problem, own: Expr, reuse: Expr) -> Expr:
    """The condition for copying an operand whose rows do not start on sectors, as the widest tile's right one."""
    is_large = at_most(1536, reuse), at_most(WIDE.columns - 32, own), at_most(1024, problem.depth)
    return all_of(int(problem.is_alone), *is_large, expr.negation(problem.fit_at_once(SQUARE)))


def is_too_small_to_turn(problem: Problem) -> Expr:
    """The condition that a product on the FMA units is too small to repay a transposed copy."""
    return at_most(mul(problem.items, problem.rows, problem.columns, problem.depth), 4 * 160**3)


def is_too_thin_to_copy(problem: Problem) -> Expr:
    """The condition that both operands may stay awkward, since neither is worth a copy."""
    return at_most(problem.least_side, 256)


def fitted(context: Context, tiling: Tiling, sums: int, lefts: int, stored: int) -> Tiling:
    """The tiling, shrunk until that many totals, left operands and stored tiles fit registers and shared memory."""
    if context.has_host and not is_roomy(context) and tiling.rows * tiling.columns >= LARGE_ACCUMULATOR:
        tiling = tiling._replace(warps=8)  # Those cards' tensor cores take both operands from registers.
    while tiling.rows * tiling.columns * sums > tiling.warps * _TOTALS_IN_A_WARP and tiling.columns > 16:
        tiling = tiling._replace(columns=2 ** ((tiling.columns - 1).bit_length() - 1))
    if context.options.eager:
        rows, columns, strip = (
            side and _shrunk(side) for side in (tiling.rows, tiling.columns, tiling.strip)
        )
        tiling = tiling._replace(rows=rows, columns=columns, strip=strip)
        return tiling._replace(depth=tiling.depth // 4, part=tiling.part // 4, stages=2)
    tiling = tiling._replace(part=tiling.part >> (stored - 1).bit_length())
    room = _shared_bytes(context) - _RESERVED_SHARED_BYTES - tiling.rows * tiling.part * stored
    lines = tiling.rows * lefts + tiling.columns * sums
    if room < 3 * lines * tiling.depth:
        tiling = tiling._replace(depth=tiling.depth // 2)
    return tiling._replace(stages=max(2, min(tiling.stages, room // (lines * tiling.depth))))


def without_persisting(tiling: Tiling) -> Tiling:
    """The tiling for a kernel that is not persistent, where a second program must keep the SM busy between tiles."""
    return PAIRED if tiling == SQUARE else tiling


def is_roomy(context: Context) -> bool:
    """Whether the widest tile fits with three stages."""
    return _shared_bytes(context) >= 3 * (WIDE.rows + WIDE.columns) * WIDE.depth


def _shared_bytes(context: Context) -> int:
    """The shared memory that a tiling may use.

    Code for the portable architecture may run on any later card, so it gets their least.
    """
    later = (card.shared_bytes for arch, card in CARDS.items() if arch >= PORTABLE_ARCH)
    return min(later) if context.arch == PORTABLE_ARCH else CARDS[context.arch].shared_bytes
