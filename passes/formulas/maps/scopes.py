"""Nested scopes of index positions. Each term is built once, in the outermost scope that has all its indices."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from ....ir import expr, scalars
from ....ir.analysis.polynomial import Host, Monomial, Polynomial
from ....ir.builder import Builder, broadcast_shapes
from ....ir.diagnostics import Span
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.formulas import Index, Quotient, Reduce, Term, walk
from ....ir.nodes import Value
from ....ir.opcodes import Opcode
from ....ir.types import Type
from ...shared import map_costs
from ..building import StepBuilder, Tile
from .layouts import stride

Positions = Mapping[Index, Value]


@dataclass(frozen=True, eq=False)
class Window(Reduce):
    """A small reduction that each point computes by itself, such as a pooling window.

    Its indices are its own, the fastest last.
    """


def neutral(b: Builder, term: Reduce, shape: tuple[int, ...]) -> Value:
    return b.const(scalars.neutral(term.kind, term.dtype), Type(term.dtype, shape))


def combined(b: Builder, term: Reduce, total: Value | None, addend: Value) -> Value:
    return addend if total is None else b.apply(Opcode(term.kind.value), total, addend)


def divided(step: StepBuilder, dividend: Value, divisor: Expr) -> Value:
    """Divides by multiplying with a reciprocal.

    Both sides fit 31 bits, so the top half of `2 * dividend * cdiv(2^63, divisor)` is exact.
    """
    b = step.b
    unsigned = b.cast(dividend, DType.U32)
    if isinstance(divisor, int):
        return dividend if divisor == 1 else b.cast(b.apply(Opcode.DIV, unsigned, divisor), DType.I32)
    below = step.from_host(expr.apply("/", expr.HIGHEST, divisor), "reciprocal", DType.I64)
    multiplier, doubled = b.add(b.cast(below, DType.U64), 1), b.apply(Opcode.SHL, unsigned, 1)
    low, high = b.cast(multiplier, DType.U32), b.apply(Opcode.SHR, multiplier, 32)
    carried = b.cast(b.apply(Opcode.MULHI, doubled, low), DType.U64)
    product = b.add(b.mul(b.cast(doubled, DType.U64), high), carried)
    return b.cast(b.apply(Opcode.SHR, product, 32), DType.I32)


def digits(step: StepBuilder, number: Value, radix: Expr) -> tuple[Value, Value]:
    """The quotient and the remainder."""
    leading = divided(step, number, radix)
    return leading, step.b.sub(number, step.b.mul(leading, step.host(radix)))


class Scope(Tile):
    """A tile that has its parent build every term that depends on none of its own indices."""

    def __init__(
        self,
        step: StepBuilder,
        spans: Mapping[Term, Span | None],
        positions: Positions,
        live: Positions,
        parent: Scope | None = None,
    ) -> None:
        inherited = ({**parent.positions}, {**parent.live}) if parent else ({}, {})
        super().__init__(step, spans, inherited[0] | dict(positions), inherited[1] | dict(live))
        self.parent, self.own = parent, frozenset(positions)

    def at(self, positions: Positions, live: Positions | None = None) -> Self:
        return type(self)(self.step, self.spans, positions, live or {}, self)

    def value(self, term: Term) -> Value:
        if self.parent and self.own.isdisjoint(term.free) and term not in self.known:
            return self.parent.value(term)
        return super().value(term)

    def hoist(self, terms: Iterable[Term]) -> None:
        """Builds the loop-invariant terms here.

        Call it before a loop, whose scopes would otherwise build them inside it.
        """
        for term in walk(terms):
            if term.free.issubset(self.positions):
                self.value(term)

    def _build(self, term: Term) -> Value:
        match term:
            case Quotient():
                return divided(self.step, self.integer(term.dividend), term.divisor)
            case Window():
                return self.windows(term, [{}])[0]
        return super()._build(term)

    def integer(self, polynomial: Polynomial, dtype: DType = DType.I32) -> Value:
        """The polynomial's value, with one multiplication for each index or quotient.

        Scalars are added last, so taps share the rest.
        """
        b = self.b
        multipliers: defaultdict[Monomial, dict[Monomial, int]] = defaultdict(dict)
        for monomial, factor in polynomial.terms.items():
            on_host = frozenset(part for part in monomial if isinstance(part[0], Host))
            multipliers[monomial - on_host][on_host] = factor
        plain = super().integer
        addends = [
            b.mul(plain(Polynomial({varying: 1}), dtype), plain(Polynomial(multiplier), dtype))
            for varying, multiplier in multipliers.items()
        ]
        tensors = uniform = b.const(0, Type(dtype))
        for addend in sorted(addends, key=lambda each: each.type.size):
            if addend.shape:
                tensors = b.add(tensors, addend)
            else:
                uniform = b.add(uniform, addend)
        return b.add(tensors, uniform)

    def pointers(self, base: Value, offset: Polynomial) -> Value:
        """The access's pointers.

        A tap's constant offset is added last, so that it becomes the instruction's immediate.
        """
        taps = {
            index: step * int(at.constant)
            for index, at in self.positions.items()
            if at.constant is not None and (step := stride(offset, index))
        }
        return self.b.apply(Opcode.ADDPTR, super().pointers(base, offset.without(taps)), sum(taps.values()))

    def added(self, term: Reduce, total: Value | None) -> Value:
        """The total, with this tile's addend combined into it."""
        with self.b.at(self.spans.get(term)):
            return combined(self.b, term, total, self.value(term.body))

    def windows(self, term: Window, copies: Sequence[Positions]) -> list[Value]:
        """The window's value at each of the further positions in `copies`.

        They share one loop, and any loads that they can.
        """
        b, looped, taps, count = self.b, list(term.over), list[Index](), 1
        while looped and isinstance(size := looped[-1].extent, int) and count * size <= map_costs.MOST_TAPS:
            taps, count = [looped.pop(), *taps], count * size

        def unrolled(scope: Scope, totals: Sequence[Value | None]) -> list[Value]:
            for numbers in itertools.product(*(range(expr.evaluate(tap.extent, {})) for tap in taps)):
                tap = scope.at(dict(zip(taps, map(b.const, numbers), strict=True)))
                pairs = zip(copies, totals, strict=True)
                totals = new = [tap.at(copy).added(term, total) for copy, total in pairs]
            return new

        def nested(scope: Scope, depth: int, totals: Sequence[Value]) -> list[Value]:
            if depth == len(looped):
                return unrolled(scope, totals)
            scope.hoist([term.body])
            index = looped[depth]

            def trip(at: Value, *so_far: Value) -> list[Value]:
                return nested(scope.at({index: at}), depth + 1, so_far)

            return b.for_(b.const(0), self.step.host(index.extent), totals, trip)

        if not looped:
            return unrolled(self, [None] * len(copies))
        shape = broadcast_shapes((), *(at.shape for i, at in self.positions.items() if i in term.free))
        assert shape is not None
        return nested(self, 0, [neutral(b, term, shape)] * len(copies))
