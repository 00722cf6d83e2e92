"""Prints an instance's host program as its two public functions, for one machine."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from llvmlite import ir

from ....ir import expr
from ....ir.dtypes import DType
from ....ir.expr import Expr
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
    TakeScratch,
)
from ..llvm import I8, I32, I64, POINTER, LlvmType, Register, element_type
from .device import RECORD_BYTES, Device, Job
from .values import I128, ValuePrinter
from .writing import Field, Status, Writer, declared

SIZE_SUFFIX = "_workspace_size"
_STEP = ir.FunctionType(I32, [POINTER, I64, I64, POINTER, POINTER])
_OF_A_BUFFER = ("address", "extent", "before")


class StepInLibrary(NamedTuple):
    symbol: str
    faults: bytes
    shared_from: int | None
    """From how many programs it is worth waking the caller's threads. None if it has to stay on one."""


Steps = Mapping[tuple[Binary, str], StepInLibrary]
"""By binary and IR text, since equal code may come from different lines."""


class Entry(NamedTuple):
    name: str
    signature: Signature
    instance: Instance
    targets: Sequence[str]
    """Those of one machine, the best first."""

    def lowering(self, *, has_buffers: bool) -> Lowering:
        # A C caller gives a pointer's length, and nothing below it.
        zero = (expr.before,) if has_buffers else (expr.before, expr.extent, expr.address)
        known = {leaf(param.name): 0 for param in self.signature.params for leaf in zero}
        return Lowering(self.signature, self.instance.bindings, known | {expr.SM_COUNT: CPU_CORES})

    def rungs(self) -> Iterator[Rung]:
        for number, target in enumerate(self.targets, 1):
            for variant in self.instance.targets[target]:
                yield Rung(variant, (expr.equal(ARCH, number),))


def define_entry(module: ir.Module, entry: Entry, library: str, machine: str, steps: Steps) -> None:
    device = Device(module, library, machine)
    _Launch(module, entry, device, machine, steps).define()
    _Size(module, entry, device, machine).define()


def _c_type(dtype: DType) -> LlvmType:
    return I8 if dtype is DType.BOOL else element_type(dtype)


class _Function:
    """What the two have in common: their parameters, the values of those, and the order of the statements."""

    def __init__(
        self, module: ir.Module, entry: Entry, device: Device, machine: str, *, launches: bool
    ) -> None:
        self._entry, self._device, self._lowering = entry, device, entry.lowering(has_buffers=launches)
        types: dict[Expr, LlvmType] = {
            expr.grid(axis): I64 for axis in range(0 if entry.signature.grid else 3)
        }
        for name, _, is_pointer in entry.signature.params:
            if not is_pointer:
                types[expr.arg(name)] = _c_type(self._lowering.dtypes[name])
            elif launches:
                types |= {expr.address(name): I64, expr.extent(name): I64}
        result, first = (I32, POINTER) if launches else (I64, I32)
        function_type = ir.FunctionType(result, [first, *types.values()])
        function = declared(module, entry.name + SIZE_SUFFIX * (not launches), function_type, "")
        self._first, *rest = function.args
        self._given: dict[Expr, Register] = dict(zip(types, rest, strict=True))
        self.b = Writer(function, machine)
        self.values = ValuePrinter(self.b, self._leaf)

    def _leaf(self, leaf: Expr) -> Register:
        b = self.b
        match leaf:
            case ("device", _):
                return b.call(self._device.target_number, [])
            case ("extent", _):
                return b.lanewise("umin", self._given[leaf], I64(ADDRESS_SPACE))
            case ("arg", name) if not self._lowering.dtypes[name].is_signed:
                return b.zext(self._given[leaf], I128)
        return self._given[leaf]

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

    def _workspace_bytes(
        self, block: Sequence[Statement], workers: Register
    ) -> tuple[Register, Register, int]:
        """In all, in 128 bits; of the plan's scratch; and of each worker's part, which follow that."""
        b, (take,) = self.b, (each for each in block if isinstance(each, TakeScratch))
        tiles = max(_binary(each).scratch_bytes for each in block if isinstance(each, RunStep))
        part = math.ceil((RECORD_BYTES + tiles) / SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        parts = b.add(b.mul(b.zext(workers, I128), I128(part)), I128(SCRATCH_ALIGNMENT - 1))
        return b.add(self.values.of(take.size, I128), parts), self.values.of(take.size), part

    def _refuse(self, refusal: Refuse) -> None:
        raise NotImplementedError

    def _take(self, block: Sequence[Statement]) -> None:
        raise NotImplementedError


class _Launch(_Function):
    def __init__(self, module: ir.Module, entry: Entry, device: Device, machine: str, steps: Steps) -> None:
        super().__init__(module, entry, device, machine, launches=True)
        self._steps, self._cpu = steps, self._first
        most = max(len(step.arguments) for rung in entry.rungs() for step in rung.variant.plan.steps)
        self._job, self._arguments = self.b.words(len(Job)), self.b.words(3 + 3 * most)

    def define(self) -> None:
        b, cpu, entry = self.b, self._cpu, self._entry
        with b.rarely(b.is_null(cpu)):
            b.ret(I32(Status.BAD_ARGUMENT))
        is_alone = b.is_null(b.read(cpu, Field.PARALLEL_FOR, POINTER))
        self._workers = b.select(is_alone, I64(1), b.sext(b.read(cpu, Field.WORKERS, I32), I64))
        with b.rarely(b.icmp_signed("<", self._workers, I64(1))):
            b.fail(cpu, Status.BAD_ARGUMENT, "there is a `parallel_for`, but `workers` is less than 1")
        no_code = (
            f"`{entry.signature.name}` has no code for this processor, only for {', '.join(entry.targets)}: "
            "compile it with another `--arch`"
        )
        self._print_program(entry.instance.contract, [*entry.rungs()], [self._lowering.no_code(1, no_code)])
        b.unreachable()

    def _refuse(self, refusal: Refuse) -> None:
        self.b.fail(self._cpu, Status[refusal.cause.name], refusal.message)

    def _take(self, block: Sequence[Statement]) -> None:
        b = self.b
        self._print(block)
        if steps := [each for each in block if isinstance(each, RunStep)]:
            scratch = self._take_workspace(block)
            for step in steps:
                with self.values.branch(step.when):
                    self._run(step, scratch)
        b.ret(I32(Status.OK))

    def _take_workspace(self, block: Sequence[Statement]) -> Register:
        b, cpu = self.b, self._cpu
        needed, scratch_bytes, part = self._workspace_bytes(block, self._workers)
        start, size = b.read(cpu, Field.WORKSPACE), b.zext(b.read(cpu, Field.WORKSPACE_SIZE), I128)
        with b.rarely(b.or_(b.icmp_unsigned("==", start, I64(0)), b.icmp_unsigned("<", size, needed))):
            message = f"the workspace is NULL or too small: `{self._entry.name}{SIZE_SUFFIX}` gives its size"
            b.fail(cpu, Status.BAD_SCRATCH, message)
        scratch = b.and_(b.add(start, I64(SCRATCH_ALIGNMENT - 1)), I64(-SCRATCH_ALIGNMENT))
        b.write(self._job, Job.PARTS, b.add(scratch, scratch_bytes))
        b.write(self._job, Job.PART_BYTES, I64(part))
        return scratch

    def _run(self, step: RunStep, scratch: Register) -> None:
        b, own = self.b, self._steps[_binary(step), str(step.ir)]
        x, y, z = map(self.values.of, step.grid)
        words = [x, y, z, *(word for argument in step.arguments for word in self._words(argument, scratch))]
        for place, word in enumerate(words):
            b.write(self._arguments, place, word)
        programs, workers = b.mul(b.mul(x, y), z), I64(1)
        if own.shared_from is not None:
            workers = b.select(b.icmp_signed(">=", programs, I64(own.shared_from)), self._workers, workers)
        for field, value in (
            (Job.CODE, declared(b.module, own.symbol, _STEP)),
            (Job.ARGUMENTS, self._arguments),
            (Job.PROGRAMS, programs),
            (Job.WORKERS, workers),
            (Job.FAULTS, b.data(own.faults)),
        ):
            b.write(self._job, field, value)
        status = b.call(self._device.run, [self._cpu, self._job])
        with b.rarely(b.icmp_signed("!=", status, I32(Status.OK))):
            b.ret(status)

    def _words(self, argument: Argument, scratch: Register) -> list[Register]:
        b, of = self.b, self.values.of
        match argument:
            case Parameter(name=name):
                given = self._given[expr.arg(name)]
                return [b.zext(b.bitcast(given, ir.IntType(8 * self._lowering.dtypes[name].bytes)), I64)]
            case Pointer(is_in_scratch=is_in_scratch, address=address, before=before, extent=extent):
                return [b.add(scratch, of(address)) if is_in_scratch else of(address), of(before), of(extent)]
        assert isinstance(argument, Integer)
        return [of(argument.value)]


class _Size(_Function):
    """It has no buffers to look at, so it gives the most that any variant needs whose other facts hold."""

    def __init__(self, module: ir.Module, entry: Entry, device: Device, machine: str) -> None:
        super().__init__(module, entry, device, machine, launches=False)
        self._largest, self._leave = self.b.words(1), self.b.append_basic_block()
        self._after = self._leave

    def define(self) -> None:
        b = self.b
        b.write(self._largest, 0, I64(0))
        self._workers = b.lanewise("smax", b.sext(self._first, I64), I64(1))
        self._print_program(Contract((), ()), [*map(_for_any_buffers, self._entry.rungs())])
        b.branch(self._leave)
        b.position_at_end(self._leave)
        b.ret(b.read(self._largest, 0))

    def _refuse(self, refusal: Refuse) -> None:
        self.b.branch(self._after)

    def _take(self, block: Sequence[Statement]) -> None:
        b = self.b
        if not any(isinstance(each, RunStep) for each in block):
            b.branch(self._leave)
            return
        self._after = b.append_basic_block()
        self._print(block)
        needed = b.trunc(
            b.lanewise("umin", self._workspace_bytes(block, self._workers)[0], I128(2**64 - 1)), I64
        )
        b.write(self._largest, 0, b.lanewise("umax", needed, b.read(self._largest, 0)))
        b.branch(self._after)
        b.position_at_end(self._after)
        self._after = self._leave


def _for_any_buffers(rung: Rung) -> Rung:
    plan = rung.variant.plan
    guard = tuple(
        fact for fact in plan.guard if all(leaf[0] not in _OF_A_BUFFER for leaf in expr.leaves_of(fact))
    )
    return rung._replace(variant=rung.variant._replace(plan=plan._replace(guard=guard)))


def _binary(step: RunStep) -> Binary:
    assert isinstance(step.code, Binary)
    return step.code
