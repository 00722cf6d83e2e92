"""How the executor runs branches, loops, folds and scans.

Where programs diverge, each group goes on as a smaller batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..ir.nodes import Op
from .batch import Batch
from .faults import ENDLESS_WAIT, Fault
from .values import Array, Datum, Overflowed, each_array, merged, of_rows, plain


def if_(batch: Batch, op: Op, condition: Array) -> list[Datum]:
    if condition.all() or not condition.any():
        return batch.run(op.regions[0 if condition[0] else 1])
    groups = [np.flatnonzero(condition), np.flatnonzero(~condition)]
    then, otherwise = (
        batch.narrowed(groups[0]).run(op.regions[0]),
        batch.narrowed(groups[1]).run(op.regions[1]),
    )
    return [merged(groups, pair) for pair in zip(then, otherwise, strict=True)]


def _loop(
    batch: Batch,
    state: list[Datum],
    goes_on: Callable[[Batch, list[Datum]], Array],
    step: Callable[[Batch, list[Datum]], list[Datum]],
) -> list[Datum]:
    active, rows = batch, np.arange(len(batch.programs))
    finished_rows, finished_states = [], []
    while (going := goes_on(active, state)).any():
        if not going.all():
            done, kept = np.flatnonzero(~going), np.flatnonzero(going)
            finished_rows.append(rows[done])
            finished_states.append([of_rows(value, done) for value in state])
            rows, state = rows[kept], [of_rows(value, kept) for value in state]
            active = batch.narrowed(rows)
        state = step(active, state)
    if not finished_rows:
        return state
    return [merged([*finished_rows, rows], values) for values in zip(*finished_states, state, strict=True)]


def for_(batch: Batch, op: Op, *operands: Datum) -> list[Datum]:
    def step(active: Batch, state: list[Datum]) -> list[Datum]:
        index, end, *carried = state
        following = index._replace(data=index.data + 1) if isinstance(index, Overflowed) else index + 1
        return [following, end, *active.run(op.regions[0], [index, *carried])]

    return _loop(batch, list(operands), lambda _, state: plain(state[0]) < plain(state[1]), step)[2:]


def while_(batch: Batch, op: Op, *operands: Datum) -> list[Datum]:
    may_wait = op in batch.launch.waiting_loops
    previous: object = None

    def goes_on(active: Batch, state: list[Datum]) -> Array:
        nonlocal previous
        if may_wait:
            current = batch.launch.memory.changes, [each_array(np.ndarray.tobytes, value) for value in state]  # type: ignore[arg-type]
            if current == previous:
                raise Fault(ENDLESS_WAIT, 0)
            previous = current
        condition: Array = active.run(op.regions[0], state)[0]
        return condition

    return _loop(batch, list(operands), goes_on, lambda active, state: active.run(op.regions[1], state))


def _axis_last(batch: Batch, op: Op, tensors: Sequence[Array]) -> list[Array]:
    # The region may read values that differ between programs, so no operand stays uniform.
    shape = (len(batch.programs), *op.operands[0].shape)
    return [np.moveaxis(np.broadcast_to(tensor, shape), op.attrs["axis"] + 1, -1) for tensor in tensors]


def _combine(batch: Batch, op: Op, tensors: list[Array], left: slice, right: slice) -> list[Array]:
    """Runs the region on pairs of lanes, as a batch with one row for each pair."""
    args = [tensor[..., side] for side in (left, right) for tensor in tensors]
    pairs = batch.narrowed(np.repeat(np.arange(len(batch.programs)), args[0][0].size))
    results = pairs.run(op.regions[0], [arg.ravel() for arg in args])
    return [np.broadcast_to(plain(result), args[0].size).reshape(args[0].shape) for result in results]


def fold(batch: Batch, op: Op, *operands: Array) -> list[Array]:
    tensors = _axis_last(batch, op, operands)
    while (size := tensors[0].shape[-1]) > 1:
        pairs = _combine(batch, op, tensors, slice(0, -1, 2), slice(1, None, 2))
        tensors = [np.concatenate([p, t[..., size & ~1 :]], -1) for p, t in zip(pairs, tensors, strict=True)]
    return [tensor[..., 0] for tensor in tensors]


def scan(batch: Batch, op: Op, *operands: Array) -> list[Array]:
    direction = -1 if op.attrs["reverse"] else 1
    tensors = [tensor[..., ::direction] for tensor in _axis_last(batch, op, operands)]
    reach = 1
    while reach < tensors[0].shape[-1]:
        tails = _combine(batch, op, tensors, slice(None, -reach), slice(reach, None))
        tensors = [np.concatenate([t[..., :reach], tail], -1) for t, tail in zip(tensors, tails, strict=True)]
        reach *= 2
    return [np.moveaxis(tensor[..., ::direction], -1, op.attrs["axis"] + 1) for tensor in tensors]
