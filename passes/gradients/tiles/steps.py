"""Chooses where each gradient is kept, and builds the steps of the backward pass on the forward kernel's grid."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from ....ir import expr
from ....ir.expr import Expr
from ....ir.nodes import Op, Value
from ....ir.opcodes import Opcode
from ...formulas.building import StepBuilder
from ...shared.context import DEFAULT_WARPS, Context, Declined, Draft
from ..activity import Activity, no_gradient
from ..exchange.owning import Promised, with_promises_kept
from ..footprints import elements_touched_once
from ..request import Request
from ..rules import wide
from ..totals import (
    InFixedPoint,
    InScratch,
    Place,
    ReadBack,
    Seed,
    Span,
    Total,
    Unshared,
    WorkingCopy,
    cleared,
    shared_total,
)
from .sweep import Sweep
from .ties import share_ties


def steps_on_tiles(forward: Draft, request: Request) -> list[Draft]:
    forward = share_ties(forward, Activity(forward.indices, request.inputs, request.outputs))
    if _may_own_gradients(forward, request):
        said = len(forward.context.remarks)
        with forward.attempt(forward.function.span):
            try:
                return _Backward(forward, request, Promised.of).steps()
            except Declined:
                del forward.context.remarks[said:]  # They describe steps that will not run.
                raise
    return _Backward(forward, request, shared_total).steps()


def _may_own_gradients(forward: Draft, request: Request) -> bool:
    """Whether to try for a backward pass with no atomics, since they would need a copy of a gradient."""
    options, gradients = forward.context.options, [place.buffer for place in request.inputs.values()]
    needs_copies = options.deterministic or any(wide(each.dtype) is not each.dtype for each in gradients)
    may_exchange = options.optimize and not options.sanitize and "gather_atomics" not in options.disabled
    return (
        needs_copies
        and may_exchange
        and bool(forward.indices.having(Opcode.FOR))
        and request.has_own_gradients()
    )


class _Backward:
    def __init__(self, forward: Draft, request: Request, shared: Callable[[Context, Place], Total]) -> None:
        """`shared` gives the total of a buffer whose elements may each be loaded many times."""
        self.shared = shared
        self.forward, self.context, self.request = forward, forward.context, request
        self.activity = activity = Activity(forward.indices, request.inputs, request.outputs)
        self.seeds: dict[Value, Seed] = {}
        self.totals: dict[Value, Total] = {}
        self.touched: dict[Value, Expr] = {}
        self.reached: set[Op] = set()
        for buffer in activity.rewritten:
            self._keep_working_copy(buffer)
        for buffer, gradient in request.outputs.items():
            if buffer not in self.seeds and not activity.active.isdisjoint(activity.writes[buffer]):
                self.seeds[buffer] = self._seed(buffer, gradient)
        for buffer, gradient in request.inputs.items():
            if buffer not in self.totals and (loads := activity.loads_of(buffer)):
                self.totals[buffer] = self._total(buffer, gradient, loads)

    def _touched_once(self, accesses: list[Op]) -> Expr | None:
        with self.forward.attempt(accesses[0].span):
            return elements_touched_once(self.forward, accesses)
        return None

    def _seed(self, buffer: Value, gradient: Place) -> Seed:
        writes = self.activity.writes[buffer]
        if all(op.code is Opcode.ATOMIC for op in writes) or self._touched_once(writes) is not None:
            return Seed(gradient)
        self.context.remark(
            writes[0].span, f"`{buffer.name}` may be written twice, so its gradient is copied first"
        )
        return WorkingCopy(gradient.scratch(self.context, "working_copy", wide(buffer.dtype)), gradient)

    def _total(self, buffer: Value, gradient: Place, loads: list[Op]) -> Total:
        if (touched := self._touched_once(loads)) is not None and self.request.has_own_gradients():
            self.touched[buffer] = touched
            return Unshared(gradient, self.request.overwrite)
        if not isinstance(total := self.shared(self.context, gradient), Promised):
            message = f"`{buffer.name}` may be read twice, so its gradient is added atomically"
            self.context.remark(loads[0].span, message)
        return total

    def _keep_working_copy(self, buffer: Value) -> None:
        first, last = self.request.outputs.get(buffer), self.request.inputs.get(buffer)
        span = Span.of(self.context, buffer, *(each.buffer for each in (first, last) if each))
        place = Place(buffer, span, expr.at_most(1, span.extent))
        place = place.scratch(self.context, "working_copy", wide(buffer.dtype))
        self.seeds[buffer] = WorkingCopy(place, first)
        loads = self.activity.loads_of(buffer)
        # A program may load the same tile twice, since its own accesses are in order.
        distinct = {(self.forward.indices.block.get(load), *load.operands): load for load in loads}
        is_shared = bool(loads) and self._touched_once([*distinct.values()]) is None
        if is_shared and self.context.options.deterministic:
            message = (
                f"the kernel writes `{buffer.name}` and may read an element twice, which needs float atomics"
            )
            raise no_gradient(loads[0], message, "write to another buffer, or do without `deterministic`")
        self.totals[buffer] = ReadBack(last or place, place, not is_shared)

    def _swept(self, totals: Mapping[Value, Total]) -> list[Draft]:
        forward, step = self.forward, StepBuilder(self.forward, self.forward.grid)
        sweep, body = Sweep(step, self.activity, self.seeds, totals), forward.function.body
        made = step.step(lambda: sweep.through(body, body.args, []), DEFAULT_WARPS)
        sweep.forward.require_all(made.function)
        self.reached = sweep.memory.reached
        made = replace(forward, function=made.function, is_backward=True)
        promised = [total for total in totals.values() if isinstance(total, Promised)]
        kept = with_promises_kept(made, promised, self.request.overwrite) if promised else [made]
        return [*(each for seed in self.seeds.values() for each in seed.prepare(forward)), *kept]

    def steps(self) -> list[Draft]:
        forward, request, totals = self.forward, self.request, self.totals
        sums = [total for total in totals.values() if isinstance(total, InScratch)]
        steps = [total.clear(forward) for total in sums if not isinstance(total, ReadBack)]
        if any(isinstance(total, InFixedPoint) for total in sums):
            steps += self._swept({buffer: total.measuring for buffer, total in totals.items()})
        steps += self._swept(totals)
        for buffer, gradient in request.inputs.items():
            total = totals.get(buffer)
            is_replaced = request.overwrite and self._writes_all_of(buffer, gradient)
            if request.overwrite and not is_replaced:
                steps.insert(0, cleared(forward, gradient))
            if isinstance(total, InScratch):
                steps.append(total.finish(forward, replaces=is_replaced))
        return steps

    def _writes_all_of(self, buffer: Value, gradient: Place) -> bool:
        if isinstance(self.totals.get(buffer), InScratch):
            return self.request.has_own_gradients()
        is_written = buffer in self.touched and self.reached.issuperset(self.activity.loads_of(buffer))
        return is_written and self.request.is_filled(gradient, self.touched[buffer])
