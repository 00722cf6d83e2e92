"""Lowers elementwise ops on chunks. Ramps and uniform scalars stay in that cheap form where they can."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...ir.dtypes import DType
from ...ir.nodes import Block, Op, Value
from ...ir.opcodes import Opcode
from ...ir.types import MISALIGNED
from .arithmetic.ops import apply, cast, number
from .frame import Frame
from .llvm import Builder, Register, constant, element_type, lanes_of, like
from .ramps import Chunk, Ramp, converted, is_uniform, linear, spread
from .tiles import Tiles


def elementwise(frame: Frame, op: Op, operands: Sequence[Chunk], lanes: int) -> Chunk:
    b, dtype = frame.b, op.operands[0].dtype
    if op.code is Opcode.CAST:
        return _cast(b, operands[0], dtype, op.result.dtype, lanes, bool(op.attrs.get("toward_zero")))
    if op.code is Opcode.ADDPTR:
        offsets = _cast(b, operands[1], op.operands[1].dtype, DType.I64, lanes)
        return _apply(b, Opcode.ADD, DType.I64, [operands[0], offsets], lanes)
    if op.code is Opcode.BITCAST and op.result.type.is_pointer and op.result.dtype.bytes == dtype.bytes:
        return operands[0]
    if op.code not in (Opcode.SELECT, Opcode.BITCAST, Opcode.ADDRESS) and not op.can_fault:
        return _apply(b, op.code, dtype, operands, lanes)
    registers = _alike(b, operands, lanes)
    match op.code:
        case Opcode.SELECT:
            return b.select(*registers)
        case Opcode.BITCAST if op.result.type.is_pointer:
            return _repointed(frame, op, registers[0])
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


def from_nearest(frame: Frame, pointer: Value, pointers: Register, *fields: str) -> list[Register]:
    """For each lane, the given fields of the buffer that it points into: the one with the nearest origin."""
    b, lanes = frame.b, lanes_of(pointers)
    if lanes > 1 and frame.has_members(pointer):
        each = [from_nearest(frame, pointer, b.shuffle(pointers, [n]), *fields) for n in range(lanes)]
        return [b.joined(list(column)) for column in zip(*each, strict=True)]
    chosen: list[Register] = []
    least = None
    for buffer in frame.buffers_of(pointer, pointers):
        distance = apply(b, Opcode.ABS, DType.I64, [b.sub(pointers, b.splat(buffer.origin, lanes))])
        own = [*(b.splat(getattr(buffer, field), lanes) for field in fields), distance]
        if least is not None:
            is_nearer = b.icmp_unsigned("<", distance, least)
            own = [b.select(is_nearer, new, old) for new, old in zip(own, [*chosen, least], strict=True)]
        *chosen, least = own
    return chosen


def _located(frame: Frame, pointer: Value, pointers: Register) -> tuple[Register, Register, Register]:
    """Each lane's origin, the address of its argument, and its own address."""
    b, size = frame.b, pointer.dtype.bytes
    origin, zero = from_nearest(frame, pointer, pointers, "origin", "zero")
    offsets = b.mul(b.sub(pointers, origin), constant(pointers.type, size))
    return origin, zero, b.add(b.and_(zero, constant(pointers.type, -size)), offsets)


def address(frame: Frame, pointer: Value, pointers: Register) -> Register:
    """The pointers' byte addresses, as i64."""
    return _located(frame, pointer, pointers)[2]


def _repointed(frame: Frame, op: Op, pointers: Register) -> Register:
    b, size, number_of = frame.b, op.result.dtype.bytes, partial(constant, pointers.type)
    origin, zero, addresses = _located(frame, op.operands[0], pointers)
    element = b.sub(*(b.ashr(each, number_of(size.bit_length() - 1)) for each in (addresses, zero)))
    distance = apply(b, Opcode.ABS, DType.I64, [b.sub(pointers, origin)])
    is_lost = b.or_(
        b.icmp_unsigned("!=", b.and_(addresses, number_of(size - 1)), number_of(0)),
        b.icmp_unsigned(">=", distance, number_of(MISALIGNED // 2)),
    )
    return b.add(origin, b.select(is_lost, number_of(MISALIGNED), element))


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
