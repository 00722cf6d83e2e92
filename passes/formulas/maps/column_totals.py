"""Sums the columns of a matrix in the same pass that holds its rows, as the backward pass of a layer norm needs.

A few persistent programs share out the rows. Each adds its rows to totals in registers, and leaves those in scratch
memory, where a later step adds them in a fixed order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ....ir import expr
from ....ir.formulas import Formula, Index, Reduce, Term, Write, walk
from ....ir.nodes import Value
from ....ir.opcodes import Combine, Opcode
from ...shared import map_costs
from ...shared.context import Declined, Draft
from ...shared.facts import Fact
from ..reindexing import require_range, row_major, volume
from .layouts import heaviest, streams, vector_of
from .parts import scratch_buffer, whole_load
from .scopes import Scope, neutral
from .sums import row_class
from .sweeps import Sweep, Sweeping


def rows_with_column_totals(
    draft: Draft, formulas: Sequence[Formula], totals: Sequence[Reduce], rows: Sequence[Index], column: Index
) -> tuple[Draft, Mapping[Term, Term]]:
    """The step, and for each total the sum of its parts. All other sums must be over a row. Raises Declined."""
    context, spans = draft.context, formulas[0].spans
    probe = Formula(
        (*rows, column), tuple(formulas[0].writes[0]._replace(value=each.body) for each in totals)
    )
    heavy = heaviest([*formulas, probe], [*rows, column])
    if not context.has_host or not all(streams(each, column) for each in heavy):
        raise Declined("its rows are not contiguous")
    require_range(context, volume([*rows, column]))
    is_round = context.assume(Fact.DIVISIBLE, expr.divides(vector_of(heavy), column.extent))
    found = row_class(context, volume(rows), column.extent, vector_of(heavy) if is_round else 1, True)
    if not found or not found[1] or found[0].span > map_costs.LONGEST_ROW_WITH_TOTALS:
        raise Declined("its rows are too long or too short to hold beside the totals of its columns")
    tiling = map_costs.tiling_with_totals(found[0], has_vectors=is_round)
    sweep = Sweep((), tuple(rows), (), (column,), tiling, is_whole=True, has_vectors=is_round)
    worker = Index("worker", map_costs.workers_with_totals(sweep.programs, tiling))
    offset = row_major([worker, column])
    parts = [scratch_buffer(context, "partial_sums", each.dtype, volume([worker, column])) for each in totals]
    saving = tuple(
        Write(part, offset, each.body, None, spans.get(each))
        for part, each in zip(parts, totals, strict=True)
    )
    builder = _WithTotals(draft, sweep, [*formulas, Formula((*rows, column), saving, spans)], worker)
    step = builder.step(builder.sweep_all, tiling.warps)
    context.remark(formulas[0].writes[0].span, "rows are read once, and their columns are summed on the way")
    return replace(step, aligned_from=tiling.kept * tiling.summed if is_round else None), {
        each: Reduce(each.dtype, Combine.ADD, (worker,), whole_load(part, offset))
        for each, part in zip(totals, parts, strict=True)
    }


class _WithTotals(Sweeping):
    """A sweep that also keeps column totals. Its last formula has their addends, and where their parts go."""

    def __init__(self, draft: Draft, sweep: Sweep, formulas: Sequence[Formula], worker: Index) -> None:
        super().__init__(draft, sweep, formulas)
        self.worker, self.grid = worker, (worker.extent, 1, 1)
        self.saving = self.formulas[-1].writes

    def sweep_all(self) -> None:
        b, first, step = self.b, self.program_id(0), self.host(self.worker.extent, "workers")
        addends = [Reduce(each.value.dtype, Combine.ADD, (self.kept,), each.value) for each in self.saving]
        # What all rows share, such as a norm's weights, is loaded once.
        shared = [term for each in self.formulas for term in each.terms if term.free == {self.summed}]
        columns = self.chunks(self.program(first), b.const(0))
        kept = [{term: chunk.value(term) for term in shared} for chunk in columns]

        def trip(number: Value, *so_far: Value) -> list[Value]:
            root = self.program(b.add(b.mul(number, step), first))
            held = self.chunks(root, b.const(0))
            for chunk, known in zip(held, kept, strict=True):
                chunk.known.update(known)
            self.sweep_rows(root, held, self.formulas[:-1], list(walk(each.body for each in addends)))
            shares = (self._share(root, chunk, each) for each in addends for chunk in held)
            return list(map(b.add, so_far, shares))

        trips = b.apply(Opcode.CDIV, b.sub(self.host(self.sweep.programs, "blocks"), first), step)
        zeros = [neutral(b, each, self.shape) for each in addends for _ in columns]
        totals = iter(b.for_(b.const(0), trips, zeros, trip, independent=True, stages=self.tiling.stages))
        for write in self.saving:
            for chunk in range(len(columns)):
                total = next(totals)
                at = b.arange(self.tiling.summed, chunk * self.tiling.summed)
                live = {self.summed: b.less(at, self.host(self.summed.extent))}
                row = Scope(self, {}, {self.worker: first, self.summed: at}, live)
                with b.at(write.span):
                    row.store(write, b.reduce(total, Combine.ADD, 0) if self.rank > 1 else total)

    def _share(self, root: Scope, chunk: Scope, total: Reduce) -> Value:
        """A tile's addends to a column total. Columns past the end are never stored, but rows past it must add zero."""
        return self.b.broadcast(self.b.select(root.live[self.kept], chunk.value(total.body), 0), self.shape)
