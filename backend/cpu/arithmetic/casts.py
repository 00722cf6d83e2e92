"""Rust's `as`. Every conversion rounds once."""

from __future__ import annotations

from llvmlite import ir

from ....ir.dtypes import DType
from ..llvm import F32, F64, I16, I32, element_type, like
from .terms import Term, where

_HALF = ir.HalfType()


def cast(x: Term, source: DType, target: DType, toward_zero: bool = False) -> Term:
    if source is target:
        return x
    if source.is_half:
        x, source = widened(x, source), DType.F32
    if target is DType.BOOL:
        return ~x.equals(0)
    if target.is_int:
        if source.is_float:
            return _saturated(x, target)
        change = "trunc" if target.bits < source.bits else "sext" if source.is_signed else "zext"
        return x.to(change, element_type(target))
    if not source.is_float:
        x = _integer_as_float(x, source, target)
    if target.is_half and x.element == F64:
        x = _odd_f32(x)
    if target is DType.F64:
        return x.to("fpext", F64)
    return _truncated(x, target) if toward_zero else rounded(x, target)


def widened(x: Term, source: DType) -> Term:
    """Widens a 16-bit float to f32."""
    if source is DType.F16:
        return x.to("bitcast", _HALF).to("fpext", F32)
    return (x.to("zext", I32) << 16).real


def rounded(x: Term, target: DType) -> Term:
    """Rounds an f32 to a 16-bit float, or an f32 or f64 to f32."""
    if target is DType.F32:
        return x.to("fptrunc", F32)
    if target is DType.F16:
        return x.to("fptrunc", _HALF).to("bitcast", I16)
    nearest = x.bits + 0x7FFF + (x.bits >> 16 & 1)
    return (where(x.is_nan(), 0x7FC00000, nearest) >> 16).to("trunc", I16)


def _truncated(x: Term, target: DType) -> Term:
    nearest = rounded(x, target)
    if target.is_half:
        return nearest - (abs(widened(nearest, target)) > abs(x)).to("zext", I16)
    return (nearest.bits - (abs(nearest.to("fpext", F64)) > abs(x)).to("zext", I32)).real


def _saturated(x: Term, target: DType) -> Term:
    element = element_type(target)
    if not x.on_x86:
        result = like(x.register, element)
        name = "fptosi.sat" if target.is_signed else "fptoui.sat"
        return Term(x.b, x.b.intrinsic(name, result, [x.register], [result, x.register.type]))
    # On x86, LLVM would scalarise the saturating intrinsic, so clamp by hand.
    if target.is_signed:
        x = where(x.is_nan(), 0, x)
    x = where(x > target.min, x, target.min)
    if target.bits < 32:
        return x.at_most(target.max).to("fptosi", I32).to("trunc", element)
    too_large = x >= target.max + 1
    return where(too_large, target.max, x.to("fptosi" if target.is_signed else "fptoui", element))


def _integer_as_float(x: Term, source: DType, target: DType) -> Term:
    """Converts an integer to f32 or f64. For a 16-bit target, the result rounds to it as the integer itself would."""
    conversion = "sitofp" if source.is_signed else "uitofp"
    if target is not DType.BF16 or source.bits < 32:  # What an f32 cannot hold is infinite as an f16.
        return x.to(conversion, F64 if target is DType.F64 else F32)
    if source.bits == 64:
        odd = (x | (x & 0x7FF) + 0x7FF) & ~0x7FF
        x = where(((x + (1 << 53) if source.is_signed else x) >> 53 + source.is_signed).equals(0), x, odd)
    return x.to(conversion, F64)


def _odd_f32(x: Term) -> Term:
    """Narrows to f32, rounding to odd, so that the next rounding is not a double rounding."""
    result = _truncated(x, DType.F32)
    return (result.bits | (abs(result.to("fpext", F64)) < abs(x)).to("zext", I32)).real
