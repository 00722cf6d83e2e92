"""One pass over a nest of summed indices. It adds up their sums, and makes the writes that depend on none of those."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from .....ir.formulas import Index, Reduce, Write
from .....ir.nodes import Value
from .....ir.opcodes import Combine, Opcode
from ....shared import cpu_map_costs as costs
from ...maps.scopes import combined, neutral
from ..steps import processor_of
from .loops import Ending, Vectors, terms_of
from .scopes import NativeScope
from .stashing import Stash, ops_along

Nest = tuple[Index, ...]
"""The indices of some sums, or those that a formula has beyond its sums' results. Outermost first."""
Stores = list[tuple[NativeScope, Write, Value]]


@dataclass(frozen=True)
class NestPass:
    sums: Sequence[Reduce]
    writes: Sequence[Write]
    endings: Mapping[Index, Ending]
    stash: Stash | None
    range_of: Callable[[NativeScope, Index], tuple[Value, Value]]
    store: Callable[[Stores], object]
    fetch_ahead: Callable[[NativeScope], object]
    is_brief: bool
    """Whether the nest's scalar loop is known to be short."""

    def totals(self, scope: NativeScope, nest: Nest, held: dict[Index, NativeScope]) -> list[Value]:
        """A vector of partial totals for each sum.

        `held` caches a row that is a single vector, so later passes need not reload it.
        """
        index, *inner = nest
        scope.hoist([*(term.body for term in self.sums), *terms_of(self.writes)])
        if index in self.endings:
            return self._along(scope, index, held)

        def trip(at: Value, *totals: Value) -> list[Value]:
            own = scope.within({index: at})
            return (
                self._both(own, totals, self.totals(own, tuple(inner), {}))
                if inner
                else self._visit(own, totals)
            )

        return self._in_blocks(scope, *self.range_of(scope, index), trip)

    def _in_blocks(
        self, scope: NativeScope, start: Value, end: Value, trip: Callable[..., list[Value]]
    ) -> list[Value]:
        """Sums in blocks, each from zero, which keeps the rounding error of a long sum low."""
        b, zeros, size = scope.b, self._zeros(scope), costs.ADDENDS_IN_A_BLOCK
        if self.is_brief or not any(term.kind is Combine.ADD and term.dtype.is_float for term in self.sums):
            return b.for_(start, end, zeros, trip, brief=True)

        def block(number: Value, *totals: Value) -> list[Value]:
            first = b.add(start, b.mul(number, size))
            last = b.apply(Opcode.MIN, b.add(first, size), end)
            return self._both(scope, totals, b.for_(first, last, zeros, trip, brief=True))

        return b.for_(b.const(0), b.apply(Opcode.CDIV, b.sub(end, start), size), zeros, block, brief=True)

    def _along(self, scope: NativeScope, index: Index, held: dict[Index, NativeScope]) -> list[Value]:
        vectors, zeros = (
            Vectors(scope, index, *self.range_of(scope, index), self.endings[index]),
            self._zeros(scope),
        )
        last, spare = vectors.last(), 0
        if vectors.ending is Ending.ONLY_ONE:
            last = held.setdefault(index, last)
            last.known.update(scope.known)
        else:
            ops = ops_along([index], *(term.body for term in self.sums), *terms_of(self.writes))
            spare = costs.accumulators(len(self.sums), ops) - 1
        # The last vector loads first, since the one that it overlaps may store in place.
        found, stores = self._worked_out(last, [None] * len(self.sums))
        found = [scope.b.select(vectors.fresh_in(last), *pair) for pair in zip(found, zeros, strict=True)]
        each = vectors.loop(self._visit, [found, *[zeros] * spare])
        self.store(stores)
        return list(reduce(lambda ours, theirs: self._both(scope, ours, theirs), each))

    def _visit(self, scope: NativeScope, totals: Sequence[Value]) -> list[Value]:
        self.fetch_ahead(scope)
        found, stores = self._worked_out(scope, totals)
        self.store(stores)
        return found

    def _worked_out(self, scope: NativeScope, totals: Sequence[Value | None]) -> tuple[list[Value], Stores]:
        stash, stores = self.stash, []
        if stash and stash.owner in self.sums:
            stores.append((scope, stash.write, scope.value(stash.term)))
        elif stash and stash.write in self.writes:
            with scope.b.at(scope.spans.get(stash.term)):
                scope.known[stash.term] = scope.value(stash.load)
        stores += [(scope, write, scope.value(write.value)) for write in self.writes]
        return [scope.added(*pair) for pair in zip(self.sums, totals, strict=True)], stores

    def _zeros(self, scope: NativeScope) -> list[Value]:
        return [neutral(scope.b, term, (processor_of(scope.step.context).lanes,)) for term in self.sums]

    def _both(self, scope: NativeScope, ours: Sequence[Value], theirs: Sequence[Value]) -> list[Value]:
        totals = []
        for term, total, addend in zip(self.sums, ours, theirs, strict=True):
            with scope.b.at(scope.spans.get(term)):
                totals.append(combined(scope.b, term, total, addend))
        return totals
