"""Schedules the formulas that have no product.

Those that share their sums' indices are fused, and read their data once.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.analysis.structure import largest_tile
from ....ir.formulas import Formula, Index, Reduce
from ....ir.opcodes import LOOPS, Opcode
from ...shared import cost_model, map_costs
from ...shared.context import Declined, Draft
from ...shared.facts import Fact
from ..reindexing import Rewriting, flattened, from_host, volume
from .layouts import by_stride, heaviest, streams
from .points import schedule_points
from .preparing import Windows, may_be_window, prepared, taps_of
from .scopes import Window
from .sums import schedule_sums
from .sweeps import sums_in


def schedule_maps(draft: Draft, formulas: Sequence[Formula], beside_products: bool) -> list[Draft]:
    """Schedules the formulas.

    With `beside_products` the kernel's own tiles are no longer an option, so any schedule will do.
    """
    context, tile = draft.context, largest_tile(draft.indices.ops)
    may_be_small = beside_products or bool(draft.indices.having(*LOOPS))
    # Leaving small launches to the other passes would add their variants to a package too.
    if context.is_thrifty:
        may_be_small |= tile < cost_model.FULL_BLOCK
    elif not may_be_small and not context.pays(
        map_costs.has_work_to_reshape(draft.programs, tile), Fact.LARGE
    ):
        raise Declined("the launch is too small to gain by other tiles")
    pending = [_over_its_sums(formula) for formula in prepared(context, formulas)]
    boxes = {index for formula in pending for index in formula.box}
    pending = Rewriting(change=Windows(lambda term: _is_window(draft, term, boxes))).formulas(pending)

    steps: list[Draft] = []
    while pending:
        first, *others = sorted(pending, key=lambda formula: not sums_in(formula.terms))
        sums = sums_in(first.terms)
        summed = sums[0].over if sums else ()
        kept = [index for index in first.box if index not in summed]
        group = [each for each in (first, *others) if _fits(each, kept, summed)]
        if first not in group or (sums and any(each.free != set(kept) for each in sums[-1:])):
            if not beside_products:
                raise Declined("its sums differ in their indices")
            pending = [Rewriting(change=Windows(lambda term: True)).formula(first), *others]
        elif sums:
            made, left = schedule_sums(draft, group, kept, summed, may_decline=not beside_products)
            steps, pending = steps + made, left + [each for each in others if each not in group]
        else:
            writes = tuple(write for formula in group for write in formula.writes)
            whole = Formula(first.box, writes, {t: s for formula in group for t, s in formula.spans.items()})
            if not context.has_host and (column := _column_to_keep(draft, whole)):
                rows = [index for index in whole.box if index != column]
                steps += schedule_sums(draft, [whole], [column], rows, may_decline=False)[0]
            else:
                steps.append(
                    schedule_points(draft, whole, may_be_small=may_be_small, may_decline=not beside_products)
                )
            pending = [each for each in others if each not in group]
    cost_model.require_steps(draft, len(steps) - 1)
    return steps


def _column_to_keep(draft: Draft, formula: Formula) -> Index | None:
    """The column index of a map whose kernel has a program for each column.

    Those few programs should load per-column values once.
    """
    if cost_model.column_axis(draft) is None or len(formula.box) != 2:
        return None
    heavy = heaviest([formula], formula.box)
    column = by_stride(formula.box, heavy[0].offset)[-1]
    is_plain = not any(isinstance(term, Window) for term in formula.terms)
    return column if is_plain and all(streams(each, column) for each in heavy) else None


def _fits(formula: Formula, kept: Sequence[Index], summed: Sequence[Index]) -> bool:
    """Whether a program that sweeps those indices can compute the formula."""
    has_box = set(formula.box) in ({*kept}, {*kept, *summed})
    return has_box and all({*t.over} == {*summed} and t.free.issubset(kept) for t in sums_in(formula.terms))


def _over_its_sums(formula: Formula) -> Formula:
    """Flattens box indices that together cover a sum's range, as in a group norm, into that sum's own index."""
    sums = sums_in(formula.terms)
    digits = [index for index in formula.box if all(index not in term.free for term in sums)]
    count = from_host(volume(digits))
    for term in sums if len(digits) > 1 else ():
        if (
            len(term.over) == 1
            and term.over[0] not in formula.box
            and from_host(term.over[0].extent) == count
        ):
            return flattened([formula], by_stride(digits, formula.writes[0].offset), term.over[0])[0][0]
    return formula


def _is_window(draft: Draft, term: Reduce, boxes: set[Index]) -> bool:
    if not may_be_window(term, boxes):
        return False
    # If the kernel shares a long sum among lanes or programs, there may be too few points for the card.
    is_shared = taps_of(term) > map_costs.MOST_TAPS and draft.indices.having(Opcode.REDUCE, Opcode.ATOMIC)
    return not is_shared or draft.context.pays(
        map_costs.has_many_windows(volume(sorted(term.free, key=repr)))
    )
