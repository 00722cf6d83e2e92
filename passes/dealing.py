"""Joins a ladder of plans into one kernel, for a foreign host such as teenygrad, which launches the source's own grid.

    if this program is a worker {
        if the launch is large && guard 1 { its share of plan 1's grid }
        else if the launch is large && guard 2 { .. }
        else { the source's programs, from its own to the next worker's }
    }

Such a host tests no guard, so the device does. Programs are unordered, so one may do another's work: the work is
*dealt* to some of them, the *workers*, and the *spares* exit. The last rung is dealt too, so a spare can exit before it
has tested any guard.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ..ir import expr
from ..ir.analysis.indices import USER_GRID
from ..ir.analysis.intervals import Intervals
from ..ir.builder import Builder
from ..ir.dtypes import DType
from ..ir.expr import Expr
from ..ir.nodes import Function, Op, Value
from ..ir.opcodes import Opcode
from ..ir.plans import Variant
from ..ir.rewrite import Rewriter
from .device_guard import DeviceGuard
from .shared.dealing_costs import SMALL_BITS, Deal

_MOST_PROGRAMS_BITS = 30
"""The bits in a dealt launch's program numbers, and in those of a plan's grids together, so that sums fit an i32."""
_FLOAT_BIAS, _FLOAT_FRACTION_BITS = 127, 23


def joined(
    source: Function, reshaped: Sequence[Variant], own: Sequence[Variant], deal: Deal, sms: int
) -> Function:
    """The joined function.

    The `own` rungs keep the source's grid, and the last has no guard. A large launch tries `reshaped` first.
    """
    return _Joining(reshaped, own, deal, sms).run(source)


def _keeps_grid(variant: Variant) -> bool:
    return [step.grid for step in variant.plan.steps] == [USER_GRID]


class _Joining(Rewriter):
    def __init__(self, reshaped: Sequence[Variant], own: Sequence[Variant], deal: Deal, sms: int) -> None:
        super().__init__()
        self.reshaped, self.own, self.deal, self.sms = reshaped, own, deal, sms
        self.is_dealt = not all(map(_keeps_grid, reshaped))

    def build(self) -> None:
        b = self.b
        self.intervals = Intervals(self.source.params)
        self.ids = [b.one(Opcode.PROGRAM_ID, axis=axis) for axis in range(3)]
        self.sizes = [b.one(Opcode.NUM_PROGRAMS, axis=axis) for axis in range(3)]
        if self.is_dealt:
            self._thin_out()
        else:
            self._work(self._is_large())

    def _is_large(self) -> Value:
        return self._guard().holds(self._on_this_card(self.deal.is_large if self.reshaped else 0))

    def _thin_out(self) -> None:
        """Decides which programs are workers.

        Most spares exit on the grid's size alone, since each instruction that they run costs time.
        """
        b, deal, (x, y, z), (across, down, deep) = self.b, self.deal, self.ids, self.sizes
        self.number = b.add(x, b.mul(across, b.add(y, b.mul(down, z))))
        rows = b.mul(down, deep)
        bits = self._logarithm(b.mul(b.cast(across, DType.F32), b.cast(b.cast(rows, DType.U32), DType.F32)))
        is_countable = b.less(bits, _MOST_PROGRAMS_BITS)
        fourfolds = b.apply(Opcode.SHR, b.apply(Opcode.MAX, b.sub(bits, deal.thinned_from - 2), 0), 1)
        for_many = b.select(is_countable, fourfolds, 0)

        def by_length() -> list[Value]:
            is_large = b.all_of(is_countable, b.apply(Opcode.OR, b.less(0, for_many), self._is_large()))
            blocks = self._logarithm(b.cast(self._guard().value(deal.blocks, DType.I32), DType.F32))
            for_short = b.apply(Opcode.MIN, b.sub(SMALL_BITS, blocks), b.sub(bits, deal.run_bits + 1))
            self.count = b.mul(across, rows)
            self.halvings = b.select(is_large, b.apply(Opcode.MAX, for_many, for_short), 0)
            return b.if_(self._is_worker(self.halvings), partial(self._work, is_large))

        b.if_(self._is_worker(for_many), by_length)

    def _is_worker(self, halvings: Value) -> Value:
        b = self.b
        run, period = b.apply(Opcode.SHR, self.number, self.deal.run_bits), b.apply(Opcode.SHL, 1, halvings)
        return b.apply(Opcode.EQ, b.apply(Opcode.AND, run, b.sub(period, 1)), 0)

    def _logarithm(self, value: Value) -> Value:
        """The base-2 logarithm of an f32, rounded down."""
        b = self.b
        return b.sub(b.apply(Opcode.SHR, b.bitcast(value, DType.I32), _FLOAT_FRACTION_BITS), _FLOAT_BIAS)

    def _work(self, is_large: Value) -> list[Value]:
        b = self.b
        (is_done,) = b.if_(is_large, partial(self._first_that_holds, self.reshaped), lambda: [b.mask(False)])
        b.if_(b.apply(Opcode.NOT, is_done), lambda: self._first_that_holds(self.own)[:0])
        return []

    def _guard(self) -> DeviceGuard:
        return DeviceGuard(self.b, self.source.params, self.intervals)

    def _on_this_card(self, value: Expr) -> Expr:
        """Substitutes a common card's number of SMs.

        That is safe, since the number affects only speed and never results.
        """
        return expr.substitute(value, {expr.SM_COUNT: self.sms})

    def _first_that_holds(self, rungs: Sequence[Variant]) -> list[Value]:
        """Runs the first rung whose guard holds, and gives whether there was one."""
        if not rungs:
            return [self.b.mask(False)]
        guard, plan = self._guard(), rungs[0].plan
        values = [each.value for each in plan.computed]
        facts = list(plan.guard)
        if not _keeps_grid(rungs[0]):
            values += [size for step in plan.steps for size in step.grid]
            total = expr.add(*(expr.mul(*step.grid) for step in plan.steps))
            facts.append(expr.at_most(total, 2**_MOST_PROGRAMS_BITS))
        holds = guard.holds(self._on_this_card(expr.all_of(*facts)), [*map(self._on_this_card, values)])
        ways = partial(self._run, rungs[0], guard), partial(self._first_that_holds, rungs[1:])
        if holds.constant is not None or not self.reshaped:
            return self.b.if_(holds, *ways)
        return self.b.emit(Opcode.IF, [holds], regions=[self.b.region([], way) for way in ways], alone=True)

    def _run(self, rung: Variant, guard: DeviceGuard) -> list[Value]:
        def value(size: Expr, dtype: DType = DType.I32) -> Value:
            return guard.value(self._on_this_card(size), dtype)

        arguments = {param.name: param for param in self.source.params}
        arguments |= {each.name: value(each.value, DType(each.dtype)) for each in rung.plan.computed}
        programs = [
            _Program(
                self.b,
                function,
                [arguments[name] for name in step.arguments],
                [*map(value, step.grid)],
                None if any(rung is each for each in self.own) else step.num_stages,
            )
            for step, function in zip(rung.plan.steps, rung.functions, strict=True)
        ]
        if not _keeps_grid(rung):
            self._share(programs)
        elif self.is_dealt:
            self._stand_in(programs[0].at)
        else:
            programs[0].at(self.ids)
        return [self.b.mask(True)]

    def _stand_in(self, program: Callable[[Sequence[Value]], object]) -> None:
        """Runs this worker's own program, and then those of the spares at the same position in the following runs."""
        b, (x, y, z), (across, down, _), run = self.b, self.ids, self.sizes, 2**self.deal.run_bits
        # A grid that is too large to count has no halvings.
        left = b.apply(Opcode.MAX, b.apply(Opcode.CDIV, b.sub(self.count, self.number), run), 1)

        def turn(index: Value) -> list[Value]:
            moved = b.add(x, b.mul(index, run))

            def carried() -> list[Value]:
                rows, column = self._divided(moved, across)
                planes, row = self._divided(b.add(y, rows), down)
                return [column, row, b.add(z, planes)]

            program(b.if_(b.less(moved, across), lambda: [moved, y, z], carried))
            return []

        b.for_(
            b.const(0), b.apply(Opcode.MIN, left, b.apply(Opcode.SHL, 1, self.halvings)), [], turn, stages=1
        )

    def _share(self, programs: Sequence[_Program]) -> None:
        """Runs a worker's share of the steps.

        Their grids are numbered as one range, which the workers take round-robin.
        """
        b = self.b
        counts = [b.mul(b.mul(each.grid[0], each.grid[1]), each.grid[2]) for each in programs]
        ends = list(itertools.accumulate(counts, b.add, initial=b.const(0)))
        first, workers = self._first_number(ends[-1])
        turns = [self._turns_below(end, first, workers) for end in ends[1:]]
        for program, start, begin, end in zip(programs, ends, [ends[0], *turns], turns, strict=False):

            def turn(index: Value, program: _Program = program, start: Value = start) -> list[Value]:
                number, ids = b.sub(b.add(first, b.mul(index, workers)), start), []
                for axis, size in enumerate(program.grid):
                    is_last = all(later.constant == 1 for later in program.grid[axis + 1 :])
                    number, digit = (b.const(0), number) if is_last else self._divided(number, size)
                    ids.append(digit)
                return program.at(ids)

            b.for_(begin, end, [], turn, stages=1)

    def _first_number(self, total: Value) -> tuple[Value, Value]:
        """This worker's first program number, which is `total` or more if it has no work, and the number of workers."""
        b, bits, run = self.b, self.deal.run_bits, 2**self.deal.run_bits
        shift, lane = b.add(self.halvings, bits), b.apply(Opcode.AND, self.number, run - 1)
        runs, own = b.apply(Opcode.SHR, self.count, shift), b.apply(Opcode.SHR, self.number, shift)
        in_last = b.apply(Opcode.MIN, b.sub(self.count, b.apply(Opcode.SHL, runs, shift)), run)
        workers = b.add(b.mul(runs, run), in_last)
        if not self.deal.is_spread:
            return b.add(b.mul(own, run), lane), workers
        # Leave out the last quarter of the runs, so that the last workers finish while those spares are still being
        # launched.
        needed = b.apply(Opcode.MAX, b.apply(Opcode.CDIV, total, run), 1)
        gap, _ = self._divided(b.sub(runs, b.apply(Opcode.SHR, runs, 2)), needed)
        place, rest = self._divided(own, b.apply(Opcode.MAX, gap, 1))
        return b.select(b.apply(Opcode.EQ, rest, 0), b.add(b.mul(place, run), lane), total), workers

    def _turns_below(self, end: Value, first: Value, workers: Value) -> Value:
        b = self.b
        return self._divided(b.add(b.apply(Opcode.MAX, b.sub(end, first), 0), b.sub(workers, 1)), workers)[0]

    def _divided(self, dividend: Value, divisor: Value) -> tuple[Value, Value]:
        """The quotient and the remainder.

        Neither operand is negative, and unsigned division takes half the instructions.
        """
        b = self.b
        quotient = b.cast(
            b.apply(Opcode.DIV, b.cast(dividend, DType.U32), b.cast(divisor, DType.U32)), DType.I32
        )
        return quotient, b.sub(dividend, b.mul(quotient, divisor))


class _Program(Rewriter):
    """Inlines a step's body, with the program ids and grid sizes of that step's own grid."""

    def __init__(
        self,
        b: Builder,
        function: Function,
        arguments: Sequence[Value],
        grid: Sequence[Value],
        stages: int | None,
    ) -> None:
        super().__init__(b)
        self.function, self.arguments, self.grid = function, arguments, grid
        self.stages = stages
        """Triton has one `num_stages` for a function, which goes to the last rungs.

        The others set it on their loops.
        """

    def at(self, ids: Sequence[Value]) -> list[Value]:
        self.ids = ids
        return self.inline(self.function.body, self.arguments)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code in (Opcode.PROGRAM_ID, Opcode.NUM_PROGRAMS):
            return [(self.ids if op.code is Opcode.PROGRAM_ID else self.grid)[op.attrs["axis"]]]
        is_pipeline = op.code is Opcode.FOR and any(inner.code is Opcode.DOT for inner in op.regions[0].ops)
        if is_pipeline and "stages" not in op.attrs and self.stages:
            return self.copy(replace(op, attrs=op.attrs | {"stages": self.stages}))
        return self.copy(op)
