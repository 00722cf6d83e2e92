"""How a formula's accesses lie in memory: which index runs fastest, and which indices leave no gaps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import pairwise

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial, factors
from ....ir.expr import Expr
from ....ir.formulas import Formula, Index, Load, Write, indices_of, opaque_terms
from ...shared.context import Context, Declined
from ...shared.divisibility import vector_length
from ...shared.facts import Fact
from ...shared.map_costs import SHORT_STRIDE
from ..reindexing import Rewriting, from_host

Access = Load | Write


def accesses_of(formulas: Iterable[Formula]) -> list[Access]:
    """The formulas' writes, then their loads."""
    formulas = list(formulas)
    loads = dict.fromkeys(term for formula in formulas for term in formula.terms if isinstance(term, Load))
    return [*(write for formula in formulas for write in formula.writes), *loads]


def gathers_rows(access: Access) -> bool:
    """Whether it loads whole rows from positions that come from memory, as an embedding's lookup does."""
    is_indirect = isinstance(access, Load) and bool(access.indirect)
    return is_indirect and any(streams(access, index) for index in indices_of(access.offset))


def in_offset(access: Access) -> frozenset[Index]:
    return indices_of(access.offset)


def in_offset_or_row(access: Access) -> frozenset[Index]:
    """The indices in the access's offset, and those that choose a gathered row."""
    return free_in(access) if gathers_rows(access) else in_offset(access)


def heaviest(
    formulas: Iterable[Formula],
    indices: Collection[Index],
    moves_with: Callable[[Access], frozenset[Index]] = in_offset,
) -> list[Access]:
    """The accesses that move with the most of those indices, and so make most of the traffic."""
    counts = [(len(moves_with(each).intersection(indices)), each) for each in accesses_of(formulas)]
    most = max(count for count, _ in counts)
    return [each for count, each in counts if count == most]


def loads_among(accesses: Iterable[Access]) -> int:
    """The number of loads among the accesses, but at least 1."""
    return max(1, sum(isinstance(each, Load) for each in accesses))


def stride(offset: Polynomial, index: Index) -> int | None:
    """The offset's stride along the index if that is a constant, and else None."""
    is_hidden = any(index in term.free for term in opaque_terms(offset))
    return None if is_hidden else offset.coefficient(index).constant


def streams(access: Access, index: Index) -> bool:
    """Whether the access is contiguous along the index, with a mask that does not depend on that index."""
    others = [getattr(access, "mask", None), *getattr(access, "indirect", ())]
    return stride(access.offset, index) == 1 and not any(term and index in term.free for term in others)


def crosses(access: Access, index: Index, others: Iterable[Index]) -> bool:
    """Whether the access has a long stride along the index and is contiguous along another, as in a transpose."""
    is_near = abs(step) <= SHORT_STRIDE if (step := stride(access.offset, index)) is not None else False
    return not is_near and any(stride(access.offset, other) == 1 for other in others)


def vector_of(accesses: Iterable[Access]) -> int:
    return max((vector_length(each.pointer.dtype) for each in accesses), default=1)


def by_stride(indices: Iterable[Index], offset: Polynomial) -> list[Index]:
    """The indices, largest stride first.

    The sizes are unknown, so a product of more of them is assumed to be larger.
    """

    def length(index: Index) -> tuple[int, int]:
        terms = offset.coefficient(index).terms.items()
        return max(((len(factors(monomial)), abs(factor)) for monomial, factor in terms), default=(99, 0))

    return sorted(indices, key=length, reverse=True)


def free_in(access: Access) -> frozenset[Index]:
    return access.free if isinstance(access, Load) else indices_of(access.offset)


def in_memory_order(formula: Formula, heavy: Sequence[Access], *, may_decline: bool) -> list[Index]:
    """The box's indices in the memory order of a write, or else a load, whose fastest index has a known stride."""
    orders = [(by_stride(formula.box, each.offset), each.offset) for each in heavy]
    known = (order for order, offset in orders if len(order) < 2 or stride(offset, order[-1]))
    if (order := next(known, None)) is None and may_decline:
        raise Declined("no index is known to run along memory")
    return order or orders[0][0]


def made_dense(
    context: Context, formulas: Sequence[Formula], indices: Sequence[Index]
) -> list[Formula] | None:
    """The formulas with offsets that are plainly dense in those indices. None if the heaviest may have gaps."""
    conditions: list[Expr] = []
    dense: dict[Polynomial, Polynomial] = {}
    for access in heaviest(formulas, indices):
        offset = access.offset
        if any(not term.free.isdisjoint(indices) for term in opaque_terms(offset)):
            return None
        step = offset.coefficient(indices[-1])
        dense[offset] = offset.without(indices) + step * Polynomial.of(indices[-1])
        for inner, outer in pairwise(reversed(indices)):
            step, own = step * from_host(inner.extent), offset.coefficient(outer)
            dense[offset] += step * Polynomial.of(outer)
            wanted, found = step.on_host(), own.on_host()
            if wanted is None or found is None or not own:
                return None
            conditions.append(1 if step == own else expr.equal(found, wanted))
    # A package assumes whole grids, but not that a stride argument is dense, since padded rows are too common.
    rests_on_grid = (any(leaf[0] == "grid" for leaf in expr.leaves_of(c)) for c in conditions if c != 1)
    if not context.assume(Fact.RANGE if all(rests_on_grid) else Fact.INCIDENTAL, *conditions):
        return None
    return Rewriting(offsets=dense).formulas(formulas)
