"""Builds the 16-bit atomics that the GPU lacks from compare-and-swap."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.dtypes import DType
from ...ir.gpu_support import needs_swaps
from ...ir.nodes import Op, Value
from ...ir.opcodes import Combine, Opcode
from ..shared.context import Draft, DraftRewriter, replace_ops
from ..shared.pointers import by_offsets


def loop_atomics(draft: Draft) -> Draft | None:
    chosen = [op for op in draft.indices.having(Opcode.ATOMIC) if needs_swaps(op)]
    for op in chosen:
        draft.context.remark(op.span, "the GPU has no such atomic, so it becomes a loop of `atomic_cas`")
    return replace_ops(draft, chosen, _looped)


def _looped(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
    b, (pointers, values, mask) = rewriter.b, rewriter.mapped(op.operands)
    ordering = {name: op.attrs.get(name) for name in ("sem", "scope")}
    if mask.constant is not True and mask.shape:
        # A compare-and-swap has no mask, so a masked lane is pointed at the element of an unmasked one.
        def highest(offsets: Value) -> Value:
            return b.reduce_all(b.select(mask, offsets, DType.I64.min), Combine.MAX)

        anchor = rewriter.indices.anchor(op.operands[0])
        start = rewriter[anchor] if anchor else rewriter.placeholder(op.operands[0])
        pointers = b.select(mask, pointers, by_offsets(b, pointers, start, highest))

    def has_work(waiting: Value, seen: Value) -> Value:
        return b.cast(b.reduce_all(b.cast(waiting, DType.I32), Combine.MAX), DType.BOOL)

    def attempt(waiting: Value, seen: Value) -> list[Value]:
        """One round of compare-and-swap.

        A lane that is done swaps in the value that it compares with, which changes nothing.
        """
        kind = op.attrs["kind"]
        new = values if kind == Combine.XCHG else b.apply(Opcode(kind), seen, values)
        found = b.emit(
            Opcode.ATOMIC_CAS, [pointers, seen, b.select(waiting, new, seen)], None, (), **ordering
        )[0]
        missed = b.apply(Opcode.NE, b.bitcast(found, DType.I16), b.bitcast(seen, DType.I16))
        return [b.all_of(waiting, missed), b.select(waiting, found, seen)]

    return b.while_([mask, b.const(0, values.type)], has_work, attempt)[1:]
