"""Writes the gradient of a window as a gather, so that each input element sums its own gradient, with no atomics.

    y[o] = sum(k) x[o*S + k - P] * w[k]        gives        grad_x[p] = sum(k) grad_y[(p + P - k) / S] * w[k]

This serves convolutions, pooling, padding and stencils: any loads of a dense tensor whose position along each of its
axes is a sum of indices with constant factors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import NamedTuple, TypeGuard

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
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
from ...formulas.raising.bounds import ONE, ZERO, on_host, ratio
from ...formulas.raising.terms import conjuncts, operands_of
from ...formulas.reindexing import Rewriting, from_host, quotient, require_range, row_major, volume
from ...shared.context import Context, Declined
from ...shared.facts import Fact
from ...shared.map_costs import MOST_TAPS
from .axes import Axes, edges_of, highest, positions_of, stays_below_zero, upper_bounds
from .stages import Stages, Sum
from .terms import ON_TERMS, all_of, in_order, only_where, summed

_MOST_WASTE = 8
"""How many times the load's own work a gather may take. Beyond that, scattering by atomics is quicker."""


class Gathered(NamedTuple):
    box: tuple[Index, ...]
    offset: Polynomial
    value: Term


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
    positions = {each: positions_of(each, strides, inner_sizes) for each in adjoints}
    count = _rows(context, {own[0] for own in positions.values()}, on_host(strides[0]), extent)
    box = tuple(Index(f"e{axis}", size) for axis, size in enumerate([count, *map(on_host, inner_sizes)]))
    if not context.assume(Fact.RANGE, *(expr.at_most(1, index.extent) for index in box)):
        raise Declined(f"`{name}` is empty")
    require_range(context, volume(box))
    inverses = {each: _Inverse(stages, each, positions[each], box, axes.kind) for each in adjoints}
    for each, inverse in inverses.items():
        _require_little_waste(context, each, box, inverse.taps)
    shares = [inverses[each].share(adjoint) for each, adjoint in adjoints.items()]
    return Gathered(box, row_major(box), reduce(lambda a, b: ON_TERMS.apply(Opcode.ADD, a, b), shares))


def _is_few(taps: Expr) -> TypeGuard[int]:
    return isinstance(taps, int) and taps <= MOST_TAPS


def _require_little_waste(context: Context, load: Load, box: Sequence[Index], taps: Sequence[Index]) -> None:
    """Every element tries every tap, so with many taps, a fair share of them has to reach it."""
    count, own = volume(taps), volume(in_order(indices_of(load.offset)))
    is_little = expr.at_most(expr.mul(volume(box), count), expr.mul(own, _MOST_WASTE))
    if not (_is_few(count) or context.pays(is_little, Fact.RANGE)):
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


def _below(a: Polynomial, b: Polynomial) -> Term:
    return ON_TERMS.apply(Opcode.LT, Position(DType.I32, a), Position(DType.I32, b))


class _Inverse:
    """Solves one load's position along each axis for one of its indices. Its other indices are summed over."""

    def __init__(
        self, stages: Stages, load: Load, positions: Sequence[Polynomial], box: Sequence[Index], kind: Fact
    ) -> None:
        self.stages, self.load, context = stages, load, stages.context
        self.solved: dict[Index, Polynomial] = {}
        self.taps: list[Index] = []
        self.valid: dict[Index, Term] = {}
        """For each solved index that may fall outside its range, the condition that it does not."""
        self.conditions: list[Term] = []
        if sum(len(indices_of(each)) for each in positions) != len(indices_of(load.offset)):
            raise Declined(f"`{load.pointer.name}` is read along a diagonal")
        edges = [
            edge
            for own, at in zip(positions, box, strict=True)
            for edge in edges_of(own, from_host(at.extent))
        ]
        inside = [stays_below_zero(load, edge) for edge in edges]
        if not (context.assume(Fact.RANGE, *inside[:2]) and context.assume(kind, *inside[2:])):
            raise Declined(f"a window on `{load.pointer.name}` may run from one row into the next")
        implied = [part for part, bounded in upper_bounds(load.mask) if bounded in edges]
        self.mask = all_of(part for part in conjuncts(load.mask) if part not in implied)
        for position, at in zip(positions, box, strict=True):
            self._solve(position, at)

    def _solve(self, position: Polynomial, at: Index) -> None:
        # An output's index goes last, since it is likely to be longer than a summed one.
        indices = sorted(indices_of(position), key=lambda each: (each in self.stages.of_outputs, repr(each)))
        here = Polynomial.of(at)
        if not indices:
            self.conditions += [_below(here, position + ONE), _below(position, here + ONE)]
            return
        *others, main = sorted(indices, key=lambda each: each.extent if _is_few(each.extent) else math.inf)
        # Where the sizes come with the launch, ask it which index is the long one, and which is the window's.
        for place, other in enumerate(others):
            is_shorter = expr.at_most(other.extent, main.extent)
            if not (_is_few(other.extent) or self.stages.context.assume(Fact.RANGE, is_shorter)):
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
        lowest = expr.sub(0, highest(ZERO - target))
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

    def share(self, adjoint: Term) -> Term:
        stages, load = self.stages, self.load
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
