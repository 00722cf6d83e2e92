"""Copies an operand of a `dot` to scratch memory, in the layout that the hardware multiplies fastest.

Hopper's tensor cores take TF32 only if it is contiguous along the inner axis, and the FMA units want the right-hand
matrix contiguous along its columns. The other layout takes three times as long, and a copy costs a few percent.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...ir import expr
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.nodes import Op, Value, descriptor_parts
from ...ir.opcodes import WRITES, Opcode
from ...ir.plans import GRID_LIMITS, Scratch
from ...ir.types import Shape, Type, pointer_to
from ..shared import cost_model
from ..shared.aliasing import programs_communicate, share_no_buffer
from ..shared.context import Declined, Draft, DraftRewriter
from ..shared.cost_model import COPY_TILE
from ..shared.dot_operands import Operand, loaded_operand, looped_dots, uses_plain_multipliers
from ..shared.facts import Fact

_PITCH_MULTIPLE = 32


class _Copy:
    """A descriptor's elements in scratch memory, consecutive along `axis`."""

    def __init__(
        self, draft: Draft, descriptor: Op, shape: list[Expr], strides: list[Expr], axis: int
    ) -> None:
        self.source, self.shape, self.source_strides = descriptor.operands[0], shape, strides
        pitch = expr.mul(expr.cdiv(shape[axis], _PITCH_MULTIPLE), _PITCH_MULTIPLE)
        self.strides: list[Expr] = [1, pitch] if axis == 0 else [pitch, 1]
        self.name = draft.context.fresh_name(f"{self.source.name}_copy")
        draft.context.scratch.append(
            Scratch(self.name, str(self.source.dtype), expr.mul(pitch, shape[1 - axis]))
        )


def lay_out_operands(draft: Draft) -> list[Draft] | None:
    copies: dict[Op, _Copy] = {}
    for dot in looped_dots(draft):
        for side in (0, 1):
            operand = loaded_operand(draft, dot, side)
            axis = operand and _best_axis(draft, dot, side, operand)
            if operand is None or axis is None or descriptor_parts(operand.descriptor)[2][axis].constant == 1:
                continue
            with draft.attempt(operand.load.span):
                cost_model.require_steps(draft, len(copies) + 1)
                copies[operand.load] = _plan_copy(draft, dot, operand, axis)
                draft.context.remark(
                    operand.load.span, "it loads from a copy in the layout that the `dot` needs"
                )
    if not copies:
        return None
    plain = replace(draft, num_warps=None, num_stages=None)
    return [
        *(_Copying(plain, copy, load).finish() for load, copy in copies.items()),
        _Redirecting(draft, copies).finish(),
    ]


def _best_axis(draft: Draft, dot: Op, side: int, operand: Operand) -> int | None:
    if dot.operands[0].dtype is not DType.F32 or operand.descriptor.code is not Opcode.DESCRIPTOR:
        return None
    if uses_plain_multipliers(dot):
        return 1 - operand.inner_axis if side else None
    return operand.inner_axis if draft.context.arch == 90 and dot.result.shape[0] >= 64 else None


def _plan_copy(draft: Draft, dot: Op, operand: Operand, axis: int) -> _Copy:
    indices, context = draft.indices, draft.context
    base, *sizes = operand.descriptor.operands
    loop = indices.parent[dot]
    known = [value for size in (*sizes, *loop.operands[:2]) if (value := indices.host(size)) is not None]
    if base not in draft.function.params or len(known) < 6 or programs_communicate(draft):
        raise Declined("the matrix is not the same for the whole launch")
    if operand.descriptor in indices.parent:
        raise Declined("the launch may never make the descriptor")
    shape, strides, (start, end) = known[:2], known[2:4], known[4:]
    loaded = expr.mul(draft.programs, expr.sub(end, start), operand.load.result.type.size)
    if not context.pays(cost_model.worth_copying(expr.mul(*shape), loaded)):
        raise Declined("the matrix is too small, or too little reused, to be worth a copy")
    if not context.assume(Fact.APART, share_no_buffer(draft, [operand.load], indices.having(*WRITES))):
        raise Declined("the kernel may write to the matrix")
    limits = [expr.at_most(1, size) for size in shape] + [
        expr.at_most(size, GRID_LIMITS[1] * COPY_TILE) for size in shape
    ]
    if not context.assume(Fact.RANGE, *limits, expr.at_most(expr.mul(*shape), 2**30)):
        raise Declined("the matrix may be empty, or very large")
    if not context.is_defined(*strides):
        raise Declined("its strides may wrap")
    return _Copy(draft, operand.descriptor, shape, strides, axis)


class _Viewing(DraftRewriter):
    def view(self, copy: _Copy, block: Shape, *, of_source: bool = False, **attrs: object) -> Value:
        base = copy.source if of_source else self.param(copy.name, pointer_to(copy.source.dtype))
        sizes = [self.from_host(size, "size") for size in copy.shape]
        if of_source:
            sizes += [self.from_host(stride, "stride", DType.I64) for stride in copy.source_strides]
        else:
            sizes += [self.from_host(stride, "pitch") for stride in copy.strides]
        return self.b.one(Opcode.DESCRIPTOR, [base, *sizes], Type(base.dtype, block), **attrs)


class _Copying(_Viewing):
    def __init__(self, draft: Draft, copy: _Copy, load: Op) -> None:
        super().__init__(draft, [*(expr.cdiv(size, COPY_TILE) for size in reversed(copy.shape)), 1])
        self.matrix, self.load = copy, load

    def build(self) -> None:
        b, block = self.b, (COPY_TILE, COPY_TILE)
        b.span = self.load.span
        offsets = [b.mul(self.program_id(axis), COPY_TILE) for axis in (1, 0)]
        tile = b.one(Opcode.DESCRIPTOR_LOAD, [self.view(self.matrix, block, of_source=True), *offsets])
        b.emit(Opcode.DESCRIPTOR_STORE, [self.view(self.matrix, block), tile, *offsets])


class _Redirecting(_Viewing):
    def __init__(self, draft: Draft, copies: dict[Op, _Copy]) -> None:
        super().__init__(draft)
        self.copies = copies
        self.views: dict[Op, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        for load, copy in self.copies.items():
            if load.operands[0].op is op:
                self.views[load] = self.view(copy, op.result.shape, **op.attrs)
        if op in self.copies:
            return self.copy(op, [self.views[op], *self.mapped(op.operands[1:])])
        return self.copy(op)
