"""Stores a matmul's tile in parts, where the whole would not fit in shared memory beside the pipeline."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import expr
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.nodes import Op, Value, descriptor_offsets
from ...ir.opcodes import Opcode
from ...ir.types import Type
from ..shared.context import Draft, DraftRewriter
from ..shared.cost_model import spare_shared_bytes
from ..shared.divisibility import is_multiple
from ..shared.dot_operands import looped_dots
from ..shared.facts import Fact

_SMALLEST_PART = 32


def split_stores(draft: Draft) -> Draft | None:
    is_eager = draft.context.options.eager
    splitter = _Splitting(draft, 0 if is_eager else spare_shared_bytes(draft))
    stores = [
        op
        for op in draft.indices.having(Opcode.DESCRIPTOR_STORE)
        if op.operands[0].made_by(Opcode.TMA_DESCRIPTOR)
    ]
    stores = [op for op in stores if splitter.is_too_large(op.operands[1].type)]
    # A pipeline's memory is free once its loop ends. Only a store inside a loop can be flattened into the pipeline.
    if not (stores if is_eager else any(map(draft.indices.loops_around, stores))) or not looped_dots(draft):
        return None
    if not draft.context.assume(Fact.RANGE, *(_parts_do_not_wrap(draft, op) for op in stores)):
        draft.context.decline(stores[0].span, "the offset of a part may overflow")
        return None
    return splitter.finish()


def _parts_do_not_wrap(draft: Draft, store: Op) -> Expr:
    column, width = descriptor_offsets(store)[-1], store.operands[1].shape[-1]
    is_on_a_tile, bounds = is_multiple(draft.indices.of(column), width), draft.indices.bounds(column)
    ends_in_reach = (
        expr.all_of(bounds.given, expr.at_most(bounds.high, DType.I32.max - width)) if bounds else 0
    )
    return expr.any_of(is_on_a_tile, ends_in_reach)


class _Splitting(DraftRewriter):
    def __init__(self, draft: Draft, room: int) -> None:
        super().__init__(draft)
        self.room = room
        self.narrow: dict[Value, Value] = {}

    def is_too_large(self, tile: Type) -> bool:
        return tile.rank == 2 and tile.shape[1] > _SMALLEST_PART and tile.size * tile.dtype.bytes > self.room

    def rewrite(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.code is Opcode.TMA_DESCRIPTOR and self.is_too_large(op.result.type):
            # Made here and not at the store, which may be in a loop.
            part = op.result.type
            while self.is_too_large(part):
                part = part.with_shape((part.shape[0], part.shape[1] // 2))
            self.narrow[op.result] = b.one(op.code, self.mapped(op.operands), part, **op.attrs)
        if op.code is not Opcode.DESCRIPTOR_STORE or op.operands[0] not in self.narrow:
            return self.copy(op)
        parts, view = [self[op.operands[1]]], self.narrow[op.operands[0]]
        while parts[0].shape != view.shape:
            parts = [half for part in parts for half in self._halves(part)]
        self.context.remark(op.span, f"the tile is stored in {len(parts)} parts")
        row, column = self.mapped(descriptor_offsets(op))
        for index, tile in enumerate(parts):
            b.emit(
                op.code,
                [view, tile, row, b.add(column, index * view.shape[1])],
                **({} if index else op.attrs),
            )
        return []

    def _halves(self, tile: Value) -> list[Value]:
        rows, columns = tile.shape
        stacked = self.b.reshape(tile, (rows, 2, columns // 2))
        return self.b.emit(Opcode.SPLIT, [self.b.transpose(stacked, (0, 2, 1))])
