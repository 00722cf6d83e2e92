"""Converts between pointers and integer offsets."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...ir.builder import Builder
from ...ir.dtypes import DType
from ...ir.nodes import Value
from ...ir.opcodes import Opcode
from ...ir.types import Shape


def dense_offsets(b: Builder, shape: Shape) -> Value:
    """The offset of each element of a tile that is stored in row-major order."""
    offsets = b.const(0)
    for axis, size in enumerate(shape):
        offsets = b.add(
            offsets, b.along(b.mul(b.arange(size), math.prod(shape[axis + 1 :])), axis, len(shape))
        )
    return b.broadcast(offsets, shape)


def element_of(b: Builder, pointers: Value, start: Value) -> Value:
    """The pointers' offsets from `start`, in its elements, as i64."""
    distance = b.sub(b.apply(Opcode.ADDRESS, pointers), b.apply(Opcode.ADDRESS, start))
    return b.apply(Opcode.SHR, distance, start.dtype.bytes.bit_length() - 1)


def by_offsets(b: Builder, pointers: Value, anchor: Value, change: Callable[[Value], Value]) -> Value:
    """Rearranges pointers, by applying `change` to their offsets from the anchor."""
    start = anchor if anchor.dtype is pointers.dtype else b.bitcast(anchor, DType.U8)
    return b.bitcast(b.apply(Opcode.ADDPTR, start, change(element_of(b, pointers, start))), pointers.dtype)
