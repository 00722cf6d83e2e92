"""The candidate tilings of a product, in a list for each kind of operands and result.

A product takes the first tiling of its list whose condition holds, so each tiling is one variant however a launch
comes to it. The lists are short enough that no sweep of one size makes more than 12 variants. Depths are in bytes.
"""

from __future__ import annotations

from ...ir import expr
from ...ir.expr import Expr, all_of, at_most, mul
from .context import Context, Declined
from .facts import Fact
from .product_costs import (
    BROADER,
    LOW,
    NARROW,
    PAIRED,
    PLAIN,
    SLIM,
    SMALL,
    SQUARE,
    THIN,
    TURN_COSTS,
    WIDE,
    Choices,
    Form,
    Problem,
    Tiling,
)

_SLIM_SWAPPED, _THIN_SWAPPED = (each._replace(is_swapped=True) for each in (SLIM, THIN))


def for_ready_operands(problem: Problem, *, is_busy: bool, is_roomy: bool) -> Choices:
    """The tilings for operands that need no copy.

    `is_busy` says that the epilogue loads a tile, which only a second program on the SM can hide.
    """
    yield from _for_few(problem, SLIM, problem.columns)
    yield from _for_few(problem, _SLIM_SWAPPED, problem.rows)
    yield from _for_few(problem, _THIN_SWAPPED, problem.rows)
    yield from _for_long_sums(problem)
    yield from problem.split(SQUARE, expr.add(mul(problem.tiles(SQUARE), 320), 4096))
    yield problem.fit_at_once(SMALL), SMALL
    yield at_most(problem.columns, THIN.columns), THIN
    yield at_most(problem.columns, NARROW.columns), NARROW
    yield _is_low(problem), LOW
    if not is_roomy:
        yield 1, PAIRED
    if is_busy:
        yield at_most(problem.depth, 4096), PAIRED
    left = list(TURN_COSTS)
    while left:
        tiling, *left = left
        yield problem.is_quickest(tiling, left), tiling


def for_few_variants(problem: Problem, *, is_busy: bool, is_roomy: bool) -> Choices:
    """A shorter list for ready operands, for where copies or other products already multiply the variants."""
    if problem.is_alone:
        yield problem.fit_at_once(SMALL), problem.split_at_launch(SMALL, 4096)
    else:
        yield at_most(problem.rows, THIN.columns), problem.split_at_launch(_THIN_SWAPPED, 4096)
    yield _is_low(problem), problem.split_at_launch(LOW, 6144)
    if not is_roomy or is_busy:
        yield 1, PAIRED
    # Rows that start between sectors cost the square tile most, since half of what it loads is the left operand.
    other = BROADER if problem.is_left_uneven else SQUARE
    yield problem.is_quickest(WIDE, [other]), WIDE
    yield 1, other


def for_ragged_results(problem: Problem, *, is_roomy: bool) -> Choices:
    """The tilings for results whose rows are unaligned. They are few, since such sizes lie between all the others."""
    if problem.is_alone:
        yield at_most(problem.rows, SLIM.columns), problem.split_at_launch(_SLIM_SWAPPED, 6144)
    is_small = expr.any_of(problem.fit_at_once(NARROW, per_sm=3), at_most(problem.least_side, 128))
    yield is_small, problem.split_at_launch(NARROW, 4096, per_sm=2)
    yield 1, WIDE._replace(part=0) if is_roomy else PAIRED


def _is_low(problem: Problem) -> Expr:
    return expr.any_of(problem.fit_at_once(LOW), at_most(problem.least_side, LOW.rows))


def _for_long_sums(problem: Problem) -> Choices:
    yield from problem.split(SMALL, 4096, times=4)
    yield from problem.split(LOW, expr.add(mul(problem.tiles(LOW), 70), 4800))


def _split_for_few(problem: Problem, tiling: Tiling, side: Expr) -> Choices:
    least_depth = expr.add(mul(problem.tiles(tiling), 32), 4096)
    return problem.split(tiling, least_depth, at_most(side, tiling.columns))


def _for_few(problem: Problem, tiling: Tiling, side: Expr) -> Choices:
    """The tilings for one short side. The long side takes the 64 rows that a tensor-core instruction must have."""
    yield from _split_for_few(problem, tiling, side)
    yield at_most(side, tiling.columns), tiling


def through_registers(problem: Problem, form: Form) -> Choices:
    """The tilings for a left operand that goes through registers.

    Programs wait for each step of it, so several share an SM.
    """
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
    """The tilings for where neither operand is copied into a good layout."""
    small, low = Tiling(32, 32, 256, 4, 3), Tiling(64, 128, 128, 4, 4, strip=32)
    yield problem.is_tiny, small
    if problem.is_alone:
        yield (
            at_most(problem.least_side, 64),
            problem.split_at_launch(small._replace(columns=64), 2048, per_sm=2),
        )
    yield 1, problem.split_at_launch(low, 2048, per_sm=2)


def for_plain_multipliers(problem: Problem) -> Choices:
    slim, small, large = Tiling(64, 16, 128, 4, 4), Tiling(32, 32, 128, 2, 3), PLAIN
    if problem.is_alone:
        yield all_of(problem.is_tiny, problem.fit_at_once(tiny := Tiling(16, 16, 256, 4, 3), per_sm=2)), tiny
        yield at_most(problem.columns, 16), problem.split_at_launch(slim, 1024, per_sm=2)
        yield at_most(problem.rows, 16), problem.split_at_launch(Tiling(16, 64, 256, 4, 3), 1024, per_sm=2)
    yield problem.fit_at_once(large, times=3), problem.split_at_launch(small, 2560, per_sm=4)
    yield 1, problem.split_at_launch(large, 2560, per_sm=3)


def for_short_registers(problem: Problem) -> Choices:
    """The tilings for three-pass TF32, which keeps both halves of each operand in registers."""
    yield problem.fit_at_once(SMALL, per_sm=2), problem.split_at_launch(Tiling(64, 64, 128, 4, 3), 4096)
    yield 1, Tiling(128, 128, 128, 8, 3)


def for_two_totals(problem: Problem) -> Choices:
    """The tilings for fp8 with a true f32 total.

    Wider tiles would spill, since the tensor cores keep their own total too.
    """
    if problem.is_alone:
        yield from _for_few(problem, _THIN_SWAPPED, problem.rows)
    yield problem.fit_at_once(SMALL), problem.split_at_launch(SMALL, 4096)
    yield 1, Tiling(128, 128, 256, 8, 3)


def for_a_package(problem: Problem, is_even: Expr, *, is_busy: bool, is_roomy: bool) -> Choices:
    """A package's tilings for ready operands: those that save most. The first is the one that a package guards best."""
    # A large product whose rows do not start on sectors does better in the variant that copies them.
    needs_no_copy = expr.any_of(is_even, at_most(problem.least_side, 1535), at_most(problem.depth, 1023))
    is_tall = at_most(LOW.rows + 1, problem.rows)
    if is_roomy:
        yield (
            all_of(
                is_tall,
                needs_no_copy,
                problem.is_quickest(WIDE, [SQUARE]),
                at_most(4097 * is_busy, problem.depth),
            ),
            WIDE,
        )
    for condition, tiling in (
        *_for_few(problem, _SLIM_SWAPPED, problem.rows),
        *_split_for_few(problem, _THIN_SWAPPED, problem.rows),
        *_for_long_sums(problem),
        (problem.fit_at_once(SMALL), SMALL),
        (_is_low(problem), LOW),
        (needs_no_copy, SQUARE if is_roomy and not is_busy else PAIRED),
    ):
        yield all_of(condition, problem.fills_its_tiles), tiling


def for_a_package_with_copies(
    problem: Problem, *, is_plain: bool, is_ragged: bool, is_roomy: bool
) -> Choices:
    """A package's tilings for where each also brings copies or other products, so there are fewer.

    Other launches keep the author's tiles.
    """
    is_large = all_of(at_most(128, problem.least_side), at_most(256, problem.depth))
    if is_plain:
        yield (
            all_of(is_large, expr.negation(problem.is_tiny)),
            problem.split_at_launch(PLAIN, 2560, per_sm=3),
        )
        return
    wide = WIDE._replace(part=0 if is_ragged else WIDE.part) if is_roomy else PAIRED
    yield all_of(is_large, expr.negation(problem.fit_at_once(SQUARE, times=4 if is_ragged else 1))), wide
    if not is_ragged:
        yield (
            all_of(problem.fills_its_tiles, expr.negation(problem.is_tiny)),
            problem.split_at_launch(LOW, 6144),
        )


def for_a_foreign_host(problem: Problem, forms: tuple[Form, Form], own: int, *, is_fast: bool) -> Choices:
    """The tilings for 4 warps and two programs on an SM. Only tiles larger than the kernel's `own` are worth a rung."""
    low = Tiling(64, 128, 128, 4, 3)
    if not is_fast:
        tilings = [PLAIN]
    elif Form.SCATTERED in forms:
        tilings = [PLAIN._replace(strip=32)]
    elif forms[1] is not Form.READY:
        tilings = [low._replace(strip=32)]
    else:
        tilings = [PAIRED if forms[0] is Form.READY else low, NARROW]
    for tiling in tilings:
        if tiling.rows * tiling.columns > own:
            is_filled = at_most(3 * tiling.rows // 4, problem.least_side)
            yield all_of(is_filled, at_most(mul(problem.sms, 3), mul(problem.tiles(tiling), 4))), tiling


def choose(context: Context, choices: Choices) -> Tiling:
    for condition, tiling in choices:
        if context.assume(Fact.TILING, condition):
            return tiling
    raise Declined("the ladder has no room for a schedule at these sizes")
