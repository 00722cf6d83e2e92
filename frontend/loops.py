"""Lowers `for`, `while` and `loop`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial

from ..ir.builder import Builder
from ..ir.codes import Code
from ..ir.diagnostics import Span
from ..ir.dtypes import DType
from ..ir.errors import error
from ..ir.nodes import Block, Value
from ..ir.opcodes import Opcode
from ..ir.types import I64
from . import syntax
from .context import Context, Exit, Scope, Target, lowers
from .flow import (
    Assigned,
    Case,
    build_loop,
    build_region,
    first_that_holds,
    jump,
    land,
    new_target,
    run_to,
    unless_jumped,
)
from .loop_attributes import Asked, asked_of, check_turns, noting_half_sums, stays_a_loop
from .patterns import destructure
from .places import assigned_variables
from .source_types import Ty
from .statements import value_span
from .typecheck import condition_of, conform
from .values import UNIT, Group, Listed, Loose, Object, Steps, leaves, type_of

Counting = tuple[tuple[Value, Value], Callable[[Value], Value]]
"""The bounds of a loop of step 1, and how its index gives the source's loop variable."""


def _counting(b: Builder, start: Value, end: Value, steps: Steps) -> Counting:
    dtype = start.dtype
    if dtype in (DType.I32, DType.I64) and not steps.adapters and not steps.is_inclusive:
        return (start, end), lambda index: index
    count, first, stride = (_count_wide if dtype.bits == 64 else _count_narrow)(b, start, end, steps)
    bounds = b.const(0, count.type), count
    return bounds, lambda index: b.add(first, b.mul(b.cast(index, dtype), stride))


def _count_narrow(b: Builder, start: Value, end: Value, steps: Steps) -> tuple[Value, Value, Value]:
    """The trip count, first value and stride, counted in a signed type that the length cannot overflow."""
    dtype = start.dtype
    lowest = dtype.min if start.constant is None else start.constant
    highest = dtype.max if end.constant is None else end.constant
    work = (
        DType.I32
        if highest - lowest + steps.is_inclusive <= DType.I32.max and dtype is not DType.U32
        else DType.I64
    )
    low, high = b.cast(start, work), b.cast(end, work)
    if work is dtype and start.constant != 0:
        count = b.select(b.apply(Opcode.LE, low, high), b.add(b.sub(high, low), int(steps.is_inclusive)), 0)
    else:
        count = b.add(b.sub(high, low), int(steps.is_inclusive))
    first, stride = start, b.const(1, start.type)
    for step in steps.adapters:
        if step is None:
            first, stride = b.add(first, b.mul(b.cast(b.sub(count, 1), dtype), stride)), b.sub(0, stride)
        else:
            step = b.cast(b.apply(Opcode.MIN, step, work.max), work)
            count, stride = b.apply(Opcode.CDIV, count, step), b.mul(stride, b.cast(step, dtype))
    return count, first, stride


def _count_wide(b: Builder, start: Value, end: Value, steps: Steps) -> tuple[Value, Value, Value]:
    """Like `_count_narrow`, for 64-bit ranges, whose last index fits in a u64 although their length may not."""
    last = b.sub(b.cast(b.sub(end, start), DType.U64), int(not steps.is_inclusive))
    first, stride = start, b.const(1, start.type)
    for step in steps.adapters:
        if step is None:
            first, stride = b.add(first, b.mul(b.cast(last, start.dtype), stride)), b.sub(0, stride)
        else:
            last, stride = b.apply(Opcode.DIV, last, step), b.mul(stride, b.cast(step, start.dtype))
    # No loop runs 2^63 times, so the count may stop there.
    count = b.add(b.cast(b.apply(Opcode.MIN, last, DType.I64.max - 1), DType.I64), 1)
    is_entered = b.apply(Opcode.LE if steps.is_inclusive else Opcode.LT, start, end)
    return b.select(is_entered, count, b.const(0, I64)), first, stride


def _iteration(cx: Context, node: syntax.Loop, item: Object | None, after: Target, scope: Scope) -> Object:
    end = new_target(cx, "the loop's body", node.span)
    inner = scope.child(Exit(node.label, after, end, node.head is None))
    if node.pattern and item is not None:
        destructure(cx, node.pattern, item, inner, node.pattern)

    def body() -> Object:
        conform(cx, cx.evaluate(node.body, inner), Ty("tuple"), value_span(node.body))
        return UNIT

    return run_to(cx, end, body, node.span)


def _finish(cx: Context, after: Target) -> Object:
    """Continues after a loop that can end without a `break`."""
    cx.jumps = {target: flag for target, flag in cx.jumps.items() if target is not after}
    cx.unset |= after.unset
    return UNIT


@lowers(syntax.Loop)
def _loop(cx: Context, node: syntax.Loop, scope: Scope) -> Object:
    after = new_target(cx, "the loop's value", node.span)
    attrs, unrolled_by = asked = asked_of(cx, node, scope)
    if node.pattern and node.head:
        source = cx.evaluate(node.head, scope)
        return unless_jumped(cx, lambda: _for(cx, node, source, asked, after, scope), node.span)
    assigned = assigned_variables(cx, list(node.children()), scope)

    def body(_: Value | None = None) -> Object:
        return _iteration(cx, node, None, after, scope)

    if (head := node.head) is None:
        if unrolled_by:
            stays_a_loop(cx, unrolled_by, "a `loop` has no bounds")
        build_loop(cx, assigned, body, **attrs)
        return land(cx, after)

    def condition() -> Value:
        return condition_of(cx, cx.evaluate(head, scope), head.span)

    has_effects = any(isinstance(inner, syntax.Assign | syntax.Jump) for inner in head.walk())
    if not has_effects and not assigned_variables(cx, [head], scope):
        if unrolled_by:
            return _unrolled_while(cx, assigned, body, condition, after, unrolled_by)
        build_loop(cx, assigned, body, condition=condition, **attrs)
        return _finish(cx, after)
    if unrolled_by:
        stays_a_loop(cx, unrolled_by, "the loop's condition has effects")

    def test_then_body(_: Value | None) -> Object:
        leave = partial(jump, cx, after, UNIT, head.span)
        return first_that_holds(cx, [Case(condition, body, head.span)], leave, head.span)

    build_loop(cx, assigned, test_then_body, **attrs)
    return land(cx, after)


def _unrolled_while(
    cx: Context,
    assigned: Assigned,
    body: Callable[..., Object],
    condition: Callable[[], Value],
    after: Target,
    span: Span,
) -> Object:
    """Unrolls a `while` for as long as its condition is a constant, and emits a real loop for the rest."""

    def rest() -> Object:
        stays_a_loop(cx, span, "the loop's condition is not known while compiling")
        build_loop(cx, assigned, body, condition=condition)
        return UNIT

    def turns() -> Object:
        for turn in itertools.count(1):
            goes_on = build_region(cx, Block(), condition).value
            if not isinstance(goes_on, Value) or goes_on.constant is None:
                return unless_jumped(cx, rest, span)
            if not goes_on.constant:
                break
            check_turns(turn, span)
            unless_jumped(cx, body, span)
        return UNIT

    with noting_half_sums(cx, assigned):
        return run_to(cx, after, turns, span)


def _unrolled(cx: Context, node: syntax.Loop, items: Iterable[Object], after: Target, scope: Scope) -> Object:
    def turns() -> Object:
        for item in items:
            unless_jumped(cx, partial(_iteration, cx, node, item, after, scope), node.span)
        return UNIT

    return run_to(cx, after, turns, node.span)


def _for(cx: Context, node: syntax.Loop, source: Object, asked: Asked, after: Target, scope: Scope) -> Object:
    assert node.head
    if isinstance(source, Group) and source.kind == "array":
        return _unrolled(cx, node, source.elements, after, scope)
    if isinstance(source, Listed):
        bounds = cx.b.const(0), source.length
    elif isinstance(source, Steps):
        start, end, *_ = leaves(source, cx.b)
        bounds, variable_at = _counting(cx.b, start, end, source)
    else:
        message = f"a `for` loop needs a range or an array, not `{type_of(source)}`"
        raise error(Code.TYPE_MISMATCH, message, node.head.span)

    def item_at(index: Value | None) -> Object:
        assert index
        if isinstance(source, Listed):
            return source.at(cx.b, index)
        item = variable_at(index)
        if isinstance(source.start, Loose) and not source.start.type.root.is_decided:
            return Loose(source.start.type, item)
        return item

    assigned, (low, high) = assigned_variables(cx, [node.body], scope), (each.constant for each in bounds)
    if asked.unrolled_by and low is not None and high is not None:
        check_turns(int(high - low), asked.unrolled_by)
        items = (item_at(cx.b.const(index, bounds[0].type)) for index in range(int(low), int(high)))
        with noting_half_sums(cx, assigned):
            return _unrolled(cx, node, items, after, scope)
    if asked.unrolled_by:
        stays_a_loop(cx, asked.unrolled_by, "the loop's bounds are not known while compiling")
    build_loop(
        cx, assigned, lambda index: _iteration(cx, node, item_at(index), after, scope), bounds, **asked.attrs
    )
    return _finish(cx, after)
