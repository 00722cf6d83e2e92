"""Fits the products of an exchanged loop to a GPU. The author chose their shapes and warps for the loop as it was.

In attention, the scores are computed transposed, with the keys as rows, and for at most 64 queries at a time. They then
stay in registers from one product to the next, beside the totals.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ....ir.analysis.indices import new_axes_of
from ....ir.nodes import Op, Value, descriptor_offsets, loop_body, loop_carried
from ....ir.opcodes import ELEMENTWISE, STRETCHING, Opcode
from ....ir.types import is_power_of_two, resized
from ...shared import cost_model
from ...shared.context import Declined, Draft, DraftRewriter

_ROWS_OF_A_WARP, _ROWS_OF_A_GROUP, _MOST_WARPS = 16, 64, 8
_DEEPEST = 64
"""The most of the inner axis that one trip adds to the totals."""


def fitted_to_tensor_cores(draft: Draft) -> Draft:
    """Raises Declined for products that would be slower than float atomics."""
    turned, options = _Turning(draft).finish(), draft.context.options
    before, dots = (each.indices.having(Opcode.DOT) for each in (draft, turned))
    if not dots:
        return draft
    # Triton gives each warp its own rows of a product that feeds another.
    rows = min(op.result.shape[0] for op in dots)
    if (len(dots) > len(before) or rows < _ROWS_OF_A_GROUP) and not (options.eager or options.deterministic):
        raise Declined("the second step's products would not suit the tensor cores")
    with suppress(Declined):
        turned = _Shortening(turned).finish()
    if rows >= _MOST_WARPS * _ROWS_OF_A_WARP:
        return replace(turned, num_warps=_MOST_WARPS)
    return replace(turned, num_warps=_MOST_WARPS // 2, num_stages=cost_model.stages_for_two_programs(turned))


class _Turning(DraftRewriter):
    """Folds transposes into the ops before them, so that only loaded tiles are transposed, which costs nothing."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code is not Opcode.TRANSPOSE or op.result.type.rank != 2:
            return self.copy(op)
        indices, turned = self.indices, dict[Value, Value]()

        def passes(value: Value) -> bool:
            is_matrix = value.type.rank == 2 and value.type.is_number
            return is_matrix and value.made_by(*ELEMENTWISE, *STRETCHING, Opcode.DOT) is not None

        def turn(value: Value) -> Value:
            if value.type.rank != 2:
                return self[value]
            return turned.get(value) or self.b.transpose(self[value], (1, 0))

        for maker in indices.makers_of(filter(passes, indices.upstream(op.operands, passes))):
            with self.b.at(maker.span):
                turned[maker.result] = self._turned(maker, [*map(turn, maker.operands)])
        return [turn(op.operands[0])]

    def _turned(self, op: Op, operands: list[Value]) -> Value:
        """The transpose of the op's result, from the transposes of its matrices."""
        b, type_ = self.b, op.result.type.with_shape(op.result.shape[::-1])
        match op.code:
            case Opcode.DOT:
                return b.one(Opcode.DOT, [operands[1], operands[0], operands[2]], **op.attrs)
            case Opcode.BROADCAST:
                return b.broadcast(operands[0], type_.shape)
            case Opcode.EXPAND_DIMS:
                return b.expand_dims(operands[0], 1 - op.attrs["axis"])
        return b.one(op.code, operands, type_, **op.attrs)


_Piece = tuple[Value, int]
"""A value, and the axis along which a trip takes only a part of it."""


class _Shortening(DraftRewriter):
    """Cuts each trip of a loop that only sums products into several, along those products' inner axis.

    Raises Declined.
    """

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code is not Opcode.FOR:
            return self.copy(op)
        b, body, sums = self.b, loop_body(op), self._products(op)
        depths = {dot.operands[0].shape[1] for dots in sums for dot in dots}
        depth = depths.pop() if len(depths) == 1 else 0
        size = depth // 2 if self.context.options.eager else _DEEPEST
        if not 0 < size < depth or not is_power_of_two(depth):
            raise Declined("its products are short already")
        count = depth // size

        def trip(number: Value, *totals: Value) -> list[Value]:
            self.inline(body, [b.apply(Opcode.DIV, number, count), *totals])
            wanted = [(dot.operands[side], 1 - side) for dots in sums for dot in dots for side in (0, 1)]
            pieces = self._pieces(wanted, b.mul(b.apply(Opcode.REM, number, count), size), size)
            following = list(totals)
            for slot, dots in enumerate(sums):
                for dot in dots:
                    with b.at(dot.span):
                        operands = pieces[dot.operands[0], 1], pieces[dot.operands[1], 0], following[slot]
                        following[slot] = b.one(Opcode.DOT, operands, **dot.attrs)
            return following

        start, end, *inits = self.mapped(op.operands)
        return b.for_(b.mul(start, count), b.mul(end, count), inits, trip)

    def _products(self, loop: Op) -> list[list[Op]]:
        """The products that the loop adds to each of its totals."""
        sums = []
        for slot in range(len(loop_carried(loop))):
            addends = [addend for _, addend in self.indices.added_terms(loop, slot) or ()]
            dots = [
                dot for each in addends if (dot := each.made_by(Opcode.DOT)) and dot.operands[2].constant == 0
            ]
            if not dots or len(dots) < len(addends) or dots[0].result.type.rank != 2:
                raise Declined("the loop does more than sum products")
            sums.append(dots)
        return sums

    def _pieces(self, wanted: Sequence[_Piece], first: Value, size: int) -> dict[_Piece, Value]:
        needed, pending = dict.fromkeys(wanted), list(wanted)
        while pending:
            value, axis = pending.pop()
            new = [each for each in _sources(value, axis).values() if each not in needed]
            needed |= dict.fromkeys(new)
            pending += new
        pieces: dict[_Piece, Value] = {}
        for value, axis in sorted(needed, key=lambda piece: self.indices.position[piece[0].op or piece[0]]):
            op, cut = value.op, _sources(value, axis)
            assert op
            operands = [pieces[cut[at]] if at in cut else self[each] for at, each in enumerate(op.operands)]
            with self.b.at(op.span):
                pieces[value, axis] = self._piece(op, operands, axis, first, size)
        return pieces

    def _piece(self, op: Op, operands: list[Value], axis: int, first: Value, size: int) -> Value:
        b, shape = self.b, resized(op.result.shape, axis, size)
        if op.code is Opcode.ARANGE:
            return b.add(b.arange(size, op.attrs["start"]), first)
        if op.code is Opcode.DESCRIPTOR_LOAD:
            view, offsets = op.operands[0].op, self.mapped(descriptor_offsets(op))
            assert view
            offsets[axis] = b.add(offsets[axis], first)
            narrow = b.one(
                view.code, self.mapped(view.operands), view.result.type.with_shape(shape), **view.attrs
            )
            operands = [narrow, *offsets]
        return b.one(op.code, operands, op.result.type.with_shape(shape), **op.attrs)


def _sources(value: Value, axis: int) -> dict[int, _Piece]:
    """The pieces that a piece is computed from, by their places among its op's operands."""
    op = value.op
    if op is None:
        raise Declined("a tile comes from outside")
    if op.code in ELEMENTWISE or op.code is Opcode.LOAD:
        return {at: (each, axis) for at, each in enumerate(op.operands)}
    if op.code in (*STRETCHING, Opcode.TRANSPOSE):
        source, axes = op.operands[0], new_axes_of(op)
        is_cut = axis in axes and source.shape[axes.index(axis)] > 1
        return {0: (source, axes.index(axis))} if is_cut else {}
    if op.code is Opcode.DOT and value.type.rank == 2:
        return {axis: (op.operands[axis], axis), 2: (op.operands[2], axis)}
    if op.code is Opcode.ARANGE or (
        op.code is Opcode.DESCRIPTOR_LOAD and op.operands[0].shape == value.shape
    ):
        return {}
    raise Declined("an op needs the whole of the axis")
