"""Specialises on optional pointers: each `is_some` flag becomes a constant, and the other case's code goes."""

from __future__ import annotations

from ...ir import expr
from ...ir.nodes import Value
from ...ir.optional import is_presence, pointer_of
from ..shared.context import Draft, DraftRewriter
from ..shared.facts import Fact


def fold_options(draft: Draft) -> Draft | None:
    context, known = draft.context, {}
    for flag in draft.function.params:
        if not is_presence(flag.name) or not draft.indices.users[flag]:
            continue
        is_given, name = expr.arg(flag.name), pointer_of(flag.name)
        if context.assume(Fact.OPTION, is_given):
            known[flag] = True
        elif context.assume(Fact.OPTION, expr.negation(is_given)):
            known[flag] = False
        else:
            context.decline(draft.function.span, f"each program tests whether `{name}` is given")
            continue
        context.remark(draft.function.span, f"`{name}` is {'given' if known[flag] else 'None'}")
    return _Folding(draft, known).finish() if known else None


class _Folding(DraftRewriter):
    def __init__(self, draft: Draft, known: dict[Value, bool]) -> None:
        super().__init__(draft)
        self.known = known

    def prologue(self) -> None:
        self.values.update({flag: self.b.mask(value) for flag, value in self.known.items()})
