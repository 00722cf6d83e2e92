"""Warns of unknown names anywhere that a kernel could reach, whatever its consts are.

Lowering sees only the code that runs: not the branch that the consts do not take, nor what follows a `return`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, did_you_mean, warning
from ..ir.dtypes import DType
from ..ir.errors import CompileError, error
from . import lookup, syntax
from .attribute_check import near_miss, unknown_attributes
from .calls import unknown_method
from .context import Abandoned, AlreadyReported, Context, Diverged, Exit, Scope
from .flow import new_target
from .items import where_bounds
from .names import (
    enter_block,
    is_generic,
    members_named,
    names_in_scope,
    resolve,
    resolve_type,
    variable_named,
)
from .namespaces import Definition, Space
from .ops import METHODS
from .parser import body_of, constant_of, derivative_of, header_of
from .patterns import constructors_in, names_in
from .prelude import PRELUDE
from .signatures import read_signature
from .source_types import TRITON, ConstArgument, Ty
from .structs import declared_position, struct_named
from .structure_methods import STRUCTURE_METHODS
from .typecheck import BOUNDS

Step = Callable[[], "Sequence[Step] | None"]
"""Checks one node, and returns the steps for its children.

A work list is used, since a long sum would be too deep for recursion.
"""

_TRAITS = ("Triton", *BOUNDS)


def name_warnings(kernel: Definition) -> list[Diagnostic]:
    """The kernel's name warnings. It must have been lowered already, so any wrong name is in code that was left out."""
    cx = Context({}, frozenset(), {})
    walk = _Walk(cx)
    with contextlib.suppress(CompileError, AlreadyReported, Abandoned, Diverged):
        read_signature(cx, kernel, kernel.item.name)  # This finds the items that its attributes name.
    cx.reached = {kernel: None} | cx.reached
    with contextlib.suppress(Abandoned, RecursionError):  # Past a limit, report what has been found so far.
        walk.all_that_is_reached()
    note = "it would be an error if this code were compiled"
    errors = [
        replace(each, code=Code.NOT_COMPILED, level="warning", notes=(*each.notes, note))
        for each in cx.errors
    ]
    return [*cx.warnings, *errors]


class _Walk:
    def __init__(self, cx: Context) -> None:
        self.cx = cx
        self._methods: dict[str, None] = {}
        """The method names that have been called on some value, whose type is not known here."""

    def all_that_is_reached(self) -> None:
        done, reached = 0, self.cx.reached
        while pending := [partial(self._item, each) for each in list(reached)[done:]]:
            done += len(pending)
            self._run(pending)
            for struct in [each for each in reached if each.item.keyword == "struct"]:
                reached.update({each: None for name in self._methods for each in members_named(name, struct)})

    def _run(self, steps: Sequence[Step]) -> None:
        stack = list(reversed(steps))
        while stack:
            try:
                stack += reversed(stack.pop()() or ())
            except CompileError as failure:
                self.cx.report(failure)
            except AlreadyReported:
                pass

    def _item(self, definition: Definition) -> list[Step]:
        item, scope = definition.item, Scope(definition.namespace)
        if not item.attribute("derive"):  # A derive may have attributes of its own.
            self.cx.warnings.update(dict.fromkeys(unknown_attributes(item, definition.namespace)))
        if item.keyword in ("const", "static"):
            constant = constant_of(item)
            for generic in header_of(item.owner).generics if item.owner else ():
                scope.generics[generic.name] = _stand_in(self.cx, generic, scope)
            return [*self._types(scope, constant.type), *self._values(scope, constant.value)]
        if item.keyword not in ("fn", "type", "struct"):
            return []
        header, steps = header_of(item), []
        for generic in header.generics:
            scope.generics[generic.name] = _stand_in(self.cx, generic, scope)
            steps += self._types(scope, generic.const_type)
            steps += self._values(scope, generic.default if generic.const_type else None)
        self.cx.warnings.update(dict.fromkeys(_misspelt_bounds(definition, scope)))
        steps += self._types(scope, header.result)
        if item.keyword == "struct":
            return steps + self._types(scope, *(field.type for field in header.parameters))
        if item.keyword == "fn":
            steps += self._values(scope.without_variables(), derivative_of(item))
            steps += self._values(scope, *header.parameters, body_of(item))
        return steps

    def _values(self, scope: Scope, *nodes: syntax.Node | None) -> list[Step]:
        return [partial(self._value, node, scope) for node in nodes if node]

    def _types(self, scope: Scope, *nodes: syntax.Node | None) -> list[Step]:
        return [partial(self._type, node, scope) for node in nodes if node]

    def _type(self, node: syntax.Node, scope: Scope) -> list[Step]:
        resolve_type(self.cx, syntax.unborrowed(node), scope)
        lengths = [inner.length for inner in node.walk() if isinstance(inner, syntax.Repeat)]
        return self._values(scope, *lengths)

    def _arguments(self, nodes: Sequence[syntax.Node], scope: Scope) -> list[Step]:
        """Checks generic arguments, where a name may be a type's or a const's."""
        steps = []
        for node in nodes:
            is_type = not isinstance(node, syntax.Block | syntax.Literal | syntax.Unary)
            if isinstance(node, syntax.Path):
                with contextlib.suppress(CompileError):
                    resolve(self.cx, node, scope)
                    is_type = False
            steps += self._types(scope, node) if is_type else self._values(scope, node)
        return steps

    def _path(self, node: syntax.Path, scope: Scope, what: str) -> list[Step]:
        if variable_named(scope, node.name) or node.name == "_":
            return []
        resolve(self.cx, node, scope, what)
        return self._arguments(node.segments[-1].arguments, scope)

    def _value(self, node: syntax.Node, scope: Scope) -> list[Step]:
        match node:
            case syntax.Path():
                return self._path(node, scope, "value")
            case syntax.Call(callee=syntax.Path() as callee):
                return [partial(self._path, callee, scope, "function"), *self._values(scope, *node.arguments)]
            case syntax.Struct():
                return [partial(self._struct, node, scope), *self._values(scope, *node.fields, node.rest)]
            case syntax.MethodCall():
                method = partial(self._method, node.method, scope)
                return [*self._values(scope, node.receiver), method, *self._values(scope, *node.arguments)]
            case syntax.Mended():
                self.cx.evaluate(node, scope)
            case syntax.Cast():
                return [*self._values(scope, node.operand), *self._types(scope, node.type)]
            case syntax.Let():
                pattern = partial(self._pattern, node.pattern, scope)
                return [*self._types(scope, node.type), *self._values(scope, node.value), pattern]
            case syntax.Closure():
                inner = scope.child()
                return [*self._types(scope, node.result), *self._values(inner, *node.parameters, node.body)]
            case syntax.Block():
                inner = self._labelled(node, scope)
                enter_block(inner, node.items)
                self.cx.warnings.update(dict.fromkeys(_unevaluated(node)))
                self.cx.warnings.update(
                    dict.fromkeys(lookup.glob_flaws(inner.namespace) if node.items else ())
                )
                return self._values(inner, *node.statements, node.tail)
            case syntax.Loop():
                inner = self._labelled(node, scope)
                head = self._values(scope if node.pattern else inner, node.head)
                patterns: list[Step] = [partial(self._pattern, node.pattern, inner)] if node.pattern else []
                counts = self._values(scope, *(count for each in node.attributes for count in each.arguments))
                return [*counts, *head, *patterns, *self._values(inner, node.body)]
            case syntax.Match():
                arms = [partial(self._arm, arm, arm is node.arms[-1], scope.child()) for arm in node.arms]
                return [*self._values(scope, node.subject), *arms]
            case syntax.Jump(label=label) if label and all(exit_.label != label for exit_ in scope.exits):
                raise error(Code.UNKNOWN_NAME, f"cannot find label `{label}`", node.span)
        return self._values(scope, *node.children())

    def _struct(self, node: syntax.Struct, scope: Scope) -> list[Step]:
        struct = struct_named(self.cx, node.path, scope)[1]
        for field in node.fields:
            declared_position(self.cx, struct, field.name, scope)
        return []

    def _labelled(self, node: syntax.Block | syntax.Loop, scope: Scope) -> Scope:
        if not node.label:
            return scope.child()
        return scope.child(Exit(node.label, new_target(self.cx, "", node.span), None, False))

    def _method(self, method: syntax.Segment, scope: Scope) -> list[Step]:
        if method.name in scope.namespace.root.members:
            self._methods[method.name] = None
        elif method.name not in METHODS and method.name not in STRUCTURE_METHODS:
            raise unknown_method(method)
        return self._arguments(method.arguments, scope)

    def _pattern(self, pattern: syntax.Node, scope: Scope, *, in_match: bool = False) -> list[Step]:
        names = names_in(pattern, scope, in_match=in_match)
        for name in names:
            if lookup.has_constant(scope.namespace, name.name, of_other_crates=True):
                message = f"the variable `{name.name}` hides a constant"
                self.cx.warnings[warning(Code.RUST_REFUSES, message, name.span, help="rename it")] = None
            scope.variables[name.name] = self.cx.declare(name.name, name.span)
        structs = [node for node in pattern.walk() if isinstance(node, syntax.Struct)]
        others: set[syntax.Node] = {*names, *(node.path for node in structs)}
        others.update(
            inner for path in constructors_in(pattern) for inner in path.walk() if inner is not path
        )
        paths = [node for node in pattern.walk() if isinstance(node, syntax.Path) and node not in others]
        steps: list[Step] = [partial(self._struct, node, scope) for node in structs]
        return steps + self._values(scope.without_variables(), *paths)

    def _arm(self, arm: syntax.Arm, is_last: bool, scope: Scope) -> list[Step]:
        """Checks a `match` arm. A misspelt const in its pattern would be a new variable, which matches every value."""
        for name in names_in(arm.pattern, scope, in_match=True):
            hides_arms = (
                name is arm.pattern and isinstance(name, syntax.Path) and not arm.guard and not is_last
            )
            if hides_arms or (name.name[0].isupper() and not _is_read(name.name, arm)):
                constants = [known for known in names_in_scope(scope, "constant") if known != name.name]
                message = f"no constant named `{name.name}` is in scope, so this pattern matches every value"
                help = (
                    did_you_mean(name.name, constants) or "compare with a variable in a guard: `x if x == y`"
                )
                self.cx.warnings[warning(Code.PATTERN_BINDS, message, name.span, help=help)] = None
        return [
            partial(self._pattern, arm.pattern, scope, in_match=True),
            *self._values(scope, arm.guard, arm.body),
        ]


def _is_read(name: str, arm: syntax.Arm) -> bool:
    nodes = (node for part in (arm.guard, arm.body) if part for node in part.walk())
    return any(isinstance(node, syntax.Path) and node.name == name for node in nodes)


def _stand_in(cx: Context, generic: syntax.Generic, scope: Scope) -> Ty | ConstArgument:
    """A stand-in for a generic, with every member that the generic could have."""
    if generic.const_type:
        return ConstArgument(1, resolve_type(cx, generic.const_type, scope).dtype or DType.I32)
    if "Triton" in generic.traits:
        return TRITON
    return Ty("f32" if BOUNDS.keys() & generic.traits else "?" + generic.name)


def _misspelt_bounds(definition: Definition, scope: Scope) -> Iterator[Diagnostic]:
    """Warnings for misspelt trait bounds.

    Other crates' traits are unknown, so only a name that is close to one of ours counts.
    """

    def is_defined(name: str) -> bool:
        found = lookup.visible(scope.namespace, name, Space.TYPES)
        return bool(found) or name in PRELUDE or is_generic(scope, name, Space.TYPES)

    for generic in header_of(definition.item).generics:
        for bound in generic.bounds:
            if (
                bound.name not in _TRAITS
                and (meant := near_miss(bound.name, _TRAITS))
                and not is_defined(bound.name)
            ):
                message = f"cannot find trait `{bound.name}`, so this bound is ignored"
                yield warning(Code.NOT_COMPILED, message, bound.span, help=f"did you mean `{meant}`?")
    for subject, bound_token in where_bounds(definition.item):
        if bound_token.name in _TRAITS and subject.kind == "NAME" and not is_defined(subject.name):
            message = f"cannot find type `{subject.name}`, so this bound is ignored"
            yield warning(
                Code.NOT_COMPILED, message, subject.span, help=did_you_mean(subject.name, scope.generics)
            )


def _unevaluated(block: syntax.Block) -> Iterator[Diagnostic]:
    for item in block.items:
        if item.keyword == "const" and item.name == "_":
            message, help = "a const that nothing names is never evaluated", "use `T::static_assert`"
            yield warning(Code.NOT_COMPILED, message, item.name_token.span, help=help)
