"""Dead-store elimination: drops a store that is overwritten before anything reads it, as in a fused backward chain.

store(p, a, mask);  store(p, b, mask)            store(p, b, mask)
"""

from __future__ import annotations

from ...ir.opcodes import READS, Opcode
from ..shared.context import Draft, replace_ops
from ..shared.facts import Fact
from ..shared.revisits import covers, revisits, undisturbed


def drop_dead_stores(draft: Draft) -> Draft | None:
    indices, context, dead = draft.indices, draft.context, set()
    for revisit in revisits(draft):
        first, second, _ = revisit
        always_follows = indices.block.get(first) is indices.block.get(second)
        if second.code is not Opcode.STORE or not always_follows or not covers(indices, second, first):
            continue
        if context.assume(Fact.APART, undisturbed(draft, revisit, by=READS)):
            context.remark(first.span, "this store is left out, since it is overwritten unread")
            dead.add(first)
        else:
            context.decline(first.span, "it may be read before it is overwritten")
    return replace_ops(draft, dead, lambda rewriter, store: [])
