"""Raises the kernel to formulas, and gives those the compiler's own tiles, grids and steps."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.formula_text import print_formulas
from ...ir.formulas import Formula
from ...ir.loop_attributes import asked_of
from ..shared import cost_model
from ..shared.context import Declined, Draft
from .cpu.schedule import native_steps
from .maps.schedule import schedule_maps
from .products.schedule import schedule_product
from .raising.kernel import raise_kernel
from .regrouping import holds_product, with_products, without_reductions, without_single_row


def schedule_formulas(draft: Draft) -> list[Draft] | None:
    context, span = draft.context, draft.function.span
    with draft.attempt(span):
        # Loop attributes tune a loop for a GPU. A CPU ignores them here, since it gains far more from a schedule.
        if not context.processor and (loop := next(filter(asked_of, draft.function.walk()), None)):
            raise Declined("this loop has attributes, so the kernel keeps its own loops", loop)
        formulas = raise_kernel(draft)
        context.remark(span, f"it computes\n{print_formulas(formulas)}")
        return scheduled(draft, formulas)
    return None


def scheduled(draft: Draft, formulas: list[Formula], *, at_any_cost: bool = False) -> list[Draft]:
    """The steps for the formulas. Raises Declined.

    With `at_any_cost` the kernel's own tiles are not an option, so any schedule will do.
    """
    context = draft.context
    with draft.attempt(draft.function.span):
        regrouped = [with_products(context, formula) for formula in formulas]
        if len(formulas) == 1 and not context.processor:
            regrouped = [without_single_row(context, *regrouped)]
        if regrouped != formulas:
            return _steps(draft, regrouped, at_any_cost)
    return _steps(draft, formulas, at_any_cost)


def _steps(draft: Draft, formulas: Sequence[Formula], at_any_cost: bool) -> list[Draft]:
    if draft.context.processor:
        return native_steps(draft, formulas)
    steps: list[Draft] = []
    others = []
    for formula in formulas:
        if any(holds_product(write.value) for write in formula.writes):
            earlier, product = without_reductions(draft.context, formula)
            steps += schedule_maps(draft, earlier, True) if earlier else []
            steps += schedule_product(draft, product)
        else:
            others.append(formula)
    steps += schedule_maps(draft, others, at_any_cost or bool(steps)) if others else []
    cost_model.require_steps(draft, len(steps) - 1)
    return steps
