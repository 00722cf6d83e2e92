"""A source file as it was when loaded, and what the cache knows of it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import cache
from .ir.errors import CompileError, TeenycError
from .ir.plans import to_json
from .ir.signature import Signature

if TYPE_CHECKING:
    from .frontend.module import Module
    from .ir.diagnostics import Diagnostic

_LARGEST_FILE_READ = 2**24
_GPU_DRIVER = "/dev/nvidiactl"


def _read_saved(path: Path) -> str | None:
    try:
        if path.stat().st_size < _LARGEST_FILE_READ:
            return path.read_bytes().decode()
    except (OSError, ValueError):
        pass
    return None


def _plain(saved: str) -> str:
    """The text without its byte order mark and with LF line ends, so that those do not change a file's identity."""
    return saved.removeprefix("\ufeff").replace("\r\n", "\n")


def _read_text(path: Path) -> str | None:
    return (saved := _read_saved(path)) and _plain(saved)


def _rendered(warnings: Sequence[Diagnostic]) -> list[str]:
    from .ir.render import render

    return [render(warning) for warning in warnings]


class SourceFile:
    """A loaded source file. It is parsed only if the cache lacks something."""

    def __init__(self, text: str, path: Path | None) -> None:
        self._saved, self.path = text, path and path.absolute()
        self.text = _plain(text) if path else text
        self.shown_as = str(path) if path else "<string>"
        self._folder = self.path.parent if self.path else Path()
        outline = self._outline()
        self._signatures: dict[str, Any] = outline["signatures"]
        self.kernels = list(self._signatures)
        self.warnings: list[str] = outline["warnings"]
        """The warnings about the file, whichever kernel is launched."""
        self.identity = cache.digest(self.text, outline["modules"])
        """A digest of the text and its modules' texts, wherever the files lie."""

    @staticmethod
    def read(path: Path) -> SourceFile:
        text = _read_saved(path)
        if text is None:
            from .frontend.module import read_module

            # This raises the error that says what is wrong with the file.
            text = read_module(path).source.saved
        return SourceFile(text, path)

    @cached_property
    def _parsed(self) -> Module:
        if os.path.exists(_GPU_DRIVER):  # A compile will follow, and Triton can load while this parses.
            from .backend.triton import server

            server.start()
        from .frontend.crate import make_source
        from .frontend.module import Module

        name = self.path.name if self.path else self.shown_as
        return Module(make_source(self._saved, name, self.shown_as), self.path)

    @cached_property
    def module(self) -> Module:
        if cache.digest(self.text, self._modules) != self.identity:
            raise TeenycError(f"a module of `{self.shown_as}` has changed since it was loaded: load it again")
        return self._parsed

    @cached_property
    def _modules(self) -> list[list[str]]:
        """Each place where a module was looked for, and a digest of what was there."""
        texts: dict[str, str | None] = {
            os.path.relpath(path, self._folder): _read_text(path) for path in self._parsed.probed
        }
        texts |= {source.name: source.text for source in self._parsed.sources[1:]}
        return [[name, cache.digest(text)] for name, text in texts.items()]

    def _outline(self) -> dict[str, Any]:
        group = cache.key("outline", self.text, str(self.path), self.shown_as)
        for outline, _ in cache.read(group):
            if all(
                cache.digest(_read_text(self._folder / name)) == seen for name, seen in outline["modules"]
            ):
                return dict(outline)
        self._parsed.require_kernels()
        signatures = {}
        for name in self._parsed.kernels:
            try:
                signatures[name] = to_json(self._parsed.signature(name))
            except CompileError:  # That matters only to a caller that asks for this kernel.
                signatures[name] = None
        outline = {
            "modules": self._modules,
            "signatures": signatures,
            "warnings": _rendered(self._parsed.file_warnings),
        }
        cache.write(group, cache.digest(outline["modules"]), cache.Entry(outline))
        return dict(outline)

    def has_sound_signature(self, kernel: str) -> bool:
        return self._signatures.get(kernel) is not None

    def signature(self, kernel: str) -> Signature:
        if self.has_sound_signature(kernel):
            return Signature.from_json(self._signatures[kernel])
        return self.module.signature(kernel)

    def _group(self, what: Sequence[Any]) -> str:
        # The key has the path, since a cubin's line table and a fault's message hold it.
        return cache.key(self.identity, str(self.path), self.shown_as, *what)

    def entries(self, what: Sequence[Any]) -> Iterator[cache.Entry]:
        return cache.read(self._group(what))

    def store(self, what: Sequence[Any], name: Any, entry: cache.Entry) -> None:
        cache.write(self._group(what), cache.digest(name), entry)

    def remembered(self, what: Sequence[Any], compute: Callable[[], Any]) -> Any:
        for entry in self.entries(what):
            return entry.data
        self.store(what, "", cache.Entry(data := compute()))
        return data
