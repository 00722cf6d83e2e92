"""How the executor runs elementwise ops."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..ir.nodes import Op
from . import casts
from .batch import Batch, Meaning
from .faults import DIVISION_BY_ZERO, DIVISION_OVERFLOWS, forbid
from .values import NUMPY_DTYPES, Array, Datum, Pointers, bits_of, each_array


def lanewise(function: Callable[..., Array]) -> Meaning:
    """The meaning of an op that applies the function, in f32 if its operands are 16-bit floats."""

    def meaning(batch: Batch, op: Op, *operands: Array) -> Array:
        if not op.operands[0].dtype.is_half:
            return function(*operands)
        result = function(*(operand.astype(np.float32) for operand in operands))
        return result.astype(NUMPY_DTYPES[op.result.dtype])

    return meaning


def _check_division(a: Array, b: Array) -> None:
    forbid(b == 0, DIVISION_BY_ZERO, a)
    if a.dtype.kind == "i" and (by_minus_one := b == -1).any():
        forbid(by_minus_one & (a == np.iinfo(a.dtype).min), DIVISION_OVERFLOWS, a)


def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.divide(a, b)
    _check_division(a, b)
    return a // b if a.min() >= 0 and b.min() > 0 else (a - np.fmod(a, b)) // b


def ceiling_divide(a: Array, b: Array) -> Array:
    _check_division(a, b)
    floor, rest = np.divmod(a, b)
    ceiling: Array = floor + (rest != 0)
    return ceiling


def remainder(a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        _check_division(a, b)
    return np.fmod(a, b)


def multiply_high(a: Array, b: Array) -> Array:
    if a.itemsize == 4:
        return (a.astype(np.uint64) * b >> 32).astype(np.uint32)
    low = 0xFFFFFFFF
    first = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32)
    second = (a & low) * (b >> 32) + (first & low)
    high: Array = (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32)
    return high


def power(base: Array, exponent: Array) -> Array:
    # Given one exponent for all lanes, NumPy turns 0.5 into a square root, which differs at -inf and -0.0.
    base, exponent = np.broadcast_arrays(base, exponent)
    return np.power(base, exponent.copy())


def _extreme(pick: np.ufunc, tie_bits: np.ufunc) -> Callable[[Array, Array], Array]:
    def function(a: Array, b: Array) -> Array:
        result: Array = pick(a, b)
        # The GPU puts -0.0 below 0.0, and NumPy gives either.
        if a.dtype.kind == "f" and (tied := a == b).any():
            return np.where(tied, tie_bits(bits_of(a), bits_of(b)).view(a.dtype), result)
        return result

    return function


minimum = _extreme(np.minimum, np.bitwise_or)
maximum = _extreme(np.maximum, np.bitwise_and)


def _masked(count: Array) -> Array:
    return count & 8 * count.itemsize - 1


def shift_left(a: Array, count: Array) -> Array:
    return np.left_shift(a, _masked(count))


def shift_right(a: Array, count: Array) -> Array:
    return np.right_shift(a, _masked(count))


def erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def select(batch: Batch, op: Op, condition: Array, a: Datum, b: Datum) -> Datum:
    if condition.size == 1:
        return a if condition.item() else b

    def chosen(x: Array, y: Array) -> Array:
        return x if x is y else np.where(condition, x, y)

    return each_array(chosen, a, b)


def cast(batch: Batch, op: Op, array: Array) -> Array:
    toward_zero = op.attrs.get("toward_zero", False)
    return casts.cast(array, op.operands[0].dtype, op.result.dtype, toward_zero=toward_zero)


def bitcast(batch: Batch, op: Op, array: Array | Pointers) -> Datum:
    if isinstance(array, Pointers):
        return batch.launch.memory.cast(array, op.operands[0].dtype, op.result.dtype)
    return array.view(NUMPY_DTYPES[op.result.dtype])


def add_to_pointers(batch: Batch, op: Op, pointers: Pointers, offsets: Array) -> Pointers:
    return Pointers(pointers.buffer, pointers.element + offsets)
