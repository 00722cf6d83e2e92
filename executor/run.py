"""The executor's entry point: runs a function over a grid, in batches of programs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir.analysis.dataflow import last_uses, observers, waiting_loops
from ..ir.analysis.structure import Structure
from ..ir.codes import Code
from ..ir.dtypes import DType
from ..ir.errors import error
from ..ir.nodes import Function, Number, Value
from ..ir.opcodes import Opcode
from ..ir.scalars import convert
from ..ir.types import Kind
from .batch import Batch, Launch
from .buffers import Buffer, HostDescriptor
from .descriptors import check_layout
from .faults import Fault, Grid, program_name
from .meanings import MEANINGS
from .memory import Memory
from .overflow import watching_overflow
from .races import RaceDetector
from .values import NUMPY_DTYPES, Datum, Descriptor, Pointers, scalar

BATCH_ELEMENTS = 2**16
"""The most elements in any array of a batch: enough to amortise Python's overhead, and few enough to stay in cache."""

Argument = Number | Buffer | HostDescriptor | list[Buffer] | list[Number]


def run(function: Function, grid: Grid, args: Sequence[Argument], *, sanitize: bool = False) -> None:
    """Runs every program of the grid. Raises KernelFault if one does something wrong."""
    for op in function.walk():
        if op.code is Opcode.INLINE_ASM:
            message = "inline assembly cannot run on the CPU"
            raise error(Code.UNSUPPORTED_ON_TARGET, message, op.span, help="launch with CUDA tensors")
    if math.prod(grid) == 0:
        return
    launch, values, buffers = prepare(function, grid, args)
    if sanitize:
        launch.meanings = watching_overflow(function, MEANINGS)
        launch.memory.watcher = RaceDetector(function, grid, buffers, launch.observers)
    _check_host_descriptors(launch, values)
    run_programs(launch, values)


def prepare(
    function: Function, grid: Grid, args: Sequence[Argument]
) -> tuple[Launch, list[Datum], list[Buffer]]:
    """The launch, its parameters' values, and the buffers that they point into."""
    buffers: list[Buffer] = []
    values = [_bind(param, arg, buffers) for param, arg in zip(function.params, args, strict=True)]
    observing, waiting = observers(function), waiting_loops(function)
    memory = Memory(buffers, _casts(function))
    launch = Launch(function, grid, memory, MEANINGS, last_uses(function.body), observing, waiting)
    return launch, values, [*memory.buffers]


def _casts(function: Function) -> dict[str, list[DType]]:
    casts = [op.result for op in function.walk() if op.code is Opcode.BITCAST and op.result.type.is_pointer]
    if not casts:
        return {}
    roots = Structure(function).roots
    return {param.name: [cast.dtype for cast in casts if param in roots(cast)] for param in function.params}


def run_programs(launch: Launch, values: list[Datum]) -> None:
    function, programs = launch.function, math.prod(launch.grid)
    # Programs that wait for each other run one at a time, since in lockstep they would deadlock.
    largest = max((result.type.size for op in function.walk() for result in op.results), default=1)
    has_private = any(op.code is Opcode.PRIVATE for op in function.walk())
    size = 1 if launch.waiting_loops or has_private else max(1, BATCH_ELEMENTS // largest)
    with np.errstate(all="ignore"):
        for first in range(0, programs, size):
            Batch(launch, np.arange(first, min(first + size, programs))).run(function.body, values)


def _bind(param: Value, arg: Argument, buffers: list[Buffer]) -> Datum:
    if isinstance(arg, list):
        return _bind_list(param, arg, buffers)
    if not isinstance(arg, Buffer | HostDescriptor):
        return scalar(convert(arg, param.dtype), param.dtype)
    pointer = Pointers(np.array([len(buffers)], np.int32), np.zeros(1, np.int64))
    buffers.append((arg if isinstance(arg, Buffer) else arg.buffer)._replace(param=param.name))
    if isinstance(arg, Buffer):
        return pointer
    padding = scalar(math.nan if arg.pad_nan else 0, param.dtype)
    return Descriptor(pointer, np.array([arg.shape], np.int64), np.array([arg.strides], np.int64), padding)


def _bind_list(param: Value, items: list[Any], buffers: list[Buffer]) -> Datum:
    if param.type.kind is Kind.NUMBERS:
        return np.array([[convert(item, param.dtype) for item in items]], NUMPY_DTYPES[param.dtype])
    first, null = len(buffers), Buffer(param.name, 0, param.dtype, 0, 0)
    buffers += [member._replace(param=param.name) for member in (*items, null)]
    return np.arange(first, len(buffers), dtype=np.int32)[None]


def _check_host_descriptors(launch: Launch, values: list[Datum]) -> None:
    function = launch.function
    for param, value in zip(function.params, values, strict=True):
        if isinstance(value, Descriptor):
            try:
                check_layout(Batch(launch, np.arange(1)), value, param.type)
            except Fault as fault:
                raise fault.report(function.name, function.span, program_name(0, launch.grid)) from None
