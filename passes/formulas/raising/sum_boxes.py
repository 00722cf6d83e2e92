"""Finds the box of a sum, which its loads' masks bound as well as its loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.formulas import FALSE, TRUE, Const, Load, Term, credit, walk
from ....ir.opcodes import Combine, Opcode
from ...shared.context import Declined
from ...shared.map_costs import MOST_TAPS
from .algebra import Algebra
from .bounds import ONE, ZERO
from .boxes import Scope
from .substitution import rewritten
from .terms import Below, Sum, conjuncts, identity


class SumScope(Scope):
    """The scope of a sum. Its loads' masks can bound its box too, since all the masked lanes add the same value."""

    def __init__(self, algebra: Algebra, total: Sum) -> None:
        super().__init__(algebra, total.over, total.given, total.bodies)
        self.total, self.neutral = total, identity(total.kind, total.dtype)
        self.padding = self.neutral
        """The value that the lanes outside the box contributed."""

    def settled(self) -> Term:
        self.settle()
        algebra, total = self.algebra, self.total
        if self.given is FALSE or self._is_neutral(self._addend(self.terms)):
            return self.padding
        if self.given is not TRUE:
            self._mask_window()
        unused = [each for each in self.variables if any(each not in term.free for term in self.terms)]
        if total.precision and (unused or not self.variables):
            raise Declined("a `dot` sums along an axis that one side does not have")
        over = tuple(each for each in self.variables if each not in unused)
        if total.precision:
            whole: Term = Sum(total.dtype, total.kind, over, TRUE, tuple(self.terms), total.precision)
        else:
            whole = algebra.total(total.kind, over, TRUE, self.terms[0])
        credit(algebra.spans, whole, algebra.spans.get(total))
        for each in unused:
            whole = self._repeated(whole, self.ranges.extents[each])
        return algebra.combine(total.kind, whole, self.padding)

    def _mask_window(self) -> None:
        """Handles a few addends whose number varies from point to point, by computing them all and masking some off."""
        algebra, given = self.algebra, self.given
        count = expr.mul(*(each.extent for each in self.variables))
        if self.total.precision or not isinstance(count, int) or count > MOST_TAPS:
            raise Declined("the bounds of a sum are not the same for the whole launch")

        def masked(term: Term) -> Term:
            if not isinstance(term, Load):
                return term
            return algebra.load(term.pointer, term.indirect, algebra.both(term.mask, given), term.fill)

        (body,) = rewritten(algebra, self.terms, after=masked)
        self.given, self.terms = TRUE, [algebra.select(given, body, self.neutral)]

    def _repeated(self, term: Term, count: Polynomial) -> Term:
        algebra, kind = self.algebra, self.total.kind
        if kind is Combine.XOR and term is not self.neutral:
            raise Declined("its result depends on the size of its blocks")
        if kind is not Combine.ADD or term is self.neutral:
            return term
        self.ranges.demand_fit(count)
        return algebra.apply(Opcode.MUL, term.dtype, term, algebra.cast(algebra.position(count), term.dtype))

    def _change_once(self) -> bool:
        return self._adopt_mask() or super()._change_once() or self._clip_by_mask()

    def _masks(self) -> Iterator[Below]:
        return (t for t in walk(self.terms) if isinstance(t, Below) and not t.free.isdisjoint(self.variables))

    def _where_not(self, mask: Term) -> Term:
        return self._addend(rewritten(self.algebra, self.terms, known={mask: FALSE}))

    def _addend(self, sides: Sequence[Term]) -> Term:
        algebra = self.algebra
        if len(sides) == 1:
            return sides[0]
        return algebra.apply(
            Opcode.MUL, self.total.dtype, *(algebra.cast(side, self.total.dtype) for side in sides)
        )

    def _is_neutral(self, term: Term) -> bool:
        return (
            isinstance(term, Const) and isinstance(self.neutral, Const) and term.value == self.neutral.value
        )

    def _adopt_mask(self) -> bool:
        """Replaces a loop's own bound, which tests only where a tile starts, by a load's mask that implies it."""
        for mask in self._masks() if self.given is not TRUE else ():
            implies = any(self.algebra.implies(mask, each) for each in conjuncts(self.given))
            if implies and self._is_neutral(self._where_not(mask)):
                self.given = self.algebra.both(self.given, mask)
                return True
        return False

    def _clip_by_mask(self) -> bool:
        algebra, kind = self.algebra, self.total.kind
        for mask in self._masks():
            if (limit := self._limit(mask)) is None or limit[1] != ONE:
                continue
            variable, _, bound = limit
            if self.ranges.is_empty_remainder(bound):
                self.terms = rewritten(algebra, self.terms, known={mask: FALSE})
                return True
            if variable in (outside := self._where_not(mask)).free | self.given.free:
                continue
            if not self._is_neutral(outside):
                if isinstance(outside, Const) and kind is Combine.ADD:
                    raise Declined("its result depends on the size of its blocks")
                loads = {term for term in walk([outside]) if isinstance(term, Load)}
                if variable in self._clipped or not loads.issubset(walk(self.terms)):
                    continue
                spare = self.ranges.extents[variable] - bound
                others = algebra.total(
                    kind, [v for v in self.variables if v != variable], self.given, outside
                )
                extra = algebra.select(
                    algebra.below(ZERO - spare), self._repeated(others, spare), self.neutral
                )
                self.padding = algebra.combine(kind, self.padding, extra)
            return self._shorten(variable, bound, mask)
        return False
