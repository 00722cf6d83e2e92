"""Gives atomics relaxed ordering, which drops their fences, if the kernel's programs do not communicate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...ir.nodes import Op, Value
from ...ir.opcodes import ATOMICS
from ..shared.aliasing import synchronises
from ..shared.context import Draft, DraftRewriter, replace_ops


def relax_atomics(draft: Draft) -> Draft | None:
    chosen = set()
    for op in draft.indices.having(*ATOMICS):
        if "sem" in op.attrs:
            continue
        if synchronises(draft, op):
            draft.context.decline(op.span, "programs communicate, and may go by its order")
        else:
            draft.context.remark(op.span, "the atomic is relaxed")
            chosen.add(op)
    return replace_ops(draft, chosen, _relaxed)


def _relaxed(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
    return rewriter.copy(replace(op, attrs={"sem": "relaxed"} | op.attrs))
