"""Reads an output of the forward kernel rather than recomputing it, where that saves a sum or a product.

A softmax's gradient is then `y * (grad_y - sum(grad_y * y))`, with no `exp` in it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ....ir.formulas import Formula, Load, Product, Reduce, Term, walk
from ....ir.opcodes import Opcode
from ...formulas.maps.parts import whole_load
from ...formulas.raising.terms import const, operands_of
from ...formulas.reindexing import Rewriting
from ..request import Request
from .adjoints import Adjoints
from .terms import ON_TERMS, factors_of, product_of


def with_outputs_read(
    request: Request, formulas: Sequence[Formula], adjoints: Adjoints
) -> Mapping[Load, Term]:
    found = adjoints.of_loads
    for formula in formulas:
        for write in formula.writes:
            value = adjoints.plain(write.value)
            (unrounded,) = operands_of(value, Opcode.CAST) or [value]
            if write.pointer not in request.outputs or write.combine or not unrounded.dtype.is_float:
                continue
            rewriting = _reading(
                unrounded, ON_TERMS.cast(whole_load(write.pointer, write.offset), unrounded.dtype)
            )
            trial = {each: rewriting.term(share) for each, share in found.items()}
            if (
                unrounded.free == {*formula.box}
                and _is_cheaper(trial, found, formula)
                and request.can_read(write.pointer)
            ):
                adjoints.spans |= {new: adjoints.spans.get(old) for old, new in rewriting.made.items()}
                found = trial
    return found


def _is_cheaper(trial: Mapping[Load, Term], found: Mapping[Load, Term], formula: Formula) -> bool:
    """Whether `trial` has fewer products than `found`, or else fewer sums and no more loads of the output's size."""

    def saved(kind: type[Term], rank: int = 0) -> int:
        before, after = (
            sum(isinstance(term, kind) and len(term.free) >= rank for term in walk(each.values()))
            for each in (found, trial)
        )
        return before - after

    return saved(Product) > 0 or (saved(Reduce) > 0 and saved(Load, len(formula.box)) >= 0)


def _reading(value: Term, loaded: Term) -> Rewriting:
    """Replaces the value by its load.

    A quotient is also matched in a product, as its dividend and its divisor's reciprocal.
    """
    pair = operands_of(value, Opcode.DIV) or operands_of(value, Opcode.DIV_RN)
    parts = [pair[0], ON_TERMS.apply(Opcode.DIV, const(1, value.dtype), pair[1])] if pair else []

    def change(term: Term) -> Term:
        if not parts or not operands_of(term, Opcode.MUL):
            return term
        factors = [inner for factor in factors_of(term) for inner in _with_common_factor(factor, parts[1])]
        if not all(part in factors for part in parts):
            return term
        for part in parts:
            factors.remove(part)
        return product_of([*factors, loaded])

    rewriting = Rewriting(change=change)
    rewriting.made[value] = loaded
    return rewriting


def _with_common_factor(term: Term, common: Term) -> list[Term]:
    """`a*c + b*c` as the factors `a + b` and `c`."""
    sides = [factors_of(side) for side in operands_of(term, Opcode.ADD)]
    if not sides or not all(common in side and len(side) > 1 for side in sides):
        return [term]
    for side in sides:
        side.remove(common)
    return [ON_TERMS.apply(Opcode.ADD, *map(product_of, sides)), common]
