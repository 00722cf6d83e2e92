"""The meanings of loads and stores."""

from __future__ import annotations

import numpy as np

from ..ir.nodes import Op
from .batch import Batch
from .values import Array, Pointers


def address(batch: Batch, op: Op, pointers: Pointers) -> Array:
    return batch.launch.memory.addresses(pointers, op.operands[0].dtype.bytes)


def private(batch: Batch, op: Op) -> Pointers:
    return batch.launch.memory.private(op)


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
