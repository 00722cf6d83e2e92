"""Hoists bounds checks into the guard: it asks once that a launch's accesses are in bounds, so no tile needs a test."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.formulas import TRUE, Argument, Formula, Load, Position, Term, indices_of, strides_of
from ...shared.context import Context, Declined
from ...shared.facts import Fact
from ..maps.layouts import Access, accesses_of
from ..raising.bounds import Ranges, of_host, on_host
from ..reindexing import Rewriting


class Views(NamedTuple):
    """The buffers whose accesses are proved to be in bounds at every point of the box.

    The proof is recorded by buffer, so it survives a change of indices. A schedule must mask the lanes that it puts
    outside the box, and must keep a load's own mask.
    """

    unmasked: frozenset[str]
    """The buffers for which this holds of writes, and of loads with no mask of their own."""
    masked: frozenset[str]

    def hold(self, access: Access) -> bool:
        if isinstance(access, Load) and access.indirect:
            return False
        return access.pointer.name in (self.masked if _is_masked(access) else self.unmasked)


def require_views(context: Context, formulas: Sequence[Formula]) -> Views:
    """Declines a launch in which a strided view leaves its buffer, so that the kernel's own tiles report the fault."""
    groups: defaultdict[tuple[str, bool], list[Polynomial]] = defaultdict(list)
    for access in accesses_of(formulas):
        if not (isinstance(access, Load) and access.indirect):
            groups[access.pointer.name, _is_masked(access)].append(access.offset)
    held = []
    for (name, is_masked), offsets in groups.items():
        is_exact = not is_masked and all(map(strides_of, offsets))
        conditions = [_stays_within(context, name, offset) for offset in dict.fromkeys(offsets)]
        if context.assume(Fact.RANGE if is_exact else Fact.INCIDENTAL, *conditions):
            held.append((name, is_masked))
        elif is_exact:
            raise Declined(f"it may reach outside `{name}`")
    return Views(*(frozenset(name for name, kind in held if kind == wanted) for wanted in (False, True)))


def _is_masked(access: Access) -> bool:
    return isinstance(access, Load) and access.mask is not TRUE


def _on_host(term: Term) -> Term:
    """Treats an i32 argument as a host value, so that a quotient or a remainder by it has bounds."""
    if isinstance(term, Argument) and term.dtype is DType.I32:
        return Position(DType.I32, of_host(expr.arg(term.param.name)))
    return term


def _stays_within(context: Context, name: str, offset: Polynomial) -> Expr:
    ranges = Ranges(context)
    term = Rewriting(change=_on_host).term(Position(DType.I32, offset))
    assert isinstance(term, Position)
    try:
        for index in sorted(indices_of(offset), key=repr):
            ranges.extents[index] = of_host(index.extent)
            ranges.demand_positive(ranges.extents[index])
        if (bounds := ranges.bounds(term.polynomial)) is None:
            return 0
        low, high = map(on_host, bounds)
        from_start = ranges.is_never_negative(bounds[0]) or expr.at_most(expr.sub(0, expr.before(name)), low)
        return expr.all_of(*ranges.conditions(), from_start, expr.apply("<", high, expr.extent(name)))
    except Declined:
        return 0
