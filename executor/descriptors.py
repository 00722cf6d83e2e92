"""How the executor runs tensor descriptors, and checks the hardware's rules for those that use TMA."""

from __future__ import annotations

import math

import numpy as np

from ..ir.nodes import Op
from ..ir.opcodes import Opcode
from ..ir.types import Type
from . import accesses
from .batch import Batch
from .faults import Fault, first_lane
from .values import Array, Descriptor, Pointers, scalar

TMA_ALIGNMENT = 16
TMA_MAX_RANK = 5
TMA_STRIDE_LIMIT = 2**40


def _columns(scalars: tuple[Array, ...]) -> Array:
    return np.stack(np.broadcast_arrays(*scalars), axis=1, dtype=np.int64)


def describe(batch: Batch, op: Op, base: Pointers, *sizes: Array) -> Descriptor:
    block = op.result.type
    padding = scalar(math.nan if op.attrs.get("pad_nan") else 0, block.dtype)
    descriptor = Descriptor(base, _columns(sizes[: block.rank]), _columns(sizes[block.rank :]), padding)
    if op.code is Opcode.TMA_DESCRIPTOR:
        check_layout(batch, descriptor, block)
    return descriptor


def _require(batch: Batch, descriptor: Descriptor, holds: Array, rule: str, found: Array) -> None:
    """Faults if a TMA rule is broken.

    `holds` and `found` have a row for each program, and a column for each axis that the rule covers.
    """
    if not holds.all():
        row, number, value = first_lane(~holds, descriptor.base.buffer[:, None], found)
        name = batch.launch.memory.buffers[number].name
        raise Fault(f"a TMA descriptor of `{name}` needs {rule} (found {value})", row)


def _require_aligned(batch: Batch, descriptor: Descriptor, what: str, byte_counts: Array) -> None:
    rule = f"{what} to be a multiple of {TMA_ALIGNMENT} bytes"
    _require(batch, descriptor, byte_counts % TMA_ALIGNMENT == 0, rule, byte_counts)


def check_layout(batch: Batch, descriptor: Descriptor, block: Type) -> None:
    size = block.dtype.bytes
    rank, width = np.array([[block.rank]]), np.array([[block.shape[-1] * size]])
    outer, last = descriptor.strides[:, :-1], descriptor.strides[:, -1:]
    for holds, rule, found in (
        (rank <= TMA_MAX_RANK, f"a rank of at most {TMA_MAX_RANK}", rank),
        (width >= TMA_ALIGNMENT, f"a last block dimension of at least {TMA_ALIGNMENT} bytes", width),
        (last == 1, "a last stride of 1", last),
        (descriptor.shape > 0, "a positive shape", descriptor.shape),
        (outer > 0, "positive strides", outer),
        (outer < TMA_STRIDE_LIMIT // size, "strides below 2^40 bytes", outer),
    ):
        _require(batch, descriptor, holds, rule, found)
    _require_aligned(batch, descriptor, "each outer stride", outer * size)
    addresses = batch.launch.memory.addresses(descriptor.base, size)
    _require_aligned(batch, descriptor, "its base address", addresses[:, None])


def _block(
    batch: Batch, op: Op, descriptor: Descriptor, scalars: tuple[Array, ...]
) -> tuple[Pointers, Array]:
    """The block's pointers, and which of them are inside the shape."""
    block, offsets = op.operands[0].type, _columns(scalars)
    if not op.operands[0].made_by(Opcode.DESCRIPTOR):
        _require_aligned(batch, descriptor, "the last offset", offsets[:, -1:] * block.dtype.bytes)
        if op.code is Opcode.DESCRIPTOR_STORE:
            row_bytes = descriptor.shape[:, -1:] * block.dtype.bytes
            _require_aligned(batch, descriptor, "the row length of a store", row_bytes)
            _require(batch, descriptor, offsets >= 0, "a store's offsets not to be negative", offsets)

    ones = (1,) * block.rank
    elements, inside = descriptor.base.element.reshape(-1, *ones), np.ones((1, *ones), np.bool_)
    for axis, size in enumerate(block.shape):
        along = (-1, *ones[:axis], size, *ones[axis + 1 :])
        index = offsets[:, axis, None] + np.arange(size)
        elements = elements + (index * descriptor.strides[:, axis, None]).reshape(along)
        within = (index >= 0) & (index < descriptor.shape[:, axis, None])
        if not within.all():
            inside = inside & within.reshape(along)
    return Pointers(descriptor.base.buffer.reshape(-1, *ones), elements), inside


def load(batch: Batch, op: Op, descriptor: Descriptor, *offsets: Array) -> Array:
    pointers, inside = _block(batch, op, descriptor, offsets)
    return accesses.load(batch, op, pointers, inside, descriptor.padding.reshape((1,) * inside.ndim))


def store(batch: Batch, op: Op, descriptor: Descriptor, values: Array, *offsets: Array) -> None:
    pointers, inside = _block(batch, op, descriptor, offsets)
    accesses.store(batch, op, pointers, values, inside)
