"""The element types and their properties. Every launch imports this module, so it must stay quick to import."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class FloatFormat(NamedTuple):
    digits: int
    """Bits of the significand, with the leading one."""
    lowest: int
    """The exponent of the smallest normal number."""
    highest: int


class DType(StrEnum):
    """An element type. Each member equals its name, such as "f32", which signatures, plans and files store."""

    # The name, the bits, NumPy's and torch's name, `struct`'s code, and the type in C.
    BOOL = "bool", 1, "bool", "?", "bool"
    I8 = "i8", 8, "int8", "b", "int8_t"
    I16 = "i16", 16, "int16", "h", "int16_t"
    I32 = "i32", 32, "int32", "i", "int32_t"
    I64 = "i64", 64, "int64", "q", "int64_t"
    U8 = "u8", 8, "uint8", "B", "uint8_t"
    U16 = "u16", 16, "uint16", "H", "uint16_t"
    U32 = "u32", 32, "uint32", "I", "uint32_t"
    U64 = "u64", 64, "uint64", "Q", "uint64_t"
    F16 = "f16", 16, "float16", "e", ""
    BF16 = "bf16", 16, "bfloat16", "", ""
    F32 = "f32", 32, "float32", "f", "float"
    F64 = "f64", 64, "float64", "d", "double"
    F8E4M3 = "f8e4m3", 8, "float8_e4m3fn", "", ""
    F8E5M2 = "f8e5m2", 8, "float8_e5m2", "", ""

    def __new__(cls, name: str, *columns: object) -> DType:
        member = str.__new__(cls, name)
        member._value_ = name
        return member

    def __init__(
        self, name: str, bits: int = 0, array_name: str = "", struct_code: str = "", c_type: str = ""
    ):
        self.bits = bits
        self.bytes = max(1, bits // 8)
        self.array_name = array_name
        # These two are empty where there is no such type.
        self.struct_code = struct_code
        self.c_type = c_type
        self.is_float = "f" in name
        self.is_half = self.is_float and bits == 16
        self.is_fp8 = self.is_float and bits == 8
        """fp8 values can be moved, cast and passed to `dot`, but have no other arithmetic."""
        self.is_signed = name.startswith("i")
        self.is_int = name[0] in "iu"
        # The limits have meaning for integers and bool only.
        self.min: int = -(1 << (bits - 1)) if self.is_signed else 0
        self.max: int = (1 << (bits - self.is_signed)) - 1
        self.range = range(self.min, self.max + 1)

    @staticmethod
    def integer(bits: int, *, signed: bool) -> DType:
        return DTYPES[f"{'i' if signed else 'u'}{bits}"]


DTYPES: dict[str, DType] = {dtype.value: dtype for dtype in DType}
"""The dtypes by name. A look-up here is several times quicker than `DType(name)`."""
FLOAT_DTYPES = tuple(dtype for dtype in DType if dtype.is_float)
FLOAT_FORMATS = {
    DType.F8E4M3: FloatFormat(4, -6, 8),  # It has no infinity, and all ones is its only NaN.
    DType.F8E5M2: FloatFormat(3, -14, 15),
    DType.F16: FloatFormat(11, -14, 15),
    DType.BF16: FloatFormat(8, -126, 127),
    DType.F32: FloatFormat(24, -126, 127),
    DType.F64: FloatFormat(53, -1022, 1023),
}
