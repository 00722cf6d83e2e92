"""Ops that combine or pick elements along an axis."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.dtypes import DType
from ...ir.nodes import Op, Value
from ...ir.opcodes import Combine, Opcode
from ...ir.scalars import neutral
from ...ir.types import Shape, Type
from .arithmetic.ops import apply, cast, number
from .elementwise import combined
from .frame import memory_type
from .llvm import I32, I64, Builder, Register, constant, constants, lanes_of
from .places import ONE, ZERO, Bit, Counter, Place, axis_bits, lane_bits, lane_offsets, log2
from .ramps import Chunk
from .tiles import Reader, Stored, Tile, Tiles, load_run, rooms_of, store_run


def reduce(tiles: Tiles, op: Op) -> list[Tile]:
    """Lowers a reduction: a loop combines whole vectors, and then the lanes of that total are combined."""
    b, (source,), kind = tiles.b, op.operands, Combine(op.attrs["kind"])
    working = DType.F32 if source.dtype.is_half else source.dtype
    lanes, axis = min(tiles.lanes, source.type.size), axis_bits(source.shape, op.attrs["axis"])
    upper = range(log2(lanes), log2(source.type.size))
    inner, outer = [n for n in upper if n in axis], [n for n in upper if n not in axis]
    room = tiles.room_for(op.result) if outer else None
    with tiles.counting(len(outer)) as outer_bits:

        def place_with(inner_bits: Sequence[Bit]) -> Place:
            bits = dict(zip((*outer, *inner), (*outer_bits, *inner_bits), strict=True))
            return Place((*lane_bits(lanes), *(bits[n] for n in upper)), lanes)

        def read(place: Place) -> Register:
            return cast(b, Reader(tiles.frame).vector(tiles[source], place), source.dtype, working)

        if inner:
            start = -0.0 if kind is Combine.ADD and working.is_float else neutral(kind, working)
            with b.repeat(I64(1 << len(inner)), [number(start, working, lanes)]) as loop:
                chunk = read(place_with(Counter(loop.index, len(inner)).bits))
                loop.next = [total := apply(b, Opcode(kind), working, [loop.carried[0], chunk])]
        else:
            total = read(place_with([]))
        for bit in reversed([1 << n for n in axis if n < log2(lanes)]):
            low = [lane for lane in range(lanes_of(total)) if not lane & bit]
            halves = b.shuffle(total, low), b.shuffle(total, [lane | bit for lane in low])
            total = apply(b, Opcode(kind), working, halves)
        total = cast(b, total, working, source.dtype)
        if room is None:
            return [total]
        place = place_with([ZERO] * len(inner))
        store_run(b, room, place.picking(n for n in range(len(place.bits)) if n not in axis).first(b), total)
    return [tiles.settled(room, op.result.type)]


def fold(tiles: Tiles, op: Op) -> list[Tile]:
    """Lowers a fold as a pairwise tree, as the executor does, which keeps rounding errors small."""
    axis = axis_bits(op.operands[0].shape, op.attrs["axis"])
    current, size = [tiles[operand] for operand in op.operands], op.operands[0].type.size

    def pairs(reader: Reader, place: Place) -> list[Chunk]:
        sides = [place.inserting(axis.start, [bit]) for bit in (ZERO, ONE)]
        return combined(
            tiles, op.regions[0], [reader.vector(tile, side) for side in sides for tile in current]
        )

    for _ in axis:
        size //= 2
        current = tiles.make([Value(Type(operand.dtype, (size,))) for operand in op.operands], pairs)
    return current


def positions_along(b: Builder, shape: Shape, axis: int, place: Place) -> Register:
    """Each lane's index on the axis, as i32."""
    along = place.picking(axis_bits(shape, axis))
    first = b.splat(b.trunc(along.first(b), I32), place.lanes)
    return b.add(first, constants(I32, lane_offsets(along.steps)))


def shiftable(tiles: Tiles, type_: Type) -> Stored:
    """A room with half its size to spare on either side, so that it can be read at an offset."""
    room = tiles.room(type_.with_shape((2 * type_.size,)))
    address = tiles.b.at(room.address, memory_type(room.dtype), I64(type_.size // 2))
    return Stored(address, room.dtype, room.rooms)


def scan(tiles: Tiles, op: Op) -> list[Tile]:
    """Lowers a scan in logarithmic rounds.

    Each combines every element with the one `reach` before it, and doubles `reach`.
    """
    b, shape, axis = tiles.b, op.operands[0].shape, op.attrs["axis"]
    if shape[axis] == 1:
        return [tiles[operand] for operand in op.operands]
    firsts = [tiles.copy(operand, shiftable(tiles, operand.type)) for operand in op.operands]
    rooms = firsts + [shiftable(tiles, operand.type) for operand in op.operands]
    count, stride = len(firsts), (1 if op.attrs["reverse"] else -1) << axis_bits(shape, axis).start
    with b.repeat(I64(log2(shape[axis])), [room.address for room in rooms]) as loop:
        now = [Stored(at, room.dtype, rooms_of(*rooms)) for at, room in zip(loop.carried, rooms, strict=True)]
        reach = b.shl(I64(1), loop.index)

        def round_(reader: Reader, place: Place) -> list[Chunk]:
            positions = positions_along(b, shape, axis, place)
            if op.attrs["reverse"]:
                positions = b.sub(constant(positions.type, shape[axis] - 1), positions)
            live = b.icmp_signed(">=", positions, b.splat(b.trunc(reach, I32), place.lanes))
            earlier = b.add(place.first(b), b.mul(reach, I64(stride)))
            own = [reader.vector(room, place) for room in now[:count]]
            before = [load_run(b, room, earlier, place.lanes) for room in now[:count]]
            totals = combined(tiles, op.regions[0], [*before, *own], live)
            return [b.select(live, total, value) for total, value in zip(totals, own, strict=True)]

        tiles.fill(now[count:], shape, round_)
        loop.next = [*loop.carried[count:], *loop.carried[:count]]
    return [tiles.settled(room, result.type) for room, result in zip(now[count:], op.results, strict=True)]


def gather(tiles: Tiles, op: Op) -> list[Tile]:
    b, (source, indices), axis = tiles.b, op.operands, op.attrs["axis"]
    table, picks, room = tiles.stored(source), tiles.stored(indices), tiles.room_for(op.result)
    own = axis_bits(indices.shape, axis)

    def element(reader: Reader, place: Place) -> list[Chunk]:
        index = reader.vector(picks, place)
        tiles.frame.forbid(op, b.icmp_unsigned(">=", index, I32(source.shape[axis])), (index, DType.I32))
        others = place.picking(n for n in range(len(place.bits)) if n not in own)
        picked = Counter(b.zext(index, I64), log2(source.shape[axis]))
        return [reader.vector(table, others.inserting(own.start, picked.bits))]

    tiles.fill([room], indices.shape, element, lanes=1)
    return [tiles.settled(room, op.result.type)]


def histogram(tiles: Tiles, op: Op) -> list[Tile]:
    b, counts = tiles.b, tiles.room_for(op.result)
    values, mask = map(tiles.stored, op.operands)
    tiles.fill([counts], op.result.shape, lambda reader, place: [I32(0)])
    with tiles.sweep(op.operands[0].shape, lanes=1) as (reader, place):
        value = reader.vector(values, place)
        with b.if_then(
            b.and_(reader.vector(mask, place), b.icmp_unsigned("<", value, I32(op.result.type.size)))
        ):
            store_run(b, counts, value, b.add(load_run(b, counts, value, 1), I32(1)))
    return [tiles.settled(counts, op.result.type)]
