"""The interface of a pass: the `Draft` that it rewrites, and the `Context` that grants facts and holds the plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from ...ir import expr
from ...ir.analysis.indices import USER_GRID, Indices
from ...ir.analysis.probes import Probe, never_runs
from ...ir.diagnostics import Diagnostic, Span
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.nodes import Function, Op, Value
from ...ir.opcodes import Opcode
from ...ir.options import Options
from ...ir.plans import Computed, HostDescriptor, Scratch
from ...ir.processors import Processor
from ...ir.rewrite import Rewriter
from ...ir.targets import DEFAULT_ARCH
from ...ir.types import Type
from .facts import Fact, Facts
from .reach import Reaches, without_extents

DEFAULT_WARPS, DEFAULT_STAGES = 4, 3


@dataclass
class Context:
    facts: Facts
    options: Options = field(default_factory=Options)
    arch: int = DEFAULT_ARCH
    has_host: bool = True
    """False for a foreign host such as teenygrad, which launches the kernel once, with 4 warps and no scratch memory.

    The kernel then tests the guard itself, and the programs that were launched share out the steps' grids in any order.
    """
    is_thrifty: bool = False
    """True when planning for a package, which does without facts that gain little, so as to need fewer variants."""
    processor: Processor | None = None
    """The CPU that a native plan is for. `arch` then means nothing."""
    has_programs: bool = True
    """False for the plan that a derived kernel has for an empty grid."""
    computed: list[Computed] = field(default_factory=list)
    scratch: list[Scratch] = field(default_factory=list)
    descriptors: list[HostDescriptor] = field(default_factory=list)
    fault_sites: list[str] = field(default_factory=list)
    fault_record: str = ""
    remarks: list[Diagnostic] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    loop_lengths: dict[Expr, Expr] = field(default_factory=dict)
    """The elements that a strip-mined loop covers, by its trip count, so that all passes ask one question of it.

    Only the cost model may read this, since the facts behind an entry may have been withdrawn.
    """
    reaches: Reaches = field(default_factory=dict)
    """For a foreign host, how far the kernel reaches into each buffer, which stands in for the buffers' extents."""
    current_pass: str = ""
    steps: int = 1
    """How many steps the plan had when the current pass was given its draft."""

    def assume(self, kind: Fact, *conditions: Expr) -> bool:
        """Asks for the conditions as one fact. If it is granted, the guard checks it and the pass may rely on it."""
        condition = self.without_scratch(expr.all_of(*conditions))
        if not self.has_host:
            # A foreign host's whole ladder is already behind one test that the launch is large.
            condition = 1 if kind is Fact.LARGE else without_extents(condition, self.reaches)
        return self.facts.assume(kind, condition)

    def without_scratch(self, value: Expr) -> Expr:
        sizes = {each.name: each.elements for each in self.scratch}
        return _without_scratch(value, sizes) if sizes else value

    def is_defined(self, *values: Expr) -> bool:
        """Asks for the fact that the host can evaluate the values.

        Any granted fact about a value already implies that.
        """
        return self.assume(Fact.RANGE, self.facts.intervals.defined(*values))

    def pays(self, condition: Expr, kind: Fact = Fact.PROFIT) -> bool:
        """Asks for a condition under which a correct rewrite is also faster. Under `eager`, every rewrite pays."""
        return self.options.eager or self.assume(kind, condition)

    def remark(self, span: Span | None, message: str) -> None:
        self.remarks.append(Diagnostic(None, f"{self.current_pass}: {message}", span, level="remark"))

    def decline(self, span: Span | None, reason: str) -> None:
        self.remark(span, f"declined: {reason}")

    def fresh_name(self, stem: str) -> str:
        name = next(
            name
            for n in range(len(self.names) + 1)
            if (name := f"{stem}_{n}" if n else stem) not in self.names
        )
        self.names.add(name)
        return name


def _without_scratch(condition: Expr, sizes: Mapping[str, Expr]) -> Expr:
    """Resolves the parts of a condition that are about scratch buffers.

    Each has the size that the plan gave it, and overlaps nothing.
    """
    if isinstance(condition, int):
        return condition
    head, *operands = condition
    if head in ("extent", "before") and operands[0] in sizes:
        return sizes[operands[0]] if head == "extent" else 0
    if head in expr.LEAVES or not any(leaf[-1] in sizes for leaf in expr.leaves_of(condition)):
        return condition
    if head in ("disjoint", "==") and any(
        leaf[0] == "address" and leaf[1] in sizes for leaf in expr.leaves_of(condition)
    ):
        return int(head == "disjoint")
    return expr.apply(head, *(_without_scratch(operand, sizes) for operand in operands))


@dataclass(frozen=True)
class Draft:
    """A step of the plan, while the passes rewrite it. A setting that is None is left for them to choose."""

    function: Function
    context: Context
    grid: tuple[Expr, ...] = USER_GRID
    num_warps: int | None = None
    num_stages: int | None = None
    is_scheduled: bool = False
    """Whether a formula's schedule made this step, and so chose its tiles and its grid."""
    is_backward: bool = False
    """Whether `differentiate` made this step from the forward kernel's tiles."""
    has_checked_descriptors: bool = False
    """Whether it is a part of a step that `check_descriptors` has already seen whole."""
    growth: float | None = None
    """The iterations that a program has more than the one before it along X, where its loops' bounds do not show it."""
    is_specialized: bool = False
    """Whether Triton is to warp-specialise this step, into warps that load and warps that multiply."""
    has_plain_rows: bool = False
    """Whether a schedule's blocks are single rows, whose edges it leaves to `peel_edges`."""
    aligned_from: int | None = 0
    """The fewest lanes for which an access is worth aligning. None if a schedule has given its own hints."""

    @cached_property
    def indices(self) -> Indices:
        return Indices(self.function, self.grid, {name: value for name, _, value in self.context.computed})

    @cached_property
    def uniform(self) -> Probe:
        """A probe of the values that are the same in every program."""
        return Probe(self.indices)

    @cached_property
    def scratch(self) -> frozenset[Value]:
        """The parameters that are the plan's own buffers."""
        names = {scratch.name for scratch in self.context.scratch}
        return frozenset(param for param in self.function.params if param.name in names)

    def where_it_runs(self, op: Op, condition: Expr) -> Expr:
        """The condition, or else that the op never runs.

        That matters under `descriptors="strict"`, which demands facts of every launch.
        """
        if self.context.options.descriptors != "strict" or isinstance(condition, int):
            return condition
        excuses = map(self.context.facts.intervals.surely, never_runs(self.indices, self.uniform, op))
        return expr.any_of(*excuses, condition)

    @property
    def programs(self) -> Expr:
        return expr.mul(*self.grid)

    @contextmanager
    def attempt(self, span: Span | None) -> Iterator[None]:
        """Wraps a rewrite that may raise `Declined`, which ends the block and becomes a remark.

        Declining is the only way to give facts back. It withdraws the facts that the block was granted, and
        everything that may depend on them: what the block added to the plan, and what it cached on the draft.
        """
        context = self.context
        kept = {*vars(self), "indices", "uniform", "scratch"}  # These three ask for no fact.
        sizes = [(made, len(made)) for made in (context.computed, context.scratch, context.descriptors)]
        reaches = context.reaches
        try:
            with context.facts.withdrawn_on(Declined):
                yield
        except Declined as declined:
            context.reaches = reaches
            for made, size in sizes:
                del made[size:]
            for name in vars(self).keys() - kept:
                del vars(self)[name]
            context.decline(declined.op.span if declined.op else span, str(declined))


Pass = Callable[[Draft], Draft | Sequence[Draft] | None]
"""A pass returns what replaces the draft, or None if it changes nothing.

Either way, every fact that it was granted stays in the guard, unless it was asked within an `attempt` that declined.
"""


class Declined(Exception):
    """A rewrite does not apply, for the reason given. `Draft.attempt` turns it into a remark."""

    def __init__(self, reason: str, op: Op | None = None) -> None:
        super().__init__(reason)
        self.op = op


class DraftRewriter(Rewriter):
    """A rewriter that can give the function more parameters, and a new grid."""

    def __init__(self, draft: Draft, grid: Sequence[Expr] | None = None) -> None:
        super().__init__()
        self.draft, self.context, self.indices = draft, draft.context, draft.indices
        self.grid = draft.grid if grid is None else tuple(grid)
        self._params = self.b.block

    def finish(self) -> Draft:
        return replace(self.draft, function=self.run(self.draft.function), grid=self.grid)

    def param(self, name: str, type_: Type) -> Value:
        existing = next((param for param in self._params.args if param.name == name), None)
        if existing is None:
            self._params.args.append(existing := Value(type_, name=name))
        return existing

    def from_host(self, value: Expr, stem: str, dtype: DType = DType.I32) -> Value:
        """A parameter that the host computes from the expression.

        The guard must already prove that it fits, and `is_defined`.
        """
        if isinstance(value, int):
            return self.b.const(value, Type(dtype))
        computed = self.context.computed
        name = next((c.name for c in computed if (c.dtype, c.value) == (str(dtype), value)), None)
        if name is None:
            computed.append(Computed(name := self.context.fresh_name(stem), str(dtype), value))
        return self.param(name, Type(dtype))

    def program_id(self, axis: int) -> Value:
        return self.b.one(Opcode.PROGRAM_ID, axis=axis)

    def programs_before(self, axis: int) -> Value:
        """The size of that grid axis before this rewrite."""
        return self.from_host(self.draft.grid[axis], f"grid_{'xyz'[axis]}")

    def copy(self, op: Op, operands: Sequence[Value] | None = None) -> list[Value]:
        if op.code is Opcode.NUM_PROGRAMS and self.grid[axis := op.attrs["axis"]] != self.draft.grid[axis]:
            return [self.programs_before(axis)]
        return super().copy(op, operands)

    def placeholder(self, value: Value) -> Value:
        """A dummy of the value's type, for a place where nothing will read it."""
        if value.type.is_number:
            return self.b.const(0, value.type)
        root = self[self.indices.roots(value)[0]]
        pointer = self.b.one(Opcode.ITEM, [root]) if root.type.is_list else root
        return self.b.broadcast(self.b.bitcast(pointer, value.dtype), value.shape)

    def hoisted(self, value: Value, loop: Op) -> Value:
        """Recomputes a loop-invariant value at the current position, such as before the loop."""
        self.rewrite_all(self.indices.makers_of(self.indices.upstream_within(value, loop)))
        return self[value]


Replacement = Callable[[DraftRewriter, Op], Sequence[Value]]


def replace_ops(draft: Draft, chosen: Collection[Op], replacement: Replacement) -> Draft | None:
    """The draft with each chosen op rebuilt by `replacement`, or None if none is chosen."""

    class Replacing(DraftRewriter):
        def rewrite(self, op: Op) -> Sequence[Value]:
            return replacement(self, op) if op in chosen else self.copy(op)

    return Replacing(draft).finish() if chosen else None
