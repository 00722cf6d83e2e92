"""Shortens the K block of a matmul loop whose software pipeline would not fit in shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import expr
from ...ir.analysis.polynomial import Polynomial, Unknown
from ...ir.dtypes import DType
from ...ir.nodes import Op, Value, descriptor_offsets
from ...ir.opcodes import Opcode
from ...ir.targets import CARDS
from ...ir.types import I32
from ..shared.context import DEFAULT_STAGES, Declined, Draft, DraftRewriter
from ..shared.dot_operands import Operand, loaded_operand, looped_dots, stage_bytes
from ..shared.facts import Fact

_ROW_BYTES = 128
"""The widest swizzle of shared memory. A longer inner block gains nothing more."""


def narrow_dots(draft: Draft) -> Draft | None:
    chosen = {}
    for dot in looped_dots(draft):
        size = _ROW_BYTES // dot.operands[0].dtype.bytes
        needed = stage_bytes(dot) * (draft.num_stages or DEFAULT_STAGES)
        too_large = needed > CARDS[draft.context.arch].shared_bytes or draft.context.options.eager
        if too_large and dot.operands[0].shape[-1] > size:
            with draft.attempt(dot.span):
                chosen[draft.indices.parent[dot]] = dot, _operands(draft, dot), size
                draft.context.remark(
                    dot.span, f"each iteration takes {size} of the inner axis, so that a pipeline fits"
                )
    return _Narrowing(draft, chosen).finish() if chosen else None


def _operands(draft: Draft, dot: Op) -> list[Operand]:
    indices, loop = draft.indices, draft.indices.parent[dot]
    body, inner = loop.regions[0], dot.operands[0].shape[-1]
    operands = [found for side in (0, 1) if (found := loaded_operand(draft, dot, side))]
    tiles = {dot, *(operand.load for operand in operands), *(value.op for value in dot.operands[:2])}
    only_dot = all(op in tiles or (op.is_pure and not op.results[0].shape) for op in body.ops)
    if len(operands) < 2 or not only_dot or body.yields != dot.results or body.args[1:] != dot.operands[2:]:
        raise Declined("the loop does more than load two blocks and multiply them")
    index = Unknown(body.args[0])
    for load, _, inner_axis in operands:
        for axis, offset in enumerate(descriptor_offsets(load)):
            position = indices.of(offset)
            steps = position.coefficient(index) == Polynomial.of(inner if axis == inner_axis else 0)
            others = [atom.value for atom in position.atoms - {index} if isinstance(atom, Unknown)]
            if (
                not steps
                or load not in body.ops
                or not all(indices.is_invariant(value, loop) for value in others)
            ):
                raise Declined("the loop does not step along the inner axis one block at a time")
    trips = indices.bounds(loop.operands[1])
    if loop.operands[0].constant != 0 or loop.operands[0].type != I32 or trips is None:
        raise Declined("its trip count is not known")
    fits = [expr.at_most(expr.apply("abs", end), DType.I32.max // inner) for end in trips[:2]]
    if not draft.context.assume(Fact.RANGE, trips.given, *fits):
        raise Declined("its trip count may overflow")
    return operands


class _Narrowing(DraftRewriter):
    def __init__(self, draft: Draft, chosen: dict[Op, tuple[Op, list[Operand], int]]) -> None:
        super().__init__(draft)
        self.chosen = chosen

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.chosen:
            return self.copy(op)
        b, body, (dot, operands, size) = self.b, op.regions[0], self.chosen[op]
        start, end, init = self.mapped(op.operands)
        narrow = {}
        for load, descriptor, axis in operands:
            block, b.span = descriptor.result.type, descriptor.span
            shape = tuple(size if a == axis else n for a, n in enumerate(block.shape))
            narrow[load] = (
                axis,
                b.one(
                    descriptor.code,
                    self.mapped(descriptor.operands),
                    block.with_shape(shape),
                    **descriptor.attrs,
                ),
            )

        def iteration(index: Value, accumulator: Value) -> list[Value]:
            self.values.update(zip(body.args, [start, accumulator], strict=True))
            for inner in body.ops:
                if inner not in narrow:
                    self.rewrite_all([inner])
                    continue
                b.span = inner.span
                (axis, view), offsets = narrow[inner], self.mapped(descriptor_offsets(inner))
                offsets[axis] = b.add(offsets[axis], b.mul(index, size))
                self.values[inner.result] = b.one(Opcode.DESCRIPTOR_LOAD, [view, *offsets])
            return self.mapped(body.yields)

        b.span = op.span
        return b.for_(start, b.mul(end, dot.operands[0].shape[-1] // size), [init], iteration, **op.attrs)
