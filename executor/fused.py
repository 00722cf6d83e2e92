"""Fused multiply-add on NumPy: `a * b + c` with a single rounding."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from ..ir.dtypes import DType
from ..ir.nodes import Op
from . import casts
from .batch import Batch
from .values import Array

_ORDINARY = 2.0**-400, 2.0**400
"""For magnitudes in this range, no step of the f64 method overflows or loses bits to a subnormal."""


def multiply_add(batch: Batch, op: Op, *operands: Array) -> Array:
    a, b, c = (operand.astype(np.float64) for operand in operands)
    if op.result.dtype is not DType.F64:  # The product of narrower floats is exact in f64.
        return casts.cast(_sum_rounded_to_odd(a * b, c), DType.F64, op.result.dtype)
    # Boldo and Melquiond's method: the exact result is three terms, and the two small ones are summed first.
    product, product_error = _exact_product(a, b)
    total, total_error = _exact_sum(product, c)
    rest = _sum_rounded_to_odd(total_error, product_error)
    result = np.array(np.where(rest == 0, total, total + rest))
    unusual = np.broadcast_to(_is_unusual(a) | _is_unusual(b) | _is_unusual(c), result.shape)
    if unusual.any():
        lanes = (np.broadcast_to(each, result.shape)[unusual].tolist() for each in (a, b, c))
        result[unusual] = list(map(_by_fractions, *lanes))
    return result


def _exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    b_taken = total - a
    return total, (a - (total - b_taken)) + (b - b_taken)


def _exact_product(a: Array, b: Array) -> tuple[Array, Array]:
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Array) -> tuple[Array, Array]:
    """Two f64 of 26 bits each whose sum is x, so that their products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _sum_rounded_to_odd(a: Array, b: Array) -> Array:
    """`a + b`, rounded to odd, so that rounding it again to fewer bits gives the correctly rounded sum."""
    total, lost = _exact_sum(a, b)
    moves = (abs(lost) > 0) & (np.asarray(total).view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _is_unusual(x: Array) -> Array:
    unusual: Array = (x != 0) & ~((abs(x) > _ORDINARY[0]) & (abs(x) < _ORDINARY[1]))
    return unusual


def _by_fractions(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b) and a and b):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
