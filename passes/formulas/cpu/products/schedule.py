"""Schedules a formula with a product for a CPU."""

from __future__ import annotations

from .....ir.formulas import Formula
from ....shared.context import Declined, Draft
from ..views import Views


def schedule_product(draft: Draft, formula: Formula, views: Views) -> list[Draft]:
    raise Declined("products have no schedule for a CPU")
