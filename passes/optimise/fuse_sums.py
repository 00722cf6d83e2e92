"""Fuses a multiplication into a loop's running sum. No other sum may be reordered, so no other is fused.

for .. { total += a * b }      for .. { total = fma(a, b, total) }
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.analysis.structure import Structure
from ...ir.nodes import Op, Value, loop_body, loop_carried
from ...ir.opcodes import CONTROL, Opcode
from ...ir.rewrite import carriers_of, slot_sources
from ..shared.context import Draft, DraftRewriter, replace_ops


def fuse_sums(draft: Draft) -> Draft | None:
    indices, products = draft.indices, {}
    for loop in indices.having(Opcode.FOR):
        for slot, total in enumerate(loop_carried(loop)):
            if total.type.is_number and total.dtype.is_float:
                for addition, term in _additions(indices, loop, slot):
                    if (product := term.made_by(Opcode.MUL)) and len(indices.users[term]) == 1:
                        products[addition] = product
    for addition in products:
        draft.context.remark(addition.span, "the product is added to the total with one rounding")

    def fused(rewriter: DraftRewriter, addition: Op) -> Sequence[Value]:
        b, product = rewriter.b, products[addition]
        left, right = rewriter.mapped(product.operands)
        if addition.code is Opcode.SUB:
            left = b.apply(Opcode.NEG, left)
        total = addition.operands[addition.operands[0] is product.result]
        return [b.apply(Opcode.FMA, left, right, rewriter[total])]

    return replace_ops(draft, products, fused)


def _additions(structure: Structure, loop: Op, slot: int) -> list[tuple[Op, Value]]:
    """The additions to a carried total, each with its addend.

    Empty if the loop, at any depth, does anything else with the total.
    """
    totals, additions = [loop_carried(loop)[slot]], []
    seen = set(totals)
    for total in totals:
        for user in structure.users[total]:
            if user is loop:
                if [place for place, value in enumerate(loop_body(loop).yields) if value is total] != [slot]:
                    return []
                continue
            if user.code is Opcode.ADD or (user.code is Opcode.SUB and user.operands[0] is total):
                additions.append((user, user.operands[user.operands[0] is total]))
            elif user.code not in (*CONTROL, Opcode.SELECT):
                return []
            following = [value for value in _passed_on(user, total) if value not in seen]
            seen.update(following)
            totals += following
    is_sum = loop_body(loop).yields[slot] in seen and not any(term in seen for _, term in additions)
    return additions if is_sum else []


def _passed_on(user: Op, total: Value) -> list[Value]:
    if user.code not in CONTROL:
        return [user.result]
    slots = [slot for slot in range(len(user.results)) if total in slot_sources(user, slot)]
    return [values[slot] for values in carriers_of(user) if values for slot in slots]
