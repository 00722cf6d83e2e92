"""Finds the descriptor load behind each operand of a `dot`."""

from __future__ import annotations

from typing import NamedTuple

from ...ir.analysis.structure import bytes_of
from ...ir.dtypes import DType
from ...ir.nodes import Op
from ...ir.opcodes import Opcode, Precision
from .context import Draft


class Operand(NamedTuple):
    load: Op
    descriptor: Op
    inner_axis: int
    """The descriptor's axis that the `dot` sums over."""


def loaded_operand(draft: Draft, dot: Op, side: int) -> Operand | None:
    """The 2-D descriptor load that feeds one side of the `dot` and nothing else, or None.

    `side` is 0 for the left matrix.
    """
    value, inner_axis = dot.operands[side], 1 - side
    users = [dot]
    if transpose := value.made_by(Opcode.TRANSPOSE):
        users += [transpose] if draft.indices.users[value] == [dot] else []
        value, inner_axis = transpose.operands[0], side
    load = value.made_by(Opcode.DESCRIPTOR_LOAD)
    if load is None or value.type.rank != 2 or draft.indices.users[value] != users[-1:]:
        return None
    descriptor = load.operands[0].made_by(Opcode.DESCRIPTOR, Opcode.TMA_DESCRIPTOR)
    return Operand(load, descriptor, inner_axis) if descriptor else None


def uses_plain_multipliers(dot: Op) -> bool:
    """Whether it is an IEEE f32 product.

    That runs on the FMA units (the plain multipliers), since tensor cores are not precise enough.
    """
    return dot.operands[0].dtype is DType.F32 and dot.attrs["precision"] == Precision.IEEE


def stage_bytes(dot: Op) -> int:
    """The shared memory that one stage of the pipeline takes."""
    return bytes_of(dot.operands[:2])


def looped_dots(draft: Draft) -> list[Op]:
    parent = draft.indices.parent
    return [op for op in draft.indices.having(Opcode.DOT) if op in parent and parent[op].code is Opcode.FOR]
