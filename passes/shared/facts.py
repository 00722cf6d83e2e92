"""Facts: the conditions that passes may assume of a launch, such as that a pointer is aligned.

A pass asks for a fact, and a judge grants or refuses it. Every granted fact goes into the plan's guard, which is
checked at each launch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto

from ...ir import expr
from ...ir.analysis.intervals import Intervals, within
from ...ir.expr import Expr


class Fact(Enum):
    """The kind of a fact. A package has no launch to look at, so its judges decide by the kind."""

    ALIGNED = auto()
    """An address is a multiple of 16 bytes."""
    DIVISIBLE = auto()
    """A length or a stride is a whole number of 16-byte vectors."""
    ROW_MAJOR = auto()
    """The last stride is 1."""
    COLUMN_MAJOR = auto()
    OPTION = auto()
    """An optional pointer or a gradient is given, or is not."""
    INCIDENTAL = auto()
    """The condition is useful when it holds, but is no more likely true than false."""
    APART = auto()
    """Accesses do not overlap."""
    RANGE = auto()
    """Sizes are positive, and too small to overflow."""
    PROFIT = auto()
    """The rewrite is correct either way, and pays at these sizes."""
    LARGE = auto()
    """Like PROFIT, but a launch for which it fails is too small to deserve a variant in a package."""
    TILING = auto()
    """Like PROFIT, but it picks one of a product's schedules, and a package wants a variant for each."""
    SLIGHT = auto()
    """Like PROFIT, but it wins a few percent, and only where all else is at its best."""


Judge = Callable[[Fact, Expr], bool]


def assume_nothing(kind: Fact, condition: Expr) -> bool:
    return False


def judge_by_launch(leaves: expr.Leaves) -> Judge:
    return lambda kind, condition: expr.holds(condition, leaves)


def _divisors(value: Expr) -> Iterator[Expr]:
    """The non-constant divisors that evaluating the expression always divides by. Byte ranges have none."""
    if isinstance(value, tuple) and value[0] not in expr.LEAVES and value[0] != "disjoint":
        for operand in value[1:2] if value[0] in expr.LAZY_OPERATORS else value[1:]:
            yield from _divisors(operand)
        if value[0] in expr.DIVISIONS and isinstance(value[2], tuple):
            yield value[2]


def _nonzero_by(fact: Expr) -> list[Expr]:
    match fact:
        case ("<=", 1, value) | ("!=", value, 0):
            return [value, *_divisors(fact)]
    return list(_divisors(fact))


class Facts:
    """The facts of one plan. A granted fact stays in the guard, unless it was asked within an attempt that declined."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.intervals = Intervals()
        self._guard: dict[Expr, list[Expr]] = {}
        """The granted facts, each with the values that it proves to be nonzero."""
        self._checked_elsewhere: set[Expr] = set()
        self._refused: dict[Expr, None] = {}

    @property
    def guard(self) -> tuple[Expr, ...]:
        return tuple(self._guard)

    @property
    def refused(self) -> tuple[Expr, ...]:
        """The facts that the judge refused. A launch in which one of them holds may deserve a better plan."""
        return tuple(self._refused)

    def take_for_granted(self, conditions: Iterable[Expr]) -> None:
        """Assumes the conditions with no guard, since the contract refuses every launch that breaks them."""
        self._checked_elsewhere.update(conditions)

    def assume(self, kind: Fact, condition: Expr) -> bool:
        """Asks the judge for the condition, and adds it to the guard if it is granted.

        The guard then also proves that it is defined.
        """
        if condition in self._checked_elsewhere:
            return True
        new = [part for part in self._simplified(condition) if not self._is_known(part)]
        if not new:
            return True
        if 0 in new:
            return False
        if (wanted := expr.all_of(*new)) in self._refused:
            return False
        if self._judge(kind, wanted):
            self._guard |= {part: _nonzero_by(part) for part in new}
            return True
        self._refused[wanted] = None
        return False

    @contextmanager
    def withdrawn_on(self, failure: type[Exception]) -> Iterator[None]:
        """Withdraws the facts that the block was granted, if it raises `failure`. Passes use `Draft.attempt`."""
        size = len(self._guard)
        try:
            yield
        except failure:
            self._withdraw_from(size)
            raise

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Withdraws the block's facts when it ends, so the block must build nothing that relies on them."""
        size = len(self._guard)
        yield
        self._withdraw_from(size)

    def _withdraw_from(self, size: int) -> None:
        while len(self._guard) > size:
            self._guard.popitem()

    def _simplified(self, condition: Expr) -> Sequence[Expr]:
        """The condition's simplified conjuncts.

        One that could fail only by dividing by zero becomes a test of the divisor.
        """
        parts = expr.parts_of(self.intervals.simplify(condition))
        if all(map(self.intervals.is_always_defined, parts)):
            return parts
        needed = dict.fromkeys(divisor for part in parts for divisor in _divisors(part))
        shown = set[Expr]().union(*self._guard.values())
        parts = expr.parts_of(self.intervals.simplify(expr.all_of(*parts), frozenset(shown).union(needed)))
        shown.update(*map(_nonzero_by, parts))
        lost = [d for d in needed if d not in shown and within((0, 0), self.intervals.of(d))]
        return [*(expr.apply("!=", divisor, 0) for divisor in lost), *parts]

    def _is_known(self, condition: Expr) -> bool:
        """Whether the guard plainly implies the condition."""
        if isinstance(condition, int):
            return bool(condition)
        if condition in self._guard or condition in self._checked_elsewhere:
            return True
        for alternative in condition[1:] if condition[0] == "or" else ():
            if self._is_known(alternative):
                return True
            if not self.intervals.is_always_defined(alternative):
                break
        return False
