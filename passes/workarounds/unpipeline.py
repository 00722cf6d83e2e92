"""Keeps Triton's pipeliner from the loops that it would get wrong, or crash on."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.analysis.structure import Structure, asks_for_order, contains
from ...ir.nodes import Op, Value, loop_body
from ...ir.opcodes import Opcode
from ...ir.rewrite import Rewriter
from ...ir.targets import has_tensor_memory
from ..shared.context import Draft
from .mending import mended


def unpipeline(draft: Draft) -> Draft | None:
    structure, is_blackwell = Structure(draft.function), has_tensor_memory(draft.context.arch)
    loops = {
        loop
        for loop in structure.having(Opcode.FOR)
        if _cannot_be_masked(loop)
        or _has_ordered_loads(loop)
        or (is_blackwell and _chains_dots(structure, loop))
    }
    return mended(
        draft, loops, _Unpipelining(loops), "this loop is not pipelined, since Triton cannot do that safely"
    )


def _chains_dots(structure: Structure, loop: Op) -> bool:
    """Whether two `dot`s feed each other round the loop.

    On Blackwell each `dot` may run an iteration ahead of its users, so the first would start before the second has
    ended.
    """
    dots = [op for op in loop_body(loop).ops if op.code is Opcode.DOT]
    feeding = {
        dot: set(structure.upstream(dot.operands, lambda value: structure.is_inside(value, loop)))
        for dot in dots
    }
    return any(a.result in feeding[b] and b.result in feeding[a] for a in dots for b in dots if a is not b)


def _cannot_be_masked(loop: Op) -> bool:
    """Whether the loop has an op that Triton cannot predicate.

    A pipelined loop runs past its end with every op predicated off.
    """
    return contains(loop, (Opcode.TMA_DESCRIPTOR, Opcode.ASSERT, Opcode.PRINT)) and not contains(
        loop, (Opcode.FOR,)
    )


def _has_ordered_loads(loop: Op) -> bool:
    """Whether a loop with explicit stages has ordered accesses.

    Triton would start every load early, even one that has to wait.
    """
    return loop.attrs.get("stages", 1) > 1 and any(map(asks_for_order, loop.walk()))


class _Unpipelining(Rewriter):
    def __init__(self, loops: set[Op]) -> None:
        super().__init__()
        self.loops = loops

    def rewrite(self, op: Op) -> Sequence[Value]:
        results = self.copy(op)
        if op in self.loops:
            self.b.block.ops[-1].attrs["stages"] = 1
        return results
