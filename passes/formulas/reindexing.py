"""Changes a formula's indices: flattens several into one, or splits one into its digits (quotient and remainder)."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from ...ir import expr
from ...ir.analysis.polynomial import Atom, Host, Polynomial
from ...ir.diagnostics import Span
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.formulas import (
    Apply,
    Argument,
    Const,
    Formula,
    Index,
    Load,
    Opaque,
    Position,
    Quotient,
    Term,
    Write,
    credit,
    indices_of,
    opaque_terms,
    strides_of,
    walk,
)
from ...ir.opcodes import Opcode
from ..shared.context import Context, Declined
from ..shared.facts import Fact

_MOST_DIGITS = 4
_LONGEST_RANGE = 2**31 - 2**20
"""The longest flat range. The margin lets the last tile's lanes, which lie past the range, still fit an i32."""


def quotient(dividend: Polynomial, divisor: Expr) -> Polynomial:
    return dividend if divisor == 1 else Polynomial.of(Opaque(Quotient(DType.I32, dividend, divisor)))


def from_host(value: Expr) -> Polynomial:
    """A host expression as a polynomial, with its products expanded so that they can cancel against an offset's."""
    match value:
        case ("*", left, right):
            return from_host(left) * from_host(right)
    return Polynomial.of(value if isinstance(value, int) else Host(value))


def volume(indices: Iterable[Index]) -> Expr:
    return expr.mul(*(index.extent for index in indices))


def require_range(context: Context, length: Expr) -> None:
    if not context.assume(Fact.RANGE, expr.at_most(length, _LONGEST_RANGE)):
        raise Declined("its indices are too many to count in an i32")


def row_major(indices: Sequence[Index]) -> Polynomial:
    offset = Polynomial.of(0)
    for index in indices:
        offset = offset * from_host(index.extent) + Polynomial.of(index)
    return offset


class Rewriting:
    """Substitutes polynomials for indices, and then passes each term to `change`, subterms first.

    A box or a sum that had a replaced index gets the indices of its polynomial. `offsets` are replaced first, and
    only in accesses.
    """

    def __init__(
        self,
        indices: Mapping[Index, Polynomial] | None = None,
        change: Callable[[Term], Term] = lambda term: term,
        offsets: Mapping[Polynomial, Polynomial] | None = None,
    ) -> None:
        self.indices, self.change, self.offsets = indices or {}, change, offsets or {}
        self.made: dict[Term, Term] = {}

    def formulas(self, formulas: Iterable[Formula]) -> list[Formula]:
        return [self.formula(each) for each in formulas]

    def formula(self, old: Formula) -> Formula:
        writes = tuple(Write(**self._fields(write, write._fields)) for write in old.writes)
        spans: dict[Term, Span | None] = {}
        for term, new in self.made.items():  # Subterms come first, and so keep their own spans.
            if not all(part in spans for part in new.parts):
                _credit_like(spans, new, term, old.spans)
            credit(spans, new, old.spans.get(term))
        return Formula(self._each(old.box), writes, spans)

    def term(self, root: Term) -> Term:
        for old in () if root in self.made else walk([root], self.made):
            new = type(old)(**self._fields(old, [each.name for each in fields(old)]))
            self.made[old] = self.change(new)
        return self.made[root]

    def _fields(self, old: Term | Write, names: Sequence[str]) -> dict[str, Any]:
        values = {name: getattr(old, name) for name in names}
        if isinstance(old, Load | Write):
            values["offset"] = self.offsets.get(old.offset, old.offset)
        return {name: self._part(value) for name, value in values.items()}

    def _part(self, old: Any) -> Any:
        match old:
            case Term():
                return self.term(old)
            case Polynomial():
                return old.substituted({atom: self._atom(atom) for atom in old.atoms})
            case (Index(), *_):
                return self._each(old)
            case (Term(), *_):
                return tuple(map(self.term, old))
        return old

    def _each(self, old: Sequence[Index]) -> tuple[Index, ...]:
        new = (sorted(indices_of(self._atom(index)), key=lambda each: each.name) for index in old)
        return tuple(dict.fromkeys(index for group in new for index in group))

    def _atom(self, atom: Atom) -> Polynomial:
        if isinstance(atom, Index) and atom in self.indices:
            return self.indices[atom]
        if not isinstance(atom, Opaque):
            return Polynomial.of(atom)
        new = self.term(atom.term)
        # A polynomial that `change` made is exact, so it can be inlined. The kernel's own may wrap.
        is_opened = isinstance(new, Position) and not isinstance(atom.term, Position)
        return new.polynomial if isinstance(new, Position) and is_opened else Polynomial.of(Opaque(new))


def _credit_like(
    spans: dict[Term, Span | None], new: Term, old: Term, sources: Mapping[Term, Span | None]
) -> None:
    """Copies the source positions of a rebuilt term's old loads and ops to its new ones, in order."""

    def kind(term: Term) -> object:
        return type(term), getattr(term, "code", None), getattr(term, "pointer", None)

    alike: defaultdict[object, list[Term]] = defaultdict(list)
    for term in walk([old]):
        alike[kind(term)].append(term)
    for term in walk(new.parts):
        if models := alike[kind(term)]:
            credit(spans, term, sources.get(models.pop(0) if models[1:] else models[0]))


def replacing(known: Mapping[Term, Term]) -> Callable[[Term], Term]:
    return lambda term: known.get(term, term)


def flattened(
    formulas: Sequence[Formula], indices: Sequence[Index], flat: Index | None = None
) -> tuple[list[Formula], Index]:
    """Flattens the indices, given outermost first, into one.

    In an offset that is dense in them, the divisions cancel.
    """
    if len(indices) == 1:
        return list(formulas), indices[0]
    flat = flat or Index("*".join(index.name for index in indices), volume(indices))
    digits: dict[Index, Polynomial] = {}
    above = Polynomial.of(0)
    for place, index in enumerate(indices):
        leading = quotient(Polynomial.of(flat), volume(indices[place + 1 :]))
        digits[index], above = leading - above * from_host(index.extent), leading
    return Rewriting(digits).formulas(formulas), flat


def with_plain_digits(context: Context, formulas: Sequence[Formula]) -> list[Formula]:
    """Splits in two each index that the kernel divides by a divisor of its extent. An index of extent 1 is dropped."""
    formulas = Rewriting(change=lambda term: _as_quotient(context, term)).formulas(formulas)
    for term in (term for formula in formulas for term in formula.terms if isinstance(term, Quotient)):
        index = next(iter(term.free), None)
        if index is None or term.dividend != Polynomial.of(index):
            continue
        is_whole = term.divisor == index.extent
        count = 1 if is_whole else expr.apply("/", index.extent, term.divisor)
        # A length is usually a multiple of a row's length, but need not be a multiple of a constant.
        kind = Fact.INCIDENTAL if isinstance(term.divisor, int) else Fact.RANGE
        if is_whole or context.assume(kind, expr.equal(expr.apply("%", index.extent, term.divisor), 0)):
            high, low = Index(f"{index.name}/", count), Index(f"{index.name}%", term.divisor)
            whole = Polynomial.of(high) * from_host(term.divisor) + Polynomial.of(low)
            halves = Quotient(DType.I32, whole, term.divisor), Position(DType.I32, Polynomial.of(high))
            digits = Rewriting({index: whole}, replacing(dict([halves])))
            return with_plain_digits(context, digits.formulas(formulas))
    used = {index for formula in formulas for index in formula.box}
    used.update(index for f in formulas for term in f.terms for index in getattr(term, "over", ()))
    return Rewriting({index: Polynomial.of(0) for index in used if index.extent == 1}).formulas(formulas)


def with_shared_digits(formulas: Sequence[Formula]) -> list[Formula]:
    """Rewrites a flat index as its digits, where another load already uses those, as in a group norm."""
    terms = [term for formula in formulas for term in formula.terms]
    loads = [term for term in terms if isinstance(term, Load)]
    for whole, parted in itertools.permutations(loads, 2):
        flat, digits = whole.free - parted.free, parted.free - whole.free
        if whole.pointer is not parted.pointer or len(flat) != 1 or not 1 < len(digits) <= _MOST_DIGITS:
            continue
        (index,) = flat
        scopes = [*(term.free for term in terms), *(frozenset(formula.box) for formula in formulas)]
        are_apart = not any(index in scope and scope & digits for scope in scopes)
        for order in itertools.permutations(sorted(digits, key=repr)) if are_apart else ():
            rewriting = Rewriting({index: row_major(order)})
            if from_host(index.extent) == from_host(volume(order)) and rewriting.term(whole) is parted:
                return with_shared_digits(rewriting.formulas(formulas))
    return list(formulas)


def _polynomial_of(term: Term) -> Polynomial | None:
    match term:
        case Position():
            return term.polynomial
        case Const():
            return Polynomial.of(int(term.value))
        case Argument():
            return Polynomial.of(Host(expr.arg(term.param.name)))
    return None


def _as_quotient(context: Context, term: Term) -> Term:
    """Turns a division into a `Quotient`, which takes two multiplications.

    A GPU has no integer division instruction.
    """
    if not (isinstance(term, Apply) and term.code in (Opcode.DIV, Opcode.REM) and term.dtype is DType.I32):
        return term
    dividend, by = map(_polynomial_of, term.operands)
    if not term.free or dividend is None or by is None or (divisor := by.on_host()) is None:
        return term
    fits = [expr.at_most(1, divisor), expr.at_most(divisor, DType.I32.max)]
    if strides := strides_of(dividend):
        reach = (expr.mul(step, expr.sub(index.extent, 1)) for index, step in strides.steps.items())
        fits += [expr.at_most(0, each) for each in (strides.start, *strides.steps.values())]
        if dividend not in map(Polynomial.of, strides.steps):
            fits.append(expr.at_most(expr.add(strides.start, *reach), DType.I32.max))
    elif not any(
        isinstance(t, Quotient) and dividend == Polynomial.of(Opaque(t)) for t in opaque_terms(dividend)
    ):
        return term
    if not context.assume(Fact.RANGE, *fits):
        return term
    result = quotient(dividend, divisor)
    return Position(DType.I32, result if term.code is Opcode.DIV else dividend - result * from_host(divisor))
