"""Elementwise ops on chunks, where they keep ramps and scalars as they are if they can."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...ir.dtypes import DType
from ...ir.nodes import Block, Op, Value
from ...ir.opcodes import Opcode
from .arithmetic.ops import apply, cast, number
from .frame import Frame
from .llvm import I64, Builder, Register, constant, element_type, lanes_of, like
from .ramps import Chunk, Ramp, converted, is_uniform, linear, spread
from .tiles import Tiles


def elementwise(frame: Frame, op: Op, operands: Sequence[Chunk], lanes: int) -> Chunk:
    b, dtype = frame.b, op.operands[0].dtype
    if op.code is Opcode.CAST:
        return _cast(b, operands[0], dtype, op.result.dtype, lanes, bool(op.attrs.get("toward_zero")))
    if op.code is Opcode.ADDPTR:
        offsets = _cast(b, operands[1], op.operands[1].dtype, DType.I64, lanes)
        return _apply(b, Opcode.ADD, DType.I64, [operands[0], offsets], lanes)
    if op.code not in (Opcode.SELECT, Opcode.BITCAST, Opcode.ADDRESS) and not op.can_fault:
        return _apply(b, op.code, dtype, operands, lanes)
    registers = _alike(b, operands, lanes)
    match op.code:
        case Opcode.SELECT:
            return b.select(*registers)
        case Opcode.BITCAST:
            return b.bitcast(registers[0], like(registers[0], element_type(op.result.dtype)))
        case Opcode.ADDRESS:
            return address(frame, op.operands[0], registers[0])
    _check_division(frame, op, *registers)
    return apply(b, op.code, dtype, registers)


def _alike(b: Builder, operands: Sequence[Chunk], lanes: int) -> list[Register]:
    width = 1 if all(map(is_uniform, operands)) else lanes
    return [spread(b, operand, width) for operand in operands]


def _apply(b: Builder, code: Opcode, dtype: DType, operands: Sequence[Chunk], lanes: int) -> Chunk:
    def build(*registers: Register) -> Register:
        return apply(b, code, dtype, registers)

    has_ramp = any(isinstance(operand, Ramp) for operand in operands)
    return (has_ramp and linear(b, code, operands, build)) or build(*_alike(b, operands, lanes))


def _cast(
    b: Builder, chunk: Chunk, source: DType, target: DType, lanes: int, toward_zero: bool = False
) -> Chunk:
    build = partial(cast, b, source=source, target=target, toward_zero=toward_zero)
    if isinstance(chunk, Ramp) and target.is_int:
        return converted(b, chunk, source, target, build)
    return build(*_alike(b, [chunk], lanes))


def _check_division(frame: Frame, op: Op, dividend: Register, divisor: Register) -> None:
    b, dtype = frame.b, op.result.dtype

    def equals(value: Register, wanted: int) -> Register:
        return b.icmp_signed("==", value, constant(value.type, wanted))

    bad = equals(divisor, 0)
    if dtype.is_signed:
        bad = b.or_(bad, b.and_(equals(divisor, -1), equals(dividend, dtype.min)))
    frame.forbid(op, bad, (dividend, dtype), (divisor, dtype))


def from_nearest(frame: Frame, pointer: Value, pointers: Register, choices: Sequence[Register]) -> Register:
    """For each lane, the choice that stands for the buffer which that pointer came from."""
    b, lanes = frame.b, lanes_of(pointers)
    chosen = least = None
    for buffer, choice in zip(frame.buffers_of(pointer), choices, strict=True):
        distance = apply(b, Opcode.ABS, DType.I64, [b.sub(pointers, constant(pointers.type, buffer.origin))])
        choice = b.splat(choice, lanes)
        if chosen is not None:
            is_nearer = b.icmp_unsigned("<", distance, least)
            choice, distance = b.select(is_nearer, choice, chosen), b.select(is_nearer, distance, least)
        chosen, least = choice, distance
    return chosen


def address(frame: Frame, pointer: Value, pointers: Register) -> Register:
    """In bytes, as i64."""
    b, size = frame.b, pointer.dtype.bytes
    starts = [
        b.sub(b.ptrtoint(buffer.address, I64), b.mul(buffer.lowest, I64(size)))
        for buffer in frame.buffers_of(pointer)
    ]
    return b.add(
        from_nearest(frame, pointer, pointers, starts), b.mul(pointers, constant(pointers.type, size))
    )


def combined(
    tiles: Tiles, region: Block, args: Sequence[Register], live: Register | None = None
) -> list[Register]:
    """What the region of a fold or a scan gives for vectors. Lanes that are not `live` cannot fault."""
    b, lanes = tiles.b, lanes_of(args[0])
    values: dict[Value, Chunk] = dict(zip(region.args, args, strict=True))

    def of(value: Value) -> Chunk:
        return values[value] if value in values else tiles[value]

    for op in region.ops:
        operands = [of(operand) for operand in op.operands]
        if op.can_fault and live is not None:
            operands[1] = b.select(live, spread(b, operands[1], lanes), number(1, op.result.dtype, lanes))
        if op.code is Opcode.CONST:
            values[op.result] = number(op.attrs["value"], op.result.dtype)
        else:
            values[op.result] = elementwise(tiles.frame, op, operands, lanes)
    return [spread(b, of(value), lanes) for value in region.yields]
