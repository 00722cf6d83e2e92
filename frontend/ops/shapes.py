"""Shapes and orders."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from ...ir.builder import Builder
from ...ir.codes import Code
from ...ir.dtypes import FLOAT_FORMATS, DType
from ...ir.nodes import Value
from ...ir.opcodes import Combine, Opcode
from ...ir.types import Shape, is_power_of_two, padded, resized
from ..values import show_shape
from .derivatives import rearranged
from .table import Call, declare

_FEW_LARGEST = 16
"""The gradient of a `topk` this short finds its elements one at a time, and does not sort the whole tile."""


@declare(
    "broadcast<E: Dtype>(a: Tensor<E>, b: Tensor<E>) -> (Tensor<E>, Tensor<E>)",
    "Both, in their common shape.",
)
def broadcast(c: Call, a: Value, b: Value) -> tuple[Value, Value]:
    shape = c.common_shape(a=a, b=b)
    return c.b.broadcast(a, shape), c.b.broadcast(b, shape)


@declare(
    "broadcast_to<E: Dtype>(x: Tensor<E>, shape: const &[i32]) -> Tensor<E>",
    "Stretches axes of size 1, and adds leading axes.",
)
def broadcast_to(c: Call, x: Value, shape: Shape) -> Value:
    return c.stretched("x", x, "shape", c.shape(shape, "shape"))


@declare("expand_dims<E: Dtype>(x: Tensor<E>, axis: const i32) -> Tensor<E>", "Inserts an axis of size 1.")
def expand_dims(c: Call, x: Value, axis: int) -> Value:
    c.shape((*x.shape, 1))
    return c.b.expand_dims(x, c.axis(axis, x.type.rank + 1))


@declare("trans<E: Dtype>(x: Tensor<E>, dims: const &[i32] = &[]) -> Tensor<E>", "The same as `permute`.")
@declare(
    "permute<E: Dtype>(x: Tensor<E>, dims: const &[i32] = &[]) -> Tensor<E>",
    "Axis `i` of the result is axis `dims[i]` of `x`. With no `dims`, the last two axes swap.",
)
def permute(c: Call, x: Value, dims: Shape) -> Value:
    rank = x.type.rank
    order = [c.axis(axis, rank, "dims") for axis in dims]
    if not dims and rank >= 2:
        order = [*range(rank - 2), rank - 1, rank - 2]
    if sorted(order) != list(range(rank)):
        raise c.error(Code.BAD_VALUE, "dims", f"{show_shape(dims)} is not a permutation of {rank} axes")
    return c.b.transpose(x, order)


@declare("view<E: Dtype>(x: Tensor<E>, shape: const &[i32]) -> Tensor<E>", "The same as `reshape`.")
@declare(
    "reshape<E: Dtype>(x: Tensor<E>, shape: const &[i32], can_reorder: const bool = false) -> Tensor<E>",
    "The same elements in another shape, in row-major order whatever `can_reorder` says.",
)
def reshape(c: Call, x: Value, shape: Shape, can_reorder: bool = False) -> Value:
    if math.prod(c.shape(shape, "shape")) != x.type.size:
        raise c.disagreement("a reshape must keep the number of elements", x=x.shape, shape=shape)
    if x.shape and not shape:
        c.numbers(x=x)
    return c.b.reshape(x, shape)


@declare("ravel<E: Dtype>(x: Tensor<E>, can_reorder: const bool = false) -> Tensor<E>", "`x` as a vector.")
def ravel(c: Call, x: Value, can_reorder: bool) -> Value:
    return c.b.reshape(x, (x.type.size,))


def joined(b: Builder, first: Value, second: Value) -> Value:
    if not first.shape:
        return b.select(b.apply(Opcode.EQ, b.arange(2), 0), first, second)
    return b.one(Opcode.JOIN, [first, second])


@declare("join<E: Dtype>(a: Tensor<E>, b: Tensor<E>) -> Tensor<E>", "Stacks the two along a new last axis.")
def join(c: Call, a: Value, b: Value) -> Value:
    c.shape((*c.common_shape(a=a, b=b), 2))
    return joined(c.b, *broadcast(c, a, b))


@declare(
    "interleave<E: Dtype>(a: Tensor<E>, b: Tensor<E>) -> Tensor<E>", "Alternates the two along the last axis."
)
def interleave(c: Call, a: Value, b: Value) -> Value:
    pairs = join(c, a, b)
    return c.b.reshape(pairs, (*pairs.shape[:-2], math.prod(pairs.shape[-2:])))


@declare(
    "cat<E: Dtype>(a: Tensor<E>, b: Tensor<E>, can_reorder: const bool = false) -> Tensor<E>",
    "`a`, then `b`, along the first axis. They have one shape.",
)
def cat(c: Call, a: Value, b: Value, can_reorder: bool) -> Value:
    if a.shape != b.shape:
        raise c.disagreement("`cat` needs two tensors of one shape", a=a.shape, b=b.shape)
    if a.shape and a.type.is_number and not is_power_of_two(a.shape[0]):
        return concat(c, (a, b), 0)
    stacked = c.b.transpose(join(c, a, b), [a.type.rank, *range(a.type.rank)])
    return c.b.reshape(stacked, (math.prod(stacked.shape[:2]), *stacked.shape[2:]))


@declare(
    "concat<E: Dtype>(parts: &[Tensor<E>], axis: const i32) -> Tensor<E>",
    "The tensors one after another along an axis. Their other axes agree. Only teenyc has it.",
)
def concat(c: Call, parts: tuple[Value, ...], axis: int) -> Value:
    if not parts:
        raise c.error(Code.BAD_VALUE, "parts", "`concat` needs at least one tensor")
    first = parts[0]
    c.numbers(parts=first)
    axis = c.axis(axis, first.type.rank)
    for part in parts:
        if part.type.rank != first.type.rank or resized(part.shape, axis, 1) != resized(first.shape, axis, 1):
            shapes = f"{show_shape(first.shape)} and {show_shape(part.shape)}"
            raise c.error(Code.SHAPE_MISMATCH, "parts", f"{shapes} must agree on every axis but {axis}")
    c.shape(resized(first.shape, axis, sum(part.shape[axis] for part in parts)), "parts")
    return c.b.concat(parts, axis)


@declare(
    "split<E: Dtype>(x: Tensor<E>) -> (Tensor<E>, Tensor<E>)",
    "The inverse of `join`. The last axis has size 2.",
)
def split(c: Call, x: Value) -> tuple[Value, ...]:
    if x.shape[-1:] != (2,):
        raise c.bad_shape("x", x, "a last axis of size 2")
    if x.type.rank > 1:
        return tuple(c.b.emit(Opcode.SPLIT, [x]))
    c.numbers(x=x)
    return tuple(c.b.reshape(half, ()) for half in c.b.emit(Opcode.SPLIT, [c.b.reshape(x, (1, 2))]))


@declare(
    "gather<E: Dtype>(src: Tensor<E>, index: Tensor<i32>, axis: const i32) -> Tensor<E>",
    "Takes `src` at `index` along an axis. The other axes agree. An index out of range is a fault.",
)
def gather(c: Call, src: Value, index: Value, axis: int) -> Value:
    c.numbers(src=src)
    axis = c.axis(axis, src.type.rank)
    others = [[size for at, size in enumerate(value.shape) if at != axis] for value in (src, index)]
    if index.type.rank != src.type.rank or others[0] != others[1]:
        raise c.disagreement(
            f"the shapes must agree on every axis but {axis}", src=src.shape, index=index.shape
        )
    return c.b.one(Opcode.GATHER, [src, index], axis=axis)


def _partner(b: Builder, bits: Value, axis: int, distance: int) -> Value:
    """The element whose index along the axis differs by `distance`, a power of two, in that bit alone.

    A xor over pairs needs no shared memory within a warp, where a gather would.
    """
    before, after = bits.shape[:axis], bits.shape[axis + 1 :]
    if padded(bits.shape) == bits.shape:
        inner = math.prod(after) * distance
        pairs, axis = b.reshape(bits, (bits.type.size // (2 * inner), 2, inner)), 0
    else:  # The other axes stay as they are, so that their padding does.
        pairs = b.reshape(bits, (*before, bits.shape[axis] // (2 * distance), 2, distance, *after))
    both = b.expand_dims(b.reduce(pairs, Combine.XOR, axis + 1), axis + 1)
    return b.reshape(b.apply(Opcode.XOR, pairs, both), bits.shape)


def _extended(b: Builder, x: Value, axis: int, fill: int) -> Value:
    """The tile, padded with `fill` to a power of two along the axis."""
    if not (missing := padded(x.shape)[axis] - x.shape[axis]):
        return x
    return b.concat([x, b.const(fill, x.type.with_shape(resized(x.shape, axis, missing)))], axis)


def _powers_below(size: int) -> list[int]:
    return [1 << bit for bit in range(size.bit_length() - 1)]


@declare(
    "flip<E: Dtype>(x: Tensor<E>, dim: const Option<i32> = None) -> Tensor<E>",
    "Reverses one axis, or all with `None`.",
)
def flip(c: Call, x: Value, dim: int | None) -> Value:
    c.numbers(x=x)
    axes = range(x.type.rank) if dim is None else [c.axis(dim, x.type.rank, "dim")]
    return rearranged(c.cx, _flipped(c.b, x, axes), x, lambda gradient: _flipped(c.b, gradient, axes))


def _flipped(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    is_mask = x.dtype is DType.BOOL
    bits = b.cast(x, DType.I8) if is_mask else b.bitcast(x, DType.integer(x.dtype.bits, signed=True))
    for axis in axes:
        size, bits = x.shape[axis], _extended(b, bits, axis, 0)
        for distance in _powers_below(bits.shape[axis]):
            bits = _partner(b, bits, axis, distance)
        bits = b.slice(bits, axis, bits.shape[axis] - size, size)
    return b.cast(bits, DType.BOOL) if is_mask else b.bitcast(bits, x.dtype)


def _mirror_negatives(b: Builder, bits: Value) -> Value:
    """Makes a float's bits order as signed integers do. It is its own inverse."""
    sign = b.apply(Opcode.SHR, bits, bits.dtype.bits - 1)
    return b.apply(Opcode.XOR, bits, b.apply(Opcode.AND, sign, bits.dtype.max))


@declare(
    "sort<E: Num>(x: Tensor<E>, dim: const Option<i32> = None, descending: const bool = false) -> Tensor<E>",
    "Sorts along an axis, the last with `None`. NaN counts as the largest value, and -0 as below 0.",
)
def sort(c: Call, x: Value, dim: int | None, descending: bool) -> Value:
    axis = c.axis(-1 if dim is None else dim, x.type.rank, "dim")
    return _ordered(c, x, axis, x.shape[axis], descending)


@declare(
    "topk<E: Num>(x: Tensor<E>, k: const i32, dim: const Option<i32> = None) -> Tensor<E>",
    "The `k` largest along an axis, the last with `None`, from the largest down. They are ordered as by `sort`. "
    "Only teenyc has it.",
)
def topk(c: Call, x: Value, k: int, dim: int | None) -> Value:
    axis = c.axis(-1 if dim is None else dim, x.type.rank, "dim")
    if not 1 <= k <= x.shape[axis]:
        raise c.error(Code.BAD_VALUE, "k", f"`k` must be from 1 to {x.shape[axis]}, not {k}")
    return _ordered(c, x, axis, k, descending=True)


def _ordered(c: Call, x: Value, axis: int, count: int, descending: bool) -> Value:
    b = c.b

    def undo(gradient: Value) -> Value:
        keys, _ = _keys(b, x, axis, descending)
        if descending and count <= _FEW_LARGEST:
            return b.slice(_handed_to_largest(b, keys, axis, gradient), axis, 0, x.shape[axis])
        places = _stable_order(b, _stable_order(b, keys, axis, descending), axis, descending=False)
        if missing := keys.shape[axis] - count:
            zeros = b.const(0, gradient.type.with_shape(resized(x.shape, axis, missing)))
            gradient = b.concat([gradient, zeros], axis)
        return b.one(Opcode.GATHER, [gradient, b.slice(places, axis, 0, x.shape[axis])], axis=axis)

    return rearranged(c.cx, _first_in_order(b, x, axis, count, descending), x, undo)


def _handed_to_largest(b: Builder, keys: Value, axis: int, shares: Value) -> Value:
    """Gives each share in turn to the largest key that has none yet, or to the first of several equal ones."""

    def folded(value: Value, kind: Combine) -> Value:
        return b.expand_dims(b.reduce(value, kind, axis), axis)

    size = keys.shape[axis]
    index = b.along(b.arange(size), axis, keys.type.rank)
    is_left, handed = b.mask(True, keys.shape), b.const(0, shares.type.with_shape(keys.shape))
    for turn in range(shares.shape[axis]):
        largest = folded(b.select(is_left, keys, keys.dtype.min), Combine.MAX)
        first = folded(
            b.select(b.all_of(is_left, b.apply(Opcode.EQ, keys, largest)), index, size), Combine.MIN
        )
        handed = b.select(b.apply(Opcode.EQ, index, first), b.slice(shares, axis, turn, 1), handed)
        is_left = b.all_of(is_left, b.apply(Opcode.NE, index, first))
    return handed


def _keys(b: Builder, x: Value, axis: int, descending: bool) -> tuple[Value, int]:
    """Sort keys: integers that order as `x` does, padded with keys that sort last.

    Also returns the offset that was subtracted from them.
    """
    keys, nans = x, 0
    if x.dtype.is_float:
        # The NaNs with a sign bit would come first: this wraps them round to the top.
        nans = 1 if x.dtype is DType.F8E4M3 else (1 << (FLOAT_FORMATS[x.dtype].digits - 1)) - 1
        keys = b.sub(_mirror_negatives(b, b.bitcast(x, DType.integer(x.dtype.bits, signed=True))), nans)
    return _extended(b, keys, axis, keys.dtype.min if descending else keys.dtype.max), nans


def _first_in_order(b: Builder, x: Value, axis: int, count: int, descending: bool) -> Value:
    keys, nans = _keys(b, x, axis, descending)
    # A bitonic network: each round merges sorted runs, which run up and down in turn.
    (run,) = padded((count,))
    for half in _powers_below(run):
        keys = _merged(b, keys, axis, 2 * half, descending)
    while (size := keys.shape[axis]) > run:
        # Given a falling run and a rising one, the better element of each pair gives the better half.
        pairs = b.reshape(keys, (*x.shape[:axis], size // (2 * run), 2, run, *x.shape[axis + 1 :]))
        better = b.reduce(pairs, Combine.MAX if descending else Combine.MIN, axis + 1)
        keys = _merged(b, b.reshape(better, resized(x.shape, axis, size // 2)), axis, run, descending)
    keys = b.slice(keys, axis, 0, count)
    return b.bitcast(_mirror_negatives(b, b.add(keys, nans)), x.dtype) if x.dtype.is_float else keys


def _merged(b: Builder, keys: Value, axis: int, run: int, descending: bool) -> Value:
    """Sorts bitonic runs of that length. Every second one goes the other way."""
    index = b.along(b.arange(keys.shape[axis]), axis, keys.type.rank)
    has_bit = partial(_has_bit, b, index)
    for distance in reversed(_powers_below(run)):
        other = _partner(b, keys, axis, distance)
        takes_larger = b.apply(Opcode.EQ if descending else Opcode.NE, has_bit(distance), has_bit(run))
        keys = b.select(takes_larger, b.apply(Opcode.MAX, keys, other), b.apply(Opcode.MIN, keys, other))
    return keys


def _has_bit(b: Builder, index: Value, bit: int) -> Value:
    return b.apply(Opcode.NE, b.apply(Opcode.AND, index, bit), 0)


def _stable_order(b: Builder, keys: Value, axis: int, descending: bool) -> Value:
    """For each place in the sorted keys, where its key came from. Equal keys keep their order."""
    index = b.along(b.arange(keys.shape[axis]), axis, keys.type.rank)
    origins = b.broadcast(index, keys.shape)
    for half in _powers_below(keys.shape[axis]):
        for distance in reversed(_powers_below(2 * half)):
            other_keys, other_origins = (_partner(b, each, axis, distance) for each in (keys, origins))
            is_earlier = b.select(
                b.apply(Opcode.EQ, keys, other_keys),
                b.less(origins, other_origins),
                b.apply(Opcode.GT if descending else Opcode.LT, keys, other_keys),
            )
            takes_later = b.apply(Opcode.NE, _has_bit(b, index, distance), _has_bit(b, index, 2 * half))
            swaps = b.apply(Opcode.EQ, takes_later, is_earlier)
            keys, origins = b.select(swaps, other_keys, keys), b.select(swaps, other_origins, origins)
    return origins
