"""Lowers unary and binary operators, and `as`."""

from __future__ import annotations

from ..ir.codes import Code
from ..ir.diagnostics import Label
from ..ir.dtypes import DType
from ..ir.errors import CompileError, error
from ..ir.nodes import Value
from ..ir.opcodes import COMPARISONS, Opcode
from . import syntax
from .context import Context, Scope, lowers
from .expressions import literal
from .flow import branch, unless_jumped
from .names import resolve_type
from .ops.memory import offset_pointers
from .places import is_borrowed
from .typecheck import common_shape, condition_of, conform, require_same_type
from .values import Group, Loose, Object, Variant, type_of

_OPCODES = {
    "+": Opcode.ADD,
    "-": Opcode.SUB,
    "*": Opcode.MUL,
    "/": Opcode.DIV,
    "%": Opcode.REM,
    "&": Opcode.AND,
    "|": Opcode.OR,
    "^": Opcode.XOR,
    "<<": Opcode.SHL,
    ">>": Opcode.SHR,
    "==": Opcode.EQ,
    "!=": Opcode.NE,
    "<": Opcode.LT,
    "<=": Opcode.LE,
    ">": Opcode.GT,
    ">=": Opcode.GE,
}
_SHIFTS = (Opcode.SHL, Opcode.SHR)


def _as_number(value: Object) -> Value | Loose | None:
    return value if isinstance(value, Loose) or (isinstance(value, Value) and value.type.is_number) else None


def _takes(code: Opcode, dtype: DType) -> bool:
    if code in (Opcode.AND, Opcode.OR, Opcode.XOR):
        return not dtype.is_float
    return dtype.is_int if code in _SHIFTS else code in COMPARISONS or dtype is not DType.BOOL


def apply_binary(
    cx: Context, operator: str, left: Object, right: Object, node: syntax.Binary | syntax.Assign
) -> Object:
    b, code = cx.b, _OPCODES[operator]
    left_node, right_node = node.children()
    b.span = node.span

    def refusal() -> CompileError:
        labels = [Label(left_node.span, f"`{type_of(left)}`"), Label(right_node.span, f"`{type_of(right)}`")]
        message = f"cannot apply `{operator}` to `{type_of(left)}` and `{type_of(right)}`"
        return error(Code.BAD_OPERAND, message, node.span, secondary=labels)

    if isinstance(left, Variant) and code in (Opcode.EQ, Opcode.NE):
        require_same_type(cx, left, left_node.span, right, right_node.span)
        return b.mask((left == right) == (code is Opcode.EQ))
    x, y = _as_number(left), _as_number(right)
    moves_pointer = code in (Opcode.ADD, Opcode.SUB)
    if isinstance(left, Value) and left.type.is_pointer and moves_pointer and y and y.dtype.is_int:
        common_shape(cx, [(left.shape, left_node.span), (y.shape, right_node.span)], node.span)
        offsets = y.build(b) if isinstance(y, Loose) else y
        return offset_pointers(b, left, offsets, backwards=code is Opcode.SUB)
    if not x or not y:
        raise refusal()
    if code not in _SHIFTS:
        require_same_type(cx, x, left_node.span, y, right_node.span)
    if not (_takes(code, x.dtype) and _takes(code, y.dtype)):
        raise refusal()
    shape = common_shape(cx, [(x.shape, left_node.span), (y.shape, right_node.span)], node.span)
    by_zero = isinstance(right_node, syntax.Literal) and right_node.value == 0
    if by_zero and code in (Opcode.DIV, Opcode.REM) and x.dtype.is_int:
        raise error(Code.BAD_VALUE, "this divides by zero", node.span)
    if code is Opcode.DIV and x.dtype.is_float and not shape:
        code = Opcode.DIV_RN
    first, second = (value.build(b) if isinstance(value, Loose) else value for value in (x, y))
    result = b.apply(code, first, b.cast(second, first.dtype))
    if isinstance(x, Loose) and not x.type.root.is_decided and code not in COMPARISONS:
        return Loose(x.type, result)
    return result


@lowers(syntax.Binary)
def _binary(cx: Context, node: syntax.Binary, scope: Scope) -> Object:
    # A long sum is a deep left-leaning tree. Walk it in a loop, so that it does not count as nesting.
    spine = [node]
    while isinstance(spine[-1].left, syntax.Binary):
        spine.append(spine[-1].left)
    value = cx.evaluate(spine[-1].left, scope)
    for step in reversed(spine):
        value = _step(cx, value, step, scope)
    return value


def _step(cx: Context, left: Object, node: syntax.Binary, scope: Scope) -> Object:
    if node.operator not in ("&&", "||"):
        right = cx.evaluate(node.right, scope)
        return unless_jumped(cx, lambda: apply_binary(cx, node.operator, left, right, node), node.span)
    condition = condition_of(cx, left, node.left.span)

    def rest() -> Object:
        return condition_of(cx, cx.evaluate(node.right, scope), node.right.span)

    def decided() -> Object:
        return cx.b.mask(node.operator == "||")

    sides = (rest, decided) if node.operator == "&&" else (decided, rest)
    return unless_jumped(cx, lambda: branch(cx, condition, *sides, (node.span, node.span)), node.span)


@lowers(syntax.Unary)
def _unary(cx: Context, node: syntax.Unary, scope: Scope) -> Object:
    inner = node.operand
    if node.operator == "-" and isinstance(inner, syntax.Literal) and not isinstance(inner.value, str | bool):
        return literal(cx, syntax.Literal(node.span, -inner.value, inner.suffix, inner.digits), node)
    operand = cx.evaluate(inner, scope)
    if node.operator == "*" and (
        isinstance(operand, Group) or is_borrowed(inner, scope) or "Pointer" not in str(type_of(operand))
    ):
        return operand  # References are transparent.
    number = _as_number(operand)
    if number and node.operator == "-":
        fits = number.dtype.is_float or number.dtype.is_signed or (number.dtype.is_int and number.shape)
    else:
        fits = number is not None and not number.dtype.is_float
    if not number or not fits:
        help = "read through a pointer with `T::load`" if node.operator == "*" else ""
        raise error(
            Code.BAD_OPERAND, f"cannot apply `{node.operator}` to `{type_of(operand)}`", node.span, help=help
        )
    code = Opcode.NEG if node.operator == "-" else Opcode.NOT
    if isinstance(number, Loose):
        return Loose(number.type, cx.b.apply(code, number.build(cx.b)))
    return cx.b.apply(code, number)


@lowers(syntax.Cast)
def _cast(cx: Context, node: syntax.Cast, scope: Scope) -> Object:
    operand, target = cx.evaluate(node.operand, scope), resolve_type(cx, node.type, scope)
    if isinstance(node.type, syntax.RawPointer):
        pointer: Object = conform(cx, operand, target, node.operand.span)
        return pointer
    number, dtype = _as_number(operand), target.dtype
    if number and target.name == "_":
        source = number.build(cx.b) if isinstance(number, Loose) else number
        return Loose(cx.open_type(node, "any", source.dtype), source)
    if not number or not dtype or (dtype is DType.BOOL and number.dtype is not DType.BOOL):
        help = "compare it with zero" if number and dtype else ""
        raise error(Code.BAD_OPERAND, f"cannot cast `{type_of(operand)}` as `{target}`", node.span, help=help)
    inner = node.operand
    while isinstance(inner, syntax.Unary) and (inner.operator == "!" or not dtype.is_int or dtype.is_signed):
        inner = inner.operand
    if isinstance(number, Loose) and isinstance(inner, syntax.Literal):
        cx.inference.decide(number.type, dtype)  # As in Rust, `5_000_000_000 as i64` is never an i32.
    return cx.b.cast(number.build(cx.b) if isinstance(number, Loose) else number, dtype)
