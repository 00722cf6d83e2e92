"""Evaluates guards and other launch expressions inside the kernel, for a foreign host, which evaluates none."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ..ir import expr
from ..ir.analysis.intervals import Intervals, within
from ..ir.builder import Builder
from ..ir.dtypes import DType
from ..ir.expr import Expr
from ..ir.nodes import Value
from ..ir.opcodes import Opcode
from ..ir.types import Type

_OPCODES = {
    "+": Opcode.ADD,
    "-": Opcode.SUB,
    "*": Opcode.MUL,
    "/": Opcode.DIV,
    "%": Opcode.REM,
    "cdiv": Opcode.CDIV,
    "min": Opcode.MIN,
    "max": Opcode.MAX,
    "abs": Opcode.ABS,
    "==": Opcode.EQ,
    "!=": Opcode.NE,
    "<": Opcode.LT,
    "<=": Opcode.LE,
}
_SAFELY_IN_I64 = 2.0**62


class DeviceGuard:
    """Device code for one guard and the values that depend on it. It never passes a guard that the host would fail.

    To stay cheap it fails a few that the host would pass: where a divisor is negative, a value is past 2^62, or an
    operand that the host would short-circuit is undefined. The builder reuses what the enclosing guards have
    computed.
    """

    def __init__(self, b: Builder, params: Sequence[Value], intervals: Intervals) -> None:
        self.b, self.params, self.intervals = b, params, intervals
        self._defined: list[Value] = []
        self._computed: dict[Expr, Value] = {}

    def holds(self, guard: Expr, values: Sequence[Expr] = ()) -> Value:
        """Whether the guard holds.

        The result is also false unless the method `value` would be exact for each of `values`.
        """
        for value in values:
            self._exact(self.intervals.simplify(value))
        return self.b.all_of(self.value(guard, DType.BOOL), *self._defined)

    def value(self, value: Expr, dtype: DType) -> Value:
        return self.b.cast(self._exact(self.intervals.simplify(value)), dtype)

    def _exact(self, value: Expr) -> Value:
        if value not in self._computed:
            self._computed[value] = self._compute(value)
        return self._computed[value]

    def _compute(self, value: Expr) -> Value:
        b = self.b
        if isinstance(value, int):
            if self.intervals.may_overflow(value):
                self._defined.append(b.mask(False))
            return b.const(value, Type(self._narrowest(value)))
        head, *operands = value
        if head == "grid":
            return b.one(Opcode.NUM_PROGRAMS, axis=operands[0])
        if head in ("arg", "address"):
            param = next(param for param in self.params if param.name == operands[0])
            if self.intervals.may_overflow(value):
                self._defined.append(b.apply(Opcode.LE, param, DType.I64.max))
            return param if head == "arg" else b.apply(Opcode.ADDRESS, param)
        if head in ("and", "or", "not"):
            conditions = [b.cast(self._exact(operand), DType.BOOL) for operand in operands]
            code = Opcode(head)
            return (
                b.apply(code, *conditions)
                if head == "not"
                else reduce(lambda x, y: b.apply(code, x, y), conditions)
            )
        if head == "disjoint":
            return self._exact(
                expr.any_of(expr.at_most(operands[1], operands[2]), expr.at_most(operands[3], operands[0]))
            )
        if head == "i32":
            return b.cast(self._exact(operands[0]), DType.I32)
        # Use the narrowest type: many programs evaluate the guard, and a 64-bit division is a hundred instructions.
        dtype = self._narrowest(value, *operands)
        values = [b.cast(self._exact(operand), dtype) for operand in operands]
        if head == "if":
            return b.select(b.cast(values[0], DType.BOOL), *values[1:])
        if head in expr.DIVISIONS and self.intervals.of(operands[1])[0] < 1:
            self._defined.append(is_positive := b.less(0, values[1]))
            values[1] = b.select(is_positive, values[1], 1)
        if head in ("+", "-", "*", "abs") and self.intervals.may_overflow(value):
            estimate = b.apply(_OPCODES[head], *(b.cast(each, DType.F32) for each in values))
            self._defined.append(b.less(b.apply(Opcode.ABS, estimate), _SAFELY_IN_I64))
        return b.apply(_OPCODES[head], *values)

    def _narrowest(self, *values: Expr) -> DType:
        fits = all(within(self.intervals.of(value), (DType.I32.min, DType.I32.max)) for value in values)
        return DType.I32 if fits else DType.I64
