"""A tile of floats whose lanes are all equal becomes a scalar, if a loop carries it.

teenygrad's kernels have no scalar floats, so they keep a running maximum or a total in every lane of a tile. The
backends cannot see through the loop that those lanes are equal, and would work out each one's exponential.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.analysis.structure import Structure, unstretched
from ...ir.nodes import Op, Value, loop_body, loop_carried
from ...ir.opcodes import ELEMENTWISE, STRETCHING, Opcode
from ..shared.context import Draft, DraftRewriter


def carry_scalars(draft: Draft) -> Draft | None:
    structure = draft.indices
    carried = (value for loop in structure.having(Opcode.FOR) for value in loop_carried(loop))
    if not (tiles := [value for value in carried if _has_lanes(value) and _is_float(value)]):
        return None
    uneven = _with_unequal_lanes(structure)
    if not (even := [value for value in tiles if value not in uneven]):
        return None
    for value in even:
        message = f"all lanes of `{value.name or 'a carried tile'}` are equal, so the loop carries one"
        draft.context.remark(structure.owner[value].span, message)
    return _Narrowing(draft, uneven).finish()


def _has_lanes(value: Value) -> bool:
    return value.type.size > 1


def _is_float(value: Value) -> bool:
    return value.type.is_number and value.dtype.is_float


def _with_unequal_lanes(structure: Structure) -> set[Value]:
    """The tiles whose lanes may differ."""

    def keeps_them_equal(op: Op, value: Value) -> bool:
        if op.code is Opcode.FOR:
            return _is_float(value)
        return value.type.is_number and (op.code in ELEMENTWISE or op.code in STRETCHING)

    made = [*((value, op) for op in structure.ops for value in op.results), *structure.owner.items()]
    found = (value for value, op in made if _has_lanes(value) and not keeps_them_equal(op, value))
    return structure.downstream(found, _has_lanes)


class _Narrowing(DraftRewriter):
    """Each tile with equal lanes becomes the broadcast of a scalar."""

    def __init__(self, draft: Draft, uneven: set[Value]) -> None:
        super().__init__(draft)
        self.uneven = uneven

    def _is_even(self, old: Value) -> bool:
        return _has_lanes(old) and old not in self.uneven

    def _scalar(self, value: Value) -> Value:
        return self.b.reshape(unstretched(value), ())

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code is Opcode.FOR and any(map(self._is_even, op.results)):
            return self._loop(op)
        if op.code not in ELEMENTWISE or not self._is_even(op.result):
            return self.copy(op)
        scalars = [*map(self._scalar, self.mapped(op.operands))]
        scalar = self.b.one(op.code, scalars, op.result.type.with_shape(()), **op.attrs)
        return [self.b.broadcast(scalar, op.result.shape)]

    def _loop(self, loop: Op) -> list[Value]:
        b, carried = self.b, loop_carried(loop)

        def narrow(values: Sequence[Value]) -> list[Value]:
            pairs = zip(values, carried, strict=True)
            return [self._scalar(value) if self._is_even(old) else value for value, old in pairs]

        def widen(values: Sequence[Value]) -> list[Value]:
            return [b.broadcast(value, old.shape) for value, old in zip(values, carried, strict=True)]

        def iteration(index: Value, *values: Value) -> list[Value]:
            return narrow(self.inline(loop_body(loop), [index, *widen(values)]))

        start, end, *inits = self.mapped(loop.operands)
        return widen(b.for_(start, end, narrow(inits), iteration, **loop.attrs))
