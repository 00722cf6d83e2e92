"""The pass that exchanges a loop with a grid axis, where all programs along the axis add to the same addresses.

    grid p: for j { atomic_add(g + j, f(p, j)) }      grid j: for p { total += f(p, j) };  atomic_add(g + j, total)

That is how a hand-written backward pass of attention sums the gradients of the keys. The exchanged loop is a second
step. It works out again what it needs of each iteration, and the first step saves for it what came before the loop.
An atomic whose addresses do not change from one iteration to the next just moves to the end of its loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from ....ir import expr
from ....ir.analysis.indices import Bounds
from ....ir.analysis.structure import largest_tile
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.nodes import Value, loop_body
from ....ir.opcodes import Opcode
from ....ir.plans import GRID_LIMITS
from ...shared import cost_model
from ...shared.context import DEFAULT_WARPS, Declined, Draft
from ...shared.facts import Fact
from .finding import Exchange, exchanges_of
from .preparing import with_absolute_indices, with_invariants_hoisted
from .products import fitted_to_tensor_cores
from .saving import FirstStep, Saved
from .second_step import SecondStep
from .sinking import with_atomics_sunk


def gather_atomics(draft: Draft) -> list[Draft] | None:
    if not draft.is_backward:
        return None
    first, later = with_atomics_sunk(draft), list[Draft]()
    for axis in sorted({op.attrs["axis"] for op in first.indices.having(Opcode.PROGRAM_ID)}):
        if any(map(first.indices.loops_around, first.indices.having(Opcode.ATOMIC))):
            with first.attempt(draft.function.span):
                cost_model.require_steps(first, len(later) + 1)
                first, second = _exchanged(first, axis)
                later.append(second)
    return None if first is draft else [first, *later]


def _exchanged(draft: Draft, axis: int) -> tuple[Draft, Draft]:
    draft, name = with_invariants_hoisted(with_absolute_indices(draft, axis)), "XYZ"[axis]
    if not (exchanges := exchanges_of(draft, axis)):
        raise Declined(f"the programs along {name} add to addresses of their own")
    trips, atomics = _all_trips(draft, exchanges), [each.atomic for one in exchanges for each in one.sums]
    grid = [*draft.grid]
    grid[axis] = expr.add(expr.sub(trips.high, trips.low), 1)
    values = list(dict.fromkeys(value for each in exchanges for value in each.saved))
    _require_room(draft, axis, trips, grid[axis], values)
    loaded = [value for each in exchanges for value in each.loaded]
    dots = [op for each in exchanges for op in each.repeated_dots]
    is_band = all(value.op in each.varying for each in exchanges for value in each.loop.operands[:2])
    worth = cost_model.worth_exchanging(draft, axis, grid, atomics, loaded, dots)
    if not draft.context.pays(expr.all_of(worth, cost_model.worth_a_band(draft, axis) if is_band else 1)):
        raise Declined("the atomics cost less than a second step")
    saved = Saved(draft, axis, values)
    second = SecondStep(draft, grid, exchanges, saved, trips.low).finish()
    second = replace(second, num_stages=None, growth=_growth(exchanges) if axis == 0 else None)
    second = fitted_to_tensor_cores(second) if dots and not draft.context.processor else second
    for each in exchanges:
        draft.context.remark(
            each.loop.span, f"a second step sums what the programs along {name} would add atomically"
        )
    first = FirstStep(draft, saved, {*atomics}).finish()
    if dots and (draft.num_warps or 0) > DEFAULT_WARPS:
        # It has an SM to itself, and without the atomics' tiles there is room for a full pipeline.
        first = replace(first, num_stages=None)
    return first, second


def _require_room(draft: Draft, axis: int, trips: Bounds, count: Expr, saved: Sequence[Value]) -> None:
    most_rows = max((value.shape[0] for value in saved if value.shape), default=1)
    limits = (
        expr.at_most(count, min(GRID_LIMITS[axis], 2**30)),
        # Each trip of the second step may yet be cut into several.
        expr.at_most(draft.grid[axis], 2**30 // largest_tile(draft.indices.ops)),
        expr.at_most(expr.mul(draft.programs, most_rows), 2**30),
    )
    if not draft.context.assume(Fact.RANGE, trips.within(DType.I32), *limits):
        raise Declined("the grid or the loop is too long")


def _growth(exchanges: Sequence[Exchange]) -> int:
    """If programs start a loop alike and end it apart, as in causal attention, its first iterations are the busiest."""
    starts, ends = (sum(each.loop.operands[at].op in each.varying for each in exchanges) for at in (0, 1))
    return starts - ends


def _all_trips(draft: Draft, exchanges: Sequence[Exchange]) -> Bounds:
    """The range of the loops' indices, over all programs."""
    found = [bounds for each in exchanges if (bounds := draft.indices.bounds(loop_body(each.loop).args[0]))]
    if len(found) < len(exchanges):
        raise Declined("the host cannot tell how long the loop is")
    lows, highs, given = zip(*found, strict=True)
    return Bounds(
        reduce(partial(expr.apply, "min"), lows),
        reduce(partial(expr.apply, "max"), highs),
        expr.all_of(*given),
    )
