"""Plans and compiles one instance of a kernel: a variant for a given launch, or a ladder of them for any launch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..ir import expr
from ..ir.analysis.implication import Premises
from ..ir.analysis.indices import USER_GRID
from ..ir.analysis.intervals import Intervals
from ..ir.analysis.structure import contains
from ..ir.codes import Code
from ..ir.derived import NO_PROGRAMS, buffers_assumed
from ..ir.diagnostics import Diagnostic
from ..ir.errors import CompileError, error
from ..ir.expr import Leaves
from ..ir.nodes import Function
from ..ir.opcodes import LOOPS
from ..ir.options import Options
from ..ir.plans import Binary, Contract, Plan, Step, Variant
from ..ir.processors import Processor
from ..ir.targets import CARDS, DEFAULT_ARCH
from ..ir.text import print_function
from ..passes.contract import contract_of
from ..passes.gradient_ladder import gradient_ladder, reading_outputs
from ..passes.gradients.differentiate import derived_contract
from ..passes.ladder import (
    Planner,
    RecordedRung,
    Rung,
    few_rungs,
    ladder,
    native_ladder,
    recorded_rungs,
    short_ladder,
)
from ..passes.option_ladder import Ladder, WithOptions, option_ladder
from ..passes.pipeline import (
    WITHOUT_TENSOR_CORES,
    WORKAROUNDS,
    Observer,
    Planned,
    canonical,
    demands_of_strict,
    plan_function,
    run_workarounds,
)
from ..passes.shared.context import DEFAULT_STAGES, DEFAULT_WARPS, Context, Draft, Pass
from ..passes.shared.facts import Fact, Facts, Judge, assume_nothing
from ..passes.shared.reach import Reaches, reaches_of_tiles
from .compiled import Compiled, Trace


def may_retry(failure: CompileError) -> bool:
    """Whether a simpler plan might compile. A backend that has hung is not tried again, which could take minutes."""
    from ..backend.triton.compiler import BackendHung

    is_backends = failure.diagnostics[0].code in (Code.BACKEND_FAILED, Code.LIMIT)
    return is_backends and not isinstance(failure, BackendHung)


@dataclass(frozen=True)
class Job:
    """One instance of a kernel, and how to compile it."""

    function: Function
    options: Options = Options()  # noqa: RUF009 (it is frozen)
    arch: int = DEFAULT_ARCH
    num_warps: int | None = None
    num_stages: int | None = None
    as_ptx: bool = False
    traced: bool = False
    has_host: bool = True
    processor: Processor | None = None
    """Asks for native code for that CPU, in place of cubins for `arch`."""
    with_sass: bool = False
    """Whether a trace ends with the SASS."""
    max_registers: int | None = None
    with_native_lines: bool = False
    """Whether native code gets a table of source lines. Such code is for the report, and cannot be loaded."""

    @functools.cached_property
    def _rungs(self) -> dict[int, tuple[Judge, Compiled]]:
        """A cache of the plans that `ladder` has made, so that compiling them need not plan again."""
        return {}

    @functools.cached_property
    def _binaries(self) -> dict[tuple[str, int, int], Binary]:
        """A cache of binaries by IR, warps and stages, since a derived kernel's variants share many steps."""
        return {}

    @functools.cached_property
    def canonical(self) -> Draft:
        return canonical(self.function)

    @functools.cached_property
    def reaches(self) -> Reaches:
        return reaches_of_tiles(self.canonical.indices, expr.all_of(*self.canonical.context.facts.guard))

    def contract(self) -> Contract:
        if self.function.derivation:
            return derived_contract(self.function)
        contract = contract_of(self.function)
        if self.options.descriptors != "strict":
            return contract
        demands, _ = demands_of_strict(self.function, self.arch)
        return contract._replace(requirements=contract.requirements + tuple(dict.fromkeys(demands)))

    def as_written(self) -> Compiled:
        """The frontend's IR on the user's grid, which is what a kernel means. Only the CPU can run it."""
        if self.function.derivation:
            context = Context(Facts(assume_nothing), self.options._replace(optimize=False))
            planned = plan_function(self.function, context, None, None, as_written=True)
            return Compiled(Variant(planned.plan, (), planned.functions), (), planned.remarks)
        names = tuple(param.name for param in self.function.params)
        step = Step(print_function(self.function), names, USER_GRID, DEFAULT_WARPS, DEFAULT_STAGES)
        return Compiled(Variant(Plan((), (step,)), (), (self.function,)), (), ())

    def plan(self, judge: Judge) -> Compiled:
        """A variant with no binaries, as the executor runs it. This does not import Triton."""
        planned = self._plan_with_every_fact(judge)
        plan = planned.variant.plan
        if plan.guard == (NO_PROGRAMS,):  # The analyses take every grid to have programs.
            return planned
        guard = Premises(Intervals(self.function.params), plan.guard).needed()
        return planned._replace(variant=planned.variant._replace(plan=plan._replace(guard=guard)))

    def _plan_with_every_fact(self, judge: Judge) -> Compiled:
        """A plan whose guard keeps its redundant facts, which the ladder needs in order to compare variants."""
        if id(judge) in self._rungs:
            return self._rungs[id(judge)][1]
        if self.arch not in CARDS:
            known = ", ".join(f"sm_{arch}" for arch in CARDS)
            raise error(
                Code.UNSUPPORTED_ON_TARGET,
                f"cannot compile for sm_{self.arch}",
                help=f"the targets are {known}",
            )
        trace: list[Trace] = []
        is_idle = self.function.derivation is not None and judge(Fact.OPTION, NO_PROGRAMS)
        context = Context(
            Facts(assume_nothing if is_idle else judge),
            self.options,
            self.arch,
            self.has_host,
            isinstance(judge, Rung | WithOptions),
            self.processor,
            has_programs=not is_idle,
        )
        if not self.has_host:
            context.reaches = self.reaches
        if observe := self._observer(trace):
            observe("frontend", [Draft(self.function, context, USER_GRID, self.num_warps, self.num_stages)])
        planned: Planned = plan_function(self.function, context, self.num_warps, self.num_stages, observe)
        if is_idle:
            planned = planned._replace(plan=planned.plan._replace(guard=(NO_PROGRAMS,)), refused=())
        plan = planned.plan
        if is_recorded := isinstance(judge, RecordedRung):
            plan = plan._replace(guard=plan.guard + judge.exclusions(planned.refused))
        return Compiled(
            Variant(plan, (), planned.functions),
            planned.refused,
            planned.remarks,
            (),
            tuple(trace),
            is_recorded,
        )

    def compile(self, judge: Judge) -> Compiled:
        """Falls back on a plainer plan if the backend fails, or the optimised one is too large for the card."""
        if self.processor:
            return self._assemble_natively(self.plan(judge), self.processor)
        from ..backend.triton import server

        server.start()
        try:
            compiled = self._assemble(self.plan(judge))
        except CompileError as failure:
            if not may_retry(failure):
                raise
            cause = failure.diagnostics[0]
            if self.options.optimize:
                return self._without_optimising(
                    judge, Code.OPTIMISER_DROPPED, "the backend failed", cause.message, *cause.notes
                )
            return self._flattened(judge, failure)
        needed, limit = (
            max(binary.shared_bytes for binary in compiled.variant.binaries),
            CARDS[self.arch].shared_bytes,
        )
        if needed <= limit:
            return compiled
        if self.options.optimize:
            plain = self._without_optimising(
                judge, Code.OPTIMISED_TOO_LARGE, "it needs too much shared memory"
            )
            if all(warning.code is not Code.DOES_NOT_FIT for warning in plain.warnings):
                return plain
        message = (
            f"`{self.function.name}` needs {needed} bytes of shared memory, and sm_{self.arch} has {limit}"
        )
        warning = Diagnostic(
            Code.DOES_NOT_FIT,
            message,
            self.function.span,
            help="lower its block sizes or `num_stages`",
            level="warning",
        )
        return compiled.saying([warning])

    def _assemble_natively(self, planned: Compiled, processor: Processor) -> Compiled:
        from ..backend.cpu.compiler import compile_function

        trace, binaries = list(planned.trace), []
        for index, function in enumerate(planned.variant.functions):
            texts: dict[str, str] = {}
            listener = texts.__setitem__ if self.traced else None
            key = planned.variant.plan.steps[index].ir, 0, 0
            if self.traced or key not in self._binaries:
                self._binaries[key] = compile_function(
                    function, processor, listener, with_lines=self.with_native_lines
                )
            binaries.append(self._binaries[key])
            trace += [Trace(phase, index, text) for phase, text in texts.items()]
        return planned._replace(
            variant=planned.variant._replace(binaries=tuple(binaries)), trace=tuple(trace)
        )

    def _without_optimising(self, judge: Judge, code: Code, reason: str, *notes: str) -> Compiled:
        compiled = replace(self, options=self.options._replace(optimize=False)).compile(judge)
        message = f"`{self.function.name}` is compiled as written, since with the optimiser {reason}"
        return compiled.saying([Diagnostic(code, message, self.function.span, notes=notes, level="warning")])

    def _flattened(self, judge: Judge, failure: CompileError) -> Compiled:
        nest = next((op for op in self.function.walk() if op.code in LOOPS and contains(op, LOOPS)), None)
        if nest is None or self.options.flatten_loops != "auto" or failure.diagnostics[0].code is Code.LIMIT:
            raise failure
        compiled = replace(self, options=self.options._replace(flatten_loops="always")).compile(judge)
        warning = Diagnostic(
            Code.FLATTENED_ON_RETRY,
            "the backend failed on this nest, so it was flattened",
            nest.span,
            level="warning",
        )
        return compiled.saying([warning])

    def for_triton(
        self, compiled: Compiled, functions: Sequence[Function], passes: Sequence[Pass] = WORKAROUNDS
    ) -> tuple[Compiled, list[Function]]:
        """Runs the workaround passes, and returns the steps as Triton gets them.

        `compiled` gains their remarks, and keeps its own IR.
        """
        trace, plan = list(compiled.trace), compiled.variant.plan
        mended, fired, remarks = run_workarounds(
            functions, passes, self.options, self.arch, self._observer(trace)
        )
        variant = compiled.variant._replace(
            plan=plan._replace(passes=tuple(dict.fromkeys((*plan.passes, *fired))))
        )
        return compiled._replace(variant=variant, trace=tuple(trace)).saying(remarks), mended

    def _observer(self, trace: list[Trace]) -> Observer | None:
        def observe(phase: str, drafts: Sequence[Draft]) -> None:
            steps = tuple(
                Step(
                    print_function(draft.function),
                    (),
                    draft.grid,
                    draft.num_warps or DEFAULT_WARPS,
                    draft.num_stages or DEFAULT_STAGES,
                )
                for draft in drafts
            )
            plan = Plan(drafts[0].context.facts.guard if drafts else (), steps)
            trace.append(Trace(phase, None, "\n".join(step.ir for step in steps), plan))

        return observe if self.traced else None

    def _assemble(self, planned: Compiled) -> Compiled:
        compiled, functions = self.for_triton(planned, planned.variant.functions)
        # A pipeline gets as many stages as fit, unless the caller chose them for this code and not for a forward pass.
        has_fixed_stages = self.num_stages and not self.function.derivation
        steps, binaries = [], []
        for index, step in enumerate(planned.variant.plan.steps):
            for stages in range(step.num_stages, step.num_stages - 1 if has_fixed_stages else 0, -1):
                if known := self._binaries.get(key := (step.ir, step.num_warps, stages)):
                    after, binary = compiled, known
                else:
                    after, binary = self.assemble_step(compiled, functions, index, stages)
                    # Other variants may reuse the binary only if they would not miss its trace or remarks.
                    if after[1:] == compiled[1:]:
                        self._binaries[key] = binary
                if binary.shared_bytes <= CARDS[self.arch].shared_bytes:
                    break
            compiled = after
            steps.append(step._replace(num_stages=stages))
            binaries.append(binary)
        plan = compiled.variant.plan._replace(steps=tuple(steps))
        return compiled._replace(variant=Variant(plan, tuple(binaries), planned.variant.functions))

    def assemble_step(
        self,
        compiled: Compiled,
        functions: Sequence[Function],
        index: int,
        stages: int,
        ptx_version: int | None = None,
    ) -> tuple[Compiled, Binary]:
        from ..backend.triton.compiler import compile_function

        def without_tensor_cores() -> Function:
            nonlocal compiled
            compiled, (widened,) = self.for_triton(compiled, [functions[index]], WITHOUT_TENSOR_CORES)
            return widened

        texts: dict[str, str] = {}
        detours: list[Diagnostic] = []
        binary = compile_function(
            functions[index], self.arch, compiled.variant.plan.steps[index].num_warps, stages,
            without_tensor_cores=without_tensor_cores, as_ptx=self.as_ptx, ptx_version=ptx_version,
            max_registers=self.max_registers, listener=texts.__setitem__ if self.traced else None,
            with_sass=self.with_sass, on_detour=detours.append,
        )  # fmt: skip
        trace = (*compiled.trace, *(Trace(phase, index, text) for phase, text in texts.items()))
        return compiled._replace(trace=trace).saying(detours), binary

    def ladder(self, *, short: bool = False, launches: Sequence[Leaves] = ()) -> list[Judge]:
        """A judge for each variant of a package, in the order in which a launch tries them.

        Those for recorded `launches` come first.
        A `short` ladder has one variant for ordinary tensors, and the one that assumes nothing.
        """
        plan = self.planner()
        recorded = recorded_rungs(plan, launches)
        whole: Ladder = functools.partial(native_ladder if self.processor else ladder, function=self.function)
        if self.function.derivation:
            few = functools.partial(few_rungs, function=self.function, is_native=self.processor is not None)
            return recorded + gradient_ladder(plan, self.function, *((few, None) if short else (whole, few)))
        if short:
            return recorded + short_ladder(plan)
        if "fold_options" in self.options.disabled:
            return recorded + whole(plan)
        return recorded + option_ladder(plan, self.function, whole)

    def rereads(self) -> list[str]:
        """The buffers that a derived kernel's regular launches read only if they are passed."""
        plan, few = self.planner(), functools.partial(few_rungs, function=self.function, is_native=False)
        return buffers_assumed(plan(judge).plan.guard for judge in reading_outputs(plan, self.function, few))

    def planner(self) -> Planner:
        quiet = replace(self, traced=False)

        def plan(judge: Judge) -> Variant:
            planned = quiet._plan_with_every_fact(judge)
            if not self.traced:
                self._rungs[id(judge)] = judge, planned
            return planned.variant

        return plan
