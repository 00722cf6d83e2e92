"""Reverse mode over terms. Each term is a tensor over its free indices, so a broadcast's adjoint is a sum."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from ....ir.diagnostics import Span
from ....ir.dtypes import DType
from ....ir.formulas import TRUE, Apply, Const, Formula, Index, Load, Product, Reduce, Term, walk
from ....ir.nodes import Value
from ....ir.opcodes import Combine, Opcode
from ...formulas.maps.parts import whole_load
from ...formulas.raising.terms import const
from ...formulas.reindexing import Rewriting
from ...shared.context import Declined
from ..rules import DERIVATIVES, Adjoint, Row, added, through_elementwise, wide
from .terms import ON_TERMS, in_order, only_where, summed

_PARTIAL = (
    *(Opcode.DIV, Opcode.DIV_RN, Opcode.REM, Opcode.POW, Opcode.EXP, Opcode.EXP2),
    *(Opcode.LOG, Opcode.LOG2, Opcode.SQRT, Opcode.SQRT_RN, Opcode.RSQRT),
)
"""The ops that give NaN or infinity for some finite operands."""


def _without_marks(term: Term) -> Term:
    return term.operands[0] if isinstance(term, Apply) and term.code is Opcode.DERIVE_AS else term


class Adjoints:
    def __init__(
        self, formulas: Sequence[Formula], inputs: Collection[Value], seeds: Mapping[Value, Value]
    ) -> None:
        """`seeds` has the gradient of each output."""
        self.of_loads: dict[Load, Term] = {}
        self.spans: dict[Term, Span | None] = {}
        self.plain = Rewriting(change=_without_marks).term
        self._found: dict[Term, Adjoint] = {}
        self._credited: set[Term] = set()
        """The terms that are in `spans`, along with all their subterms."""
        writes = [(each.box, write) for each in formulas for write in each.writes if write.pointer in seeds]
        terms = list(walk(write.value for _, write in writes))
        self._varied: set[Term] = set()
        for term in terms:
            is_input = isinstance(term, Load) and term.pointer in inputs
            if term.dtype.is_float and (is_input or not self._varied.isdisjoint(_sources(term))):
                self._varied.add(term)

        spans = {term: span for formula in formulas for term, span in formula.spans.items()}
        for box, write in writes:
            seed = whole_load(seeds[write.pointer], write.offset)
            self.spans[seed] = write.span
            self._add(write.value, Adjoint(ON_TERMS.cast(seed, wide(seed.dtype))), box, write.span)
        for term in reversed(terms):
            span = self.spans[self.plain(term)] = spans.get(term) or self.spans.get(self.plain(term))
            if adjoint := self._found.get(term):
                for source, share, indices in self._through(term, adjoint):
                    self._add(source, share, indices, span)
                if isinstance(term, Load) and term.pointer in inputs:
                    plain = self.plain(term)
                    assert isinstance(plain, Load)
                    earlier = Adjoint(self.of_loads[plain]) if plain in self.of_loads else None
                    self.of_loads[plain] = added(ON_TERMS, earlier, adjoint).value

    def _add(self, term: Term, share: Adjoint | None, indices: Collection[Index], span: Span | None) -> None:
        """Adds a share, which is a tensor over `indices`, to the term's adjoint.

        Indices that the term lacks are summed out.
        """
        if share and term in self._varied:
            total = summed(share.value, set(indices) - term.free)
            self._found[term] = added(ON_TERMS, self._found.get(term), share._replace(value=total))
            for new in walk([self._found[term].value], self._credited):
                self.spans.setdefault(new, span)
                self._credited.add(new)

    def _through(
        self, term: Term, adjoint: Adjoint
    ) -> Iterator[tuple[Term, Adjoint | None, Collection[Index]]]:
        match term:
            case Apply():
                shares = through_elementwise(ON_TERMS, term.code, adjoint, term, term.operands, self.plain)
                yield from (
                    (each, share, term.free) for each, share in zip(term.operands, shares, strict=True)
                )
            case Load() if term.mask is not TRUE:
                outside = only_where(ON_TERMS.apply(Opcode.NOT, self.plain(term.mask)), adjoint.value)
                yield term.fill, Adjoint(outside, True), term.free
            case Reduce():
                share = adjoint if term.kind is Combine.ADD else self._shared_by_ties(term, adjoint)
                yield term.body, share._replace(may_be_steep=False), term.free.union(term.over)
            case Product():
                for own, other in (term.parts, term.parts[::-1]):
                    value = _of_factor(term, own, _where_used(self.plain(other), adjoint), adjoint.value)
                    yield own, Adjoint(value, adjoint.may_be_idle), own.free

    def _shared_by_ties(self, extreme: Reduce, adjoint: Adjoint) -> Adjoint:
        if any(map(_is_float_sum, walk([extreme.body]))):
            raise Declined("it takes the extreme of sums, which two schedules might round differently")
        reaches = ON_TERMS.apply(Opcode.EQ, self.plain(extreme.body), self.plain(extreme))
        count = summed(only_where(reaches, const(1, adjoint.value.dtype)), extreme.over)
        return Adjoint(only_where(reaches, ON_TERMS.apply(Opcode.DIV, adjoint.value, count)), True)


def _is_float_sum(term: Term) -> bool:
    is_sum = isinstance(term, Product) or (isinstance(term, Reduce) and term.kind is Combine.ADD)
    return is_sum and term.dtype.is_float


def _sources(term: Term) -> Sequence[Term]:
    match term:
        case Load():
            return [term.fill]
        case Apply(code=Opcode.DERIVE_AS):
            return term.operands[1:]
        case Apply() if DERIVATIVES[term.code] is Row.CONSTANT:
            return []
    return term.parts


def _where_used(factor: Term, adjoint: Adjoint) -> Term:
    """The factor, zeroed in rows that no result depends on. Those may hold NaN, which the product would spread."""
    if not adjoint.may_be_idle or not any(map(_may_leave_the_finite, walk([factor]))):
        return factor
    given = adjoint.value
    size = summed(ON_TERMS.apply(Opcode.ABS, given), given.free - factor.free)
    return only_where(ON_TERMS.apply(Opcode.NE, size, const(0, size.dtype)), factor)


def _may_leave_the_finite(term: Term) -> bool:
    if isinstance(term, Const):
        return not math.isfinite(term.value)
    return isinstance(term, Apply) and term.dtype.is_float and term.code in _PARTIAL


def _of_factor(product: Product, own: Term, other: Term, given: Term) -> Term:
    """The adjoint of one side of a product, which is a product too, with the same precision."""
    over = product.free.union(product.over) - own.free
    if over and over <= given.free and given.free - other.free and other.free - given.free:
        dtype = DType.BF16 if own.dtype.is_fp8 else own.dtype
        sides = ON_TERMS.cast(given, dtype), ON_TERMS.cast(other, dtype)
        return Product(given.dtype, in_order(over), *sides, product.precision)
    return summed(ON_TERMS.apply(Opcode.MUL, given, ON_TERMS.cast(other, given.dtype)), over)
