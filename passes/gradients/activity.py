"""Activity analysis: finds the values that a gradient passes through, and refuses kernels where it could be wrong.

A value is *active* if it depends on an input, and an output depends on it. The path may lead through memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from ...ir.analysis.structure import Structure
from ...ir.codes import Code
from ...ir.diagnostics import Label
from ...ir.dtypes import DType
from ...ir.errors import CompileError, error
from ...ir.nodes import Op, Value
from ...ir.opcodes import ATOMICS, CONTROL, READS, WRITES, Combine, Opcode
from .rules import DERIVATIVES, Refused, Row

Node = Value | Op
"""A node of the dependence graph: a value or a write.

A pointer parameter stands for its buffer's contents at launch.
"""
_WAY_OUT = (
    "put it in a helper with `#[derivative(..)]`, or pass its operands through `T::stop_gradient` "
    "if they should count as constants"
)
_COMBINING = (Opcode.FOLD, Opcode.SCAN)
_READING = (*READS, Opcode.INLINE_ASM, Opcode.ADDRESS)


def no_gradient(op: Op, message: str, help: str, *labels: tuple[Op, str]) -> CompileError:
    secondary = [Label(other.span, text) for other, text in labels if other.span]
    return error(Code.NOT_DIFFERENTIABLE, message, op.span, secondary=secondary, help=help)


class Activity:
    def __init__(self, structure: Structure, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        self.structure, self.inputs, self.outputs = structure, list(inputs), list(outputs)
        self.writes: defaultdict[Value, list[Op]] = defaultdict(list)
        for op in structure.having(*WRITES):
            for buffer in self.buffers(op):
                self.writes[buffer].append(op)

        writes = structure.having(*WRITES)
        values = [*structure.owner, *(result for op in structure.ops for result in op.results)]
        sources: dict[Node, list[Node]] = {value: list(self._sources(value)) for value in values}
        sources |= {op: [each for each in op.operands[1:] if _can_carry(each)] for op in writes}
        feeds: defaultdict[Node, list[Node]] = defaultdict(list)
        for node, found in sources.items():
            for source in found:
                feeds[source].append(node)
        self.varied = _reachable(self.inputs, feeds)
        ends = [op for output in self.outputs for op in self.writes[output]]
        self.active = self.varied & _reachable(ends, sources)

    def buffers(self, op: Op) -> list[Value]:
        """The buffers that the op's pointers may address."""
        return list(dict.fromkeys(root for each in op.operands for root in self.structure.roots(each)))

    def may_precede(self, first: Op, second: Op) -> bool:
        """Whether `first` may run before `second` within one program."""
        structure = self.structure
        if not set(structure.loops_around(first)).isdisjoint(structure.loops_around(second)):
            return True
        is_earlier = structure.position[first] < structure.position[second]
        return is_earlier and not structure.are_exclusive(first, second)

    def _earlier_writes(self, read: Op, buffer: Value) -> list[Op]:
        # The result of an atomic may be what the same op wrote in another program.
        sees_all = read.code in ATOMICS or self.structure.communicates
        return [write for write in self.writes[buffer] if sees_all or self.may_precede(write, read)]

    def _sources(self, value: Value) -> Iterator[Node]:
        op = value.op or self.structure.owner[value]
        if not _can_carry(value) or DERIVATIVES[op.code] is Row.CONSTANT:
            return
        if op.code in _READING:
            for buffer in self.buffers(op):
                yield buffer
                yield from self._earlier_writes(op, buffer)
        for source in self._operands_behind(value, op):
            # A float that is rounded to an integer loses its gradient, as it does in `floor`.
            is_rounded = source.dtype.is_float and not value.dtype.is_float and op.code is Opcode.CAST
            if _can_carry(source) and not is_rounded:
                yield source

    def _operands_behind(self, value: Value, op: Op) -> list[Value]:
        if op.code in CONTROL:
            return self.structure.sources(value)
        if op.code in _COMBINING:
            slot = (op.results if value.op else op.regions[0].args).index(value) % len(op.results)
            return [op.operands[slot], op.regions[0].yields[slot]]
        match op.code:
            case Opcode.DERIVE_AS:
                return op.operands[1:]
            case Opcode.DERIVE_BY:
                return op.operands[len(op.results) :] if value.op else []
            case Opcode.GATHER:
                return op.operands[:1]
            case Opcode.DESCRIPTOR_LOAD:
                return []
        return op.operands

    def loads_of(self, buffer: Value) -> list[Op]:
        """The loads that pass a gradient on to the buffer."""
        return [
            op
            for op in self.structure.having(*READS)
            if op.result in self.active
            and buffer in self.buffers(op)
            and (buffer in self.inputs or not self.active.isdisjoint(self._earlier_writes(op, buffer)))
        ]

    @cached_property
    def rewritten(self) -> list[Value]:
        """The buffers whose gradient changes as the kernel runs: those that it updates in place, or reads back."""
        return [
            buffer
            for buffer in self.structure.params_among(list(self.writes))
            if (buffer in self.inputs and buffer in self.outputs)
            or any(self._earlier_writes(load, buffer) for load in self.loads_of(buffer))
        ]

    def check(self) -> None:
        """Raises CompileError at the first op that a gradient cannot pass."""
        for op in self.structure.ops:
            is_active = not self.active.isdisjoint(op.results)
            if isinstance(row := DERIVATIVES[op.code], Refused) and (is_active or self._may_hide_a_write(op)):
                raise no_gradient(
                    op, f"{row.what} has no derivative, and a gradient passes through it", _WAY_OUT
                )
            if op.code in READS | WRITES:
                self._check_access(op, is_active)

    def _may_hide_a_write(self, op: Op) -> bool:
        is_impure = op.code is Opcode.INLINE_ASM and not op.is_pure
        return is_impure and any(
            each in self.varied or each in self.outputs for each in (*op.operands, *self.buffers(op))
        )

    def _check_access(self, op: Op, is_active: bool) -> None:
        if op.code in ATOMICS and is_active:
            message = (
                "a gradient passes through the result of an atomic, which depends on the order of programs"
            )
            raise no_gradient(op, message, "finish the sum in one kernel, and use it in the next")
        for buffer in self.buffers(op):
            carries = is_active or (op.code in WRITES and self._carries(buffer))
            if carries and op.code in ATOMICS and op.attrs.get("kind") != Combine.ADD:
                message = (
                    f"of the atomics only an addition has a derivative, and `{buffer.name}` has a gradient"
                )
                raise no_gradient(
                    op, message, "store each program's part, and combine them in another kernel"
                )
            if carries and (
                buffer.type.is_list or not buffer.dtype.is_float or op.operands[0].dtype != buffer.dtype
            ):
                through = (
                    "a list" if buffer.type.is_list else "memory that is read or written as another type"
                )
                raise no_gradient(
                    op, f"a gradient cannot pass through {through}, as `{buffer.name}` is", _WAY_OUT
                )
            if carries and buffer in self.rewritten and self.structure.communicates:
                message = (
                    f"programs that synchronise may pass values through `{buffer.name}`, which has a gradient"
                )
                raise no_gradient(
                    op, message, "split the kernel in two where the programs wait for one another"
                )

    def _carries(self, buffer: Value) -> bool:
        return buffer in self.rewritten or not self.active.isdisjoint(self.writes[buffer])


def _can_carry(value: Value) -> bool:
    return value.type.is_number and value.dtype is not DType.BOOL


def _reachable(starts: Iterable[Node], edges: Mapping[Node, list[Node]]) -> set[Node]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
