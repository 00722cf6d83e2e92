"""The files that are open in the editor, and the programs that they are part of."""

from __future__ import annotations

import contextlib
import os
import re
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

from lsprotocol import types
from pygls.uris import from_fs_path, to_fs_path

from ...frontend.crate import Editing, make_source, read_source
from ...frontend.lexer import Token, TokenFile
from ...frontend.module import Module
from ...ir.diagnostics import Diagnostic, Source, Span
from ...ir.errors import CompileError
from .positions import Positions
from .program import Program, Results, file_key
from .settings import Settings
from .symbols import Symbols

_MOD_LINE = re.compile(r"\bmod\s+(?:r#)?(\w+)\s*;")
_KERNEL_LINE = re.compile(r"^[^/\n]*#\[[^\]\n]*kernel\b", re.MULTILINE)
_MOST_RESULTS = 2000
"""Of one file. Those of kernels that were renamed or deleted pile up, until all are dropped."""


class Document(NamedTuple):
    uri: str
    text: str
    version: int

    @property
    def path(self) -> str:
        return to_fs_path(self.uri) or self.uri


class Cursor(NamedTuple):
    """Where a request points."""

    symbols: Symbols
    file: TokenFile
    offset: int

    @property
    def program(self) -> Program:
        return self.symbols.program

    @property
    def before(self) -> int:
        """The index of the last token that starts before the cursor, or -1. Tokens that recovery added do not count."""
        index = bisect_right(self.file.tokens, self.offset - 1, key=lambda token: token.start) - 1
        while index >= 0 and not self.file.tokens[index].text:
            index -= 1
        return index

    @property
    def word(self) -> int | None:
        """The index of the name or the keyword that the cursor is in, or touches."""
        touched = (
            index for index in (self._replace(offset=self.offset + 1).before, self.before) if index >= 0
        )
        return next((index for index in touched if _is_word_at(self.file.tokens[index], self.offset)), None)


def _is_word_at(token: Token, offset: int) -> bool:
    return token.name.isidentifier() and token.start <= offset <= token.start + len(token.text)


class _Loaded(NamedTuple):
    symbols: Symbols | None
    stamps: dict[str, object]
    """Of every file that was read or looked for."""
    failure: tuple[Diagnostic, ...] = ()


class _Summary(NamedTuple):
    stamp: object
    modules: frozenset[str]
    has_kernels: bool


class Workspace:
    """One thread uses it, so it needs no locks."""

    def __init__(self, encoding: str = "utf-16") -> None:
        self.encoding, self.settings = encoding, Settings()
        self.documents: dict[str, Document] = {}
        """By `file_key`. The one that was edited last comes last."""
        self._loaded: dict[str, _Loaded] = {}
        self._results: dict[str, Results] = {}
        self._summaries: dict[str, _Summary] = {}
        self._positions: dict[str, tuple[str, Positions]] = {}

    def update(self, document: Document) -> None:
        self.documents.pop(key := file_key(document.path), None)
        self.documents[key] = document

    def close(self, document: Document) -> None:
        for table in (self.documents, self._loaded, self._results, self._positions):
            table.pop(file_key(document.path), None)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self._loaded.clear()

    # Programs

    def _stamp(self, path: str) -> object:
        """A value that changes whenever the file does."""
        if document := self.documents.get(file_key(path)):
            return document.text
        try:
            status = os.stat(path)
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size

    def _source(self, path: str) -> Source:
        name, document = os.path.basename(path), self.documents.get(file_key(path))
        return make_source(document.text, name, path) if document else read_source(Path(path), name)

    def load(self, path: str) -> Symbols:
        """The program that starts at this file. Raises CompileError if it cannot be read at all."""
        loaded = self._loaded.get(key := file_key(path))
        if loaded is None or any(self._stamp(each) != stamp for each, stamp in loaded.stamps.items()):
            loaded = self._loaded[key] = self._read(path, loaded.symbols if loaded else None)
        if not loaded.symbols:
            raise CompileError(*loaded.failure)
        return loaded.symbols

    def _read(self, path: str, earlier: Symbols | None) -> _Loaded:
        unsaved = {key: document.text for key, document in self.documents.items()}
        editing = Editing(unsaved, earlier.program.module.crate.files if earlier else ())
        try:
            on_disk = Path(path) if os.path.isabs(path) else None
            module = Module(self._source(path), on_disk, recovers=True, editing=editing)
        except CompileError as failure:
            return _Loaded(None, {path: self._stamp(path)}, failure.diagnostics)
        if len(results := self._results.setdefault(file_key(path), {})) > _MOST_RESULTS:
            results.clear()
        stamps = {each: self._stamp(each) for each in (path, *map(str, module.probed))}
        return _Loaded(Symbols(Program(module, self.settings, results)), stamps)

    def programs_with(self, path: str) -> list[Symbols]:
        """The file's own program, and those of the kernel files that have it as a module. The most telling is first."""
        found = []
        for root in (path, *self._kernel_files_above(path)):
            with contextlib.suppress(CompileError):
                if file_key(path) in (symbols := self.load(root)).program.files:
                    found.append(symbols)
        return sorted(found, key=lambda symbols: not symbols.program.kernels)

    def _kernel_files_above(self, path: str) -> list[str]:
        """Follows `mod name;` lines backwards. Such a line can only be in the file's folder, or the one above."""
        files = [Path(path)] if os.path.isabs(path) else []
        for file in files:  # It grows on the way.
            module = file.parent if file.name == "mod.rs" else file.with_suffix("")
            folders = module.parent, module.parent.parent
            opened = (Path(document.path) for document in self.documents.values())
            nearby = {each for folder in folders for each in _rust_files(folder)}
            nearby.update(each for each in opened if each.parent in folders)
            files += [
                each
                for each in sorted(nearby)
                if each not in files and module.name in self._summary(str(each)).modules
            ]
        return [str(each) for each in files[1:] if self._summary(str(each)).has_kernels]

    def _summary(self, path: str) -> _Summary:
        stamp, summary = self._stamp(path), self._summaries.get(path)
        if summary is None or summary.stamp != stamp:
            try:
                text = self._source(path).text
            except CompileError:
                text = ""
            summary = _Summary(stamp, frozenset(_MOD_LINE.findall(text)), bool(_KERNEL_LINE.search(text)))
            self._summaries[path] = summary
        return summary

    # The editor's positions

    def cursor(self, document: Document, position: types.Position) -> Cursor | None:
        for symbols in self.programs_with(document.path)[:1]:
            file = symbols.program.files[file_key(document.path)]
            return Cursor(symbols, file, self.positions(file.source).offset(position))
        return None

    def positions(self, source: Source) -> Positions:
        """An editor that opens a file drops its byte order mark, so only an open document can have one."""
        document = self.documents.get(key := file_key(source.path))
        text, (known, positions) = (
            document.text if document else source.text,
            self._positions.get(key, (None, None)),
        )
        if positions is None or known != text:
            self._positions[key] = text, (positions := Positions(text, self.encoding))
        return positions

    def range(self, span: Span) -> types.Range:
        return self.positions(span.source).range(span)

    def uri(self, path: str) -> str:
        document = self.documents.get(file_key(path))
        return document.uri if document else from_fs_path(path) or path

    def location(self, span: Span) -> types.Location:
        return types.Location(self.uri(span.source.path), self.range(span))


def _rust_files(folder: Path) -> list[Path]:
    try:
        return [Path(entry) for entry in os.scandir(folder) if entry.name.endswith(".rs") and entry.is_file()]
    except OSError:
        return []
