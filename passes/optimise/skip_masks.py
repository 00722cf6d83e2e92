"""Applies a product's mask only in the loop iterations in which it is partly false, as on causal attention's diagonal.

That gains what splitting the loop by hand would. A branch keeps it one loop, with one pipeline to fill.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.analysis.indices import Indices, varies_by_lane
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ..shared import cost_model
from ..shared.context import Draft, DraftRewriter, replace_ops
from ..shared.lanes import at_first_lane, functions_of_lanes

_STRETCHES = (Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.TRANSPOSE)
_OPPOSITES = {Opcode.LT: Opcode.GE, Opcode.LE: Opcode.GT, Opcode.GT: Opcode.LE, Opcode.GE: Opcode.LT}
_LONGEST_REACH = 2**20

_Comparison = tuple[Opcode, Value, Value]


def skip_masks(draft: Draft) -> Draft | None:
    indices, chosen = draft.indices, {}
    products = indices.downstream(dot.result for dot in indices.having(Opcode.DOT))
    for op in indices.having(Opcode.SELECT):
        loop, (mask, *sides) = indices.parent.get(op), op.operands
        if (
            loop is None
            or loop.code is not Opcode.FOR
            or not cost_model.is_worth_a_branch(draft, op.result, loop)
        ):
            continue
        # A mask keeps the product, or else gives zero to add to it.
        kept = [side in products for side in sides]
        kept = kept if any(kept) else [side.constant == 0 for side in sides]
        if kept.count(True) != 1 or mask not in functions_of_lanes(indices):
            continue
        if comparisons := _comparisons(indices, mask, kept[0]):
            draft.context.remark(op.span, "the mask is applied only in the turns in which it cuts the tile")
            chosen[op] = sides[kept[1]], comparisons
        else:
            draft.context.decline(op.span, "the mask is more than comparisons of indices")

    def branched(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
        b, (whole, comparisons) = rewriter.b, chosen[op]
        is_whole = b.all_of(*(_in_every_lane(rewriter, *each) for each in comparisons))
        return b.if_(is_whole, lambda: [rewriter[whole]], lambda: rewriter.copy(op))

    return replace_ops(draft, chosen, branched)


def _comparisons(indices: Indices, mask: Value, holds: bool) -> list[_Comparison] | None:
    """Comparisons which, if they are all true in a lane, prove that the mask equals `holds` there."""
    op = mask.op
    if op is None or not mask.shape:
        return None
    if op.code in (*_STRETCHES, Opcode.NOT):
        return _comparisons(indices, op.operands[0], holds != (op.code is Opcode.NOT))
    if op.code is (Opcode.AND if holds else Opcode.OR):
        left, right = (_comparisons(indices, part, holds) for part in op.operands)
        return left and right and left + right
    if op.code in _OPPOSITES and all(_reach(indices, side) for side in op.operands):
        return [(op.code if holds else _OPPOSITES[op.code], op.operands[0], op.operands[1])]
    return None


def _reach(indices: Indices, tile: Value) -> tuple[int, int] | None:
    """How far below and above the tile's first lane its other lanes go, ignoring wrapping."""
    if not tile.type.is_int or not tile.dtype.is_signed or tile.dtype.bits < 32:
        return None
    index = indices.of(tile)
    steps = [(index.coefficient(lane).constant, lane.size) for lane in index.lanes]
    spans = [step * (size - 1) for step, size in steps if step is not None]
    if (
        len(spans) < len(steps)
        or varies_by_lane(index.without(index.lanes))
        or sum(map(abs, spans)) > _LONGEST_REACH
    ):
        return None
    return sum(min(0, span) for span in spans), sum(max(0, span) for span in spans)


def _in_every_lane(rewriter: DraftRewriter, code: Opcode, left: Value, right: Value) -> Value:
    b = rewriter.b
    (left_low, left_high), (right_low, right_high) = (
        [b.add(at_first_lane(rewriter, side), span) for span in _reach(rewriter.indices, side) or ()]
        for side in (left, right)
    )
    worst = (left_high, right_low) if code in (Opcode.LT, Opcode.LE) else (left_low, right_high)
    do_not_wrap = b.apply(Opcode.LE, left_low, left_high), b.apply(Opcode.LE, right_low, right_high)
    return b.all_of(b.apply(code, *worst), *do_not_wrap)
