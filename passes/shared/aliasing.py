"""Alias analysis: the conditions on a launch under which a program's accesses can be reordered."""

from __future__ import annotations

from collections.abc import Iterable

from ...ir import expr
from ...ir.analysis.dependence import Access, disjoint, lie_apart, meet_lane_for_lane, same_addresses
from ...ir.analysis.structure import asks_for_order
from ...ir.expr import Expr
from ...ir.nodes import Op, Value
from ...ir.opcodes import ATOMICS, WRITES, Combine, Opcode
from .context import Draft

MOST_ACCESSES_PAIRED = 48
"""Accesses are compared in pairs.

With more than this many they are assumed to conflict, so that compile time stays linear.
"""


def buffers_apart(scratch: frozenset[Value], a: Value, b: Value, if_same_base: Expr) -> Expr:
    if a.name == b.name:
        return if_same_base
    if a in scratch or b in scratch:
        return 1
    if if_same_base == 0:
        return disjoint(a, b)
    a, b = sorted((a, b), key=lambda param: param.name)
    same_base = expr.equal(expr.address(a.name), expr.address(b.name))
    return expr.any_of(disjoint(a, b), expr.all_of(same_base, if_same_base))


def apart(draft: Draft, a: Access, b: Access, if_same_base: Expr = 0) -> Expr:
    """The condition that the accesses' buffers are disjoint, or start at one address and `if_same_base` holds."""
    each = [buffers_apart(draft.scratch, p, q, if_same_base) for p in a.roots for q in b.roots]
    return each[0] if len(each) == 1 else expr.all_of(*each)


def commute(draft: Draft, a: Op, b: Op) -> bool:
    """Whether the accesses commute even if they alias: both only read, or both are the same unread atomic update."""
    if a.code is b.code is Opcode.ATOMIC and a.attrs["kind"] == b.attrs["kind"] != Combine.XCHG:
        same_dtype = a.result.dtype is b.result.dtype
        return same_dtype and not draft.indices.users[a.result] and not draft.indices.users[b.result]
    return a.code not in WRITES and b.code not in WRITES


def apart_within_iteration(
    draft: Draft, a: Access, b: Access, *, may_meet_lane_for_lane: bool = False
) -> Expr:
    if commute(draft, a.op, b.op):
        return 1
    if same_addresses(a, b):
        return apart(draft, a, b, meet_lane_for_lane(draft.indices, a, b) if may_meet_lane_for_lane else 0)
    return apart(draft, a, b, lie_apart(draft.indices, a, b) if a.roots == b.roots else 0)


def apart_across_iterations(draft: Draft, a: Access, b: Access, loop: Op) -> Expr:
    if loop.attrs.get("independent") or commute(draft, a.op, b.op):
        return 1
    return apart(draft, a, b, meet_lane_for_lane(draft.indices, a, b, loop))


def apart_in_shared_loops(draft: Draft, a: Access, b: Access) -> list[Expr]:
    """The conditions that `a` and `b` do not conflict across the iterations of each loop around both."""
    others = draft.indices.loops_around(b.op)
    shared = [loop for loop in draft.indices.loops_around(a.op) if loop in others]
    return [apart_across_iterations(draft, a, b, loop) for loop in shared]


def share_no_buffer(
    draft: Draft, first: Iterable[Op], second: Iterable[Op], second_draft: Draft | None = None
) -> Expr:
    """The condition that no access in `first` shares a buffer with one in `second`, unless both only read it."""

    def buffers(owner: Draft, ops: Iterable[Op]) -> dict[Value, bool]:
        written: dict[Value, bool] = {}
        for op in ops:
            for root in owner.indices.roots(op.operands[0]):
                written[root] = written.get(root, False) or op.code in WRITES
        return written

    others = buffers(second_draft or draft, second)
    pairs = [(p, q) for p, writes in buffers(draft, first).items() for q in others if writes or others[q]]
    scratch = draft.scratch | (second_draft or draft).scratch
    return expr.all_of(*(buffers_apart(scratch, p, q, 0) for p, q in pairs))


def programs_communicate(draft: Draft) -> bool:
    """Whether a program may learn how far another has got, or tell someone outside the launch."""
    return draft.indices.communicates


def synchronises(draft: Draft, op: Op) -> bool:
    """Whether programs may use this op to order their other accesses."""
    takes_the_default = op.code in ATOMICS and "sem" not in op.attrs
    return asks_for_order(op) or (takes_the_default and programs_communicate(draft))
