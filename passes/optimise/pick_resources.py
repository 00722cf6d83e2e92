"""Chooses `num_warps` and `num_stages`, where the caller did not set them."""

from __future__ import annotations

from dataclasses import replace

from ...ir.analysis.structure import largest_tile
from ...ir.opcodes import Opcode
from ..shared import cost_model
from ..shared.context import DEFAULT_STAGES, DEFAULT_WARPS, Draft
from ..shared.dot_operands import looped_dots


def pick_resources(draft: Draft) -> Draft | None:
    dots = draft.indices.having(Opcode.DOT)
    if dots:
        warps = 8 if largest_tile(dots) >= cost_model.LARGE_ACCUMULATOR else DEFAULT_WARPS
    else:
        warps = cost_model.warps_for(largest_tile(draft.indices.ops))
    chosen = replace(draft, num_warps=draft.num_warps or warps)
    deeper = replace(chosen, num_stages=DEFAULT_STAGES + 1)
    # Shared memory that no other program on the SM can use is best spent on the pipeline.
    is_alone = any(cost_model.has_sm_to_itself(chosen, dot) for dot in looped_dots(draft))
    if (
        is_alone
        and not draft.num_stages
        and cost_model.spare_shared_bytes(deeper) >= cost_model.SMALLEST_STORE_BYTES
    ):
        chosen = deeper
    if (chosen.num_warps, chosen.num_stages) == (draft.num_warps or DEFAULT_WARPS, draft.num_stages):
        return None
    draft.context.remark(
        draft.function.span, f"{chosen.num_warps} warps and {chosen.num_stages or DEFAULT_STAGES} stages"
    )
    return chosen
