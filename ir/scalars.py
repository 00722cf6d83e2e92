"""Rust's release-mode arithmetic on Python numbers, for constant folding."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from .dtypes import FLOAT_FORMATS, DType
from .expr import truncating_div
from .nodes import Number
from .opcodes import Combine, Opcode


def wrap(value: int, dtype: DType) -> int:
    return (value - dtype.min) % (1 << dtype.bits) + dtype.min


def largest(dtype: DType) -> float:
    """The largest finite number of a float type."""
    digits, _, highest = FLOAT_FORMATS[dtype]
    return math.ldexp(2 - math.ldexp(1.0, (dtype is DType.F8E4M3) + 1 - digits), highest)


def fp8_bits(value: float, dtype: DType) -> int:
    """The fp8 encoding of a value that the dtype represents exactly."""
    digits, lowest, _ = FLOAT_FORMATS[dtype]
    if math.isnan(value):
        return 0x7F
    exponent = max(math.frexp(value)[1] - 1, lowest) if value else lowest
    size = (exponent - lowest << digits - 1) + int(math.ldexp(abs(value), digits - 1 - exponent))
    return size | 0x80 * (math.copysign(1, value) < 0)


def round_float(value: int | float, dtype: DType) -> float:
    """The nearest number of that type, ties to even, rounded once. fp8 saturates."""
    digits, lowest, highest = FLOAT_FORMATS[dtype]
    if dtype.is_fp8 and abs(value) > largest(dtype):
        return math.copysign(largest(dtype), value)
    if isinstance(value, int):
        excess = value.bit_length() - digits
        if excess > 0:
            kept, rest = divmod(value, 1 << excess)
            value = (kept + (2 * rest + (kept & 1) > 1 << excess)) << excess
        value = float(value)
    if dtype is DType.F64 or value == 0 or not math.isfinite(value):
        return value
    exponent = max(math.frexp(value)[1] - 1, lowest)
    if exponent > highest:
        return math.copysign(math.inf, value)
    unit = math.ldexp(1.0, exponent - digits + 1)
    magnitude = round(abs(value) / unit) * unit
    return math.copysign(magnitude if magnitude < math.ldexp(1.0, highest + 1) else math.inf, value)


def convert(value: Number, dtype: DType) -> Number:
    """`value as dtype`: integers wrap, and floats saturate with NaN as zero."""
    if dtype is DType.BOOL:
        return value != 0
    if dtype.is_float:
        return round_float(value, dtype)
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(max(dtype.min, min(dtype.max, value)))
    return wrap(value, dtype)


def neutral(kind: Combine, dtype: DType) -> Number:
    """The identity element of a reduction, such as 0 for a sum."""
    if kind in (Combine.MAX, Combine.MIN):
        low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
        return convert(low if kind is Combine.MAX else high, dtype)
    return convert(-1 if kind is Combine.AND else 0, dtype)


def _float_div(a: float, b: float) -> float:
    if b != 0:
        return a / b
    return math.nan if a == 0 or math.isnan(a) else math.copysign(math.inf, a) * math.copysign(1.0, b)


_Table = dict[Opcode, Callable[..., Any]]
_SHARED: _Table = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.NEG: operator.neg,
    Opcode.ABS: abs,
}
_COMPARISONS: _Table = {
    Opcode.LT: operator.lt,
    Opcode.LE: operator.le,
    Opcode.GT: operator.gt,
    Opcode.GE: operator.ge,
    Opcode.EQ: operator.eq,
    Opcode.NE: operator.ne,
}
_INTEGER: _Table = _SHARED | {
    Opcode.DIV: truncating_div,
    Opcode.REM: lambda a, b: a - truncating_div(a, b) * b,
    Opcode.CDIV: lambda a, b: -(-a // b),
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.XOR: operator.xor,
    Opcode.NOT: operator.invert,
}
_FLOAT: _Table = _SHARED | {Opcode.DIV: _float_div, Opcode.DIV_RN: _float_div}


def fold(code: Opcode, dtype: DType, operands: Sequence[Any]) -> Number | None:
    """The result of an op on constants of type `dtype`. None if it faults, or is left to run time."""
    if code in _COMPARISONS:
        return bool(_COMPARISONS[code](*operands))
    if dtype.is_float:
        return round_float(_FLOAT[code](*operands), dtype) if code in _FLOAT else None
    if code in (Opcode.SHL, Opcode.SHR):
        count = operands[1] & (dtype.bits - 1)
        return wrap(operands[0] << count if code is Opcode.SHL else operands[0] >> count, dtype)
    if code in (Opcode.DIV, Opcode.REM, Opcode.CDIV) and (
        operands[1] == 0 or (operands[0], operands[1]) == (dtype.min, -1)
    ):
        return None
    if code not in _INTEGER:
        return None
    result = wrap(_INTEGER[code](*map(int, operands)), dtype)
    return bool(result) if dtype is DType.BOOL else result
