"""Builds a step for a CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ....ir.expr import Expr
from ....ir.processors import Processor
from ...shared.context import DEFAULT_WARPS, Context, Draft
from ..building import StepBuilder
from ..maps.layouts import Access
from .views import Views


def processor_of(context: Context) -> Processor:
    assert context.processor
    return context.processor


class NativeStep(StepBuilder):
    """A CPU step. Its accesses to scratch memory, and those that `views` proves in bounds, are marked `inside`."""

    def __init__(self, draft: Draft, grid: Sequence[Expr], views: Views) -> None:
        super().__init__(draft, grid)
        self.views, self.processor = views, processor_of(draft.context)

    def native(self, body: Callable[[], object]) -> Draft:
        return self.step(body, DEFAULT_WARPS)

    def is_inside(self, access: Access) -> bool:
        own = frozenset(each.name for each in self.context.scratch)
        return self.views.hold(access) or Views(own, own).hold(access)
