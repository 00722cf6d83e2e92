"""Reads the address, dtype, reach and device of whatever was passed for a pointer."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..ir.errors import LaunchError
from ..ir.signature import DTYPE_BYTES
from . import cuda

CPU = -1


class Array(NamedTuple):
    address: int
    dtype: str | None
    """None for a null pointer."""
    before: int
    extent: int
    device: int | None
    """A GPU's ordinal, or CPU. None where there is no memory to tell by."""
    writable: bool = True
    stream: int | None = None
    """The stream on which a library other than torch has queued work on the array."""
    owner: Any = None
    """Keeps the memory alive. For a torch tensor, the tensor."""


NULL = Array(0, None, 0, 0, None)
_DTYPE_NAMES = {"bool": "bool", "bfloat16": "bf16"} | {
    f"{long}{bits}": f"{long[0]}{bits}" for long in ("int", "uint", "float") for bits in (8, 16, 32, 64)
}


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_fake_tensor(value: object) -> bool:
    """Whether it is one of the tensors without memory on which torch traces a function."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is torch.Tensor or not isinstance(value, torch.Tensor):
        return False
    return bool(torch._subclasses.fake_tensor.is_fake(value))


def dispatch_modes() -> int:
    """How many of torch's are active on this thread."""
    torch = sys.modules.get("torch")
    return 0 if torch is None else torch._C._len_torch_dispatch_stack()


def is_traced_by_make_fx() -> bool:
    """Which may trace real tensors."""
    if not dispatch_modes():
        return False
    torch = sys.modules["torch"]._C
    return torch._get_dispatch_mode(torch._TorchDispatchModeKey.PROXY) is not None


def describe(name: str, value: Any, stream: int | None = None) -> Array:
    """`stream` is the one that the caller asked for, if any."""
    if value is None:
        return NULL
    array = _read(name, value, stream)
    if array.address % (width := DTYPE_BYTES[str(array.dtype)]):
        raise _misaligned(name, width)
    return array


def _misaligned(name: str, width: int) -> LaunchError:
    return LaunchError(f"`{name}` is not aligned to its {width}-byte elements")


def _read(name: str, value: Any, stream: int | None) -> Array:
    if is_torch_tensor(value):
        return _from_torch(name, value)
    if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        address = interface["data"][0]
        return _from_interface(name, value, interface, cuda.ordinal_of(address) if address else None)
    if (numpy := sys.modules.get("numpy")) is not None and isinstance(value, numpy.ndarray):
        return _from_interface(name, value, value.__array_interface__, CPU)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(name, value, stream)
    raise LaunchError(
        f"`{name}` is a pointer: it takes a tensor, an array or None, not {type(value).__name__}"
    )


def dtype_named(name: str, spelling: str) -> str:
    """Our name for a dtype that NumPy or torch calls `spelling`."""
    dtype = _DTYPE_NAMES.get(spelling.removeprefix("torch."))
    if dtype not in DTYPE_BYTES:
        raise LaunchError(f"`{name}` has dtype {spelling}, which kernels cannot take")
    return dtype


def _reach(shape: Sequence[int], strides: Sequence[int] | None) -> tuple[int, int]:
    """How many elements a view spans below its first one, and from its first one up."""
    if strides is None or 0 in shape:
        return 0, math.prod(shape)
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return -sum(span for span in spans if span < 0), 1 + sum(span for span in spans if span > 0)


def _from_torch(name: str, tensor: Any) -> Array:
    dtype = dtype_named(name, str(tensor.dtype))
    if not (tensor.is_cuda or tensor.is_cpu):
        raise LaunchError(f"`{name}` is on {tensor.device}: kernels run on CUDA and CPU tensors")
    if tensor.is_neg():
        raise LaunchError(f"`{name}` is a lazily negated view: call `.resolve_neg()` on it")
    try:
        address, (before, extent) = tensor.data_ptr(), _reach(tensor.shape, tensor.stride())
    except RuntimeError:
        address, before, extent = 0, 0, 1
    if extent and not address:
        raise LaunchError(f"`{name}` is not a dense tensor with memory of its own")
    return Array(address, dtype, before, extent, tensor.get_device(), owner=tensor)


def _from_interface(name: str, value: Any, interface: dict[str, Any], device: int | None) -> Array:
    order, kind, size = interface["typestr"][0], interface["typestr"][1], interface["typestr"][2:]
    spelling = {"b": "bool", "i": "int", "u": "uint", "f": "float"}.get(kind)
    if spelling is None or order == ">":  # bfloat16 has no type string of its own.
        spelling = str(getattr(value, "dtype", interface["typestr"]))
    elif spelling != "bool":
        spelling += str(8 * int(size))
    dtype = dtype_named(name, spelling)
    address, read_only = interface["data"]
    width, strides = DTYPE_BYTES[dtype], interface.get("strides")
    if any(stride % width for stride in strides or ()):
        raise _misaligned(name, width)
    before, extent = _reach(interface["shape"], strides and [stride // width for stride in strides])
    return Array(address, dtype, before, extent, device, not read_only, interface.get("stream"), value)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLVersioned(ctypes.Structure):
    _fields_ = (("header", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _DLTensor))


_DL_HOST, _DL_CUDA = (1, 3), (2, 13)
_DL_READ_ONLY_OR_COPIED = 3
_DL_TYPES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool"}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _from_dlpack(name: str, value: Any, stream: int | None) -> Array:
    device_type, ordinal = value.__dlpack_device__()
    if device_type not in _DL_HOST + _DL_CUDA:
        raise LaunchError(
            f"`{name}` is on DLPack device type {int(device_type)}: kernels run on CUDA and the CPU"
        )
    on_gpu = device_type in _DL_CUDA
    stream = (stream or cuda.LEGACY_STREAM) if on_gpu else None
    try:
        try:
            capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # The protocol's own way to find a producer older than DLPack 1.0.
            capsule = value.__dlpack__(stream=stream)
    except BufferError as refused:
        raise LaunchError(f"`{name}` cannot be shared through DLPack: {refused}") from None
    # The capsule is left unconsumed, so that it frees the tensor when we drop it.
    kind = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, kind)
    if kind == b"dltensor_versioned":
        managed = _DLVersioned.from_address(pointer)
        tensor, writable = managed.tensor, not managed.flags & _DL_READ_ONLY_OR_COPIED
    else:
        tensor, writable = _DLTensor.from_address(pointer), True
    spelling = _DL_TYPES.get(tensor.type_code, f"DLPack code {tensor.type_code}").format(tensor.bits)
    dtype = dtype_named(name, spelling if tensor.lanes == 1 else f"{spelling}x{tensor.lanes}")
    # CuPy divides a negative stride in bytes as if it were unsigned. Wrapping it as an address does undoes that.
    width = DTYPE_BYTES[dtype]
    strides = (
        [ctypes.c_int64(s * width).value // width for s in tensor.strides[: tensor.rank]]
        if tensor.strides
        else None
    )
    reach = _reach(tensor.shape[: tensor.rank], strides)
    address = tensor.data + tensor.byte_offset
    return Array(address, dtype, *reach, ordinal if on_gpu else CPU, writable, stream, capsule)
