"""Moves an atomic out of a loop in which its addresses stay the same, as they do for a weight that each trip loads."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.nodes import Op, Value, loop_body
from ....ir.opcodes import Opcode
from ...shared.context import Draft, DraftRewriter
from .finding import may_add_later


def with_atomics_sunk(draft: Draft) -> Draft:
    indices, sunk = draft.indices, dict[Op, list[Op]]()
    for atomic in indices.having(Opcode.ATOMIC):
        loop, (pointers, _, mask) = indices.parent.get(atomic), atomic.operands
        is_fixed = (
            loop and loop.code is Opcode.FOR and all(indices.can_hoist(v, loop) for v in (pointers, mask))
        )
        if loop and is_fixed and may_add_later(draft, atomic):
            draft.context.remark(atomic.span, "the loop sums this gradient, and adds it once at the end")
            sunk.setdefault(loop, []).append(atomic)
    return with_atomics_sunk(_Sinking(draft, sunk).finish()) if sunk else draft


class _Sinking(DraftRewriter):
    def __init__(self, draft: Draft, sunk: dict[Op, list[Op]]) -> None:
        super().__init__(draft)
        self.sunk = sunk
        self.totals: dict[Op, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op in self.totals:
            self.totals[op] = b.add(self.totals[op], self[op.operands[1]])
            return [self.placeholder(op.result)]
        if op not in self.sunk:
            return self.copy(op)
        atomics, count, (start, end, *inits) = self.sunk[op], len(op.results), self.mapped(op.operands)

        def trip(index: Value, *carried: Value) -> list[Value]:
            self.totals.update(zip(atomics, carried[count:], strict=True))
            following = self.inline(loop_body(op), [index, *carried[:count]])
            return following + [self.totals[atomic] for atomic in atomics]

        zeros = [b.const(0, atomic.result.type) for atomic in atomics]
        results = b.for_(start, end, inits + zeros, trip, **op.attrs)
        for atomic, total in zip(atomics, results[count:], strict=True):
            with b.at(atomic.span):
                pointers, mask = (self.hoisted(value, op) for value in atomic.operands[::2])
                self.copy(atomic, [pointers, total, b.all_of(mask, b.less(start, end))])
        return results[:count]
