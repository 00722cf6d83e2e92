"""Generates the static library's runtime. It picks a target, and runs steps on the caller's threads."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from llvmlite import ir

from ....ir.native import WORKSPACE_ALIGNMENT, Outcome, Worker
from ...package import GENERATED
from ..words import Operand, Word
from .cpuid import levels_present
from .writing import Field, Status, Writer

RECORD_BYTES = WORKSPACE_ALIGNMENT
"""A worker's part of the workspace starts with the words of `Worker`, and then has its tiles."""
_TURNS = 8
"""How many times each worker fetches more programs. Several small turns keep a slow worker from delaying the rest."""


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
    """How many programs a worker takes at once. This module sets this word and the next itself."""
    NEXT = 8


def target_number(code: Writer, library: str) -> Word:
    """The number of the built target that this processor runs, from 1, or 0 if it can run none."""
    return code.run(code.elsewhere(f"{library}.target_number"))


def run_job(code: Writer, library: str, cpu: Word, job: Word) -> Word:
    """Emits a call that runs one step, and gives its `Status`."""
    return code.run(code.elsewhere(f"{library}.run_job"), cpu, job)


def define_device(
    module: ir.Module, library: str, machine: str, targets: Sequence[str], target_name: str
) -> None:
    """`targets` has the best first. `target_name` is the public function that says which of them runs."""
    module.add_named_metadata("llvm.ident", [GENERATED])
    _choose_target(Writer(module, machine, f"{library}.target_number", 0), targets)
    code = Writer(module, machine, target_name, 0, is_public=True)
    number = target_number(code, library)
    for place, target in enumerate(targets, 1):
        with code.when(number.equals(place)):
            code.give(code.text(target))
    code.give(0)
    _work(task := Writer(module, machine, f"{library}.task", 2))
    _run(Writer(module, machine, f"{library}.run_job", 2), task)


def _choose_target(code: Writer, targets: Sequence[str]) -> None:
    if code.processor.machine != "x86_64":
        code.give(1)
        return
    # Cache the answer: in a virtual machine, CPUID takes longer than a small launch.
    known = code.data(b"\xff" * 8, is_constant=False)
    with code.when(known[0] < 0):
        number, present = code.word(0), levels_present(code)
        for place, name in reversed([*enumerate(targets, 1)]):
            number = code.choose(present[name], place, number)
        known[0] = number
    code.give(known[0])


def _record(job: Word, worker: Operand) -> Word:
    return job[Job.PARTS] + job[Job.PART_BYTES] * worker


def _work(code: Writer) -> None:
    """One worker's share of a job. Programs are handed out in order, so the first that faults is always run."""
    job, worker = code.parameters
    record, programs, turn = _record(job, worker.as_int()), job[Job.PROGRAMS], job[Job.TURN]
    with code.looping() as leave_if:
        first = job.update(Job.NEXT, "add", turn)
        leave_if(first >= programs)
        end = code.least(first + turn, programs)
        outcome = code.run(job[Job.CODE], job[Job.ARGUMENTS], first, end, record, record + RECORD_BYTES)
        with code.when(outcome.as_int().differs(Outcome.DONE)):
            job.update(Job.NEXT, "xchg", programs)
    code.give()


def _run(code: Writer, task: Writer) -> None:
    cpu, job = code.parameters
    programs = job[Job.PROGRAMS]
    workers = code.least(job[Job.WORKERS], programs)
    job[Job.TURN] = code.choose(workers > 1, code.most(programs // (workers * _TURNS), 1), programs)
    job[Job.NEXT] = 0
    with code.counting(workers) as worker:
        record = _record(job, worker)
        record[Worker.POLL], record[Worker.PRINT], record[Worker.PROGRAM] = 0, 0, programs
    with code.when(workers.equals(1)):
        code.run(task, job, 0)
    with code.when(workers > 1):
        code.run(cpu[Field.PARALLEL_FOR], cpu[Field.POOL], workers, code.address_of(task), job)

    earliest = code.variable(_record(job, 0))
    with code.counting(workers) as worker:
        record = _record(job, worker)
        earliest.set(code.choose(record[Worker.PROGRAM] < earliest[Worker.PROGRAM], record, earliest))
    with code.when(earliest[Worker.PROGRAM].equals(programs)):
        code.give(Status.OK)
    cpu[Field.PROGRAM], cpu[Field.VALUE] = earliest[Worker.PROGRAM], earliest[Worker.VALUE]
    row = code.variable(job[Job.FAULTS])
    with code.looping() as leave_if:
        leave_if(row[0].equals(earliest[Worker.SITE]) | (row[0] < 0))
        row.set(row.at(2))
    cpu[Field.ERROR] = job[Job.FAULTS] + row[1]
    code.give(Status.FAULT)
