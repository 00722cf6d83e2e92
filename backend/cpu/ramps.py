"""Ramps: integer vectors that are kept symbolic as a base plus a step for each lane, such as `base + lane`.

An address in this form shows whether its lanes are consecutive, and so whether a vector access will do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from llvmlite import ir

from ...ir.dtypes import DType
from ...ir.opcodes import Opcode
from .llvm import I64, Builder, LlvmType, Register, constants, element_type, lanes_of
from .places import lane_offsets

_LARGEST_STEP = 2**24
"""With steps up to this and factors of 32 bits, a ramp's range cannot overflow an i64."""

Steps = tuple[int, ...]
"""What each bit of the lane's number adds."""


@dataclass(frozen=True, eq=False)
class Ramp:
    """Lane 0 is `base`. Each term adds its steps, times a scalar factor or None for 1. The sum wraps."""

    base: Register
    terms: dict[Register | None, Steps]
    conditions: tuple[Register, ...] = ()
    """Run-time conditions under which the ramp is valid. A widened ramp is valid only if no lane had wrapped."""
    recipe: tuple[Callable[..., Register], Sequence[Chunk]] | None = None
    """For a ramp with conditions, a way to compute the lanes that is right whether or not they hold."""

    @property
    def fixed_steps(self) -> Steps | None:
        return self.terms[None] if list(self.terms) == [None] else None

    def reach(self, b: Builder) -> tuple[Register, Register]:
        """The least and the most that the terms of an i64 ramp add to its base."""
        low, high = (I64(end) for end in _ends(self.terms.get(None, ())))
        for factor, steps in self.terms.items():
            if factor is not None:
                ends = [b.mul(factor, I64(end)) for end in _ends(steps)]
                low, high = b.add(low, b.lanewise("smin", *ends)), b.add(high, b.lanewise("smax", *ends))
        return low, high

    def distances(self, b: Builder) -> list[Register]:
        """For each lane of an i64 ramp, what it adds to the base."""
        columns = [
            [I64(offset) if factor is None else b.mul(factor, I64(offset)) for offset in lane_offsets(steps)]
            for factor, steps in self.terms.items()
        ]
        totals = columns[0]
        for column in columns[1:]:
            totals = list(map(b.add, totals, column))
        return totals


Chunk: TypeAlias = Register | Ramp
"""Some elements of a tile: a vector, a ramp, or a scalar that is in every lane."""


def _ends(steps: Steps) -> tuple[int, int]:
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)


def is_uniform(chunk: Chunk) -> bool:
    return not isinstance(chunk, Ramp) and lanes_of(chunk) == 1


def known_number(chunk: Chunk) -> int | None:
    return int(chunk.constant) if isinstance(chunk, ir.Constant) and isinstance(chunk.constant, int) else None


def spread(b: Builder, chunk: Chunk, lanes: int, made: dict[Ramp, Register] | None = None) -> Register:
    """The chunk as a vector."""
    if not isinstance(chunk, Ramp):
        return chunk if lanes_of(chunk) == lanes else b.splat(chunk, lanes)
    made = {} if made is None else made
    if chunk not in made:
        if chunk.recipe:
            build, operands = chunk.recipe
            made[chunk] = build(*(spread(b, operand, lanes, made) for operand in operands))
        else:
            total = b.splat(chunk.base, lanes)
            for factor, steps in chunk.terms.items():
                offsets = _wrapped(chunk.base.type, lane_offsets(steps))
                total = b.add(total, offsets if factor is None else b.mul(b.splat(factor, lanes), offsets))
            made[chunk] = total
    return made[chunk]


def _wrapped(element: LlvmType, numbers: Sequence[int]) -> Register:
    half = 1 << element.width - 1
    return constants(element, [(number + half) % (2 * half) - half for number in numbers])


def _as_ramp(chunk: Chunk) -> Ramp:
    return chunk if isinstance(chunk, Ramp) else Ramp(chunk, {})


def _summed(terms: Sequence[tuple[Register | None, Steps]]) -> dict[Register | None, Steps]:
    total: dict[Register | None, Steps] = {}
    for factor, steps in terms:
        total[factor] = tuple(map(sum, zip(total.get(factor, (0,) * len(steps)), steps, strict=True)))
    return total


def _scaled(ramp: Ramp, number: int) -> list[tuple[Register | None, Steps]]:
    return [(factor, tuple(step * number for step in steps)) for factor, steps in ramp.terms.items()]


def linear(
    b: Builder, code: Opcode, operands: Sequence[Chunk], build: Callable[..., Register]
) -> Ramp | None:
    """The op's result as a ramp, or None if it is not one. `build` emits the op on scalars or on vectors."""
    if not all(isinstance(operand, Ramp) or is_uniform(operand) for operand in operands):
        return None
    ramps = [_as_ramp(operand) for operand in operands]
    left, right = ramps[0], ramps[-1]
    if code is Opcode.MUL and right.terms:
        left, right = right, left
    number = None if right.terms else known_number(right.base)
    if code in (Opcode.ADD, Opcode.SUB):
        terms = _scaled(left, 1) + _scaled(right, 1 if code is Opcode.ADD else -1)
    elif code is Opcode.NEG:
        terms = _scaled(left, -1)
    elif code is Opcode.SHL and number is not None:
        terms = _scaled(left, 1 << number % left.base.type.width)
    elif code is Opcode.MUL and number is not None:
        terms = _scaled(left, number)
    elif code is Opcode.MUL and not right.terms:
        terms = [(right.base if f is None else b.mul(f, right.base), s) for f, s in left.terms.items()]
    else:
        return None
    summed = _summed(terms)
    if any(abs(step) > _LARGEST_STEP for steps in summed.values() for step in steps):
        return None
    conditions = tuple(dict.fromkeys(condition for ramp in ramps for condition in ramp.conditions))
    base = build(*(ramp.base for ramp in ramps))
    return Ramp(base, summed, conditions, (build, operands) if conditions else None)


def converted(b: Builder, ramp: Ramp, source: DType, target: DType, build: Callable[..., Register]) -> Ramp:
    """Casts a ramp between integer types. `build` emits the cast of a scalar or a vector."""
    if target.bits == source.bits:
        return ramp
    if target.bits < source.bits:
        narrow = _resized(b, ramp, build(ramp.base))
        return replace(narrow, recipe=(build, [ramp])) if ramp.conditions else narrow
    exact = _resized(b, ramp, (b.sext if source.is_signed else b.zext)(ramp.base, I64))
    low, high = (b.add(exact.base, end) for end in exact.reach(b))
    fits = b.and_(b.icmp_signed(">=", low, I64(source.min)), b.icmp_signed("<=", high, I64(source.max)))
    wide = exact if element_type(target) == I64 else _resized(b, ramp, build(ramp.base))
    return Ramp(wide.base, wide.terms, (*ramp.conditions, fits), (build, [ramp]))


def _resized(b: Builder, ramp: Ramp, base: Register) -> Ramp:
    resize = b.trunc if base.type.width < ramp.base.type.width else b.sext
    terms = [(None if f is None else resize(f, base.type), steps) for f, steps in ramp.terms.items()]
    return Ramp(base, _summed(terms), ramp.conditions)
