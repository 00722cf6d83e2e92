"""Kernel fission: where programs do different jobs under `if`, each job becomes a step of its own.

Each job then has its own grid, registers and shared memory. The jobs must share no buffer that any of them writes, so
that their order does not matter.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...ir.analysis.structure import contains
from ...ir.nodes import Block, Op, Value
from ...ir.opcodes import LOOPS, Opcode
from ...ir.rewrite import has_effect
from ..shared import cost_model
from ..shared.aliasing import programs_communicate, share_no_buffer
from ..shared.context import Declined, Draft, DraftRewriter
from ..shared.facts import Fact


def split_jobs(draft: Draft) -> list[Draft] | None:
    jobs = _effects_by_block(draft.function.body)
    if len(jobs) < 2 or not any(contains(op, [Opcode.DOT]) for op in draft.indices.having(Opcode.IF)):
        return None
    context, span = draft.context, draft.function.span
    with draft.attempt(span):
        if programs_communicate(draft):
            raise Declined("programs synchronise with one another")
        cost_model.require_steps(draft, len(jobs) - 1)
        steps = [
            _OneJob(draft, {op for other in jobs if other is not job for op in other}).finish()
            for job in jobs
        ]
        if sum(len(step.indices.having(*LOOPS)) for step in steps) > len(draft.indices.having(*LOOPS)):
            raise Declined("its jobs share a loop")
        if not context.pays(cost_model.fills_card(draft.programs, 4)):
            raise Declined("the grid is too small to be worth more launches")
        pairs = itertools.combinations(steps, 2)
        if not context.assume(
            Fact.APART, *(share_no_buffer(a, a.indices.accesses, b.indices.accesses, b) for a, b in pairs)
        ):
            raise Declined("one job may write what another touches")
        context.remark(span, f"its {len(steps)} jobs are now steps of their own")
        return steps
    return None


def _effects_by_block(block: Block) -> list[list[Op]]:
    """The side effects of each job. A job is one block outside all loops, without the `if`s nested in it."""
    own, nested = [], []
    for op in block.ops:
        if op.code is Opcode.IF:
            nested += [job for region in op.regions for job in _effects_by_block(region)]
        else:
            own += [inner for inner in op.walk() if has_effect(inner)]
    return ([own] if own else []) + nested


class _OneJob(DraftRewriter):
    def __init__(self, draft: Draft, dropped: set[Op]) -> None:
        super().__init__(draft)
        self.dropped = dropped

    def rewrite(self, op: Op) -> Sequence[Value]:
        return [self.placeholder(result) for result in op.results] if op in self.dropped else self.copy(op)
