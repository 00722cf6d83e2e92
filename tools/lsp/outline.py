"""Document symbols: the items of a file, as a tree."""

from __future__ import annotations

from collections.abc import Iterable

from lsprotocol import types
from lsprotocol.types import SymbolKind

from ...frontend.items import Item
from ...frontend.lexer import join
from ...frontend.namespaces import Definition
from .dependencies import first_token
from .descriptions import declaration_of
from .symbols import Symbols
from .workspace import Document, Workspace

_KINDS = {
    "fn": SymbolKind.Function,
    "const": SymbolKind.Constant,
    "static": SymbolKind.Constant,
    "struct": SymbolKind.Struct,
    "enum": SymbolKind.Enum,
    "trait": SymbolKind.Interface,
    "type": SymbolKind.TypeParameter,
    "mod": SymbolKind.Module,
    "impl": SymbolKind.Object,
}


def document_symbols(
    workspace: Workspace, document: Document, params: types.DocumentSymbolParams
) -> list[types.DocumentSymbol]:
    if not (cursor := workspace.cursor(document, types.Position(0, 0))):
        return []
    definitions = cursor.program.module.crate.definitions
    return _tree(workspace, cursor.symbols, [each for each in definitions if each.item.file is cursor.file])


def _tree(
    workspace: Workspace, symbols: Symbols, definitions: Iterable[Definition]
) -> list[types.DocumentSymbol]:
    """The definitions are in the file's order, so those of an inline module follow it."""
    roots: list[types.DocumentSymbol] = []
    modules: list[tuple[Item, list[types.DocumentSymbol]]] = []
    for definition in (each for each in definitions if each.item.name or each.item.keyword == "impl"):
        item, tokens = definition.item, definition.item.file.tokens
        while modules and item.extent.start >= modules[-1][0].extent.stop:
            modules.pop()
        children = (
            _tree(workspace, symbols, symbols.members_of_impl(definition)) if item.keyword == "impl" else []
        )
        for field in symbols.fields_of(definition):
            at = workspace.range(field.span)
            children.append(types.DocumentSymbol(field.name, SymbolKind.Field, at, at))
        symbol = types.DocumentSymbol(
            item.name or declaration_of(item),
            SymbolKind.Method if item.owner and item.keyword == "fn" else _KINDS[item.keyword],
            workspace.range(join(tokens[first_token(item)].span, tokens[item.extent.stop - 1].span)),
            workspace.range((item.name_token if item.name else tokens[item.extent.start]).span),
            detail="kernel" if item.kernel_attribute else None,
            children=children,
        )
        (modules[-1][1] if modules else roots).append(symbol)
        modules += [(item, children)] * (item.keyword == "mod")
    return roots
