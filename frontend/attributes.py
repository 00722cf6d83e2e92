"""Reads a kernel's `#[launch(..)]`, `#[tune(..)]` and `#[differentiable(..)]` attributes."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from ..ir import expr
from ..ir.codes import Code
from ..ir.derived import CannotDerive, derived_signature
from ..ir.diagnostics import did_you_mean
from ..ir.dtypes import DType
from ..ir.errors import error
from ..ir.lists import length_of
from ..ir.nodes import Value
from ..ir.pass_names import CannotDisable, optional_pass
from ..ir.signature import Signature
from . import syntax
from .context import Context, Scope
from .limits import MAX_NESTING, MAX_STAGES, too_deep
from .literals import SCALAR_TYPES
from .lookup import visible
from .names import const_argument
from .namespaces import Definition, Space
from .parser import parse
from .source_types import Ty
from .typecheck import constant_of_value

_OPTIONS = ("num_warps", "num_stages")
DIFFERENTIABLE_KEYS = ("inputs", "outputs", "overwrite")
TUNE_KEYS = ("key", *_OPTIONS)
"""The keys that `#[tune(..)]` takes, apart from the kernel's consts."""
_ALLOWED: dict[str, tuple[Collection[int], str]] = {
    "num_warps": ((1, 2, 4, 8, 16, 32), "a power of two from 1 to 32"),
    "num_stages": (range(1, MAX_STAGES + 1), f"from 1 to {MAX_STAGES}"),
    "max_registers": (range(24, 256), "from 24 to 255"),
}
GRID_FUNCTIONS = {"cdiv": "cdiv", "div_ceil": "cdiv", "min": "min", "max": "max"}
_OPERATORS = {"&&": "and", "||": "or", **{o: o for o in ("+", "-", "*", "/", "%", "==", "!=", "<", "<=")}}
_MIRRORED = {">": "<", ">=": "<="}


def with_attributes(cx: Context, signature: Signature, kernel: Definition) -> Signature:
    scope, fields = Scope(kernel.namespace), dict[str, Any]()
    consts = {const.name: const.dtype for const in signature.consts}
    integers = [
        p.name
        for p in signature.params
        if not (p.is_pointer or p.is_list) and p.dtype in SCALAR_TYPES and not SCALAR_TYPES[p.dtype].is_float
    ]

    for name, value in _settings(kernel, "launch", ["grid", *_ALLOWED, "disable"]):
        if name == "grid":
            axes = _listed(value)
            if not 1 <= len(axes) <= 3:
                raise error(Code.BAD_ATTRIBUTE, f"a grid has one to three axes, not {len(axes)}", value.span)
            names = [*integers, *consts, *(length_of(p.name) for p in signature.params if p.is_list)]
            fields[name] = tuple(_grid_size(cx, axis, names, scope, 0) for axis in axes)
        elif name == "disable":
            signature = signature.disabling(map(_pass_name, _listed(value)))
        else:
            fields[name] = _setting(cx, name, "i32", value, scope)

    candidates = []
    for name, value in _settings(kernel, "tune", ["key", *consts, *_OPTIONS]):
        if name == "key":
            fields["tune_key"] = tuple(
                _name_in(key, [*integers, *consts], "integer parameter") for key in _listed(value)
            )
        elif not _listed(value):
            raise error(Code.BAD_ATTRIBUTE, f"`{name}` has no candidates", value.span)
        else:
            values = [_setting(cx, name, consts.get(name, "i32"), each, scope) for each in _listed(value)]
            candidates.append((name, tuple(dict.fromkeys(values))))
    return signature._replace(tune=tuple(candidates), **fields)


def backward_of(cx: Context, forward: Signature, kernel: Definition) -> Signature:
    """The derived kernel that `#[differentiable(..)]` asks for."""
    attribute = kernel.item.attribute("differentiable")
    assert attribute
    given = dict(_settings(kernel, attribute.name, list(DIFFERENTIABLE_KEYS)))
    params = [param.name for param in forward.params]
    nodes = [_listed(given[role]) if role in given else [] for role in ("inputs", "outputs")]
    inputs, outputs = ([_name_in(node, params, "parameter") for node in each] for each in nodes)
    flag = given.get("overwrite")
    overwrite = flag is not None and bool(_setting(cx, "overwrite", "bool", flag, Scope(kernel.namespace)))
    try:
        return derived_signature(forward, inputs, outputs, overwrite)
    except CannotDerive as refusal:
        spans = {name: node.span for name, node in zip(inputs + outputs, nodes[0] + nodes[1], strict=True)}
        help = "" if refusal.name else "write `#[differentiable(inputs = [x], outputs = [y])]`"
        at = spans.get(refusal.name, attribute.span)
        raise error(Code.BAD_ATTRIBUTE, str(refusal), at, help=help) from None


def _settings(kernel: Definition, attribute_name: str, known: list[str]) -> Iterator[tuple[str, syntax.Node]]:
    file, seen = kernel.item.file, set()
    for attribute in kernel.item.attributes:
        for extent in file.split_at_commas(attribute.arguments) if attribute.name == attribute_name else ():
            node = parse(file, extent, "expression")
            if not isinstance(node, syntax.Assign) or node.operator:
                raise error(Code.BAD_ATTRIBUTE, "expected `name = value`", node.span)
            name = _name_in(node.target, known, f"`{attribute_name}` setting")
            if name in seen:
                raise error(Code.BAD_ATTRIBUTE, f"`{name}` is set twice", node.target.span)
            seen.add(name)
            yield name, node.value


def _listed(node: syntax.Node) -> list[syntax.Node]:
    return node.elements if isinstance(node, syntax.Array | syntax.Tuple) else [node]


def _pass_name(node: syntax.Node) -> str:
    match node:
        case syntax.Literal(value=str(name)) | syntax.Path(name=name) if name:
            try:
                return optional_pass(name)
            except CannotDisable as refusal:
                code = Code.UNKNOWN_PASS if refusal.is_unknown else Code.NEEDED_PASS
                raise error(code, refusal.message, node.span, help=refusal.help) from None
    raise error(
        Code.BAD_ATTRIBUTE, "expected the name of a pass", node.span, help='as in `disable = ["persist"]`'
    )


def _name_in(node: syntax.Node, known: Collection[str], noun: str) -> str:
    name = (
        node.name
        if isinstance(node, syntax.Path)
        else str(node.value)
        if isinstance(node, syntax.Literal)
        else ""
    )
    if name not in known:
        choices = f"choose from {', '.join(f'`{option}`' for option in known)}" if known else ""
        message = f"there is no {noun} named `{name}`" if name else "expected a name"
        raise error(Code.BAD_ATTRIBUTE, message, node.span, help=did_you_mean(name, known) or choices)
    return name


def _setting(cx: Context, name: str, dtype: str, node: syntax.Node, scope: Scope) -> Any:
    value = const_argument(cx, node, Ty(dtype), scope).value
    if name in _ALLOWED and value not in _ALLOWED[name][0]:
        raise error(Code.BAD_ATTRIBUTE, f"`{name}` must be {_ALLOWED[name][1]}, not {value}", node.span)
    return value


def _grid_size(cx: Context, node: syntax.Node, names: list[str], scope: Scope, depth: int) -> expr.Expr:
    if depth > MAX_NESTING:
        raise too_deep(node.span)

    def applied(head: str, *operands: syntax.Node) -> expr.Expr:
        return expr.apply(head, *(_grid_size(cx, operand, names, scope, depth + 1) for operand in operands))

    match node:
        case syntax.Path(name=name) if name in names:
            return expr.arg(name)
        case syntax.Path() | syntax.Literal() | syntax.Field():
            if (
                isinstance(node, syntax.Path)
                and node.name
                and not visible(scope.namespace, node.name, Space.VALUES)
            ):
                _name_in(node, names, "integer parameter or const")
            value = cx.built(cx.evaluate(node, scope))
            if isinstance(value, Value) and not value.dtype.is_float:
                return min(int(constant_of_value(value, "this size", node.span)), DType.I64.max)
        case syntax.Binary(operator=operator) if operator in _OPERATORS:
            return applied(_OPERATORS[operator], node.left, node.right)
        case syntax.Binary(operator=operator) if operator in _MIRRORED:
            return applied(_MIRRORED[operator], node.right, node.left)
        case syntax.Unary(operator="!"):
            return applied("not", node.operand)
        case syntax.Call(callee=syntax.Path(segments=[*_, last]), arguments=[a, b]) if (
            last.name in GRID_FUNCTIONS
        ):
            return applied(GRID_FUNCTIONS[last.name], a, b)
        case syntax.MethodCall(method=method, arguments=[other]) if method.name in GRID_FUNCTIONS:
            return applied(GRID_FUNCTIONS[method.name], node.receiver, other)
        case syntax.MethodCall(receiver=syntax.Path(name=name), method=method, arguments=[]) if (
            method.name == "len" and length_of(name) in names
        ):
            return expr.arg(length_of(name))
        case syntax.If(otherwise=syntax.Node() as otherwise):
            return applied("if", node.condition, node.then, otherwise)
        case syntax.Block(statements=[], tail=syntax.Node() as tail):
            return _grid_size(cx, tail, names, scope, depth + 1)
    help = (
        "a grid may use integer parameters, consts, a list's `len()`, `+ - * / %`, comparisons, `if`, `cdiv`, "
        "`min` and `max`"
    )
    raise error(Code.BAD_ATTRIBUTE, "this cannot be part of a grid", node.span, help=help)
