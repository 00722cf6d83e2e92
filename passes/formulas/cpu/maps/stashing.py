"""Finds a costly term that a row needs twice, such as a softmax's `exp`, so that it is computed only once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .....ir.formulas import TRUE, Apply, Const, Formula, Index, Load, Reduce, Term, Write
from .....ir.opcodes import Opcode
from ....shared import cpu_map_costs as costs
from ...maps.sweeps import sums_in


class Stash(NamedTuple):
    """A term that its sum stores in the output buffer, where the write that needs it again reads it back."""

    term: Term
    owner: Reduce
    write: Write

    @property
    def load(self) -> Load:
        return Load(self.term.dtype, self.write.pointer, self.write.offset, TRUE, Const(self.term.dtype, 0.0))


def outside_sums(*roots: Term) -> Iterator[Term]:
    """The terms and their subterms, outermost first, without looking inside any sum."""
    terms = list(seen := dict.fromkeys(roots))
    for term in terms:
        yield term
        parts = dict.fromkeys(() if isinstance(term, Reduce) else (p for p in term.parts if p not in seen))
        seen |= parts
        terms += parts


def ops_along(indices: Sequence[Index], *roots: Term) -> list[Opcode]:
    """The ops that a loop over those indices runs in each iteration."""
    return [t.code for t in outside_sums(*roots) if isinstance(t, Apply) and not t.free.isdisjoint(indices)]


def stash_for(formulas: Sequence[Formula], kept: Sequence[Index]) -> Stash | None:
    """A term that is worth stashing, or None. The caller must check that the write's buffer overlaps no loaded one."""
    found = (
        Stash(term, owner, write)
        for formula in formulas
        for write in formula.writes
        for owner in sums_in([write.value])
        if write.combine is None and {*kept, *owner.over} == {*formula.box}
        for term in outside_sums(owner.body)
        if term.dtype is write.value.dtype and term.dtype.is_float
        if not costs.COSTLY.isdisjoint(ops_along(owner.over, term)) and term in outside_sums(write.value)
    )
    return next(found, None)
