"""Turns a counted `while` into a `for`, since Triton pipelines only `for` loops.

    while i < n { body(i); i += step }      for t in 0..cdiv(n - first, step) { body(first + t * step) }

The condition may be several comparisons that must all hold, and each may scale and shift its counter.

If the counter might overflow, as when the limit is loaded from memory, the `while` stays around the `for`. The `for`
takes the counter as far as it can go without wrapping, so the `while` runs only once unless the counter does wrap.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.indices import Bounds, Indices
from ...ir.analysis.polynomial import Polynomial, Unknown
from ...ir.analysis.structure import contains
from ...ir.dtypes import DType
from ...ir.nodes import Op, Value
from ...ir.opcodes import LOOPS, Opcode
from ..shared.context import Declined, Draft, DraftRewriter
from ..shared.facts import Fact

_COMPARISONS = (Opcode.LT, Opcode.LE, Opcode.GT, Opcode.GE)
_MOST_COMPARISONS = 4


class _Counter(NamedTuple):
    slot: int
    update: Opcode
    """ADD or SUB."""
    step: Value


class _Comparison(NamedTuple):
    """The loop goes on while `moving` has not reached `limit`, or if `inclusive` has not passed it."""

    counter: _Counter
    moving: Value
    scale: int
    """`moving` is the counter times this, plus something fixed."""
    limit: Value
    inclusive: bool

    @property
    def rises(self) -> bool:
        return (self.counter.update is Opcode.ADD) == (self.scale > 0)

    @property
    def is_plain(self) -> bool:
        """Whether the counter itself takes every value up to the limit, in which case it cannot overflow."""
        is_counter = self.moving.op is None and self.moving.dtype.is_signed
        return is_counter and not self.inclusive and self.counter.step.constant == 1


class _Count(NamedTuple):
    comparisons: list[_Comparison]
    may_wrap: bool = False


def count_loops(draft: Draft) -> Draft | None:
    result = None
    # An inner loop's bounds may be known only once the loop around it is counted.
    while True:
        counted, reasons = {}, []
        for loop in draft.indices.having(Opcode.WHILE):
            try:
                counted[loop] = _read_condition(draft, loop)
                draft.context.remark(loop.span, "the `while` counts, and is now a `for`")
            except Declined as declined:
                reasons.append((loop.span, str(declined)))
        if not counted:
            break
        result = draft = _Counting(draft, counted).finish()
    for span, reason in reasons:
        draft.context.decline(span, reason)
    return result


def _read_condition(draft: Draft, loop: Op) -> _Count:
    test = loop.regions[0]
    if not all(op.is_pure for op in test.ops):
        raise Declined("the condition does more than compare counters with limits")
    found = [
        _read_comparison(draft.indices, loop, op, holds) for op, holds in _comparisons_in(test.yields[0])
    ]
    if len({each.moving.dtype.bits for each in found}) > 1:
        raise Declined("its counters differ in width")
    if len(found) > 1 or not found[0].is_plain:
        cannot_wrap = expr.all_of(*(_cannot_wrap(draft.indices, loop, each) for each in found))
        if not draft.context.assume(Fact.RANGE, draft.where_it_runs(loop, cannot_wrap)):
            if not _gains_a_pipeline(draft, loop, found):
                raise Declined("the counter might overflow")
            return _Count(found, may_wrap=True)
    return _Count(found)


def _gains_a_pipeline(draft: Draft, loop: Op, comparisons: Sequence[_Comparison]) -> bool:
    """Whether a `for` inside the `while` would pay. No analysis gains by that, only the pipelining of a `dot`.

    It asks for the fact that the steps are positive.
    """
    if contains(loop, LOOPS) or not contains(loop, [Opcode.DOT]):
        return False
    conditions = []
    for each in comparisons:
        if (step := draft.indices.bounds(each.counter.step)) is None:
            return False
        fits = expr.at_most(expr.mul(step.high, abs(each.scale)), DType.I32.max)
        conditions += [step.given, expr.at_most(1, step.low), fits]
    return draft.context.options.descriptors != "strict" and draft.context.assume(Fact.RANGE, *conditions)


def _comparisons_in(condition: Value) -> list[tuple[Op, bool]]:
    """The comparisons in a condition, each with the truth value that it must have for the condition to hold."""
    found: list[tuple[Op, bool]] = []
    pending = [(condition, True)]
    while pending:
        value, holds = pending.pop()
        if len(found) + len(pending) >= _MOST_COMPARISONS:
            raise Declined("the condition has too many parts")
        if op := value.made_by(*_COMPARISONS):
            found.append((op, holds))
        elif op := value.made_by(Opcode.NOT):
            pending.append((op.operands[0], not holds))
        elif op := value.made_by(Opcode.AND if holds else Opcode.OR):
            pending += [(operand, holds) for operand in reversed(op.operands)]
        # This select is how `&&` and `||` are lowered.
        elif (op := value.made_by(Opcode.SELECT)) and op.operands[1 + holds].constant == (not holds):
            pending += [(op.operands[2 - holds], holds), (op.operands[0], holds)]
        else:
            raise Declined("the condition does more than compare counters with limits")
    return found


def _read_comparison(indices: Indices, loop: Op, comparison: Op, holds: bool) -> _Comparison:
    (test, body), (moving, limit) = loop.regions, comparison.operands
    rises = (comparison.code in (Opcode.LT, Opcode.LE)) == holds
    if indices.is_invariant(moving, loop):
        moving, limit, rises = limit, moving, not rises
    if not moving.type.is_int or moving.dtype.bits < 32 or not indices.is_invariant(limit, loop):
        raise Declined("the condition does not compare a counter of 32 or 64 bits with a fixed limit")
    position = indices.of(moving)
    changing = [
        a for a in position.atoms if isinstance(a, Unknown) and not indices.is_invariant(a.value, loop)
    ]
    scale = position.coefficient(changing[0]).constant if len(changing) == 1 else None
    if scale is None or (counter := changing[0].value) not in test.args or counter.type != moving.type:
        raise Declined("what the condition compares is not in step with one counter")

    slot = test.args.index(counter)
    direction = Opcode.ADD if rises == (scale > 0) else Opcode.SUB
    update = body.yields[slot].made_by(direction)
    if update is None or body.args[slot] not in update.operands[: 1 + (direction is Opcode.ADD)]:
        raise Declined("the counter does not move toward the limit in every iteration")
    step = update.operands[update.operands[0] is body.args[slot]]
    if not indices.can_hoist(step, loop):
        raise Declined("the step is not the same in every iteration")
    inclusive = (comparison.code in (Opcode.LE, Opcode.GE)) == holds
    return _Comparison(_Counter(slot, direction, step), moving, scale, limit, inclusive)


def _first_bounds(indices: Indices, loop: Op, comparison: _Comparison) -> Bounds | None:
    """The range of the moving value at the first comparison."""
    counter, init = loop.regions[0].args[comparison.counter.slot], loop.operands[comparison.counter.slot]
    if comparison.moving is counter:
        return indices.bounds(init)
    shift = indices.of(comparison.moving).without([Unknown(counter)])
    exact = indices.range_of(shift + indices.of(init) * Polynomial.of(comparison.scale))
    return exact and exact._replace(given=exact.within(counter.dtype))


def _cannot_wrap(indices: Indices, loop: Op, comparison: _Comparison) -> expr.Expr:
    """The condition that neither the counter nor the trip count wraps.

    The count has the signed type of the counter's width.
    """
    first = _first_bounds(indices, loop, comparison)
    limit, step = indices.bounds(comparison.limit), indices.bounds(comparison.counter.step)
    if first is None or limit is None or step is None:
        return 0
    dtype = comparison.limit.dtype
    signed, stride = DType.integer(dtype.bits, signed=True), expr.mul(step.high, abs(comparison.scale))
    low, high = (first, limit) if comparison.rises else (limit, first)
    if comparison.rises:
        past_limit = expr.at_most(limit.high, expr.sub(signed.max, stride))
    else:
        past_limit = expr.at_most(
            expr.add(dtype.min, expr.sub(stride, int(not comparison.inclusive))), limit.low
        )
    fits = [
        expr.at_most(expr.sub(high.high, low.low), expr.sub(signed.max, stride)),
        expr.at_most(signed.min, expr.sub(high.low, low.high)),
    ]
    if not dtype.is_signed or abs(comparison.scale) > 1:
        fits.append(expr.at_most(stride, signed.max))
    return expr.all_of(first.given, limit.given, step.given, expr.at_most(1, step.low), past_limit, *fits)


class _Counting(DraftRewriter):
    def __init__(self, draft: Draft, counted: dict[Op, _Count]) -> None:
        super().__init__(draft)
        self.counted = counted

    def _trips(self, comparison: _Comparison) -> Value:
        """The trip count, which is zero or negative if the loop does not run."""
        b, signed = self.b, DType.integer(comparison.limit.dtype.bits, signed=True)
        first, limit = self[comparison.moving], self[comparison.limit]
        distance = b.cast(b.sub(limit, first) if comparison.rises else b.sub(first, limit), signed)
        stride = b.mul(b.cast(self[comparison.counter.step], signed), abs(comparison.scale))
        return b.apply(Opcode.CDIV, b.add(distance, int(comparison.inclusive)), stride)

    def _trips_before_wrapping(self, comparison: _Comparison) -> Value:
        """How many iterations can run before the counter wraps.

        The comparison must hold, so that the distance fits the unsigned type.
        """
        b, unsigned = self.b, DType.integer(comparison.limit.dtype.bits, signed=False)
        first, limit = self[comparison.moving], self[comparison.limit]
        distance = b.cast(b.sub(limit, first) if comparison.rises else b.sub(first, limit), unsigned)
        stride = b.mul(b.cast(self[comparison.counter.step], unsigned), abs(comparison.scale))
        further = b.apply(Opcode.DIV, b.sub(distance, int(not comparison.inclusive)), stride)
        return b.add(b.cast(b.apply(Opcode.MIN, further, DType.I32.max - 1), DType.I32), 1)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.counted:
            return self.copy(op)
        if not self.counted[op].may_wrap:
            return self._counted(op, self.mapped(op.operands))
        return self.b.while_(
            self.mapped(op.operands),
            lambda *carried: self.inline(op.regions[0], carried)[0],
            lambda *carried: self._counted(op, carried),
        )

    def _counted(self, op: Op, firsts: Sequence[Value]) -> list[Value]:
        b, (comparisons, may_wrap) = self.b, self.counted[op]
        counters = {each.counter.slot: each.counter for each in comparisons}
        steps = {slot: self.hoisted(counter.step, op) for slot, counter in counters.items()}
        self.inline(op.regions[0], firsts)
        b.span = op.span
        plain = comparisons[0] if len(comparisons) == 1 and comparisons[0].is_plain else None
        if plain:
            first, limit = self[plain.moving], self[plain.limit]
            start, end = (first, limit) if plain.rises else (limit, first)
        else:
            trips = map(self._trips_before_wrapping if may_wrap else self._trips, comparisons)
            end = functools.reduce(functools.partial(b.apply, Opcode.MIN), trips)
            start = b.const(0, end.type)

        def counter_at(slot: int, index: Value) -> Value:
            if plain:
                return index if plain.rises else b.sub(firsts[slot], b.sub(index, start))
            moved = b.mul(b.cast(index, firsts[slot].dtype), steps[slot])
            return b.apply(counters[slot].update, firsts[slot], moved)

        def with_counters(values: Sequence[Value], index: Value) -> list[Value]:
            others = iter(values)
            return [
                counter_at(slot, index) if slot in counters else next(others) for slot in range(len(firsts))
            ]

        def without_counters(values: Sequence[Value]) -> list[Value]:
            return [value for slot, value in enumerate(values) if slot not in counters]

        def iteration(index: Value, *carried: Value) -> list[Value]:
            return without_counters(self.inline(op.regions[1], with_counters(carried, index)))

        results = b.for_(start, end, without_counters(firsts), iteration, **op.attrs)
        finals = with_counters(results, b.apply(Opcode.MAX, start, end))
        if plain and not plain.rises:
            # Written as a difference, this would get the loose bounds of two unrelated values.
            finals[plain.counter.slot] = b.apply(Opcode.MIN, start, end)
        return finals
