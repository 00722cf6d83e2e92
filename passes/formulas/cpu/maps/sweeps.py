"""Builds a step as loops over single vectors: along its results, or along the sums of each result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from .....ir import expr
from .....ir.expr import Expr
from .....ir.formulas import Formula, Index, Load, Reduce, Write, walk
from .....ir.nodes import Value
from .....ir.opcodes import Opcode
from ....shared import cpu_map_costs as costs
from ....shared.context import Draft
from ...maps.layouts import accesses_of, stride
from ...maps.scopes import Window, digits
from ...maps.sweeps import first_of, sums_in
from ...reindexing import require_range, volume
from ..steps import NativeStep, processor_of
from ..views import Views
from . import caching
from .loops import Cut, Ending, Vectors, cut, range_of, terms_of, writes_of
from .nests import Nest, NestPass, Stores
from .scopes import NativeScope
from .stashing import Stash


@dataclass(frozen=True)
class Sweep:
    """A step whose programs each take some points of `rows`, and at each a stretch of `across`, vector by vector.

    At each vector it runs the `nests`, in as many passes as the dependences between its sums need. With no `across`,
    the last index of each nest is vectorised instead.
    """

    rows: tuple[Index, ...]
    across: Index | None
    endings: Mapping[Index, Ending]
    """How the loop over each vectorised index handles its tail."""
    nests: tuple[Nest, ...] = ()
    cuts: Mapping[Index, Cut] = field(default_factory=dict)
    """The summed indices that are split, so that each result covers one piece.

    The pieces' indices are among the `rows`.
    """
    group: Index | None = None
    """An index that picks the few rows of its piece that the nest covers.

    A program takes the groups in order, and goes `across` for each.
    """
    shared: Index | None = None
    """One of the `rows`, along which several results share each load of their window."""
    stash: Stash | None = None
    share: Expr | None = None
    """How many rows each program takes, if that is not left to the cost model."""

    def step(self, draft: Draft, formulas: Sequence[Formula], views: Views) -> Draft:
        builder = _Sweeping(draft, self, formulas, views)
        return builder.native(builder.program)


class _Sweeping(NativeStep):
    def __init__(self, draft: Draft, sweep: Sweep, formulas: Sequence[Formula], views: Views) -> None:
        context, processor = draft.context, processor_of(draft.context)
        self.sweep, self.formulas, self.lanes = sweep, formulas, processor.lanes
        self.spans = {term: span for formula in formulas for term, span in formula.spans.items()}
        self.terms = terms_of(writes_of(formulas))
        self.windows = [term for term in walk(self.terms) if isinstance(term, Window)]
        self.copies = costs.window_copies(processor)
        self.rows = [
            Index(f"{index.name} group", expr.cdiv(index.extent, self.copies))
            if index == sweep.shared
            else index
            for index in sweep.rows
        ]
        loops = [*sweep.nests, *(window.over for window in self.windows)]
        for indices in (self.rows, *loops):
            require_range(context, volume(indices))
        work = expr.add(*(expr.mul(*map(self._length, indices)) for indices in loops)) if loops else 1
        self.stretch, self.share = None, sweep.share or costs.share_of_program(work)
        if sweep.across:
            length = expr.mul(
                costs.share_of_program(self.lanes, work, self._woven_rows(sweep.across)), self.lanes
            )
            self.stretch = cut(sweep.across, costs.COLUMN_BLOCK if sweep.group else length)
            longest = expr.apply("min", sweep.across.extent, length)
            self.share = costs.share_of_program(work, expr.apply("max", longest, self.lanes))
        self.blocks = expr.cdiv(volume(self.rows), self.share) if self.rows else 1
        require_range(
            context, programs := expr.mul(self.blocks, self.stretch.piece.extent if self.stretch else 1)
        )
        super().__init__(draft, [programs], views)

    def _woven_rows(self, across: Index) -> Expr:
        """How many rows share cache lines, and so should be in one program."""
        offsets = [each.offset for each in accesses_of(self.formulas)]
        for row in self.rows[-1:]:
            if any(stride(each, row) == 1 and stride(each, across) not in (0, 1) for each in offsets):
                return expr.apply("min", row.extent, self.lanes)
        return 1

    def _length(self, index: Index) -> Expr:
        by = self.sweep.cuts.get(index)
        return expr.apply("min", by.size, index.extent) if by else index.extent

    def program(self) -> None:
        b, root, block = self.b, NativeScope(self, self.spans, {}, {}), self.program_id(0)
        root.hoist(self.terms)
        if self.stretch:
            stretch, block = digits(self, block, self.blocks)
            root = root.within({self.stretch.piece: stretch})
        # Build the row-invariant values here. The builder will reuse them inside the loop.
        for index, ending in self.sweep.endings.items():
            if index not in self.sweep.cuts:
                vectors = Vectors(root, index, *range_of(self, root, index, self.stretch), ending)
                vectors.fresh_in(vectors.last())
        if not self.rows:
            self._row(root)
            return

        def row(number: Value) -> list[Value]:
            positions = {}
            for index in self.rows[:0:-1]:
                number, positions[index] = digits(self, number, index.extent)
            self._row(root.within(positions | {self.rows[0]: number}))
            return []

        first = b.mul(block, share := self.host(self.share, "rows"))
        b.for_(first, b.apply(Opcode.MIN, b.add(first, share), self.host(volume(self.rows))), [], row)

    def _row(self, scope: NativeScope) -> None:
        b, across, group = self.b, self.sweep.across, self.sweep.group
        scope.hoist(self.terms)
        if across is None:
            self._store(self._results(scope))
        elif group is None:
            self._go_across(scope, across)
        else:
            start, end = self._range(scope, *self.sweep.cuts)
            groups = b.apply(Opcode.CDIV, b.sub(end, start), costs.STREAMS)
            b.for_(b.const(0), groups, [], lambda at: self._go_across(scope.within({group: at}), across))

    def _range(self, scope: NativeScope, index: Index) -> tuple[Value, Value]:
        b, group = self.b, self.sweep.group
        start, end = range_of(self, scope, index, self.sweep.cuts.get(index))
        if group is None or group not in scope.positions:
            return start, end
        start = b.add(start, b.mul(scope.positions[group], costs.STREAMS))
        return start, b.apply(Opcode.MIN, b.add(start, costs.STREAMS), end)

    def _go_across(self, scope: NativeScope, index: Index) -> list[Value]:
        vectors = Vectors(
            scope, index, *range_of(self, scope, index, self.stretch), self.sweep.endings[index]
        )
        # The last vector loads first, since the one that it overlaps may store in place.
        last = [] if vectors.ending is Ending.REPEATED else self._results(vectors.last())
        vectors.loop(lambda vector, _: self._store(self._results(vector)), [[]])
        return self._store(last)

    def _store(self, stores: Stores) -> list[Value]:
        for scope, write, value in stores:
            caching.store(scope, write, value, self._streaming(write))
        return []

    def _streaming(self, write: Write) -> Expr:
        sweep = self.sweep
        if sweep.stash and sweep.stash.write == write:
            return 0
        is_in_order = not (sweep.shared or (sweep.across and sweep.nests))
        return caching.streaming(self.context, self.formulas, write, is_in_order=is_in_order)

    def _fetch_ahead(
        self, scope: NativeScope, nest: Nest, sums: Sequence[Reduce], writes: Sequence[Write]
    ) -> None:
        """Prefetches the next group's rows in a column sum, or the next row while a later pass leaves memory idle."""
        sweep, stash = self.sweep, self.sweep.stash
        loads = [
            term
            for term in walk(self.terms)
            if isinstance(term, Load) and term.free.issubset(scope.positions)
        ]
        if sweep.group:
            caching.fetch_ahead(scope, loads, nest[0], costs.STREAMS)
            for write in writes:
                caching.fetch_unless_streamed(scope, write, nest[0], costs.STREAMS, self._streaming(write))
        elif self.rows and not sweep.across and (stash.owner in sums if stash else sums_in(terms_of(writes))):
            caching.fetch_ahead(scope, [*loads, stash.write] if stash else loads, self.rows[-1], 1)

    def _results(self, scope: NativeScope) -> Stores:
        """Runs the nests, and gives the writes that are outside them."""
        sweep = self.sweep
        if sweep.shared:
            return self._sharing_loads(scope, sweep.shared)
        maps = [each for each in self.formulas if any(nest[0] in each.box for nest in sweep.nests)]
        outside = writes_of(each for each in self.formulas if each not in maps)
        sums, held = sums_in(self.terms), dict[Index, NativeScope]()
        while sums or maps:
            ready, free = first_of(sums), [each for each in maps if set(sums).isdisjoint(each.terms)]
            for nest in sweep.nests:
                own = [term for term in ready if nest[0] in term.over]
                writes = writes_of(each for each in free if nest[0] in each.box)
                if own or writes:
                    self._run(scope, nest, own, writes, held)
            sums, maps = [t for t in sums if t not in ready], [each for each in maps if each not in free]
            scope.hoist(self.terms)
        return [(scope, write, scope.value(write.value)) for write in outside]

    def _run(
        self,
        scope: NativeScope,
        nest: Nest,
        sums: Sequence[Reduce],
        writes: Sequence[Write],
        held: dict[Index, NativeScope],
    ) -> None:
        """Runs one pass over a nest, and records the sums' values in the scope."""
        b, sweep = self.b, self.sweep
        fetch = partial(self._fetch_ahead, nest=nest, sums=sums, writes=writes)
        is_brief = sweep.group is not None or (
            isinstance(nest[0].extent, int) and nest[0].extent <= costs.ADDENDS_IN_A_BLOCK
        )
        one = NestPass(sums, writes, sweep.endings, sweep.stash, self._range, self._store, fetch, is_brief)
        for term, lanes in zip(sums, one.totals(scope, nest, held), strict=True):
            with b.at(self.spans.get(term)):
                scope.known[term] = lanes if sweep.across else b.reduce(lanes, term.kind, 0)

    def _sharing_loads(self, scope: NativeScope, shared: Index) -> Stores:
        b, (window,) = self.b, self.windows
        first = b.mul(scope.positions[self.rows[self.sweep.rows.index(shared)]], self.copies)
        # A position past the box repeats the last one, so that it needs no mask.
        highest = b.sub(self.host(shared.extent), 1)
        places = [{shared: b.apply(Opcode.MIN, b.add(first, copy), highest)} for copy in range(self.copies)]
        stores = []
        for place, total in zip(places, scope.windows(window, places), strict=True):
            copy = scope.within(place)
            copy.known[window] = total
            stores += [(copy, write, copy.value(write.value)) for write in writes_of(self.formulas)]
        return stores
