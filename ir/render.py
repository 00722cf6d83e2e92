"""Writes diagnostics as rustc does: for people, and as JSON for editors."""

from __future__ import annotations

import json
import unicodedata
from typing import Any, NamedTuple

from .diagnostics import Diagnostic, Span

_LEVEL_COLORS = {"error": "1;31", "warning": "1;33", "remark": "1;36", "note": "1;32"}
_GUTTER_COLOR = "1;34"
_TAB = "    "
_WIDEST_LINE = 160


class _Mark(NamedTuple):
    span: Span
    text: str
    is_primary: bool


def _marks(diagnostic: Diagnostic) -> list[_Mark]:
    primary = [_Mark(diagnostic.span, diagnostic.label, True)] if diagnostic.span else []
    return primary + [_Mark(label.span, label.text, False) for label in diagnostic.secondary]


def _printable(text: str) -> str:
    """Replaces tabs and control characters, so that source text cannot send commands to a terminal."""
    return "".join(_TAB if c == "\t" else "\ufffd" if unicodedata.category(c) == "Cc" else c for c in text)


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in _printable(text)
    )


def _excerpt(span: Span) -> tuple[str, int, int]:
    """The span's first line, cut to a readable length, and the indent and width of its underline."""
    line = span.source.line(span.line).rstrip()
    start, end = span.column - 1, span.end_column - 1 if span.end_line == span.line else len(line)
    if len(line) > _WIDEST_LINE:
        cut = max(0, start - _WIDEST_LINE // 2)
        head, tail = "..." * (cut > 0), "..." * (cut + _WIDEST_LINE < len(line))
        line = head + line[cut : cut + _WIDEST_LINE] + tail
        start, end = start - cut + len(head), end - cut + len(head)
    return _printable(line), _width(line[:start]), max(1, _width(line[start:end]))


def render(diagnostic: Diagnostic, color: bool = False) -> str:
    """The diagnostic with its source lines. It ends with a newline."""

    def paint(text: str, style: str = _GUTTER_COLOR) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if color else text

    level_color = _LEVEL_COLORS[diagnostic.level]
    title = diagnostic.level + (f"[{diagnostic.code.number}]" if diagnostic.code else "")
    lines = [paint(title, level_color) + paint(f": {diagnostic.message}", "1")]
    marks = _marks(diagnostic)
    pad = " " * max((len(str(mark.span.line)) for mark in marks), default=1)
    bar = paint(f"{pad} |")
    footer = [("note", mark.text) for mark in marks if mark.text and not mark.span.source.text]

    for index, path in enumerate(dict.fromkeys(mark.span.source.path for mark in marks)):
        here = [mark for mark in marks if mark.span.source.path == path]
        lines.append(f"{pad}{paint(':::' if index else '-->')} {here[0].span}")
        shown = sorted((mark for mark in here if mark.span.source.text), key=lambda mark: mark.span[1:3])
        lines += [bar] * bool(shown)
        previous: tuple[int, str] | None = None
        for span, text, is_primary in shown:
            excerpt, indent, width = _excerpt(span)
            if previous and span.line > previous[0] + 1:
                lines.append(paint("..."))
            if previous != (span.line, excerpt):
                lines.append(f"{paint(f'{span.line:>{len(pad)}} |')} {excerpt}".rstrip())
            previous = span.line, excerpt
            underline = f"{('^' if is_primary else '-') * width} {text}".rstrip()
            lines.append(
                f"{bar} {' ' * indent}{paint(underline, level_color if is_primary else _GUTTER_COLOR)}"
            )

    footer += _children(diagnostic)
    lines += [bar] * bool(footer and any(mark.span.source.text for mark in marks))
    for level, text in footer:
        indented = text.replace("\n", "\n" + " " * (len(pad) + len(level) + 5))
        lines.append(f"{pad} {paint('=')} {paint(level, '1')}: {indented}")
    return "\n".join(lines) + "\n"


def _children(diagnostic: Diagnostic) -> list[tuple[str, str]]:
    notes, kernel = diagnostic.notes, diagnostic.kernel
    is_named = f"`{kernel}`" in diagnostic.message or any(note.startswith(f"in `{kernel}") for note in notes)
    if kernel and diagnostic.level == "warning" and not is_named:
        notes = (f"in kernel `{kernel}`", *notes)
    return [("note", note) for note in notes] + [("help", diagnostic.help)] * bool(diagnostic.help)


def _span_json(mark: _Mark, replacement: str = "") -> dict[str, Any]:
    span = mark.span
    lines = span.source.text.split("\n") if span.source.text else []
    return {
        "file_name": span.source.path,
        "byte_start": span.source.byte_offset(span.line, span.column),
        "byte_end": span.source.byte_offset(span.end_line, span.end_column),
        "line_start": span.line,
        "line_end": span.end_line,
        "column_start": span.column,
        "column_end": span.end_column,
        "is_primary": mark.is_primary,
        "text": [
            {
                "text": text.rstrip("\r"),
                "highlight_start": span.column if number == span.line else 1,
                "highlight_end": span.end_column if number == span.end_line else len(text) + 1,
            }
            for number, text in enumerate(lines[span.line - 1 : span.end_line], span.line)
        ],
        "label": mark.text or None,
        "suggested_replacement": replacement or None,
        "suggestion_applicability": "MaybeIncorrect" if replacement else None,
        "expansion": None,
    }


def render_json(diagnostic: Diagnostic) -> str:
    """One line of what `rustc --error-format json` prints, without its newline."""
    code, span, replacement = diagnostic.code, diagnostic.span, diagnostic.replacement
    offers = {"help": [_span_json(_Mark(span, "", True), replacement)]} if span and replacement else {}
    return json.dumps(
        {
            "$message_type": "diagnostic",
            "message": diagnostic.message,
            "code": {"code": code.number, "explanation": code.meaning} if code else None,
            "level": "note" if diagnostic.level == "remark" else diagnostic.level,
            "spans": [_span_json(mark) for mark in _marks(diagnostic)],
            "children": [
                {
                    "message": text,
                    "code": None,
                    "level": level,
                    "spans": offers.get(level, []),
                    "children": [],
                    "rendered": None,
                }
                for level, text in _children(diagnostic)
            ],
            "rendered": render(diagnostic),
        }
    )
