"""Dependence analysis: when do two accesses of one program touch different memory?

For example, `x[i]` and `y[i]` are independent if the buffers `x` and `y` do not overlap. So each answer is a
condition on the launch, which a pass can ask for as a fact. It is 1 if it always holds, and 0 if nothing can be
proved.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .. import expr
from ..expr import Expr
from ..lists import sharing_of
from ..nodes import Op, Value, descriptor_offsets, descriptor_parts, loop_body
from ..opcodes import Opcode
from .indices import Bounds, Indices, Limit, lanes_of, varies_by_lane
from .polynomial import Atom, Lane, Polynomial, Unknown
from .structure import mask_of, remembered

_ADDRESS_SPACE = 2**31 - 1
"""Two offsets that differ by less than this stay different when they wrap to 32 bits."""


class Access(NamedTuple):
    op: Op
    roots: tuple[Value, ...]
    """The parameters whose memory it may touch."""
    offset: Polynomial | None
    """The offset in elements from its single root, or None if the analysis cannot follow the pointer that far."""
    lanes: tuple[Lane, ...]
    limits: tuple[Limit, ...]


@remembered
def describe(indices: Indices, op: Op) -> Access:
    target = op.operands[0]
    if target.type.is_descriptor and target.op is not None:
        base, shape, strides = descriptor_parts(target.op)
        offset, limits = indices.of(base), []
        for axis, first in enumerate(descriptor_offsets(op)):
            size = target.shape[axis]
            index = indices.of(first) + Polynomial.of(Lane(axis, size) if size > 1 else 0)
            offset += index * indices.of(strides[axis])
            limits.append(Limit(index, indices.of(shape[axis]), first))
    else:
        base, offset, limits = target, indices.of(target), indices.limits(mask_of(op))
    roots = indices.roots(target)
    start = indices.base(base)
    followed = roots == (start,) and start.type.is_pointer
    if len(roots) == 1 and not start.shape and start.made_by(Opcode.ITEM, Opcode.BITCAST):
        # A list's member or a cast pointer has an unknown offset in its root. So it can be compared only with
        # accesses from the same pointer.
        followed, offset = True, offset + Polynomial.of(Unknown(start))
    return Access(op, roots, offset if followed else None, lanes_of(target), tuple(limits))


def disjoint(a: Value, b: Value) -> Expr:
    """The condition that two parameters, each a pointer or a list of pointers, do not alias."""
    if lists := sorted(param.name for param in (a, b) if param.type.is_list):
        return expr.any_of(*(expr.equal(expr.arg(sharing_of(name)), 0) for name in lists))
    a, b = (a, b) if a.name <= b.name else (b, a)
    return ("disjoint", *_byte_range(a.name, a.dtype.bytes), *_byte_range(b.name, b.dtype.bytes))


@functools.lru_cache(maxsize=1024)
def _byte_range(name: str, width: int) -> tuple[Expr, Expr]:
    start = expr.sub(expr.address(name), expr.mul(expr.before(name), width))
    return start, expr.add(expr.address(name), expr.mul(expr.extent(name), width))


def _magnitude(value: Expr) -> Expr:
    return expr.apply("abs", value)


class _Digit(NamedTuple):
    """A term of an address: `weight` times something that takes at most `size` consecutive values."""

    weight: Expr
    size: Expr


def _digits_are_unique(digits: Sequence[_Digit]) -> Expr:
    """The condition that the digits are mixed-radix: in some order, each weight exceeds the lower digits' range."""
    orders = itertools.permutations(digits) if len(digits) <= 3 else [digits[::-1]]
    return expr.any_of(*map(_rise_in_turn, orders))


def _rise_in_turn(digits: Sequence[_Digit]) -> Expr:
    span: Expr = 0
    conditions = []
    for weight, count in digits:
        conditions.append(expr.apply("<", span, _magnitude(weight)))
        span = expr.add(span, expr.mul(_magnitude(weight), expr.sub(count, 1)))
    return expr.all_of(*conditions, expr.at_most(span, _ADDRESS_SPACE))


@remembered
def is_one_to_one(indices: Indices, access: Access, loop: Op | None = None) -> Expr:
    """The condition that no two lanes touch one element. Given a loop, the same across all of its iterations."""
    offset = access.offset
    if offset is None or (loop is not None and loop.code is not Opcode.FOR):
        return 0
    counts: dict[Atom, Expr] = {lane: lane.size for lane in access.lanes}
    given: list[Expr] = []
    if loop is not None:
        inner = indices.loops_around(access.op)
        for counted in inner[: inner.index(loop) + 1]:
            index = loop_body(counted).args[0] if counted.code is Opcode.FOR else None
            if index is None or (counted is not loop and Unknown(index) not in offset.atoms):
                continue
            if (bounds := indices.bounds(index)) is None:
                return 0
            counts[Unknown(index)] = expr.add(expr.sub(bounds.high, bounds.low), 1)
            given.append(bounds.given)

    def is_fixed(rest: Polynomial) -> bool:
        unknowns = [atom for atom in rest.atoms if isinstance(atom, Unknown)]
        changes = loop is not None and not all(indices.is_invariant(atom.value, loop) for atom in unknowns)
        return not changes and not varies_by_lane(rest)

    weights = {atom: offset.coefficient(atom).on_host() for atom in counts}
    if not is_fixed(offset.without(counts)) or None in weights.values():
        return 0
    digits = {atom: _Digit(weight, counts[atom]) for atom, weight in weights.items() if weight is not None}

    unmasked = expr.all_of(*given, _digits_are_unique(list(digits.values())))
    if len(digits) < 2:
        return unmasked

    # Atoms that make up a masked index count as one digit, which the mask keeps short.
    for limit in access.limits:
        lanes = limit.position.lanes
        members = [atom for atom in counts if atom in limit.position.atoms]
        bound, values = limit.ceiling, indices.range_of(limit.position)
        if (
            len(members) == len(counts)
            or len(lanes) != 1
            or bound is None
            or values is None
            or not is_fixed(limit.position.without(counts))
        ):
            continue
        scale = offset.coefficient(lanes[0])
        inner_weights = [limit.position.coefficient(atom).constant for atom in members]
        if (
            limit.position.coefficient(lanes[0]).constant == 1
            and all(atom in digits and digits[atom].size == counts[atom] for atom in members)
            and all(offset.coefficient(atom) == limit.position.coefficient(atom) * scale for atom in members)
            and None not in inner_weights
        ):
            inner_digits = [
                _Digit(w or 0, counts[atom]) for atom, w in zip(members, inner_weights, strict=True)
            ]
            given += [_digits_are_unique(inner_digits), values.given, expr.at_most(0, values.low)]
            given.append(expr.at_most(values.high, _ADDRESS_SPACE))
            spread = expr.add(*(expr.mul(_magnitude(w), expr.sub(n, 1)) for w, n in inner_digits), 1)
            merged = _Digit(digits[lanes[0]].weight, expr.apply("min", bound, spread))
            digits = {atom: digit for atom, digit in digits.items() if atom not in members} | {
                lanes[0]: merged
            }
    return expr.any_of(unmasked, expr.all_of(*given, _digits_are_unique(list(digits.values()))))


def same_addresses(a: Access, b: Access) -> bool:
    """Whether each lane of `a` has the address of the same lane of `b`, if their roots start at one address."""
    same_width = a.op.operands[0].dtype.bytes == b.op.operands[0].dtype.bytes
    return a.offset is not None and a.offset == b.offset and a.lanes == b.lanes and same_width


def meet_lane_for_lane(indices: Indices, a: Access, b: Access, loop: Op | None = None) -> Expr:
    """The condition that `a` and `b` share an element only in the same lane and, given a loop, the same iteration."""
    if not same_addresses(a, b):
        return 0
    common = {(limit.position, limit.bound) for limit in b.limits}
    # The two have the same offset. Only the deeper access is sure to be inside every loop whose index that offset
    # uses.
    deeper = max(a, b, key=lambda access: len(indices.loops_around(access.op)))
    limits = tuple(limit for limit in a.limits if (limit.position, limit.bound) in common)
    return is_one_to_one(indices, deeper._replace(limits=limits), loop)


class _Block(NamedTuple):
    """An access, as an offset that its lanes share and the range that they add to it."""

    origin: Polynomial
    lanes: Bounds
    loop: Op | None
    """The innermost loop around the access in which an unknown of its offset is defined."""
    is_gathered: bool
    """Whether such an unknown differs among its lanes."""


@remembered
def _block_of(indices: Indices, op: Op) -> _Block | None:
    access = describe(indices, op)
    offset = access.offset
    if offset is None or (lanes := indices.range_of(offset - offset.without(offset.lanes))) is None:
        return None
    unknowns = [atom for atom in offset.atoms if isinstance(atom, Unknown)]
    loops = (
        loop for loop in indices.loops_around(op) if any(indices.is_inside(u.value, loop) for u in unknowns)
    )
    return _Block(offset.without(access.lanes), lanes, next(loops, None), any(u.lanes for u in unknowns))


def lie_apart(indices: Indices, a: Access, b: Access) -> Expr:
    """The condition that the blocks of `a` and `b` do not overlap within one iteration of the loops around both.

    It assumes that they have the same base address.
    """
    if a.offset is None or b.offset is None or a.op.operands[0].dtype.bytes != b.op.operands[0].dtype.bytes:
        return 0
    first, second = _block_of(indices, a.op), _block_of(indices, b.op)
    if first is None or second is None or first.is_gathered:
        return 0
    if first.loop is not None and first.loop not in indices.loops_around(b.op):
        return 0
    distance = second.origin - first.origin
    side_by_side = _interleave(a, distance) if b.offset - a.offset == distance and a.lanes == b.lanes else 0
    return expr.any_of(_ranges_apart(indices, first.lanes, distance, second.lanes), side_by_side)


def _interleave(access: Access, distance: Polynomial) -> Expr:
    """The condition that a copy of the block, moved by `distance`, falls in the gaps between the block's rows.

    An example is the two halves of each head in a rotary embedding.
    """
    if access.offset is None or len(access.lanes) != 2 or (gap := distance.constant) is None:
        return 0
    weights = [access.offset.coefficient(lane).on_host() for lane in access.lanes]
    digits = [_Digit(w, lane.size) for w, lane in zip(weights, access.lanes, strict=True) if w is not None]
    return _rise_in_turn([digits[1], _Digit(gap, 2), digits[0]]) if len(digits) == 2 else 0


@remembered
def _ranges_apart(indices: Indices, first: Bounds, distance: Polynomial, second: Bounds) -> Expr:
    """The condition that `first` does not overlap `second` once `second` is moved by `distance`."""
    if (gap := distance.on_host()) is None:
        return 0
    low, high = expr.add(gap, second.low), expr.add(gap, second.high)
    after = expr.all_of(
        expr.apply("<", first.high, low), expr.at_most(expr.sub(high, first.low), _ADDRESS_SPACE)
    )
    ahead = expr.all_of(
        expr.apply("<", high, first.low), expr.at_most(expr.sub(first.high, low), _ADDRESS_SPACE)
    )
    return expr.all_of(first.given, second.given, expr.any_of(after, ahead))
