"""The types of IR values."""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

from .dtypes import DType

MAX_ELEMENTS = 2**16
"""Triton's compile time grows faster than the tile does: past this it runs for minutes."""
MAX_TENSOR_RANK = 16
MISALIGNED = 2**38
"""The out-of-bounds element number that, on a CPU, marks a misaligned pointer after a cast.

A cast also gives it to a pointer that is already half this far out.
"""


class Kind(Enum):
    NUMBER = "number"
    POINTER = "ptr"
    DESCRIPTOR = "desc"
    NUMBERS = "list"
    POINTERS = "ptrs"
    """This and `NUMBERS` are lists, which only a parameter can be."""


Shape = tuple[int, ...]


class Type(NamedTuple):
    """A scalar has shape (). A descriptor's shape is that of the block it moves."""

    dtype: DType
    shape: Shape = ()
    kind: Kind = Kind.NUMBER

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_number(self) -> bool:
        return self.kind is Kind.NUMBER

    @property
    def is_pointer(self) -> bool:
        return self.kind is Kind.POINTER

    @property
    def is_descriptor(self) -> bool:
        return self.kind is Kind.DESCRIPTOR

    @property
    def is_list(self) -> bool:
        return self.kind in (Kind.NUMBERS, Kind.POINTERS)

    @property
    def is_int(self) -> bool:
        return self.is_number and self.dtype.is_int

    def with_shape(self, shape: Shape) -> Type:
        return Type(self.dtype, shape, self.kind)

    def __str__(self) -> str:
        element = str(self.dtype) if self.is_number else f"{self.kind.value}<{self.dtype}>"
        return f"{element}[{'x'.join(map(str, self.shape))}]" if self.shape else element


BOOL = Type(DType.BOOL)
I32 = Type(DType.I32)
I64 = Type(DType.I64)


def pointer_to(dtype: DType) -> Type:
    return Type(dtype, (), Kind.POINTER)


def is_power_of_two(size: int) -> bool:
    return size > 0 and size & (size - 1) == 0


def padded(shape: Shape) -> Shape:
    """The shape with each size rounded up to a power of two, as the backends hold it."""
    return tuple(1 << (size - 1).bit_length() for size in shape)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
