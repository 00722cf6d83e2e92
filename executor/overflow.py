"""The sanitizer's check for integer overflow that reaches an address, by taint tracking.

A lane that overflows remembers the op, and passes that on to whatever is computed from it. Bit
operations and unsigned remainders forget it: a hash wraps on purpose.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from ..ir.analysis.dataflow import sources
from ..ir.nodes import Function, Op, descriptor_offsets
from ..ir.opcodes import ACCESSES, CONTROL, ELEMENTWISE, Opcode
from .batch import Batch, Meaning
from .faults import Fault, access_name, first_lane
from .values import Array, Datum, Overflowed, plain, with_cause

_EXACT: dict[Opcode, Callable[..., Any]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.NEG: operator.neg,
    Opcode.SHL: operator.lshift,
    Opcode.CAST: operator.pos,
}
_FORGETS = frozenset({Opcode.AND, Opcode.XOR, Opcode.SHR, Opcode.MULHI, Opcode.BITCAST})
_MOVES_LANES = CONTROL | {
    *(Opcode.SELECT, Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.RESHAPE),
    *(Opcode.TRANSPOSE, Opcode.JOIN, Opcode.SPLIT, Opcode.SLICE, Opcode.CONCAT),
}
_DESCRIPTORS = (Opcode.DESCRIPTOR, Opcode.TMA_DESCRIPTOR)
_DESCRIPTOR_ACCESSES = (Opcode.DESCRIPTOR_LOAD, Opcode.DESCRIPTOR_STORE)


def watching_overflow(function: Function, meanings: Mapping[Opcode, Meaning]) -> dict[Opcode, Meaning]:
    """Wraps the ops' implementations, so that an overflow faults if it reaches the address of an unmasked lane."""
    accesses = [op for op in function.walk() if op.code in ACCESSES]
    roots = [op.operands[0] for op in accesses]
    roots += [value for op in accesses if op.code in _DESCRIPTOR_ACCESSES for value in descriptor_offsets(op)]
    addressing = sources(function, roots, lambda value: value.type.is_int or not value.type.is_number)
    suspects = [op for op in function.walk() if _can_overflow(op) and op.result in addressing]
    numbers = {op: np.int32(position + 1) for position, op in enumerate(suspects)}

    def watching(batch: Batch, op: Op, *operands: Datum) -> Datum:
        meaning = meanings[op.code]
        if op not in numbers and Overflowed not in map(type, operands):
            return meaning(batch, op, *operands)
        if op.code is Opcode.GATHER:
            return meaning(batch, op, operands[0], plain(operands[1]))
        if op.code in ACCESSES:
            _check_address(batch, op, operands, suspects)
        data = [plain(operand) for operand in operands]
        result = meaning(batch, op, *data)
        if not _passes_on(op):
            return result
        causes = [operand.cause for operand in operands if isinstance(operand, Overflowed)]
        if op in numbers and (wrapped := _wrapped_lanes(op, data, result)) is not None:
            causes.append(wrapped * numbers[op])
        return Overflowed(result, reduce(_earlier, causes)) if causes else result

    return {code: meaning if code in _MOVES_LANES else watching for code, meaning in meanings.items()}


def _earlier(first: Array, second: Array) -> Array:
    return np.where(first != 0, first, second)


def _can_overflow(op: Op) -> bool:
    if op.code not in _EXACT or not (op.result.type.is_int and op.operands[0].type.is_int):
        return False
    # Shifts and casts that give an unsigned result are bit operations.
    return op.result.dtype.is_signed or op.code not in (Opcode.SHL, Opcode.CAST)


def _passes_on(op: Op) -> bool:
    if op.code in _DESCRIPTORS or (op.code in (Opcode.ADDPTR, Opcode.BITCAST) and op.result.type.is_pointer):
        return True
    if op.code not in ELEMENTWISE or op.code in _FORGETS or not op.result.type.is_int:
        return False
    return op.code is not Opcode.REM or op.result.dtype.is_signed


def _wrapped_lanes(op: Op, operands: list[Array], result: Array) -> Array | None:
    dtype, exact = op.result.dtype, _EXACT[op.code]
    if op.code is Opcode.SHL:
        operands = [operands[0], operands[1] & dtype.bits - 1]
    # These ops are monotonic in each operand, so the corners of the operands' ranges bound the result.
    corners: list[tuple[int, ...]] = [()]
    for operand in operands:
        ends = {int(operand.min()), int(operand.max())} if operand.size > 1 else {operand.item()}
        corners = [(*corner, end) for corner in corners for end in ends]
    if all(dtype.min <= exact(*corner) <= dtype.max for corner in corners):
        return None
    wide = np.int64 if max(operand.itemsize for operand in operands) < 8 else object
    wrapped: Array = exact(*(operand.astype(wide) for operand in operands)) != result.astype(wide)
    return wrapped if wrapped.any() else None


def _check_address(batch: Batch, op: Op, operands: tuple[Datum, ...], suspects: list[Op]) -> None:
    if op.code in _DESCRIPTOR_ACCESSES:
        offsets = operands[-op.operands[0].type.rank :]
        cause = reduce(_earlier, [with_cause(value).cause for value in (operands[0], *offsets)])
        pointers, place = plain(operands[0]).base, "the block at {offsets} of `{name}`"
    else:
        pointers, cause = with_cause(operands[0])
        offsets, place = (pointers.element,), "element {offsets[0]} of `{name}`"
        if op.code is not Opcode.ATOMIC_CAS:
            cause = cause * operands[1 if op.code is Opcode.LOAD else 2]
    if cause.any():
        row, number, buffer, *found = first_lane(cause != 0, cause, pointers.buffer, *map(plain, offsets))
        place = place.format(offsets=found, name=batch.launch.memory.buffers[buffer].name)
        culprit = suspects[number - 1]
        raise Fault(
            f"integer overflow reaches the address of a {access_name(op)}, which goes to {place}",
            row,
            (f"this `{culprit.code}` overflowed {culprit.result.dtype}", culprit.span),
        )
