"""Vectorises the accesses to a block of a row that may start and end at any address, by peeling its edges.

The block's lanes are split between two tiles, and its code runs on both. The *body* starts at the first 16-byte
boundary, and takes the vectors that the mask keeps or drops whole. The *edge* takes the rest, an element at a time: the
lanes before that boundary, those after the last one, and the vector that the mask cuts.

    lanes   e e b b b b b b b b e e e e b b b b e e      with vectors of 4
    mask    1 1 1 1 1 1 1 1 1 1 1 1 1 0 0 0 0 0 0 0

No element moves to another block, so only the order within a reduction changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.dependence import describe
from ...ir.analysis.indices import Indices, varies_by_lane
from ...ir.analysis.polynomial import Lane, Polynomial, Unknown
from ...ir.analysis.structure import conjuncts, mask_of
from ...ir.builder import splatted
from ...ir.dtypes import DType
from ...ir.nodes import Block, Number, Op, Value
from ...ir.opcodes import ELEMENTWISE, MASK_SLOTS, Combine, Hint, Opcode
from ...ir.plans import ALIGNMENT
from ...ir.scalars import neutral
from ..shared import cost_model
from ..shared.aliasing import programs_communicate, share_no_buffer
from ..shared.context import Declined, Draft, DraftRewriter
from ..shared.divisibility import SeenByTriton, is_multiple, vector_length
from ..shared.facts import Fact
from ..shared.lanes import at_first_lane, functions_of_lanes, on_other_lanes

_LANEWISE = ELEMENTWISE | {Opcode.ARANGE, Opcode.BROADCAST}


class _Row(NamedTuple):
    """How the accesses of one block lie."""

    vectored: list[Op]
    """The accesses that start equally far from a 16-byte boundary, and so can all be vectorised."""
    vector: int
    """The length of a vector, in the narrowest of their elements."""
    bases: list[Value]
    limit: Op | None
    """The `start + lane < bound` in all their masks."""
    may_be_in_place: bool


def peel_edges(draft: Draft) -> Draft | None:
    indices, rows = draft.indices, {}
    if (draft.is_scheduled and not draft.has_plain_rows) or programs_communicate(draft):
        return None
    by_block: dict[Block, list[Op]] = {}
    for op in indices.having(Opcode.LOAD, Opcode.STORE):
        if op.operands[0].shape:
            by_block.setdefault(indices.block.get(op, draft.function.body), []).append(op)
    for block, accesses in by_block.items():
        first = min(accesses, key=lambda op: op.operands[0].dtype.bytes)
        if cost_model.is_worth_peeling(draft, first.operands[0].type) and not _moves_vectors(draft, accesses):
            with draft.attempt(first.span):
                _require_lanewise(indices, block, first.operands[0].shape)
                rows[block] = _read_row(draft, first, accesses)
                draft.context.remark(first.span, "the block moves as vectors, and its edges by the element")
    return _Peeling(draft, rows).finish() if rows else None


def _moves_vectors(draft: Draft, accesses: Sequence[Op]) -> bool:
    """Whether the accesses will be vectorised without peeling. It asks for the same facts as `align_accesses` will."""
    for op in accesses:
        access, vector = describe(draft.indices, op), vector_length(op.operands[0].dtype)
        if access.offset is None or [access.offset.coefficient(x).constant for x in access.lanes] != [1]:
            return True  # Peeling would not help this access.
        seen = SeenByTriton(draft.indices, vector)
        for index in (access.offset, *(part for limit in access.limits for part in limit[:2])):
            for sizes in seen.choices(index.without(access.lanes)):
                if not any(
                    draft.context.assume(Fact.DIVISIBLE, expr.divides(vector, n)) for n in sizes[::-1]
                ):
                    return False
    return True


def _require_lanewise(indices: Indices, block: Block, shape: tuple[int, ...]) -> None:
    rebuilt, own = functions_of_lanes(indices), set(block.ops)
    for op in block.ops:
        tiles = [value for value in (*op.operands, *op.results) if value.shape]
        fits = op.code in (*_LANEWISE, Opcode.LOAD, Opcode.STORE, Opcode.REDUCE) and not op.can_fault
        if tiles and (not fits or any(value.shape != shape for value in tiles)):
            raise Declined("it does more with its lanes than map and reduce them", op)
        for value in tiles:
            if value in rebuilt:
                behind = indices.upstream([value], lambda each: bool(each.shape))
                if any(each.shape not in ((), shape) for each in behind):
                    raise Declined("it does more with its lanes than map and reduce them", op)
            elif value.op not in own or not own.issuperset(indices.users[value]) or value in block.yields:
                raise Declined("a tile passes into or out of a loop or a branch", op)


def _is_dealt(indices: Indices, op: Op) -> bool:
    """Whether the op is copied for both the body and the edge.

    Index tiles are instead rebuilt where they are needed.
    """
    is_rebuilt = any(value in functions_of_lanes(indices) for value in op.results)
    return any(value.shape for value in op.operands) and not is_rebuilt


def _limit_of(access: Op) -> Op | None:
    parts = [part for part in conjuncts(mask_of(access) or access.result) if splatted(part) is None]
    limit = parts[0].made_by(Opcode.LT) if len(parts) == 1 else None
    if parts and (
        limit is None or limit.operands[0].dtype is not DType.I32 or not splatted(limit.operands[1])
    ):
        raise Declined("its mask is more than one limit", access)
    return limit


def _read_row(draft: Draft, first: Op, accesses: Sequence[Op]) -> _Row:
    indices, context, rebuilt = draft.indices, draft.context, functions_of_lanes(draft.indices)
    vector, lane = vector_length(first.operands[0].dtype), Polynomial.of(Lane(0, first.operands[0].type.size))

    def start_of(op: Op) -> Polynomial:
        offset = describe(indices, op).offset
        if offset is None or varies_by_lane(offset - lane) or op.operands[0] not in rebuilt:
            raise Declined("its lanes are not consecutive in memory", op)
        # Like a parameter, a member of a list starts its buffer.
        base = indices.base(op.operands[0])
        return offset.without([Unknown(base)] if base.made_by(Opcode.ITEM) else []) - lane

    stores = [op for op in accesses if op.code is Opcode.STORE]
    # A load that every program repeats, such as of a gain, comes from the cache and may stay as it is.
    by_program = indices.downstream(op.result for op in indices.having(Opcode.PROGRAM_ID))
    vectored = [op for op in accesses if op in stores or op.operands[0] in by_program] or list(accesses)
    first, limit = vectored[0], _limit_of(vectored[0])
    tiles = [op for op in indices.block.get(first, draft.function.body).ops if _is_dealt(indices, op)]
    needed = indices.upstream(
        [first.operands[0], *(limit.operands if limit else ())], lambda value: bool(value.shape)
    )
    if any(not x.shape and x.op and indices.position[x.op] > indices.position[tiles[0]] for x in needed):
        raise Declined("it works on its lanes before it knows where the row starts", tiles[0])
    if any(_limit_of(op) is not limit for op in vectored):
        raise Declined("its accesses differ in their masks")
    if limit is not None:
        position, bounds = limit.operands[0], indices.bounds(limit.operands[0])
        is_plain = position in rebuilt and not varies_by_lane(indices.of(position) - lane)
        if not is_plain or bounds is None or not context.assume(Fact.RANGE, bounds.given):
            raise Declined("what its mask compares may not rise with the lane", limit)
    if not context.assume(
        Fact.DIVISIBLE, *(is_multiple(start_of(op) - start_of(first), vector) for op in vectored)
    ):
        raise Declined("its accesses may differ in how far they are from a boundary")
    roots = dict.fromkeys(root for op in vectored for root in indices.roots(op.operands[0]))
    aligned = (
        expr.divides(ALIGNMENT, expr.address(root.name)) for root in roots if root not in draft.scratch
    )
    bases = list(dict.fromkeys(indices.base(op.operands[0]) for op in vectored))
    if len(bases) > 1 and not context.assume(Fact.ALIGNED, *aligned):
        raise Declined("its buffers are not all aligned")
    loads = [op for op in accesses if op.code is Opcode.LOAD]
    reduces = any(op.code is Opcode.REDUCE for op in indices.block.get(first, draft.function.body).ops)
    may_race = bool(stores) and (reduces or len(stores) > 1)
    return _Row(
        vectored,
        vector,
        bases,
        limit,
        may_race and not context.assume(Fact.APART, share_no_buffer(draft, loads, stores)),
    )


def _neutral(kind: Combine, dtype: DType) -> Number:
    """The reduction's identity. For a float sum it is -0.0, so that a sum of negative zeros keeps its sign."""
    return -0.0 if kind is Combine.ADD and dtype.is_float else neutral(kind, dtype)


class _Part:
    """The block's tiles, restricted to some of its lanes: the body's or the edge's."""

    def __init__(self, rewriter: DraftRewriter, lanes: Value, owned: Value) -> None:
        self.rewriter, self.lanes, self.owned = rewriter, lanes, owned
        self.values: dict[Value, Value] = {}

    def __getitem__(self, old: Value) -> Value:
        if not old.shape:
            return self.rewriter[old]
        if old not in self.values:
            assert old.op is not None
            self.build(old.op)
        return self.values[old]

    def build(self, op: Op) -> None:
        b, operands = self.rewriter.b, [self[value] for value in op.operands]
        if op.code is Opcode.ARANGE:
            new = b.add(self.lanes, op.attrs["start"])
        elif op.code is Opcode.BROADCAST:
            new = b.broadcast(operands[0], self.lanes.shape)
        else:
            new = on_other_lanes(self.rewriter, op, operands)
        self.values[op.result] = new

    def access(self, op: Op, pointers: Value | None = None, mask: Value | None = None) -> None:
        b, slot, operands = self.rewriter.b, MASK_SLOTS[op.code], [self[value] for value in op.operands]
        operands[0], operands[slot] = pointers or operands[0], mask or b.all_of(operands[slot], self.owned)
        self.values.update(zip(op.results, b.emit(op.code, operands, **op.attrs), strict=True))

    def reduced(self, op: Op) -> Value:
        b, kind, source = self.rewriter.b, Combine(op.attrs["kind"]), self[op.operands[0]]
        return b.reduce(
            b.select(self.owned, source, b.const(_neutral(kind, source.dtype), source.type)), kind, 0
        )


class _Deal:
    """The split of one block into its body and its edge.

    It is made at the first access, once that one's scalars are built.
    """

    def __init__(self, rewriter: DraftRewriter, row: _Row) -> None:
        b, pointers = rewriter.b, row.vectored[0].operands[0]
        size, vector = pointers.type.size, row.vector
        self.b, self.row, self.first_lane = b, row, partial(at_first_lane, rewriter)
        address = b.cast(b.apply(Opcode.ADDRESS, self.first_lane(pointers)), DType.I32)
        if len(row.bases) > 1:  # Their elements may differ in size.
            address = b.sub(address, b.cast(b.apply(Opcode.ADDRESS, rewriter[row.bases[0]]), DType.I32))
        element = b.apply(Opcode.SHR, address, pointers.dtype.bytes.bit_length() - 1)
        self.skew = b.apply(Opcode.AND, b.sub(0, element), vector - 1)
        last = size // vector - 1
        whole = b.const(last)
        if row.limit is not None:
            start, bound = (b.cast(self.first_lane(value), DType.I64) for value in row.limit.operands)
            live = b.sub(b.sub(bound, start), b.cast(self.skew, DType.I64))
            live = b.apply(Opcode.MIN, b.apply(Opcode.MAX, live, 0), last * vector)
            whole = b.apply(Opcode.DIV, b.cast(live, DType.I32), vector)
        lane, cut = b.arange(size), b.mul(whole, vector)
        self.is_live = b.less(lane, cut)
        is_past = b.all_of(b.apply(Opcode.NOT, b.less(lane, b.add(cut, vector))), b.less(lane, last * vector))
        owned = b.apply(Opcode.OR, self.is_live, is_past)
        self.body = _Part(rewriter, b.add(lane, self.skew), owned)
        lane = b.arange(2 * vector)
        wraps = b.less(lane, vector)
        place = b.add(b.add(lane, self.skew), b.select(wraps, last * vector, b.sub(cut, vector)))
        self.edge = _Part(
            rewriter, b.apply(Opcode.AND, place, size - 1), b.apply(Opcode.OR, wraps, b.less(whole, last))
        )

    def access(self, op: Op) -> None:
        b = self.b
        if op in self.row.vectored:
            start = b.apply(Opcode.ADDPTR, self.first_lane(op.operands[0]), self.skew)
            b.emit(Opcode.HINT, [start], kind=Hint.MULTIPLE_OF, values=(ALIGNMENT,))
            uniform = [self.body[part] for part in conjuncts(mask_of(op) or op.result) if splatted(part)]
            pointers = b.apply(Opcode.ADDPTR, start, b.arange(op.operands[0].type.size))
            self.body.access(op, pointers, b.all_of(self.is_live, *uniform))
        else:
            self.body.access(op)
        if op.code is Opcode.STORE and self.row.may_be_in_place:
            b.emit(Opcode.BARRIER)  # Several threads load each lane of the edge, and one of them stores it.
        self.edge.access(op)


class _Peeling(DraftRewriter):
    def __init__(self, draft: Draft, rows: dict[Block, _Row]) -> None:
        super().__init__(draft)
        self.rows, self.deals = rows, dict[Block, _Deal]()

    def rewrite(self, op: Op) -> Sequence[Value]:
        block = self.indices.block.get(op, self.source.body)
        if block not in self.rows or not _is_dealt(self.indices, op):
            return self.copy(op)
        if block not in self.deals:
            self.deals[block] = _Deal(self, self.rows[block])
        deal = self.deals[block]
        if op.code is Opcode.REDUCE:
            return [self.b.apply(Opcode(op.attrs["kind"]), deal.body.reduced(op), deal.edge.reduced(op))]
        if op.code in MASK_SLOTS:
            deal.access(op)
        else:
            deal.body.build(op)
            deal.edge.build(op)
        return op.results
