"""Moves a reduction out of a loop that only adds it up.

for .. { total += sum(x) }      for .. { lanes += x };  total += sum(lanes)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...ir.nodes import Op, Value
from ...ir.opcodes import Combine, Opcode
from ..shared.context import Draft, DraftRewriter
from ..shared.cost_model import SUMMING_BLOCK


class _Sum(NamedTuple):
    slot: int
    addition: Op
    steps: list[Op]
    """The ops from the tile to the addend: reductions, and changes of shape."""

    @property
    def tile(self) -> Value:
        return self.steps[0].operands[0]


def is_linear(op: Op) -> bool:
    """Whether the op's result on a sum of tiles is the sum of its results on each."""
    if op.code is Opcode.REDUCE:
        return bool(op.attrs["kind"] == Combine.ADD)
    return op.code in (Opcode.EXPAND_DIMS, Opcode.BROADCAST, Opcode.RESHAPE, Opcode.TRANSPOSE)


def defer_sums(draft: Draft) -> Draft | None:
    sums = {loop: found for loop in draft.indices.having(Opcode.FOR) if (found := _sums_of(draft, loop))}
    return _Deferring(draft, sums).finish() if sums else None


def _sums_of(draft: Draft, loop: Op) -> list[_Sum]:
    indices, found = draft.indices, []
    for slot in range(len(loop.results)):
        for addition, value in indices.added_terms(loop, slot) or ():
            steps: list[Op] = []
            while (
                value.op
                and is_linear(value.op)
                and indices.parent.get(value.op) is loop
                and len(indices.users[value]) == 1
            ):
                steps.insert(0, value.op)
                value = value.op.operands[0]
            while steps and steps[0].code is not Opcode.REDUCE:
                del steps[0]
            if steps and steps[0].operands[0].type.size <= SUMMING_BLOCK:
                found.append(_Sum(slot, addition, steps))
    moved = {step for each in found for step in each.steps}
    for op in loop.regions[0].ops:
        if op in moved and op.code is Opcode.REDUCE:
            draft.context.remark(op.span, "the loop adds up lanes, and they are summed once after it")
        elif op.code is Opcode.REDUCE:
            draft.context.decline(op.span, "the loop does more with the reduction than add it up")
    return found


class _Deferring(DraftRewriter):
    def __init__(self, draft: Draft, sums: dict[Op, list[_Sum]]) -> None:
        super().__init__(draft)
        self.sums = sums
        self.skipped = {each.addition: each.steps[-1].result for found in sums.values() for each in found}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.skipped:
            return [self[op.operands[op.operands[0] is self.skipped[op]]]]
        if op not in self.sums:
            return self.copy(op)
        b, sums, count = self.b, self.sums[op], len(op.results)
        start, end, *inits = self.mapped(op.operands)

        def iteration(index: Value, *carried: Value) -> list[Value]:
            following = self.inline(op.regions[0], [index, *carried[:count]])
            for each, lanes in zip(sums, carried[count:], strict=True):
                b.span = each.addition.span
                following.append(b.add(lanes, self[each.tile]))
            return following

        results = b.for_(
            start, end, inits + [b.const(0, each.tile.type) for each in sums], iteration, **op.attrs
        )
        # A carried value that nothing else adds to still equals its initial value.
        loop = b.block.ops[-1].regions[0]
        totals = [inits[i] if loop.yields[i] is loop.args[i + 1] else results[i] for i in range(count)]
        for each, value in zip(sums, results[count:], strict=True):
            for step in each.steps:
                b.span = step.span
                (value,) = self.copy(step, [value])
            b.span = each.addition.span
            totals[each.slot] = value if totals[each.slot].constant == 0 else b.add(totals[each.slot], value)
        return totals
