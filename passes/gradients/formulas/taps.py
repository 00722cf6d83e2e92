"""Writes out the taps of a small window whose gradient is scattered, so that one lane does the whole window.

A max pool then finds its maximum, counts its ties and adds its gradient in one step, with one load for each tap.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial, reduce

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.formulas import Index, Load, Product, Reduce, Term, walk
from ....ir.opcodes import Combine, Opcode
from ...formulas.reindexing import Rewriting, volume
from ...shared.map_costs import MOST_TAPS
from .stages import Stages
from .terms import ON_TERMS, in_order

_LONGEST_STEP = 4
"""Neighbouring windows that lie further apart than this would no longer share a cache line's accesses."""


def small_window(stages: Stages, load: Load, adjoint: Term) -> tuple[Index, ...]:
    """The load's taps, if they are few, and its adjoint sums over nothing else."""
    taps = in_order(load.free - stages.of_outputs)
    steps = (load.offset.coefficient(index).constant or 0 for index in load.free & stages.of_outputs)
    is_small = isinstance(count := volume(taps), int) and count <= MOST_TAPS
    if load.indirect or not is_small or not any(0 < abs(step) <= _LONGEST_STEP for step in steps):
        return ()
    return taps if all(_stays_within(term, taps) for term in walk([load, adjoint])) else ()


def tap_by_tap(stages: Stages, taps: Sequence[Index], terms: Sequence[Term]) -> list[Term]:
    """The terms at each tap in turn, with their own sums over the taps written out."""

    def written_out(term: Term) -> Term:
        if not isinstance(term, Reduce):
            return term
        return reduce(
            partial(ON_TERMS.apply, Opcode(term.kind.value)), _at_each(stages, term.over, [term.body])
        )

    rewriting = Rewriting(change=written_out)
    return _at_each(stages, taps, [stages.rewritten(each, rewriting) for each in terms])


def _stays_within(term: Term, taps: Sequence[Index]) -> bool:
    """Whether the term is no sum, or one over those taps that needs no wider total."""
    if not isinstance(term, Reduce):
        return not isinstance(term, Product)
    return {*term.over} <= {*taps} and (term.kind is not Combine.ADD or term.dtype.bits >= 32)


def _at_each(stages: Stages, taps: Sequence[Index], terms: Sequence[Term]) -> list[Term]:
    found = []
    for point in itertools.product(*(range(expr.evaluate(tap.extent, {})) for tap in taps)):
        rewriting = Rewriting(dict(zip(taps, map(Polynomial.of, point), strict=True)))
        found += [stages.rewritten(term, rewriting) for term in terms]
    return found
