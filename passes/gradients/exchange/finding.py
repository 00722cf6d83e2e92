"""Finds the atomics of a loop that a second step can take over, and what that step needs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....ir.analysis.structure import conjuncts
from ....ir.nodes import Op, Value, loop_body, loop_carried
from ....ir.opcodes import ELEMENTWISE, LOADS, STRETCHING, WRITES, Combine, Opcode
from ....ir.rewrite import has_effect
from ...shared.aliasing import commute
from ...shared.context import Declined, Draft

_SCALAR_SOURCES = (Opcode.CONST, Opcode.PROGRAM_ID, Opcode.NUM_PROGRAMS)
_FREE = (*LOADS, Opcode.PROGRAM_ID, Opcode.DESCRIPTOR, *STRETCHING, Opcode.TRANSPOSE)


class Sum(NamedTuple):
    """An atomic whose addresses all the programs along the axis share."""

    atomic: Op
    shared_masks: list[Value]
    own_masks: list[Value]
    """The parts of its mask that differ between those programs."""

    @property
    def place(self) -> list[Value]:
        return [self.atomic.operands[0], *self.shared_masks]


@dataclass(frozen=True)
class Exchange:
    loop: Op
    sums: Sequence[Sum]
    varying: set[Op]
    """The ops before the loop and in it that differ along the axis, at one value of the loop's index."""
    branches: Sequence[tuple[Value, bool]]
    """The condition of each `if` around the loop, and what it must be for the loop to run."""
    control: Sequence[Op]
    """The scalar arithmetic behind those conditions and the loop's bounds."""
    placing: Sequence[Op]
    """The ops behind the sums' places."""
    work: Sequence[Op]
    """The ops behind the atomics' operands, back to the saved values."""
    saved: Sequence[Value]
    """The values that differ between programs but not between iterations, and cost more to work out than to load."""
    repeated_dots: Sequence[Op]
    """The products that lead to other products. The first step is likely to need them too."""

    @property
    def loaded(self) -> list[Value]:
        """What one trip of the exchanged loop reads."""
        loads = (op for each in self.work if each in self.varying for op in each.walk() if op.code in LOADS)
        return [*self.saved, *(op.result for op in loads)]


def exchanges_of(draft: Draft, axis: int) -> list[Exchange]:
    """One for each outermost loop that has such atomics. Raises Declined."""
    found = []
    for loop in draft.indices.having(Opcode.FOR):
        atomics = [op for op in loop_body(loop).ops if may_add_later(draft, op)]
        if atomics and not draft.indices.loops_around(loop):
            path = _Path(draft, loop, axis)
            if sums := [each for op in atomics if (each := path.sum_of(op))]:
                found.append(_exchange(draft, loop, path, sums))
    return found


def may_add_later(draft: Draft, op: Op) -> bool:
    """Whether the op adds floats atomically, to a buffer with which the step does nothing else.

    A derived kernel's contract keeps its gradients apart from the other buffers that it reads.
    """
    if op.code is not Opcode.ATOMIC or op.attrs["kind"] != Combine.ADD or not op.result.dtype.is_float:
        return False
    own = _buffers(draft, [op])
    return all(commute(draft, op, each) for each in draft.indices.accesses if own & _buffers(draft, [each]))


def _buffers(draft: Draft, accesses: Iterable[Op]) -> set[Value]:
    return {root for op in accesses for root in draft.indices.roots(op.operands[0])}


def _exchange(draft: Draft, loop: Op, path: _Path, sums: list[Sum]) -> Exchange:
    indices = draft.indices

    def is_saved(value: Value) -> bool:
        is_fixed = value.op in path.varying and not indices.is_inside(value, loop)
        return is_fixed and value.type.is_number and not _is_cheap(value)

    def may_run_anywhere(op: Op) -> bool:
        """Whether it is harmless even for a program, or an iteration, that would not have come to it."""
        return op not in indices.parent or all(each.is_pure and not each.can_fault for each in op.walk())

    work, saved = path.behind([value for each in sums for value in each.atomic.operands], is_saved)
    if not _is_repeatable(draft, work):
        raise Declined("what it adds depends on memory that the step writes", loop)
    inner = (loop, *indices.ancestors(loop))
    branches = [
        (outer.operands[0], indices.block[op] is outer.regions[0]) for op, outer in itertools.pairwise(inner)
    ]
    control, _ = path.behind([*loop.operands[:2], *(test for test, _ in branches)])
    if not all(_is_arithmetic(op) and may_run_anywhere(op) for op in control):
        raise Declined("which programs run the loop depends on more than their numbers", loop)
    placing, _ = path.behind(value for each in sums for value in each.place)
    if not all(map(may_run_anywhere, placing)):
        raise Declined("its addresses come from memory, or from a division that may fault", loop)
    dots = [op for op in work if op.code is Opcode.DOT and op in path.varying]
    feeding, _ = path.behind((value for op in dots for value in op.operands[:2]), is_saved)
    repeated = [op for op in dots if op in feeding]
    return Exchange(loop, sums, path.varying, branches, control, placing, work, saved, repeated)


def _is_cheap(value: Value) -> bool:
    """Whether working it out in every trip is as good as loading it: it is a load, an index or a widened float."""
    op = value.op
    assert op
    if op.code is Opcode.CAST:
        return value.dtype.bits >= op.operands[0].dtype.bits or not value.dtype.is_float
    return op.code in _FREE or (op.code in ELEMENTWISE and not any(v.dtype.is_float for v in op.operands))


def _is_arithmetic(op: Op) -> bool:
    """Whether `Rewriter.copy` can work it out for a vector of programs."""
    is_plain = op.code in ELEMENTWISE and op.code is not Opcode.BITCAST and not op.attrs
    return is_plain or op.code in _SCALAR_SOURCES


def _is_repeatable(draft: Draft, work: Sequence[Op]) -> bool:
    """Whether a later step would get the same results from the ops."""
    ops = [op for each in work for op in each.walk()]
    read = _buffers(draft, (op for op in ops if op.code in LOADS))
    return not any(map(has_effect, ops)) and read.isdisjoint(_buffers(draft, draft.indices.having(*WRITES)))


class _Path:
    """The ops that run before the loop and in its body. One with regions counts as a whole."""

    def __init__(self, draft: Draft, loop: Op, axis: int) -> None:
        indices, self.ops = draft.indices, list(loop_body(loop).ops)
        for op in (loop, *indices.ancestors(loop)):
            beside = indices.block.get(op, draft.function.body).ops
            self.ops[:0] = beside[: beside.index(op)]
        self.inputs = {op: _inputs(op) for op in self.ops}
        self.varying: set[Op] = set()
        self.carried = set(loop_carried(loop))
        """The values that depend on earlier iterations."""
        for op, inputs in self.inputs.items():
            axes = (each.attrs["axis"] for each in op.walk() if each.code is Opcode.PROGRAM_ID)
            if axis in axes or any(value.op in self.varying for value in inputs):
                self.varying.add(op)
            if not self.carried.isdisjoint(inputs):
                self.carried.update(op.results)

    def sum_of(self, atomic: Op) -> Sum | None:
        if atomic.operands[0].op in self.varying or not self.carried.isdisjoint(atomic.operands):
            return None
        parts = conjuncts(atomic.operands[2])
        own = [part for part in parts if part.op in self.varying]
        return Sum(atomic, [part for part in parts if part not in own], own)

    def behind(
        self, values: Iterable[Value], stops_at: Callable[[Value], bool] = lambda value: False
    ) -> tuple[list[Op], list[Value]]:
        """The ops that the values depend on, in order, and the values at which that search stopped."""
        wanted, ops, stops = set(values), [], []
        for op in reversed(self.ops):
            results = [result for result in op.results if result in wanted]
            if all(map(stops_at, results)):
                stops += results
            else:
                ops.append(op)
                wanted.update(self.inputs[op])
        return ops[::-1], stops[::-1]


def _inputs(op: Op) -> list[Value]:
    """What the op and its regions use."""
    return [v for each in op.walk() for v in (*each.operands, *(y for r in each.regions for y in r.yields))]
