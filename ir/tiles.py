"""The pointers and mask of one block of a strided view."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from .builder import Builder
from .dtypes import DType
from .nodes import Value
from .opcodes import Opcode
from .types import Shape


def tile_pointers(
    b: Builder,
    base: Value,
    shape: Sequence[Value],
    strides: Sequence[Value],
    offsets: Sequence[Value],
    block: Shape,
    checked_axes: Collection[int],
    address_type: DType = DType.I64,
) -> tuple[Value, Value]:
    """Builds the block's pointers and its mask, which is false where an index on one of `checked_axes` is out of range.

    `address_type` may be i32 if the offset of every element inside the shape is known to fit an i32.
    """
    pointers, inside = base, b.mask(True)
    for axis, size in enumerate(block):
        # An index that wraps becomes negative, so it is masked off, as the unwrapped index would be.
        index = b.along(b.add(b.arange(size), offsets[axis]), axis, len(block))
        distance = b.mul(b.cast(index, address_type), b.cast(strides[axis], address_type))
        pointers = b.apply(Opcode.ADDPTR, pointers, distance)
        if axis in checked_axes:
            inside = b.all_of(inside, b.all_of(b.apply(Opcode.GE, index, 0), b.less(index, shape[axis])))
    return b.broadcast(pointers, block), b.broadcast(inside, block)
