"""Launches only the programs that do something, where all of a kernel's work is under `if digit == 0`.

A digit is a part of the program id in a mixed radix: `pid / a`, or `pid / a % b`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.structure import conjuncts
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ...ir.rewrite import has_effect
from ..shared.context import Draft, DraftRewriter
from ..shared.facts import Fact


class _Digit(NamedTuple):
    value: Value
    divisors: tuple[Expr, ...]
    radix: Expr | None

    @property
    def place(self) -> Expr:
        return expr.mul(*self.divisors)


def drop_idle_programs(draft: Draft) -> Draft | None:
    digits = [
        digit for condition in _conditions_of_all_work(draft) if (digit := _zero_digit(draft, condition))
    ]
    if not digits:
        return None
    # A top digit just shortens the grid. One lower digit can also be removed, by renumbering the programs.
    tops = [digit for digit in digits if digit.radix is None]
    lower = next((digit for digit in digits if digit.radix is not None), None)
    chosen = tops + ([lower] if lower else [])
    factors = [[*digit.divisors, 1 if digit.radix is None else digit.radix] for digit in chosen]
    positive = [expr.at_most(1, factor) for each in factors for factor in each]
    if not draft.context.assume(
        Fact.RANGE, *positive, *(expr.at_most(expr.mul(*each), DType.I32.max) for each in factors)
    ):
        draft.context.decline(draft.function.span, "the program id's divisors may not be positive")
        return None
    size = draft.grid[0]
    for digit in tops:
        size = expr.apply("min", size, digit.place)
    if lower and lower.radix is not None:
        period = expr.mul(lower.place, lower.radix)
        whole, rest = expr.apply("/", size, period), expr.apply("%", size, period)
        size = expr.add(expr.mul(whole, lower.place), expr.apply("min", rest, lower.place))
    draft.context.remark(draft.function.span, "only the programs that have work to do are launched")
    return _Renumbering(draft, size, chosen, lower).finish()


def _conditions_of_all_work(draft: Draft) -> list[Value]:
    conditions: list[Value] = []
    block = draft.function.body
    while True:
        working = [op for op in block.ops if any(map(has_effect, op.walk()))]
        if (
            len(working) != 1
            or working[0].code is not Opcode.IF
            or any(map(has_effect, working[0].regions[1].walk()))
        ):
            return conditions
        conditions += conjuncts(working[0].operands[0])
        block = working[0].regions[0]


def _zero_digit(draft: Draft, condition: Value) -> _Digit | None:
    test = condition.made_by(Opcode.EQ)
    if test is None or 0 not in [operand.constant for operand in test.operands]:
        return None
    value = rest = test.operands[test.operands[0].constant == 0]
    radix, divisors = None, []
    if op := rest.made_by(Opcode.REM):
        rest, radix = op.operands[0], draft.indices.host(op.operands[1])
        if radix is None:
            return None
    while (op := rest.made_by(Opcode.DIV)) and (divisor := draft.indices.host(op.operands[1])) is not None:
        rest = op.operands[0]
        divisors.append(divisor)
    source = rest.made_by(Opcode.PROGRAM_ID)
    return _Digit(value, tuple(divisors), radix) if source and source.attrs["axis"] == 0 else None


class _Renumbering(DraftRewriter):
    def __init__(self, draft: Draft, size: Expr, zeros: list[_Digit], lower: _Digit | None) -> None:
        super().__init__(draft, [size, *draft.grid[1:]])
        self.zeros, self.lower = {digit.value for digit in zeros}, lower

    def rewrite(self, op: Op) -> Sequence[Value]:
        b, lower = self.b, self.lower
        if self.zeros.intersection(op.results):
            return [b.const(0)]
        if op.code is not Opcode.PROGRAM_ID or op.attrs["axis"] or lower is None or lower.radix is None:
            return self.copy(op)
        number, place = self.program_id(0), self.from_host(lower.place, "place")
        period = self.from_host(expr.mul(lower.place, lower.radix), "period")
        low = b.const(0) if lower.place == 1 else b.apply(Opcode.REM, number, place)
        return [b.add(b.mul(b.apply(Opcode.DIV, number, place), period), low)]
