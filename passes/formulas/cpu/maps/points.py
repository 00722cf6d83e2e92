"""Schedules a formula whose points are independent: by rows, as a flat range, or in blocks if it transposes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from .....ir import expr
from .....ir.formulas import Formula, Index, Load, walk
from ....shared import cpu_map_costs as costs
from ....shared.context import Context, Draft
from ....shared.facts import Fact
from ...maps.layouts import heaviest, in_memory_order, made_dense
from ...maps.scopes import Window
from ...reindexing import flattened, require_range, volume
from ..steps import processor_of
from ..views import Views
from .loops import Ending, ending_of, is_short, may_repeat
from .merging import merged
from .sweeps import Sweep
from .transposes import crossed_along, transposed


def schedule_points(draft: Draft, formula: Formula, views: Views) -> Draft:
    context, span = draft.context, formula.writes[0].span
    order = in_memory_order(formula, heaviest([formula], formula.box), may_decline=False)
    require_range(context, volume(order))
    if not order:
        return Sweep((), None, {}).step(draft, [formula], views)
    has_windows = any(isinstance(term, Window) for term in formula.terms)
    (formula,), order = merged(context, [formula], order, order)
    if not has_windows and (down := crossed_along(formula, order)):
        if tiled := transposed(draft, formula, order, down, views):
            return tiled
        # Rows that are too short for that are better scattered than gathered, which needs a division for each lane.
        if context.assume(Fact.INCIDENTAL, expr.at_most(processor_of(context).lanes, down.extent)):
            order = [*(index for index in order if index != down), down]
    (formula,), (*rows, across) = with_full_vectors(context, [formula], order, has_windows=has_windows)
    if not rows and not has_windows:
        context.remark(span, "one flat range")
        return Sweep((), across, {across: Ending.MASKED}).step(draft, [formula], views)
    ending, shared = ending_of(context, across, [formula]), None
    # A window's unrolled code is long, so build it only once.
    if has_windows and may_repeat(context, [formula]):
        ending = Ending.REPEATED if ending is Ending.MOVED_BACK else ending
        shared = _sharing_index(context, formula, rows, across)
    context.remark(span, "windows that share their loads" if shared else "a vector at a time, along each row")
    return Sweep(tuple(rows), across, {across: ending}, shared=shared).step(draft, [formula], views)


def with_full_vectors(
    context: Context, formulas: Sequence[Formula], order: Sequence[Index], *, has_windows: bool
) -> tuple[list[Formula], list[Index]]:
    """Flattens rows that are too short for a vector into one range.

    Accesses that are not dense in it become gathers.
    """

    def count_of_short(limit: int) -> int:
        is_common = limit > costs.SHORTEST_SCATTERED_ROW
        lengths = (volume(order[-count:]) for count in range(1, len(order)))
        shorts = (
            is_short(context, each, limit, is_common=is_common and not n) for n, each in enumerate(lengths)
        )
        return 1 + len(list(takewhile(bool, shorts)))

    count = count_of_short(costs.SHORTEST_SCATTERED_ROW if has_windows else processor_of(context).lanes)
    if count > 1 and (dense := made_dense(context, formulas, order[-count:])):
        formulas = dense
    elif count > 1:
        count = count_of_short(costs.SHORTEST_SCATTERED_ROW)
    formulas, flat = flattened(formulas, order[-count:])
    return formulas, [*order[:-count], flat]


def _sharing_index(context: Context, formula: Formula, rows: Sequence[Index], across: Index) -> Index | None:
    """An index that the window's vector loads do not depend on, such as a convolution's filter.

    Its values can share those loads.
    """
    window, *others = (term for term in formula.terms if isinstance(term, Window))
    loads = [term for term in walk([window]) if isinstance(term, Load) and across in term.free]
    unused = [index for index in rows if index in window.free and all(index not in t.free for t in loads)]
    if others or not loads or not unused:
        return None
    return unused[-1] if context.pays(expr.at_most(2, unused[-1].extent)) else None
