"""The interpreter's loop: runs a block for a batch of programs in lockstep."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..ir.nodes import Block, Function, Op, Value
from ..ir.opcodes import Opcode
from .faults import Fault, Grid, program_name
from .memory import Memory
from .values import Array, Datum, of_rows

Meaning: TypeAlias = Callable[..., Datum]
"""The implementation of one opcode.

It takes the batch, the op and its operands, and returns the result, a list of results, or None.
"""


@dataclass
class Launch:
    function: Function
    grid: Grid
    memory: Memory
    meanings: Mapping[Opcode, Meaning]
    last_uses: dict[Op, list[Value]]
    observers: set[Op]
    waiting_loops: set[Op]
    """The loops that may wait for another program."""


class Batch(dict[Value, Datum]):
    """A group of programs that run in lockstep, as a map from each IR value to its contents in those programs."""

    def __init__(self, launch: Launch, programs: Array, outer: tuple[Batch, Array] | None = None) -> None:
        self.launch = launch
        self.programs = programs
        self._outer = outer

    def narrowed(self, rows: Array) -> Batch:
        """A smaller batch of the programs in `rows`. It can read this batch's values."""
        return Batch(self.launch, self.programs[rows], (self, rows))

    def __missing__(self, value: Value) -> Datum:
        assert self._outer is not None
        outer, rows = self._outer
        self[value] = of_rows(outer[value], rows)
        return self[value]

    def run(self, block: Block, args: Sequence[Datum] = ()) -> list[Datum]:
        """Runs the block, and returns the values that it yields."""
        launch = self.launch
        self.update(zip(block.args, args, strict=True))
        for op in block.ops:
            try:
                result = launch.meanings[op.code](self, op, *[self[value] for value in op.operands])
            except Fault as fault:
                program = program_name(int(self.programs[fault.row]), launch.grid)
                raise fault.report(launch.function.name, op.span, program) from None
            if isinstance(result, list):
                self.update(zip(op.results, result, strict=True))
            elif op.results:
                self[op.results[0]] = result
            for value in launch.last_uses[op]:
                del self[value]
        return [self[value] for value in block.yields]
