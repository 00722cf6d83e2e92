"""The types with which the adjoints of a kernel's tiles are built and accumulated."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ....ir.builder import Builder
from ....ir.dtypes import DType
from ....ir.nodes import Block, Op, Value
from ....ir.opcodes import Opcode
from ....ir.types import Type
from ..activity import Activity
from ..rules import Adjoint, added, wide
from .guards import under_one_guard
from .replay import Replay

Given = Sequence[Adjoint | None]
"""The adjoints of an op's results. None is zero."""
Passed = Iterable[tuple[Value, Adjoint | None]]
"""What an op adds to the adjoints of values of the forward kernel."""


@dataclass(frozen=True)
class OnTiles:
    b: Builder

    def apply(self, code: Opcode, *operands: Value) -> Value:
        is_guard = code is Opcode.SELECT and operands[2].constant == 0
        return (under_one_guard(self.b, *operands[:2]) if is_guard else None) or self.b.apply(code, *operands)

    def const(self, value: float, dtype: DType) -> Value:
        return self.b.const(value, Type(dtype))

    def cast(self, operand: Value, dtype: DType) -> Value:
        return self.b.cast(operand, dtype)

    def constant_of(self, operand: Value) -> float | None:
        return operand.constant


class Adjoints(dict[Value, Adjoint]):
    def __init__(self, b: Builder, active: Container[object]) -> None:
        self.b, self.active = b, active

    def add(self, passed: Passed) -> None:
        for value, adjoint in passed:
            if adjoint and value in self.active:
                self[value] = added(OnTiles(self.b), self.get(value), adjoint)


def or_zeros(b: Builder, adjoint: Adjoint | None, value: Value) -> Value:
    filled: Value = adjoint.value if adjoint else b.const(0, Type(wide(value.dtype), value.shape))
    return filled


class Sweeping(Protocol):
    """The reverse sweep, as the rules of single ops see it."""

    b: Builder
    activity: Activity
    forward: Replay

    def through(self, block: Block, args: Sequence[Value], seeds: Passed) -> Adjoints:
        """Replays the block, and then carries the seeds back to its arguments and to what it uses from outside."""

    def captured(self, op: Op) -> list[Value]:
        """The active values that the op's regions use from outside."""
