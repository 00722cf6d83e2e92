"""Vectorised loops over one index: where they start, and how they handle the tail that does not fill a vector."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from .....ir import expr
from .....ir.expr import Expr
from .....ir.formulas import Formula, Index, Load, Term, Write, opaque_terms
from .....ir.nodes import Value
from .....ir.opcodes import Opcode
from ....shared.aliasing import buffers_apart
from ....shared.context import Context
from ....shared.facts import Fact
from ...building import StepBuilder
from ..steps import processor_of
from .scopes import NativeScope


class Ending(Enum):
    MASKED = auto()
    ONLY_ONE = auto()
    """One masked vector holds the whole index."""
    MOVED_BACK = auto()
    """The last vector overlaps the one before, and needs no mask. A masked store is slow on some processors."""
    REPEATED = auto()
    """Like MOVED_BACK, but a point may be computed twice, so the last vector is just one more iteration of the loop."""


def writes_of(formulas: Iterable[Formula]) -> list[Write]:
    return [write for formula in formulas for write in formula.writes]


def terms_of(writes: Iterable[Write]) -> list[Term]:
    return [term for write in writes for term in (*opaque_terms(write.offset), write.value)]


def are_apart(context: Context, writes: Iterable[Write], formulas: Iterable[Formula]) -> Expr:
    """The condition that none of those writes is to a buffer that the formulas load."""
    loaded = dict.fromkeys(term.pointer for each in formulas for term in each.terms if isinstance(term, Load))
    own = {each.name for each in context.scratch}
    pairs = [(write.pointer, pointer) for write in writes for pointer in loaded]
    scratch = frozenset(pointer for pair in pairs for pointer in pair if pointer.name in own)
    return expr.all_of(*(buffers_apart(scratch, *pair, 0) for pair in pairs))


def may_repeat(context: Context, formulas: Sequence[Formula]) -> bool:
    """Whether a point gives the same result if it is computed again after it was stored."""
    writes = writes_of(formulas)
    is_stored = all(write.combine is None for write in writes)
    return is_stored and context.assume(Fact.APART, are_apart(context, writes, formulas))


def is_short(context: Context, length: Expr, limit: int, *, is_common: bool) -> bool:
    """Whether the length is under the limit.

    A package gets a variant for short lengths only if `is_common`, after the one for long.
    """
    if is_common and context.assume(Fact.PROFIT, expr.at_most(limit, length)):
        return False
    return context.assume(Fact.PROFIT if is_common else Fact.INCIDENTAL, expr.apply("<", length, limit))


def ending_of(context: Context, index: Index, formulas: Sequence[Formula]) -> Ending:
    lanes = processor_of(context).lanes
    if context.assume(Fact.INCIDENTAL, expr.at_most(index.extent, lanes)):
        return Ending.ONLY_ONE
    adds = any(write.combine for each in formulas if index in each.box for write in each.writes)
    is_long = not adds and context.assume(Fact.PROFIT, expr.apply("<", lanes, index.extent))
    return Ending.MOVED_BACK if is_long else Ending.MASKED


class Cut(NamedTuple):
    """An index cut into pieces of one size. The last piece also takes the remainder, so that none is short."""

    piece: Index
    size: Expr


def cut(index: Index, size: Expr) -> Cut:
    return Cut(Index(f"{index.name} piece", expr.apply("max", expr.apply("/", index.extent, size), 1)), size)


def range_of(step: StepBuilder, scope: NativeScope, index: Index, by: Cut | None) -> tuple[Value, Value]:
    b, extent = step.b, step.host(index.extent)
    if by is None or by.piece.extent == 1:
        return b.const(0), extent
    piece, size = scope.positions[by.piece], step.host(by.size, "piece")
    start, is_last = (
        b.mul(piece, size),
        b.apply(Opcode.EQ, b.add(piece, 1), step.host(by.piece.extent, "pieces")),
    )
    return start, b.select(is_last, extent, b.add(start, size))


class Vectors:
    """The vectors that cover one stretch of an index. The last is never empty, and the others are whole."""

    def __init__(self, scope: NativeScope, index: Index, start: Value, end: Value, ending: Ending) -> None:
        self.scope, self.index, self.start, self.end, self.ending = scope, index, start, end, ending
        self.b, self.lanes = scope.b, processor_of(scope.step.context).lanes
        length = self.b.sub(self.b.sub(end, start), 1)
        self.whole = self.b.const(0) if ending is Ending.ONLY_ONE else _halved(scope, length, self.lanes)

    def _place(self, number: Value) -> Value:
        return self.b.add(self.start, self.b.mul(number, self.lanes))

    def at(self, number: Value) -> NativeScope:
        start = self._place(number)
        if self.ending is Ending.REPEATED:
            start = self.b.apply(Opcode.MIN, start, self.b.sub(self.end, self.lanes))
        return self.scope.vector(self.index, start, self.lanes)

    def last(self) -> NativeScope:
        if self.ending is Ending.MOVED_BACK:
            return self.scope.vector(self.index, self.b.sub(self.end, self.lanes), self.lanes)
        is_whole = isinstance(self.index.extent, int) and self.index.extent % self.lanes == 0
        return self.scope.vector(
            self.index, self._place(self.whole), self.lanes, None if is_whole else self.end
        )

    def fresh_in(self, last: NativeScope) -> Value:
        """The last vector's lanes that are in the stretch, and in no other vector."""
        if self.ending is not Ending.MOVED_BACK:
            return last.mask(frozenset([self.index]))
        if isinstance(self.index.extent, int) and self.index.extent % self.lanes == 0:
            return self.b.mask(True)
        return self.b.apply(Opcode.LE, self._place(self.whole), last.positions[self.index])

    def loop(
        self, visit: Callable[[NativeScope, Sequence[Value]], list[Value]], totals: Sequence[Sequence[Value]]
    ) -> list[Sequence[Value]]:
        """Loops over all the vectors but the last.

        It is unrolled: each iteration takes one vector for each list of totals.
        """
        b, count, width = self.b, len(totals), len(totals[0])
        if self.ending is Ending.ONLY_ONE:
            return list(totals)

        def parted(values: Sequence[Value]) -> list[Sequence[Value]]:
            return [values[each * width : (each + 1) * width] for each in range(count)]

        def trip(number: Value, *carried: Value) -> list[Value]:
            vectors = (self.at(b.add(b.mul(number, count), each)) for each in range(count))
            return [value for pair in zip(vectors, parted(carried), strict=True) for value in visit(*pair)]

        end = b.add(self.whole, int(self.ending is Ending.REPEATED))
        trips = _halved(self.scope, end, count)
        carried = [value for each in totals for value in each]
        first, *others = parted(b.for_(b.const(0), trips, carried, trip, brief=True))
        if others:
            first = b.for_(
                b.mul(trips, count), end, first, lambda at, *own: visit(self.at(at), own), brief=True
            )
        return [first, *others]


def _halved(scope: NativeScope, number: Value, power_of_two: int) -> Value:
    return scope.b.apply(Opcode.SHR, number, power_of_two.bit_length() - 1)
