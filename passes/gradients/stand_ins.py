"""Proves that a softmax's stand-in for an empty total, the 1 in `if l == 0 { 1 } else { l }`, affects no result."""

from __future__ import annotations

from collections.abc import Collection

from ...ir.analysis.structure import Structure
from ...ir.nodes import Op, Value
from ...ir.opcodes import CONTROL, WRITES, Combine, Opcode

_DIVISIONS = (Opcode.DIV, Opcode.DIV_RN)
_LINEAR = (Opcode.ADD, Opcode.CAST, Opcode.BROADCAST, Opcode.EXPAND_DIMS, *CONTROL)


def is_unseen(structure: Structure, guarded: Value, total: Value, observed: Collection[Value]) -> bool:
    """Whether `guarded` only ever scales values that are zero wherever the total is."""
    zeros = _vanishing(structure, _addends(structure, total))
    return not any(
        op.code in CONTROL or any(root in observed for root in structure.roots(op.operands[0]))
        for value in structure.downstream([guarded], lambda each: each not in zeros)
        for op in structure.users[value]
        if op.code in WRITES or op.code in CONTROL
    )


def _parts(structure: Structure, value: Value) -> list[Value] | None:
    """The values that this one is a sum of, or a choice between. None if it is neither."""
    op: Op | None = value.op or structure.owner.get(value)
    is_linear = op and (op.code in _LINEAR or (op.code is Opcode.REDUCE and op.attrs["kind"] == Combine.ADD))
    return structure.sources(value) if is_linear and value.type.is_number and value.dtype.is_float else None


def _addends(structure: Structure, total: Value) -> set[Value]:
    """The total's addends, which are zero where it is.

    If they only cancelled, the kernel would jump there, with no gradient.
    """
    return set(structure.upstream([total], lambda value: _parts(structure, value) is not None))


def _vanishing(structure: Structure, addends: set[Value]) -> set[Value]:
    """The values that are zero where the addends are.

    It starts from all values and removes some, so that loop variables can stay.
    """
    zeros = {*structure.owner, *(result for op in structure.ops for result in op.results)}

    def is_zero(value: Value) -> bool:
        if value in addends or value.constant == 0:
            return True
        if (parts := _parts(structure, value)) is not None:
            return zeros.issuperset(parts)
        if (op := value.made_by(Opcode.MUL, Opcode.FMA, Opcode.DOT, *_DIVISIONS)) is None:
            return False
        factors = op.operands[: 1 if op.code in _DIVISIONS else 2]
        return not zeros.isdisjoint(factors) and zeros.issuperset(op.operands[2:])

    while others := {value for value in zeros if not is_zero(value)}:
        zeros -= others
    return zeros
