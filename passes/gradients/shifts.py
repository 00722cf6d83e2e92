"""Finds the maxima that a kernel subtracts only to keep `exp` in range, such as `m` in a softmax's `exp(x - m)`.

Such a *shift* cancels out of every result, so no gradient need pass through it. To prove that, the analysis adds an
unknown *amount* to each candidate, and follows how every later value changes: its *motion*. That is either a sum of
those amounts, or a factor that is the exponential of such a sum. A candidate is a shift if nothing that the kernel
stores changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ...ir.analysis.structure import Structure
from ...ir.builder import splatted
from ...ir.dtypes import DType
from ...ir.nodes import Block, Op, Value, loop_body, loop_carried, loop_inits
from ...ir.opcodes import COMPARISONS, LOOPS, WRITES, Combine, Opcode
from .stand_ins import is_unseen

_DEEPEST = 4
"""The limit on a loop nest's depth.

Each loop's body is analysed several times for each pass over the loop around it.
"""
_NATURAL_LOGS = {Opcode.EXP: 1.0, Opcode.LOG: 1.0, Opcode.EXP2: math.log(2), Opcode.LOG2: math.log(2)}


class Amount(NamedTuple):
    """The unknown that was added to one candidate, times some scalars."""

    of: Value
    axes: tuple[int | None, ...]
    """For each axis of `of` that is longer than 1, the axis that it has become."""
    factors: tuple[Value, ...] = ()


class Motion(NamedTuple):
    amounts: Mapping[Amount, float]
    """A weighted sum. It is empty for a value that does not move."""
    is_factor: bool = False
    """Whether the value is multiplied by the sum's exponential, and not increased by the sum."""
    spoilt: frozenset[Value] = frozenset()
    """The candidates whose amounts change the value in some other way."""

    @property
    def causes(self) -> frozenset[Value]:
        return self.spoilt.union(amount.of for amount in self.amounts)


STILL, _UNDECIDED = Motion({}), Motion({})
"""`_UNDECIDED` is a total during the first pass over its loop. It takes the motion of whatever is added to it."""


class Shifts(NamedTuple):
    values: set[Value]
    motions: Mapping[Value, Motion]


def find_shifts(structure: Structure, observed: Collection[Value]) -> Shifts:
    """The kernel's shifts. `observed` are the buffers whose contents matter."""
    candidates = {op.result for op in structure.ops if _is_extreme(op, structure)}
    is_shallow = all(len(structure.loops_around(op)) < _DEEPEST for op in structure.having(*LOOPS))
    while candidates and is_shallow and structure.having(Opcode.EXP, Opcode.EXP2):
        trial = _Trial(structure, candidates, observed)
        trial.follow(structure.function.body)
        if not trial.noticed:
            return Shifts(candidates, trial.motions)
        candidates = candidates - {trial.origins.get(each, each) for each in trial.noticed}
    return Shifts(set(), {})


def shift_slots(loop: Op, shifts: Collection[Value]) -> list[int]:
    body = loop_body(loop)
    return [slot for slot, value in enumerate(body.yields) if value in shifts and value.op in body.ops]


def _is_extreme(op: Op, structure: Structure) -> bool:
    """Whether the op is a float maximum or minimum, as a reduction or as a loop's running value."""
    if op.code is Opcode.REDUCE:
        return op.attrs["kind"] in (Combine.MAX, Combine.MIN) and op.result.dtype.is_float
    if op.code not in (Opcode.MAX, Opcode.MIN) or not op.result.dtype.is_float:
        return False
    loop = structure.parent.get(op)
    return loop is not None and loop.code in LOOPS and op.result in loop_body(loop).yields


def _own_motion(value: Value) -> Motion:
    return Motion(
        {Amount(value, tuple(axis if size > 1 else None for axis, size in enumerate(value.shape))): 1}
    )


def _spoilt(*motions: Motion) -> Motion:
    causes = frozenset[Value]().union(*(motion.causes for motion in motions))
    return Motion({}, spoilt=causes) if causes else STILL


def _summed(a: Motion, b: Motion, sign: float, dtype: DType) -> Motion:
    amounts = dict(a.amounts)
    # A constant such as log2(e) has been rounded, so weights cancel only that far.
    rounding = 1e-14 if dtype is DType.F64 else 1e-6
    for amount, weight in b.amounts.items():
        total = amounts.pop(amount, 0) + sign * weight
        if abs(total) > rounding * abs(sign * weight):
            amounts[amount] = total
    return Motion(amounts, a.is_factor or b.is_factor)


def _changed(motion: Motion, change: Callable[[Amount], Amount | None]) -> Motion:
    """The motion with `change` applied to each amount. An amount that becomes None is dropped."""
    amounts: dict[Amount, float] = {}
    for amount, weight in motion.amounts.items():
        if new := change(amount):
            amounts[new] = amounts.get(new, 0) + weight
    return motion._replace(amounts=amounts) if motion.amounts else motion


def _renamed(motion: Motion, names: Mapping[Value, Value | None]) -> Motion:
    return _changed(
        motion, lambda each: each._replace(of=new) if (new := names.get(each.of, each.of)) else None
    )


def _with_axes(motion: Motion, moved: Callable[[int], int | None]) -> Motion:
    """The motion with its axes renumbered. It is spoilt if it varies along an axis that maps to None."""
    lost = {
        each.of for each in motion.amounts for axis in each.axes if axis is not None and moved(axis) is None
    }
    if lost:
        return Motion({}, spoilt=frozenset(lost))
    return _changed(
        motion, lambda each: each._replace(axes=tuple(None if a is None else moved(a) for a in each.axes))
    )


def _is_fixed_point(value: Value, motion: Motion) -> bool:
    """Whether the motion leaves this constant unchanged: zero under any factor, and infinity under any sum."""
    constant = value.constant
    return constant is not None and (constant == 0 if motion.is_factor else math.isinf(constant))


class _Trial:
    def __init__(self, structure: Structure, candidates: set[Value], observed: Collection[Value]) -> None:
        self.structure, self.candidates, self.observed = structure, candidates, observed
        self.motions: dict[Value, Motion] = {}
        self.origins: dict[Value, Value] = {}
        """For each carried value or result of a loop, the candidate that it comes from."""
        self.noticed: set[Value] = set()

    def __getitem__(self, value: Value) -> Motion:
        return self.motions.get(value, STILL)

    def follow(self, block: Block) -> None:
        for op in block.ops:
            if op.code in LOOPS:
                self._loop(op)
            elif op.code is Opcode.IF:
                self._notice(op.operands)
                for region in op.regions:
                    self.follow(region)
                for result, *sides in zip(op.results, *(region.yields for region in op.regions), strict=True):
                    self.motions[result] = self._either(*sides)
            elif op.code in WRITES and any(
                each in self.observed for each in self.structure.roots(op.operands[0])
            ):
                self._notice(op.operands)
            elif len(op.results) == 1 and not op.regions:
                self.motions[op.result] = (
                    _own_motion(op.result) if op.result in self.candidates else self._of(op)
                )
            else:
                used = (self[operand] for inner in op.walk() for operand in inner.operands)
                self.motions.update(dict.fromkeys(op.results, _spoilt(*used)))

    def _notice(self, values: Sequence[Value]) -> None:
        self.noticed.update(*(self[value].causes for value in values))

    def _alike(self, a: Motion, b: Motion, dtype: DType) -> Motion:
        if _UNDECIDED is a or _UNDECIDED is b:
            return b if a is _UNDECIDED else a
        if a.spoilt or b.spoilt:
            return Motion({}, spoilt=a.spoilt | b.spoilt)
        if a.amounts and b.amounts and a.is_factor != b.is_factor:
            return _spoilt(a, b)
        gap = _summed(a, b, -1, dtype)
        return _spoilt(gap) if gap.amounts else a

    def _either(self, a: Value, b: Value) -> Motion:
        for fixed, other in ((a, b), (b, a)):
            if _is_fixed_point(fixed, self[other]):
                return self[other]
        return self._alike(self[a], self[b], a.dtype)

    def _of(self, op: Op) -> Motion:
        operands, dtype = op.operands, op.result.dtype
        motions = [self[each] for each in operands]
        if spoilt := frozenset[Value]().union(*(motion.spoilt for motion in motions)):
            return Motion({}, spoilt=spoilt)
        if not any(motion.amounts for motion in motions):
            return STILL
        first, axis = motions[0], op.attrs.get("axis", 0)
        match op.code:
            case Opcode.ADD | Opcode.SUB:
                return self._sum(first, operands[1], -1 if op.code is Opcode.SUB else 1, operands[0])
            case Opcode.NEG:
                return first if first.is_factor else _summed(STILL, first, -1, dtype)
            case Opcode.MUL | Opcode.DIV | Opcode.DIV_RN:
                return self._product(*operands, divides=op.code is not Opcode.MUL)
            case Opcode.FMA:
                product = self._product(operands[0], operands[1], divides=False)
                return product if product.spoilt else self._sum(product, operands[2], 1)
            case Opcode.EXP | Opcode.EXP2 if not first.is_factor:
                return _summed(STILL, first, _NATURAL_LOGS[op.code], dtype)._replace(is_factor=True)
            case Opcode.LOG | Opcode.LOG2 if first.is_factor:
                return _summed(STILL, first, 1 / _NATURAL_LOGS[op.code], dtype)._replace(is_factor=False)
            case Opcode.CAST | Opcode.BROADCAST if dtype.is_float:
                return first
            case Opcode.EXPAND_DIMS:
                return _with_axes(first, lambda old: old + (old >= axis))
            case Opcode.TRANSPOSE:
                return _with_axes(first, op.attrs["order"].index)
            case Opcode.RESHAPE:
                return _with_axes(first, lambda old: None)
            case Opcode.REDUCE if first.is_factor or op.attrs["kind"] != Combine.ADD:
                return _with_axes(first, lambda old: None if old == axis else old - (old > axis))
            case Opcode.DOT if first.is_factor and not motions[1].amounts:
                inner = op.result.type.rank - 1
                product = _with_axes(first, lambda old: None if old == inner else old)
                return product if product.spoilt else self._sum(product, operands[2], 1)
            case code if code in COMPARISONS and _is_fixed_point(operands[1], first):
                return STILL
            case Opcode.SELECT:
                return self._selected(op.result, *operands)
        return _spoilt(*motions)

    def _sum(self, first: Motion, second: Value, sign: float, first_value: Value | None = None) -> Motion:
        other = self[second]
        if not any(motion.is_factor and motion.amounts for motion in (first, other)):
            return _summed(first, other, sign, second.dtype)._replace(is_factor=False)
        if second.constant == 0 or (first_value and first_value.constant == 0):
            return first if second.constant == 0 else other
        return self._alike(first, other, second.dtype)

    def _product(self, a: Value, b: Value, *, divides: bool) -> Motion:
        if self[a] is _UNDECIDED or self[b] is _UNDECIDED:
            return _UNDECIDED
        if all(self[each].is_factor or not self[each].amounts for each in (a, b)):
            return _summed(self[a], self[b], -1 if divides else 1, a.dtype)
        for moving, fixed in [(a, b)] if divides else [(a, b), (b, a)]:
            scalar = None if self[fixed].amounts else splatted(fixed)
            if scalar and (constant := scalar.constant) and math.isfinite(constant):
                return _summed(STILL, self[moving], 1 / constant if divides else constant, a.dtype)
            holder = scalar and (scalar.op or self.structure.owner.get(scalar))
            is_steady = not holder or not (self.structure.loops_around(holder) or holder.code in LOOPS)
            if scalar and is_steady and not divides:
                return self._times(self[moving], scalar)
        return _spoilt(self[a], self[b])

    def _times(self, motion: Motion, scalar: Value) -> Motion:
        return _changed(motion, lambda each: each._replace(factors=(*each.factors, scalar)))

    def _selected(self, result: Value, condition: Value, a: Value, b: Value) -> Motion:
        """The motion of a select.

        In `if m == -inf { 0 } else { m }`, the zero is chosen only where `m` does not move either.
        """
        if test := condition.made_by(Opcode.EQ, Opcode.NE, Opcode.GT):
            (tested, bound), (kept, stand_in) = test.operands, (b, a) if test.code is Opcode.EQ else (a, b)
            is_exact = test.code is not Opcode.GT or bound.constant == -math.inf
            if (
                is_exact
                and tested is kept
                and _is_fixed_point(bound, self[kept])
                and not self[stand_in].causes
                and self._may_stand_in(result, kept)
            ):
                return self[kept]
        return self._either(a, b)

    def _may_stand_in(self, result: Value, kept: Value) -> bool:
        """Whether a stand-in is safe.

        A masked score is infinite too, and a masked total zero, in rows whose shift does move.
        """
        if self[kept].is_factor:
            return is_unseen(self.structure, result, kept, self.observed)
        while op := kept.made_by(Opcode.CAST, Opcode.BROADCAST, Opcode.EXPAND_DIMS):
            kept = op.operands[0]
        return self[kept] == _own_motion(kept)

    def _loop(self, loop: Op) -> None:
        body, carried, inits = loop_body(loop), loop_carried(loop), loop_inits(loop)
        slots = shift_slots(loop, self.candidates)
        for slot in slots:
            self.origins |= dict.fromkeys([carried[slot], loop.results[slot]], body.yields[slot])
        next_trip: dict[Value, Value | None] = {body.yields[slot]: carried[slot] for slot in slots}
        first_trip = {carried[slot]: self._only_cause(inits[slot], carried[slot]) for slot in slots}
        guesses = [_own_motion(value) if slot in slots else _UNDECIDED for slot, value in enumerate(carried)]

        def follow_body() -> list[Motion]:
            for region in loop.regions:
                self.motions.update(zip(region.args[loop.code is Opcode.FOR :], guesses, strict=True))
                self.follow(region)
            # What still moves with this iteration's incoming shift will not move with the next iteration's.
            return [
                _renamed(motion if motion.causes.isdisjoint(first_trip) else _spoilt(motion), next_trip)
                for motion in map(self.__getitem__, body.yields)
            ]

        noticed = set(self.noticed)
        first_look = follow_body()
        self.noticed = noticed
        guesses = [
            guess if slot in slots else found if found.is_factor and found.amounts else STILL
            for slot, (guess, found) in enumerate(zip(guesses, first_look, strict=True))
        ]
        while True:
            checked = [
                guess if slot in slots else self._held(loop, slot, guess, found, first_trip)
                for slot, (guess, found) in enumerate(zip(guesses, follow_body(), strict=True))
            ]
            if checked == guesses:
                break
            guesses = checked
        self._notice(loop.operands[:2] if loop.code is Opcode.FOR else loop.regions[0].yields)
        after: dict[Value, Value | None] = {carried[slot]: loop.results[slot] for slot in slots}
        self.motions.update(zip(loop.results, (_renamed(guess, after) for guess in guesses), strict=True))

    def _only_cause(self, init: Value, carried: Value) -> Value | None:
        """The earlier shift that a loop's own continues from, or None if it starts from any other value."""
        if self[init] == _own_motion(init):
            return init
        if self[init].causes:
            self.noticed.add(carried)
        return None

    def _held(
        self, loop: Op, slot: int, guess: Motion, found: Motion, first_trip: Mapping[Value, Value | None]
    ) -> Motion:
        """The guessed motion of a carried value, if the first iteration and each next one confirm it.

        Otherwise it is spoilt.
        """
        init, carried = loop_inits(loop)[slot], loop_carried(loop)
        if guess.spoilt:
            return _spoilt(guess, found)
        inner = {
            each for each in guess.causes if self.structure.is_inside(each, loop) and each not in carried
        }
        gaps = [self._alike(guess, found, init.dtype).spoilt, inner]
        if not _is_fixed_point(init, guess):
            gaps.append(self._alike(_renamed(guess, first_trip), self[init], init.dtype).spoilt)
        return Motion({}, spoilt=frozenset[Value]().union(*gaps)) if any(gaps) else guess
