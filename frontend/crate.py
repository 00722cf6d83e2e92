"""Reads a kernel file, and the files behind its `mod name;` lines."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Source, plain_text, warning
from ..ir.errors import CompileError, error
from .items import Item, read_attributes, scan_items
from .lexer import TokenFile
from .limits import MAX_FILE_BYTES, MAX_FILES, MAX_TOKENS
from .namespaces import Definition, Namespace


def make_source(text: str, name: str, path: str) -> Source:
    if len(text) > MAX_FILE_BYTES:
        raise _too_large(path)
    if "\0" in text:
        raise error(Code.UNREADABLE, f"`{path}` is a binary file, not Rust source")
    return Source(name, path, plain_text(text), text)


def _too_large(path: str) -> CompileError:
    return error(Code.LIMIT, f"`{path}` is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")


def read_source(path: Path, name: str) -> Source:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise _too_large(str(path))
        return make_source(data.decode(), name, str(path))
    except OSError as failure:
        raise error(Code.UNREADABLE, f"cannot read `{path}`: {failure.strerror}") from None
    except UnicodeDecodeError as failure:
        message = f"`{path}` is a binary file, or not UTF-8: byte {failure.start} is invalid"
        raise error(Code.UNREADABLE, message) from None


class Editing(NamedTuple):
    """An editor's state, which takes precedence over the files on disk."""

    unsaved: Mapping[str, str]
    """The text of the open files, by their real paths."""
    lexed: Sequence[TokenFile] = ()
    """The files' tokens from before the last edit. Those of unchanged text are reused."""


class Crate:
    """A main file and its modules. All are read at once, so that a cache key can cover them."""

    def __init__(
        self, source: Source, path: Path | None, recovers: bool = False, editing: Editing | None = None
    ) -> None:
        self._recovers, (self._unsaved, lexed) = recovers, editing or Editing({})
        self._lexed = {file.source.path: file for file in lexed}
        self.sources = [source]
        self.files: list[TokenFile] = []
        self.probed: list[Path] = []
        """Every path where a module's file was looked for, found or not."""
        self.root = Namespace(None)
        self.definitions: list[Definition] = []
        """Every item of every module."""
        self.warnings: list[Diagnostic] = []
        self._tokens_left = MAX_TOKENS
        self._folder = path.parent if path else None
        self._by_path: dict[str, Namespace | None] = {os.path.realpath(path): self.root} if path else {}
        self.is_enabled = self._add_file(
            self.root, source, [path.parent, path.parent / path.stem] if path else []
        )
        self._lexed.clear()

    @property
    def kernels(self) -> list[Definition]:
        return [
            each
            for each in self.definitions
            if each.item.kernel_attribute and each.item.file is self.files[0]
        ]

    def _add_file(self, namespace: Namespace, source: Source, folders: list[Path]) -> bool:
        """Adds a file's items to the namespace. Returns False if a `#![cfg]` leaves the file out."""
        file = self._lexed.get(source.path)
        if not file or file.source is not source or file.errors or len(file.tokens) > self._tokens_left:
            file = TokenFile(source, self._tokens_left, recovers=self._recovers, earlier=file)
        self.files.append(file)
        self._tokens_left -= len(file.tokens)
        if is_enabled := read_attributes(file, 0, inner=True).is_enabled:
            self._add_items(namespace, file, range(len(file.tokens) - 1), folders)
        return is_enabled

    def _add_items(self, namespace: Namespace, file: TokenFile, extent: range, folders: list[Path]) -> None:
        for item in scan_items(file, extent):
            self.definitions.append(Definition(item, namespace))
            if item.keyword == "use" and (last := file.tokens[item.extent.stop - 1]).kind != ";":
                self.warnings.append(warning(Code.RUST_REFUSES, "expected `;` after this `use`", last.span))
            if item.keyword != "mod" or not item.name:
                namespace.add(item)
                continue
            module = namespace.submodule(item)
            if item.body is not None:
                # Under a `#[path]` the files of inner modules lie elsewhere.
                inner = [] if item.attribute("path") else [folder / item.name for folder in folders]
                self._add_items(module, file, file.inside(item.body), inner)
                namespace.add(item, module)
                continue
            try:
                if loaded := self._load(module, item, folders):
                    namespace.add(item, loaded)
            except CompileError as failure:
                module.failure = failure.diagnostics
                namespace.add(item, module)

    def _load(self, module: Namespace, item: Item, folders: list[Path]) -> Namespace | None:
        name, span = item.name, item.name_token.span
        if attribute := item.attribute("path"):
            raise error(Code.UNSUPPORTED, "`#[path]` is not supported", attribute.span)
        candidates = [folder / file for folder in folders for file in (f"{name}.rs", f"{name}/mod.rs")]
        self.probed += candidates
        path = next(
            (each for each in candidates if os.path.isfile(each) or os.path.realpath(each) in self._unsaved),
            None,
        )
        if path is None:
            help = (
                f"create `{candidates[0]}`"
                if candidates
                else "source given as a string, or under a `#[path]`, has no files beside it"
            )
            raise error(Code.UNKNOWN_NAME, f"file not found for module `{name}`", span, help=help)
        if (other := path.with_suffix("") / "mod.rs") in candidates and os.path.isfile(other):
            message = f"module `{name}` has two files, so `{other}` is not read"
            self.warnings.append(
                warning(Code.RUST_REFUSES, message, span, help="delete or rename one of them")
            )
        if len(self.sources) >= MAX_FILES:
            raise error(Code.LIMIT, f"there are more module files than the limit of {MAX_FILES}", span)
        if (real := os.path.realpath(path)) not in self._by_path:
            self._by_path[real] = module
            shown, unsaved = os.path.relpath(path, self._folder), self._unsaved.get(real)
            source = read_source(path, shown) if unsaved is None else make_source(unsaved, shown, str(path))
            if (old := self._lexed.get(source.path)) and old.source.saved == source.saved:
                source = old.source
            self.sources.append(source)
            if not self._add_file(
                module, source, [path.parent / path.stem] * (path.stem != "mod") + [path.parent]
            ):
                self._by_path[real] = None
        return self._by_path[real]
