"""Proves that some accesses of a kernel touch no element twice in the whole launch, and so need no atomics."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...ir import expr
from ...ir.analysis.structure import mask_of
from ...ir.expr import Expr
from ...ir.nodes import Op, Value, descriptor_offsets
from ...ir.opcodes import Opcode
from ...ir.rewrite import has_effect
from ...ir.types import Type
from ..formulas.raising.kernel import raise_kernel
from ..formulas.reindexing import volume
from ..shared.context import Declined, Draft, DraftRewriter
from ..shared.facts import Fact


def elements_touched_once(draft: Draft, accesses: Collection[Op]) -> Expr:
    """How many elements the accesses touch. It raises Declined, so call it within `Draft.attempt`.

    Raising proves exactly this of a kernel's stores, so the accesses are raised as stores of zero.
    """
    if any(len(draft.indices.roots(op.operands[0])) > 1 for op in accesses):
        raise Declined("a pointer may address several buffers")
    stores = _AsStores(draft, accesses).finish()
    # A package must not assume that the grid has one program along an axis that the kernel uses.
    alone = (expr.equal(draft.grid[axis], 1) for axis in sorted(_axes_of(draft) - _axes_of(stores)))
    if not draft.context.assume(Fact.INCIDENTAL, *alone):
        raise Declined("several programs touch the same elements")
    formulas = raise_kernel(stores, may_interleave=True)
    return expr.add(*(expr.mul(volume(each.box), len(each.writes)) for each in formulas))


def _axes_of(draft: Draft) -> set[int]:
    return {op.attrs["axis"] for op in draft.indices.having(Opcode.PROGRAM_ID)}


class _AsStores(DraftRewriter):
    def __init__(self, draft: Draft, accesses: Collection[Op]) -> None:
        super().__init__(draft)
        self.accesses = accesses

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.accesses:
            target, mask = self[op.operands[0]], mask_of(op)
            zeros = self.b.const(0, Type(target.dtype, target.shape))
            if mask:
                self.b.emit(Opcode.STORE, [target, zeros, self[mask]])
            else:
                self.b.emit(Opcode.DESCRIPTOR_STORE, [target, zeros, *self.mapped(descriptor_offsets(op))])
        return [] if has_effect(op) and not op.results else self.copy(op)
