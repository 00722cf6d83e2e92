"""Changes the variables of a write or a sum until they are the indices of a box.

For example, `tile * 32 + lane` under the mask `< n` becomes one index `i < n`. Each change is a bijection on the
points, so it cannot hide a tile that the kernel visits twice, or skips.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from ....ir import expr
from ....ir.analysis.polynomial import Atom, Polynomial
from ....ir.dtypes import DType
from ....ir.formulas import FALSE, TRUE, Apply, Index, Load, Opaque, Position, Term, opaque_terms, walk
from ....ir.opcodes import Opcode
from ...shared.context import Declined
from .algebra import Algebra
from .bounds import ONE, ZERO, host_part, is_host, on_host, polynomial_of, ratio
from .substitution import rewritten
from .terms import Below, conjuncts, operands_of

_MOST_CHANGES = 64


class Scope:
    """Terms at each value of some variables for which `given` holds."""

    def __init__(
        self,
        algebra: Algebra,
        variables: Iterable[Index],
        given: Term,
        terms: Sequence[Term],
    ) -> None:
        self.algebra, self.ranges = algebra, algebra.ranges
        self.variables, self.given, self.terms = list(variables), given, list(terms)
        self._clipped: set[Index] = set()
        self._siblings: set[frozenset[Index]] = set()

    def settle(self) -> None:
        for _ in range(_MOST_CHANGES):
            self._assume(conjuncts(self.given))
            if self.given is FALSE or not self._change_once():
                return
        raise Declined("its indices are too involved")

    def _change_once(self) -> bool:
        changes = (self._drop_single, self._clip, self._ungroup, self._merge, self._split, self._clip_scaled)
        return any(change() for change in changes)

    def _every_term(self) -> list[Term]:
        return list(walk([self.given, *self.terms]))

    def _assume(self, conditions: Sequence[Term]) -> None:
        implied = [
            term
            for term in (walk(self.terms) if conditions else ())
            if term.dtype is DType.BOOL and any(self.algebra.implies(each, term) for each in conditions)
        ]
        if implied:
            self.terms = rewritten(self.algebra, self.terms, known=dict.fromkeys(implied, TRUE))

    def _replace(
        self,
        old: Sequence[Index],
        new: Sequence[Index],
        atoms: Mapping[Atom, Polynomial],
        known: Mapping[Term, Term] | None = None,
    ) -> bool:
        if not self.algebra.lanes.isdisjoint(old):
            self.algebra.lanes.update(new)
        self.given, *self.terms = rewritten(
            self.algebra, [self.given, *self.terms], atoms, known, keeps_values=True
        )
        place = self.variables.index(old[0])
        self.variables[place:place] = new
        for each in old:
            del self.variables[len(self.variables) - 1 - self.variables[::-1].index(each)]
        return True

    def _drop_single(self) -> bool:
        single = next((each for each in self.variables if each.extent == 1), None)
        return single is not None and self.drop(single)

    def drop(self, variable: Index) -> bool:
        """Removes a variable, which must have only one value."""
        return self._replace([variable], [], {variable: ZERO})

    def _limit(self, condition: Term) -> tuple[Index, Polynomial, Polynomial] | None:
        """Matches `variable * scale < bound` for a variable of this scope, and returns the three."""
        if not isinstance(condition, Below) or len(condition.free) != 1 or condition.parts:
            return None
        (variable,) = condition.free
        scale = condition.polynomial.coefficient(variable)
        is_own = variable in self.variables and is_host(scale)
        return (variable, scale, ZERO - host_part(condition.polynomial)) if is_own else None

    def _clip(self) -> bool:
        limits = [(each, limit) for each in conjuncts(self.given) if (limit := self._limit(each))]
        for condition, (variable, scale, bound) in limits:
            if scale == ONE:
                return self._shorten(variable, bound, condition)
        for condition, (variable, scale, bound) in limits:
            if scale == ZERO - ONE:
                first = ONE - bound
                self.ranges.demand_at_most(ZERO, first)
                rest = self.ranges.index(
                    f"{variable.name}-{on_host(first)}", self.ranges.extents[variable] - first
                )
                return self._replace(
                    [variable], [rest], {variable: Polynomial.of(rest) + first}, {condition: TRUE}
                )
        return False

    def _clip_scaled(self) -> bool:
        """Clips a variable by a scaled bound.

        This is tried last, since a mask on lanes usually implies such a test of a tile's start.
        """
        for condition in conjuncts(self.given):
            if (limit := self._limit(condition)) and self.ranges.is_never_negative(limit[1] - ONE):
                return self._shorten(limit[0], self.ranges.quotient("cdiv", limit[2], limit[1]), condition)
        return False

    def _shorten(self, variable: Index, bound: Polynomial, condition: Term) -> bool:
        if variable in self._clipped:
            bound = self.ranges.extreme("min", bound, self.ranges.extents[variable])
        else:
            self.ranges.demand_at_most(bound, self.ranges.extents[variable])
        self._clipped.add(shorter := self.ranges.index(variable.name, bound))
        return self._replace([variable], [shorter], {variable: Polynomial.of(shorter)}, {condition: TRUE})

    def _merge(self) -> bool:
        """`tile * BLOCK + lane` becomes one index, where neither is used without the other."""
        terms = self._every_term()
        polynomials = [term.polynomial for term in terms if isinstance(term, Position | Below)]
        compared = [term.polynomial for term in terms if isinstance(term, Below)]
        compared += [polynomial_of(term.operands[0]) for term in _divisions(terms)]
        for low, high in itertools.permutations(reversed(self.variables), 2):
            scale = _common_ratio(polynomials, high, low)
            if scale is None or frozenset((low, high)) in self._siblings:
                continue
            size, count = self.ranges.extents[low], self.ranges.extents[high]
            is_reversed = max(scale.terms.values()) < 0
            scale = ZERO - scale if is_reversed else scale
            is_compared = any(low in each.atoms for each in compared)
            # Rows that merely follow one another stay two indices, which other formulas may share.
            if not (scale == size if size.constant else is_compared):
                continue
            self.ranges.demand_equal(scale, size)
            merged = self.ranges.index(f"({high.name} {low.name})", count * scale)
            start = count - ONE if is_reversed else ZERO
            return self._replace([high, low], [merged], {high: start, low: Polynomial.of(merged)})
        return False

    def _split(self) -> bool:
        """`number / size` and `number % size` become two indices. The largest size goes first."""
        divisors: dict[Index, list[Polynomial]] = {}
        for term in _divisions(self._every_term()):
            dividend, divisor = map(polynomial_of, term.operands)
            if is_host(divisor) and (variable := self._bare(dividend)):
                divisors.setdefault(variable, []).append(divisor)
        for variable, found in divisors.items():
            size = next(
                each
                for each in found
                if not any(o != each and ratio(o, each) not in (None, ZERO - ONE) for o in found)
            )
            extent = self.ranges.extents[variable]
            if (count := ratio(extent, size)) is None:
                # Elements may end anywhere in a row, and so may rows that are only told apart by `row % 2`.
                is_ragged = size.constant and (extent.constant or self._is_used_whole(variable))
                if is_ragged or variable in self.algebra.lanes:
                    continue
                self.ranges.demand(expr.equal(expr.apply("%", on_host(extent), on_host(size)), 0))
                count = self.ranges.quotient("/", extent, size)
            high = self.ranges.index(f"{variable.name}/{on_host(size)}", count)
            low = self.ranges.index(f"{variable.name}%{on_host(size)}", size)
            self._siblings.add(frozenset((high, low)))
            return self._replace(
                [variable], [high, low], {variable: Polynomial.of(high) * size + Polynomial.of(low)}
            )
        return False

    def _is_used_whole(self, variable: Index) -> bool:
        """Whether the variable appears in an offset other than through `number - number / size * size`."""
        offsets = (polynomial_of(term.indirect[0]) for term in self._every_term() if isinstance(term, Load))
        return any(
            variable in each.atoms and all(variable not in term.free for term in opaque_terms(each))
            for each in offsets
        )

    def _bare(self, polynomial: Polynomial) -> Index | None:
        return next((each for each in self.variables if polynomial == Polynomial.of(each)), None)

    def _ungroup(self) -> bool:
        """Undoes grouped ordering: tiles numbered down bands of `height` rows, the last of which may be shorter.

        band = number / (height * columns)        low = min(rows - band * height, height)
        within = number % (height * columns)      row = band * height + within % low,  column = within / low
        """
        algebra, terms = self.algebra, self._every_term()
        for column in _divisions(terms):
            if column.code is not Opcode.DIV or not (shape := self._band_shape(*column.operands)):
                continue
            number, band, height, rows, columns = shape
            within, low = column.operands
            # `number % low` takes the same values down a column, in another order.
            downs = [Apply(column.dtype, Opcode.REM, (each, low)) for each in (within, band.operands[0])]
            if len(downs := [each for each in downs if each in terms]) != 1:
                continue
            i, j = (
                self.ranges.index(f"{number.name}.row", rows),
                self.ranges.index(f"{number.name}.column", columns),
            )
            row, dtype = algebra.position(Polynomial.of(i), column.dtype), column.dtype
            new_band = algebra.apply(Opcode.DIV, dtype, row, algebra.position(height, dtype))
            down = algebra.position(Polynomial.of(i) - polynomial_of(new_band) * height, dtype)
            known: dict[Term, Term] = {
                band: new_band,
                downs[0]: down,
                column: algebra.position(Polynomial.of(j), dtype),
            }
            if any(
                number in term.free for term in rewritten(algebra, [self.given, *self.terms], known=known)
            ):
                continue
            self.ranges.demand_positive(height)
            self.ranges.demand_equal(self.ranges.extents[number], rows * columns)
            for size in (rows, height * columns):
                self.ranges.demand_fit(size)
            return self._replace([number], [i, j], {}, known)
        return False

    def _band_shape(
        self, within: Term, low: Term
    ) -> tuple[Index, Apply, Polynomial, Polynomial, Polynomial] | None:
        pair, sides = operands_of(within, Opcode.REM), operands_of(low, Opcode.MIN)
        if (
            not pair
            or not (number := self._bare(polynomial_of(pair[0])))
            or not is_host(polynomial_of(pair[1]))
        ):
            return None
        band = Apply(within.dtype, Opcode.DIV, pair)
        for left, height in itertools.permutations(map(polynomial_of, sides), 2):
            rows, columns = left + Polynomial.of(Opaque(band)) * height, ratio(polynomial_of(pair[1]), height)
            if is_host(height) and is_host(rows) and columns is not None:
                return number, band, height, rows, columns
        return None


def _divisions(terms: Iterable[Term]) -> list[Apply]:
    return [
        t for t in terms if isinstance(t, Apply) and t.code in (Opcode.DIV, Opcode.REM) and t.dtype.is_int
    ]


def _common_ratio(polynomials: Sequence[Polynomial], high: Index, low: Index) -> Polynomial | None:
    """The ratio of the coefficients of `high` and `low`, if it is the same in every polynomial that has either."""
    found = None
    for polynomial in polynomials:
        if high in polynomial.atoms or low in polynomial.atoms:
            big, small = polynomial.coefficient(high), polynomial.coefficient(low)
            scale = ratio(big, small)
            if not scale or not is_host(scale) or found not in (None, scale) or {high, low} & small.atoms:
                return None
            found = scale
    return found
