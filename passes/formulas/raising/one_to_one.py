"""Shows that no two points of a box write one element."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.expr import Expr
from ....ir.formulas import (
    Index,
)
from ...shared.context import Declined
from .bounds import ONE, ZERO, Ranges, is_host, on_host, ratio


def demand_one_to_one(ranges: Ranges, offset: Polynomial, variables: Sequence[Index]) -> list[Index]:
    """Each stride must exceed all that the lesser ones span. Gives the variables, likeliest largest stride first."""
    strides = {variable: offset.coefficient(variable) for variable in variables}
    if not is_host(offset.without(variables)) or not all(map(is_host, strides.values())):
        raise Declined("it does not write a strided view")
    strides = {
        v: ZERO - stride if max(stride.terms.values()) < 0 else stride for v, stride in strides.items()
    }

    def size(variable: Index) -> tuple[int, int]:
        return max((sum(power for _, power in m), factor) for m, factor in strides[variable].terms.items())

    def needs(order: Sequence[Index]) -> Iterator[Expr]:
        span = ZERO
        for variable in order:
            stride = strides[variable]
            if not ranges.is_never_negative(stride - span - ONE):
                # The stride of an axis of one element may be anything.
                is_excused = 0 if stride.constant else expr.equal(variable.extent, 1)
                yield expr.any_of(expr.apply("<", on_host(span), on_host(stride)), is_excused)
            span += stride * (ranges.extents[variable] - ONE)

    def is_possible(order: Sequence[Index]) -> bool:
        """Of two strides that are multiples of one another, the lesser comes first."""
        pairs = itertools.combinations(order, 2)
        return all(ratio(strides[a], strides[b]) is None for a, b in pairs)

    likely = sorted(variables, key=size, reverse=True)[::-1]
    if len(set(strides.values())) < len(strides):
        raise Declined("it writes an element more than once")
    orders = filter(is_possible, itertools.permutations(likely) if len(likely) <= 5 else [likely])
    ranges.demand(expr.any_of(*(expr.all_of(*needs(order)) for order in itertools.islice(orders, 6))))
    return likely[::-1]
