"""Source files, positions in them, and diagnostics."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .codes import Code

_BOM = "\ufeff"
_OFFER = re.compile(r"did you mean `([\w:]+)`\?")


def plain_text(saved: str) -> str:
    return saved.removeprefix(_BOM).replace("\r\n", "\n")


@dataclass(frozen=True)
class Source:
    """One input file.

    `name` goes into IR text and line tables, so it says nothing of where the file was compiled.
    `path` is what diagnostics show. `text` is empty when only the IR is at hand.
    `saved` is the text with the byte order mark and the line ends that the file has.
    """

    name: str
    path: str = field(compare=False)
    text: str = field(default="", compare=False, repr=False)
    saved: str = field(default="", compare=False, repr=False)

    def byte_offset(self, line: int, column: int) -> int:
        """The byte offset of a position in the file as it was saved, counting its byte order mark and line ends."""
        saved = self.saved or self.text
        lines = saved.split("\n", line)[:line]
        lines[-1] = lines[-1][: column - 1 + (line == 1 and saved.startswith(_BOM))]
        return len("\n".join(lines).encode(errors="replace"))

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

    @property
    def start(self) -> tuple[int, int]:
        return self.line, self.column

    @property
    def end(self) -> tuple[int, int]:
        return self.end_line, self.end_column

    def holds(self, other: Span) -> bool:
        """Whether the other one starts within this one, or right at its end."""
        return other.source == self.source and self.start <= other.start <= self.end

    @property
    def text(self) -> str:
        lines = self.source.text.split("\n", self.end_line)[self.line - 1 : self.end_line] or [""]
        lines[-1] = lines[-1][: self.end_column - 1]
        return "\n".join(lines)[self.column - 1 :]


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
    kernel: str = field(default="", compare=False)
    """The name of the kernel that the diagnostic is about. Warnings show it."""

    @property
    def replacement(self) -> str:
        """The name that the help offers in place of the one at the span, if it offers one."""
        offered = _OFFER.fullmatch(self.help)
        if not offered or not self.span or self.span.line != self.span.end_line:
            return ""
        written = self.span.source.line(self.span.line)[self.span.column - 1 : self.span.end_column - 1]
        return offered[1] if f"`{written}`" in self.message else ""


def warning(
    code: Code, message: str, span: Span | None = None, *, secondary: Iterable[Label] = (), help: str = ""
) -> Diagnostic:
    return Diagnostic(code, message, span, secondary=tuple(secondary), help=help, level="warning")


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """A help text that offers the closest candidate, or "" if none is close."""
    by_folded = {candidate.lower(): candidate for candidate in candidates}
    close = difflib.get_close_matches(name.lower(), by_folded, n=1)
    return f"did you mean `{by_folded[close[0]]}`?" if close else ""
