"""Schedules the formulas that have no product for a CPU."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir.formulas import Formula
from ....shared.context import Declined, Draft
from ..views import Views


def schedule_maps(
    draft: Draft, formulas: Sequence[Formula], views: Views, *, beside_products: bool
) -> list[Draft]:
    raise Declined("maps have no schedule for a CPU")
