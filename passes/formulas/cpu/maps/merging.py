"""Loop collapsing: merges neighbouring indices into one, where nothing uses them separately."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise

from .....ir.formulas import Formula, Index, Load, Reduce, indices_of
from ....shared.context import Context
from ...maps.layouts import accesses_of, made_dense
from ...reindexing import flattened


def merged(
    context: Context, formulas: Sequence[Formula], order: Sequence[Index], among: Collection[Index]
) -> tuple[list[Formula], list[Index]]:
    """Merges the last index of `order` with earlier ones in `among`, while every access is dense in both."""
    formulas, order = list(formulas), list(order)
    for pair in pairwise(reversed(order)):
        if not all(index in among for index in pair) or not _are_only_addresses(formulas, order[-2:]):
            break
        if not (dense := made_dense(context, formulas, order[-2:])):
            break
        formulas, joined = flattened(dense, order[-2:])
        order[-2:] = [joined]
    return formulas, order


def _are_only_addresses(formulas: Sequence[Formula], pair: Sequence[Index]) -> bool:
    """Whether the two are only used together, and only in offsets."""
    if any(len(indices_of(each.offset).intersection(pair)) == 1 for each in accesses_of(formulas)):
        return False
    others = (t for each in formulas for t in each.terms if not isinstance(t, Load | Reduce))
    own = (term.free.difference(*(part.free for part in term.parts)) for term in others)
    return all(free.isdisjoint(pair) for free in own)
