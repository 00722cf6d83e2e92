"""Lowers `dot`, with register blocking."""

from __future__ import annotations

from ...ir.dtypes import DType
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ...ir.types import Type
from .arithmetic.ops import apply, cast
from .llvm import I64, Builder, Register
from .places import Counter, Place, constant_bits, lane_bits, log2
from .tiles import Reader, Stored, Tile, Tiles, store_run


def dot(tiles: Tiles, op: Op) -> list[Tile]:
    b, dtype = tiles.b, op.result.dtype
    left, right = (_widened(tiles, operand, dtype) for operand in op.operands[:2])
    batch, rows, columns = (1, *op.result.shape)[-3:]
    depth, room = op.operands[0].shape[-1], tiles.room_for(op.result)
    # Half of the registers hold totals.
    lanes = min(columns, tiles.lanes)
    vectors = max(1, lanes * dtype.bytes // b.processor.vector_bytes)
    height = min(rows, 8, b.processor.registers // 2 // vectors)
    with (
        tiles.counting(log2(batch)) as matrix,
        tiles.counting(log2(columns // lanes)) as strip,
        tiles.counting(log2(rows // height)) as band,
    ):
        column = [*lane_bits(lanes), *strip]
        own_rows = [[*constant_bits(n, log2(height)), *band] for n in range(height)]
        places = [Place((*column, *row, *matrix), lanes) for row in own_rows]
        reader = Reader(tiles.frame)
        with b.repeat(I64(depth), [reader.vector(tiles[op.operands[2]], place) for place in places]) as loop:
            reader, inner = Reader(tiles.frame), Counter(loop.index, log2(depth)).bits
            line = reader.vector(right, Place((*column, *inner, *matrix), lanes))
            factors = [reader.vector(left, Place((*inner, *row, *matrix), lanes)) for row in own_rows]
            loop.next = [
                _multiply_add(b, dtype, factor, line, total)
                for factor, total in zip(factors, loop.carried, strict=True)
            ]
        for place, total in zip(places, loop.next, strict=True):
            store_run(b, room, place.first(b), total)
    return [tiles.settled(room, op.result.type)]


def _widened(tiles: Tiles, operand: Value, dtype: DType) -> Stored:
    if operand.dtype is dtype:
        return tiles.stored(operand)
    room, source = tiles.room(Type(dtype, operand.shape)), tiles[operand]
    tiles.fill(
        [room],
        operand.shape,
        lambda reader, at: [cast(tiles.b, reader.vector(source, at), operand.dtype, dtype)],
    )
    return room


def _multiply_add(b: Builder, dtype: DType, left: Register, right: Register, total: Register) -> Register:
    if dtype.is_float:
        return apply(b, Opcode.FMA, dtype, [left, right, total])
    return b.add(b.mul(left, right), total)
