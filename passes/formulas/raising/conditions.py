"""Builds masks and comparisons, folding whatever the bounds of their indices decide."""

from __future__ import annotations

from functools import reduce

from ....ir.analysis.polynomial import Polynomial
from ....ir.dtypes import DType
from ....ir.formulas import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Opaque,
    Term,
    in_order,
    opaque_terms,
)
from ....ir.opcodes import Opcode
from .bounds import ONE, ZERO, Ranges, polynomial_of
from .terms import Below, conjuncts, operands_of


class Conditions:
    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges

    def compared(self, code: Opcode, a: Polynomial, b: Polynomial) -> Term:
        if code is Opcode.EQ:
            return self.both(self.below(a - b - ONE), self.below(b - a - ONE))
        if code is Opcode.NE:
            return self.either(self.below(a - b), self.below(b - a))
        gap = a - b if code in (Opcode.LT, Opcode.LE) else b - a
        return self.below(gap if code in (Opcode.LT, Opcode.GT) else gap - ONE)

    def below(self, polynomial: Polynomial) -> Term:
        """The condition `polynomial < 0`. A bound that is a minimum or a count is broken into simpler conditions."""
        if self.ranges.is_below_zero(polynomial):
            return TRUE
        if self.ranges.is_at_least_zero(polynomial):
            return FALSE
        for bound in opaque_terms(polynomial):
            if not isinstance(bound, Apply) or polynomial.coefficient(Opaque(bound)).constant != -1:
                continue
            if simpler := self._under(polynomial.without([Opaque(bound)]), bound):
                return simpler
        return Below(DType.BOOL, in_order(polynomial))

    def _under(self, value: Polynomial, bound: Apply) -> Term | None:
        if self.ranges.bounds(Polynomial.of(Opaque(bound))) is None:
            return None
        a, b = map(polynomial_of, bound.operands[-2:])
        match bound.code:
            case Opcode.MIN:
                return self.both(self.below(value - a), self.below(value - b))
            case Opcode.MAX:
                return self.either(self.below(value - a), self.below(value - b))
            case Opcode.SELECT if self.ranges.is_at_least_zero(value - b):
                return self.both(bound.operands[0], self.below(value - a))
            case Opcode.CDIV:
                return self.below(value * b - a)
            case Opcode.DIV if not bound.dtype.is_signed or self.ranges.is_at_least_zero(value):
                return self.below((value + ONE) * b - a - ONE)
        return None

    def implies(self, premise: Term, conclusion: Term) -> bool:
        if isinstance(premise, Below) and isinstance(conclusion, Below):
            return self.ranges.is_at_least_zero(premise.polynomial - conclusion.polynomial)
        return premise is conclusion

    def both(self, *conditions: Term) -> Term:
        kept = sorted({part for each in conditions for part in conjuncts(each)}, key=lambda part: part.rank)
        if FALSE in kept:
            return FALSE
        for each in list(kept):
            if any(other is not each and self.implies(other, each) for other in kept):
                kept.remove(each)
        return reduce(lambda a, b: Apply(DType.BOOL, Opcode.AND, (a, b)), kept) if kept else TRUE

    def either(self, a: Term, b: Term) -> Term:
        if TRUE in (a, b):
            return TRUE
        return b if a in (b, FALSE) else a if b is FALSE else Apply(DType.BOOL, Opcode.OR, (a, b))

    def negation(self, condition: Term) -> Term:
        if isinstance(condition, Const):
            return Const(DType.BOOL, not condition.value)
        if isinstance(condition, Below):
            return self.below(ZERO - condition.polynomial - ONE)
        if pair := operands_of(condition, Opcode.OR):
            return self.both(*map(self.negation, pair))
        inner = operands_of(condition, Opcode.NOT)
        return inner[0] if inner else Apply(DType.BOOL, Opcode.NOT, (condition,))
