"""Schedules the formulas that have no product. Those that share their sums' indices run together, and read once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.analysis.structure import largest_tile
from ....ir.dtypes import DType
from ....ir.formulas import Apply, Formula, Index, Load, Reduce, Term, indices_of, walk
from ....ir.opcodes import LOOPS, Combine, Opcode
from ...shared import cost_model, map_costs
from ...shared.context import Context, Declined, Draft
from ...shared.facts import Fact
from ..reindexing import Rewriting, flattened, from_host, volume, with_plain_digits
from .layouts import by_stride, stride
from .points import schedule_points
from .scopes import Window
from .sums import schedule_sums
from .sweeps import sums_in


def schedule_maps(draft: Draft, formulas: Sequence[Formula], beside_products: bool) -> list[Draft]:
    """With `beside_products` the kernel's own tiles are given up anyway, so any schedule will do."""
    context, tile = draft.context, largest_tile(draft.indices.ops)
    may_be_small = beside_products or bool(draft.indices.having(*LOOPS))
    if (
        context.is_thrifty
    ):  # A package would pay for the other passes' variants too, if it left small launches to them.
        may_be_small |= tile < cost_model.FULL_BLOCK
    elif not may_be_small and not context.pays(
        map_costs.has_work_to_reshape(draft.programs, tile), Fact.LARGE
    ):
        raise Declined("the launch is too small to gain by other tiles")
    pending = Rewriting(change=partial(_with_its_tail, context)).formulas(formulas)
    pending = [_over_its_sums(formula) for formula in with_plain_digits(context, pending)]
    boxes = {index for formula in pending for index in formula.box}
    pending = Rewriting(change=_widened).formulas(pending)
    pending = Rewriting(change=_Windows(lambda term: _is_window(draft, term, boxes))).formulas(pending)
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
            made, left = schedule_sums(draft, group, kept, summed, may_decline=not beside_products)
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


def _with_its_tail(context: Context, term: Term) -> Term:
    """A sum, and one that goes on from where it ends as a peeled last step does, are one sum."""
    match term:
        case Apply(operands=(Reduce(over=(index,)) as head, Reduce(over=(later,)) as tail)):
            if not (term.code.value == head.kind.value == tail.kind.value) or index == later:
                return term
        case _:
            return term
    ours, theirs = (
        next((t.offset for t in walk([each]) if isinstance(t, Load) and stride(t.offset, own) == 1), None)
        for each, own in ((head, index), (tail, later))
    )
    if ours is None or theirs is None or later in head.free or index in tail.free or sums_in([head.body]):
        return term
    shift = theirs.without([later]) - ours.without([index])
    start = shift.on_host()
    if start is None or Rewriting({index: Polynomial.of(later) + shift}).term(head.body) is not tail.body:
        return term
    whole = Index(f"{index.name}+{later.name}", expr.add(start, later.extent))
    if not context.assume(
        Fact.RANGE, expr.equal(start, index.extent), expr.at_most(whole.extent, DType.I32.max)
    ):
        return term
    return Rewriting({index: Polynomial.of(whole)}).term(head)


def _widened(term: Term) -> Term:
    if not (isinstance(term, Reduce) and term.kind is Combine.ADD and term.dtype.is_half):
        return term
    wide = Reduce(DType.F32, term.kind, term.over, Apply(DType.F32, Opcode.CAST, (term.body,)))
    return Apply(term.dtype, Opcode.CAST, (wide,))


def _is_window(draft: Draft, term: Reduce, boxes: set[Index]) -> bool:
    """Whether it is tiny, or has a short side along which neighbouring points lie close or overlap."""
    if not boxes.isdisjoint(term.over):
        return False
    sides = {index: index.extent for index in term.over if isinstance(index.extent, int)}
    short = [index for index, side in sides.items() if side <= map_costs.LONGEST_WINDOW_SIDE]
    size = math.prod(sides.values()) if len(sides) == len(term.over) else math.inf
    offsets = [load.offset for load in walk([term.body]) if isinstance(load, Load)]
    steps = [
        stride(each, i) for each in offsets if any(stride(each, tap) for tap in short) for i in term.free
    ]
    if size > map_costs.SHORT_STRIDE and not any(s and abs(s) <= map_costs.SHORT_STRIDE for s in steps):
        return False
    # If the kernel shares a long sum among lanes or programs, there may be too few points for the card.
    is_shared = size > map_costs.MOST_TAPS and draft.indices.having(Opcode.REDUCE, Opcode.ATOMIC)
    return not is_shared or draft.context.pays(
        map_costs.has_many_windows(volume(sorted(term.free, key=repr)))
    )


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
