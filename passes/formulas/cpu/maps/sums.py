"""A CPU's schedules for sums that share their results' indices: by rows or by columns, and in pieces if long."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .....ir import expr, scalars
from .....ir.analysis.polynomial import Polynomial
from .....ir.dtypes import DType
from .....ir.formulas import Apply, Const, Formula, Index, Load, Position, Reduce, Write, credit
from .....ir.opcodes import Opcode
from ....shared import cpu_map_costs as costs
from ....shared.context import Draft
from ....shared.facts import Fact
from ...maps.layouts import Access, by_stride, crosses, gathers_rows, heaviest, in_offset_or_row, stride
from ...maps.parts import Parts, in_parts
from ...maps.sweeps import first_of, sums_in
from ...reindexing import flattened, require_range, volume
from ..views import Views
from .loops import Cut, Ending, are_apart, cut, ending_of, is_short, may_repeat
from .merging import merged
from .nests import Nest
from .points import with_full_vectors
from .stashing import Stash, stash_for
from .sweeps import Sweep

Scheduled = tuple[list[Draft], list[Formula]]
"""Steps, and the formulas that are left to run after them."""


def nests_of(formulas: Sequence[Formula], kept: frozenset[Index]) -> list[frozenset[Index]]:
    summed = (frozenset(term.over) for each in formulas for term in sums_in(each.terms))
    return [each for each in dict.fromkeys([*summed, *(frozenset(f.box) - kept for f in formulas)]) if each]


def order_of(formulas: Sequence[Formula], kept: frozenset[Index], nest: frozenset[Index]) -> list[Index]:
    """The indices in the order in which the nest's heaviest load lies in memory."""
    indices = sorted(kept | nest, key=repr)
    heavy = heaviest(formulas, nest, in_offset_or_row)

    def suits_the_others(access: Access) -> bool:
        """Whether vectors along its fastest index would gather from none of them."""
        *slower, fastest = by_stride(indices, access.offset)
        return not any(stride(each.offset, fastest) != 0 and crosses(each, fastest, slower) for each in heavy)

    lead = max(
        heavy,
        key=lambda each: (len(in_offset_or_row(each) & kept), isinstance(each, Load), suits_the_others(each)),
    )
    return (
        by_stride(indices, lead.offset)
        if gathers_rows(lead) or any(map(lead.offset.coefficient, nest))
        else [*sorted(kept, key=repr), *sorted(nest, key=repr)]
    )


def schedule_sums(
    draft: Draft, formulas: Sequence[Formula], kept: frozenset[Index], views: Views
) -> Scheduled:
    """Schedules the formulas together. Every sum must depend on exactly the `kept` indices, which every box has.

    No two nests may share an index.
    """
    return _Sums(draft, formulas, kept, views).schedule()


class _Sums:
    def __init__(
        self, draft: Draft, formulas: Sequence[Formula], kept: frozenset[Index], views: Views
    ) -> None:
        self.draft, self.context, self.views = draft, draft.context, views
        self.formulas, self.kept = list(formulas), kept
        self.span = formulas[0].writes[0].span
        self.orders = [order_of(formulas, kept, nest) for nest in nests_of(formulas, kept)]
        for order in self.orders:
            require_range(self.context, volume(index for index in order if index in kept))
            require_range(self.context, volume(index for index in order if index not in kept))

    @property
    def sums(self) -> list[Reduce]:
        return sums_in(term for formula in self.formulas for term in formula.terms)

    @property
    def maps(self) -> list[Formula]:
        return [each for each in self.formulas if not self.kept.issuperset(each.box)]

    @property
    def is_read_again(self) -> bool:
        return first_of(self.sums) != self.sums or any(sums_in(each.terms) for each in self.maps)

    def schedule(self) -> Scheduled:
        for place, order in enumerate(self.orders):
            self.formulas, self.orders[place] = merged(
                self.context, self.formulas, order, set(order) - self.kept
            )
        order = self.orders[0]
        # Vectorise the fastest index that is long enough for a vector.
        lanes = next((index for index in order[:0:-1] if not self._is_short(index)), order[0])
        if lanes in self.kept:
            return self._columns([*(i for i in order if i in self.kept and i != lanes), lanes])
        return self._rows([index for index in order if index in self.kept], lanes)

    def _is_short(self, index: Index) -> bool:
        ops = [term.code for each in self.formulas for term in each.terms if isinstance(term, Apply)]
        limit = (
            costs.FEWEST_COLUMNS
            if index in self.kept
            else costs.shortest_row(ops, is_written=bool(self.maps))
        )
        return is_short(self.context, index.extent, limit, is_common=index == self.orders[0][-1])

    def _nest(self, order: Sequence[Index], last: Index | None) -> Nest:
        """Flattens the summed indices into one loop, except for `last`, which is vectorised."""
        outer = [index for index in order if index not in self.kept and index != last]
        if not outer:
            return (last,) if last else ()
        self.formulas, flat = flattened(self.formulas, outer)
        return (flat, last) if last else (flat,)

    def _stash(self, kept: Sequence[Index]) -> Stash | None:
        stash = stash_for(self.maps, kept)
        is_safe = stash and self.context.assume(
            Fact.APART, are_apart(self.context, [stash.write], self.formulas)
        )
        return stash if is_safe else None

    def _whole(self, sweep: Sweep, how: str) -> Scheduled:
        self.context.remark(self.span, how)
        return [sweep.step(self.draft, self.formulas, self.views)], []

    def _rows(self, kept: Sequence[Index], lanes: Index) -> Scheduled:
        context = self.context
        lasts = [lanes]
        for place, order in enumerate(self.orders[1:], 1):
            own = [index for index in order if index not in self.kept]
            self.formulas, self.orders[place] = with_full_vectors(
                context, self.formulas, own, has_windows=False
            )
            lasts.append(self.orders[place][-1])
        nests = tuple(self._nest(*pair) for pair in zip(self.orders, lasts, strict=True))
        endings = {last: ending_of(context, last, self.formulas) for last in lasts}
        sweep, (*planes, row) = Sweep(tuple(kept), None, endings, nests), nests[0]
        results = volume(kept)
        is_long = costs.splits_rows(
            results, volume(nests[0]), has_planes=bool(planes), is_read_again=self.is_read_again
        )
        if not planes and endings[row] is Ending.ONLY_ONE:
            return self._whole(sweep, "each row is one vector")
        if not self._may_split(nests) or not context.pays(is_long):
            return self._whole(replace(sweep, stash=self._stash(kept)), "rows are swept")
        cuts = {
            index: cut(index, costs.piece_of_planes(index.extent, row.extent, results)) for index in planes
        }
        cuts[row] = cut(
            row, costs.piece_of_row(row.extent, expr.mul(results, volume(c.piece for c in cuts.values())))
        )
        parts = self._parts(kept, cuts)
        first = replace(
            sweep, rows=(*(each.piece for each in cuts.values()), *kept), cuts=cuts, nests=nests[:1]
        )
        return self._in_pieces(first, parts, kept)

    def _columns(self, order: Sequence[Index]) -> Scheduled:
        context = self.context
        nests = tuple(self._nest(each, None) for each in self.orders)
        self.formulas, kept = merged(context, self.formulas, order, order)
        self.kept, (*batch, column) = frozenset(kept), kept
        ending = ending_of(context, column, self.formulas)
        if ending is Ending.MOVED_BACK and self.maps and not may_repeat(context, self.maps):
            ending = Ending.MASKED
        sweep, (row,) = Sweep(tuple(batch), column, {column: ending}, nests), nests[0]
        is_far = all(
            abs(stride(each.offset, row) or 0) != 1
            for each in heaviest(self.formulas, [row, column], in_offset_or_row)
        )
        if not (
            is_far
            and self._may_split(nests)
            and context.pays(costs.splits_columns(row.extent, column.extent))
        ):
            return self._whole(replace(sweep, stash=self._stash(kept)), "columns are swept")
        cuts = {row: cut(row, costs.piece_of_columns(row.extent, column.extent, volume(kept)))}
        parts, group = self._parts(kept, cuts), Index("group", expr.cdiv(row.extent, costs.STREAMS))
        running = replace(parts.saving, writes=tuple(_running(write, group) for write in parts.saving.writes))
        for write in running.writes:
            credit(running.spans, write.value, write.span)
        first = replace(sweep, rows=(*batch, cuts[row].piece), cuts=cuts, group=group, nests=nests[:1])
        return self._in_pieces(first, parts._replace(saving=running), kept)

    def _may_split(self, nests: Sequence[Nest]) -> bool:
        """Whether all that runs in the first pass is in the first nest."""
        free = [each for each in self.maps if not sums_in(each.terms)]
        first = nests[0][0]
        return all(first in term.over for term in first_of(self.sums)) and all(first in f.box for f in free)

    def _parts(self, kept: Sequence[Index], cuts: dict[Index, Cut]) -> Parts:
        return in_parts(
            self.context, self.formulas, kept, [each.piece for each in cuts.values()], parts_last=False
        )

    def _in_pieces(self, first: Sweep, parts: Parts, kept: Sequence[Index]) -> Scheduled:
        steps = [first.step(self.draft, [*parts.free, parts.saving], self.views)]
        adding, lanes = flattened(parts.adding, kept) if kept else (parts.adding, parts.part)
        second = Sweep((), lanes if kept else None, {lanes: Ending.MASKED}, ((parts.part,),))
        self.context.remark(
            self.span, "its sums are shared among programs, and a further step adds their parts"
        )
        return [*steps, second.step(self.draft, adding, self.views)], parts.left


def _running(write: Write, group: Index) -> Write:
    """The write as a running total: each later group of rows adds its sum to what the one before it stored."""
    term = write.value
    assert isinstance(term, Reduce)
    is_later = Apply(DType.BOOL, Opcode.LT, (Const(DType.I32, 0), Position(DType.I32, Polynomial.of(group))))
    so_far = Load(
        term.dtype,
        write.pointer,
        write.offset,
        is_later,
        Const(term.dtype, scalars.neutral(term.kind, term.dtype)),
    )
    return write._replace(value=Apply(term.dtype, Opcode(term.kind.value), (so_far, term)))
