"""`log`, `log2` and `pow`. Each splits its argument as `2^n (1 + f)`, and `log(1 + f)` is `2 atanh(f / (2 + f))`."""

from __future__ import annotations

import math

from .coefficients import LN2, LOG, LONG_LOG, TWO_THIRDS
from .exponentials import LOG2_E, long_exp
from .terms import Term, fma, ordered_sum, out_of_line, polynomial, where


def _split(x: Term) -> tuple[Term, Term]:
    """Range reduction for `x = 2^n (1 + f)`. Returns n and f, with `1 + f` between sqrt(1/2) and sqrt(2)."""
    layout = x.format
    is_subnormal = x < layout.least_normal
    bits = where(is_subnormal, x * 2.0**layout.fraction, x).bits
    n = (bits - x.of(math.sqrt(0.5)).bits).op("ashr", layout.fraction)
    f = (bits - (n << layout.fraction)).real - 1
    if layout.bits == 32:
        exponent = n.to("sitofp", layout.real)
    else:  # AVX2 cannot convert 64-bit integers.
        shifter = x.of(1.5 * 2.0**layout.fraction)
        exponent = (n + shifter.bits).real - shifter
    return exponent - where(is_subnormal, x.of(layout.fraction), 0), f


def _with_special_cases(x: Term, logarithm: Term) -> Term:
    """Handles zero, negatives, infinity and NaN. LLVM would turn a test of `0 < x < inf` into far slower code."""
    unbounded = logarithm.at_least(x - x.format.largest)
    return where(x > 0, unbounded, where(x.equals(0), -math.inf, x.of(math.nan)))


def _log1p(f: Term) -> Term:
    """`log(1 + f)`, with `s = f / (f + 2)`.

    Writing `2 s` as `f - s f` confines the rounding of s to the smaller term.
    """
    s = f / (f + 2)
    square = s * s
    return fma(s, fma(square, polynomial(square, LOG[f.format.bits]), -f), f)


def log(x: Term) -> Term:
    n, f = _split(x)
    return _with_special_cases(x, fma(n, math.log(2), _log1p(f)))


def log2(x: Term) -> Term:
    n, f = _split(x)
    return _with_special_cases(x, fma(_log1p(f), LOG2_E, n))


def _exact_product(x: Term, y: Term) -> tuple[Term, Term]:
    product = x * y
    return product, fma(x, y, -product)


def _long_log(x: Term) -> tuple[Term, Term]:
    """The logarithm as a head and a tail, for `pow`, whose `exp` multiplies the error by up to 745."""
    bits = x.format.bits
    n, f = _split(x)
    reciprocal = 1 / (f + 2)
    s = f * reciprocal
    s_tail = fma(-s, f, fma(s, -2, f)) * reciprocal
    square, square_tail = _exact_product(s, s)
    cube, cube_tail = _exact_product(square, s)
    factor, factor_tail = TWO_THIRDS[bits]
    cubic, tail = _exact_product(cube, x.of(factor))
    tail = fma(fma(square_tail, s, cube_tail), factor, tail)
    tail = fma(s_tail + s_tail, fma(square, square, square) + 1, tail)  # atanh has the slope `1 / (1 - s^2)`.
    tail = fma(cube, fma(square, polynomial(square, LONG_LOG[bits]), factor_tail), tail)
    head, first_loss = ordered_sum(s + s, cubic)
    head, second_loss = ordered_sum(n * LN2[bits][0], head)
    return ordered_sum(head, fma(n, LN2[bits][1], first_loss + second_loss) + tail)


@out_of_line
def power(x: Term, y: Term) -> Term:
    logarithm, tail = _long_log(abs(x))
    large = 2.0**x.format.bias  # It acts as infinity here, but multiplying it by zero gives no NaN.
    bounded = y.at_least(-large).at_most(large)
    product, loss = _exact_product(bounded, _with_special_cases(abs(x), logarithm))
    size = long_exp(product, fma(bounded, tail, loss))
    is_whole, half = y.intrinsic("trunc").equals(y), y * 0.5
    signed = where(half.intrinsic("trunc").equals(half), size, size.times_sign_of(x))
    finite_base = where(x > -math.inf, x, 0)
    result = where(is_whole, signed, where(finite_base < 0, math.nan, size))
    return where(where(x.equals(1), 0, y).equals(0), 1, result)
