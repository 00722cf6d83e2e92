"""Chooses the warps and the pipeline's stages, where the caller left them open."""

from __future__ import annotations

from dataclasses import replace

from ..ir.analysis.structure import largest_tile
from ..ir.opcodes import Opcode
from . import cost_model
from .context import DEFAULT_WARPS, Stage


def pick_resources(stage: Stage) -> Stage | None:
    if stage.num_warps is not None:
        return None
    dots = stage.indices.having(Opcode.DOT)
    if dots:
        warps = 8 if largest_tile(dots) >= cost_model.LARGE_ACCUMULATOR else 4
    else:
        warps = cost_model.warps_for(largest_tile(stage.indices.ops))
    stage.context.remark(stage.function.span, f"{warps} warps")
    return None if warps == DEFAULT_WARPS else replace(stage, num_warps=warps)
