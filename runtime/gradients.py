"""Checks the strides of a derived kernel's gradients at launch, since no host program sees strides."""

from __future__ import annotations

import ctypes
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..ir.dtypes import DTYPES
from ..ir.errors import LaunchError
from ..ir.signature import Derivation
from . import cuda, streams
from .arguments import Call
from .arrays import CPU, Array


def require_layouts(derivation: Derivation, arrays: Mapping[str, Array]) -> None:
    """Refuses a gradient whose strides differ from its buffer's.

    One of another shape, such as a flat one, is trusted.
    """
    for name, gradient in (*derivation.outputs, *derivation.inputs):
        buffer, own = arrays[name], arrays[gradient]
        if not (buffer.extent and own.extent) or tuple(buffer.shape) != tuple(own.shape):
            continue
        wanted, found = _strides(buffer), _strides(own)
        if any(size > 1 and a != b for size, a, b in zip(own.shape, wanted, found, strict=True)):
            raise LaunchError(
                f"`{gradient}` has strides {found} and `{name}` {wanted}, but a gradient is laid out as its buffer is"
            )
    for name, gradient in derivation.inputs:
        if name in dict(derivation.outputs) and has_gaps(arrays[gradient]):
            raise LaunchError(f"`{name}` is updated in place, so `{gradient}` cannot be a view with gaps")


def needs_no_gaps(derivation: Derivation, input_name: str) -> bool:
    """Whether the kernel writes all the memory between the first element of that input's gradient and the last."""
    return derivation.overwrite or input_name in dict(derivation.outputs)


def suits(buffer: Any, gradient: Any, may_have_gaps: bool) -> bool:
    """A front's quick test that a torch, NumPy or CuPy gradient has its buffer's strides, and no forbidden gaps."""

    def strides_of(array: Any) -> Sequence[int]:
        if hasattr(array, "stride"):
            return array.stride()  # type: ignore[no-any-return]
        return [stride // array.itemsize for stride in array.strides]

    strides = strides_of(gradient)
    if buffer is not None and strides != strides_of(buffer):
        return False
    return may_have_gaps or not _runs(gradient.shape, strides)[1]


def _strides(array: Array) -> tuple[int, ...]:
    if array.strides is not None:
        return tuple(array.strides)
    return tuple(itertools.accumulate(reversed(array.shape), operator.mul, initial=1))[-2::-1]


def _runs(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, list[tuple[int, int]]]:
    """How many of a view's elements lie together, and the stride and size of each axis that repeats such a run."""
    axes = zip(map(abs, strides), shape, strict=True)
    length, outer = 1, list[tuple[int, int]]()
    for stride, size in sorted(each for each in axes if each[0] and each[1] > 1):
        if outer and stride == outer[-1][0] * outer[-1][1]:
            outer[-1] = outer[-1][0], outer[-1][1] * size
        elif outer or stride > length:
            outer.append((stride, size))
        else:
            length += stride * (size - 1)
    return length, outer


def has_gaps(array: Array) -> bool:
    """Whether memory between the array's elements may belong to something else."""
    return bool(array.extent and array.strides and _runs(array.shape, array.strides)[1])


def zero(names: Iterable[str], call: Call) -> None:
    """Zeroes the elements of those arrays, and nothing between them."""
    arrays = [call.arrays[name] for name in names if call.arrays[name].extent]
    if call.device == CPU:
        return _zero_on_cpu(arrays)
    device = cuda.device(call.device)
    with device.current():
        stream = streams.stream_for(call, device)
        for array in arrays:
            start, length, outer = _in_bytes(array)
            # The driver steps along the longest axis.
            (pitch, rows), *others = sorted(outer, key=lambda axis: -axis[1]) or [(length, 1)]
            for steps in itertools.product(*(range(0, stride * size, stride) for stride, size in others)):
                cuda.clear_rows(start + sum(steps), pitch, length, rows, stream)
        streams.hand_back(call, stream, device)


def _in_bytes(array: Array) -> tuple[int, int, list[tuple[int, int]]]:
    """The array's lowest address, and then its runs as `_runs` gives them, in bytes."""
    width, (length, outer) = DTYPES[str(array.dtype)].bytes, _runs(array.shape, _strides(array))
    return array.address - array.before * width, length * width, [(stride * width, n) for stride, n in outer]


def _zero_on_cpu(arrays: Sequence[Array]) -> None:
    import numpy as np

    for array in arrays:
        start, length, outer = _in_bytes(array)
        strides, shape = zip(*reversed(outer), (1, length), strict=True)
        memory = ctypes.c_byte * (length + sum(stride * (size - 1) for stride, size in outer))
        np.ndarray(shape, np.uint8, memoryview(memory.from_address(start)), 0, strides).fill(0)
