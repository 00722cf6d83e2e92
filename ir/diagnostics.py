"""Source positions, and what the compiler says about them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .codes import Code
from .errors import CompileError


@dataclass(frozen=True)
class Source:
    """One input file.

    `name` goes into IR text and line tables, so it says nothing of where the file was compiled.
    `path` is what diagnostics show. `text` is empty when only the IR is at hand.
    """

    name: str
    path: str = field(compare=False)
    text: str = field(default="", compare=False, repr=False)

    def line(self, number: int) -> str:
        lines = self.text.split("\n", number)
        return lines[number - 1] if 0 < number <= len(lines) else ""


class Span(NamedTuple):
    """A range of characters. Lines and columns count from 1, and the end column is exclusive."""

    source: Source
    line: int
    column: int
    end_line: int
    end_column: int

    def __str__(self) -> str:
        return f"{self.source.path}:{self.line}:{self.column}"


class Label(NamedTuple):
    span: Span
    text: str


@dataclass(frozen=True)
class Diagnostic:
    code: Code | None
    message: str
    span: Span | None = None
    label: str = ""
    secondary: tuple[Label, ...] = ()
    notes: tuple[str, ...] = ()
    help: str = ""
    level: Literal["error", "warning", "remark", "note"] = "error"


def error(
    code: Code,
    message: str,
    span: Span | None = None,
    *,
    label: str = "",
    secondary: Iterable[Label] = (),
    notes: Iterable[str] = (),
    help: str = "",
) -> CompileError:
    return CompileError(Diagnostic(code, message, span, label, tuple(secondary), tuple(notes), help))


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """A help text that offers the closest candidate, or "" if none is close."""
    by_folded = {candidate.lower(): candidate for candidate in candidates}
    close = difflib.get_close_matches(name.lower(), by_folded, n=1)
    return f"did you mean `{by_folded[close[0]]}`?" if close else ""
