"""Turns assignments and jumps into the IR's structured SSA regions.

The IR has no `break`, `continue` or `return`. A jump ends its branch, and sets a flag that says it was taken. The
code after it runs only where no flag is set. For `if c { return; }` the flag is `c` itself, so that common case costs
nothing. A loop that a jump may leave carries the flag, and tests it in its condition.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple, NoReturn

from ..ir.analysis.structure import addresses_memory
from ..ir.diagnostics import Span
from ..ir.nodes import Block, Value
from ..ir.opcodes import Opcode
from ..ir.types import BOOL, Type
from .context import AlreadyReported, Context, Diverged, Guarded, Scope, Target, Variable, lowers
from .typecheck import require_same_form, require_same_type
from .values import UNIT, Group, Object, Record, leaves, with_leaves

Action = Callable[[], Object]
Assigned = dict[Variable, set[tuple[str, ...]]]
"""For each variable, the paths of the fields that may be written. The empty path is all of it."""
_LONGEST_NESTED_CHAIN = 8


@dataclass
class Outcome:
    """What building one region did."""

    block: Block
    value: Object | None = None
    """The region's value, or None if every path jumped."""
    writes: dict[Variable, tuple[Object | None, Span | None]] = field(default_factory=dict)
    jumps: dict[Target, Value] = field(default_factory=dict)
    unset: frozenset[Variable] = frozenset()

    def state_of(self, variable: Variable) -> tuple[Object | None, Span | None]:
        return self.writes.get(variable, (variable.value, variable.origin))


def build_region(cx: Context, block: Block, action: Action) -> Outcome:
    """Runs the action inside the block, and then restores every variable. The outcome records what it wrote."""
    outcome, jumps, unset = Outcome(block), cx.jumps, cx.unset
    cx.journals.append({})
    cx.jumps = {}
    try:
        with cx.b.inside(block):
            outcome.value = action()
    except Diverged:
        pass
    finally:
        for variable, before in cx.journals.pop().items():
            outcome.writes[variable] = variable.value, variable.origin
            variable.value, variable.origin = before
        outcome.jumps, outcome.unset = cx.jumps, cx.unset
        cx.jumps, cx.unset = jumps, unset
    return outcome


def placeholder(cx: Context, type_: Type) -> Value:
    """A value that nothing will read."""
    if not type_.is_pointer:
        return cx.b.const(0, type_)
    roots = filter(addresses_memory, cx.parameters)
    root = min(roots, key=lambda value: (value.dtype is not type_.dtype, value.type.is_list))
    pointer = cx.b.one(Opcode.ITEM, [root]) if root.type.is_list else root
    return cx.b.broadcast(cx.b.bitcast(pointer, type_.dtype), type_.shape)


def any_of(cx: Context, flags: Iterable[Value]) -> Value:
    return reduce(lambda a, b: cx.b.apply(Opcode.OR, a, b), flags, cx.b.mask(False))


def branch(
    cx: Context, condition: Value, then: Action, otherwise: Action, spans: tuple[Span, Span]
) -> Object:
    """`if condition { then } else { otherwise }`. `spans` are where the two values come from."""
    if condition.constant is not None:
        return then() if condition.constant else otherwise()
    sides = [build_region(cx, Block(), then), build_region(cx, Block(), otherwise)]
    variables = list(sides[0].writes | sides[1].writes)
    targets = list(sides[0].jumps | sides[1].jumps)
    false = cx.b.mask(False)

    rows: list[Sequence[Object | None]] = [[side.value for side in sides]]
    _check_meeting(cx, "the value of a run-time branch", *zip(rows[0], spans, strict=True))
    origins = []
    for variable in variables:
        # The side that wrote the variable comes last, since an error points there.
        states = [side.state_of(variable) for side in sorted(sides, key=lambda side: variable in side.writes)]
        cx.reads |= variable.reads
        _check_meeting(cx, variable.name, *states)
        origins.append(states[1][1] or states[0][1])
        rows.append([side.state_of(variable)[0] for side in sides])
    rows += [[side.jumps.get(target, false) for side in sides] for target in targets]

    value, *merged = _merge(cx, condition, [side.block for side in sides], rows)
    for variable, new, origin in zip(variables, merged, origins, strict=False):
        cx.write(variable, new, origin)
    flags = zip(targets, merged[len(variables) :], strict=True)
    cx.jumps = {target: flag for target, flag in flags if isinstance(flag, Value)}
    if value is None:
        raise Diverged
    cx.unset = frozenset().union(*(side.unset for side in sides if side.value is not None))
    return value


def _check_meeting(cx: Context, subject: str, *states: tuple[Object | None, Span | None]) -> None:
    (first, first_span), (second, span) = states
    if first is not None and second is not None and span:
        require_same_type(cx, first, first_span, second, span)
        require_same_form(subject if " " in subject else f"`{subject}`", first, first_span, second, span)


def _merge(
    cx: Context, condition: Value, blocks: list[Block], rows: Sequence[Sequence[Object | None]]
) -> list[Object | None]:
    """Emits the IF, and returns each row's value after it. A side's None is a value that is never read."""
    b = cx.b
    columns = []
    for side, block in enumerate(blocks):
        with b.inside(block):
            columns.append([None if (value := row[side]) is None else leaves(value, b) for row in rows])
    local = {result for block in blocks for op in block.ops for result in op.results}

    merged: list[Value | None] = []
    for left, right in zip(*columns, strict=True):
        for index in range(len(left or right or ())):
            pair = [side[index] if side else None for side in (left, right)]
            given = [value for value in pair if value]
            first, last = given[0], given[-1]
            if first is last and first not in local:
                merged.append(first)
            elif first.constant is not None and repr(first.constant) == repr(last.constant):
                merged.append(b.const(first.constant, first.type))
            elif first.type == BOOL and None not in (first.constant, last.constant):
                merged.append(condition if first.constant else b.apply(Opcode.NOT, condition))
            else:
                merged.append(None)
                for block, value in zip(blocks, pair, strict=True):
                    block.yields.append(value or placeholder(cx, first.type))

    results = iter(b.emit(Opcode.IF, [condition], regions=blocks))
    flat = (value or next(results) for value in merged)
    templates = [left if left is not None else right for left, right in rows]
    return [None if template is None else with_leaves(template, flat, b) for template in templates]


def unless_jumped(cx: Context, action: Action, span: Span) -> Object:
    """Does the action on the paths that have not jumped."""
    if not cx.jumps:
        return action()
    jumps, cx.jumps = cx.jumps, {}
    jumped = any_of(cx, jumps.values())

    def keep_jumping() -> NoReturn:
        cx.jumps = dict(jumps) if len(jumps) > 1 else dict.fromkeys(jumps, cx.b.mask(True))
        raise Diverged

    if negation := jumped.made_by(Opcode.NOT):
        return branch(cx, negation.operands[0], action, keep_jumping, (span, span))
    return branch(cx, jumped, keep_jumping, action, (span, span))


@lowers(Guarded)
def _guarded(cx: Context, node: Guarded, scope: Scope) -> Object:
    return unless_jumped(cx, lambda: cx.evaluate(node.inner, scope), node.span)


def new_target(cx: Context, subject: str, span: Span) -> Target:
    return Target(cx.declare(subject, span))


def give(cx: Context, target: Target, value: Object, span: Span) -> None:
    """Sets the value that arrives at the jump's target along this path."""

    def write() -> Object:
        if target.result.value is not None:
            require_same_type(cx, target.result.value, target.result.origin, value, span)
        cx.write(target.result, value, span)
        target.unset |= cx.unset
        return UNIT

    unless_jumped(cx, write, span)


def jump(cx: Context, target: Target, value: Object, span: Span) -> Object:
    def leave() -> NoReturn:
        give(cx, target, value, span)
        cx.jumps = {target: cx.b.mask(True)}
        raise Diverged

    return unless_jumped(cx, leave, span)


def land(cx: Context, target: Target) -> Object:
    """Continues at a jump's target, with the paths that reached it, and returns the value that they gave."""
    cx.jumps = {other: flag for other, flag in cx.jumps.items() if other is not target}
    if target.result.value is None:
        raise Diverged
    cx.unset = target.unset
    cx.reads |= target.result.reads
    return target.result.value


def run_to(cx: Context, target: Target, action: Action, span: Span) -> Object:
    """Runs the action, and joins its normal end with its jumps to the target."""
    try:
        give(cx, target, action(), span)
    except Diverged:
        pass
    except AlreadyReported:
        cx.jumps = {other: flag for other, flag in cx.jumps.items() if other is not target}
        raise
    return land(cx, target)


class Case(NamedTuple):
    test: Callable[[], Value]
    action: Action
    span: Span
    """Where the action's value comes from."""


def first_that_holds(cx: Context, cases: Sequence[Case], otherwise: Action, span: Span) -> Object:
    """An `else if` chain, or the arms of a `match`."""
    if not cases:
        return otherwise()
    if len(cases) <= _LONGEST_NESTED_CHAIN:
        first, rest = cases[0], cases[1:]
        condition, spans = first.test(), (first.span, rest[0].span if rest else span)
        others = partial(first_that_holds, cx, rest, otherwise, span)
        return unless_jumped(cx, partial(branch, cx, condition, first.action, others, spans), span)

    # Each case jumps to the end instead, so that a long chain is no deeper than a short one.
    end = new_target(cx, "the value of a run-time branch", span)

    def attempt(case: Case) -> Object:
        leaving = case._replace(action=lambda: jump(cx, end, case.action(), case.span))
        return first_that_holds(cx, [leaving], lambda: UNIT, span)

    def attempt_all() -> Object:
        for case in cases:
            unless_jumped(cx, partial(attempt, case), span)
        return unless_jumped(cx, otherwise, span)

    return run_to(cx, end, attempt_all, span)


def build_loop(
    cx: Context,
    assigned: Assigned,
    iteration: Callable[[Value | None], Object],
    bounds: tuple[Value, Value] | None = None,
    condition: Callable[[], Value] | None = None,
    **attrs: Any,
) -> None:
    """Emits a loop over `bounds`, or while `condition` holds, or until a jump leaves it.

    `iteration` builds the body, given the index if there are bounds. It may write only `assigned`.
    """
    b = cx.b
    inits = {v: leaves(v.value, b) for v in assigned if v.value is not None}
    counter = [Value(bounds[0].type)] if bounds else []
    args = {
        v: [
            Value(init.type, name=v.name) if changes else init
            for init, changes in zip(values, _may_change(cx, v.value, assigned[v]), strict=True)
        ]
        for v, values in inits.items()
    }

    def enter(values: dict[Variable, list[Value]]) -> None:
        for variable, own in values.items():
            cx.write(variable, with_leaves(variable.value, iter(own), b), variable.origin)

    def iterate() -> Object:
        enter(args)
        return iteration(counter[0] if counter else None)

    body = build_region(cx, Block(), iterate)
    for variable in body.writes:
        cx.reads |= variable.reads
        _check_meeting(cx, variable.name, (variable.value, variable.origin), body.writes[variable])
    with b.inside(body.block):
        finals = {v: leaves(value, b) for v, (value, _) in body.writes.items() if value is not None}
        # A type that was decided inside the body may differ from the guess. The kernel is then lowered again.
        for variable, own in args.items():
            finals[variable] = [
                arg if arg is init else b.cast(new, arg.dtype)
                for new, arg, init in zip(finals[variable], own, inits[variable], strict=True)
            ]
    # These variables get their first value inside the loop, so only now is their type known.
    for variable in [variable for variable in finals if variable not in inits]:
        inits[variable] = [placeholder(cx, value.type) for value in finals[variable]]
        args[variable] = [Value(value.type) for value in finals[variable]]
    flags = [Value(BOOL) for _ in body.jumps]

    slots = [slot for v in inits for slot in zip(inits[v], args[v], finals[v], strict=True)]
    unchanged = {arg: init for init, arg, final in slots if final is arg or final is init}
    slots = [slot for slot in slots if slot[1] not in unchanged]
    slots += zip([b.mask(False)] * len(flags), flags, body.jumps.values(), strict=True)
    is_counted = bounds and not flags
    if bounds and flags:
        with b.inside(body.block):
            slots.insert(0, (bounds[0], counter[0], b.add(counter[0], 1)))
    body.block.args = (counter if is_counted else []) + [arg for _, arg, _ in slots]
    body.block.yields = [final for _, _, final in slots]
    if unchanged:
        _substitute(body.block, unchanged)
    operands = [init for init, _, _ in slots]

    if bounds and is_counted:
        results = b.emit(Opcode.FOR, [*bounds, *operands], regions=[body.block], **attrs)
    else:
        head = Block([Value(arg.type, name=arg.name) for arg in body.block.args])
        seen = unchanged | dict(zip(body.block.args, head.args, strict=True))

        def test() -> Object:
            enter({v: [seen[arg] for arg in args[v]] for v in assigned if v.value is not None})
            stopped = any_of(cx, (seen[flag] for flag in flags))
            if condition:
                # The condition may load or divide, so it must not run once more after a jump.
                (goes_on,) = b.if_(stopped, lambda: [b.mask(False)], lambda: [condition()])
                return goes_on
            within = b.less(seen[counter[0]], bounds[1]) if bounds else b.mask(True)
            return b.all_of(within, b.apply(Opcode.NOT, stopped))

        goes_on = build_region(cx, head, test).value
        head.yields = [goes_on if isinstance(goes_on, Value) else b.mask(False)]
        results = b.emit(Opcode.WHILE, operands, regions=[head, body.block], **attrs)

    after = unchanged | dict(zip((arg for _, arg, _ in slots), results, strict=True))
    for variable, own in args.items():
        template, origin = (
            (variable.value, variable.origin) if variable.value is not None else body.writes[variable]
        )
        cx.write(variable, with_leaves(template, (after[arg] for arg in own), b), origin)
    cx.jumps = {target: after[flag] for target, flag in zip(body.jumps, flags, strict=True)}


def _may_change(cx: Context, value: Object | None, paths: set[tuple[str, ...]]) -> list[bool]:
    """Whether each IR value in `value` may change.

    A field that the loop does not write is not carried, so a constant stays constant.
    """
    if paths and () not in paths and isinstance(value, Group):
        names = value.fields if isinstance(value, Record) else map(str, range(len(value.elements)))
        return [
            changes
            for name, element in zip(names, value.elements, strict=True)
            for changes in _may_change(cx, element, {path[1:] for path in paths if path[0] == name})
        ]
    return [] if value is None else [bool(paths)] * len(leaves(value, cx.b))


def _substitute(block: Block, replacements: dict[Value, Value]) -> None:
    blocks = [block]
    for op in block.walk():
        op.operands = [replacements.get(value, value) for value in op.operands]
        blocks += op.regions
    for inner in blocks:
        inner.yields = [replacements.get(value, value) for value in inner.yields]
