"""Drives the server through pytest-lsp's client, as an editor would."""

import asyncio
import re

from lsprotocol import types

PATIENCE_SECONDS = 120


def units(text):
    return len(text.encode("utf-16-le")) // 2


def position_of(text, offset):
    *above, line = re.split(r"\r\n|\r|\n", text[:offset])
    return types.Position(len(above), units(line))


def offset_of(text, position):
    """Worked out with no help from the server's own code."""
    start = [0, *(match.end() for match in re.finditer(r"\r\n|\r|\n", text))][position.line]
    return start + len(text[start:].encode("utf-16-le")[: 2 * position.character].decode("utf-16-le"))


def applied(text, edits):
    for edit in sorted(edits, key=lambda edit: edit.range.start, reverse=True):
        start, end = offset_of(text, edit.range.start), offset_of(text, edit.range.end)
        text = text[:start] + edit.new_text + text[end:]
    return text


class File:
    """An open document. A place in it is given as a snippet of its text, with a `^` at the cursor."""

    def __init__(self, client, path, text):
        self.client, self.uri, self.text, self.version = client, path.as_uri(), text, 1
        self.id = types.TextDocumentIdentifier(self.uri)
        client.text_document_did_open(
            types.DidOpenTextDocumentParams(types.TextDocumentItem(self.uri, "rust", 1, text))
        )

    def close(self):
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(self.id))

    def at(self, snippet):
        return position_of(self.text, self.text.index(snippet.replace("^", "")) + max(snippet.find("^"), 0))

    def covered(self, range_):
        return self.text[offset_of(self.text, range_.start) : offset_of(self.text, range_.end)]

    def replace(self, old, new):
        start = self.text.index(old)
        range_ = types.Range(position_of(self.text, start), position_of(self.text, start + len(old)))
        self.text, self.version = self.text.replace(old, new, 1), self.version + 1
        self.client.text_document_did_change(
            types.DidChangeTextDocumentParams(
                types.VersionedTextDocumentIdentifier(self.version, self.uri),
                [types.TextDocumentContentChangePartial(range_, new)],
            )
        )

    async def diagnostics(self, until=lambda found: True):
        """Those of the present version."""
        return await published(
            self.client, self.uri, lambda p: p.version == self.version and until(p.diagnostics)
        )

    async def problems(self, until=lambda found: True):
        return [(each.code, self.covered(each.range)) for each in await self.diagnostics(until)]

    async def hover(self, snippet):
        found = await self.client.text_document_hover_async(types.HoverParams(self.id, self.at(snippet)))
        return found.contents.value if found else None

    async def with_hints(self):
        """The text, with each inlay hint in its place."""
        whole = types.Range(types.Position(0, 0), position_of(self.text, len(self.text)))
        hints = await self.client.text_document_inlay_hint_async(types.InlayHintParams(self.id, whole))
        edits = [
            types.TextEdit(types.Range(hint.position, hint.position), f"«{hint.label}»") for hint in hints
        ]
        return applied(self.text, edits)

    async def completions(self, snippet):
        items = await self.client.text_document_completion_async(
            types.CompletionParams(self.id, self.at(snippet))
        )
        return {item.label: item for item in sorted(items, key=lambda item: item.sort_text)}

    async def parameter(self, snippet):
        """The signature at the cursor, and the parameter that is being typed."""
        found = await self.client.text_document_signature_help_async(
            types.SignatureHelpParams(self.id, self.at(snippet))
        )
        if not found:
            return None
        (signature,) = found.signatures
        return signature.label, signature.parameters[found.active_parameter].label

    async def definition(self, snippet):
        return await self.client.text_document_definition_async(
            types.DefinitionParams(self.id, self.at(snippet))
        )

    async def references(self, snippet, with_declaration=True):
        params = types.ReferenceParams(types.ReferenceContext(with_declaration), self.id, self.at(snippet))
        return await self.client.text_document_references_async(params)

    async def rename(self, snippet, name):
        params = types.RenameParams(self.id, self.at(snippet), name)
        return (await self.client.text_document_rename_async(params)).changes


async def published(client, uri, is_wanted):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (uri in client.published and is_wanted(client.published[uri])):
            await client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    return list(client.published[uri].diagnostics)
