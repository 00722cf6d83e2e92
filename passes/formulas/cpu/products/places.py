"""Maps positions along a matrix's axes (rows, columns and depth) to the values of a formula's indices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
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
    """A matrix axis with its points numbered in order.

    It may span several indices, but a vector stays within the last.
    """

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
    """The number of its first point on the line."""
    positions: Mapping[Index, Value]
    live: Mapping[Index, Value]
    """The mask of the inner index, if some lanes may be outside the box."""
    room: Value | None = None
    """In a sweep, how many points lie between it and the end that masks it."""


class Range(NamedTuple):
    """A range of the numbers on a line. It is never empty."""

    start: Value
    end: Value


_Body = Callable[..., Sequence[Value]]
_Lanes = tuple[dict[Index, Value], dict[Index, Value]]


class _WideScope(Scope):
    def pointers(self, base: Value, offset: Polynomial) -> Value:
        return self.b.apply(Opcode.ADDPTR, self.step.buffer(base), self.integer(offset, DType.I64))


class Places:
    """Builds positions on lines. Each is inside the box or masked, so accesses need no bounds tests.

    It counts in i64: LLVM must assume that an i32 can wrap, and then would not strength-reduce the addresses.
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
        self.b.for_(whole.start, whole.end, [], partial(_giving_nothing, body), brief=brief or None)

    def either(
        self, condition: Value, then: Callable[[], object], otherwise: Callable[[], object] = tuple
    ) -> None:
        self.b.if_(condition, partial(_giving_nothing, then), partial(_giving_nothing, otherwise))

    def point(self, line: Line, number: Value, *, is_inside: bool = False) -> Place:
        """The place of one point. A number in the padding or past the end repeats a point of the box."""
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
        """Builds `body` for `width` points that are all inside the box, and again with masks for the edge."""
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
        body: _Body,
        *,
        has_tail: bool = True,
        copies: int = 1,
    ) -> Sequence[Value]:
        """Visits each point once, `width` at a time. `body(place, *carried)` gives the next carried values.

        With a tail, the body is built twice, and only the last vector of a stretch has a mask. A loop over single
        points takes `copies` of them in a trip.
        """
        b = self.b

        def along(
            outer: Mapping[Index, Value], base: Value, own: Range, inits: Sequence[Value]
        ) -> Sequence[Value]:
            def visit(start: Value, *so_far: Value, end: Value | None = None) -> Sequence[Value]:
                at, live = (
                    self._vector(line.inner, start, width, end) if width > 1 else ({line.inner: start}, {})
                )
                room = None if end is None else b.sub(end, start)
                return body(Place(b.add(base, start), {**outer, **at}, live, room), *so_far)

            def trip(number: Value, *so_far: Value) -> Sequence[Value]:
                return visit(
                    b.add(own.start, b.mul(number, width)), *so_far, end=None if has_tail else own.end
                )

            def several(number: Value, *so_far: Value) -> Sequence[Value]:
                for copy in range(copies):
                    so_far = (*visit(b.add(b.add(own.start, b.mul(number, copies)), copy), *so_far),)
                return so_far

            if width == 1 and copies > 1:
                count = self.divided(b.sub(own.end, own.start), copies)
                after = b.for_(self.size(0), count, inits, several, brief=True)
                return b.for_(b.add(own.start, b.mul(count, copies)), own.end, after, visit, brief=True)
            if width == 1:
                return b.for_(own.start, own.end, inits, visit, brief=True)
            if not has_tail:
                return b.for_(self.size(0), self.parts(own, width), inits, trip, brief=True)
            count = self.divided(b.sub(own.end, own.start), width)
            after = b.for_(self.size(0), count, inits, trip, brief=True)
            rest = b.add(own.start, b.mul(count, width))
            return b.if_(b.less(rest, own.end), lambda: visit(rest, *after, end=own.end), lambda: after)

        def stretch(number: Value, *so_far: Value) -> Sequence[Value]:
            base = b.mul(number, self.size(line.pitch))
            start = b.apply(Opcode.MAX, b.sub(whole.start, base), 0)
            end = b.apply(Opcode.MIN, b.sub(whole.end, base), self.size(line.inner.extent))
            return along(self._outer(line, number), base, Range(start, end), so_far)

        if not line.outer:
            return along({}, self.size(0), whole, carried)
        first, last = (self.divided(each, line.pitch) for each in (whole.start, b.sub(whole.end, 1)))
        return b.for_(first, b.add(last, 1), carried, stretch, brief=True)

    def visit(
        self, line: Line, whole: Range, width: int, body: Callable[[Place], object], *, has_tail: bool = True
    ) -> None:
        self.sweep(line, whole, width, [], lambda place: _giving_nothing(body, place), has_tail=has_tail)


def _giving_nothing(body: Callable[..., object], *arguments: object) -> list[Value]:
    body(*arguments)
    return []
