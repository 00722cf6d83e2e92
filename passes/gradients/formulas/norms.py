"""Fuses a norm's gradients into one pass over the rows, although those of its weights are sums of columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ....ir.formula_text import print_formulas
from ....ir.formulas import Formula, Product, Reduce, Term, walk
from ....ir.opcodes import Combine
from ...formulas.cpu.maps import column_totals as on_cpu
from ...formulas.maps import column_totals as on_gpu
from ...formulas.reindexing import Rewriting
from ...shared.context import Draft
from .stages import Stages, outermost_sums, sweep_of


def with_column_totals(
    draft: Draft, stages: Stages, formulas: Sequence[Formula]
) -> tuple[list[Draft], Sequence[Formula]]:
    """A step to run first, if there is one, and the formulas that are left."""
    sums = outermost_sums(write.value for each in formulas for write in each.writes)
    columns = [
        each for each in sums if isinstance(each, Reduce) and each.kind is Combine.ADD and len(each.free) == 1
    ]
    lead = next(
        (
            each
            for each in columns
            if any(inner.free == {*each.over} for inner in outermost_sums([each.body]))
        ),
        None,
    )
    is_written_once = len({each.writes[0].pointer for each in formulas}) == len(formulas)
    if lead is None or not is_written_once:
        return [], formulas
    rows, row_sweep = frozenset(lead.over), (lead.free, frozenset(lead.over))

    def needs_only_its_row(terms: Iterable[Term]) -> bool:
        every = list(walk(terms))
        own = (term for term in every if isinstance(term, Reduce | Product))
        return not stages.reads_saved(every) and all(
            isinstance(t, Reduce) and sweep_of(t) == row_sweep for t in own
        )

    totals = [
        each for each in columns if sweep_of(each) == sweep_of(lead) and needs_only_its_row([each.body])
    ]
    by_rows = [
        each
        for each in formulas
        if {*each.box} in (rows, rows | lead.free) and needs_only_its_row(each.terms)
    ]
    with draft.attempt(draft.function.span):
        if lead in totals and by_rows:
            device = on_cpu if draft.context.processor else on_gpu
            step, parts = device.rows_with_column_totals(
                draft, by_rows, totals, stages.ordered(rows), *lead.free
            )
            draft.context.remark(draft.function.span, f"it computes\n{print_formulas(formulas)}")
            rewriting = Rewriting()
            rewriting.made.update(parts)
            return [step], rewriting.formulas(each for each in formulas if each not in by_rows)
    return [], formulas
