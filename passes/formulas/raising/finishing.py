"""The last stage of raising: gives terms their final form, and gives formulas their shared indices."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ....ir import expr
from ....ir.analysis.polynomial import Atom, Host, Polynomial
from ....ir.dtypes import DType
from ....ir.formulas import (
    TRUE,
    Apply,
    Argument,
    Index,
    Load,
    Opaque,
    Position,
    Product,
    Reduce,
    Term,
    atom_rank,
    credit,
    in_order,
    indices_of,
    walk,
)
from ....ir.nodes import Value
from ....ir.opcodes import DIVISIONS, Opcode
from ...shared.context import Declined
from .algebra import Algebra
from .bounds import ZERO, host_part, is_host, polynomial_of
from .terms import Below, Sum

_Use = tuple[Value, Polynomial] | Index
"""A buffer with the stride at which an index walks it, or the variable that the index came from."""


def split_offsets(algebra: Algebra, load: Term) -> tuple[Polynomial, tuple[Term, ...]]:
    """Splits a load's offsets into the one with bounds, which is demanded to fit an i32, and the indirect ones."""
    assert isinstance(load, Load)
    known = polynomial_of(load.indirect[0])
    algebra.ranges.demand_fit(known)
    return known, load.indirect[1:]


class Naming:
    """Gives one index to variables of equal extent that walk the same data, so that schedules can fuse them."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._uses: dict[Index, set[_Use]] = {}
        letters = (f"{letter}{number or ''}" for number in itertools.count() for letter in "ijklmnopqrstuvw")
        self._names = itertools.filterfalse(set(taken).__contains__, letters)

    def index_for(self, variable: Index, uses: set[_Use], in_use: Iterable[Index]) -> Index:
        busy, uses = set(in_use), uses | {variable}
        alike = (
            i for i, old in self._uses.items() if i.extent == variable.extent and i not in busy and old & uses
        )
        index = next(alike, None) or Index(next(self._names), variable.extent)
        self._uses.setdefault(index, set()).update(uses)
        return index


class Finisher:
    def __init__(self, algebra: Algebra, params: Sequence[Value], naming: Naming) -> None:
        self.algebra, self.ranges, self.naming = algebra, algebra.ranges, naming
        self._arguments = {Host(expr.arg(p.name)): p for p in params if p.type.is_number}
        self._made: dict[tuple[Term, frozenset[tuple[Index, Index]]], Term] = {}

    def named(
        self, variables: Sequence[Index], terms: Sequence[Term], outer: Mapping[Index, Index]
    ) -> dict[Index, Index]:
        """The mapping `outer`, extended with an index for each of the variables."""
        names = dict(outer)
        for variable in variables:
            self.ranges.demand_fit(self.ranges.extents[variable])
            names[variable] = self.naming.index_for(variable, set(_uses(variable, terms)), names.values())
            self.ranges.extents[names[variable]] = self.ranges.extents[variable]
        return names

    def term(self, term: Term, names: Mapping[Index, Index]) -> Term:
        needed = {variable: names[variable] for variable in term.free}
        key = term, frozenset(needed.items())
        if key not in self._made:
            self._made[key] = self._finished(term, needed)
            credit(self.algebra.spans, self._made[key], self.algebra.spans.get(term))
        return self._made[key]

    def _finished(self, term: Term, names: Mapping[Index, Index]) -> Term:
        match term:
            case Position():
                return self._position(term.polynomial, term.dtype, names)
            case Below():
                fixed = host_part(term.polynomial)
                moving, is_upper = (
                    term.polynomial - fixed,
                    max((term.polynomial - fixed).terms.values(), default=1) > 0,
                )
                sides = (moving, ZERO - fixed) if is_upper else (fixed, ZERO - moving)
                if not all(map(self.ranges.demand_fit, sides)):
                    raise Declined("it compares indices that have no bounds")
                return Apply(
                    DType.BOOL, Opcode.LT, tuple(self._position(side, DType.I32, names) for side in sides)
                )
            case Apply():
                if term.code in DIVISIONS and term.dtype.is_int:
                    self._demand_safe(term.operands[1])
                return Apply(
                    term.dtype, term.code, tuple(self.term(part, names) for part in term.parts), term.attrs
                )
            case Load():
                offset, others = split_offsets(self.algebra, term)
                mask, fill, *indirect = (self.term(part, names) for part in (term.mask, term.fill, *others))
                return Load(
                    term.dtype, term.pointer, self.polynomial(offset, names), mask, fill, tuple(indirect)
                )
            case Sum():
                if term.given is not TRUE:
                    raise Declined("the bounds of a sum are not the same for the whole launch")
                inner = self.named(term.over, term.bodies, names)
                over, bodies = (
                    tuple(inner[each] for each in term.over),
                    [self.term(b, inner) for b in term.bodies],
                )
                if term.precision is None:
                    return Reduce(term.dtype, term.kind, over, *bodies)
                return Product(term.dtype, over, bodies[0], bodies[1], term.precision)
        return term

    def _demand_safe(self, divisor: Term) -> None:
        if not is_host(polynomial := polynomial_of(divisor)):
            raise Declined("it divides by an integer that is not the same for the whole launch")
        if polynomial.constant is None or polynomial.constant >= -1:
            self.ranges.demand_positive(self.ranges.exact(divisor))

    def _position(self, polynomial: Polynomial, dtype: DType, names: Mapping[Index, Index]) -> Term:
        """A finished integer term.

        A wide argument that is only data, such as a seed, is made opaque, so it need not fit an i32.
        """
        wide: dict[Atom, Polynomial] = {
            atom: Polynomial.of(Opaque(Argument(param.dtype, param)))
            for atom, param in self._arguments.items()
            if param.dtype is not DType.I32 and atom in polynomial.atoms
        }
        return self.algebra.position(self.polynomial(polynomial.substituted(wide), names), dtype)

    def polynomial(self, polynomial: Polynomial, names: Mapping[Index, Index]) -> Polynomial:
        atoms: dict[Atom, Polynomial] = {}
        for atom in sorted(polynomial.atoms, key=atom_rank):
            if isinstance(atom, Index):
                atoms[atom] = Polynomial.of(names[atom])
            elif isinstance(atom, Opaque):
                atoms[atom] = Polynomial.of(Opaque(self.term(atom.term, names)))
            else:
                self.ranges.demand_fit(Polynomial.of(atom))
        return in_order(polynomial.substituted(atoms))


def _uses(variable: Index, terms: Sequence[Term]) -> Iterator[_Use]:
    for load in walk(terms):
        if isinstance(load, Load):
            stride = polynomial_of(load.indirect[0]).coefficient(variable)
            if stride and not indices_of(stride):
                yield load.pointer, stride
