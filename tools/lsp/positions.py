"""Translates between the editor's positions and the compiler's.

The compiler counts characters from 1, in text that has no byte order mark and only LF between its lines. The
editor counts from 0, in units of the encoding that it agreed on with us: in UTF-16, an emoji takes two.
"""

from __future__ import annotations

import re
from bisect import bisect_right

from lsprotocol import types

from ...ir.diagnostics import Span, plain_text

_LINE_END = re.compile(r"\r\n|\r|\n")
_UNIT_BYTES = {"utf-8": 1, "utf-16": 2, "utf-32": 4}


class Lines:
    """A text as the editor divides it into lines. An offset is an index into the text."""

    def __init__(self, text: str, encoding: str) -> None:
        self.text = text
        self._unit = _UNIT_BYTES[encoding]
        self._codec = encoding if encoding == "utf-8" else f"{encoding}-le"
        self._starts = [0, *(match.end() for match in _LINE_END.finditer(text))]

    def _units(self, text: str) -> int:
        return len(text.encode(self._codec, "surrogatepass")) // self._unit

    def position(self, offset: int) -> types.Position:
        line = bisect_right(self._starts, offset) - 1
        return types.Position(line, self._units(self.text[self._starts[line] : offset]))

    def offset(self, position: types.Position) -> int:
        """A position past the end of its line means that end."""
        if position.line >= len(self._starts):
            return len(self.text)
        start = self._starts[position.line]
        line_end = _LINE_END.search(self.text, start)
        ends = range(start, (line_end.start() if line_end else len(self.text)) + 1)
        return ends[
            bisect_right(ends, position.character, key=lambda end: self._units(self.text[start:end])) - 1
        ]


def edited(text: str, change: types.TextDocumentContentChangeEvent, encoding: str) -> str:
    if not isinstance(change, types.TextDocumentContentChangePartial):
        return change.text
    lines = Lines(text, encoding)
    return text[: lines.offset(change.range.start)] + change.text + text[lines.offset(change.range.end) :]


class Positions:
    """Converts between the editor's positions in one file and the compiler's offsets, as in `Token.start`."""

    def __init__(self, in_editor: str, encoding: str) -> None:
        text = plain_text(in_editor)
        self._mark = int(in_editor.startswith("\ufeff"))
        self._lines = Lines(in_editor[: self._mark] + text, encoding)
        self._starts = [0, *(match.end() for match in re.finditer("\n", text))]

    def offset(self, position: types.Position) -> int:
        return max(self._lines.offset(position) - self._mark, 0)

    def position(self, offset: int) -> types.Position:
        return self._lines.position(offset + self._mark)

    def range(self, span: Span) -> types.Range:
        start, end = (
            self.position(self._starts[min(line, len(self._starts)) - 1] + column - 1)
            for line, column in (span.start, span.end)
        )
        return types.Range(start, end)
