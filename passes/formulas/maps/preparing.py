"""Puts formulas with no product in the form that their schedules read, for any device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.dtypes import DType
from ....ir.formulas import Apply, Formula, Index, Load, Reduce, Term, indices_of, walk
from ....ir.opcodes import Combine, Opcode
from ...shared import map_costs
from ...shared.context import Context, Declined
from ...shared.facts import Fact
from ..reindexing import Rewriting, volume, with_plain_digits
from .layouts import by_stride, stride
from .scopes import Window
from .sweeps import sums_in


def prepared(context: Context, formulas: Sequence[Formula]) -> list[Formula]:
    _require_shallow_nests(formulas)
    joined = Rewriting(change=partial(_with_its_tail, context)).formulas(formulas)
    made = Rewriting(change=partial(_widened, context)).formulas(with_plain_digits(context, joined))
    for formula in made:
        if any(not indices_of(write.offset).issuperset(formula.box) for write in formula.writes):
            raise Declined("a write does not move with all of its indices")
    return made


def _require_shallow_nests(formulas: Sequence[Formula]) -> None:
    """Declines deeply nested short sums.

    Each is unrolled within those around it, which is exponential in the stages of a sort.
    """
    copies: dict[Term, int] = {}
    for term in walk(term for formula in formulas for term in formula.terms):
        if isinstance(term, Reduce):
            sides = (i.extent for i in term.over)
            taps = math.prod(side for side in sides if isinstance(side, int) and side <= map_costs.MOST_TAPS)
            inner = sum(copies.get(t, 0) for t in walk([term.body]) if not t.free.isdisjoint(term.over))
            copies[term] = min(taps, map_costs.MOST_TAPS) * (1 + inner)
            if copies[term] > map_costs.MOST_NESTED_TAPS:
                raise Declined("its reductions lie too deep within one another")


def _with_its_tail(context: Context, term: Term) -> Term:
    """Joins a sum with a second one that continues where it ends, as a peeled last iteration does."""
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


def _widened(context: Context, term: Term) -> Term:
    """Does a sum of 16-bit floats in f32.

    On a CPU it does a maximum so too, which would otherwise convert at every step.
    """
    if not (
        isinstance(term, Reduce) and term.dtype.is_half and (term.kind is Combine.ADD or context.processor)
    ):
        return term
    wide = Reduce(DType.F32, term.kind, term.over, Apply(DType.F32, Opcode.CAST, (term.body,)))
    return Apply(term.dtype, Opcode.CAST, (wide,))


def taps_of(term: Reduce) -> float:
    """The number of addends (taps) of a reduction, or infinity if that is not a constant."""
    return count if isinstance(count := volume(term.over), int) else math.inf


def may_be_window(term: Reduce, boxes: set[Index]) -> bool:
    """Whether the reduction is tiny, or has a short side along which neighbouring points read nearby data."""
    if not boxes.isdisjoint(term.over):
        return False
    short = [i for i in term.over if isinstance(i.extent, int) and i.extent <= map_costs.LONGEST_WINDOW_SIDE]
    offsets = [load.offset for load in walk([term.body]) if isinstance(load, Load)]
    steps = [
        stride(each, i) for each in offsets if any(stride(each, tap) for tap in short) for i in term.free
    ]
    is_near = any(step and abs(step) <= map_costs.SHORT_STRIDE for step in steps)
    return is_near or taps_of(term) <= map_costs.SHORT_STRIDE


class Windows:
    """Makes a `Window` of each chosen reduction."""

    def __init__(self, is_chosen: Callable[[Reduce], bool]) -> None:
        self.is_chosen, self.numbers = is_chosen, itertools.count()

    def __call__(self, term: Term) -> Term:
        if type(term) is not Reduce or not self.is_chosen(term):
            return term
        loads = [each for each in walk([term.body]) if isinstance(each, Load)]
        lead = max(loads, key=lambda load: len(load.free), default=None)
        order = by_stride(term.over, lead.offset) if lead else term.over
        # Short sides go innermost, where they can be unrolled.
        order = sorted(order, key=lambda index: isinstance(index.extent, int))
        own = {index: Index(f"{index.name}'{next(self.numbers)}", index.extent) for index in order}
        body = Rewriting({old: Polynomial.of(new) for old, new in own.items()}).term(term.body)
        return Window(term.dtype, term.kind, tuple(own.values()), body)
