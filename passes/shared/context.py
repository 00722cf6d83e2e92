"""What a pass works on, and what it may ask for or add to the plan."""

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
    """False when someone else launches the kernel: once, with 4 warps, and with no scratch memory.

    The device then tests the guard, and the programs that were launched serve the steps' grids, in any order.
    """
    is_thrifty: bool = False
    """True for a rung of a package's ladder, which does without facts that win little."""
    processor: Processor | None = None
    """The CPU that a native plan is for. `arch` then means nothing."""
    computed: list[Computed] = field(default_factory=list)
    scratch: list[Scratch] = field(default_factory=list)
    descriptors: list[HostDescriptor] = field(default_factory=list)
    fault_sites: list[str] = field(default_factory=list)
    fault_record: str = ""
    remarks: list[Diagnostic] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    loop_lengths: dict[Expr, Expr] = field(default_factory=dict)
    """By trip count, the elements that a strip-mined loop covers, so that passes ask one question of it.

    Only the cost model may read it: the facts behind an entry may have been withdrawn.
    """
    reaches: Reaches = field(default_factory=dict)
    """With no host, what stands in for the buffers' extents."""
    current_pass: str = ""
    steps: int = 1
    """How many the plan had when the pass was given its draft."""

    def assume(self, kind: Fact, *conditions: Expr) -> bool:
        condition = self.without_scratch(expr.all_of(*conditions))
        if not self.has_host:
            # The whole ladder stands behind one test of the launch's size.
            condition = 1 if kind is Fact.LARGE else without_extents(condition, self.reaches)
        return self.facts.assume(kind, condition)

    def without_scratch(self, value: Expr) -> Expr:
        sizes = {each.name: each.elements for each in self.scratch}
        return _without_scratch(value, sizes) if sizes else value

    def is_defined(self, *values: Expr) -> bool:
        """Asks that the host can evaluate them. A fact that was granted of a value shows that already."""
        return self.assume(Fact.RANGE, self.facts.intervals.defined(*values))

    def pays(self, condition: Expr, kind: Fact = Fact.PROFIT) -> bool:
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
    """No launch has the plan's own buffers. Each has the size that the plan gave it, and overlaps nothing."""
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
    """A step of the plan, while passes work on it. None leaves a setting to them."""

    function: Function
    context: Context
    grid: tuple[Expr, ...] = USER_GRID
    num_warps: int | None = None
    num_stages: int | None = None
    is_scheduled: bool = False
    """Whether a formula's schedule made it, and so chose its tiles and its grid."""
    is_specialized: bool = False
    """Whether Triton is to split its warps into those that load and those that multiply."""
    has_plain_rows: bool = False
    """Whether a schedule's blocks are single rows, whose edges it leaves to `peel_edges`."""
    aligned_from: int | None = 0
    """The lanes from which an access is worth aligning. None where a schedule has given its own hints."""

    @cached_property
    def indices(self) -> Indices:
        return Indices(self.function, self.grid, {name: value for name, _, value in self.context.computed})

    @cached_property
    def uniform(self) -> Probe:
        """What is the same in every program."""
        return Probe(self.indices)

    @cached_property
    def scratch(self) -> frozenset[Value]:
        """The parameters that are the plan's own buffers."""
        names = {scratch.name for scratch in self.context.scratch}
        return frozenset(param for param in self.function.params if param.name in names)

    def where_it_runs(self, op: Op, condition: Expr) -> Expr:
        """Under `descriptors="strict"` a fact is demanded of every launch, so one that skips the op is excused."""
        if self.context.options.descriptors != "strict" or isinstance(condition, int):
            return condition
        excuses = map(self.context.facts.intervals.surely, never_runs(self.indices, self.uniform, op))
        return expr.any_of(*excuses, condition)

    @property
    def programs(self) -> Expr:
        return expr.mul(*self.grid)

    @contextmanager
    def attempt(self, span: Span | None) -> Iterator[None]:
        """A rewrite that may raise `Declined`, which ends the block and becomes a remark.

        That is the one way to say that a fact was not relied on. The facts that the block was granted are
        withdrawn, with all that may rest on them: what it added to the plan, and what it cached on the draft.
        """
        context = self.context
        kept = {*vars(self), "indices", "uniform", "scratch"}  # Which ask for no fact.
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
"""Gives what replaces the draft, or None if it changes nothing.

Either way it is taken to rely on every fact that it was granted, outside an `attempt` that declined.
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
        """The guard must already show that the value fits, and that it `is_defined`."""
        if isinstance(value, int):
            return self.b.const(value, Type(dtype))
        computed = self.context.computed
        name = next((c.name for c in computed if (c.dtype, c.value) == (str(dtype), value)), None)
        if name is None:
            computed.append(Computed(name := self.context.fresh_name(stem), str(dtype), value))
        return self.param(name, Type(dtype))

    def program_id(self, axis: int) -> Value:
        return self.b.one(Opcode.PROGRAM_ID, axis=axis)

    def copy(self, op: Op, operands: Sequence[Value] | None = None) -> list[Value]:
        if op.code is Opcode.NUM_PROGRAMS and self.grid[axis := op.attrs["axis"]] != self.draft.grid[axis]:
            return [self.from_host(self.draft.grid[axis], f"grid_{'xyz'[axis]}")]
        return super().copy(op, operands)

    def placeholder(self, value: Value) -> Value:
        """Something of the value's type, to stand where nothing will read it."""
        if value.type.is_number:
            return self.b.const(0, value.type)
        root = self[self.indices.roots(value)[0]]
        pointer = self.b.one(Opcode.ITEM, [root]) if root.type.is_list else root
        return self.b.broadcast(self.b.bitcast(pointer, value.dtype), value.shape)

    def hoisted(self, value: Value, loop: Op) -> Value:
        """Builds, at the current position, a value for which `is_invariant` holds."""
        self.rewrite_all(self.indices.makers_of(self.indices.upstream_within(value, loop)))
        return self[value]


Replacement = Callable[[DraftRewriter, Op], Sequence[Value]]


def replace_ops(draft: Draft, chosen: Collection[Op], replacement: Replacement) -> Draft | None:
    """The draft with each chosen op rebuilt by `replacement`, or None if none is chosen."""

    class Replacing(DraftRewriter):
        def rewrite(self, op: Op) -> Sequence[Value]:
            return replacement(self, op) if op in chosen else self.copy(op)

    return Replacing(draft).finish() if chosen else None
