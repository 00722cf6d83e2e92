"""Marks as volatile the loads by which a program may poll another, so that later passes need look for only one kind.

A load with the cache modifier `Cv` always counts. `Cg` only bypasses the SM's L1 cache, and is often just a streaming
hint, so such a load counts only if its buffer may be written while it polls.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.analysis.structure import Structure, remembered
from ...ir.nodes import Op, Value
from ...ir.opcodes import ATOMICS, WRITES, Opcode
from ..shared.aliasing import share_no_buffer
from ..shared.context import Draft, DraftRewriter, replace_ops
from ..shared.facts import Fact


def mark_polls(draft: Draft) -> Draft | None:
    chosen = [
        op for op in draft.indices.having(Opcode.LOAD) if not op.attrs.get("volatile") and _polls(draft, op)
    ]
    for op in chosen:
        draft.context.remark(op.span, "the load may watch another program, so it is volatile")
    return replace_ops(draft, set(chosen), _volatile)


def _polls(draft: Draft, load: Op) -> bool:
    if load.attrs.get("cache") != "cg":
        return load.attrs.get("cache") == "cv"
    may_wait = any(loop.code is Opcode.WHILE for loop in draft.indices.loops_around(load))
    signals = _one_for_each_buffer(draft.indices, WRITES if may_wait else ATOMICS)
    return not draft.context.assume(Fact.APART, share_no_buffer(draft, [load], signals))


@remembered
def _one_for_each_buffer(structure: Structure, codes: frozenset[Opcode]) -> list[Op]:
    return list({structure.roots(op.operands[0]): op for op in structure.having(*codes)}.values())


def _volatile(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
    return rewriter.b.emit(op.code, rewriter.mapped(op.operands), volatile=True)
