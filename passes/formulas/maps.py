"""Schedules the formulas that have no product. Those that share their sums' indices run together, and read once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from ...ir.analysis.polynomial import Polynomial
from ...ir.analysis.structure import largest_tile
from ...ir.dtypes import DType
from ...ir.formulas import Apply, Formula, Index, Load, Reduce, Term, indices_of, walk
from ...ir.opcodes import LOOPS, Combine, Opcode
from ..shared import cost_model, map_costs
from ..shared.context import Declined, Draft
from ..shared.facts import Fact
from .layouts import by_stride, stride
from .ranges import schedule_points
from .reindexing import Rewriting, flattened, from_host, with_plain_digits
from .scopes import Window
from .sums import schedule_sums
from .sweeps import sums_in


def schedule_maps(draft: Draft, formulas: Sequence[Formula], beside_products: bool) -> list[Draft]:
    """With `beside_products` the kernel's own tiles are given up anyway, so any schedule will do."""
    context = draft.context
    # A package would pay for the other passes' variants as well, if small launches were left to them.
    may_be_small = beside_products or context.is_thrifty or bool(draft.indices.having(*LOOPS))
    is_large = map_costs.has_work_to_reshape(draft.programs, largest_tile(draft.indices.ops))
    if not may_be_small and not context.pays(is_large, Fact.LARGE):
        raise Declined("the launch is too small to gain by other tiles")
    pending = [_over_its_sums(formula) for formula in with_plain_digits(context, formulas)]
    boxes = {index for formula in pending for index in formula.box}
    pending = Rewriting(change=_widened).formulas(pending)
    pending = Rewriting(change=_Windows(lambda term: _slides(term, boxes))).formulas(pending)
    for formula in pending:
        if any(not indices_of(write.offset).issuperset(formula.box) for write in formula.writes):
            raise Declined("a write does not move with all of its indices")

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
            pending = [Rewriting(change=_Windows(lambda term: True)).formula(first), *others]
        elif sums:
            made, left = schedule_sums(draft, group, kept, summed)
            steps, pending = steps + made, left + [each for each in others if each not in group]
        else:
            writes = tuple(write for formula in group for write in formula.writes)
            whole = Formula(first.box, writes, {t: s for formula in group for t, s in formula.spans.items()})
            steps.append(
                schedule_points(draft, whole, may_be_small=may_be_small, may_decline=not beside_products)
            )
            pending = [each for each in others if each not in group]
    cost_model.require_steps(draft, len(steps) - 1)
    return steps


def _fits(formula: Formula, kept: Sequence[Index], summed: Sequence[Index]) -> bool:
    """Whether a program that sweeps those indices can work it out."""
    has_box = set(formula.box) in ({*kept}, {*kept, *summed})
    return has_box and all({*t.over} == {*summed} and t.free.issubset(kept) for t in sums_in(formula.terms))


def _over_its_sums(formula: Formula) -> Formula:
    """Where the box walks by its digits what a sum walks as one range, as a group norm does: by that range."""
    for term in sums_in(formula.terms):
        digits = [index for index in formula.box if index not in term.free]
        if len(term.over) == 1 and len(digits) > 1 and term.over[0] not in digits:
            (whole,), offset = term.over, formula.writes[0].offset
            if math.prod(map(from_host, (i.extent for i in digits)), start=Polynomial.of(1)) == from_host(
                whole.extent
            ):
                return flattened([formula], by_stride(digits, offset), whole)[0][0]
    return formula


def _widened(term: Term) -> Term:
    if not (isinstance(term, Reduce) and term.kind is Combine.ADD and term.dtype.is_half):
        return term
    wide = Reduce(DType.F32, term.kind, term.over, Apply(DType.F32, Opcode.CAST, (term.body,)))
    return Apply(term.dtype, Opcode.CAST, (wide,))


def _slides(term: Reduce, boxes: set[Index]) -> bool:
    """Whether it is a window: it is short, or it has a short side along which neighbouring points overlap."""
    if not boxes.isdisjoint(term.over):
        return False
    sides = {index: index.extent for index in term.over if isinstance(index.extent, int)}
    short = [index for index, side in sides.items() if side <= map_costs.LONGEST_WINDOW_SIDE]
    if len(short) == len(term.over) and math.prod(sides.values()) <= map_costs.LONGEST_WINDOW_SIDE:
        return True
    offsets = [load.offset for load in walk([term.body]) if isinstance(load, Load)]
    steps = [
        stride(each, i) for each in offsets if any(stride(each, tap) for tap in short) for i in term.free
    ]
    return any(step and abs(step) <= map_costs.SHORT_STRIDE for step in steps)


class _Windows:
    """Makes a `Window` of each chosen reduction."""

    def __init__(self, is_chosen: Callable[[Reduce], bool]) -> None:
        self.is_chosen, self.numbers = is_chosen, itertools.count()

    def __call__(self, term: Term) -> Term:
        if type(term) is not Reduce or not self.is_chosen(term):
            return term
        loads = [each for each in walk([term.body]) if isinstance(each, Load)]
        lead = max(loads, key=lambda load: len(load.free), default=None)
        order = by_stride(term.over, lead.offset) if lead else term.over
        # Short sides go innermost, where they can be written out.
        order = sorted(order, key=lambda index: isinstance(index.extent, int))
        own = {index: Index(f"{index.name}'{next(self.numbers)}", index.extent) for index in order}
        body = Rewriting({old: Polynomial.of(new) for old, new in own.items()}).term(term.body)
        return Window(term.dtype, term.kind, tuple(own.values()), body)
