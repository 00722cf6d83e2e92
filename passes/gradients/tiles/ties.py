"""Shares the gradient of a maximum or a minimum equally among the elements that tie for it, as `torch.amax` does.

A maximum of maxima, over lanes and over a loop's iterations, counts as one. So the author's block size does not
decide how ties are shared, and such a loop is differentiated as a sum, with no tape.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.nodes import Op, Value, loop_body, loop_carried, loop_inits
from ....ir.opcodes import LOOPS, Combine, Opcode
from ....ir.types import Type
from ...shared.context import Draft, DraftRewriter
from ..activity import Activity
from ..repeating import has_effects, repeated
from ..rules import wide

_EXTREMES = (Combine.MAX, Combine.MIN)


def share_ties(draft: Draft, activity: Activity) -> Draft:
    return _Sharing(draft, activity).finish()


class _Sharing(DraftRewriter):
    def __init__(self, draft: Draft, activity: Activity) -> None:
        super().__init__(draft)
        self.active = activity.active
        self.counts: dict[tuple[Value, str], Value] = {}
        """For an extreme and its kind, how many elements reach it."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        b, results = self.b, self.copy(op)
        if self.active.isdisjoint(op.results):
            return results
        if op.code is Opcode.REDUCE and (kind := op.attrs["kind"]) in _EXTREMES:
            axis, (extreme,) = op.attrs["axis"], results
            shares = self._shares(self[op.operands[0]], b.expand_dims(extreme, axis), kind)
            return [self._mean(extreme, kind, *(b.reduce(each, Combine.ADD, axis) for each in shares))]
        for kind in _EXTREMES if op.code is Opcode.EXPAND_DIMS else ():
            if count := self.counts.get((self[op.operands[0]], kind)):
                self.counts[results[0], kind] = b.expand_dims(count, op.attrs["axis"])
        if op.code in LOOPS and not has_effects(op):
            return [self._of_loop(op, slot, result) for slot, result in enumerate(results)]
        return results

    def _shares(self, value: Value, extreme: Value, kind: str) -> list[Value]:
        """What the value adds to the sum of the elements that reach the extreme, and to their number."""
        b, dtype = self.b, wide(value.dtype)
        reaches, count = b.apply(Opcode.EQ, value, extreme), self.counts.get((value, kind))
        element = b.cast(value, dtype)
        total = b.select(reaches, b.mul(element, count) if count else element, 0)
        return [total, b.select(reaches, count or b.const(1, Type(dtype)), 0)]

    def _mean(self, extreme: Value, kind: str, total: Value, count: Value) -> Value:
        b = self.b
        result = b.apply(Opcode.DERIVE_AS, extreme, b.cast(b.apply(Opcode.DIV, total, count), extreme.dtype))
        self.counts[result, kind] = count
        return result

    def _of_loop(self, loop: Op, slot: int, extreme: Value) -> Value:
        body, carried, users = loop_body(loop), loop_carried(loop)[slot], self.indices.users
        update = body.yields[slot].made_by(Opcode.MAX, Opcode.MIN)
        if not update or loop.results[slot] not in self.active or users[carried] != [update]:
            return extreme
        element, kind = update.operands[update.operands[0] is carried], Combine(update.code)
        # A second loop must recompute the same bits, which it might not if they came from a sum.
        if users[update.result] != [loop] or any(
            map(_is_summed, self.indices.upstream_within(element, loop))
        ):
            return extreme

        def trip(args: Sequence[Value], so_far: Sequence[Value]) -> Sequence[Value]:
            following = self.inline(body, args)
            return [*following, *map(self.b.add, so_far, self._shares(self[element], extreme, kind))]

        inits = self.mapped(loop_inits(loop))
        _, shares = repeated(self, loop, inits, self._shares(inits[slot], extreme, kind), trip)
        return self._mean(extreme, kind, *shares)


def _is_summed(value: Value) -> bool:
    if value.made_by(*LOOPS) and value.dtype.is_float:
        return True
    op = value.made_by(Opcode.REDUCE, Opcode.DOT, Opcode.FOLD, Opcode.SCAN)
    return op is not None and value.dtype.is_float and op.attrs.get("kind") not in _EXTREMES
