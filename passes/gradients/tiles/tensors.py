"""The adjoints of the ops that move or combine lanes."""

from __future__ import annotations

from collections.abc import Callable

from ....ir.builder import Builder
from ....ir.dtypes import DType
from ....ir.nodes import Op, Value
from ....ir.opcodes import Combine, Opcode
from ....ir.types import Shape, Type, resized
from ..rules import Adjoint
from .adjoints import Given, Passed, Sweeping, or_zeros
from .guards import is_as_finite_as_memory
from .scans import through_scan


def summed_to(b: Builder, value: Value, shape: Shape) -> Value:
    """Undoes a broadcast from that shape."""
    if not shape:
        return b.reduce_all(value, Combine.ADD)
    for axis, size in enumerate(shape):
        if size != value.shape[axis]:
            value = b.expand_dims(b.reduce(value, Combine.ADD, axis), axis)
    return value


def _reshaped(b: Builder, op: Op, given: Value) -> Value:
    shape, expanded = op.operands[0].shape, given.made_by(Opcode.EXPAND_DIMS)
    return (
        expanded.operands[0] if expanded and expanded.operands[0].shape == shape else b.reshape(given, shape)
    )


def _transposed(b: Builder, op: Op, given: Value) -> Value:
    order = op.attrs["order"]
    return b.transpose(given, [order.index(axis) for axis in range(len(order))])


def _padded(b: Builder, op: Op, given: Value) -> Value:
    axis, start = op.attrs["axis"], op.attrs["start"]
    before, after = (
        [b.const(0, given.type.with_shape(resized(given.shape, axis, size)))] if size else []
        for size in (start, op.operands[0].shape[axis] - start - given.shape[axis])
    )
    return b.concat([*before, given, *after], axis)


def _spread(b: Builder, op: Op, given: Value) -> Value:
    assert op.attrs["kind"] == Combine.ADD, "`share_ties` leaves only sums"
    return b.broadcast(b.expand_dims(given, op.attrs["axis"]), op.operands[0].shape)


def _of_one_operand(rule: Callable[[Builder, Op, Value], Value]) -> Callable[[Sweeping, Op, Given], Passed]:
    def through(sweep: Sweeping, op: Op, given: Given) -> Passed:
        (adjoint,) = filter(None, given)
        may_be_idle = adjoint.may_be_idle or op.code is Opcode.SLICE
        return [(op.operands[0], Adjoint(rule(sweep.b, op, adjoint.value), may_be_idle))]

    return through


def _join(sweep: Sweeping, op: Op, given: Given) -> Passed:
    (adjoint,) = filter(None, given)
    halves = sweep.b.emit(Opcode.SPLIT, [adjoint.value])
    return [
        (operand, adjoint._replace(value=half)) for operand, half in zip(op.operands, halves, strict=True)
    ]


def _split(sweep: Sweeping, op: Op, given: Given) -> Passed:
    halves = [or_zeros(sweep.b, *pair) for pair in zip(given, op.results, strict=True)]
    return [(op.operands[0], Adjoint(sweep.b.one(Opcode.JOIN, halves), True))]


def _concat(sweep: Sweeping, op: Op, given: Given) -> Passed:
    (adjoint,), axis = filter(None, given), op.attrs["axis"]
    for operand, start in zip(op.operands, (0, op.operands[0].shape[axis]), strict=True):
        yield operand, adjoint._replace(value=sweep.b.slice(adjoint.value, axis, start, operand.shape[axis]))


def _gather(sweep: Sweeping, op: Op, given: Given) -> Passed:
    """The adjoint of a gather. No op scatters within a tile, so a loop adds the gathered lanes back one at a time."""
    b, (adjoint,), axis = sweep.b, filter(None, given), op.attrs["axis"]
    source, picks = op.operands[0], sweep.forward[op.operands[1]]

    def lanes(shape: Shape) -> Value:
        return b.along(b.arange(shape[axis]), axis, len(shape))

    def add_lane(lane: Value, total: Value) -> list[Value]:
        is_lane = b.apply(Opcode.EQ, lanes(picks.shape), lane)
        pick, share = (
            b.expand_dims(b.reduce(b.select(is_lane, each, 0), Combine.ADD, axis), axis)
            for each in (picks, adjoint.value)
        )
        return [b.add(total, b.select(b.apply(Opcode.EQ, lanes(source.shape), pick), share, 0))]

    (total,) = b.for_(b.const(0), b.const(picks.shape[axis]), [or_zeros(b, None, source)], add_lane)
    return [(source, Adjoint(total, True))]


def _dot(sweep: Sweeping, op: Op, given: Given) -> Passed:
    b, (adjoint,), (left, right, total) = sweep.b, filter(None, given), op.operands
    rank, dtype = left.type.rank, DType.BF16 if left.dtype.is_fp8 else left.dtype

    def turned(operand: Value, across: int) -> Value:
        """The operand, transposed.

        Rows that no result depends on are zeroed, since a NaN there would spread to all the others.
        """
        value = sweep.forward[operand]
        if adjoint.may_be_idle and not is_as_finite_as_memory(value):
            is_used = b.reduce(b.apply(Opcode.NE, adjoint.value, 0), Combine.OR, across)
            value = b.select(b.expand_dims(is_used, across), b.cast(value, dtype), 0)
        return b.transpose(b.cast(value, dtype), [*range(rank - 2), rank - 1, rank - 2])

    def product(first: Value, second: Value, like: Value) -> Adjoint:
        zeros = b.const(0, Type(op.result.dtype, like.shape))
        return Adjoint(b.one(Opcode.DOT, [first, second, zeros], **op.attrs), adjoint.may_be_idle)

    narrow = b.cast(adjoint.value, dtype)
    yield total, adjoint
    if left in sweep.activity.active:
        yield left, product(narrow, turned(right, rank - 2), left)
    if right in sweep.activity.active:
        yield right, product(turned(left, rank - 1), narrow, right)


TENSOR_RULES: dict[Opcode, Callable[[Sweeping, Op, Given], Passed]] = {
    Opcode.BROADCAST: _of_one_operand(lambda b, op, given: summed_to(b, given, op.operands[0].shape)),
    Opcode.EXPAND_DIMS: _of_one_operand(_reshaped),
    Opcode.RESHAPE: _of_one_operand(_reshaped),
    Opcode.TRANSPOSE: _of_one_operand(_transposed),
    Opcode.SLICE: _of_one_operand(_padded),
    Opcode.REDUCE: _of_one_operand(_spread),
    Opcode.JOIN: _join,
    Opcode.SPLIT: _split,
    Opcode.CONCAT: _concat,
    Opcode.GATHER: _gather,
    Opcode.DOT: _dot,
    Opcode.FOLD: through_scan,
    Opcode.SCAN: through_scan,
}
