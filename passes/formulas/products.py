"""Schedules a formula that holds a product."""

from __future__ import annotations

from ...ir.formulas import Formula
from ..shared.context import Declined, Draft


def schedule_product(draft: Draft, formula: Formula) -> list[Draft]:
    raise Declined("products have no schedule")
