"""Thread-block coarsening: runs several neighbouring programs as one, along a new leading axis of its tensors.

Small programs then fill a block, and programs that each read a column get coalesced reads of rows. Programs are
unordered, so this needs no fact about memory: it is enough that none waits for another.
"""

from __future__ import annotations

from ...ir import expr
from ...ir.analysis.structure import largest_tile
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ...ir.types import MAX_TENSOR_RANK
from ..shared import cost_model
from ..shared.aliasing import programs_communicate
from ..shared.context import Declined, Draft
from ..shared.facts import Fact
from ..shared.vectorise import Vectoriser, varying_values
from .combine_atomics import is_combinable

_OBSTACLES = {
    Opcode.DOT: "a `dot` has its own tiling",
    Opcode.TMA_DESCRIPTOR: "TMA moves one block at a time",
    Opcode.DESCRIPTOR_LOAD: "TMA moves one block at a time",
    Opcode.DESCRIPTOR_STORE: "TMA moves one block at a time",
    Opcode.HISTOGRAM: "a histogram takes one vector",
    Opcode.ATOMIC_CAS: "a compare-and-swap has no mask",
    Opcode.INLINE_ASM: "inline assembly may depend on its layout",
    **dict.fromkeys((Opcode.PRINT, Opcode.ASSERT, Opcode.ASSUME, Opcode.HINT), "it speaks of one program"),
}


def merge_programs(draft: Draft) -> Draft | None:
    span = draft.function.span
    with draft.attempt(span):
        column_axis = cost_model.column_axis(draft)
        axis = column_axis or 0
        varying = varying_values(draft.indices, axis)
        _require_mergeable(draft, varying)
        count = _choose_count(draft, axis, varying, columns=column_axis is not None)
        if not draft.context.assume(Fact.RANGE, expr.at_most(draft.grid[axis], 2**30)):
            raise Declined("the grid is too large")
        draft.context.remark(span, f"{count} programs along grid axis {'XYZ'[axis]} run as one")
        return Vectoriser(draft, axis, count, varying).finish()
    return None


def _require_mergeable(draft: Draft, varying: set[Value]) -> None:
    if programs_communicate(draft):
        raise Declined("programs synchronise with one another, or read an atomic's result")
    for op in draft.indices.ops:
        if op.code in _OBSTACLES:
            raise Declined(_OBSTACLES[op.code], op)
        if op.code is Opcode.ITEM and op.result in varying:
            raise Declined("each program takes its own item of a list", op)
        if op.code in (Opcode.FOLD, Opcode.SCAN) and (op.can_fault or _captures(op, varying)):
            raise Declined("its combining function depends on the program, or can fault", op)
        if op.code is Opcode.WHILE and any(inner.code is Opcode.WHILE for inner in op.regions[0].walk()):
            raise Declined("a loop's condition is written out twice, and this one holds another loop", op)
        if any(result.type.rank >= MAX_TENSOR_RANK for result in op.results):
            raise Declined("a tensor has no axis to spare", op)


def _captures(fold: Op, varying: set[Value]) -> bool:
    region = fold.regions[0]
    return any(value in varying for value in (*region.yields, *(v for op in region.ops for v in op.operands)))


def _choose_count(draft: Draft, axis: int, varying: set[Value], *, columns: bool) -> int:
    tile = largest_tile(draft.indices.ops)
    if columns:
        counts = [count for count in cost_model.COLUMN_COUNTS if count * tile <= cost_model.SUMMING_BLOCK]
    else:
        blocks = [cost_model.FULL_BLOCK]
        if any(is_combinable(op) and op.operands[0] not in varying for op in draft.indices.accesses):
            blocks.insert(0, cost_model.SUMMING_BLOCK)
        elif 4 * tile <= cost_model.SMALL_BLOCK:
            blocks.append(cost_model.SMALL_BLOCK)
        counts = [block // tile for block in blocks if block > tile]
        if tile == cost_model.FULL_BLOCK and not counts:
            masked = cost_model.is_mostly_masked(draft, tile)
            counts = [2] if masked != 0 and draft.context.pays(masked) else []
    if not counts:
        raise Declined("each program fills a block already")
    for count in counts[-1:] if draft.context.options.eager else counts:
        worth = cost_model.worth_merging(draft.grid, axis, count, count * tile, columns=columns)
        if draft.context.pays(worth, Fact.LARGE if count == counts[-1] else Fact.PROFIT):
            return count
    raise Declined("the grid is too small to gain by it")
