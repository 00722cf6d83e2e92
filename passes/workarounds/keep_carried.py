"""Keeps the tensors that a `while` carries in the same places among its arguments and its results.

MLIR drops the results that neither the body nor later code reads. Triton still takes the n-th value that the body
yields for the n-th result, and crashes. So the tensors come first, and the body pretends to read each.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.dtypes import DType
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ...ir.rewrite import Rewriter
from ...ir.types import I32
from ..shared.context import Draft
from .mending import mended


def keep_carried(draft: Draft) -> Draft | None:
    loops = set(filter(_carries_tensors, draft.function.walk()))
    return mended(draft, loops, _Keeping(), "the body pretends to read each tile that the loop carries")


def _carries_tensors(op: Op) -> bool:
    return op.code is Opcode.WHILE and any(value.shape for value in op.operands)


class _Keeping(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if not _carries_tensors(op):
            return self.copy(op)
        order = sorted(range(len(op.operands)), key=lambda slot: not op.operands[slot].shape)

        def as_written(values: Sequence[Value]) -> list[Value]:
            return [values[order.index(slot)] for slot in range(len(order))]

        def body(*carried: Value) -> list[Value]:
            for value in (value for value in carried if value.shape):
                self._pretend_to_read(value)
            following = self.inline(op.regions[1], as_written(carried))
            return [following[slot] for slot in order]

        inits = [self[op.operands[slot]] for slot in order]
        return as_written(
            self.b.while_(inits, lambda *carried: self.inline(op.regions[0], as_written(carried))[0], body)
        )

    def _pretend_to_read(self, value: Value) -> None:
        """Adds a fake use of the value: assembly with no instruction, so that ptxas drops the conversions too."""
        b = self.b
        if value.type.is_pointer:
            value = b.apply(Opcode.ADDRESS, value)
        elif value.dtype.is_float:
            value = b.bitcast(value, DType.integer(value.dtype.bits, signed=True))
        words, type_ = b.cast(value, DType.I32), I32.with_shape(value.shape)
        b.emit(Opcode.INLINE_ASM, [words], type_, asm="", constraints="=r,r", pure=False, pack=1)
