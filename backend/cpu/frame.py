"""The frame of a step's LLVM function: its arguments, its workspace, and its exits for faults and interrupts.

`ir/native.py` has the calling convention.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from ...ir.analysis.dataflow import waiting_loops
from ...ir.analysis.structure import Structure
from ...ir.dtypes import DType
from ...ir.native import WORKSPACE_ALIGNMENT, Outcome, Worker
from ...ir.nodes import Function, Op, Value
from ...ir.processors import Processor
from .llvm import I1, I8, I32, I64, POINTER, Builder, LlvmType, Register, element_type

WORK_BETWEEN_POLLS = 2**22
"""Roughly how many vector instructions run between checks for Ctrl-C."""
_GOLDEN = 0x9E3779B97F4A7C15
_MEMBER_SHIFT, _MEMBER_BITS = 40, 24
_SCATTER = _GOLDEN >> _MEMBER_SHIFT | 1
"""A list member's origin is its list's, plus its index times this in the high bits.

That scatters the members, so that a stray offset from one does not land in another.
"""


class Buffer(NamedTuple):
    """One argument's memory. A pointer into it is an i64: the element's number plus the buffer's `origin`."""

    position: Register
    """The argument's position among the parameters. For a list's member, the high half has its index."""
    origin: Register
    """Zero, unless some pointer may come from several buffers.

    Their origins then lie far apart, to identify the buffer.
    """
    address: Register
    """The address of the lowest element."""
    lowest: Register
    """The pointer to that element."""
    size: Register
    zero: Register
    """The argument's own address, as a number."""


class Table(NamedTuple):
    """A list parameter."""

    position: int
    origin: int
    items: Register
    extents: Register
    length: Register


class Room(NamedTuple):
    """A slot in the workspace, the per-thread memory that holds large tiles."""

    start: int
    size: int


class Workspace:
    MARGIN = 512
    """Spare bytes after the last room, since a vector load may read past a tile's end."""

    def __init__(self) -> None:
        self.size = 0
        self.taken: list[Room] = []
        self._free: defaultdict[int, list[Room]] = defaultdict(list)

    def take(self, size: int) -> Room:
        # An extra cache line keeps tiles of equal size from mapping to the same cache sets.
        size += -size % WORKSPACE_ALIGNMENT + WORKSPACE_ALIGNMENT
        if not self._free[size]:
            self._free[size].append(Room(self.size, size))
            self.size += size
        self.taken.append(self._free[size].pop())
        return self.taken[-1]

    def release(self, since: int, but_for: set[Room]) -> None:
        """Frees the rooms that were taken after the first `since`, except those in `but_for`."""
        recent = self.taken[since:]
        self.taken[since:] = [room for room in recent if room in but_for]
        for room in recent:
            if room not in but_for:
                self._free[room.size].append(room)


def memory_type(dtype: DType) -> LlvmType:
    return I8 if dtype is DType.BOOL else element_type(dtype)


def new_function(
    module: ir.Module, name: str, result: LlvmType, params: Sequence[LlvmType], processor: Processor
) -> Builder:
    function = ir.Function(module, ir.FunctionType(result, params), name)
    function.attributes.add("nounwind")
    return Builder(function.append_basic_block(), processor)


class Frame:
    def __init__(self, function: Function, processor: Processor, symbol: str) -> None:
        self.structure = Structure(function)
        self.b = b = new_function(ir.Module(), symbol, I32, [POINTER, I64, I64, POINTER, POINTER], processor)
        self._arguments, self.first, self.end, self.worker, self._workspace = b.function.args
        self._workspace.add_attribute("noalias")
        self.workspace = Workspace()
        self._sites = {op: site for site, op in enumerate(self.structure.ops)}
        self._words = 0
        self.grid = [self._argument(I32) for _ in range(3)]
        self.buffers: dict[Value, Buffer] = {}
        self.tables: dict[Value, Table] = {}
        self.params = {param: self._bind(position, param) for position, param in enumerate(function.params)}
        self.program: Register = None
        self.program_ids: Sequence[Register] = ()
        self.spare = [self._variable(ir.ArrayType(I64, processor.lanes)) for _ in range(3)]
        """Stack slots that each hold a vector briefly, so that its lanes can be indexed at run time."""
        self._work_left = self._variable(I64)
        b.store(I64(WORK_BETWEEN_POLLS), self._work_left)
        self.waiting_loops = waiting_loops(function)
        self.changes = self._variable(I64)
        """Counts writes, so that a waiting loop can tell whether anything has changed."""
        b.store(I64(0), self.changes)
        self._fault_exit: tuple[ir.Block, list[Register]] | None = None

    def _variable(self, type_: LlvmType) -> Register:
        slot = self.b.alloca(type_)
        slot.type = POINTER
        return slot

    def _argument(self, type_: LlvmType) -> Register:
        self._words += 1
        return self.b.load(self.b.at(self._arguments, I64, I64(self._words - 1)), typ=type_)

    def _bind(self, position: int, param: Value) -> Register:
        b = self.b
        if param.type.is_number:
            stored = self._argument(memory_type(param.dtype))
            return b.icmp_unsigned("!=", stored, I8(0)) if param.dtype is DType.BOOL else stored
        roots = (self.structure.roots(op.operands[0]) for op in self.structure.ops if op.operands)
        is_mixed = any(len(each) > 1 and param in each for each in roots)
        origin = ((position + 1) * _GOLDEN + 2**63) % 2**64 - 2**63 if is_mixed else 0
        if param.type.is_list:
            self.tables[param] = Table(position, origin, *map(self._argument, (POINTER, POINTER, I64)))
            return I64(origin)
        address, before, extent = self._argument(POINTER), self._argument(I64), self._argument(I64)
        lowest = b.at(address, memory_type(param.dtype), b.neg(before))
        reach = b.sub(I64(origin), before), b.add(before, extent)
        self.buffers[param] = Buffer(I64(position), I64(origin), lowest, *reach, b.ptrtoint(address, I64))
        return I64(origin)

    def has_members(self, pointer: Value) -> bool:
        return any(root.type.is_list for root in self.structure.roots(pointer))

    def buffers_of(self, pointer: Value, lane: Register) -> list[Buffer]:
        """A buffer for each parameter that the pointer may come from.

        For a list, it is the member that `lane` points into.
        """
        return [self.buffer_in(root, pointer.dtype, lane) for root in self.structure.roots(pointer)]

    def buffer_in(self, root: Value, dtype: DType, lane: Register) -> Buffer:
        buffer = self._member(self.tables[root], lane) if root.type.is_list else self.buffers[root]
        return buffer if dtype.bytes == root.dtype.bytes else self._viewed(buffer, root.dtype, dtype)

    def member_origin(self, table: Table, index: Register) -> Register:
        return self.b.add(I64(table.origin), self.b.shl(self.b.mul(index, I64(_SCATTER)), I64(_MEMBER_SHIFT)))

    def _member(self, table: Table, lane: Register) -> Buffer:
        """The member of a list that the pointer `lane` came from, or an empty buffer if it is near none."""
        b = self.b
        high = b.lshr(
            b.add(b.sub(lane, I64(table.origin)), I64(2 ** (_MEMBER_SHIFT - 1))), I64(_MEMBER_SHIFT)
        )
        index = b.and_(b.mul(high, I64(pow(_SCATTER, -1, 2**_MEMBER_BITS))), I64(2**_MEMBER_BITS - 1))
        exists = b.icmp_unsigned("<", index, table.length)

        def word(words: Register) -> Register:
            loaded = b.load(b.select(exists, b.at(words, I64, index), self._arguments), typ=I64)
            loaded.set_metadata("invariant.load", b.module.add_metadata([]))
            return b.select(exists, loaded, I64(0))

        zero, origin = word(table.items), self.member_origin(table, b.select(exists, index, I64(0)))
        position = b.or_(I64(table.position), b.shl(index, I64(32)))
        return Buffer(position, origin, b.inttoptr(zero, POINTER), origin, word(table.extents), zero)

    def _viewed(self, buffer: Buffer, own: DType, dtype: DType) -> Buffer:
        """The buffer's bytes as whole elements of another width.

        Element 0 is the one that contains the buffer's address.
        """
        b, shift, start = self.b, I64(dtype.bytes.bit_length() - 1), self.b.ptrtoint(buffer.address, I64)
        first = b.lshr(b.add(start, I64(dtype.bytes - 1)), shift)
        end = b.lshr(b.add(start, b.mul(buffer.size, I64(own.bytes))), shift)
        return buffer._replace(
            address=b.at(buffer.address, I8, b.sub(b.shl(first, shift), start)),
            lowest=b.add(buffer.origin, b.sub(first, b.lshr(buffer.zero, shift))),
            size=b.lanewise("usub.sat", end, first),
        )

    def address_of(self, room: Room) -> Register:
        return self.b.at(self._workspace, I8, I64(room.start))

    def helper(
        self, name: str, result: LlvmType, params: Sequence[LlvmType], build: Callable[[Builder], None]
    ) -> ir.Function:
        """A function of the module's own, which is built on its first use."""
        module, name = self.b.module, f"teenyc.{name}"
        if name not in module.globals:
            b = new_function(module, name, result, params, self.b.processor)
            b.function.linkage = "internal"
            b.function.attributes.add("noinline")
            build(b)
        return module.globals[name]

    def fault(self, op: Op, value: Register | None = None, detail: Register | None = None) -> None:
        """Ends the current block with a jump to the code that records a fault and returns."""
        b = self.b
        if self._fault_exit is None:
            block = b.function.append_basic_block("fault")
            with b.goto_block(block):
                record = [b.phi(I64) for _ in range(3)]
                fields = (Worker.SITE, Worker.VALUE, Worker.DETAIL, Worker.PROGRAM)
                for field, word in zip(fields, [*record, self.program], strict=True):
                    b.store(word, b.at(self.worker, I64, I64(field)))
                b.ret(I32(Outcome.FAULT))
            self._fault_exit = block, record
        block, record = self._fault_exit
        for phi, word in zip(record, (I64(self._sites[op]), value, detail), strict=True):
            phi.add_incoming(I64(0) if word is None else word, b.block)
        b.branch(block)

    def forbid(self, op: Op, bad: Register, *shown: tuple[Register, DType]) -> None:
        """Faults if any lane is bad. The first such lane of each of `shown` goes into the record."""
        b = self.b
        with b.rarely(b.any(bad)):
            words = []
            for numbers, dtype in shown:
                if isinstance(numbers.type, ir.VectorType):
                    numbers = b.extract_element(numbers, b.lanewise("cttz", b.bits_of(bad), I1(1)))
                words.append((b.sext if dtype.is_signed else b.zext)(numbers, I64))
            self.fault(op, *words)

    def count(self, work: Register) -> Register:
        """Counts work done, and returns how much is left before the next poll."""
        left = self.b.sub(self.b.load(self._work_left, typ=I64), work)
        self.b.store(left, self._work_left)
        return left

    def spend(self, work: Register) -> None:
        """Counts work done, and now and then asks the launcher whether to go on."""
        b, left = self.b, self.count(work)
        with b.rarely(b.icmp_signed("<", left, I64(0))):
            b.store(I64(WORK_BETWEEN_POLLS), self._work_left)
            address = self._callback(Worker.POLL)
            with b.if_then(b.icmp_unsigned("!=", address, I64(0))):
                answer = self._call(address, I32, [self.worker])
                with b.if_then(b.icmp_unsigned("!=", answer, I32(0))):
                    b.ret(I32(Outcome.STOPPED))

    def print(self, op: Op, tile: Register) -> None:
        address = self._callback(Worker.PRINT)
        with self.b.if_then(self.b.icmp_unsigned("!=", address, I64(0))):
            self._call(address, ir.VoidType(), [self.worker, I64(self._sites[op]), self.program, tile])

    def _callback(self, field: Worker) -> Register:
        return self.b.load(self.b.at(self.worker, I64, I64(field)), typ=I64)

    def _call(self, address: Register, result: LlvmType, operands: Sequence[Register]) -> Register:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        return self.b.call(self.b.inttoptr(address, ir.PointerType(signature)), operands)
