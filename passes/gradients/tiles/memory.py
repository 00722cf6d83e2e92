"""The adjoints of accesses. A load adds to its buffer's gradient, and a store reads from it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from ....ir import expr
from ....ir.analysis.structure import mask_of
from ....ir.dtypes import DType
from ....ir.nodes import Op, Value, descriptor_offsets, descriptor_parts
from ....ir.opcodes import WRITES, Opcode
from ....ir.rewrite import Rewriter
from ....ir.tiles import tile_pointers
from ...formulas.building import StepBuilder
from ..activity import Activity
from ..rules import Adjoint, wide
from ..totals import Access, Seed, Total, fits_i32
from .adjoints import Given, Passed
from .replay import Replay

_MOVING = (Opcode.ADDPTR, Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.RESHAPE, Opcode.TRANSPOSE)


class Memory:
    def __init__(
        self, step: StepBuilder, forward: Replay, seeds: Mapping[Value, Seed], totals: Mapping[Value, Total]
    ) -> None:
        self.step, self.b, self.forward, self.seeds, self.totals = step, step.b, forward, seeds, totals
        self.activity: Activity = forward.activity
        self.loads = {buffer: self.activity.loads_of(buffer) for buffer in totals}
        self.reached: set[Op] = set()
        """The loads that have been given an adjoint."""

    def has_seed(self, op: Op) -> bool:
        """Whether the op is a write at which a gradient may start or end."""
        return op.code in WRITES and not self.seeds.keys().isdisjoint(self.activity.buffers(op))

    def is_ordered(self, loop: Op) -> bool:
        """Whether the adjoints of the loop's accesses must run from the last iteration to the first."""
        buffers = {buffer for op in loop.walk() if not op.is_pure for buffer in self.activity.buffers(op)}
        return any(seed.is_consumed for buffer, seed in self.seeds.items() if buffer in buffers)

    def through(self, op: Op, given: Given) -> Passed:
        b, mask = self.b, mask_of(op)
        is_masked = mask is None or mask.constant is not True or len(self.activity.buffers(op)) > 1
        if op.code in WRITES:
            value = op.operands[1]
            for buffer, access in self._accesses(op):
                if seed := self.seeds.get(buffer):
                    taken = seed.take(self.step, access, overwrites=op.code is not Opcode.ATOMIC)
                    yield value, Adjoint(b.cast(taken, wide(value.dtype)), is_masked or seed.is_consumed)
            return
        (adjoint,) = filter(None, given)
        for buffer, access in self._accesses(op):
            if op in self.loads.get(buffer, ()):
                self.totals[buffer].add(self.step, access, adjoint.value)
                self.reached.add(op)
        if mask:
            yield op.operands[2], Adjoint(b.select(self.forward[mask], 0, adjoint.value), True)

    def _accesses(self, op: Op) -> Iterator[tuple[Value, Access]]:
        """Each buffer with a gradient that the op may touch, with the lanes that touch it and their addresses."""
        b, target, buffers = self.b, self.forward[op.operands[0]], self.activity.buffers(op)
        for buffer in (each for each in buffers if each in self.seeds or each in self.totals):
            if target.type.is_descriptor:
                assert target.op
                pointer, inside = descriptor_parts(target.op)[0], self._block(op, buffer, buffer)[1]
                access = Access(partial(self._block_pointers, op, buffer), inside)
            else:
                pointer, mask = target, mask_of(op)
                assert mask
                access = Access(partial(self._moved, target, buffer), self.forward[mask])
            if len(buffers) > 1:
                access = access._replace(mask=b.all_of(access.mask, self._lies_in(pointer, buffer)))
            yield buffer, access

    def _block(self, op: Op, buffer: Value, base: Value) -> tuple[Value, Value]:
        descriptor = self.forward[op.operands[0]]
        assert descriptor.op
        corner, shape, strides = descriptor_parts(descriptor.op)
        is_small = fits_i32(self.step.context, (self.totals.get(buffer) or self.seeds[buffer]).span.size)
        return tile_pointers(
            self.b,
            self._moved(corner, buffer, base),
            shape,
            strides,
            self.forward.mapped(descriptor_offsets(op)),
            descriptor.shape,
            range(descriptor.type.rank),
            DType.I32 if is_small else DType.I64,
        )

    def _block_pointers(self, op: Op, buffer: Value, base: Value) -> Value:
        return self._block(op, buffer, base)[0]

    def _moved(self, pointer: Value, buffer: Value, base: Value) -> Value:
        """The pointer that is as far from `base` as this one is from the buffer's start."""
        b, chain = self.b, []
        while op := pointer.made_by(*_MOVING):
            chain.append(op)
            pointer = op.operands[0]
        moved = base if pointer is buffer else b.apply(Opcode.ADDPTR, base, self._distance(pointer, buffer))
        for op in reversed(chain):
            (moved,) = Rewriter(b).copy(op, [moved, *op.operands[1:]])
        return moved

    def _distance(self, pointer: Value, buffer: Value) -> Value:
        """The pointer's offset in its buffer, in elements, by address.

        This serves a pointer that came through a branch or a loop.
        """
        b = self.b
        gap = b.sub(b.one(Opcode.ADDRESS, [pointer]), b.one(Opcode.ADDRESS, [buffer]))
        return b.apply(Opcode.SHR, gap, buffer.dtype.bytes.bit_length() - 1)

    def _lies_in(self, pointer: Value, buffer: Value) -> Value:
        """Whether the pointer is in this buffer.

        The contract demands that the buffers which it may choose between are disjoint.
        """
        b, distance = self.b, self._distance(pointer, buffer)
        before, extent = (
            self.step.from_host(leaf(buffer.name), "reach", DType.I64) for leaf in (expr.before, expr.extent)
        )
        return b.all_of(b.apply(Opcode.GE, b.add(distance, before), 0), b.less(distance, extent))
