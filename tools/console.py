"""What the command says: diagnostics and progress on stderr, results on stdout."""

from __future__ import annotations

import os
import shutil
import sys
import traceback
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..ir.diagnostics import Diagnostic, Span
from ..ir.errors import CompileError
from ..ir.render import render, render_json
from .causes import identity, once_each

_ERASE_LINE = "\r\x1b[K"


class Console:
    def __init__(self, message_format: str = "human") -> None:
        self.errors = 0
        self.warnings = 0
        self._as_json = message_format == "json"
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not self._as_json
        self._seen: set[Hashable] = set()
        self._held: list[Diagnostic] = []
        self._shows_progress = False

    def report(self, *diagnostics: Diagnostic, kernel: str = "") -> None:
        """Reports diagnostics.

        Errors and warnings for people wait for the next `flush`, when it is known how many kernels share each cause.
        """
        for given in diagnostics:
            diagnostic = replace(given, kernel=given.kernel or kernel)
            is_new = identity(diagnostic) not in self._seen
            self._seen.add(identity(diagnostic))
            self.errors += is_new and diagnostic.level == "error"
            self.warnings += is_new and diagnostic.level == "warning"
            if diagnostic.level == "remark" or (self._as_json and is_new):
                self._print(diagnostic)
            elif not self._as_json:
                self._held.append(diagnostic)

    def flush(self) -> None:
        self.end_progress()
        held, self._held = self._held, []
        for diagnostic in once_each(held):
            self._print(diagnostic)

    def _print(self, diagnostic: Diagnostic) -> None:
        color = self._is_terminal and not os.environ.get("NO_COLOR")
        self.end_progress()
        print(render_json(diagnostic) if self._as_json else render(diagnostic, color), file=sys.stderr)

    @contextmanager
    def reporting(self, kernel: str = "") -> Iterator[None]:
        """Reports a CompileError from the block, and goes on after it."""
        try:
            yield
        except CompileError as failure:
            self.report(*failure.diagnostics, kernel=kernel)

    def say(self, text: str, *, more_to_come: bool = False) -> None:
        """Prints a line for people, after the pending diagnostics unless there are more to come.

        JSON output has no such lines.
        """
        if not more_to_come:
            self.flush()
        if not self._as_json:
            self.write(text + "\n")

    def write(self, text: str) -> None:
        self.end_progress()
        sys.stdout.write(text)
        sys.stdout.flush()

    def progress(self, done: int, total: int, text: str) -> None:
        if self._is_terminal:
            so_far = f" ({counted(self.errors, 'error')})" * bool(self.errors)
            line = f"[{'=' * (20 * done // total):<20}] {done}/{total}{so_far} {text}"
            sys.stderr.write(_ERASE_LINE + line[: shutil.get_terminal_size().columns - 1])
            sys.stderr.flush()
            self._shows_progress = True

    def end_progress(self) -> None:
        if self._shows_progress:
            self._shows_progress = False
            sys.stderr.write(_ERASE_LINE)
            sys.stderr.flush()


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def diagnostics_of(failure: Exception, span: Span | None = None) -> tuple[Diagnostic, ...]:
    """The diagnostics for an exception.

    Anything but a CompileError is a bug in teenyc, which is reported with where it happened.
    """
    if isinstance(failure, CompileError):
        return failure.diagnostics
    frame = traceback.extract_tb(failure.__traceback__)[-1]
    notes = (f"this is a bug in teenyc, at {frame.filename}:{frame.lineno}",)
    return (Diagnostic(None, f"internal error: {type(failure).__name__}: {failure}", span, notes=notes),)
