"""Store-to-load forwarding: a load of what was just stored reuses the value, as in a chain of fused kernels.

store(p, v, mask);  x = load(p, mask, fill)      store(p, v, mask);  x = select(mask, v, fill)
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.analysis.dependence import describe, is_one_to_one
from ...ir.nodes import Op, Value
from ...ir.opcodes import WRITES, Opcode
from ..shared.context import Declined, Draft, DraftRewriter, replace_ops
from ..shared.facts import Fact
from ..shared.revisits import Revisit, covers, revisits, undisturbed


def forward_stores(draft: Draft) -> Draft | None:
    stored: dict[Op, Value] = {}
    for revisit in revisits(draft):
        if (load := revisit.access).code is Opcode.LOAD:
            with draft.attempt(load.span):
                _require_same_values(draft, revisit)
                draft.context.remark(load.span, "the value that was just stored is not loaded again")
                stored[load] = revisit.store.operands[1]

    def forwarded(rewriter: DraftRewriter, load: Op) -> Sequence[Value]:
        _, mask, fill = rewriter.mapped(load.operands)
        return [rewriter.b.select(mask, rewriter[stored[load]], fill)]

    return replace_ops(draft, stored, forwarded)


def _require_same_values(draft: Draft, revisit: Revisit) -> None:
    indices, store = draft.indices, revisit.store
    if not covers(indices, store, revisit.access):
        raise Declined("it may load lanes that were not stored")
    has_lanes = store.operands[0].type.size > 1
    if has_lanes and not draft.context.assume(Fact.APART, is_one_to_one(indices, describe(indices, store))):
        raise Declined("two lanes may have stored to one element")
    if not draft.context.assume(Fact.APART, undisturbed(draft, revisit, by=WRITES)):
        raise Declined("what was stored may have been overwritten")
