"""Lowers branches and loops.

Small tiles are carried in registers. A loop double-buffers each large tile, in two rooms (slots) of the workspace.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llvmlite import ir

from ...ir.nodes import Block, Op, Value, loop_body, loop_inits
from ...ir.opcodes import Opcode
from .frame import WORK_BETWEEN_POLLS
from .llvm import I1, I64, Register, like
from .places import Counter, Place, lane_bits, log2
from .tiles import Reader, Stored, Tile, Tiles, held_as, rooms_of

Inline = Callable[[Block, Sequence[Tile]], None]
"""Lowers a region with the given arguments. Afterwards, `Tiles` holds the values that it yields."""


def work_of(ops: Sequence[Op], lanes: int) -> int:
    """A rough count of the vector instructions that the ops take, leaving out the bodies of loops."""
    work = 1
    for op in ops:
        size = max((value.type.size for value in (*op.operands, *op.results)), default=1)
        work += -(-size * (op.operands[0].shape[-1] if op.code is Opcode.DOT else 1) // lanes)
        if op.code is Opcode.IF:
            work += max(work_of(region.ops, lanes) for region in op.regions)
    return work


def _give(
    tiles: Tiles, inline: Inline, region: Block, args: Sequence[Tile], rooms: Sequence[Stored | None]
) -> list[Register]:
    """Lowers the region. Its large results go to their rooms, and it returns the small ones."""
    made_here = {result for op in region.ops for result in op.results}
    for value, room in zip(region.yields, rooms, strict=True):
        if room and value in made_here:
            tiles.destinations[value] = room
    inline(region, args)
    for value, room in zip(region.yields, rooms, strict=True):
        if room:
            tiles.copy(value, room)
    return [tiles.whole(value) for value, room in zip(region.yields, rooms, strict=True) if not room]


def _merged(rooms: Sequence[Stored | None], small: Sequence[Register]) -> list[Tile]:
    rest = iter(small)
    return [room or next(rest) for room in rooms]


def if_(tiles: Tiles, op: Op, inline: Inline) -> list[Tile]:
    b, ends = tiles.b, []
    rooms = [None if tiles.is_small(result.type) else tiles.room_for(result) for result in op.results]
    with b.if_else(tiles[op.operands[0]]) as branches:
        for branch, region in zip(branches, op.regions, strict=True):
            with branch:
                ends.append((_give(tiles, inline, region, (), rooms), b.block))
    (firsts, first_end), (seconds, second_end) = ends
    phis = [b.merge((x, first_end), (y, second_end)) for x, y in zip(firsts, seconds, strict=True)]
    return _merged(rooms, phis)


class _Carried:
    """A loop's carried values as LLVM phis: the small tiles, then the addresses of each large tile's two buffers."""

    def __init__(self, tiles: Tiles, op: Op) -> None:
        self.tiles, self.op, inits = tiles, op, loop_inits(op)
        self.pairs = [
            None
            if tiles.is_small(init.type)
            else (tiles.copy(init, tiles.room(init.type)), tiles.room(init.type))
            for init in inits
        ]
        small = [tiles.whole(init) for init, pair in zip(inits, self.pairs, strict=True) if not pair]
        self.count = len(small)
        self.inits = small + [pair[side].address for side in (0, 1) for pair in self.pairs if pair]

    def _rooms(self, addresses: Sequence[Register]) -> list[Stored | None]:
        rest = iter(addresses)
        return [pair and Stored(next(rest), pair[0].dtype, rooms_of(*pair)) for pair in self.pairs]

    def tiles_in(self, registers: Sequence[Register]) -> list[Tile]:
        return _merged(self._rooms(registers[self.count :]), registers[: self.count])

    def step(self, inline: Inline, registers: Sequence[Register], *index: Register) -> list[Register]:
        addresses = registers[self.count :]
        now, then = addresses[: len(addresses) // 2], addresses[len(addresses) // 2 :]
        args = [*index, *self.tiles_in(registers)]
        return [*_give(self.tiles, inline, loop_body(self.op), args, self._rooms(then)), *then, *now]


def for_(tiles: Tiles, op: Op, inline: Inline) -> list[Tile]:
    """Lowers a counted loop.

    It polls for Ctrl-C between stretches of iterations, so that the inner loop has no call.
    """
    b, (start, end), carried = tiles.b, map(tiles.whole, op.operands[:2]), _Carried(tiles, op)
    work, count = work_of(op.regions[0].ops, tiles.lanes), start.type
    if op.attrs.get("brief"):
        tiles.frame.count(b.mul(b.sext(b.sub(end, start), I64), I64(work)))
        with b.loop([start, *carried.inits]) as loop:
            index, *registers = loop.carried
            loop.go_on_if(b.icmp_signed("<", index, end))
            loop.next = [b.add(index, count(1), flags=["nsw"]), *carried.step(inline, registers, index)]
        return carried.tiles_in(registers)
    with b.loop([start, *carried.inits]) as stretches:
        first = stretches.carried[0]
        stretches.go_on_if(b.icmp_signed("<", first, end))
        turns = b.lanewise("umin", b.sub(end, first), count(max(1, WORK_BETWEEN_POLLS // work)))
        tiles.frame.spend(b.mul(b.zext(turns, I64), I64(work)))
        stop = b.add(first, turns, flags=["nsw"])
        with b.loop(stretches.carried) as loop:
            index, *registers = loop.carried
            registers = carried.step(inline, registers, index)
            loop.next = stretches.next = [b.add(index, count(1), flags=["nsw"]), *registers]
            loop.go_on_if(b.icmp_signed("<", loop.next[0], stop))
    return carried.tiles_in(stretches.carried[1:])


def while_(tiles: Tiles, op: Op, inline: Inline) -> list[Tile]:
    b, frame, carried = tiles.b, tiles.frame, _Carried(tiles, op)
    with b.loop(carried.inits) as loop:
        changes = b.load(frame.changes, typ=I64)
        frame.spend(I64(sum(work_of(region.ops, tiles.lanes) for region in op.regions)))
        loop.go_on_if(*_give(tiles, inline, op.regions[0], carried.tiles_in(loop.carried), [None]))
        loop.next = carried.step(inline, loop.carried)
        if op in frame.waiting_loops:
            # Programs run in order on one thread, so an iteration that changes nothing would repeat for ever.
            states = zip(op.results, carried.tiles_in(loop.carried), carried.tiles_in(loop.next), strict=True)
            is_stuck = b.icmp_unsigned("==", changes, b.load(frame.changes, typ=I64))
            for value, before, after in states:
                is_stuck = b.and_(is_stuck, _are_same(tiles, value, before, after))
            frame.forbid(op, is_stuck)
    return carried.tiles_in(loop.carried)


def _are_same(tiles: Tiles, value: Value, before: Tile, after: Tile) -> Register:
    """Whether two tiles are equal bit for bit."""
    b, lanes = tiles.b, min(tiles.lanes, value.type.size)
    with b.repeat(I64(value.type.size // lanes), [I1(1)]) as loop:
        place = Place((*lane_bits(lanes), *Counter(loop.index, log2(value.type.size // lanes)).bits), lanes)
        vectors = [Reader(tiles.frame).vector(tile, place) for tile in (before, after)]
        bits = [b.bitcast(each, like(each, ir.IntType(held_as(value.type).bits))) for each in vectors]
        loop.next = [b.and_(loop.carried[0], b.all(b.icmp_unsigned("==", *bits)))]
    return loop.next[0]
