"""Marks loops, such as attention's, whose two warp groups should take turns on the tensor cores (ping-pong).

`backend/triton/stagger.py` then moves the barriers, once Triton has placed them.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.analysis.structure import contains
from ...ir.nodes import Op, Value, loop_body
from ...ir.opcodes import LOOPS, WRITES, Opcode
from ...ir.targets import has_warp_group_products
from ..shared.context import Draft, DraftRewriter, replace_ops

_TWO_GROUPS = 8


def stagger_warps(draft: Draft) -> Draft | None:
    indices, context, chosen = draft.indices, draft.context, set()
    for loop in indices.having(Opcode.FOR) if has_warp_group_products(context.arch) else ():
        dots = [op for op in loop_body(loop).ops if op.code is Opcode.DOT]
        if len(dots) < 2 or dots[0].result not in indices.upstream_within(dots[-1].operands[0], loop):
            continue
        if draft.num_warps != _TWO_GROUPS:
            context.decline(loop.span, f"that takes {_TWO_GROUPS} warps")
        elif contains(loop, (*LOOPS, *WRITES, Opcode.BARRIER, Opcode.INLINE_ASM)):
            context.decline(loop.span, "the loop does more than load and compute")
        elif "unroll" in loop.attrs:
            context.decline(loop.span, "the loop is unrolled")
        elif not contains(loop, [Opcode.DESCRIPTOR_LOAD]):
            context.decline(loop.span, "its tiles do not come by TMA")
        else:
            context.remark(loop.span, "one warp group may multiply while the other does the arithmetic")
            chosen.add(loop)
    return replace_ops(draft, chosen, _marked)


def _marked(rewriter: DraftRewriter, loop: Op) -> Sequence[Value]:
    results = rewriter.copy(loop)
    rewriter.b.block.ops[-1].attrs["stagger"] = True
    return results
