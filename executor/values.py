"""Run-time values, for a batch of programs at once.

An array has one leading axis for the programs, then the axes of its IR type. Any axis along which
the value is the same may have size 1, so broadcasts and uniform values cost nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..ir.dtypes import DType
from ..ir.nodes import Number
from ..ir.types import Shape

Array: TypeAlias = NDArray[Any]
Datum: TypeAlias = Any
"""An array, or one of the tuples of arrays below."""

NUMPY_DTYPES: dict[DType, np.dtype[Any]] = {
    dtype: np.dtype(getattr(ml_dtypes, dtype.array_name, dtype.array_name)) for dtype in DType
}


class Pointers(NamedTuple):
    buffer: Array
    """The position of the argument that each pointer came from."""
    element: Array


class Descriptor(NamedTuple):
    base: Pointers
    shape: Array
    strides: Array
    padding: Array


class Overflowed(NamedTuple):
    """Under the sanitizer, a value that integer overflow has reached in some lane."""

    data: Datum
    cause: Array
    """The number of the op that overflowed, or zero."""


def scalar(value: Number, dtype: DType) -> Array:
    return np.array([value], NUMPY_DTYPES[dtype])


def bits_of(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def stretched(array: Array, shape: Shape) -> Array:
    """The array, broadcast so that every axis of its IR type has its full size."""
    return array if array.shape[1:] == shape else np.broadcast_to(array, (len(array), *shape))


def plain(value: Datum) -> Datum:
    return value.data if isinstance(value, Overflowed) else value


def with_cause(value: Datum) -> Overflowed:
    if isinstance(value, Overflowed):
        return value
    leaf = value
    while isinstance(leaf, tuple):
        leaf = leaf[0]
    return Overflowed(value, np.zeros((1,) * leaf.ndim, np.int32))


def each_array(function: Callable[..., Array], *values: Datum) -> Datum:
    """Applies the function to the matching arrays of values of one type."""
    if any(isinstance(value, Overflowed) for value in values):
        values = tuple(map(with_cause, values))
    if isinstance(values[0], tuple):
        return type(values[0])(*(each_array(function, *parts) for parts in zip(*values, strict=True)))
    return function(*values)


def of_rows(value: Datum, rows: Array) -> Datum:
    """The value in some of the batch's programs."""
    return each_array(lambda array: array if len(array) == 1 else array[rows], value)


def merged(rows: Sequence[Array], values: Sequence[Datum]) -> Datum:
    """One value for the batch, from its value in each group of rows. The groups cover the batch."""

    def merge(*arrays: Array) -> Array:
        if len(arrays[0]) == 1 and all(array is arrays[0] for array in arrays):
            return arrays[0]
        shape = np.max([array.shape for array in arrays], axis=0)[1:]
        whole = np.empty((sum(map(len, rows)), *shape), arrays[0].dtype)
        for group, array in zip(rows, arrays, strict=True):
            whole[group] = array
        return whole

    return each_array(merge, *values)
