"""Hoists bounds checks into the guard, so that native code need not test each chunk of an access."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import expr
from ...ir.analysis.indices import Bounds, Indices, Limit
from ...ir.analysis.polynomial import Lane, Polynomial
from ...ir.analysis.structure import mask_of
from ...ir.expr import Expr
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ..shared.context import Draft, DraftRewriter, replace_ops
from ..shared.facts import Fact

_VIEWS = (Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.TRANSPOSE)


def prove_accesses(draft: Draft) -> Draft | None:
    if draft.is_scheduled:
        return None  # A schedule has already proved its own accesses.
    proved = [
        op
        for op in draft.indices.having(Opcode.LOAD, Opcode.STORE)
        if draft.context.assume(Fact.SLIGHT, _stays_inside(draft.indices, op))
    ]
    for op in proved:
        draft.context.remark(op.span, "the access stays within its buffer, so no tile is tested")
    return replace_ops(draft, set(proved), _inside)


def _inside(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
    return rewriter.b.emit(op.code, rewriter.mapped(op.operands), **op.attrs, inside=True)


def _stays_inside(indices: Indices, op: Op) -> Expr:
    pointer, mask = op.operands[0], mask_of(op)
    assert mask
    # The polynomial is the true offset only if none of the addends wraps.
    given, root = [], pointer
    while step := root.made_by(Opcode.ADDPTR, *_VIEWS):
        root = step.operands[0]
        if step.code is Opcode.ADDPTR:
            if (bounds := indices.bounds(step.operands[1])) is None:
                return 0
            given.append(bounds.given)
    if root not in indices.function.params or indices.base(pointer) is not root:
        return 0
    limits = indices.limits(mask)
    if mask.constant is not True and not limits:
        return 0  # The fact would hold only at some sizes, and each answer costs a compile.
    rest, parts = indices.of(pointer), []
    for limit in limits:
        if clipped := _clipped(indices, rest, limit):
            rest, part = clipped
            parts.append(part)
    if (others := indices.range_of(rest)) is None:
        return 0
    lows, highs, conditions = zip(*parts, others, strict=True)
    from_start = expr.at_most(expr.sub(0, expr.before(root.name)), expr.add(*lows))
    return expr.all_of(
        *given, *conditions, from_start, expr.apply("<", expr.add(*highs), expr.extent(root.name))
    )


def _clipped(indices: Indices, offset: Polynomial, limit: Limit) -> tuple[Polynomial, Bounds] | None:
    """The offset less a multiple of the masked index, and the range of that multiple where the mask holds."""
    index, bounds, ceiling = limit.position, indices.bounds(limit.value), limit.ceiling
    atoms = sorted(index.atoms, key=lambda atom: (not isinstance(atom, Lane), repr(atom)))
    unit = next((atom for atom in atoms if index.coefficient(atom).constant == 1), None)
    if unit is None or bounds is None or ceiling is None:
        return None
    scale = offset.coefficient(unit)
    if (stride := scale.on_host()) is None:
        return None
    last = expr.apply("min", bounds.high, expr.sub(ceiling, 1))
    given = expr.all_of(bounds.given, expr.at_most(0, stride))
    return offset - index * scale, Bounds(expr.mul(stride, bounds.low), expr.mul(stride, last), given)
