"""What the workarounds share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...ir.builder import Builder
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ...ir.rewrite import Rewriter
from ..shared.context import Draft


def mended(draft: Draft, ops: Collection[Op], rewriter: Rewriter, remark: str) -> Draft | None:
    """Runs the rewriter, and puts the remark on each of `ops`. Returns None if there are no such ops."""
    if not ops:
        return None
    for op in draft.function.walk():
        if op in ops:
            draft.context.remark(op.span, remark)
    return replace(draft, function=rewriter.run(draft.function))


def never(b: Builder, size: int = 0) -> Value:
    """A condition that is always false, though Triton cannot tell.

    LLVM knows that no grid has that size, and folds it away.
    """
    return b.apply(Opcode.EQ, b.one(Opcode.NUM_PROGRAMS, axis=0), size)


class Hiding(Rewriter):
    """Passes each chosen op's result through an identity that Triton cannot see through, and LLVM can."""

    def __init__(self, hidden: set[Op]) -> None:
        super().__init__()
        self.hidden = hidden

    def rewrite(self, op: Op) -> Sequence[Value]:
        results = self.copy(op)
        return [self.b.select(never(self.b), 0, results[0])] if op in self.hidden else results
