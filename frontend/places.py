"""Which variables a piece of source may write, by assignment or through `&mut`. A loop carries only those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..ir.codes import Code
from ..ir.errors import CompileError, error
from . import syntax
from .context import Context, Scope
from .flow import Assigned
from .names import variable_named
from .namespaces import Definition, Namespace
from .parser import body_of, header_of

Place = tuple[str, ...]
"""A variable's name, and then those of its fields, as in `state.rows.next`."""

_PASSED = "()"
"""Marks a variable that is passed to a function, which can write it only if the variable is a `&mut` parameter."""
_NO_FIELD = ""
"""A `&mut self` method writes its receiver back, even where it has changed no field."""


def assigned_variables(cx: Context, nodes: Sequence[syntax.Node], scope: Scope) -> Assigned:
    """The variables of the scope that the nodes may write."""
    found: Assigned = {}
    places = [place for node in nodes for place in _places_assigned(cx, node, scope.namespace.root)]
    for name, *fields in reversed(places):
        variable, is_passed = variable_named(scope, name), fields == [_PASSED]
        if variable and (variable.is_borrowed if is_passed else variable.is_mutable or variable in cx.unset):
            found.setdefault(variable, set()).add(() if is_passed else tuple(fields))
    return found


def _places_assigned(cx: Context, root: syntax.Node, crate: Namespace) -> list[Place]:
    if root not in cx.places_assigned:
        places: list[Place] = []
        pending = [root]
        while pending:
            node = pending.pop()
            if isinstance(node, syntax.Block) and node is not root:
                places += _places_assigned(cx, node, crate)
                continue
            if isinstance(node, syntax.Assign | syntax.Borrow):
                places += _places_in(node.target)
            if isinstance(node, syntax.Call | syntax.MethodCall):
                places += [(each.name, _PASSED) for each in node.arguments if isinstance(each, syntax.Path)]
            if isinstance(node, syntax.MethodCall):
                # The receiver's type is not known yet, so every method of that name counts.
                for method in crate.members.get(node.method.name, ()):
                    for fields in _fields_written(cx, method):
                        places += _places_in(node.receiver, fields)
            pending += node.children()
        cx.places_assigned[root] = list(dict.fromkeys(reversed(places)))[::-1]
    return cx.places_assigned[root]


def _fields_written(cx: Context, method: Definition) -> list[Place]:
    try:
        header = header_of(method.item)
        if not (header.parameters and isinstance(header.parameters[0].type, syntax.Borrow)):
            return []
        body = body_of(method.item)
    except CompileError:  # It is host code, or else calling it will report the error.
        return []
    if header not in cx.places_assigned:
        cx.places_assigned[header] = [()]  # If the method calls itself, assume that it writes everything.
        places = _places_assigned(cx, body, method.namespace.root)
        fields = [() if _PASSED in place else place[1:] for place in places if place[0] == "self"]
        cx.places_assigned[header] = [(_NO_FIELD,), *fields]
    return cx.places_assigned[header]


def _places_in(target: syntax.Node, fields: Place = ()) -> list[Place]:
    while isinstance(target, syntax.Field | syntax.Index):
        fields = (target.name.name, *fields) if isinstance(target, syntax.Field) else ()
        target = target.base
    if isinstance(target, syntax.Path):
        return [(target.name, *fields)]
    return [(inner.name,) for inner in target.walk() if isinstance(inner, syntax.Path)]


def place_of(node: syntax.Node, scope: Scope) -> Place | None:
    """The place that an expression names, or None for a temporary. An element of an array counts as the whole array."""
    root = node
    while isinstance(root, syntax.Field | syntax.Index):
        root = root.base
    if isinstance(root, syntax.Unary) and root.operator == "*":
        return place_of(root.operand, scope)
    return _places_in(node)[0] if isinstance(root, syntax.Path) and variable_named(scope, root.name) else None


def is_borrowed(node: syntax.Node, scope: Scope) -> bool:
    """Whether it is the bare name of a `&mut` parameter."""
    variable = variable_named(scope, node.name) if isinstance(node, syntax.Path) else None
    return variable is not None and variable.is_borrowed


def refuse_second_name(pattern: syntax.Node, value: syntax.Node, scope: Scope) -> None:
    """Refuses a second name for a `&mut`.

    After `let mut other = self;` Rust would change `self` through `other`, and teenyc a copy.
    """
    if isinstance(pattern, syntax.Binding):
        for node in _handed_on(value):
            if is_borrowed(node, scope):
                message = "a mutable reference cannot be kept in another variable"
                raise error(Code.UNSUPPORTED, message, node.span, help="copy the value with `*`")


def _handed_on(node: syntax.Node | None) -> Iterator[syntax.Node]:
    """The expressions whose value may be the node's, or a part of it."""
    match node:
        case syntax.Block():
            yield from _handed_on(node.tail)
        case syntax.If():
            yield from (*_handed_on(node.then), *_handed_on(node.otherwise))
        case syntax.Tuple() | syntax.Array():
            yield from (inner for element in node.elements for inner in _handed_on(element))
        case syntax.Path():
            yield node
