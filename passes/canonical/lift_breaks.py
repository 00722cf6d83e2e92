"""Moves a `break` at the top of a loop's body into the loop's condition, where `count_loops` can read it.

loop { if done(i) { break; } body(i); }      while !done(i) { body(i); }
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.builder import Builder
from ...ir.nodes import Block, Op, Value
from ...ir.opcodes import Opcode
from ...ir.rewrite import Rewriter
from ..shared.context import Draft, DraftRewriter


def lift_breaks(draft: Draft) -> Draft | None:
    flags = {}
    for loop in draft.indices.having(Opcode.WHILE):
        slots = (slot for slot, init in enumerate(loop.operands) if init.constant is False and not init.shape)
        # The frontend puts the flags for a loop's `break` and other jumps last among its carried values.
        if (slot := max(slots, default=None)) is not None and _breaks_first(draft, loop, slot):
            draft.context.remark(loop.span, "its `break` is now a part of its condition")
            flags[loop] = slot
    return _Lifting(draft, flags).finish() if flags else None


def _only_computes(op: Op) -> bool:
    return op.is_pure and not op.regions and not op.can_fault


def _behind(draft: Draft, loop: Op, value: Value) -> list[Op]:
    """The ops within one iteration that the value depends on."""
    indices = draft.indices

    def is_made_inside(each: Value) -> bool:
        return each.op is not None and indices.is_inside(each, loop)

    return indices.makers_of(filter(is_made_inside, indices.upstream([value], is_made_inside)))


def _breaks_first(draft: Draft, loop: Op, slot: int) -> bool:
    """Whether the slot is a flag that ends the loop, and the iteration that sets it does nothing else."""
    indices, (test, body) = draft.indices, loop.regions
    leaves = body.yields[slot]
    if leaves.op not in body.ops or not all(map(_only_computes, test.ops)):
        return False
    if not all(_only_computes(op) and not op.results[0].shape for op in _behind(draft, loop, leaves)):
        return False
    last = _Knowing(leaves)
    carried = last.inline(body, body.args)
    is_changed = [new is not old for new, old in zip(carried, body.args, strict=True)]
    return (
        all(map(_only_computes, last.b.block.ops))
        and not any(
            indices.users[result] for result, changed in zip(loop.results, is_changed, strict=True) if changed
        )
        and last.inline(test, carried)[0].constant is False
    )


class _Knowing(Rewriter):
    """Copies the last iteration, in which the value is true, to a block of its own."""

    def __init__(self, value: Value) -> None:
        super().__init__(Builder(Block()))
        self.maker = value.op

    def rewrite(self, op: Op) -> Sequence[Value]:
        return [self.b.mask(True)] if op is self.maker else self.copy(op)


class _Lifting(DraftRewriter):
    def __init__(self, draft: Draft, flags: dict[Op, int]) -> None:
        super().__init__(draft)
        self.flags = flags
        self.false: set[Op | None] = set()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.false:
            return [self.b.mask(False)]
        if op not in self.flags:
            return self.copy(op)
        b, slot, (test, body) = self.b, self.flags[op], op.regions
        leaves, inits = body.yields[slot], self.mapped(op.operands)
        unset = inits.pop(slot)

        def with_flag(values: Sequence[Value]) -> list[Value]:
            return [*values[:slot], unset, *values[slot:]]

        def condition(*carried: Value) -> Value:
            (goes_on,) = self.inline(test, with_flag(carried))
            self.values.update(zip(body.args, with_flag(carried), strict=True))
            self.rewrite_all(_behind(self.draft, op, leaves))
            return b.all_of(goes_on, b.apply(Opcode.NOT, self[leaves]))

        def iteration(*carried: Value) -> list[Value]:
            self.false.add(leaves.op)
            following = self.inline(body, with_flag(carried))
            del following[slot]
            return following

        return with_flag(b.while_(inits, condition, iteration, **op.attrs))
