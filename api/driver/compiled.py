"""What a compile gives: a variant, with its diagnostics and the text of each phase."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..ir.diagnostics import Diagnostic
from ..ir.expr import Expr
from ..ir.plans import Plan, Variant


class Trace(NamedTuple):
    """One phase of a compile, as text."""

    phase: str
    """`frontend`, the name of a pass, or one of the backend's phases."""
    step: int | None
    """For the backend's phases, which step of the plan. The others show all steps."""
    text: str
    plan: Plan | None = None
    """After a pass, the guard and the steps so far."""


class Compiled(NamedTuple):
    variant: Variant
    refused: tuple[Expr, ...]
    remarks: tuple[Diagnostic, ...]
    warnings: tuple[Diagnostic, ...] = ()
    trace: tuple[Trace, ...] = ()
    is_recorded: bool = False

    @property
    def remark_lines(self) -> tuple[str, ...]:
        lines = (
            f"line {each.span.line}: {each.message}" if each.span else each.message for each in self.remarks
        )
        return tuple(dict.fromkeys(lines))

    def saying(self, diagnostics: Sequence[Diagnostic]) -> Compiled:
        return self._replace(
            remarks=(*self.remarks, *(each for each in diagnostics if each.level == "remark")),
            warnings=(*self.warnings, *(each for each in diagnostics if each.level == "warning")),
        )
