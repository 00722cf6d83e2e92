"""Stops the gradient at each shift (see `shifts.py`), and turns an online softmax's rescaled totals into plain sums.

A loop's running maximum cancels out, so it may as well be the final maximum throughout. Each total is then a plain
sum, whose gradient needs nothing from earlier iterations. That keeps attention's backward pass linear in memory.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from functools import reduce

from ...ir.analysis.structure import contains
from ...ir.nodes import Op, Value, loop_body, loop_carried, loop_inits
from ...ir.opcodes import LOOPS, READS, Combine, Opcode
from ...ir.rewrite import Rewriter
from ..shared.context import Draft, DraftRewriter
from .repeating import has_effects, repeated
from .request import Request
from .shifts import Amount, Shifts, find_shifts, shift_slots
from .stored_softmax import find_stored


def hold_shifts(draft: Draft, request: Request, *, on_tiles: bool) -> Draft:
    read = (root for op in draft.indices.having(*READS) for root in draft.indices.roots(op.operands[0]))
    shifts = find_shifts(draft.indices, {*request.outputs, *read})
    for op in draft.indices.makers_of(shifts.values):
        draft.context.remark(op.span, "no result depends on this value, so no gradient passes through it")
    return _Holding(draft, request, shifts, on_tiles).finish() if shifts.values else draft


class _Holding(DraftRewriter):
    def __init__(self, draft: Draft, request: Request, shifts: Shifts, on_tiles: bool) -> None:
        super().__init__(draft)
        self.request, self.shifts, self.on_tiles = request, shifts, on_tiles
        self.finals: dict[Value, Value] = {}
        self.cancelled: set[Value] = set()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code in LOOPS and (slots := shift_slots(op, self.shifts.values)) and not has_effects(op):
            return self._with_final_shifts(op, slots)
        if len(op.results) != 1:
            return self.copy(op)
        if op.result in self.finals:
            return [self.finals[op.result]]
        if op.result in self.shifts.values:
            return [self._stopped(*self.copy(op))]
        return [simpler] if self.finals and (simpler := self._without_rescaling(op)) else self.copy(op)

    def _stopped(self, value: Value) -> Value:
        return self.b.apply(Opcode.DERIVE_AS, value, 0)

    def _without_rescaling(self, op: Op) -> Value | None:
        """Folds `total * exp(m - m)`, which is what the rescaling has become."""
        b, operands = self.b, self.mapped(op.operands)
        is_cancelled = [each in self.cancelled for each in operands]
        zero = b.const(0, op.result.type) if op.result.type.is_number else None
        if zero and (
            (op.code is Opcode.SUB and operands[0] is operands[1])
            or (op.code is Opcode.MUL and any(is_cancelled))
        ):
            self.cancelled.add(zero)
            return zero
        if op.code in (Opcode.EXP, Opcode.EXP2) and is_cancelled[0]:
            return b.const(1, op.result.type)
        for kept, other in (operands[:2], operands[1::-1]) if op.code in (Opcode.MUL, Opcode.FMA) else ():
            if other.constant == 1:
                return kept if op.code is Opcode.MUL else b.add(kept, operands[2])
        return None

    def _summed(self, loop: Op, finals: Mapping[int, Value]) -> list[Value]:
        """The loop's results, had each shift been its final value from the start."""
        b, body, carried = self.b, loop_body(loop), loop_carried(loop)
        inits = self.mapped(loop_inits(loop))
        if earlier := self._loop_before(loop, finals):
            inits = self._summed(earlier, finals)
        else:
            # An infinite shift has not moved, since no key has been seen yet.
            rises = {
                carried[slot]: b.select(
                    b.apply(Opcode.EQ, b.apply(Opcode.ABS, final), math.inf), 0, b.sub(final, inits[slot])
                )
                for slot, final in finals.items()
            }
            inits = [self._rescaled(init, value, rises) for init, value in zip(inits, carried, strict=True)]

        def trip(args: Sequence[Value], further: Sequence[Value]) -> Sequence[Value]:
            skipped = len(args) - len(carried)
            return self.inline(body, [finals.get(at - skipped, arg) for at, arg in enumerate(args)])

        outer = self.finals
        self.finals = outer | {body.yields[slot]: final for slot, final in finals.items()}
        summed, _ = repeated(self, loop, inits, [], trip)
        self.finals = outer
        return summed

    def _loop_before(self, loop: Op, slots: Collection[int]) -> Op | None:
        """The loop whose state this one continues, as attention's masked blocks continue from the unmasked ones."""
        earlier, indices = loop_inits(loop)[0].made_by(*LOOPS), self.indices
        if (
            not earlier
            or earlier.results != loop_inits(loop)
            or shift_slots(earlier, self.shifts.values) != [*slots]
        ):
            return None
        between = indices.ops[indices.position[earlier] : indices.position[loop]]
        is_beside = indices.block.get(earlier) is indices.block.get(loop)
        return earlier if is_beside and not any(map(has_effects, between)) else None

    def _has_products(self, loop: Op, slots: Sequence[int]) -> bool:
        """Whether the loop has a `dot`, or stays on its tiles and sums lanes for each score."""
        indices, shifts = self.indices, (loop_body(loop).yields[slot] for slot in slots)
        sources = (
            value.made_by(Opcode.REDUCE) for shift in shifts for value in indices.upstream_within(shift, loop)
        )
        has_sums = self.on_tiles and any(op and op.attrs["kind"] == Combine.ADD for op in sources)
        return has_sums or contains(loop, [Opcode.DOT])

    def _with_final_shifts(self, loop: Op, slots: Sequence[int]) -> list[Value]:
        b, as_written = self.b, Rewriter(self.b, self.values).copy(loop)
        has_products, shift = self._has_products(loop, slots), loop.results[slots[0]]
        if has_products and (
            stored := find_stored(self.draft, self.request, loop, shift, self.shifts.motions)
        ):
            as_written = [
                stored.load(self, result) if result in (stored.total, *stored.stores) else value
                for result, value in zip(loop.results, as_written, strict=True)
            ]
        finals = {slot: self._stopped(as_written[slot]) for slot in slots}
        summed = self._summed(loop, finals)
        # With products, one loop is cheaper than two. Without, two plain loops can be raised to formulas.
        if has_products:
            summed = [
                b.apply(Opcode.DERIVE_AS, value, total)
                if value.type.is_number and value.dtype.is_float
                else value
                for value, total in zip(as_written, summed, strict=True)
            ]
        return [finals.get(slot, total) for slot, total in enumerate(summed)]

    def _rescaled(self, init: Value, carried: Value, rises: dict[Value, Value]) -> Value:
        b, motion = self.b, self.shifts.motions[carried]
        own = {each: weight for each, weight in motion.amounts.items() if each.of in rises}
        if not (motion.is_factor and own) or init.constant == 0:
            return init
        exponents = [
            b.cast(b.mul(self._spread(each, rises[each.of], init.type.rank), weight), init.dtype)
            for each, weight in own.items()
        ]
        return b.mul(init, b.apply(Opcode.EXP, reduce(b.add, exponents)))

    def _spread(self, amount: Amount, rise: Value, rank: int) -> Value:
        """The rise times the amount's factors, on the axes of the total that it rescales."""
        b = self.b
        for factor in amount.factors:
            rise = b.mul(rise, b.cast(self[factor], rise.dtype))
        places = [-1 if axis is None else axis for axis in amount.axes]
        sizes = dict(zip(places, rise.shape, strict=True))
        ordered = b.transpose(rise, sorted(range(len(places)), key=places.__getitem__))
        return b.reshape(ordered, tuple(sizes.get(axis, 1) for axis in range(rank)))
