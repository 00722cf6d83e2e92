"""Masks off the lanes of an atomic addition that a select has made zero, which would each still cost an atomic.

atomic_add(p, select(chosen, v, 0), mask)      atomic_add(p, v, mask & chosen)
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.nodes import Op, Value
from ...ir.opcodes import Combine, Opcode
from ..shared.context import Draft, DraftRewriter, replace_ops


def skip_zero_atomics(draft: Draft) -> Draft | None:
    chosen = set()
    for op in draft.indices.having(Opcode.ATOMIC):
        choice = op.operands[1].made_by(Opcode.SELECT)
        is_unseen = op.attrs.get("sem") == "relaxed" and not draft.indices.users[op.result]
        if (
            is_unseen
            and op.attrs["kind"] == Combine.ADD
            and choice
            and 0 in (v.constant for v in choice.operands[1:])
        ):
            draft.context.remark(op.span, "lanes that would add zero are masked off")
            chosen.add(op)
    return replace_ops(draft, chosen, _masked)


def _masked(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
    b, (pointers, _, mask) = rewriter.b, rewriter.mapped(op.operands)
    choice = op.operands[1].op
    assert choice
    condition, value, other = rewriter.mapped(choice.operands)
    if other.constant != 0:
        condition, value = b.apply(Opcode.NOT, condition), other
    return rewriter.copy(op, [pointers, value, b.all_of(mask, condition)])
