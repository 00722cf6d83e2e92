"""Puts loops into the form in which the most of them can be exchanged, and share what is saved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....ir import expr
from ....ir.analysis.polynomial import ProgramId
from ....ir.nodes import Op, Value, loop_body
from ....ir.opcodes import Opcode
from ....ir.types import I32, is_power_of_two
from ...shared import cost_model
from ...shared.context import Draft, DraftRewriter, replace_ops
from ...shared.facts import Fact


class _Position(NamedTuple):
    """`first + index * block`, where `block` divides `first`."""

    op: Op
    first: Value
    block: int


def with_invariants_hoisted(draft: Draft) -> Draft:
    """What two loops both work out, such as a cast of the output's gradient, then becomes one value."""

    def hoisting(rewriter: DraftRewriter, loop: Op) -> Sequence[Value]:
        ops = loop_body(loop).ops
        rewriter.rewrite_all(op for op in ops if op.results and draft.indices.can_hoist(op.results[0], loop))
        return rewriter.copy(loop)

    return replace_ops(draft, {*draft.indices.having(Opcode.FOR)}, hoisting) or draft


def with_absolute_indices(draft: Draft, axis: int) -> Draft:
    """A loop over `(first..last).step_by(n)` then counts blocks from zero, and not from `first`.

    So programs with different values of `first` come to a block at the same index, as on attention's diagonal.
    """
    loops = {
        loop: found for loop in draft.indices.having(Opcode.FOR) if (found := _position(draft, loop, axis))
    }
    return _Rebasing(draft, loops).finish() if loops else draft


def _position(draft: Draft, loop: Op, axis: int) -> _Position | None:
    indices, body, (start, end) = draft.indices, loop_body(loop), loop.operands[:2]
    if start.type != I32 or start.constant != 0 or not (trips := indices.bounds(end)):
        return None
    for op in body.ops:
        product = op.operands[1].made_by(Opcode.MUL) if op.code is Opcode.ADD else None
        if not product or product.operands[0] is not body.args[0] or indices.is_inside(op.operands[0], loop):
            continue
        first, block = op.operands[0], int(product.operands[1].constant or 0)
        offset, bounds = indices.of(first), indices.bounds(first)
        # A power of two still divides `first` after that has wrapped.
        is_whole = block > 0 and is_power_of_two(block) and not any(n % block for n in offset.terms.values())
        if is_whole and bounds and ProgramId(axis) in offset.atoms:
            are_small = (
                expr.at_most(expr.apply("abs", each), 2**30 - 1) for each in (*bounds[:2], *trips[:2])
            )
            if draft.context.assume(Fact.RANGE, bounds.given, trips.given, *are_small):
                return _Position(op, first, block)
    return None


class _Rebasing(DraftRewriter):
    def __init__(self, draft: Draft, loops: dict[Op, _Position]) -> None:
        super().__init__(draft)
        self.loops = loops
        self.positions: dict[Op, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.loops:
            return [self.positions[op]] if op in self.positions else self.copy(op)
        b, position = self.b, self.loops[op]
        start = b.apply(Opcode.DIV, self[position.first], position.block)

        def trip(index: Value, *carried: Value) -> list[Value]:
            self.positions[position.op] = b.mul(index, position.block)
            return self.inline(loop_body(op), [b.sub(index, start), *carried])

        return b.for_(start, b.add(start, self._turns(op)), self.mapped(op.operands[2:]), trip, **op.attrs)

    def _turns(self, loop: Op) -> Value:
        """The count as a constant if it is one, which gives the index far tighter bounds.

        The guard shows that nothing wraps in it, except in values that the host works out, whose wrapping it allows.
        """
        indices, count = self.indices, loop.operands[1]
        casts = (value for value in indices.upstream([count]) if value.made_by(Opcode.CAST))
        turns = cost_model.constant_turns(indices, loop)
        is_exact = turns is not None and all(indices.whole(value) is None for value in casts)
        return self.b.const(turns or 0) if is_exact else self[count]
