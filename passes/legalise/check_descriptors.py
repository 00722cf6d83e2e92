"""Asserts at run time that a descriptor fits its tensor, where the host cannot tell whether it is made.

The contract cannot refuse such a launch, which is valid if the kernel never makes the descriptor.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from ...ir import expr
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.nodes import Op, Value, descriptor_parts
from ...ir.opcodes import Opcode
from ..contract import Launch, View, overreach
from ..shared.context import Draft, DraftRewriter, replace_ops
from ..shared.facts import Fact
from ..shared.pointers import element_of


def check_descriptors(draft: Draft) -> Draft | None:
    if not draft.context.has_host or draft.context.options.sanitize:
        return None  # A foreign host gives no extents, and the sanitizer checks every access anyway.
    if draft.has_checked_descriptors:
        return None
    launch, doubtful = Launch(draft.indices), {}
    for op in draft.indices.having(Opcode.DESCRIPTOR):
        view = launch.view(op, launch.uniform)
        if view and not draft.context.assume(Fact.RANGE, _needs_no_test(launch, op, view)):
            draft.context.remark(op.span, "the kernel tests that the descriptor stays within its tensor")
            doubtful[op] = view
    return replace_ops(draft, doubtful, lambda rewriter, op: _tested(rewriter, op, doubtful[op]))


def _needs_no_test(launch: Launch, op: Op, view: View) -> Expr:
    """The condition that no assertion is needed: the descriptor fits, or the contract decides the launch."""
    defined, is_made = launch.intervals.defined, launch.uniform.reaches(op)
    if is_made is not None:
        is_judged = expr.all_of(defined(is_made), expr.any_of(expr.negation(is_made), defined(*view.parts)))
        return expr.any_of(is_judged, view.fits())
    is_unset = expr.equal(expr.extent(view.root.name), 0)
    return expr.any_of(expr.all_of(launch.surely_runs(op), defined(*view.parts)), is_unset, view.fits())


def _tested(rewriter: DraftRewriter, op: Op, view: View) -> Sequence[Value]:
    b, name = rewriter.b, view.root.name
    base, shape, strides = descriptor_parts(op)

    def real(value: Value) -> Value:
        """Converts to f64, which is exact for any size that fits in memory, and cannot wrap back into range."""
        return b.cast(value, DType.F64)

    sizes, start = [real(rewriter[n]) for n in shape], real(element_of(b, rewriter[base], view.root))
    spans = [b.mul(b.sub(n, 1), real(rewriter[stride])) for n, stride in zip(sizes, strides, strict=True)]
    low, high = (
        reduce(b.add, (b.apply(end, span, 0) for span in spans), start) for end in (Opcode.MIN, Opcode.MAX)
    )
    lowest = real(rewriter.from_host(expr.sub(0, expr.before(name)), "lowest", DType.I64))
    extent = real(rewriter.from_host(expr.extent(name), "extent", DType.I64))
    inside = b.all_of(b.apply(Opcode.LE, lowest, low), b.less(high, extent))
    empty = [b.less(size, 1) for size in (*sizes, extent)]
    b.emit(Opcode.ASSERT, [reduce(partial(b.apply, Opcode.OR), empty, inside)], message=overreach(op, view))
    return rewriter.copy(op)
