"""Reads the loop attributes `#[unroll]`, `#[stages]` and `#[warp_specialize]`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..ir.codes import Code
from ..ir.diagnostics import Span, warning
from ..ir.errors import error
from ..ir.nodes import Value
from ..ir.opcodes import Opcode
from . import syntax
from .context import Context, Scope
from .flow import Assigned
from .limits import MAX_STAGES, MAX_UNROLLED
from .typecheck import constant_of_value
from .values import leaves, with_leaves

_MOST = {"unroll": MAX_UNROLLED, "stages": MAX_STAGES}


class Asked(NamedTuple):
    attrs: dict[str, Any]
    """The attributes for the loop in the IR."""
    unrolled_by: Span | None
    """The position of an `#[unroll]` with no count, which unrolls the loop completely."""


def asked_of(cx: Context, loop: syntax.Loop, scope: Scope) -> Asked:
    attrs: dict[str, Any] = {}
    unrolled_by, seen = None, set()
    for attribute in loop.attributes:
        name, span = attribute.name, attribute.span
        if name in seen:
            raise error(Code.BAD_ATTRIBUTE, f"`{name}` is set twice", span)
        seen.add(name)
        if name == "warp_specialize":
            if attribute.arguments:
                raise error(
                    Code.BAD_ATTRIBUTE, f"`#[{name}]` takes no arguments", attribute.arguments[0].span
                )
            attrs[name] = True
        elif name == "unroll" and not attribute.arguments:
            unrolled_by = span
        elif len(attribute.arguments) == 1:
            attrs[name] = _count(cx, name, attribute.arguments[0], scope)
        else:
            raise error(
                Code.BAD_ATTRIBUTE, f"`#[{name}]` takes one count", span, help=f"as in `#[{name}(3)]`"
            )
    if unrolled_by and attrs:
        message = f"`#[{next(iter(attrs))}]` needs a loop, and `#[unroll]` leaves none"
        raise error(Code.BAD_ATTRIBUTE, message, unrolled_by, help="give it a count, as in `#[unroll(4)]`")
    return Asked(attrs, unrolled_by)


def _count(cx: Context, name: str, node: syntax.Node, scope: Scope) -> int:
    value = cx.built(cx.evaluate(node, scope))
    if not isinstance(value, Value) or not value.type.is_int or value.shape:
        raise error(Code.BAD_ATTRIBUTE, f"the count of `#[{name}]` must be an integer", node.span)
    count: int = constant_of_value(value, f"the count of `#[{name}]`", node.span)
    if not 1 <= count <= _MOST[name]:
        message = f"the count of `#[{name}]` must be from 1 to {_MOST[name]}, not {count}"
        raise error(Code.BAD_VALUE, message, node.span)
    return count


def check_turns(turns: int, span: Span) -> None:
    if turns > MAX_UNROLLED:
        message = f"the loop is past the limit of {MAX_UNROLLED} turns for `#[unroll]`"
        raise error(Code.BAD_VALUE, message, span, help="give it a count, as in `#[unroll(4)]`")


def stays_a_loop(cx: Context, span: Span, reason: str) -> None:
    help = "give it a count, as in `#[unroll(4)]`"
    cx.warnings[
        warning(Code.IGNORED_ATTRIBUTE, f"`#[unroll]` is ignored, since {reason}", span, help=help)
    ] = None


@contextmanager
def noting_half_sums(cx: Context, assigned: Assigned) -> Iterator[None]:
    """Wraps a fully unrolled loop, so that its 16-bit sums are rounded once, as the loop's would be."""
    b, starts = cx.b, {}
    for variable in assigned:
        own = [] if variable.value is None else leaves(variable.value, b)
        if any(map(_is_half, own)):
            # A cast to the same type separates the total from other uses of its first value.
            starts[variable] = [b.one(Opcode.CAST, [v], v.type) if _is_half(v) else v for v in own]
            cx.write(variable, with_leaves(variable.value, iter(starts[variable]), b), variable.origin)
    yield
    for variable, own in starts.items():
        ends = [] if variable.value is None else leaves(variable.value, b)
        cx.unrolled_values += [
            (first, last) for first, last in zip(own, ends, strict=False) if _is_half(first)
        ]


def _is_half(value: Value) -> bool:
    return value.type.is_number and value.dtype.is_half
