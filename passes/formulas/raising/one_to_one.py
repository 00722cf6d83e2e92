"""Proves that a write is injective: no two points of its box write the same element."""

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
    """Demands that each stride exceeds the span of all smaller ones.

    Returns the variables, with the likely largest stride first.
    """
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
        """Whether the order is plausible: if one stride is a multiple of another, the smaller must come first."""
        pairs = itertools.combinations(order, 2)
        return all(ratio(strides[a], strides[b]) is None for a, b in pairs)

    likely = sorted(variables, key=size, reverse=True)[::-1]
    if len(set(strides.values())) < len(strides):
        raise Declined("it writes an element more than once")
    orders = filter(is_possible, itertools.permutations(likely) if len(likely) <= 5 else [likely])
    ranges.demand(expr.any_of(*(expr.all_of(*needs(order)) for order in itertools.islice(orders, 6))))
    return likely[::-1]


def demand_interleaved(
    ranges: Ranges, offsets: Sequence[Polynomial], variables: Sequence[Index]
) -> list[Index]:
    """Like `demand_one_to_one`, for several evenly spaced offsets, such as those of the two halves of a row."""
    gaps = [offset - offsets[0] for offset in offsets]
    for spacing in (gap for gap in gaps[1:] if gap and is_host(gap)):
        multiples = {
            (ratio(gap, spacing) or ZERO).constant for gap in gaps if ratio(gap, spacing) is not None
        }
        if len(places := [each for each in multiples if each is not None]) == len(gaps):
            part = ranges.index("part", Polynomial.of(max(places) - min(places) + 1))
            offset, every = offsets[0] + spacing * Polynomial.of(part), [*variables, part]
            break
    else:
        if len(offsets) > 1:
            raise Declined("its accesses to one buffer are not evenly spaced")
        offset, every = offsets[0], list(variables)
    ranges.bounds(offset)  # This demands that no stride is negative.
    return [each for each in demand_one_to_one(ranges, offset, every) if each in variables]
