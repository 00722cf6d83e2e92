"""How the executor runs hints, assumptions, assertions and prints. It checks hints and assumptions too."""

from __future__ import annotations

import numpy as np

from ..ir.nodes import Op
from ..ir.opcodes import Hint
from .accesses import address
from .batch import Batch
from .faults import false_claim, false_hint, forbid, program_name
from .values import Array, Datum, bits_of, stretched


def hint(batch: Batch, op: Op, value: Datum) -> None:
    subject, kind = op.operands[0].type, op.attrs["kind"]
    numbers = address(batch, op, value) if subject.is_pointer else value.astype(np.int64)
    numbers = stretched(numbers, subject.shape) if subject.shape else numbers[:, None]
    step = 0 if kind == Hint.CONSTANT else subject.dtype.bytes if subject.is_pointer else 1
    for axis, count in enumerate(op.attrs["values"]):
        line = np.moveaxis(numbers, axis + 1, -1)
        starts_run = np.diff(line, prepend=line[..., :1] + 1) != step
        counted = line if kind == Hint.MULTIPLE_OF else np.arange(line.shape[-1])
        forbid(starts_run & (counted & count - 1 != 0), false_hint(op, axis), line)


def assume(batch: Batch, op: Op, condition: Array) -> None:
    forbid(~condition, false_claim(op))


def assert_(batch: Batch, op: Op, condition: Array) -> None:
    forbid(~condition, false_claim(op))


def print_(batch: Batch, op: Op, array: Array) -> None:
    array = np.broadcast_to(array, (len(batch.programs), *op.operands[0].shape))
    for row, program in enumerate(batch.programs.tolist()):
        print_tile(op, array[row, ...], program_name(program, batch.launch.grid))


def print_tile(op: Op, tile: Array, program: str) -> None:
    if "sizes" in op.attrs:
        tile = tile[tuple(map(slice, op.attrs["sizes"]))]
    for lane, number in np.ndenumerate(bits_of(tile) if op.attrs["hex"] else tile):
        text = f"0x{number:0{2 * tile.itemsize}x}" if op.attrs["hex"] else str(number)
        print(f"pid {program} idx ({', '.join(map(str, lane))})", op.attrs["prefix"].rstrip(), text)


def barrier(batch: Batch, op: Op) -> None:
    """Does nothing, since the executor already runs a program's ops in order."""
