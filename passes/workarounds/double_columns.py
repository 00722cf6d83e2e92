"""Gives a batched `dot` with one column a second column.

Triton miscounts the registers of such a batch, and overlaps them.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ...ir.rewrite import Rewriter
from ..shared.context import Draft
from .mending import mended


def double_columns(draft: Draft) -> Draft | None:
    dots = set(filter(_is_batch_of_columns, draft.function.walk()))
    return mended(draft, dots, _Doubling(), "each product gets a second column, which is dropped")


def _is_batch_of_columns(op: Op) -> bool:
    return op.code is Opcode.DOT and op.result.type.rank == 3 and op.result.shape[-1] == 1


class _Doubling(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if not _is_batch_of_columns(op):
            return self.copy(op)
        b, (left, *columns) = self.b, self.mapped(op.operands)
        doubled = [b.broadcast(column, (*column.shape[:-1], 2)) for column in columns]
        first, _ = b.emit(Opcode.SPLIT, b.emit(Opcode.DOT, [left, *doubled], **op.attrs))
        return [b.expand_dims(first, 2)]
