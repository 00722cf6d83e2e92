"""Runs tuning's trials on copies of the memory that the kernel writes, so that the caller's arrays are untouched."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ..ir.plans import SCRATCH_ALIGNMENT, Variant
from ..runtime import cuda, on_gpu, streams
from ..runtime.arguments import Call, Request
from ..runtime.arrays import CPU
from ..runtime.launcher import Launcher
from ..runtime.lists import among, buffers_of, regrouped
from ..runtime.regions import regions_of

Run = Callable[[], None]
_SCRUBBED_CACHES = 5
"""Clearing this many times the L2's size flushes it, and takes longer than the host needs to queue a trial."""


class Workbench(ABC):
    """The copies for one tuning.

    Arguments that overlap a written one are copied with it, keeping their alignment and overlap.
    """

    _stream = 0

    def __init__(self, request: Request, written: Collection[str]) -> None:
        self._arrays = buffers_of(request.arrays, request.lists)
        written = set(among(self._arrays, written))
        self._copies: list[tuple[int, int, int]] = []
        self._outputs: dict[str, int] = {}
        self._on_host: dict[str, np.ndarray[Any, Any]] = {}
        for start, end, spans in regions_of(self._arrays):
            if spans.keys().isdisjoint(written):
                continue
            block = self._allocate(end - start + SCRATCH_ALIGNMENT)
            shift = block + (start - block) % SCRATCH_ALIGNMENT - start
            self._copies.append((start + shift, start, end - start))
            for name, span in spans.items():
                self._arrays[name] = self._arrays[name]._replace(address=self._arrays[name].address + shift)
                if name in written:
                    self._outputs[name], self._on_host[name] = (
                        span.start + shift,
                        np.empty(len(span), np.uint8),
                    )

    def prepare(self, call: Call, launcher: Launcher, variant: Variant) -> Run:
        arrays, lists = regrouped(self._arrays, call.arrays, call.lists)
        moved = call._replace(arrays=arrays, lists=lists)
        return functools.partial(launcher.alone(variant, moved), self._stream)

    def outputs_of(self, run: Run) -> dict[str, np.ndarray[Any, Any]]:
        """Runs once, and returns the outputs. The next call overwrites them."""
        self._restore()
        run()
        for name, output in self._on_host.items():
            self._read(output.ctypes.data, self._outputs[name], output.size)
        return self._on_host

    def _restore(self) -> None:
        for destination, source, size in self._copies:
            self._copy(destination, source, size)

    @abstractmethod
    def time(self, runs: Sequence[Run]) -> list[float]:
        """The seconds that each run takes, starting from the caller's data."""

    @abstractmethod
    def _allocate(self, size: int) -> int: ...

    @abstractmethod
    def _copy(self, destination: int, source: int, size: int) -> None: ...

    @abstractmethod
    def _read(self, destination: int, source: int, size: int) -> None: ...


class _OnCpu(Workbench):
    def __init__(self, request: Request, written: Collection[str]) -> None:
        self._blocks: list[np.ndarray[Any, Any]] = []
        super().__init__(request, written)

    def time(self, runs: Sequence[Run]) -> list[float]:
        times = []
        for run in runs:
            self._restore()
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return times

    def _allocate(self, size: int) -> int:
        self._blocks.append(np.empty(size, np.uint8))
        return int(self._blocks[-1].ctypes.data)

    def _copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    _read = _copy


class _OnGpu(Workbench):
    def __init__(self, request: Request, written: Collection[str], cleanup: contextlib.ExitStack) -> None:
        self._device, self._cleanup = cuda.device(request.device), cleanup
        cleanup.enter_context(self._device.current())
        self._stream = streams.stream_for(request, self._device)
        self._allocator = on_gpu.allocator_for(request.arrays)
        self._scrubbed_bytes = _SCRUBBED_CACHES * self._device.l2_bytes
        self._scrubbed = self._allocate(self._scrubbed_bytes)
        super().__init__(request, written)

    def time(self, runs: Sequence[Run]) -> list[float]:
        """Times each run with a cold L2.

        Each is already queued when the GPU gets to it, so no launch cost is counted.
        """
        events = []
        for run in runs:
            self._restore()
            cuda.clear(self._scrubbed, self._scrubbed_bytes, self._stream)
            start = cuda.record_event(self._stream)
            run()
            events.append((start, cuda.record_event(self._stream)))
        return [cuda.seconds_between(start, end) for start, end in events]

    def _allocate(self, size: int) -> int:
        address = self._allocator.allocate(size, self._stream)
        self._cleanup.callback(self._allocator.free, address, self._stream)
        return address

    def _copy(self, destination: int, source: int, size: int) -> None:
        cuda.copy(destination, source, size, self._stream)

    def _read(self, destination: int, source: int, size: int) -> None:
        cuda.read(destination, source, size, self._stream)


@contextlib.contextmanager
def open_workbench(request: Request, written: Collection[str]) -> Iterator[Workbench]:
    with contextlib.ExitStack() as cleanup:
        yield _OnCpu(request, written) if request.device == CPU else _OnGpu(request, written, cleanup)
