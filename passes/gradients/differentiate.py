"""The pass that turns a forward kernel, which carries a `Derivation`, into the steps of its backward pass."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator

from ...ir import expr
from ...ir.analysis.dependence import disjoint
from ...ir.analysis.structure import Structure
from ...ir.codes import Code
from ...ir.errors import error
from ...ir.lists import parameter_of
from ...ir.nodes import Function, Value
from ...ir.opcodes import ACCESSES, READS
from ...ir.optional import presence_of
from ...ir.plans import Contract, Requirement
from ..canonical.count_loops import count_loops
from ..canonical.lift_breaks import lift_breaks
from ..canonical.select_branches import select_branches
from ..canonical.shorten_indices import shorten_indices
from ..contract import contract_of
from ..optimise.carry_scalars import carry_scalars
from ..optimise.solve_loops import solve_loops
from ..optimise.unit_strides import unit_strides
from ..shared.context import Context, Draft, Pass
from ..shared.facts import Facts, assume_nothing
from .activity import Activity
from .formulas.steps import steps_of_formulas
from .hold_shifts import hold_shifts
from .idle import idle_steps
from .request import Request
from .tiles.steps import steps_on_tiles

_PREPARE: list[Pass] = [select_branches, lift_breaks, count_loops, shorten_indices, unit_strides, solve_loops]


def differentiate(draft: Draft) -> list[Draft] | None:
    function, context = draft.function, draft.context
    if function.derivation is None:
        return None
    request, options = Request.of(function, context), context.options
    if not context.has_programs:
        return idle_steps(draft, request)
    draft = _after(draft, _PREPARE)
    if options.optimize and not options.sanitize and "schedule_formulas" not in options.disabled:
        with draft.attempt(function.span):
            held = hold_shifts(draft, request, on_tiles=False)
            if steps := steps_of_formulas(held, request, buffers_needed(function)):
                return steps
    draft = _after(draft, [carry_scalars] if options.optimize else [])
    return steps_on_tiles(hold_shifts(draft, request, on_tiles=True), request)


def _after(draft: Draft, passes: Iterable[Pass]) -> Draft:
    for each in passes:
        changed = None if each.__name__ in draft.context.options.disabled else each(draft)
        draft = changed if isinstance(changed, Draft) else draft
    return draft


def _activity(function: Function) -> Activity:
    derivation, params = function.derivation, {param.name: param for param in function.params}
    assert derivation
    inputs, outputs = (
        [params[name] for name, _ in pairs] for pairs in (derivation.inputs, derivation.outputs)
    )
    return Activity(Structure(function), inputs, outputs)


def _chosen_between(activity: Activity) -> Iterator[tuple[Value, Value]]:
    """The pairs of buffers that one access may address, where a gradient goes to one of them."""
    with_gradient = {*activity.inputs, *activity.outputs, *activity.rewritten}
    for op in activity.structure.having(*ACCESSES):
        if not with_gradient.isdisjoint(buffers := activity.buffers(op)):
            yield from itertools.combinations(buffers, 2)


@functools.lru_cache(maxsize=32)
def buffers_needed(function: Function) -> frozenset[Value]:
    """The forward kernel's buffers that some launch of the derived one uses. Raises if it has no gradient."""
    activity = _activity(function)
    activity.check()
    _require_sense(function, activity)
    context = Context(Facts(assume_nothing))
    context.names.update(param.name for param in function.params)
    steps = steps_on_tiles(Draft(function, context), Request.of(function, context))
    read = {
        root
        for step in steps
        for op in step.indices.having(*READS)
        for root in step.indices.roots(op.operands[0])
    }
    # These are needed too: a working copy's size, and which buffer a pointer has chosen, are read off the arguments.
    measured = [each for each in activity.rewritten if each not in (*activity.inputs, *activity.outputs)]
    assert function.derivation
    own = (param for param in function.params if param.name not in function.derivation.gradients)
    return frozenset(own) & read.union(measured, *_chosen_between(activity))


def _require_sense(function: Function, activity: Activity) -> None:
    """Refuses inputs and outputs that are the wrong way round, which would silently give zeros."""
    read = {buffer for op in activity.structure.having(*READS) for buffer in activity.buffers(op)}
    wrong = [
        f"the input `{each.name}` is only written"
        for each in activity.inputs
        if activity.writes[each] and each not in read and each not in activity.outputs
    ]
    wrong += [
        f"the output `{each.name}` is only read"
        for each in activity.outputs
        if each in read and not activity.writes[each]
    ]
    if wrong:
        help = "inputs are buffers that the kernel reads, and outputs are those that it writes"
        raise error(Code.NOT_DIFFERENTIABLE, wrong[0], function.span, help=help)


def derived_contract(function: Function) -> Contract:
    derivation, needed, activity = function.derivation, buffers_needed(function), _activity(function)
    assert derivation
    params = {param.name: param for param in function.params}
    buffers = [param for param in function.params if param.type.is_pointer]
    requirements = []

    def is_absent(name: str) -> expr.Expr:
        return expr.equal(expr.extent(name), 0)

    for condition, message in contract_of(function).requirements:
        named = {parameter_of(leaf[1]) for leaf in expr.leaves_of(condition) if leaf[0] == "extent"}
        excuses = [is_absent(name) for name in sorted(named) if params[name] not in needed]
        requirements.append(Requirement(expr.any_of(*excuses, condition), message))
    for name, gradient in (*derivation.outputs, *derivation.inputs):
        reaches = (expr.at_most(leaf(name), leaf(gradient)) for leaf in (expr.before, expr.extent))
        message = f"`{gradient}` is smaller than `{name}`: it must have the same shape and strides"
        requirements.append(Requirement(expr.any_of(is_absent(gradient), expr.all_of(*reaches)), message))
        # With no pointer, the kernel would take its branch for an absent one.
        if presence_of(name) in params:
            message = f"`{gradient}` is given, and the optional `{name}` is not: if unread, it may be empty"
            requirements.append(
                Requirement(expr.any_of(is_absent(gradient), expr.arg(presence_of(name))), message)
            )

    def keep_apart(a: Value, b: Value, reason: str) -> None:
        if a is not b:
            requirements.append(Requirement(disjoint(a, b), f"`{a.name}` overlaps `{b.name}`, {reason}"))

    read = [*(each for each in buffers if each in needed), *(params[name] for _, name in derivation.outputs)]
    for written, other in itertools.product(buffers, buffers):
        if activity.writes[written] and other in needed:
            keep_apart(other, written, "so the forward pass has overwritten what the backward pass needs")
    for (_, gradient), other in itertools.product(derivation.inputs, read):
        keep_apart(params[gradient], other, "which the backward pass reads")
    for a, b in dict.fromkeys(_chosen_between(activity)):
        keep_apart(a, b, "and one of the kernel's pointers may address either")
    gradients = tuple(gradient for _, gradient in derivation.inputs)
    return Contract(gradients, tuple(requirements), tuple(each.name for each in buffers if each in needed))
