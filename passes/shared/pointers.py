"""Pointers as numbers, for the ops that take no pointers."""

from __future__ import annotations

from collections.abc import Callable

from ...ir.builder import Builder
from ...ir.dtypes import DType
from ...ir.nodes import Value
from ...ir.opcodes import Opcode


def element_of(b: Builder, pointers: Value, start: Value) -> Value:
    """How many of its elements they lie past `start`, as i64."""
    distance = b.sub(b.apply(Opcode.ADDRESS, pointers), b.apply(Opcode.ADDRESS, start))
    return b.apply(Opcode.SHR, distance, start.dtype.bytes.bit_length() - 1)


def by_offsets(b: Builder, pointers: Value, anchor: Value, change: Callable[[Value], Value]) -> Value:
    """The pointers whose offsets from the anchor are what `change` picks among those of the given ones."""
    start = anchor if anchor.dtype is pointers.dtype else b.bitcast(anchor, DType.U8)
    return b.bitcast(b.apply(Opcode.ADDPTR, start, change(element_of(b, pointers, start))), pointers.dtype)
