"""Replaces a zero divisor by a nonzero one, in every integer division.

LLVM assumes that a divisor is nonzero everywhere after the division, and Triton hoists `%` out of a loop that may not
run. So `for _ in 0..n { x % n }` would lose its test of `n`, and never end. Triton 3.6 also traps on a divisor that
is zero in a loop's first iteration, even under an `if` that excludes that.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.nodes import Op, Value
from ...ir.opcodes import DIVISIONS, Opcode
from ...ir.rewrite import Rewriter
from ..shared.context import Draft
from .mending import mended


def guard_divisors(draft: Draft) -> Draft | None:
    divisions = set(filter(_may_divide_by_zero, draft.function.walk()))
    return mended(draft, divisions, _Guarding(), "another divisor stands in for zero")


def _may_divide_by_zero(op: Op) -> bool:
    return op.code in DIVISIONS and op.can_fault


class _Guarding(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        b, operands = self.b, self.mapped(op.operands)
        if _may_divide_by_zero(op):
            divisor = operands[1]
            # A power of two preserves what Triton knows of the divisor's divisibility. For a tile with runs it knows
            # that only of each run's first lane, and would assume it of all.
            stand_in = 2 ** (divisor.dtype.bits - 2) if _is_uniform(divisor) else 1
            operands[1] = b.select(b.apply(Opcode.EQ, divisor, 0), stand_in, divisor)
        return self.copy(op, operands)


def _is_uniform(value: Value) -> bool:
    while value.shape and (op := value.made_by(Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.CAST)):
        value = op.operands[0]
    return not value.shape
