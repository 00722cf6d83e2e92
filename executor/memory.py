"""A launch's buffers, and the bounds check on every access to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ..ir.nodes import Op
from ..ir.types import Shape
from .buffers import Buffer
from .faults import Fault, first_lane, out_of_bounds
from .values import NUMPY_DTYPES, Array, Pointers


class Access(NamedTuple):
    """The lanes of one op that touch one buffer."""

    buffer: int
    shape: Shape
    """Of all the op's lanes, with the batch's axis first. That has size 1 if all programs do the same."""
    chosen: Array | None
    """Which of them are meant. None if all are."""
    slots: Array
    """For each chosen lane, its place in the buffer's array."""
    reach: range
    """From the lowest slot to the highest."""

    def of(self, array: Array) -> Array:
        """The array's chosen lanes, laid out as `slots` is."""
        whole = array if array.shape == self.shape else np.broadcast_to(array, self.shape)
        return whole if self.chosen is None else whole[self.chosen]


def _array_over(buffer: Buffer) -> Array:
    size = (buffer.before + buffer.extent) * buffer.dtype.bytes
    if size == 0:
        return np.empty(0, NUMPY_DTYPES[buffer.dtype])
    start = buffer.address - buffer.before * buffer.dtype.bytes
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (start, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(NUMPY_DTYPES[buffer.dtype])


class Memory:
    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = list(buffers)
        self.arrays = [_array_over(buffer) for buffer in buffers]
        self.changes = 0
        """Counts the writes that may have changed something."""
        self.watcher: Callable[[Array, Op, Access], None] | None = None
        """Hears of each access, and of the programs that make it."""
        self._private: dict[Op, int] = {}

    def private(self, op: Op) -> Pointers:
        """For the one program that is running. Every bit is set, so that a float that it never stored is NaN."""
        dtype, elements = op.result.dtype, op.attrs["elements"]
        if op not in self._private:
            self._private[op] = len(self.buffers)
            self.arrays.append(np.empty(elements, NUMPY_DTYPES[dtype]))
            self.buffers.append(Buffer("private", self.arrays[-1].ctypes.data, dtype, 0, elements))
        self.arrays[self._private[op]].view(np.uint8).fill(0xFF)
        return Pointers(np.array([self._private[op]], np.int16), np.zeros(1, np.int64))

    def accesses(
        self, programs: Array, op: Op, pointers: Pointers, mask: Array, shape: Shape
    ) -> Iterator[Access]:
        """The unmasked lanes, a buffer at a time. Faults if one is out of bounds."""
        numbers = (
            [pointers.buffer.item()] if pointers.buffer.size == 1 else np.unique(pointers.buffer).tolist()
        )
        elements = (
            pointers.element if pointers.element.shape == shape else np.broadcast_to(pointers.element, shape)
        )
        for number in numbers:
            live = mask if len(numbers) == 1 else mask & (pointers.buffer == number)
            chosen = None if live.all() else np.broadcast_to(live, shape)
            touched = elements if chosen is None else elements[chosen]
            if touched.size == 0:
                continue
            buffer = self.buffers[number]
            lowest, highest = int(touched.min()), int(touched.max())
            if lowest < -buffer.before or highest >= buffer.extent:
                raise _out_of_bounds(op, buffer, elements, live)
            slots = touched + buffer.before if buffer.before else touched
            access = Access(
                number, shape, chosen, slots, range(lowest + buffer.before, highest + buffer.before + 1)
            )
            if self.watcher:
                self.watcher(programs, op, access)
            yield access

    def addresses(self, pointers: Pointers, element_bytes: int) -> Array:
        bases = np.array([buffer.address for buffer in self.buffers], np.int64)
        result: Array = bases[pointers.buffer] + pointers.element * element_bytes
        return result


def _out_of_bounds(op: Op, buffer: Buffer, elements: Array, live: Array) -> Fault:
    row, element = first_lane(live & ((elements < -buffer.before) | (elements >= buffer.extent)), elements)
    return Fault(out_of_bounds(op, buffer, element), row)
