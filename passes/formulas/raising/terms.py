"""The terms that exist only while a kernel is being raised, and small questions about any term."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ....ir.dtypes import DType
from ....ir.formulas import (
    TRUE,
    Apply,
    Const,
    Index,
    OfPolynomial,
    Term,
)
from ....ir.nodes import Number
from ....ir.opcodes import Combine, Opcode, Precision
from ....ir.scalars import convert, neutral

OPCODES: dict[Combine, Opcode] = {kind: Opcode(kind) for kind in Combine if kind is not Combine.XCHG}


@dataclass(frozen=True, eq=False)
class Below(OfPolynomial):
    """Whether the polynomial, worked out exactly, is negative. Every comparison of indices takes this form."""


@dataclass(frozen=True, eq=False)
class Sum(Term):
    """A `Reduce`, or with two bodies a `Product`, that still runs over the kernel's own loops and lanes."""

    kind: Combine
    over: tuple[Index, ...]
    given: Term
    """The condition of an addend.

    Where it is false the bodies must not even be loaded, so it has to become a bound of the box.
    """
    bodies: tuple[Term, ...]
    precision: Precision | None

    @property
    def parts(self) -> tuple[Term, ...]:
        return (self.given, *self.bodies)

    @cached_property
    def free(self) -> frozenset[Index]:
        return frozenset().union(*(part.free for part in self.parts)).difference(self.over)


def const(value: Number, dtype: DType) -> Term:
    return Const(dtype, convert(value, dtype))


def identity(kind: Combine, dtype: DType) -> Term:
    return Const(dtype, neutral(kind, dtype))


def is_index_type(dtype: DType) -> bool:
    return dtype.is_int and dtype.bits >= 32


def operands_of(term: Term, code: Opcode) -> tuple[Term, ...]:
    """The term's operands if it applies that opcode, and else an empty tuple."""
    return term.operands if isinstance(term, Apply) and term.code is code else ()


def conjuncts(condition: Term) -> list[Term]:
    found = []
    while pair := operands_of(condition, Opcode.AND):
        condition, last = pair
        found.append(last)
    return [each for each in (condition, *reversed(found)) if each is not TRUE]
