"""Raises one store or atomic."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ....ir import expr
from ....ir.expr import Expr
from ....ir.formulas import (
    FALSE,
    TRUE,
    Apply,
    Argument,
    Index,
    Load,
    Term,
    Write,
    credit,
    walk,
)
from ....ir.nodes import Op
from ....ir.opcodes import Opcode
from ...shared.context import Declined, Draft
from ...shared.facts import Fact
from .algebra import Algebra
from .bounds import Ranges, is_host, on_host
from .boxes import Scope
from .finishing import Finisher, split_offsets
from .one_to_one import demand_one_to_one
from .reading import Effect, Reader
from .substitution import rewritten
from .sum_boxes import SumScope
from .terms import Below, Sum, conjuncts


class Raised(NamedTuple):
    effect: Effect
    box: tuple[Index, ...]
    write: Write


def joined(algebra: Algebra, effects: list[Effect]) -> list[Effect]:
    """Merges two stores to one place under opposite conditions into one store of a selected value."""
    for (first, a), (second, b) in itertools.combinations(enumerate(effects), 2):
        if (a.place, a.variables) != (b.place, b.variables) or Opcode.ATOMIC in (a.op.code, b.op.code):
            continue
        common = [each for each in conjuncts(a.given) if each in conjuncts(b.given)]
        ours, theirs = (algebra.both(*(c for c in conjuncts(x.given) if c not in common)) for x in (a, b))
        if algebra.negation(ours) is theirs or algebra.negation(theirs) is ours:
            one = a._replace(given=algebra.both(*common), value=algebra.select(ours, a.value, b.value))
            return joined(
                algebra, [one if i == first else each for i, each in enumerate(effects) if i != second]
            )
    return effects


def raise_effect(draft: Draft, reader: Reader, finisher: Finisher, effect: Effect) -> Raised | None:
    """Raises one store or atomic. Returns None if this launch never makes it."""
    algebra, op, kind = reader.algebra, effect.op, effect.op.attrs.get("kind")
    for condition in conjuncts(effect.given):
        truth = _on_host(algebra.ranges, condition)
        if truth is not None and draft.context.assume(Fact.INCIDENTAL, expr.negation(truth)):
            return None
    scope = Scope(algebra, effect.variables, effect.given, [effect.value, effect.place])
    try:
        scope.settle()
        if scope.given is FALSE:
            return None
        if kind:
            _gather_addends(scope, op)
        scope.terms = _with_settled_sums(draft, algebra, scope.terms)
        scope.settle()
        _demand_true(scope, has_host=draft.context.has_host)
        _drop_repeats(scope)
        value, place = scope.terms
        offset, others = split_offsets(algebra, place)
        if others:
            raise Declined("where it writes does not follow from the launch")
        box = demand_one_to_one(algebra.ranges, offset, scope.variables)
        names = finisher.named(box, scope.terms, {})
        (pointer,) = draft.indices.roots(op.operands[0])
        write = Write(pointer, finisher.polynomial(offset, names), finisher.term(value, names), kind, op.span)
    except Declined as declined:
        raise Declined(str(declined), declined.op or op) from None
    return Raised(effect, tuple(names[variable] for variable in box), write)


def _on_host(ranges: Ranges, condition: Term) -> Expr | None:
    """The condition as a host expression, or None unless it is the same for the whole launch."""
    match condition:
        case Below() if is_host(condition.polynomial):
            return expr.apply("<", on_host(condition.polynomial), 0)
        case Argument():
            return expr.apply("!=", expr.arg(condition.param.name), 0)
        case Apply(code=Opcode.AND | Opcode.OR | Opcode.NOT):
            parts = [known for part in condition.operands if (known := _on_host(ranges, part)) is not None]
            return expr.apply(str(condition.code), *parts) if len(parts) == len(condition.operands) else None
    return None


def _gather_addends(scope: Scope, op: Op) -> None:
    """Turns the atomics of all the points that update one element into a single sum."""
    algebra, placing, kind = scope.algebra, scope.terms[1].free, op.attrs["kind"]
    summed = [variable for variable in scope.variables if variable not in placing]
    inner = [each for each in conjuncts(scope.given) if not each.free.isdisjoint(summed)]
    if any(not each.free.issubset(summed) for each in inner):
        raise Declined("its mask is not a box")
    scope.terms[0] = algebra.total(kind, summed, algebra.both(*inner), scope.terms[0])
    credit(algebra.spans, scope.terms[0], op.span)
    scope.given = algebra.both(*(each for each in conjuncts(scope.given) if each not in inner))
    scope.variables = [variable for variable in scope.variables if variable in placing]


def _with_settled_sums(draft: Draft, algebra: Algebra, terms: Sequence[Term]) -> list[Term]:
    def settled(term: Term) -> Term:
        return SumScope(algebra, term).settled() if isinstance(term, Sum) else term

    # Twice, since the value of a sum's padding may be a sum itself.
    for _ in range(2):
        terms = rewritten(algebra, terms, after=settled)
    sides = [side for each in walk(terms) if isinstance(each, Sum) and each.precision for side in each.bodies]
    masks = [each for load in walk(sides) if isinstance(load, Load) for each in conjuncts(load.mask)]
    # A descriptor of a whole batch masks an operand by other indices than its own, but that mask is seldom false.
    kind = Fact.INCIDENTAL if draft.context.has_host else Fact.RANGE
    idle = [
        mask
        for mask in dict.fromkeys(masks)
        if isinstance(mask, Below)
        and (bounds := algebra.ranges.bounds(mask.polynomial))
        and draft.context.assume(kind, expr.apply("<", on_host(bounds[1]), 0))
    ]
    return rewritten(algebra, terms, known=dict.fromkeys(idle, TRUE), after=settled) if idle else list(terms)


def _demand_true(scope: Scope, *, has_host: bool) -> None:
    """Demands that the rest of a write's mask holds over its whole box.

    A foreign host's plan has no launch to look at, and takes that to be likely.
    """
    ranges = scope.ranges
    demand = ranges.doubtful.append if has_host else ranges.demand
    for condition in conjuncts(scope.given):
        if isinstance(condition, Below) and (bounds := ranges.bounds(condition.polynomial)):
            demand(expr.apply("<", on_host(bounds[1]), 0))
        elif (truth := _on_host(ranges, condition)) is not None:
            ranges.demand(truth)
        else:
            raise Declined("its mask is not a box")


def _drop_repeats(scope: Scope) -> None:
    """Drops a digit of the program id that the address lacks, if the grid gives that digit only one value."""
    for variable in [each for each in scope.variables if each not in scope.terms[1].free]:
        if all(leaf[0] != "grid" for leaf in expr.leaves_of(variable.extent)):
            raise Declined("it writes an element more than once")
        scope.ranges.doubtful.append(expr.equal(variable.extent, 1))
        scope.drop(variable)
