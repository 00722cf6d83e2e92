"""The scratch memory in which each program of the first step leaves values for the second."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ....ir import expr
from ....ir.dtypes import DType
from ....ir.nodes import Op, Value
from ....ir.opcodes import Opcode
from ....ir.plans import Scratch
from ....ir.types import Kind, Type, pointer_to
from ...shared.context import Draft, DraftRewriter
from ...shared.pointers import dense_offsets


class Saved:
    def __init__(self, draft: Draft, axis: int, values: Iterable[Value]) -> None:
        self.draft, self.axis = draft, axis
        self.names = {value: draft.context.fresh_name("saved") for value in values}
        for value, name in self.names.items():
            elements = expr.mul(draft.programs, value.type.size)
            draft.context.scratch.append(Scratch(name, str(_stored_dtype(value)), elements))
        self._views: dict[Value, Value] = {}

    def _number(self, step: DraftRewriter, program: Value) -> Value:
        """Among all the first step's programs, the place of that one along the axis."""
        b, number = step.b, step.b.const(0)
        for axis in (*(other for other in range(3) if other != self.axis), self.axis):
            size = step.programs_before(axis)
            number = b.add(b.mul(number, size), program if axis == self.axis else step.program_id(axis))
        return number

    def _buffer(self, step: DraftRewriter, value: Value) -> Value:
        return step.param(self.names[value], pointer_to(_stored_dtype(value)))

    def _pointers(self, step: DraftRewriter, value: Value, program: Value) -> Value:
        b = step.b
        first = b.mul(b.cast(self._number(step, program), DType.I64), value.type.size)
        start = b.apply(Opcode.ADDPTR, self._buffer(step, value), first)
        return b.apply(Opcode.ADDPTR, start, dense_offsets(b, value.shape))

    def store(self, step: DraftRewriter, value: Value, copy: Value) -> None:
        b, pointers = step.b, self._pointers(step, value, step.program_id(self.axis))
        b.emit(Opcode.STORE, [pointers, b.cast(copy, pointers.dtype), b.mask(True, value.shape)])

    def describe_operands(self, step: DraftRewriter) -> None:
        """Makes a descriptor for each value that a `dot` multiplies, so that TMA can fetch it."""
        b, dots = step.b, self.draft.indices.having(Opcode.DOT)
        operands = {value for op in dots for value in op.operands[:2]}
        for value in (each for each in self.names if each in operands and each.type.rank == 2):
            with b.at(_maker(value).span):
                rows = b.mul(step.from_host(self.draft.programs, "programs"), value.shape[0])
                columns, type_ = b.const(value.shape[1]), Type(value.dtype, value.shape, Kind.DESCRIPTOR)
                parts = [self._buffer(step, value), rows, columns, columns, b.const(1)]
                self._views[value] = b.one(Opcode.DESCRIPTOR, parts, type_)

    def load(self, step: DraftRewriter, value: Value, program: Value) -> Value:
        b = step.b
        with b.at(_maker(value).span):
            if view := self._views.get(value):
                row = b.mul(self._number(step, program), value.shape[0])
                return b.one(Opcode.DESCRIPTOR_LOAD, [view, row, b.const(0)])
            pointers = self._pointers(step, value, program)
            zeros = b.const(0, Type(pointers.dtype, value.shape))
            return b.cast(b.one(Opcode.LOAD, [pointers, b.mask(True, value.shape), zeros]), value.dtype)


def _stored_dtype(value: Value) -> DType:
    """A flag takes four bytes, the least that Triton will load ahead."""
    return DType.I32 if value.dtype is DType.BOOL else value.dtype


def _maker(value: Value) -> Op:
    assert value.op
    return value.op


class FirstStep(DraftRewriter):
    """The step without the atomics that the second takes over. It saves what that needs."""

    def __init__(self, draft: Draft, saved: Saved, dropped: set[Op]) -> None:
        super().__init__(draft)
        self.saved, self.dropped = saved, dropped

    def rewrite(self, op: Op) -> Sequence[Value]:
        results = [self.placeholder(op.result)] if op in self.dropped else self.copy(op)
        for value, copy in zip(op.results, results, strict=True):
            if value in self.saved.names:
                self.saved.store(self, value, copy)
        return results
