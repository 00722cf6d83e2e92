"""Tapes: scratch memory in which each program saves a loop's carried values, for the reverse sweep."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ....ir import expr
from ....ir.builder import Builder
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.nodes import Op, Value, loop_body, loop_carried
from ....ir.opcodes import Opcode
from ....ir.plans import Scratch
from ....ir.types import Type, pointer_to
from ...formulas.building import StepBuilder
from ...shared.pointers import dense_offsets
from ..activity import no_gradient

_USUAL_LENGTH, _LONGEST, _MOST_PROGRAMS = 64, 2**14, 2**32
"""`_USUAL_LENGTH` is for a loop whose iterations the host cannot count. The others keep a tape's size within an i64."""


class Tapes:
    def __init__(self, step: StepBuilder) -> None:
        self.step = step
        self._buffers: dict[tuple[Op, int], Value] = {}

    def of(self, loop: Op, slots: Sequence[int]) -> Tape:
        step, b, length = self.step, self.step.b, self._length(loop)
        program = b.const(0, Type(DType.I64))
        for axis in reversed(range(3)):
            size, at = (
                b.cast(b.one(code, axis=axis), DType.I64) for code in (Opcode.NUM_PROGRAMS, Opcode.PROGRAM_ID)
            )
            program = b.add(b.mul(program, size), at)
        carried, entries = loop_carried(loop), step.from_host(length, "tape_length", DType.I64)
        buffers = {slot: self._buffer(loop, slot, length) for slot in slots}
        roots = {slot: self._root(loop, carried[slot]) for slot in slots if carried[slot].type.is_pointer}
        return Tape(b, carried, buffers, roots, entries, b.mul(program, entries))

    def _length(self, loop: Op) -> Expr:
        """The length of a loop's tape. Any length gives correct results, so the bounds need not hold of the launch."""
        bounds = self.step.indices.bounds(loop_body(loop).args[0]) if loop.code is Opcode.FOR else None
        trips = bounds and expr.add(expr.sub(bounds.high, bounds.low), 1)
        if not trips or not self.step.context.is_defined(trips):
            return _USUAL_LENGTH
        return expr.apply("max", 1, expr.apply("min", trips, _LONGEST))

    def _root(self, loop: Op, pointer: Value) -> Value:
        root, *others = self.step.indices.roots(pointer)
        if others or root.type != pointer.type.with_shape(()):
            message = (
                "the backward pass needs a pointer that this loop carries, which may address several buffers"
            )
            raise no_gradient(loop, message, "carry an offset into one buffer")
        return root

    def _buffer(self, loop: Op, slot: int, length: Expr) -> Value:
        context, value = self.step.context, loop_carried(loop)[slot]
        if (loop, slot) not in self._buffers:
            dtype = DType.I64 if value.type.is_pointer else value.dtype
            programs = expr.apply("min", self.step.draft.programs, _MOST_PROGRAMS)
            name = context.fresh_name("tape")
            context.scratch.append(Scratch(name, str(dtype), expr.mul(programs, length, value.type.size)))
            context.remark(
                loop.span, f"each trip's `{value.name or 'carried value'}` is kept in scratch memory"
            )
            self._buffers[loop, slot] = self.step.param(name, pointer_to(dtype))
        return self._buffers[loop, slot]


@dataclass(frozen=True)
class Tape:
    b: Builder
    carried: Sequence[Value]
    buffers: dict[int, Value]
    roots: dict[int, Value]
    """The buffer of each taped pointer. A pointer is saved as its distance in bytes from its buffer's start."""
    length: Value
    start: Value

    def _pointers(self, slot: int, place: Value) -> Value:
        b, type_ = self.b, self.carried[slot].type
        entry = b.mul(b.add(self.start, b.cast(place, DType.I64)), type_.size)
        start = b.apply(Opcode.ADDPTR, self.buffers[slot], entry)
        return b.apply(Opcode.ADDPTR, start, dense_offsets(b, type_.shape))

    def write(self, place: Value, carried: Sequence[Value]) -> None:
        b = self.b
        for slot in self.buffers:
            value = carried[slot]
            if root := self.roots.get(slot):
                value = b.sub(b.one(Opcode.ADDRESS, [value]), b.one(Opcode.ADDRESS, [root]))
            b.emit(Opcode.STORE, [self._pointers(slot, place), value, b.mask(True, value.shape)])

    def read(self, place: Value) -> dict[int, Value]:
        b, values = self.b, {}
        for slot, buffer in self.buffers.items():
            shape = self.carried[slot].shape
            fill = b.const(0, Type(buffer.dtype, shape))
            value = b.one(Opcode.LOAD, [self._pointers(slot, place), b.mask(True, shape), fill])
            if root := self.roots.get(slot):
                value = b.apply(
                    Opcode.ADDPTR, root, b.apply(Opcode.SHR, value, root.dtype.bytes.bit_length() - 1)
                )
            values[slot] = value
        return values
