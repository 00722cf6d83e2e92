"""`total + dot(a, b, 0)` becomes `dot(a, b, total)`, which the tensor cores do without a wait."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.analysis.structure import Structure
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ...ir.rewrite import Rewriter
from ..shared.context import Draft
from .mending import mended


def add_in_dots(draft: Draft) -> Draft | None:
    structure = Structure(draft.function)
    sums = {}
    for dot in structure.having(Opcode.DOT):
        users = structure.users[dot.result]
        is_added = len(users) == 1 and users[0].code is Opcode.ADD
        if (
            is_added
            and not any(_is_loaded_row(structure, dot, each) for each in users[0].operands)
            and dot.operands[2].constant == 0
            and structure.parent.get(users[0]) is structure.parent.get(dot)
        ):
            sums[users[0]] = dot
    return mended(draft, sums, _Adding(sums), "the `dot` itself adds to this total")


def _is_loaded_row(structure: Structure, dot: Op, addend: Value) -> bool:
    """Whether the `dot`'s loop loads the addend and broadcasts it. Triton pipelines no load behind an accumulator."""
    loops = structure.loops_around(dot)
    sources = (
        structure.upstream_within(addend, loops[0]) if loops and addend.made_by(Opcode.BROADCAST) else []
    )
    return any(each.made_by(Opcode.LOAD) for each in sources)


class _Adding(Rewriter):
    def __init__(self, sums: dict[Op, Op]) -> None:
        super().__init__()
        self.sums = sums

    def rewrite(self, op: Op) -> Sequence[Value]:
        if (dot := self.sums.get(op)) is None:
            return self.copy(op)
        self.b.span = dot.span
        return self.copy(dot, self.mapped([*dot.operands[:2], op.operands[op.operands[0] is dot.result]]))
