"""Translates the kernel's scalar integers into expressions that the host can evaluate before the launch.

For example, `a + b` on two i32 parameters becomes `i32(a + b)`, which wraps as the kernel does. Every analysis keeps
to one rule: **an expression equals the kernel's own value, or it is undefined.**

- A result of up to 32 bits that may wrap gets an explicit wrap, such as the `i32` operator. A wider result that would
  wrap is undefined, and so is a division by zero. An op that expressions lack, such as `a ^ b`, is not translated.
- An undefined expression may stand for any value. A simplification may drop it only where no value could change the
  result, as in `x * 0`, and never because of what exact arithmetic would give.
- An undefined guard counts as false, so a granted fact also proves that its operands are defined. An expression
  outside a guard, or in the contract, must first be checked with `Intervals.defined`.

Where the kernel's own op faults, as `MIN / -1` does, there is no value to match, and the rule says nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .. import expr
from ..dtypes import DType
from ..expr import Expr
from ..nodes import Function, Op, Value
from ..opcodes import Opcode

USER_GRID = (expr.grid(0), expr.grid(1), expr.grid(2))
OPERATORS = {
    Opcode.ADD: "+",
    Opcode.SUB: "-",
    Opcode.MUL: "*",
    Opcode.DIV: "/",
    Opcode.REM: "%",
    Opcode.CDIV: "cdiv",
    Opcode.MIN: "min",
    Opcode.MAX: "max",
    Opcode.ABS: "abs",
    Opcode.LT: "<",
    Opcode.LE: "<=",
    Opcode.EQ: "==",
    Opcode.NE: "!=",
    Opcode.SELECT: "if",
}
_LOGIC = {Opcode.AND: "and", Opcode.OR: "or", Opcode.NOT: "not"}
_MIRRORED = {Opcode.GT: Opcode.LT, Opcode.GE: Opcode.LE}
_MAY_WRAP = (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.CAST, Opcode.NEG, Opcode.ABS, Opcode.SHL)
_UNDEFINED: Expr = ("/", 1, 0)
_MOST_NODES, _MOST_LEVELS = 300, 48


def of_params(function: Function, computed: Mapping[str, Expr]) -> dict[Value, Expr]:
    return {p: computed.get(p.name, expr.arg(p.name)) for p in function.params if _is_whole(p)}


def if_small(value: Expr) -> Expr | None:
    """The expression, or None if it is too large.

    Expressions are trees, so each line of a kernel could double the size.
    """
    return value if expr.is_within(value, _MOST_NODES, _MOST_LEVELS) else None


def of_op(op: Op, known: Mapping[Value, Expr], grid: Sequence[Expr]) -> Expr | None:
    """The expression for an op's single result, given those of its operands in `known`. None if there is none."""
    if not _is_whole(op.result) or not all(operand in known for operand in op.operands):
        return None
    exact = _without_wrapping(op, [known[operand] for operand in op.operands], grid)
    if exact is None:
        return None
    return if_small(_wrapped(exact, op.result.dtype) if op.code in _MAY_WRAP else exact)


def _is_whole(value: Value) -> bool:
    return value.type.is_number and not value.dtype.is_float


def _without_wrapping(op: Op, operands: list[Expr], grid: Sequence[Expr]) -> Expr | None:
    code, dtype = op.code, op.result.dtype
    if code in _MIRRORED:
        code, operands = _MIRRORED[code], operands[::-1]
    match code, operands:
        case Opcode.CONST, _:
            return int(op.attrs["value"]) if op.attrs["value"] <= expr.HIGHEST else None
        case Opcode.NUM_PROGRAMS, _:
            axis: int = op.attrs["axis"]
            return grid[axis]
        case Opcode.CAST, [x]:
            return expr.apply("!=", x, 0) if dtype is DType.BOOL else x
        case Opcode.NEG, [x]:
            return expr.sub(0, x)
        case Opcode.SHL | Opcode.SHR, [x, int(count)] if count % dtype.bits < 63:
            scale = 1 << count % dtype.bits
            return expr.mul(x, scale) if code is Opcode.SHL else expr.sub(0, expr.cdiv(expr.sub(0, x), scale))
    head = OPERATORS.get(code) or (_LOGIC.get(code) if dtype is DType.BOOL else None)
    return None if head is None else expr.apply(head, *operands)


def _wrapped(exact: Expr, dtype: DType) -> Expr:
    if dtype in (DType.BOOL, DType.I64):
        return exact
    if dtype is DType.U64:
        return expr.apply("if", expr.apply("<", exact, 0), _UNDEFINED, exact)
    if dtype is DType.I32:
        return expr.apply("i32", exact)
    count = 1 << dtype.bits
    above_least = expr.add(expr.apply("%", exact, count), 2 * count + dtype.min)
    return expr.add(expr.apply("%", above_least, count), dtype.min)
