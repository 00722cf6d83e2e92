"""A program's accumulators on their way from registers to the result, and the epilogue (the rest of the formula)."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from .....ir.formulas import Product, Term, Write
from .....ir.nodes import Value
from ....shared.cpu_product_costs import Form
from .layout import Layout
from .operands import Private, load, store
from .places import Place, Places, Range


class Totals:
    """A block's totals in private memory.

    A long epilogue reads them from there, so that its code is built only once.
    """

    def __init__(self, places: Places, layout: Layout, first_column: Value) -> None:
        self.places, self.layout, self.first_column = places, layout, first_column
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
        return self.memory[product].at(b.mul(row, self.pitch), b.sub(column, self.first_column))

    def slots(self, product: Product, row: Value, columns: Sequence[Value]) -> list[Value]:
        """Pointers to the totals of one register tile, row by row."""
        rows = [self.places.b.add(row, down) for down in range(self.layout.registers.rows)]
        return [self._slot(product, each, column) for each in rows for column in columns]

    def added(self, slots: Sequence[Value], sums: Sequence[Value], adds: Value) -> list[Value]:
        """Adds new sums to the stored totals if `adds`.

        Summing each block of the depth from zero keeps a long sum's error low.
        """
        b, pairs = self.places.b, list(zip(slots, sums, strict=True))
        return b.if_(
            adds, lambda: [b.add(load(b, slot, own.shape), own) for slot, own in pairs], lambda: sums
        )

    def keep(self, slots: Sequence[Value], totals: Sequence[Value]) -> None:
        for slot, total in zip(slots, totals, strict=True):
            store(self.places.b, slot, total)

    def write_registers(
        self, writes: Sequence[Write], row: Value, columns: Sequence[Value], totals: Sequence[Value]
    ) -> None:
        """Runs the epilogue straight from the registers, for a whole register tile of a formula with one product."""
        places, layout, (product,) = self.places, self.layout, self.memory
        rows = [
            places.point(layout.rows, places.b.add(row, n), is_inside=True)
            for n in range(layout.registers.rows)
        ]
        vectors = [places.lanes(layout.columns, each, layout.width, is_whole=True) for each in columns]
        for both, total in zip(itertools.product(rows, vectors), totals, strict=True):
            scope = places.scope(*both)
            scope.known[product] = total
            scope.write(writes)

    def write(self, writes: Sequence[Write], rows: Range, columns: Range, top: Value) -> None:
        """Runs the epilogue on the stored totals, which begin with those of row `top`."""
        b, shape = self.places.b, (self.layout.width,)

        def totals(row: Place, columns: Place) -> dict[Term, Value]:
            down = b.sub(row.number, top)
            return {each: load(b, self._slot(each, down, columns.number), shape) for each in self.memory}

        write_block(self.places, self.layout, rows, columns, totals, writes)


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
