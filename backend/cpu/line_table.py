"""Marks LLVM's instructions with their source lines, for the report. The marks do not change the generated code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from ...ir.diagnostics import Span
from .llvm import I32, Builder

_WARN_ON_CONFLICT, _DEBUG_INFO_VERSION = 2, 3


class LineTable:
    """Sets the builder's debug location, which starts at the kernel's own line."""

    def __init__(self, b: Builder, kernel: Span) -> None:
        self._b, self._add = b, b.module.add_debug_info
        file = self._file(kernel)
        unit = {"language": ir.DIToken("DW_LANG_Rust"), "emissionKind": ir.DIToken("LineTablesOnly")}
        unit = self._add("DICompileUnit", unit | {"file": file}, is_distinct=True)
        type_ = self._add("DISubroutineType", {"types": b.module.add_metadata([])})
        about = {"name": b.function.name, "file": file, "line": kernel.line, "type": type_, "unit": unit}
        self._function = self._add("DISubprogram", about | {"isDefinition": True}, is_distinct=True)
        b.function.set_metadata("dbg", self._function)
        b.module.add_named_metadata("llvm.dbg.cu", unit)
        version = [I32(_WARN_ON_CONFLICT), "Debug Info Version", I32(_DEBUG_INFO_VERSION)]
        b.module.add_named_metadata("llvm.module.flags", version)
        b.debug_metadata = self._location(kernel)

    def _file(self, span: Span) -> Any:
        name = span.source.name.encode(errors="replace").decode()
        return self._add("DIFile", {"filename": name, "directory": ""})

    def _location(self, span: Span) -> Any:
        scope = {"scope": self._function, "file": self._file(span), "discriminator": 0}
        return self._add("DILocation", {"line": span.line, "scope": self._add("DILexicalBlockFile", scope)})

    @contextmanager
    def at(self, span: Span | None) -> Iterator[None]:
        outer = self._b.debug_metadata
        self._b.debug_metadata = self._location(span) if span else outer
        yield
        self._b.debug_metadata = outer
