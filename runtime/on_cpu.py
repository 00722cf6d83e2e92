"""The CPU executor, as a device that host programs run steps on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..backend.host.program import Argument, Encode, Pointer, RunStep, Table, TakeScratch, Upload
from ..backend.host.python import Run
from ..executor.buffers import Buffer, HostDescriptor
from ..executor.run import run
from ..ir.diagnostics import Source
from ..ir.dtypes import DTYPES
from ..ir.lists import member_name
from ..ir.nodes import Function
from ..ir.plans import SCRATCH_ALIGNMENT, Grid
from ..ir.targets import CPU_CORES, Target
from ..ir.text import parse_functions


@functools.lru_cache(maxsize=256)
def parsed(text: str) -> Function:
    return parse_functions(text, Source("package", "package", text))[0]


def _buffer(pointer: Pointer, address: int, before: int, extent: int) -> Buffer:
    return Buffer(pointer.name, address, DTYPES[pointer.dtype], before, extent)


def _bound(argument: Argument, value: Any) -> Any:
    if isinstance(argument, Pointer):
        return _buffer(argument, *value)
    if not isinstance(argument, Table):
        return value
    if argument.is_of_extents or not argument.is_of_pointers:
        return [*(value.extents if argument.is_of_extents else value.values)]
    return [
        Buffer(member_name(argument.name, index), address, DTYPES[argument.dtype], 0, extent)
        for index, (address, extent) in enumerate(zip(value.values, value.extents, strict=True))
    ]


class Executor:
    target = Target(None, CPU_CORES)
    checks_bounds = True

    def __init__(self, sanitize: bool) -> None:
        self._sanitize = sanitize

    def scratch(self, take: TakeScratch) -> Callable[..., None]:
        def with_scratch(size: int, steps: Run, *values: Any) -> None:
            # All ones is NaN in every float type, which exposes a step that reads uninitialised scratch.
            block = np.full(size + SCRATCH_ALIGNMENT, 0xFF, np.uint8)
            steps(block.ctypes.data + -block.ctypes.data % SCRATCH_ALIGNMENT, *values)

        return with_scratch

    def encoder(self, encode: Encode) -> Callable[..., HostDescriptor]:
        def descriptor(span: int, base: tuple[int, int, int], *axes: int) -> HostDescriptor:
            buffer, rank = _buffer(encode.base, *base), len(encode.sizes)
            strides = tuple(pitch // buffer.dtype.bytes for pitch in reversed(axes[rank:]))
            return HostDescriptor(buffer, axes[:rank][::-1], strides, encode.pad_nan)

        return descriptor

    def uploader(self, upload: Upload) -> NoReturn:
        raise AssertionError("the executor reads the lists themselves")

    def step(self, step: RunStep, early: Sequence[Argument], late: Sequence[Argument]) -> Callable[..., Run]:
        function = parsed(step.code) if isinstance(step.code, str) else step.code
        assert isinstance(function, Function)

        def launch(grid: Grid, early_values: Sequence[Any], stream: int, *late_values: Any) -> None:
            values = {
                argument: _bound(argument, value)
                for argument, value in zip([*early, *late], [*early_values, *late_values], strict=True)
            }
            run(function, grid, [values[each] for each in step.arguments], sanitize=self._sanitize)

        return lambda x, y, z, *values: functools.partial(launch, (x, y, z), values)
