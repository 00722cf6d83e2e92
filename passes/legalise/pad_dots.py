"""Pads a `dot` whose inner (K) size is shorter than a tensor-core instruction's, which would read past it."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ..shared.context import Draft, DraftRewriter


def least_inner_size(dot: Op) -> int:
    return 32 if dot.operands[0].dtype.bits == 8 else 16


def _is_short(op: Op) -> bool:
    return op.code is Opcode.DOT and op.operands[0].shape[-1] < least_inner_size(op)


def pad_dots(draft: Draft) -> Draft | None:
    return _Padding(draft).finish() if any(map(_is_short, draft.indices.ops)) else None


class _Padding(DraftRewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if not _is_short(op):
            return self.copy(op)
        size = least_inner_size(op)
        self.context.remark(op.span, f"the inner size is padded to {size} with zeros")
        left, right, accumulator = self.mapped(op.operands)
        swap = (1, 0) if left.type.rank == 2 else (0, 2, 1)
        right = self.b.transpose(self._padded(self.b.transpose(right, swap), size), swap)
        return self.copy(op, [self._padded(left, size), right, accumulator])

    def _padded(self, matrix: Value, size: int) -> Value:
        while matrix.shape[-1] < size:
            joined = self.b.one(Opcode.JOIN, [matrix, self.b.const(0, matrix.type)])
            matrix = self.b.reshape(joined, (*matrix.shape[:-1], 2 * matrix.shape[-1]))
        return matrix
