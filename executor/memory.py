"""A launch's buffers, and the bounds check on every access to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ..ir.dtypes import DType
from ..ir.nodes import Op
from ..ir.types import MISALIGNED, Shape
from .buffers import Buffer
from .faults import Fault, first_lane, out_of_bounds
from .values import NUMPY_DTYPES, Array, Pointers


class Access(NamedTuple):
    """The lanes of one op that touch one buffer."""

    buffer: int
    shape: Shape
    """The shape of all the op's lanes, with the batch's axis first.

    That axis has size 1 if all programs do the same.
    """
    chosen: Array | None
    """A mask of the lanes that touch this buffer, or None if all do."""
    slots: Array
    """For each chosen lane, its place in the buffer's array."""
    reach: range
    """The range from the lowest slot to the highest."""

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
    def __init__(self, buffers: Sequence[Buffer], casts: Mapping[str, Sequence[DType]] | None = None) -> None:
        """`casts` has, for a parameter, the dtypes that its pointers may be cast to."""
        self.buffers = list(buffers)
        self._views = self._add_views(casts or {})
        self.arrays = [_array_over(buffer) for buffer in self.buffers]
        self.changes = 0
        """Counts the writes that may have changed something."""
        self.watcher: Callable[[Array, Op, Access], None] | None = None
        """Called on each access, with the programs that make it. The race detector uses this."""
        self._private: dict[Op, int] = {}

    def _add_views(self, casts: Mapping[str, Sequence[DType]]) -> dict[tuple[int, DType], int]:
        """Adds a buffer for each dtype that a buffer's pointers may be cast to.

        The views of one buffer share its bytes.
        """
        views: dict[tuple[int, DType], int] = {}
        for number, buffer in enumerate([*self.buffers]):
            family = {buffer.dtype: number}
            for dtype in casts.get(buffer.param, ()):
                if family.setdefault(dtype, len(self.buffers)) == len(self.buffers):
                    self.buffers.append(buffer.viewed_as(dtype))
            views |= {(each, dtype): view for each in family.values() for dtype, view in family.items()}
        return views

    def cast(self, pointers: Pointers, source: DType, target: DType) -> Pointers:
        numbers, places = np.unique(pointers.buffer, return_inverse=True)
        views = np.array([self._views[number, target] for number in numbers.tolist()], np.int32)
        moved = Pointers(views[places].reshape(pointers.buffer.shape), np.zeros(1, np.int64))
        offsets = self.addresses(pointers, source.bytes) - self.addresses(moved, 0)
        is_lost = (offsets % target.bytes != 0) | (np.abs(pointers.element) >= MISALIGNED // 2)
        return moved._replace(element=np.where(is_lost, MISALIGNED, offsets // target.bytes))

    def private(self, op: Op) -> Pointers:
        """Private memory for the one program that is running.

        Every bit is set, so an uninitialised float reads as NaN.
        """
        dtype, elements = op.result.dtype, op.attrs["elements"]
        if op not in self._private:
            self._private[op] = len(self.buffers)
            self.arrays.append(np.empty(elements, NUMPY_DTYPES[dtype]))
            self.buffers.append(Buffer("private", self.arrays[-1].ctypes.data, dtype, 0, elements))
        self.arrays[self._private[op]].view(np.uint8).fill(0xFF)
        return Pointers(np.array([self._private[op]], np.int32), np.zeros(1, np.int64))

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
