"""Orders a gradient's formulas into stages, each of which a schedule can take.

A schedule sweeps one set of indices. A sum over other indices, such as each row's mean within the column sums of a
norm's weights, is worked out in an earlier stage and passed on through scratch memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from ....ir.diagnostics import Span
from ....ir.formulas import Apply, Formula, Index, Load, Product, Reduce, Term, Write, credit, walk
from ....ir.nodes import Value
from ...formulas.maps.layouts import by_stride
from ...formulas.maps.parts import scratch_buffer, whole_load
from ...formulas.reindexing import Rewriting, require_range, row_major, volume
from ...shared.context import Context, Declined
from .terms import in_order

Sum = Reduce | Product
_Sweep = tuple[frozenset[Index], frozenset[Index]]
"""The indices that a sum runs over, and those that it keeps."""


def outermost_sums(terms: Iterable[Term]) -> list[Sum]:
    found: list[Sum] = []
    pending, seen = list(terms)[::-1], set()
    while pending:
        if (term := pending.pop()) not in seen:
            seen.add(term)
            if isinstance(term, Reduce | Product):
                found.append(term)
            else:
                pending += reversed(term.parts)
    return found


def _worth_saving(root: Term, stays: Callable[[Sum], bool]) -> list[Term]:
    """The sums that must move to an earlier stage, each with what is computed from it, such as a variance's root.

    A product is saved by itself, since two uses of it would each recompute it.
    """
    # For each term, the free indices of its outermost sums. None stands for a product, or a sum that stays.
    within: dict[Term, set[frozenset[Index] | None]] = {}
    for term in walk([root]):
        if isinstance(term, Reduce | Product):
            within[term] = {term.free if isinstance(term, Reduce) and not stays(term) else None}
        else:
            within[term] = {free for part in term.parts for free in within[part]}
    found: list[Term] = []
    pending, seen = [root], set()
    while pending:
        if (term := pending.pop()) in seen or not within[term]:
            continue
        seen.add(term)
        is_made_of_them = isinstance(term, Apply) and term.dtype.is_float and within[term] == {term.free}
        if is_made_of_them or (isinstance(term, Reduce | Product) and not stays(term)):
            found.append(term)
        else:
            pending += reversed(term.parts)
    return found


def sweep_of(term: Sum) -> _Sweep:
    return frozenset(term.over), term.free


class Stages:
    def __init__(self, context: Context, forward: Sequence[Formula], spans: dict[Term, Span | None]) -> None:
        self.context, self.spans = context, spans
        self.of_outputs = {index for each in forward for index in each.box}
        """The indices of the forward kernel's outputs."""
        loads = [term for each in forward for term in each.terms if isinstance(term, Load)]
        self._tensors = [frozenset(each.box) for each in forward] + [each.free for each in loads]
        order = [index for each in forward for index in by_stride(each.box, each.writes[0].offset)]
        for each in sorted(loads, key=lambda each: -len(each.free)):
            order += by_stride(in_order(each.free), each.offset)
        self._places = {index: place for place, index in enumerate(dict.fromkeys(order))}
        self._saved: dict[Term, Load] = {}
        self._stage_of: dict[Value, int] = {}
        """For each buffer, the last stage that writes it."""
        self._formulas: list[tuple[int, Formula]] = []

    def ordered(self, indices: Iterable[Index]) -> tuple[Index, ...]:
        """The indices in memory order, largest stride first."""
        places = self._places
        return tuple(sorted(indices, key=lambda index: (places.get(index, len(places)), repr(index))))

    def rewritten(self, term: Term, rewriting: Rewriting) -> Term:
        result = rewriting.term(term)
        for old, new in rewriting.made.items():
            self.spans.setdefault(new, self.spans.get(old))
        return result

    def with_sums_saved(self, term: Term, stays: Callable[[Sum], bool] = lambda term: False) -> Term:
        rewriting = Rewriting()
        rewriting.made.update({each: self._save(each) for each in _worth_saving(term, stays)})
        return self.rewritten(term, rewriting) if rewriting.made else term

    def _save(self, term: Term) -> Load:
        if term not in self._saved:
            box, own = self.ordered(term.free), term.free.intersection(self._places)
            if not any(own <= tensor for tensor in self._tensors):  # As attention's scores would be.
                raise Declined("it would keep sums that outnumber the elements of any of its buffers")
            require_range(self.context, volume(box))
            saved = whole_load(scratch_buffer(self.context, "sums", term.dtype, volume(box)), row_major(box))
            self._saved[term] = saved
            self.add(box, [Write(saved.pointer, saved.offset, term, None, self.spans.get(term))])
        return self._saved[term]

    @property
    def saving_count(self) -> int:
        """How many stages save sums for later ones."""
        return len({self._stage_of[each.pointer] for each in self._saved.values()})

    def reads_saved(self, terms: Iterable[Term]) -> bool:
        saved = {each.pointer for each in self._saved.values()}
        return any(isinstance(term, Load) and term.pointer in saved for term in terms)

    def add(self, box: Sequence[Index], writes: Sequence[Write]) -> None:
        for write in writes:
            credit(self.spans, write.value, write.span)
        stays = _sums_that_stay(frozenset(box), outermost_sums(write.value for write in writes))
        writes = [write._replace(value=self.with_sums_saved(write.value, stays)) for write in writes]
        used = [term.pointer for term in walk(write.value for write in writes) if isinstance(term, Load)]
        stage = 1 + max(self._stage_of.get(each, -1) for each in (*used, writes[0].pointer))
        self._stage_of[writes[0].pointer] = stage
        self._formulas.append((stage, Formula(tuple(box), tuple(writes), self.spans)))

    def in_turn(self) -> list[list[Formula]]:
        """The formulas, by stage.

        One that nothing depends on joins the last stage that sweeps the same indices, to share its reads.
        """
        sweeps = [
            {sweep_of(term) for term in outermost_sums(each.terms) if isinstance(term, Reduce)}
            for _, each in self._formulas
        ]
        latest: Mapping[_Sweep, int] = {
            sweep: stage
            for (stage, _), own in sorted(
                zip(self._formulas, sweeps, strict=True), key=lambda pair: pair[0][0]
            )
            for sweep in own
        }
        saved = {each.pointer for each in self._saved.values()}
        stages: defaultdict[int, list[Formula]] = defaultdict(list)
        for (stage, formula), own in zip(self._formulas, sweeps, strict=True):
            pointer = formula.writes[0].pointer
            is_free = pointer not in saved and self._stage_of[pointer] == stage
            stages[max([stage, *(latest[sweep] for sweep in own if is_free)])].append(formula)
        return [stages[stage] for stage in sorted(stages)]


def _sums_that_stay(box: frozenset[Index], outermost: Sequence[Sum]) -> Callable[[Sum], bool]:
    """A test for the sums that one schedule can compute at the points of the box."""
    products = [term for term in outermost if isinstance(term, Product) and term.free == box]
    if products:
        sides = {side.free & box for side in products[0].parts}
        inner = set(walk(side for term in products for side in term.parts))
        kept = {term for term in products if {side.free & box for side in term.parts} == sides} - inner
        return kept.__contains__
    fitting = [
        sweep_of(term)
        for term in outermost
        if isinstance(term, Reduce) and box in (term.free, term.free.union(term.over))
    ]
    return lambda term: isinstance(term, Reduce) and sweep_of(term) in fitting[:1]
