"""Lowers patterns: what they test, what they bind, and whether a list of them is exhaustive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from ..ir.codes import Code
from ..ir.dtypes import DType
from ..ir.errors import error
from ..ir.nodes import Value
from ..ir.opcodes import Opcode
from . import syntax
from .context import Context, Scope
from .flow import any_of
from .lookup import has_constant
from .names import is_generic
from .namespaces import Space
from .structs import parts_of_pattern
from .syntax import is_rest, without_rest
from .typecheck import constant_of_value, require_same_type
from .values import ENUMS, NONE, Group, Loose, Maybe, Object, Record, Variant, is_some, type_of

Bound = tuple[syntax.Binding | syntax.Path, Object]


@dataclass
class Cover:
    """The values that a pattern matches: all, or those whose case is in a range and whose parts are covered.

    A case is an integer itself, a variant's position, or the number of elements in a group.
    """

    cases: range | None = None
    parts: list[Cover] = field(default_factory=list)
    alternatives: list[Cover] = field(default_factory=list)


def is_binding(node: syntax.Node, scope: Scope, in_match: bool) -> bool:
    """Whether a bare name binds a variable, as it does unless it names a constant.

    Outside a `match`, other crates' constants do not count.
    """
    if not isinstance(node, syntax.Path) or node.name in ("", "_", "None"):
        return False
    return not is_generic(scope, node.name, Space.VALUES) and not has_constant(
        scope.namespace, node.name, of_other_crates=in_match
    )


def constructors_in(pattern: syntax.Node) -> list[syntax.Node]:
    return [
        node.callee if isinstance(node, syntax.Call) else node.path
        for node in pattern.walk()
        if isinstance(node, syntax.Call | syntax.Struct)
    ]


def names_in(
    pattern: syntax.Node, scope: Scope, *, in_match: bool = False
) -> list[syntax.Binding | syntax.Path]:
    callees = {node for path in constructors_in(pattern) for node in path.walk()}
    return [
        node
        for node in pattern.walk()
        if isinstance(node, syntax.Binding)
        or (isinstance(node, syntax.Path) and is_binding(node, scope, in_match))
        if node not in callees
    ]


def test(
    cx: Context, node: syntax.Node, value: Object, scope: Scope, bound: list[Bound], in_match: bool
) -> tuple[Value, Cover]:
    """Whether the value matches. The pattern's names are added to `bound`."""
    b = cx.b
    cx.count(node.span)
    if isinstance(node, syntax.Binding):
        bound.append((node, value))
        return (
            test(cx, node.pattern, value, scope, bound, in_match) if node.pattern else (b.mask(True), Cover())
        )
    if isinstance(node, syntax.Path) and (node.name == "_" or is_binding(node, scope, in_match)):
        bound += [(node, value)] * (node.name != "_")
        return b.mask(True), Cover()
    if isinstance(node, syntax.Either):
        if names := names_in(node, scope, in_match=in_match):
            raise error(Code.UNSUPPORTED, "names inside `|` patterns are not supported", names[0].span)
        results = [test(cx, alternative, value, scope, bound, in_match) for alternative in node.alternatives]
        return any_of(cx, (flag for flag, _ in results)), Cover(alternatives=[cover for _, cover in results])
    if (
        isinstance(node, syntax.Struct | syntax.Call)
        and (parts := parts_of_pattern(cx, node, value, scope)) is not None
    ):
        return _test_parts(cx, parts, scope, bound, in_match)
    if isinstance(node, syntax.Tuple | syntax.Array | syntax.Call):
        return _test_group(cx, node, value, scope, bound, in_match)

    # Names in a pattern are constants, never the variables around it.
    constants = scope.without_variables()
    ends = [node.start, node.end] if isinstance(node, syntax.Range) else [node]
    given = [cx.evaluate(end, constants) if end else None for end in ends]
    for limit in given:
        if limit is not None:
            require_same_type(cx, value, None, limit, node.span)
    if isinstance(value, Variant) and isinstance(given[0], Variant) and len(given) == 1:
        position = ENUMS[value.enum].index(given[0].name)
        return b.mask(value == given[0]), Cover(range(position, position + 1))
    if isinstance(value, Group) and given == [NONE]:
        return b.apply(Opcode.NOT, is_some(value, b)), Cover(range(1))
    if isinstance(value, Record) and not value.elements:
        return b.mask(True), Cover()
    subject = cx.built(value)
    if (
        not isinstance(subject, Value)
        or not subject.type.is_number
        or subject.shape
        or subject.dtype.is_float
    ):
        raise error(Code.BAD_OPERAND, f"cannot match a `{type_of(value)}` against this pattern", node.span)
    numbers = [
        constant_of_value(built, "a pattern", node.span) if isinstance(built, Value) else None
        for built in (None if limit is None else cx.built(limit) for limit in given)
    ]
    is_exclusive = isinstance(node, syntax.Range) and not node.is_inclusive
    low = subject.dtype.min if numbers[0] is None else int(numbers[0])
    high = subject.dtype.max if numbers[-1] is None else int(numbers[-1]) - is_exclusive
    if low > high or is_rest(node):
        raise error(Code.BAD_VALUE, "this range pattern is empty, or has no ends", node.span)
    if low == high:
        return b.apply(Opcode.EQ, subject, low), Cover(range(low, low + 1))
    inside = b.all_of(b.apply(Opcode.GE, subject, low), b.apply(Opcode.LE, subject, high))
    return inside, Cover(range(low, high + 1))


def _test_group(
    cx: Context,
    node: syntax.Tuple | syntax.Array | syntax.Call,
    value: Object,
    scope: Scope,
    bound: list[Bound],
    in_match: bool,
) -> tuple[Value, Cover]:
    if isinstance(node, syntax.Call):
        if not isinstance(node.callee, syntax.Path) or node.callee.segments[-1].name != "Some":
            raise error(Code.UNSUPPORTED, "this pattern is neither `Some(..)` nor a tuple struct", node.span)
        kind, parts = "Option", list(node.arguments)
    else:
        kind, parts = "tuple" if isinstance(node, syntax.Tuple) else "array", list(node.elements)
    if kind == "Option" and value == NONE:
        return cx.b.mask(False), Cover(range(1, 2))
    elements = value.elements if isinstance(value, Group) and value.kind == kind else None
    parts = parts if elements is None else without_rest(parts, len(elements))
    if elements is None or len(parts) != len(elements):
        label = f"the value is `{type_of(value)}`"
        raise error(Code.TYPE_MISMATCH, "the pattern does not fit the value", node.span, label=label)
    matches, cover = _test_parts(cx, list(zip(parts, elements, strict=True)), scope, bound, in_match)
    return cx.b.all_of(value.is_some, matches) if isinstance(value, Maybe) else matches, cover


def _test_parts(
    cx: Context, parts: Sequence[tuple[syntax.Node, Object]], scope: Scope, bound: list[Bound], in_match: bool
) -> tuple[Value, Cover]:
    results = [test(cx, part, element, scope, bound, in_match) for part, element in parts]
    cover = Cover(range(len(parts), len(parts) + 1), [cover for _, cover in results])
    return cx.b.all_of(*(flag for flag, _ in results)), cover


def uncovered(cx: Context, covers: Sequence[Cover], value: Object, node: syntax.Node) -> str | None:
    """An example of a value of this type that no pattern matches, or None if they are exhaustive."""
    witness = _witness(cx, [[cover] for cover in covers], [value], node)
    return witness[0] if witness else None


def _witness(
    cx: Context, rows: list[list[Cover]], values: list[Object], node: syntax.Node
) -> list[str] | None:
    if not rows:
        return ["_"] * len(values)
    if any(all(cover.cases is None and not cover.alternatives for cover in row) for row in rows):
        return None
    value, rest = values[0], values[1:]
    plain, pending = [], list(rows)
    while pending:
        cx.count(node.span)
        row = pending.pop()
        pending += [[alternative, *row[1:]] for alternative in row[0].alternatives]
        plain += [] if row[0].alternatives else [row]

    ranges = [row[0].cases for row in plain if row[0].cases is not None]
    domain = _cases_of(value) if ranges else range(1)
    edges = sorted(
        {domain.start, domain.stop, *(edge for cases in ranges for edge in (cases.start, cases.stop))}
    )
    for case, _ in pairwise(edges):
        parts = (
            list(value.elements)
            if isinstance(value, Group) and case == len(value.elements) and ranges
            else []
        )
        taken = [
            (row[0].parts or [Cover()] * len(parts)) + row[1:]
            for row in plain
            if row[0].cases is None or case in row[0].cases
        ]
        if (witness := _witness(cx, taken, parts + rest, node)) is not None:
            shown = _show_case(value, case, witness[: len(parts)]) if ranges else "_"
            return [shown, *witness[len(parts) :]]
    return None


def _cases_of(value: Object) -> range:
    if isinstance(value, Value | Loose):
        return range(value.dtype.min, value.dtype.max + 1)
    if isinstance(value, Group):
        return range(2) if value.kind == "Option" else range(len(value.elements), len(value.elements) + 1)
    assert isinstance(value, Variant)
    return range(len(ENUMS[value.enum]))


def _show_case(value: Object, case: int, parts: list[str]) -> str:
    if isinstance(value, Variant):
        return f"{value.enum}::{ENUMS[value.enum][case]}"
    if isinstance(value, Record):
        name, fields = (
            value.struct.item.name,
            ", ".join(map(": ".join, zip(value.fields, parts, strict=True))),
        )
        return f"{name}({', '.join(parts)})" if value.struct.item.body is None else f"{name} {{ {fields} }}"
    if isinstance(value, Group):
        inner = ", ".join(parts)
        return {"tuple": f"({inner})", "array": f"[{inner}]"}.get(value.kind, "Some(..)" if case else "None")
    return str(bool(case)).lower() if isinstance(value, Value) and value.dtype is DType.BOOL else str(case)


def bind(cx: Context, bound: Sequence[Bound], scope: Scope, origin: syntax.Node) -> None:
    names: set[str] = set()
    for node, value in bound:
        if node.name in names:
            raise error(Code.DUPLICATE_NAME, f"`{node.name}` is bound twice in one pattern", node.span)
        names.add(node.name)
        is_mutable = isinstance(node, syntax.Binding) and not node.pattern
        variable = scope.variables[node.name] = cx.declare(node.name, node.span, is_mutable=is_mutable)
        cx.write(variable, value, origin.span)
        if isinstance(value, Value) and value.constant is None:
            value.name = value.name or node.name


def destructure(cx: Context, pattern: syntax.Node, value: Object, scope: Scope, origin: syntax.Node) -> None:
    """Binds an irrefutable pattern, such as that of a `let`, a `for` or a parameter."""
    bound: list[Bound] = []
    if isinstance(pattern, syntax.Path) and is_binding(pattern, scope, in_match=False):
        bound.append((pattern, value))
    elif missing := uncovered(
        cx, [test(cx, pattern, value, scope, bound, in_match=False)[1]], value, pattern
    ):
        help = (
            f"`{pattern.name}` is a constant: choose another name" if isinstance(pattern, syntax.Path) else ""
        )
        raise error(Code.NOT_EXHAUSTIVE, f"this pattern does not cover `{missing}`", pattern.span, help=help)
    bind(cx, bound, scope, origin)
