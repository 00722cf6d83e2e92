"""The methods of ranges, options and arrays, and those that every value has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..ir.codes import Code
from ..ir.diagnostics import Span
from ..ir.dtypes import DType
from ..ir.errors import error
from ..ir.nodes import Value
from ..ir.opcodes import Opcode
from ..ir.types import Type
from . import syntax
from .context import Context
from .flow import branch
from .names import require_count
from .ops.methods import require_lossless
from .source_types import Ty
from .typecheck import mismatch, require_same_type
from .values import Group, Listed, Loose, Maybe, Object, Steps, is_some, leaves, type_of

STRUCTURE_METHODS = {
    **dict.fromkeys(["clone", "into", "rev", "iter", "into_iter", "len", "is_empty"], 0),
    **dict.fromkeys(["is_some", "is_none", "unwrap"], 0),
    **dict.fromkeys(["step_by", "contains", "unwrap_or"], 1),
}
"""Each method's name, with its number of arguments."""


def call_structure_method(
    cx: Context, node: syntax.MethodCall, arguments: Sequence[tuple[Object, Span]]
) -> Object:
    name, b = node.method.name, cx.b
    require_count(name, "argument", STRUCTURE_METHODS[name], len(arguments) - 1, node.method.span)
    (receiver, receiver_span), (argument, span) = arguments[0], arguments[-1]
    match name, receiver:
        case ("clone", _) | ("iter" | "into_iter", Steps() | Group(kind="array") | Listed()):
            return receiver
        case "into", Value() | Loose():
            return _into(cx, leaves(receiver, b)[0], node)
        case "rev", Steps() as steps:
            return replace(steps, adapters=(*steps.adapters, None))
        case "step_by", Steps() as steps:
            return replace(steps, adapters=(*steps.adapters, _step(cx, argument, span)))
        case "contains", Steps(adapters=()) as steps:
            require_same_type(cx, steps.start, receiver_span, argument, span)
            (start, end), (item,) = leaves(steps, b), leaves(argument, b)
            below = b.apply(Opcode.LE if steps.is_inclusive else Opcode.LT, item, end)
            return b.all_of(b.apply(Opcode.GE, item, start), below)
        case "rev", Group(kind="array", elements=elements):
            return Group("array", elements[::-1])
        case "len", Group(kind="array", elements=elements):
            return b.const(len(elements), Type(DType.U64))
        case "len", Listed(length=length):
            return b.cast(length, DType.U64)
        case "is_empty", Group(kind="array", elements=elements):
            return b.mask(not elements)
        case "is_empty", Listed(length=length):
            return b.apply(Opcode.EQ, length, 0)
        case "is_some", Group(kind="Option") as option:
            return is_some(option, b)
        case "is_none", Group(kind="Option") as option:
            return b.apply(Opcode.NOT, is_some(option, b))
        case "unwrap_or", Maybe(elements=(pointer,), is_some=flag):
            return branch(cx, flag, lambda: pointer, lambda: argument, (receiver_span, span))
        case "unwrap" | "unwrap_or", Group(kind="Option", elements=elements):
            if name == "unwrap" and not elements:
                raise error(Code.BAD_VALUE, "this unwraps `None`", node.span)
            content: Object = elements[0] if elements else argument
            if name == "unwrap_or":
                require_same_type(cx, content, receiver_span, argument, span)
            return content
    raise error(Code.UNKNOWN_OP, f"no method named `{name}` for `{type_of(receiver)}`", node.method.span)


def _into(cx: Context, source: Value, node: syntax.MethodCall) -> Object:
    if not source.type.is_number:
        return source
    target = cx.open_type(node, "any", source.dtype)
    cx.late_checks.append(lambda: require_lossless(source.dtype, target.root.dtype, node.span))
    return Loose(target, source)


def _step(cx: Context, argument: Object, span: Span) -> Value:
    if isinstance(argument, Loose):
        cx.inference.decide(argument.type, DType.U64)
    step = cx.built(argument)
    if not isinstance(step, Value) or not step.type.is_int or step.shape:
        raise mismatch(Ty("usize"), argument, span)
    if step.constant is not None and step.constant <= 0:
        raise error(
            Code.BAD_VALUE,
            f"a step must be positive, not {step.constant}",
            span,
            help="count down with `.rev()`",
        )
    return cx.b.cast(step, DType.U64)
