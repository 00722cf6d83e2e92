"""Formulas: what a kernel computes, with its programs, loops and tiles taken away. A linear layer is

    for m < M, n < N:  y[m*N + n] = b[n] + sum(k < K) x[m*K + k] * w[n*K + k]

The index space `m < M, n < N` is the formula's box, and each scalar expression in it is a term. A schedule may rely
on all of the following, which the guard of a raised kernel proves:

- Every extent is from 1 to 2^31 - 1. Every host value is defined and fits an i32, and one that multiplies an index in
  an offset is not negative.
- Over the box, every offset fits an i32 without wrapping. So i32 arithmetic computes it correctly in any order.
- Only loads can fault. Any other term is safe at any value of its indices, even outside the box.
- Formulas share no buffer that one of them writes, so they may run in any order, or together.
- Different points of a box do not conflict in memory. A point may load the element that it writes, and does so first.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from .analysis.polynomial import Atom, Host, Polynomial, factors
from .diagnostics import Span
from .dtypes import DType
from .expr import Expr
from .nodes import Number, Value
from .opcodes import Combine, Opcode, Precision


@dataclass(frozen=True)
class Index(Atom):
    """An index that runs from 0 to `extent - 1`. Sums and formulas that traverse the same data share their indices."""

    name: str
    extent: Expr


@dataclass(frozen=True)
class Opaque(Atom):
    """An atom that wraps a term which is not a polynomial, such as a quotient."""

    term: Term


@functools.cache
def _compared_fields(kind: Any) -> tuple[str, ...]:
    return tuple(each.name for each in fields(kind) if each.compare)


class _Interned(type):
    """Hash-conses terms: equal terms are one object, so comparing them takes constant time."""

    _made: ClassVar[WeakValueDictionary[Hashable, Any]] = WeakValueDictionary()

    def __call__(cls, *values: Any, **named: Any) -> Any:
        term = super().__call__(*values, **named)
        # repr tells 0.0 from -0.0, and finds NaN equal to itself.
        parts = [getattr(term, name) for name in _compared_fields(cls)]
        key = (cls, *[repr(part) if isinstance(part, float) else part for part in parts])
        return cls._made.setdefault(key, term)


@dataclass(frozen=True, eq=False)
class Term(metaclass=_Interned):
    """A scalar that depends on indices, and on memory as it was when the launch began."""

    dtype: DType

    @property
    def parts(self) -> tuple[Term, ...]:
        """The term's direct subterms, including those inside its polynomials."""
        return ()

    @cached_property
    def free(self) -> frozenset[Index]:
        """The indices that it depends on."""
        return frozenset().union(*(part.free for part in self.parts))

    @cached_property
    def rank(self) -> int:
        """A sort key that is the same in every run, unlike the object's address."""
        described = [type(self).__name__, *(_described(getattr(self, each.name)) for each in fields(self))]
        return zlib.crc32(repr(described).encode())


@dataclass(frozen=True, eq=False)
class Const(Term):
    value: Number


@dataclass(frozen=True, eq=False)
class Argument(Term):
    """A scalar parameter."""

    param: Value


@dataclass(frozen=True, eq=False)
class OfPolynomial(Term):
    """A function of one polynomial in indices, host values and opaque terms."""

    polynomial: Polynomial

    @property
    def parts(self) -> tuple[Term, ...]:
        return opaque_terms(self.polynomial)

    @cached_property
    def free(self) -> frozenset[Index]:
        return indices_of(self.polynomial)


@dataclass(frozen=True, eq=False)
class Position(OfPolynomial):
    """The value of the polynomial, computed in the term's dtype."""


@dataclass(frozen=True, eq=False)
class Quotient(Term):
    """The quotient of an i32 that is not negative inside the box, by a positive host value."""

    dividend: Polynomial
    divisor: Expr

    @property
    def parts(self) -> tuple[Term, ...]:
        return opaque_terms(self.dividend)

    @cached_property
    def free(self) -> frozenset[Index]:
        return indices_of(self.dividend)


@dataclass(frozen=True, eq=False)
class Apply(Term):
    """An elementwise op of the IR."""

    code: Opcode
    operands: tuple[Term, ...]
    attrs: tuple[tuple[str, Any], ...] = ()

    @property
    def parts(self) -> tuple[Term, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Load(Term):
    pointer: Value
    """A parameter."""
    offset: Polynomial
    mask: Term
    """What is left of the kernel's mask inside the box, such as a convolution's border. Usually `TRUE`."""
    fill: Term
    indirect: tuple[Term, ...] = ()
    """Further offsets, which come from memory and so may be anything."""

    @property
    def parts(self) -> tuple[Term, ...]:
        return (*opaque_terms(self.offset), self.mask, self.fill, *self.indirect)

    @cached_property
    def free(self) -> frozenset[Index]:
        return indices_of(self.offset).union(*(part.free for part in self.parts))

    @property
    def is_plain(self) -> bool:
        """Whether the load is an unmasked read of a strided view, which a descriptor could do."""
        return self.mask is TRUE and not self.indirect and strides_of(self.offset) is not None


@dataclass(frozen=True, eq=False)
class Reduce(Term):
    """Combines the body over further indices, in any order. A sum of 16-bit floats is made in f32."""

    kind: Combine
    over: tuple[Index, ...]
    body: Term

    @property
    def parts(self) -> tuple[Term, ...]:
        return (self.body,)

    @cached_property
    def free(self) -> frozenset[Index]:
        return self.body.free.difference(self.over)


@dataclass(frozen=True, eq=False)
class Product(Term):
    """The sum of `left * right`, computed as a `dot` of that precision would, in the term's own dtype."""

    over: tuple[Index, ...]
    left: Term
    right: Term
    precision: Precision

    @property
    def parts(self) -> tuple[Term, ...]:
        return (self.left, self.right)

    @cached_property
    def free(self) -> frozenset[Index]:
        return (self.left.free | self.right.free).difference(self.over)


TRUE, FALSE = Const(DType.BOOL, True), Const(DType.BOOL, False)


class Write(NamedTuple):
    """A formula's store or atomic update. Each point of the box writes a different element."""

    pointer: Value
    offset: Polynomial
    value: Term
    combine: Combine | None = None
    """None for a store. Else the value is combined with the element, by relaxed atomics."""
    span: Span | None = None


@dataclass(frozen=True)
class Formula:
    box: tuple[Index, ...]
    writes: tuple[Write, ...]
    spans: dict[Term, Span | None] = field(default_factory=dict, compare=False)
    """The source of each term that came from one op."""

    @cached_property
    def terms(self) -> list[Term]:
        """All the formula's terms, each once, with subterms first."""
        offsets = (term for write in self.writes for term in opaque_terms(write.offset))
        return list(walk([*offsets, *(write.value for write in self.writes)]))


def credit(spans: dict[Term, Span | None], term: Term, span: Span | None) -> None:
    """Gives a source position to the term and to its subterms, stopping at those that already have one."""
    pending = [term] if span else []
    while pending:
        if not spans.get(term := pending.pop()):
            spans[term] = span
            pending += term.parts


def walk(terms: Iterable[Term], done: Container[Term] = ()) -> Iterator[Term]:
    """The terms and all that they are made of, each once and after its parts. It does not enter those in `done`."""
    seen: set[Term] = set()
    pending = [(term, False) for term in reversed(list(terms))]
    while pending:
        term, is_ready = pending.pop()
        if is_ready:
            yield term
        elif term not in seen and term not in done:
            seen.add(term)
            pending += [(term, True), *((part, False) for part in reversed(term.parts))]


def _described(part: object) -> object:
    if isinstance(part, Polynomial):
        return [
            (sorted(map(atom_rank, factors(monomial))), factor) for monomial, factor in part.terms.items()
        ]
    if isinstance(part, tuple):
        return [_described(each) for each in part]
    return part.rank if isinstance(part, Term) else part.name if isinstance(part, Value) else part


def atom_rank(atom: Atom) -> tuple[int, str]:
    """A sort key that puts indices first, then opaque terms, then host values."""
    if isinstance(atom, Opaque):
        return 1, str(atom.term.rank)
    return 2 if isinstance(atom, Host) else 0, repr(atom)


def in_order(polynomial: Polynomial) -> Polynomial:
    """The polynomial with its terms in a canonical order, so that equal polynomials list them alike."""
    ranks = {
        monomial: sorted(map(atom_rank, factors(monomial))) or [(3, "")] for monomial in polynomial.terms
    }
    return Polynomial(
        {monomial: polynomial.terms[monomial] for monomial in sorted(ranks, key=ranks.__getitem__)}
    )


def opaque_terms(polynomial: Polynomial) -> tuple[Term, ...]:
    found = [atom.term for atom in polynomial.atoms if isinstance(atom, Opaque)]
    return tuple(sorted(found, key=lambda term: term.rank))


def indices_of(polynomial: Polynomial) -> frozenset[Index]:
    """The indices that the polynomial depends on, including those inside its opaque terms."""
    own = frozenset(atom for atom in polynomial.atoms if isinstance(atom, Index))
    return own.union(*(term.free for term in opaque_terms(polynomial)))


class Strides(NamedTuple):
    start: Expr
    steps: dict[Index, Expr]


def strides_of(offset: Polynomial) -> Strides | None:
    """The offset as a start and a step for each of its indices, if the host knows them all."""
    indices = sorted(indices_of(offset), key=lambda index: index.name)
    start, steps = offset.without(indices).on_host(), {i: offset.coefficient(i).on_host() for i in indices}
    known = {index: step for index, step in steps.items() if step is not None}
    return Strides(start, known) if start is not None and len(known) == len(steps) else None
