"""The GPU's schedules for sums that share their indices: by rows or by columns, and split if they are long."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from ....ir import expr
from ....ir.analysis.dependence import describe
from ....ir.analysis.implication import Premises
from ....ir.analysis.polynomial import Host, Polynomial
from ....ir.analysis.structure import largest_tile, mask_of
from ....ir.expr import Expr
from ....ir.formulas import Formula, Index, Load, Reduce, Term, Write
from ....ir.opcodes import LOOPS, Opcode
from ....ir.plans import ALIGNMENT
from ...shared import dealing_costs, map_costs
from ...shared.context import Context, Declined, Draft
from ...shared.facts import Fact
from ...shared.map_costs import Tiling
from ..reindexing import Rewriting, flattened, require_range, row_major, volume
from .layouts import (
    by_stride,
    crosses,
    gathers_rows,
    heaviest,
    in_offset_or_row,
    loads_among,
    made_dense,
    streams,
    stride,
    vector_of,
)
from .parts import in_parts
from .sweeps import Sweep, first_of, sums_in

_WIDEST_HELD = 2**15
Scheduled = tuple[list[Draft], list[Formula]]
"""Steps, and the formulas that are left to run after them."""
_Fold = Callable[[Sequence[Formula]], list[Formula]]


def schedule_sums(
    draft: Draft,
    formulas: Sequence[Formula],
    kept: Sequence[Index],
    summed: Sequence[Index],
    *,
    may_decline: bool,
) -> Scheduled:
    """Schedules the formulas together.

    Every sum must be over `summed`, and each box must be `kept`, with or without `summed`.
    """
    return _Sums(draft, formulas, kept, summed, may_decline).schedule()


class _Sums:
    def __init__(
        self,
        draft: Draft,
        formulas: Sequence[Formula],
        kept: Sequence[Index],
        summed: Sequence[Index],
        may_decline: bool,
    ) -> None:
        self.draft, self.context, self.may_decline = draft, draft.context, may_decline
        self.formulas, self.is_summed = list(formulas), set(summed)
        heavy = heaviest(formulas, [*kept, *summed], in_offset_or_row)
        lead = next((each for each in heavy if isinstance(each, Load)), heavy[0])
        self.order, self.vector = by_stride([*kept, *summed], lead.offset), vector_of(heavy)
        self.is_contiguous = all(streams(each, self.order[-1]) for each in heavy)
        self.by_rows = self.order[-1] in summed or not stride(lead.offset, self.order[-1])
        if may_decline and any(crosses(each, self.order[-1], self.order[:-1]) for each in heavy):
            raise Declined("it sums operands that lie different ways")
        if may_decline and gathers_rows(lead):
            raise Declined("it sums gathered rows, for which no schedule is known to be faster")
        self.loads = loads_among(heavy)
        self.loaded_bytes = max(1, sum(each.dtype.bytes for each in heavy if isinstance(each, Load)))
        self.span = formulas[0].writes[0].span

    @property
    def kept(self) -> tuple[Index, ...]:
        return tuple(index for index in self.order if index not in self.is_summed)

    @property
    def summed(self) -> tuple[Index, ...]:
        return tuple(index for index in self.order if index in self.is_summed)

    @property
    def sums(self) -> list[Reduce]:
        return sums_in(term for formula in self.formulas for term in formula.terms)

    def schedule(self) -> Scheduled:
        require_range(self.context, volume(self.order))
        self._join_dense_indices()
        return self._rows() if self.by_rows else self._columns()

    def _join_dense_indices(self) -> None:
        for outer, inner in pairwise(self.order):
            if (outer in self.is_summed) != (inner in self.is_summed):
                continue
            # Merging kept rows gains nothing, since a tile takes them as one range anyway.
            if (inner in self.is_summed or not self.by_rows) and (
                dense := made_dense(self.context, self.formulas, [outer, inner])
            ):
                self.formulas, joined = flattened(dense, [outer, inner])
                self.order = [joined if index == inner else index for index in self.order if index != outer]
                self.is_summed |= {joined} if inner in self.is_summed else set()
                self._join_dense_indices()
                return

    def _whole(self, sweep: Sweep, how: str) -> Scheduled:
        self.context.remark(
            self.span, f"{how}, in tiles of {sweep.tiling.kept} results by {sweep.tiling.span} addends"
        )
        return [sweep.step(self.draft, self.formulas)], []

    def _deepened(self, tiling: Tiling, vector: int) -> Tiling:
        lanes = tiling.kept * tiling.span // vector
        in_flight = lanes * (ALIGNMENT if vector > 1 else dealing_costs.BYTES_OF_A_LANE) * self.loads
        return tiling._replace(chunks=tiling.chunks * dealing_costs.depth_of(self.draft, in_flight))

    def _rows(self) -> Scheduled:
        context, kept, (*outer, row) = self.context, self.kept, self.summed
        if len(outer) == 1 and kept and (planes := self._planes(outer[0], kept[-1], row)):
            return planes
        is_round = self.is_contiguous and context.assume(
            Fact.DIVISIBLE, expr.divides(self.vector, row.extent)
        )
        vector = self.vector if is_round else 1
        waiting = [each for each in self.formulas if row in each.box and sums_in(each.terms)]
        is_read_again = not outer and (bool(waiting) or first_of(self.sums) != self.sums)
        tiling, is_held = row_class(context, volume([*kept, *outer]), row.extent, vector, is_read_again) or (
            None,
            False,
        )
        chosen = tiling or map_costs.long_rows(vector, is_read_again=is_read_again and not context.is_thrifty)
        chosen = chosen if tiling else self._deepened(chosen, vector)
        sweep = Sweep((), kept, tuple(outer), (row,), chosen if kept else chosen._replace(kept=1))
        sweep = replace(sweep, has_vectors=is_round, is_contiguous=self.is_contiguous)
        if is_held and not outer:
            if self.may_decline and _is_written_so(self.draft, sweep):
                raise Declined("its own tiles are the best for it")
            return self._whole(replace(sweep, is_whole=True), "rows are read once")
        if outer or not tiling:
            if self._only_adds_sums():
                return self._by_atomics(sweep)
            if context.has_host and context.pays(
                map_costs.worth_splitting_rows(sweep.programs, sweep.trips, is_read_again=is_read_again)
            ):
                return self._in_pieces(sweep)
        return self._whole(sweep, "rows are swept")

    def _planes(self, plane: Index, kept: Index, row: Index) -> Scheduled | None:
        """Sums short rows that lie side by side, such as a channel's pixels, by first adding planes as columns."""
        context, order = self.context, [plane, kept, row]
        if not context.has_host or not self.is_contiguous or self.order[-3:] != order:
            return None
        pays = map_costs.sums_planes_as_columns(plane.extent, row.extent, volume(self.order))
        if context.is_thrifty:  # A package has no room for both ways to finish such a sum.
            pays = expr.all_of(pays, map_costs.has_many_totals(volume(self.kept)))
        if not context.pays(pays) or not (dense := made_dense(context, self.formulas, order)):
            return None
        self.formulas = dense
        return self._folded([kept, row])

    def _columns(self) -> Scheduled:
        context, (*batch, column), rows = self.context, self.kept, volume(self.summed)
        short = Sweep((), self.kept, (), self.summed, map_costs.whole_columns(self.vector), by_rows=False)
        if context.assume(Fact.INCIDENTAL, map_costs.has_short_columns(short.programs, rows)):
            return self._whole(replace(short, has_vectors=not batch), "columns are swept")
        sweep = replace(
            short, batch=tuple(batch), kept=(column,), tiling=self._of_columns(map_costs.many_columns)
        )
        few = replace(sweep, tiling=self._of_columns(map_costs.few_columns))
        if not context.has_host and not self._only_adds_sums():
            # Beside a product, this sum takes too little of the time to be worth a second variant.
            has_enough = self.may_decline and context.pays(map_costs.has_enough_columns(sweep.programs))
            return self._whole(sweep if has_enough else few, "columns are swept")
        if context.assume(Fact.INCIDENTAL, map_costs.has_enough_columns(sweep.programs)):
            is_narrow = bool(batch) and context.assume(Fact.INCIDENTAL, map_costs.is_narrow(column.extent))
            return self._whole(few if is_narrow else sweep, "columns are swept")
        if context.has_host and not context.pays(map_costs.worth_splitting_columns(rows, volume(self.order))):
            return self._whole(few, "columns are swept")
        is_foldable = self.is_contiguous and self.summed == (self.order[-2],)
        if is_foldable and (dense := made_dense(context, self.formulas, self.order[-2:])):
            self.formulas = dense
            return self._folded([column])
        return self._split_columns(sweep, list)

    def _of_columns(self, tiling_for: Callable[[int], Tiling]) -> Tiling:
        tiling = tiling_for(self.vector)
        if self.context.has_host or not self._has_whole_vectors():
            return tiling
        return dealing_costs.pipelined(tiling, self.loaded_bytes)

    def _has_whole_vectors(self) -> bool:
        """Whether this variant is for rows of whole vectors.

        It adds no fact to the guard, since either tiling is correct.
        """
        with self.context.facts.on_trial():
            return self.is_contiguous and self.context.assume(
                Fact.DIVISIBLE, expr.divides(self.vector, self.order[-1].extent)
            )

    def _folded(self, columns: Sequence[Index]) -> Scheduled:
        """Takes several dense rows as one, so that rows of any length fill a tile's lanes and move as vectors."""
        row, length = self.order[-1 - len(columns)], volume(columns)
        count = map_costs.rows_to_fold(row.extent, length, self.vector)
        require_range(self.context, pitch := expr.mul(count, length))
        high, low = Index(f"{row.name}/", expr.cdiv(row.extent, count)), Index(f"{row.name}%", count)
        batch = tuple(index for index in self.kept if index not in columns)
        tiling, end = self._of_columns(map_costs.many_columns), expr.mul(row.extent, length)
        sweep = Sweep(batch, (low, *columns), (), (high,), tiling, by_rows=False, end=end)
        rows = Polynomial.of(high) * Polynomial.of(Host(pitch)) + row_major([low, *columns])
        offsets = {
            a.offset: a.offset.without([row, *columns]) + rows * a.offset.coefficient(columns[-1])
            for a in heaviest(self.formulas, [row, *columns])
        }

        def by_high(term: Term) -> Term:
            return Reduce(term.dtype, term.kind, (high,), term.body) if type(term) is Reduce else term

        folding = Rewriting({row: row_major([high, low])}, by_high, offsets)
        return self._split_columns(sweep, folding.formulas)

    def _split_columns(self, sweep: Sweep, fold: _Fold) -> Scheduled:
        row = volume(index for index in sweep.kept if index in self.is_summed)
        is_spread = map_costs.spreads_atomics(row)
        if not self.context.has_host or (
            self._only_adds_sums()
            and self._has_many_totals()
            and self.context.assume(Fact.INCIDENTAL, is_spread)
        ):
            return self._by_atomics(sweep, fold)
        return self._in_pieces(sweep, fold)

    def _has_many_totals(self) -> bool:
        return self.context.assume(Fact.PROFIT, map_costs.has_many_totals(volume(self.kept)))

    def _piece(self, sweep: Sweep, *, by_atomics: bool) -> Index:
        if not self.context.has_host:
            return Index("piece", dealing_costs.pieces_of_sum(sweep.programs, sweep.trips))
        count = map_costs.pieces_of_sum(
            sweep.programs, sweep.trips, by_rows=sweep.by_rows, by_atomics=by_atomics
        )
        return Index("piece", count)

    def _only_adds_sums(self) -> bool:
        """Whether the kernel only adds its sums to memory atomically, so that each piece can add its own."""
        maps = [each for each in self.formulas if len(each.box) > len(self.kept)]
        results = [write for each in self.formulas if each not in maps for write in each.writes]
        is_additive = all(map(_only_adds_a_sum, results)) and not any(sums_in(each.terms) for each in maps)
        return is_additive and not self.context.options.deterministic

    def _by_atomics(self, sweep: Sweep, fold: _Fold = list) -> Scheduled:
        self.formulas = fold(self.formulas)
        return self._whole(
            replace(sweep, piece=self._piece(sweep, by_atomics=True)), "pieces each add their own sums"
        )

    def _in_pieces(self, sweep: Sweep, fold: _Fold = list) -> Scheduled:
        """Splits the sums: one step leaves partial sums in scratch memory, and the next adds them in a fixed order."""
        kept, piece = self.kept, self._piece(sweep, by_atomics=False)
        within = (*(index for index in sweep.kept if index not in kept), piece)
        parts = in_parts(self.context, self.formulas, kept, within, parts_last=True)
        first = replace(sweep, piece=piece).step(self.draft, fold([*parts.free, parts.saving]))
        if sweep.by_rows:
            tiling = map_costs.ROW_TOTALS
        else:
            tiling = map_costs.MANY_TOTALS if self._has_many_totals() else map_costs.FEW_TOTALS
        second = Sweep((), kept, (), (parts.part,), tiling, has_vectors=False).step(self.draft, parts.adding)
        self.context.remark(
            self.span, "its sums are shared among programs, and a further step adds their parts"
        )
        return [first, second], parts.left


def _only_adds_a_sum(write: Write) -> bool:
    value = write.value
    return type(value) is Reduce and value.kind == write.combine and not sums_in([value.body])


def row_class(
    context: Context, rows: Expr, length: Expr, vector: int, is_read_again: bool
) -> tuple[Tiling, bool] | None:
    """The tiling for the row's class of length, and whether one tile holds a whole row.

    A bound on the length that the kernel's own block sets counts as one more class.
    """
    known = Premises(context.facts.intervals, context.facts.guard)
    spans = (1 << power for power in range(_WIDEST_HELD.bit_length()))
    highest = context.facts.intervals.of(length)[1]
    bound = next((span for span in spans if highest <= span or known.imply(expr.at_most(length, span))), None)
    classes = map_costs.row_classes(vector, is_read_again=is_read_again, is_thrifty=context.is_thrifty)
    if not context.has_host:
        classes = dealing_costs.row_classes(vector, is_read_again=is_read_again) if rows != 1 else []
        bound = bound if bound and bound <= dealing_costs.LONGEST_HELD else None
    if bound and (context.is_thrifty or isinstance(length, int)):
        classes = []
    for each in classes:
        if (bound is None or each.longest < bound) and context.assume(Fact.PROFIT, each.takes(rows, length)):
            return each.tiling, each.longest <= each.tiling.span
    return (map_costs.holding_rows(bound, vector), True) if bound else None


def _is_written_so(draft: Draft, sweep: Sweep) -> bool:
    """Whether the kernel already gives each program one whole row.

    Its loads' fills then save the selects that a sweep needs.
    """
    indices, tiling = draft.indices, sweep.tiling
    if tiling.kept > 1 or largest_tile(indices.ops) != tiling.span or indices.having(*LOOPS, Opcode.ATOMIC):
        return False
    rows = [access for op in indices.accesses if (access := describe(indices, op)).lanes]
    is_plain = all(
        a.offset and [a.offset.coefficient(lane).constant for lane in a.lanes] == [1] for a in rows
    )
    # `peel_edges` vectorises rows of odd length, but only under a plain mask.
    masks = [mask_of(access.op) for access in rows]
    is_plain &= sweep.has_vectors or all(mask and mask.made_by(Opcode.LT) for mask in masks)
    return is_plain and not draft.context.options.eager
