"""Hides a reshape that feeds a `dot`.

Triton would reshape the operand's shared memory instead, and aborts on short rows.
"""

from __future__ import annotations

from ...ir.opcodes import Opcode
from ..shared.context import Draft
from .mending import Hiding, mended


def hide_reshapes(draft: Draft) -> Draft | None:
    reshapes = set()
    for dot in (op for op in draft.function.walk() if op.code is Opcode.DOT):
        for operand in dot.operands[:2]:
            while view := operand.made_by(Opcode.TRANSPOSE, Opcode.RESHAPE):
                operand = view.operands[0]
                if view.code is Opcode.RESHAPE and operand.shape[-1] != view.result.shape[-1]:
                    reshapes.add(view)
    return mended(
        draft, reshapes, Hiding(reshapes), "this reshape of a `dot`'s operand is hidden from Triton"
    )
