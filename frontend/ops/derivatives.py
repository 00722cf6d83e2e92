"""Says what a value's derivative is, where the ops that made it would give a wrong one, or none.

These leave a mark only in a kernel that is about to be differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir.dtypes import DType
from ...ir.nodes import Value
from ...ir.opcodes import Opcode
from ..context import Context


def widened(cx: Context, x: Value) -> Value:
    """The value in the dtype in which its gradient is computed."""
    return x if x.dtype is DType.F64 else cx.b.cast(x, DType.F32)


def derived_as(cx: Context, value: Value, operands: Sequence[Value], model: Callable[..., Value]) -> Value:
    """The value, with the derivative of `model(*operands)`. The model gets floats of 32 bits or more."""
    is_fixed = all(each.constant is not None for each in operands)
    if is_fixed or not (cx.is_differentiated and value.dtype.is_float):
        return value
    like = model(*(widened(cx, each) for each in operands))
    return cx.b.apply(Opcode.DERIVE_AS, value, cx.b.cast(like, value.dtype))


def held(cx: Context, x: Value) -> Value:
    """The value with no derivative (a stop-gradient)."""
    return cx.b.apply(Opcode.DERIVE_AS, x, 0) if cx.is_differentiated and x.constant is None else x


def with_slopes(cx: Context, value: Value, operands: Sequence[Value], slopes: Sequence[Value]) -> Value:
    """The value, whose derivative by each operand is that slope, lane by lane."""

    def tangent(*wide: Value) -> Value:
        b, dtype = cx.b, max((each.dtype for each in wide), key=lambda dtype: dtype.bits)
        first, *rest = (
            b.mul(b.cast(each, dtype), held(cx, b.cast(slope, dtype)))
            for each, slope in zip(wide, slopes, strict=True)
        )
        for term in rest:
            first = b.add(first, term)
        return first

    return derived_as(cx, value, operands, tangent)


def rearranged(cx: Context, value: Value, source: Value, undo: Callable[[Value], Value]) -> Value:
    """The value, marked as a permutation of the lanes of `source`.

    `undo` puts each lane of its gradient back in its place.
    """
    if not (cx.is_differentiated and value.dtype.is_float):
        return value
    operands = [widened(cx, value), widened(cx, source)]
    rule = cx.b.region([operands[0].type], lambda gradient: [undo(gradient)])
    return cx.b.cast(cx.b.one(Opcode.DERIVE_BY, operands, regions=[rule]), value.dtype)
