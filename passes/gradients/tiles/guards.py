"""Tells where a product on tiles needs no guard of its own against `0 * inf`. See `Adjoint.may_be_idle`."""

from __future__ import annotations

import math

from ....ir.builder import Builder, splatted
from ....ir.nodes import Value
from ....ir.opcodes import Opcode

_KEEP_FINITE = (
    *(Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.NEG, Opcode.CAST),
    *(Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.RESHAPE, Opcode.TRANSPOSE),
)


def under_one_guard(b: Builder, condition: Value, product: Value) -> Value | None:
    """For a guarded product of an adjoint and a scale, the same under the guard that the adjoint already has.

    That spares attention two ops on each score.
    """
    if not (factors := _guarded_factors(condition, product)):
        return None
    adjoint, scale = factors[0], splatted(factors[1])
    if scale is None or not is_as_finite_as_memory(scale):
        return None
    conditions = []
    while (op := adjoint.made_by(Opcode.SELECT)) and op.operands[2].constant == 0:
        condition, adjoint = op.operands[:2]
        conditions.append(condition)
        if factors := _guarded_factors(condition, adjoint):
            scaled = b.mul(factors[0], _scaled(b, factors[1], scale))
            for each in reversed(conditions):
                scaled = b.select(each, scaled, 0)
            return scaled
    return None


def _guarded_factors(condition: Value, product: Value) -> list[Value] | None:
    """The adjoint and its factor, if the condition is that the adjoint is not zero."""
    test, times = condition.made_by(Opcode.NE), product.made_by(Opcode.MUL)
    if test and times and test.operands[1].constant == 0 and test.operands[0] is times.operands[0]:
        return times.operands
    return None


def _scaled(b: Builder, value: Value, scale: Value) -> Value:
    """A small constant in the value, such as the `ln 2` of an `exp2`, is multiplied into the scale."""
    op = value.made_by(Opcode.MUL)
    if op and (constant := op.operands[1].constant) is not None and abs(constant) <= 1:
        return b.mul(op.operands[0], b.mul(scale, constant))
    return b.mul(value, scale)


def is_as_finite_as_memory(value: Value) -> bool:
    """Whether the value comes only from loads, arguments and finite constants, by ops that make no NaN of those."""
    pending, seen = [value], {value}
    while pending:
        op = (each := pending.pop()).op
        if op is None or op.code is Opcode.CONST:
            if each.shape or not math.isfinite(each.constant or 0):
                return False
        elif op.code is Opcode.DESCRIPTOR_LOAD:
            if (view := op.operands[0].op) and view.attrs.get("pad_nan"):
                return False
        elif op.code is Opcode.LOAD or op.code in _KEEP_FINITE:
            new = {source for source in op.operands if source.type.is_number and source.dtype.is_float} - seen
            seen |= new
            pending += new
        else:
            return False
    return True
