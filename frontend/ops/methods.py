"""Methods. Those of Rust's scalars keep Rust's meaning, and work on tensors too."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ...ir.builder import Builder
from ...ir.codes import Code
from ...ir.diagnostics import Span
from ...ir.dtypes import FLOAT_FORMATS, DType
from ...ir.errors import error
from ...ir.nodes import Value
from ...ir.opcodes import Opcode
from ...ir.scalars import convert
from ...ir.types import Type
from ..source_types import Ty, scalar_type
from ..typecheck import conform
from ..values import Object
from .arithmetic import COMPARISONS, absolute, clamped_as_in_torch, ignoring_nan, in_f32
from .derivatives import derived_as
from .memory import offset_pointers
from .table import METHODS, STATIC_METHODS, Call, declare

_Formula = Callable[..., Value]


def _method(
    name: str, bound: str, others: str, doc: str, result: str = "E", like: _Formula | None = None
) -> Callable[[_Formula], _Formula]:
    """Declares a formula over a builder and operands of one type. `others` names those after `self`.

    `like` is a formula with the right derivative, for a method whose own ops would give another.
    """
    parameters = ", ".join(f"{parameter}: Tensor<E>" for parameter in ("self", *others.split()))

    def register(formula: _Formula) -> _Formula:
        def lower(c: Call, *operands: Value) -> Value:
            named = dict(zip(c.spans, operands, strict=True))
            c.numbers(**named)
            c.common_shape(**named)
            value = formula(c.b, *operands)
            return derived_as(c.cx, value, operands, partial(like, c.b)) if like else value

        declare(f"{name}<E: {bound}>({parameters}) -> Tensor<{result}>", doc, METHODS)(lower)
        return formula

    return register


def _apply(code: Opcode, b: Builder, *operands: Value) -> Value:
    return b.apply(code, *operands)


def _flat(b: Builder, x: Value) -> Value:
    return b.const(0, x.type)


@declare(
    "add_offsets<E: Dtype, I: Int>(self: Tensor<Pointer<E>>, offsets: Tensor<I>) -> Tensor<Pointer<E>>",
    "Moves pointers by a number of elements.",
    METHODS,
)
def add_offsets(c: Call, pointers: Value, offsets: Value) -> Value:
    c.common_shape(self=pointers, offsets=offsets)
    return offset_pointers(c.b, pointers, offsets)


@declare(
    "cast<E: Dtype, Dst: Dtype>(self: Tensor<E>) -> Tensor<Dst>",
    "`T::cast` with no options. Pointers keep their addresses and their bounds, and point to `Dst`.",
    METHODS,
)
def cast(c: Call, x: Value) -> Value:
    if x.type.is_pointer:
        return c.b.bitcast(x, c.dtype("Dst"))
    c.numbers(self=x)
    return c.b.cast(x, c.dtype("Dst"))


for _name, (_code, _symbol) in COMPARISONS.items():
    _method(_name, "Dtype", "other", f"`self {_symbol} other`.", "bool")(partial(_apply, _code))

for _name, _bound, _others, _code, _doc in [
    ("wrapping_add", "Int", "other", Opcode.ADD, "`+`, which always wraps."),
    ("wrapping_sub", "Int", "other", Opcode.SUB, "`-`, which always wraps."),
    ("wrapping_mul", "Int", "other", Opcode.MUL, "`*`, which always wraps."),
    ("wrapping_neg", "Int", "", Opcode.NEG, "Zero minus `self`."),
    ("div_ceil", "Int", "other", Opcode.CDIV, "The quotient, rounded up."),
    ("sqrt", "Float", "", Opcode.SQRT_RN, "The square root, correctly rounded."),
    ("powf", "Float", "power", Opcode.POW, "`self` to a float power."),
    ("mul_add", "Float", "a b", Opcode.FMA, "`self * a + b`, rounded once."),
    ("ln", "Float", "", Opcode.LOG, "The natural logarithm."),
    *((name, "Float", "", Opcode(name), f"`T::{name}`.") for name in ("exp", "exp2", "log2", "sin", "cos")),
    *((name, "Float", "", Opcode(name), f"`T::{name}`.") for name in ("atan", "tanh", "floor", "ceil")),
]:
    _method(_name, _bound, _others, _doc)(partial(_apply, _code))

declare("abs<E: Num>(self: Tensor<E>) -> Tensor<E>", "`T::abs`.", METHODS)(absolute)


@_method(
    "clamp",
    "Num",
    "lo hi",
    "Holds it between the two. Unlike in `T::clamp`, NaN stays NaN.",
    like=clamped_as_in_torch,
)
def _clamp(b: Builder, x: Value, lo: Value, hi: Value) -> Value:
    return b.apply(Opcode.MIN, b.apply(Opcode.MAX, x, lo), hi)


@_method("is_nan", "Float", "", "Whether it is NaN.", "bool")
def _is_nan(b: Builder, x: Value) -> Value:
    return b.apply(Opcode.NE, x, x)


@_method("is_finite", "Float", "", "Whether it is neither infinite nor NaN.", "bool")
def _is_finite(b: Builder, x: Value) -> Value:
    return b.less(b.apply(Opcode.ABS, x), math.inf)


@_method("is_infinite", "Float", "", "Whether it is infinite.", "bool")
def _is_infinite(b: Builder, x: Value) -> Value:
    return b.apply(Opcode.EQ, b.apply(Opcode.ABS, x), math.inf)


def _extreme(code: Opcode, c: Call, x: Value, y: Value) -> Value:
    b = c.b
    c.common_shape(self=x, other=y)
    if not (c.cx.is_differentiated and x.dtype.is_float) or None not in (x.constant, y.constant):
        return ignoring_nan(code, b, x, y)
    # The same value from the IR's own op, whose gradient shares a tie, and which `differentiate` recognises in a
    # softmax.
    return b.apply(code, b.select(_is_nan(b, x), y, x), b.select(_is_nan(b, y), x, y))


for _code, _word in ((Opcode.MAX, "larger"), (Opcode.MIN, "smaller")):
    declare(
        f"{_code}<E: Num>(self: Tensor<E>, other: Tensor<E>) -> Tensor<E>",
        f"The {_word}. Unlike `T::{_code}imum`, it ignores a NaN.",
        METHODS,
    )(partial(_extreme, _code))


@_method("recip", "Float", "", "`1 / self`, correctly rounded.")
def _recip(b: Builder, x: Value) -> Value:
    return b.apply(Opcode.DIV_RN, 1, x)


@_method("log10", "Float", "", "The logarithm to base 10.")
def _log10(b: Builder, x: Value) -> Value:
    return b.cast(b.mul(b.apply(Opcode.LOG2, in_f32(b, x)), math.log10(2)), x.dtype)


@_method(
    "ln_1p",
    "Float",
    "",
    "`ln(1 + self)`, which stays accurate near zero.",
    like=lambda b, x: b.apply(Opcode.LOG, b.add(x, 1)),
)
def _ln_1p(b: Builder, x: Value) -> Value:
    wide = in_f32(b, x)
    total = b.add(wide, 1)
    # What the addition rounded away, times the logarithm's slope.
    correction = b.apply(Opcode.DIV, b.sub(wide, b.sub(total, 1)), total)
    is_plain = b.all_of(b.less(0, total), b.less(total, 2**64))
    result = b.add(b.apply(Opcode.LOG, total), b.select(is_plain, correction, b.const(0, Type(wide.dtype))))
    return b.cast(b.select(b.apply(Opcode.EQ, total, 1), wide, result), x.dtype)


@_method(
    "exp_m1",
    "Float",
    "",
    "`exp(self) - 1`, which stays accurate near zero.",
    like=partial(_apply, Opcode.EXP),
)
def _exp_m1(b: Builder, x: Value) -> Value:
    wide = in_f32(b, x)
    terms = 15 if wide.dtype is DType.F64 else 8  # Enough of Taylor's series for 1/2.
    series = b.const(1 / math.factorial(terms), Type(wide.dtype))
    for power in reversed(range(1, terms)):
        series = b.apply(Opcode.FMA, series, wide, 1 / math.factorial(power))
    is_small = b.less(b.apply(Opcode.ABS, wide), 0.5)
    return b.cast(b.select(is_small, b.mul(series, wide), b.sub(b.apply(Opcode.EXP, wide), 1)), x.dtype)


@_method("trunc", "Float", "", "Rounds toward zero.")
def _trunc(b: Builder, x: Value) -> Value:
    return b.select(b.less(x, 0), b.apply(Opcode.CEIL, x), b.apply(Opcode.FLOOR, x))


@_method("fract", "Float", "", "`self - self.trunc()`.")
def _fract(b: Builder, x: Value) -> Value:
    return b.sub(x, _trunc(b, x))


def _size_or_its_negative(b: Builder, x: Value, sign: Value) -> Value:
    size, bits = b.apply(Opcode.ABS, x), b.bitcast(sign, DType.integer(sign.dtype.bits, signed=True))
    return b.select(b.less(bits, 0), b.apply(Opcode.NEG, size), size)


@_method(
    "copysign", "Float", "sign", "The size of `self`, with the sign of `sign`.", like=_size_or_its_negative
)
def _copysign(b: Builder, x: Value, sign: Value) -> Value:
    bits = DType.integer(x.dtype.bits, signed=True)
    size, sign = (
        b.apply(Opcode.AND, b.bitcast(x, bits), bits.max),
        b.apply(Opcode.AND, b.bitcast(sign, bits), bits.min),
    )
    return b.bitcast(b.apply(Opcode.OR, size, sign), x.dtype)


@_method("round", "Float", "", "Rounds to the nearest integer, and halves away from zero.", like=_flat)
def _round(b: Builder, x: Value) -> Value:
    size = b.apply(Opcode.ABS, x)
    whole = b.apply(Opcode.FLOOR, size)
    return _copysign(b, b.select(b.apply(Opcode.GE, b.sub(size, whole), 0.5), b.add(whole, 1), whole), x)


@_method(
    "signum", "Num", "", "-1, 0 or 1 for integers. For floats, 1 with the sign of `self`, or NaN.", like=_flat
)
def _signum(b: Builder, x: Value) -> Value:
    if x.dtype.is_float:
        return b.select(_is_nan(b, x), x, _copysign(b, b.const(1, x.type), x))
    return b.sub(b.cast(b.apply(Opcode.GT, x, 0), x.dtype), b.cast(b.less(x, 0), x.dtype))


@_method("rem_euclid", "Num", "other", "The remainder that is never negative.")
def _rem_euclid(b: Builder, x: Value, y: Value) -> Value:
    rest = b.apply(Opcode.REM, x, y)
    return (
        b.select(b.less(rest, 0), b.add(rest, b.apply(Opcode.ABS, y)), rest)
        if x.dtype.min or x.dtype.is_float
        else rest
    )


@_method("div_euclid", "Int", "other", "The quotient that goes with `rem_euclid`.")
def _div_euclid(b: Builder, x: Value, y: Value) -> Value:
    quotient = b.apply(Opcode.DIV, x, y)
    return b.select(b.less(b.apply(Opcode.REM, x, y), 0), b.sub(quotient, _signum(b, y)), quotient)


@_method("saturating_add", "Int", "other", "The sum, held at the type's limits.")
def _saturating_add(b: Builder, x: Value, y: Value) -> Value:
    total, falls = b.add(x, y), b.less(y, 0)
    limit = b.select(falls, b.const(x.dtype.min, y.type), x.dtype.max)
    return b.select(b.apply(Opcode.NE, b.less(total, x), falls), limit, total)


@_method("saturating_sub", "Int", "other", "The difference, held at the type's limits.")
def _saturating_sub(b: Builder, x: Value, y: Value) -> Value:
    total, rises = b.sub(x, y), b.less(y, 0)
    limit = b.select(rises, b.const(x.dtype.max, y.type), x.dtype.min)
    return b.select(b.apply(Opcode.NE, b.apply(Opcode.GT, total, x), rises), limit, total)


@_method("is_power_of_two", "Int", "", "Whether it is a power of two.", "bool")
def _is_power_of_two(b: Builder, x: Value) -> Value:
    return b.all_of(b.apply(Opcode.GT, x, 0), b.apply(Opcode.EQ, b.apply(Opcode.AND, x, b.sub(x, 1)), 0))


def _filled_below(b: Builder, x: Value) -> Value:
    """The integer with every bit below its highest set bit also set."""
    for bit in range(x.dtype.bits.bit_length() - 1):
        x = b.apply(Opcode.OR, x, b.apply(Opcode.SHR, x, 1 << bit))
    return x


@_method("next_power_of_two", "Int", "", "The smallest power of two that is at least `self`.")
def _next_power_of_two(b: Builder, x: Value) -> Value:
    return b.add(_filled_below(b, b.sub(b.apply(Opcode.MAX, x, 1), 1)), 1)


@_method("next_multiple_of", "Int", "other", "Rounds up to a multiple of `other`.")
def _next_multiple_of(b: Builder, x: Value, y: Value) -> Value:
    return b.mul(b.apply(Opcode.CDIV, x, y), y)


@_method("count_ones", "Int", "", "How many bits are set.", "u32")
def _count_ones(b: Builder, x: Value) -> Value:
    x = b.cast(x, DType.integer(x.dtype.bits, signed=False))
    for width in (1 << bit for bit in range(x.dtype.bits.bit_length() - 1)):
        low_halves = x.dtype.max // ((1 << width) + 1)
        x = b.add(*(b.apply(Opcode.AND, part, low_halves) for part in (x, b.apply(Opcode.SHR, x, width))))
    return b.cast(x, DType.U32)


@_method("leading_zeros", "Int", "", "How many bits are clear above the highest that is set.", "u32")
def _leading_zeros(b: Builder, x: Value) -> Value:
    return b.sub(x.dtype.bits, _count_ones(b, _filled_below(b, x)))


@_method("trailing_zeros", "Int", "", "How many bits are clear below the lowest that is set.", "u32")
def _trailing_zeros(b: Builder, x: Value) -> Value:
    return _count_ones(b, b.apply(Opcode.AND, b.apply(Opcode.NOT, x), b.sub(x, 1)))


@_method("ilog2", "Int", "", "The logarithm to base 2 of a positive number, rounded down.", "u32")
def _ilog2(b: Builder, x: Value) -> Value:
    return b.sub(_count_ones(b, _filled_below(b, x)), 1)


def _power(b: Builder, x: Value, exponent: Value) -> Value:
    """An integer power, by repeated squaring. A constant exponent folds down to a few products."""
    known = exponent.constant
    result = None
    for bit in range(32 if known is None else int(known).bit_length()):
        is_set = b.apply(Opcode.NE, b.apply(Opcode.AND, exponent, 1 << bit), 0)
        if is_set.constant is not False:
            result = b.select(is_set, b.mul(result, x) if result else x, result or 1)
        x = b.mul(x, x)
    return result or b.const(1, x.type)


@declare("pow<E: Int>(self: Tensor<E>, power: u32) -> Tensor<E>", "`self` to a power, wrapping.", METHODS)
def integer_power(c: Call, x: Value, power: Value) -> Value:
    return _power(c.b, x, power)


@declare("powi<E: Float>(self: Tensor<E>, power: i32) -> Tensor<E>", "`self` to an integer power.", METHODS)
def float_power(c: Call, x: Value, power: Value) -> Value:
    b = c.b
    result = _power(b, in_f32(b, x), b.cast(b.apply(Opcode.ABS, power), DType.U32))
    return b.cast(b.select(b.less(power, 0), _recip(b, result), result), x.dtype)


def _rotate(first: Opcode, second: Opcode, c: Call, x: Value, count: Value) -> Value:
    b = c.b
    bits = b.cast(x, DType.integer(x.dtype.bits, signed=False))
    count = b.cast(count, bits.dtype)
    return b.cast(
        b.apply(Opcode.OR, b.apply(first, bits, count), b.apply(second, bits, b.sub(0, count))), x.dtype
    )


for _name, _codes in (("left", (Opcode.SHL, Opcode.SHR)), ("right", (Opcode.SHR, Opcode.SHL))):
    declare(
        f"rotate_{_name}<E: Int>(self: Tensor<E>, count: u32) -> Tensor<E>",
        f"Rotates the bits {_name}.",
        METHODS,
    )(partial(_rotate, *_codes))


@declare(
    "to_bits<E: Float>(self: Tensor<E>) -> _", "The bits, as the unsigned type of the same width.", METHODS
)
def to_bits(c: Call, x: Value) -> Value:
    return c.b.bitcast(x, DType.integer(x.dtype.bits, signed=False))


@declare("from_bits<E: Float>(bits: _) -> E", "The inverse of `to_bits`.", STATIC_METHODS)
def from_bits(c: Call, bits: Object) -> Value:
    unsigned = scalar_type(DType.integer(c.dtype("E").bits, signed=False))
    return c.b.bitcast(conform(c.cx, bits, Ty("Tensor", (unsigned,)), c.at("bits")), c.dtype("E"))


@declare("from_f64<E: Num>(value: f64) -> E", "`value as E`.", STATIC_METHODS)
@declare("from_f32<E: Num>(value: f32) -> E", "`value as E`.", STATIC_METHODS)
def from_float(c: Call, value: Value) -> Value:
    return c.b.cast(value, c.dtype("E"))


def require_lossless(source: DType, target: DType, span: Span) -> None:
    if source is target or source is DType.BOOL:
        return
    if target.is_float:
        fits = source.bits < target.bits and (source.is_float or source.bits <= FLOAT_FORMATS[target].digits)
    else:
        fits = source.is_int and target.min <= source.min and source.max <= target.max
    if not fits:
        message = f"`{source}` does not convert into `{target}` without loss"
        raise error(Code.TYPE_MISMATCH, message, span, help=f"convert it with `as {target}`")


@declare(
    "from<E: Dtype, Src: Dtype>(value: Tensor<Src>) -> Tensor<E>",
    "A conversion that loses nothing.",
    STATIC_METHODS,
)
def from_narrower(c: Call, value: Value) -> Value:
    c.numbers(value=value)
    if value.constant is None or convert(value.constant, c.dtype("E")) != value.constant:
        require_lossless(value.dtype, c.dtype("E"), c.span)
    return c.b.cast(value, c.dtype("E"))
