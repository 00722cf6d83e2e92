"""Finds the sums whose out-of-range lanes already hold a neutral value, and so need no select."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ....ir.formulas import TRUE, Apply, Const, Formula, Index, Load, Reduce, Term, walk
from ....ir.opcodes import Combine, Opcode
from ..reindexing import Rewriting, replacing

_KEEP_ZERO = (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.CAST, Opcode.ABS, Opcode.NEG)


def filled_for_maxima(formulas: Sequence[Formula], sums: Sequence[Reduce]) -> list[Formula]:
    """Gives a fill of minus infinity to loads that feed a maximum.

    Any fill is allowed where only the box's edge masks the load.
    """
    loads = (_float_load(term.body) for term in sums if term.kind is Combine.MAX)
    lowest: dict[Term, Term] = {
        load: replace(load, fill=Const(load.dtype, -math.inf)) for load in loads if load and load.mask is TRUE
    }
    return Rewriting(change=replacing(lowest)).formulas(formulas)


def ignores_padding(term: Reduce, index: Index) -> bool:
    match term.kind, term.body:
        case Combine.MAX, body:
            load = _float_load(body)
            return load is not None and _fills(load, index, -math.inf)
        # If the maximum is NaN or minus infinity, these lanes give NaN, but so do the lanes inside the box.
        case Combine.ADD, Apply(
            code=Opcode.EXP, operands=(Apply(code=Opcode.SUB, operands=(x, Reduce() as top)),)
        ):
            return top.kind is Combine.MAX and top.body is x and ignores_padding(top, index)
    return term.kind is Combine.ADD and _is_zero_past(index, term.body)


def _float_load(term: Term) -> Load | None:
    """The float load that the term is, or is a cast of. Otherwise None."""
    source = (
        term.operands[0] if isinstance(term, Apply) and term.code is Opcode.CAST and not term.attrs else term
    )
    return source if isinstance(source, Load) and source.dtype.is_float and term.dtype.is_float else None


def _fills(load: Load, index: Index, value: float) -> bool:
    return index in load.free and isinstance(load.fill, Const) and load.fill.value == value


def _is_zero_past(index: Index, body: Term) -> bool:
    zero: set[Term] = set()
    for term in walk([body]):
        keeps_zero = isinstance(term, Apply) and term.code in _KEEP_ZERO and zero.issuperset(term.operands)
        if keeps_zero or (isinstance(term, Load) and _fills(term, index, 0)):
            zero.add(term)
    return body in zero
