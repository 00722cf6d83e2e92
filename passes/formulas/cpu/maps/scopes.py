"""Builds terms for a CPU, on one vector of lanes or on scalars."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from .....ir import expr
from .....ir.analysis.polynomial import Polynomial
from .....ir.diagnostics import Span
from .....ir.expr import Expr
from .....ir.formulas import Apply, Index, Quotient, Reduce, Term
from .....ir.nodes import Value
from .....ir.opcodes import Combine, Opcode
from ...building import StepBuilder
from ...maps.layouts import stride
from ...maps.scopes import Positions, Scope, Window, digits

_FRACTION_BITS = 16


class NativeScope(Scope):
    def __init__(
        self,
        step: StepBuilder,
        spans: Mapping[Term, Span | None],
        positions: Positions,
        live: Positions,
        parent: NativeScope | None = None,
    ) -> None:
        super().__init__(step, spans, positions, live, parent)
        self.first: dict[Index, Value] = parent.first if parent else {}
        """For the vectorised index, the position of the first lane."""

    def within(self, positions: Positions, live: Positions | None = None) -> NativeScope:
        """A scope for a loop's body. It inherits this scope's values, and what it adds is not visible outside it."""
        inner = NativeScope(
            self.step, self.spans, {**self.positions, **positions}, {**self.live, **(live or {})}
        )
        inner.known, inner.first = dict(self.known), self.first
        return inner

    def vector(self, index: Index, start: Value, lanes: int, end: Value | None = None) -> NativeScope:
        """A scope with `lanes` consecutive positions of the index, which are masked off from `end` on."""
        at = self.b.add(self.b.arange(lanes), start)
        inner = self.within({index: at}, {index: self.b.less(at, end)} if end else None)
        inner.first = {index: start}
        return inner

    def hoist(self, terms: Iterable[Term]) -> None:
        """Builds the terms that this scope's positions decide, except those that need a sum not yet computed."""
        can_build: dict[Term, bool] = {}
        pending = [(term, False) for term in reversed(list(terms))]
        while pending:
            term, is_ready = pending.pop()
            if is_ready:
                is_sum = isinstance(term, Reduce) and not isinstance(term, Window)
                can_build[term] = not is_sum and all(can_build[part] for part in term.parts)
                if can_build[term] and term.free.issubset(self.positions):
                    self.value(term)
            elif self._knows(term):
                can_build[term] = True
            elif term not in can_build:
                pending += [(term, True), *((part, False) for part in reversed(term.parts))]

    def _knows(self, term: Term) -> bool:
        return term in self.known or (isinstance(self.parent, NativeScope) and self.parent._knows(term))

    def added(self, term: Reduce, total: Value | None) -> Value:
        body = term.body
        is_product = isinstance(body, Apply) and body.code is Opcode.MUL and not self._knows(body)
        if total and is_product and term.kind is Combine.ADD and term.dtype.is_float:
            with self.b.at(self.spans.get(term)):
                return self.b.apply(Opcode.FMA, *map(self.value, body.parts), total)
        return super().added(term, total)

    def _build(self, term: Term) -> Value:
        if isinstance(term, Quotient):
            moving = [index for index in term.free if self.positions[index].shape]
            if moving and moving == list(self.first) and stride(term.dividend, *moving) == 1:
                return self._consecutive_quotients(term.dividend, term.divisor, *moving)
        return super()._build(term)

    def _consecutive_quotients(self, dividend: Polynomial, divisor: Expr, index: Index) -> Value:
        """The quotients of consecutive dividends.

        The first lane's is a full division, and the others need only a 32-bit multiplication.
        """
        b, host, lanes = self.b, self.step.host, self.positions[index].type.size
        leading, rest = digits(self.step, self.at(self.first).integer(dividend), divisor)
        # With a longer divisor, only the distance to its next multiple matters.
        short = expr.apply("min", divisor, lanes)
        rest = b.apply(Opcode.MAX, b.sub(rest, host(expr.sub(divisor, short), "excess")), 0)
        scale = host(expr.cdiv(1 << _FRACTION_BITS, short), "reciprocal")
        scaled = b.add(b.mul(b.arange(lanes), scale), b.mul(rest, scale))
        return b.add(b.apply(Opcode.SHR, scaled, _FRACTION_BITS), leading)
