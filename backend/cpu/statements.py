"""Lowers hints, assumptions, assertions and prints. Hints and assumptions are checked at run time too."""

from __future__ import annotations

from ...ir.dtypes import DType
from ...ir.nodes import Op
from ...ir.opcodes import Hint
from ...ir.types import Type
from .arithmetic.ops import cast
from .elementwise import address
from .llvm import I64, Register, constant
from .places import Place, axis_bits
from .ramps import Chunk
from .reductions import positions_along, shiftable
from .tiles import Reader, Tile, Tiles, load_run


def hint(tiles: Tiles, op: Op) -> list[Tile]:
    b, (subject,), kind = tiles.b, op.operands, op.attrs["kind"]
    shape = subject.shape or (1,)
    step = 0 if kind == Hint.CONSTANT else subject.dtype.bytes if subject.type.is_pointer else 1

    def widened(reader: Reader, place: Place) -> list[Chunk]:
        own = reader.vector(tiles[subject], place)
        if subject.type.is_pointer:
            return [address(tiles.frame, subject, own)]
        return [cast(b, own, subject.dtype, DType.I64)]

    def has_bits(numbers: Register, bits: int) -> Register:
        return b.icmp_unsigned("!=", b.and_(numbers, constant(numbers.type, bits)), constant(numbers.type, 0))

    room = shiftable(tiles, Type(DType.I64, shape))
    tiles.fill([room], shape, widened)
    for axis, count in enumerate(op.attrs["values"]):
        if count == 1:
            continue
        with tiles.sweep(shape) as (reader, place):
            numbers, positions = reader.vector(room, place), positions_along(b, shape, axis, place)
            stride = (shape[axis] > 1) << axis_bits(shape, axis).start
            previous = load_run(b, room, b.sub(place.first(b), I64(stride)), place.lanes)
            follows = b.icmp_signed("==", b.sub(numbers, previous), constant(numbers.type, step))
            starts_run = b.not_(b.and_(has_bits(positions, -1), follows))
            is_odd = has_bits(numbers if kind == Hint.MULTIPLE_OF else positions, min(count, 2**62) - 1)
            tiles.frame.forbid(op, b.and_(starts_run, is_odd), (numbers, DType.I64), (I64(axis), DType.I64))
    return []


def require(tiles: Tiles, op: Op) -> list[Tile]:
    with tiles.sweep(op.operands[0].shape) as (reader, place):
        tiles.frame.forbid(op, tiles.b.not_(reader.chunk(tiles[op.operands[0]], place)))
    return []


def print_(tiles: Tiles, op: Op) -> list[Tile]:
    tiles.frame.print(op, tiles.stored(op.operands[0]).address)
    return []
