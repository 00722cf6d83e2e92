"""If-conversion: turns a small `if` with no side effects into selects, which the analyses can see through."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ..shared import cost_model
from ..shared.context import Draft, DraftRewriter, replace_ops

_MAX_OPS = 24


def select_branches(draft: Draft) -> Draft | None:
    chosen = {
        op for op in draft.indices.having(Opcode.IF) if _can_run_both(op) and not _saves_work(draft, op)
    }
    return replace_ops(draft, chosen, _selected)


def _saves_work(draft: Draft, branch: Op) -> bool:
    """Whether the branch skips costly arithmetic in a `dot` loop, as attention skips its mask.

    No analysis reads such a tile.
    """
    loops = draft.indices.loops_around(branch)
    floats = [value for value in branch.results if value.type.is_number and value.dtype.is_float]
    return any(
        cost_model.is_worth_a_branch(draft, tile, loop) for tile in floats if tile.shape for loop in loops[:1]
    )


def _can_run_both(branch: Op) -> bool:
    for count, op in enumerate(branch.walk()):
        computes = op.code is Opcode.IF or (op.is_pure and not op.can_fault)
        if (
            count > _MAX_OPS
            or not computes
            or op.code in (Opcode.DOT, Opcode.REDUCE, Opcode.FOLD, Opcode.SCAN)
        ):
            return False
    return True


def _selected(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
    rewriter.context.remark(op.span, "both branches are computed, and a select chooses")
    then, otherwise = (rewriter.inline(region) for region in op.regions)
    rewriter.b.span = op.span
    return [rewriter.b.select(rewriter[op.operands[0]], a, b) for a, b in zip(then, otherwise, strict=True)]
