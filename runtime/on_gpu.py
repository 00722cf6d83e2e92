"""A CUDA GPU, as a device that host programs run steps on.

The driver reads a call's arguments from a *frame*: a buffer that one `pack_into` fills. Each call takes a frame from
a pool and puts it back, since other threads run while the driver does. A pool is a deque, because a list would free
its memory each time that it is emptied.
"""

from __future__ import annotations

import ctypes
import struct
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_uint32, c_void_p
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

from ..backend.host.program import Argument, Encode, Parameter, Pointer, RunStep, TakeScratch, Upload
from ..backend.host.python import Run, defined, listed
from ..backend.host.uploads import UPLOAD_WORDS, UPLOADER
from ..ir.errors import KernelFault, LaunchError
from ..ir.lists import WORD_BYTES
from ..ir.plans import FAULT_RECORD, Binary, Variant
from ..ir.targets import Target
from . import cuda, torch_private
from .arguments import Config
from .arrays import Array, is_torch_tensor
from .lists import Items

_MAP_BYTES = 128
"""A tensor map's size, and its alignment."""
_L2_PROMOTION_128_BYTES = 2
_OTHER_CONTEXT = 201
# The driver takes a parameter's low bytes. A bf16 is the upper half of an f32.
_SLOTS = {"u64": "Q", "f16": "e6x", "bf16": "f12x", "f32": "f4x", "f64": "d"}
# The two halves of a CUlaunchConfig: grid, block and shared bytes, then the stream and no attributes.
_GEOMETRY, _STREAM = "7I4x", "Q16x"
_LAUNCH = """\
def make(frames, new_frame, in_context):
    def launch(head, stream, {late}):
        try:
            write, call = frame = frames.pop()
        except IndexError:
            write, call = frame = new_frame()
        write(head, stream, {late})
        if status := call():
            in_context(call, status, "the launch")
        frames.append(frame)
    return launch
"""


@cache
def _launch_maker(late_count: int) -> Any:
    """Generates a launch function for that many late values. Python calls it much faster than one with `*values`."""
    late = listed(f"value{number}" for number in range(late_count))
    return defined("make", [_LAUNCH.format(late=late)], {}, "launch")


def check_fit(variant: Variant, config: Config, device: cuda.Device) -> None:
    binary = max(variant.binaries, key=lambda binary: binary.shared_bytes)
    if binary.shared_bytes > device.shared_bytes:
        sizes = [f"{name}={value}" for name, value in config.bindings if type(value) is int and value >= 16]
        raise LaunchError(
            f"`{binary.symbol}` needs {binary.shared_bytes} bytes of shared memory, and {device.name} has "
            f"{device.shared_bytes}: lower one of {', '.join([*sizes, 'num_stages'])}"
        )


class Allocator(NamedTuple):
    """A stream-ordered allocator, torch's or the driver's.

    A freed block is reused only by later work on the same stream.
    """

    allocate: Callable[[int, int], int]
    """Takes the size and the stream."""
    free: Callable[[int, int], None]
    """Takes the address and the stream."""


def has_torch_tensor(arrays: Mapping[str, Array]) -> bool:
    return any(is_torch_tensor(array.owner) for array in arrays.values())


def allocator_for(arrays: Mapping[str, Array]) -> Allocator:
    if not has_torch_tensor(arrays):
        return Allocator(cuda.allocate, cuda.free)
    calls = torch_private.cuda_calls()
    return Allocator(calls.allocate, lambda address, stream: calls.free(address))


def _aligned_memory(size: int) -> ctypes.Array[ctypes.c_char]:
    block = ctypes.create_string_buffer(size + _MAP_BYTES)
    return (ctypes.c_char * size).from_buffer(block, -ctypes.addressof(block) % _MAP_BYTES)


def _slots(arguments: Sequence[Argument], start: int, offsets: dict[Argument, int]) -> str:
    """The `struct` format of the arguments in a frame, from offset `start`.

    It records each one's offset in `offsets`.
    """
    formats = []
    for argument in arguments:
        padding, slot, skipped = 0, "Q" if isinstance(argument, Pointer) else "q", 0
        if isinstance(argument, Encode):
            padding, slot = -start % _MAP_BYTES, f"{_MAP_BYTES}s"
        elif isinstance(argument, Parameter):
            slot, skipped = _SLOTS.get(argument.dtype, slot), 2 * (argument.dtype == "bf16")
        offsets[argument] = start + padding + skipped
        formats.append(f"{padding}x{slot}")
        start += struct.calcsize(f"={formats[-1]}")
    return "".join(formats)


class Gpu:
    checks_bounds = False

    def __init__(self, device: cuda.Device, allocator: Allocator) -> None:
        self.target = Target(device.arch, device.sms)
        self._device, self._allocator = device, allocator

    def _here_only(self, call: Callable[[], int]) -> Callable[[], int]:
        """Wraps a driver call so that it fails in another GPU's context.

        The driver does not promise to refuse it there.
        """
        is_current = self._device.is_current
        return call if cuda.device_count() == 1 else lambda: call() if is_current() else _OTHER_CONTEXT

    def _in_context(self, call: Callable[[], int], status: int, action: str) -> None:
        """Retries a failed driver call in this device's context.

        Trying first is quicker than asking which context is current.
        """
        if not self._device.is_current():
            with self._device.current():
                status = call()
        cuda.check(status, action)

    def scratch(self, take: TakeScratch) -> Callable[..., None]:
        device, (allocate, free) = self._device, self._allocator

        def with_scratch(size: int, steps: Run, stream: int, *values: Any) -> None:
            if not size:  # The steps that need it are skipped.
                return steps(0, stream, *values)
            if not device.is_current():
                with device.current():
                    return with_scratch(size, steps, stream, *values)
            block = allocate(size, stream)
            try:
                if take.fault_sites:
                    self._checked(partial(steps, block, stream, *values), take.fault_sites, block, stream)
                else:
                    steps(block, stream, *values)
            finally:
                free(block, stream)

        return with_scratch

    def _checked(self, steps: Callable[[], None], sites: Sequence[str], address: int, stream: int) -> None:
        if self._device.is_capturing(stream):
            raise LaunchError("`sanitize=True` waits for each launch, which a CUDA graph cannot capture")
        record = (ctypes.c_int64 * len(FAULT_RECORD))()
        cuda.clear(address, ctypes.sizeof(record), stream)
        steps()
        cuda.read(ctypes.addressof(record), address, ctypes.sizeof(record), stream)
        site, element, *program = record
        if site:
            message = sites[site - 1].replace("{element}", str(element), 1)
            raise KernelFault(message.replace("{program}", str(tuple(program)), 1))

    def encoder(self, encode: Encode) -> Callable[..., bytes]:
        layout, rank = encode.layout, len(encode.sizes)
        assert layout
        # The map, then its base, sizes and pitches. The driver takes no pitch for the innermost axis.
        fields = struct.Struct(f"={_MAP_BYTES}xQ{2 * rank}q8x")
        box, ones = (c_uint32 * rank)(*reversed(layout.box)), (c_uint32 * rank)(*[1] * rank)
        # Drivers up to 13.1 set a bit that lets the hardware read past a small tensor.
        least_safe_span = 128 * 1024 if cuda.driver_version() <= 13010 else 0
        frames: deque[Any] = deque()

        def new_frame() -> tuple[Any, ...]:
            memory = _aligned_memory(fields.size)
            base, sizes = c_void_p.from_buffer(memory, _MAP_BYTES), _MAP_BYTES + 8
            call = partial(
                cuda.driver().cuTensorMapEncodeTiled,
                *(byref(memory), layout.data_type, rank, base),
                *(byref(memory, sizes), byref(memory, sizes + 8 * rank + 8), byref(box), byref(ones)),
                *(0, layout.swizzle, _L2_PROMOTION_128_BYTES, int(encode.pad_nan)),
            )
            return (
                partial(fields.pack_into, memory, 0),
                self._here_only(call),
                memoryview(memory).cast("B")[:_MAP_BYTES],
            )

        def tensor_map(span: int, *values: int) -> bytes:
            try:
                write, call, result = frame = frames.pop()
            except IndexError:
                write, call, result = frame = new_frame()
            write(*values)
            if status := call():
                self._in_context(call, status, "encoding a descriptor")
            if span < least_safe_span:
                result[10] &= ~0x20  # Bit 21 of the second word.
            encoded: bytes = result.tobytes()
            frames.append(frame)
            return encoded

        return tensor_map

    def uploader(self, upload: Upload) -> Callable[..., None]:
        function, most = self._device.function(UPLOADER), UPLOAD_WORDS * WORD_BYTES
        fields = struct.Struct(f"={_GEOMETRY}{_STREAM}2Q{most}s")
        start = struct.calcsize(f"={_GEOMETRY}{_STREAM}")
        frames: deque[Any] = deque()

        def new_frame() -> tuple[Any, ...]:
            memory = _aligned_memory(fields.size)
            pointers = (c_void_p * 3)(*(ctypes.addressof(memory) + start + 8 * place for place in range(3)))
            call = partial(cuda.driver().cuLaunchKernelEx, byref(memory), function, byref(pointers), None)
            return partial(fields.pack_into, memory, 0, 1, 1, 1, UPLOADER.threads, 1, 1, 0), self._here_only(
                call
            )

        def write_tables(stream: int, address: int, *lists: Items) -> None:
            tables = b"".join(
                items.extent_table if table.is_of_extents else items.table
                for table, items in zip(upload.tables, lists, strict=True)
            )
            try:
                write, call = frame = frames.pop()
            except IndexError:
                write, call = frame = new_frame()
            for offset in range(0, len(tables), most):
                part = tables[offset : offset + most]
                write(stream, address + offset, len(part) // WORD_BYTES, part)
                if status := call():
                    self._in_context(call, status, "writing a list's table")
            frames.append(frame)

        return write_tables

    def step(self, step: RunStep, early: Sequence[Argument], late: Sequence[Argument]) -> Callable[..., Run]:
        binary, device = step.code, self._device
        assert isinstance(binary, Binary)
        # A frame has the early arguments, the CUlaunchConfig, and the late ones. The stream starts its late part.
        offsets: dict[Argument, int] = {}
        head = struct.Struct(f"={_slots(early, 0, offsets)}{_GEOMETRY}")
        config = head.size - struct.calcsize(_GEOMETRY)
        whole = struct.Struct(
            f"={head.size}s{_STREAM}{_slots(late, head.size + struct.calcsize(_STREAM), offsets)}"
        )
        # Converted once, so that ctypes need not at each launch.
        function = c_void_p.from_param(device.function(binary).value)
        pack, threads, shared_bytes = head.pack, binary.threads, binary.shared_bytes

        def new_frame() -> tuple[Any, ...]:
            memory = _aligned_memory(whole.size)
            pointers = [ctypes.addressof(memory) + offsets[argument] for argument in step.arguments]
            table = byref((c_void_p * len(pointers))(*pointers))
            call: Callable[[], int] = partial(
                cuda.driver().cuLaunchKernelEx, byref(memory, config), function, table, None
            )
            return partial(whole.pack_into, memory, 0), self._here_only(call)

        launch = _launch_maker(len(late))(deque(), new_frame, self._in_context)
        # A bound method is quicker to make, and to call, than a `partial`.
        return lambda x, y, z, *values: MethodType(
            launch, pack(*values, x, y, z, threads, 1, 1, shared_bytes)
        )
