"""The ops on integers and bools."""

from __future__ import annotations

from ....ir.dtypes import DType
from ....ir.opcodes import DIVISIONS, Opcode
from ..llvm import F32, F64, I32, I64, is_constant
from .terms import Term, where

_INSTRUCTIONS = {
    Opcode.ADD: "add",
    Opcode.SUB: "sub",
    Opcode.MUL: "mul",
    Opcode.AND: "and_",
    Opcode.OR: "or_",
    Opcode.XOR: "xor",
}


def unary(code: Opcode, dtype: DType, x: Term) -> Term:
    if code is Opcode.ABS:
        return abs(x) if dtype.is_signed else x
    return -x if code is Opcode.NEG else ~x


def binary(code: Opcode, dtype: DType, x: Term, y: Term) -> Term:
    if code in DIVISIONS:
        return _divided(code, dtype, x, y)
    if code in (Opcode.MIN, Opcode.MAX):
        return x.intrinsic(f"{'s' if dtype.is_signed else 'u'}{code}", y)
    if code in (Opcode.SHL, Opcode.SHR):
        shift = "shl" if code is Opcode.SHL else "ashr" if dtype.is_signed else "lshr"
        return x.op(shift, y & dtype.bits - 1)
    if code is Opcode.MULHI:
        return _high_product(x, y)
    return x.op(_INSTRUCTIONS[code], y)


def _high_product(x: Term, y: Term) -> Term:
    if x.element == I32:
        return (x.to("zext", I64) * y.to("zext", I64) >> 32).to("trunc", I32)
    # Multiply by 32-bit halves. With 128-bit integers in a loop, LLVM may introduce a division, which calls a
    # library.
    low = 0xFFFFFFFF
    first = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    second = (x & low) * (y >> 32) + (first & low)
    return (x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)


def _divided(code: Opcode, dtype: DType, x: Term, y: Term) -> Term:
    by_multiplying = is_constant(y.register)  # LLVM multiplies by a constant's reciprocal.
    # A lane that would fault divides by one, so that LLVM can assume nothing from a division.
    faults = y.equals(0) | y.equals(-1) & x.equals(dtype.min) if dtype.is_signed else y.equals(0)
    y = where(faults, 1, y)
    if x.lanes == 1 or dtype.bits == 64 or by_multiplying:
        quotient = x.op("sdiv" if dtype.is_signed else "udiv", y)
    else:
        quotient = _quotient_by_floats(dtype, x, y)
    if code is Opcode.DIV:
        return quotient
    rest = x - quotient * y
    if code is Opcode.REM:
        return rest
    goes_up = ~rest.equals(0) & ((rest ^ y) >= 0) if dtype.is_signed else ~rest.equals(0)
    return quotient + goes_up.to("zext", x.element)


def _quotient_by_floats(dtype: DType, x: Term, y: Term) -> Term:
    """Divides through floats, since no processor divides vectors of integers.

    The reciprocal is made slightly too large: enough to outweigh two roundings, but too little to reach the next
    integer.
    """
    real, excess = (F64, 2.0**-40) if dtype.bits == 32 else (F32, 2.0**-20)
    conversion = "sitofp" if dtype.is_signed else "uitofp"
    quotient = x.to(conversion, real) * ((1 + excess) / y.to(conversion, real))
    return quotient.to("fptoui" if dtype is DType.U32 else "fptosi", I32).to("trunc", x.element)
