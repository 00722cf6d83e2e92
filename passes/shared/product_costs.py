"""The cost model of matrix products, fitted on an H100.

Each choice is the first of a list whose condition holds, so that a tiling is one variant however a launch comes to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from ...ir import expr
from ...ir.expr import Expr, all_of, at_most, cdiv, mul
from ...ir.targets import CARDS, PORTABLE_ARCH
from .context import Context, Declined
from .cost_model import LARGE_ACCUMULATOR
from .facts import Fact

COPY_TILE = 64
LINE_BYTES = 128
"""A step along the depth takes a multiple of this, and so does a row of a copy."""
SECTOR_BYTES = 32
"""TMA is half as fast on rows that do not start on one."""
ADDING_TILE = (4, 128)
PIECES_AT_ONCE = 16
TILES_IN_A_BAND = 8
_MOST_PIECES = 64
_MOST_COMPUTED_BYTES = 2**28
"""Of a copy that may be far larger than what it is worked out from."""
_RESERVED_SHARED_BYTES = 1024
_TOTALS_IN_A_WARP = 160 * 32
"""What its registers hold beside addresses and operands."""
_LONG_SIDE, _LONG_STEP = 256, 32
"""From these extents, one of an axis' indices is worth the lanes to itself."""

# For `eager`, which tests use, a small product stands for one that is this much larger, on a card of 8 SMs.
_MINIATURE_SIDE, _MINIATURE_DEPTH, _MINIATURE_SMS = 8, 64, 8


class Form(Enum):
    """What keeps an operand from streaming to the multipliers at full speed."""

    READY = auto()
    TURNED = auto()
    """It is consecutive along the wrong axis."""
    COMPUTED = auto()
    SCATTERED = auto()
    """It comes an element at a time."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    """If it is no power of two, the tile is two products side by side."""
    depth: int
    """In bytes."""
    warps: int
    stages: int
    part: int = 0
    """The bytes of a row that a persistent program stores at a time. With 0, each tile has its own program."""
    strip: int = 0
    """The rows of one `dot`, if not all. Under 64 it uses the older tensor-core instructions, which take any layout."""
    is_swapped: bool = False
    """Whether the tile's rows are the formula's columns."""
    pieces: Expr = 1
    """How many programs share a tile's sum."""
    may_be_whole: bool = False
    """Whether a launch may have one piece, which then needs no further step."""


_SLIM = Tiling(64, 16, 256, 4, 5)
_THIN = Tiling(64, 32, 256, 4, 4)
_SMALL = Tiling(64, 64, 256, 4, 5)
_NARROW = Tiling(64, 64, 128, 4, 4)
_LOW = Tiling(64, 128, 256, 4, 4)
_SQUARE = Tiling(128, 128, 128, 4, 5, part=256)
_PAIRED = Tiling(128, 128, 128, 4, 3)
_BROAD = Tiling(128, 160, 128, 4, 6)
_BROADER = Tiling(128, 192, 128, 8, 5)
_WIDE = Tiling(128, 256, 128, 8, 4, part=256)
_PLAIN = Tiling(64, 64, 128, 4, 3)
_TURN_COSTS = {_WIDE: 188, _SQUARE: 100, _BROAD: 155, _BROADER: 170}
"""The time in which an SM does one tile."""

Choices = Iterator[tuple[Expr, Tiling]]


@dataclass(frozen=True)
class Problem:
    rows: Expr
    columns: Expr
    depth: Expr
    """In bytes, of all its sums together."""
    count: Callable[[int, int], Expr]
    """Of the tiles with that many rows and columns."""
    items: Expr = 1
    sms: Expr = expr.SM_COUNT
    may_split: bool = True
    is_alone: bool = True
    """Whether the kernel has no other product, whose choices would multiply its variants."""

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
        """Where the card has room for each tile that many times, and the sum repays a second launch."""
        is_long = at_most(least_depth, self.depth)
        if self.may_split:
            yield (
                all_of(given, is_long, self.fit_at_once(tiling, times)),
                tiling._replace(pieces=self._pieces(tiling, 1), part=0),
            )

    def split_at_launch(self, tiling: Tiling, least_depth: Expr, per_sm: int = 1) -> Tiling:
        """One variant in place of two, at the cost of scratch memory for every launch."""
        pieces = expr.apply("if", at_most(least_depth, self.depth), self._pieces(tiling, per_sm), 1)
        return tiling._replace(pieces=pieces, part=0, may_be_whole=True) if self.may_split else tiling

    def _pieces(self, tiling: Tiling, per_sm: int) -> Expr:
        room = expr.apply("/", mul(self.sms, per_sm), self.tiles(tiling))
        most = expr.apply("min", cdiv(self.depth, max(512 // per_sm, 2 * tiling.depth)), _MOST_PIECES)
        return expr.apply("max", expr.apply("min", room, most), 1)

    def time_of(self, tiling: Tiling) -> Expr:
        return mul(cdiv(self.tiles(tiling), self.sms), _TURN_COSTS[tiling])

    @property
    def least_side(self) -> Expr:
        return expr.apply("min", self.rows, self.columns)

    @property
    def fills_its_tiles(self) -> Expr:
        """Where it does not, and has many, the author's tiles are likelier to suit it."""
        has_body = all_of(at_most(257, self.depth), at_most(33, expr.apply("max", self.rows, self.columns)))
        return expr.any_of(at_most(33, self.least_side), has_body, self.fit_at_once(_SMALL, per_sm=2))

    @property
    def is_tiny(self) -> Expr:
        """Whether a second launch would cost more than any layout."""
        points = mul(self.items, self.rows, self.columns)
        if not self.is_alone:  # The products of one kernel tend to have the same sizes, in other places.
            return at_most(mul(points, self.depth), 4 * 260**3)
        return all_of(at_most(self.depth, 1200), at_most(points, 320 * 320))


def _shrunk(side: int) -> int:
    return max(side // _MINIATURE_SIDE, 2)


def asks(context: Context, condition: Expr) -> bool:
    """Unlike `Context.pays`, it looks at the launch under `eager` too."""
    return context.assume(Fact.PROFIT, condition)


def is_worth_tiling(rows: Expr, columns: Expr, depth: Expr) -> Expr:
    """Of a sum of products that has no `dot`. A thinner one is bound by memory, as other sums are."""
    return all_of(*(at_most(32, size) for size in (rows, columns, depth)))


def fills_a_side(context: Context, extent: Expr) -> bool:
    return asks(context, at_most(_LONG_SIDE // (_MINIATURE_SIDE**2 if context.options.eager else 1), extent))


def fills_a_step(context: Context, extent: Expr) -> bool:
    return asks(context, at_most(_LONG_STEP // (_MINIATURE_SIDE if context.options.eager else 1), extent))


def leaves_rows_empty(context: Context, rows: Expr, tiling: Tiling) -> bool:
    """Of the low tile, whose steps take as long as TMA does."""
    is_low = (tiling.rows, tiling.columns) == (_LOW.rows, _LOW.columns)
    return is_low and not context.is_thrifty and asks(context, at_most(rows, _LOW.rows - 8))


def is_worth_a_descriptor(context: Context, tiling: Tiling) -> bool:
    """For its result. A small tile leaves as fast by pointers, and the host has one less to build."""
    if tiling.may_be_whole:
        return False  # Triton would keep a store's buffer from a branch beside the loop's own.
    return context.options.eager or tiling.rows * tiling.columns > _SMALL.rows * _SMALL.columns


def worth_a_copy(problem: Problem, form: Form, own: Expr, reuse: Expr) -> Expr:
    """Of an operand with `own` rows, each of which meets `reuse` rows of the other."""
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


def worth_evening(problem: Problem) -> Expr:
    """Copying the right operand, where the widest tile will read it."""
    is_large = (
        at_most(1536, problem.rows),
        at_most(1024, problem.depth),
        _is_quickest(problem, _WIDE, [_SQUARE]),
    )
    return all_of(int(problem.is_alone), *is_large)


def is_too_small_to_turn(problem: Problem) -> Expr:
    """For the plain multipliers."""
    return at_most(mul(problem.items, problem.rows, problem.columns, problem.depth), 4 * 160**3)


def is_too_thin_to_copy(problem: Problem) -> Expr:
    """With both operands awkward, and neither worth its copy."""
    return at_most(problem.least_side, 256)


def for_ready_operands(problem: Problem, *, is_busy: bool, is_roomy: bool) -> Choices:
    """A busy tile loads another after its loop, which only a second program on the SM can hide."""
    yield from _for_few(problem, _SLIM, problem.columns)
    yield from _for_few(problem, _SLIM._replace(is_swapped=True), problem.rows)
    yield from _for_few(problem, _THIN._replace(is_swapped=True), problem.rows)
    yield from _for_long_sums(problem)
    yield from problem.split(_SQUARE, expr.add(mul(problem.tiles(_SQUARE), 320), 4096))
    yield problem.fit_at_once(_SMALL), _SMALL
    yield at_most(problem.columns, _NARROW.columns), _NARROW
    yield expr.any_of(problem.fit_at_once(_LOW), at_most(problem.rows, _LOW.rows)), _LOW
    if not is_roomy:
        yield 1, _PAIRED
    if is_busy:
        yield at_most(problem.depth, 4096), _PAIRED
    left = list(_TURN_COSTS)
    while left:
        tiling, *left = left
        yield _is_quickest(problem, tiling, left), tiling


def _is_quickest(problem: Problem, tiling: Tiling, others: Sequence[Tiling]) -> Expr:
    is_filled = at_most(tiling.columns - 32, problem.columns) if tiling is _WIDE else 1
    return all_of(is_filled, *(at_most(problem.time_of(tiling), problem.time_of(other)) for other in others))


def for_few_variants(problem: Problem, *, is_busy: bool, is_roomy: bool) -> Choices:
    """For ready operands, where copies or other products make variants of their own."""
    if problem.is_alone:
        yield problem.fit_at_once(_SMALL), problem.split_at_launch(_SMALL, 4096)
    else:
        yield (
            at_most(problem.rows, _THIN.columns),
            problem.split_at_launch(_THIN._replace(is_swapped=True), 4096),
        )
    yield (
        expr.any_of(problem.fit_at_once(_LOW), at_most(problem.least_side, _LOW.rows)),
        problem.split_at_launch(_LOW, 6144),
    )
    if not is_roomy or is_busy:
        yield 1, _PAIRED
    yield _is_quickest(problem, _WIDE, [_SQUARE]), _WIDE
    yield 1, _SQUARE


def for_ragged_results(problem: Problem, *, is_roomy: bool) -> Choices:
    """Fewer, since the sizes that make a result's rows start anywhere lie between all the others."""
    if problem.is_alone:
        yield (
            at_most(problem.rows, _SLIM.columns),
            problem.split_at_launch(_SLIM._replace(is_swapped=True), 6144),
        )
    yield (
        expr.any_of(
            problem.fit_at_once(_NARROW, per_sm=3),
            at_most(problem.least_side, 128),
        ),
        problem.split_at_launch(_NARROW, 4096, per_sm=2),
    )
    yield 1, _WIDE._replace(part=0) if is_roomy else _PAIRED


def _for_long_sums(problem: Problem) -> Choices:
    yield from problem.split(_SMALL, 4096, times=4)
    yield from problem.split(_LOW, expr.add(mul(problem.tiles(_LOW), 70), 4800))


def _for_few(problem: Problem, tiling: Tiling, side: Expr) -> Choices:
    least_depth = expr.add(mul(problem.tiles(tiling), 32), 4096)
    yield from problem.split(tiling, least_depth, at_most(side, tiling.columns))
    yield at_most(side, tiling.columns), tiling


def through_registers(problem: Problem, form: Form) -> Choices:
    """For an awkward left operand. Programs wait for each step of it, so several share an SM."""
    per_sm = 4 if form is Form.SCATTERED else 2
    slim, narrow = (Tiling(64, columns, 128 if form is Form.SCATTERED else 256, 4, 3) for columns in (16, 64))
    low, square = Tiling(64, 128, 128, 4, 4), Tiling(128, 128, 128, 8, 3)
    if problem.is_alone:
        yield (
            at_most(problem.columns, slim.columns),
            problem.split_at_launch(slim._replace(stages=4), 1024, per_sm),
        )
    yield at_most(problem.columns, narrow.columns), problem.split_at_launch(narrow, 2048, per_sm)
    if problem.is_alone:
        yield problem.fit_at_once(low), problem.split_at_launch(low, 2048, per_sm=2)
    yield 1, problem.split_at_launch(square, 3072, per_sm=2)


def for_any_layout(problem: Problem) -> Choices:
    small, low = Tiling(32, 32, 256, 4, 3), Tiling(64, 128, 128, 4, 4, strip=32)
    yield problem.is_tiny, small
    if problem.is_alone:
        yield (
            at_most(problem.least_side, 64),
            problem.split_at_launch(small._replace(columns=64), 2048, per_sm=2),
        )
    yield 1, problem.split_at_launch(low, 2048, per_sm=2)


def for_plain_multipliers(problem: Problem) -> Choices:
    slim, small, large = Tiling(64, 16, 128, 4, 4), Tiling(32, 32, 128, 2, 3), _PLAIN
    if problem.is_alone:
        yield all_of(problem.is_tiny, problem.fit_at_once(tiny := Tiling(16, 16, 256, 4, 3), per_sm=2)), tiny
        yield at_most(problem.columns, 16), problem.split_at_launch(slim, 1024, per_sm=2)
        yield at_most(problem.rows, 16), problem.split_at_launch(Tiling(16, 64, 256, 4, 3), 1024, per_sm=2)
    yield problem.fit_at_once(large, times=3), problem.split_at_launch(small, 2560, per_sm=4)
    yield 1, problem.split_at_launch(large, 2560, per_sm=3)


def for_short_registers(problem: Problem) -> Choices:
    """For three passes of TF32, which keep both halves of each operand."""
    yield problem.fit_at_once(_SMALL, per_sm=2), problem.split_at_launch(Tiling(64, 64, 128, 4, 3), 4096)
    yield 1, Tiling(128, 128, 128, 8, 3)


def for_a_package(problem: Problem, *, is_busy: bool, is_roomy: bool) -> Choices:
    """Of those for ready operands, the ones that save most. The first is the one that a package guards best."""
    is_tall = at_most(_LOW.rows + 1, problem.rows)
    if is_roomy:
        yield (
            all_of(is_tall, _is_quickest(problem, _WIDE, [_SQUARE]), at_most(4097 * is_busy, problem.depth)),
            _WIDE,
        )
    for condition, tiling in (
        *_for_few(problem, _SLIM._replace(is_swapped=True), problem.rows),
        *islice(_for_few(problem, _THIN._replace(is_swapped=True), problem.rows), problem.may_split),
        *_for_long_sums(problem),
        (problem.fit_at_once(_SMALL), _SMALL),
        (expr.any_of(problem.fit_at_once(_LOW), at_most(problem.least_side, _LOW.rows)), _LOW),
        (1, _SQUARE if is_roomy and not is_busy else _PAIRED),
    ):
        yield all_of(condition, problem.fills_its_tiles), tiling


def for_a_package_with_copies(
    problem: Problem, *, is_plain: bool, is_ragged: bool, is_roomy: bool
) -> Choices:
    """Fewer, since each brings a step of copies, or other products. What they leave keeps its author's tiles."""
    is_large = all_of(at_most(128, problem.least_side), at_most(256, problem.depth))
    if is_plain:
        yield (
            all_of(is_large, expr.negation(problem.is_tiny)),
            problem.split_at_launch(_PLAIN, 2560, per_sm=3),
        )
        return
    wide = _WIDE._replace(part=0 if is_ragged else _WIDE.part) if is_roomy else _PAIRED
    yield all_of(is_large, expr.negation(problem.fit_at_once(_SQUARE, times=4 if is_ragged else 1))), wide
    if not is_ragged:
        yield (
            all_of(problem.fills_its_tiles, expr.negation(problem.is_tiny)),
            problem.split_at_launch(_LOW, 6144),
        )


def choose(context: Context, choices: Choices) -> Tiling:
    for condition, tiling in choices:
        if context.assume(Fact.TILING, condition):
            return tiling
    raise Declined("a package has no room for a schedule at these sizes")


def fitted(context: Context, tiling: Tiling, sums: int, lefts: int, stored: int) -> Tiling:
    """Within the card's registers and shared memory, with that many totals, left operands and tiles to store."""
    if not is_roomy(context) and tiling.rows * tiling.columns >= LARGE_ACCUMULATOR:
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
    """Then a second program on the SM has to keep it busy between tiles."""
    return _PAIRED if tiling == _SQUARE else tiling


def is_roomy(context: Context) -> bool:
    """Whether the widest tile fits with three stages."""
    return _shared_bytes(context) >= 3 * (_WIDE.rows + _WIDE.columns) * _WIDE.depth


def _shared_bytes(context: Context) -> int:
    """What is compiled for the portable architecture may run on any later one."""
    archs = (
        [arch for arch in CARDS if arch >= PORTABLE_ARCH] if context.arch == PORTABLE_ARCH else [context.arch]
    )
    return min(CARDS[arch].shared_bytes for arch in archs)
