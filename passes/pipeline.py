"""The pass pipeline: lists the passes in order, runs them, and assembles the plan from their result."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir.analysis.intervals import Intervals
from ..ir.diagnostics import Diagnostic
from ..ir.errors import CompileError
from ..ir.expr import Expr
from ..ir.loop_attributes import asked_of
from ..ir.nodes import Block, Function
from ..ir.opcodes import Opcode
from ..ir.options import Options
from ..ir.plans import Plan, Requirement, Step
from ..ir.processors import Processor
from ..ir.targets import DEFAULT_ARCH
from ..ir.text import print_function
from ..ir.verify import verify
from .canonical.count_loops import count_loops
from .canonical.fold_options import fold_options
from .canonical.lift_breaks import lift_breaks
from .canonical.select_branches import select_branches
from .canonical.shorten_indices import shorten_indices
from .formulas.schedule_formulas import schedule_formulas
from .gradients.differentiate import differentiate
from .gradients.exchange.gather_atomics import gather_atomics
from .legalise.check_bounds import check_bounds
from .legalise.check_descriptors import check_descriptors
from .legalise.choose_tma import choose_tma, strict_requirements
from .legalise.flatten_loops import flatten_loops
from .legalise.loop_atomics import loop_atomics
from .legalise.lower_descriptors import lower_descriptors
from .legalise.lower_fp8 import lower_fp8
from .legalise.mark_polls import mark_polls
from .legalise.order_memory import order_memory
from .legalise.pad_dots import pad_dots
from .legalise.pad_tiles import pad_tiles
from .legalise.settle_polls import settle_polls
from .legalise.specialize_warps import specialize_warps
from .legalise.unroll_loops import unroll_loops
from .optimise.align_accesses import align_accesses
from .optimise.carry_offsets import carry_offsets
from .optimise.carry_scalars import carry_scalars
from .optimise.combine_atomics import combine_atomics
from .optimise.cut_tiles import cut_tiles
from .optimise.defer_sums import defer_sums
from .optimise.describe_loads import describe_loads
from .optimise.drop_dead_stores import drop_dead_stores
from .optimise.drop_idle_programs import drop_idle_programs
from .optimise.flip_descriptors import flip_descriptors
from .optimise.forward_stores import forward_stores
from .optimise.fuse_sums import fuse_sums
from .optimise.join_loops import join_loops
from .optimise.lay_out_operands import lay_out_operands
from .optimise.merge_programs import merge_programs
from .optimise.narrow_dots import narrow_dots
from .optimise.order_programs import order_programs
from .optimise.orient_accesses import orient_accesses
from .optimise.peel_edges import peel_edges
from .optimise.persist import persist
from .optimise.pick_resources import pick_resources
from .optimise.place_descriptors import place_descriptors
from .optimise.prove_accesses import prove_accesses
from .optimise.relax_atomics import relax_atomics
from .optimise.resize_strips import resize_strips
from .optimise.skip_masks import skip_masks
from .optimise.skip_zero_atomics import skip_zero_atomics
from .optimise.solve_loops import solve_loops
from .optimise.split_jobs import split_jobs
from .optimise.split_loops import split_loops
from .optimise.split_stores import split_stores
from .optimise.stagger_warps import stagger_warps
from .optimise.unit_strides import unit_strides
from .optimise.unsigned_division import unsigned_division
from .shared.context import DEFAULT_STAGES, DEFAULT_WARPS, Context, Draft, Pass
from .shared.facts import Fact, Facts, assume_nothing
from .workarounds.add_in_dots import add_in_dots
from .workarounds.break_runs import break_runs
from .workarounds.double_columns import double_columns
from .workarounds.guard_divisors import guard_divisors
from .workarounds.hide_constants import hide_constants
from .workarounds.hide_reshapes import hide_reshapes
from .workarounds.hide_selects import hide_selects
from .workarounds.keep_carried import keep_carried
from .workarounds.round_operands import round_operands
from .workarounds.unpipeline import unpipeline
from .workarounds.widen_dots import widen_dots

# These put loops and indices into a form that the analyses can read.
CANONICALISE: list[Pass] = [select_branches, lift_breaks, count_loops, shorten_indices]
PREPARE: list[Pass] = [
    select_branches,
    check_descriptors,  # Before the loops change from those that the contract read.
    lift_breaks,
    count_loops,
    shorten_indices,
    mark_polls,  # After `count_loops` has removed each `while` that only counts.
]
TAILOR: list[Pass] = [fold_options, unit_strides]
OPTIMISE: list[Pass] = [
    relax_atomics,
    solve_loops,
    forward_stores,
    drop_dead_stores,  # After `forward_stores` has removed the loads between them.
    schedule_formulas,  # Before tiles are cut or padded.
    carry_scalars,
    gather_atomics,
    cut_tiles,
    pad_tiles,
    split_jobs,
    drop_idle_programs,
    lay_out_operands,  # After the grid is final, which tells how often each element is loaded.
    flip_descriptors,
    narrow_dots,
    defer_sums,  # Leaves elementwise loops, which the next two need.
    resize_strips,
    split_loops,
    describe_loads,
]
LEGALISE: list[Pass] = [
    choose_tma,
    loop_atomics,
    order_memory,  # Before lowering hides a descriptor's shape.
    lower_descriptors,
    specialize_warps,
]
# Programs are merged only after their barriers are in place, since no analysis can tell afterwards that the merged
# axis is independent.
OPTIMISE_LEGAL: list[Pass] = [
    merge_programs,
    skip_zero_atomics,
    combine_atomics,
    orient_accesses,
    pick_resources,
    persist,
    split_stores,
    join_loops,  # While both loops still use the same descriptors.
    place_descriptors,
    fuse_sums,  # After the passes that look for additions.
    peel_edges,
    skip_masks,
]
FINISH: list[Pass] = [
    settle_polls,  # After the number of threads is chosen.
    lower_fp8,
    pad_dots,
    align_accesses,
    unsigned_division,
    flatten_loops,  # Last, since it hides the loop indices.
    unroll_loops,
]
OPTIMISE_FINISHED: list[Pass] = [
    order_programs,  # No analysis can follow program ids after this.
    stagger_warps,
]
# These run on each step on its way to Triton. The plan keeps the IR from before them for the executor, since they
# would hide a division by zero from it.
WORKAROUNDS: list[Pass] = [
    add_in_dots,
    round_operands,
    break_runs,
    guard_divisors,
    hide_constants,
    double_columns,
    hide_reshapes,
    hide_selects,
    keep_carried,
    unpipeline,
]
WITHOUT_TENSOR_CORES: list[Pass] = [widen_dots]
"""These run after the workarounds, only if the backend falls back to compiling without tensor cores."""

# On a CPU, the NATIVE lists replace everything after PREPARE and TAILOR.
NATIVE_OPTIMISE: list[Pass] = [
    relax_atomics,
    solve_loops,
    forward_stores,
    drop_dead_stores,  # After `forward_stores` has removed the loads between them.
    schedule_formulas,
    carry_scalars,
    gather_atomics,
    cut_tiles,
    pad_tiles,
]
NATIVE_LEGALISE: list[Pass] = [lower_descriptors, lower_fp8]
NATIVE_OPTIMISE_LEGAL: list[Pass] = [prove_accesses, carry_offsets]

PASSES: dict[str, Pass] = {
    each.__name__: each
    for each in (
        differentiate,
        *PREPARE,
        *TAILOR,
        *OPTIMISE,
        *LEGALISE,
        *OPTIMISE_LEGAL,
        *FINISH,
        *OPTIMISE_FINISHED,
        check_bounds,
        *NATIVE_OPTIMISE,
        *NATIVE_OPTIMISE_LEGAL,
        *WORKAROUNDS,
        *WITHOUT_TENSOR_CORES,
    )
}
NEED_A_HOST = frozenset(each.__name__ for each in (lay_out_operands, persist, describe_loads, order_programs))
"""The passes that a foreign host goes without.

They need scratch memory, or pay only if the plan's own grid is launched.
"""
RESHAPE = frozenset(
    each.__name__
    for each in (
        schedule_formulas,
        split_jobs,
        drop_idle_programs,
        resize_strips,
        split_loops,
        merge_programs,
    )
)
"""The passes that change the grid or the tiles, which pays only in a large launch.

A foreign host's last rungs skip them.
"""
BEFORE_SCHEDULES = frozenset({*PREPARE, unit_strides, *OPTIMISE[: OPTIMISE.index(schedule_formulas) + 1]})
"""The passes to skip for a step that `differentiate` has already scheduled."""
RETILE = frozenset(
    {
        carry_scalars,
        gather_atomics,
        split_jobs,
        drop_idle_programs,
        lay_out_operands,
        narrow_dots,
        defer_sums,
        resize_strips,
        split_loops,
        merge_programs,
        persist,
        split_stores,
    }
)
"""The passes that improve on the author's tiles and grid. They skip a step whose tiles a schedule chose."""
REWORK_PRODUCTS = frozenset({merge_programs, persist, split_stores, peel_edges, skip_masks})
"""The passes to skip for a warp-specialised step, since Triton could not specialise their output."""

CHECK_PASSES = "TEENYC_CHECK_PASSES"
"""With this in the environment, as in the tests, the IR is verified after each pass and not only after the last."""

Observer = Callable[[str, Sequence[Draft]], None]
"""Gets each pass's name, and the steps as it left them."""


class Planned(NamedTuple):
    plan: Plan
    functions: tuple[Function, ...]
    refused: tuple[Expr, ...]
    remarks: tuple[Diagnostic, ...]


def passes_for(options: Options, processor: Processor | None = None) -> list[Pass]:
    early, late = (OPTIMISE, OPTIMISE_LEGAL) if options.optimize else ([pad_tiles], [])
    last = OPTIMISE_FINISHED if options.optimize else []
    if processor:
        early, late = (NATIVE_OPTIMISE, NATIVE_OPTIMISE_LEGAL) if options.optimize else ([pad_tiles], [])
        chosen = [*PREPARE, *TAILOR, *early, *NATIVE_LEGALISE, *late, unroll_loops]
    elif options.sanitize:
        chosen = [
            *PREPARE,
            *TAILOR,
            pad_tiles,
            loop_atomics,
            order_memory,
            lower_descriptors,
            specialize_warps,
            check_bounds,
            *FINISH,
        ]
    elif options.descriptors == "strict":
        chosen = [*PREPARE, pad_tiles, choose_tma, *TAILOR, *early, *LEGALISE[1:], *late, *FINISH, *last]
    else:
        chosen = [*PREPARE, *TAILOR, *early, *LEGALISE, *late, *FINISH, *last]
    return [each for each in chosen if each.__name__ not in options.disabled]


def run_passes(
    draft: Draft, passes: Sequence[Pass], observer: Observer | None = None
) -> tuple[list[Draft], list[str]]:
    """The steps that the passes leave, and the names of those that changed something."""
    context = draft.context
    context.facts.intervals = Intervals(draft.function.params)
    context.names.update(param.name for param in draft.function.params)
    return _run_in_turn([draft], passes, observer)


def run_workarounds(
    functions: Sequence[Function],
    passes: Sequence[Pass],
    options: Options,
    arch: int,
    observer: Observer | None,
) -> tuple[list[Function], list[str], list[Diagnostic]]:
    """A finished plan's steps after the passes, the names of those that changed something, and their remarks."""
    context = Context(Facts(assume_nothing), options, arch)
    chosen = [each for each in passes if each.__name__ not in options.disabled]
    drafts, fired = _run_in_turn([Draft(function, context) for function in functions], chosen, observer)
    return [draft.function for draft in drafts], fired, list(dict.fromkeys(context.remarks))


def _run_in_turn(
    drafts: list[Draft], passes: Sequence[Pass], observer: Observer | None
) -> tuple[list[Draft], list[str]]:
    context, fired = drafts[0].context, []
    for each in passes:
        context.current_pass = each.__name__
        following: list[Draft] = []
        for old in drafts:
            is_spared = (old.is_scheduled and (each in RETILE or each in BEFORE_SCHEDULES)) or (
                old.is_specialized and each in REWORK_PRODUCTS
            )
            new = None if is_spared else each(old)
            if new is not None and each.__name__ not in fired:
                fired.append(each.__name__)
            made = [old] if new is None else [new] if isinstance(new, Draft) else new
            context.steps += len(made) - 1
            following += made
        if os.environ.get(CHECK_PASSES):
            _check_outcome(each, drafts, following)
        drafts = following
        if observer:
            observer(each.__name__, drafts)
    for draft in drafts:
        verify(draft.function)
    return drafts, fired


def _check_outcome(each: Pass, before: Sequence[Draft], after: Sequence[Draft]) -> None:
    """Verifies a pass's output.

    It raises AssertionError, so that no fallback mistakes a broken pass for a hard kernel.
    """
    for draft in after:
        try:
            if not any(draft.function is old.function for old in before):
                verify(draft.function)
        except CompileError as broken:
            raise AssertionError(f"`{each.__name__}` left invalid IR: {broken}") from broken


def canonical(function: Function, arch: int = DEFAULT_ARCH, descriptors: str = "auto") -> Draft:
    """The function after canonicalisation. It is equivalent in the launches that meet its context's guard."""
    context = Context(Facts(lambda kind, condition: True), Options(descriptors=descriptors), arch)
    padding = [pad_tiles] if descriptors == "strict" else []
    return run_passes(Draft(function, context), [*CANONICALISE, *padding])[0][0]


def demands_of_strict(function: Function, arch: int) -> tuple[list[Requirement], Sequence[Expr]]:
    """What `descriptors="strict"` requires of a launch, and the facts that a plan may then take for granted."""
    draft = canonical(function, arch, "strict")
    context = draft.context
    rules = strict_requirements(draft)
    counted = [
        Requirement(fact, "a loop's counter may overflow, so TMA cannot be shown legal")
        for fact in context.facts.guard
    ]
    for rule in rules:
        context.assume(Fact.RANGE, rule.condition)
    granted = [*context.facts.guard, *(rule.condition for rule in rules)]
    return (counted + rules, granted) if draft.indices.having(Opcode.DESCRIPTOR) else ([], [])


def plan_function(
    function: Function,
    context: Context,
    num_warps: int | None,
    num_stages: int | None,
    observer: Observer | None = None,
    *,
    as_written: bool = False,
) -> Planned:
    """Runs the passes and builds the plan. With `as_written`, no pass runs but `differentiate`."""
    # The author wrote none of its descriptors.
    if function.derivation and context.options.descriptors == "strict":
        context.options = context.options._replace(descriptors="auto")
    if context.options.descriptors == "strict":
        context.facts.take_for_granted(demands_of_strict(function, context.arch)[1])
    draft = Draft(function, context, num_warps=num_warps, num_stages=num_stages)
    passes: list[Pass] = [differentiate] if function.derivation else []
    passes += [] if as_written else passes_for(context.options, context.processor)
    drafts, fired = run_passes(draft, passes, observer)
    context.remarks += [] if function.derivation else _lost_attributes(function, drafts)
    if context.has_host:
        drafts = [
            replace(draft, function=_as_step(draft, index, len(drafts))) for index, draft in enumerate(drafts)
        ]
    steps = tuple(
        Step(
            print_function(draft.function),
            tuple(param.name for param in draft.function.params),
            draft.grid,
            draft.num_warps or DEFAULT_WARPS,
            draft.num_stages or DEFAULT_STAGES,
        )
        for draft in drafts
    )
    used = {name for step in steps for name in step.arguments}
    plan = Plan(
        context.facts.guard,
        steps,
        tuple(value for value in context.computed if value.name in used),
        tuple(context.scratch),
        tuple(descriptor for descriptor in context.descriptors if descriptor.name in used),
        tuple(fired),
        tuple(context.fault_sites),
    )
    return Planned(
        plan,
        tuple(draft.function for draft in drafts),
        context.facts.refused,
        tuple(dict.fromkeys(context.remarks)),
    )


def _lost_attributes(function: Function, drafts: Sequence[Draft]) -> list[Diagnostic]:
    """A remark for each loop attribute in the source whose loop no step has any more."""
    asked = [(op.span, each) for op in function.walk() for each in asked_of(op).items()]
    left = [op for draft in drafts for op in draft.function.walk() if op.code is Opcode.FOR] if asked else []
    is_scheduled = any(draft.is_scheduled for draft in drafts)
    return [
        Diagnostic(
            None, f"`#[{name}]` does nothing, since its loop is gone or is not counted", span, level="remark"
        )
        for span, (name, value) in asked
        if not any(op.attrs.get(name) == value or (op.span == span and not is_scheduled) for op in left)
    ]


def _as_step(draft: Draft, index: int, count: int) -> Function:
    """The draft's function without unused parameters, and with a name of its own for profilers to show."""
    function = draft.function
    params = [param for param in function.params if draft.indices.users[param]]
    name = function.name if count == 1 else f"{function.name}_step{index + 1}"
    return Function(name, Block(params, function.body.ops), function.span)
