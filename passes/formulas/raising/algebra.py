"""Builds terms, simplified as far as the bounds of their indices allow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....ir.analysis.polynomial import Host, Polynomial, factors
from ....ir.diagnostics import Span
from ....ir.dtypes import DType
from ....ir.formulas import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Index,
    Load,
    Opaque,
    Position,
    Term,
    credit,
    in_order,
    opaque_terms,
)
from ....ir.nodes import Value
from ....ir.opcodes import COMPARISONS, Combine, Opcode
from ....ir.scalars import fold, wrap
from .bounds import ONE, ZERO, Ranges, host_part, is_host, polynomial_of, ratio
from .conditions import Conditions
from .terms import OPCODES, Below, Sum, conjuncts, const, identity, is_index_type, operands_of

_MOST_TERMS, _MOST_FACTORS = 32, 10


class Algebra(Conditions):
    """Builds terms.

    Until raising finishes, a `Load` keeps all its offsets in `indirect`, led by the sum of those that have bounds.
    """

    def __init__(self, ranges: Ranges) -> None:
        super().__init__(ranges)
        self.spans: dict[Term, Span | None] = {}
        self.lanes: set[Index] = set()
        """The variables that count a tile's elements, and not programs or iterations, and those derived from one."""

    def position(self, polynomial: Polynomial, dtype: DType = DType.I32) -> Term:
        polynomial = _recombined(polynomial, dtype)
        if (constant := polynomial.constant) is not None:
            return const(constant, dtype)
        if any(abs(factor) > dtype.max for factor in polynomial.terms.values()):
            signed = DType.integer(dtype.bits, signed=True)
            polynomial = Polynomial({m: wrap(factor, signed) for m, factor in polynomial.terms.items()})
        match opaque_terms(polynomial):
            case (term,) if term.dtype is dtype and polynomial == Polynomial.of(Opaque(term)):
                return term
        return Position(dtype, in_order(polynomial))

    def apply(
        self, code: Opcode, dtype: DType, *operands: Term, attrs: tuple[tuple[str, Any], ...] = ()
    ) -> Term:
        simpler = None if attrs else self._simplified(code, dtype, operands)
        return simpler or Apply(dtype, code, operands, attrs)

    def cast(self, term: Term, dtype: DType) -> Term:
        return self.apply(Opcode.CAST, dtype, term)

    def select(self, condition: Term, a: Term, b: Term) -> Term:
        return self.apply(Opcode.SELECT, a.dtype, condition, a, b)

    def combine(self, kind: Combine, a: Term, b: Term) -> Term:
        """Combines two totals. It drops a neutral one, since the sign of a zero does not matter in a total."""
        neutral = identity(kind, a.dtype)
        return b if a is neutral else a if b is neutral else self.apply(OPCODES[kind], a.dtype, a, b)

    def _simplified(self, code: Opcode, dtype: DType, operands: tuple[Term, ...]) -> Term | None:
        first = operands[0]
        if code is Opcode.SELECT:
            return self._selected(*operands)
        if code is Opcode.CAST:
            return self._cast(first, dtype)
        values = [operand.value for operand in operands if isinstance(operand, Const)]
        if len(values) == len(operands) and (folded := fold(code, first.dtype, values)) is not None:
            return Const(dtype, folded)
        if first.dtype is DType.BOOL and code in (Opcode.AND, Opcode.OR):
            return self.both(*operands) if code is Opcode.AND else self.either(*operands)
        if first.dtype is DType.BOOL and code is Opcode.NOT:
            return self.negation(first)
        if code is Opcode.FMA and operands[1] is const(1, dtype):
            return self.apply(Opcode.ADD, dtype, first, operands[2])
        return self._of_integers(code, dtype, operands) if is_index_type(first.dtype) else None

    def _cast(self, source: Term, dtype: DType) -> Term | None:
        if source.dtype is dtype:
            return source
        if isinstance(source, Const):
            return const(source.value, dtype)
        if not (is_index_type(source.dtype) and is_index_type(dtype)):
            return None
        is_widened = dtype.bits > source.dtype.bits
        return self.position(self.ranges.exact(source) if is_widened else polynomial_of(source), dtype)

    def _selected(self, condition: Term, a: Term, b: Term) -> Term | None:
        if isinstance(condition, Const) or a is b:
            return b if condition is FALSE else a
        if a.dtype is DType.BOOL and (a is TRUE or b is FALSE):
            return self.either(condition, b) if a is TRUE else self.both(condition, a)
        if isinstance(condition, Below) and is_index_type(a.dtype):
            gap = polynomial_of(a) - polynomial_of(b)
            for code, difference in ((Opcode.MIN, gap), (Opcode.MAX, ZERO - gap)):
                if condition.polynomial in (difference, difference - ONE) and self._are_indices(a, b):
                    return self.apply(code, a.dtype, a, b)
        if isinstance(condition, Below):
            moving = condition.polynomial - host_part(condition.polynomial)
            if max(moving.terms.values(), default=1) < 0:  # As an upper bound, it may clip the box.
                return self.select(self.negation(condition), b, a)
        return None

    def _are_indices(self, *terms: Term) -> bool:
        """Whether all the terms have bounds.

        If so, it demands that they do not wrap, so their polynomials are exact.
        """
        if any(self.ranges.bounds(polynomial_of(term)) is None for term in terms):
            return False
        for term in terms:
            self.ranges.exact(term)
        return True

    def _of_integers(self, code: Opcode, dtype: DType, operands: tuple[Term, ...]) -> Term | None:
        a, b = polynomial_of(operands[0]), polynomial_of(operands[-1])
        if code in (Opcode.SHL, Opcode.SHR, Opcode.AND) and (bits := b.constant) is not None:
            return self._by_power_of_two(code, operands[0], bits)
        if code in (Opcode.ADD, Opcode.SUB, Opcode.NEG, Opcode.MUL):
            sums = {Opcode.ADD: a + b, Opcode.SUB: a - b, Opcode.NEG: ZERO - a}
            result = a * b if code is Opcode.MUL else sums[code]
            is_small = len(result.terms) <= _MOST_TERMS and all(
                len(factors(monomial)) <= _MOST_FACTORS for monomial in result.terms
            )
            return self.position(result, dtype) if is_small else None
        if code in (Opcode.DIV, Opcode.REM) and is_host(b) and b and self._are_indices(*operands):
            return self._divided(code, dtype, a, b)
        if code is Opcode.MIN and (b.constant or 0) >= DType.I32.max and self._are_indices(operands[0]):
            return operands[0]
        if code in (Opcode.MIN, Opcode.MAX) and self.ranges.bounds(a - b) is not None:
            for small, large in (operands, operands[::-1]):
                is_ordered = self.ranges.is_at_least_zero(polynomial_of(large) - polynomial_of(small))
                if is_ordered and self._are_indices(*operands):
                    return small if code is Opcode.MIN else large
        if code in COMPARISONS and self._are_indices(*operands):
            return self.compared(code, a, b)
        return None

    def _by_power_of_two(self, code: Opcode, term: Term, bits: int) -> Term | None:
        dtype = term.dtype
        scale = bits + 1 if code is Opcode.AND else 1 << bits % dtype.bits
        if code is Opcode.SHL:
            return self.apply(Opcode.MUL, dtype, term, const(scale, dtype))
        # A hash also shifts and masks, and is meant to wrap. Its large factors tell it from an index.
        polynomial = polynomial_of(term)
        is_plain = all(abs(factor) < 2**16 for factor in polynomial.terms.values()) and not is_host(
            polynomial
        )
        if (
            is_plain
            and 0 < scale < 2**16
            and scale.bit_count() == 1
            and self.ranges.is_at_least_zero(polynomial)
        ):
            return self.apply(
                Opcode.REM if code is Opcode.AND else Opcode.DIV, dtype, term, const(scale, dtype)
            )
        return None

    def _divided(self, code: Opcode, dtype: DType, dividend: Polynomial, divisor: Polynomial) -> Term | None:
        """Takes whole multiples of the divisor out of a division, if that leaves one atom or less than the divisor."""
        if divisor.constant is not None and divisor.constant < 0:
            return None
        self.ranges.demand_positive(divisor)
        if code is Opcode.DIV and is_host(dividend):
            return self.position(self.ranges.quotient("/", dividend, divisor), dtype)
        moving = [atom for atom in dividend.atoms if not isinstance(atom, Host)]
        whole = ratio(host_part(dividend), divisor) or ZERO
        for atom in moving:
            whole += (ratio(dividend.coefficient(atom), divisor) or ZERO) * Polynomial.of(atom)
        rest = dividend - whole * divisor
        # `(tile * 32 + lane) % 4` is left whole, or the tile and the lane could not become one index.
        parts_a_tile = not self.lanes.isdisjoint(rest.atoms) and any(
            atom not in self.lanes for atom in whole.atoms if not isinstance(atom, Host)
        )
        if parts_a_tile or not all(map(self.ranges.is_at_least_zero, (whole, rest))):
            return None
        if self.ranges.is_below_zero(rest - divisor):
            return self.position(whole if code is Opcode.DIV else rest, dtype)
        if not whole or not any(rest == Polynomial.of(atom) for atom in moving):
            return None
        left = self.apply(code, dtype, self.position(rest, dtype), self.position(divisor, dtype))
        return self.position(whole + polynomial_of(left), dtype) if code is Opcode.DIV else left

    def load(self, pointer: Value, offsets: Sequence[Term], mask: Term, fill: Term) -> Term:
        if mask is FALSE:
            return fill
        bounded = [offset for offset in offsets if self.ranges.bounds(polynomial_of(offset)) is not None]
        # The offsets' sum will have to fit an i32. That proves that none wraps, if there is only one or none is
        # negative.
        moving = [offset for offset in bounded if polynomial_of(offset)]
        is_shown = (len(moving) == 1 and moving[0].dtype.is_signed) or all(
            self.ranges.is_at_least_zero(polynomial_of(offset)) for offset in moving
        )
        known = self.position(
            sum(map(polynomial_of if is_shown else self.ranges.exact, moving), ZERO), DType.I64
        )
        others = (offset for offset in offsets if offset not in bounded)
        return Load(
            pointer.dtype,
            pointer,
            ZERO,
            mask,
            const(0, fill.dtype) if mask is TRUE else fill,
            (known, *others),
        )

    def place(self, pointer: Value, offsets: Sequence[Term]) -> Load:
        """The element that a write goes to, as a load of it."""
        load = self.load(pointer, offsets, TRUE, const(0, pointer.dtype))
        assert isinstance(load, Load)
        return load

    def total(self, kind: Combine, over: Sequence[Index], given: Term, body: Term) -> Term:
        """Builds a sum. Directly nested sums are merged into one."""
        dtype, neutral = body.dtype, identity(kind, body.dtype)
        if body is neutral or given is FALSE:
            return neutral
        if not over and given is TRUE:
            return body
        if kind is Combine.ADD and dtype.is_half:
            return self.cast(self.total(kind, over, given, self.cast(body, DType.F32)), dtype)
        # Rounding a partial sum on its way into the total counts as part of the sum's order, which may change.
        for narrow in operands_of(body, Opcode.CAST):
            for partial in operands_of(narrow, Opcode.CAST):
                if partial.dtype is dtype and narrow.dtype.is_half and _holds_sum(partial, kind):
                    body = partial
        if isinstance(body, Sum) and body.kind is kind:
            whole = Sum(
                dtype, kind, (*over, *body.over), self.both(given, body.given), body.bodies, body.precision
            )
            credit(self.spans, whole, self.spans.get(body))
            return whole
        if _holds_sum(body, kind):
            if pair := operands_of(body, OPCODES[kind]):
                return self.combine(kind, *(self.total(kind, over, given, each) for each in pair))
            if negated := operands_of(body, Opcode.NEG):
                return self.apply(Opcode.NEG, dtype, self.total(kind, over, given, *negated))
        match operands_of(body, Opcode.SELECT):
            case (condition, Sum() as inner, other) if other is neutral and inner.kind is kind:
                if all(isinstance(each, Below) for each in conjuncts(condition)):
                    return self.total(kind, over, self.both(given, condition), inner)
        return Sum(dtype, kind, tuple(over), given, (body,), None)


def _holds_sum(term: Term, kind: Combine) -> bool:
    """Whether the term is a sum of that kind, alone or combined with other terms by the same op."""
    pending, seen = [term], set()
    while pending:
        if isinstance(each := pending.pop(), Sum) and each.kind is kind:
            return True
        if each not in seen:
            seen.add(each)
            pending += operands_of(each, OPCODES[kind])
            pending += operands_of(each, Opcode.NEG) if kind is Combine.ADD else ()
    return False


def _recombined(polynomial: Polynomial, dtype: DType) -> Polynomial:
    """`a / b * b + a % b` is `a`."""
    for term in opaque_terms(polynomial):
        if (pair := operands_of(term, Opcode.REM)) and term.dtype is dtype:
            quotient, scale = Opaque(Apply(dtype, Opcode.DIV, pair)), polynomial.coefficient(Opaque(term))
            if (
                is_host(scale)
                and scale
                and polynomial.coefficient(quotient) == scale * polynomial_of(pair[1])
            ):
                rest = polynomial.without([quotient, Opaque(term)])
                return _recombined(rest + scale * polynomial_of(pair[0]), dtype)
    return polynomial
