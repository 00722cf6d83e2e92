"""Lowers calls. Helpers and structs' methods are inlined, and ops and built-in methods run their lowering functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..ir.codes import Code
from ..ir.diagnostics import Label, Span, did_you_mean
from ..ir.dtypes import DType
from ..ir.errors import CompileError, error
from ..ir.nodes import Value
from ..ir.rules import DOT_ACCUMULATORS
from . import syntax
from .arguments import Argument, fit_arguments, require_new
from .builtin import Builtin, Parameter
from .context import Context, Scope, Variable, lowers
from .expressions import group, member_value, value_of
from .flow import new_target, run_to, unless_jumped
from .generics import Generics, without_open_types
from .names import (
    member_of,
    members_named,
    require_count,
    resolve,
    resolve_type,
    variable_named,
    with_generics,
)
from .ops import METHODS, OPS
from .ops.table import Call
from .own_derivatives import OwnDerivative, rule_of
from .parser import body_of, header_of
from .patterns import destructure, names_in
from .places import Place, is_borrowed, place_of
from .prelude import Wrapper
from .source_types import ANY, Ty
from .statements import store, value_span
from .structs import construct
from .structure_methods import STRUCTURE_METHODS, call_structure_method
from .typecheck import conform, constant_of_value, mismatch
from .values import (
    NONE,
    Closure,
    Group,
    Helper,
    Intrinsic,
    Listed,
    Loose,
    Object,
    Record,
    Variant,
    View,
    type_of,
)


@lowers(syntax.Call)
def _call(cx: Context, node: syntax.Call, scope: Scope) -> Object:
    path, name_span = node.callee, node.callee.span
    callee: Object | Wrapper
    if isinstance(path, syntax.Path) and not variable_named(scope, path.name):
        meaning, name_span = resolve(cx, path, scope, "function"), path.segments[-1].span
        callee = meaning if isinstance(meaning, Wrapper) else value_of(cx, meaning, path, scope)
    else:
        callee = cx.evaluate(path, scope)
    if isinstance(callee, Helper) and callee.definition.item.keyword == "fn":
        return _call_as_written(cx, callee, node, [], scope)
    arguments = [(cx.evaluate(argument, scope), argument.span) for argument in node.arguments]
    if isinstance(callee, Wrapper):
        require_count(callee.value, "argument", 1, len(arguments), node.span)
        if callee is Wrapper.SOME:
            return group("Option", [arguments[0][0]], node.span)
        pointer: Object = conform(cx, arguments[0][0], Ty("Pointer", (ANY,)), arguments[0][1])
        return pointer
    if not isinstance(callee, Helper | Intrinsic | Closure):
        raise error(Code.TYPE_MISMATCH, f"expected a function, found `{type_of(callee)}`", path.span)
    return unless_jumped(cx, partial(_call_function, cx, callee, arguments, node.span, name_span), node.span)


def _call_function(
    cx: Context,
    callee: Helper | Intrinsic | Closure,
    arguments: Sequence[Argument],
    span: Span,
    name_span: Span,
) -> Object:
    if isinstance(callee, Closure):
        result: Object = callee.run(callee, arguments, span)
        return result
    if isinstance(callee, Helper) and callee.definition.item.keyword == "struct":
        return construct(cx, callee, arguments, span)
    if isinstance(callee, Helper):
        for parameter in header_of(callee.definition.item).parameters:
            if isinstance(parameter.type, syntax.Borrow):
                raise _not_borrowed(parameter, span, help="")
        return _call_helper(cx, callee, arguments, span)[0]
    _check_argument_count(callee.builtin, len(arguments), 0, name_span)
    return _call_builtin(cx, callee, arguments, span)


@lowers(syntax.MethodCall)
def _method_call(cx: Context, node: syntax.MethodCall, scope: Scope) -> Object:
    receiver, name = cx.evaluate(node.receiver, scope), node.method.name
    if isinstance(receiver, Record):
        return _call_member(cx, receiver, node, scope)
    arguments = [(receiver, node.receiver.span), *((cx.evaluate(a, scope), a.span) for a in node.arguments)]
    if name in STRUCTURE_METHODS:
        return call_structure_method(cx, node, arguments)
    if name not in METHODS:
        raise unknown_method(node.method, f" for `{type_of(receiver)}`")
    method = with_generics(cx, Intrinsic(METHODS[name], ANY), node.method, scope)
    _check_argument_count(method.builtin, len(arguments), 1, node.method.span)
    return unless_jumped(cx, partial(_call_builtin, cx, method, arguments, node.span), node.span)


def unknown_method(method: syntax.Segment, receiver: str = "") -> CompileError:
    name, known = method.name, [*METHODS, *STRUCTURE_METHODS]
    help = f"it is an op: write `T::{name}(..)`" if name in OPS else did_you_mean(name, known)
    return error(Code.UNKNOWN_OP, f"no method named `{name}`{receiver}", method.span, help=help)


def _call_member(cx: Context, receiver: Record, node: syntax.MethodCall, scope: Scope) -> Object:
    name, struct = node.method, receiver.struct
    if not members_named(name.name, struct):
        # Only a derived `clone` is known to copy. One from a trait's `impl` could do anything.
        if name.name == "clone" and struct.item.derives("Clone"):
            require_count("clone", "argument", 0, len(node.arguments), name.span)
            return receiver
        if name.name == "clone" or name.name in receiver.fields:
            help = (
                "derive `Clone` for it"
                if name.name == "clone"
                else f"`{name.name}` is a field, so leave out the parentheses"
            )
            message = f"no method named `{name.name}` for `{type_of(receiver)}`"
            raise error(Code.UNKNOWN_OP, message, name.span, help=help)
    member = member_of(cx, without_open_types(type_of(receiver)), name, scope, "method")
    parameters = (
        header_of(member.definition.item).parameters if member.definition.item.keyword == "fn" else []
    )
    if not parameters or [each.name for each in names_in(parameters[0].pattern, scope)] != ["self"]:
        help = f"write `{struct.item.name}::{name.name}`"
        raise error(
            Code.UNKNOWN_OP, f"`{name.name}` takes no `self`, so it is no method", name.span, help=help
        )
    require_count(name.name, "argument", len(parameters) - 1, len(node.arguments), name.span)
    # The receiver gives the generics of the `impl`, open ones too.
    method = member_value(cx, replace(member, generics=(ANY,) * len(member.generics)), name, scope)
    assert isinstance(method, Helper)
    return _call_as_written(cx, method, node, [(receiver, node.receiver.span)], scope)


def _call_as_written(
    cx: Context, helper: Helper, node: syntax.Call | syntax.MethodCall, receiver: list[Argument], scope: Scope
) -> Object:
    """Inlines a call.

    A `&mut` argument is copied in, and its last value is stored back, since nothing else can see it meanwhile.
    """
    arguments = [
        *receiver,
        *((cx.evaluate(syntax.unborrowed(each), scope), each.span) for each in node.arguments),
    ]
    written = [node.receiver, *node.arguments] if isinstance(node, syntax.MethodCall) else node.arguments
    lent: dict[int, tuple[syntax.Node, Place]] = {}
    for at, (parameter, given) in enumerate(
        zip(header_of(helper.definition.item).parameters, written, strict=False)
    ):
        if not isinstance(parameter.type, syntax.Borrow):
            continue
        if not (at < len(receiver) or isinstance(given, syntax.Borrow) or is_borrowed(given, scope)):
            raise _not_borrowed(parameter, given.span, help="write `&mut` before it")
        if place := place_of(syntax.unborrowed(given), scope):
            for other, taken in lent.values():
                if place[: len(taken)] == taken[: len(place)]:
                    message, label = (
                        f"`{place[0]}` is borrowed twice in one call",
                        Label(other.span, "first here"),
                    )
                    raise error(Code.IMMUTABLE, message, given.span, secondary=[label])
            lent[at] = syntax.unborrowed(given), place

    def call() -> Object:
        for at, (target, _) in lent.items():  # A later argument may have changed it.
            arguments[at] = cx.evaluate(target, scope), target.span
        result, finals = _call_helper(cx, helper, arguments, node.span)
        for at, (target, _) in lent.items():
            store(cx, target, finals.get(at, arguments[at][0]), node.span, scope)
        return result

    return unless_jumped(cx, call, node.span)


def _not_borrowed(parameter: syntax.Let, span: Span, help: str) -> CompileError:
    label = Label(parameter.span, "for this parameter")
    return error(Code.TYPE_MISMATCH, "expected a mutable reference", span, secondary=[label], help=help)


def _call_helper(
    cx: Context, helper: Helper, arguments: Sequence[Argument], span: Span
) -> tuple[Object, dict[int, Object]]:
    """Inlines a helper. Returns its result, and the last value of each `&mut` parameter by position."""
    item = helper.definition.item
    header = header_of(item)
    generics, scope, declared, values = fit_arguments(cx, helper, arguments, span)
    result_type = resolve_type(cx, header.result, scope) if header.result else Ty("tuple")
    scope.generics.update(generics.types)
    with cx.calling(item, span):
        result = run_function(
            cx, header, body_of(item), values, result_type.substitute(generics.types), scope
        )
        rule = rule_of(cx, item, scope)
    if rule:
        result = OwnDerivative(cx, item, rule, values, span, _call_function).marked(result)
    finals = {
        at: generics.reopen(variable.value, declared[at])
        for at, parameter in enumerate(header.parameters)
        if (variable := _borrowed_variable(parameter, scope)) and variable.value is not None
    }
    return generics.reopen(result, result_type), finals


def _borrowed_variable(parameter: syntax.Let, scope: Scope) -> Variable | None:
    if isinstance(parameter.type, syntax.Borrow) and isinstance(
        parameter.pattern, syntax.Path | syntax.Binding
    ):
        return scope.variables.get(parameter.pattern.name)
    return None


def run_function(
    cx: Context, header: syntax.Header, body: syntax.Block, values: Sequence[Object], result: Ty, scope: Scope
) -> Object:
    for parameter, value in zip(header.parameters, values, strict=True):
        require_new(names_in(parameter.pattern, scope), scope.variables, header)
        destructure(cx, parameter.pattern, value, scope, parameter)
        if variable := _borrowed_variable(parameter, scope):
            variable.is_mutable = variable.is_borrowed = True
    scope.returns = new_target(cx, "the function's result", header.span)
    scope.returns.result.declared = result
    because = Label(header.result.span, "expected due to this") if header.result else None
    at = value_span(body)
    return run_to(cx, scope.returns, lambda: conform(cx, cx.evaluate(body, scope), result, at, because), at)


def _check_argument_count(builtin: Builtin, count: int, receivers: int, span: Span) -> None:
    nearest = min(max(count, builtin.required), len(builtin.parameters))
    note = f"it is `{builtin.signature}`"
    require_count(builtin.name, "argument", nearest - receivers, count - receivers, span, note)


def _takes_view(parameter: Parameter, view: View) -> bool:
    return parameter.type.name in ("Descriptor", "BlockPointer") or (
        parameter.name == "ptr" and bool(view.offsets)
    )


def _call_builtin(cx: Context, callee: Intrinsic, arguments: Sequence[Argument], call_span: Span) -> Object:
    builtin, generics = callee.builtin, Generics(cx, call_span)
    written = [(callee.owner, call_span), *callee.generics] if callee.owner else callee.generics
    for name, (type_, span) in zip(builtin.generics, written, strict=False):
        generics.bind(name, type_, span)
    given = [
        (_fitted(each, value), (value, at))
        for each, (value, at) in zip(builtin.parameters, arguments, strict=False)
    ]
    for parameter, (value, span) in given:
        generics.learn(value, parameter.type, span)
    default = DType.F32
    for name, bound in builtin.generics.items():
        type_ = generics.complete(name, call_span, default)
        generics.check_bounds(name, [bound], builtin.name)
        if type_.dtype and builtin.name in ("dot", "reduce"):
            default = DOT_ACCUMULATORS.get(type_.dtype, type_.dtype) if builtin.name == "dot" else type_.dtype

    call = Call(
        cx, builtin.name, call_span, {parameter.name: span for parameter, (_, span) in given}, generics.types
    )
    values = [
        _native(call, parameter, generics.conform(value, parameter.type, span), span)
        for parameter, (value, span) in given
    ]
    values += [parameter.default for parameter in builtin.parameters[len(given) :]]
    result = builtin.lower(call, *values)
    if result is None or isinstance(result, tuple):
        result = Group("tuple", result or ())
    return generics.reopen(result, builtin.result)


def _fitted(parameter: Parameter, value: Object) -> Parameter:
    """The parameter, with whichever of its alternative types suits the argument."""
    return parameter._replace(
        type=next((t for t in parameter.alternatives if _suits(t, value)), parameter.type)
    )


def _suits(alternative: Ty, value: Object) -> bool:
    if alternative == ANY or alternative.name == "Option":
        return isinstance(value, Group) and value.kind == ("tuple" if alternative == ANY else "Option")
    return isinstance(value, Value) if alternative.arguments == (ANY,) else _is_wide(value)


def _is_wide(value: Object) -> bool:
    if isinstance(value, Group):
        return any(map(_is_wide, value.elements))
    if (
        isinstance(value, Loose)
        and isinstance(value.content, syntax.Literal)
        and not value.type.root.is_decided
    ):
        return isinstance(value.content.value, int) and value.content.value > DType.U32.max
    return isinstance(value, Value | Loose) and value.dtype.bits == 64


def _native(call: Call, parameter: Parameter, value: Object, span: Span) -> Any:
    """The argument as an op's Python function takes it."""
    match value:
        case Group(kind="Option") if parameter.type.name == "Option":
            return None if value == NONE else _native(call, parameter, value.elements[0], span)
        case Group() if parameter.type.name == "array":
            return tuple([_native(call, parameter, element, span) for element in value.elements])
        case Variant() if parameter.type != ANY:
            return value.name
        case Helper() | Intrinsic() | Closure() if parameter.type != ANY:
            return lambda *values: _call_function(call.cx, value, [(v, span) for v in values], span, span)
        case Loose() if parameter.is_const:
            return _native(call, parameter, value.build(call.b), span)
        case Value() if parameter.is_const:
            return constant_of_value(value, f"`{parameter.name}`", span)
        case Listed() if parameter.type != ANY:
            message = f"`{parameter.name}` needs a length that is known while compiling"
            help = f"take the items one by one, as in `&[{value.items.name}[0], {value.items.name}[1]]`"
            raise error(Code.NOT_CONSTANT, message, span, help=help)
        case View() if not _takes_view(parameter, value):
            raise mismatch(parameter.type, value, span)
    return value
