"""The backward pass of a launch whose grid is empty, as for a batch with no rows. The forward pass did nothing."""

from __future__ import annotations

from ...ir import expr
from ..formulas.building import StepBuilder
from ..shared.context import Draft
from .request import Request
from .totals import Access, Place, Span, cleared, over_span


def idle_steps(forward: Draft, request: Request) -> list[Draft]:
    steps = [cleared(forward, gradient) for gradient in request.inputs.values() if request.overwrite]
    for buffer, gradient in request.inputs.items():
        if buffer in request.outputs:
            steps.append(_passed_on(forward, request.outputs[buffer], gradient))
    return steps


def _passed_on(forward: Draft, source: Place, target: Place) -> Draft:
    """A step that passes a gradient on unchanged, for a buffer that would have been updated in place."""

    def add(step: StepBuilder, access: Access) -> None:
        target.update(step, access, source.load(step, access))

    shared = (expr.apply("min", a, b) for a, b in zip(source.span, target.span, strict=True))
    return over_span(forward, Span(*shared), add)
