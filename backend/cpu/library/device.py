"""The library's device: which of the built targets this processor runs, and how a step goes to the caller's threads."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from llvmlite import ir

from ....ir.native import WORKSPACE_ALIGNMENT, Outcome, Worker
from ...package import GENERATED
from ..llvm import I32, I64, POINTER, VOID, Register
from .cpuid import levels_present
from .writing import Field, Status, Writer, declared

RECORD_BYTES = WORKSPACE_ALIGNMENT
"""A worker's part of the workspace starts with the words of `Worker`, and then has its tiles."""
_TURNS = 8
"""How many times each worker comes back for programs, so that a slow one holds the others up little."""
_NO_FAULT = -1


class Job(IntEnum):
    """The words that describe one run of a step."""

    CODE = 0
    ARGUMENTS = 1
    PROGRAMS = 2
    PARTS = 3
    """The address of the first worker's part."""
    PART_BYTES = 4
    WORKERS = 5
    FAULTS = 6
    """The address of the step's table, from `faults.py`."""
    TURN = 7
    """How many programs a worker takes at once. This and the next are the device's own."""
    NEXT = 8


class Device:
    """One module's way to the device's functions, whose names all start with the library's."""

    def __init__(self, module: ir.Module, library: str, machine: str) -> None:
        self._module, self._library, self._machine = module, library, machine
        self.target_number = declared(module, f"{library}.target_number", ir.FunctionType(I32, []))
        """It counts the built targets from 1, and gives 0 if the processor can run none."""
        self.run = declared(module, f"{library}.run", ir.FunctionType(I32, [POINTER, POINTER]))
        """Takes a `teenyc_cpu` and a `Job`, and gives a `Status`."""

    def define(self, targets: Sequence[str], target_function: str) -> None:
        """`targets` has the best first."""
        self._module.add_named_metadata("llvm.ident", [GENERATED])
        self._define_target_number(targets)
        self._define_target_name(targets, target_function)
        self._define_run(self._task())

    def _define_target_number(self, targets: Sequence[str]) -> None:
        b = Writer(self.target_number, self._machine)
        if self._machine != "x86_64":
            b.ret(I32(1))
            return
        # In a virtual machine, asking takes longer than a small launch.
        known = ir.GlobalVariable(self._module, I32, "known_target")
        known.linkage, known.initializer = "internal", I32(-1)
        number = b.load_atomic(known, "monotonic", 4, typ=I32)
        with b.if_then(b.icmp_signed(">=", number, I32(0))):
            b.ret(number)
        number, present = I32(0), levels_present(b)
        for place, name in reversed([*enumerate(targets, 1)]):
            number = b.select(present[name], I32(place), number)
        b.store_atomic(number, known, "monotonic", 4)
        b.ret(number)

    def _define_target_name(self, targets: Sequence[str], name: str) -> None:
        b = Writer(declared(self._module, name, ir.FunctionType(POINTER, []), ""), self._machine)
        number, text = b.call(self.target_number, []), POINTER(None)
        for place, target in enumerate(targets, 1):
            text = b.select(b.icmp_signed("==", number, I32(place)), b.text(target), text)
        b.ret(text)

    def _task(self) -> Register:
        """One worker's share of a job. Programs are handed out in order, so the first that faults is always run."""
        task = declared(
            self._module, f"{self._library}.task", ir.FunctionType(VOID, [POINTER, I32]), "internal"
        )
        b, (job, worker) = Writer(task, self._machine), task.args
        record = _record(b, job, b.sext(worker, I64))
        programs, turn, counter = b.read(job, Job.PROGRAMS), b.read(job, Job.TURN), b.past(job, 8 * Job.NEXT)
        with b.forever():
            first = b.atomic_rmw("add", counter, turn, "monotonic")
            with b.if_then(b.icmp_unsigned(">=", first, programs)):
                b.ret_void()
            end = b.lanewise("umin", b.add(first, turn), programs)
            arguments = [
                b.read(job, Job.ARGUMENTS, POINTER),
                first,
                end,
                record,
                b.past(record, RECORD_BYTES),
            ]
            outcome = b.call_at(b.read(job, Job.CODE, POINTER), I32, arguments)
            with b.rarely(b.icmp_signed("!=", outcome, I32(Outcome.DONE))):
                b.atomic_rmw("xchg", counter, programs, "monotonic")
                b.ret_void()
        return task

    def _define_run(self, task: Register) -> None:
        b, (cpu, job) = Writer(self.run, self._machine), self.run.args
        programs = b.read(job, Job.PROGRAMS)
        workers = b.lanewise("umin", b.read(job, Job.WORKERS), programs)
        is_alone = b.icmp_signed("==", workers, I64(1))
        turn = b.lanewise("umax", b.udiv(programs, b.mul(workers, I64(_TURNS))), I64(1))
        b.write(job, Job.TURN, b.select(is_alone, programs, turn))
        b.write(job, Job.NEXT, I64(0))
        with b.repeat(workers) as each:
            for word, value in ((Worker.POLL, 0), (Worker.PRINT, 0), (Worker.PROGRAM, _NO_FAULT)):
                b.write(_record(b, job, each.index), word, I64(value))
        with b.if_else(is_alone) as (alone, together):
            with alone:
                b.call(task, [job, I32(0)])
            with together:
                arguments = [b.read(cpu, Field.POOL, POINTER), b.trunc(workers, I32), task, job]
                b.call_at(b.read(cpu, Field.PARALLEL_FOR, POINTER), VOID, arguments)

        earliest = b.words(1)
        b.write(earliest, 0, _record(b, job, I64(0)))
        with b.repeat(workers) as each:
            records = _record(b, job, each.index), b.read(earliest, 0, POINTER)
            is_earlier = b.icmp_unsigned("<", *(b.read(record, Worker.PROGRAM) for record in records))
            b.write(earliest, 0, b.select(is_earlier, *records))
        record = b.read(earliest, 0, POINTER)
        with b.if_then(b.icmp_signed("==", b.read(record, Worker.PROGRAM), I64(_NO_FAULT))):
            b.ret(I32(Status.OK))
        _report_fault(b, cpu, record, b.read(job, Job.FAULTS, POINTER))


def _record(b: Writer, job: Register, worker: Register) -> Register:
    return b.past(b.read(job, Job.PARTS, POINTER), b.mul(worker, b.read(job, Job.PART_BYTES)))


def _report_fault(b: Writer, cpu: Register, record: Register, table: Register) -> None:
    b.write(cpu, Field.PROGRAM, b.read(record, Worker.PROGRAM))
    b.write(cpu, Field.VALUE, b.read(record, Worker.VALUE))
    site, row = b.trunc(b.read(record, Worker.SITE), I32), b.words(1)
    b.write(row, 0, table)
    with b.forever():
        own = b.load(here := b.read(row, 0, POINTER), typ=I32)
        with b.if_then(b.or_(b.icmp_signed("==", own, site), b.icmp_signed("<", own, I32(0)))):
            b.write(cpu, Field.ERROR, b.past(table, b.zext(b.load(b.past(here, 4), typ=I32), I64)))
            b.ret(I32(Status.FAULT))
        b.write(row, 0, b.past(here, 8))
