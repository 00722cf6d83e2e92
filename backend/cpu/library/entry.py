"""Prints an instance's host program as LLVM IR for its two public functions: the launch, and the workspace's size."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from llvmlite import ir

from ....ir import expr
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.lists import MAX_ITEMS, length_of, sharing_of
from ....ir.optional import is_about_presence, presence_of
from ....ir.packages import Instance
from ....ir.plans import ADDRESS_SPACE, SCRATCH_ALIGNMENT, Binary, Contract
from ....ir.signature import Signature
from ....ir.targets import CPU_CORES
from ...host.lower import ARCH, Lowering, Rung
from ...host.program import (
    Argument,
    Branch,
    Compute,
    Integer,
    Parameter,
    Pointer,
    Refuse,
    RunStep,
    Statement,
    Table,
    TakeScratch,
)
from ...host.values import Value
from ..llvm import I8, I64, LlvmType, Register, element_type
from ..words import Word
from .device import RECORD_BYTES, Job, run_job, target_number
from .values import I128, ValuePrinter
from .writing import Field, Status, Writer

SIZE_SUFFIX = "_workspace_size"
_OF_A_BUFFER = ("address", "extent", "before")


class StepInLibrary(NamedTuple):
    symbol: str
    faults: bytes
    shared_from: int | None
    """The fewest programs for which waking the caller's threads pays. None if the step must run on one thread."""


Steps = Mapping[tuple[Binary, str], StepInLibrary]
"""The steps, keyed by binary and IR text, since equal code may come from different source lines."""


class Entry(NamedTuple):
    name: str
    signature: Signature
    instance: Instance
    targets: Sequence[str]
    """The targets of one machine, the best first."""

    def lowering(self, *, has_buffers: bool) -> Lowering:
        # A C caller gives each pointer's length, so no element lies below its address.
        zero = (expr.before,) if has_buffers else (expr.before, expr.extent, expr.address)
        known = {leaf(param.name): 0 for param in self.signature.params for leaf in zero}
        if self.signature.derivation and not has_buffers:
            # Its scratch memory may be as large as a gradient, so its size function takes the buffers' lengths.
            for name in (param.name for param in self.signature.params if not param.is_list):
                del known[expr.extent(name)]
                known[expr.address(name)] = SCRATCH_ALIGNMENT
        # Assume the worst of a list's values and overlaps, since no native plan gains much from knowing them.
        lists = [param.name for param in self.signature.params if param.is_list]
        known |= {expr.arg(leaf): 1 for name in lists for leaf in (name, sharing_of(name))}
        if not has_buffers:
            known |= {expr.arg(presence_of(p.name)): 1 for p in self.signature.params if p.is_optional}
        return Lowering(self.signature, self.instance.bindings, known | {expr.SM_COUNT: CPU_CORES})

    def rungs(self) -> Iterator[Rung]:
        for number, target in enumerate(self.targets, 1):
            for variant in self.instance.targets[target]:
                yield Rung(variant, (expr.equal(ARCH, number),))


def define_entry(module: ir.Module, entry: Entry, library: str, machine: str, steps: Steps) -> None:
    _Launch(module, entry, library, machine, steps).define()
    _Size(module, entry, library, machine).define()


def _c_type(dtype: DType) -> LlvmType:
    return I8 if dtype is DType.BOOL else element_type(dtype)


class _Function(ABC):
    """What the launch and size functions share: their parameters and values, and the order of the statements."""

    def __init__(
        self, module: ir.Module, entry: Entry, library: str, machine: str, *, launches: bool
    ) -> None:
        self._entry, self._library, self._lowering = entry, library, entry.lowering(has_buffers=launches)
        types = dict.fromkeys(map(expr.grid, range(0 if entry.signature.grid else 3)), I64)
        for name, _, is_pointer, is_list, *_ in entry.signature.params:
            if is_list:
                arrays = ([("items", name)] + [("extents", name)] * is_pointer) * launches
                types |= dict.fromkeys([*arrays, expr.arg(length_of(name))], I64)
            elif not is_pointer:
                types[expr.arg(name)] = _c_type(self._lowering.dtypes[name])
            elif launches:
                types |= {expr.address(name): I64, expr.extent(name): I64}
            elif entry.signature.derivation:
                types[expr.extent(name)] = I64
        name = entry.name + SIZE_SUFFIX * (not launches)
        self.code = Writer(module, machine, name, [I64, *types.values()], is_public=True)
        self._given: dict[Expr, Register] = dict(zip(types, self.code.function.args[1:], strict=True))
        self.values = ValuePrinter(self.code, self._leaf)

    def _leaf(self, leaf: Expr) -> Register:
        match leaf:
            case ("device", _):
                return target_number(self.code, self._library).value
            case ("extent", _):
                return self.code.lanewise("umin", self._given[leaf], I64(ADDRESS_SPACE))
            case ("arg", name) if not self._lowering.dtypes[name].is_signed:
                return self.code.zext(self._given[leaf], I128)
        return self._given[leaf]

    def _word(self, value: Value) -> Word:
        return Word(self.code, self.values.of(value))

    def _print_program(
        self, contract: Contract, rungs: Sequence[Rung], otherwise: Sequence[Refuse] = ()
    ) -> None:
        if self._entry.signature.grid:
            statements, sizes = self._lowering.source_grid()
            self._print(statements)
            self._given |= {expr.grid(axis): self.values.of(size) for axis, size in enumerate(sizes)}
        self._print(self._lowering.program(contract, rungs, otherwise))

    def _print(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Compute):
                self.values.of(statement.value)
            elif isinstance(statement, Refuse):
                with self.values.branch(statement.when):
                    self._refuse(statement)
            elif isinstance(statement, Branch):
                with self.values.branch(statement.when):
                    self._take(statement.block)

    def _workspace(self, block: Sequence[Statement], workers: Word) -> tuple[Word, Word, int]:
        """The bytes of the whole workspace, of the plan's scratch at its start, and of each worker's part."""
        (take,) = (each for each in block if isinstance(each, TakeScratch))
        tiles = max(_binary(each).scratch_bytes for each in block if isinstance(each, RunStep))
        part = math.ceil((RECORD_BYTES + tiles) / SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        scratch = self.code.least(self._word(take.size), ADDRESS_SPACE)  # No workspace is so large.
        return scratch + workers * part + (SCRATCH_ALIGNMENT - 1), scratch, part

    @abstractmethod
    def _refuse(self, refusal: Refuse) -> None: ...

    @abstractmethod
    def _take(self, block: Sequence[Statement]) -> None: ...


class _Launch(_Function):
    def __init__(self, module: ir.Module, entry: Entry, library: str, machine: str, steps: Steps) -> None:
        super().__init__(module, entry, library, machine, launches=True)
        self._steps, self._cpu = steps, self.code.parameters[0]
        most = max(len(step.arguments) for rung in entry.rungs() for step in rung.variant.plan.steps)
        self._job, self._arguments = self.code.on_stack(len(Job)), self.code.on_stack(3 + 3 * most)

    def define(self) -> None:
        code, cpu, entry = self.code, self._cpu, self._entry
        with code.when(cpu.equals(0)):
            code.give(Status.BAD_ARGUMENT)
        self._workers = code.choose(cpu[Field.PARALLEL_FOR], cpu[Field.WORKERS].as_int(), 1)
        with code.when(self._workers < 1):
            code.fail(cpu, Status.BAD_ARGUMENT, "there is a `parallel_for`, but `workers` is less than 1")
        for table in self._lowering.tables.values():
            self._read_list(table)
        for name in (param.name for param in entry.signature.params if param.is_optional):
            address, extent = (Word(code, self._given[leaf(name)]) for leaf in (expr.address, expr.extent))
            self._given[expr.arg(presence_of(name))] = code.choose(address, code.word(1), 0).value
            self._given[expr.extent(name)] = code.choose(address, extent, 0).value
        no_code = (
            f"`{entry.signature.name}` has no code for this processor, only for {', '.join(entry.targets)}: "
            "compile it with another `--arch`"
        )
        self._print_program(entry.instance.contract, [*entry.rungs()], [self._lowering.no_code(1, no_code)])
        code.unreachable()

    def _table_words(self, table: Table) -> list[Word]:
        leaves = ("items", table.name), ("extents", table.name), expr.arg(length_of(table.name))
        return [Word(self.code, self._given.get(leaf, I64(0))) for leaf in leaves]

    def _read_list(self, table: Table) -> None:
        code, name, (items, extents, count) = self.code, table.name, self._table_words(table)

        def refuse(is_bad: Word, message: str) -> None:
            with code.when(is_bad):
                code.fail(self._cpu, Status.BAD_ARGUMENT, message)

        refuse((count < 0) | (count > MAX_ITEMS), f"`{name}` has more than {MAX_ITEMS} items")
        is_null = items.equals(0) | (extents.equals(0) if table.is_of_pointers else 0)
        refuse(is_null & (count > 0), f"`{name}` is NULL, and its count is not 0")
        if table.is_of_pointers:
            bits, largest = code.variable(0), code.variable(0)
            with code.counting(count) as index:
                address, extent = items[index], extents[index]
                refuse(address.equals(0) & extent.differs(0), f"a member of `{name}` is NULL with a length")
                refuse(
                    (extent < 0) | (extent > ADDRESS_SPACE), f"a member of `{name}` is past the address space"
                )
                bits.set(bits | address)
                largest.set(code.most(largest, extent))
            self._given |= {expr.address(name): bits.value, expr.extent(name): largest.value}

    def _refuse(self, refusal: Refuse) -> None:
        self.code.fail(self._cpu, Status[refusal.cause.name], refusal.message)

    def _take(self, block: Sequence[Statement]) -> None:
        self._print(block)
        if steps := [each for each in block if isinstance(each, RunStep)]:
            scratch = self._take_workspace(block)
            for step in steps:
                with self.values.branch(step.when):
                    self._run(step, scratch)
        self.code.give(Status.OK)

    def _take_workspace(self, block: Sequence[Statement]) -> Word:
        code, cpu = self.code, self._cpu
        needed, scratch_bytes, part = self._workspace(block, self._workers)
        with code.when(cpu[Field.WORKSPACE].equals(0) | (cpu[Field.WORKSPACE_SIZE] < needed)):
            message = f"the workspace is NULL or too small: `{self._entry.name}{SIZE_SUFFIX}` gives its size"
            code.fail(cpu, Status.BAD_SCRATCH, message)
        scratch = (cpu[Field.WORKSPACE] + (SCRATCH_ALIGNMENT - 1)) & -SCRATCH_ALIGNMENT
        self._job[Job.PARTS], self._job[Job.PART_BYTES] = scratch + scratch_bytes, part
        return scratch

    def _run(self, step: RunStep, scratch: Word) -> None:
        code, job, own = self.code, self._job, self._steps[_binary(step), str(step.ir)]
        x, y, z = map(self._word, step.grid)
        words = [x, y, z, *(word for argument in step.arguments for word in self._words(argument, scratch))]
        for place, word in enumerate(words):
            self._arguments[place] = word
        job[Job.CODE], job[Job.FAULTS] = code.elsewhere(own.symbol), code.data(own.faults)
        job[Job.ARGUMENTS], job[Job.PROGRAMS] = self._arguments, (programs := x * y * z)
        is_shared = code.word(0) if own.shared_from is None else programs >= own.shared_from
        job[Job.WORKERS] = code.choose(is_shared, self._workers, 1)
        status = run_job(code, self._library, self._cpu, job)
        with code.when(status.differs(Status.OK)):
            code.give(status)

    def _words(self, argument: Argument, scratch: Word) -> list[Word]:
        code, word = self.code, self._word
        match argument:
            case Table():
                return self._table_words(argument)
            case Parameter(name=name) if name not in (param.name for param in self._entry.signature.params):
                return [Word(code, self._given[expr.arg(name)])]  # A list's length, or an option's flag.
            case Parameter(name=name):
                bits = code.bitcast(
                    self._given[expr.arg(name)], ir.IntType(8 * self._lowering.dtypes[name].bytes)
                )
                return [Word(code, code.zext(bits, I64))]
            case Pointer(is_in_scratch=is_in_scratch, address=address, before=before, extent=extent):
                return [
                    scratch + word(address) if is_in_scratch else word(address),
                    word(before),
                    word(extent),
                ]
        assert isinstance(argument, Integer)
        return [word(argument.value)]


class _Size(_Function):
    """The size function.

    It is given no buffers, so it returns the largest workspace among the variants whose other facts hold.
    """

    def __init__(self, module: ir.Module, entry: Entry, library: str, machine: str) -> None:
        super().__init__(module, entry, library, machine, launches=False)
        self._workers = self.code.most(self.code.parameters[0].as_int(), 1)
        self._largest, self._end = self.code.variable(0), self.code.append_basic_block()
        self._after_refusal = self._end

    def define(self) -> None:
        self._print_program(Contract((), ()), [*map(_for_any_buffers, self._entry.rungs())])
        self.code.branch(self._end)
        self.code.position_at_end(self._end)
        self.code.give(self._largest)

    def _refuse(self, refusal: Refuse) -> None:
        self.code.branch(self._after_refusal)

    def _take(self, block: Sequence[Statement]) -> None:
        code = self.code
        if not any(isinstance(each, RunStep) for each in block):
            code.branch(self._end)
            return
        self._after_refusal = code.append_basic_block()
        self._print(block)
        self._largest.set(code.most(self._largest, self._workspace(block, self._workers)[0]))
        code.branch(self._after_refusal)
        code.position_at_end(self._after_refusal)
        self._after_refusal = self._end


def _for_any_buffers(rung: Rung) -> Rung:
    plan = rung.variant.plan
    guard = tuple(
        fact
        for fact in plan.guard
        if all(leaf[0] not in _OF_A_BUFFER for leaf in expr.leaves_of(fact)) and not is_about_presence(fact)
    )
    return rung._replace(variant=rung.variant._replace(plan=plan._replace(guard=guard)))


def _binary(step: RunStep) -> Binary:
    assert isinstance(step.code, Binary)
    return step.code
