"""Matrix products."""

from __future__ import annotations

from ...ir.builder import Builder
from ...ir.codes import Code
from ...ir.dtypes import DType
from ...ir.nodes import Value
from ...ir.opcodes import Opcode, Precision
from ...ir.rules import DOT_ACCUMULATORS
from ...ir.types import Type
from ..values import Loose
from .shapes import joined
from .table import Call, declare

_FORMAT_BITS = {"E4M3": 8, "E5M2": 8, "E2M1x2": 4, "E2M1x4": 4, "BF16x2": 16, "Int8": 8, "UInt8": 8}

_FORMAT_DTYPES = {"E4M3": DType.F8E4M3, "E5M2": DType.F8E5M2, "BF16x2": DType.BF16}


def _operand_type(source: DType, output: DType) -> DType:
    """The narrowest type whose products are summed at least as exactly as the output holds them."""
    if output.bits == 64 or (output.is_float and source.is_int and source.bits == 64):
        return DType.F64 if output.is_float else DType.I64
    if source.is_float:
        return source
    return DType.F32 if output.is_float else DType.I8 if source is DType.I8 else DType.I32


def _product(
    c: Call, names: tuple[str, str], a: Value, b: Value, acc: Value | None, precision: Precision
) -> Value:
    for name, matrix in zip(names, (a, b), strict=True):
        if matrix.type.rank not in (2, 3):
            raise c.bad_shape(name, matrix, "a matrix, or a batch of matrices")
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        problem = "batch" if a.shape[:-2] != b.shape[:-2] else "inner"
        raise c.disagreement(
            f"the matrices' {problem} sizes differ", **{names[0]: a.shape, names[1]: b.shape}
        )
    total = Type(DOT_ACCUMULATORS.get(a.dtype, a.dtype), c.shape((*a.shape[:-1], b.shape[-1])))
    start = c.b.cast(c.stretched("acc", acc, "", total.shape), total.dtype) if acc else c.b.const(0, total)
    return c.b.cast(c.b.one(Opcode.DOT, [a, b, start], precision=precision), c.dtype("O"))


@declare(
    "dot<E: Num, O: Num>(a: Tensor<E>, b: Tensor<E>, acc: Option<Tensor<O>> = None, "
    "precision: InputPrecision = IEEE, "
    "max_imprecise: Option<i32> = None) -> Tensor<O>",
    "`a` times `b`, plus `acc`, for matrices or batches of them. Narrow types are summed in 32 bits. "
    "`precision` counts for f32 and fp8. In f32, `TF32` cuts each operand's last 13 "
    "bits off, which shrinks every product. `TF32Rounded` rounds them as cuBLAS does, and only teenyc has it. "
    "In fp8, `TF32` with no `max_imprecise` lets the tensor cores [keep the total](language.md#fp8).",
)
def dot(c: Call, a: Value, b: Value, acc: Value | None, precision: str, max_imprecise: Value | None) -> Value:
    source, output = a.dtype, c.dtype("O")
    if source.is_float and output.is_int:
        raise c.error(Code.BAD_OPERAND, "", f"a product of `{source}` cannot accumulate in `{output}`")
    operand = _operand_type(source, output)
    chosen = Precision(precision.lower()) if operand is source else Precision.IEEE
    if source.is_fp8 and (chosen is not Precision.TF32 or max_imprecise):
        chosen = Precision.IEEE
    return _product(c, ("a", "b"), c.b.cast(a, operand), c.b.cast(b, operand), acc, chosen)


def _unpacked(b: Builder, packed: Value, bits: int) -> Value:
    """Each field of that many bits as a u32, the lowest first, along the last axis."""
    width = packed.dtype.bits
    fields = b.cast(packed, DType.integer(width, signed=False))
    while width > bits:
        width //= 2
        pairs = joined(b, b.apply(Opcode.AND, fields, (1 << width) - 1), b.apply(Opcode.SHR, fields, width))
        fields = b.reshape(pairs, (*fields.shape[:-1], 2 * fields.shape[-1]))
    return b.cast(fields, DType.U32)


def _small_float(b: Builder, fields: Value, exponent_bits: int, mantissa_bits: int) -> Value:
    """Moves the fields into an f16, where subnormals line up too, and corrects the exponent's bias."""
    sign_bit = exponent_bits + mantissa_bits
    magnitude = b.apply(Opcode.SHL, b.apply(Opcode.AND, fields, (1 << sign_bit) - 1), 10 - mantissa_bits)
    sign = b.apply(Opcode.SHL, b.apply(Opcode.SHR, fields, sign_bit), 15)
    half = b.bitcast(b.cast(b.apply(Opcode.OR, sign, magnitude), DType.U16), DType.F16)
    return b.mul(b.cast(half, DType.F32), 2.0 ** (16 - (1 << (exponent_bits - 1))))


def _decoded(b: Builder, fields: Value, format_: str) -> Value:
    match format_:
        case "E4M3":
            is_nan = b.apply(Opcode.EQ, b.apply(Opcode.AND, fields, 0x7F), 0x7F)
            return b.select(is_nan, float("nan"), _small_float(b, fields, 4, 3))
        case "E5M2":
            return _small_float(b, fields, 5, 2)
        case "BF16x2":
            return b.bitcast(b.apply(Opcode.SHL, fields, 16), DType.F32)
        case "Int8" | "UInt8":
            return b.cast(b.cast(fields, DType.I8 if format_ == "Int8" else DType.U8), DType.F32)
    return _small_float(b, fields, 2, 1)


def _scaled(c: Call, name: str, packed: Value, scale: Value | None, format_: str) -> Value:
    """The f32 values of an operand whose last axis is the inner one."""
    b, bits = c.b, _FORMAT_BITS[format_]
    if packed.dtype is _FORMAT_DTYPES.get(format_):
        values = b.cast(packed, DType.F32)
    elif packed.dtype.is_int and packed.dtype.bits >= bits:
        c.shape((*packed.shape[:-1], packed.shape[-1] * packed.dtype.bits // bits), name)
        values = _decoded(b, _unpacked(b, packed, bits), format_)
    else:
        raise c.error(Code.BAD_OPERAND, name, f"`{packed.dtype}` elements cannot hold the format `{format_}`")
    if scale is None:
        return values
    if scale.dtype is DType.BOOL or not scale.type.is_number:
        raise c.error(Code.BAD_OPERAND, f"{name}_scale", "a scale is an integer or a float")
    if scale.shape[:-1] != values.shape[:-1] or values.shape[-1] % scale.shape[-1]:
        need = f"a scale of shape {[*values.shape[:-1]]} by a divisor of the inner size, {values.shape[-1]}"
        raise c.bad_shape(f"{name}_scale", scale, need)
    if scale.dtype.is_float:
        factors = b.cast(scale, DType.F32)
    else:
        exponent = b.apply(Opcode.AND, b.cast(scale, DType.U32), 0xFF)
        factors = b.bitcast(b.apply(Opcode.MAX, b.apply(Opcode.SHL, exponent, 23), 1 << 22), DType.F32)
        factors = b.select(b.apply(Opcode.EQ, exponent, 0xFF), float("nan"), factors)
    groups = b.reshape(values, (*scale.shape, values.shape[-1] // scale.shape[-1]))
    return b.reshape(b.mul(groups, b.expand_dims(factors, scale.type.rank)), values.shape)


@declare(
    "dot_scaled<E: Num, S: Num, O: Float>(lhs: Tensor<E>, lhs_scale: Tensor<S> | Option<Tensor<_>>, "
    "lhs_format: DotFormat, rhs: Tensor<E> | Tensor<_>, rhs_scale: Tensor<S> | Tensor<_> | Option<Tensor<_>>, "
    "rhs_format: DotFormat, acc: Option<Tensor<O>> = None, "
    "fast_math: const bool = false) -> Tensor<O>",
    "A product of block-scaled matrices, `[M, K]` by `[K, N]`. Integer elements hold as many values of their "
    "format as fit, the lowest bits first, along K; `E4M3`, `E5M2` and `BF16x2` also take their own dtypes. "
    "The scales are `[M, G]` and "
    "`[N, G]`, one for each K / G values. An integer scale `s` means 2^(s - 127), or NaN for 255; a float "
    "scale is the factor itself, and `None` is 1.",
)
def dot_scaled(
    c: Call,
    lhs: Value,
    lhs_scale: Value | Loose | None,
    lhs_format: str,
    rhs: Value,
    rhs_scale: Value | Loose | None,
    rhs_format: str,
    acc: Value | None,
    fast_math: bool,
) -> Value:
    b = c.b
    for name, matrix in (("lhs", lhs), ("rhs", rhs)):
        if matrix.type.rank not in (2, 3):
            raise c.bad_shape(name, matrix, "a matrix, or a batch of matrices")
    c.numbers(rhs=rhs)
    lhs_scale, rhs_scale = (
        each.build(b) if isinstance(each, Loose) else each for each in (lhs_scale, rhs_scale)
    )
    swap = [0, 2, 1] if rhs.type.rank == 3 else [1, 0]
    left = _scaled(c, "lhs", lhs, lhs_scale, lhs_format)
    right = _scaled(c, "rhs", b.transpose(rhs, swap), rhs_scale, rhs_format)
    # Every format has at most 8 significant bits, so bf16 holds any of its values times a power of two.
    operand = (
        DType.F32 if any(scale and scale.dtype.is_float for scale in (lhs_scale, rhs_scale)) else DType.BF16
    )
    left, right = b.cast(left, operand), b.transpose(b.cast(right, operand), swap)
    return _product(c, ("lhs", "rhs"), left, right, acc, Precision.IEEE)
