"""Widens a `dot`'s operands to its accumulator's type, as the FMA units need in a compile without tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.dtypes import DType
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode, Precision
from ...ir.rewrite import Rewriter
from ..shared.context import Draft
from .mending import mended


def widen_dots(draft: Draft) -> Draft | None:
    dots = {op for op in draft.function.walk() if op.code is Opcode.DOT}
    return mended(draft, dots, _Widening(), "its operands get the total's type, for the plain multipliers")


class _Widening(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code is not Opcode.DOT:
            return self.copy(op)
        exact = (
            self.b.cast(value, DType.F16) if value.dtype.is_fp8 else value
            for value in self.mapped(op.operands)
        )
        operands = [self.b.cast(value, op.result.dtype) for value in exact]
        return self.b.emit(Opcode.DOT, operands, precision=Precision.IEEE)
