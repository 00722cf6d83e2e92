"""The plainest schedule, which takes any small formula: a program for each point, and a loop for each sum.

It shows what raising made of a kernel, whatever the real schedules would do with that.
"""

from contextlib import contextmanager
from functools import partial, reduce
from unittest import mock

from teenyc.ir import expr
from teenyc.ir.formulas import Product, Reduce
from teenyc.ir.opcodes import Combine, Opcode
from teenyc.passes.formulas import schedule_formulas
from teenyc.passes.formulas.building import StepBuilder, Tile
from teenyc.passes.formulas.raising.terms import identity
from teenyc.passes.shared.context import Declined
from teenyc.passes.shared.facts import Fact

_MOST_TRIPS = 4000


class _Point(Tile):
    def _build(self, term):
        if not isinstance(term, Reduce | Product):
            return super()._build(term)
        return self._summed(term, term.over, self.positions, self.value(identity(_kind(term), term.dtype)))

    def _summed(self, term, over, positions, total):
        b = self.b
        if not over:
            parts = [
                b.cast(_Point(self.step, {}, positions, {}).value(part), term.dtype) for part in term.parts
            ]
            return b.apply(Opcode(_kind(term)), total, b.mul(*parts) if len(parts) == 2 else parts[0])

        def trip(at, so_far):
            return [self._summed(term, over[1:], positions | {over[0]: at}, so_far)]

        return b.for_(b.const(0), self.step.host(over[0].extent), [total], trip)[0]


def _kind(term):
    return term.kind if isinstance(term, Reduce) else Combine.ADD


def _trips(term, known):
    """Of the longest nest of sums in it."""
    if term not in known:
        inner = reduce(partial(expr.apply, "max"), {_trips(part, known): 0 for part in term.parts}, 1)
        known[term] = expr.mul(inner, *(index.extent for index in getattr(term, "over", ())))
    return known[term]


def _step(draft, formula):
    trips = [_trips(write.value, {}) for write in formula.writes]
    if not draft.context.assume(Fact.RANGE, *(expr.at_most(each, _MOST_TRIPS) for each in trips)):
        raise Declined("its sums would take the executor too long")
    step = StepBuilder(draft, [expr.mul(*(index.extent for index in formula.box))])

    def body():
        number, positions = step.program_id(0), {}
        for index in formula.box:
            positions[index] = step.b.apply(Opcode.REM, number, step.host(index.extent))
            number = step.b.apply(Opcode.DIV, number, step.host(index.extent))
        _Point(step, {}, positions, {}).write(formula.writes)

    return step.step(body, 1)


@contextmanager
def scheduling_pointwise():
    with (
        mock.patch.object(schedule_formulas, "schedule_product", lambda draft, one: [_step(draft, one)]),
        mock.patch.object(
            schedule_formulas, "schedule_maps", lambda draft, all_, _: [_step(draft, f) for f in all_]
        ),
    ):
        yield
