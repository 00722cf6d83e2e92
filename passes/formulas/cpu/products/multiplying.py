"""The CPU's GEMM step. Each program takes a block of the result, and sums it one register tile at a time.

The *depth* is the summed (K) axis.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from .....ir import expr
from .....ir.expr import Expr
from .....ir.formulas import Index, Write
from .....ir.nodes import Value
from .....ir.opcodes import Combine, Opcode
from .....ir.types import Type
from ....shared.context import Draft
from ....shared.cpu_product_costs import Form
from ..steps import NativeStep
from ..views import Views
from .layout import Layout, Pair
from .operands import PackedPanels, PackedRows, Reader
from .places import Line, Place, Places, Range
from .totals import Totals


class Pieces(NamedTuple):
    """Split-K: each program sums one piece of the depth, and leaves that in scratch memory."""

    number: Index
    share: Expr
    writes: tuple[Write, ...]


class _Left(NamedTuple):
    prepare: Callable[[Range, Range], object]
    """Gets a band of rows ready, for a block of the depth."""
    strip: Callable[[Value], list[Reader]]
    """A reader for each row of the register block that begins at that row."""


class Multiplying:
    def __init__(self, draft: Draft, views: Views, layout: Layout, pieces: Pieces | None = None) -> None:
        self.layout, self.pieces = layout, pieces
        self.writes = pieces.writes if pieces else layout.formula.writes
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
        b, places, layout, blocks = self.b, self.places, self.layout, self.layout.blocks
        *items, down, across = places.program(self.counts)
        places.batch.update(zip(self.items, items, strict=True))
        self.rows = places.part(places.whole(layout.rows), down, places.size(blocks.rows, "rows"))
        self.columns = places.part(
            places.whole(layout.columns), across, places.size(blocks.columns, "columns")
        )
        self.totals = Totals(places, layout, self.columns.start)
        for pair in layout.pairs:
            b.span = layout.formula.spans.get(pair.product) or b.span
            depth, length = places.whole(pair.left.depth), pair.left.depth.length
            if self.pieces:
                length = self.pieces.share
                depth = places.part(depth, places.batch[self.pieces.number], places.size(length, "share"))
            block = layout.costs.depth_block(layout.form, layout.limits, blocks, length)
            (self._packed if layout.form is Form.PACKED else self._in_place)(pair, depth, block)
        if layout.form is not Form.PACKED:
            self.totals.write(self.writes, self.rows, self.columns, self.rows.start)

    def _left(self, pair: Pair) -> _Left:
        b, places, layout, left = self.b, self.places, self.layout, pair.left
        limits, (height, _, vector) = layout.limits, layout.registers

        def as_it_lies(first: Value) -> list[Reader]:
            return [left.reader(places, places.point(left.side, b.add(first, row))) for row in range(height)]

        if not pair.packs_left(layout.form):
            return _Left(lambda rows, depth: None, as_it_lies)
        if layout.form is Form.PACKED and left.runs_along(left.side.inner) and not left.side.outer:
            width = 1 << (height - 1).bit_length()
            elements = math.ceil(limits.band / height) * width * (limits.depth + vector)
            panels = PackedPanels(places, left, height, width, vector, elements)
            return _Left(panels.pack, partial(panels.readers, width=1))
        rows = PackedRows(places, left, height, limits.band, limits.depth)
        return _Left(rows.pack, rows.readers)

    def _packed(self, pair: Pair, whole: Range, block: Expr) -> None:
        """Multiplies with a packed block of the right operand, which stays in L2 while the left one streams past."""
        b, places, layout, line = self.b, self.places, self.layout, pair.left.depth
        limits, (height, across, vector) = layout.limits, layout.registers
        left, totals = self._left(pair), self.totals
        right = PackedPanels(places, pair.right, across, layout.width, vector, limits.packed)
        # Totals that no later block adds to all reuse the first rows of their buffer, which stay in the L1 cache.
        waits = b.less(places.size(block, "block"), b.sub(whole.end, whole.start))
        waits = b.mask(True) if len(layout.pairs) > 1 else waits
        # If the depth has several indices, both operands are packed, and in the packed form it is a single index.
        line = Line((), Index("depth", line.length)) if line.outer else line

        def strip(depth: Range, rows: Range) -> None:
            lefts, top = left.strip(rows.start), b.select(waits, self.rows.start, rows.start)
            is_last = b.all_of(b.mask(pair is layout.pairs[-1]), b.apply(Opcode.EQ, depth.end, whole.end))
            is_direct = b.all_of(b.mask(layout.writes_registers), is_last, places.has(rows, height))

            def panel(columns: Range) -> None:
                sums = self._sum(pair, line, depth, lefts, right.readers(columns.start, layout.width))
                starts = self._vectors(columns)
                slots = totals.slots(pair.product, b.sub(rows.start, top), starts)
                sums = totals.added(slots, sums, b.less(whole.start, depth.start))
                places.either(
                    b.all_of(is_direct, places.has(columns, across)),
                    lambda: totals.write_registers(self.writes, rows.start, starts, sums),
                    lambda: totals.keep(slots, sums),
                )

            places.each_part(self.columns, across, panel)
            start, end = self.columns
            edge = b.add(start, b.mul(places.divided(b.sub(end, start), across), across))
            rest = Range(b.select(is_direct, edge, start), end)
            is_left = b.all_of(is_last, b.less(*rest))
            places.either(is_left, lambda: totals.write(self.writes, rows, rest, top))

        def band(depth: Range, rows: Range) -> None:
            left.prepare(rows, depth)
            places.each_part(rows, height, partial(strip, depth))

        def one_block(depth: Range) -> None:
            right.pack(self.columns, depth)
            places.each_part(self.rows, limits.band, partial(band, depth))

        places.each_part(whole, block, one_block, brief=False)

    def _vectors(self, panel: Range) -> list[Value]:
        """The column at which each of the panel's values begins."""
        return [
            self.b.add(panel.start, n) for n in range(0, self.layout.registers.columns, self.layout.width)
        ]

    def _in_place(self, pair: Pair, whole: Range, block: Expr) -> None:
        """Multiplies without packing.

        Each panel of the right operand is read from memory once, and used for all rows while it is cached.
        """
        b, places, layout, right = self.b, self.places, self.layout, pair.right
        left, (height, across, _) = self._left(pair), layout.registers

        def strips(depth: Range, sides: Sequence[Place]) -> None:
            def strip(rows: Range) -> None:
                rights = [right.reader(places, side) for side in sides]
                sums = self._sum(pair, right.depth, depth, left.strip(rows.start), rights)
                row, columns = b.sub(rows.start, self.rows.start), [side.number for side in sides]
                slots = self.totals.slots(pair.product, row, columns)
                self.totals.keep(slots, self.totals.added(slots, sums, b.less(whole.start, depth.start)))

            places.each_part(self.rows, height, strip)

        def panel_across(depth: Range, columns: Range) -> None:
            def vectors(is_whole: bool) -> None:
                starts = self._vectors(columns)
                strips(depth, [places.lanes(right.side, n, layout.width, is_whole=is_whole) for n in starts])

            places.by_edge(right.side, columns.start, across, vectors)

        def panel_along(depth: Range, apart: Value, first: Value) -> None:
            """Picks a panel's columns far apart, so each runs on into one of the next panel, as prefetchers expect."""
            strips(depth, [places.point(right.side, b.add(first, b.mul(apart, n))) for n in range(across)])

        def one_block(depth: Range) -> None:
            left.prepare(self.rows, depth)
            if layout.form is Form.ACROSS:
                places.each_part(self.columns, across, partial(panel_across, depth))
                return
            first, panels = self.columns.start, places.parts(self.columns, across)
            places.each(Range(first, b.add(first, panels)), partial(panel_along, depth, panels))

        places.each_part(whole, block, one_block, brief=False)

    def _sum(
        self, pair: Pair, line: Line, depth: Range, lefts: Sequence[Reader], rights: Sequence[Reader]
    ) -> list[Value]:
        """The microkernel's loop.

        For each of the left readers in turn, it gives the sum with each of the right ones.
        """
        b, layout, dtype = self.b, self.layout, pair.left.dtype
        is_along = layout.form is Form.ALONG

        def multiply(at: Place, *totals: Value) -> list[Value]:
            held, so_far = [read(at) for read in rights], iter(totals)
            return [
                b.apply(Opcode.FMA, x, y, next(so_far))
                if dtype.is_float
                else b.add(b.mul(x, y), next(so_far))
                for x in (read(at) for read in lefts)
                for y in held
            ]

        copies = layout.costs.copies(layout.form)
        zeros = [b.const(0, Type(dtype, (layout.width,))) for _ in itertools.product(lefts, rights)]
        sums = self.places.sweep(line, depth, layout.width if is_along else 1, zeros, multiply, copies=copies)
        sums = [b.cast(each, pair.product.dtype) for each in sums]
        return [b.reduce(each, Combine.ADD, 0) if is_along else each for each in sums]
