"""Builds the second step, which has a program for each iteration, and loops over the programs that had it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ....ir.expr import Expr
from ....ir.nodes import Op, Value, loop_body
from ....ir.opcodes import Combine, Opcode
from ...shared.context import Draft, DraftRewriter
from .finding import Exchange, Sum
from .saving import Saved

_WINDOW = 128
"""How many programs are tested at once for whether they had an iteration."""


@dataclass(eq=False)
class _Total:
    """What the second step will add at one place."""

    atomic: Op
    value: Value
    is_turned: bool
    """Whether the value is the transpose of the sum."""
    is_reached: Value
    """Whether any program had the iteration. If none did, the place may be out of bounds."""
    is_masked: bool = False
    """Whether programs have masks of their own, so that the same may be true of single lanes."""


class SecondStep(DraftRewriter):
    def __init__(
        self,
        draft: Draft,
        grid: Sequence[Expr],
        exchanges: Sequence[Exchange],
        saved: Saved,
        first_trip: Expr,
    ) -> None:
        super().__init__(draft, grid)
        self.axis, self.exchanges, self.saved, self.first_trip = saved.axis, exchanges, saved, first_trip

    def rewrite(self, op: Op) -> Sequence[Value]:
        is_exchanged = op.code is Opcode.PROGRAM_ID and op.attrs["axis"] == self.axis
        return [self.program] if is_exchanged else self.copy(op)

    def build(self) -> None:
        b, places = self.b, dict[tuple[Value, ...], _Total]()
        self.saved.describe_operands(self)
        for exchange in self.exchanges:
            b.span, index = exchange.loop.span, loop_body(exchange.loop).args[0]
            trip = b.add(self.program_id(self.axis), self.from_host(self.first_trip, "first_trip"))
            self.values[index] = b.cast(trip, index.dtype)
            # The builder reuses equal values, so loops that add at one place get one total.
            self.rewrite_all(exchange.placing)
            totals = {}
            for each in exchange.sums:
                is_turned = self._is_better_turned(each.atomic.operands[1], exchange.loop)
                zeros = b.const(
                    0, each.atomic.result.type.with_shape(each.atomic.result.shape[:: -1 if is_turned else 1])
                )
                fresh = _Total(each.atomic, zeros, is_turned, b.mask(False))
                totals[each.atomic] = total = places.setdefault(tuple(self.mapped(each.place)), fresh)
                total.is_masked |= bool(each.own_masks)
            self._add_up(exchange, totals)
        for (pointers, *masks), total in places.items():
            b.span, value = total.atomic.span, self._oriented(total, total.value)
            masks += [b.apply(Opcode.NE, value, 0) if total.is_masked else total.is_reached]
            self.copy(total.atomic, [pointers, value, b.broadcast(b.all_of(*masks), pointers.shape)])

    def _is_better_turned(self, addend: Value, loop: Op) -> bool:
        """Whether it is a product whose right operand comes from another. Only a left one can stay in registers."""
        if not (dot := addend.made_by(Opcode.DOT)) or addend.type.rank != 2:
            return False
        left, right = (
            any(value.made_by(Opcode.DOT) for value in self.indices.upstream_within(operand, loop))
            for operand in dot.operands[:2]
        )
        return right and not left

    def _oriented(self, total: _Total, value: Value) -> Value:
        return self.b.transpose(value, (1, 0)) if total.is_turned else value

    def _add_up(self, exchange: Exchange, totals: Mapping[Op, _Total]) -> None:
        b, distinct = self.b, list(dict.fromkeys(totals.values()))
        count = self.programs_before(self.axis)

        def trip(program: Value, *sums: Value) -> list[Value]:
            self._work_out(exchange, program)
            following = dict(zip(distinct, sums, strict=True))
            for each in exchange.sums:
                total = totals[each.atomic]
                with b.at(each.atomic.span):
                    following[total] = b.add(following[total], self._oriented(total, self._addend(each)))
            return [*following.values()]

        def add_if(has_any: Value, start: Value, end: Value, sums: Sequence[Value]) -> list[Value]:
            def add() -> list[Value]:
                self.rewrite_all(op for op in exchange.work if op not in exchange.varying)
                return b.for_(start, end, sums, trip)

            return b.if_(has_any, add, lambda: sums)

        def add_run(done: Value, is_reached: Value, *sums: Value) -> list[Value]:
            start, end = self._next_run(exchange, done, count)
            has_any = b.less(start, end)
            return [end, b.apply(Opcode.OR, is_reached, has_any), *add_if(has_any, start, end, sums)]

        sums = [total.value for total in distinct]
        if exchange.varying.isdisjoint(exchange.control):
            is_reached = self._had_the_trip(exchange, b.const(0))
            sums = add_if(is_reached, b.const(0), count, sums)
        else:
            inits = [b.const(0), b.mask(False), *sums]
            _, is_reached, *sums = b.while_(inits, lambda done, *_: b.less(done, count), add_run)
        for total, value in zip(distinct, sums, strict=True):
            total.value, total.is_reached = value, b.apply(Opcode.OR, total.is_reached, is_reached)

    def _work_out(self, exchange: Exchange, program: Value) -> None:
        self.program = program
        self.values |= {value: self.saved.load(self, value, program) for value in exchange.saved}
        self.rewrite_all(op for op in exchange.work if op in exchange.varying)

    def _addend(self, each: Sum) -> Value:
        return self.b.select(self.b.all_of(*self.mapped(each.own_masks)), self[each.atomic.operands[1]], 0)

    def _had_the_trip(self, exchange: Exchange, programs: Value) -> Value:
        b, self.program = self.b, programs
        self.rewrite_all(exchange.control)
        start, end, index = self.mapped([*exchange.loop.operands[:2], loop_body(exchange.loop).args[0]])
        taken = (self[test] if side else b.apply(Opcode.NOT, self[test]) for test, side in exchange.branches)
        return b.all_of(*taken, b.apply(Opcode.LE, start, index), b.less(index, end))

    def _next_run(self, exchange: Exchange, done: Value, count: Value) -> tuple[Value, Value]:
        """The next range of programs that all had this iteration, which may be empty.

        A test in each trip would be simpler, but Triton could not pipeline the loop.
        """
        b = self.b
        programs, limit = b.add(done, b.arange(_WINDOW)), b.apply(Opcode.MIN, b.add(done, _WINDOW), count)
        had = self._had_the_trip(exchange, b.apply(Opcode.MIN, programs, b.sub(count, 1)))

        def first_where(condition: Value) -> Value:
            return b.apply(Opcode.MIN, b.reduce(b.select(condition, programs, limit), Combine.MIN, 0), limit)

        start = first_where(had)
        return start, first_where(b.all_of(b.apply(Opcode.NOT, had), b.less(start, programs)))
