"""The few CUDA driver calls that a launch needs, through ctypes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from ..ir import drivers
from ..ir.errors import KernelFault, LaunchError
from ..ir.plans import Binary

LEGACY_STREAM = 1
_EVENT_THAT_SLEEPS, _EVENT_WITHOUT_TIMING = 1, 2
_NOT_INITIALIZED = 3
_DEVICE_FAULTS = frozenset({700, 702, 710, 714, 715, 716, 717, 718, 719, 721})
_ANOTHER_STREAM_CAPTURES = 906
_SM_COUNT, _L2_BYTES, _MAJOR, _MINOR, _SHARED_OPT_IN = 16, 38, 75, 76, 97
_RELAXED_CAPTURE = 2
_FUNCTION_MAX_DYNAMIC_SHARED = 8
_POINTER_DEVICE = 9


@functools.cache
def driver() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as missing:
        raise LaunchError(f"cannot load the CUDA driver: {missing}") from None
    if status := library.cuInit(0):
        raise LaunchError(f"cannot start the CUDA driver: {_explained(library, status)}")
    return library


def _explained(library: ctypes.CDLL, status: int) -> str:
    text = ctypes.c_char_p()
    library.cuGetErrorString(status, byref(text))
    reason = f"{(text.value or b'unknown error').decode()} (CUDA error {status})"
    if status == _NOT_INITIALIZED:
        reason += (
            ". A process that was forked after its parent used CUDA cannot use it: start it with `spawn`"
        )
    return reason


def check(status: int, action: str) -> None:
    if status:
        reason = _explained(driver(), status)
        if status in _DEVICE_FAULTS:
            raise KernelFault(f"a kernel faulted before {action}: {reason}. `sanitize=True` finds where.")
        raise LaunchError(f"{action} failed: {reason}")


def call(name: str, *args: Any) -> None:
    check(getattr(driver(), name)(*args), name)


def _query(name: str, *args: Any) -> int:
    result = c_int()
    call(name, byref(result), *args)
    return result.value


@functools.cache
def driver_version() -> int:
    return _query("cuDriverGetVersion")


@functools.cache
def device_count() -> int:
    return _query("cuDeviceGetCount")


def ordinal_of(address: int) -> int:
    return _query("cuPointerGetAttribute", _POINTER_DEVICE, c_uint64(address))


def present_arch() -> int | None:
    """The first GPU's architecture, if there is one."""
    try:
        return device(0).arch
    except LaunchError:
        return None


class Device:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = _query("cuDeviceGet", ordinal)
        self.arch = 10 * self._attribute(_MAJOR) + self._attribute(_MINOR)
        self.sms = self._attribute(_SM_COUNT)
        self.shared_bytes = self._attribute(_SHARED_OPT_IN)
        self.l2_bytes = self._attribute(_L2_BYTES)
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), self._handle)
        self.name = name.value.decode()
        self._functions: dict[bytes, c_void_p] = {}

    def _attribute(self, number: int) -> int:
        return _query("cuDeviceGetAttribute", number, self._handle)

    @functools.cached_property
    def _context(self) -> c_void_p:
        context = c_void_p()
        call("cuDevicePrimaryCtxRetain", byref(context), self._handle)
        return context

    def is_current(self) -> bool:
        context = c_void_p()
        driver().cuCtxGetCurrent(byref(context))
        return context.value == self._context.value

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def function(self, binary: Binary) -> c_void_p:
        """Loads the binary, once. It stays loaded, since a captured graph may hold on to it."""
        if binary.image not in self._functions:
            module, function = c_void_p(), c_void_p()
            with self.current(), even_during_capture():
                image = drivers.relabelled(binary.image, driver_version())
                status = driver().cuModuleLoadData(byref(module), image)
                if status and image != binary.image:
                    raise LaunchError(self.too_old_for(binary))
                check(status, f"loading `{binary.symbol}`")
                call("cuModuleGetFunction", byref(function), module, binary.symbol.encode())
                if binary.shared_bytes > 48 * 1024:
                    call("cuFuncSetAttribute", function, _FUNCTION_MAX_DYNAMIC_SHARED, binary.shared_bytes)
            self._functions[binary.image] = function
        return self._functions[binary.image]

    def too_old_for(self, binary: Binary) -> str:
        return (
            f"the driver is for {drivers.cuda_name(driver_version())}, and the code of `{binary.symbol}` "
            f"for {self.name} {drivers.demand(binary.image, self.arch)}"
        )

    def is_capturing(self, stream: int) -> bool:
        """Whether work on the stream goes into a graph."""
        state = c_int()
        with self.current():
            status = driver().cuStreamIsCapturing(c_void_p(stream), byref(state))
        # The default stream answers so while a blocking stream captures.
        if status == _ANOTHER_STREAM_CAPTURES:
            return False
        check(status, "cuStreamIsCapturing")
        return state.value != 0

    def order_streams(self, first: int, then: int) -> None:
        """Makes later work on `then` wait for the work now queued on `first`."""
        event = c_void_p()
        with self.current():
            call("cuEventCreate", byref(event), _EVENT_WITHOUT_TIMING)
            try:
                call("cuEventRecord", event, c_void_p(first))
                call("cuStreamWaitEvent", c_void_p(then), event, 0)
            finally:
                call("cuEventDestroy_v2", event)

    def keep_until_done(self, kept: object, stream: int) -> None:
        """Holds a reference until the work now queued on the stream has run. The caller does not wait."""

        def wait(kept: object) -> None:
            with self.current(), even_during_capture():
                driver().cuEventSynchronize(event)  # Any fault is left for the caller's next call.
                driver().cuEventDestroy_v2(event)

        with self.current():
            event = record_event(stream, _EVENT_THAT_SLEEPS | _EVENT_WITHOUT_TIMING)
        try:
            _waiting_thread().submit(wait, kept)
        except RuntimeError:  # The interpreter is shutting down.
            wait(kept)


device = functools.cache(Device)


@functools.cache
def _waiting_thread() -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(1, "teenyc-waiting")


@contextmanager
def even_during_capture() -> Iterator[None]:
    """Lets this thread make driver calls that would otherwise invalidate a graph capture."""
    mode = c_int(_RELAXED_CAPTURE)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def allocate(size: int, stream: int) -> int:
    address = c_uint64()
    call("cuMemAllocAsync", byref(address), c_size_t(size), c_void_p(stream))
    return address.value


def free(address: int, stream: int) -> None:
    call("cuMemFreeAsync", c_uint64(address), c_void_p(stream))


def clear(address: int, size: int, stream: int) -> None:
    call("cuMemsetD8Async", c_uint64(address), 0, c_size_t(size), c_void_p(stream))


def clear_rows(address: int, pitch: int, size: int, rows: int, stream: int) -> None:
    sizes = c_size_t(size), c_size_t(rows)
    call("cuMemsetD2D8Async", c_uint64(address), c_size_t(pitch), 0, *sizes, c_void_p(stream))


def copy(destination: int, source: int, size: int, stream: int) -> None:
    call("cuMemcpyDtoDAsync_v2", c_uint64(destination), c_uint64(source), c_size_t(size), c_void_p(stream))


def read(destination: int, source: int, size: int, stream: int) -> None:
    """Copies to the host, and waits for the stream."""
    call("cuMemcpyDtoHAsync_v2", c_void_p(destination), c_uint64(source), c_size_t(size), c_void_p(stream))
    call("cuStreamSynchronize", c_void_p(stream))


def record_event(stream: int, flags: int = 0) -> c_void_p:
    event = c_void_p()
    call("cuEventCreate", byref(event), flags)
    call("cuEventRecord", event, c_void_p(stream))
    return event


def seconds_between(start: c_void_p, end: c_void_p) -> float:
    """Waits for the events, and destroys them."""
    milliseconds = ctypes.c_float()
    call("cuEventSynchronize", end)
    call("cuEventElapsedTime", byref(milliseconds), start, end)
    for event in (start, end):
        call("cuEventDestroy_v2", event)
    return milliseconds.value / 1000
