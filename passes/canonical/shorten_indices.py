"""Narrows a loop's index from i64 to i32 where its bounds fit, as those of `step_by` nearly always do."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import expr
from ...ir.dtypes import DType
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ...ir.types import I64
from ..shared.context import Draft, DraftRewriter, replace_ops
from ..shared.facts import Fact


def shorten_indices(draft: Draft) -> Draft | None:
    chosen = set()
    for loop in draft.indices.having(Opcode.FOR):
        if loop.operands[0].type != I64:
            continue
        known = [bounds for bound in loop.operands[:2] if (bounds := draft.indices.bounds(bound))]
        fits = expr.all_of(int(len(known) == 2), *(bounds.within(DType.I32) for bounds in known))
        if draft.context.assume(Fact.RANGE, draft.where_it_runs(loop, fits)):
            draft.context.remark(loop.span, "the loop counts in i32")
            chosen.add(loop)
        else:
            draft.context.decline(loop.span, "its bounds may not fit in i32")
    return replace_ops(draft, chosen, _in_i32)


def _in_i32(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
    b, (start, end, *inits) = rewriter.b, rewriter.mapped(op.operands)

    def iteration(index: Value, *carried: Value) -> list[Value]:
        return rewriter.inline(op.regions[0], [b.cast(index, DType.I64), *carried])

    return b.for_(b.cast(start, DType.I32), b.cast(end, DType.I32), inits, iteration, **op.attrs)
