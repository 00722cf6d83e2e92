"""The gradient of a load that picks one element of each row, such as that of a label's score.

It joins the gradient of the whole row, as a comparison of each column with the pick, and so needs no second pass.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ....ir.analysis.polynomial import Polynomial
from ....ir.expr import Expr
from ....ir.formulas import Index, Load, Opaque, Position, Term, indices_of, opaque_terms, strides_of
from ....ir.opcodes import Opcode
from ...formulas.maps.parts import whole_load
from ...formulas.raising.bounds import polynomial_of
from ...formulas.reindexing import from_host, volume
from .terms import ON_TERMS, all_of, only_where


def with_picks_in_rows(
    adjoints: Mapping[Load, Term], fills_gradient: Callable[[Expr], bool]
) -> tuple[dict[Load, Term], list[Load]]:
    """The same adjoints, and the loads among them that are left only with picks from outside their own rows.

    `fills_gradient` tells whether that many elements are the whole of a gradient that is to be overwritten.
    """
    result, strays = dict(adjoints), []
    for each, adjoint in adjoints.items():
        offset = sum(map(polynomial_of, each.indirect), each.offset)
        picks = opaque_terms(offset)
        start = offset.without(map(Opaque, picks))
        if not each.indirect or len(picks) != 1 or offset - start != Polynomial.of(Opaque(picks[0])):
            continue
        (pick,) = picks
        if not pick.dtype.is_signed or each.free != indices_of(start) or not strides_of(start):
            continue
        if found := _row_read(result, start) or _row_between(each, start, fills_gradient):
            row, column = found
            here, end = (Position(pick.dtype, at) for at in (Polynomial.of(column), from_host(column.extent)))
            share = only_where(all_of([each.mask, ON_TERMS.apply(Opcode.EQ, here, pick)]), adjoint)
            result[row] = ON_TERMS.apply(Opcode.ADD, result[row], share) if row in result else share
            before, after = (
                ON_TERMS.apply(Opcode.LT, pick, ON_TERMS.const(0, pick.dtype)),
                ON_TERMS.apply(Opcode.GE, pick, end),
            )
            mask = all_of([each.mask, ON_TERMS.apply(Opcode.OR, before, after)])
            strays.append(
                stray := Load(each.dtype, each.pointer, each.offset, mask, each.fill, each.indirect)
            )
            result[stray] = result.pop(each)
    return result, strays


def _row_read(adjoints: Mapping[Load, Term], start: Polynomial) -> tuple[Load, Index] | None:
    for row in adjoints:
        for column in indices_of(row.offset) - indices_of(start):
            if row.is_plain and row.offset - start == Polynomial.of(column):
                return row, column
    return None


def _row_between(
    picking: Load, start: Polynomial, fills_gradient: Callable[[Expr], bool]
) -> tuple[Load, Index] | None:
    """A row for a kernel that reads no whole one. It is assumed to reach to the start of the next row."""
    strides = strides_of(start)
    if not strides or len(strides.steps) != 1 or strides.start != 0 or 1 in strides.steps.values():
        return None
    column = Index("column", *strides.steps.values())
    if not fills_gradient(volume([*picking.free, column])):  # The last row of a strided view is shorter.
        return None
    return whole_load(picking.pointer, start + Polynomial.of(column)), column
