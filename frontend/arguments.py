"""Matches arguments to a helper's parameters or a struct's fields, and infers its generics from them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from ..ir.codes import Code
from ..ir.diagnostics import Span
from ..ir.dtypes import DType
from ..ir.errors import error
from . import syntax
from .context import Context, Scope
from .generics import Generics
from .names import const_argument, require_count, resolve_type
from .parser import header_of
from .source_types import ANY, TRITON, ConstArgument, Ty
from .values import Group, Helper, Object, Record

Argument = tuple[Object, Span]


class Fitted(NamedTuple):
    generics: Generics
    scope: Scope
    """The callee's scope.

    A generic type is still the placeholder `?name` in it, and `generics` has what that stands for.
    """
    declared: list[Ty]
    values: list[Object]


def fit_arguments(cx: Context, callee: Helper, arguments: Sequence[Argument], span: Span) -> Fitted:
    """Checks the arguments, and infers the generics.

    A struct may leave one as `_`, for the expected type to settle later.
    """
    item, namespace = callee.definition
    header, is_struct = header_of(item), item.keyword == "struct"
    require_count(item.name, "argument", len(header.parameters), len(arguments), span)
    generics, scope = Generics(cx, span), Scope(namespace)
    for generic, given in zip(header.generics, callee.generics or [ANY] * len(header.generics), strict=True):
        require_new([generic], scope.generics, header)
        if isinstance(given, ConstArgument):
            scope.generics[generic.name] = given
        elif generic.const_type:
            shown = (
                each
                for parameter, (value, _) in zip(header.parameters, arguments, strict=True)
                for each in _consts_shown(generic.name, parameter.type, value)
            )
            scope.generics[generic.name] = next(shown, None) or (
                ANY if is_struct and not generic.default else _default(cx, header, generic, scope, span)
            )
        elif "Triton" in generic.traits:
            scope.generics[generic.name] = TRITON
        else:
            scope.generics[generic.name] = Ty("?" + generic.name)
            generics.bind(generic.name, given, span)

    written = [parameter.type for parameter in header.parameters if parameter.type]
    declared = [resolve_type(cx, each if is_struct else syntax.unborrowed(each), scope) for each in written]
    for (value, at), type_ in zip(arguments, declared, strict=True):
        generics.learn(value, type_, at)
    for generic in header.generics:
        if scope.generics[generic.name] != Ty("?" + generic.name):
            continue
        if is_struct and not generics.is_learnt(generic.name):
            generics.types[generic.name] = ANY
        else:
            generics.complete(generic.name, span)
            generics.check_bounds(generic.name, generic.traits, item.name)
    values = [
        generics.conform(value, type_, at) for (value, at), type_ in zip(arguments, declared, strict=True)
    ]
    return Fitted(generics, scope, declared, values)


def _consts_shown(name: str, written: syntax.Node | None, value: Object) -> Iterator[ConstArgument]:
    """The values that an argument implies for a const generic: an array's length, or a struct's argument."""
    inner: list[tuple[syntax.Node, Object]] = []
    match written and syntax.unborrowed(written), value:
        case syntax.Path(segments=[*_, last]), Record(generics=generics):
            for node, own in zip(last.arguments, generics.values(), strict=False):
                if isinstance(own, Ty):
                    yield from _consts_in_type(name, node, own)
        case syntax.Repeat(element=element, length=length), Group(elements=elements):
            if isinstance(length, syntax.Path) and length.name == name:
                yield ConstArgument(len(elements), DType.U64)
            inner = [(element, each) for each in elements[:1]]
        case (
            syntax.Tuple(elements=nodes) | syntax.Path(segments=[*_, syntax.Segment(arguments=nodes)]),
            Group(elements=elements),
        ):
            inner = list(zip(nodes, elements, strict=False))
    for node, each in inner:
        yield from _consts_shown(name, node, each)


def _consts_in_type(name: str, written: syntax.Node, type_: Ty) -> Iterator[ConstArgument]:
    if isinstance(written, syntax.Path):
        if written.name == name and type_.constant:
            yield type_.constant
        for node, argument in zip(written.segments[-1].arguments, type_.arguments, strict=False):
            yield from _consts_in_type(name, node, argument)


def _default(
    cx: Context, header: syntax.Header, generic: syntax.Generic, scope: Scope, span: Span
) -> ConstArgument:
    if not generic.default or not generic.const_type:
        help = f"name it in the call: `{header.name}::<..>(..)`"
        raise error(Code.MISSING_CONST, f"cannot infer the const `{generic.name}`", span, help=help)
    return const_argument(cx, generic.default, resolve_type(cx, generic.const_type, scope), scope)


def require_new(
    names: Sequence[syntax.Binding | syntax.Path | syntax.Generic],
    taken: Container[str],
    header: syntax.Header,
) -> None:
    for name in names:
        if name.name in taken:
            raise error(
                Code.DUPLICATE_NAME, f"`{header.name}` has two parameters named `{name.name}`", name.span
            )
