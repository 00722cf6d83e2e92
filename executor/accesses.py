"""How the executor runs loads and stores."""

from __future__ import annotations

import numpy as np

from ..ir.nodes import Op
from .batch import Batch
from .faults import bad_item, forbid
from .values import Array, Datum, Pointers


def address(batch: Batch, op: Op, pointers: Pointers) -> Array:
    return batch.launch.memory.addresses(pointers, op.operands[0].dtype.bytes)


def private(batch: Batch, op: Op) -> Pointers:
    return batch.launch.memory.private(op)


def item(batch: Batch, op: Op, items: Array, *place: Array) -> Datum:
    """Reads one item of a list parameter. A list of pointers holds its members' buffer numbers, then a null buffer."""
    index = np.array([-1])
    if place:
        index, length = place
        forbid((index < 0) | (index >= length), bad_item(op, int(length[0])), index)
    found = items[0, index]
    return Pointers(found, np.zeros(1, np.int64)) if op.result.type.is_pointer else found


def load(batch: Batch, op: Op, pointers: Pointers, mask: Array, fill: Array) -> Array:
    memory = batch.launch.memory
    shape = np.broadcast(*pointers, mask, fill).shape
    result = fill
    for access in memory.accesses(batch.programs, op, pointers, mask, shape):
        values = memory.arrays[access.buffer].take(access.slots)
        if access.chosen is None:
            return values
        result = np.broadcast_to(result, shape).copy()
        result[access.chosen] = values
    return result


def store(batch: Batch, op: Op, pointers: Pointers, values: Array, mask: Array) -> None:
    memory = batch.launch.memory
    for access in memory.accesses(
        batch.programs, op, pointers, mask, np.broadcast(*pointers, values, mask).shape
    ):
        memory.arrays[access.buffer][access.slots] = access.of(values)
        memory.changes += 1
