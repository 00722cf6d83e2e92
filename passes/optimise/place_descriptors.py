"""Builds each TMA descriptor on the host if it can be, and else just before the code that uses it.

On the device every program builds its own, which takes a few microseconds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ...ir import expr
from ...ir.nodes import Op, Value
from ...ir.opcodes import LOOPS, Opcode
from ...ir.plans import HostDescriptor
from ...ir.targets import has_warp_group_products
from ..legalise.choose_tma import view_rules
from ..shared.context import Draft, DraftRewriter
from ..shared.facts import Fact


def place_descriptors(draft: Draft) -> Draft | None:
    return _Placing(draft).finish() if draft.indices.having(Opcode.TMA_DESCRIPTOR) else None


class _Placing(DraftRewriter):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self.needed_at: defaultdict[Op, list[Op]] = defaultdict(list)

    def rewrite(self, op: Op) -> Sequence[Value]:
        for descriptor in self.needed_at[op]:
            self.b.span = descriptor.span
            (self.values[descriptor.result],) = self.copy(descriptor)
        self.b.span = op.span
        if op.code is not Opcode.TMA_DESCRIPTOR:
            return self.copy(op)
        if on_host := self._on_host(op):
            self.context.remark(op.span, "the host builds the descriptor")
            return [on_host]
        self.context.remark(op.span, "each program builds the descriptor, where it first needs it")
        for user in self.indices.users[op.result]:
            self.needed_at[self._outside_loops(user, op)].append(op)
        return [op.result]

    def _outside_loops(self, user: Op, descriptor: Op) -> Op:
        around_both = set(self.indices.ancestors(descriptor))
        loops = [
            outer
            for outer in self.indices.ancestors(user)
            if outer.code in LOOPS and outer not in around_both
        ]
        return loops[-1] if loops else user

    def _on_host(self, op: Op) -> Value | None:
        context, (base, *sizes) = self.context, op.operands
        known = tuple(value for size in sizes if (value := self.indices.host(size)) is not None)
        if self.draft.is_specialized and has_warp_group_products(context.arch):
            return None  # Triton halves the blocks, which it cannot do to a descriptor parameter.
        if not context.has_host or base not in self.draft.function.params or len(known) < len(sizes):
            return None
        # The driver refuses a null address, which a branch that is never taken may hold.
        may_be_null = op in self.indices.parent and base not in self.draft.scratch
        if may_be_null and not context.assume(Fact.RANGE, expr.at_most(1, expr.extent(base.name))):
            return None
        # The contract checks the rules only in launches that make the descriptor, but the host would build it in
        # every launch.
        is_excused = context.options.descriptors == "strict" and op in self.indices.parent
        if is_excused and not context.assume(
            Fact.RANGE, *(rule.condition for rule in view_rules(self.draft, op))
        ):
            return None
        name, rank = context.fresh_name(f"{base.name}_desc"), op.result.type.rank
        context.descriptors.append(
            HostDescriptor(name, base.name, known[:rank], known[rank:], bool(op.attrs.get("pad_nan")))
        )
        return self.param(name, op.result.type)
