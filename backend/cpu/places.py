"""A place says which elements of a tile are in a vector's lanes.

For example, in an 8 x 8 tile the low three bits of an element's row-major index are its column. A vector that holds
one row takes those bits from the lane's number, and the other three from a loop's counter. A transpose swaps them.

Every size is a power of two, so any shape op only moves index bits about. A place gives the source of each bit: the
lane's number, a loop's counter, or a constant.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ...ir.types import Shape
from .llvm import I64, Builder, Register


def log2(size: int) -> int:
    return size.bit_length() - 1


@dataclass(frozen=True, eq=False)
class Counter:
    """An i64 below 2^width."""

    register: Register
    width: int

    @property
    def bits(self) -> list[Bit]:
        return [Bit(self, number) for number in range(self.width)]


class Bit(NamedTuple):
    source: Counter | str
    number: int
    """Which bit of the counter or of the lane's number this is. For a constant, the bit's value."""


ZERO, ONE = Bit("constant", 0), Bit("constant", 1)


def lane_bits(lanes: int) -> list[Bit]:
    return [Bit("lane", number) for number in range(log2(lanes))]


def constant_bits(number: int, width: int) -> list[Bit]:
    return [ONE if number >> position & 1 else ZERO for position in range(width)]


def axis_bits(shape: Shape, axis: int) -> range:
    """The positions of the axis' bits in a row-major index."""
    low = sum(map(log2, shape[axis + 1 :]))
    return range(low, low + log2(shape[axis]))


class Place(NamedTuple):
    bits: tuple[Bit, ...]
    """The source of each bit of the index, the lowest first."""
    lanes: int

    @staticmethod
    def whole(size: int) -> Place:
        return Place(tuple(lane_bits(size)), size)

    def picking(self, positions: Iterable[int]) -> Place:
        return Place(tuple(self.bits[position] for position in positions), self.lanes)

    def inserting(self, position: int, bits: Sequence[Bit]) -> Place:
        return Place((*self.bits[:position], *bits, *self.bits[position:]), self.lanes)

    @property
    def steps(self) -> tuple[int, ...]:
        """What each bit of the lane's number adds to the index."""
        weights = {bit: 1 << position for position, bit in enumerate(self.bits)}
        return tuple(weights.get(bit, 0) for bit in lane_bits(self.lanes))

    @property
    def is_fixed(self) -> bool:
        return not any(isinstance(bit.source, Counter) for bit in self.bits)

    @property
    def fixed_part(self) -> int:
        return sum(1 << position for position, bit in enumerate(self.bits) if bit == ONE)

    def first(self, b: Builder) -> Register:
        """The index of lane 0, as an i64."""
        index = I64(self.fixed_part)
        for (counter, shift), run in groupby(
            enumerate(self.bits), lambda each: (each[1].source, each[0] - each[1].number)
        ):
            if isinstance(counter, Counter):
                numbers = [bit.number for _, bit in run]
                part = b.lshr(counter.register, I64(numbers[0])) if numbers[0] else counter.register
                if numbers[-1] < counter.width - 1:
                    part = b.and_(part, I64((1 << len(numbers)) - 1))
                index = b.add(b.shl(part, I64(numbers[0] + shift), flags=["nsw"]), index, flags=["nsw"])
        return index


def lane_offsets(steps: Sequence[int]) -> list[int]:
    """For each lane, the sum of the steps of its number's bits."""
    offsets = [0]
    for step in steps:
        offsets += [offset + step for offset in offsets]
    return offsets
