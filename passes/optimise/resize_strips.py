"""Changes how many elements a strip-mined loop takes in each iteration, for example from 128 to 1024.

The loop must use its index `t` and its lane only as the position `t * BLOCK + lane`. It then does the same for each
position, whatever the strip's width, provided that different positions do not conflict in memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.dependence import describe, meet_lane_for_lane
from ...ir.analysis.polynomial import Lane, Polynomial, Unknown
from ...ir.analysis.structure import conjuncts, mask_of
from ...ir.builder import Builder
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.loop_attributes import asked_of
from ...ir.nodes import Op, Value, loop_carried
from ...ir.opcodes import ACCESSES, DIVISIONS, ELEMENTWISE, MASK_SLOTS, Combine, Opcode
from ...ir.rewrite import Rewriter
from ...ir.types import I32, Shape
from ..shared import cost_model
from ..shared.aliasing import MOST_ACCESSES_PAIRED, apart, commute, programs_communicate
from ..shared.context import Declined, Draft, DraftRewriter
from ..shared.facts import Fact

_LANEWISE = ELEMENTWISE | {
    Opcode.CONST,
    Opcode.ARANGE,
    Opcode.BROADCAST,
    Opcode.LOAD,
    Opcode.STORE,
    Opcode.ATOMIC,
}


class _Strip(NamedTuple):
    width: int
    outside: list[Op]
    """The ops before the loop that make its vectors, in source order."""
    length: Expr
    """How many positions the loop visits."""
    used: Expr
    """How many of those positions are not masked off."""


def resize_strips(draft: Draft) -> Draft | None:
    if programs_communicate(draft):
        return None
    chosen, is_read_again = {}, cost_model.reads_rows_again(draft)
    for loop in draft.indices.having(Opcode.FOR):
        with draft.attempt(loop.span):
            if asked_of(loop):
                raise Declined("its attributes are for turns of the size that is written")
            strip = _recognise(draft, loop)
            width = _choose_width(draft, strip, is_read_again)
            if not draft.context.assume(Fact.APART, _positions_are_apart(draft, loop)):
                raise Declined("different positions may touch the same memory")
            if not draft.context.assume(
                Fact.RANGE, expr.at_most(expr.apply("abs", strip.length), DType.I32.max - width)
            ):
                raise Declined("its positions may overflow")
            if not draft.context.assume(Fact.RANGE, *_offsets_add_up(draft, loop, strip)):
                raise Declined("an offset that holds only a part of the position may overflow")
            draft.context.remark(loop.span, f"each iteration takes {width} elements, not {strip.width}")
            chosen[loop] = strip, width
    return _Resizing(draft, chosen).finish() if chosen else None


def _choose_width(draft: Draft, strip: _Strip, is_read_again: bool) -> int:
    context = draft.context
    if cost_model.column_axis(draft) is not None:
        if strip.width != cost_model.COLUMN_ROWS and context.pays(cost_model.is_long(strip.used)):
            return cost_model.COLUMN_ROWS
    elif (
        strip.width < cost_model.WIDE_BLOCK
        and is_read_again
        and context.assume(Fact.INCIDENTAL, cost_model.is_wide(strip.used))
    ):
        return cost_model.WIDE_BLOCK
    elif strip.width < cost_model.FULL_BLOCK and context.pays(cost_model.is_long(strip.used)):
        return cost_model.FULL_BLOCK
    elif (
        strip.width > cost_model.SHORT_LOOP
        and strip.used != strip.length
        and context.pays(expr.at_most(strip.used, cost_model.SHORT_LOOP))
    ):
        return cost_model.SHORT_LOOP
    raise Declined("its width suits its length")


def _recognise(draft: Draft, loop: Op) -> _Strip:
    indices, body = draft.indices, loop.regions[0]
    shapes = {v.shape for op in body.ops for v in (*op.operands, *op.results) if v.type.size > 1}
    if (
        any(op.code not in _LANEWISE for op in body.ops)
        or len(shapes) != 1
        or len(shape := shapes.pop()) != 1
    ):
        raise Declined("its body is not elementwise over one vector")
    if any(op.code in ACCESSES - {Opcode.LOAD} and op.operands[0].shape != shape for op in body.ops):
        raise Declined("it writes once an iteration, not once an element")
    start, end = (indices.host(bound) for bound in loop.operands[:2])
    if start is None or end is None or loop.operands[0].type != I32:
        raise Declined("its bounds are not the same for the whole launch")

    terms: list[Value] = []
    for slot, (init, result) in enumerate(zip(loop.operands[2:], loop.results, strict=True)):
        additions = indices.added_terms(loop, slot)
        summed = all(
            user.code is Opcode.REDUCE and user.attrs["kind"] == Combine.ADD for user in indices.users[result]
        )
        if additions is None or init.constant != 0 or init.shape != shape or not summed:
            raise Declined("it carries a value that is not a sum over all its lanes")
        terms += [term for _, term in additions]

    if sum(op.code in ACCESSES for op in body.ops) > MOST_ACCESSES_PAIRED:
        raise Declined("it has too many accesses to compare")
    ordered = _vectors_from_outside(draft, loop, shape)
    _require_positions(draft, loop, ordered + body.ops, terms, shape[0])

    length = expr.mul(expr.sub(end, start), shape[0])
    used = draft.context.loop_lengths[expr.sub(end, start)] = _positions_used(draft, loop, terms, length)
    return _Strip(shape[0], ordered, length, used)


def _vectors_from_outside(draft: Draft, loop: Op, shape: Shape) -> list[Op]:
    indices, outside = draft.indices, set()

    def is_rebuilt(value: Value) -> bool:
        if value.shape != shape or indices.is_inside(value, loop):
            return False
        if value.op is None or not value.op.is_pure or value.op.code not in _LANEWISE:
            raise Declined("it uses a vector that cannot be rebuilt at another width")
        outside.add(value)
        if len(outside) > cost_model.MOST_REBUILT_VECTORS:
            raise Declined("too many vectors from before it would have to be rebuilt")
        return True

    indices.upstream((operand for op in loop.regions[0].ops for operand in op.operands), is_rebuilt)
    return indices.makers_of(outside)


def _require_positions(draft: Draft, loop: Op, ops: list[Op], terms: list[Value], width: int) -> None:
    """Declines unless the loop uses its index and its lane only in the combination `t * BLOCK + lane`."""
    indices = draft.indices
    index, lane = Unknown(loop.regions[0].args[0]), Lane(0, width)
    # A widening is a use too, unless it is of a lone lane or index, which cannot have wrapped.
    users = [op for op in ops if not any(map(indices.is_polynomial, op.results))]
    for value in map(indices.of, terms + [operand for op in users for operand in op.operands]):
        scale = value.coefficient(lane)
        if value.coefficient(index) != scale * Polynomial.of(width) or scale.atoms & {index, lane}:
            raise Declined("it uses its index or its lane apart from the position that they make")


def _offsets_add_up(draft: Draft, loop: Op, strip: _Strip) -> Iterator[Expr]:
    """Conditions that no offset wraps.

    In `(x + t * BLOCK) + lane` each wraps separately, and the rewrite folds the first into the second.
    """
    indices, body = draft.indices, loop.regions[0]
    index, lane = Unknown(body.args[0]), Lane(0, strip.width)
    trips = Polynomial.of(index) - indices.of(loop.operands[0])
    for step in (op.operands[1] for op in strip.outside + body.ops if op.code is Opcode.ADDPTR):
        old = indices.of(step)
        moved = trips * (old.coefficient(lane) * Polynomial.of(strip.width) - old.coefficient(index))
        if moved and step.dtype is DType.I32:
            for values in map(indices.range_of, (old, old + moved)):
                yield values.within(DType.I32) if values else 0


def _positions_used(draft: Draft, loop: Op, terms: list[Value], length: Expr) -> Expr:
    """How many positions do anything.

    It is less than `length` if one mask `position < n` covers every effect and every term.
    """
    indices, body = draft.indices, loop.regions[0]
    masks = [mask for op in body.ops if (mask := mask_of(op)) is not None and mask.type.size > 1]
    for candidate in conjuncts(masks[0]) if masks else ():
        limits = indices.limits(candidate) if candidate.made_by(Opcode.LT) else []
        if not limits or not all(candidate in conjuncts(mask) for mask in masks):
            continue
        width = candidate.type.size
        position = (indices.of(body.args[0]) - indices.of(loop.operands[0])) * Polynomial.of(
            width
        ) + Polynomial.of(Lane(0, width))
        bound = indices.bounds(indices.sources(candidate)[1])
        is_plain = limits[0].position == position and bound is not None and bound.low == bound.high
        if (
            bound
            and is_plain
            and not any(op.can_fault for op in body.ops)
            and all(_is_zero_unless(term, candidate) for term in terms)
        ):
            ends_first = draft.context.assume(Fact.RANGE, bound.given, expr.at_most(bound.low, length))
            return bound.low if ends_first else length
    return length


def _is_zero_unless(value: Value, mask: Value, depth: int = 8) -> bool:
    op = value.op
    if value.constant == 0:
        return True
    if op is None or depth == 0:
        return False
    if op.code in (Opcode.LOAD, Opcode.SELECT):
        return mask in conjuncts(op.operands[op.code is Opcode.LOAD]) and op.operands[2].constant == 0
    keeps_zero = (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.CAST, Opcode.ABS, Opcode.NEG)
    return op.code in keeps_zero and all(_is_zero_unless(operand, mask, depth - 1) for operand in op.operands)


def _positions_are_apart(draft: Draft, loop: Op) -> Expr:
    accesses = [describe(draft.indices, op) for op in loop.regions[0].ops if op.code in ACCESSES]
    return expr.all_of(
        *(
            apart(draft, a, b, meet_lane_for_lane(draft.indices, a, b, loop))
            for position, a in enumerate(accesses)
            for b in accesses[position:]
            if not commute(draft, a.op, b.op)
        )
    )


class _Resizing(DraftRewriter):
    def __init__(self, draft: Draft, chosen: dict[Op, tuple[_Strip, int]]) -> None:
        super().__init__(draft)
        self.chosen = chosen

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.chosen:
            return self.copy(op)
        b, (strip, width) = self.b, self.chosen[op]
        body = op.regions[0]
        additions = {
            each for slot in range(len(op.results)) for each, _ in self.indices.added_terms(op, slot) or ()
        }
        totals = set(loop_carried(op)) | {each.result for each in additions}

        def iteration(index: Value, *carried: Value) -> list[Value]:
            position = _position(b, index, width, DType.I32)
            # The source's own mask is enough if it already excludes the positions that a wider strip adds.
            invents = width > strip.width and strip.used == strip.length
            live = b.less(position, length) if invents else b.mask(True)
            lanes = _Lanes(self, index, position, live, totals)
            lanes.values.update(zip(body.args, [self[op.operands[0]], *carried], strict=True))
            lanes.rewrite_all(strip.outside + body.ops)
            return lanes.mapped(body.yields)

        start, end = self.mapped(op.operands[:2])
        length = b.mul(b.sub(end, start), strip.width)
        trips = self.from_host(expr.cdiv(strip.used, width), "strips")
        self.context.loop_lengths[expr.cdiv(strip.used, width)] = strip.used
        zeros = [b.const(0, result.type.with_shape((width,))) for result in op.results]
        return b.for_(b.const(0), trips, zeros, iteration, independent=True)


def _position(b: Builder, index: Value, width: int, dtype: DType) -> Value:
    return b.add(b.cast(b.arange(width), dtype), b.mul(b.cast(index, dtype), width))


class _Lanes(Rewriter):
    """Copies the loop's body with every vector at the new width, and the position in place of the lane."""

    def __init__(
        self, outer: DraftRewriter, index: Value, position: Value, live: Value, totals: set[Value]
    ) -> None:
        super().__init__(outer.b, outer.values)
        self.indices, self.index = outer.indices, index
        self.position, self.live, self.totals = position, live, totals

    def rewrite(self, op: Op) -> Sequence[Value]:
        b, operands = self.b, self.mapped(op.operands)
        if all(value.type.size == 1 for value in (*op.operands, *op.results)):
            return self.copy(op)
        if op.code is Opcode.ARANGE:
            return [b.add(self.position, op.attrs["start"])]
        if (
            op.code is Opcode.CAST
            and self.indices.is_polynomial(op.result)
            and self.indices.of(op.result).lanes
        ):
            # The lane alone was widened. Widening the whole position would hide it from later analyses.
            return [_position(b, self.index, self.position.type.size, op.result.dtype)]
        if op.code is Opcode.BROADCAST:
            return [b.broadcast(operands[0], self.position.shape)]
        if op.code in ACCESSES:
            slot = MASK_SLOTS[op.code]
            operands[slot] = b.all_of(operands[slot], self.live)
        elif op.result in self.totals:
            operands = [
                new if old in self.totals else b.select(self.live, new, 0)
                for old, new in zip(op.operands, operands, strict=True)
            ]
        elif op.code in DIVISIONS and op.can_fault:
            operands[1] = b.select(self.live, operands[1], 1)
        return self.copy(op, operands)
