"""Replaces a loop that only counts by its result.

for _ in a..b { k += c }      k += max(b - a, 0) * c
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.dtypes import DType
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ..shared.context import Draft, DraftRewriter


def solve_loops(draft: Draft) -> Draft | None:
    solver = _Solving(draft)
    return solver.finish() if any(map(solver.updates, draft.indices.having(Opcode.FOR))) else None


class _Solving(DraftRewriter):
    def updates(self, loop: Op) -> list[Op]:
        """For each carried integer, the op that moves it by a fixed amount. Empty unless that is all the loop does."""
        body, updates = loop.regions[0], []
        if not all(op.is_pure and not op.can_fault for op in body.ops):
            return []
        for slot in range(len(loop.results)):
            if (op := self.indices.fixed_step(loop, slot)) is None or op.code is Opcode.ADDPTR:
                return []
            updates.append(op)
        return updates

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code is not Opcode.FOR or not (updates := self.updates(op)):
            return self.copy(op)
        self.context.remark(op.span, "the loop only counts, so its result is computed at once")
        b, (start, end, *inits) = self.b, self.mapped(op.operands)
        distance = b.sub(b.apply(Opcode.MAX, start, end), start)
        results = []
        for update, init in zip(updates, inits, strict=True):
            # The distance may exceed the signed range, which matters only to a wider counter.
            widens = init.dtype.bits > start.dtype.bits
            trips = b.cast(b.cast(distance, DType.U32) if widens else distance, init.dtype)
            results.append(b.apply(update.code, init, b.mul(trips, self.hoisted(update.operands[1], op))))
        return results
