"""The modules of a kernel file: what each defines and imports, and the files behind `mod name;`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..ir.codes import Code
from ..ir.diagnostics import Label, Source, error
from ..ir.errors import CompileError
from .items import Item, imports_of, scan_items
from .lexer import TokenFile
from .limits import MAX_FILE_BYTES, MAX_FILES, MAX_NESTING, MAX_TOKENS, too_deep


class Definition(NamedTuple):
    item: Item
    namespace: Namespace


class External(NamedTuple):
    """A path that leads out of the files at hand, as into `core` or `teeny_triton`."""

    path: tuple[str, ...]


class Namespace:
    """A module, or a block that has items of its own."""

    def __init__(self, parent: Namespace | None, name: str = "", items: Iterable[Item] = ()) -> None:
        self.parent, self.name = parent, name
        self.root: Namespace = parent.root if parent else self
        self.path: tuple[str, ...] = (*parent.path, name) if parent else ()
        self.items: dict[str, list[Item]] = {}
        self.modules: dict[str, Namespace] = {}
        self.imports: dict[str, tuple[str, ...]] = {}
        self.globs: list[tuple[str, ...]] = []
        self.failure: CompileError | None = None
        """Why its file could not be read. That matters only to a kernel that looks inside."""
        for item in items:
            self.add(item)

    def add(self, item: Item) -> None:
        if item.keyword == "use":
            for name, path in imports_of(item):
                if name == "*":
                    self.globs.append(path)
                else:
                    self.imports[name] = path
        elif item.name and item.keyword != "mod":
            self.items.setdefault(item.name, []).append(item)

    def definition(self, name: str) -> Definition:
        first, *others = self.items[name]
        if others:
            raise error(
                Code.DUPLICATE_NAME,
                f"the name `{name}` is defined more than once",
                others[0].name_token.span,
                secondary=[Label(first.name_token.span, "first defined here")],
            )
        return Definition(first, self)

    def member(self, name: str, seen: Searched) -> Found | None:
        """What `module::name` means. `seen` stops imports that lead in a circle."""
        if self.failure:
            raise CompileError(*self.failure.diagnostics)
        if name in self.items:
            return self.definition(name)
        if name in self.modules:
            return self.modules[name]
        if name == "super":
            return self._module().parent
        if (self, name) not in seen:
            seen[self, name] = None
            seen[self, name] = self._imported(name, seen)
        return seen[self, name]

    def visible(self, name: str, seen: Searched) -> Found | None:
        """What a bare name means here. Unlike in Rust, an inner module sees the items around it."""
        if name in ("crate", "self"):
            return self.root if name == "crate" else self._module()
        for namespace in self._outward():
            if found := namespace.member(name, seen):
                return found
        return None

    def has_constant(self, name: str) -> bool:
        """Whether the name is a constant by Rust's own rules of scope, and so cannot name a variable."""
        for namespace in self._outward():
            if found := namespace.member(name, {}):
                is_item = isinstance(found, Definition) and found.item.keyword == "const"
                return is_item or (isinstance(found, External) and name.isupper())
            if namespace.name:
                break
        return False

    def visible_globs(self) -> list[tuple[str, ...]]:
        return [glob for outer in self._outward() for glob in outer.globs]

    def visible_names(self) -> list[str]:
        return [name for outer in self._outward() for name in (*outer.items, *outer.modules)]

    def _outward(self) -> Iterator[Namespace]:
        namespace: Namespace | None = self
        while namespace:
            yield namespace
            namespace = namespace.parent

    def _module(self) -> Namespace:
        return next((namespace for namespace in self._outward() if namespace.name), self.root)

    def _imported(self, name: str, seen: Searched) -> Found | None:
        if name in self.imports:
            return self._follow(self.imports[name], seen) or External(self.imports[name])
        for glob in self.globs:
            try:
                module = self._follow(glob, seen)
            except CompileError:
                continue  # A module that is missing or broken may be no kernel's concern.
            if isinstance(module, Namespace) and not module.failure and (found := module.member(name, seen)):
                return found
        return None

    def _follow(self, path: tuple[str, ...], seen: Searched) -> Found | None:
        found = self.visible(path[0], seen)
        for name in path[1:]:
            found = found.member(name, seen) if isinstance(found, Namespace) else None
        return found


Found = Definition | Namespace | External
Searched = dict[tuple[Namespace, str], Found | None]


def make_source(text: str, name: str, path: str) -> Source:
    if len(text) > MAX_FILE_BYTES:
        raise _too_large(path)
    if "\0" in text:
        raise error(Code.UNREADABLE, f"`{path}` is a binary file, not Rust source")
    return Source(name, path, text.removeprefix("\ufeff").replace("\r\n", "\n"))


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


class Crate:
    """A main file and its modules. All are read at once, so that a cache key can cover them."""

    def __init__(self, source: Source, path: Path | None) -> None:
        self.sources = [source]
        self.probed: list[Path] = []
        """Every path where a module's file was looked for, found or not."""
        self.root = Namespace(None)
        self.kernels: list[Definition] = []
        self._tokens_left = MAX_TOKENS
        self._folder = path.parent if path else None
        self._by_path = {os.path.realpath(path): self.root} if path else {}
        self._add_file(self.root, source, [path.parent, path.parent / path.stem] if path else [])

    def _add_file(self, namespace: Namespace, source: Source, folders: list[Path]) -> None:
        file = TokenFile(source, self._tokens_left)
        self._tokens_left -= len(file.tokens)
        self._add_items(namespace, file, range(len(file.tokens) - 1), folders)

    def _add_items(self, namespace: Namespace, file: TokenFile, extent: range, folders: list[Path]) -> None:
        for item in scan_items(file, extent):
            namespace.add(item)
            if item.attribute("kernel") and file.source is self.sources[0]:
                self.kernels.append(Definition(item, namespace))
            if item.keyword != "mod" or not item.name:
                continue
            if len(namespace.path) >= MAX_NESTING:
                raise too_deep(item.name_token.span)
            module = namespace.modules[item.name] = Namespace(namespace, item.name)
            if (body := item.find("{")) is not None:
                self._add_items(module, file, file.inside(body), [folder / item.name for folder in folders])
                continue
            try:
                namespace.modules[item.name] = self._load(module, item, folders)
            except CompileError as failure:
                module.failure = CompileError(
                    *failure.diagnostics
                )  # Without the frames that hold its tokens.

    def _load(self, module: Namespace, item: Item, folders: list[Path]) -> Namespace:
        name, span = item.name, item.name_token.span
        if attribute := item.attribute("path"):
            raise error(Code.UNSUPPORTED, "`#[path]` is not supported", attribute.span)
        candidates = [folder / file for folder in folders for file in (f"{name}.rs", f"{name}/mod.rs")]
        self.probed += candidates
        path = next(filter(os.path.isfile, candidates), None)
        if path is None:
            help = (
                f"create `{candidates[0]}`"
                if candidates
                else "source given as a string has no files beside it"
            )
            raise error(Code.UNKNOWN_NAME, f"file not found for module `{name}`", span, help=help)
        if len(self.sources) >= MAX_FILES:
            raise error(Code.LIMIT, f"there are more module files than the limit of {MAX_FILES}", span)
        if (known := self._by_path.setdefault(os.path.realpath(path), module)) is not module:
            return known
        self.sources.append(source := read_source(path, os.path.relpath(path, self._folder)))
        self._add_file(module, source, [path.parent / path.stem] * (path.stem != "mod") + [path.parent])
        return module
