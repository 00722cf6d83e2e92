"""Reads the address, dtype, reach and device of whatever was passed for a pointer."""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..ir.dtypes import DTYPES
from ..ir.errors import LaunchError
from . import cuda, torch_private

CPU = -1


class Array(NamedTuple):
    address: int
    dtype: str | None
    """The elements' dtype, or None for a null pointer."""
    before: int
    extent: int
    device: int | None
    """A GPU's ordinal, or CPU. None for an array with no memory, whose device is unknown."""
    writable: bool = True
    stream: int | None = None
    """The stream on which a library other than torch has queued work on the array."""
    owner: Any = None
    """Keeps the memory alive. For a torch tensor, the tensor."""
    shape: Sequence[int] = ()
    strides: Sequence[int] | None = None
    """The strides in elements, or None for a row-major array."""
    is_on_loan: bool = False
    """Whether this is GPU memory that was lent through DLPack.

    Its library may reuse it as soon as `owner` is dropped.
    """


NULL = Array(0, None, 0, 0, None)
_DTYPE_NAMES = {dtype.array_name: name for name, dtype in DTYPES.items()}


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dispatch_mode_count() -> int:
    return torch_private.dispatch_mode_count() if sys.modules.get("torch") else 0


def describe(name: str, value: Any, stream: int | None = None) -> Array:
    return describe_all({name: value}, stream)[name]


def describe_all(values: Mapping[str, Any], stream: int | None) -> dict[str, Array]:
    """Reads each value as an `Array`. `stream` is the one that the caller asked for, if any."""
    # DLPack arrays are read last, since their producers must be told the stream, which the other arrays may decide.
    direct = {name: _read(name, value) for name, value in values.items()}
    arrays = {}
    for name, array in direct.items():
        array = arrays[name] = array or _borrowed(
            name, values[name], [*filter(None, direct.values())], stream
        )
        if array.dtype and array.address % (width := DTYPES[array.dtype].bytes):
            raise _misaligned(name, width)
    return arrays


def launch_stream(arrays: Collection[Array], requested: int | None, device: cuda.Device) -> int:
    """The stream to launch on: the caller's, or else torch's current one, or else the first that an array names.

    A stream that is capturing a graph takes precedence over both.
    """
    if requested is not None:
        return requested
    streams, torch = [array.stream for array in arrays if array.stream], sys.modules.get("torch")
    if torch and any(isinstance(array.owner, torch.Tensor) for array in arrays):
        streams.insert(0, torch_private.cuda_calls().current_stream(device.ordinal))
    elif torch and torch.cuda.is_initialized():
        current: int = torch_private.cuda_calls().current_stream(device.ordinal)
        if current and device.is_capturing(current):
            return current
    if len({stream or cuda.LEGACY_STREAM for stream in streams}) > 1:
        return next(filter(device.is_capturing, streams), streams[0])
    return streams[0] if streams else 0


def _misaligned(name: str, width: int) -> LaunchError:
    return LaunchError(f"`{name}` is not aligned to its {width}-byte elements")


def _read(name: str, value: Any) -> Array | None:
    """The value as an `Array`, or None if it has to be borrowed through DLPack."""
    if value is None:
        return NULL
    if is_torch_tensor(value):
        return _from_torch(name, value)
    if (interface := _cuda_interface(name, value)) is not None:
        array = _from_cuda_interface(name, value, interface)
        # JAX names no stream even while it is still computing the array. Through DLPack, it makes our stream wait.
        return None if array.stream is None and hasattr(value, "__dlpack__") else array
    if (numpy := sys.modules.get("numpy")) is not None and isinstance(value, numpy.ndarray):
        return _from_interface(name, value, value.__array_interface__, CPU)
    if hasattr(value, "__dlpack__"):
        return None
    raise LaunchError(
        f"`{name}` is a pointer: it takes a tensor, an array or None, not {type(value).__name__}"
    )


def _cuda_interface(name: str, value: Any) -> Any:
    try:
        return getattr(value, "__cuda_array_interface__", None)
    except RuntimeError as refused:  # As for a JAX array that was deleted or donated.
        raise LaunchError(f"`{name}` cannot be shared: {refused}") from None


def dtype_named(name: str, spelling: str) -> str:
    """Our name for a dtype that NumPy or torch calls `spelling`."""
    dtype = _DTYPE_NAMES.get(spelling.removeprefix("torch."))
    if dtype is None:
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
        address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
    except RuntimeError:
        address, shape, strides = 0, (1,), None
    before, extent = _reach(shape, strides)
    if extent and not address:
        raise LaunchError(f"`{name}` is not a dense tensor with memory of its own")
    return Array(address, dtype, before, extent, tensor.get_device(), True, None, tensor, shape, strides)


def _from_interface(name: str, value: Any, interface: dict[str, Any], device: int | None) -> Array:
    order, kind, size = interface["typestr"][0], interface["typestr"][1], interface["typestr"][2:]
    spelling = {"b": "bool", "i": "int", "u": "uint", "f": "float"}.get(kind)
    # bfloat16 and fp8 have no strings of their own.
    if spelling is None or order == ">" or (kind, size) == ("f", "1"):
        spelling = str(getattr(value, "dtype", interface["typestr"]))
    elif spelling != "bool":
        spelling += str(8 * int(size))
    dtype = dtype_named(name, spelling)
    address, read_only = interface["data"]
    width, strides = DTYPES[dtype].bytes, interface.get("strides")
    if any(stride % width for stride in strides or ()):
        raise _misaligned(name, width)
    shape, strides = interface["shape"], strides and [stride // width for stride in strides]
    stream = interface.get("stream")
    stream = None if stream is None else operator.index(stream) or cuda.LEGACY_STREAM
    return Array(
        address, dtype, *_reach(shape, strides), device, not read_only, stream, value, shape, strides
    )


def _from_cuda_interface(name: str, value: Any, interface: dict[str, Any]) -> Array:
    try:
        address = interface["data"][0]
        array = _from_interface(name, value, interface, _ordinal_of(name, address) if address else None)
    except (LookupError, TypeError, ValueError) as flaw:
        raise LaunchError(f"`{name}` has a malformed `__cuda_array_interface__`: {flaw!r}") from None
    if interface.get("mask") is not None:
        raise LaunchError(
            f"`{name}` has a mask, which a kernel would not see: pass its data and its mask apart"
        )
    return array


def _ordinal_of(name: str, address: int) -> int:
    try:
        return cuda.ordinal_of(address)
    except LaunchError as refused:
        raise LaunchError(f"cannot find the GPU that holds `{name}`: {refused}") from None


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
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_DL_MANAGED = 13
_DL_HOST, _DL_CUDA = (1, 3), (2, _DL_MANAGED)
_DL_NO_WAITING = -1
_DL_READ_ONLY_OR_COPIED = 3
_DL_TYPES = {10: "float8_e4m3fn", 12: "float8_e5m2"} | {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    6: "bool",
}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _is_jax_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def _borrowed(name: str, value: Any, others: Collection[Array], requested: int | None) -> Array:
    interface = _cuda_interface(name, value)
    try:
        array = _from_dlpack(name, value, others, requested)
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as refused:
        if interface is None or _is_jax_array(value):
            raise LaunchError(f"`{name}` cannot be shared through DLPack: {refused}") from None
        return _from_cuda_interface(name, value, interface)
    if interface is None:
        return array
    # The CUDA array interface knows best what may be written, and can describe what DLPack had to copy.
    described = _from_cuda_interface(name, value, interface)
    return described._replace(stream=array.stream, is_on_loan=True)


def _from_dlpack(name: str, value: Any, others: Collection[Array], requested: int | None) -> Array:
    device_type, ordinal = value.__dlpack_device__()
    if device_type not in _DL_HOST + _DL_CUDA:
        raise LaunchError(
            f"`{name}` is on DLPack device type {int(device_type)}: kernels run on CUDA and the CPU"
        )
    on_gpu, is_jax, stream, is_capturing = device_type in _DL_CUDA, _is_jax_array(value), None, False
    if on_gpu:
        stream = launch_stream(others, requested, cuda.device(ordinal)) or cuda.LEGACY_STREAM
        is_capturing = cuda.device(ordinal).is_capturing(stream)
    # A graph cannot wait for work outside it. JAX would take -1 for a stream's handle, but given None it waits on the
    # host.
    waiting = stream if not is_capturing else None if is_jax else _DL_NO_WAITING
    with cuda.even_during_capture() if is_capturing else contextlib.nullcontext():
        try:
            capsule, knows_versions = value.__dlpack__(stream=waiting, max_version=(1, 0)), True
        except TypeError:  # The protocol's own way to find a producer older than DLPack 1.0.
            capsule, knows_versions = value.__dlpack__(stream=waiting), False
    tensor, writable = _opened(name, capsule)
    if writable is None:
        # A producer that knows DLPack 1.0 but gives no read-only flag counts as writable only if it has item
        # assignment. JAX defines item assignment only to refuse it.
        writable = not is_jax and (not knows_versions or hasattr(value, "__setitem__"))
    spelling = _DL_TYPES.get(tensor.type_code, f"DLPack code {tensor.type_code}").format(tensor.bits)
    dtype = dtype_named(name, spelling if tensor.lanes == 1 else f"{spelling}x{tensor.lanes}")
    # CuPy divides a negative byte stride as if it were unsigned. Wrapping the product to 64 bits undoes that.
    width = DTYPES[dtype].bytes
    strides = (
        [ctypes.c_int64(s * width).value // width for s in tensor.strides[: tensor.rank]]
        if tensor.strides
        else None
    )
    shape, address = tensor.shape[: tensor.rank], tensor.data + tensor.byte_offset
    if device_type == _DL_MANAGED and address:  # DLPack's device number is always 0 for managed memory.
        ordinal = _ordinal_of(name, address)
    device = ordinal if on_gpu else CPU
    # JAX cannot donate an array while a capsule of it lives.
    owner = value if is_jax else capsule
    return Array(
        address, dtype, *_reach(shape, strides), device, writable, stream, owner, shape, strides, on_gpu
    )


def _opened(name: str, capsule: Any) -> tuple[_DLTensor, bool | None]:
    """A DLPack capsule's tensor, and whether it is writable, or None if it does not say.

    The capsule is left unconsumed, so that it frees the tensor itself.
    """
    kind = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if kind == b"dltensor":
        return _DLTensor.from_address(_capsule_pointer(capsule, kind)), None
    if kind != b"dltensor_versioned":
        raise LaunchError(
            f"the `__dlpack__` of `{name}` gave {capsule!r}, which is not an unused DLPack capsule"
        )
    managed = _DLVersioned.from_address(_capsule_pointer(capsule, kind))
    if (major := managed.version[0]) != 1:
        raise LaunchError(f"`{name}` comes as DLPack {major}, and teenyc reads DLPack 1")
    return managed.tensor, not managed.flags & _DL_READ_ONLY_OR_COPIED
