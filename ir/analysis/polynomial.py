"""Polynomials with integer coefficients, in which addresses are written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from .. import expr
from ..expr import Expr
from ..nodes import Value


class Atom:
    """A variable of a polynomial: a value that the analysis does not break down further."""


@dataclass(frozen=True)
class Host(Atom):
    """An integer that the host can work out before the launch."""

    value: Expr


@dataclass(frozen=True)
class ProgramId(Atom):
    axis: int


@dataclass(frozen=True)
class Lane(Atom):
    """The position along one axis of a tensor."""

    axis: int
    size: int


@dataclass(frozen=True)
class Unknown(Atom):
    """A loop's index, or a value that is not a polynomial. It varies along the axes in `lanes`."""

    value: Value
    lanes: tuple[Lane, ...] = ()


Monomial = frozenset[tuple[Atom, int]]
"""Each atom with its power."""
_NO_ATOMS: Monomial = frozenset()


class Polynomial:
    """An immutable polynomial. Terms keep their order of insertion, so that the compiler's output is reproducible.

    Planning spends much of its time here, so the common cases have fast paths.
    """

    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms if all(terms.values()) else {m: factor for m, factor in terms.items() if factor}

    @staticmethod
    def of(value: Atom | int) -> Polynomial:
        return Polynomial({_NO_ATOMS: value} if isinstance(value, int) else {frozenset({(value, 1)}): 1})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: Polynomial) -> Polynomial:
        return self._plus(other, 1) if self.terms else other

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self._plus(other, -1)

    def _plus(self, other: Polynomial, sign: int) -> Polynomial:
        if not other.terms:
            return self
        terms = self.terms.copy()
        for monomial, factor in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + sign * factor
        return Polynomial(terms)

    def __mul__(self, other: Polynomial) -> Polynomial:
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = _times(left, right) if left and right else left or right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Polynomial(terms)

    @property
    def atoms(self) -> set[Atom]:
        return {atom for monomial in self.terms for atom, _ in monomial}

    @property
    def lanes(self) -> list[Lane]:
        return sorted((atom for atom in self.atoms if isinstance(atom, Lane)), key=lambda lane: lane.axis)

    @property
    def constant(self) -> int | None:
        return None if any(self.terms) else self.terms.get(_NO_ATOMS, 0)

    def coefficient(self, atom: Atom) -> Polynomial:
        """The polynomial that multiplies the atom. Where the atom has a power above 1, the result still contains it."""
        return Polynomial(
            {
                frozenset(
                    (a, power - (a == atom)) for a, power in monomial if (a, power) != (atom, 1)
                ): factor
                for monomial, factor in self.terms.items()
                if any(a == atom for a, _ in monomial)
            }
        )

    def without(self, atoms: Iterable[Atom]) -> Polynomial:
        """The polynomial with those atoms set to zero."""
        zero = set(atoms)
        return Polynomial({m: f for m, f in self.terms.items() if not any(atom in zero for atom, _ in m)})

    def renamed(self, rename: Callable[[Atom], Atom]) -> Polynomial:
        """`rename` must be one to one."""
        return Polynomial({frozenset((rename(a), power) for a, power in m): f for m, f in self.terms.items()})

    def substituted(self, replacements: Mapping[Atom, Polynomial]) -> Polynomial:
        total = Polynomial.of(0)
        for monomial, factor in self.terms.items():
            term = Polynomial.of(factor)
            for atom in factors(monomial):
                term *= replacements.get(atom, Polynomial.of(atom))
            total += term
        return total

    def on_host(self) -> Expr | None:
        """The polynomial as a host expression, if all its atoms are host values.

        It is exact, whereas the kernel may wrap.
        """
        if not all(isinstance(atom, Host) for atom in self.atoms):
            return None
        total = expr.add(
            *(
                product(factor, (atom.value for atom in factors(monomial) if isinstance(atom, Host)))
                for monomial, factor in self.terms.items()
            )
        )
        return total if is_manageable(total) else None


def _times(left: Monomial, right: Monomial) -> Monomial:
    powers = dict(left)
    for atom, power in right:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset(powers.items())


def is_manageable(*values: Expr) -> bool:
    """Whether they are small enough for a guard."""
    return all(expr.is_within(value, 2000, 100) for value in values)


def factors(monomial: Monomial) -> list[Atom]:
    return [atom for atom, power in monomial for _ in range(power)]


def product(factor: int, others: Iterable[Expr]) -> Expr:
    """The product of the factors, sorted so that it does not depend on a set's order, which varies between runs."""
    return expr.mul(*sorted(others, key=repr), factor)
