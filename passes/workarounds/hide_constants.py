"""Hides from Triton 3.6 the conditions that it could work out.

Its axis analysis propagates constants through loops, and then crashes on a tensor op in a branch or a loop that
it has proved dead.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...ir.analysis.structure import Structure
from ...ir.nodes import Op, Value
from ...ir.opcodes import CONTROL, Opcode
from ...ir.rewrite import Rewriter
from ..shared.context import Draft
from .mending import mended, never

_DECIDED_BY_ONE_OPERAND = (Opcode.MUL, Opcode.AND, Opcode.OR, Opcode.SELECT, Opcode.MIN, Opcode.MAX)


def hide_constants(draft: Draft) -> Draft | None:
    structure = Structure(draft.function)
    constants = _may_be_constant(structure)
    ops = {op for op in structure.ops if _may_be_found_dead(op, constants)}
    return mended(draft, ops, _Hiding(ops), "Triton is kept from working out whether this runs")


def _may_be_found_dead(op: Op, constants: set[Value]) -> bool:
    if op.code is Opcode.IF:
        return op.operands[0] in constants and _is_analysed(op)
    if op.code is Opcode.FOR:
        bounds = op.operands[:2]
        may_fold = constants.issuperset(bounds) and any(bound.constant is None for bound in bounds)
        return may_fold and _is_analysed(op)
    return op.code is Opcode.WHILE and op.regions[0].yields[0] in constants


def _may_be_constant(structure: Structure) -> set[Value]:
    found: set[Value] = set()
    size = -1
    while size < len(found):
        size = len(found)
        for op in structure.ops:
            if op.code in CONTROL:
                merged = (*op.results, *(arg for region in op.regions for arg in region.args))
                found.update(value for value in merged if found.intersection(structure.sources(value)))
            elif op.code is Opcode.CONST or (op.is_pure and op.operands and _may_fold(op, found)):
                found.update(op.results)
    return found


def _may_fold(op: Op, constants: set[Value]) -> bool:
    if op.code in _DECIDED_BY_ONE_OPERAND and any(
        value in constants and _may_decide(op, value) for value in op.operands
    ):
        return True
    return constants.issuperset(op.operands) or (len(op.operands) == 2 and op.operands[0] is op.operands[1])


def _may_decide(op: Op, operand: Value) -> bool:
    dtype = operand.dtype
    absorbing = {
        Opcode.MIN: dtype.min,
        Opcode.MAX: dtype.max,
        Opcode.OR: -1 if dtype.is_signed else dtype.max,
    }
    return op.code is Opcode.SELECT or operand.constant in (None, absorbing.get(op.code, 0))


class _Hiding(Rewriter):
    def __init__(self, hidden: set[Op]) -> None:
        super().__init__()
        self.hidden, self.negative_sizes = hidden, itertools.count(-1, -1)

    def _opaque(self, condition: Value) -> Value:
        # Inside a branch, Triton knows the value of its condition. So no two branches share one.
        return self.b.apply(Opcode.XOR, condition, never(self.b, next(self.negative_sizes)))

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.hidden:
            return self.copy(op)
        b, operands = self.b, self.mapped(op.operands)
        if op.code is Opcode.IF:
            return self.copy(op, [self._opaque(operands[0])])
        if op.code is Opcode.FOR:
            operands[1] = b.add(operands[1], b.cast(never(b), operands[1].dtype))
            return self.copy(op, operands)
        test, body = map(self.copy_region, op.regions)
        with b.inside(test):
            test.yields = [self._opaque(test.yields[0])]
        return b.emit(Opcode.WHILE, operands, regions=[test, body])


def _is_analysed(branch: Op) -> bool:
    """Whether the branch holds a tensor, or a division whose divisor Triton could work out from the condition."""
    return any(
        op.can_fault or any(value.shape for value in (*op.operands, *op.results)) for op in branch.walk()
    )
