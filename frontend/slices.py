"""Lowers the indexing of a tensor, as in `x[4..12]`, `x[(2, ..)]` and `x[(.., None)]`, and of a list."""

from __future__ import annotations

from ..ir.codes import Code
from ..ir.diagnostics import Span
from ..ir.errors import error
from ..ir.nodes import Value
from . import syntax
from .context import Context, Scope
from .typecheck import constant_of_value
from .values import NONE, Listed, Object, show_shape, type_of


def sliced(cx: Context, tensor: Value, node: syntax.Index, scope: Scope) -> Value:
    """The indexed tensor. Each part of the index takes the next axis, and axes that are left over stay whole."""
    b, result, taken, axis = cx.b, tensor, 0, 0
    for part in node.index.elements if isinstance(node.index, syntax.Tuple) else [node.index]:
        index = None if isinstance(part, syntax.Range) else cx.evaluate(part, scope)
        if index == NONE:
            cx.check_shape((*result.shape, 1), part.span)
            result, axis = b.expand_dims(result, axis), axis + 1
            continue
        if taken == tensor.type.rank:
            label = f"the tensor has shape {show_shape(tensor.shape)}"
            raise error(Code.SHAPE_MISMATCH, "there are more indices than axes", part.span, label=label)
        size, taken = tensor.shape[taken], taken + 1
        if isinstance(part, syntax.Range):
            start = _bound(cx, cx.evaluate(part.start, scope), part.start.span) if part.start else 0
            end = (
                _bound(cx, cx.evaluate(part.end, scope), part.end.span) + part.is_inclusive
                if part.end
                else size
            )
            shown = f"the range {start}..{end}"
        else:
            assert index is not None
            start = _bound(cx, index, part.span)
            end, shown = start + 1, f"index {start}"
        if not 0 <= start < end <= size:
            problem = "is empty" if start >= end else f"is outside an axis of size {size}"
            raise error(Code.BAD_VALUE, f"{shown} {problem}", part.span)
        if result.type.is_pointer and (end - start < size or index is not None):
            help = "slice the offsets, and add them to the pointer afterwards"
            raise error(Code.BAD_OPERAND, "a slice takes numbers, not pointers", part.span, help=help)
        result = b.slice(result, axis, start, end - start)
        if index is None:
            axis += 1
        else:
            result = b.reshape(result, result.shape[:axis] + result.shape[axis + 1 :])
    return result


def item_of(cx: Context, items: Listed, node: syntax.Index, scope: Scope) -> Value:
    given = "a range" if isinstance(node.index, syntax.Range) else cx.built(cx.evaluate(node.index, scope))
    if not isinstance(given, Value) or not given.type.is_int or given.shape:
        found = given if isinstance(node.index, syntax.Range) else f"`{type_of(given)}`"
        raise error(Code.TYPE_MISMATCH, f"a list's index is a scalar integer, not {found}", node.index.span)
    cx.b.span = node.span
    return items.at(cx.b, given)


def _bound(cx: Context, given: Object, span: Span) -> int:
    value = cx.built(given)
    if not isinstance(value, Value) or not value.type.is_int or value.shape:
        help = "use `T::gather`" if isinstance(value, Value) and value.shape else ""
        message = f"an index is an integer, a range or `None`, not `{type_of(value)}`"
        raise error(Code.TYPE_MISMATCH, message, span, help=help)
    return int(constant_of_value(value, "a tensor's index", span))
