"""Wraps LLVM values with Python's operators, so that numerical code reads like mathematics."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from llvmlite import ir

from ..llvm import F32, F64, I32, I64, Builder, LlvmType, Register, constant, element_of, lanes_of, like

Operand: TypeAlias = "Term | float"


class Format(NamedTuple):
    """How f32 or f64 is laid out."""

    real: LlvmType
    integer: LlvmType
    bits: int
    fraction: int
    """How many bits are stored of the significand."""
    bias: int

    @property
    def sign_mask(self) -> int:
        return -1 << self.bits - 1

    @property
    def exponent_mask(self) -> int:
        return 2 * self.bias + 1 << self.fraction

    @property
    def least_normal(self) -> float:
        return float(2.0 ** (1 - self.bias))

    @property
    def largest(self) -> float:
        return float(2.0**self.bias * (2 - 2.0**-self.fraction))


SINGLE, DOUBLE = Format(F32, I32, 32, 23, 127), Format(F64, I64, 64, 52, 1023)


class Term:
    """A scalar or a vector. Integers count as signed, and a comparison with NaN is false."""

    def __init__(self, b: Builder, register: Register) -> None:
        self.b, self.register = b, register
        self.element = element_of(register.type)
        self.is_float = not isinstance(self.element, ir.IntType)

    @property
    def format(self) -> Format:
        return DOUBLE if self.element in (F64, I64) else SINGLE

    @property
    def lanes(self) -> int:
        return lanes_of(self.register)

    @property
    def on_x86(self) -> bool:
        return self.b.processor.machine == "x86_64"

    def of(self, other: Operand) -> Term:
        """A Python number as a constant of this term's type. A term is returned unchanged."""
        return other if isinstance(other, Term) else Term(self.b, constant(self.register.type, other))

    def op(self, instruction: str, *others: Operand) -> Term:
        operands = (self.of(other).register for other in others)
        return Term(self.b, getattr(self.b, instruction)(self.register, *operands))

    def intrinsic(self, name: str, *others: Operand) -> Term:
        return Term(self.b, self.b.lanewise(name, self.register, *(self.of(x).register for x in others)))

    def to(self, instruction: str, element: LlvmType) -> Term:
        """Converted by that instruction, unless it has the type already."""
        return Term(self.b, getattr(self.b, instruction)(self.register, like(self.register, element)))

    def compare(self, relation: str, other: Operand) -> Term:
        instruction = self.b.fcmp_ordered if self.is_float else self.b.icmp_signed
        return Term(self.b, instruction(relation, self.register, self.of(other).register))

    def __add__(self, other: Operand) -> Term:
        return self.op("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Term:
        return self.op("fsub" if self.is_float else "sub", other)

    def __rsub__(self, other: Operand) -> Term:
        return self.of(other) - self

    def __mul__(self, other: Operand) -> Term:
        return self.op("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Term:
        return self.op("fdiv", other)

    def __rtruediv__(self, other: Operand) -> Term:
        return self.of(other) / self

    def __neg__(self) -> Term:
        return self.op("fneg") if self.is_float else 0 - self

    def __abs__(self) -> Term:
        return self.intrinsic("fabs") if self.is_float else where(self < 0, -self, self)

    def __and__(self, other: Operand) -> Term:
        return self.op("and_", other)

    def __or__(self, other: Operand) -> Term:
        return self.op("or_", other)

    def __xor__(self, other: Operand) -> Term:
        return self.op("xor", other)

    def __invert__(self) -> Term:
        return self ^ -1

    def __lshift__(self, count: Operand) -> Term:
        return self.op("shl", count)

    def __rshift__(self, count: Operand) -> Term:
        """Shifts zeros in."""
        return self.op("lshr", count)

    def __lt__(self, other: Operand) -> Term:
        return self.compare("<", other)

    def __le__(self, other: Operand) -> Term:
        return self.compare("<=", other)

    def __gt__(self, other: Operand) -> Term:
        return self.compare(">", other)

    def __ge__(self, other: Operand) -> Term:
        return self.compare(">=", other)

    def equals(self, other: Operand) -> Term:
        return self.compare("==", other)

    def is_nan(self) -> Term:
        return self.compare("uno", self)

    @property
    def bits(self) -> Term:
        return self.to("bitcast", self.format.integer)

    @property
    def real(self) -> Term:
        """The float with these bits."""
        return self.to("bitcast", self.format.real)

    def at_least(self, bound: Operand) -> Term:
        """The maximum of the term and the bound, in one instruction. NaN stays NaN."""
        return where(self < bound, bound, self) if self.on_x86 else self.intrinsic("maximum", bound)

    def at_most(self, bound: Operand) -> Term:
        return where(self > bound, bound, self) if self.on_x86 else self.intrinsic("minimum", bound)

    def times_sign_of(self, other: Term) -> Term:
        return (self.bits ^ other.bits & self.format.sign_mask).real


def where(condition: Term, chosen: Operand, other: Operand) -> Term:
    typed = chosen if isinstance(chosen, Term) else other
    assert isinstance(typed, Term)
    return condition.op("select", typed.of(chosen), typed.of(other))


def fma(x: Term, y: Operand, z: Operand) -> Term:
    return x.intrinsic("fma", y, z)


def exact_sum(x: Term, y: Operand) -> tuple[Term, Term]:
    """The rounded sum, and what the rounding lost."""
    total = x + y
    taken = total - x
    return total, (x - (total - taken)) + (y - taken)


def ordered_sum(larger: Term, smaller: Term) -> tuple[Term, Term]:
    """As `exact_sum`, where the first is the larger in magnitude, or zero."""
    total = larger + smaller
    return total, smaller - (total - larger)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Evaluates a polynomial, given from its constant term up.

    A long one runs as two Horner chains, which overlap in the core.
    """
    if len(coefficients) > 4:
        square = x * x
        return fma(_horner(square, coefficients[1::2]), x, _horner(square, coefficients[::2]))
    return _horner(x, coefficients)


def _horner(x: Term, coefficients: Sequence[float]) -> Term:
    total = x.of(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def nearest_integer(x: Term, scale: float, offset: int = 0) -> tuple[Term, Term]:
    """The integer nearest to `x * scale`: as a float, and in the low bits of an integer, with the offset added."""
    shifter = 1.5 * 2.0**x.format.fraction + offset  # Adding this rounds away the fraction.
    shifted = fma(x, scale, shifter)
    return shifted - shifter, shifted.bits


def out_of_line(formula: Callable[..., Term]) -> Callable[..., Term]:
    """Emits the formula as an out-of-line function, once for each type. Its result has its first operand's type."""

    @functools.wraps(formula)
    def call(*operands: Term) -> Term:
        first = operands[0]
        b, registers = first.b, [operand.register for operand in operands]
        name = f"arithmetic.{formula.__name__.lstrip('_')}.{first.lanes}x{first.element.intrinsic_name}"
        function = b.module.globals.get(name)
        if function is None:
            signature = ir.FunctionType(first.register.type, [register.type for register in registers])
            function = ir.Function(b.module, signature, name)
            function.linkage = "internal"
            for attribute in ("noinline", "nounwind", "readnone"):
                function.attributes.add(attribute)
            inner = Builder(function.append_basic_block(), b.processor)
            inner.ret(formula(*(Term(inner, argument) for argument in function.args)).register)
        return Term(b, b.call(function, registers))

    return call
