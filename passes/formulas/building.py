"""Builds the IR of a step from a formula's terms, on whatever tiles a schedule has chosen."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ...ir import expr
from ...ir.analysis.polynomial import Atom, Host, Polynomial, factors
from ...ir.builder import Builder, broadcast_shapes
from ...ir.diagnostics import Span
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.formulas import Apply, Argument, Const, Index, Load, Opaque, Position, Term, Write, indices_of
from ...ir.nodes import Value
from ...ir.opcodes import Opcode
from ...ir.types import Type
from ..shared.context import DEFAULT_WARPS, Draft, DraftRewriter


class StepBuilder(DraftRewriter):
    """A step with the kernel's parameters, a grid of its own, and an empty body."""

    def __init__(self, draft: Draft, grid: Sequence[Expr]) -> None:
        super().__init__(draft, [*grid, 1, 1, 1][:3])
        self._top = Builder(self.b.block)

    def step(self, body: Callable[[], object], num_warps: int, num_stages: int | None = None) -> Draft:
        self._body = body
        num_warps = num_warps if self.context.has_host else DEFAULT_WARPS
        return replace(self.finish(), num_warps=num_warps, num_stages=num_stages, is_scheduled=True)

    def build(self) -> None:
        self._body()

    def host(self, value: Expr, stem: str = "size") -> Value:
        """A host expression as an i32 value: the parameter that it equals, or else a new one that the host computes."""
        params = (p for p in self.draft.function.params if p.type == Type(DType.I32))
        return next((p for p in params if expr.arg(p.name) == value), None) or self.from_host(value, stem)

    def buffer(self, pointer: Value) -> Value:
        """The step's parameter for a buffer: the kernel's own, or scratch that another step may have named first."""
        return self.param(pointer.name, pointer.type)

    def is_inside(self, access: Load | Write) -> bool:
        """Whether the guard proves that the access is in bounds.

        Only a CPU's steps need this, since only they test bounds.
        """
        return False

    @contextmanager
    def at_top(self) -> Iterator[None]:
        """Builds outside every loop and branch, before those that are being built."""
        inner, self.b = self.b, self._top
        self.b.span = inner.span
        yield
        self.b = inner


class Tile:
    """Builds the IR of terms at given positions of their indices.

    The positions are i32 scalars, or tensors that broadcast together. `live` has a mask for each index whose
    positions may lie outside the box, and a load uses the masks of its own indices. `known` has the values of sums
    and products, and of any other term that the schedule builds itself.
    """

    def __init__(
        self,
        step: StepBuilder,
        spans: Mapping[Term, Span | None],
        positions: Mapping[Index, Value],
        live: Mapping[Index, Value],
        known: Mapping[Term, Value] | None = None,
    ) -> None:
        self.step, self.b, self.spans = step, step.b, spans
        self.positions, self.live, self.known = dict(positions), dict(live), dict(known or {})

    def value(self, term: Term) -> Value:
        """The term's value. It has size 1 along the axes that the term does not depend on, or is a scalar."""
        if term not in self.known:
            with self.b.at(self.spans.get(term)):
                self.known[term] = self._build(term)
        return self.known[term]

    def _build(self, term: Term) -> Value:
        b = self.b
        match term:
            case Const():
                return b.const(term.value, Type(term.dtype))
            case Argument():
                return term.param
            case Position():
                return self.integer(term.polynomial, term.dtype)
            case Apply(code=Opcode.CAST | Opcode.BITCAST | Opcode.INLINE_ASM):
                sources = self.together(*map(self.value, term.operands))
                return b.one(term.code, sources, Type(term.dtype, sources[0].shape), **dict(term.attrs))
            case Apply():
                return b.apply(term.code, *map(self.value, term.operands))
            case Load():
                pointers = self.pointers(term.pointer, term.offset)
                for offset in term.indirect:
                    pointers = b.apply(Opcode.ADDPTR, pointers, self.value(offset))
                mask = b.all_of(self.value(term.mask), self.mask(term.free))
                operands = self.together(pointers, mask, self.value(term.fill))
                return b.one(Opcode.LOAD, operands, inside=self.step.is_inside(term) or None)
        raise AssertionError(f"the schedule has not worked out a {type(term).__name__}")

    def integer(self, polynomial: Polynomial, dtype: DType = DType.I32) -> Value:
        """The polynomial's value. The smallest tensors are added first, so that few additions are of the whole tile."""
        b, total = self.b, self.b.const(0, Type(dtype))
        addends = []
        for monomial, factor in polynomial.terms.items():
            addend = b.const(factor, Type(dtype))
            for atom in sorted(
                factors(monomial), key=lambda atom: (not isinstance(atom, Host), _order(atom))
            ):
                addend = b.mul(b.cast(self._atom(atom), dtype), addend)
            addends.append(addend)
        for addend in sorted(addends, key=lambda each: each.type.size):
            total = b.add(total, addend)
        return total

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Index):
            return self.positions[atom]
        if isinstance(atom, Host):
            return self.step.host(atom.value)
        assert isinstance(atom, Opaque)
        return self.value(atom.term)

    def pointers(self, base: Value, offset: Polynomial) -> Value:
        return self.b.apply(Opcode.ADDPTR, self.step.buffer(base), self.integer(offset))

    def mask(self, indices: frozenset[Index]) -> Value:
        """The mask that is true where those indices are inside the box."""
        return self.b.all_of(*dict.fromkeys(live for index, live in self.live.items() if index in indices))

    def together(self, *values: Value) -> list[Value]:
        shape = broadcast_shapes(*(value.shape for value in values))
        assert shape is not None
        return [self.b.broadcast(value, shape) for value in values]

    def with_pieces(self, totals: Sequence[Value], pieces: Mapping[Term, Load]) -> tuple[Value, ...]:
        """Adds to each sum's total the piece of it that an earlier step left in scratch memory."""
        added = []
        for total, (term, piece) in zip(totals, pieces.items(), strict=True):
            with self.b.at(self.spans.get(term)):
                added.append(self.b.add(total, self.value(piece)))
        return tuple(added)

    def write(self, writes: Sequence[Write]) -> None:
        """Emits the writes.

        All the values are computed first, since one may load the element that another is stored to.
        """
        values = []
        for write in writes:
            with self.b.at(write.span):
                values.append(self.value(write.value))
        for write, value in zip(writes, values, strict=True):
            with self.b.at(write.span):
                self.store(write, value)

    def store(self, write: Write, value: Value, **attrs: object) -> None:
        pointers = self.pointers(write.pointer, write.offset)
        operands = self.together(pointers, value, self.mask(indices_of(write.offset)))
        inside = self.step.is_inside(write) or None
        if write.combine is None:
            self.b.emit(Opcode.STORE, operands, None, (), inside=inside, **attrs)
        else:
            self.b.emit(Opcode.ATOMIC, operands, kind=write.combine, sem="relaxed", inside=inside)


def _order(atom: Atom) -> str:
    """A sort key for a monomial's atoms, since a set's order changes from run to run."""
    return repr(atom) if isinstance(atom, Host | Index) else "~"
