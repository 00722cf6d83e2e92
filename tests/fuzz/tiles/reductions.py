"""Expressions that combine the elements of a tile: reductions, scans, sorts, histograms and dots."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tests.fuzz.machine import INTEGERS, Invalid
from tests.fuzz.tiles.numbers import FLOATS, NUMBERS, exact, storage
from tests.fuzz.tiles.values import apply, flag, option

_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "xor_sum": np.bitwise_xor}
_TF32_EXACT = 2**11


class Combiner(NamedTuple):
    """An associative function of the scalars `a` and `b`."""

    body: str
    dtypes: list
    function: Callable
    adds: bool = False


COMMUTATIVE = [
    Combiner("a + b", NUMBERS, np.add, adds=True),
    Combiner("if a > b { a } else { b }", NUMBERS, np.maximum),
    Combiner("a.min(b)", NUMBERS, np.minimum),
    Combiner("a + b + 1", INTEGERS, lambda a, b: a + b + 1),
    Combiner("a ^ b", [*INTEGERS, "bool"], np.bitwise_xor),
    Combiner("a | b", ["bool"], np.bitwise_or),
    Combiner("(a | 1) * (b | 1)", INTEGERS, lambda a, b: (a | 1) * (b | 1)),
]
ORDERED = [
    # Shifts and mirrors of a line, one after the other. The lowest bit says which.
    Combiner(
        "if (b & 1) == 1 { b - a } else { b + a }", INTEGERS, lambda a, b: np.where(b & 1, b - a, b + a)
    ),
    # A sum that starts afresh at each negative element. The sign records that it has met one.
    Combiner(
        "if b < 0.0 { b } else if a < 0.0 { a - b } else { a + b }",
        FLOATS,
        lambda a, b: np.where(b < 0, b, np.where(a < 0, a - b, a + b)),
        adds=True,
    ),
    Combiner("if b > ZERO { b } else { a }", NUMBERS, lambda a, b: np.where(b > 0, b, a)),
]


def _summed_in(dtype):
    return "f32" if dtype in ("f16", "bf16") else dtype


def _reduced_shape(x, axis, keep):
    kept = [1 if axis in (None, at) else size for at, size in enumerate(x.shape)]
    return kept if keep else [size for at, size in enumerate(kept) if axis not in (None, at)]


def reduce(name, x, axis, keep=False):
    axes = tuple(range(1, x.rank + 1)) if axis is None else axis + 1

    def compute(value):
        if name == "sum" and x.dtype in FLOATS:
            exact(np.abs(value).sum(axes), _summed_in(x.dtype))
        result = _UFUNCS[name].reduce(value, axes, value.dtype, keepdims=keep)
        return exact(result, x.dtype) if name == "sum" else result

    text = f"T::{name}({x}, {option(axis)}, {flag(keep)})"
    return apply(text, x.dtype, _reduced_shape(x, axis, keep), compute, x)


def index_of(name, x, axis, first, keep=False):
    """`name` is "argmax" or "argmin", and `first` says which of equal elements wins."""

    def compute(value):
        if first:
            return getattr(np, name)(value, axis + 1)
        return x.shape[axis] - 1 - getattr(np, name)(np.flip(value, axis + 1), axis + 1)

    text = f"T::{name}({x}, {axis}, {flag(first)}, {flag(keep)})"
    return apply(text, "i32", _reduced_shape(x, axis, keep), compute, x)


def with_indices(name, x, axis, first):
    """The largest or smallest elements, and their indices."""
    pair, halves = (
        f"T::{name}_with_indices({x}, {axis}, {flag(first)})",
        (reduce(name, x, axis), index_of(f"arg{name}", x, axis, first)),
    )
    return [replace(half, text=f"{pair}.{number}") for number, half in enumerate(halves)]


def _running(combiner, value, axis, reverse, dtype):
    if combiner.adds and dtype in FLOATS:
        exact(np.abs(value).sum(axis + 1), dtype)
    totals = np.moveaxis(np.flip(value, axis + 1) if reverse else value, axis + 1, 0).copy()
    distance = 1
    while distance < len(totals):
        totals[distance:] = combiner.function(totals[:-distance], totals[distance:])
        distance *= 2
    return np.moveaxis(totals[::-1] if reverse else totals, 0, axis + 1)


def fold(x, axis, function_name, combiner, keep=False):
    def compute(value):
        return _running(combiner, value, axis, False, x.dtype).take(-1, axis + 1)

    text = f"T::reduce::<{x.dtype}, {x.dtype}>({x}, {axis}, {function_name}, {flag(keep)})"
    return apply(text, x.dtype, _reduced_shape(x, axis, keep), compute, x)


def scan(x, axis, function_name, combiner, reverse):
    text = f"T::associative_scan({x}, {axis}, {function_name}, {flag(reverse)})"
    return apply(text, x.dtype, x.shape, lambda v: _running(combiner, v, axis, reverse, x.dtype), x)


def cumulative(name, x, axis, reverse):
    """The floats of a "cumprod" are all 1 or -1."""
    combiner = Combiner("", NUMBERS, np.add if name == "cumsum" else np.multiply, adds=name == "cumsum")

    def compute(value):
        return exact(_running(combiner, value, axis, reverse, _summed_in(x.dtype)), x.dtype)

    return apply(f"T::{name}({x}, {axis}, {flag(reverse)})", x.dtype, x.shape, compute, x)


SUM_AT_LARGEST_KEY = "if a.1 > b.1 { a } else if a.1 < b.1 { b } else { (a.0 + b.0, a.1) }"
SEGMENTED_SUM = "if b.1 > 1 { b } else { (a.0 + b.0, a.1.max(b.1)) }"


def sum_at_largest_key(x, keys, function_name, axis):
    def compute(value, key):
        return np.where(key == key.max(axis + 1, keepdims=True), value, 0).sum(axis + 1, value.dtype)

    text = f"T::reduce(({x}, {keys}), {axis}, {function_name}).0"
    return apply(text, x.dtype, _reduced_shape(x, axis, False), compute, x, keys)


def segmented_sum(x, keys, function_name, axis, reverse):
    """It starts afresh at each key over 1."""

    def compute(value, key):
        totals, starts = (
            np.moveaxis(each, axis + 1, 0)[:: -1 if reverse else 1].copy() for each in (value, key > 1)
        )
        for at in range(1, len(totals)):
            totals[at] += np.where(starts[at], 0, totals[at - 1])
        return np.moveaxis(totals[:: -1 if reverse else 1], 0, axis + 1)

    text = f"T::associative_scan(({x}, {keys}), {axis}, {function_name}, {flag(reverse)}).0"
    return apply(text, x.dtype, x.shape, compute, x, keys)


def topk(x, count, axis):
    def compute(value):
        return np.flip(np.sort(value, axis + 1), axis + 1).take(range(count), axis + 1)

    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return apply(f"T::topk({x}, {count}, Some({axis}))", x.dtype, shape, compute, x)


def sort(x, axis, descending):
    def compute(value):
        result = np.sort(value, axis + 1)
        return np.flip(result, axis + 1) if descending else result

    return apply(f"T::sort({x}, Some({axis}), {flag(descending)})", x.dtype, x.shape, compute, x)


def histogram(x, bins, mask=None):
    def compute(value, counted=True):
        counted = counted & (value >= 0) & (value < bins)
        places = np.nonzero(counted)[0] * bins + value[counted]
        return np.bincount(places, minlength=len(value) * bins)

    text = f"T::histogram({x}, {bins}, {option(mask)})"
    return apply(text, "i32", (bins,), compute, x, *([mask] if mask else []))


def dot(a, b, total, dtype, precision):
    def compute(left, right, start=0):
        left, right = left.astype(storage(dtype)), right.astype(storage(dtype))
        if dtype in FLOATS:
            exact(np.abs(left) @ np.abs(right) + np.abs(start), _summed_in(dtype))
            # TF32x3 leaves out the product of the two operands' lower parts.
            too_long = [np.abs(side).max() > _TF32_EXACT for side in (left, right)]
            if a.dtype == "f32" and precision != "IEEE" and (any if precision == "TF32" else all)(too_long):
                raise Invalid("an operand is too long for TF32")
        return exact(left @ right + start, dtype)

    text = f"T::dot::<{a.dtype}, {dtype}>({a}, {b}, {option(total)}, InputPrecision::{precision})"
    return apply(text, dtype, (*a.shape[:-1], b.shape[-1]), compute, a, b, *([total] if total else []))
