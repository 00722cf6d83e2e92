"""Where gradients are kept while a derived kernel runs, and the steps that prepare and finish them.

A `Seed` gives the gradient of what the forward kernel wrote. A `Total` gathers the gradient of what it read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...ir import expr
from ...ir.builder import Builder, broadcast_shapes
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.nodes import Value
from ...ir.opcodes import Combine, Opcode
from ...ir.plans import Scratch
from ...ir.types import Type, pointer_to
from ..formulas.building import StepBuilder
from ..shared.context import DEFAULT_WARPS, Context, Draft
from ..shared.facts import Fact
from .rules import wide

_BLOCK = 2048
_LIMB = 2.0**30
"""The scale of a fixed-point addend. An i64 holds the sum of 2³² integers of that size."""


class Access(NamedTuple):
    locate: Callable[[Value], Value]
    """Given the start of any buffer with the accessed one's layout, gives the pointers to the same elements in it."""
    mask: Value


def fits_i32(context: Context, size: Expr) -> bool:
    return context.assume(Fact.RANGE, expr.at_most(size, DType.I32.max - _BLOCK))


class Span(NamedTuple):
    """How many elements a buffer has below its pointer, as a reversed view does, and from its pointer up."""

    before: Expr
    extent: Expr

    @staticmethod
    def of(context: Context, *buffers: Value) -> Span:
        """The span of the largest of the buffers, since one that the caller passes as None has no elements."""
        before, extent = (
            _largest([leaf(each.name) for each in buffers]) for leaf in (expr.before, expr.extent)
        )
        return Span(0 if context.assume(Fact.RANGE, expr.equal(before, 0)) else before, extent)

    @property
    def size(self) -> Expr:
        return expr.add(self.before, self.extent)


def _largest(values: Sequence[Expr]) -> Expr:
    return values[0] if len(values) == 1 else expr.apply("max", values[0], _largest(values[1:]))


class Place(NamedTuple):
    """A gradient parameter, or scratch memory that is laid out like one."""

    buffer: Value
    span: Span
    is_given: Expr
    is_scratch: bool = False

    @staticmethod
    def of(context: Context, param: Value) -> Place:
        is_given = expr.at_most(1, expr.extent(param.name))
        return Place(param, Span.of(context, param), 1 if context.assume(Fact.OPTION, is_given) else is_given)

    def scratch(self, context: Context, stem: str, dtype: DType) -> Place:
        name = context.fresh_name(stem)
        context.scratch.append(Scratch(name, str(dtype), expr.apply("max", 1, self.span.size)))
        return self._replace(buffer=Value(pointer_to(dtype), name=name), is_scratch=True)

    def _operands(self, step: StepBuilder, access: Access, value: Value | float) -> list[Value]:
        b, base = step.b, step.buffer(self.buffer)
        if self.is_scratch:
            base = b.apply(Opcode.ADDPTR, base, step.from_host(self.span.before, "before", DType.I64))
        is_given = b.apply(Opcode.NE, step.from_host(self.is_given, "is_given"), 0)
        value = b.cast(value, base.dtype) if isinstance(value, Value) else b.const(value, Type(base.dtype))
        operands = [access.locate(base), value, b.all_of(access.mask, is_given)]
        shape = broadcast_shapes(*(each.shape for each in operands))
        assert shape is not None
        return [b.broadcast(each, shape) for each in operands]

    def load(self, step: StepBuilder, access: Access) -> Value:
        pointers, zeros, mask = self._operands(step, access, 0)
        loaded = step.b.one(Opcode.LOAD, [pointers, mask, zeros])
        return step.b.cast(loaded, wide(loaded.dtype)) if loaded.dtype.is_float else loaded

    def store(self, step: StepBuilder, access: Access, value: Value | float) -> None:
        step.b.emit(Opcode.STORE, self._operands(step, access, value))

    def update(self, step: StepBuilder, access: Access, addend: Value) -> None:
        self.store(step, access, step.b.add(self.load(step, access), addend))

    def atomic(self, step: StepBuilder, access: Access, kind: Combine, value: Value | float) -> Value:
        return step.b.one(Opcode.ATOMIC, self._operands(step, access, value), kind=kind, sem="relaxed")


def over_span(draft: Draft, span: Span, body: Callable[[StepBuilder, Access], object]) -> Draft:
    """A step that visits each element."""
    step = StepBuilder(draft, [expr.cdiv(span.size, _BLOCK)])
    b, dtype = step.b, DType.I32 if fits_i32(draft.context, span.size) else DType.I64

    def build() -> None:
        at = b.add(b.mul(b.cast(step.program_id(0), dtype), _BLOCK), b.cast(b.arange(_BLOCK), dtype))
        offsets = b.sub(at, step.from_host(span.before, "before", dtype))
        inside = b.less(at, step.from_host(span.size, "elements", dtype))
        body(step, Access(lambda base: b.apply(Opcode.ADDPTR, base, offsets), inside))

    return step.step(build, DEFAULT_WARPS)


def cleared(draft: Draft, *places: Place) -> Draft:
    """A step that zeroes the places, which must all have the same span."""
    return over_span(draft, places[0].span, lambda step, at: [place.store(step, at, 0) for place in places])


@dataclass
class Seed:
    """An output's gradient, read directly.

    That is correct if the kernel writes each element once, or only adds to it.
    """

    place: Place
    is_consumed = False

    @property
    def span(self) -> Span:
        return self.place.span

    def prepare(self, draft: Draft) -> list[Draft]:
        return []

    def take(self, step: StepBuilder, access: Access, *, overwrites: bool) -> Value:
        return self.place.load(step, access)


@dataclass
class Total:
    """An input's gradient, to which each load adds by a float atomic."""

    gradient: Place

    @property
    def span(self) -> Span:
        return self.gradient.span

    @property
    def measuring(self) -> Total:
        """What stands in for this total in a measuring run ahead of the real one."""
        return _Ignored(self.gradient)

    def add(self, step: StepBuilder, access: Access, addend: Value) -> None:
        self.gradient.atomic(step, access, Combine.ADD, addend)


class _Ignored(Total):
    def add(self, step: StepBuilder, access: Access, addend: Value) -> None:
        pass


@dataclass
class Unshared(Total):
    """A total for a buffer in which no element is loaded twice, so that it needs no atomics."""

    replaces: bool

    def add(self, step: StepBuilder, access: Access, addend: Value) -> None:
        (self.gradient.store if self.replaces else self.gradient.update)(step, access, addend)


@dataclass
class InScratch(Total):
    """A total that is summed in f32 or f64 scratch memory. A last step rounds it into the gradient."""

    sums: Place

    def clear(self, draft: Draft) -> Draft:
        return cleared(draft, self.sums)

    def add(self, step: StepBuilder, access: Access, addend: Value) -> None:
        self.sums.atomic(step, access, Combine.ADD, addend)

    def sum_at(self, step: StepBuilder, access: Access) -> Value:
        return self.sums.load(step, access)

    def finish(self, draft: Draft, *, replaces: bool) -> Draft:
        def write(step: StepBuilder, access: Access) -> None:
            total = self.sum_at(step, access)
            if replaces:
                return self.gradient.store(step, access, total)
            # The gaps of a strided view get nothing, and may belong to another tensor.
            is_touched = step.b.all_of(access.mask, step.b.apply(Opcode.NE, total, 0))
            self.gradient.update(step, access._replace(mask=is_touched), total)

        return over_span(draft, self.gradient.span, write)


@dataclass
class InFixedPoint(InScratch):
    """A fixed-point sum, which has the same bits in any order, for `deterministic=True`.

    A first run finds each element's largest addend. The second adds each addend's ratio to that, as integers.
    """

    finer: Place | None
    """A second word of 30 more bits, which an f64 needs beside `sums`."""
    peaks: Place

    @property
    def measuring(self) -> Total:
        return _Peaks(self.peaks)

    def clear(self, draft: Draft) -> Draft:
        return cleared(draft, *filter(None, (self.sums, self.finer, self.peaks)))

    def _peak(self, step: StepBuilder, access: Access) -> Value:
        b = step.b
        return b.cast(b.bitcast(self.peaks.load(step, access), wide(self.gradient.buffer.dtype)), DType.F64)

    def add(self, step: StepBuilder, access: Access, addend: Value) -> None:
        b = step.b
        rest = b.apply(Opcode.DIV_RN, b.cast(addend, DType.F64), self._peak(step, access))
        for limb in filter(None, (self.sums, self.finer)):
            scaled = b.mul(rest, _LIMB)
            whole = b.apply(Opcode.FLOOR, b.add(scaled, 0.5))
            limb.atomic(step, access, Combine.ADD, whole)
            rest = b.sub(scaled, whole)

    def sum_at(self, step: StepBuilder, access: Access) -> Value:
        b = step.b
        ratio = b.const(0, Type(DType.F64))
        for limb in filter(None, (self.finer, self.sums)):
            ratio = b.mul(b.add(ratio, b.cast(limb.load(step, access), DType.F64)), 1 / _LIMB)
        return b.cast(b.mul(ratio, self._peak(step, access)), wide(self.gradient.buffer.dtype))


class _Peaks(Total):
    def add(self, step: StepBuilder, access: Access, addend: Value) -> None:
        self.gradient.atomic(step, access, Combine.MAX, _magnitude_bits(step.b, addend))


def _magnitude_bits(b: Builder, value: Value) -> Value:
    """The bits of the value's magnitude. As integers they sort as the magnitudes do, with NaN above all."""
    bits = DType.integer(value.dtype.bits, signed=True)
    return b.apply(Opcode.AND, b.bitcast(value, bits), bits.max)


def shared_total(context: Context, gradient: Place) -> Total:
    """The total for a buffer whose elements may each be loaded many times."""
    dtype = wide(gradient.buffer.dtype)
    if context.options.deterministic:
        sums = gradient.scratch(context, "fixed_sums", DType.I64)
        finer = gradient.scratch(context, "fixed_sums", DType.I64) if dtype is DType.F64 else None
        peaks = gradient.scratch(context, "peaks", DType.integer(dtype.bits, signed=True))
        return InFixedPoint(gradient, sums, finer, peaks)
    if dtype is gradient.buffer.dtype:
        return Total(gradient)
    return InScratch(gradient, gradient.scratch(context, "wide_sums", dtype))


@dataclass
class WorkingCopy(Seed):
    """A copy of an output's gradient, for a buffer whose elements may be written more than once.

    The last store to an element takes its gradient, and leaves zero for the earlier ones.
    """

    first: Place | None
    """The output's gradient, which the copy starts from."""
    is_consumed = True

    def prepare(self, draft: Draft) -> list[Draft]:
        def copy(step: StepBuilder, access: Access) -> None:
            self.place.store(step, access, self.first.load(step, access) if self.first else 0)

        return [over_span(draft, self.span, copy)]

    def take(self, step: StepBuilder, access: Access, *, overwrites: bool) -> Value:
        return (
            self.place.atomic(step, access, Combine.XCHG, 0) if overwrites else self.place.load(step, access)
        )


@dataclass
class ReadBack(InScratch):
    """The loads of a buffer with a working copy add to that copy. What is left in the end is the input's gradient."""

    is_unshared: bool

    @property
    def measuring(self) -> Total:
        return self

    def add(self, step: StepBuilder, access: Access, addend: Value) -> None:
        if self.is_unshared:
            return self.sums.update(step, access, addend)
        super().add(step, access, addend)
