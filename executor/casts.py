"""Rust's `as` on arrays. Every conversion rounds once."""

from __future__ import annotations

import numpy as np

from ..ir.dtypes import DType
from ..ir.scalars import largest
from .values import NUMPY_DTYPES, Array, bits_of


def cast(array: Array, source: DType, target: DType, *, toward_zero: bool = False) -> Array:
    if source.is_half or source.is_fp8:
        array, source = array.astype(np.float32), DType.F32
    if target is DType.BOOL:
        return array.astype(np.bool_)
    if source.is_float and target.is_int:
        return _saturated(array.astype(np.float64), target)
    if target.is_fp8:
        limit = largest(target)
        return _odd_f32(np.clip(array.astype(np.float64), -limit, limit)).astype(NUMPY_DTYPES[target])
    if target.is_half and source is not DType.F32:
        array = _odd_f32(_odd_f64(array) if source.is_int and source.bits == 64 else array.astype(np.float64))
    return _truncated(array, target) if toward_zero else array.astype(NUMPY_DTYPES[target])


def _saturated(array: Array, target: DType) -> Array:
    # No f64 equals the largest 64-bit integer, so values at the top of the range are handled separately.
    too_large = array >= float(target.max + 1)
    result = np.where(too_large | np.isnan(array), 0, np.maximum(array, float(target.min)))
    result = result.astype(NUMPY_DTYPES[target])
    result[too_large] = target.max
    return result


def _truncated(array: Array, target: DType) -> Array:
    nearest = array.astype(NUMPY_DTYPES[target])
    bits_of(nearest)[np.abs(nearest.astype(array.dtype)) > np.abs(array)] -= 1
    return nearest


# These round to odd, which avoids double rounding: an inexact intermediate result is never a tie for the next
# rounding.


def _odd_f32(array: Array) -> Array:
    result = _truncated(array, DType.F32)
    bits_of(result)[np.abs(result) < np.abs(array)] |= 1
    return result


def _odd_f64(integers: Array) -> Array:
    magnitude = np.abs(integers).astype(np.uint64)
    shortened = (magnitude >> 11 | (magnitude & 0x7FF != 0)) << 11
    result: Array = np.where(magnitude >> 53, shortened, magnitude).astype(np.float64)
    return np.where(integers < 0, -result, result)
