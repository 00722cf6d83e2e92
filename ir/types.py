"""Element types and the types of IR values."""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

MAX_ELEMENTS = 2**16
"""Triton's compile time grows faster than the tile does: past this it runs for minutes."""
MAX_TENSOR_RANK = 16


class DType(Enum):
    BOOL = "bool"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    U8 = "u8"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"

    def __init__(self, name: str) -> None:
        self.bits = 1 if name == "bool" else int(name.lstrip("iubf"))
        self.bytes = max(1, self.bits // 8)
        self.is_float = "f" in name
        self.is_half = self.is_float and self.bits == 16
        self.is_signed = name.startswith("i")
        self.is_int = name[0] in "iu"
        # The limits have meaning for integers and bool only.
        self.min: int = -(1 << (self.bits - 1)) if self.is_signed else 0
        self.max: int = (1 << (self.bits - self.is_signed)) - 1

    def __str__(self) -> str:
        return str(self.value)

    @staticmethod
    def integer(bits: int, *, signed: bool) -> DType:
        return DType(f"{'i' if signed else 'u'}{bits}")


class Kind(Enum):
    NUMBER = "number"
    POINTER = "ptr"
    DESCRIPTOR = "desc"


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
