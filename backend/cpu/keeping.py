"""Decides which elementwise and shape ops are materialised where they stand. The rest are fused into their readers."""

from __future__ import annotations

from collections.abc import Hashable

from ...ir.analysis.structure import Structure
from ...ir.nodes import Op, Value
from ...ir.opcodes import DIVISIONS, ELEMENTWISE, FLOAT_FUNCTIONS, Opcode

VIEWS = frozenset({Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.RESHAPE, Opcode.TRANSPOSE, Opcode.SPLIT})
LAZY = ELEMENTWISE | VIEWS | {Opcode.JOIN, Opcode.ARANGE}
_LINEAR = frozenset({Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.NEG, Opcode.SHL, Opcode.CAST, Opcode.ADDPTR})
_SLOW = FLOAT_FUNCTIONS | DIVISIONS | {Opcode.POW, Opcode.DIV_RN}
_CHEAP = 3
"""Recomputing up to this many quick ops is cheaper than storing and loading their result."""
_LONGEST_CHAIN = 40
"""Bounds the code that each reader of a chain repeats."""
_OFTEN = frozenset({"often", "again"})


def kept_ops(structure: Structure, lanes: int) -> set[Op]:
    ops = [op for op in structure.ops if op.code in LAZY and op.results[0].shape]
    indices = _indices(ops)
    costs: dict[Value, int] = {}
    for op in ops:
        own = 0 if op.code in VIEWS or op.results[0] in indices else _CHEAP + 1 if op.code in _SLOW else 1
        cost = min(own + sum(costs.get(operand, 0) for operand in op.operands), _CHEAP + 1)
        costs.update(dict.fromkeys(op.results, cost))

    kept: set[Op] = set()
    readers: dict[Value, frozenset[Hashable]] = {}

    def readers_through(user: Op, maker: Op) -> frozenset[Hashable]:
        if user.code not in LAZY or user in kept:
            found: frozenset[Hashable] = frozenset({user})
        else:
            found = frozenset().union(*(readers[result] for result in user.results))
        repeats = user.code is Opcode.JOIN or (
            user.code is Opcode.BROADCAST and user.result.type.size > user.operands[0].type.size
        )
        if (
            repeats
            or len(found) > 1
            or len(structure.loops_around(user)) > len(structure.loops_around(maker))
        ):
            return _OFTEN
        moves = user.code in (Opcode.TRANSPOSE, Opcode.SPLIT)
        return frozenset((user, reader) for reader in found) if moves else found

    for op in reversed(ops):
        for result in op.results:
            readers[result] = frozenset().union(*(readers_through(u, op) for u in structure.users[result]))
        result = op.results[0]
        if result in indices:
            continue
        if op.code in VIEWS:
            keep = op.code is Opcode.TRANSPOSE and result.type.size > lanes
        else:
            is_repeated = len(readers[result]) > 1 and costs[result] > _CHEAP
            keep = op.can_fault or result.type.size <= lanes or is_repeated
        if keep:
            kept.add(op)

    lengths: dict[Value, int] = {}
    for op in ops:
        length = 1 + max((lengths.get(operand, 0) for operand in op.operands), default=0)
        if length > _LONGEST_CHAIN:
            kept.add(op)
        lengths.update(dict.fromkeys(op.results, 0 if op in kept else length))
    return kept


def _indices(ops: list[Op]) -> set[Value]:
    """The values that may be ramps. Storing one would lose that form."""
    found: set[Value] = set()
    for op in ops:
        result = op.results[0]
        is_linear = op.code in _LINEAR and (result.type.is_int or result.type.is_pointer)
        if op.code is Opcode.ARANGE or (
            (is_linear or op.code in VIEWS) and not found.isdisjoint(op.operands)
        ):
            found.update(op.results)
    return found
