"""Emulates the fp8 casts and products that the target has no instructions for.

From sm_89 on, the hardware has f32 to fp8, fp8 to f16, and `dot`. Older cards and CPUs have none of these.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.builder import Builder
from ...ir.dtypes import FLOAT_FORMATS, DType
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ...ir.scalars import largest
from ...ir.targets import has_fp8
from ...ir.types import Type
from ..shared.context import Draft, DraftRewriter, replace_ops


def lower_fp8(draft: Draft) -> Draft | None:
    is_built_in = not draft.context.processor and has_fp8(draft.context.arch)

    def lowered(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
        b, (value, *others) = rewriter.b, rewriter.mapped(op.operands)
        if op.code is Opcode.DOT:
            return rewriter.copy(op, [_decoded(b, value), _decoded(b, others[0]), others[1]])
        if value.dtype.is_fp8:
            value = b.cast(value, DType.F16) if is_built_in else _decoded(b, value)
        if not (target := op.result.dtype).is_fp8:
            return [b.cast(value, target)]
        return [b.cast(_as_f32(b, value), target) if is_built_in else _encoded(b, _as_f32(b, value), target)]

    codes = [Opcode.CAST] if is_built_in else [Opcode.CAST, Opcode.DOT]
    chosen = {
        op for op in draft.indices.having(*codes) if op.operands[0].dtype.is_fp8 or op.result.dtype.is_fp8
    }
    return replace_ops(draft, chosen, lowered)


def _as_f32(b: Builder, value: Value) -> Value:
    """An f32 that rounds to fp8 as the value would. An integer that an f32 cannot hold saturates either way."""
    if value.dtype is not DType.F64:
        return b.cast(value, DType.F32)
    # Round to odd, to avoid double rounding.
    cut = b.one(Opcode.CAST, [value], Type(DType.F32, value.shape), toward_zero=True)
    is_inexact = b.less(b.apply(Opcode.ABS, b.cast(cut, DType.F64)), b.apply(Opcode.ABS, value))
    return b.bitcast(b.apply(Opcode.OR, b.bitcast(cut, DType.U32), b.cast(is_inexact, DType.U32)), DType.F32)


def _decoded(b: Builder, value: Value) -> Value:
    """Decodes fp8 to f16, which holds every fp8 value, and whose subnormals line up with those of fp8."""
    bits = b.cast(b.bitcast(value, DType.U8), DType.U16)
    if value.dtype is DType.F8E5M2:
        return b.bitcast(b.apply(Opcode.SHL, bits, 8), DType.F16)
    size, sign = b.apply(Opcode.AND, bits, 0x7F), b.apply(Opcode.AND, bits, 0x80)
    moved = b.apply(Opcode.OR, b.apply(Opcode.SHL, sign, 8), b.apply(Opcode.SHL, size, 7))
    return b.select(b.apply(Opcode.EQ, size, 0x7F), math.nan, b.mul(b.bitcast(moved, DType.F16), 256))


def _encoded(b: Builder, value: Value, dtype: DType) -> Value:
    digits, lowest, _ = FLOAT_FORMATS[dtype]
    dropped, size = 24 - digits, b.apply(Opcode.MIN, b.apply(Opcode.ABS, value), largest(dtype))
    bits = b.bitcast(size, DType.U32)
    tie = b.apply(Opcode.AND, b.apply(Opcode.SHR, bits, dropped), 1)
    rounded = b.apply(Opcode.SHR, b.add(b.add(bits, (1 << dropped - 1) - 1), tie), dropped)
    normal = b.sub(rounded, 126 + lowest << digits - 1)
    # Adding this rounds a subnormal, and leaves it in the lowest bits.
    subnormal = b.bitcast(b.add(size, 2.0 ** (lowest + dropped)), DType.U32)
    code = b.select(b.less(size, 2.0**lowest), subnormal, normal)
    code = b.select(b.apply(Opcode.NE, value, value), 0x7F, b.apply(Opcode.AND, code, 0x7F))
    sign = b.apply(Opcode.AND, b.apply(Opcode.SHR, b.bitcast(value, DType.U32), 24), 0x80)
    return b.bitcast(b.cast(b.apply(Opcode.OR, code, sign), DType.U8), dtype)
