"""Recovers the axes of a dense tensor from the offsets at which it is read, and each load's position along them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ....ir import expr
from ....ir.analysis.polynomial import Host, Monomial, Polynomial, factors
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.formulas import Const, Load, Position, Term, indices_of
from ....ir.opcodes import Opcode
from ...formulas.raising.bounds import ONE, ZERO, on_host, polynomial_of, ratio
from ...formulas.raising.terms import conjuncts, operands_of
from ...formulas.reindexing import from_host
from ...shared.facts import Fact

_MOST_LAYOUTS = 64
_SHORTEST_CONSTANT_ROW = 8
"""A smaller constant stride is more likely a window's step than the length of a row."""

_Moves = dict[int, Polynomial]
"""How far one term of an offset moves along each axis."""


class Axes(NamedTuple):
    """A guess at the shape of the tensor that some loads read."""

    strides: list[Polynomial]
    """Largest first."""
    kind: Fact
    """The kind of the fact that a window stays within each axis."""


def likely_axes(loads: Collection[Load]) -> list[Axes]:
    """The shapes to try. Each product of sizes that an index is multiplied by is a stride, and a constant may be."""
    steps = {
        term
        for each in loads
        for index in indices_of(each.offset)
        for term in _opened(each.offset).coefficient(index).terms.items()
    }
    ordered = sorted(steps, key=lambda term: (len(factors(term[0])), abs(term[1]), repr(term)))
    symbolic = list(dict.fromkeys([ONE, *(Polynomial({monomial: 1}) for monomial, _ in ordered)]))
    with_constants = [ONE]
    for monomial, factor in ordered:
        step = Polynomial({monomial: abs(factor)})
        size = ratio(step, with_constants[-1])
        if size and (size.constant is None or size.constant >= _SHORTEST_CONSTANT_ROW):
            with_constants.append(step)
    plain = Axes(symbolic[::-1], Fact.RANGE)
    if all(factor < _SHORTEST_CONSTANT_ROW for factor in with_constants[-1].terms.values()):
        return [plain]
    # The constant may be a dilation instead, so a package must not count on it.
    return [Axes(with_constants[::-1], Fact.INCIDENTAL), plain]


def _opened(polynomial: Polynomial) -> Polynomial:
    return polynomial.substituted(
        {each: from_host(each.value) for each in polynomial.atoms if isinstance(each, Host)}
    )


def upper_bounds(mask: Term) -> Iterator[tuple[Term, Polynomial]]:
    """The parts of the mask that compare indices, each with a polynomial that it keeps below zero."""
    for part in conjuncts(mask):
        sides = operands_of(part, Opcode.LT)
        if sides and all(isinstance(side, Position | Const) and side.dtype is DType.I32 for side in sides):
            yield part, _opened(polynomial_of(sides[0]) - polynomial_of(sides[1]))


def _is_masked_below_zero(load: Load, polynomial: Polynomial) -> bool:
    gaps = ((polynomial - bounded).constant for _, bounded in upper_bounds(load.mask))
    return any(gap is not None and gap <= 0 for gap in gaps)


def stays_below_zero(load: Load, polynomial: Polynomial) -> Expr:
    """The condition on the launch under which the polynomial is negative wherever the load's mask holds."""
    gaps = ((polynomial - bounded).on_host() for _, bounded in upper_bounds(load.mask))
    by_mask = (expr.at_most(gap, 0) for gap in gaps if gap is not None)
    return expr.any_of(*by_mask, expr.apply("<", highest(polynomial), 0))


def edges_of(position: Polynomial, size: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Two polynomials that are both negative where the position is inside its axis."""
    return ZERO - position - ONE, position - size


def positions_of(
    load: Load, strides: Sequence[Polynomial], inner_sizes: Sequence[Polynomial]
) -> list[Polynomial]:
    """The load's position along each axis.

    A term such as `2*W` may be two rows or a far column, and the mask tells which.
    """
    options: list[list[_Moves]] = []
    for monomial, factor in _opened(load.offset).terms.items():
        term = Polynomial({monomial: factor})
        fitting = [{axis: part} for axis, stride in enumerate(strides) if (part := ratio(term, stride))]
        options.append(fitting[:1] if indices_of(term) else _in_digits(monomial, factor, strides) + fitting)

    def placed(choice: Sequence[_Moves]) -> list[Polynomial]:
        return [sum((moves.get(axis, ZERO) for moves in choice), ZERO) for axis in range(len(strides))]

    def explained(positions: Sequence[Polynomial]) -> int:
        edges = (edge for pair in zip(positions[1:], inner_sizes, strict=True) for edge in edges_of(*pair))
        return sum(_is_masked_below_zero(load, edge) for edge in edges)

    return max(map(placed, itertools.islice(itertools.product(*options), _MOST_LAYOUTS)), key=explained)


def _in_digits(monomial: Monomial, factor: int, strides: Sequence[Polynomial]) -> list[_Moves]:
    """Reads an offset as short moves along several axes, if it can be: in rows of 64, -65 is one up and one left."""
    moves: _Moves = {}
    for axis, stride in enumerate(strides):
        if (size := stride.terms.get(monomial)) and (count := (2 * factor + size) // (2 * size)):
            moves[axis], factor = Polynomial.of(count), factor - count * size
    return [moves] if len(moves) > 1 and not factor else []


def highest(polynomial: Polynomial) -> Expr:
    """The polynomial's largest value. Its indices must have constant factors."""
    last = {
        index: from_host(index.extent) - ONE if (polynomial.coefficient(index).constant or 0) > 0 else ZERO
        for index in indices_of(polynomial)
    }
    return on_host(polynomial.substituted(dict(last.items())))
