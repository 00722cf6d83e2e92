"""How native code holds tiles, and the loops that read and write them a chunk (one vector) at a time.

A tile is held as a scalar if all its elements are equal, and as one vector if it is small. A larger one is either
`Stored` in the workspace, or `Lazy`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from ...ir.dtypes import DType
from ...ir.nodes import Value
from ...ir.types import Shape, Type
from .frame import Frame, Room, memory_type
from .llvm import I8, I64, Builder, Register, constant, element_type, lanes_of, like, vector_of
from .places import Bit, Counter, Place, axis_bits, lane_bits, lane_offsets, log2
from .ramps import Chunk, spread


@dataclass(frozen=True, eq=False)
class Stored:
    """A tile in the workspace, row-major, with a byte for each bool."""

    address: Register
    dtype: DType
    rooms: frozenset[Room]


@dataclass(frozen=True, eq=False)
class Lazy:
    """A tile that its reader computes chunk by chunk, so that a chain of elementwise ops stays in registers."""

    at: Callable[[Reader, Place], Chunk]
    rooms: frozenset[Room]
    """The rooms of the workspace that computing it reads."""


Tile: TypeAlias = Register | Stored | Lazy


def rooms_of(*tiles: Tile) -> frozenset[Room]:
    return frozenset().union(*(tile.rooms for tile in tiles if isinstance(tile, Stored | Lazy)))


def is_scalar(tile: Tile) -> bool:
    return not isinstance(tile, Stored | Lazy) and lanes_of(tile) == 1


def held_as(type_: Type) -> DType:
    return DType.I64 if type_.is_pointer else type_.dtype


def to_memory(b: Builder, value: Register, dtype: DType) -> Register:
    return b.zext(value, like(value, I8)) if dtype is DType.BOOL else value


def from_memory(b: Builder, value: Register, dtype: DType) -> Register:
    return b.icmp_unsigned("!=", value, constant(value.type, 0)) if dtype is DType.BOOL else value


def load_run(b: Builder, stored: Stored, index: Register, lanes: int) -> Register:
    element = memory_type(stored.dtype)
    loaded = b.load(b.at(stored.address, element, index), typ=vector_of(element, lanes), align=1)
    return from_memory(b, loaded, stored.dtype)


def store_run(b: Builder, stored: Stored, index: Register, value: Register) -> None:
    address = b.at(stored.address, memory_type(stored.dtype), index)
    b.store(to_memory(b, value, stored.dtype), address, align=1)


class Reader:
    """Reads tiles within one stretch of code, and reuses any chunk that it has already computed there."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.b = frame, frame.b
        self._read: dict[tuple[Stored | Lazy, Place], Chunk] = {}

    def chunk(self, tile: Tile, place: Place) -> Chunk:
        if not isinstance(tile, Stored | Lazy):
            return tile if lanes_of(tile) == 1 else self._from_vector(tile, place)
        if (tile, place) not in self._read:
            chunk = tile.at(self, place) if isinstance(tile, Lazy) else self._from_stored(tile, place)
            self._read[tile, place] = chunk
        return self._read[tile, place]

    def vector(self, tile: Tile, place: Place) -> Register:
        return spread(self.b, self.chunk(tile, place), place.lanes)

    def _from_vector(self, vector: Register, place: Place) -> Register:
        if place.is_fixed:
            offsets = lane_offsets(place.steps) if any(place.steps) else [0]
            return self.b.shuffle(vector, [place.fixed_part + offset for offset in offsets])
        dtype = next(each for each in DType if vector.type.element == element_type(each))
        spilled = Stored(self.frame.spare[0], dtype, frozenset())
        store_run(self.b, spilled, I64(0), vector)
        return self._from_stored(spilled, place)

    def _from_stored(self, stored: Stored, place: Place) -> Register:
        """Loads the runs of consecutive elements that the lanes lie in, and shuffles those."""
        b, first, steps = self.b, place.first(self.b), place.steps
        if not any(steps):
            return load_run(b, stored, first, 1)
        run = 1
        while run in steps:
            run *= 2
        if max(steps) <= place.lanes and stored.rooms:
            run = 2 * max(steps)  # It may reach a little past the tile, for which the workspace has a margin.
        starts = lane_offsets(sorted(step for step in steps if step >= run))
        runs = b.joined([load_run(b, stored, b.add(first, I64(start)), run) for start in starts])
        return b.shuffle(runs, [starts.index(n - n % run) * run + n % run for n in lane_offsets(steps)])


Source = Callable[[Reader, Place], Sequence[Chunk]]
"""Works out one chunk of each of several tiles."""


class Tiles:
    """The tile of each value that is still needed."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.b, self.lanes = frame, frame.b, frame.b.processor.lanes
        self.of: dict[Value, Tile] = dict(frame.params)
        self.destinations: dict[Value, Stored] = {}
        """Rooms that values will have to end up in, such as a loop's next carried tile.

        Computing them there saves a copy.
        """

    def __getitem__(self, value: Value) -> Tile:
        return self.of[value]

    def is_small(self, type_: Type) -> bool:
        return type_.size <= self.lanes

    def room(self, type_: Type) -> Stored:
        dtype = held_as(type_)
        room = self.frame.workspace.take(type_.size * dtype.bytes)
        return Stored(self.frame.address_of(room), dtype, frozenset({room}))

    def room_for(self, value: Value) -> Stored:
        return self.destinations.get(value) or self.room(value.type)

    def settled(self, stored: Stored, type_: Type) -> Tile:
        return load_run(self.b, stored, I64(0), type_.size) if self.is_small(type_) else stored

    @contextmanager
    def counting(self, width: int) -> Iterator[list[Bit]]:
        """A loop through all values of that many bits."""
        if width == 0:
            yield []
            return
        with self.b.repeat(I64(1 << width)) as loop:
            yield Counter(loop.index, width).bits

    @contextmanager
    def sweep(self, shape: Shape, lanes: int | None = None) -> Iterator[tuple[Reader, Place]]:
        """Loops over a tile's chunks in order, with a loop for each axis so that a row's values are worked out once."""
        lanes = min(lanes or self.lanes, math.prod(shape))
        outer: list[Bit] = []
        with ExitStack() as loops:
            for axis in range(len(shape)):
                width = sum(position >= log2(lanes) for position in axis_bits(shape, axis))
                outer = loops.enter_context(self.counting(width)) + outer
            yield Reader(self.frame), Place((*lane_bits(lanes), *outer), lanes)

    def fill(self, rooms: Sequence[Stored], shape: Shape, source: Source, lanes: int | None = None) -> None:
        with self.sweep(shape, lanes) as (reader, place):
            for room, chunk in zip(rooms, source(reader, place), strict=True):
                store_run(self.b, room, place.first(self.b), spread(self.b, chunk, place.lanes))

    def make(self, values: Sequence[Value], source: Source) -> list[Tile]:
        """Materialises tiles of one shape at the current position."""
        type_ = values[0].type
        if self.is_small(type_):
            chunks = source(Reader(self.frame), Place.whole(type_.size))
            return [spread(self.b, chunk, type_.size) for chunk in chunks]
        rooms = [self.room_for(value) for value in values]
        self.fill(rooms, type_.shape, source)
        return list(rooms)

    def whole(self, value: Value) -> Register:
        """A small tile as one vector."""
        return Reader(self.frame).vector(self[value], Place.whole(value.type.size))

    def copy(self, value: Value, room: Stored) -> Stored:
        if self[value] is not room:
            self.fill([room], value.shape, lambda reader, place: [reader.chunk(self[value], place)])
        return room

    def stored(self, value: Value) -> Stored:
        tile = self[value]
        return tile if isinstance(tile, Stored) else self.copy(value, self.room(value.type))
