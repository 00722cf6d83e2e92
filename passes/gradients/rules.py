"""The derivative of every op, in one table that tiles and formulas share.

Reverse mode gives each value an *adjoint*: the derivative of the loss with respect to that value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from ...ir.dtypes import DType
from ...ir.opcodes import COMPARISONS, Opcode


class Arithmetic(Protocol):
    """Builds elementwise ops, on the IR's values or on a formula's terms."""

    def apply(self, code: Opcode, *operands: Any) -> Any: ...

    def const(self, value: float, dtype: DType) -> Any: ...

    def cast(self, operand: Any, dtype: DType) -> Any: ...

    def constant_of(self, operand: Any) -> float | None: ...


def wide(dtype: DType) -> DType:
    """The type in which the gradient of such a float is worked out and summed."""
    return DType.F64 if dtype is DType.F64 else DType.F32


@dataclass(frozen=True)
class Number:
    """A value or a term with Python's operators, so that a rule reads like mathematics."""

    arithmetic: Arithmetic
    node: Any

    def _node_of(self, other: Number | float) -> Any:
        return other.node if isinstance(other, Number) else self.arithmetic.const(other, self.node.dtype)

    def op(self, code: Opcode, *others: Number | float) -> Number:
        return Number(self.arithmetic, self.arithmetic.apply(code, self.node, *map(self._node_of, others)))

    def const(self, value: float) -> Number:
        return Number(self.arithmetic, self._node_of(value))

    def choose(self, then: Number, otherwise: Number | float) -> Number:
        chosen = self.arithmetic.apply(Opcode.SELECT, self.node, then.node, then._node_of(otherwise))
        return Number(self.arithmetic, chosen)

    def __add__(self, other: Number | float) -> Number:
        return self.op(Opcode.ADD, other)

    def __sub__(self, other: Number | float) -> Number:
        return self.op(Opcode.SUB, other)

    def __mul__(self, other: Number | float) -> Number:
        return self.op(Opcode.MUL, other)

    def __neg__(self) -> Number:
        return self.op(Opcode.NEG)

    @property
    def reciprocal(self) -> Number:
        return self.const(1).op(Opcode.DIV, self)


class Where(NamedTuple):
    """A partial derivative that is `factor` where the condition holds, and zero elsewhere."""

    condition: Number
    factor: Number | float = 1


Partial = Number | Where | float
Elementwise = Callable[..., Sequence[Partial]]
"""From the result and then the operands, the partial derivative by each operand."""


class Row(Enum):
    """The entries of the table for ops that have no elementwise derivative."""

    CONSTANT = auto()
    """No gradient passes: the op has no float result, or one that changes only in steps."""
    INTEGER = auto()
    """The op takes only integers. Those could carry a gradient only after a bit cast, which is refused."""
    TENSOR = auto()
    """The op moves or combines lanes. `tiles/tensors.py` has its adjoint."""
    MEMORY = auto()
    """The op accesses memory. `tiles/memory.py` has its adjoint."""
    CONTROL = auto()
    """The op's regions are differentiated in turn."""


class Refused(NamedTuple):
    what: str


def _quotient(y: Number, a: Number, b: Number) -> Sequence[Partial]:
    return b.reciprocal, -(y * b.reciprocal)


def _power(y: Number, base: Number, exponent: Number) -> Sequence[Partial]:
    """The partial derivatives of `pow`.

    As in torch, `x⁰` is flat in `x`, and `0ᵖ` is flat in any `p` that is not negative.
    """
    moves = base.op(Opcode.NE, 0).op(Opcode.OR, exponent.op(Opcode.LT, 0))
    return (
        Where(exponent.op(Opcode.NE, 0), exponent * base.op(Opcode.POW, exponent - 1)),
        Where(moves, y * base.op(Opcode.LOG)),
    )


def _extreme(loses: Opcode) -> Elementwise:
    """The derivative of a minimum or maximum. As in `torch.maximum`, equal operands get half each."""

    def partials(y: Number, a: Number, b: Number) -> Sequence[Partial]:
        share = a.op(Opcode.EQ, b).choose(y.const(0.5), 1)
        return [Where(own.op(loses, other).op(Opcode.NOT), share) for own, other in ((a, b), (b, a))]

    return partials


def _root(y: Number, x: Number) -> Sequence[Partial]:
    return [y.const(0.5).op(Opcode.DIV, y)]


DERIVATIVES: dict[Opcode, Elementwise | Row | Refused] = {
    Opcode.ADD: lambda y, a, b: [1, 1],
    Opcode.SUB: lambda y, a, b: [1, -1],
    Opcode.NEG: lambda y, x: [-1],
    Opcode.MUL: lambda y, a, b: [b, a],
    Opcode.FMA: lambda y, a, b, c: [b, a, 1],
    Opcode.DIV: _quotient,
    Opcode.DIV_RN: _quotient,
    Opcode.REM: lambda y, a, b: [1, (y - a).op(Opcode.DIV, b)],
    Opcode.POW: _power,
    Opcode.MAX: _extreme(Opcode.LT),
    Opcode.MIN: _extreme(Opcode.GT),
    Opcode.ABS: lambda y, x: [Where(x.op(Opcode.NE, 0), x.op(Opcode.LT, 0).choose(x.const(-1), 1))],
    Opcode.EXP: lambda y, x: [y],
    Opcode.EXP2: lambda y, x: [y * math.log(2)],
    Opcode.LOG: lambda y, x: [x.reciprocal],
    Opcode.LOG2: lambda y, x: [(x * math.log(2)).reciprocal],
    Opcode.SQRT: _root,
    Opcode.SQRT_RN: _root,
    Opcode.RSQRT: lambda y, x: [y * y * y * -0.5],
    Opcode.SIN: lambda y, x: [x.op(Opcode.COS)],
    Opcode.COS: lambda y, x: [-x.op(Opcode.SIN)],
    Opcode.ATAN: lambda y, x: [(x * x + 1).reciprocal],
    Opcode.TANH: lambda y, x: [y.const(1) - y * y],
    Opcode.ERF: lambda y, x: [(-(x * x)).op(Opcode.EXP) * (2 / math.sqrt(math.pi))],
    Opcode.SELECT: lambda y, condition, a, b: [0, Where(condition), Where(condition.op(Opcode.NOT))],
    Opcode.CAST: lambda y, x: [1],
    Opcode.DERIVE_AS: lambda y, value, model: [0, 1],
    Opcode.BITCAST: Refused("a bit cast"),
    Opcode.ADDRESS: Refused("a read by address"),
    Opcode.INLINE_ASM: Refused("inline assembly"),
    Opcode.ATOMIC_CAS: Refused("a compare-and-swap"),
    **dict.fromkeys(
        [
            *(Opcode.CONST, Opcode.PROGRAM_ID, Opcode.NUM_PROGRAMS, Opcode.ARANGE, Opcode.ITEM),
            *(Opcode.FLOOR, Opcode.CEIL, *COMPARISONS, Opcode.HISTOGRAM),
            *(Opcode.ADDPTR, Opcode.DESCRIPTOR, Opcode.TMA_DESCRIPTOR, Opcode.PRIVATE, Opcode.PREFETCH),
            *(Opcode.HINT, Opcode.ASSUME, Opcode.ASSERT, Opcode.PRINT, Opcode.BARRIER),
        ],
        Row.CONSTANT,
    ),
    **dict.fromkeys(
        [Opcode.CDIV, Opcode.MULHI, Opcode.AND, Opcode.OR, Opcode.XOR, Opcode.NOT, Opcode.SHL, Opcode.SHR],
        Row.INTEGER,
    ),
    **dict.fromkeys(
        [
            *(Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.RESHAPE, Opcode.TRANSPOSE),
            *(Opcode.JOIN, Opcode.SPLIT, Opcode.SLICE, Opcode.CONCAT, Opcode.GATHER),
            *(Opcode.REDUCE, Opcode.FOLD, Opcode.SCAN, Opcode.DOT),
        ],
        Row.TENSOR,
    ),
    **dict.fromkeys(
        [Opcode.LOAD, Opcode.STORE, Opcode.ATOMIC, Opcode.DESCRIPTOR_LOAD, Opcode.DESCRIPTOR_STORE],
        Row.MEMORY,
    ),
    **dict.fromkeys([Opcode.IF, Opcode.FOR, Opcode.WHILE, Opcode.DERIVE_BY], Row.CONTROL),
}
_FADING = {
    *((code, 0) for code in (Opcode.EXP, Opcode.EXP2, Opcode.RSQRT, Opcode.ATAN, Opcode.TANH, Opcode.ERF)),
    *((code, 1) for code in (Opcode.DIV, Opcode.DIV_RN)),
}
"""The operands that may have overflowed though the result is finite, as in `1 / exp(x)`. Their adjoint is then zero."""
_STEEP = (Opcode.SQRT, Opcode.SQRT_RN, Opcode.POW)
"""The ops whose slope may be infinite at zero, which is what a masked lane holds."""


class Adjoint(NamedTuple):
    value: Any
    may_be_idle: bool = False
    """Whether a zero in the adjoint may be a lane that no result depends on, such as a masked one.

    Such a lane may hold anything. Its gradient must stay zero, and not become `0 * inf`.
    """
    may_be_steep: bool = False
    """Whether the adjoint may be infinite in a masked lane that is summed, as in `sum(sqrt(x * s))`.

    Zero times that must be zero.
    """


def added(arithmetic: Arithmetic, a: Adjoint | None, b: Adjoint) -> Adjoint:
    if a is None:
        return b
    total = arithmetic.apply(Opcode.ADD, a.value, b.value)
    return Adjoint(total, a.may_be_idle and b.may_be_idle, a.may_be_steep or b.may_be_steep)


def through_elementwise(
    arithmetic: Arithmetic,
    code: Opcode,
    adjoint: Adjoint,
    result: Any,
    operands: Sequence[Any],
    value_of: Callable[[Any], Any],
) -> list[Adjoint | None]:
    """What the result's adjoint adds to that of each operand.

    `value_of` maps the result or an operand to its value in the backward pass, where `x` and `stop_gradient(x)` are
    the same.
    """
    rule = DERIVATIVES[code]
    assert callable(rule)
    numbers = [
        Number(arithmetic, arithmetic.cast(each, wide(each.dtype)) if each.dtype.is_float else each)
        for each in map(value_of, (result, *operands))
    ]
    partials, given = list(rule(*numbers)), Number(arithmetic, adjoint.value)
    if code is Opcode.MUL and operands[0] is operands[1]:
        given, partials[1] = given * 2, 0
    shares: list[Adjoint | None] = []
    for slot, (operand, partial) in enumerate(zip(operands, partials, strict=True)):
        may_be_idle = adjoint.may_be_idle or isinstance(partial, Where) or (code, slot) in _FADING
        share = None if partial == 0 else _times(given, partial, adjoint)
        value = share and arithmetic.cast(share.node, wide(operand.dtype))
        shares.append(Adjoint(value, may_be_idle, adjoint.may_be_steep or code in _STEEP) if share else None)
    return shares


def _times(given: Number, partial: Partial, adjoint: Adjoint) -> Number:
    if isinstance(partial, Where):
        return partial.condition.choose(_times(given, partial.factor, adjoint), 0)
    if not isinstance(partial, Number):
        return given if partial == 1 else -given if partial == -1 else given * partial
    product = given * partial
    constant = partial.arithmetic.constant_of(partial.node)
    if constant is not None and math.isfinite(constant):
        return given.const(0) if constant == 0 and adjoint.may_be_steep else product
    product = partial.op(Opcode.NE, 0).choose(product, 0) if adjoint.may_be_steep else product
    return given.op(Opcode.NE, 0).choose(product, 0) if adjoint.may_be_idle else product
