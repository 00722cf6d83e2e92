"""Starts the longest programs first, where a `dot` loop's length depends on X, as in causal attention.

The card starts programs in order, X fastest. If long ones are among the last, most SMs idle while those finish.
Starting all the longest first would mend that, but the programs of one grid row share their inputs, such as a head's
keys. So the rows go in bands that fit in the L2 cache, and each band goes from its longest programs to its shortest.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import expr
from ...ir.analysis.indices import Indices
from ...ir.analysis.structure import contains
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.nodes import Op, Value
from ...ir.opcodes import READS, Opcode
from ..shared import cost_model
from ..shared.aliasing import programs_communicate
from ..shared.context import Declined, Draft, DraftRewriter
from ..shared.facts import Fact


def order_programs(draft: Draft) -> Draft | None:
    indices, context = draft.indices, draft.context
    loops = [loop for loop in indices.having(Opcode.FOR) if contains(loop, [Opcode.DOT])]
    if not loops or draft.is_scheduled:
        return None
    slopes = _slopes(indices)
    growth = draft.growth or sum(
        slopes.get(loop.operands[1], 0) - slopes.get(loop.operands[0], 0) for loop in loops
    )
    if abs(growth) < cost_model.LEAST_GROWTH or any(contains(loop, [Opcode.FOR]) for loop in loops):
        return None
    with draft.attempt(loops[0].span):
        if programs_communicate(draft):
            raise Declined("programs communicate")
        shared = {
            root for loop in loops for op in loop.walk() if op.code in READS for root in _buffers(draft, op)
        }
        sizes = [
            context.without_scratch(expr.mul(expr.extent(name), width)) for name, width in sorted(shared)
        ]
        band = cost_model.rows_sharing_the_cache(expr.add(*sizes), expr.mul(*draft.grid[1:]))
        if not context.assume(
            Fact.RANGE, expr.at_most(draft.programs, DType.I32.max)
        ) or not context.is_defined(band):
            raise Declined("the grid is too large")
        context.remark(loops[0].span, "the longest programs start first")
        return _Ordering(draft, band, growth > 0).finish()
    return None


def _buffers(draft: Draft, load: Op) -> list[tuple[str, int]]:
    """The buffers that the load may read, each with the size of an element."""
    bases = {descriptor.name: descriptor.base for descriptor in draft.context.descriptors}
    return [
        (bases.get(root.name, root.name), root.dtype.bytes) for root in draft.indices.roots(load.operands[0])
    ]


def _slopes(indices: Indices) -> dict[Value, float]:
    """Roughly how much each scalar grows from one program to the next along X. Any order is correct, so it guesses."""
    slopes: dict[Value, float] = {}
    for op in indices.ops:
        if op.code is Opcode.PROGRAM_ID and op.attrs["axis"] == 0:
            slopes[op.result] = 1
        elif not op.regions and len(op.results) == 1 and any(value in slopes for value in op.operands):
            first, last = (slopes.get(op.operands[end], 0) for end in (0, -1))
            left, right = (op.operands[end].constant or 1 for end in (0, -1))
            # A persistent kernel divides by the size of its grid, and its programs are about equally long.
            quotient = first / right if op.operands[-1].constant else 0
            slope = {
                Opcode.ADD: first + last,
                Opcode.SUB: first - last,
                Opcode.MUL: first * right + last * left,
                Opcode.DIV: quotient,
                Opcode.CDIV: quotient,
                Opcode.MIN: first or last,
                Opcode.MAX: first or last,
                Opcode.CAST: first,
            }.get(op.code)
            if slope and op.result.type.is_int and not op.result.shape:
                slopes[op.result] = slope
    return slopes


class _Ordering(DraftRewriter):
    def __init__(self, draft: Draft, band: Expr, backwards: bool) -> None:
        super().__init__(draft)
        self.band, self.backwards = band, backwards

    def prologue(self) -> None:
        b, band = self.b, self.from_host(self.band, "band")
        wide, high, deep = (b.one(Opcode.NUM_PROGRAMS, axis=axis) for axis in range(3))
        row = b.add(b.mul(self.program_id(2), high), self.program_id(1))
        # The short band comes first, since it balances the load least.
        short = b.apply(Opcode.REM, b.mul(high, deep), band)
        is_short = b.less(row, short)
        rows = b.select(is_short, short, band)
        within = b.select(is_short, row, b.apply(Opcode.REM, b.sub(row, short), band))
        turn = b.add(b.mul(within, wide), self.program_id(0))
        x, row = b.apply(Opcode.DIV, turn, rows), b.add(b.sub(row, within), b.apply(Opcode.REM, turn, rows))
        x = b.sub(b.sub(wide, 1), x) if self.backwards else x
        self.ids = x, b.apply(Opcode.REM, row, high), b.apply(Opcode.DIV, row, high)

    def rewrite(self, op: Op) -> Sequence[Value]:
        return [self.ids[op.attrs["axis"]]] if op.code is Opcode.PROGRAM_ID else self.copy(op)
