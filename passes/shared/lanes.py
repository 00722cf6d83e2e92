"""Recomputes a tile of indices at other lanes, or as a scalar at just one lane."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.analysis.structure import Structure, remembered
from ...ir.nodes import Op, Value
from ...ir.opcodes import ELEMENTWISE, Opcode
from ...ir.rewrite import Rewriter

_SHAPING = (Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.TRANSPOSE)
_MOST_OPS = 96


@remembered
def functions_of_lanes(structure: Structure) -> dict[Value, int]:
    """The tiles that are worked out from scalars and `arange` alone, each with a bound on how many ops that takes."""
    found: dict[Value, int] = {}
    for op in structure.ops:
        if op.code in (*ELEMENTWISE, *_SHAPING, Opcode.ARANGE) and op.result.shape and not op.can_fault:
            size = 1 + sum(found.get(value, _MOST_OPS) for value in op.operands if value.shape)
            if size <= _MOST_OPS:
                found[op.result] = size
    return found


def at_first_lane(rewriter: Rewriter, tile: Value) -> Value:
    """Builds the tile's first lane as a scalar, at the current position.

    The tile must be among the `functions_of_lanes`.
    """
    if not tile.shape or (op := tile.op) is None:
        return rewriter[tile]
    if op.code is Opcode.ARANGE:
        return rewriter.b.const(op.attrs["start"])
    operands = [at_first_lane(rewriter, value) for value in op.operands]
    return operands[0] if op.code in _SHAPING else on_other_lanes(rewriter, op, operands)


def on_other_lanes(rewriter: Rewriter, op: Op, operands: Sequence[Value]) -> Value:
    """An elementwise op, on operands of another shape."""
    if op.code is Opcode.BITCAST or op.attrs:
        return rewriter.b.one(op.code, operands, op.result.type.with_shape(operands[0].shape), **op.attrs)
    return rewriter.copy(op, operands)[0]
