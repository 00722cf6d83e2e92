"""What each elementwise op of the IR becomes."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence

from ....ir import scalars
from ....ir.dtypes import DType
from ....ir.nodes import Number
from ....ir.opcodes import Opcode
from ..llvm import Builder, Register, constant, element_type, vector_of
from . import casts, exponentials, floats, integers, logarithms, trigonometry
from .terms import Term, fma

_RELATIONS = {
    Opcode.LT: "<",
    Opcode.LE: "<=",
    Opcode.GT: ">",
    Opcode.GE: ">=",
    Opcode.EQ: "==",
    Opcode.NE: "!=",
}
_ON_FLOATS: dict[Opcode, Callable[..., Term]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.DIV: operator.truediv,
    Opcode.DIV_RN: operator.truediv,
    Opcode.REM: floats.remainder,
    Opcode.MIN: floats.minimum,
    Opcode.MAX: floats.maximum,
    Opcode.NEG: operator.neg,
    Opcode.ABS: operator.abs,
    Opcode.SQRT: lambda x: x.intrinsic("sqrt"),
    Opcode.SQRT_RN: lambda x: x.intrinsic("sqrt"),
    Opcode.RSQRT: lambda x: 1 / x.intrinsic("sqrt"),
    Opcode.FLOOR: lambda x: x.intrinsic("floor"),
    Opcode.CEIL: lambda x: x.intrinsic("ceil"),
    Opcode.FMA: fma,
    Opcode.EXP: exponentials.exp,
    Opcode.EXP2: exponentials.exp2,
    Opcode.TANH: exponentials.tanh,
    Opcode.ERF: exponentials.erf,
    Opcode.LOG: logarithms.log,
    Opcode.LOG2: logarithms.log2,
    Opcode.POW: logarithms.power,
    Opcode.SIN: trigonometry.sin,
    Opcode.COS: trigonometry.cos,
    Opcode.ATAN: trigonometry.atan,
}


def number(value: Number, dtype: DType, lanes: int = 1) -> Register:
    """A constant of the IR."""
    value = scalars.convert(value, dtype)
    if dtype is DType.F16:
        (value,) = struct.unpack("<H", struct.pack("<e", value))
    elif dtype.is_fp8:
        value = scalars.fp8_bits(value, dtype)
    elif dtype is DType.BF16:
        _, value = struct.unpack("<HH", struct.pack("<f", value))
    return constant(vector_of(element_type(dtype), lanes), value)


def cast(b: Builder, value: Register, source: DType, target: DType, toward_zero: bool = False) -> Register:
    return casts.cast(Term(b, value), source, target, toward_zero).register


def apply(b: Builder, code: Opcode, dtype: DType, operands: Sequence[Register]) -> Register:
    """Any op from ADD to FMA, on operands of that dtype and of one width.

    An integer division by zero, or of the least number by -1, gives some number and does not trap.
    """
    terms = [Term(b, operand) for operand in operands]
    if dtype.is_half and code in (Opcode.NEG, Opcode.ABS):
        return (terms[0] ^ 0x8000 if code is Opcode.NEG else terms[0] & 0x7FFF).register
    if dtype.is_half:
        terms = [casts.widened(term, dtype) for term in terms]
    if code in _RELATIONS:
        if dtype.is_float:
            compare = b.fcmp_unordered if code is Opcode.NE else b.fcmp_ordered
        else:
            compare = b.icmp_signed if dtype.is_signed else b.icmp_unsigned
        return compare(_RELATIONS[code], *(term.register for term in terms))
    if not dtype.is_float:
        result = (
            integers.unary(code, dtype, *terms) if len(terms) == 1 else integers.binary(code, dtype, *terms)
        )
    elif not dtype.is_half:
        result = _ON_FLOATS[code](*terms)
    elif code is Opcode.FMA:
        result = floats.half_fma(dtype, *terms)
    else:
        result = casts.rounded(_ON_FLOATS[code](*terms), dtype)
    return result.register
