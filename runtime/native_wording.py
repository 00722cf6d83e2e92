"""Formats a native step's faults and prints, in the same words as the executor."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

import numpy as np

from ..backend.host.program import Pointer, RunStep, Table
from ..executor import faults
from ..executor.buffers import Buffer
from ..executor.statements import print_tile
from ..executor.values import NUMPY_DTYPES
from ..ir.diagnostics import Source
from ..ir.dtypes import DTYPES
from ..ir.errors import KernelFault
from ..ir.lists import member_name
from ..ir.nodes import Op
from ..ir.opcodes import ACCESSES, DIVISIONS, Opcode
from ..ir.scalars import wrap
from .on_cpu import parsed


class Wording:
    """Formats one step's reports.

    `sources` supply the paths and lines that IR text lacks, and `arguments` is the address of the step's arguments.
    """

    def __init__(self, step: RunStep, sources: Sequence[Source]) -> None:
        function = parsed(step.ir) if isinstance(step.ir, str) else step.ir
        self._name, self._ops, self._arguments = function.name, list(function.walk()), step.arguments
        self._sources = {source.name: source for source in sources}

    def fault(self, arguments: int, site: int, program: int, value: int, detail: int) -> KernelFault:
        op = self._ops[site]
        span = op.span and op.span._replace(source=self._sources.get(op.span.source.name, op.span.source))
        fault = faults.Fault(self._message(op, arguments, value, detail), 0)
        return fault.report(self._name, span, _program_name(program, arguments))

    def _message(self, op: Op, arguments: int, value: int, detail: int) -> str:
        if op.code in ACCESSES:
            return faults.out_of_bounds(
                op, self._buffer(detail, arguments).viewed_as(op.operands[0].dtype), value
            )
        if op.code in DIVISIONS:
            message = faults.DIVISION_OVERFLOWS if detail else faults.DIVISION_BY_ZERO
            return message.format(wrap(value, op.result.dtype))
        match op.code:
            case Opcode.GATHER:
                return faults.bad_index(op).format(value)
            case Opcode.ITEM:
                return faults.bad_item(op, detail).format(value)
            case Opcode.HINT:
                return faults.false_hint(op, detail).format(value)
            case Opcode.WHILE:
                return faults.ENDLESS_WAIT
        return faults.false_claim(op)

    def _buffer(self, detail: int, arguments: int) -> Buffer:
        index, position = divmod(detail, 2**32)
        pointer = self._arguments[position]
        assert isinstance(pointer, Pointer | Table)
        start = 3 + sum(3 if isinstance(each, Pointer | Table) else 1 for each in self._arguments[:position])
        words, dtype = _three_words(arguments + 8 * start), DTYPES[pointer.dtype]
        if isinstance(pointer, Pointer):
            return Buffer(pointer.name, words[0], dtype, words[1], words[2])
        if index >= words[2]:
            return Buffer(member_name(pointer.name, "?"), 0, dtype, 0, 0)
        address, extent = (ctypes.c_int64.from_address(table + 8 * index).value for table in words[:2])
        return Buffer(member_name(pointer.name, index), address, dtype, 0, extent)

    def print(self, arguments: int, site: int, program: int, address: int) -> None:
        op = self._ops[site]
        type_ = op.operands[0].type
        contents = ctypes.string_at(address, type_.size * type_.dtype.bytes)
        tile = np.frombuffer(contents, NUMPY_DTYPES[type_.dtype]).reshape(type_.shape)
        print_tile(op, tile, _program_name(program, arguments))


def _three_words(address: int) -> tuple[int, int, int]:
    return struct.unpack("=3q", ctypes.string_at(address, 24))


def _program_name(number: int, arguments: int) -> str:
    return faults.program_name(number, _three_words(arguments))
