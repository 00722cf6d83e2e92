"""The exception and the messages for run-time faults, such as a division by zero.

Native code uses the same messages.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ir.diagnostics import Span
from ..ir.errors import KernelFault
from ..ir.nodes import Op
from ..ir.opcodes import ATOMICS, WRITES, Hint, Opcode
from ..ir.types import MISALIGNED
from .buffers import Buffer
from .values import Array

Grid = tuple[int, int, int]

# In these messages, `{}` stands for the offending number.
DIVISION_BY_ZERO = "integer division of {} by zero"
DIVISION_OVERFLOWS = "integer division of {} by -1 overflows"
ENDLESS_WAIT = "this loop never ends: it waits for a change that no earlier program made"


def bad_index(gather: Op) -> str:
    return f"gather index {{}} is outside an axis of size {gather.operands[0].shape[gather.attrs['axis']]}"


def false_hint(op: Op, axis: int) -> str:
    kind, count = op.attrs["kind"], op.attrs["values"][axis]
    if kind == Hint.MULTIPLE_OF:
        return f"false hint: {{}} is not a multiple of {count}"
    return f"false hint: {{}} is not {kind} with its neighbours, in groups of {count}"


def bad_item(op: Op, length: int) -> str:
    return f"index {{}} is out of range for `{op.operands[0].name}`, whose length is {length}"


def false_claim(op: Op) -> str:
    return "false assumption" if op.code is Opcode.ASSUME else f"assertion failed: {op.attrs['message']}"


def access_name(op: Op) -> str:
    return "atomic" if op.code in ATOMICS else "store" if op.code in WRITES else "load"


def out_of_bounds(op: Op, buffer: Buffer, element: int) -> str:
    if abs(element - MISALIGNED) < 2**32 and buffer.extent < MISALIGNED // 2:
        return f"misaligned {access_name(op)} in `{buffer.name}`: a cast gave its pointer no whole element"
    if buffer.before + buffer.extent:
        reason = f"whose elements are {-buffer.before} to {buffer.extent - 1}"
    else:
        reason = "which is empty" if buffer.address else "which is null"
    return f"out-of-bounds {access_name(op)} at element {element} of `{buffer.name}`, {reason}"


class Fault(Exception):
    """Raised while an op runs. The interpreter's loop adds the op's source position and the program's id."""

    def __init__(self, message: str, row: int, related: tuple[str, Span | None] | None = None) -> None:
        super().__init__(message)
        self.row = row
        """The program's place in its batch."""
        self.related = related
        """Another op that is involved in the fault: what it did, and where."""

    def report(self, kernel: str, span: Span | None, program: str) -> KernelFault:
        lines = [f"{self}, in program {program} of `{kernel}`", *_excerpt(span)]
        if self.related:
            lines += [f"note: {self.related[0]}", *_excerpt(self.related[1])]
        return KernelFault("\n".join(lines))


def _excerpt(span: Span | None) -> list[str]:
    if span is None:
        return []
    text = span.source.line(span.line).strip()
    return [f"  --> {span}", *([f"   | {text}"] if text else [])]


def program_name(number: int, grid: Grid) -> str:
    return f"({number % grid[0]}, {number // grid[0] % grid[1]}, {number // (grid[0] * grid[1])})"


def first_lane(bad: Array, *arrays: Array) -> tuple[Any, ...]:
    """The row of the first lane where `bad` holds, then what each array has in that lane."""
    bad, *whole = np.broadcast_arrays(bad, *arrays)
    lane = np.unravel_index(np.argmax(bad), bad.shape)
    return int(lane[0]), *(array[lane].item() for array in whole)


def forbid(bad: Array, message: str, *shown: Array) -> None:
    """Faults if `bad` holds in any lane. That lane of each array in `shown` fills a `{}` of the message."""
    if bad.any():
        row, *items = first_lane(bad, *shown)
        raise Fault(message.format(*items) if shown else message, row)
