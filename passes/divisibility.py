"""The facts that would make an index a multiple of a number."""

from __future__ import annotations

from ..ir import expr
from ..ir.analysis.polynomial import Host, Polynomial, factors
from ..ir.expr import Expr
from ..ir.plans import ALIGNMENT
from ..ir.types import DType


def vector_length(dtype: DType) -> int:
    """How many elements one 16-byte access moves."""
    return ALIGNMENT // dtype.bytes


def choices_for_multiple(index: Polynomial, multiple: int) -> list[list[Expr]]:
    """For each term that is not a multiple already, the host values of which one has to be."""
    return [
        sorted((atom.value for atom in factors(monomial) if isinstance(atom, Host)), key=repr)
        for monomial, factor in index.terms.items()
        if factor % multiple
    ]


def is_multiple(index: Polynomial, multiple: int) -> Expr:
    if (known := index.on_host()) is not None:
        return expr.divides(multiple, known)
    terms = choices_for_multiple(index, multiple)
    return expr.all_of(*(expr.any_of(*(expr.divides(multiple, value) for value in term)) for term in terms))
