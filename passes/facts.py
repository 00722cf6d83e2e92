"""What passes may assume of a launch. Whatever they are granted goes into the plan's guard."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto

from ..ir import expr
from ..ir.analysis.intervals import Intervals
from ..ir.expr import Expr


class Fact(Enum):
    """Why a condition is wanted. A package, which has no launch to look at, goes by this."""

    ALIGNED = auto()
    """An address is a multiple of 16 bytes."""
    DIVISIBLE = auto()
    """A length or a stride is a whole number of 16-byte vectors."""
    ROW_MAJOR = auto()
    """The last stride is 1."""
    COLUMN_MAJOR = auto()
    INCIDENTAL = auto()
    """Of use when it holds, but no more likely than not."""
    APART = auto()
    """Accesses do not overlap."""
    RANGE = auto()
    """Sizes are positive, and too small to overflow."""
    PROFIT = auto()
    """A rewrite is right either way, and pays at these sizes."""
    LARGE = auto()
    """Like PROFIT, but a launch for which it fails is too small to deserve a variant in a package."""


Judge = Callable[[Fact, Expr], bool]


def assume_nothing(kind: Fact, condition: Expr) -> bool:
    return False


def judge_by_launch(leaves: expr.Leaves) -> Judge:
    return lambda kind, condition: expr.holds(condition, leaves)


class Facts:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.intervals = Intervals()
        self.guard: list[Expr] = []
        self.refused: list[Expr] = []
        """A launch for which one of these holds may deserve a better plan."""

    def assume(self, kind: Fact, condition: Expr) -> bool:
        condition = self.intervals.simplify(condition)
        parts = condition[1:] if isinstance(condition, tuple) and condition[0] == "and" else (condition,)
        new = [part for part in parts if not self.are_known(part)]
        if not new:
            return True
        if 0 in new:
            return False
        if (wanted := expr.all_of(*new)) in self.refused:
            return False
        if self._judge(kind, wanted):
            self.guard += new
            return True
        self.refused.append(wanted)
        return False

    def are_known(self, condition: Expr) -> bool:
        """Whether the guard plainly implies the condition."""
        if isinstance(condition, int):
            return bool(condition)
        return condition in self.guard or (condition[0] == "or" and any(map(self.are_known, condition[1:])))
