"""Which variables, generics and items are in scope at each position of one item.

Lowering knows that too, but only for the code that it compiles. This walks the whole syntax tree, so names
are also found in a branch that the consts do not take, and in a helper that nothing calls yet.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...frontend import syntax
from ...frontend.context import Scope, Variable
from ...frontend.names import enter_block
from ...frontend.namespaces import Definition
from ...frontend.parser import body_of, constant_of, derivative_of, header_of
from ...frontend.patterns import names_in
from ...frontend.source_types import ANY, ConstArgument
from ...ir.diagnostics import Span
from ...ir.dtypes import DType
from ...ir.errors import CompileError
from .dependencies import first_token

Point = tuple[int, int]
"""A line and a column."""


class _Region(NamedTuple):
    start: Point
    end: Point
    scope: Scope


class FieldUse(NamedTuple):
    """A field's name in a struct's literal or pattern."""

    struct: syntax.Path
    is_shorthand: bool
    """As in `Point { x }`, where it names a variable too."""


class ItemScopes:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.generics: dict[str, syntax.Generic] = {}
        self.declared: dict[Point, Variable] = {}
        """By where their names start."""
        self.lets: dict[Variable, syntax.Let] = {}
        """The `let` or the parameter of each variable that is all of its pattern."""
        self.fields: dict[Point, FieldUse] = {}
        self.nested: list[Definition] = []
        """The items inside its body."""
        self._regions: list[_Region] = []
        with contextlib.suppress(CompileError):  # What does not parse has only its module's names.
            self._read(definition)

    def scope_at(self, point: Point) -> Scope:
        holding = [region for region in self._regions if region.start <= point < region.end]
        innermost = max(reversed(holding), key=lambda region: region.start, default=None)
        return innermost.scope if innermost else Scope(self.definition.namespace)

    def _read(self, definition: Definition) -> None:
        item, scope = definition.item, Scope(definition.namespace)
        has_header = item.keyword in ("fn", "struct", "type", "impl")
        header = header_of(item) if has_header else item.owner and header_of(item.owner)
        for generic in header.generics if header else ():
            self.generics[generic.name] = generic
            scope.generics[generic.name] = ConstArgument(1, DType.I32) if generic.const_type else ANY
        tokens = item.file.tokens
        # The attributes are included, since `#[launch]` and `#[tune]` name parameters and consts.
        start, end = tokens[first_token(item)].span.start, tokens[item.extent.stop].span.start
        self._regions.append(_Region(start, (end[0], end[1] + 1), scope))
        pending: list[tuple[syntax.Node, Scope]] = []
        if header and item.keyword == "fn":
            pending += self._parameters(header.parameters, scope)
            pending.append((body_of(item), scope))
            if derivative := derivative_of(item):  # It cannot see the helper's parameters.
                outside = self._open(scope.without_variables(), derivative.span.start, derivative.span)
                pending.append((derivative, outside))
        elif item.keyword in ("const", "static"):
            pending += [(child, scope) for child in constant_of(item).children()]
        while pending:
            pending += self._visit(*pending.pop())

    def _visit(self, node: syntax.Node, scope: Scope) -> Iterator[tuple[syntax.Node, Scope]]:
        """Notes the scopes that the node opens, and gives its parts, each with its scope."""
        match node:
            case syntax.Block():
                yield from self._block(node, scope)
            case syntax.Loop(pattern=syntax.Node() as pattern):
                inner = self._open(scope, node.body.span.start, node.span)
                self._bind(pattern, inner)
                yield from ((child, inner if child is node.body else scope) for child in node.children())
            case syntax.Arm():
                inner = self._open(scope, (node.guard or node.body).span.start, node.body.span)
                self._bind(node.pattern, inner, in_match=True)
                yield from ((child, inner) for child in node.children())
            case syntax.Closure():
                inner = self._open(scope, node.body.span.start, node.span)
                yield from self._parameters(node.parameters, inner)
                yield node.body, inner
            case syntax.Struct():
                for field in node.fields:
                    self.fields[field.name.span.start] = FieldUse(
                        node.path, field.name.span == field.value.span
                    )
                yield from ((child, scope) for child in node.children())
            case _:
                yield from ((child, scope) for child in node.children())

    def _block(self, block: syntax.Block, scope: Scope) -> Iterator[tuple[syntax.Node, Scope]]:
        inner = self._open(scope, block.span.start, block.span)
        enter_block(inner, block.items)
        self.nested += [Definition(item, inner.namespace) for item in block.items]
        for statement in filter(None, [*block.statements, block.tail]):
            yield statement, inner
            if isinstance(statement, syntax.Let):
                # One that has no `;` yet is still being typed, up to the end of its line.
                span = statement.span
                file = self.definition.item.file
                rest = file.source.text[file.offset(*span.end) - 1 : file.offset(span.end_line + 1, 1)]
                is_finished = rest.startswith(";") or bool(rest[1:].strip())
                start = span.end if is_finished else (span.end_line + 1, 1)
                inner = self._open(
                    inner, block.span.start if span.end < block.span.start else start, block.span
                )
                self._bind(statement.pattern, inner, statement)

    def _parameters(self, parameters: Iterable[syntax.Let], scope: Scope) -> list[tuple[syntax.Node, Scope]]:
        for parameter in parameters:
            self._bind(parameter.pattern, scope, parameter)
        return [(parameter.pattern, scope) for parameter in parameters]

    def _open(self, outer: Scope, start: Point, until: Span) -> Scope:
        self._regions.append(_Region(start, until.end, scope := outer.child()))
        return scope

    def _bind(
        self, pattern: syntax.Node, scope: Scope, let: syntax.Let | None = None, *, in_match: bool = False
    ) -> None:
        for name in names_in(pattern, scope, in_match=in_match):
            is_mutable = isinstance(name, syntax.Binding) and not name.pattern
            variable = scope.variables[name.name] = Variable(name.name, name.span, 0, is_mutable)
            # A `Tile` parameter brings locals such as `pid`. They are declared at it, but are not its name.
            self.declared.setdefault(name.span.start, variable)
            if let and name is pattern:
                self.lets[variable] = let
