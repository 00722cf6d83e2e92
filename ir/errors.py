"""The exceptions that users catch. A launch imports this, so diagnostics are imported only when one is needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable

    from .codes import Code
    from .diagnostics import Diagnostic, Label, Span


class TeenycError(Exception):
    """Base of every error that teenyc raises."""


class CompileError(TeenycError):
    """The source, or the consts given for it, cannot be compiled."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        from .render import render

        return "\n".join(render(diagnostic) for diagnostic in self.diagnostics).rstrip()


class LaunchError(TeenycError):
    """A launch was refused. Nothing ran."""


class KernelFault(TeenycError):
    """A running kernel did something wrong."""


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
    from .diagnostics import Diagnostic

    return CompileError(Diagnostic(code, message, span, label, tuple(secondary), tuple(notes), help))


class PerformanceWarning(UserWarning):
    """A launch gives correct results, but is slower than it could be."""
