"""Lowers literals, names, tuples, arrays and ranges."""

from __future__ import annotations

import math

from ..ir.codes import Code
from ..ir.diagnostics import Span
from ..ir.dtypes import DType
from ..ir.errors import error
from ..ir.nodes import Value
from ..ir.scalars import convert
from ..ir.types import Type
from . import syntax
from .context import AlreadyReported, Context, Scope, lowers
from .limits import MAX_AGGREGATE
from .literals import number_for
from .names import generic_arguments, misplaced_borrow, resolve, resolve_type, variable_named
from .namespaces import Definition
from .parser import constant_of, header_of
from .prelude import Meaning
from .slices import item_of, sliced
from .source_types import ANY, ConstArgument, Ty
from .structs import field_position, struct_as_value
from .typecheck import conform, constant_of_value, require_same_type
from .values import Group, Helper, Intrinsic, Listed, Loose, Object, Steps, Variant, type_of, within_limit


def _check_range(node: syntax.Literal, dtype: DType) -> None:
    value = node.value
    assert not isinstance(value, str)
    if dtype.is_float:
        # A 16-bit literal may be a wider type's sentinel, such as -1e30, and rounds to infinity.
        fits, limits = math.isfinite(convert(value, DType.F32 if dtype.is_half else dtype)), []
    else:
        fits, limits = dtype.min <= value <= dtype.max, [f"`{dtype}` holds {dtype.min} to {dtype.max}"]
    if not fits:
        raise error(Code.BAD_LITERAL, f"literal out of range for `{dtype}`", node.span, notes=limits)


def literal(cx: Context, node: syntax.Literal, place: syntax.Node) -> Object:
    if isinstance(node.value, str):
        return node.value
    if node.suffix:
        _check_range(node, node.suffix)
        return cx.b.const(number_for(node, node.suffix), Type(node.suffix))
    is_float = isinstance(node.value, float)
    open_type = (
        cx.open_type(place, "float", DType.F64) if is_float else cx.open_type(place, "integer", DType.I32)
    )
    if not 0 <= node.value <= DType.I8.max:
        cx.late_checks.append(lambda: _check_range(node, open_type.root.dtype))
        if not is_float and abs(node.value) > DType.U64.max:
            _check_range(node, DType.U64)
    return Loose(open_type, node)


@lowers(syntax.Literal)
def _literal(cx: Context, node: syntax.Literal, scope: Scope) -> Object:
    return literal(cx, node, node)


@lowers(syntax.Path)
def _path(cx: Context, node: syntax.Path, scope: Scope) -> Object:
    variable = variable_named(scope, node.name)
    if variable is None:
        return value_of(cx, resolve(cx, node, scope), node, scope)
    if variable.is_poisoned:
        raise AlreadyReported
    if variable.value is None or variable in cx.unset:
        raise error(Code.UNINITIALIZED, f"`{node.name}` may have no value here", node.span)
    cx.reads |= variable.reads
    return variable.value


def value_of(cx: Context, meaning: Meaning, node: syntax.Path, scope: Scope) -> Object:
    last = node.segments[-1]
    if isinstance(meaning, Definition) and meaning.item.keyword == "fn":
        return Helper(
            meaning,
            tuple(generic_arguments(cx, meaning, last, scope, inferred=True) if last.arguments else ()),
        )
    if isinstance(meaning, Definition):
        return _constant_item(cx, meaning, node.span)
    if isinstance(meaning, Helper):
        return member_value(cx, meaning, last, scope)
    if isinstance(meaning, ConstArgument):
        return cx.b.const(meaning.value, Type(meaning.dtype))
    if isinstance(meaning, Variant | Group | Intrinsic):
        return meaning
    if isinstance(meaning, Ty) and meaning.struct:
        return struct_as_value(cx, meaning, node.span, scope)
    if last.name == "_":
        raise error(Code.SYNTAX, "`_` has no value", node.span)
    if isinstance(meaning, Ty):
        raise error(Code.TYPE_MISMATCH, f"expected a value, found the type `{last.name}`", node.span)
    raise error(Code.UNSUPPORTED, f"`{last.name}` must be called where it is named", node.span)


def member_value(cx: Context, member: Helper, name: syntax.Segment, scope: Scope) -> Object:
    definition = member.definition
    if definition.item.keyword == "fn":
        generics = generic_arguments(cx, definition, name, scope, inferred=True, of_impl=member.generics)
        return Helper(definition, tuple(generics))
    assert definition.item.owner
    declared = header_of(definition.item.owner).generics
    if ANY in member.generics:
        message = f"cannot infer the generic arguments of the struct that `{name.name}` belongs to"
        raise error(Code.MISSING_CONST, message, name.span, help="write them after its name: `::<..>`")
    return _constant_item(
        cx,
        definition,
        name.span,
        {each.name: given for each, given in zip(declared, member.generics, strict=True)},
    )


def _constant_item(
    cx: Context, definition: Definition, span: Span, generics: dict[str, Ty | ConstArgument] | None = None
) -> Object:
    item = definition.item
    if known := cx.constants.get(item):
        return cx.b.const(known.value, Type(known.dtype))
    with cx.calling(item, span):
        node, scope = constant_of(item), Scope(definition.namespace, generics)
        assert node.type and node.value
        type_ = resolve_type(cx, node.type, scope)
        value: Object = conform(cx, cx.evaluate(node.value, scope), type_, node.value.span)
        if isinstance(value, Value) and not value.shape and value.constant is not None and not generics:
            cx.constants[item] = ConstArgument(value.constant, value.dtype)
    return value


def group(kind: str, elements: list[Object], span: Span) -> Group:
    return within_limit(Group(kind, tuple(elements)), span)


@lowers(syntax.Borrow)
def _borrow(cx: Context, node: syntax.Borrow, scope: Scope) -> Object:
    raise misplaced_borrow(node.span)


@lowers(syntax.Tuple)
def _tuple(cx: Context, node: syntax.Tuple, scope: Scope) -> Object:
    return group("tuple", [cx.evaluate(element, scope) for element in node.elements], node.span)


@lowers(syntax.Array)
def _array(cx: Context, node: syntax.Array, scope: Scope) -> Object:
    elements = [cx.evaluate(element, scope) for element in node.elements]
    for element, at in zip(elements[1:], node.elements[1:], strict=True):
        require_same_type(cx, elements[0], node.elements[0].span, element, at.span)
    return group("array", elements, node.span)


def _constant_index(cx: Context, node: syntax.Node, scope: Scope, what: str) -> int:
    value = cx.built(cx.evaluate(node, scope))
    if not isinstance(value, Value) or not value.type.is_int or value.shape:
        raise error(Code.TYPE_MISMATCH, f"{what} must be an integer, not `{type_of(value)}`", node.span)
    return int(constant_of_value(value, what, node.span))


@lowers(syntax.Repeat)
def _repeat(cx: Context, node: syntax.Repeat, scope: Scope) -> Object:
    assert node.length
    element, length = cx.evaluate(node.element, scope), _constant_index(cx, node.length, scope, "a length")
    if length < 0:
        raise error(Code.BAD_VALUE, f"an array cannot have length {length}", node.length.span)
    return group("array", [element] * min(length, MAX_AGGREGATE + 1), node.span)


def position_in(
    cx: Context, base: Object, node: syntax.Index | syntax.Field, scope: Scope
) -> tuple[Group, int]:
    if isinstance(node, syntax.Field):
        return field_position(cx, base, node.name, scope)
    if isinstance(base, Listed):
        raise error(Code.BAD_OPERAND, f"an item of `{base.items.name}` cannot be assigned to", node.span)
    if not isinstance(base, Group) or base.kind != "array":
        help = "use `T::load` on pointers, and `T::gather` on tensors" if isinstance(base, Value) else ""
        raise error(Code.BAD_OPERAND, f"`{type_of(base)}` cannot be indexed", node.span, help=help)
    index = _constant_index(cx, node.index, scope, "an index")
    if not 0 <= index < len(base.elements):
        message = f"index {index} is out of range: the array has {len(base.elements)} elements"
        raise error(Code.BAD_VALUE, message, node.index.span)
    return base, index


@lowers(syntax.Field)
@lowers(syntax.Index)
def _index(cx: Context, node: syntax.Index | syntax.Field, scope: Scope) -> Object:
    subject = cx.evaluate(node.base, scope)
    if isinstance(subject, Value | Loose) and subject.shape and isinstance(node, syntax.Index):
        if isinstance(subject, Loose):
            return Loose(subject.type, sliced(cx, subject.build(cx.b), node, scope))
        return sliced(cx, subject, node, scope)
    if isinstance(subject, Listed) and isinstance(node, syntax.Index):
        return item_of(cx, subject, node, scope)
    base, index = position_in(cx, subject, node, scope)
    element: Object = base.elements[index]
    return element


@lowers(syntax.Range)
def _range(cx: Context, node: syntax.Range, scope: Scope) -> Object:
    if not (node.start and node.end):
        raise error(Code.UNSUPPORTED, "a range may leave out an end only to slice a tensor", node.span)
    start, end = cx.evaluate(node.start, scope), cx.evaluate(node.end, scope)
    require_same_type(cx, start, node.start.span, end, node.end.span)
    bounds = []
    for bound, at in ((start, node.start), (end, node.end)):
        is_number = isinstance(bound, Loose) or (isinstance(bound, Value) and bound.type.is_number)
        if not (isinstance(bound, Value | Loose) and is_number and bound.dtype.is_int and not bound.shape):
            raise error(Code.TYPE_MISMATCH, f"a range needs scalar integers, not `{type_of(bound)}`", at.span)
        bounds.append(bound)
    return Steps(bounds[0], bounds[1], node.is_inclusive)
