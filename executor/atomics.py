"""How the executor runs atomics. Lanes that share an address update it in program order, then in lane order."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..ir.nodes import Op
from ..ir.opcodes import Combine
from .batch import Batch
from .tensors import COMBINERS
from .values import Array, Pointers, bits_of


def atomic(batch: Batch, op: Op, pointers: Pointers, values: Array, mask: Array) -> Array:
    combine = None if op.attrs["kind"] == Combine.XCHG else COMBINERS[op.attrs["kind"]]

    def update(array: Array, slots: Array, operand: Array) -> Array | None:
        if op not in batch.launch.observers:
            if combine is None:
                array[slots] = operand
            else:
                combine.at(array, slots, operand)
            return None

        def history(first: Array, lanes: Array) -> Array:
            inputs = np.concatenate([first, operand[lanes]])
            return combine.accumulate(inputs, dtype=inputs.dtype) if combine else inputs

        return _in_turn(
            array,
            slots,
            lambda old, lanes: combine(old, operand[lanes]) if combine else operand[lanes],
            history,
        )

    return _apply(batch, op, pointers, mask, [values], update)


def compare_and_swap(batch: Batch, op: Op, pointers: Pointers, expected: Array, values: Array) -> Array:
    def update(array: Array, slots: Array, wanted: Array, new: Array) -> Array:
        return _in_turn(
            array, slots, lambda old, lanes: np.where(bits_of(old) == bits_of(wanted[lanes]), new[lanes], old)
        )

    return _apply(batch, op, pointers, np.ones(1, np.bool_), [expected, values], update)


def _apply(
    batch: Batch,
    op: Op,
    pointers: Pointers,
    mask: Array,
    operands: list[Array],
    update: Callable[..., Array | None],
) -> Array:
    """Runs an atomic on each buffer that it touches.

    `update(array, slots, *operands)` gets flattened lanes, and returns their old values if the kernel needs them.
    """
    memory = batch.launch.memory
    result = np.zeros((len(batch.programs), *op.result.shape), operands[0].dtype)
    for access in memory.accesses(batch.programs, op, pointers, mask, result.shape):
        array, slots = memory.arrays[access.buffer], access.slots.ravel()
        old = update(array, slots, *(access.of(operand).ravel() for operand in operands))
        memory.changes += old is None or not np.array_equal(bits_of(old), bits_of(array[slots]))
        if old is not None:
            result[... if access.chosen is None else access.chosen] = old.reshape(access.slots.shape)
    return result


def _in_turn(
    array: Array,
    slots: Array,
    step: Callable[[Array, Array], Array],
    history: Callable[[Array, Array], Array] | None = None,
) -> Array:
    """Updates the array, and returns what each lane found there.

    `step(old, lanes)` gives the new values for lanes with different addresses. `history(first, lanes)`
    gives every value of one address, from `first` on, as those lanes reach it.
    """
    order = np.argsort(slots, kind="stable")
    _, starts, lengths = np.unique(slots[order], return_index=True, return_counts=True)
    ends = starts + lengths
    found = np.empty(len(slots), array.dtype)
    if history:
        # Few addresses can have many lanes, so scan each of those by itself. The rest then need few rounds.
        long = lengths > math.isqrt(len(slots))
        for start, end in zip(starts[long], ends[long], strict=True):
            lanes = order[start:end]
            values = history(array[slots[lanes[:1]]], lanes)
            found[lanes], array[slots[lanes[0]]] = values[:-1], values[-1]
        starts, ends = starts[~long], ends[~long]
    while len(starts):
        lanes = order[starts]
        found[lanes] = old = array[slots[lanes]]
        array[slots[lanes]] = step(old, lanes)
        waiting = starts + 1 < ends
        starts, ends = starts[waiting] + 1, ends[waiting]
    return found
