"""Groups diagnostics by their cause, so that one which many kernels share is reported once, with a count."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic

_MOST_LISTED = 5
_FEWEST_PLACES_JOINED = 3
"""A cause that is in no kernel is grouped once it has this many places."""


def once_each(diagnostics: Sequence[Diagnostic]) -> Iterator[Diagnostic]:
    """The diagnostics in order, with shared causes grouped.

    A cause within a single kernel is reported at each of its places.
    """
    causes: dict[Hashable, dict[Hashable, Diagnostic]] = {}
    for each in diagnostics:
        causes.setdefault(_cause(each), {}).setdefault(_holder(each), each)
    said: set[Hashable] = set()
    for each in diagnostics:
        first, *others = causes[_cause(each)].values()
        if len(others) + 1 < (2 if first.kernel else _FEWEST_PLACES_JOINED):
            if identity(each) not in said:
                said.add(identity(each))
                yield each
        elif each is first and identity(each) not in said:
            said.add(identity(each))
            yield replace(first, notes=(*first.notes, _others_note(others)))


def identity(diagnostic: Diagnostic) -> Hashable:
    """A key that is the same for all of a kernel's instances and targets, and all callers of a faulty helper."""
    return diagnostic.level, diagnostic.message, diagnostic.label, str(diagnostic.span)


def _holder(diagnostic: Diagnostic) -> Hashable:
    span = diagnostic.span
    return (diagnostic.kernel, span and span.source.path) if diagnostic.kernel else str(span)


def _cause(diagnostic: Diagnostic) -> Hashable:
    """A key for the cause: the diagnostic's words and marked text, without the names of its kernel and instance."""
    own, span = f"`{diagnostic.kernel}`", diagnostic.span
    if own in diagnostic.message and diagnostic.code is Code.MISSING_CONST:
        return diagnostic.code
    marked = ""
    if span and own not in diagnostic.message:
        line = span.source.line(span.line)
        marked = line[span.column - 1 : span.end_column - 1 if span.end_line == span.line else None]
    notes = [note for note in diagnostic.notes if not note.startswith(("with ", f"in `{diagnostic.kernel}"))]
    said = diagnostic.message.replace(own, ""), diagnostic.label, diagnostic.help, *notes
    return diagnostic.level, diagnostic.code, bool(diagnostic.kernel), marked, *said


def _others_note(others: Sequence[Diagnostic]) -> str:
    noun = "kernels" if others[0].kernel else "places"
    lines = [
        " at ".join([f"`{each.kernel}`"] * bool(each.kernel) + [str(each.span)] * bool(each.span))
        for each in others[:_MOST_LISTED]
    ]
    if (left := len(others) - _MOST_LISTED) > 0:
        lines.append(f"and {left} more, which `--message-format json` gives one by one")
    return "\n".join(
        [f"{len(others) + 1} {noun} have this, the other{'s' * (len(others) > 1)} being", *lines]
    )
