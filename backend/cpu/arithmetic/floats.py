"""The ops on floats whose results are exact, or correctly rounded."""

from __future__ import annotations

import math

from ....ir.dtypes import DType
from ..llvm import F64, I64, is_constant
from . import casts
from .terms import Term, exact_sum, fma, out_of_line, where


def _is_one_instruction(x: Term, y: Term) -> bool:
    return not x.on_x86 or is_constant(x.register) or is_constant(y.register)


# x86's instructions give their second operand for a tie or a NaN, so these take both orders and merge the bits.


def minimum(x: Term, y: Term) -> Term:
    if _is_one_instruction(x, y):
        return x.intrinsic("minimum", y)
    return (x.at_most(y).bits | y.at_most(x).bits).real


def maximum(x: Term, y: Term) -> Term:
    if _is_one_instruction(x, y):
        return x.intrinsic("maximum", y)
    unordered = x.compare("uno", y).to("sext", x.format.integer)
    return (x.at_least(y).bits & y.at_least(x).bits | unordered).real


@out_of_line
def remainder(x: Term, y: Term) -> Term:
    """Long division. Each round takes off as many bits of the quotient as a float holds."""
    b, layout, divisor = x.b, x.format, abs(y)
    start = where((abs(x) < math.inf) & (divisor > 0), abs(x), math.nan)
    normal = where(divisor < layout.least_normal, divisor * 2.0**layout.fraction, divisor)
    significand = (normal.bits & ~layout.exponent_mask | x.of(1).bits).real
    entry, loop, done = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(loop)
    b.position_at_end(loop)
    rest = Term(b, b.phi(x.register.type))
    power = (rest.bits & layout.exponent_mask).real
    step = (significand * (power * 2.0 ** (2 - layout.fraction))).at_least(divisor)
    less = fma(-(rest / step).intrinsic("trunc"), step, rest)
    after = where(rest >= divisor, where(less < 0, less + step, less), rest)
    rest.register.add_incoming(start.register, entry)
    rest.register.add_incoming(after.register, loop)
    b.cbranch(b.any((after >= divisor).register), loop, done)
    b.position_at_end(done)
    return after.times_sign_of(x)


def half_fma(dtype: DType, *operands: Term) -> Term:
    """`fma` on 16-bit floats. The product is exact in f64, and the sum is rounded to odd to avoid double rounding."""
    x, y, z = (operand.to("fpext", F64) for operand in operands)
    total, lost = exact_sum(x * y, z)
    inexact = (abs(lost) > 0).to("zext", I64)
    truncated = total.bits - ((total.bits ^ lost.bits) >> 63 & inexact)
    return casts.cast((truncated | inexact).real, DType.F64, dtype)
