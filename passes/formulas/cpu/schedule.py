"""Gives each formula to the CPU's schedule for its kind."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.formulas import Formula
from ...shared.context import Draft
from ..regrouping import holds_product, without_reductions
from .maps.schedule import schedule_maps
from .products.schedule import schedule_product
from .views import require_views


def native_steps(draft: Draft, formulas: Sequence[Formula]) -> list[Draft]:
    views = require_views(draft.context, formulas)
    steps: list[Draft] = []
    others = []
    for formula in formulas:
        if any(holds_product(write.value) for write in formula.writes):
            earlier, product = without_reductions(draft.context, formula)
            steps += schedule_maps(draft, earlier, views) if earlier else []
            steps += schedule_product(draft, product, views)
        else:
            others.append(formula)
    return steps + (schedule_maps(draft, others, views) if others else [])
