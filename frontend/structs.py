"""Structs: their literals, fields and patterns. A value is a `Record`, which control flow takes apart like a tuple."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..ir.codes import Code
from ..ir.diagnostics import Label, Span, did_you_mean
from ..ir.errors import error
from . import syntax
from .arguments import Argument, fit_arguments
from .context import Context, Scope, lowers
from .flow import unless_jumped
from .names import members_named, require_count, resolve, warn_if_private
from .namespaces import Definition
from .ops import METHODS
from .parser import header_of
from .source_types import Ty, as_type
from .structure_methods import STRUCTURE_METHODS
from .typecheck import conform
from .values import Group, Helper, Object, Record, type_of, within_limit


def _fields_of(struct: Definition) -> list[syntax.FieldDeclaration]:
    return [each for each in header_of(struct.item).parameters if isinstance(each, syntax.FieldDeclaration)]


def _declared_at(struct: Definition) -> list[Label]:
    return [Label(struct.item.name_token.span, "it is declared here")]


def struct_named(cx: Context, path: syntax.Path, scope: Scope) -> tuple[Ty, Definition]:
    type_ = resolve(cx, path, scope, "struct")
    if not isinstance(type_, Ty) or not type_.struct:
        raise error(Code.TYPE_MISMATCH, f"`{path.segments[-1].name}` is not a struct", path.span)
    return type_, type_.struct


def declared_position(cx: Context, struct: Definition, name: syntax.Segment, scope: Scope) -> int:
    fields = _fields_of(struct)
    names = [field.name for field in fields]
    if name.name not in names:
        listed = f"its fields are {', '.join(f'`{each}`' for each in names)}" if names else ""
        if members_named(name.name, struct):
            listed = f"to call the method, write `{name.name}(..)`"
        message = f"struct `{struct.item.name}` has no field named `{name.name}`"
        raise error(Code.BAD_FIELD, message, name.span, help=did_you_mean(name.name, names) or listed)
    _check_privacy(cx, struct, fields[names.index(name.name)], name.span, scope)
    return names.index(name.name)


def _check_privacy(
    cx: Context, struct: Definition, field: syntax.FieldDeclaration, span: Span, scope: Scope
) -> None:
    subject = f"field `{field.name}` of `{struct.item.name}`"
    warn_if_private(cx, subject, struct, field.visibility, span, scope, field.span)


def field_position(cx: Context, base: Object, name: syntax.Segment, scope: Scope) -> tuple[Group, int]:
    if isinstance(base, Record):
        return base, declared_position(cx, base.struct, name, scope)
    if isinstance(base, Group) and base.kind == "tuple" and name.name in map(str, range(len(base.elements))):
        return base, int(name.name)
    is_method = name.name in METHODS or name.name in STRUCTURE_METHODS
    help = f"to call the method, write `{name.name}()`" if is_method else ""
    raise error(Code.BAD_FIELD, f"`{type_of(base)}` has no field `{name.name}`", name.span, help=help)


def construct(cx: Context, constructor: Helper, arguments: Sequence[Argument], span: Span) -> Object:
    """Builds a struct from its fields, given in the order of their declaration."""
    struct = constructor.definition
    if destructor := struct.namespace.root.destructors.get(struct.item.name):
        message = f"`{struct.item.name}` has a destructor, which is not supported in kernels"
        raise error(Code.UNSUPPORTED, message, span, secondary=[Label(destructor, "this would never run")])
    generics, scope, declared, values = fit_arguments(cx, constructor, arguments, span)
    written = {name: as_type(each) for name, each in scope.generics.items()}
    record = Record(
        "struct",
        tuple(values),
        struct=struct,
        generics={name: each.substitute(generics.types) for name, each in written.items()},
        fields={field.name: type_ for field, type_ in zip(_fields_of(struct), declared, strict=True)},
    )
    return generics.reopen(within_limit(record, span), Ty("struct", tuple(written.values()), struct))


def _constructor(type_: Ty, struct: Definition) -> Helper:
    return Helper(struct, tuple([each.constant or each for each in type_.arguments]))


def struct_as_value(cx: Context, type_: Ty, span: Span, scope: Scope) -> Object:
    """A unit struct is its one value, and a tuple struct is a function."""
    struct = type_.struct
    assert struct
    if struct.item.body is not None:
        name = struct.item.name
        help = f"write its fields, as in `{name} {{ .. }}`"
        raise error(Code.TYPE_MISMATCH, f"expected a value, found the type `{name}`", span, help=help)
    for field in _fields_of(struct):
        _check_privacy(cx, struct, field, span, scope)
    constructor = _constructor(type_, struct)
    return constructor if struct.item.find("(") else construct(cx, constructor, [], span)


def _written_fields(
    cx: Context, node: syntax.Struct, struct: Definition, scope: Scope
) -> dict[int, syntax.Node]:
    """The fields of a literal or a pattern, keyed by declared position, in the order in which they are written."""
    written: dict[int, syntax.FieldValue] = {}
    for field in node.fields:
        first = written.setdefault(declared_position(cx, struct, field.name, scope), field)
        if first is not field:
            message, label = f"field `{field.name.name}` is given twice", Label(first.name.span, "first here")
            raise error(Code.DUPLICATE_NAME, message, field.name.span, secondary=[label])
    missing = [f"`{field.name}`" for at, field in enumerate(_fields_of(struct)) if at not in written]
    if missing and not node.rest:
        message = f"missing field{'s' * (len(missing) > 1)} {', '.join(missing)} of `{struct.item.name}`"
        raise error(Code.BAD_FIELD, message, node.path.span, secondary=_declared_at(struct))
    return {at: field.value for at, field in written.items()}


@lowers(syntax.Struct)
def _literal(cx: Context, node: syntax.Struct, scope: Scope) -> Object:
    type_, struct = struct_named(cx, node.path, scope)
    written = _written_fields(cx, node, struct, scope)
    given = {at: (cx.evaluate(value, scope), value.span) for at, value in written.items()}
    if node.rest and not node.rest.end:
        raise error(Code.SYNTAX, "`..` needs a base to take the other fields from", node.rest.span)
    base = (cx.evaluate(node.rest.end, scope), node.rest.end.span) if node.rest and node.rest.end else None
    return unless_jumped(cx, partial(_assemble, cx, type_, given, base, node.span, scope), node.span)


def _assemble(
    cx: Context, type_: Ty, given: dict[int, Argument], base: Argument | None, span: Span, scope: Scope
) -> Object:
    struct = type_.struct
    assert struct
    fields = _fields_of(struct)
    if base:
        record: Record = conform(cx, base[0], type_, base[1])
        for at in (at for at in range(len(fields)) if at not in given):
            _check_privacy(cx, struct, fields[at], base[1], scope)
        given = {at: (element, base[1]) for at, element in enumerate(record.elements)} | given
        # What is still open in the base is settled through the fields that it gives.
        arguments = zip(record.generics.values(), type_.arguments, strict=True)
        type_ = type_._replace(
            arguments=tuple([own if isinstance(own, Ty) else other for own, other in arguments])
        )
    return construct(cx, _constructor(type_, struct), [given[at] for at in range(len(fields))], span)


def parts_of_pattern(
    cx: Context, node: syntax.Struct | syntax.Call, value: Object, scope: Scope
) -> list[tuple[syntax.Node, Object]] | None:
    """Each field with its pattern, in the order of their declaration. None for a call that names no struct."""
    if isinstance(node, syntax.Struct):
        type_, struct = struct_named(cx, node.path, scope)
        if node.rest and node.rest.end:
            raise error(Code.SYNTAX, "a base is not allowed where fields are assigned to", node.rest.span)
        written = _written_fields(cx, node, struct, scope)
        parts = [written.get(at) or syntax.named(node.span, "_") for at in range(len(_fields_of(struct)))]
    else:
        named = (
            resolve(cx, node.callee, scope, "tuple struct") if isinstance(node.callee, syntax.Path) else None
        )
        if not isinstance(named, Ty) or not named.struct:
            return None
        type_, struct = named, named.struct
        struct_as_value(cx, type_, node.callee.span, scope)
        parts = syntax.without_rest(node.arguments, len(_fields_of(struct)))
        require_count(struct.item.name, "field", len(_fields_of(struct)), len(parts), node.span)
    record: Record = conform(cx, value, type_, node.span)
    return list(zip(parts, record.elements, strict=True))
