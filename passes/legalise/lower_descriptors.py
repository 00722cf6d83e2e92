"""Turns each descriptor that did not get TMA into masked pointer accesses."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir import expr
from ...ir.dtypes import DType
from ...ir.nodes import Op, Value, descriptor_offsets, descriptor_parts
from ...ir.opcodes import Opcode
from ...ir.tiles import tile_pointers
from ...ir.types import Type
from ..shared.context import Draft, DraftRewriter
from ..shared.facts import Fact


def lower_descriptors(draft: Draft) -> Draft | None:
    return _Lowering(draft).finish() if draft.indices.having(Opcode.DESCRIPTOR) else None


class _Lowering(DraftRewriter):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self.address_types: dict[Op, DType] = {}

    def _address_type(self, descriptor: Op) -> DType:
        """i32 if it reaches every element of the view, since it takes half the registers. Otherwise i64."""
        _, shape, strides = descriptor_parts(descriptor)
        known = [value for size in (*shape, *strides) if (value := self.indices.host(size)) is not None]
        if len(known) < 2 * len(shape):
            return DType.I64
        spans = [
            expr.apply("abs", expr.mul(n, stride))
            for n, stride in zip(known, known[len(shape) :], strict=False)
        ]
        return (
            DType.I32
            if self.context.assume(Fact.RANGE, expr.at_most(expr.add(*spans), DType.I32.max))
            else DType.I64
        )

    def rewrite(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.code is Opcode.DESCRIPTOR:
            self.address_types[op] = self._address_type(op)
            self.context.remark(
                op.span, f"the descriptor becomes masked pointers with {self.address_types[op]} offsets"
            )
        descriptor = op.operands[0].made_by(Opcode.DESCRIPTOR) if op.operands else None
        if descriptor is None:
            return self.copy(op)
        base, shape, strides = descriptor_parts(descriptor)
        block = descriptor.result.type
        pointers, inside = tile_pointers(
            b,
            self[base],
            self.mapped(shape),
            self.mapped(strides),
            self.mapped(descriptor_offsets(op)),
            block.shape,
            range(block.rank),
            self.address_types[descriptor],
        )
        if op.code is Opcode.DESCRIPTOR_STORE:
            return b.emit(Opcode.STORE, [pointers, self[op.operands[1]], inside])
        padding = b.const(math.nan if descriptor.attrs.get("pad_nan") else 0, Type(block.dtype, block.shape))
        return b.emit(Opcode.LOAD, [pointers, inside, padding])
