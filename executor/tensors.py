"""Ops that make, rearrange and contract tensors."""

from __future__ import annotations

import math

import numpy as np

from ..ir.nodes import Op
from ..ir.opcodes import Combine
from .batch import Batch
from .faults import bad_index, forbid
from .values import NUMPY_DTYPES, Array, Datum, each_array, scalar, stretched

COMBINERS: dict[Combine, np.ufunc] = {
    Combine.ADD: np.add,
    Combine.MAX: np.maximum,
    Combine.MIN: np.minimum,
    Combine.AND: np.bitwise_and,
    Combine.OR: np.bitwise_or,
    Combine.XOR: np.bitwise_xor,
}


def const(batch: Batch, op: Op) -> Array:
    return scalar(op.attrs["value"], op.result.dtype)


def program_id(batch: Batch, op: Op) -> Array:
    grid, axis = batch.launch.grid, op.attrs["axis"]
    ids: Array = (batch.programs // math.prod(grid[:axis]) % grid[axis]).astype(np.int32)
    return ids[:1] if (ids == ids[0]).all() else ids


def num_programs(batch: Batch, op: Op) -> Array:
    return scalar(batch.launch.grid[op.attrs["axis"]], op.result.dtype)


def arange(batch: Batch, op: Op) -> Array:
    return np.arange(op.attrs["start"], op.attrs["start"] + op.result.type.size, dtype=np.int32)[None]


def broadcast(batch: Batch, op: Op, value: Datum) -> Datum:
    if op.operands[0].shape:
        return value
    return each_array(lambda array: array.reshape(-1, *(1,) * op.result.type.rank), value)


def expand_dims(batch: Batch, op: Op, value: Datum) -> Datum:
    return each_array(lambda array: np.expand_dims(array, op.attrs["axis"] + 1), value)


def reshape(batch: Batch, op: Op, value: Datum) -> Datum:
    def reshaped(array: Array) -> Array:
        if array.size == len(array):
            return array.reshape(-1, *(1,) * op.result.type.rank)
        return stretched(array, op.operands[0].shape).reshape(-1, *op.result.shape)

    return each_array(reshaped, value)


def transpose(batch: Batch, op: Op, value: Datum) -> Datum:
    return each_array(lambda array: array.transpose(0, *(axis + 1 for axis in op.attrs["order"])), value)


def join(batch: Batch, op: Op, a: Datum, b: Datum) -> Datum:
    return each_array(lambda x, y: np.stack(np.broadcast_arrays(x, y), axis=-1), a, b)


def split(batch: Batch, op: Op, value: Datum) -> list[Datum]:
    return [each_array(lambda array: array[..., 0], value), each_array(lambda array: array[..., -1], value)]


def slice_(batch: Batch, op: Op, value: Datum) -> Datum:
    axis, start = op.attrs["axis"], op.attrs["start"]
    wanted = (*[slice(None)] * (axis + 1), slice(start, start + op.result.shape[axis]))
    return each_array(lambda array: stretched(array, op.operands[0].shape)[wanted], value)


def concat(batch: Batch, op: Op, a: Datum, b: Datum) -> Datum:
    def joined(*arrays: Array) -> Array:
        rows = max(map(len, arrays))
        parts = [
            np.broadcast_to(array, (rows, *part.shape))
            for array, part in zip(arrays, op.operands, strict=True)
        ]
        return np.concatenate(parts, op.attrs["axis"] + 1)

    return each_array(joined, a, b)


def gather(batch: Batch, op: Op, source: Datum, index: Array) -> Datum:
    shape, axis = op.operands[0].shape, op.attrs["axis"]
    outside = (index < 0) | (index >= shape[axis])
    forbid(outside, bad_index(op), index)
    return each_array(lambda array: np.take_along_axis(stretched(array, shape), index, axis + 1), source)


def histogram(batch: Batch, op: Op, values: Array, mask: Array) -> Array:
    bins = op.result.type.size
    values, mask = np.broadcast_arrays(stretched(values, op.operands[0].shape), mask)
    slots = values + bins * np.arange(len(values))[:, None]
    counts = np.bincount(slots[mask & (values >= 0) & (values < bins)], minlength=bins * len(values))
    return counts.reshape(-1, bins).astype(np.int32)


def reduce(batch: Batch, op: Op, array: Array) -> Array:
    dtype = op.result.dtype
    # NumPy sums an inner axis pairwise but an outer one in a chain, whose f32 error grows with its length.
    working = np.float64 if dtype.is_float else array.dtype
    whole = stretched(array, op.operands[0].shape)
    result: Array = COMBINERS[op.attrs["kind"]].reduce(whole, op.attrs["axis"] + 1, dtype=working)
    return result.astype(NUMPY_DTYPES[dtype], copy=False)


def dot(batch: Batch, op: Op, a: Array, b: Array, accumulator: Array) -> Array:
    a, b = a.astype(accumulator.dtype, copy=False), b.astype(accumulator.dtype, copy=False)
    result: Array = stretched(a, op.operands[0].shape) @ stretched(b, op.operands[1].shape) + accumulator
    return result
