"""Converts pointers to integer offsets and back, for the ops that take no pointers."""

from __future__ import annotations

from collections.abc import Callable

from ...ir.builder import Builder
from ...ir.dtypes import DType
from ...ir.nodes import Value
from ...ir.opcodes import Opcode


def element_of(b: Builder, pointers: Value, start: Value) -> Value:
    """The pointers' offsets from `start`, in its elements, as i64."""
    distance = b.sub(b.apply(Opcode.ADDRESS, pointers), b.apply(Opcode.ADDRESS, start))
    return b.apply(Opcode.SHR, distance, start.dtype.bytes.bit_length() - 1)


def by_offsets(b: Builder, pointers: Value, anchor: Value, change: Callable[[Value], Value]) -> Value:
    """Rearranges pointers, by applying `change` to their offsets from the anchor."""
    start = anchor if anchor.dtype is pointers.dtype else b.bitcast(anchor, DType.U8)
    return b.bitcast(b.apply(Opcode.ADDPTR, start, change(element_of(b, pointers, start))), pointers.dtype)
