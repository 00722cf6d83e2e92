"""Makes a tile's division unsigned, where neither side can be negative.

Triton assumes that a signed quotient of consecutive numbers is constant over aligned groups, which is false below
zero. So the backend hides a signed dividend from it, which costs vector accesses. This pass avoids that cost.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import expr
from ...ir.dtypes import DType
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ..shared.context import Draft, DraftRewriter, replace_ops
from ..shared.facts import Fact


def unsigned_division(draft: Draft) -> Draft | None:
    chosen = set()
    for op in draft.indices.having(Opcode.DIV, Opcode.REM):
        if op.result.shape and op.result.dtype.is_signed:
            a, b = map(draft.indices.bounds, op.operands)
            if (
                a
                and b
                and draft.context.assume(
                    Fact.RANGE, a.given, b.given, expr.at_most(0, a.low), expr.at_most(1, b.low)
                )
            ):
                draft.context.remark(op.span, "neither operand is negative")
                chosen.add(op)
            else:
                draft.context.decline(op.span, "an operand may be negative")
    return replace_ops(draft, chosen, _unsigned)


def _unsigned(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
    b, dtype = rewriter.b, op.result.dtype
    operands = [
        b.cast(value, DType.integer(dtype.bits, signed=False)) for value in rewriter.mapped(op.operands)
    ]
    return [b.cast(b.apply(op.code, *operands), dtype)]
