"""Inserts barriers to keep a program's accesses in source order, since its threads do not wait for each other.

For example, `store(x + i, v); load(x + 127 - i)` needs one. A barrier goes between two accesses that may touch one
element from different threads. A loop with such a barrier is not pipelined, since that would move its loads above the
stores that feed them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir.analysis.dependence import describe, same_addresses
from ...ir.analysis.structure import contains
from ...ir.expr import Expr
from ...ir.nodes import Block, Op, Value
from ...ir.opcodes import ELEMENTWISE, LOOPS, WRITES, Opcode
from ..shared.aliasing import (
    MOST_ACCESSES_PAIRED,
    apart_across_iterations,
    apart_in_shared_loops,
    apart_within_iteration,
    synchronises,
)
from ..shared.context import Draft, DraftRewriter
from ..shared.facts import Fact

_MOST_THREADS = 1024


def order_memory(draft: Draft) -> Draft | None:
    placement = _Placement(draft)
    placement.scan(draft.function.body.ops)
    ordered = placement.stores_that_wait() | placement.waiting
    if not placement.before and not placement.at_end and not ordered:
        return None
    return _Insertion(draft, placement, ordered).finish()


def _is_tma_store(op: Op) -> bool:
    return op.code is Opcode.DESCRIPTOR_STORE and bool(op.operands[0].made_by(Opcode.TMA_DESCRIPTOR))


class _Group:
    """Accesses in source order. Two reads never conflict, so the other accesses are also listed in `active`."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.active: list[Op] = []
        """The accesses that write or synchronise."""

    def add(self, other: _Group) -> _Group:
        self.ops += other.ops
        self.active += other.active
        return self


class _Exposure(NamedTuple):
    """The accesses in a stretch of code that no barrier separates from its start, and from its end."""

    leading: _Group
    trailing: _Group
    has_barrier: bool
    """Whether every path through the code has a barrier."""


class _Placement:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.accesses = {op: describe(draft.indices, op) for op in draft.indices.accesses}
        self.synchronising = {op for op in draft.indices.ops if synchronises(draft, op)}
        self.active = self.synchronising.union(draft.indices.having(*WRITES))
        self.granted: set[Expr] = {1}
        self.before: set[Op] = set()
        self.at_end: set[Op] = set()
        """Loops whose iterations each end with a barrier."""
        self.waiting: set[Op] = set()
        """Stores through pointers that wait for those of the iteration before."""

    def scan(self, ops: Sequence[Op]) -> _Exposure:
        leading, pending, has_barrier = _Group(), _Group(), False
        for op in ops:
            inner = self._exposure(op)
            if self._any_conflict(pending, inner.leading):
                self.before.add(op)
                pending, has_barrier = _Group(), True
            if not has_barrier:
                leading.add(inner.leading)
            pending = (_Group() if inner.has_barrier else pending).add(inner.trailing)
            has_barrier |= inner.has_barrier
        return _Exposure(leading, pending, has_barrier)

    def stores_that_wait(self) -> set[Op]:
        """The TMA stores that may overwrite what an earlier one is still writing."""
        draft, position, waiting = self.draft, self.draft.indices.position, set()
        for op in () if draft.is_scheduled else filter(_is_tma_store, self.accesses):
            mine, conditions = self.accesses[op], []
            for other in filter(_is_tma_store, draft.indices.users[op.operands[0]]):
                if position[other] < position[op]:
                    conditions.append(apart_within_iteration(draft, self.accesses[other], mine))
                conditions += apart_in_shared_loops(draft, self.accesses[other], mine)
            if not draft.context.assume(Fact.INCIDENTAL, *conditions):
                draft.context.remark(op.span, "the store waits for the earlier ones, which it may overlap")
                waiting.add(op)
        return waiting

    def _group(self, ops: Iterable[Op]) -> _Group:
        group = _Group()
        group.ops = [op for op in ops if op in self.accesses or op in self.synchronising]
        group.active = [op for op in group.ops if op in self.active]
        return group

    def _exposure(self, op: Op) -> _Exposure:
        if op.code is Opcode.IF:
            a, b = (self.scan(region.ops) for region in op.regions)
            return _Exposure(
                a.leading.add(b.leading), a.trailing.add(b.trailing), a.has_barrier and b.has_barrier
            )
        if op.code not in LOOPS:
            alone = self._group([op])
            return _Exposure(alone, alone, op.code is Opcode.BARRIER)
        leading, trailing, _ = self.scan([inner for region in op.regions for inner in region.ops])
        if self._orders_only_stores(op, trailing, leading):
            self.waiting.update(leading.active)
        elif self._any_conflict(trailing, leading, op):
            self.at_end.add(op)
            trailing = _Group()
        if op.code is Opcode.WHILE:  # A `while` ends with its condition.
            trailing.add(self._group(op.regions[0].walk()))
        return _Exposure(leading, trailing, False)

    def _orders_only_stores(self, loop: Op, trailing: _Group, leading: _Group) -> bool:
        """Whether the loop is a persistent matmul in which only the stores may conflict.

        A barrier would stop pipelining across tiles.
        """
        stores, reads = trailing.active + leading.active, _Group()
        reads.ops = [op for op in dict.fromkeys(trailing.ops + leading.ops) if op not in self.active]
        pipelined = [op for op in reads.ops if self.draft.indices.loops_around(op)[0] is not loop]
        return (
            contains(loop, [Opcode.DOT])
            and bool(pipelined)
            and all(op.operands[0].made_by(Opcode.TMA_DESCRIPTOR) for op in pipelined)
            and all(op.code is Opcode.STORE and self.draft.indices.parent[op] is loop for op in stores)
            and not self._any_conflict(trailing, reads, loop)
            and not self._any_conflict(reads, leading, loop)
            and self._any_conflict(trailing, leading, loop)
        )

    def _any_conflict(self, earlier: _Group, later: _Group, loop: Op | None = None) -> bool:
        if not earlier.active and not later.active:
            return False
        count = len(later.ops)
        if len(earlier.ops) * count > MOST_ACCESSES_PAIRED * min(count, MOST_ACCESSES_PAIRED):
            self.draft.context.remark(
                later.ops[0].span, "a barrier, as there are too many accesses to compare"
            )
            return True
        for second in later.ops:
            for first in earlier.ops if second in self.active else earlier.active:
                if self._conflict(first, second, loop):
                    where = f"line {first.span.line}" if first.span else "an earlier one"
                    across = " in the previous iteration" if loop else ""
                    self.draft.context.remark(
                        second.span, f"a barrier orders this access after {where}{across}"
                    )
                    return True
        return False

    def _conflict(self, first: Op, second: Op, loop: Op | None) -> bool:
        draft = self.draft
        # One thread releases or acquires for the whole program, so the others must finish before it and wait after
        # it.
        if first in self.synchronising or second in self.synchronising:
            return True
        if draft.is_scheduled and first.code in WRITES:
            return False  # A formula never comes back to an element that it has written.
        a, b = self.accesses[first], self.accesses[second]
        if _is_tma_store(first) and _is_tma_store(second):
            return False  # No barrier would order them.
        if loop is not None:
            return not self._assume(apart_across_iterations(draft, a, b, loop))
        if first.operands[0].made_by(Opcode.TMA_DESCRIPTOR) and first.code is Opcode.DESCRIPTOR_LOAD:
            return False  # Every thread waits for the whole block to arrive.
        feeds = same_addresses(a, b) and self._feeds(first, second)
        return not self._assume(apart_within_iteration(draft, a, b, may_meet_lane_for_lane=feeds))

    def _assume(self, apart: Expr) -> bool:
        """Asks for a no-alias fact. Most pairs of accesses reduce to one that was already granted, so it is cached."""
        if apart in self.granted:
            return True
        if is_granted := self.draft.context.assume(Fact.APART, apart):
            self.granted.add(apart)
        return is_granted

    def _feeds(self, load: Op, store: Op) -> bool:
        """Whether each lane of the store has to wait for the same lane of the load anyway."""
        loads, stores = (Opcode.LOAD, Opcode.DESCRIPTOR_LOAD), (Opcode.STORE, Opcode.DESCRIPTOR_STORE)
        if load.code not in loads or store.code not in stores:
            return False
        users = self.draft.indices.users
        reached, pending, other_uses = {load.result}, [load.result], False
        while pending:
            for user in users[pending.pop()]:
                # A select or an integer op can drop an operand when it is simplified.
                if user.code in ELEMENTWISE and user.code is not Opcode.SELECT and user.result.dtype.is_float:
                    pending += set(user.results) - reached
                    reached.update(user.results)
                elif user is not store:
                    other_uses = True
        # With fewer lanes than threads, several threads load each lane and only one of them stores it.
        threads = 32 * self.draft.num_warps if self.draft.num_warps else _MOST_THREADS
        return store.operands[1] in reached and (not other_uses or load.result.type.size >= threads)


class _Insertion(DraftRewriter):
    def __init__(self, draft: Draft, placement: _Placement, ordered: set[Op]) -> None:
        super().__init__(draft)
        self.placement, self.ordered = placement, ordered

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.placement.before:
            self.b.emit(Opcode.BARRIER)
        if op in self.ordered:
            return self.copy(replace(op, attrs=op.attrs | {"ordered": True}))
        if op.code not in LOOPS:
            return self.copy(op)
        regions: list[Block] = [self.copy_region(region) for region in op.regions]
        if op in self.placement.at_end:
            with self.b.inside(regions[-1]):
                self.b.emit(Opcode.BARRIER)
        results = self.b.emit(op.code, self.mapped(op.operands), regions=regions, **op.attrs)
        if op.code is Opcode.FOR and contains(loop := self.b.block.ops[-1], [Opcode.BARRIER]):
            loop.attrs["stages"] = 1
        return results
