"""Go to definition, find references, and rename."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from lsprotocol import types

from ...frontend import syntax
from ...frontend.context import Variable
from ...frontend.lexer import KEYWORDS, Token, TokenFile
from ...frontend.names import members_named
from ...frontend.namespaces import Definition, Namespace
from ...ir.errors import TeenycError
from .program import file_key
from .symbols import Symbol, Symbols, in_attribute
from .workspace import Cursor, Document, Workspace

_RESERVED = KEYWORDS | {"_", "self", "Self", "crate", "super"}


class Refusal(TeenycError):
    """The request cannot be granted. The editor shows the reason."""


class _Use(NamedTuple):
    symbols: Symbols
    file: TokenFile
    at: int

    @property
    def token(self) -> Token:
        return self.file.tokens[self.at]


def _symbol_at(
    workspace: Workspace, document: Document, position: types.Position
) -> tuple[_Use, Symbol] | None:
    cursor: Cursor | None = workspace.cursor(document, position)
    if not cursor or (index := cursor.word) is None or not (found := cursor.symbols.at(cursor.file, index)):
        return None
    return _Use(cursor.symbols, cursor.file, index), found[0]


def _identity(symbol: Symbol) -> Hashable:
    """The same in every program that has the symbol's file."""
    if not (span := symbol.declared):
        return id(symbol.builtin) if symbol.builtin else repr(symbol.target)
    return file_key(span.source.path), span.start, getattr(symbol.target, "name", "")


def definition(
    workspace: Workspace, document: Document, params: types.DefinitionParams
) -> types.Location | None:
    if not (found := _symbol_at(workspace, document, params.position)):
        return None
    use, symbol = found
    if file := _file_of_module(use.symbols, symbol):
        return workspace.location(file.span(0, 0))
    return workspace.location(symbol.declared) if symbol.declared else None


def _file_of_module(symbols: Symbols, symbol: Symbol) -> TokenFile | None:
    inside = (
        each.item.file for each in symbols.program.module.crate.definitions if each.namespace is symbol.target
    )
    return next(
        (file for file in inside if symbol.declared and file.source is not symbol.declared.source), None
    )


def _tokens_named(workspace: Workspace, start: _Use, symbol: Symbol, names: set[str]) -> Iterator[_Use]:
    """The tokens that have one of the names, in all the code that could use the symbol."""
    is_local = isinstance(symbol.target, Variable | syntax.Generic) or not symbol.declared
    others = [] if is_local or not symbol.declared else workspace.programs_with(symbol.declared.source.path)
    for symbols in dict.fromkeys([start.symbols, *others]):
        for file in [start.file] if is_local else symbols.program.files.values():
            # A local of one kernel needs no other kernel parsed.
            holder = symbols.holder(file, start.at) if isinstance(symbol.target, Variable) else None
            for index, token in enumerate(file.tokens[: holder.item.extent.stop if holder else None]):
                if token.kind == "NAME" and token.name in names:
                    yield _Use(symbols, file, index)


def _uses(workspace: Workspace, start: _Use, symbol: Symbol, names: set[str]) -> list[_Use]:
    """The symbol's uses. Each is listed once, though several programs may share its file."""
    found = {
        (file_key(use.file.source.path), use.token.start): use
        for use in _tokens_named(workspace, start, symbol, names)
        if _identity(symbol) in map(_identity, use.symbols.at(use.file, use.at))
    }
    return [found[place] for place in sorted(found)]


def references(
    workspace: Workspace, document: Document, params: types.ReferenceParams
) -> list[types.Location]:
    if not (found := _symbol_at(workspace, document, params.position)):
        return []
    start, symbol = found
    uses = _uses(workspace, start, symbol, names := {start.token.name, _declared_name(start, symbol)})
    aliases = {use.file.tokens[use.at + 2].name for use in uses if use.file.tokens[use.at + 1].kind == "as"}
    if aliases - names and isinstance(symbol.target, Definition | Namespace):
        uses = _uses(workspace, start, symbol, names | aliases)
    declaration = (
        None
        if params.context.include_declaration or not symbol.declared
        else workspace.location(symbol.declared)
    )
    return [each for use in uses if (each := workspace.location(use.token.span)) != declaration]


def _declared_name(start: _Use, symbol: Symbol) -> str:
    """The name in the symbol's declaration, which differs from the cursor's after `use a as b`."""
    return symbol.declared.text.removeprefix("r#") if symbol.declared else start.token.name


def _to_rename(workspace: Workspace, document: Document, position: types.Position) -> tuple[_Use, Symbol]:
    if not (found := _symbol_at(workspace, document, position)):
        raise Refusal("there is no name here that teenyc knows the meaning of")
    start, symbol = found
    name = start.token.name
    is_implicit = isinstance(symbol.target, Variable) and _declared_name(start, symbol) != name
    if not symbol.declared or name in _RESERVED or is_implicit:
        raise Refusal(f"`{name}` is built in, so it cannot be renamed")
    if _file_of_module(start.symbols, symbol) and _declared_name(start, symbol) == name:
        raise Refusal(f"the module `{name}` is named after its file, so rename the file and its `mod` line")
    return found


def prepare_rename(
    workspace: Workspace, document: Document, params: types.PrepareRenameParams
) -> types.Range:
    return workspace.range(_to_rename(workspace, document, params.position)[0].token.span)


def rename(workspace: Workspace, document: Document, params: types.RenameParams) -> types.WorkspaceEdit:
    """Renames the spelling under the cursor. So of `use a as b`, either name can be changed without the other."""
    start, symbol = _to_rename(workspace, document, params.position)
    old, new = start.token.name, params.new_name
    if not new.isidentifier() or new in _RESERVED:
        raise Refusal(f"`{new}` is not a valid name")
    uses = _uses(workspace, start, symbol, {old}) if new != old else []
    if _is_member(symbol):
        _refuse_clash_of_members(workspace, start, symbol, new)
    elif uses:
        _refuse_capture(workspace, start, symbol, uses, new)
    changes: dict[str, list[types.TextEdit]] = {}
    for use in uses:
        text = new
        if len(use.symbols.at(use.file, use.at)) > 1:  # `Point { x }` has to be spelt out.
            is_mutable = use.file.tokens[use.at - 1].kind == "mut"
            field, variable = (new, old) if _is_member(symbol) else (old, new)
            text = f"{field}: {'mut ' * is_mutable}{variable}"
            span = use.file.span(
                use.file.tokens[use.at - is_mutable].start, use.token.start + len(use.token.text)
            )
        else:
            span = use.token.span
        changes.setdefault(workspace.uri(span.source.path), []).append(
            types.TextEdit(workspace.range(span), text)
        )
    return types.WorkspaceEdit(changes)


def _is_member(symbol: Symbol) -> bool:
    target = symbol.target
    return isinstance(target, syntax.FieldDeclaration) or (
        isinstance(target, Definition) and bool(target.item.owner)
    )


def _where(use: _Use) -> str:
    return f"line {use.token.span.line} of `{use.file.source.name}`"


def _refuse_capture(workspace: Workspace, start: _Use, symbol: Symbol, uses: list[_Use], new: str) -> None:
    """Refuses if the new name would mean something else at one of the uses, or would hide something else."""

    def meaning(use: _Use, name: str) -> Symbol | None:
        """What `name` would refer to, if it stood in the token's place."""
        scope, scopes = use.symbols.scope_at(use.file, use.at)
        names, is_prefix = use.symbols.path_at(use.file, use.at, scopes)
        found = use.symbols.follow([*names[:-1], name], scope, scopes, is_prefix)
        return found if found and (found.declared or not is_prefix) else None

    for use in uses:
        if meaning(use, new):
            raise Refusal(f"`{new}` already means something else on {_where(use)}")
    for use in _tokens_named(workspace, start, symbol, {new}):
        is_plain = use.file.tokens[use.at - 1].kind != "." and in_attribute(use.file, use.at) is None
        others = (
            [each for each in use.symbols.at(use.file, use.at) if not _is_member(each)] if is_plain else []
        )
        if others and (hider := meaning(use, start.token.name)) and _identity(hider) == _identity(symbol):
            raise Refusal(f"it would clash with the `{new}` on {_where(use)}")


def _refuse_clash_of_members(workspace: Workspace, start: _Use, symbol: Symbol, new: str) -> None:
    old = start.token.name
    for use in _tokens_named(workspace, start, symbol, {old}):
        if use.file.tokens[use.at - 1].kind == "." and use.symbols.is_ambiguous(use.file, use.at):
            raise Refusal(
                f"the type of the value before `.{old}` on {_where(use)} is not known: write it in its `let`"
            )
    for struct in (
        each for each in start.symbols.program.module.crate.definitions if each.item.keyword == "struct"
    ):
        fields = start.symbols.fields_of(struct)
        if isinstance(symbol.target, syntax.FieldDeclaration):
            clashes = symbol.target in fields and any(each.name == new != old for each in fields)
        else:
            own = [each.item.name_token.span for each in members_named(old, struct)]
            clashes = symbol.declared in own and new != old and bool(members_named(new, struct))
        if clashes:
            raise Refusal(f"`{struct.item.name}` already has a `{new}`")
