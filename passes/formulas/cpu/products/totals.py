"""A program's totals between its registers and the result, and the rest of the formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from .....ir.formulas import Product, Term, Write
from .....ir.nodes import Value
from ....shared.cpu_product_costs import Form
from .layout import Layout
from .operands import Private, load, store
from .places import Place, Places, Range


class Totals:
    """They pass through private memory, so that the rest of the formula is built once and not for each register."""

    def __init__(self, places: Places, layout: Layout, columns: Range) -> None:
        self.places, self.layout, self.columns = places, layout, columns
        # A vector of them may reach past the block's last column.
        limits, slack = layout.limits, places.step.processor.lanes
        width = layout.blocks.columns if layout.form is Form.PACKED else limits.columns
        self.pitch = places.b.add(places.size(width, "columns"), slack)
        strip, block = (
            layout.registers.rows * (limits.columns + slack),
            limits.rows * (limits.waiting_columns + slack),
        )
        self.memory = {
            each: Private(places.step, each.dtype, max(strip, block)) for each, _, _ in layout.pairs
        }

    def _slot(self, product: Product, row: Value, column: Value) -> Value:
        b = self.places.b
        return self.memory[product].at(b.mul(row, self.pitch), b.sub(column, self.columns.start))

    def keep(
        self, product: Product, sums: Sequence[Value], row: Value, columns: Sequence[Value], adds: Value
    ) -> None:
        """The sums go row by row. Each block of the depth is summed apart, which keeps a long sum's error low."""
        b = self.places.b
        rows = [b.add(row, down) for down in range(len(sums) // len(columns))]
        slots = [self._slot(product, each, column) for each in rows for column in columns]

        def added() -> list[Value]:
            return [b.add(load(b, slot, each.shape), each) for slot, each in zip(slots, sums, strict=True)]

        for slot, total in zip(slots, b.if_(adds, added, lambda: sums), strict=True):
            store(b, slot, total)

    def write(self, writes: Sequence[Write], rows: Range, top: Value) -> None:
        """The totals begin with those of row `top`."""
        b, shape = self.places.b, (self.layout.width,)

        def totals(row: Place, columns: Place) -> dict[Term, Value]:
            down = b.sub(row.number, top)
            return {each: load(b, self._slot(each, down, columns.number), shape) for each in self.memory}

        write_block(self.places, self.layout, rows, self.columns, totals, writes)


def write_block(
    places: Places,
    layout: Layout,
    rows: Range,
    columns: Range,
    totals: Callable[[Place, Place], Mapping[Term, Value]],
    writes: Sequence[Write],
) -> None:
    def some(row: Place, at: Place) -> None:
        scope = places.scope(row, at)
        scope.known.update(totals(row, at))
        scope.write(writes)

    def one_row(row: Place) -> None:
        places.visit(layout.columns, columns, layout.width, partial(some, row))

    places.visit(layout.rows, rows, 1, one_row)
