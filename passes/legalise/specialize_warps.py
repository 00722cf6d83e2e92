"""Removes `#[warp_specialize]` from the loops of a kernel that Triton could not safely warp-specialise.

Where it stays, the later passes leave the loop and its stores as they are, and the backend does the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...ir.nodes import Op, Value
from ...ir.warp_specialization import obstacle, specialized_loops
from ..shared.context import Draft, DraftRewriter, replace_ops


def specialize_warps(draft: Draft) -> Draft | None:
    context, loops = draft.context, specialized_loops(draft.function)
    if not loops:
        return None
    if not context.has_host:
        reason = "this host launches 4 warps, whatever the kernel needs"
    elif context.options.sanitize:
        reason = "the sanitizer checks each access"
    else:
        reason = obstacle(draft.function, context.arch)
    if not reason:
        context.remark(loops[0].span, "some warps load, and the others multiply")
        return replace(draft, is_specialized=True)
    for loop in loops:
        context.decline(loop.span, reason)
    return replace_ops(draft, loops, _unmarked)


def _unmarked(rewriter: DraftRewriter, loop: Op) -> Sequence[Value]:
    attrs = {name: value for name, value in loop.attrs.items() if name != "warp_specialize"}
    return rewriter.copy(replace(loop, attrs=attrs))
