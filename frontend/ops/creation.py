"""Programs, new tensors and conversions."""

from __future__ import annotations

from ...ir.codes import Code
from ...ir.dtypes import DType
from ...ir.nodes import Value
from ...ir.opcodes import Opcode
from ...ir.types import Shape, Type
from ..values import ENUMS
from .table import Call, declare


@declare("program_id(axis: Axis) -> i32", "This program's index along an axis of the grid.")
def program_id(c: Call, axis: str) -> Value:
    return c.b.one(Opcode.PROGRAM_ID, axis=ENUMS["Axis"].index(axis))


@declare("num_programs(axis: Axis) -> i32", "The grid's size along an axis.")
def num_programs(c: Call, axis: str) -> Value:
    return c.b.one(Opcode.NUM_PROGRAMS, axis=ENUMS["Axis"].index(axis))


def _bound(c: Call, name: str, value: object) -> int:
    if type(value) is not int or not DType.I32.min <= value <= DType.I32.max:
        raise c.error(Code.TYPE_MISMATCH, name, f"`{name}` must be an integer that fits in an `i32`")
    return value


@declare(
    "arange(start: const _, end: const _) -> Tensor<i32>",
    "The integers from `start` up to `end`, which is left out.",
)
def arange(c: Call, start: object, end: object) -> Value:
    first = _bound(c, "start", start)
    (size,) = c.shape((_bound(c, "end", end) - first,), "end")
    return c.b.arange(size, first)


@declare("arange_f32(start: const _, end: const _) -> Tensor<f32>", "`arange`, as floats.")
def arange_f32(c: Call, start: object, end: object) -> Value:
    return c.b.cast(arange(c, start, end), DType.F32)


@declare("zeros<E: Dtype>(shape: const &[i32]) -> Tensor<E>", "A tensor of zeros.")
def zeros(c: Call, shape: Shape) -> Value:
    return c.b.const(0, Type(c.dtype("E"), c.shape(shape, "shape")))


@declare("zeros_like<E: Dtype>(x: Tensor<E>) -> Tensor<E>", "Zeros of the type and shape of `x`.")
def zeros_like(c: Call, x: Value) -> Value:
    c.numbers(x=x)
    return c.b.const(0, x.type)


@declare("full<E: Dtype>(shape: const &[i32], value: E) -> Tensor<E>", "A tensor with `value` in every lane.")
def full(c: Call, shape: Shape, value: Value) -> Value:
    return c.b.broadcast(value, c.shape(shape, "shape"))


@declare(
    "cast<Src: Dtype, Dst: Dtype>(x: Tensor<Src>, rounding: Option<FpDowncastRounding> = None, "
    "bitcast: const bool = false) -> Tensor<Dst>",
    "Converts as Rust's `as` does: integers wrap, floats saturate, and NaN becomes 0. To `bool` it "
    "is `!= 0`. To fp8, all that is too large gives the largest finite number. "
    "`rounding` counts only when floats narrow. `bitcast` keeps the bits, between types of one width.",
)
def cast(c: Call, x: Value, rounding: str | None, bitcast: bool) -> Value:
    c.numbers(x=x)
    source, target = x.dtype, c.dtype("Dst")
    if bitcast:
        if source.bits != target.bits:
            raise c.error(
                Code.BAD_OPERAND, "x", f"cannot bitcast `{source}` to `{target}`: their widths differ"
            )
        return c.b.bitcast(x, target)
    if rounding == "Rtz" and target.is_fp8:
        raise c.error(Code.BAD_VALUE, "rounding", f"a cast to `{target}` rounds to nearest only")
    if rounding == "Rtz" and source.is_float and target.is_float and target.bits < source.bits:
        return c.b.one(Opcode.CAST, [x], Type(target, x.shape), toward_zero=True)
    return c.b.cast(x, target)
