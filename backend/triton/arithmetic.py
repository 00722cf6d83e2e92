"""TTIR for elementwise ops and casts, with Rust's meaning where MLIR leaves it open."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...ir.dtypes import DType
from ...ir.opcodes import COMPARISONS, Opcode
from ...ir.scalars import fp8_bits
from ...ir.types import Kind, Shape, Type, pointer_to
from .bindings import GLOBAL_MEMORY, ir

Handle = Any

_TYPE_NAMES = {
    DType.F16: "half",
    DType.BF16: "bf16",
    DType.F32: "float",
    DType.F64: "double",
    DType.F8E4M3: "fp8e4nv",
    DType.F8E5M2: "fp8e5",
}
_CONSTANT_NAMES = {DType.F16: "fp16", DType.BF16: "bf16", DType.F32: "fp32", DType.F64: "fp64"}
_LOG2_E = 1.4426950408889634


class Tile(NamedTuple):
    """A TTIR value with our type, since MLIR's integers have no sign."""

    handle: Handle
    type: Type


class Arithmetic:
    def __init__(self, builder: Any, arch: int) -> None:
        self.builder, self.arch = builder, arch

    def type_of(self, type_: Type) -> Any:
        builder = self.builder
        # Memory holds a bool in a byte.
        if type_.is_list:  # It is passed as the address of its table.
            return self.type_of(pointer_to(DType.I64 if type_.kind is Kind.POINTERS else type_.dtype))
        dtype = DType.I8 if type_.is_pointer and type_.dtype is DType.BOOL else type_.dtype
        element = getattr(builder, f"get_{_TYPE_NAMES.get(dtype, f'int{dtype.bits}')}_ty")()
        if type_.is_pointer:
            element = builder.get_ptr_ty(element, GLOBAL_MEMORY)
        block = builder.get_block_ty(element, list(type_.shape)) if type_.shape else element
        return builder.create_tensor_descriptor_type(block, dtype.is_signed) if type_.is_descriptor else block

    def constant(self, value: int | float, dtype: DType, shape: Shape = ()) -> Tile:
        if dtype is DType.BOOL:
            scalar = self.builder.get_int1(bool(value))
        elif dtype.is_fp8 and (bits := fp8_bits(value, dtype)):
            scalar = self.bitcast(self.constant(bits, DType.I8), dtype).handle
        elif dtype.is_fp8:
            scalar = self.builder.get_null_value(self.type_of(Type(dtype)))
        elif dtype.is_half:  # The builder would round these to six decimal places.
            scalar = self.builder.create_fp_trunc(self.builder.get_fp32(value), self.type_of(Type(dtype)))
        elif dtype.is_float:
            scalar = getattr(self.builder, f"get_{_CONSTANT_NAMES[dtype]}")(value)
        else:
            half = 1 << (dtype.bits - 1)
            scalar = getattr(self.builder, f"get_int{dtype.bits}")((int(value) + half) % (2 * half) - half)
        type_ = Type(dtype, shape)
        return Tile(self.builder.create_splat(self.type_of(type_), scalar) if shape else scalar, type_)

    def apply(self, code: Opcode, first: Tile, *others: Tile | int | float) -> Tile:
        """Plain numbers take the first operand's type."""
        dtype, shape = first.type.dtype, first.type.shape
        operands = [first, *(x if isinstance(x, Tile) else self.constant(x, dtype, shape) for x in others)]
        if code is Opcode.FMA and dtype is DType.BF16 and self.arch < 80:  # The card has no such instruction.
            return self.cast(
                self._rounding_to_odd("fmaf", *(self.cast(x, DType.F32) for x in operands)), dtype
            )
        if dtype.is_half and code not in (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.NEG, Opcode.FMA):
            wide = self.apply(code, *(self.cast(operand, DType.F32) for operand in operands))
            return wide if code in COMPARISONS else self.cast(wide, dtype)
        rule = (FLOAT_RULES if dtype.is_float else INTEGER_RULES)[code]
        return Tile(rule(self, *operands), Type(DType.BOOL, shape) if code in COMPARISONS else first.type)

    def select(self, condition: Tile, a: Tile, b: Tile) -> Tile:
        return Tile(self.builder.create_select(condition.handle, a.handle, b.handle), a.type)

    def bitcast(self, value: Tile, dtype: DType) -> Tile:
        type_ = value.type._replace(dtype=dtype)
        if type_.is_pointer:
            return self._repointed(value, type_)
        if not dtype.is_float and not value.type.dtype.is_float:
            return Tile(value.handle, type_)
        return Tile(self.builder.create_bitcast(value.handle, self.type_of(type_)), type_)

    def _repointed(self, pointers: Tile, type_: Type) -> Tile:
        builder, target = self.builder, self.type_of(type_)
        if not type_.shape or type_.dtype.bytes == pointers.type.dtype.bytes:
            return Tile(builder.create_bitcast(pointers.handle, target), type_)
        # Go through integers, or Triton would assume that lanes which were consecutive elements still are.
        words = Type(DType.I64, type_.shape)
        addresses = Tile(builder.create_ptr_to_int(pointers.handle, self.type_of(words)), words)
        return Tile(
            builder.create_int_to_ptr(self.assembly("mov.b64 $0, $1;", "=l,l", addresses), target), type_
        )

    def library(self, name: str, dtype: DType, *operands: Tile) -> Handle:
        result = self.type_of(Type(dtype, operands[0].type.shape))
        return self.builder.create_extern_elementwise(
            "", "", f"__nv_{name}", [x.handle for x in operands], result, True
        )

    def assembly(self, text: str, constraints: str, value: Tile) -> Handle:
        """One pure instruction for each lane, which LLVM cannot see into. The result has the value's type."""
        types = [self.type_of(value.type)]
        return self.builder.create_inline_asm(text, constraints, [value.handle], types, True, 1).get_result(0)

    def cast(self, value: Tile, dtype: DType, toward_zero: bool = False) -> Tile:
        builder, source, type_ = self.builder, value.type.dtype, Type(dtype, value.type.shape)
        if source is dtype:
            return value
        if source.is_fp8 or dtype.is_fp8:  # `lower_fp8` has left only the casts that are one instruction.
            rounding = ir.ROUNDING_MODE.RTNE if dtype.is_fp8 else None
            return Tile(builder.create_fp_to_fp(value.handle, self.type_of(type_), rounding), type_)
        if dtype is DType.BOOL:
            return self.apply(Opcode.NE, value, 0)
        if source.is_half and dtype is not DType.F32:
            return self.cast(self.cast(value, DType.F32), dtype)
        if source.is_float and dtype.is_int:
            return self._saturate(value, dtype)
        if toward_zero and source is DType.F64:
            return self.cast(
                Tile(self.library("double2float_rz", DType.F32, value), type_._replace(dtype=DType.F32)),
                dtype,
                True,
            )
        if dtype.is_half and source is not DType.F32 and not toward_zero:
            return self.cast(self._to_f32_rounding_to_odd(value), dtype)
        target = self.type_of(type_)
        if toward_zero:
            handle = builder.create_fp_to_fp(value.handle, target, ir.ROUNDING_MODE.RTZ)
        elif source.is_float:
            handle = (builder.create_fp_ext if dtype.bits > source.bits else builder.create_fp_trunc)(
                value.handle, target
            )
        elif dtype.is_float:
            handle = (builder.create_si_to_fp if source.is_signed else builder.create_ui_to_fp)(
                value.handle, target
            )
        else:
            same_width = source.bits == dtype.bits
            handle = (
                value.handle
                if same_width
                else builder.create_int_cast(value.handle, target, source.is_signed)
            )
        return Tile(handle, type_)

    def _to_f32_rounding_to_odd(self, value: Tile) -> Tile:
        """Converts to f32, rounding to odd, so that a later rounding to 16 bits is not a double rounding."""
        source = value.type.dtype
        if source.bits <= 16:
            return self.cast(value, DType.F32)
        name = {DType.F64: "double", DType.I32: "int", DType.U32: "uint", DType.I64: "ll", DType.U64: "ull"}[
            source
        ]
        return self._rounding_to_odd(f"{name}2float", value)

    def _rounding_to_odd(self, function: str, *operands: Tile) -> Tile:
        type_ = Type(DType.F32, operands[0].type.shape)
        down, up = (
            self.bitcast(Tile(self.library(f"{function}_{mode}", DType.F32, *operands), type_), DType.U32)
            for mode in ("rd", "ru")
        )
        is_odd = self.cast(self.apply(Opcode.AND, down, 1), DType.BOOL)
        return self.bitcast(self.select(is_odd, down, up), DType.F32)

    def _saturate(self, value: Tile, dtype: DType) -> Tile:
        type_ = Type(dtype, value.type.shape)
        convert = self.builder.create_fp_to_si if dtype.is_signed else self.builder.create_fp_to_ui
        result = Tile(convert(value.handle, self.type_of(type_)), type_)
        for code, bound, limit in ((Opcode.LE, dtype.min, dtype.min), (Opcode.GE, dtype.max + 1, dtype.max)):
            result = self.select(
                self.apply(code, value, float(bound)), self.constant(limit, dtype, type_.shape), result
            )
        return self.select(self.apply(Opcode.NE, value, value), self.constant(0, dtype, type_.shape), result)


Rule = Callable[..., Handle]


def _direct(name: str, unsigned: str = "") -> Rule:
    def rule(math: Arithmetic, *operands: Tile) -> Handle:
        chosen = name if operands[0].type.dtype.is_signed or not unsigned else unsigned
        return getattr(math.builder, f"create_{chosen}")(*(operand.handle for operand in operands))

    return rule


def _library(name: str, in_f32: Rule | None = None) -> Rule:
    def rule(math: Arithmetic, *operands: Tile) -> Handle:
        if operands[0].type.dtype is DType.F64:
            return math.library(name, DType.F64, *operands)
        return in_f32(math, *operands) if in_f32 else math.library(f"{name}f", DType.F32, *operands)

    return rule


def _power_of_two(math: Arithmetic, a: Tile) -> Handle:
    """`exp2` in one instruction, which flushes subnormal results. Keeping them would take three more."""
    return math.assembly("ex2.approx.ftz.f32 $0, $1;", "=f,f", a)


def _power_of_e(math: Arithmetic, a: Tile) -> Handle:
    return _power_of_two(math, math.apply(Opcode.MUL, a, _LOG2_E))


def _shift(name: str, unsigned: str) -> Rule:
    return lambda math, a, b: _direct(name, unsigned)(
        math, a, math.apply(Opcode.AND, b, a.type.dtype.bits - 1)
    )


def _division(code: Opcode, signed: str, unsigned: str) -> Rule:
    def rule(math: Arithmetic, a: Tile, b: Tile) -> Handle:
        if not a.type.shape or not a.type.dtype.is_signed:
            return _direct(signed, unsigned)(math, a, b)
        # Triton's axis analysis gets the signed ops wrong on a tile that runs below zero.
        magnitudes = [math.apply(Opcode.ABS, x).handle for x in (a, b)]
        result = Tile(getattr(math.builder, f"create_{unsigned}")(*magnitudes), a.type)
        sign = math.apply(Opcode.XOR, a, b) if code is Opcode.DIV else a
        return math.select(math.apply(Opcode.LT, sign, 0), math.apply(Opcode.NEG, result), result).handle

    return rule


def _ceiling_division(math: Arithmetic, a: Tile, b: Tile) -> Handle:
    quotient = math.apply(Opcode.DIV, a, b)
    rest = math.apply(Opcode.SUB, a, math.apply(Opcode.MUL, quotient, b))
    rounds_up = math.apply(Opcode.NE, rest, 0)
    if a.type.dtype.is_signed:
        rounds_up = math.apply(
            Opcode.AND, rounds_up, math.apply(Opcode.GE, math.apply(Opcode.XOR, rest, b), 0)
        )
    return math.apply(Opcode.ADD, quotient, math.cast(rounds_up, a.type.dtype)).handle


def _negate_integer(math: Arithmetic, a: Tile) -> Handle:
    return math.apply(Opcode.SUB, math.constant(0, a.type.dtype, a.type.shape), a).handle


def _absolute_integer(math: Arithmetic, a: Tile) -> Handle:
    return math.builder.create_iabs(a.handle) if a.type.dtype.is_signed else a.handle


_ORDERINGS = (Opcode.LT, Opcode.LE, Opcode.GT, Opcode.GE)

INTEGER_RULES: dict[Opcode, Rule] = {
    **{
        code: _direct(code)
        for code in (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.AND, Opcode.OR, Opcode.XOR)
    },
    **{code: _direct(f"icmpS{code.name}", f"icmpU{code.name}") for code in _ORDERINGS},
    Opcode.EQ: _direct("icmpEQ"),
    Opcode.NE: _direct("icmpNE"),
    Opcode.DIV: _division(Opcode.DIV, "sdiv", "udiv"),
    Opcode.REM: _division(Opcode.REM, "srem", "urem"),
    Opcode.CDIV: _ceiling_division,
    Opcode.MULHI: _direct("umulhi"),
    Opcode.MIN: _direct("minsi", "minui"),
    Opcode.MAX: _direct("maxsi", "maxui"),
    Opcode.SHL: _shift("shl", "shl"),
    Opcode.SHR: _shift("ashr", "lshr"),
    Opcode.NEG: _negate_integer,
    Opcode.NOT: lambda math, a: math.apply(Opcode.XOR, a, -1).handle,
    Opcode.ABS: _absolute_integer,
}

FLOAT_RULES: dict[Opcode, Rule] = {
    **{code: _direct(f"f{code}") for code in (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.DIV, Opcode.ABS)},
    **{code: _direct(f"fcmpO{code.name}") for code in (*_ORDERINGS, Opcode.EQ)},
    Opcode.NE: _direct("fcmpUNE"),
    **{code: _direct(code) for code in (Opcode.FLOOR, Opcode.CEIL, Opcode.FMA)},
    Opcode.EXP: _library("exp", _power_of_e),
    Opcode.EXP2: _library("exp2", _power_of_two),
    Opcode.SQRT: _library("sqrt", _direct("sqrt")),
    **{code: _library(code) for code in (Opcode.LOG, Opcode.LOG2, Opcode.SIN, Opcode.COS, Opcode.RSQRT)},
    **{code: _library(code) for code in (Opcode.ATAN, Opcode.TANH, Opcode.ERF, Opcode.POW)},
    Opcode.REM: _library("fmod"),
    Opcode.DIV_RN: _library("ddiv_rn", _direct("precise_divf")),
    Opcode.SQRT_RN: _library("dsqrt_rn", _direct("precise_sqrt")),
    Opcode.MIN: _direct("minimumf"),
    Opcode.MAX: _direct("maximumf"),
    Opcode.NEG: lambda math, a: math.apply(Opcode.MUL, a, -1.0).handle,  # 0 - x loses the sign of zero.
}
