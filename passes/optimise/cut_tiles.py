"""Cuts tiles into pieces at the borders of their slices, so that slicing and concatenating move no data.

    before:  let x = load(p + arange(0, 128));  f(x[0..64], x[64..128])
    after:   f(load(p + arange(0, 64)), load(p + arange(64, 128)))

A size such as 80 is cut too, into 64 and 16, which saves the work that padding it to 128 would add.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from ...ir.analysis.indices import new_axes_of
from ...ir.analysis.structure import Structure
from ...ir.nodes import Block, Op, Value, descriptor_offsets
from ...ir.opcodes import CONTROL, ELEMENTWISE, Opcode
from ...ir.rewrite import carriers_of, slot_sources
from ...ir.types import Shape, Type, is_power_of_two
from ..legalise.pad_tiles import needs_padding
from ..shared import cost_model
from ..shared.context import Draft, DraftRewriter

Axis = tuple[Value, int]
Box = tuple[range, ...]

_LANEWISE = ELEMENTWISE | {Opcode.LOAD, Opcode.STORE, Opcode.ASSERT, Opcode.ASSUME}
_DESCRIBED = (Opcode.DESCRIPTOR_LOAD, Opcode.DESCRIPTOR_STORE)


def cut_tiles(draft: Draft) -> Draft | None:
    if draft.is_scheduled or not needs_padding(draft.function):
        return None
    axes = _Axes(draft.indices)
    if not (cuts := axes.cuts()):
        return None
    for (value, axis), at in cuts.items():
        sizes = " + ".join(str(len(piece)) for piece in _pieces(value.shape[axis], at))
        draft.context.remark(draft.function.span, f"an axis of {value.shape[axis]} is cut into {sizes}")
    return _Cutting(draft, axes, cuts).finish()


def _pieces(size: int, cuts: set[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *sorted(cuts), size])))


def _long_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.shape) if size > 1]


def _only_moves_ones(op: Op) -> bool:
    """A reshape that adds or drops axes of size 1."""
    before, after = ([size for size in value.shape if size > 1] for value in (op.operands[0], op.result))
    return op.code is Opcode.RESHAPE and before == after


class _Axes:
    """A union-find over tile axes. Axes that must be cut in the same places form a class, with one as its leader."""

    def __init__(self, structure: Structure) -> None:
        self._leaders: dict[Axis, Axis] = {}
        self._whole: list[Axis] = []
        """The axes of ops that cannot work in pieces."""
        self._in_dots: list[Axis] = []
        self._parts: list[tuple[Axis, int, Axis]] = []
        """Each slice, as the whole axis, the slice's start, and the axis of the part."""
        self._tiles = [
            result for op in structure.ops for result in op.results if not result.type.is_descriptor
        ]
        for op in structure.ops:
            self._read(op)

    def leader(self, axis: Axis) -> Axis:
        while (above := self._leaders.get(axis, axis)) != axis:
            self._leaders[axis] = axis = self._leaders.get(above, above)
        return axis

    def _join(self, first: Axis, *others: Axis) -> None:
        for other in others:
            if other[0].shape[other[1]] == first[0].shape[first[1]]:
                self._leaders[self.leader(other)] = self.leader(first)

    def _align(self, values: Sequence[Value], but_for: int | None = None) -> None:
        for axis in range(values[0].type.rank):
            if axis != but_for:
                self._join(*((value, axis) for value in values))

    def _read(self, op: Op) -> None:
        values, axis = [*op.operands, *op.results], op.attrs.get("axis", 0)
        if op.code in _LANEWISE:
            self._align(values)
        elif op.code in (Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.TRANSPOSE):
            for own, new in enumerate(new_axes_of(op)):
                self._join((op.result, new), (op.operands[0], own))
        elif op.code is Opcode.RESHAPE and _only_moves_ones(op):
            for own, new in zip(*map(_long_axes, values), strict=True):
                self._join((op.result, new), (op.operands[0], own))
        elif op.code is Opcode.REDUCE:
            for new in range(op.result.type.rank):
                self._join((op.result, new), (op.operands[0], new + (new >= axis)))
        elif op.code is Opcode.SLICE:
            self._align(values, but_for=axis)
            self._parts.append(((op.operands[0], axis), op.attrs["start"], (op.result, axis)))
        elif op.code is Opcode.CONCAT:
            self._align(values, but_for=axis)
            starts = 0, op.operands[0].shape[axis]
            self._parts += [
                ((op.result, axis), at, (part, axis)) for at, part in zip(starts, op.operands, strict=True)
            ]
        elif op.code is Opcode.DOT:
            (left, right, total), last = op.operands, op.result.type.rank - 1
            self._align([op.result, total])
            self._align([op.result, left], but_for=last)
            self._align([op.result, right], but_for=last - 1)
            self._join((left, last), (right, last - 1))
            self._in_dots += [(value, axis) for value in (left, right) for axis in range(last + 1)]
        elif op.code in CONTROL:
            for slot in range(len(op.results)):
                self._align([*(each[slot] for each in carriers_of(op) if each), *slot_sources(op, slot)])
        elif op.code not in (Opcode.ARANGE, Opcode.HINT, Opcode.DESCRIPTOR, *_DESCRIBED):
            self._whole += [(value, axis) for value in values for axis in range(value.type.rank)]

    def cuts(self) -> dict[Axis, set[int]]:
        """The positions of the cuts, for each class of axes that is to be cut."""
        whole, in_dots = set(map(self.leader, self._whole)), set(map(self.leader, self._in_dots))
        parts = [(self.leader(axis), start, self.leader(part)) for axis, start, part in self._parts]
        while True:
            cuts = self._spread(parts, whole)
            unfit = {
                axis
                for axis, at in cuts.items()
                if not cost_model.may_cut([len(each) for each in _pieces(_size(axis), at)], axis in in_dots)
            }
            if not unfit:
                break
            whole |= unfit
        sliced = {end for axis, _, part in parts for end in (axis, part)}
        for axis in dict.fromkeys(
            self.leader((value, n)) for value in self._tiles for n in _long_axes(value)
        ):
            size = _size(axis)
            first = 1 << size.bit_length() - 1
            is_free = axis not in whole and axis not in sliced and not is_power_of_two(size)
            if is_free and cost_model.cuts_odd_size(first, size - first, axis in in_dots):
                cuts[axis] = {first}
        return cuts

    def _spread(self, parts: Sequence[tuple[Axis, int, Axis]], whole: set[Axis]) -> dict[Axis, set[int]]:
        """Propagates cuts to a fixed point.

        A slice cuts its source, and the two share each other's cuts. It stops at too many.
        """
        cuts: defaultdict[Axis, set[int]] = defaultdict(set)
        count = -1
        while count != (count := sum(map(len, cuts.values()))):
            for axis, start, part in parts:
                if axis not in whole and len(cuts[axis]) <= cost_model.MOST_PIECES:
                    inner = (0, *cuts[part], _size(part))
                    cuts[axis] |= {start + at for at in inner if 0 < start + at < _size(axis)}
                if part not in whole:
                    cuts[part] |= {at - start for at in cuts[axis] if 0 < at - start < _size(part)}
        return {axis: at for axis, at in cuts.items() if at}


def _size(axis: Axis) -> int:
    return axis[0].shape[axis[1]]


def _shape(box: Box) -> Shape:
    return tuple(map(len, box))


def _with(box: Box, axis: int, *stretches: range) -> Box:
    return (*box[:axis], *stretches, *box[axis + 1 :])


def _moved(stretch: range, by: int) -> range:
    return range(stretch.start + by, stretch.stop + by)


class _Cutting(DraftRewriter):
    """Rewrites ops piece by piece. A value that is not cut is in `values`, as in any rewriter."""

    def __init__(self, draft: Draft, axes: _Axes, cuts: dict[Axis, set[int]]) -> None:
        super().__init__(draft)
        self.axes, self.cuts = axes, cuts
        self.pieces: dict[Value, dict[Box, Value]] = {}

    def _along(self, value: Value, axis: int) -> list[range]:
        return _pieces(value.shape[axis], self.cuts.get(self.axes.leader((value, axis)), set()))

    def _boxes(self, value: Value) -> list[Box]:
        return list(itertools.product(*(self._along(value, axis) for axis in range(value.type.rank))))

    def _is_cut(self, value: Value) -> bool:
        return len(self._boxes(value)) > 1

    def _piece(self, value: Value, box: Box) -> Value:
        return self.pieces[value][box] if self._is_cut(value) else self[value]

    def _all_pieces(self, values: Sequence[Value]) -> list[Value]:
        return [self._piece(value, box) for value in values for box in self._boxes(value)]

    def _define(self, values: Sequence[Value], pieces: Iterator[Value]) -> None:
        for value in values:
            self.pieces[value] = {box: next(pieces) for box in self._boxes(value)}
            for piece in self.pieces[value].values():
                self.values[value], piece.name = piece, piece.name or value.name

    def rewrite_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.b.span = op.span
            if op.code in CONTROL:
                made = self._control(op)
            elif not any(map(self._is_cut, (*op.operands, *op.results))):
                made = self.copy(op)
            elif op.code is Opcode.HINT:
                made = []
            else:
                subject = op.result if op.results else op.operands[op.code is Opcode.DESCRIPTOR_STORE]
                made = [result for box in self._boxes(subject) for result in self._in_box(op, box)]
            self._define(op.results, iter(made))

    def _control(self, op: Op) -> list[Value]:
        regions = []
        for region in op.regions:
            args = [
                Value(arg.type.with_shape(_shape(box))) for arg in region.args for box in self._boxes(arg)
            ]
            with self.b.inside(Block(args)) as block:
                self._define(region.args, iter(args))
                self.rewrite_all(region.ops)
                block.yields = self._all_pieces(region.yields)
            regions.append(block)
        return self.b.emit(op.code, self._all_pieces(op.operands), None, regions, **op.attrs)

    def _in_box(self, op: Op, box: Box) -> Sequence[Value]:
        b, axis, (source, *_) = self.b, op.attrs.get("axis", 0), (*op.operands, *op.results)
        match op.code:
            case Opcode.ARANGE:
                return [b.arange(len(box[0]), op.attrs["start"] + box[0].start)]
            case Opcode.BROADCAST | Opcode.EXPAND_DIMS | Opcode.TRANSPOSE:
                own = tuple(
                    box[new] if size > 1 else range(1)
                    for new, size in zip(new_axes_of(op), source.shape, strict=True)
                )
                piece = self._piece(source, own)
                return (
                    [b.broadcast(piece, _shape(box))]
                    if op.code is Opcode.BROADCAST
                    else self.copy(op, [piece])
                )
            case Opcode.RESHAPE:
                stretches = (box[axis] for axis in _long_axes(op.result))
                own = tuple(next(stretches) if size > 1 else range(1) for size in source.shape)
                return [b.reshape(self._piece(source, own), _shape(box))]
            case Opcode.REDUCE:
                return [self._reduced(op, box)]
            case Opcode.SLICE:
                return [self._stretch([source], axis, _with(box, axis, _moved(box[axis], op.attrs["start"])))]
            case Opcode.CONCAT:
                return [self._stretch(op.operands, axis, box)]
            case Opcode.DOT:
                left, right, total = op.operands[0], op.operands[1], self._piece(op.operands[2], box)
                for inner in self._along(left, len(box) - 1):
                    sides = (
                        self._piece(left, (*box[:-1], inner)),
                        self._piece(right, (*box[:-2], inner, box[-1])),
                    )
                    total = b.one(Opcode.DOT, [*sides, total], **op.attrs)
                return [total]
            case code if code in _DESCRIBED:
                view = source.op
                assert view
                block = b.one(
                    view.code, self.mapped(view.operands), source.type.with_shape(_shape(box)), **view.attrs
                )
                stored = [self._piece(op.operands[1], box)] if code is Opcode.DESCRIPTOR_STORE else []
                offsets = [
                    b.add(self[at], own.start) for at, own in zip(descriptor_offsets(op), box, strict=True)
                ]
                return b.emit(code, [block, *stored, *offsets], **op.attrs)
        type_ = Type(op.result.dtype, _shape(box)) if op.results else None
        return b.emit(op.code, [self._piece(operand, box) for operand in op.operands], type_, **op.attrs)

    def _reduced(self, op: Op, box: Box) -> Value:
        b, (source,), axis, kind = self.b, op.operands, op.attrs["axis"], op.attrs["kind"]
        pieces = [self._piece(source, (*box[:axis], own, *box[axis:])) for own in self._along(source, axis)]
        return reduce(
            lambda x, y: b.apply(Opcode(kind), x, y), (b.reduce(piece, kind, axis) for piece in pieces)
        )

    def _stretch(self, values: Sequence[Value], axis: int, box: Box) -> Value:
        """The part `box` of the concatenation of the values along the axis."""
        b, wanted, parts, start = self.b, box[axis], [], 0
        for value in values:
            for own in self._along(value, axis):
                low, high = max(own.start, wanted.start - start), min(own.stop, wanted.stop - start)
                if low < high:
                    parts.append(
                        b.slice(self._piece(value, _with(box, axis, own)), axis, low - own.start, high - low)
                    )
            start += value.shape[axis]
        return b.concat(parts, axis)
