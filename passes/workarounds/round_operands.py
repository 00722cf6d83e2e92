"""Rounds the operands of a `TF32Rounded` product, by TMA if it can.

Tensor cores would just truncate an f32's last 13 bits.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.dtypes import DType
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode, Precision
from ...ir.rewrite import Rewriter
from ..shared.context import Draft
from .mending import mended

_MOVES = (Opcode.DESCRIPTOR_LOAD, Opcode.TRANSPOSE, Opcode.RESHAPE)
"""The ops that pass their first operand's elements on unchanged.

So does adding zero, which a schedule uses to force registers.
"""


def round_operands(draft: Draft) -> Draft | None:
    dots = {op for op in draft.function.walk() if _rounds(op)}
    if not dots or draft.context.arch < 80:  # Older cards multiply all the bits.
        return None
    rounded: set[Value] = set()
    for param in draft.function.params:
        if param.type.is_descriptor:
            rounded.update(_only_multiplied(draft, param))
    return mended(draft, dots, _Rounding(rounded, draft.context.arch), "its operands are rounded to TF32")


def _rounds(op: Op) -> bool:
    return (
        op.code is Opcode.DOT
        and op.operands[0].dtype is DType.F32
        and op.attrs["precision"] == Precision.TF32ROUNDED
    )


def _only_multiplied(draft: Draft, descriptor: Value) -> list[Value]:
    """The values loaded through the descriptor, or none if anything but such a `dot` would see the rounding."""
    values = [descriptor]
    for value in values:
        for user in draft.indices.users[value]:
            if user.code in _MOVES or (user.code is Opcode.ADD and user.operands[1].constant == 0):
                values.append(user.result)
            elif not _rounds(user) or user.operands[2] is value:
                return []
    return values


class _Rounding(Rewriter):
    def __init__(self, by_tma: set[Value], arch: int) -> None:
        super().__init__()
        self.by_tma = by_tma
        # TMA rounds ties to even. Cards before sm_90 have no instruction for that.
        self.instruction = f"cvt.{'rn' if arch >= 90 else 'rna'}.tf32.f32 $0, $1;"

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code is Opcode.DESCRIPTOR_LOAD and op.result in self.by_tma:
            return self.b.emit(op.code, self.mapped(op.operands), **op.attrs, as_tf32=True)
        if not _rounds(op):
            return self.copy(op)
        return self.copy(op, [*map(self._rounded, op.operands[:2]), self[op.operands[2]]])

    def _rounded(self, operand: Value) -> Value:
        if operand in self.by_tma:
            return self[operand]
        if transpose := operand.made_by(Opcode.TRANSPOSE):  # A transpose is free only right before the `dot`.
            return self.b.transpose(self._rounded(transpose.operands[0]), transpose.attrs["order"])
        attrs = {"asm": self.instruction, "constraints": "=r,r", "pure": True, "pack": 1}
        return self.b.one(Opcode.INLINE_ASM, [self[operand]], operand.type, **attrs)
