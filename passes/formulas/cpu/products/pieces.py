"""Split-K for a CPU: a long sum with few results is cut into pieces, which a further step adds in a fixed order."""

from __future__ import annotations

from .....ir import expr
from .....ir.expr import Expr
from .....ir.formulas import TRUE, Const, Index, Load, Term, Write
from .....ir.nodes import Value
from .....ir.plans import Scratch
from .....ir.types import Type, pointer_to
from ....shared.context import Draft
from ....shared.cpu_product_costs import ADDED_COLUMNS
from ...reindexing import require_range, row_major, volume
from ..steps import NativeStep
from ..views import Views
from .layout import Layout
from .multiplying import Multiplying, Pieces
from .places import Line, Place, Places, Range
from .totals import write_block


def in_pieces(draft: Draft, views: Views, layout: Layout, share: Expr) -> list[Draft]:
    context, rows, columns = draft.context, layout.rows, layout.columns
    piece = Index("piece", expr.cdiv(layout.pairs[0].left.depth.length, share))
    box = (piece, *layout.batch, *rows.outer, rows.inner, *columns.outer, columns.inner)
    require_range(context, volume(box))
    partials: dict[Term, Load] = {}
    for product, _, _ in layout.pairs:
        dtype = product.dtype
        context.scratch.append(Scratch(name := context.fresh_name("partial"), str(dtype), volume(box)))
        partials[product] = Load(
            dtype, Value(pointer_to(dtype), name=name), row_major(box), TRUE, Const(dtype, 0)
        )
    writes = tuple(
        Write(each.pointer, each.offset, product, None, layout.formula.spans.get(product))
        for product, each in partials.items()
    )
    return [
        Multiplying(draft, views, layout, Pieces(piece, share, writes)).finish(),
        _adding_step(draft, views, layout, piece, partials),
    ]


def _adding_step(
    draft: Draft, views: Views, layout: Layout, piece: Index, partials: dict[Term, Load]
) -> Draft:
    length = layout.columns.length
    counts = [*(index.extent for index in layout.batch), layout.rows.length, expr.cdiv(length, ADDED_COLUMNS)]
    step = NativeStep(draft, [expr.mul(*counts)], views)
    b, places = step.b, Places(step, layout.formula.spans)

    def totals(row: Place, columns: Place) -> dict[Term, Value]:
        def add(number: Value, *so_far: Value) -> list[Value]:
            scope = places.scope(row, columns, Place(number, {piece: number}, {}))
            return list(scope.with_pieces(so_far, partials))

        zeros = [b.const(0, Type(product.dtype, (layout.width,))) for product in partials]
        return dict(
            zip(partials, b.for_(*places.whole(Line((), piece)), zeros, add, brief=True), strict=True)
        )

    def program() -> None:
        *items, row, across = places.program(counts)
        places.batch.update(zip(layout.batch, items, strict=True))
        columns = places.part(places.whole(layout.columns), across, ADDED_COLUMNS)
        write_block(places, layout, Range(row, b.add(row, 1)), columns, totals, layout.formula.writes)

    return step.native(program)
