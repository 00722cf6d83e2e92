"""Turns a variant and one call's integers into a launch that needs only addresses, floats and a stream."""

from __future__ import annotations

import ctypes
import math
import struct
import sys
import threading
from collections.abc import Callable, Mapping
from ctypes import byref, c_void_p
from typing import Any, NamedTuple

from ..ir.errors import KernelFault, LaunchError
from ..ir.expr import Leaves, evaluate
from ..ir.plans import FAULT_RECORD, SCRATCH_ALIGNMENT, Binary, Variant
from ..ir.signature import DTYPE_BYTES
from . import cuda, tensor_maps
from .arguments import Call
from .arrays import Array, is_torch_tensor

Launch = Callable[..., None]
"""Takes the stream, each pointer's address, then each of the call's live floats."""

_FLOAT_SLOTS = {"f16": "e6x", "f32": "f4x", "f64": "d"}
_SLOT = 8
_CONFIG = struct.Struct("<7I4xQQI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes
_CONFIG_STREAM = 32


def _scalar_bytes(dtype: str, value: Any) -> bytes:
    if dtype in _FLOAT_SLOTS:
        return struct.pack(f"<{_FLOAT_SLOTS[dtype]}", value)
    if dtype == "bf16":
        return struct.pack("<f", value)[2:]
    return int(value).to_bytes(_SLOT, "little", signed=value < 0)


def check_fit(variant: Variant, call: Call, device: cuda.Device) -> None:
    binary = max(variant.binaries, key=lambda binary: binary.shared_bytes)
    if binary.shared_bytes > device.shared_bytes:
        sizes = [
            f"{name}={value}" for name, value in call.config.bindings if type(value) is int and value >= 16
        ]
        raise LaunchError(
            f"`{binary.symbol}` needs {binary.shared_bytes} bytes of shared memory, and {device.name} has "
            f"{device.shared_bytes}: lower one of {', '.join([*sizes, 'num_stages'])}"
        )


class Allocator(NamedTuple):
    """Both kinds hand a freed block out again only to later work on the same stream."""

    allocate: Callable[[int, int], int]
    """Takes the size and the stream."""
    free: Callable[[int, int], None]
    """Takes the address and the stream."""


def allocator_for(arrays: Mapping[str, Array]) -> Allocator:
    if not any(is_torch_tensor(array.owner) for array in arrays.values()):
        return Allocator(cuda.allocate, cuda.free)
    torch = sys.modules["torch"]._C
    delete = torch._cuda_cudaCachingAllocator_raw_delete
    return Allocator(torch._cuda_cudaCachingAllocator_raw_alloc, lambda address, stream: delete(address))


def stream_for(arrays: Mapping[str, Array], requested: int | None, device: cuda.Device) -> int:
    """The stream to launch on, made to wait for whatever other streams still owe the arrays."""
    if requested is not None:
        stream = requested
    elif any(is_torch_tensor(array.owner) for array in arrays.values()):
        stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(device.ordinal)
    else:
        stream = next((array.stream for array in arrays.values() if array.stream), 0)
    for other in other_streams(arrays, stream):
        device.order_streams(other, stream)
    return stream


def other_streams(arrays: Mapping[str, Array], stream: int) -> set[int]:
    return {array.stream for array in arrays.values() if array.stream} - {stream or cuda.LEGACY_STREAM}


class _Arguments:
    """The memory that the driver reads a launch's arguments from.

    It starts with the first step's CUlaunchConfig, whose last fields run straight into the arguments
    that change, so that one `pack_into` writes all that differs between two calls.
    """

    def __init__(self, call: Call, fixed_count: int) -> None:
        live = [*call.arrays, *call.live_floats]
        formats = "".join("Q" if name in call.arrays else _FLOAT_SLOTS[call.dtypes[name]] for name in live)
        self.pack = struct.Struct(f"<Q16x{formats}").pack_into
        self.memory = ctypes.create_string_buffer(_CONFIG.size + _SLOT * (len(live) + fixed_count))
        self.addresses: dict[str, int] = {}
        self._next = ctypes.addressof(self.memory) + _CONFIG.size
        for name in live:
            self.add(name)

    def add(self, name: str, contents: bytes = b"") -> ctypes.c_uint64:
        address = self.addresses[name] = self._next
        self._next += _SLOT
        ctypes.memmove(address, contents, len(contents))
        return ctypes.c_uint64.from_address(address)


class _Launcher:
    def __init__(self, variant: Variant, call: Call, leaves: Leaves, device: cuda.Device) -> None:
        plan = self.plan = variant.plan
        self.device = device
        self.lock = threading.Lock()
        self.allocate, self.free = allocator_for(call.arrays)
        fixed = [
            (name, call.dtypes[name], v) for name, v in call.scalars.items() if name not in call.live_floats
        ]
        fixed += [(name, dtype, evaluate(value, leaves)) for name, dtype, value in plan.computed]
        arguments = self.arguments = _Arguments(call, len(fixed) + len(plan.scratch) + len(plan.steps) + 1)
        for name, dtype, value in fixed:
            arguments.add(name, _scalar_bytes(dtype, value))
        arguments.add("<null>")

        self.scratch_bytes = 0
        self.scratch_slots: list[tuple[ctypes.c_uint64, int]] = []
        for name, dtype, elements in plan.scratch:
            self._reserve(name, evaluate(elements, leaves) * DTYPE_BYTES[dtype])

        self.encoders: list[tuple[Callable[[int], int], ctypes.c_uint64]] = []
        self.steps: list[tuple[Any, c_void_p, Any]] = []
        self.later_streams: list[ctypes.c_uint64] = []
        self._kept: list[Any] = []
        for index, (step, binary) in enumerate(zip(plan.steps, variant.binaries, strict=True)):
            grid = [evaluate(size, leaves) for size in step.grid]
            if 0 in grid:
                continue
            own_scratch = f"<scratch {index}>" if binary.scratch_bytes else "<null>"
            if binary.scratch_bytes:
                self._reserve(own_scratch, binary.scratch_bytes * math.prod(grid))
            self._add_tensor_maps(binary, leaves)
            # Triton appends two pointers: the programs' own scratch, and one for its profiler.
            names = [*step.arguments, own_scratch, "<null>"]
            pointers = (c_void_p * len(names))(*(arguments.addresses[name] for name in names))
            config = ctypes.create_string_buffer(_CONFIG.size) if self.steps else arguments.memory
            _CONFIG.pack_into(config, 0, *grid, binary.threads, 1, 1, binary.shared_bytes, 0, 0, 0)
            if self.steps:
                self.later_streams.append(ctypes.c_uint64.from_buffer(config, _CONFIG_STREAM))
            self.steps.append((byref(config), device.function(binary), byref(pointers)))
        self.cu_launch = cuda.driver().cuLaunchKernelEx

    def _reserve(self, name: str, size: int) -> None:
        self.scratch_slots.append((self.arguments.add(name), self.scratch_bytes))
        self.scratch_bytes += -(-max(size, 1) // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT

    def _add_tensor_maps(self, binary: Binary, leaves: Leaves) -> None:
        for layout in binary.tensor_maps:
            descriptor = next(d for d in self.plan.descriptors if d.name == layout.name)
            self._kept.append(ctypes.create_string_buffer(2 * tensor_maps.SIZE))
            start = ctypes.addressof(self._kept[-1])
            destination = self.arguments.addresses[layout.name] = start + -start % tensor_maps.SIZE
            base = ctypes.c_uint64.from_address(self.arguments.addresses[descriptor.base])
            self.encoders.append(
                (tensor_maps.Encoder(destination, descriptor, layout, leaves).point_at, base)
            )

    def single_step(self) -> Launch:
        """The common case, with nothing looked up at launch that could be looked up now."""
        ((config, function, pointers),) = self.steps
        memory, pack, lock = self.arguments.memory, self.arguments.pack, self.lock
        cu_launch, encoders = self.cu_launch, self.encoders

        def launch(*values: Any) -> None:
            with lock:
                pack(memory, _CONFIG_STREAM, *values)
                for point_at, base in encoders:
                    if point_at(base.value):
                        break
                else:
                    if not cu_launch(config, function, pointers, None):
                        return
            # A thread that has not used CUDA yet has no context. Any other failure comes back too.
            self.any_plan(*values)

        return launch

    def any_plan(self, stream: int, *values: Any) -> None:
        if self.device.is_current():
            self._with_scratch(stream, values)
        else:
            with self.device.current():
                self._with_scratch(stream, values)

    def _with_scratch(self, stream: int, values: tuple[Any, ...]) -> None:
        scratch = self.allocate(self.scratch_bytes, stream) if self.scratch_bytes else 0
        try:
            if self.plan.fault_sites:
                self._launch_checked(stream, values, scratch)
            else:
                self._launch_steps(stream, values, scratch)
        finally:
            if scratch:
                self.free(scratch, stream)

    def _launch_steps(self, stream: int, values: tuple[Any, ...], scratch: int) -> None:
        with self.lock:
            self.arguments.pack(self.arguments.memory, _CONFIG_STREAM, stream, *values)
            for slot in self.later_streams:
                slot.value = stream
            for slot, offset in self.scratch_slots:
                slot.value = scratch + offset
            for point_at, base in self.encoders:
                if status := point_at(base.value):
                    cuda.check(status, "encoding a descriptor")
            for config, function, pointers in self.steps:
                if status := self.cu_launch(config, function, pointers, None):
                    cuda.check(status, "the launch")

    def _launch_checked(self, stream: int, values: tuple[Any, ...], scratch: int) -> None:
        if cuda.is_capturing(stream):
            raise LaunchError("`sanitize=True` waits for each launch, which a CUDA graph cannot capture")
        record = (ctypes.c_int64 * len(FAULT_RECORD))()
        cuda.clear(scratch, ctypes.sizeof(record), stream)
        self._launch_steps(stream, values, scratch)
        cuda.read(ctypes.addressof(record), scratch, ctypes.sizeof(record), stream)
        site, element, *program = record
        if site:
            message = self.plan.fault_sites[site - 1].replace("{element}", str(element), 1)
            raise KernelFault(message.replace("{program}", str(tuple(program)), 1))


def prepare(variant: Variant, call: Call, leaves: Leaves, device: cuda.Device) -> tuple[Launch, Launch]:
    """Two forms of the launch: one for when the device is already current, and one that makes it so."""
    check_fit(variant, call, device)
    launcher = _Launcher(variant, call, leaves, device)
    is_simple = len(launcher.steps) == 1 and not launcher.scratch_bytes
    return launcher.single_step() if is_simple else launcher.any_plan, launcher.any_plan
