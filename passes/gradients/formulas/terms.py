"""Builds the terms of a gradient, in the forms that the schedules read best."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import reduce

from ....ir.dtypes import DType
from ....ir.formulas import TRUE, Apply, Const, Index, Position, Product, Reduce, Term, walk
from ....ir.opcodes import COMPARISONS, Combine, Opcode
from ...formulas.raising.terms import const, operands_of
from ...formulas.reindexing import from_host, volume

_MOST_FACTORS = 12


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


def factors_of(term: Term) -> list[Term]:
    """The term's factors. A long product is not split fully, since shared subterms may give exponentially many."""
    found: list[Term] = []
    pending = [term]
    while pending:
        each = pending.pop()
        parts = operands_of(each, Opcode.MUL)
        if negated := operands_of(each, Opcode.NEG):
            parts = (const(-1, each.dtype), *negated)
        if parts and len(found) + len(pending) < _MOST_FACTORS:
            pending += reversed(parts)
        else:
            found.append(each)
    return found


def product_of(factors: Iterable[Term]) -> Term:
    return reduce(lambda a, b: ON_TERMS.apply(Opcode.MUL, a, b), factors)


def _sweeps(root: Term) -> int:
    """The length of the term's longest chain of sums that depend on one another."""
    depths: dict[Term, int] = {}
    for term in walk([root]):
        depths[term] = isinstance(term, Reduce | Product) + max(
            map(depths.__getitem__, term.parts), default=0
        )
    return depths[root]


def summed(term: Term, over: Collection[Index], *, may_split: bool = True) -> Term:
    """The sum of the term over those indices.

    Invariant factors move outside it, so that it need not wait for their sums.
    """
    if unused := [index for index in over if index not in term.free]:
        count = ON_TERMS.cast(Position(DType.I64, from_host(volume(in_order(unused)))), term.dtype)
        return product_of([summed(term, term.free.intersection(over)), count])
    if not over:
        return term
    match term:
        case Apply(code=Opcode.SELECT, operands=(condition, kept, Const(value=0))) if (
            condition.free.isdisjoint(over)
        ):
            return only_where(condition, summed(kept, over))
        case Apply(code=Opcode.ADD, operands=(a, b)) if a.free == b.free and may_split:
            parts = ON_TERMS.apply(Opcode.ADD, *(summed(each, over, may_split=False) for each in (a, b)))
            if _sweeps(parts) <= _sweeps(term):
                return parts
    factors = factors_of(term)
    if outside := [each for each in factors if each.free.isdisjoint(over)]:
        inside = product_of(each for each in factors if each not in outside)
        return product_of([summed(inside, over, may_split=may_split), *outside])
    if isinstance(term, Reduce) and term.kind is Combine.ADD:
        return Reduce(term.dtype, Combine.ADD, in_order([*over, *term.over]), term.body)
    if isinstance(term, Product) and all(side.free.issuperset(over) for side in term.parts):
        return Product(term.dtype, in_order([*over, *term.over]), term.left, term.right, term.precision)
    return Reduce(term.dtype, Combine.ADD, in_order(over), term)
