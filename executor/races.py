"""The sanitizer's search for races between programs.

Memory that the kernel may write is divided into cells, and each cell keeps stamps of who touched it.
A stamp holds a program's number plus one in its high bits, and an event's number in its low bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..ir.analysis.dataflow import sources
from ..ir.nodes import Function, Op
from ..ir.opcodes import ACCESSES, ATOMICS, WRITES, Opcode
from ..ir.rewrite import is_volatile
from .buffers import Buffer
from .faults import Fault, Grid, access_name, first_lane, program_name
from .memory import Access
from .values import Array

_CONFLICTS = {
    "load": ("store", "repeated", "atomic"),
    "atomic": ("store", "repeated", "load"),
    "store": ("store", "repeated", "atomic", "load"),
    "repeated": ("store", "atomic", "load"),
}


class _Log:
    """Who made one kind of access to each cell.

    Two programs a cell are enough, since one of them differs from any third.
    """

    def __init__(self, cells: int, stamp_type: type, event_mask: int) -> None:
        self.cells, self.stamp_type = cells, stamp_type
        self.event_mask = event_mask
        self.is_shared = False
        self.low, self.high = cells, 0

    @cached_property
    def latest(self) -> Array:
        return np.zeros(self.cells, self.stamp_type)

    @cached_property
    def other(self) -> Array:
        return np.zeros(self.cells, self.stamp_type)

    def meets(self, reach: range) -> bool:
        return reach.start < self.high and self.low < reach.stop

    def record(self, cells: Array, stamps: Array, reach: range) -> None:
        displaced = [self.latest.take(cells)] if self.meets(reach) else []
        self.latest[cells] = stamps
        kept = self.latest.take(cells)
        for candidates in (*displaced, stamps):
            if (foreign := self.foreign(candidates, kept)).any():
                self.other[cells[foreign]] = candidates[foreign]
                self.is_shared = True
        self.low, self.high = min(self.low, reach.start), max(self.high, reach.stop)

    def foreign(self, held: Array, stamps: Array) -> Array:
        """Where `held` is the stamp of some other program."""
        differs: Array = held ^ stamps > self.event_mask
        return differs & (held != 0) if differs.any() else differs


class _Placement(NamedTuple):
    """Where a buffer's elements are among the cells that it shares with the buffers it overlaps."""

    logs: dict[str, _Log]
    first_cell: int
    cells_per_element: int


def _byte_range(buffer: Buffer) -> range:
    size = buffer.dtype.bytes
    return range(buffer.address - buffer.before * size, buffer.address + buffer.extent * size)


def _overlapping_groups(buffers: Sequence[Buffer]) -> Iterator[dict[int, range]]:
    group: dict[int, range] = {}
    for number, reach in sorted(enumerate(map(_byte_range, buffers)), key=lambda item: item[1].start):
        if group and all(other.stop <= reach.start for other in group.values()):
            yield group
            group = {}
        group[number] = reach
    yield group


def _orders(op: Op, side: str) -> bool:
    """Whether an atomic has the ordering `side`, `acquire` or `release`.

    With CTA scope it orders nothing between programs.
    """
    return op.attrs.get("sem", "acq_rel") in (side, "acq_rel") and op.attrs.get("scope") != "cta"


def _reached(function: Function, buffers: Sequence[Buffer], accesses: Iterable[Op]) -> set[int]:
    found = sources(function, (op.operands[0] for op in accesses), lambda value: not value.type.is_number)
    names = {param.name for param in function.params if param in found}
    return {number for number, buffer in enumerate(buffers) if buffer.param in names}


def _polls(function: Function, buffers: Sequence[Buffer]) -> set[Op]:
    """The loads that may poll a flag: volatile ones, and `cg` loads of memory that an atomic may write."""
    ops = list(function.walk())
    reached = partial(_reached, function, buffers)
    flags = reached(op for op in ops if op.code in ATOMICS)
    watched = {number for group in _overlapping_groups(buffers) if flags & group.keys() for number in group}
    uncached = [op for op in ops if op.code is Opcode.LOAD and op.attrs.get("cache") == "cg"]
    return {*filter(is_volatile, ops), *(op for op in uncached if watched & reached([op]))}


class RaceDetector:
    def __init__(self, function: Function, grid: Grid, buffers: Sequence[Buffer], observers: set[Op]) -> None:
        self.grid, self.buffers = grid, buffers
        self.events = [op for op in function.walk() if op.code in ACCESSES]
        self.event_of = {op: number for number, op in enumerate(self.events)}
        self.polls = _polls(function, buffers)
        self.acquirers = {op for op in (*observers, *self.polls) if _orders(op, "acquire")}
        programs = math.prod(grid)
        if self.acquirers:
            # Order matters here, so each access gets a new event number, which serves as its timestamp.
            self.event_bits = 63 - programs.bit_length()
            self.released, self.acquired = np.zeros(programs, np.int64), np.zeros(programs, np.int64)
        else:
            self.event_bits = len(self.events).bit_length()
        self.event_mask = (1 << self.event_bits) - 1
        self.stamp_type = np.int32 if self.event_bits + programs.bit_length() < 32 else np.int64

        written = _reached(function, buffers, (op for op in self.events if op.code in WRITES))
        self.placements: dict[int, _Placement] = {}
        for group in _overlapping_groups(buffers):
            if not written.isdisjoint(group):
                self._place(group)

    def _place(self, group: dict[int, range]) -> None:
        start, stop = min(r.start for r in group.values()), max(r.stop for r in group.values())
        sizes = {number: self.buffers[number].dtype.bytes for number in group}
        cell = math.gcd(*sizes.values(), *(reach.start - start for reach in group.values()))
        logs = {kind: _Log((stop - start) // cell, self.stamp_type, self.event_mask) for kind in _CONFLICTS}
        for number, reach in group.items():
            self.placements[number] = _Placement(logs, (reach.start - start) // cell, sizes[number] // cell)

    def __call__(self, programs: Array, op: Op, access: Access) -> None:
        placement = self.placements.get(access.buffer)
        if placement is None:
            return
        event = len(self.events) if self.acquirers else self.event_of[op]
        stamps = (programs + 1 << self.event_bits | event).astype(self.stamp_type)
        slots = access.slots.ravel()
        if len(stamps) == access.shape[0]:
            stamps = access.of(stamps.reshape(-1, *(1,) * (len(access.shape) - 1))).ravel()
        else:
            # All programs make the same access. Unless their order matters, checking two of them is enough.
            stamps = stamps if self.acquirers else stamps[:2]
            stamps, slots = np.repeat(stamps, len(slots)), np.tile(slots, len(stamps))
        if self.acquirers:
            self.events.append(op)
            programs = (stamps >> self.event_bits) - 1
            if op in self.acquirers:
                self.acquired[programs] = event
            if op.code in ATOMICS and _orders(op, "release"):
                self.released[programs] = event

        logs, first, width = placement
        reach = range(first + access.reach.start * width, first + access.reach.stop * width)
        for part in range(first, first + width):
            cells = slots if (first, width) == (0, 1) else slots * width + part
            for log, held in self._rivals(op, logs, cells, stamps, reach):
                racing = log.foreign(held, stamps)
                if self.acquirers:
                    racing &= ~self._ordered(held, stamps)
                if racing.any():
                    _, slot, ours, theirs = first_lane(racing, slots, stamps, held)
                    raise self._fault(programs, op, self.buffers[access.buffer], slot, ours, theirs)

    def _rivals(
        self, op: Op, logs: dict[str, _Log], cells: Array, stamps: Array, reach: range
    ) -> Iterator[tuple[_Log, Array]]:
        """Records the access, and gives the stamps of those that it may race with."""
        kind = "repeated" if op.attrs.get("repeated") else access_name(op)
        # A volatile load is how a program watches a flag that others set atomically.
        polls = op in self.polls
        if not polls:
            logs[kind].record(cells, stamps, reach)
        for rival in ("store",) if polls else _CONFLICTS[kind]:
            log = logs[rival]
            if log.meets(reach):
                if rival != kind:
                    yield log, log.latest.take(cells)
                if log.is_shared:
                    yield log, log.other.take(cells)

    def _ordered(self, earlier: Array, later: Array) -> Array:
        """Whether the accesses are ordered: since the first, its program has released and the other has acquired.

        The check ignores whether those two used the same address, so it can miss a race but never report a false one.
        """
        time = earlier & self.event_mask
        released = self.released[(earlier >> self.event_bits) - 1]
        ordered: Array = (released >= time) & (self.acquired[(later >> self.event_bits) - 1] >= time)
        return ordered

    def _fault(self, programs: Array, op: Op, buffer: Buffer, slot: int, ours: int, theirs: int) -> Fault:
        rival = self.events[theirs & self.event_mask]
        program = program_name((theirs >> self.event_bits) - 1, self.grid)
        return Fault(
            f"race between programs: {access_name(op)} at element {slot - buffer.before} of `{buffer.name}`",
            int(np.argmax(programs == (ours >> self.event_bits) - 1)),
            (
                f"nothing orders it with this {access_name(rival)} of the same memory, in program {program}",
                rival.span,
            ),
        )
