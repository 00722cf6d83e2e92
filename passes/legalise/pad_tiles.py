"""Pads each tile to powers of two, the only sizes that the backends take, and lowers slices and concatenations.

For example, a tile of 80 becomes one of 128. The padding lanes hold arbitrary values. They are masked out of each
access, and replaced before any op that could fault on them or mix them into a real element, such as a reduction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from ...ir.analysis.indices import new_axes_of
from ...ir.builder import splatted
from ...ir.codes import Code
from ...ir.dtypes import DType
from ...ir.errors import error
from ...ir.nodes import Block, Function, Op, Value, descriptor_offsets, descriptor_parts
from ...ir.opcodes import DIVISIONS, MASK_SLOTS, Combine, Opcode
from ...ir.scalars import neutral
from ...ir.types import BOOL, Shape, Type, is_power_of_two, padded
from ..shared.context import Draft, DraftRewriter
from ..shared.pointers import by_offsets

_MOST_SPLIT = 4
"""A slice of under a quarter of a tile is picked by a reduction, since each split may change the layout."""
_MOVES = (Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.TRANSPOSE)


def pad_tiles(draft: Draft) -> Draft | None:
    return _Padding(draft).finish() if needs_padding(draft.function) else None


def needs_padding(function: Function) -> bool:
    return any(op.code in (Opcode.SLICE, Opcode.CONCAT) or _is_odd(op) for op in function.walk())


def _is_odd(op: Op) -> bool:
    return any(padded(value.shape) != value.shape for value in (*op.operands, *op.results))


def _odd_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(padded(shape)) if size != shape[axis]]


def _padded(type_: Type) -> Type:
    return type_.with_shape(padded(type_.shape))


def _runs(shape: Shape) -> list[int]:
    """The runs that padding breaks a tile into, the innermost first. A reshape that keeps their lengths is free."""
    runs = [1]
    for size in reversed(shape):
        runs[-1] *= size
        runs += [] if is_power_of_two(size) else [1]
    return runs


class _Padding(DraftRewriter):
    def copy_region(self, region: Block) -> Block:
        with self.b.inside(Block([Value(_padded(arg.type), name=arg.name) for arg in region.args])) as block:
            block.yields = self.inline(region, block.args)
        return block

    def rewrite(self, op: Op) -> Sequence[Value]:
        b, operands = self.b, self.mapped(op.operands)
        if op.code is Opcode.SLICE:
            return [self._slice(op, operands[0])]
        if op.code is Opcode.CONCAT:
            return [self._concat(op, *operands)]
        if not _is_odd(op):
            return self.copy(op)
        shape, attrs = op.operands[0].shape if op.operands else (), op.attrs
        match op.code:
            case Opcode.ARANGE:
                return [b.add(b.arange(*padded(op.result.shape)), attrs["start"])]
            case Opcode.BROADCAST:
                return [b.broadcast(operands[0], padded(op.result.shape))]
            case Opcode.RESHAPE:
                return [self._reshape(op, operands[0])]
            case Opcode.FOLD | Opcode.SCAN if op.can_fault or (
                attrs["axis"] in _odd_axes(shape) and attrs.get("reverse", True)
            ):
                return self._combine(op, operands)
            case Opcode.DESCRIPTOR_LOAD | Opcode.DESCRIPTOR_STORE:
                operands[0] = self._clipped_descriptor(op)
            case Opcode.HINT:
                return []
            case Opcode.REDUCE:
                operands[0] = self._filled(
                    op.operands[0], [attrs["axis"]], neutral(Combine(attrs["kind"]), op.result.dtype)
                )
            case Opcode.DOT:
                operands[:2] = (self._zeroed(op.operands[n], len(shape) - 1 - n) for n in (0, 1))
            case Opcode.GATHER:
                operands[1] = self._indices_within(op)
            case code if code in DIVISIONS and op.can_fault:
                operands[1] = self._filled(op.operands[1], _odd_axes(shape), 1)
            case Opcode.HISTOGRAM:
                operands[1] = b.all_of(operands[1], self._true_lanes(shape))
            case code if code in MASK_SLOTS:
                operands[MASK_SLOTS[code]] = b.all_of(operands[MASK_SLOTS[code]], self._true_lanes(shape))
            case Opcode.ATOMIC_CAS:
                # A compare-and-swap has no mask. Padding lanes point at a real lane's element, and swap in what they
                # compare with.
                live, (pointers, expected, values) = self._true_lanes(shape), operands
                spare = self._moved(op, pointers, lambda tile: self._clamped(tile, shape))
                operands = [b.select(live, pointers, spare), expected, b.select(live, values, expected)]
            case Opcode.ASSERT | Opcode.ASSUME:
                operands[0] = self._filled(op.operands[0], _odd_axes(shape), True)
            case Opcode.PRINT:
                operands[0], attrs = (
                    self._filled(op.operands[0], _odd_axes(shape), 0),
                    attrs | {"sizes": shape},
                )
        regions = [self.copy_region(region) for region in op.regions]
        return b.emit(
            op.code, operands, _padded(op.results[0].type) if op.results else None, regions, **attrs
        )

    def _positions(self, shape: Shape, axis: int) -> Value:
        """Each lane's index along one axis of a padded tile, whose unpadded shape is `shape`."""
        return self.b.along(self.b.arange(padded(shape)[axis]), axis, len(shape))

    def _true_lanes(self, shape: Shape, axes: Iterable[int] | None = None) -> Value:
        chosen = [axis for axis in _odd_axes(shape) if axes is None or axis in axes]
        inside = self.b.all_of(*(self.b.less(self._positions(shape, axis), shape[axis]) for axis in chosen))
        return self.b.broadcast(inside, padded(shape))

    def _filled(self, old: Value, axes: Sequence[int], fill: float) -> Value:
        b, live = self.b, self._true_lanes(old.shape, axes)
        return b.select(live, self[old], b.const(fill, Type(old.dtype)))

    def _zeroed(self, old: Value, axis: int) -> Value:
        """The tile with zeros in the axis' padding.

        It uses a load's own zero fill if it can, since a select would take a `dot` operand through registers.
        """
        source, along = old, axis
        while op := source.made_by(Opcode.TRANSPOSE, Opcode.CAST):
            source, along = op.operands[0], new_axes_of(op).index(along) if op.code in _MOVES else along
        load = source.made_by(Opcode.LOAD, Opcode.DESCRIPTOR_LOAD)
        if load and load.code is Opcode.LOAD and load.operands[2].constant == 0:
            return self[old]
        if load and (view := load.operands[0].made_by(Opcode.DESCRIPTOR)) and not view.attrs.get("pad_nan"):
            return self[old]
        return self._filled(old, [axis], 0)

    def _indices_within(self, gather: Op) -> Value:
        """A gather's indices, with those of padding lanes zeroed.

        On a CPU, a real index into the source's padding still faults.
        """
        b, (source, indices), axis = self.b, gather.operands, gather.attrs["axis"]
        picks = self._filled(indices, _odd_axes(indices.shape), 0)
        if axis in _odd_axes(source.shape) and self.context.processor:
            message = f"a gather index is outside an axis of size {source.shape[axis]}"
            b.emit(Opcode.ASSERT, [b.less(b.cast(picks, DType.U32), source.shape[axis])], message=message)
        return picks

    def _clipped_descriptor(self, access: Op) -> Value:
        """A descriptor for this access, whose shape ends where the unpadded block does."""
        b, view = self.b, access.operands[0].op
        assert view
        base, shape, strides = descriptor_parts(view)
        block, sizes, offsets = view.result.shape, self.mapped(shape), self.mapped(descriptor_offsets(access))
        for axis in _odd_axes(block):
            start, size = offsets[axis], b.apply(Opcode.MAX, sizes[axis], 0)
            if start.constant == 0:
                sizes[axis] = b.apply(Opcode.MIN, sizes[axis], block[axis])
            else:  # In this order, nothing overflows.
                sizes[axis] = b.add(b.apply(Opcode.MIN, b.sub(size, block[axis]), start), block[axis])
        return b.one(
            view.code, [self[base], *sizes, *self.mapped(strides)], _padded(view.result.type), **view.attrs
        )

    def _combine(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        """Pads a fold or a scan.

        Unless it only adds or multiplies, each element is paired with a flag that says whether it is real.
        """
        b, region, axis = self.b, op.regions[0], op.attrs["axis"]
        only = region.yields[0].op
        is_plain = len(region.ops) == len(operands) == 1 and only and set(only.operands) == set(region.args)
        if only and is_plain and only.code in (Opcode.ADD, Opcode.MUL):
            filled = self._filled(op.operands[0], [axis], -0.0 if only.code is Opcode.ADD else 1)
            return b.emit(op.code, [filled], None, [self.copy_region(region)], **op.attrs)
        count = len(operands)

        def flagged(*args: Value) -> list[Value]:
            (*left, has_left), (*right, has_right) = args[: count + 1], args[count + 1 :]
            has_both = b.all_of(has_left, has_right)
            self.values.update(zip(region.args, (*left, *right), strict=True))
            for inner in region.ops:
                inputs = self.mapped(inner.operands)
                if inner.can_fault:
                    inputs[1] = b.select(has_both, inputs[1], 1)
                with b.at(inner.span):
                    self.values[inner.result] = self.copy(inner, inputs)[0]
            sides = zip(self.mapped(region.yields), left, right, strict=True)
            chosen = [b.select(has_both, both, b.select(has_left, x, y)) for both, x, y in sides]
            return [*chosen, b.apply(Opcode.OR, has_left, has_right)]

        types = [*(arg.type for arg in region.args[:count]), BOOL]
        flags = self._true_lanes(op.operands[0].shape)
        return b.emit(op.code, [*operands, flags], None, [b.region(types * 2, flagged)], **op.attrs)[:count]

    def _moved(self, op: Op, tile: Value, move: Callable[[Value], Value]) -> Value:
        """Rearranges numbers, or pointers by way of their offsets."""
        if tile.type.is_number:
            return move(tile)
        if (anchor := self.indices.anchor(op.operands[0])) is None:
            message = "pointers into several buffers cannot be rearranged in a tile of this size"
            raise error(Code.UNSUPPORTED, message, op.span, help="give it sizes that are powers of two")
        return by_offsets(self.b, tile, self[anchor], move)

    def _taken(self, tile: Value, axis: int, indices: Value) -> Value:
        """Gathers along the axis. An index outside the tile gives an arbitrary element."""
        b, last = self.b, tile.shape[axis] - 1
        shape = (*tile.shape[:axis], indices.type.size, *tile.shape[axis + 1 :])
        if (scalar := splatted(tile)) is not None:
            return b.broadcast(scalar, shape)
        return b.one(Opcode.GATHER, [tile, b.broadcast(b.apply(Opcode.AND, indices, last), shape)], axis=axis)

    def _clamped(self, tile: Value, shape: Shape) -> Value:
        for axis in _odd_axes(shape):
            tile = self._taken(
                tile, axis, self.b.apply(Opcode.MIN, self._positions(shape, axis), shape[axis] - 1)
            )
        return tile

    def _reshape(self, op: Op, tile: Value) -> Value:
        b, source, target = self.b, op.operands[0].shape, op.result.shape
        if _runs(source) == _runs(target):
            return b.reshape(tile, padded(target))
        steps = (
            b.mul(self._positions(target, axis), math.prod(target[axis + 1 :])) for axis in range(len(target))
        )
        rest, place = b.reshape(reduce(b.add, steps), (math.prod(padded(target)),)), b.const(0)
        for axis in reversed(range(len(source))):
            digit, rest = b.apply(Opcode.REM, rest, source[axis]), b.apply(Opcode.DIV, rest, source[axis])
            place = b.add(place, b.mul(digit, math.prod(tile.shape[axis + 1 :])))

        def gathered(numbers: Value) -> Value:
            return b.reshape(self._taken(b.reshape(numbers, (numbers.type.size,)), 0, place), padded(target))

        return self._moved(op, tile, gathered)

    def _slice(self, op: Op, tile: Value) -> Value:
        b, axis, start = self.b, op.attrs["axis"], op.attrs["start"]
        size = padded(op.result.shape)[axis]
        if start % size or splatted(tile):
            return self._taken(tile, axis, b.add(self._positions(op.result.shape, axis), start))
        if (count := tile.shape[axis] // size) > _MOST_SPLIT and tile.dtype is not DType.BOOL:
            bits = b.bitcast(tile, DType.integer(tile.dtype.bits, signed=True))
            parts = b.reshape(bits, (*tile.shape[:axis], count, size, *tile.shape[axis + 1 :]))
            is_wanted = b.apply(Opcode.EQ, b.along(b.arange(count), axis, parts.type.rank), start // size)
            return b.bitcast(b.reduce(b.select(is_wanted, parts, 0), Combine.OR, axis), tile.dtype)
        while (half := tile.shape[axis] // 2) >= size:
            halves = b.reshape(tile, (*tile.shape[:axis], 2, half, *tile.shape[axis + 1 :]))
            order = [*(other for other in range(halves.type.rank) if other != axis), axis]
            tile = b.emit(Opcode.SPLIT, [b.transpose(halves, order)])[bool(start & half)]
        return tile

    def _concat(self, op: Op, first: Value, second: Value) -> Value:
        b, axis, shape = self.b, op.attrs["axis"], op.result.shape
        border = op.operands[0].shape[axis]
        if first.shape[axis] == border >= second.shape[axis]:
            pair = b.one(Opcode.JOIN, [first, self._repeated(second, axis, border)])
            order = [*range(axis), len(shape), *range(axis, len(shape))]
            return b.reshape(b.transpose(pair, order), padded(shape))
        positions = self._positions(shape, axis)
        first = self._repeated(first, axis, positions.type.size)
        return b.select(b.less(positions, border), first, self._taken(second, axis, b.sub(positions, border)))

    def _repeated(self, tile: Value, axis: int, size: int) -> Value:
        b, (before, own, after) = self.b, (tile.shape[:axis], tile.shape[axis], tile.shape[axis + 1 :])
        if own == size:
            return tile
        return b.reshape(
            b.broadcast(b.expand_dims(tile, axis), (*before, size // own, own, *after)),
            (*before, size, *after),
        )
