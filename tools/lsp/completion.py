"""The names that can be typed at the cursor. All built-in ones come from the frontend's own tables."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from lsprotocol import types
from lsprotocol.types import CompletionItemKind as Kind

from ...frontend import lookup, syntax
from ...frontend.attribute_check import OUR_ATTRIBUTES
from ...frontend.attributes import GRID_FUNCTIONS
from ...frontend.builtin import Builtin
from ...frontend.context import Scope, Variable
from ...frontend.kernel_macros import MARKERS
from ...frontend.lexer import KEYWORDS
from ...frontend.literals import SCALAR_TYPES
from ...frontend.names import members_named, names_in_scope
from ...frontend.namespaces import Definition, External, Namespace
from ...frontend.ops import METHODS
from ...frontend.parser import header_of
from ...frontend.source_types import ConstArgument, Ty
from ...frontend.structure_methods import STRUCTURE_METHODS
from ...frontend.typecheck import BOUNDS
from ...frontend.values import ENUMS, Intrinsic, Variant
from ...ir.errors import CompileError
from ...ir.pass_names import OPTIONAL_PASSES
from .descriptions import describe, describe_attribute, meaning_in_attribute
from .scopes import ItemScopes
from .shapes import Shaped
from .signature_help import Call, call_around
from .symbols import Target, in_attribute, path_before
from .workspace import Cursor, Document, Workspace

_KEYWORDS = sorted(KEYWORDS - {"async", "await", "dyn", "enum", "extern", "ref", "trait", "unsafe"})
"""Those that a kernel can use."""
_ITEM_KINDS = {"fn": Kind.Function, "struct": Kind.Struct, "const": Kind.Constant, "static": Kind.Constant}
_COMMENT_EDGE = re.compile(r"//[^\n]*|/\*|\*/")

Items = Iterator[types.CompletionItem]


def complete(
    workspace: Workspace, document: Document, params: types.CompletionParams
) -> list[types.CompletionItem]:
    cursor = workspace.cursor(document, params.position)
    if not cursor or _is_in_comment(cursor):
        return []
    # What matters is the token before the word that is being typed. The editor filters by the word itself.
    index = cursor.before
    if index >= 0 and cursor.word is not None and cursor.file.tokens[index].name.isidentifier():
        token = cursor.file.tokens[index]
        cursor = (
            cursor._replace(offset=token.start) if cursor.offset <= token.start + len(token.text) else cursor
        )
    items = list({item.label: item for item in reversed(list(_items(cursor)))}.values())[::-1]
    for rank, item in enumerate(items):
        item.sort_text = f"{rank:04}"
    return items


def _is_in_comment(cursor: Cursor) -> bool:
    last = cursor.file.tokens[cursor.before] if cursor.before >= 0 else None
    gap, depth = cursor.file.source.text[last.start + len(last.text) if last else 0 : cursor.offset], 0
    for edge in _COMMENT_EDGE.finditer(gap):
        depth += {"/*": 1, "*/": -1}.get(edge[0], edge.end() == len(gap))
    return depth > 0


def _items(cursor: Cursor) -> Items:
    file, index = cursor.file, cursor.before
    before = file.tokens[index]
    scope, scopes = cursor.symbols.scope_at(file, max(index, 0), cursor.offset)
    is_inside = index >= 0 and cursor.offset < before.start + len(before.text)
    call = call_around(cursor)
    if index >= 0 and (bracket := in_attribute(file, index)) is not None and before.kind not in (".", "::"):
        yield from _in_attribute(cursor, bracket, call, scope, scopes)
    elif before.kind == "." and index > 0:
        yield from _after_dot(cursor, index)
    elif before.kind == "::":
        names = path_before(file, index)
        if owner := names and cursor.symbols.follow(names, scope, scopes, is_prefix=True):
            yield from _members(cursor, owner.target, scope)
    elif not is_inside and before.kind not in ("let", "fn", "for", "struct", "NUMBER"):
        yield from _expected_variants(call)
        yield from _in_scope(cursor, scope, scopes)
        yield from (types.CompletionItem(name, kind=Kind.Interface) for name in (*BOUNDS, *MARKERS))
        yield from (types.CompletionItem(word, kind=Kind.Keyword) for word in _KEYWORDS)


def _item(name: str, target: Target, kind: Kind | None = None) -> types.CompletionItem:
    code, prose = describe(name, target)
    documentation = types.MarkupContent(types.MarkupKind.Markdown, prose) if prose else None
    return types.CompletionItem(name, kind=kind or _kind_of(target), detail=code, documentation=documentation)


def _kind_of(target: Target) -> Kind:
    match target:
        case Definition(item=item):
            return _ITEM_KINDS.get(item.keyword, Kind.Class)
        case Ty():
            return Kind.Enum if target.name in ENUMS else Kind.Struct if target.struct else Kind.Class
        case syntax.Generic():
            return Kind.Constant if target.const_type else Kind.TypeParameter
    kinds = {
        Variable: Kind.Variable,
        syntax.FieldDeclaration: Kind.Field,
        Namespace: Kind.Module,
        Intrinsic: Kind.Function,
        ConstArgument: Kind.Constant,
    }
    return kinds.get(type(target), Kind.EnumMember)


def _in_scope(cursor: Cursor, scope: Scope, scopes: ItemScopes | None) -> Items:
    """The nearest come first."""
    variables = [name for outer in scope.outward() for name in reversed(outer.variables)]
    others: list[str] = []
    with contextlib.suppress(CompileError):
        others = names_in_scope(scope, "function")[::-1]
    for name in dict.fromkeys([*variables, *others]):
        symbol = cursor.symbols.follow([name], scope, scopes, is_prefix=False)
        if symbol and name not in ("_", "fn") and not isinstance(symbol.target, External):
            item = _item(name, symbol.target)
            if isinstance(symbol.target, Variable):
                item.detail = (
                    " | ".join(each.text for each in cursor.program.shapes_ending_with(symbol.target.span))
                    or None
                )
            yield item


def _expected_variants(call: Call | None) -> Items:
    """The variants of the enum that an op takes at this argument."""
    builtin = call and call.callee and call.callee.builtin
    for parameter in builtin.parameters[call.position : call.position + 1] if call and builtin else ():
        for enum in (each.name for each in (parameter.type, *parameter.type.arguments) if each.name in ENUMS):
            yield from (_item(f"{enum}::{name}", Variant(enum, name)) for name in ENUMS[enum])


def _members(cursor: Cursor, owner: Target, scope: Scope) -> Items:
    symbols, symbol = cursor.symbols, cursor.symbols.symbol(owner)
    names = list(symbols.builtin_members(symbol))
    if isinstance(owner, Namespace):
        with contextlib.suppress(CompileError):
            names = [name for each in lookup.around(owner) for name in each.names()]
    elif struct := symbols.struct_of(symbol):
        names = [name for name in struct.namespace.root.members if members_named(name, struct)]
    for name in names:
        if (member := symbols.member(symbol, name, scope)) and not isinstance(member.target, External):
            yield _item(name, member.target)


def _after_dot(cursor: Cursor, dot: int) -> Items:
    shapes = cursor.program.shapes_ending_with(cursor.file.tokens[dot - 1].span)
    # Its own statement may be too broken to lower.
    if not shapes and cursor.file.tokens[dot - 2].kind != ".":
        variables = [
            each.target
            for each in cursor.symbols.at(cursor.file, dot - 1)
            if isinstance(each.target, Variable)
        ]
        shapes = [shaped for each in variables for shaped in cursor.program.shapes_ending_with(each.span)]
    for struct in cursor.symbols.receivers(cursor.file, dot):
        if not shapes or any(each.struct == struct.item.name for each in shapes):
            yield from (_item(field.name, field) for field in cursor.symbols.fields_of(struct))
            members = (each for name in struct.namespace.root.members for each in members_named(name, struct))
            yield from (_item(each.item.name, each, Kind.Method) for each in members if _takes_self(each))
    for name, method in METHODS.items():
        if not shapes or any(_applies_to(method, each) for each in shapes):
            yield _item(name, Intrinsic(method), Kind.Method)
    if not shapes or not all(each.element or each.struct for each in shapes):
        yield from (types.CompletionItem(name, kind=Kind.Method) for name in STRUCTURE_METHODS)


def _takes_self(member: Definition) -> bool:
    with contextlib.suppress(CompileError):
        parameters = header_of(member.item).parameters if member.item.keyword == "fn" else []
        return any(getattr(each.pattern, "name", "") == "self" for each in parameters[:1])
    return False


def _applies_to(method: Builtin, receiver: Shaped) -> bool:
    taken, element = method.parameters[0].type, receiver.element
    taken = taken.arguments[0] if taken.name == "Tensor" else taken
    if not element or not taken.name.startswith("?"):
        return bool(element) and taken.name in ("_", element and element.name)
    bound = method.generics[taken.name[1:]]
    return bound == "Dtype" or element.dtype in BOUNDS[bound]


def _in_attribute(
    cursor: Cursor, bracket: int, call: Call | None, scope: Scope, scopes: ItemScopes | None
) -> Items:
    tokens, index = cursor.file.tokens, cursor.before
    if index == bracket or (call and call.name == "cfg_attr" and tokens[index].kind == ","):
        for name in OUR_ATTRIBUTES:
            code, prose = describe_attribute(name)
            yield types.CompletionItem(name, kind=Kind.Keyword, detail=code, documentation=prose or None)
        return
    key = call.setting if call else ""
    if call and OUR_ATTRIBUTES.get(call.name) and not key:
        for name in OUR_ATTRIBUTES[call.name]:
            meaning = meaning_in_attribute(name) or None
            yield types.CompletionItem(
                name, kind=Kind.Property, insert_text=f"{name} = ", documentation=meaning
            )
        generics = scopes.generics.values() if scopes and call.name == "tune" else ()
        yield from (_item(each.name, each) for each in generics if each.const_type)
    elif key in ("disable", "dtypes"):
        names = OPTIONAL_PASSES if key == "disable" else SCALAR_TYPES
        yield from (types.CompletionItem(name, kind=Kind.Value) for name in names)
    else:
        kinds = (Kind.Variable, Kind.Constant, Kind.Module, *[Kind.Function] * (key != "grid"))
        yield from (item for item in _in_scope(cursor, scope, scopes) if item.kind in kinds)
        yield from (
            types.CompletionItem(name, kind=Kind.Function) for name in GRID_FUNCTIONS if key == "grid"
        )
