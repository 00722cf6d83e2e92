"""Lowers the ops that make or rearrange a tile with no arithmetic.

Each is a view, which only changes where its reader reads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir.nodes import Op
from ...ir.opcodes import Opcode
from .llvm import I1, I32, I64, Register, constants
from .places import ONE, ZERO, Bit, Place, axis_bits, constant_bits, lane_bits, lane_offsets, log2
from .ramps import Chunk, Ramp, spread
from .tiles import Lazy, Reader, Stored, Tile, Tiles, held_as, is_scalar, rooms_of, store_run


def arange(tiles: Tiles, op: Op) -> list[Tile]:
    def at(reader: Reader, place: Place) -> Chunk:
        first = reader.b.add(reader.b.trunc(place.first(reader.b), I32), I32(op.attrs["start"]))
        return Ramp(first, {None: place.steps}) if any(place.steps) else first

    return [Lazy(at, frozenset())]


def _viewed(source: Tile, moved: Callable[[Place], Place]) -> Tile:
    if is_scalar(source):
        return source
    return Lazy(lambda reader, place: reader.chunk(source, moved(place)), rooms_of(source))


def reshape(tiles: Tiles, op: Op) -> list[Tile]:
    return [tiles[op.operands[0]]]


def broadcast(tiles: Tiles, op: Op) -> list[Tile]:
    source, shape = op.operands[0], op.result.shape
    axes = [axis for axis in reversed(range(source.type.rank)) if source.shape[axis] > 1]
    positions = [position for axis in axes for position in axis_bits(shape, axis)]
    return [_viewed(tiles[source], lambda place: place.picking(positions))]


def _transposed_bits(op: Op) -> list[int]:
    """For each bit of the source's index, its position in the result's."""
    order = op.attrs["order"]
    return [
        bit for axis in reversed(range(len(order))) for bit in axis_bits(op.result.shape, order.index(axis))
    ]


def transpose(tiles: Tiles, op: Op) -> list[Tile]:
    positions = _transposed_bits(op)
    return [_viewed(tiles[op.operands[0]], lambda place: place.picking(positions))]


def transposed_in_blocks(tiles: Tiles, op: Op) -> Stored | None:
    """Transposes square blocks in registers, so that loads and stores are whole vectors.

    None if the op has no such blocks.
    """
    b, positions = tiles.b, _transposed_bits(op)
    dtype = held_as(op.result.type)
    width = min(log2(min(b.processor.vector_bytes // dtype.bytes, 16)), len(positions))
    while any(position < width for position in positions[:width]):
        width -= 1
    if width < 2:
        return None
    side, room = 1 << width, tiles.room_for(op.result)
    columns, rows = range(width), positions[:width]
    others = [position for position in range(len(positions)) if position not in (*columns, *rows)]
    with tiles.counting(len(others)) as counter:

        def place(column: Sequence[Bit], row: Sequence[Bit]) -> Place:
            bits = dict(zip((*columns, *rows, *others), (*column, *row, *counter), strict=True))
            return Place(tuple(bits[position] for position in sorted(bits)), side)

        reader, source, lanes = Reader(tiles.frame), tiles[op.operands[0]], lane_bits(side)
        lines = [
            reader.vector(source, place(constant_bits(n, width), lanes).picking(positions))
            for n in range(side)
        ]
        for bit in (1 << number for number in range(width)):
            # Swap this bit of the lane's number with the same bit of the line's number.
            lines = [
                b.shuffle(
                    lines[n & ~bit],
                    [side * bool(lane & bit) + (lane & ~bit | n & bit) for lane in range(side)],
                    lines[n | bit],
                )
                for n in range(side)
            ]
        for n, line in enumerate(lines):
            store_run(b, room, place(lanes, constant_bits(n, width)).first(b), line)
    return room


def split(tiles: Tiles, op: Op) -> list[Tile]:
    source = tiles[op.operands[0]]
    return [
        _viewed(source, lambda place: place.inserting(0, [ZERO])),
        _viewed(source, lambda place: place.inserting(0, [ONE])),
    ]


def join(tiles: Tiles, op: Op) -> list[Tile]:
    if tiles.is_small(op.result.type):
        # As one shuffle, which LLVM merges with those that follow.
        size, (first, second) = op.operands[0].type.size, map(tiles.whole, op.operands)
        return [tiles.b.shuffle(first, [n // 2 + n % 2 * size for n in range(2 * size)], second)]
    halves = [tiles[operand] for operand in op.operands]

    def at(reader: Reader, place: Place) -> Chunk:
        b, which, rest = reader.b, place.picking([0]), place.picking(range(1, len(place.bits)))
        if which.bits[0] in (ZERO, ONE):
            return reader.chunk(halves[which.fixed_part], rest)
        first, second = (spread(b, reader.chunk(half, rest), place.lanes) for half in halves)
        is_second: Register = (
            constants(I1, lane_offsets(which.steps))
            if which.is_fixed
            else b.icmp_unsigned("!=", which.first(b), I64(0))
        )
        return b.select(is_second, second, first)

    return [Lazy(at, rooms_of(*halves))]


VIEWS: dict[Opcode, Callable[[Tiles, Op], list[Tile]]] = {
    Opcode.ARANGE: arange,
    Opcode.BROADCAST: broadcast,
    Opcode.EXPAND_DIMS: reshape,
    Opcode.RESHAPE: reshape,
    Opcode.TRANSPOSE: transpose,
    Opcode.SPLIT: split,
    Opcode.JOIN: join,
}
