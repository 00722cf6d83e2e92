"""Loads a product's operands into registers: directly, or from a block that is packed in private memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from .....ir.builder import Builder
from .....ir.dtypes import DType
from .....ir.formulas import Index, Load, Term
from .....ir.nodes import Value
from .....ir.opcodes import Opcode
from .....ir.types import Type, pointer_to
from ....shared.cpu_product_costs import SHUFFLE_BYTES, STREAMS
from ...maps.layouts import streams, stride
from ...products.contractions import loads_in
from ..steps import NativeStep
from .places import Line, Place, Places, Range

Reader = Callable[[Place], Value]
"""Gives one row or column of an operand, or a vector of them, at a place along the depth."""


def working_dtype(dtype: DType) -> DType:
    """The dtype to multiply in. i8 uses f32, which has FMA and is exact for one block's sum.

    Other narrow integers wrap alike in i32.
    """
    if dtype.is_half or dtype.is_fp8 or dtype is DType.I8:
        return DType.F32
    return dtype if dtype.bits >= 32 else DType.I32


class Matrix(NamedTuple):
    term: Term
    side: Line
    depth: Line

    @property
    def dtype(self) -> DType:
        return working_dtype(self.term.dtype)

    @property
    def _heaviest(self) -> list[Load]:
        """The loads that make most of its traffic."""
        loads = loads_in(self.term)
        return [load for load in loads if {self.side.inner, self.depth.inner} <= load.free] or loads

    def runs_along(self, index: Index) -> bool:
        return any(stride(load.offset, index) == 1 for load in self._heaviest)

    def streams_along(self, index: Index) -> bool:
        return all(streams(load, index) for load in self._heaviest)

    @property
    def is_ready(self) -> bool:
        """Whether the operand needs no packing: a plain load in the working dtype, with one stride along the depth."""
        term = self.term
        return isinstance(term, Load) and term.is_plain and term.dtype is self.dtype and not self.depth.outer

    def at(self, places: Places, side: Place, depth: Place) -> Value:
        """The operand's value at a place, with zeros past the end of the depth."""
        b, scope = places.b, places.scope(side, depth)
        value = b.cast(scope.value(self.term), self.dtype)
        for live in depth.live.values():
            value = b.select(live, value, 0)
        return scope.together(value, side.positions[self.side.inner], depth.positions[self.depth.inner])[0]

    def reader(self, places: Places, side: Place) -> Reader:
        return lambda depth: self.at(places, side, depth)


class Private:
    """A program's private buffer. Its accesses have no bounds test, so callers must stay within its size."""

    def __init__(self, step: NativeStep, dtype: DType, elements: int) -> None:
        self.b = step.b
        with step.at_top():
            self.base = step.b.one(Opcode.PRIVATE, (), pointer_to(dtype), elements=elements)

    def at(self, *offsets: Value | int) -> Value:
        return _moved(self.b, self.base, *offsets)


def _moved(b: Builder, pointer: Value, *offsets: Value | int) -> Value:
    for offset in offsets:
        pointer = b.apply(Opcode.ADDPTR, pointer, offset)
    return pointer


def load(b: Builder, pointer: Value, shape: tuple[int, ...] = ()) -> Value:
    """Consecutive elements of private memory."""
    pointers = _moved(b, pointer, *map(b.arange, shape))
    operands = [pointers, b.mask(True, shape), b.const(0, Type(pointer.dtype, shape))]
    return b.one(Opcode.LOAD, operands, inside=True)


def store(b: Builder, pointer: Value, value: Value) -> None:
    pointers = _moved(b, pointer, *map(b.arange, value.shape))
    b.emit(Opcode.STORE, [pointers, value, b.mask(True, value.shape)], inside=True)


class PackedRows:
    """A packed block in which each row is contiguous along the depth. The rows come in whole strips."""

    def __init__(self, places: Places, matrix: Matrix, strip: int, rows: int, depth: int) -> None:
        self.places, self.matrix, self.strip, self.width = places, matrix, strip, places.step.processor.lanes
        self.pitch = depth + self.width
        self.memory = Private(places.step, matrix.dtype, rows * self.pitch)

    def pack(self, rows: Range, depth: Range) -> None:
        places, b, matrix = self.places, self.places.b, self.matrix
        self._rows, self._depth = rows, depth

        def copy(number: Value) -> None:
            row, start = places.point(matrix.side, number), self._start(number)

            def some(at: Place) -> None:
                store(b, _moved(b, start, b.sub(at.number, depth.start)), matrix.at(places, row, at))

            with b.at(places.spans.get(matrix.term)):
                places.visit(matrix.depth, depth, self.width, some)

        places.each(
            Range(rows.start, b.add(rows.start, b.mul(places.parts(rows, self.strip), self.strip))), copy
        )

    def _start(self, row: Value) -> Value:
        b = self.places.b
        return self.memory.at(b.mul(b.sub(row, self._rows.start), self.pitch))

    def readers(self, first: Value) -> list[Reader]:
        """A reader for each row of the strip that begins at `first`."""
        b, start, inner = self.places.b, self._start(first), self.matrix.depth.inner

        def read(row: int, at: Place) -> Value:
            shape = at.positions[inner].shape if inner in at.positions else ()
            value = load(b, _moved(b, start, b.sub(at.number, self._depth.start), row * self.pitch), shape)
            return b.select(at.live[inner], value, 0) if at.live else value

        return [partial(read, row) for row in range(self.strip)]


class PackedPanels:
    """A block in panels of `size` rows or columns, whose elements lie side by side at each point of the depth."""

    def __init__(
        self, places: Places, matrix: Matrix, size: int, width: int, vector: int, elements: int
    ) -> None:
        """Packing copies `width` elements at a time, or `vector` at a time if it has to transpose."""
        self.places, self.matrix, self.size, self.width, self.vector = places, matrix, size, width, vector
        self.pitch = -(-size // width) * width
        self.memory = Private(places.step, matrix.dtype, elements)

    def pack(self, side: Range, depth: Range) -> None:
        """Packs a block. Each panel takes `pitch * (depth + vector)` elements."""
        self._side, self._depth = side, depth
        matrix, places = self.matrix, self.places

        def copy(some: Range) -> None:
            places.each_part(side, self.size, lambda panel: self._copy(panel.start, some))

        with places.b.at(places.spans.get(matrix.term)):
            if matrix.runs_along(matrix.depth.inner) and self.size % self.vector == 0:
                places.each_part(side, self.size, lambda panel: self._turn(panel.start))
            else:
                places.each_part(depth, STREAMS, copy)

    def _start(self, first: Value) -> Value:
        """A pointer to the panel that begins at that row or column."""
        b = self.places.b
        panel = self.places.divided(b.sub(first, self._side.start), self.size)
        deep = b.add(b.sub(self._depth.end, self._depth.start), self.vector)
        return self.memory.at(b.mul(b.mul(panel, self.pitch), deep))

    def _slot(self, start: Value, at: Place, offset: int) -> Value:
        b = self.places.b
        return _moved(b, start, b.mul(b.sub(at.number, self._depth.start), self.pitch), offset)

    def _copy(self, first: Value, depth: Range) -> None:
        places, b, matrix, start = self.places, self.places.b, self.matrix, self._start(first)

        def copy(is_whole: bool) -> None:
            offsets = range(0, self.pitch, self.width)
            sides = [
                places.lanes(matrix.side, b.add(first, n), self.width, is_whole=is_whole) for n in offsets
            ]

            def one(at: Place) -> None:
                for offset, side in zip(offsets, sides, strict=True):
                    store(b, self._slot(start, at, offset), matrix.at(places, side, at))

            places.visit(matrix.depth, depth, 1, one)

        places.by_edge(matrix.side, first, self.pitch, copy)

    def _turn(self, first: Value) -> None:
        places, b, matrix, vector = self.places, self.places.b, self.matrix, self.vector
        panel = self._start(first)

        def square(number: Value) -> None:
            offset = b.mul(number, vector)
            sides = [places.point(matrix.side, b.add(b.add(first, offset), n)) for n in range(vector)]
            start = _moved(b, panel, offset)

            def rows(at: Place) -> list[Value]:
                return [matrix.at(places, side, at) for side in sides]

            def some(at: Place) -> None:
                # Only the loads branch. The edge case shares the shuffles, which are much of a step's code.
                assert at.room
                is_whole = b.apply(Opcode.GE, at.room, vector)
                loaded = b.if_(is_whole, partial(rows, at._replace(live={})), partial(rows, at))
                for n, value in enumerate(transposed(b, loaded)):
                    store(b, self._slot(start, at, n * self.pitch), value)

            places.visit(matrix.depth, self._depth, vector, some, has_tail=False)

        places.each(Range(places.size(0), places.size(self.size // vector)), square)

    def readers(self, first: Value, width: int) -> list[Reader]:
        """Readers for the panel that begins at `first`, each of `width` rows or columns."""
        b, start = self.places.b, self._start(first)

        def reader(offset: int) -> Reader:
            return lambda at: load(b, self._slot(start, at, offset), (width,) * (width > 1))

        return [reader(offset) for offset in range(0, self.size, width)]


def transposed(b: Builder, rows: Sequence[Value]) -> list[Value]:
    """Transposes a square of vectors: first within each 16-byte square, and then by swapping those squares."""
    count = len(rows)
    small = SHUFFLE_BYTES // rows[0].dtype.bytes
    squares = [_woven(b, rows[first : first + small], count // small, 1) for first in range(0, count, small)]
    columns = [_woven(b, [square[n] for square in squares], 1, small) for n in range(small)]
    return [columns[n % small][n // small] for n in range(count)]


def _woven(b: Builder, values: Sequence[Value], parts: int, granule: int) -> Sequence[Value]:
    """Transposes the granules of each part, by repeatedly interleaving the first half of the values with the second."""
    half, (size,) = len(values) // 2, values[0].shape
    for _ in range(half.bit_length()):
        zipped = []
        for pair in zip(values[:half], values[half:], strict=True):
            both = b.reshape(b.one(Opcode.JOIN, pair), (parts, 2, half, granule, 2))
            zipped += b.emit(Opcode.SPLIT, [b.reshape(b.transpose(both, (0, 2, 4, 3, 1)), (size, 2))])
        values = zipped
    return values
