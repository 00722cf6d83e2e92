"""Builds the terms of a gradient, in the forms that the schedules read best."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import reduce

from ....ir.dtypes import DType
from ....ir.formulas import TRUE, Apply, Const, Index, Position, Product, Reduce, Term
from ....ir.opcodes import COMPARISONS, Combine, Opcode
from ...formulas.raising.terms import const, operands_of
from ...formulas.reindexing import from_host, volume


class OnTerms:
    def apply(self, code: Opcode, *operands: Term) -> Term:
        if code is Opcode.NEG and (inner := operands_of(operands[0], Opcode.NEG)):
            return inner[0]
        return Apply(DType.BOOL if code in COMPARISONS else operands[-1].dtype, code, operands)

    def const(self, value: float, dtype: DType) -> Term:
        return const(value, dtype)

    def cast(self, operand: Term, dtype: DType) -> Term:
        if isinstance(operand, Const):
            return const(operand.value, dtype)
        for source in operands_of(operand, Opcode.CAST):
            if source.dtype is dtype and dtype.is_float and operand.dtype.bits > dtype.bits:
                return source
        return operand if operand.dtype is dtype else Apply(dtype, Opcode.CAST, (operand,))

    def constant_of(self, operand: Term) -> float | None:
        return operand.value if isinstance(operand, Const) else None


ON_TERMS = OnTerms()


def all_of(conditions: Iterable[Term]) -> Term:
    parts = [each for each in dict.fromkeys(conditions) if each is not TRUE]
    return reduce(lambda a, b: ON_TERMS.apply(Opcode.AND, a, b), parts) if parts else TRUE


def only_where(condition: Term, term: Term) -> Term:
    return term if condition is TRUE else ON_TERMS.apply(Opcode.SELECT, condition, term, const(0, term.dtype))


def in_order(indices: Iterable[Index]) -> tuple[Index, ...]:
    return tuple(sorted(indices, key=repr))


def _factors(term: Term) -> Iterator[Term]:
    if pair := operands_of(term, Opcode.MUL):
        yield from (factor for side in pair for factor in _factors(side))
    elif inner := operands_of(term, Opcode.NEG):
        yield from (const(-1, term.dtype), *_factors(inner[0]))
    else:
        yield term


def _product(factors: Iterable[Term]) -> Term:
    return reduce(lambda a, b: ON_TERMS.apply(Opcode.MUL, a, b), factors)


_MOST_FACTORS = 12


def summed(term: Term, over: Collection[Index]) -> Term:
    """The factors that do not vary go outside the sum, so that it need not wait for the sums that they hold."""
    if unused := [index for index in over if index not in term.free]:
        count = ON_TERMS.cast(Position(DType.I64, from_host(volume(in_order(unused)))), term.dtype)
        return _product([summed(term, term.free.intersection(over)), count])
    if not over:
        return term
    factors = [factor for factor, _ in zip(_factors(term), range(_MOST_FACTORS + 1), strict=False)]
    outside = (
        [each for each in factors if each.free.isdisjoint(over)] if len(factors) <= _MOST_FACTORS else []
    )
    body = _product(each for each in factors if each not in outside) if outside else term
    total: Term = Reduce(term.dtype, Combine.ADD, in_order(over), body)
    if isinstance(body, Reduce) and body.kind is Combine.ADD:
        total = Reduce(term.dtype, Combine.ADD, in_order([*over, *body.over]), body.body)
    elif isinstance(body, Product) and all(side.free.issuperset(over) for side in body.parts):
        total = Product(term.dtype, in_order([*over, *body.over]), body.left, body.right, body.precision)
    return _product([total, *outside])
