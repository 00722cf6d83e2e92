"""Chooses a package's variants for a kernel with optional pointers: a ladder for each likely set of given pointers.

The last rungs test the pointers at run time, and so serve the sets that there was no room for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice

from ..ir import expr
from ..ir.analysis.structure import Structure
from ..ir.expr import Expr, Leaves
from ..ir.nodes import Function
from ..ir.optional import is_presence
from ..ir.plans import Variant
from .ladder import Planner, brief_ladder, short_ladder
from .shared.facts import Fact, Judge

Ladder = Callable[[Planner], list[Judge]]
_MOST_MIXED = 6
"""The most ladders for launches that give some optional pointers and not others.

That covers every case for up to three.
"""


@dataclass(frozen=True, eq=False)
class WithOptions:
    """A judge like its rung, for the launches whose optional pointers' flags have these values."""

    rung: Judge
    flags: Leaves
    granted: set[Expr] = field(default_factory=set, init=False)
    """The facts about those flags."""

    def __call__(self, kind: Fact, condition: Expr) -> bool:
        if kind is not Fact.OPTION:
            return self.rung(kind, condition)
        if all(leaf in self.flags for leaf in expr.leaves_of(condition)) and expr.holds(
            condition, self.flags
        ):
            self.granted.add(condition)
        return condition in self.granted


def flags_of(function: Function) -> list[Expr]:
    """The presence flag of each optional pointer that the kernel tests."""
    optional = [param for param in function.params if is_presence(param.name)]
    users = Structure(function).users if optional else {}
    return [expr.arg(param.name) for param in optional if users[param]]


def option_ladder(plan: Planner, function: Function, whole: Ladder) -> list[Judge]:
    """The ladder of a kernel with optional pointers. `whole` makes the ladder of a kernel that has none."""
    if not (flags := flags_of(function)):
        return whole(plan)
    mixed = [*islice(mixed_choices(flags), _MOST_MIXED + 1)]
    choices: list[tuple[Leaves, Ladder]] = [
        (dict.fromkeys(flags, 1), whole),
        (dict.fromkeys(flags, 0), whole),
    ]
    choices += [(each, brief_ladder) for each in mixed[:_MOST_MIXED]]
    judges: list[Judge] = [judge for choice, ladder in choices for judge in for_choice(plan, choice, ladder)]
    testing = short_ladder(plan)
    return judges + (testing if len(mixed) > _MOST_MIXED else testing[-1:])


def mixed_choices(flags: Sequence[Expr]) -> Iterator[Leaves]:
    """The settings of the flags in which only some pointers are given, those that leave out fewest first."""
    for count in range(1, len(flags)):
        for missing in combinations(flags, count):
            yield {flag: int(flag not in missing) for flag in flags}


def for_choice(plan: Planner, flags: Leaves, ladder: Ladder) -> list[WithOptions]:
    made: dict[int, WithOptions] = {}

    def plan_with_flags(rung: Judge) -> Variant:
        variant = plan(judge := made.setdefault(id(rung), WithOptions(rung, flags)))
        guard = tuple(fact for fact in variant.plan.guard if fact not in judge.granted)
        return variant._replace(plan=variant.plan._replace(guard=guard))

    return [made[id(rung)] for rung in ladder(plan_with_flags)]
