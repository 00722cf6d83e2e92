"""Improves coalescing in an access that is contiguous along no axis, by running a warp along the shorter stride.

Triton would run it along the first axis. After `merge_programs` that is the axis of programs, whose elements lie far
apart.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.analysis.dependence import describe
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ..shared.context import Draft, DraftRewriter, replace_ops

_SHORT_STRIDE = 8


def orient_accesses(draft: Draft) -> Draft | None:
    chosen = set()
    for op in draft.indices.having(Opcode.LOAD, Opcode.STORE, Opcode.ATOMIC):
        access = describe(draft.indices, op)
        if access.offset is None or len(access.lanes) < 2:
            continue
        strides = [access.offset.coefficient(lane).constant for lane in access.lanes]
        if 1 not in strides and 1 < (strides[-1] or 0) <= _SHORT_STRIDE:
            draft.context.remark(op.span, "a warp walks the last axis")
            chosen.add(op)
    return replace_ops(draft, chosen, _with_axes_reversed)


def _with_axes_reversed(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
    order = range(op.operands[0].type.rank)[::-1]
    results = rewriter.copy(
        op, [rewriter.b.transpose(operand, order) for operand in rewriter.mapped(op.operands)]
    )
    return [rewriter.b.transpose(result, order) for result in results]
