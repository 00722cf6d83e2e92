"""A package's variants for a derived kernel: a ladder for each likely choice of the gradients that are asked for.

The last rungs test each gradient at run time, and so serve the other choices. They keep the forward kernel's tiles.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from ..ir import expr
from ..ir.derived import NO_PROGRAMS, runs_without_programs
from ..ir.expr import Expr, Leaves
from ..ir.nodes import Function
from ..ir.optional import presence_of
from ..ir.signature import Derivation
from .ladder import Planner, Rung, regular_rung, short_ladder, without_needless
from .option_ladder import Ladder, WithOptions, flags_of, for_choice, mixed_choices
from .shared.facts import Fact, Judge

_MOST_OTHERS = 5


def without_programs(kind: Fact, condition: Expr) -> bool:
    """The judge for an empty grid."""
    return condition == NO_PROGRAMS


def gradient_ladder(plan: Planner, function: Function, whole: Ladder, few: Ladder | None) -> list[Judge]:
    """`whole` makes the ladder for all the gradients, and `few` that for another choice, if those get any."""
    derivation, flags = function.derivation, flags_of(function)
    assert derivation
    usual = [dict.fromkeys(flags, given) for given in ((1, 0) if flags else (1,))]
    choices = [(_choice(derivation, options), whole) for options in usual]
    if few:
        others = [_choice(derivation, options, each) for each in _left_out(derivation) for options in usual]
        others[4:4] = [_choice(derivation, options) for options in islice(mixed_choices(flags), 2)]
        for each in others:
            is_new = all(each != known for known, _ in choices)
            has_work = any(each[expr.extent(gradient)] for _, gradient in derivation.inputs)
            if is_new and has_work and len(choices) < len(usual) + _MOST_OTHERS:
                choices.append((each, few))
    judges = [judge for choice, ladder in choices for judge in for_choice(plan, choice, ladder)]
    if few and derivation.overwrite:
        judges += for_choice(plan, choices[0][0], lambda plan: _partly_reached(plan, few))
    if few:
        judges[:0] = reading_outputs(plan, function, few)
    first: list[Judge] = [without_programs] if runs_without_programs(derivation) else []
    last = short_ladder(plan)
    return [*first, *filter(_assumes_something, judges), *(last if few else last[-1:])]


def _choice(derivation: Derivation, options: Leaves, left_out: Sequence[str] = ()) -> Leaves:
    """An optional buffer that is not given has no gradient either."""
    extents = {
        expr.extent(gradient): int(gradient not in left_out and options.get(expr.arg(presence_of(name)), 1))
        for name, gradient in (*derivation.outputs, *derivation.inputs)
    }
    return {**options, **extents}


def _left_out(derivation: Derivation) -> Iterator[tuple[str, ...]]:
    """The likeliest first. A first layer needs no gradient of its data, and a frozen one none of its weights."""
    inputs, outputs = (
        tuple(gradient for _, gradient in each) for each in (derivation.inputs, derivation.outputs)
    )
    singles = ((each,) for each in inputs[1:])
    found = [inputs[:1], inputs[1:], outputs[1:], *singles] if len(inputs) > 1 else [outputs[1:]]
    return filter(None, dict.fromkeys(found))


def reading_outputs(plan: Planner, function: Function, few: Ladder) -> list[WithOptions]:
    """For callers that pass what the forward kernel wrote, if reading that saves work."""
    assert function.derivation
    choice = _choice(function.derivation, dict.fromkeys(flags_of(function), 1))
    kept = {expr.extent(param.name): 1 for param in function.params if param.type.is_pointer}
    reads = {expr.at_most(1, leaf) for leaf in kept if leaf not in choice}
    judges = for_choice(plan, {**kept, **choice}, few)
    return [judge for judge in judges if not reads.isdisjoint(plan(judge).plan.guard)]


def _partly_reached(plan: Planner, few: Ladder) -> list[Judge]:
    """For a kernel that reads only part of an input, so that the rest of its gradient has to be zeroed."""
    rung = next((each for each in reversed(few(plan)) if isinstance(each, Rung)), regular_rung())
    fills = [
        fact
        for fact in rung.asked
        if isinstance(fact, tuple)
        and fact[0] == "=="
        and isinstance(fact[2], tuple)
        and fact[2][0] == "extent"
    ]
    if not fills:
        return []
    loose = replace(rung, false=rung.false.union(fills))
    return without_needless(plan, [loose, replace(loose, odd=None)])


def _assumes_something(judge: WithOptions) -> bool:
    return not isinstance(judge.rung, Rung) or bool(judge.rung.likely)
