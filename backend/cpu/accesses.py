"""Lowers loads and stores.

A chunk whose addresses form a ramp (see `ramps.py`) inside its buffer becomes a vector access. Any other chunk is
accessed lane by lane.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from ...ir.dtypes import DType
from ...ir.nodes import Op
from ...ir.opcodes import Opcode
from .arithmetic.ops import number
from .frame import Buffer, Frame, memory_type
from .lane_accesses import by_lanes, in_groups, may_go_in_groups
from .llvm import I1, I32, I64, POINTER, VOID, Builder, Register, constants, lanes_of, vector_of
from .places import Place, lane_offsets
from .ramps import Chunk, Ramp, is_uniform, known_number, spread
from .tiles import Reader, Tile, Tiles, from_memory, to_memory

_WIDEST_SPAN = 3
"""Strided lanes that span at most this many vectors are loaded as one run, and then shuffled."""


class _Window(NamedTuple):
    """A chunk's addresses, if they are a ramp."""

    ramp: Ramp
    address: Register
    """The address of lane 0."""
    tests: list[Register]
    """Run-time tests. If all pass, the ramp is valid and every lane is within the buffer."""

    def is_run(self, lanes: int) -> bool:
        return self.ramp.fixed_steps == Place.whole(lanes).steps


def _window(frame: Frame, op: Op, pointers: Chunk, lanes: int) -> _Window:
    b, is_inside = frame.b, op.attrs.get("inside")
    if isinstance(pointers, Ramp):
        ramp = replace(pointers, conditions=()) if is_inside else pointers
    elif is_uniform(pointers):
        ramp = Ramp(pointers, {None: (0,) * len(Place.whole(lanes).steps)})
    else:
        # Wrapped or clamped indices are usually consecutive too, so test for that at run time.
        first = b.shuffle(pointers, [0])
        run = b.add(b.splat(first, lanes), constants(I64, range(lanes)))
        ramp = Ramp(first, {None: Place.whole(lanes).steps}, (b.all(b.icmp_signed("==", pointers, run)),))
    tests, buffers = list(ramp.conditions), frame.buffers_of(op.operands[0], ramp.base)
    low, high = ramp.reach(b)
    address = is_within = None
    for buffer in buffers:
        index = b.sub(ramp.base, buffer.lowest)
        room = b.lanewise("usub.sat", buffer.size, b.sub(high, low))
        here = b.at(buffer.address, memory_type(op.operands[0].dtype), index)
        fits = b.icmp_unsigned("<", b.add(index, low), room)
        address = here if address is None else b.select(fits, here, address)
        is_within = fits if is_within is None else b.or_(fits, is_within)
    if not is_inside or len(buffers) > 1:
        factors = [factor for factor in ramp.terms if factor is not None]
        tests += [is_within, *(b.icmp_signed("==", f, b.sext(b.trunc(f, I32), I64)) for f in factors)]
    return _Window(ramp, address, tests)


def _choose(
    b: Builder, tests: list[Register], usual: Callable[[], Register], otherwise: Callable[[], Register]
) -> Register:
    return b.either(reduce(b.and_, tests), usual, otherwise) if tests else usual()


def _has_masked_runs(b: Builder, op: Op, window: _Window, lanes: int) -> bool:
    return lanes > 1 and window.is_run(lanes) and op.operands[0].dtype.bytes >= b.processor.masked_bytes


def _all_on(b: Builder, mask: Chunk) -> list[Register]:
    return [] if known_number(mask) else [b.all(mask)]


def load(tiles: Tiles, op: Op) -> list[Tile]:
    def chunk(reader: Reader, place: Place) -> list[Chunk]:
        pointers, mask = (reader.chunk(tiles[operand], place) for operand in op.operands[:2])
        fill = to_memory(tiles.b, reader.vector(tiles[op.operands[2]], place), op.result.dtype)
        return [
            from_memory(tiles.b, _load(tiles.frame, op, pointers, mask, fill, place.lanes), op.result.dtype)
        ]

    return tiles.make(op.results, chunk)


def _untested_lanes(frame: Frame, op: Op, pointers: Chunk, mask: Chunk) -> list[Register]:
    """The lanes' addresses, for an unmasked gather or scatter that is proved to be in bounds.

    Otherwise an empty list.
    """
    b, target = frame.b, op.operands[0]
    element, (root, *others) = memory_type(target.dtype), frame.structure.roots(target)
    if not op.attrs.get("inside") or not known_number(mask) or others or isinstance(pointers, Ramp):
        return []
    each = [b.shuffle(pointers, [lane]) for lane in range(lanes_of(pointers))]
    buffer = frame.buffer_in(root, target.dtype, each[0])
    return [b.at(buffer.address, element, b.sub(pointer, buffer.lowest)) for pointer in each]


def _load(frame: Frame, op: Op, pointers: Chunk, mask: Chunk, fill: Register, lanes: int) -> Register:
    b, element = frame.b, memory_type(op.result.dtype)
    is_inside = op.attrs.get("inside")
    if addresses := _untested_lanes(frame, op, pointers, mask):
        return spread(b, b.joined([b.load(address, typ=element, align=1) for address in addresses]), lanes)
    window = _window(frame, op, pointers, lanes)

    def slowly() -> Register:
        return by_lanes(frame, op, spread(b, pointers, lanes), spread(b, mask, lanes), fill)

    def whole() -> Register:
        """Masked lanes are loaded too, since they are within the buffer."""
        steps = window.ramp.fixed_steps
        offsets = [] if steps is None else lane_offsets(steps)
        if offsets and (span := max(offsets) - min(offsets) + 1) <= _WIDEST_SPAN * lanes:
            run = b.load(
                b.at(window.address, element, I64(min(offsets))), typ=vector_of(element, span), align=1
            )
            loaded = b.shuffle(run, [offset - min(offsets) for offset in offsets])
        else:
            addresses = [b.at(window.address, element, each) for each in window.ramp.distances(b)]
            loaded = b.joined([b.load(address, typ=element, align=1) for address in addresses])
        return loaded if known_number(mask) else b.select(mask, loaded, fill)

    def masked() -> Register:
        operands = [window.address, spread(b, mask, lanes), fill]
        return b.intrinsic("masked.load", fill.type, operands, [fill.type, POINTER])

    if not is_inside or known_number(mask):
        return _choose(b, window.tests, whole, slowly)
    if _has_masked_runs(b, op, window, lanes):
        return _choose(b, window.tests, masked, slowly)
    # The masked lanes may be within the buffer too.
    window = _window(frame, replace(op, attrs={}), pointers, lanes)
    return _choose(b, window.tests, whole, slowly)


def store(tiles: Tiles, op: Op) -> list[Tile]:
    b, frame, (pointers, values, mask) = tiles.b, tiles.frame, op.operands
    with tiles.sweep(pointers.shape) as (reader, place):
        stored = to_memory(b, reader.vector(tiles[values], place), values.dtype)
        live = reader.chunk(tiles[mask], place)
        _store(frame, op, reader.chunk(tiles[pointers], place), stored, live, place.lanes)
        if frame.waiting_loops:
            b.store(b.add(b.load(frame.changes, typ=I64), b.zext(b.any(live), I64)), frame.changes)
    return []


def _store(frame: Frame, op: Op, pointers: Chunk, values: Register, mask: Chunk, lanes: int) -> None:
    b, element = frame.b, memory_type(op.operands[0].dtype)
    if not is_uniform(pointers) and (addresses := _untested_lanes(frame, op, pointers, mask)):
        for lane, address in enumerate(addresses):
            b.store(b.shuffle(values, [lane]), address, align=1)
        return
    window = _window(frame, op, pointers, lanes)

    def slowly() -> None:
        by_lanes(frame, op, spread(b, pointers, lanes), spread(b, mask, lanes), values)

    def whole() -> None:
        if window.is_run(lanes):
            (_stream if _is_streamed(b, op) else _store_run)(b, values, window.address)
            return
        for lane, distance in enumerate(window.ramp.distances(b)):
            b.store(b.shuffle(values, [lane]), b.at(window.address, element, distance), align=1)

    def masked() -> None:
        operands = [values, window.address, spread(b, mask, lanes)]
        b.intrinsic("masked.store", VOID, operands, [values.type, POINTER])

    def partly() -> None:
        with b.if_then(b.any(mask)):
            if not is_uniform(mask) and _has_masked_runs(b, op, window, lanes):
                _choose(b, window.tests, masked, slowly)
            elif window.tests or not is_uniform(mask):
                slowly()

    _choose(b, window.tests + _all_on(b, mask), whole, partly)


def _store_run(b: Builder, values: Register, address: Register) -> None:
    b.store(values, address, align=1)


def _is_streamed(b: Builder, op: Op) -> bool:
    return bool(op.attrs.get("streamed")) and b.processor.machine == "x86_64"


def _is_aligned(b: Builder, address: Register) -> Register:
    return b.icmp_unsigned("==", b.and_(b.ptrtoint(address, I64), I64(15)), I64(0))


def _stream(b: Builder, values: Register, address: Register) -> None:
    """A non-temporal store, which skips the read that an ordinary store to a new cache line makes first.

    It asks for only 16-byte alignment, since NumPy guarantees no more.
    """

    def past_the_cache() -> None:
        b.store(values, address, align=16).set_metadata("nontemporal", b.module.add_metadata([I32(1)]))

    b.either(_is_aligned(b, address), past_the_cache, lambda: _store_run(b, values, address))


def finish_streams(frame: Frame) -> None:
    """Adds a fence if there are non-temporal stores, which other threads might otherwise see late."""
    if any(_is_streamed(frame.b, op) for op in frame.structure.having(Opcode.STORE)):
        frame.b.intrinsic("x86.sse.sfence", VOID, [], [])


def private(tiles: Tiles, op: Op) -> list[Tile]:
    """Allocates a program's private memory.

    It is never freed, since a pointer is a plain number whose liveness is not tracked.
    """
    frame, elements = tiles.frame, op.attrs["elements"]
    room = frame.workspace.take(elements * op.result.dtype.bytes)
    frame.workspace.taken.remove(room)
    address, zero = frame.address_of(room), I64(0)
    frame.buffers[op.result] = Buffer(
        zero, zero, address, zero, I64(elements), tiles.b.ptrtoint(address, I64)
    )
    return [I64(0)]


def item(tiles: Tiles, op: Op) -> list[Tile]:
    b, frame, dtype = tiles.b, tiles.frame, op.result.dtype
    table, index = frame.tables[op.operands[0]], I64(-1)
    if op.can_fault:
        index = tiles[op.operands[1]]
        frame.forbid(
            op, b.icmp_unsigned(">=", index, table.length), (index, DType.I64), (table.length, DType.I64)
        )
    if op.result.type.is_pointer:
        return [frame.member_origin(table, index)]
    element = memory_type(dtype)
    return [from_memory(b, b.load(b.at(table.items, element, index), typ=element), dtype)]


def prefetch(tiles: Tiles, op: Op) -> list[Tile]:
    b, (pointer,) = tiles.b, op.operands
    buffer = tiles.frame.buffers_of(pointer, tiles[pointer])[0]
    address = b.at(buffer.address, memory_type(pointer.dtype), b.sub(tiles[pointer], buffer.lowest))
    # The flags ask for a read, into every level of the cache, of data rather than code.
    b.intrinsic("prefetch", VOID, [address, I32(0), I32(3), I32(1)], [POINTER])
    return []


def atomic(tiles: Tiles, op: Op) -> list[Tile]:
    b, frame, dtype = tiles.b, tiles.frame, op.result.dtype

    def chunk(reader: Reader, place: Place) -> list[Chunk]:
        addresses = reader.chunk(tiles[op.operands[0]], place)
        pointers, first, second = (reader.vector(tiles[operand], place) for operand in op.operands)
        if op.code is Opcode.ATOMIC:
            mask, operands = second, [first]
        else:
            mask, operands = b.splat(I1(1), place.lanes), [first, second]
        values = [to_memory(b, each, dtype) for each in operands]
        slowly = partial(by_lanes, frame, op, pointers, mask, *values)
        if isinstance(addresses, Ramp) and may_go_in_groups(frame, op, place.lanes):
            window = _window(frame, op, addresses, place.lanes)
            tests = [
                I1(window.is_run(place.lanes)),
                b.all(mask),
                _is_aligned(b, window.address),
                *window.tests,
            ]
            old = _choose(b, tests, partial(in_groups, frame, op, window.address, *values), slowly)
        else:
            old = slowly()
        return [b.select(mask, from_memory(b, old, dtype), number(0, dtype, place.lanes))]

    return tiles.make(op.results, chunk)
