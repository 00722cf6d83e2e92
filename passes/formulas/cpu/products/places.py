"""Places along the axes of a matrix, as the positions of a formula's indices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .....ir import expr
from .....ir.analysis.polynomial import Polynomial
from .....ir.diagnostics import Span
from .....ir.dtypes import DType
from .....ir.expr import Expr
from .....ir.formulas import Index, Term
from .....ir.nodes import Value
from .....ir.opcodes import Opcode
from ...maps.scopes import Scope, divided
from ...products.contractions import Axis, points_in
from ..steps import NativeStep


class Line(NamedTuple):
    """An axis whose points are numbered in order. A vector never leaves its last index."""

    outer: tuple[Index, ...]
    inner: Index
    granule: int = 1
    """Each stretch of the inner index starts on a multiple of this, so that some numbers are padding."""

    @staticmethod
    def of(axis: Axis, granule: int = 1) -> Line:
        return Line(axis.outer + axis.inner[:-1], axis.inner[-1], granule)

    @property
    def pitch(self) -> Expr:
        return expr.mul(expr.cdiv(self.inner.extent, self.granule), self.granule)

    @property
    def length(self) -> Expr:
        return expr.mul(points_in(self.outer), self.pitch) if self.outer else self.inner.extent


class Place(NamedTuple):
    number: Value
    """Of its first point, on the line."""
    positions: Mapping[Index, Value]
    live: Mapping[Index, Value]
    """Has the inner index, if some lanes may be outside the box."""


class Range(NamedTuple):
    """Of the numbers on a line. It is not empty."""

    start: Value
    end: Value


_Lanes = tuple[dict[Index, Value], dict[Index, Value]]


class _WideScope(Scope):
    def pointers(self, base: Value, offset: Polynomial) -> Value:
        return self.b.apply(Opcode.ADDPTR, self.step.buffer(base), self.integer(offset, DType.I64))


class Places:
    """Every position that it gives is inside the box or masked, which is what lets accesses go untested.

    It counts in i64. An i32 might wrap, for all that LLVM knows, which then would not step addresses.
    """

    def __init__(self, step: NativeStep, spans: Mapping[Term, Span | None]) -> None:
        self.step, self.b, self.spans = step, step.b, spans
        self.batch: dict[Index, Value] = {}

    def scope(self, *places: Place) -> Scope:
        positions, live = dict(self.batch), dict[Index, Value]()
        for place in places:
            positions.update(place.positions)
            live.update(place.live)
        return _WideScope(self.step, self.spans, positions, live)

    def size(self, value: Expr, stem: str = "size") -> Value:
        return self.b.cast(self.step.host(value, stem), DType.I64)

    def divided(self, number: Value, divisor: Expr) -> Value:
        return self.b.cast(divided(self.step, number, divisor), DType.I64)

    def digits(self, number: Value, radix: Expr) -> tuple[Value, Value]:
        leading = self.divided(number, radix)
        return leading, self.b.sub(number, self.b.mul(leading, self.size(radix)))

    def program(self, counts: Sequence[Expr]) -> list[Value]:
        return self.split(self.b.cast(self.step.program_id(0), DType.I64), counts)

    def whole(self, line: Line) -> Range:
        return Range(self.size(0), self.size(line.length))

    def _vector(self, index: Index, start: Value, width: int, end: Value | None) -> _Lanes:
        b, lanes = self.b, self.b.arange(width)
        live = {} if end is None else {index: b.less(lanes, b.cast(b.sub(end, start), DType.I32))}
        return {index: b.add(b.cast(lanes, DType.I64), start)}, live

    def split(self, number: Value, extents: Sequence[Expr]) -> list[Value]:
        """The digits of a mixed-radix numeral, the slowest first."""
        found: list[Value] = []
        for extent in reversed(extents[1:]):
            number, digit = self.digits(number, extent)
            found.insert(0, digit)
        return [number, *found] if extents else []

    def part(self, whole: Range, number: Value, size: Value | int) -> Range:
        start = self.b.add(whole.start, self.b.mul(number, size))
        left = self.b.apply(Opcode.MIN, self.b.sub(whole.end, start), size)
        return Range(start, self.b.add(start, left))

    def has(self, part: Range, size: int) -> Value:
        return self.b.apply(Opcode.EQ, self.b.sub(part.end, part.start), size)

    def parts(self, whole: Range, size: Expr) -> Value:
        return self.b.add(self.divided(self.b.sub(self.b.sub(whole.end, whole.start), 1), size), 1)

    def each_part(
        self, whole: Range, size: Expr, body: Callable[[Range], object], *, brief: bool = True
    ) -> None:
        known, numbers = self.size(size, "block"), Range(self.size(0), self.parts(whole, size))
        self.each(numbers, lambda number: body(self.part(whole, number, known)), brief=brief)

    def each(self, whole: Range, body: Callable[[Value], object], *, brief: bool = True) -> None:
        def trip(number: Value) -> list[Value]:
            body(number)
            return []

        self.b.for_(whole.start, whole.end, [], trip, brief=brief or None)

    def either(
        self, condition: Value, then: Callable[[], object], otherwise: Callable[[], object] = tuple
    ) -> None:
        self.b.if_(condition, lambda: (then(), [])[1], lambda: (otherwise(), [])[1])

    def point(self, line: Line, number: Value, *, is_inside: bool = False) -> Place:
        """Padding, and all past the end, repeats a point of the box."""
        outer, at = self._stretch(line, number)
        last = self.b.sub(self.size(line.inner.extent), 1)
        return Place(
            number, outer | {line.inner: at if is_inside else self.b.apply(Opcode.MIN, at, last)}, {}
        )

    def lanes(self, line: Line, number: Value, width: int, *, is_whole: bool = False) -> Place:
        outer, start = self._stretch(line, number)
        at, live = self._vector(line.inner, start, width, None if is_whole else self.size(line.inner.extent))
        return Place(number, outer | at, live)

    def by_edge(self, line: Line, number: Value, width: int, body: Callable[[bool], object]) -> None:
        """Tells `body` whether that many points are all inside the box, so that only the edge has masks."""
        if line.outer:
            body(False)
            return
        room = self.b.sub(self.size(line.inner.extent), number)
        self.either(self.b.apply(Opcode.GE, room, width), lambda: body(True), lambda: body(False))

    def _stretch(self, line: Line, number: Value) -> tuple[dict[Index, Value], Value]:
        if not line.outer:
            return {}, number
        stretch, at = self.digits(number, line.pitch)
        last = self.b.sub(self.size(points_in(line.outer)), 1)
        return self._outer(line, self.b.apply(Opcode.MIN, stretch, last)), at

    def _outer(self, line: Line, stretch: Value) -> dict[Index, Value]:
        return dict(zip(line.outer, self.split(stretch, [index.extent for index in line.outer]), strict=True))

    def sweep(
        self,
        line: Line,
        whole: Range,
        width: int,
        carried: Sequence[Value],
        body: Callable[..., Sequence[Value]],
    ) -> Sequence[Value]:
        """Visits each point once, `width` at a time. `body(place, *carried)` gives the next carried values."""
        b = self.b
        if not line.outer:
            return self._sweep_stretch(line.inner, {}, self.size(0), whole, width, carried, body)

        def stretch(number: Value, *so_far: Value) -> Sequence[Value]:
            base = b.mul(number, self.size(line.pitch))
            start = b.apply(Opcode.MAX, b.sub(whole.start, base), 0)
            end = b.apply(Opcode.MIN, b.sub(whole.end, base), self.size(line.inner.extent))
            outer = self._outer(line, number)
            return self._sweep_stretch(line.inner, outer, base, Range(start, end), width, so_far, body)

        first, last = (self.divided(each, line.pitch) for each in (whole.start, b.sub(whole.end, 1)))
        return b.for_(first, b.add(last, 1), carried, stretch, brief=True)

    def _sweep_stretch(
        self,
        index: Index,
        outer: Mapping[Index, Value],
        base: Value,
        own: Range,
        width: int,
        carried: Sequence[Value],
        body: Callable[..., Sequence[Value]],
    ) -> Sequence[Value]:
        b = self.b

        def visit(start: Value, *so_far: Value, is_whole: bool = True) -> Sequence[Value]:
            end = None if is_whole else own.end
            at, live = self._vector(index, start, width, end) if width > 1 else ({index: start}, {})
            return body(Place(b.add(base, start), {**outer, **at}, live), *so_far)

        if width == 1:
            return b.for_(own.start, own.end, carried, visit, brief=True)
        count = self.divided(b.sub(own.end, own.start), width)

        def trip(number: Value, *so_far: Value) -> Sequence[Value]:
            return visit(b.add(own.start, b.mul(number, width)), *so_far)

        after = b.for_(self.size(0), count, carried, trip, brief=True)
        rest = b.add(own.start, b.mul(count, width))
        return b.if_(b.less(rest, own.end), lambda: visit(rest, *after, is_whole=False), lambda: after)

    def visit(self, line: Line, whole: Range, width: int, body: Callable[[Place], object]) -> None:
        self.sweep(line, whole, width, [], lambda place: (body(place), [])[1])
