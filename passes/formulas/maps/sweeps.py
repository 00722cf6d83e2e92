"""Builds a reduction step.

Its programs sweep the summed indices once, and again for each sum that depends on an earlier one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ....ir import expr
from ....ir.expr import Expr
from ....ir.formulas import Formula, Index, Reduce, Term, Write, walk
from ....ir.nodes import Value
from ....ir.opcodes import Opcode
from ...shared.context import Draft
from ...shared.map_costs import Tiling
from ..building import StepBuilder
from ..reindexing import flattened, volume
from .padding import filled_for_maxima, ignores_padding
from .scopes import Scope, Window, combined, digits, neutral


def sums_in(terms: Iterable[Term]) -> list[Reduce]:
    """The reductions other than windows, in dependency order."""
    return [term for term in walk(terms) if isinstance(term, Reduce) and not isinstance(term, Window)]


def first_of(sums: Sequence[Reduce]) -> list[Reduce]:
    """The sums that depend on none of the others."""
    holding: set[Term] = set(sums)
    for term in walk(sums):
        if not holding.isdisjoint(term.parts):
            holding.add(term)
    return [term for term in sums if term.body not in holding]


@dataclass(frozen=True)
class Sweep:
    """How a step tiles its sums. A program has a tile of the `kept` indices, at one point of the `batch`.

    Its loop takes tiles of the `summed` indices, at each point of the `outer` ones. Every sum is over `outer` and
    `summed`. Each group lists its outermost index first.
    """

    batch: tuple[Index, ...]
    kept: tuple[Index, ...]
    outer: tuple[Index, ...]
    summed: tuple[Index, ...]
    tiling: Tiling
    by_rows: bool = True
    """Whether the summed indices are the contiguous ones in memory. If not, the kept ones are."""
    has_vectors: bool = True
    """Whether the rows' length allows vector accesses."""
    is_contiguous: bool = False
    is_whole: bool = False
    """Whether one iteration is known to be enough. Then there is no loop, and each element is loaded once."""
    piece: Index | None = None
    """For a split sum, the index of a program's share of the iterations. Its sums are then partial."""
    end: Expr | None = None
    """The total number of elements, for a sum of columns whose last row may be short. That row is added separately."""

    @property
    def programs(self) -> Expr:
        return expr.mul(volume(self.batch), expr.cdiv(volume(self.kept), self.tiling.kept))

    @property
    def trips(self) -> Expr:
        return expr.mul(volume(self.outer), expr.cdiv(volume(self.summed), self.tiling.span))

    def step(self, draft: Draft, formulas: Sequence[Formula]) -> Draft:
        """Builds the step. Each formula's box must have all the summed indices, or none."""
        builder = Sweeping(draft, self, formulas)
        made, tiling = builder.step(builder.sweep_all, self.tiling.warps), self.tiling
        is_plain = tiling.kept == tiling.chunks == 1 and self.is_contiguous
        lanes = tiling.kept * tiling.summed if self.has_vectors or is_plain else None
        return replace(made, aligned_from=lanes, has_plain_rows=is_plain and not self.has_vectors)


class Sweeping(StepBuilder):
    def __init__(self, draft: Draft, sweep: Sweep, formulas: Sequence[Formula]) -> None:
        super().__init__(draft, [sweep.programs, sweep.piece.extent if sweep.piece else 1])
        self.sweep, self.tiling = sweep, sweep.tiling
        formulas = filled_for_maxima(formulas, sums_in(term for each in formulas for term in each.terms))
        formulas, self.batch = flattened(formulas, sweep.batch)
        formulas, self.kept = flattened(formulas, sweep.kept)
        formulas, self.outer = flattened(formulas, sweep.outer)
        self.formulas, self.summed = flattened(formulas, sweep.summed)
        # A single row is a 1-D tensor. With two axes, Triton might lay a gather out along either.
        self.rank = 1 + (self.tiling.kept > 1)
        self.axis = self.rank - 1 if sweep.by_rows else 0
        sizes = [self.tiling.kept] * self.rank
        sizes[self.axis] = self.tiling.summed
        self.shape = tuple(sizes)

    def sweep_all(self) -> None:
        root = self.program(self.program_id(0))
        self.sweep_rows(
            root, self.chunks(root, self.b.const(0)) if self.sweep.is_whole else None, self.formulas
        )

    def sweep_rows(
        self,
        root: Scope,
        held: Sequence[Scope] | None,
        formulas: Sequence[Formula],
        further: Sequence[Term] = (),
    ) -> None:
        """Emits passes over the rows until every sum and map is done, the sums among the `further` terms included."""
        maps = [formula for formula in formulas if self.summed in formula.box]
        sums = sums_in([*(term for formula in formulas for term in formula.terms), *further])
        while sums or maps:
            ready, free = first_of(sums), [each for each in maps if set(sums).isdisjoint(each.terms)]
            writes = [write for formula in free for write in formula.writes]
            if held:
                totals = self._visit(held, ready, writes, [None] * len(ready))
            else:
                root.hoist([*(term.body for term in ready), *(t for formula in free for t in formula.terms)])
                totals = self._loop(root, ready, writes)
            for term, lanes in zip(ready, totals, strict=True):
                with self.b.at(root.spans.get(term)):
                    total = self.b.reduce(lanes, term.kind, self.axis)
                    root.known[term] = self.b.expand_dims(total, self.axis) if total.shape else total
            if self.sweep.end is not None:
                self._add_short_row(root, ready, writes)
            sums, maps = [t for t in sums if t not in ready], [each for each in maps if each not in free]
        root.write([write for each in formulas if self.summed not in each.box for write in each.writes])

    def program(self, number: Value) -> Scope:
        b, size = self.b, self.tiling.kept
        batch, block = self._digits(number, self.batch, expr.cdiv(self.kept.extent, size))
        at = b.along(b.add(b.arange(size), b.mul(block, size)), 1 - self.axis, 2) if size > 1 else block
        positions = {self.batch: batch, self.kept: at}
        if self.sweep.piece:
            positions[self.sweep.piece] = self.program_id(1)
        spans = {term: span for formula in self.formulas for term, span in formula.spans.items()}
        return Scope(self, spans, positions, {self.kept: self._inside(self.kept, at, size)})

    def _digits(self, number: Value, high: Index, radix: Expr) -> tuple[Value, Value]:
        return (self.b.const(0), number) if high.extent == 1 else digits(self, number, radix)

    def _inside(self, index: Index, at: Value, step: int) -> Value:
        is_exact = step == 1 or (isinstance(index.extent, int) and index.extent % step == 0)
        return self.b.mask(True) if is_exact else self.b.less(at, self.host(index.extent))

    def chunks(self, root: Scope, trip: Value) -> list[Scope]:
        b, tiling = self.b, self.tiling
        outer, block = self._digits(trip, self.outer, expr.cdiv(self.summed.extent, tiling.span))
        scope, chunks = root.at({self.outer: outer}) if self.sweep.outer else root, []
        for chunk in range(tiling.chunks):
            lanes = b.add(b.arange(tiling.summed, chunk * tiling.summed), b.mul(block, tiling.span))
            at = b.along(lanes, self.axis, self.rank)
            live = (
                self._inside(self.summed, at, tiling.span)
                if self.sweep.end is None
                else b.less(at, self._whole_rows())
            )
            # A load of one row for the whole tile would get a layout of its own, and pass through shared memory.
            at = b.broadcast(at, self.shape) if self.sweep.by_rows else at
            chunks.append(scope.at({self.summed: at}, {self.summed: live}))
        return chunks

    def _whole_rows(self) -> Value:
        assert self.sweep.end is not None
        return self.host(expr.apply("/", self.sweep.end, self.kept.extent), "rows")

    def _add_short_row(self, root: Scope, sums: Sequence[Reduce], writes: Sequence[Write]) -> None:
        """Adds the short last row, in the first piece. In the loop, its mask would prevent vector accesses."""
        assert self.sweep.end is not None
        b, length = self.b, self.host(expr.apply("%", self.sweep.end, self.kept.extent), "rest")
        live = b.all_of(b.less(root.positions[self.kept], length), b.less(self.program_id(1), 1))
        row = root.at({self.summed: self._whole_rows()}, {self.summed: live})
        root.known.update(
            zip(sums, self._visit([row], sums, writes, [root.known[t] for t in sums]), strict=True)
        )

    def _loop(self, root: Scope, sums: Sequence[Reduce], writes: Sequence[Write]) -> list[Value]:
        """The sweep's loop.

        Pieces take its iterations round-robin, so that programs which run together read one stretch of memory.
        """
        b, piece = self.b, self.sweep.piece
        count = self.host(self.sweep.trips, "trips")
        first, step = (root.positions[piece], self.host(piece.extent, "pieces")) if piece else (0, 1)
        count = b.apply(Opcode.CDIV, b.sub(count, first), step)

        def trip(number: Value, *totals: Value) -> list[Value]:
            return self._visit(self.chunks(root, b.add(b.mul(number, step), first)), sums, writes, totals)

        zeros = [neutral(b, term, self.shape) for term in sums]
        return b.for_(b.const(0), count, zeros, trip, independent=True, stages=self.tiling.stages)

    def _visit(
        self,
        chunks: Sequence[Scope],
        sums: Sequence[Reduce],
        writes: Sequence[Write],
        totals: Sequence[Value | None],
    ) -> list[Value]:
        """Builds one iteration.

        All loads come before any store, since a load would have to wait for an earlier store.
        """
        b, found = self.b, []
        for term, total in zip(sums, totals, strict=True):
            needs_select = not ignores_padding(term, self.summed)
            for chunk in chunks:
                with b.at(chunk.spans.get(term)):
                    addend = chunk.value(term.body)
                    if needs_select:
                        addend = b.select(chunk.live[self.summed], addend, neutral(b, term, ()))
                    total = combined(b, term, total, addend if total else b.broadcast(addend, self.shape))
            assert total
            found.append(total)
        for chunk in chunks:
            for write in writes:
                with b.at(write.span):
                    chunk.value(write.value)
        for chunk in chunks:
            chunk.write(writes)
        return found
