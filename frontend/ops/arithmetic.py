"""Elementwise arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...ir.builder import Builder
from ...ir.codes import Code
from ...ir.dtypes import DType
from ...ir.nodes import Value
from ...ir.opcodes import Opcode
from ...ir.types import Type, is_power_of_two, padded
from ..typecheck import common_shape
from ..values import Group, Object
from .derivatives import derived_as, with_slopes
from .table import Call, declare

COMPARISONS = {
    "lt": (Opcode.LT, "<"),
    "le": (Opcode.LE, "<="),
    "gt": (Opcode.GT, ">"),
    "ge": (Opcode.GE, ">="),
    "eq": (Opcode.EQ, "=="),
    "ne": (Opcode.NE, "!="),
}
_FLOAT_FUNCTIONS = {
    "exp": (Opcode.EXP, "e to the power `x`. On the GPU, but for f64, a result under 2⁻¹²⁶ is zero."),
    "exp2": (Opcode.EXP2, "2 to the power `x`. On the GPU, but for f64, a result under 2⁻¹²⁶ is zero."),
    "log": (Opcode.LOG, "The natural logarithm."),
    "log2": (Opcode.LOG2, "The logarithm to base 2."),
    "sqrt": (Opcode.SQRT, "The square root. In f32 the GPU approximates it."),
    "sqrt_rn": (Opcode.SQRT_RN, "The square root, correctly rounded."),
    "rsqrt": (Opcode.RSQRT, "One over the square root."),
    "sin": (Opcode.SIN, "The sine."),
    "cos": (Opcode.COS, "The cosine."),
    "atan": (Opcode.ATAN, "The arctangent."),
    "tanh": (Opcode.TANH, "The hyperbolic tangent. Only teenyc has it."),
    "erf": (Opcode.ERF, "The error function."),
    "floor": (Opcode.FLOOR, "Rounds down."),
    "ceil": (Opcode.CEIL, "Rounds up."),
}


def elementwise(code: Opcode) -> Callable[..., Value]:
    def lower(c: Call, *operands: Value) -> Value:
        c.common_shape(**dict(zip(c.spans, operands, strict=False)))
        return c.b.apply(code, *operands)

    return lower


def in_f32(b: Builder, x: Value) -> Value:
    """Widens a 16-bit float to f32, so that a chain of ops does not round at each step."""
    return b.cast(x, DType.F32) if x.dtype.is_half else x


for _name, (_code, _symbol) in COMPARISONS.items():
    _doc = f"`x {_symbol} y`. It is {str(_code is Opcode.NE).lower()} on NaN."
    declare(f"{_name}<E: Num>(x: Tensor<E>, y: Tensor<E>) -> Tensor<bool>", _doc)(elementwise(_code))
    declare(f"{_name}_scalar<E: Num>(x: Tensor<E>, y: E) -> Tensor<bool>", _doc)(elementwise(_code))

declare(
    "where_<E: Dtype>(cond: Tensor<bool>, x: Tensor<E>, y: Tensor<E>) -> Tensor<E>",
    "`x` where `cond` holds, and `y` elsewhere. Both are evaluated.",
)(elementwise(Opcode.SELECT))

for _name, (_code, _doc) in _FLOAT_FUNCTIONS.items():
    declare(f"{_name}<E: Float>(x: Tensor<E>) -> Tensor<E>", _doc)(elementwise(_code))

for _signature, _code, _doc in [
    ("maximum<E: Num>(x: Tensor<E>, y: Tensor<E>) -> Tensor<E>", Opcode.MAX, "The larger. NaN if either is."),
    (
        "minimum<E: Num>(x: Tensor<E>, y: Tensor<E>) -> Tensor<E>",
        Opcode.MIN,
        "The smaller. NaN if either is.",
    ),
    (
        "fma<E: Float>(x: Tensor<E>, y: Tensor<E>, z: Tensor<E>) -> Tensor<E>",
        Opcode.FMA,
        "`x * y + z`, rounded once.",
    ),
    (
        "div_rn<E: Float>(x: Tensor<E>, y: Tensor<E>) -> Tensor<E>",
        Opcode.DIV_RN,
        "`x / y`, correctly rounded.",
    ),
    (
        "umulhi(x: Tensor<u32>, y: Tensor<u32>) -> Tensor<u32>",
        Opcode.MULHI,
        "The high 32 bits of the product.",
    ),
    (
        "cdiv<E: Int>(x: Tensor<E>, div: Tensor<E>) -> Tensor<E>",
        Opcode.CDIV,
        "`x / div`, rounded up, whatever the signs.",
    ),
]:
    declare(_signature, _doc)(elementwise(_code))


@declare(
    "abs<E: Dtype>(x: Tensor<E>) -> Tensor<E>", "The absolute value. The lowest integer wraps to itself."
)
def absolute(c: Call, x: Value) -> Value:
    c.numbers(x=x)
    return c.b.apply(Opcode.ABS, x) if x.dtype.is_float or x.dtype.is_signed else x


@declare(
    "fdiv<E: Float>(x: Tensor<E>, y: Tensor<E>, ieee_rounding: const bool = false) -> Tensor<E>",
    "`x / y`, correctly rounded if `ieee_rounding`. Otherwise f32 may be 2 ulp off on the GPU.",
)
def fdiv(c: Call, x: Value, y: Value, ieee_rounding: bool) -> Value:
    return elementwise(Opcode.DIV_RN if ieee_rounding else Opcode.DIV)(c, x, y)


@declare("sigmoid<E: Float>(x: Tensor<E>) -> Tensor<E>", "`1 / (1 + exp(-x))`.")
def sigmoid(c: Call, x: Value) -> Value:
    b = c.b
    decay = b.apply(Opcode.EXP, b.apply(Opcode.NEG, in_f32(b, x)))
    y = b.apply(Opcode.DIV, 1, b.add(1, decay))
    if c.cx.is_differentiated:  # This form is cheaper, and cannot overflow.
        y = with_slopes(c.cx, y, [x], [b.mul(y, b.sub(1, y))])
    return b.cast(y, x.dtype)


def ignoring_nan(code: Opcode, b: Builder, x: Value, y: Value) -> Value:
    """MAX or MIN, which gives the other operand where one is NaN."""
    if not x.dtype.is_float:
        return b.apply(code, x, y)
    beats = b.apply(Opcode.GT if code is Opcode.MAX else Opcode.LT, y, x)
    return b.select(b.apply(Opcode.OR, beats, b.apply(Opcode.NE, x, x)), y, x)


@declare(
    "clamp<E: Num>(x: Tensor<E>, lo: Tensor<E>, hi: Tensor<E>) -> Tensor<E>",
    "`x.max(lo).min(hi)`, which ignores NaN: where `x` is NaN it gives `lo`.",
)
def clamp(c: Call, x: Value, lo: Value, hi: Value) -> Value:
    c.common_shape(x=x, lo=lo, hi=hi)
    clamped = ignoring_nan(Opcode.MIN, c.b, hi, ignoring_nan(Opcode.MAX, c.b, lo, x))
    return derived_as(c.cx, clamped, [x, lo, hi], partial(clamped_as_in_torch, c.b))


def clamped_as_in_torch(b: Builder, x: Value, lo: Value, hi: Value) -> Value:
    """A clamp that chooses `x` at a bound, so that `x` gets the whole gradient there, as in torch."""
    for code, bound in ((Opcode.GE, lo), (Opcode.LE, hi)):
        x = b.select(b.apply(Opcode.OR, b.apply(code, x, bound), b.apply(Opcode.NE, bound, bound)), x, bound)
    return x


@declare(
    "swizzle2d(i: i32, j: i32, size_i: i32, size_j: i32, size_g: i32) -> (i32, i32)",
    "Renumbers a row-major position so that it runs down the columns of each group of `size_g` rows.",
)
def swizzle2d(
    c: Call, i: Value, j: Value, size_i: Value, size_j: Value, size_g: Value
) -> tuple[Value, Value]:
    b = c.b
    position, group_size = b.add(b.mul(i, size_j), j), b.mul(size_g, size_j)
    first_row = b.mul(b.apply(Opcode.DIV, position, group_size), size_g)
    rows, within = (
        b.apply(Opcode.MIN, b.sub(size_i, first_row), size_g),
        b.apply(Opcode.REM, position, group_size),
    )
    return b.add(first_row, b.apply(Opcode.REM, within, rows)), b.apply(Opcode.DIV, within, rows)


@declare(
    "inline_asm_elementwise<E: Results>(asm: &str, constraints: &str, is_pure: const bool, pack: const i32, "
    "operands: _ = ()) -> Tensor<E>",
    "PTX on `pack` elements at a time, on the GPU only. `operands` is a tensor, or a tuple or array "
    "of tensors, "
    "which broadcast to the result's shape. Only teenyc has them; without any the result is a scalar. "
    "`E` is a dtype, or a tuple of dtypes for a tuple of results.",
)
def inline_asm(
    c: Call, asm: str, constraints: str, is_pure: bool, pack: int, operands: Object | None
) -> Value | tuple[Value, ...]:
    wanted = c.generics["E"]
    dtypes = [each.dtype for each in (wanted.arguments if wanted.name == "tuple" else [wanted]) if each.dtype]
    if len(dtypes) != (max(1, len(wanted.arguments)) if wanted.name == "tuple" else 1):
        raise c.error(Code.BAD_OPERAND, "", f"`{c.name}` gives numbers, not `{wanted}`")
    listed = operands.elements if isinstance(operands, Group) else [] if operands is None else [operands]
    values = [value for value in map(c.cx.built, listed) if isinstance(value, Value)]
    if len(values) != len(listed):
        raise c.error(Code.TYPE_MISMATCH, "operands", "the operands must be scalars or tensors")
    shape = common_shape(c.cx, [(value.shape, c.at("operands")) for value in values], c.span)
    result = Type(dtypes[0], shape)
    if not is_power_of_two(pack) or pack > result.size:
        raise c.error(
            Code.BAD_VALUE, "pack", f"`pack` must be a power of two within the {result.size} elements"
        )
    if padded(shape) != shape and not (is_pure and all(value.type.is_number for value in values)):
        message = "assembly that has effects or takes pointers needs sizes that are powers of two"
        raise c.error(Code.BAD_VALUE, "operands", message, notes=["it would also run on the tile's padding"])
    # Elements narrower than a register share one.
    registers = [
        max(1, pack * min(32, t.dtype.bits if t.is_number else 64) // 32)
        for t in (*map(Type, dtypes), *(v.type for v in values))
    ]
    entries = [entry for entry in map(str.strip, constraints.split(",")) if not entry.startswith("~")]
    outputs = sum(entry.startswith("=") for entry in entries)
    needed = sum(registers[: len(dtypes)]), sum(registers[len(dtypes) :])
    if (outputs, len(entries) - outputs) != needed:
        message = f"the constraints must name {needed[0]} output and {needed[1]} input registers"
        raise c.error(Code.BAD_VALUE, "constraints", message)
    stretched, more = [c.b.broadcast(value, shape) for value in values], " ".join(dtypes[1:]) or None
    results = c.b.emit(
        Opcode.INLINE_ASM,
        stretched,
        result,
        asm=asm,
        constraints=constraints,
        pure=is_pure,
        pack=pack,
        more=more,
    )
    return tuple(results) if wanted.name == "tuple" else results[0]
