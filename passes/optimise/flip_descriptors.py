"""Describes a column-major matrix as its row-major transpose, which TMA can move."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.nodes import Op, Value, descriptor_parts
from ...ir.opcodes import Opcode
from ..shared.context import Draft, DraftRewriter
from ..shared.dot_operands import loaded_operand, uses_plain_multipliers


def flip_descriptors(draft: Draft) -> Draft | None:
    # The FMA units read a transposed TMA block with bank conflicts, and do better with pointers.
    dots = [dot for dot in draft.indices.having(Opcode.DOT) if uses_plain_multipliers(dot)]
    kept = {
        operand.descriptor for dot in dots for side in (0, 1) if (operand := loaded_operand(draft, dot, side))
    }
    chosen = {
        op
        for op in draft.indices.having(Opcode.DESCRIPTOR)
        if [stride.constant == 1 for stride in descriptor_parts(op)[2]] == [True, False]
        and (op not in kept or op.operands[0] in draft.scratch)
    }
    return _Flipping(draft, chosen).finish() if chosen else None


class _Flipping(DraftRewriter):
    def __init__(self, draft: Draft, chosen: set[Op]) -> None:
        super().__init__(draft)
        self.chosen = chosen

    def rewrite(self, op: Op) -> Sequence[Value]:
        b, operands = self.b, self.mapped(op.operands)
        if op in self.chosen:
            self.context.remark(op.span, "the column-major matrix is described as its transpose")
            flipped = [operands[index] for index in (0, 2, 1, 4, 3)]
            return b.emit(op.code, flipped, op.result.type.with_shape(op.result.shape[::-1]), **op.attrs)
        if not operands or op.operands[0].op not in self.chosen:
            return self.copy(op)
        descriptor, *stored, row, column = operands
        results = b.emit(op.code, [descriptor, *(b.transpose(tile, (1, 0)) for tile in stored), column, row])
        return [b.transpose(tile, (1, 0)) for tile in results]
