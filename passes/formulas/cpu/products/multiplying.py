"""The step that multiplies: each program takes a block of the result, and sums it a register block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from .....ir import expr
from .....ir.expr import Expr
from .....ir.formulas import Formula, Index, Product, Term, Write
from .....ir.nodes import Value
from .....ir.opcodes import Combine, Opcode
from .....ir.types import Type
from ....shared.context import Draft
from ....shared.cpu_product_costs import Blocks, Costs, Form, Limits, Registers
from ..steps import NativeStep
from ..views import Views
from .operands import Matrix, PackedPanels, PackedRows, Private, Reader, load, store
from .places import Line, Place, Places, Range


class Pair(NamedTuple):
    product: Product
    left: Matrix
    right: Matrix


class Layout(NamedTuple):
    """All that was chosen for a product."""

    formula: Formula
    batch: tuple[Index, ...]
    rows: Line
    columns: Line
    pairs: tuple[Pair, ...]
    costs: Costs
    form: Form
    registers: Registers
    limits: Limits
    blocks: Blocks
    width: int
    """The columns in one value of the IR."""


class Pieces(NamedTuple):
    """Each program sums one piece of the depth, and leaves that in scratch memory."""

    number: Index
    share: Expr
    writes: tuple[Write, ...]


def packs_left(left: Matrix, form: Form) -> bool:
    return not left.is_ready or not (form is Form.ACROSS or left.runs_along(left.depth.inner))


class Multiplying:
    def __init__(self, draft: Draft, views: Views, layout: Layout, pieces: Pieces | None = None) -> None:
        self.layout, self.pieces = layout, pieces
        self.items = (*layout.batch, pieces.number) if pieces else layout.batch
        self.counts = [
            *(index.extent for index in self.items),
            expr.cdiv(layout.rows.length, layout.blocks.rows),
            expr.cdiv(layout.columns.length, layout.blocks.columns),
        ]
        self.step = NativeStep(draft, [expr.mul(*self.counts)], views)
        self.b, self.places = self.step.b, Places(self.step, layout.formula.spans)

    def finish(self) -> Draft:
        return self.step.native(self._program)

    def _program(self) -> None:
        b, step, places, layout = self.b, self.step, self.places, self.layout
        *items, down, across = places.program(self.counts)
        places.batch.update(zip(self.items, items, strict=True))
        self.rows = places.part(places.whole(layout.rows), down, places.size(layout.blocks.rows, "rows"))
        columns = places.size(layout.blocks.columns, "columns")
        self.columns = places.part(places.whole(layout.columns), across, columns)
        # A vector of totals may reach past the block's last column.
        limits, slack = layout.limits, step.processor.lanes
        self.pitch = b.add(columns, slack) if layout.form is Form.PACKED else limits.columns + slack
        elements = max(
            layout.registers.rows * (limits.columns + slack), limits.rows * (limits.waiting_columns + slack)
        )
        self.totals = {pair.product: Private(step, pair.product.dtype, elements) for pair in layout.pairs}
        for pair in layout.pairs:
            b.span = layout.formula.spans.get(pair.product) or b.span
            depth, length = places.whole(pair.left.depth), pair.left.depth.length
            if self.pieces:
                length = self.pieces.share
                depth = places.part(depth, places.batch[self.pieces.number], places.size(length, "share"))
            block = layout.costs.depth_block(layout.form, layout.limits, length, layout.blocks.columns)
            (self._packed if layout.form is Form.PACKED else self._in_place)(pair, depth, block)
        if layout.form is not Form.PACKED:
            self._write(self.rows, self.rows.start)

    def _left(self, left: Matrix) -> tuple[Callable[[Range, Range], object], Callable[[Value], list[Reader]]]:
        """What gets a band of it ready, and what reads the strip of that which begins at a row."""
        b, places, limits, (height, _, vector) = (
            self.b,
            self.places,
            self.layout.limits,
            self.layout.registers,
        )
        if not packs_left(left, self.layout.form):
            return lambda rows, depth: None, lambda first: [
                left.reader(places, places.point(left.side, b.add(first, row))) for row in range(height)
            ]
        if self.layout.form is Form.PACKED and left.runs_along(left.side.inner) and not left.side.outer:
            width = 1 << (height - 1).bit_length()
            elements = math.ceil(limits.band / height) * width * (limits.depth + vector)
            panels = PackedPanels(places, left, height, width, vector, elements)
            return panels.pack, partial(panels.readers, width=1)
        rows = PackedRows(places, left, limits.band, limits.depth)
        return rows.pack, partial(rows.readers, count=height)

    def _packed(self, pair: Pair, whole: Range, block: Expr) -> None:
        """A block of the right operand stays in the L2 cache, while strips of the left one pass it."""
        b, places, layout = self.b, self.places, self.layout
        limits, (height, across, vector) = layout.limits, layout.registers
        pack_left, left = self._left(pair.left)
        right = PackedPanels(places, pair.right, across, layout.width, vector, limits.packed)
        # Totals that need not wait for another block all go to the first rows, which stay in the L1 cache.
        waits = b.less(places.size(block, "block"), b.sub(whole.end, whole.start))
        waits = b.mask(True) if len(layout.pairs) > 1 else waits
        flat = Line((), Index("depth", pair.left.depth.length)) if pair.left.depth.outer else pair.left.depth

        def strip(depth: Range, rows: Range) -> None:
            lefts, top = left(rows.start), b.select(waits, self.rows.start, rows.start)

            def panel(columns: Range) -> None:
                sums = self._sum(pair, flat, depth, lefts, right.readers(columns.start, layout.width))
                self._keep(
                    pair, sums, b.sub(rows.start, top), columns.start, b.less(whole.start, depth.start)
                )

            places.each_part(self.columns, across, panel)
            if pair is layout.pairs[-1]:
                places.either(b.apply(Opcode.EQ, depth.end, whole.end), lambda: self._write(rows, top))

        def band(depth: Range, rows: Range) -> None:
            pack_left(rows, depth)
            places.each_part(rows, height, partial(strip, depth))

        def one_block(depth: Range) -> None:
            right.pack(self.columns, depth)
            places.each_part(self.rows, limits.band, partial(band, depth))

        places.each_part(whole, block, one_block)

    def _in_place(self, pair: Pair, whole: Range, block: Expr) -> None:
        """Each panel of the right operand is read from memory once, and meets all the rows while it is near."""
        b, places, layout, right = self.b, self.places, self.layout, pair.right
        height, across, _ = layout.registers
        pack_left, left = self._left(pair.left)

        def strips(depth: Range, first: Value, sides: Sequence[Place]) -> None:
            def strip(rows: Range) -> None:
                rights = [right.reader(places, side) for side in sides]
                sums = self._sum(pair, right.depth, depth, left(rows.start), rights)
                self._keep(
                    pair, sums, b.sub(rows.start, self.rows.start), first, b.less(whole.start, depth.start)
                )

            places.each_part(self.rows, height, strip)

        def panel(depth: Range, columns: Range) -> None:
            first = columns.start
            if layout.form is Form.ALONG:
                strips(depth, first, [places.point(right.side, b.add(first, n)) for n in range(across)])
                return

            def vectors(is_whole: bool) -> None:
                starts = (b.add(first, n) for n in range(0, across, layout.width))
                strips(
                    depth,
                    first,
                    [places.lanes(right.side, n, layout.width, is_whole=is_whole) for n in starts],
                )

            places.by_edge(right.side, first, across, vectors)

        def one_block(depth: Range) -> None:
            pack_left(self.rows, depth)
            places.each_part(self.columns, across, partial(panel, depth))

        places.each_part(whole, block, one_block)

    def _sum(
        self, pair: Pair, line: Line, depth: Range, lefts: Sequence[Reader], rights: Sequence[Reader]
    ) -> list[list[Value]]:
        """The innermost loop. For each of the left readers, it gives the sum with each of the right ones."""
        b, layout, dtype, count = self.b, self.layout, pair.left.dtype, len(rights)
        is_along = layout.form is Form.ALONG

        def multiply(at: Place, *totals: Value) -> list[Value]:
            held, following = [read(at) for read in rights], list[Value]()
            for read in lefts:
                x = read(at)
                for y, total in zip(held, totals[len(following) :], strict=False):
                    following.append(
                        b.apply(Opcode.FMA, x, y, total) if dtype.is_float else b.add(b.mul(x, y), total)
                    )
            return following

        width = layout.registers.vector if is_along else layout.width
        zeros = [b.const(0, Type(dtype, (width,)))] * (len(lefts) * count)
        sums = self.places.sweep(line, depth, width if is_along else 1, zeros, multiply)
        sums = [b.cast(each, pair.product.dtype) for each in sums]
        sums = [b.reduce(each, Combine.ADD, 0) if is_along else each for each in sums]
        return [sums[first : first + count] for first in range(0, len(sums), count)]

    def _total(self, product: Product, row: Value, column: Value) -> Value:
        """Where the total of that column is kept, in that row of the program's."""
        return self.totals[product].at(self.b.mul(row, self.pitch), self.b.sub(column, self.columns.start))

    def _keep(self, pair: Pair, sums: list[list[Value]], row: Value, column: Value, adds: Value) -> None:
        """Each block of the depth is summed apart, which keeps the error of a long sum low."""
        b = self.b
        slots = [
            (
                b.apply(
                    Opcode.ADDPTR, self._total(pair.product, b.add(row, down), column), n * value.type.size
                ),
                value,
            )
            for down, values in enumerate(sums)
            for n, value in enumerate(values)
        ]
        added = b.if_(
            adds,
            lambda: [b.add(load(b, slot, value.shape), value) for slot, value in slots],
            lambda: [value for _, value in slots],
        )
        for (slot, _), value in zip(slots, added, strict=True):
            store(b, slot, value)

    def _write(self, rows: Range, top: Value) -> None:
        """The rest of the formula, for those rows. The totals begin with those of row `top`."""
        b, width = self.b, self.layout.width

        def totals(row: Place, columns: Place) -> dict[Term, Value]:
            down = b.sub(row.number, top)
            return {each: load(b, self._total(each, down, columns.number), (width,)) for each in self.totals}

        writes = self.pieces.writes if self.pieces else self.layout.formula.writes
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

    places.visit(
        layout.rows,
        rows,
        1,
        lambda row: places.visit(layout.columns, columns, layout.width, partial(some, row)),
    )
