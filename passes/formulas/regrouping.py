"""Turns sums into products and back, and separates the two, so that each gets the schedule that suits it."""

from __future__ import annotations

from collections.abc import Iterable

from ...ir.analysis.polynomial import Polynomial
from ...ir.dtypes import DType
from ...ir.formulas import TRUE, Apply, Const, Formula, Index, Load, Product, Reduce, Term, Write, walk
from ...ir.nodes import Value
from ...ir.opcodes import Combine, Opcode, Precision
from ...ir.plans import Scratch
from ...ir.types import pointer_to
from ..shared import cpu_product_costs, product_costs
from ..shared.context import Context, Declined
from ..shared.facts import Fact
from .products.contractions import has_unit_stride
from .reindexing import Rewriting, require_range, row_major, volume, with_plain_digits


def holds_product(term: Term) -> bool:
    return any(isinstance(part, Product) for part in walk([term]))


def with_products(context: Context, formula: Formula) -> Formula:
    """A matrix product that was written as a sum, with no `dot`, becomes an IEEE one."""

    def as_product(term: Term) -> Term:
        match term:
            case Reduce(dtype, Combine.ADD, over, Apply(code=Opcode.MUL, operands=(left, right))):
                sides = left.free - right.free, right.free - left.free
                if all(sides) and left.free & right.free >= set(over) and pays(term, *sides, over):
                    return Product(dtype, over, left, right, Precision.IEEE)
        return term

    def pays(term: Reduce, *axes: Iterable[Index]) -> bool:
        rows, columns, depth = (volume(sorted(each, key=repr)) for each in axes)
        is_plain = all(each.is_plain for each in walk([term]) if isinstance(each, Load))
        if context.processor is None:
            is_possible = term.dtype is DType.F32 and is_plain
            return is_possible and context.pays(product_costs.is_worth_tiling(rows, columns, depth))
        is_window = len(term.over) > 1 or not is_plain
        is_worth_it = cpu_product_costs.is_worth_tiling(rows, columns, depth, is_window)
        return term.dtype in (DType.F32, DType.F64) and context.pays(is_worth_it)

    # A grouped convolution is a matrix product only once its channels are split into the group and the rest.
    has_sums = any(isinstance(term, Reduce) and len(term.free) > 1 for term in formula.terms)
    (plain,) = with_plain_digits(context, [formula]) if context.processor and has_sums else [formula]
    regrouped = Rewriting(change=as_product).formula(plain)
    return formula if regrouped == plain else regrouped


def without_single_row(context: Context, formula: Formula) -> Formula:
    """A small f32 product with one row becomes a plain sum, which is no less precise."""
    products = [term for term in formula.terms if isinstance(term, Product)]
    if len(products) != 1 or len(formula.box) != 2 or context.options.eager:
        return formula
    (product,), (row, column) = products, formula.box
    if product.left.dtype is not DType.F32 or len(product.over) != 1:
        return formula
    (depth,) = product.over
    if not all(isinstance(side, Load) and has_unit_stride(side.offset, depth) for side in product.parts):
        return formula
    if not context.assume(
        Fact.INCIDENTAL, product_costs.is_better_as_sum(row.extent, column.extent, depth.extent)
    ):
        return formula

    def as_sum(term: Term) -> Term:
        if not isinstance(term, Product):
            return term
        return Reduce(term.dtype, Combine.ADD, term.over, Apply(term.dtype, Opcode.MUL, term.parts))

    return Rewriting({row: Polynomial.of(0)}, as_sum).formula(formula)


def without_reductions(context: Context, formula: Formula) -> tuple[list[Formula], Formula]:
    """Moves a statistic of one operand, such as each row's norm, to scratch memory.

    Returns the formulas that compute those, which must run first, and what is left of the formula.
    """
    products = [term for term in formula.terms if isinstance(term, Product)]
    spans = [{*each.over} for each in products] + [
        side.free - {*p.over} for p in products for side in p.parts
    ]
    reductions = [term for term in formula.terms if isinstance(term, Reduce) and not holds_product(term)]
    inner = set(walk(term.body for term in reductions))
    earlier, rewriting = [], Rewriting()
    for term in reductions:
        if term not in inner and any(term.free <= span for span in spans):
            if not context.has_host:
                raise Declined("a sum beside its product would need scratch memory")
            box = tuple(sorted(term.free, key=repr))
            require_range(context, volume(box))
            context.scratch.append(
                Scratch(name := context.fresh_name("totals"), str(term.dtype), volume(box))
            )
            totals = Value(pointer_to(term.dtype), name=name)
            earlier.append(
                Formula(
                    box, (Write(totals, row_major(box), term, None, formula.spans.get(term)),), formula.spans
                )
            )
            rewriting.made[term] = Load(term.dtype, totals, row_major(box), TRUE, Const(term.dtype, 0))
    return earlier, rewriting.formula(formula) if earlier else formula
