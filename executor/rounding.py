"""Estimates how far rounding lets correct compiled code differ from the reference result, for `verify=True`.

Sums may be reordered, TF32 drops bits, and functions such as `exp` are approximate. Cancellation or a later
comparison can magnify those errors without bound. So the executor measures their effect, by running the kernel with
such errors injected.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import ml_dtypes
import numpy as np

from ..ir.analysis.dataflow import sources
from ..ir.dtypes import DType
from ..ir.nodes import Function, Op
from ..ir.opcodes import ELEMENTWISE, FLOAT_FUNCTIONS, LOOPS, Combine, Opcode, Precision
from .batch import Batch, Meaning
from .meanings import MEANINGS
from .values import Array, Pointers, stretched

TOLERANCES = {
    DType.F64: 1e-12,
    DType.F32: 1e-5,
    DType.F16: 2e-3,
    DType.BF16: 2e-2,
    DType.F8E4M3: 2**-3,
    DType.F8E5M2: 2**-2,
}
TF32_TOLERANCE = 3e-3
_TF32_ERROR = 2**-9
_FP8_SUM_ERROR = 2**-12
_ULPS = 4
_RANDOM_PAIRS = 4

_ROUNDING = ELEMENTWISE - {Opcode.SELECT, Opcode.BITCAST, Opcode.NEG, Opcode.ABS, Opcode.MIN, Opcode.MAX} | {
    Opcode.REDUCE, Opcode.FOLD, Opcode.SCAN, Opcode.DOT,
}  # fmt: skip
_APPROXIMATE = FLOAT_FUNCTIONS - {Opcode.SQRT_RN, Opcode.FLOOR, Opcode.CEIL} | {Opcode.DIV, Opcode.POW}
_SUMS = {Opcode.ADD, Opcode.SUB, Opcode.FMA}


def _is_tf32(op: Op) -> bool:
    return (
        op.code is Opcode.DOT
        and op.operands[0].dtype is DType.F32
        and op.attrs["precision"] in (Precision.TF32, Precision.TF32ROUNDED)
    )


def _is_coarse(op: Op) -> bool:
    """Whether the op is a `dot` with only TF32's precision.

    Tensor cores add fp8 products with about that few bits too.
    """
    return _is_tf32(op) or (op.code is Opcode.DOT and op.operands[0].dtype.is_fp8)


def tolerance_of(function: Function, dtype: DType, writers: Iterable[Op]) -> float:
    """The tolerance of the least precise arithmetic that feeds `writers`, as a fraction of the largest value."""
    if not dtype.is_float:
        return 0
    behind = sources(function, (op.operands[1] for op in writers), lambda value: True)
    ops = [(value.op, value.dtype) for value in behind if value.op and value.op.code in _ROUNDING]
    tolerances = [TF32_TOLERANCE if _is_coarse(op) else TOLERANCES.get(result, 0) for op, result in ops]
    return max([TOLERANCES[dtype], *tolerances])


def disturbances(function: Function) -> Iterator[dict[Opcode, Meaning]]:
    """Yields, for each run, op implementations that inject errors.

    Runs come in pairs with opposite signs, so a value near a threshold crosses it in one of them.
    """
    for seed in (None, *range(_RANDOM_PAIRS)):
        for direction in (1, -1):
            errors = _Errors(function, seed, direction)
            yield {
                **dict.fromkeys(_APPROXIMATE | _SUMS | {Opcode.MUL}, errors.elementwise),
                **{Opcode.REDUCE: errors.reduce, Opcode.DOT: errors.dot, Opcode.ATOMIC: errors.atomic},
            }


def _epsilon(array: Array) -> float:
    return float(ml_dtypes.finfo(array.dtype).eps)  # type: ignore[no-untyped-call]


def _widened(array: Array) -> Array:
    """The array in the dtype in which a GPU would add it, so that it overflows where the GPU may."""
    return array.astype(np.float32) if array.itemsize == 2 else array


class _Errors:
    """Injects rounding errors. With no seed they all have one sign, as in a long sum of similar terms."""

    def __init__(self, function: Function, seed: int | None, direction: int) -> None:
        self._random = None if seed is None else np.random.default_rng(seed)
        self._direction = direction
        ops = list(function.walk())
        self._in_loops = {inner for op in ops if op.code in LOOPS for inner in op.walk()}
        self._combining = {
            inner for op in ops if op.code in (Opcode.FOLD, Opcode.SCAN) for inner in op.walk()
        }

    def _signed(self, error: Array) -> Array:
        signs = (
            1 if self._random is None else 2 * self._random.integers(2, size=error.shape, dtype=np.int8) - 1
        )
        return error * (self._direction * signs)

    def _off_by(self, exact: Array, error: Array) -> Array:
        moved = (exact.astype(np.float64) + self._signed(error)).astype(exact.dtype)
        return np.where(np.isfinite(exact), moved, exact)

    def _scaled(self, exact: Array, share: float | Array) -> Array:
        return self._off_by(exact, exact.astype(np.float64) * share)

    def elementwise(self, batch: Batch, op: Op, *operands: Array) -> Array:
        exact: Array = MEANINGS[op.code](batch, op, *operands)
        dtype = op.result.dtype
        if not dtype.is_float:
            return exact
        if op.code in _APPROXIMATE or op in self._combining:
            if dtype.is_half:  # It is computed in f32, so only the last rounding can differ.
                return self._scaled(exact, _epsilon(exact))
            # The GPU computes exp(x) as exp2 of a rounded product, so the error grows with x.
            magnified = np.minimum(np.abs(operands[0]), 1000) if op.code is Opcode.EXP else 0
            return self._scaled(exact, (_ULPS + magnified) * _epsilon(exact))
        may_be_reordered = op.code in _SUMS and op in self._in_loops and not dtype.is_half
        return self._scaled(exact, _epsilon(exact)) if may_be_reordered else exact

    def reduce(self, batch: Batch, op: Op, terms: Array) -> Array:
        exact: Array = MEANINGS[op.code](batch, op, terms)
        if not op.result.dtype.is_float or op.attrs["kind"] != Combine.ADD:
            return exact
        sizes = stretched(np.abs(_widened(terms)), op.operands[0].shape).sum(op.attrs["axis"] + 1)
        return self._off_by(exact, _ULPS * _epsilon(sizes) * sizes)

    def dot(self, batch: Batch, op: Op, a: Array, b: Array, start: Array) -> Array:
        if not op.result.dtype.is_float:
            return MEANINGS[op.code](batch, op, a, b, start)  # type: ignore[no-any-return]
        if _is_tf32(op):
            a, b = self._scaled(a, _TF32_ERROR), self._scaled(b, _TF32_ERROR)
        exact: Array = MEANINGS[op.code](batch, op, a, b, start)
        sizes = MEANINGS[op.code](batch, op, np.abs(a), np.abs(b), np.abs(_widened(start)))
        return self._off_by(exact, (_FP8_SUM_ERROR if a.itemsize == 1 else _ULPS * _epsilon(sizes)) * sizes)

    def atomic(self, batch: Batch, op: Op, pointers: Pointers, terms: Array, mask: Array) -> Array:
        found: Array = MEANINGS[op.code](batch, op, pointers, terms, mask)
        if not op.result.dtype.is_float or op.attrs["kind"] != Combine.ADD:
            return found
        memory = batch.launch.memory
        for access in memory.accesses(batch.programs, op, pointers, mask, found.shape):
            array, slots = memory.arrays[access.buffer], access.slots.ravel()
            sizes = np.abs(array[slots].astype(np.float64)) + np.abs(
                access.of(terms).ravel().astype(np.float64)
            )
            # An atomic in f32 flushes subnormals.
            flushed = np.finfo(np.float32).tiny * (op.result.dtype is DType.F32)
            distinct, places = np.unique(slots, return_inverse=True)
            errors = np.bincount(places, self._signed(_epsilon(array) * sizes + flushed))
            totals = array[distinct]
            array[distinct] = np.where(
                np.isfinite(totals), (totals.astype(np.float64) + errors).astype(array.dtype), totals
            )
        return found
