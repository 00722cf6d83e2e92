"""Bounds how far formulas reach into each buffer, for a foreign host, which gives no extents.

Buffers often lie end to end, so the bounds must be tight.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.dtypes import DType
from ....ir.formulas import (
    Argument,
    Load,
    Opaque,
    Term,
    Write,
    atom_rank,
    opaque_terms,
    walk,
)
from ....ir.opcodes import Opcode
from ...shared.reach import Reach, widest
from .bounds import ONE, ZERO, Bounds, Ranges, host_part, is_host, of_host, on_host, ratio
from .terms import conjuncts, operands_of

_MOST_SELECTS = 8
"""The most selects in one offset that are analysed case by case. Each may double the work."""


def reaches_of_writes(ranges: Ranges, writes: Sequence[Write]) -> dict[str, Reach]:
    """The reach of the finished writes, and of all their loads, in each buffer. It may add demands to `ranges`."""
    found: defaultdict[str, list[Bounds | None]] = defaultdict(list)
    for write in writes:
        found[write.pointer.name].append(ranges.bounds(write.offset))
    for load in walk(write.value for write in writes):
        if isinstance(load, Load):
            limits = [limit for each in conjuncts(load.mask) if (limit := _limit(ranges, each)) is not None]
            found[load.pointer.name].append(None if load.indirect else _bounds(ranges, load.offset, limits))
    return {
        name: widest([Reach(on_host(ZERO - low), on_host(high + ONE)) for low, high in filter(None, each)])
        for name, each in found.items()
        if None not in each
    }


def _limit(ranges: Ranges, condition: Term) -> Polynomial | None:
    """A polynomial that is at least zero exactly where the comparison holds."""
    sides = operands_of(condition, Opcode.LT)
    if not sides or sides[0].dtype is not DType.I32:
        return None
    small, large = (
        of_host(expr.arg(side.param.name)) if isinstance(side, Argument) else ranges.exact(side)
        for side in sides
    )
    return large - small - ONE


def _bounds(ranges: Ranges, offset: Polynomial, limits: Sequence[Polynomial]) -> Bounds | None:
    """The offset's bounds, over the points at which no limit is negative."""
    if ranges.bounds(offset) is None:
        return None
    selects = [term for term in walk(opaque_terms(offset)) if operands_of(term, Opcode.SELECT)]
    for term in opaque_terms(offset) if len(selects) <= _MOST_SELECTS else ():
        if (parts := operands_of(term, Opcode.SELECT)) and (limit := _limit(ranges, parts[0])) is not None:
            first, second = (
                _bounds(ranges, offset.substituted({Opaque(term): ranges.exact(arm)}), [*limits, own])
                for arm, own in zip(parts[1:], (limit, ZERO - limit - ONE), strict=True)
            )
            if first and second:
                return ranges.extreme("min", first[0], second[0]), ranges.extreme("max", first[1], second[1])
    return _clipped(ranges, offset, limits)


def _clipped(ranges: Ranges, offset: Polynomial, limits: Sequence[Polynomial]) -> Bounds | None:
    """The offset's bounds, using the limits for any part of it that they bound, such as a window's row."""
    low = high = ZERO
    for limit in limits:
        part = limit - host_part(limit)
        first = min(part.atoms, key=atom_rank, default=None)
        scale = ratio(offset.coefficient(first), part.coefficient(first)) if first else None
        if not scale or not is_host(scale) or (own := ranges.bounds(part)) is None:
            continue
        if ranges.is_never_negative(ZERO - scale):
            scale, part, own = ZERO - scale, ZERO - part, (ZERO - own[1], ZERO - own[0])
        rest = offset - scale * part
        if not ranges.is_never_negative(scale) or rest.atoms & {
            a for a in part.atoms if not is_host(Polynomial.of(a))
        }:
            continue
        least = _tightest(ranges, "max", [part - each for each in limits], own[0])
        most = _tightest(ranges, "min", [part + each for each in limits], own[1])
        offset, low, high = rest, low + scale * least, high + scale * most
    left = ranges.bounds(offset)
    return left and (left[0] + low, left[1] + high)


def _tightest(
    ranges: Ranges, head: str, candidates: Sequence[Polynomial], otherwise: Polynomial
) -> Polynomial:
    """The tightest of the candidate bounds that are in host values alone, or `otherwise` if none is."""
    return reduce(partial(ranges.extreme, head), [*filter(is_host, candidates)] or [otherwise])
