"""Talks to the editor, and decides what is worked on when.

The main thread only reads and writes messages, so it learns of an edit at once. All analysis happens on one
other thread, in the order of the messages. A request whose text has been edited meanwhile is dropped, and so is
the rest of a check. The optimiser has a third thread, since one hover on it can take a second.
"""

from __future__ import annotations

import asyncio
import gc
import logging
import sys
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from lsprotocol import types
from pygls.exceptions import JsonRpcContentModified, JsonRpcException
from pygls.lsp.server import LanguageServer
from pygls.protocol import LanguageServerProtocol, lsp_method

from ..._version import __version__
from . import navigation
from .completion import complete
from .diagnostics import check_everything, quick_fixes
from .hints import inlay_hints
from .hover import Draft, hover
from .outline import document_symbols
from .positions import edited
from .settings import read_settings
from .signature_help import signature_help
from .workspace import Document, Workspace

_T = TypeVar("_T")
Answer = Callable[[Workspace, Document, Any], Any]

REQUESTS: dict[str, tuple[Answer, Any]] = {
    types.TEXT_DOCUMENT_HOVER: (hover, None),
    types.TEXT_DOCUMENT_INLAY_HINT: (inlay_hints, None),
    types.TEXT_DOCUMENT_COMPLETION: (complete, types.CompletionOptions([".", ":"])),
    types.TEXT_DOCUMENT_SIGNATURE_HELP: (signature_help, types.SignatureHelpOptions(["(", ","])),
    types.TEXT_DOCUMENT_DEFINITION: (navigation.definition, None),
    types.TEXT_DOCUMENT_REFERENCES: (navigation.references, None),
    types.TEXT_DOCUMENT_PREPARE_RENAME: (navigation.prepare_rename, None),
    types.TEXT_DOCUMENT_RENAME: (navigation.rename, None),
    types.TEXT_DOCUMENT_DOCUMENT_SYMBOL: (document_symbols, None),
    types.TEXT_DOCUMENT_CODE_ACTION: (quick_fixes, types.CodeActionOptions([types.CodeActionKind.QuickFix])),
}
"""Each with the function that answers it, and the options that are announced for it."""

_SLICE_SECONDS = 0.01
"""How long a check runs before requests get their turn."""


class _Protocol(LanguageServerProtocol):
    @lsp_method(types.TEXT_DOCUMENT_DID_CHANGE)
    def lsp_text_document__did_change(
        self, params: types.DidChangeTextDocumentParams
    ) -> Generator[Any, Any, None]:
        """Leaves edits to us. pygls would also end a line at a form feed or a U+2028, which editors do not."""
        yield self.fm.features[types.TEXT_DOCUMENT_DID_CHANGE], (params,), None


class Server:
    def __init__(self) -> None:
        self.connection = LanguageServer("teenyc", __version__, protocol_cls=_Protocol)
        self._workspace = Workspace()
        self._analysis, self._optimiser = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._documents: dict[str, Document] = {}
        self._edits = 0
        self._check: asyncio.Task[None] | None = None
        self._published: dict[str, types.PublishDiagnosticsParams] = {}
        self._initial_settings: Any = None
        notifications: dict[str, Callable[[Any], Any]] = {
            types.INITIALIZE: self._initialize,
            types.INITIALIZED: self._initialized,
            types.TEXT_DOCUMENT_DID_OPEN: self._open,
            types.TEXT_DOCUMENT_DID_CHANGE: self._change,
            types.TEXT_DOCUMENT_DID_CLOSE: self._close,
            types.TEXT_DOCUMENT_DID_SAVE: self._check_again,
            types.WORKSPACE_DID_CHANGE_WATCHED_FILES: self._check_again,
            types.WORKSPACE_DID_CHANGE_CONFIGURATION: self._reconfigure,
        }
        for method, handler in notifications.items():
            self.connection.feature(method)(
                partial(handler)
            )  # pygls marks a handler, which a method does not allow.
        for method, (answer, options) in REQUESTS.items():
            self.connection.feature(method, options)(partial(self._request, answer))

    def _on_analysis_thread(self, job: Callable[[], _T]) -> asyncio.Future[_T]:
        return asyncio.wrap_future(self._analysis.submit(job))

    def _supports(self, *capability: str) -> bool:
        """Takes a path within the editor's workspace capabilities, any part of which may be absent."""
        found: object = self.connection.client_capabilities.workspace
        for name in capability:
            found = getattr(found, name, None)
        return bool(found)

    # Settings

    def _initialize(self, params: types.InitializeParams) -> None:
        self._workspace.encoding = types.PositionEncodingKind(
            self.connection.workspace.position_encoding
        ).value
        self._initial_settings = params.initialization_options

    def _initialized(self, params: types.InitializedParams) -> None:
        self._configure(self._initial_settings)
        self._ask_for_settings()
        if self._supports("did_change_watched_files", "dynamic_registration"):
            watchers = types.DidChangeWatchedFilesRegistrationOptions([types.FileSystemWatcher("**/*.rs")])
            registration = types.Registration(
                "rust-files", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, watchers
            )
            self.connection.client_register_capability(types.RegistrationParams([registration]))

    def _reconfigure(self, params: types.DidChangeConfigurationParams) -> None:
        """Some editors send the settings, and others only say that they have changed."""
        if params.settings:
            self._configure(params.settings)
        else:
            self._ask_for_settings()

    def _ask_for_settings(self) -> None:
        if self._supports("configuration"):
            question = types.ConfigurationParams([types.ConfigurationItem(section="teenyc")])
            self.connection.workspace_configuration(
                question, lambda answers: self._configure(next(iter(answers), None))
            )

    def _configure(self, given: Any) -> None:
        settings, problems = read_settings(given or self._initial_settings)
        for problem in problems:
            self.connection.window_show_message(
                types.ShowMessageParams(types.MessageType.Warning, f"teenyc: {problem}")
            )
        self._analysis.submit(self._workspace.configure, settings)
        if self._documents:
            self._check_again()
            if self._supports("inlay_hint", "refresh_support"):
                self.connection.workspace_inlay_hint_refresh(None)

    # Documents

    def _open(self, params: types.DidOpenTextDocumentParams) -> None:
        opened = params.text_document
        self._update(Document(opened.uri, opened.text, opened.version))

    def _change(self, params: types.DidChangeTextDocumentParams) -> None:
        if document := self._documents.get(params.text_document.uri):
            text = document.text
            for change in params.content_changes:
                text = edited(text, change, self._workspace.encoding)
            self._edits += 1
            self._update(Document(document.uri, text, params.text_document.version))

    def _update(self, document: Document) -> None:
        self._documents[document.uri] = document
        self._analysis.submit(self._workspace.update, document)
        self._check_again()

    def _close(self, params: types.DidCloseTextDocumentParams) -> None:
        if document := self._documents.pop(params.text_document.uri, None):
            self._analysis.submit(self._workspace.close, document)
            self._check_again()

    # Diagnostics

    def _check_again(self, params: object = None) -> None:
        if self._check:
            self._check.cancel()
        self._check = asyncio.ensure_future(self._publish_diagnostics())

    async def _publish_diagnostics(self) -> None:
        steps, current = check_everything(self._workspace), set[str]()
        while (found := await self._on_analysis_thread(partial(_one_slice, steps))) is not None:
            for params in found:
                current.add(params.uri)
                if params != self._published.get(params.uri):
                    self._published[params.uri] = params
                    self.connection.text_document_publish_diagnostics(params)
        for uri in self._published.keys() - current:
            del self._published[uri]
            self.connection.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))

    # Requests

    async def _request(self, answer: Answer, params: Any) -> Any:
        document, edits = self._documents.get(params.text_document.uri), self._edits
        if not document:
            return None

        def unless_stale(job: Callable[[], _T]) -> _T:
            if edits != self._edits:
                raise JsonRpcContentModified("the text has changed since this was asked")
            return job()

        try:
            result = await self._on_analysis_thread(
                partial(unless_stale, partial(answer, self._workspace, document, params))
            )
        except navigation.Refusal as refusal:
            raise JsonRpcException(str(refusal), types.LSPErrorCodes.RequestFailed) from None
        if isinstance(result, Draft):
            finish = partial(unless_stale, result.finish)
            result = (
                await asyncio.wrap_future(self._optimiser.submit(finish)) if result.optimiser else finish()
            )
        return unless_stale(lambda: result)


def _one_slice(steps: Iterator[_T | None]) -> list[_T] | None:
    """Runs until there is a result or the slice is over. None once the steps are all done."""
    end = time.monotonic() + _SLICE_SECONDS
    for step in steps:
        if step is not None or time.monotonic() > end:
            return [] if step is None else [step]
    return None


def _is_unexpected(record: logging.LogRecord) -> bool:
    """pygls logs a traceback for every error response, and a warning for each cancellation that comes too late."""
    return not (record.exc_info and isinstance(record.exc_info[1], JsonRpcException))


def serve() -> None:
    log = logging.StreamHandler()
    log.addFilter(_is_unexpected)
    logging.basicConfig(level=logging.ERROR, handlers=[log])
    server = Server()
    # The main thread should not wait long for its turn. And a full garbage collection would take as long as an
    # edit does, unless it skips all that has been imported.
    sys.setswitchinterval(0.001)
    gc.freeze()
    gc.set_threshold(20_000)
    server.connection.start_io()
