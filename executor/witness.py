"""Runs the unoptimised kernel on the executor, as the reference for `verify=True`.

It prints nothing, and records writes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..ir.errors import KernelFault
from ..ir.nodes import Function, Op
from ..ir.opcodes import ATOMICS, DIVISIONS, WRITES, Combine, Opcode
from .batch import Batch, Meaning
from .faults import Fault, Grid
from .meanings import MEANINGS
from .memory import Access
from .races import RaceDetector
from .run import Argument, prepare, run_programs
from .values import Array, Datum, Pointers, bits_of

_PATIENCE = 300_000
"""A loop that polls memory for this many ops is assumed to be waiting for another program."""


class NoVerdict(Exception):
    """The language does not define this launch's result, so it cannot be verified. The message says why."""


class Witness:
    """One reference run. Each of its lists has an item for each pointer argument."""

    def __init__(self, function: Function, grid: Grid, args: Sequence[Argument]) -> None:
        self._launch, self._values, self.buffers = prepare(function, grid, args)
        self._launch.meanings = dict.fromkeys(MEANINGS, self._step)
        self.memory = self._launch.memory
        self.memory.watcher = self._note
        self.written = [np.zeros(len(array), np.bool_) for array in self.memory.arrays]
        self.writers: list[set[Op]] = [set() for _ in self.buffers]
        self.steps = 0
        self._limit = math.inf

    def run(self, changed: Mapping[Opcode, Meaning], limit: float = math.inf) -> None:
        """Runs the kernel for at most `limit` ops, with `changed` in place of those opcodes' usual implementations."""
        self._meanings, self._limit = {**MEANINGS, Opcode.PRINT: lambda *_: None, **changed}, limit
        run_programs(self._launch, self._values)

    def _step(self, batch: Batch, op: Op, *operands: Datum) -> Datum:
        self.steps += 1
        if self.steps > self._limit:
            raise NoVerdict("a program waits for another, and the definition runs them one after the other")
        usual, may_wait = self._limit, op in self._launch.waiting_loops
        if may_wait:
            self._limit = min(usual, self.steps + _PATIENCE)
        try:
            return self._meanings[op.code](batch, op, *operands)
        except Fault as fault:
            if may_wait:
                raise NoVerdict(
                    f"the loop at {op.span} waits for a program that the definition runs later"
                ) from None
            if op.code in DIVISIONS:
                raise NoVerdict(f"the {fault} at {op.span} has no specified value") from None
            raise
        finally:
            self._limit = usual

    def _note(self, programs: Array, op: Op, access: Access) -> None:
        if op.code in WRITES:
            self.written[access.buffer][access.slots] = True
            self.writers[access.buffer].add(op)


class OrderWitness(Witness):
    """A run that looks for a way in which the order of programs or lanes could change the result."""

    def require_one_result(self) -> None:
        launch = self._launch
        self._races = RaceDetector(launch.function, launch.grid, self.buffers, launch.observers)
        self._visits = [np.zeros(len(mask), np.int32) for mask in self.written]
        self._watched = [np.zeros_like(mask) for mask in self.written]
        try:
            self.run({Opcode.STORE: self._store})
        except KernelFault as race:
            raise NoVerdict(f"there is a {race}") from None
        for number, buffer in enumerate(self.buffers):
            kinds = {op.attrs.get("kind") for op in self.writers[number] if op.code in ATOMICS}
            shared = self.written[number] & (self._visits[number] > 1)
            if (shared & (self._watched[number] | (len(kinds) > 1))).any():
                raise NoVerdict(f"the result depends on the order of the atomics on `{buffer.name}`")

    def _note(self, programs: Array, op: Op, access: Access) -> None:
        super()._note(programs, op, access)
        self._races(programs, op, access)
        is_observer = op in self._launch.observers
        if is_observer or op.code in ATOMICS:
            np.add.at(self._visits[access.buffer], access.slots, 1)
        if is_observer or op.code is Opcode.ATOMIC_CAS or op.attrs.get("kind") == Combine.XCHG:
            self._watched[access.buffer][access.slots] = True

    def _store(self, batch: Batch, op: Op, pointers: Pointers, values: Array, mask: Array) -> None:
        for access in self.memory.accesses(
            batch.programs, op, pointers, mask, np.broadcast(*pointers, values, mask).shape
        ):
            array, stored = self.memory.arrays[access.buffer], access.of(values)
            array[access.slots] = stored
            self.memory.changes += 1
            if (bits_of(array[access.slots]) != bits_of(stored)).any():
                name = self.buffers[access.buffer].name
                raise NoVerdict(
                    f"lanes of the store at {op.span} race to put different values in one element of `{name}`"
                )
