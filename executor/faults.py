"""How a fault travels from the op that finds it to the user."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ir.diagnostics import Span
from ..ir.errors import KernelFault
from .values import Array

Grid = tuple[int, int, int]


class Fault(Exception):
    """Raised by an op's meaning. The interpreter adds the op's position and the program."""

    def __init__(self, message: str, row: int, related: tuple[str, Span | None] | None = None) -> None:
        super().__init__(message)
        self.row = row
        """The program's place in its batch."""
        self.related = related
        """Another op that had a part in it: what it did, and where."""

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
