"""The GPU's GEMM step, and the step that adds up the pieces of a split-K sum."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ....ir import expr
from ....ir.expr import Expr
from ....ir.formulas import Index, Load, Product, Term, Write
from ....ir.nodes import Value
from ....ir.opcodes import Opcode
from ....ir.types import Type
from ...shared.context import Draft
from ...shared.cost_model import LARGE_ACCUMULATOR
from ...shared.divisibility import vector_length
from ...shared.dot_operands import uses_plain_multipliers
from ...shared.product_costs import ADDING_TILE, PIECES_AT_ONCE, TILES_IN_A_BAND, Tiling
from ..building import StepBuilder
from .contractions import Axis, Contraction, Operand, Sum, loads_in
from .matrix_tiles import MatrixTile, Run, digits, run_of

Totals = Mapping[Term, Value]


def tile_count(work: Contraction, rows: int, columns: int) -> Expr:
    """The number of tiles for one item of the batch. Square tiles cover only half of a symmetric result."""
    down, across = work.rows.tiles(rows), work.columns.tiles(columns)
    if work.is_symmetric and rows == columns:
        return expr.apply("/", expr.mul(down, expr.add(down, 1)), 2)
    return expr.mul(down, across)


class Split(NamedTuple):
    """Split-K: each program sums one piece of the depth, and leaves that in scratch memory."""

    piece: Index
    share: Expr
    """How many iterations of the K loop a piece has."""
    partials: dict[Term, Load]
    """For each product, the load of its partial sums."""
    rows: Axis
    columns: Axis
    is_needed: Expr
    """The condition that the launch splits. If it is false there is one piece, whose programs run the epilogue too."""


class Traffic(NamedTuple):
    """How a product's tiles are loaded, stored and assigned to programs."""

    loads_by_tma: tuple[bool, bool]
    """Whether TMA loads the left operand, and the right."""
    stores_by_tma: bool = False
    turns_left: bool = False
    """Whether the left operand has the wrong layout for the tensor cores, and must be transposed in registers."""
    may_overlap: bool = False
    """Whether an element of the result can be worked out and stored twice."""
    workers: Expr = 0
    """For a persistent kernel, the most programs, which loop over the tiles. With 0, each tile has its own program."""


def _sums_steps_apart(draft: Draft) -> bool:
    """Whether each K step is summed from zero, as in `fma(dot(a, b), 1, total)`, trading speed for less error."""
    return any(
        (dot := fma.operands[0].made_by(Opcode.DOT))
        and uses_plain_multipliers(dot)
        and fma.operands[1].constant == 1
        for fma in draft.indices.having(Opcode.FMA)
    )


class Multiplying:
    def __init__(
        self, draft: Draft, work: Contraction, tiling: Tiling, traffic: Traffic, split: Split | None = None
    ) -> None:
        self.work, self.tiling, self.traffic, self.split = work, tiling, traffic, split
        self.items = (*work.batch, split.piece) if split else work.batch
        self.counts = [*(index.extent for index in self.items), tile_count(work, tiling.rows, tiling.columns)]
        self.sums_steps_apart = _sums_steps_apart(draft)
        self.is_mirrored = work.is_symmetric and tiling.rows == tiling.columns
        tiles = expr.mul(*self.counts)
        self.step = StepBuilder(
            draft, [expr.apply("min", tiles, traffic.workers) if traffic.workers else tiles]
        )
        self.b = self.step.b

    def finish(self) -> Draft:
        return self.step.step(self._program, self.tiling.warps, self.tiling.stages)

    def _program(self) -> None:
        b, step = self.b, self.step
        first = step.program_id(0)
        if not self.traffic.workers:
            self._tile(first)
            return
        workers = b.one(Opcode.NUM_PROGRAMS, axis=0)
        turns = b.apply(Opcode.CDIV, b.sub(step.host(expr.mul(*self.counts), "tiles"), first), workers)
        b.for_(
            b.const(0),
            turns,
            [],
            lambda turn: self._tile(b.add(first, b.mul(turn, workers))),
            independent=True,
        )

    def _tile(self, number: Value) -> list[Value]:
        b, work, tiling = self.b, self.work, self.tiling
        *items, number = digits(self.step, number, self.counts)
        batch = dict(zip(self.items, items, strict=True))
        down, across = self._on_diagonals(number) if self.is_mirrored else self._in_bands(number)
        rows = self._strips(self._run(work.rows, tiling.rows, down), tiling.strip or tiling.rows)
        columns = self._strips(self._run(work.columns, tiling.columns, across), tiling.columns)
        # The widest strip goes last, since only the last few instructions overlap with the next loads.
        blocks = list(itertools.product(rows, reversed(columns)))
        totals: list[dict[Term, Value]] = [{} for _ in blocks]
        for depth, sums in work.loops.items():
            found = iter(self._sum(depth, sums, batch, blocks))
            for own in totals:
                own.update({each.product: next(found) for each in sums})

        def write(first: Axis, second: Axis, writes: Sequence[Write], is_image: bool = False) -> list[Value]:
            for (row, column), own in zip(blocks, totals, strict=True):
                runs = row._replace(axis=first), column._replace(axis=second)
                with b.at(writes[0].span):
                    self._write(batch, *runs, own, writes, self._part(column, writes))
            if self.is_mirrored and not is_image:
                b.if_(b.apply(Opcode.NE, down, across), partial(write, second, first, writes, True))
            return []

        split = self.split
        whole = partial(write, work.rows, work.columns, work.formula.writes)
        if split is None:
            return whole()
        pieces = [
            Write(each.pointer, each.offset, product, None, work.formula.spans.get(product))
            for product, each in split.partials.items()
        ]
        in_part = partial(write, split.rows, split.columns, pieces)
        return b.if_(b.less(0, self.step.host(split.is_needed, "is_split")), in_part, whole)

    def _run(self, axis: Axis, size: int, number: Value) -> Run:
        """Where a tile lies along the axis.

        The last tile may move back inside, since TMA zero-fills a row four times slower than it fetches one.
        """
        b, run = self.b, run_of(self.step, axis, size, number)
        formula = self.work.formula
        pointers = [each.pointer for each in formula.writes] + [
            each.pointer for each in loads_in(*formula.terms)
        ]
        unit = max(vector_length(pointer.dtype) for pointer in pointers)
        if not self.traffic.may_overlap or self.is_mirrored or size % unit:
            return run
        last = self.step.host(expr.cdiv(expr.apply("max", expr.sub(axis.length, size), 0), unit), "last")
        start = b.mul(b.apply(Opcode.MIN, b.apply(Opcode.DIV, run.start, unit), last), unit)
        return run._replace(start=start, granule=unit, may_overlap=True)

    def _strips(self, run: Run, most: int) -> list[Run]:
        """Cuts a run into strips whose sizes are powers of two, as a tensor's must be."""
        strips: list[Run] = []
        while left := run.size - (done := sum(each.size for each in strips)):
            size = 2 ** (min(left, most).bit_length() - 1)
            strips.append(
                run._replace(
                    size=size, start=self.b.add(run.start, done), granule=math.gcd(run.granule, done)
                )
            )
        return strips

    def _in_bands(self, number: Value) -> tuple[Value, Value]:
        """Grouped ordering: tiles go in bands of rows, so that concurrent ones share operands in the L2 cache."""
        b, step = self.b, self.step
        down, across = self.work.rows.tiles(self.tiling.rows), self.work.columns.tiles(self.tiling.columns)
        band = b.mul(step.host(across, "across"), TILES_IN_A_BAND)
        top, within = (
            b.mul(b.apply(Opcode.DIV, number, band), TILES_IN_A_BAND),
            b.apply(Opcode.REM, number, band),
        )
        height = b.apply(Opcode.MIN, b.sub(step.host(down, "down"), top), TILES_IN_A_BAND)
        return b.add(top, b.apply(Opcode.REM, within, height)), b.apply(Opcode.DIV, within, height)

    def _on_diagonals(self, number: Value) -> tuple[Value, Value]:
        """Orders a symmetric result's tiles by wrapped diagonals.

        The first half of those has one tile of each mirrored pair.
        """
        b, side = self.b, self.step.host(self.work.rows.tiles(self.tiling.rows), "down")
        down = b.apply(Opcode.REM, number, side)
        return down, b.apply(Opcode.REM, b.add(down, b.apply(Opcode.DIV, number, side)), side)

    def _sum(
        self,
        depth: Axis,
        sums: Sequence[Sum],
        batch: Mapping[Index, Value],
        blocks: Sequence[tuple[Run, Run]],
    ) -> list[Value]:
        b, step, tiling, spans = self.b, self.step, self.tiling, self.work.formula.spans
        start, end = b.const(0), step.host(depth.tiles(self.work.in_a_step(tiling.depth)), "steps")
        if self.split:
            share = step.host(self.split.share, "share")
            start = b.mul(batch[self.split.piece], share)
            end = b.apply(Opcode.MIN, b.add(start, share), end)

        def multiply(number: Value, *totals: Value) -> list[Value]:
            inner = run_of(step, depth, self.work.in_a_step(tiling.depth), number)
            tiles: dict[tuple[Run, Run], MatrixTile] = {}

            def tile(operand: Operand, side: Run, place: int) -> Value:
                own = side._replace(axis=operand.side), inner._replace(axis=operand.depth)
                runs = own[place], own[1 - place]
                with b.at(spans.get(operand.term)):
                    if runs not in tiles:
                        tiles[runs] = MatrixTile(
                            step, spans, batch, runs, by_tma=self.traffic.loads_by_tma[place]
                        )
                    return tiles[runs].padded(operand.term, operand.depth.inner[0])

            factors = [
                (tile(each.left, rows, 0), tile(each.right, columns, 1)) for (rows, columns), each in parts
            ]
            following = []
            for (_, (product, _, _)), (left, right), total in zip(parts, factors, totals, strict=True):
                b.span = spans.get(product) or b.span
                # Adding zero forces the operand through registers, from which Triton feeds the tensor cores in any
                # layout.
                turned = b.add(left, 0.0) if self.traffic.turns_left else left
                first = b.const(0, total.type) if self.sums_steps_apart else total
                summed = b.one(Opcode.DOT, [turned, right, first], precision=product.precision)
                following.append(b.apply(Opcode.FMA, summed, 1.0, total) if self.sums_steps_apart else summed)
            return following

        parts = list(itertools.product(blocks, sums))
        zeros = [
            b.const(0, Type(each.product.dtype, (rows.size, columns.size))) for (rows, columns), each in parts
        ]
        if not self.traffic.workers and tiling.rows * tiling.columns >= LARGE_ACCUMULATOR:
            # If the loop might not run, ptxas often waits for each tensor-core instruction before the next.
            b.emit(Opcode.ASSUME, [b.less(start, end)])
        with b.at(spans.get(sums[0].product)):
            return b.for_(start, end, zeros, multiply)

    def _part(self, columns: Run, writes: Sequence[Write]) -> int:
        """How many columns to store at a time, since a store is staged through shared memory."""
        if self.traffic.workers:
            return self.tiling.part // max(write.pointer.dtype.bytes for write in writes)
        # For a total with no epilogue, Triton would allocate that memory before the loop has freed its own.
        is_bare = not self.items and any(isinstance(write.value, Product) for write in writes)
        return columns.size // 2 if self.traffic.stores_by_tma and is_bare else columns.size

    def _write(
        self,
        batch: Mapping[Index, Value],
        rows: Run,
        columns: Run,
        totals: Totals,
        writes: Sequence[Write],
        most: int,
    ) -> None:
        b, spans = self.b, self.work.formula.spans
        if columns.size <= max(most, 2):
            MatrixTile(self.step, spans, batch, (rows, columns), totals, self.traffic.stores_by_tma).write(
                writes
            )
            return
        half = columns.size // 2
        stacked = (
            b.transpose(b.reshape(total, (rows.size, 2, half)), (0, 2, 1)) for total in totals.values()
        )
        halves = zip(*[b.emit(Opcode.SPLIT, [each]) for each in stacked], strict=True)
        for part, own in zip(self._strips(columns, half), halves, strict=True):
            self._write(batch, rows, part, dict(zip(totals, own, strict=True)), writes, most)


def adding_step(draft: Draft, work: Contraction, split: Split) -> Draft:
    """The second step of split-K: adds the pieces in order, and runs the epilogue."""
    (height, width), piece, partials = ADDING_TILE, split.piece, split.partials
    counts = [*(index.extent for index in work.batch), work.rows.tiles(height), work.columns.tiles(width)]
    step = StepBuilder(draft, [expr.mul(*counts, split.is_needed)])
    b, spans = step.b, work.formula.spans

    def program() -> None:
        *items, down, across = digits(step, step.program_id(0), counts)
        batch = dict(zip(work.batch, items, strict=True))
        runs = run_of(step, work.rows, height, down), run_of(step, work.columns, width, across)
        in_scratch = runs[0]._replace(axis=split.rows), runs[1]._replace(axis=split.columns)

        def add_some(turn: Value, *totals: Value) -> Sequence[Value]:
            for offset in range(PIECES_AT_ONCE):
                number = b.add(b.mul(turn, PIECES_AT_ONCE), offset)
                part = MatrixTile(step, spans, batch | {piece: number}, in_scratch)
                part.live[piece] = b.less(number, step.host(piece.extent, "pieces"))
                totals = part.with_pieces(totals, partials)
            return totals

        zeros = [b.const(0, Type(product.dtype, ADDING_TILE)) for product in partials]
        turns = b.apply(Opcode.CDIV, step.host(piece.extent, "pieces"), PIECES_AT_ONCE)
        totals = b.for_(b.const(0), turns, zeros, add_some)
        MatrixTile(step, spans, batch, runs, dict(zip(partials, totals, strict=True))).write(
            work.formula.writes
        )

    return step.step(program, num_warps=4)
