"""Schedules the formulas that hold no product."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.formulas import Formula
from ..shared.context import Declined, Draft


def schedule_maps(draft: Draft, formulas: Sequence[Formula], beside_products: bool) -> list[Draft]:
    raise Declined("maps have no schedule")
