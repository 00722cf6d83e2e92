"""Schedules a formula with matrix products for a CPU: which side is vectorised, and whether the operands are packed."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .....ir import expr
from .....ir.analysis.polynomial import Polynomial
from .....ir.expr import Expr
from .....ir.formulas import Formula, Product, strides_of
from ....shared import cpu_product_costs
from ....shared.context import Context, Declined, Draft
from ....shared.cpu_product_costs import Costs, Form, Sizes
from ....shared.facts import Fact
from ...maps.layouts import stride
from ...products.contractions import Axis, Contraction, Operand, contraction_of, loads_in, points_in
from ...reindexing import Rewriting, require_range, with_plain_digits
from ..steps import processor_of
from ..views import Views
from .layout import Layout, Pair
from .multiplying import Multiplying
from .operands import Matrix, working_dtype
from .pieces import in_pieces
from .places import Line


def schedule_product(draft: Draft, formula: Formula, views: Views) -> list[Draft]:
    context = draft.context
    (formula,) = with_plain_digits(context, [_with_unit_strides(context, formula)])
    work = contraction_of(
        formula, lambda index: True, lambda index: cpu_product_costs.fills_lanes(context, index.extent)
    )
    sides = work.rows.extent, work.columns.extent, *(depth.extent for depth in work.loops)
    if work.batch and cpu_product_costs.is_tiny(*sides) and not context.options.eager:
        raise Declined("its matrices are so small that its own tiles are quicker")
    widest = max(working_dtype(operand.term.dtype).bytes for operand in work.operands)
    costs = Costs(context, processor_of(context), widest)
    work, form = _with_form(costs, _with_columns_last(costs, work))

    registers = costs.registers(form, work.rows.extent)
    # If the columns span several indices, each vector stays within the last one, so a narrow vector wastes less
    # padding.
    is_narrow = work.columns.outer or form is Form.ALONG
    width = registers.vector if is_narrow else min(costs.processor.lanes, registers.columns)
    rows, columns = Line.of(work.rows), Line.of(work.columns, width)
    pairs = tuple(Pair(each.product, _matrix(each.left), _matrix(each.right, width)) for each in work.sums)
    depths = [pair.left.depth.length for pair in pairs]
    for length in (expr.mul(points_in(work.batch), rows.length, columns.length), *depths):
        require_range(context, length)

    limits = costs.limits(form, registers, any(pair.packs_left(form) for pair in pairs), len(pairs))
    sizes = Sizes(points_in(work.batch), rows.length, columns.length, _longest(depths))
    blocks = costs.blocks(form, registers, limits, sizes, math.lcm(registers.columns, width))
    share = costs.share(form, limits, sizes) if len(work.loops) == 1 else None
    layout = Layout(formula, work.batch, rows, columns, pairs, costs, form, registers, limits, blocks, width)
    context.remark(formula.writes[0].span, _described(layout, share is not None))
    return (
        [Multiplying(draft, views, layout).finish()]
        if share is None
        else in_pieces(draft, views, layout, share)
    )


def _with_unit_strides(context: Context, formula: Formula) -> Formula:
    """Specialises on strides of 1 along the depth.

    `unit_strides` looks only along a kernel's lanes, so it misses a scalar loop's.
    """
    found: dict[Polynomial, Polynomial] = {}
    for product in (term for term in formula.terms if isinstance(term, Product)):
        for load in loads_in(product):
            strides = strides_of(load.offset)
            if strides is None or 1 in strides.steps.values():
                continue
            for index in filter(strides.steps.__contains__, product.over):
                if context.assume(Fact.INCIDENTAL, expr.equal(strides.steps[index], 1)):
                    found[load.offset] = load.offset.without([index]) + Polynomial.of(index)
                    break
    return Rewriting(offsets=found).formula(formula) if found else formula


def _matrix(operand: Operand, granule: int = 1) -> Matrix:
    return Matrix(operand.term, Line.of(operand.side, granule), Line.of(operand.depth))


def _longest(lengths: list[Expr]) -> Expr:
    first, *rest = lengths
    return expr.apply("max", first, _longest(rest)) if rest else first


def _with_columns_last(costs: Costs, work: Contraction) -> Contraction:
    """Transposes the product if that gives columns that are contiguous in the result, and long enough to vectorise."""

    def is_consecutive(axis: Axis) -> bool:
        return stride(work.formula.writes[0].offset, axis.inner[-1]) == 1

    def is_broken(axis: Axis) -> bool:
        return bool(axis.outer) and not cpu_product_costs.fills_lanes(costs.context, axis.length)

    work = work.transposed() if is_consecutive(work.rows) and not is_consecutive(work.columns) else work
    return work.transposed() if is_broken(work.columns) and not is_broken(work.rows) else work


def _with_form(costs: Costs, work: Contraction) -> tuple[Contraction, Form]:
    """Chooses the product's `Form`. If one side is short, the product is transposed to make that side the rows."""
    rows, columns, turned = work.rows.extent, work.columns.extent, work.transposed()
    depths = [(depth.extent, depth.inner[-1].extent) for depth in work.loops]
    for form in _forms_in_place(work):
        if costs.has_few_rows(form, rows, columns, depths):
            return work, form
    for form in (*_forms_in_place(turned), Form.PACKED):
        if costs.has_few_columns(form, rows, columns, depths):
            return turned, form
    return work, Form.PACKED


def _forms_in_place(work: Contraction) -> Iterator[Form]:
    """The forms that could read the right operands without packing them."""
    rights = [_matrix(each.right) for each in work.sums]
    if all(right.streams_along(right.depth.inner) for right in rights):
        yield Form.ALONG
    if all(right.streams_along(right.side.inner) for right in rights):
        yield Form.ACROSS


def _described(layout: Layout, is_split: bool) -> str:
    rows, columns = (
        "*".join(index.name for index in (*line.outer, line.inner)) for line in (layout.rows, layout.columns)
    )
    height, width, _ = layout.registers
    parts = {
        f"its registers hold {height} of `{rows}` by {width} of `{columns}`": True,
        f"it packs the operand that follows `{rows}`": any(p.packs_left(layout.form) for p in layout.pairs),
        f"it packs the operand that follows `{columns}`": layout.form is Form.PACKED,
        "its vectors run along the sum": layout.form is Form.ALONG,
        "programs share each sum, and a further step adds their pieces": is_split,
    }
    return "; ".join(text for text, holds in parts.items() if holds)
