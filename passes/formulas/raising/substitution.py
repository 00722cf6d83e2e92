"""Substitution: rebuilds terms with some of their parts replaced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ....ir.analysis.polynomial import Atom, Polynomial
from ....ir.formulas import (
    Apply,
    Load,
    Opaque,
    Position,
    Term,
    credit,
    walk,
)
from .algebra import Algebra
from .bounds import polynomial_of
from .terms import Below, Sum


def rewritten(
    algebra: Algebra,
    terms: Sequence[Term],
    atoms: Mapping[Atom, Polynomial] | None = None,
    known: Mapping[Term, Term] | None = None,
    after: Callable[[Term], Term] | None = None,
    keeps_values: bool = False,
) -> list[Term]:
    """The terms with `atoms` and `known` substituted, and simplified again.

    `after` may change each term as it is built. With `keeps_values`, the caller promises that no term takes a value
    that it did not take before.
    """
    made = dict(known or {})
    atoms = atoms or {}
    for term in walk(terms):
        if term not in made:
            is_touched = not term.free.isdisjoint(atoms) or any(made[part] is not part for part in term.parts)
            new = _remade(algebra, term, made, atoms) if is_touched else term
            made[term] = after(new) if after else new
        if keeps_values and term in algebra.ranges.shown_exact and term.dtype is made[term].dtype:
            algebra.ranges.shown_exact.add(made[term])
        credit(algebra.spans, made[term], algebra.spans.get(term))
    return [made[term] for term in terms]


def _remade(
    algebra: Algebra, term: Term, made: Mapping[Term, Term], atoms: Mapping[Atom, Polynomial]
) -> Term:
    parts = [made[part] for part in term.parts]
    match term:
        case Position() | Below():
            inner: dict[Atom, Polynomial] = {
                Opaque(part): _within(algebra, term, made[part]) for part in term.parts
            }
            polynomial = term.polynomial.substituted({**inner, **atoms})
            return (
                algebra.below(polynomial)
                if isinstance(term, Below)
                else algebra.position(polynomial, term.dtype)
            )
        case Apply():
            return algebra.apply(term.code, term.dtype, *parts, attrs=term.attrs)
        case Load():
            return algebra.load(term.pointer, parts[2:], *parts[:2])
        case Sum(precision=None):
            return algebra.total(term.kind, term.over, *parts)
    assert isinstance(term, Sum)
    return Sum(term.dtype, term.kind, term.over, parts[0], tuple(parts[1:]), term.precision)


def _within(algebra: Algebra, holder: Term, part: Term) -> Polynomial:
    """The polynomial that replaces an opaque part of `holder`.

    It need not be exact if `holder` is no wider, and so wraps too.
    """
    may_wrap = isinstance(holder, Position) and holder.dtype.bits <= part.dtype.bits
    return polynomial_of(part) if may_wrap else algebra.ranges.exact(part)
