"""Schedules the formulas with no product, for a CPU. Those that can run together are fused, and read once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

from .....ir.formulas import Formula, Index, Reduce
from ....shared import cost_model
from ....shared.context import Draft
from ...maps.parts import saved
from ...maps.preparing import Windows, may_be_window, prepared
from ...maps.sweeps import first_of, sums_in
from ...reindexing import Rewriting, require_range, volume
from ..views import Views
from .points import schedule_points
from .sums import nests_of, order_of, schedule_sums


def schedule_maps(draft: Draft, formulas: Sequence[Formula], views: Views) -> list[Draft]:
    pending = prepared(draft.context, formulas)
    boxes = {index for formula in pending for index in formula.box}
    pending = Rewriting(change=Windows(lambda term: may_be_window(term, boxes))).formulas(pending)
    steps: list[Draft] = []
    while pending:
        first, *others = sorted(pending, key=lambda formula: not sums_in(formula.terms))
        if not (sums := sums_in(first.terms)):
            group = [each for each in pending if {*each.box} == {*first.box}]
            writes = tuple(write for formula in group for write in formula.writes)
            spans = {term: span for formula in group for term, span in formula.spans.items()}
            made, left = [schedule_points(draft, Formula(first.box, writes, spans), views)], list[Formula]()
        elif _run_together([first], sums[0].free):
            group, kept = [first], sums[0].free
            for other in others:
                shares_a_nest = set(nests_of([other], kept)) & set(nests_of(group, kept))
                if (shares_a_nest or {*other.box} == kept) and _run_together([*group, other], kept):
                    group.append(other)
            made, left = schedule_sums(draft, group, kept, views)
        else:
            group = pending
            made, left = _ahead(draft, first_of(sums)[0], pending, views)
        steps, pending = steps + made, left + [each for each in pending if each not in group]
        cost_model.require_steps(draft, len(steps) - 1)
    return steps


def _run_together(formulas: Sequence[Formula], kept: frozenset[Index]) -> bool:
    """Whether one program can compute all the formulas at a point of `kept`, with its vectors lying one way."""
    nests = nests_of(formulas, kept)
    return (
        all(kept.issubset(each.box) and all(t.free == kept for t in sums_in(each.terms)) for each in formulas)
        and all(one.isdisjoint(other) for one, other in combinations(nests, 2))
        and len({order_of(formulas, kept, nest)[-1] in kept for nest in nests}) == 1
    )


def _ahead(
    draft: Draft, term: Reduce, readers: Sequence[Formula], views: Views
) -> tuple[list[Draft], list[Formula]]:
    """Computes the sum in earlier steps of its own.

    Returns those, and the remaining formulas, which now load the sum.
    """
    kept = sorted(term.free, key=repr)
    require_range(draft.context, volume(kept))
    storing, rest = saved(draft.context, [term], kept, readers)
    steps, left = schedule_sums(draft, [storing], term.free, views)
    return steps, left + rest
