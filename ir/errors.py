"""The exceptions that users catch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .diagnostics import Diagnostic


class TeenycError(Exception):
    """Base of every error that teenyc raises."""


class CompileError(TeenycError):
    """The source, or the consts given for it, cannot be compiled."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        from .render import render  # Kept off the launch path's imports.

        return "\n".join(render(diagnostic) for diagnostic in self.diagnostics).rstrip()


class LaunchError(TeenycError):
    """A launch was refused. Nothing ran."""


class KernelFault(TeenycError):
    """A running kernel did something wrong."""
