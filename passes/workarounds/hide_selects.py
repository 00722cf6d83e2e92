"""Hides a `select` of a total in Blackwell's tensor memory.

Triton assumes that its condition is a scalar, and aborts.
"""

from __future__ import annotations

from ...ir.opcodes import Opcode
from ...ir.targets import has_tensor_memory
from ..shared.context import Draft
from .mending import Hiding, mended


def hide_selects(draft: Draft) -> Draft | None:
    if not has_tensor_memory(draft.context.arch):
        return None
    function = draft.function
    totals = {op.result.type for op in function.walk() if op.code is Opcode.DOT}
    selects = {op for op in function.walk() if op.code is Opcode.SELECT and op.result.type in totals}
    return mended(draft, selects, Hiding(selects), "this select of a total is hidden from Triton")
