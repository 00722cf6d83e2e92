"""Compiles a kernel for a host that is not ours, such as teenygrad, by joining its variants into one function."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic
from ..ir.errors import CompileError
from ..ir.nodes import Function
from ..ir.opcodes import Opcode
from ..ir.options import Options
from ..ir.plans import Plan, Variant
from ..ir.targets import CARDS
from ..ir.text import print_function
from ..passes.dealing import joined
from ..passes.ladder import device_ladder, regular_rung
from ..passes.pipeline import NEED_A_HOST, RESHAPE, WORKAROUNDS
from ..passes.shared import dealing_costs
from ..passes.shared.context import DEFAULT_WARPS
from ..passes.shared.facts import Judge, assume_nothing
from .compiled import Compiled, Trace
from .job import Job, may_retry


class ForeignLadder:
    """Compiles one function for a foreign host.

    Such a host checks no facts, and launches the source's own signature and grid with 4 warps.
    """

    def __init__(
        self,
        function: Function,
        arch: int,
        options: Options,
        traced: bool = False,
        max_registers: int | None = None,
    ) -> None:
        options = options._replace(disabled=options.disabled | NEED_A_HOST)
        self._job = Job(
            function, options, arch, DEFAULT_WARPS, traced=traced, has_host=False, max_registers=max_registers
        )
        self._indices = self._job.canonical.indices

    def plan(self) -> Compiled:
        """The function with no binary, as the executor runs it."""
        return self._with_reshaped_rungs() or self._with_own_tiles(Job.plan)[0]

    def compile(self, ptx_version: int | None) -> Compiled:
        """Compiles the function.

        If the backend fails on the whole ladder, or it does not fit the card, only the kernel's own tiles are kept.
        """
        from ..backend.triton import server

        server.start()
        said: list[Diagnostic] = []
        if planned := self._with_reshaped_rungs():
            try:
                most = dealing_costs.most_registers(self._job.canonical, *planned.variant.functions)
                compiled = self._assembled(planned, ptx_version, most)
            except CompileError as failure:
                if not may_retry(failure):
                    raise
                cause = failure.diagnostics[0]
                message = (
                    f"`{self._job.function.name}` keeps its own tiles, since with others the backend failed"
                )
                notes = (cause.message, *cause.notes)
                said = [Diagnostic(Code.OPTIMISER_DROPPED, message, cause.span, notes=notes, level="warning")]
            else:
                if compiled.variant.binaries[0].shared_bytes <= CARDS[self._job.arch].shared_bytes:
                    return compiled
        planned, fast = self._with_own_tiles(Job.compile)
        # Cap the registers. Otherwise the general branch would decide them, and so lower the fast branch's occupancy.
        used = fast.variant.binaries[0].registers
        registers = min(255, -(-max(used, 32) // 8) * 8 + 8 * (used > 32))
        return self._assembled(planned, ptx_version, registers).saying(said)

    def _with_reshaped_rungs(self) -> Compiled | None:
        job, indices = self._job, self._indices
        is_best = dealing_costs.is_best_as_written(indices) and not job.options.eager
        # Programs that wait for one another cannot take turns in one worker.
        if is_best or indices.communicates or not job.options.optimize:
            return None
        # A descriptor that the device builds takes 2 µs, and scratch memory for every program, spare or not.
        job = replace(job, options=job.options._replace(descriptors="pointers"))
        quiet = replace(job, traced=False)
        judges = device_ladder(quiet.planner(), lambda each: not RESHAPE.isdisjoint(each.plan.passes))
        if not judges:
            return None
        # Only small launches reach this rung, and a barrier costs them less than the test for overlap.
        keeping, judge = _keeping_tiles(job), regular_rung(asks_apart=bool(indices.having(Opcode.DOT)))
        rungs = [(job if job.traced else quiet).plan(judges[0]), *map(quiet.plan, judges[1:])]
        return self._joined(rungs, keeping.plan(judge), keeping)

    def _with_own_tiles(self, make: Callable[[Job, Judge], Compiled]) -> tuple[Compiled, Compiled]:
        """The joined function with only the kernel's own tiles, and its first rung."""
        keeping = _keeping_tiles(self._job)
        fast = make(keeping, regular_rung(asks_apart=dealing_costs.repays_overlap_test(self._indices)))
        return self._joined([], fast, keeping), fast

    def _joined(self, reshaped: Sequence[Compiled], fast: Compiled, keeping: Job) -> Compiled:
        job, general = self._job, replace(keeping, traced=False).plan(assume_nothing)
        (step,), eager = fast.variant.plan.steps, job.options.eager
        own = [general] if step.ir == general.variant.plan.steps[0].ir else [fast, general]
        whole = joined(
            job.function,
            [each.variant for each in reshaped],
            [each.variant for each in own],
            dealing_costs.deal_for(self._indices, eager=eager),
            CARDS[job.arch].sms,
        )
        first, text = [*reshaped, fast][0], print_function(whole)
        passes = dict.fromkeys(name for each in (*reshaped, *own) for name in each.variant.plan.passes)
        plan = Plan((), (step._replace(ir=text),), passes=tuple(passes))
        # The workarounds run again, on the joined function.
        planning = itertools.takewhile(lambda each: each.phase != WORKAROUNDS[0].__name__, first.trace)
        trace = (*planning, Trace("dealing", None, text)) if job.traced else ()
        return first._replace(variant=Variant(plan, (), (whole,)), trace=trace)

    def _assembled(self, planned: Compiled, ptx_version: int | None, registers: int | None) -> Compiled:
        job = replace(self._job, as_ptx=True, max_registers=self._job.max_registers or registers)
        (step,) = planned.variant.plan.steps
        compiled, functions = job.for_triton(planned, planned.variant.functions)
        compiled, binary = job.assemble_step(compiled, functions, 0, step.num_stages, ptx_version)
        return compiled._replace(variant=compiled.variant._replace(binaries=(binary,)))


def _keeping_tiles(job: Job) -> Job:
    return replace(job, options=job.options._replace(disabled=job.options.disabled | RESHAPE))


def compile_for_foreign_host(
    function: Function,
    arch: int,
    ptx_version: int | None,
    options: Options = Options(),  # noqa: B008 (it is frozen)
    traced: bool = False,
    max_registers: int | None = None,
) -> Compiled:
    return ForeignLadder(function, arch, options, traced, max_registers).compile(ptx_version)
