"""Describes a column-major matrix as its row-major transpose, which TMA can move."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.nodes import Op, Value, descriptor_parts
from ..ir.opcodes import Opcode
from .context import Stage, StageRewriter


def flip_descriptors(stage: Stage) -> Stage | None:
    return _Flipping(stage).finish() if any(map(_is_column_major, stage.indices.ops)) else None


def _is_column_major(op: Op | None) -> bool:
    if op is None or op.code is not Opcode.DESCRIPTOR:
        return False
    return [stride.constant == 1 for stride in descriptor_parts(op)[2]] == [True, False]


class _Flipping(StageRewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        b, operands = self.b, self.mapped(op.operands)
        if _is_column_major(op):
            self.context.remark(op.span, "the column-major matrix is described as its transpose")
            flipped = [operands[index] for index in (0, 2, 1, 4, 3)]
            return b.emit(op.code, flipped, op.result.type.with_shape(op.result.shape[::-1]), **op.attrs)
        if not operands or not _is_column_major(op.operands[0].op):
            return self.copy(op)
        descriptor, *stored, row, column = operands
        results = b.emit(op.code, [descriptor, *(b.transpose(tile, (1, 0)) for tile in stored), column, row])
        return [b.transpose(tile, (1, 0)) for tile in results]
