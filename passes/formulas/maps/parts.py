"""Passes sums from one step to the next through scratch memory: whole, or as each program's partial sum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....ir.analysis.polynomial import Polynomial
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.formulas import TRUE, Const, Formula, Index, Load, Reduce, Term, Write
from ....ir.nodes import Value
from ....ir.plans import Scratch
from ....ir.types import pointer_to
from ...shared.context import Context
from ..reindexing import Rewriting, replacing, require_range, row_major, volume
from .sweeps import first_of, sums_in


class Parts(NamedTuple):
    saving: Formula
    """The formula that stores the partial sums, for the sums that depend on no other."""
    free: list[Formula]
    """The maps that depend on no sum, and so run in the same step as `saving`."""
    adding: list[Formula]
    """The formulas of the second step, which sum over `part`."""
    part: Index
    left: list[Formula]
    """The formulas that are left to run after both steps."""


def in_parts(
    context: Context,
    formulas: Sequence[Formula],
    kept: Sequence[Index],
    within: Sequence[Index],
    *,
    parts_last: bool,
) -> Parts:
    """Splits each sum into a partial sum for each point of `within`.

    With `parts_last`, one sum's parts are contiguous.
    """

    def offset(*parts: Index) -> Polynomial:
        return row_major([*kept, *parts] if parts_last else [*parts, *kept])

    ready = first_of(sums_in(term for formula in formulas for term in formula.terms))
    part = Index("part", volume(within))
    require_range(context, size := volume([*kept, part]))
    buffers = {term: scratch_buffer(context, "partial_sums", term.dtype, size) for term in ready}
    spans = {term: span for formula in formulas for term, span in formula.spans.items()}
    saving = tuple(
        Write(buffer, offset(*within), term, None, spans.get(term)) for term, buffer in buffers.items()
    )
    free = [each for each in formulas if len(each.box) > len(kept) and not sums_in(each.terms)]

    totals: dict[Term, Term] = {
        term: Reduce(term.dtype, term.kind, (part,), whole_load(buffer, offset(part)))
        for term, buffer in buffers.items()
    }
    rest = [each for each in formulas if each not in free]
    results = [
        each for each in rest if len(each.box) == len(kept) and totals.keys() >= set(sums_in(each.terms))
    ]
    later = [each for each in rest if each not in results]
    needed = [term for term in ready if any(term in each.terms for each in later)]
    storing, left = saved(context, needed, kept, later)
    adding = Rewriting(change=replacing(totals)).formulas([*results, storing])
    return Parts(Formula(tuple(kept), saving, spans), free, adding, part, left)


def saved(
    context: Context, sums: Sequence[Reduce], kept: Sequence[Index], readers: Sequence[Formula]
) -> tuple[Formula, list[Formula]]:
    """A formula that stores those sums, and the readers with loads in their place."""
    stored: dict[Term, Load] = {
        term: whole_load(scratch_buffer(context, "sums", term.dtype, volume(kept)), row_major(kept))
        for term in sums
    }
    spans = {term: span for formula in readers for term, span in formula.spans.items()}
    writes = tuple(Write(to.pointer, to.offset, term, None, spans.get(term)) for term, to in stored.items())
    return Formula(tuple(kept), writes, spans), Rewriting(change=replacing(stored)).formulas(readers)


def scratch_buffer(context: Context, stem: str, dtype: DType, elements: Expr) -> Value:
    context.scratch.append(Scratch(name := context.fresh_name(stem), str(dtype), elements))
    return Value(pointer_to(dtype), name=name)


def whole_load(buffer: Value, offset: Polynomial) -> Load:
    zero = Const(buffer.dtype, 0.0 if buffer.dtype.is_float else 0)
    return Load(buffer.dtype, buffer, offset, TRUE, zero)
