"""`exp`, and the functions that are made from it. Each splits its argument as `n log(2) + r`, with r small."""

from __future__ import annotations

import math

from .coefficients import ERF, EXP, EXP2, LN2, LONG_ERF
from .terms import SINGLE, Format, Term, fma, nearest_integer, ordered_sum, polynomial, where

LOG2_E = 1 / math.log(2)


def _reach(layout: Format) -> int:
    """An exponent so large that two to its power overflows, and two to its negative rounds to zero."""
    return layout.bias + layout.fraction + 2


def _split(x: Term, offset: int) -> tuple[Term, Term]:
    """Range reduction for `x = n log(2) + r`. Returns r, and an integer with `n + offset` in its low bits."""
    n, biased = nearest_integer(x, LOG2_E, offset)
    high, low = LN2[x.format.bits]
    return fma(n, -low, fma(n, -high, x)), biased


def _scaled(x: Term, twice_biased: Term) -> Term:
    """`x * 2^n`. The power may not fit a float, so it is applied as two factors, of which only the second rounds."""
    fraction = x.format.fraction
    first = twice_biased >> 1 << fraction
    return x * first.real * ((twice_biased << fraction) - first).real


def _clamped(x: Term, limit: float) -> Term:
    return x.at_least(-limit).at_most(limit)


def exp(x: Term) -> Term:
    layout = x.format
    r, twice_biased = _split(_clamped(x, _reach(layout) / LOG2_E), 2 * layout.bias)
    return _scaled(fma(fma(polynomial(r, EXP[layout.bits]), r, 1), r, 1), twice_biased)


def long_exp(x: Term, tail: Term) -> Term:
    """`exp(x + tail)` in extended precision, so that a result which a float can represent comes out exact."""
    layout = x.format
    limit = _reach(layout) / LOG2_E
    x, tail = _clamped(x, limit), where(abs(x) < limit, tail, 0)
    n, twice_biased = nearest_integer(x, LOG2_E, 2 * layout.bias)
    high, low = LN2[layout.bits]
    r_head, r_tail = fma(n, -high, x), fma(n, -low, tail)
    r = r_head + r_tail
    head, loss = ordered_sum(x.of(1), r_head)
    return _scaled(head + fma(r * r, polynomial(r, EXP[layout.bits]), loss + r_tail), twice_biased)


def exp2(x: Term) -> Term:
    layout = x.format
    x = _clamped(x, _reach(layout))
    n, twice_biased = nearest_integer(x, 1, 2 * layout.bias)
    r = x - n
    first, *rest = EXP2[layout.bits]
    return _scaled(fma(fma(polynomial(r, rest), r, first), r, 1), twice_biased)


def _expm1(x: Term) -> Term:
    """`exp(x) - 1`, where `exp(x)` is far from overflow and underflow."""
    r, biased = _split(x, x.format.bias)
    power = (biased << x.format.fraction).real
    return fma(power, fma(r * r, polynomial(r, EXP[x.format.bits]), r), power - 1)


def tanh(x: Term) -> Term:
    size = abs(x).at_most(10 if x.format is SINGLE else 20)  # From there on, the result is 1.
    grown = _expm1(size + size)
    return (grown / (grown + 2)).times_sign_of(x)


def erf(x: Term) -> Term:
    """Computes erf as `1 - exp(-u)`. One polynomial fits u all the way from 0 to where erf rounds to 1."""
    if x.format is SINGLE:
        size = abs(x).at_most(4)
        excess = polynomial(size, ERF[32])
    else:
        size = abs(x).at_most(6)
        excess = size + polynomial(size / (size + 4), LONG_ERF[64])
    return _expm1(-fma(size, excess, size)).intrinsic("copysign", x)
