"""Reads an online softmax's final state from what the forward kernel stored, which saves running its loop again.

Attention stores `acc / total` and the log-sum-exp, `max + log(total)`. If the second is taken as the shift, then the
total is 1, and the first is `acc`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ...ir.analysis.structure import conjuncts, mask_of, unstretched
from ...ir.nodes import Op, Value
from ...ir.opcodes import ACCESSES, STRETCHING, Opcode
from ..shared.context import Draft, DraftRewriter
from .footprints import elements_touched_once
from .request import Request
from .shifts import Motion

_STORES = (Opcode.STORE, Opcode.DESCRIPTOR_STORE)


class Stored(NamedTuple):
    """Results of the loop."""

    total: Value
    stores: Mapping[Value, Op]
    """For the shift and for the weighted sum, the store that has it."""

    def load(self, rewriter: DraftRewriter, result: Value) -> Value:
        b, indices = rewriter.b, rewriter.indices
        if result is self.total:
            return b.const(1, result.type)
        store = self.stores[result]
        place = [store.operands[0], *store.operands[2:]]
        later = indices.upstream(place, lambda value: value not in rewriter.values)
        rewriter.rewrite_all(indices.makers_of(value for value in later if value not in rewriter.values))
        operands = rewriter.mapped(place)
        if store.code is Opcode.STORE:
            loaded = b.one(Opcode.LOAD, [*operands, b.const(0, store.operands[1].type)], finished=True)
        else:
            loaded = b.one(Opcode.DESCRIPTOR_LOAD, operands, finished=True)
        return b.cast(loaded, result.dtype)


def find_stored(
    draft: Draft, request: Request, loop: Op, shift: Value, motions: Mapping[Value, Motion]
) -> Stored | None:
    users = draft.indices.users

    def only_user(value: Value | None, *codes: Opcode) -> Op | None:
        return users[value][0] if value and len(users[value]) == 1 and users[value][0].code in codes else None

    summing = only_user(shift, Opcode.ADD)
    logarithm = summing and summing.operands[summing.operands[0] is shift].made_by(Opcode.LOG, Opcode.LOG2)
    if (
        not summing
        or not logarithm
        or motions[summing.result].causes
        or logarithm.operands[0] not in loop.results
    ):
        return None
    total = logarithm.operands[0]
    others = [each for each in loop.results if each not in (shift, total) and users[each]]
    dividing = only_user(others[0], Opcode.DIV, Opcode.DIV_RN) if len(others) == 1 else None
    if not dividing or unstretched(dividing.operands[1]) is not total or motions[dividing.result].causes:
        return None
    rounding = only_user(dividing.result, Opcode.CAST)
    of_shift, of_sum = only_user(summing.result, *_STORES), only_user((rounding or dividing).result, *_STORES)
    if not of_shift or not of_sum or not of_sum.operands[1].dtype.is_float or not _covers(of_shift, of_sum):
        return None
    stretched = draft.indices.downstream([total], lambda value: value.made_by(*STRETCHING) is not None)
    if {op for value in stretched for op in users[value] if op.code not in STRETCHING} != {
        logarithm,
        dividing,
    }:
        return None
    with draft.attempt(loop.span):
        if all(_can_read(draft, request, loop, store) for store in (of_shift, of_sum)):
            draft.context.remark(loop.span, "its results are read from the forward pass's outputs")
            return Stored(total, {shift: of_shift, others[0]: of_sum})
    return None


def _covers(of_shift: Op, of_sum: Op) -> bool:
    """Whether the shift is stored for every row for which the sum is stored."""
    own, other = mask_of(of_shift), mask_of(of_sum)
    if not own or own.constant is True:
        return own is not None
    parts = (part.made_by(Opcode.BROADCAST) or part.op for part in (conjuncts(other) if other else ()))
    rows = (op.operands[0].op if op.code is Opcode.BROADCAST else op for op in parts if op)
    return any(
        op and op.code is Opcode.EXPAND_DIMS and op.attrs["axis"] == 1 and op.operands[0] is own
        for op in rows
    )


def _can_read(draft: Draft, request: Request, loop: Op, store: Op) -> bool:
    """Whether the backward pass can read this store's result back. Raises Declined."""
    indices = draft.indices
    buffer, *others = indices.roots(store.operands[0])
    place = [store.operands[0], *store.operands[2:]]
    makers = indices.makers_of(indices.upstream(place))
    is_known_before = all(op.is_pure or indices.position[op] < indices.position[loop] for op in makers)
    is_alone = [op for op in indices.having(*ACCESSES) if buffer in indices.roots(op.operands[0])] == [store]
    if (
        others
        or not is_known_before
        or not is_alone
        or indices.block.get(store) is not indices.block.get(loop)
    ):
        return False
    return request.can_read(buffer) and elements_touched_once(draft, [store]) != 0
