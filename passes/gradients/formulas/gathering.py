"""Writes the gradient of a window as a gather, so that each input element sums its own gradient, with no atomics.

    y[o] = sum(k) x[o*S + k - P] * w[k]        gives        grad_x[p] = sum(k) grad_y[(p + P - k) / S] * w[k]

This serves convolutions, pooling, padding and stencils: any loads of a dense tensor whose position along each of its
axes is a sum of indices with constant factors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ....ir import expr
from ....ir.analysis.polynomial import Host, Monomial, Polynomial, factors
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.formulas import (
    TRUE,
    Apply,
    Const,
    Index,
    Load,
    Position,
    Product,
    Reduce,
    Term,
    indices_of,
    strides_of,
)
from ....ir.opcodes import Combine, Opcode
from ...formulas.raising.bounds import ONE, ZERO, on_host, polynomial_of, ratio
from ...formulas.raising.terms import conjuncts, operands_of
from ...formulas.reindexing import Rewriting, from_host, quotient, require_range, row_major, volume
from ...shared.context import Context, Declined
from ...shared.facts import Fact
from ...shared.map_costs import MOST_TAPS
from .stages import Stages, Sum
from .terms import ON_TERMS, all_of, in_order, only_where, summed

_MOST_LAYOUTS = 64
_SHORTEST_CONSTANT_ROW = 8
"""A smaller constant stride is more likely a window's step than the length of a row."""
_MOST_WASTE = 8
"""How many times the load's own work a gather may take. Beyond that, scattering by atomics is quicker."""


_Moves = dict[int, Polynomial]
"""How far one term of an offset moves along each axis."""


class Gathered(NamedTuple):
    box: tuple[Index, ...]
    offset: Polynomial
    value: Term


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


def gathered(stages: Stages, adjoints: Mapping[Load, Term], extent: Expr, axes: Axes) -> Gathered:
    """The gathered gradient of some loads of one buffer, which has `extent` elements.

    If it raises Declined, it has saved no sum in `stages`.
    """
    context, name = stages.context, next(iter(adjoints)).pointer.name
    if any(each.indirect or strides_of(each.offset) is None for each in adjoints):
        raise Declined(f"`{name}` is read at positions that do not follow from the indices")
    strides = axes.strides
    sizes = [ratio(outer, inner) for outer, inner in itertools.pairwise(strides)]
    if None in sizes:
        raise Declined(f"`{name}` is not read as a dense tensor")
    inner_sizes = [size for size in sizes if size is not None]
    positions = {each: _positions(each, strides, inner_sizes) for each in adjoints}
    count = _rows(context, {own[0] for own in positions.values()}, on_host(strides[0]), extent)
    box = tuple(Index(f"e{axis}", size) for axis, size in enumerate([count, *map(on_host, inner_sizes)]))
    if not context.assume(Fact.RANGE, *(expr.at_most(1, index.extent) for index in box)):
        raise Declined(f"`{name}` is empty")
    require_range(context, volume(box))
    inverses = {each: _Inverse(context, each, positions[each], box, axes.kind) for each in adjoints}
    for each, inverse in inverses.items():
        _require_little_waste(context, each, box, inverse.taps)
    shares = [inverses[each].share(stages, adjoint) for each, adjoint in adjoints.items()]
    return Gathered(box, row_major(box), reduce(lambda a, b: ON_TERMS.apply(Opcode.ADD, a, b), shares))


def _is_few(taps: Expr) -> bool:
    return isinstance(taps, int) and taps <= MOST_TAPS


def _require_little_waste(context: Context, load: Load, box: Sequence[Index], taps: Sequence[Index]) -> None:
    """Every element tries every tap, so with many taps, a fair share of them has to reach it."""
    count, own = volume(taps), volume(in_order(indices_of(load.offset)))
    if not (
        _is_few(count) or context.pays(expr.at_most(expr.mul(volume(box), count), expr.mul(own, _MOST_WASTE)))
    ):
        raise Declined(
            f"each element of `{load.pointer.name}` would search too many positions for its readers"
        )


def _rows(context: Context, positions: Collection[Polynomial], stride: Expr, extent: Expr) -> Expr:
    """The length of the outermost axis. The extent of the loads' own index is preferred, since it saves a mask."""
    own = [index.extent for each in positions for index in indices_of(each) if each == Polynomial.of(index)]
    for count in (*own[: len(positions) == 1], expr.apply("/", extent, stride)):
        if context.assume(Fact.RANGE, expr.equal(expr.mul(count, stride), extent)):
            return count
    raise Declined("a gradient does not hold whole rows")


def _opened(polynomial: Polynomial) -> Polynomial:
    return polynomial.substituted(
        {each: from_host(each.value) for each in polynomial.atoms if isinstance(each, Host)}
    )


def _upper_bounds(mask: Term) -> Iterator[tuple[Term, Polynomial]]:
    """The parts of the mask that compare indices, each with a polynomial that it keeps below zero."""
    for part in conjuncts(mask):
        sides = operands_of(part, Opcode.LT)
        if sides and all(isinstance(side, Position | Const) and side.dtype is DType.I32 for side in sides):
            yield part, _opened(polynomial_of(sides[0]) - polynomial_of(sides[1]))


def _is_masked_below_zero(load: Load, polynomial: Polynomial) -> bool:
    gaps = ((polynomial - bounded).constant for _, bounded in _upper_bounds(load.mask))
    return any(gap is not None and gap <= 0 for gap in gaps)


def _stays_below_zero(load: Load, polynomial: Polynomial) -> Expr:
    """The condition on the launch under which the polynomial is negative wherever the load's mask holds."""
    gaps = ((polynomial - bounded).on_host() for _, bounded in _upper_bounds(load.mask))
    by_mask = (expr.at_most(gap, 0) for gap in gaps if gap is not None)
    return expr.any_of(*by_mask, expr.apply("<", _highest(polynomial), 0))


def _edges(position: Polynomial, size: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Two polynomials that are both negative where the position is inside its axis."""
    return ZERO - position - ONE, position - size


def _positions(
    load: Load, strides: Sequence[Polynomial], inner_sizes: Sequence[Polynomial]
) -> list[Polynomial]:
    """The load's position along each axis.

    A term such as `2*W` may be two rows or a far column, and the mask tells which.
    """
    options: list[list[_Moves]] = []
    for monomial, factor in _opened(load.offset).terms.items():
        term = Polynomial({monomial: factor})
        fitting = [{axis: part} for axis, stride in enumerate(strides) if (part := ratio(term, stride))]
        digits = [] if indices_of(term) else _in_digits(monomial, factor, strides)
        options.append(fitting[:1] if indices_of(term) else [*digits, *fitting])

    def placed(choice: Sequence[_Moves]) -> list[Polynomial]:
        return [sum((moves.get(axis, ZERO) for moves in choice), ZERO) for axis in range(len(strides))]

    def explained(positions: Sequence[Polynomial]) -> int:
        edges = (edge for pair in zip(positions[1:], inner_sizes, strict=True) for edge in _edges(*pair))
        return sum(_is_masked_below_zero(load, edge) for edge in edges)

    return max(map(placed, itertools.islice(itertools.product(*options), _MOST_LAYOUTS)), key=explained)


def _in_digits(monomial: Monomial, factor: int, strides: Sequence[Polynomial]) -> list[_Moves]:
    """Reads an offset as short moves along several axes, if it can be: in rows of 64, -65 is one up and one left."""
    moves: _Moves = {}
    for axis, stride in enumerate(strides):
        if (size := stride.terms.get(monomial)) and (count := (2 * factor + size) // (2 * size)):
            moves[axis], factor = Polynomial.of(count), factor - count * size
    return [moves] if len(moves) > 1 and not factor else []


def _highest(polynomial: Polynomial) -> Expr:
    """The polynomial's largest value. Its indices must have constant factors."""
    last = {
        index: from_host(index.extent) - ONE if (polynomial.coefficient(index).constant or 0) > 0 else ZERO
        for index in indices_of(polynomial)
    }
    return on_host(polynomial.substituted(dict(last.items())))


def _below(a: Polynomial, b: Polynomial) -> Term:
    return ON_TERMS.apply(Opcode.LT, Position(DType.I32, a), Position(DType.I32, b))


class _Inverse:
    """Solves one load's position along each axis for one of its indices. Its other indices are summed over."""

    def __init__(
        self, context: Context, load: Load, positions: Sequence[Polynomial], box: Sequence[Index], kind: Fact
    ) -> None:
        self.context, self.load = context, load
        self.solved: dict[Index, Polynomial] = {}
        self.taps: list[Index] = []
        self.valid: dict[Index, Term] = {}
        """For each solved index that may fall outside its range, the condition that it does not."""
        self.conditions: list[Term] = []
        if sum(len(indices_of(each)) for each in positions) != len(indices_of(load.offset)):
            raise Declined(f"`{load.pointer.name}` is read along a diagonal")
        edges = [
            edge for own, at in zip(positions, box, strict=True) for edge in _edges(own, from_host(at.extent))
        ]
        inside = [_stays_below_zero(load, edge) for edge in edges]
        if not (context.assume(Fact.RANGE, *inside[:2]) and context.assume(kind, *inside[2:])):
            raise Declined(f"a window on `{load.pointer.name}` may run from one row into the next")
        implied = [part for part, bounded in _upper_bounds(load.mask) if bounded in edges]
        self.mask = all_of(part for part in conjuncts(load.mask) if part not in implied)
        for position, at in zip(positions, box, strict=True):
            self._solve(position, at)

    def _solve(self, position: Polynomial, at: Index) -> None:
        indices = sorted(indices_of(position), key=repr)
        here = Polynomial.of(at)
        if not indices:
            self.conditions += [_below(here, position + ONE), _below(position, here + ONE)]
            return
        *others, main = sorted(
            indices, key=lambda each: each.extent if isinstance(each.extent, int) else math.inf
        )
        # Where the sizes come with the launch, ask it which index is the long one, and which is the window's.
        for place, other in enumerate(others):
            is_shorter = expr.at_most(other.extent, main.extent)
            if not (_is_few(other.extent) or self.context.assume(Fact.PROFIT, is_shorter)):
                others[place], main = main, other
        step = position.coefficient(main).constant or 0
        tap = next((each for each in others if position.coefficient(each) == ONE), None)
        if abs(step) == 1:
            self.solved[main] = (here - position.without([main])) * Polynomial.of(step)
        elif step > 1 and (tap is None or isinstance(tap.extent, int)):
            others = [each for each in others if each != tap]
            self._solve_strided(main, step, tap, here - position.without([main, *filter(None, [tap])]))
        else:
            raise Declined(f"a window on `{self.load.pointer.name}` has a step that cannot be undone")
        self.taps += others
        if self.solved[main] != here or from_host(main.extent) != from_host(at.extent):
            own = Polynomial.of(main)
            self.valid[main] = all_of([_below(ZERO - ONE, own), _below(own, from_host(main.extent))])

    def _solve_strided(self, main: Index, step: int, tap: Index | None, target: Polynomial) -> None:
        """Solves `main * step + tap == target`.

        Only every `step`-th tap can reach an element, so only those are tried.
        """
        lowest = expr.sub(0, _highest(ZERO - target))
        if not isinstance(lowest, int):
            raise Declined(f"a strided window on `{self.load.pointer.name}` starts at an unknown offset")
        lift, scale = Polynomial.of(max(0, -(lowest // step))), Polynomial.of(step)
        whole = quotient(target + lift * scale, step) - lift
        rest, width = target - whole * scale, expr.evaluate(tap.extent, {}) if tap else 1
        turn = ZERO
        if tap and width > step:
            self.taps.append(index := Index(f"{tap.name}/{step}", -(-width // step)))
            turn = Polynomial.of(index)
        self.solved[main] = whole - turn
        if tap:
            self.solved[tap] = rest + turn * scale
        if tap and width % step:
            self.valid[tap] = _below(Polynomial.of(tap), Polynomial.of(width))
        elif not tap:
            self.conditions.append(_below(rest, ONE))

    def share(self, stages: Stages, adjoint: Term) -> Term:
        load = self.load
        own = summed(only_where(self.mask, adjoint), load.free - indices_of(load.offset))

        def stays(term: Sum) -> bool:
            """The sum over a convolution's filters joins the sum over its taps.

            Any other sum is computed once, in an earlier stage.
            """
            is_linear = isinstance(term, Product) or term.kind is Combine.ADD
            return is_linear and term.free == load.free and load.free.isdisjoint(term.over)

        own = stages.with_sums_saved(own, stays)
        unproven = [valid for index, valid in self.valid.items() if not self._vanishes(own, index)]
        masked = stages.rewritten(own, Rewriting(change=self._masked))
        solved = stages.rewritten(
            only_where(all_of([*self.conditions, *unproven]), masked), Rewriting(self.solved)
        )
        return summed(solved, self.taps)

    def _masked(self, term: Term) -> Term:
        if not isinstance(term, Load):
            return term
        mask = all_of(
            [*conjuncts(term.mask), *(valid for index, valid in self.valid.items() if index in term.free)]
        )
        return (
            term
            if mask is TRUE
            else Load(term.dtype, term.pointer, term.offset, mask, term.fill, term.indirect)
        )

    def _vanishes(self, term: Term, index: Index) -> bool:
        """Whether masking the term's loads makes it zero where the index is out of range."""
        match term:
            case Load(fill=Const(value=0)):
                return index in term.free
            case Apply(code=Opcode.CAST | Opcode.NEG) | Reduce(kind=Combine.ADD):
                return self._vanishes(term.parts[0], index)
            case Apply(code=Opcode.MUL) | Product():
                return any(
                    self._vanishes(own, index) and self._stays_finite(other)
                    for own, other in (term.parts, term.parts[::-1])
                )
        return False

    def _stays_finite(self, term: Term) -> bool:
        (inner,) = operands_of(term, Opcode.CAST) or [term]
        is_plain_load = isinstance(inner, Load) and isinstance(inner.fill, Const) and inner.fill.value == 0
        return is_plain_load or term.free.isdisjoint(self.valid)
