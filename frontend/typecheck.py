"""Checks values against types, and against each other."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ..ir.builder import broadcast_shapes
from ..ir.codes import Code
from ..ir.diagnostics import Label, Span
from ..ir.dtypes import DType
from ..ir.errors import CompileError, error
from ..ir.nodes import Value
from ..ir.types import Shape
from .context import Context
from .inference import OpenType
from .source_types import ANY, Ty, scalar_type
from .values import (
    Closure,
    Group,
    Helper,
    Intrinsic,
    Listed,
    Loose,
    Maybe,
    Object,
    Record,
    Steps,
    Variant,
    View,
    element_type,
    show_shape,
    type_of,
)

BOUNDS = {
    "Float": tuple(dtype for dtype in DType if dtype.is_float),
    "Int": tuple(dtype for dtype in DType if dtype.is_int),
    "Num": tuple(dtype for dtype in DType if dtype is not DType.BOOL),
    "Bool": (DType.BOOL,),
    "Dtype": tuple(DType),
}
BOOL_TYPE = scalar_type(DType.BOOL)


def mismatch(expected: Ty, value: Object, span: Span, because: Label | None = None) -> CompileError:
    found, help = type_of(value), ""
    wanted = expected.arguments[0] if expected.name == "Tensor" else expected
    if expected.name == "Option" and found.name != "Option":
        help = "wrap it in `Some(..)`"
    elif found.struct and expected.struct and found.struct != expected.struct and str(found) == str(expected):
        places = " and ".join(str(each.item.name_token.span) for each in (expected.struct, found.struct))
        help = f"these are two structs of one name, from {places}"
    elif isinstance(value, Loose) and found.name == "{integer}" and wanted.dtype and wanted.dtype.is_float:
        help = "write a float literal, such as `1.0`"
    elif (
        isinstance(value, Value)
        and value.type.is_number
        and wanted.dtype not in (None, DType.BOOL, value.dtype)
    ):
        help = f"convert it with `.cast::<{wanted}>()`" if value.shape else f"convert it with `as {wanted}`"
    return error(
        Code.TYPE_MISMATCH,
        "mismatched types",
        span,
        label=f"expected `{expected}`, found `{found}`",
        secondary=[because] if because else [],
        help=help,
    )


def conform(
    cx: Context,
    value: Object,
    expected: Ty,
    span: Span,
    because: Label | None = None,
    left_open: Collection[OpenType] = (),
) -> Any:
    """The value, checked against the expected type. That decides its open types, except for those in `left_open`."""
    conformed = _conformed(cx, value, expected, left_open)
    if conformed is None:
        raise mismatch(expected, value, span, because)
    return conformed


def _conformed(cx: Context, value: Object, expected: Ty, left_open: Collection[OpenType]) -> Object | None:
    if expected == ANY:
        return value
    if isinstance(value, Value | Loose):
        # A scalar is accepted as a tensor of rank 0.
        element = expected.arguments[0] if expected.name == "Tensor" else None if value.shape else expected
        if element is None or element == ANY:
            return element and value
        if isinstance(value, Value):
            return value if _fits(element_type(value), element) else None
        stays_open = value.type.root in left_open and value.dtype is element.dtype
        fits = stays_open or (element.dtype and cx.inference.decide(value.type, element.dtype))
        return value.build(cx.b) if fits else None
    if isinstance(value, Record):
        return _conformed_record(cx, value, expected, left_open)
    if isinstance(value, Group) and not isinstance(value, Closure):
        types = expected.arguments * (1 if value.kind == "tuple" else len(value.elements))
        if value.kind != expected.name or len(types) != len(value.elements):
            return None
        elements = [_conformed(cx, e, t, left_open) for e, t in zip(value.elements, types, strict=True)]
        return (
            None if any(element is None for element in elements) else replace(value, elements=tuple(elements))
        )
    if isinstance(value, View) and expected.name in ("Pointer", "Tensor"):
        pointer = expected.arguments[0] if expected.name == "Tensor" and value.offsets else expected
        return value if _fits(element_type(value.base), pointer) else None
    return value if _fits(type_of(value), expected) else None


def _conformed_record(
    cx: Context, value: Record, expected: Ty, left_open: Collection[OpenType]
) -> Record | None:
    if value.struct != expected.struct:
        return None
    generics = dict(value.generics)
    for (name, own), wanted in zip(value.generics.items(), expected.arguments, strict=True):
        if isinstance(own, Ty) and not passes_for(own, wanted):
            return None
        if wanted != ANY and (isinstance(own, OpenType) or own == ANY):
            generics[name] = wanted
    value = replace(value, generics=generics)
    elements = [
        _conformed(cx, e, t, left_open) for e, t in zip(value.elements, value.field_types(), strict=True)
    ]
    return None if any(element is None for element in elements) else replace(value, elements=tuple(elements))


def passes_for(found: Ty, expected: Ty) -> bool:
    """Whether a struct's inferred generic argument is acceptable.

    As for values, a scalar passes for a tensor, and a view for a pointer.
    """
    if expected.name == "Tensor" and found.name != "Tensor":
        expected = expected.arguments[0]
    if found.name in ("Descriptor", "BlockPointer") and expected.name == "Pointer":
        found = Ty("Pointer", found.arguments)
    return ANY in (found, expected) or (
        found._replace(arguments=()) == expected._replace(arguments=())
        and len(found.arguments) == len(expected.arguments)
        and all(map(passes_for, found.arguments, expected.arguments))
    )


def _fits(found: Ty, expected: Ty) -> bool:
    if expected == ANY or found == expected:
        return True
    return found.name == expected.name and all(map(_fits, found.arguments, expected.arguments))


def unify(cx: Context, first: Object, second: Object) -> bool:
    """Unifies the two values' types, deciding open ones, and returns whether they agree.

    Shapes and lengths are not part of a type.
    """
    if isinstance(first, Loose) and isinstance(second, Loose):
        return cx.inference.merge(first.type, second.type)
    if isinstance(second, Loose):
        first, second = second, first
    if isinstance(first, Loose):
        return (
            isinstance(second, Value)
            and second.type.is_number
            and cx.inference.decide(first.type, second.dtype)
        )
    if isinstance(first, Record) and isinstance(second, Record) and not _may_be_one_type(first, second):
        return False
    if isinstance(first, Closure) and isinstance(second, Closure) and first.node is not second.node:
        return True
    if isinstance(first, Group) and isinstance(second, Group):
        same_kind = first.kind == second.kind and (
            first.kind != "tuple" or len(first.elements) == len(second.elements)
        )
        return same_kind and all(
            unify(cx, a, b) for a, b in zip(first.elements, second.elements, strict=False)
        )
    if isinstance(first, Steps) and isinstance(second, Steps):
        return unify(cx, first.start, second.start)
    if isinstance(first, Value | View) and isinstance(second, Value | View):
        a, b = (value.base if isinstance(value, View) else value for value in (first, second))
        return a.dtype is b.dtype and a.type.kind is b.type.kind
    return type_of(first) == type_of(second)


def _may_be_one_type(first: Record, second: Record) -> bool:
    """Whether two structs may have the same type. An open generic is checked through the fields that hold it."""
    return first.struct == second.struct and all(
        isinstance(a, OpenType) or isinstance(b, OpenType) or passes_for(a, b) or passes_for(b, a)
        for a, b in zip(first.generics.values(), second.generics.values(), strict=True)
    )


def require_same_type(
    cx: Context, first: Object, first_span: Span | None, second: Object, span: Span
) -> None:
    if not unify(cx, first, second):
        because = Label(first_span, f"this is `{type_of(first)}`") if first_span else None
        expected = type_of(first)
        if expected.name == "Tensor" and isinstance(second, Value | Loose) and not second.shape:
            expected = expected.arguments[0]
        raise mismatch(expected, second, span, because)


def _form(value: Object) -> str:
    """Describes what must be the same where two paths meet, such as a shape.

    The type and a group's elements are checked elsewhere.
    """
    match value:
        case Value() | Loose():
            return f"a tensor of shape {show_shape(value.shape)}" if value.shape else "a scalar"
        case View():
            return f"a {value.noun} of {show_shape(value.block)} blocks" + " padded with NaN" * value.pad_nan
        case Closure():
            return f"the closure at {value.node.span.line}:{value.node.span.column}"
        case Maybe():
            return "an optional parameter"
        case Group(kind="Option"):
            return "`Some`" if value.elements else "`None`"
        case Group():
            return f"a list of {len(value.elements)}"
        case Listed():
            return f"the list `{value.items.name}`"
        case Variant():
            return f"`{value.enum}::{value.name}`"
        case Helper():
            return f"the function `{value.definition.item.name}`"
        case Intrinsic():
            return f"the built-in `{value.builtin.name}`"
        case Steps():
            adapters = "".join(".step_by(..)" if step else ".rev()" for step in value.adapters)
            return f"`(a..{'=' * value.is_inclusive}b){adapters}`"
    return repr(value)


def _function_of(value: Object) -> object:
    """The identity of a function value. A closure in a generic function differs with the generics, as a helper does."""
    if isinstance(value, Closure):
        return value.node, value.generics
    return value if isinstance(value, Helper) else None


def require_same_form(
    subject: str, first: Object, first_span: Span | None, second: Object, span: Span
) -> None:
    """Values that meet at run time must agree in all that is fixed while compiling."""
    if _form(first) != _form(second) or _function_of(first) != _function_of(second):
        is_shape = isinstance(first, Value | Loose | View)
        raise error(
            Code.SHAPE_MISMATCH if is_shape else Code.NOT_CONSTANT,
            f"{subject} must {'keep its shape' if is_shape else 'be known while compiling'}",
            span,
            label=f"here it is {_form(second)}",
            secondary=[Label(first_span, f"here it is {_form(first)}")] if first_span else [],
        )
    if isinstance(first, Group) and isinstance(second, Group):
        parts = [f"field `{name}` of {subject}" for name in first.fields] if isinstance(first, Record) else []
        for index, (a, b) in enumerate(zip(first.elements, second.elements, strict=True)):
            require_same_form(parts[index] if parts else subject, a, first_span, b, span)


def common_shape(cx: Context, operands: Sequence[tuple[Shape, Span]], span: Span) -> Shape:
    """The shape that all broadcast to."""
    shape: Shape = ()
    for index, (own, own_span) in enumerate(operands):
        joined = own if own == shape or not shape else broadcast_shapes(shape, own)
        if joined is None:
            other, at = next(pair for pair in operands[:index] if broadcast_shapes(pair[0], own) is None)
            raise shape_mismatch(own, own_span, other, at)
        shape = joined if joined in (own, shape) else cx.check_shape(joined, span)
    return shape


def shape_mismatch(
    shape: Shape, span: Span, other: Shape, other_span: Span, message: str = ""
) -> CompileError:
    return error(
        Code.SHAPE_MISMATCH,
        message or f"shapes {show_shape(other)} and {show_shape(shape)} do not broadcast",
        span,
        label=f"this has shape {show_shape(shape)}",
        secondary=[Label(other_span, f"this has shape {show_shape(other)}")],
    )


def constant_of_value(value: Value, what: str, span: Span) -> Any:
    if value.constant is None:
        label = "this depends on a run-time value, or divides by zero"
        raise error(Code.NOT_CONSTANT, f"{what} must be known while compiling", span, label=label)
    return value.constant


def condition_of(cx: Context, value: Object, span: Span) -> Value:
    if isinstance(value, Value) and value.shape and value.dtype is DType.BOOL:
        raise error(
            Code.TYPE_MISMATCH,
            "a condition must be a scalar `bool`",
            span,
            label=f"this is a mask of shape {show_shape(value.shape)}",
            help="combine masks with `&` and `|`, and choose by lane with `T::where_`",
        )
    condition: Value = conform(cx, value, BOOL_TYPE, span)
    return condition
