"""Repeats the body of each loop that is marked `#[unroll(count)]`.

                                     for t in 0..(b - a) / 2 { body(a + 2 * t); body(a + 2 * t + 1) }
    for i in a..b { body(i) }        for i in a + (b - a) / 2 * 2..b { body(i) }

Both new loops have a count of 1, which asks the backend to unroll no further.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.dtypes import DType
from ...ir.nodes import Op, Value, loop_body
from ...ir.opcodes import LOOPS, Opcode
from ..shared.context import Draft, DraftRewriter, replace_ops

MOST_OPS = 4096
"""The most ops in one unrolled loop, counting the loops inside it."""


def unroll_loops(draft: Draft) -> Draft | None:
    chosen: set[Op] = set()
    sizes: dict[Op, int] = {}
    for loop in reversed(draft.indices.having(*LOOPS)):
        count, sizes[loop] = loop.attrs.get("unroll", 1), _size(loop, sizes)
        if count == 1:
            continue
        if loop.code is Opcode.WHILE:
            draft.context.decline(loop.span, "the loop's turns are not counted before it starts")
        elif draft.is_specialized:
            draft.context.decline(loop.span, "its warps are specialized")
        elif sizes[loop] * (count + 1) > MOST_OPS:
            draft.context.decline(loop.span, f"the loop would have more than {MOST_OPS} ops")
        else:
            draft.context.remark(loop.span, f"each turn does the work of {count}")
            chosen.add(loop)
            sizes[loop] *= count + 1
    return replace_ops(draft, chosen, _unrolled)


def _size(op: Op, known: dict[Op, int]) -> int:
    return known.get(op) or 1 + sum(_size(inner, known) for region in op.regions for inner in region.ops)


def _unrolled(rewriter: DraftRewriter, loop: Op) -> Sequence[Value]:
    b, (start, end, *inits) = rewriter.b, rewriter.mapped(loop.operands)
    count, attrs = loop.attrs["unroll"], loop.attrs | {"unroll": 1}
    # The distance may be past the signed range.
    distance = b.sub(b.apply(Opcode.MAX, start, end), start)
    unsigned = b.cast(distance, DType.integer(start.dtype.bits, signed=False))
    turns = b.cast(b.apply(Opcode.DIV, unsigned, count), start.dtype)

    def once(index: Value, *carried: Value) -> list[Value]:
        return rewriter.inline(loop_body(loop), [index, *carried])

    def several(turn: Value, *carried: Value) -> Sequence[Value]:
        first = b.add(start, b.mul(turn, count))
        for copy in range(count):
            carried = tuple(once(b.add(first, copy), *carried))
        return carried

    if turns.constant != 0:
        inits = b.for_(b.const(0, start.type), turns, inits, several, **attrs)
    rest = b.add(start, b.mul(turns, count))
    if rest.constant is not None and end.constant is not None and rest.constant >= end.constant:
        return inits
    return b.for_(rest, end, inits, once, **attrs | {"stages": 1})
