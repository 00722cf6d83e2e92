"""A tile of a matrix, whose loads and stores go by TMA where they can."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.diagnostics import Span
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.formulas import Apply, Const, Index, Load, Term, Write, indices_of, strides_of
from ....ir.nodes import Value
from ....ir.opcodes import Opcode
from ....ir.plans import ALIGNMENT
from ....ir.targets import has_tma
from ....ir.types import Type
from ...legalise.choose_tma import MAX_RANK, SHARED_ALIGNMENT
from ...shared.context import Context
from ...shared.divisibility import vector_length
from ...shared.facts import Fact
from ..building import StepBuilder, Tile
from .contractions import Axis, has_unit_stride


class Run(NamedTuple):
    """Where a tile lies along one axis."""

    axis: Axis
    size: int
    outer: tuple[Value, ...]
    start: Value
    granule: int
    """A number that the start is known to be a multiple of."""
    may_overlap: bool = False
    """Whether the tile may overlap the one before it."""


class View(NamedTuple):
    """A matrix, or a stack of them, whose rows all start on 16 bytes."""

    pointer: Value
    start: Expr
    strides: dict[Index, Expr]
    """The stride of each index. The last is 1, and the one before it belongs to the matrix's other index."""

    @property
    def fastest(self) -> Index:
        return list(self.strides)[-1]


def digits(step: StepBuilder, number: Value, extents: Sequence[Expr]) -> list[Value]:
    """The digits of a mixed-radix number, the slowest first. The first digit is not reduced by its extent."""
    found: list[Value] = []
    for extent in reversed(extents[1:]):
        radix = step.host(extent)
        found.insert(0, step.b.apply(Opcode.REM, number, radix))
        number = step.b.apply(Opcode.DIV, number, radix)
    return [number, *found] if extents else []


def run_of(step: StepBuilder, axis: Axis, size: int, number: Value) -> Run:
    """Where the tile with this number lies along the axis."""
    extents = [*(index.extent for index in axis.outer), expr.cdiv(axis.length, size)]
    *outer, last = digits(step, number, extents)
    return Run(axis, size, tuple(outer), step.b.mul(last, size), size)


def aligned_view(context: Context, pointer: Value, offset: Polynomial, axes: Sequence[Axis]) -> View | None:
    """The access as a `View`, or None. It asks for the facts that vector accesses and TMA need."""
    known, indices = strides_of(offset), [index for axis in axes for index in axis.inner]
    if known is None or len(indices) != 2 or not known.steps.keys() >= set(indices):
        return None
    slow, fast = sorted(indices, key=lambda index: known.steps[index] == 1)
    if known.steps[fast] != 1 or pointer.dtype is DType.BOOL:
        return None
    order = [*(index for index in known.steps if index not in indices), slow, fast]
    view = View(pointer, known.start, {index: known.steps[index] for index in order})
    pitches, vector = list(view.strides.values())[:-1], vector_length(pointer.dtype)
    in_range = [expr.at_most(*pair) for each in pitches for pair in ((1, each), (each, DType.I32.max))]
    facts = [(Fact.DIVISIBLE, [_divides(vector, each) for each in (known.start, *pitches)])]
    if not is_scratch(context, pointer):
        facts += [
            (Fact.ALIGNED, [expr.divides(ALIGNMENT, expr.address(pointer.name))]),
            (Fact.RANGE, in_range),
        ]
    with context.facts.on_trial():
        if not all(context.assume(kind, *conditions) for kind, conditions in facts):
            return None
    return view if all(context.assume(kind, *conditions) for kind, conditions in facts) else None


def _divides(divisor: int, size: Expr) -> Expr:
    """The condition that the divisor divides the size. A pitch that was rounded up to a multiple needs no fact."""
    factors = size[1:] if isinstance(size, tuple) and size[0] == "*" else ()
    return 1 if any(_divides(divisor, factor) == 1 for factor in factors) else expr.divides(divisor, size)


def is_scratch(context: Context, pointer: Value) -> bool:
    return any(pointer.name == scratch.name for scratch in context.scratch)


def may_use_tma(context: Context) -> bool:
    options = context.options
    return (
        has_tma(context.arch) and options.descriptors != "pointers" and "choose_tma" not in options.disabled
    )


class MatrixTile(Tile):
    """A 2-D tile of terms, with one axis for each of its two runs."""

    def __init__(
        self,
        step: StepBuilder,
        spans: Mapping[Term, Span | None],
        batch: Mapping[Index, Value],
        runs: tuple[Run, Run],
        known: Mapping[Term, Value] | None = None,
        by_tma: bool = False,
    ) -> None:
        super().__init__(step, spans, batch, {}, known)
        self.runs, self.shape = runs, tuple(run.size for run in runs)
        self.by_tma = by_tma and may_use_tma(step.context)
        self._zero_outside: set[Term] = set()
        for number, (axis, size, outer, start, _, _) in enumerate(runs):
            flat = self.b.along(self.b.add(self.b.arange(size), start), number, 2)
            self.positions.update(zip(axis.outer, outer, strict=True))
            self.positions.update(
                zip(axis.inner, digits(step, flat, [i.extent for i in axis.inner]), strict=True)
            )
            self.live |= dict.fromkeys(axis.inner, self.b.less(flat, step.host(axis.length)))

    def padded(self, term: Term, index: Index) -> Value:
        """The whole tile, with zeros where that index is outside the box."""
        value = self.value(term)
        while isinstance(term, Apply) and term.code is Opcode.CAST:
            term = term.operands[0]
        is_filled = isinstance(term, Load) and isinstance(term.fill, Const) and not term.fill.value
        if term not in self._zero_outside and not (is_filled and index in term.free):
            value = self.b.select(self.live[index], value, 0)
        return self.b.broadcast(value, self.shape)

    def _build(self, term: Term) -> Value:
        view = self._view(term.pointer, term.offset) if isinstance(term, Load) and term.is_plain else None
        if view is None:
            return super()._build(term)
        self._zero_outside.add(term)
        block = self.b.one(Opcode.DESCRIPTOR_LOAD, [self._descriptor(view), *self._corner(view)])
        return self._turned(self.b.reshape(block, block.shape[-2:]), view)

    def store(self, write: Write, value: Value, **attrs: object) -> None:
        attrs["repeated"] = any(run.may_overlap for run in self.runs) or None
        view = None if write.combine else self._view(write.pointer, write.offset)
        # A TMA store writes up to the next multiple of 16 bytes, so rows must be whole vectors.
        if view is None or not self.step.context.assume(
            Fact.DIVISIBLE, expr.divides(vector_length(value.dtype), view.fastest.extent)
        ):
            return super().store(write, value, **attrs)
        descriptor = self._descriptor(view)
        block = self.b.reshape(self._turned(self.b.broadcast(value, self.shape), view), descriptor.shape)
        self.b.emit(Opcode.DESCRIPTOR_STORE, [descriptor, block, *self._corner(view)], None, (), **attrs)

    def _view(self, pointer: Value, offset: Polynomial) -> View | None:
        width = pointer.dtype.bytes
        is_large = (
            min(self.shape) * width >= ALIGNMENT and self.shape[0] * self.shape[1] * width >= SHARED_ALIGNMENT
        )
        if not self.by_tma or not is_large or len(indices_of(offset)) > MAX_RANK:
            return None
        if any(
            run.granule * width % ALIGNMENT and has_unit_stride(offset, run.axis.inner[0])
            for run in self.runs
        ):
            return None
        return aligned_view(self.step.context, pointer, offset, [run.axis for run in self.runs])

    def _run_along(self, index: Index) -> Run | None:
        return next((run for run in self.runs if index in run.axis.inner), None)

    def _descriptor(self, view: View) -> Value:
        step = self.step
        block = tuple(run.size if (run := self._run_along(index)) else 1 for index in view.strides)
        with step.at_top():
            base = step.b.apply(Opcode.ADDPTR, step.buffer(view.pointer), step.host(view.start, "start"))
            sizes = [*(index.extent for index in view.strides), *view.strides.values()]
            return step.b.one(Opcode.TMA_DESCRIPTOR, [base, *map(step.host, sizes)], Type(base.dtype, block))

    def _corner(self, view: View) -> Iterator[Value]:
        return (run.start if (run := self._run_along(i)) else self.positions[i] for i in view.strides)

    def _turned(self, tile: Value, view: View) -> Value:
        """Transposes a tile between the order of its own axes and that of the view's, if they differ."""
        return tile if view.fastest in self.runs[1].axis.inner else self.b.transpose(tile, (1, 0))
