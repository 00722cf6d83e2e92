"""Lowers closures. A closure copies the variables that it names when it is made, and each call inlines its body."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ir.diagnostics import Label, Span
from ..ir.errors import CompileError
from . import syntax
from .arguments import Argument
from .context import AlreadyReported, Context, Scope, Variable, lowers
from .flow import new_target, run_to
from .items import Item
from .names import require_count, resolve_type, variable_named
from .patterns import destructure
from .source_types import ANY
from .statements import value_span
from .typecheck import conform, require_same_type
from .values import Closure, Object, within_limit


@lowers(syntax.Closure)
def _closure(cx: Context, node: syntax.Closure, scope: Scope) -> Object:
    paths = (inner for inner in node.body.walk() if isinstance(inner, syntax.Path))
    named = {path.name: variable for path in paths if (variable := variable_named(scope, path.name))}
    usable = {
        name: variable
        for name, variable in named.items()
        if variable.value is not None and variable not in cx.unset and not variable.is_poisoned
    }
    cx.reads = cx.reads.union(*(variable.reads for variable in usable.values()))
    closure = Closure(
        "closure",
        tuple([variable.value for variable in usable.values()]),
        node=node,
        captured=tuple(usable),
        generics=scope.generics,
        run=_Origin(cx, scope.without_variables(), cx.calls, named).call,
    )
    return within_limit(closure, node.span)


@dataclass
class _Origin:
    """Where a closure was made. Its body is lowered as if it stood there."""

    cx: Context
    scope: Scope
    calls: tuple[tuple[Item, Span], ...]
    named: dict[str, Variable]
    first_arguments: list[Argument] = field(default_factory=list)

    def call(self, closure: Closure, arguments: Sequence[Argument], span: Span) -> Object:
        cx, node, scope = self.cx, closure.node, self._scope_of(closure)
        require_count("closure", "argument", len(node.parameters), len(arguments), span)
        # As in Rust, a parameter has one type in all calls, so one call may settle the literals of another.
        self.first_arguments = self.first_arguments or list(arguments)
        for parameter, (value, at), first in zip(
            node.parameters, arguments, self.first_arguments, strict=True
        ):
            if parameter.type:
                value = conform(cx, value, resolve_type(cx, parameter.type, scope), at)
            else:
                require_same_type(cx, *first, value, at)
            destructure(cx, parameter.pattern, value, scope, parameter)
        result = resolve_type(cx, node.result, scope) if node.result else ANY
        scope.returns = target = new_target(cx, "the closure's result", node.span)
        target.result.declared, at = result, value_span(node.body)
        because = Label(node.result.span, "expected due to this") if node.result else None
        outer, cx.calls = cx.calls, self.calls
        try:
            return run_to(
                cx, target, lambda: conform(cx, cx.evaluate(node.body, scope), result, at, because), at
            )
        except CompileError as failure:
            cx.report(failure)
            raise AlreadyReported from None
        finally:
            cx.calls = outer

    def _scope_of(self, closure: Closure) -> Scope:
        scope, values = (
            self.scope.without_variables(),
            dict(zip(closure.captured, closure.elements, strict=True)),
        )
        for name, outer in self.named.items():
            variable = scope.variables[name] = self.cx.declare(name, outer.span)
            variable.is_captured, variable.is_poisoned = True, outer.is_poisoned
            self.cx.write(variable, values.get(name), outer.origin)
        return scope.child()
