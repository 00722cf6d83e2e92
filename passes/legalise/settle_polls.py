"""Makes all of a program's threads see the same result from a volatile load.

Where a tile has fewer lanes than the program has threads, Triton has several threads load each lane. Another program
may write in between, and then the warps disagree, take different branches and wait at different barriers. So one
thread loads each lane, and a reduction broadcasts it to the others.

Unlike an acquiring atomic, a volatile load does not invalidate the SM's L1 cache. So the kernel's other loads are
made to bypass it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.dtypes import DType
from ...ir.nodes import Op, Value
from ...ir.opcodes import Combine, Opcode
from ..shared.context import DEFAULT_WARPS, Draft, DraftRewriter, replace_ops


def settle_polls(draft: Draft) -> Draft | None:
    loads = draft.indices.having(Opcode.LOAD)
    polls = [op for op in loads if op.attrs.get("volatile")]
    for op in polls:
        draft.context.remark(op.span, "all threads see one value, and no later load reads a stale cache")
    return replace_ops(draft, set(loads), _settled) if polls else None


def _settled(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
    b, (pointers, mask, fill) = rewriter.b, rewriter.mapped(op.operands)
    if not op.attrs.get("volatile"):
        return b.emit(op.code, [pointers, mask, fill], cache="cg")
    loaded = op.result.type
    copies = 32 * (rewriter.draft.num_warps or DEFAULT_WARPS) // loaded.size
    if copies <= 1:
        return rewriter.copy(op)
    shape = (copies, *loaded.shape)
    is_first = b.apply(Opcode.EQ, b.along(b.arange(copies), 0, len(shape)), 0)
    operands = [b.broadcast(pointers, shape), b.all_of(is_first, mask), b.const(0, loaded.with_shape(shape))]
    seen = b.one(op.code, operands, **op.attrs)
    bits = b.bitcast(seen, DType.integer(loaded.dtype.bits, signed=True)) if loaded.dtype.is_float else seen
    return [b.select(mask, b.bitcast(b.reduce(bits, Combine.OR, 0), loaded.dtype), fill)]
