"""Generates the code by which a front reads torch, NumPy and CuPy arrays, ten times faster than `describe_all`.

That code accepts only arrays of a kind that the general path has accepted: the same class, dtype and device, of any
size.
"""

from __future__ import annotations

import ctypes
import math
import operator
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ..backend.host.python import listed
from . import cuda, torch_private
from .arguments import Call, stream_handle
from .arrays import CPU, NULL, is_torch_tensor, launch_stream

_NUMPY_DATA = object.__basicsize__
"""The offset of an array's data pointer, by NumPy's C ABI. Asking for it from Python takes as long as a launch."""
_NUMPY_WRITABLE, _NUMPY_WARNS_ON_WRITE = 2**10, 2**31


class Reader(NamedTuple):
    """Python source that reads a call's arrays, by the variable names that it was given.

    It needs `scope` among its globals.
    """

    test: str
    """An expression that tests whether the arrays are of this kind."""
    reads: tuple[tuple[str, str], ...]
    """Expressions for each array's address and extent."""
    before_launch: tuple[str, ...]
    """Statements that find the `handle` of `stream` and mark the written arrays as changed, or else `break`."""
    scope: dict[str, Any]
    is_row_major: str = ""
    """Whether the array `{0}` is. Empty where `test` has settled every stride."""


def reader_for(call: Call, names: Sequence[str], written: Collection[str], earlier: int) -> Reader | None:
    """A reader for the call's arrays, or None for other libraries' arrays and for a mixture.

    The first reader (`earlier` is 0) assumes that no size will change, and the second that only the number of rows
    will.
    """
    arrays = {
        name: array.owner for name, array in zip(names, call.arrays.values(), strict=True) if array.dtype
    }
    numpy, cupy = sys.modules.get("numpy"), sys.modules.get("cupy")
    if not arrays or call.reaches_below or any(array.is_on_loan for array in call.arrays.values()):
        return None
    changed = [
        name for name, own in zip(names, call.arrays, strict=True) if own in written and name in arrays
    ]
    if all(map(is_torch_tensor, arrays.values())):
        has_same_rows = earlier == 1 and all(map(_is_packed, arrays.values()))
        reader = _for_torch(arrays, changed, call.device, 0 if not earlier else 1 if has_same_rows else None)
    elif numpy and all(_is_numpy_s(each, numpy) for each in arrays.values()):
        reader = _for_numpy(arrays, changed, numpy)
    elif cupy and all(_is_cupy_s_on(call.device, each, cupy) for each in arrays.values()):
        reader = _for_cupy(arrays, cupy, cuda.device(call.device))
    else:
        return None
    reads = dict(zip(arrays, reader.reads, strict=True))
    return reader._replace(
        test=" and ".join([*(f"{name} is None" for name in names if name not in arrays), reader.test]),
        reads=tuple(reads.get(name, ("0", "0")) for name in names),
    )


def _is_packed(tensor: Any) -> bool:
    """Whether it would be contiguous with any number of rows."""
    return all(stride == math.prod(tensor.shape[axis + 1 :]) for axis, stride in enumerate(tensor.stride()))


def _for_torch(tensors: dict[str, Any], bumped: Sequence[str], device: int, fixed_from: int | None) -> Reader:
    firsts = {id(tensor): name for name, tensor in reversed(tensors.items())}
    distinct = [name for name in tensors if firsts[id(tensors[name])] == name]
    # Torch's test refuses the same tensor twice, so repeats are tested by identity.
    tests = [f"{name} is {firsts[id(tensor)]}" for name, tensor in tensors.items() if name not in distinct]
    # Torch's test would abort the process on a nested tensor.
    tests += [f"not getattr({name}, 'is_nested', True)" for name in distinct]
    scope = {
        "are_alike": torch_private.likeness_test([tensors[name] for name in distinct], fixed_from),
        "reach": _torch_reach,
        "handle_of": stream_handle,
        "current_stream": None if device == CPU else torch_private.cuda_calls().current_stream,
        "bump_versions": torch_private.bump_versions,
    }
    extent = {0: "{1}", 1: "{0}.numel()", None: "{0}.numel() if {0}.is_contiguous() else reach({0})"}[
        fixed_from
    ]
    usual_stream = "0" if device == CPU else f"current_stream({device})"
    bump = [f"bump_versions(({listed(bumped)}))"] if bumped else []
    return Reader(
        " and ".join([*tests, f"are_alike({listed(distinct)})"]),
        tuple(
            (f"{name}.data_ptr()", extent.format(name, each.numel() and _torch_reach(each)))
            for name, each in tensors.items()
        ),
        (f"handle = {usual_stream} if stream is None else handle_of(stream)", *bump),
        scope,
        "" if fixed_from == 0 else "{0}.is_contiguous()",
    )


def _torch_reach(tensor: Any) -> int:
    """The extent of a non-contiguous tensor. Torch has no negative strides, and calls every empty tensor contiguous."""
    strides = tensor.stride()
    return 1 + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)


def _is_numpy_s(array: Any, numpy: Any) -> bool:
    return (
        type(array) is numpy.ndarray
        and bool(array.flags.c_contiguous or _strided_reach(array))
        and ctypes.c_size_t.from_address(id(array) + _NUMPY_DATA).value == array.ctypes.data
    )


def _for_numpy(arrays: dict[str, Any], written: Sequence[str], numpy: Any) -> Reader:
    tests = [
        f"type({name}) is ndarray and {name}.dtype == dtype_of_{name}"
        f" and ({name}.flags.c_contiguous or reach({name}))"
        for name in arrays
    ]
    tests += [
        f"{name}.flags.num & {_NUMPY_WRITABLE | _NUMPY_WARNS_ON_WRITE} == {_NUMPY_WRITABLE}"
        for name in written
    ]
    scope = {f"dtype_of_{name}": array.dtype for name, array in arrays.items()}
    scope |= {"word_at": ctypes.c_size_t.from_address, "handle_of": stream_handle}
    return Reader(
        " and ".join(tests),
        tuple(
            (
                f"word_at(id({name}) + {_NUMPY_DATA}).value",
                f"{name}.size if {name}.flags.c_contiguous else reach({name})",
            )
            for name in arrays
        ),
        ("handle = 0 if stream is None else handle_of(stream)",),
        scope | {"ndarray": numpy.ndarray, "reach": _strided_reach},
        "{0}.flags.c_contiguous",
    )


def _is_cupy_s_on(device: int, array: Any, cupy: Any) -> bool:
    if type(array) is not cupy.ndarray or not array.data.device_id == device != CPU:
        return False
    return bool(array._c_contiguous or _strided_reach(array))


def _for_cupy(arrays: dict[str, Any], cupy: Any, device: cuda.Device) -> Reader:
    def own_stream(requested: Any) -> int | None:
        """The stream to launch on, or None if it is not CuPy's, and so has to be ordered with that."""
        own = cupy.cuda.get_current_stream().ptr or cuda.LEGACY_STREAM
        stream = launch_stream([NULL._replace(stream=own)], stream_handle(requested), device)
        return stream if (stream or cuda.LEGACY_STREAM) == own else None

    tests = (
        f"type({name}) is ndarray and {name}.dtype == dtype_of_{name} and {name}.data.device_id == {device.ordinal}"
        f" and ({name}._c_contiguous or reach({name}))"
        for name in arrays
    )
    scope = {f"dtype_of_{name}": array.dtype for name, array in arrays.items()}
    return Reader(
        " and ".join(tests),
        tuple(
            (f"{name}.data.ptr", f"{name}.size if {name}._c_contiguous else reach({name})") for name in arrays
        ),
        ("if (handle := own_stream(stream)) is None: break",),
        scope | {"ndarray": cupy.ndarray, "reach": _strided_reach, "own_stream": own_stream},
        "{0}._c_contiguous",
    )


def _strided_reach(array: Any) -> int:
    """The extent of a strided array, or 0 for a view that only the general path can handle."""
    strides, width = array.strides, array.itemsize
    if not array.size or any(stride < 0 or stride % width for stride in strides):
        return 0
    return 1 + (sum(map(operator.mul, array.shape, strides)) - sum(strides)) // width  # type: ignore[no-any-return]
