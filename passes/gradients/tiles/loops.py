"""The adjoint of a loop.

If the adjoints of its carried values are the same in every iteration, as those of sums are, the backward loop runs in
forward order. Any other runs from the last iteration to the first. It then gets induction variables in closed form,
and other carried values from a *tape* in scratch memory, which an earlier run of the loop has filled.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ....ir.dtypes import DType
from ....ir.nodes import Block, Op, Value, loop_body, loop_carried, loop_inits
from ....ir.opcodes import Opcode
from ....ir.rewrite import needed_values
from ..activity import no_gradient
from ..repeating import has_effects, repeated
from ..rules import Adjoint
from .adjoints import Adjoints, Given, Passed, Sweeping, or_zeros
from .memory import Memory
from .tapes import Tapes


class _Way(NamedTuple):
    is_reversed: bool
    taped: tuple[int, ...] = ()


class Loops:
    def __init__(self, sweep: Sweeping, memory: Memory, tapes: Tapes) -> None:
        self.sweep, self.memory, self.tapes = sweep, memory, tapes
        self._ways: dict[tuple[Op, tuple[bool, ...]], _Way] = {}
        """How each loop is differentiated.

        Finding that builds a trial iteration, so without this cache a nest would take exponential time.
        """

    def through(self, op: Op, given: Given, adjoints: Adjoints) -> Passed:
        """Differentiates a loop.

        It keeps adding to the adjoints of what it captures, so that no second total takes registers.
        """
        earlier = {value: adjoints.pop(value, None) for value in self.sweep.captured(op)}
        loop, key = _Loop(self.sweep, op, given, earlier), (op, tuple(map(bool, given)))
        if key not in self._ways:
            is_reversed = self.memory.is_ordered(op) or not loop.keeps_its_adjoints()
            self._ways[key] = _Way(is_reversed, loop.needed_slots() if is_reversed else ())
        way = self._ways[key]
        return loop.backward(self.tapes, way.taped) if way.is_reversed else loop.forward()


class _Loop:
    def __init__(
        self, sweep: Sweeping, op: Op, given: Given, earlier: Mapping[Value, Adjoint | None]
    ) -> None:
        self.sweep, self.b, self.replay, self.op, self.given = sweep, sweep.b, sweep.forward, op, given
        self.body, self.carried, self.structure = loop_body(op), loop_carried(op), sweep.activity.structure
        if op.code is Opcode.WHILE and any(map(has_effects, op.regions[0].ops)):
            message = "a loop whose condition writes to memory cannot be differentiated"
            raise no_gradient(op, message, "move the write into the loop's body")
        self.inits = self.replay.mapped(loop_inits(op))
        self.captured, self.totals = (
            list(earlier),
            [or_zeros(self.b, earlier[each], each) for each in earlier],
        )
        self.slots = [slot for slot, value in enumerate(self.carried) if self._is_active(slot, value)]
        self.zero = self.b.const(0, op.operands[0].type) if op.code is Opcode.FOR else self.b.const(0)
        self.steps = {slot: step for slot in range(len(self.carried)) if (step := self._step(slot))}

    def _is_active(self, slot: int, carried: Value) -> bool:
        return not self.sweep.activity.active.isdisjoint([carried, self.op.results[slot]])

    def _step(self, slot: int) -> tuple[Opcode, Value] | None:
        move = self.structure.fixed_step(self.op, slot)
        if move is None:
            return None
        amount = move.operands[1]
        self.replay.rewrite_all(self.structure.makers_of(self.structure.upstream_within(amount, self.op)))
        return move.code, self.replay[amount]

    def _stepped(self, slot: int, trip: Value) -> Value:
        b, (code, amount) = self.b, self.steps[slot]
        dtype = DType.I64 if code is Opcode.ADDPTR else amount.dtype
        return b.apply(code, self.inits[slot], b.mul(b.cast(amount, dtype), b.cast(trip, dtype)))

    def _args(self, trip: Value, carried: Sequence[Value]) -> list[Value]:
        index = [self.b.add(self.replay[self.op.operands[0]], trip)] if self.op.code is Opcode.FOR else []
        return [*index, *carried]

    def _through(self, args: Sequence[Value], given: Given, so_far: Sequence[Value]) -> Adjoints:
        totals = [(value, Adjoint(total, True)) for value, total in zip(self.captured, so_far, strict=True)]
        return self.sweep.through(self.body, args, [*totals, *zip(self.body.yields, given, strict=True)])

    def _passed(self, to_inits: Given, totals: Sequence[Value]) -> Passed:
        yield from zip(loop_inits(self.op), to_inits, strict=True)
        yield from ((value, Adjoint(total, True)) for value, total in zip(self.captured, totals, strict=True))

    def keeps_its_adjoints(self) -> bool:
        with self.b.inside(Block()):
            found = self._through([Value(arg.type) for arg in self.body.args], self.given, self.totals)
        pairs = ((found.get(self.carried[slot]), self.given[slot]) for slot in self.slots)
        return all((before and before.value) is (after and after.value) for before, after in pairs)

    def forward(self) -> Passed:
        def trip(args: Sequence[Value], further: Sequence[Value]) -> Sequence[Value]:
            (number, *so_far), skipped = further, len(args) - len(self.carried)
            if skipped:
                number = self.b.sub(args[0], self.replay[self.op.operands[0]])
            # As an offset from its first value, a pointer or an index shows where the gradient goes.
            stepped = {skipped + slot: self._stepped(slot, number) for slot in self.steps}
            found = self._through([stepped.get(at, arg) for at, arg in enumerate(args)], self.given, so_far)
            totals = (found[value].value for value in self.captured)
            return [*self.replay.mapped(self.body.yields), self.b.add(number, 1), *totals]

        _, (_, *totals) = repeated(self.replay, self.op, self.inits, [self.zero, *self.totals], trip)
        return self._passed(self.given, totals)

    def _carried_adjoints(self) -> list[Value]:
        own = (or_zeros(self.b, self.given[slot], self.carried[slot]) for slot in self.slots)
        return [*own, *self.totals]

    def _by_slot(self, values: Sequence[Value]) -> Given:
        adjoints = {slot: Adjoint(value, True) for slot, value in zip(self.slots, values, strict=False)}
        return [adjoints.get(slot) for slot in range(len(self.carried))]

    def _back_through(
        self, trip: Value, known: Mapping[int, Value], adjoints: Sequence[Value]
    ) -> list[Value]:
        """Differentiates one iteration.

        A carried value that is not in `known` is one that the iteration does not use.
        """
        carried = [
            self._stepped(slot, trip) if slot in self.steps else known.get(slot) or Value(value.type)
            for slot, value in enumerate(self.carried)
        ]
        found = self._through(self._args(trip, carried), self._by_slot(adjoints), adjoints[len(self.slots) :])
        wanted = [*(self.carried[slot] for slot in self.slots), *self.captured]
        return [or_zeros(self.b, found.get(value), value) for value in wanted]

    def needed_slots(self) -> tuple[int, ...]:
        known = {slot: Value(value.type) for slot, value in enumerate(self.carried)}
        with self.b.inside(Block()) as trial:
            adjoints = [Value(each.type) for each in self._carried_adjoints()]
            trial.yields = self._back_through(Value(self.zero.type), known, adjoints)
        needed = needed_values(trial)
        return tuple(slot for slot, value in known.items() if value in needed)

    def _trips(self) -> Value:
        b = self.b
        if self.op.code is Opcode.FOR:
            start, end = self.replay.mapped(self.op.operands[:2])
            return b.select(b.less(start, end), b.sub(end, start), 0)

        def trip(args: Sequence[Value], count: Sequence[Value]) -> Sequence[Value]:
            return [*self.replay.inline(self.body, args), b.add(count[0], 1)]

        return repeated(self.replay, self.op, self.inits, [self.zero], trip)[1][0]

    def backward(self, tapes: Tapes, taped: Sequence[int]) -> Passed:
        b, trips, adjoints = self.b, self._trips(), self._carried_adjoints()
        if not taped:
            adjoints = b.for_(
                self.zero,
                trips,
                adjoints,
                lambda done, *rest: self._back_through(b.sub(b.sub(trips, 1), done), {}, rest),
            )
            return self._passed(self._by_slot(adjoints), adjoints[len(self.slots) :])

        # If the host cannot count the iterations, the tape may be too short. It then holds one stretch of them at a
        # time.
        tape = tapes.of(self.op, taped)
        length = b.cast(tape.length, trips.dtype)
        stretches = b.apply(Opcode.CDIV, trips, length)

        def advance(trip: Value, *carried: Value) -> Sequence[Value]:
            return self.replay.inline(self.body, self._args(trip, carried))

        def stretch(done: Value, *later: Value) -> Sequence[Value]:
            first = b.mul(b.sub(b.sub(stretches, 1), done), length)
            count = b.apply(Opcode.MIN, b.sub(trips, first), length)

            def record(place: Value, *carried: Value) -> Sequence[Value]:
                tape.write(place, carried)
                return advance(b.add(first, place), *carried)

            def rewind(undone: Value, *rest: Value) -> Sequence[Value]:
                place = b.sub(b.sub(count, 1), undone)
                return self._back_through(b.add(first, place), tape.read(place), rest)

            b.for_(self.zero, count, b.for_(self.zero, first, self.inits, advance), record)
            return b.for_(self.zero, count, later, rewind)

        adjoints = b.for_(self.zero, stretches, adjoints, stretch)
        return self._passed(self._by_slot(adjoints), adjoints[len(self.slots) :])
