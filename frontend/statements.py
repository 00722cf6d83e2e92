"""Lowers blocks, `let`, assignment, `if`, `match` and jumps."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ..ir.codes import Code
from ..ir.diagnostics import Label, Span
from ..ir.errors import CompileError, error
from ..ir.nodes import Value
from . import patterns, syntax
from .context import AlreadyReported, Context, Exit, Scope, Variable, lowers
from .expressions import position_in
from .flow import Case, first_that_holds, jump, new_target, run_to, unless_jumped
from .names import enter_block, resolve_type, variable_named
from .operators import apply_binary
from .places import assigned_variables, is_borrowed, refuse_second_name
from .source_types import Ty
from .structs import parts_of_pattern
from .typecheck import condition_of, conform, mismatch, require_same_type
from .values import UNIT, Group, Object, Record, within_limit

_DEEPEST_SHARED_GUARD = 12
"""Past this many nested regions, each statement after an early exit is guarded by itself, to limit nesting."""


def value_span(node: syntax.Node) -> Span:
    while isinstance(node, syntax.Block) and node.tail:
        node = node.tail
    return node.span


@lowers(syntax.Block)
def _block(cx: Context, node: syntax.Block, scope: Scope) -> Object:
    target = new_target(cx, "the block's value", node.span) if node.label else None
    inner = scope.child(Exit(node.label, target, None, True)) if target else scope.child()
    enter_block(inner, node.items)
    if target:
        return run_to(cx, target, lambda: _statements(cx, node, 0, inner), value_span(node))
    return _statements(cx, node, 0, inner)


@lowers(syntax.Disabled)
def _disabled(cx: Context, node: syntax.Disabled, scope: Scope) -> Object:
    help = "put `#[cfg(..)]` before the whole statement"
    raise error(Code.UNSUPPORTED, "a `#![cfg]` cannot remove this block", node.span, help=help)


@lowers(syntax.Mended)
def _mended(cx: Context, node: syntax.Mended, scope: Scope) -> Object:
    cx.errors += [each for each in node.errors if each not in cx.errors]
    cx.guessed.update(node.guessed)
    return UNIT


def _statements(cx: Context, node: syntax.Block, start: int, scope: Scope) -> Object:
    reads, has_failed = cx.reads, False
    for index in range(start, len(node.statements) + 1):
        if cx.jumps:
            reads = cx.reads
            if index < len(node.statements) and len(cx.journals) < _DEEPEST_SHARED_GUARD:
                return unless_jumped(cx, partial(_statements, cx, node, index, scope), node.span)
        cx.reads = reads
        statement = node.statements[index] if index < len(node.statements) else node.tail
        if statement is None:
            break
        try:
            value = (
                cx.evaluate(statement, scope)
                if not isinstance(statement, syntax.Let)
                else _let(cx, statement, scope)
            )
            if statement is node.tail:
                return value
            conform(cx, value, Ty("tuple"), value_span(statement))
        except (CompileError, AlreadyReported) as failure:
            if isinstance(failure, CompileError):
                cx.report(failure)
            _poison(cx, statement, scope)
            # The statement might have jumped, and then the block would have had no need of a value.
            has_failed |= statement is node.tail or any(isinstance(n, syntax.Jump) for n in statement.walk())
    if has_failed:
        raise AlreadyReported
    return UNIT


def _poison(cx: Context, statement: syntax.Node, scope: Scope) -> None:
    """Poisons the variables of a failed statement, so that one error causes no more in the statements after it."""
    for variable in assigned_variables(cx, [statement], scope):
        variable.is_poisoned |= variable in cx.unset
    if isinstance(statement, syntax.Let):
        for name in patterns.names_in(statement.pattern, scope):
            variable = scope.variables[name.name] = cx.declare(name.name, name.span, is_mutable=True)
            variable.is_poisoned = True


def _let(cx: Context, node: syntax.Let, scope: Scope) -> Object:
    declared = resolve_type(cx, node.type, scope) if node.type else None
    if node.value is None:
        _declare_unset(cx, node.pattern, declared, scope)
        return UNIT
    refuse_second_name(node.pattern, node.value, scope)
    value = cx.evaluate(node.value, scope)
    if declared and node.type:
        value = conform(
            cx, value, declared, value_span(node.value), Label(node.type.span, "expected due to this")
        )
    patterns.destructure(cx, node.pattern, value, scope, node.value)
    return UNIT


def _declare_unset(cx: Context, pattern: syntax.Node, declared: Ty | None, scope: Scope) -> None:
    if isinstance(pattern, syntax.Tuple):
        if declared and (declared.name, len(declared.arguments)) != ("tuple", len(pattern.elements)):
            raise error(Code.TYPE_MISMATCH, f"the pattern does not fit `{declared}`", pattern.span)
        for index, element in enumerate(pattern.elements):
            _declare_unset(cx, element, declared.arguments[index] if declared else None, scope)
        return
    for name in patterns.names_in(pattern, scope):
        variable = cx.declare(name.name, name.span, is_mutable=isinstance(name, syntax.Binding))
        scope.variables[name.name], variable.declared = variable, declared
        cx.unset |= {variable}


@lowers(syntax.Discard)
def _discard(cx: Context, node: syntax.Discard, scope: Scope) -> Object:
    cx.evaluate(node.value, scope)
    return UNIT


@lowers(syntax.Assign)
def _assign(cx: Context, node: syntax.Assign, scope: Scope) -> Object:
    value = cx.evaluate(node.value, scope)

    def assign() -> Object:
        new = (
            apply_binary(cx, node.operator, cx.evaluate(node.target, scope), value, node)
            if node.operator
            else value
        )
        store(cx, node.target, new, node.span if node.operator else value_span(node.value), scope)
        return UNIT

    return unless_jumped(cx, assign, node.span)


def store(cx: Context, place: syntax.Node, value: Object, origin: Span, scope: Scope) -> None:
    if isinstance(place, syntax.Tuple | syntax.Array):
        kind = "tuple" if isinstance(place, syntax.Tuple) else "array"
        if not isinstance(value, Group) or (value.kind, len(value.elements)) != (kind, len(place.elements)):
            raise mismatch(Ty(kind, (Ty("_"),) * len(place.elements)), value, origin)
        for part, element in zip(place.elements, value.elements, strict=True):
            store(cx, part, element, origin, scope)
    elif (
        isinstance(place, syntax.Struct | syntax.Call)
        and (parts := parts_of_pattern(cx, place, value, scope)) is not None
    ):
        for part, element in parts:
            store(cx, part, element, origin, scope)
    elif isinstance(place, syntax.Index | syntax.Field):
        base, index = position_in(cx, cx.evaluate(place.base, scope), place, scope)
        if isinstance(base, Record):
            value = conform(cx, value, base.field_types()[index], origin)
        require_same_type(cx, base.elements[index], None, value, origin)
        elements = (*base.elements[:index], value, *base.elements[index + 1 :])
        store(cx, place.base, within_limit(replace(base, elements=elements), origin), origin, scope)
    elif isinstance(place, syntax.Unary) and place.operator == "*" and is_borrowed(place.operand, scope):
        store(cx, place.operand, value, origin, scope)
    elif isinstance(place, syntax.Path) and (variable := variable_named(scope, place.name)):
        _store_variable(cx, variable, place.span, value, origin)
    elif not (isinstance(place, syntax.Path) and place.name == "_"):
        if isinstance(place, syntax.Path):
            cx.evaluate(place, scope)
        help = "write through a pointer with `T::store`" if isinstance(place, syntax.Unary) else ""
        raise error(Code.IMMUTABLE, "only a variable can be assigned to", place.span, help=help)


def _store_variable(cx: Context, variable: Variable, span: Span, value: Object, origin: Span) -> None:
    if variable.is_poisoned:
        return
    if variable.is_captured:
        message = f"a closure cannot change `{variable.name}`, which it captured by value"
        raise error(Code.IMMUTABLE, message, span, help="return the new value, and assign it outside")
    if not variable.is_mutable and variable not in cx.unset:
        raise error(
            Code.IMMUTABLE,
            f"cannot assign to `{variable.name}` or its fields, as it is not declared as mutable"
            if isinstance(value, Record)
            else f"cannot assign twice to immutable variable `{variable.name}`",
            span,
            secondary=[Label(variable.span, "declared here")],
            help=f"declare it as `{'&' * (variable.name == 'self')}mut {variable.name}`",
        )
    if variable.declared:
        value = conform(cx, value, variable.declared, origin)
    if variable.value is not None:
        require_same_type(cx, variable.value, variable.origin, value, origin)
    cx.write(variable, value, origin)
    if variable in cx.unset:
        cx.unset -= {variable}


def _condition(cx: Context, node: syntax.Node, scope: Scope) -> Value:
    return condition_of(cx, cx.evaluate(node, scope), node.span)


@lowers(syntax.If)
def _if(cx: Context, node: syntax.If, scope: Scope) -> Object:
    chain = [node]
    while isinstance(chain[-1].otherwise, syntax.If):
        chain.append(chain[-1].otherwise)
    last = chain[-1].otherwise

    def body(block: syntax.Node) -> Object:
        value = cx.evaluate(block, scope)
        if last is None and value != UNIT:
            raise mismatch(Ty("tuple"), value, value_span(block), Label(node.span, "this `if` has no `else`"))
        return value

    cases = [
        Case(partial(_condition, cx, link.condition, scope), partial(body, link.then), value_span(link.then))
        for link in chain
    ]
    return first_that_holds(cx, cases, lambda: body(last) if last else UNIT, value_span(last or node))


@lowers(syntax.Match)
def _match(cx: Context, node: syntax.Match, scope: Scope) -> Object:
    subject = cx.evaluate(node.subject, scope)
    cases: list[Case] = []
    covers, last_unguarded = [], 0
    for arm in node.arms:
        bound: list[patterns.Bound] = []
        matches, cover = patterns.test(cx, arm.pattern, subject, scope, bound, in_match=True)
        covers += [] if arm.guard else [cover]
        if matches.constant is not False:
            inner = scope.child()
            patterns.bind(cx, bound, inner, arm.pattern)
            last_unguarded = last_unguarded if arm.guard else len(cases)
            test = partial(_arm_is_taken, cx, matches, arm.guard, inner)
            cases.append(Case(test, partial(cx.evaluate, arm.body, inner), value_span(arm.body)))
    if missing := patterns.uncovered(cx, covers, subject, node):
        message = f"the patterns do not cover `{missing}`"
        raise error(Code.NOT_EXHAUSTIVE, message, node.subject.span, help="add an arm for it, or `_ => ..`")
    # The arms are exhaustive, so the last one without a guard takes whatever reaches it.
    last = cases[last_unguarded]
    return first_that_holds(cx, cases[:last_unguarded], last.action, last.span)


def _arm_is_taken(cx: Context, matches: Value, guard: syntax.Node | None, scope: Scope) -> Value:
    if guard is None:
        return matches
    passes = Case(lambda: matches, partial(_condition, cx, guard, scope), guard.span)
    return condition_of(cx, first_that_holds(cx, [passes], lambda: cx.b.mask(False), guard.span), guard.span)


@lowers(syntax.Jump)
def _jump(cx: Context, node: syntax.Jump, scope: Scope) -> Object:
    value = cx.evaluate(node.value, scope) if node.value else UNIT
    span = value_span(node.value or node)
    if node.keyword == "return":
        if scope.returns is None:
            raise error(Code.MISPLACED_JUMP, "`return` outside of a function", node.span)
        assert scope.returns.result.declared
        return jump(cx, scope.returns, conform(cx, value, scope.returns.result.declared, span), span)

    found = next((e for e in reversed(scope.exits) if e.label == node.label or not node.label), None)
    if node.label and not found:
        raise error(Code.UNKNOWN_NAME, f"cannot find label `{node.label}`", node.span)
    if not found or (not found.next_iteration and (node.keyword == "continue" or not node.label)):
        message = f"this `{node.keyword}` is not directly inside a loop"
        raise error(Code.MISPLACED_JUMP, message, node.span)
    if node.value and (node.keyword == "continue" or not found.takes_value):
        message = "only a `break` from a `loop` or a labelled block can carry a value"
        raise error(Code.MISPLACED_JUMP, message, node.span)
    target = found.next_iteration if node.keyword == "continue" else found.after
    assert target
    return jump(cx, target, value, span)
