"""Raises the kernel to formulas, and gives those the compiler's own tiles, grids and steps."""

from __future__ import annotations

from ...ir.formula_text import print_formulas
from ...ir.formulas import Formula, Product
from ..shared import cost_model
from ..shared.context import Draft
from .maps import schedule_maps
from .products import schedule_product
from .raising.kernel import raise_kernel


def schedule_formulas(draft: Draft) -> list[Draft] | None:
    context, span = draft.context, draft.function.span
    with draft.attempt(span):
        formulas = raise_kernel(draft)
        context.remark(span, f"it computes\n{print_formulas(formulas)}")
        products = [formula for formula in formulas if _holds_product(formula)]
        steps = [step for formula in products for step in schedule_product(draft, formula)]
        if others := [formula for formula in formulas if not _holds_product(formula)]:
            steps += schedule_maps(draft, others, bool(products))
        cost_model.require_steps(draft, len(steps) - 1)
        return steps
    return None


def _holds_product(formula: Formula) -> bool:
    return any(isinstance(term, Product) for term in formula.terms)
