"""Schedules formulas that share the indices of their sums: by rows or by columns, and in pieces if a sum is long."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from ...ir import expr
from ...ir.analysis.implication import Premises
from ...ir.analysis.polynomial import Host, Polynomial
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.formulas import TRUE, Const, Formula, Index, Load, Reduce, Term, Write
from ...ir.nodes import Value
from ...ir.plans import Scratch
from ...ir.types import pointer_to
from ..shared import map_costs
from ..shared.context import Context, Declined, Draft
from ..shared.facts import Fact
from ..shared.map_costs import Tiling
from .layouts import by_stride, heaviest, made_dense, streams, stride, vector_of
from .reindexing import Rewriting, flattened, require_range, row_major, volume
from .sweeps import Sweep, first_of, sums_in

_WIDEST_HELD = 2**15
Scheduled = tuple[list[Draft], list[Formula]]
"""Steps, and the formulas that are left to run after them."""


def schedule_sums(
    draft: Draft, formulas: Sequence[Formula], kept: Sequence[Index], summed: Sequence[Index]
) -> Scheduled:
    """Every sum is over `summed`. Each box is `kept`, with or without those."""
    return _Sums(draft, formulas, kept, summed).schedule()


class _Sums:
    def __init__(
        self, draft: Draft, formulas: Sequence[Formula], kept: Sequence[Index], summed: Sequence[Index]
    ) -> None:
        self.draft, self.context, self.formulas, self.is_summed = (
            draft,
            draft.context,
            list(formulas),
            set(summed),
        )
        heavy = heaviest(formulas, [*kept, *summed])
        lead = next((each for each in heavy if isinstance(each, Load)), heavy[0])
        self.order, self.vector = by_stride([*kept, *summed], lead.offset), vector_of(heavy)
        self.is_contiguous = all(streams(each, self.order[-1]) for each in heavy)
        self.by_rows = self.order[-1] in summed or not stride(lead.offset, self.order[-1])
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
            # Kept rows gain nothing by it, since a tile takes them as one range anyway.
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

    def _rows(self) -> Scheduled:
        context, (*outer, row) = self.context, self.summed
        if (
            len(outer) == 1
            and self.kept
            and self.order[-3:-1] == [outer[0], self.kept[-1]]
            and self.is_contiguous
        ):
            is_short = map_costs.sums_planes_as_columns(outer[0].extent, row.extent, volume(self.order))
            if context.pays(is_short) and (dense := made_dense(context, self.formulas, self.order[-3:])):
                self.formulas = dense
                return self._folded(self.order[-2:])
        has_vectors = self.is_contiguous and context.assume(
            Fact.DIVISIBLE, expr.divides(self.vector, row.extent)
        )
        passes = len(first_of(self.sums)) < len(self.sums) or any(
            row in f.box and sums_in(f.terms) for f in self.formulas
        )
        tiling, is_held = _row_tiling(
            context, row.extent, self.vector if has_vectors else 1, is_read_again=passes and not outer
        )
        tiling = tiling if self.kept else tiling._replace(kept=1)
        sweep = Sweep(
            (),
            self.kept,
            tuple(outer),
            (row,),
            tiling,
            is_whole=is_held and not outer,
            has_vectors=has_vectors,
        )
        is_long = bool(outer) or tiling.warps > map_costs.MAP_WARPS
        if (
            is_long
            and not sweep.is_whole
            and context.pays(map_costs.worth_splitting_rows(sweep.programs, sweep.trips))
        ):
            return self._by_atomics(sweep) or self._in_pieces(sweep)
        return self._whole(sweep, "rows are read once" if sweep.is_whole else "rows are swept")

    def _columns(self) -> Scheduled:
        context, (*batch, column) = self.context, self.kept
        if batch and not context.pays(expr.at_most(map_costs.NARROWEST_TILED, column.extent)):
            raise Declined("it sums a batch of narrow matrices")
        sweep = Sweep(
            tuple(batch), (column,), (), self.summed, map_costs.many_columns(self.vector), by_rows=False
        )
        if not context.options.eager and context.pays(
            map_costs.has_enough_columns(sweep.programs), Fact.SLIGHT
        ):
            return self._whole(sweep, "columns are swept")
        if not context.pays(map_costs.worth_splitting_columns(volume(self.summed), volume(self.order))):
            return self._whole(replace(sweep, tiling=map_costs.few_columns(self.vector)), "columns are swept")
        is_foldable = self.is_contiguous and self.summed == (self.order[-2],)
        if is_foldable and (dense := made_dense(context, self.formulas, self.order[-2:])):
            self.formulas = dense
            return self._folded([column])
        return self._in_pieces(sweep)

    def _folded(self, columns: Sequence[Index]) -> Scheduled:
        """Takes several dense rows as one, so that rows of any length fill a tile's lanes and move as vectors."""
        row, length = self.order[-1 - len(columns)], volume(columns)
        count = map_costs.rows_to_fold(length, self.vector)
        require_range(self.context, pitch := expr.mul(count, length))
        high, low = Index(f"{row.name}/", expr.cdiv(row.extent, count)), Index(f"{row.name}%", count)
        batch = tuple(index for index in self.kept if index not in columns)
        tiling, end = map_costs.many_columns(self.vector), expr.mul(row.extent, length)
        sweep = Sweep(batch, (low, *columns), (), (high,), tiling, by_rows=False, end=end)
        rows = Polynomial.of(high) * Polynomial.of(Host(pitch)) + row_major([low, *columns])
        offsets = {
            a.offset: a.offset.without([row, *columns]) + rows
            for a in heaviest(self.formulas, [row, *columns])
        }

        def by_high(term: Term) -> Term:
            return Reduce(term.dtype, term.kind, (high,), term.body) if type(term) is Reduce else term

        folding = Rewriting({row: row_major([high, low])}, by_high, offsets)
        return self._in_pieces(sweep, folding.formulas)

    def _piece(self, sweep: Sweep) -> Index:
        return Index("piece", map_costs.pieces_of_sum(sweep.programs, sweep.trips, by_rows=sweep.by_rows))

    def _by_atomics(self, sweep: Sweep) -> Scheduled | None:
        """If the kernel only adds its sums to memory, each piece can add its own."""
        for formula in self.formulas:
            if len(formula.box) > len(self.kept):
                if sums_in(formula.terms):
                    return None
            elif not all(map(_only_adds_a_sum, formula.writes)):
                return None
        return self._whole(replace(sweep, piece=self._piece(sweep)), "pieces of rows each add their own sums")

    def _in_pieces(
        self, sweep: Sweep, fold: Callable[[Sequence[Formula]], list[Formula]] = list
    ) -> Scheduled:
        """One step leaves the first sums' parts in scratch memory, and the next adds those in a fixed order."""
        kept, piece, ready = self.kept, self._piece(sweep), first_of(self.sums)
        within = (*(index for index in sweep.kept if index not in kept), piece)
        part = Index("part", volume(within))
        require_range(self.context, size := volume([*kept, part]))
        buffers = {term: self._scratch("partial_sums", term.dtype, size) for term in ready}
        spans = {term: span for formula in self.formulas for term, span in formula.spans.items()}
        saving = [Write(buffer, row_major([*kept, *within]), term) for term, buffer in buffers.items()]
        free = [each for each in self.formulas if len(each.box) > len(kept) and not sums_in(each.terms)]
        first = replace(sweep, piece=piece).step(
            self.draft, fold([*free, Formula(kept, tuple(saving), spans)])
        )

        totals: dict[Term, Term] = {
            term: Reduce(term.dtype, term.kind, (part,), _load(buffer, row_major([*kept, part])))
            for term, buffer in buffers.items()
        }
        rest = [each for each in self.formulas if each not in free]
        results = [
            each for each in rest if len(each.box) == len(kept) and totals.keys() >= set(sums_in(each.terms))
        ]
        later = [each for each in rest if each not in results]
        needed = [term for term in ready if any(term in each.terms for each in later)]
        stored: dict[Term, Load] = {
            t: _load(self._scratch("sums", t.dtype, volume(kept)), row_major(kept)) for t in needed
        }
        results.append(
            Formula(kept, tuple(Write(to.pointer, to.offset, term) for term, to in stored.items()))
        )
        is_many = bool(kept) and self.context.assume(
            Fact.PROFIT if len(within) > 1 else Fact.SLIGHT, map_costs.has_many_totals(volume(kept))
        )
        adding = Sweep(
            (),
            kept,
            (),
            (part,),
            map_costs.MANY_TOTALS if is_many else map_costs.FEW_TOTALS,
            has_vectors=False,
        )
        second = adding.step(
            self.draft, Rewriting(change=lambda term: totals.get(term, term)).formulas(results)
        )
        self.context.remark(
            self.span, "its sums are shared among programs, and a further step adds their parts"
        )
        left = Rewriting(change=lambda term: stored.get(term, term)).formulas(later)
        return [first, second], left

    def _scratch(self, stem: str, dtype: DType, elements: Expr) -> Value:
        self.context.scratch.append(Scratch(name := self.context.fresh_name(stem), str(dtype), elements))
        return Value(pointer_to(dtype), name=name)


def _only_adds_a_sum(write: Write) -> bool:
    value = write.value
    return type(value) is Reduce and value.kind == write.combine and not sums_in([value.body])


def _load(buffer: Value, offset: Polynomial) -> Load:
    zero = Const(buffer.dtype, 0.0 if buffer.dtype.is_float else 0)
    return Load(buffer.dtype, buffer, offset, TRUE, zero)


def _row_tiling(context: Context, length: Expr, vector: int, *, is_read_again: bool) -> tuple[Tiling, bool]:
    """And whether it holds a whole row. A bound that the kernel's own block sets is one more class, at no cost."""
    known = Premises(context.facts.intervals, context.facts.guard)
    spans = (1 << power for power in range(_WIDEST_HELD.bit_length()))
    highest = context.facts.intervals.of(length)[1]
    bound = next((span for span in spans if highest <= span or known.imply(expr.at_most(length, span))), None)
    classes = map_costs.row_classes(vector, is_read_again=is_read_again, is_thrifty=context.is_thrifty)
    if bound and (context.is_thrifty or isinstance(length, int)):
        classes = []
    for longest, tiling in classes:
        if (bound is None or longest < bound) and context.assume(Fact.PROFIT, expr.at_most(length, longest)):
            return tiling, longest <= tiling.span
    return (
        (map_costs.holding_rows(bound, vector), True)
        if bound
        else (map_costs.long_rows(vector, is_read_again=is_read_again and not context.is_thrifty), False)
    )
