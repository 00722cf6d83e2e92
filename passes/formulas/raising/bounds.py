"""The bounds of polynomials over a box, and the conditions on the launch that raising has assumed so far."""

from __future__ import annotations

from ....ir import expr
from ....ir.analysis.polynomial import Atom, Host, Monomial, Polynomial, factors, is_manageable
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.formulas import Apply, Const, Index, Opaque, Position, Term, opaque_terms
from ....ir.opcodes import DIVISIONS, Opcode
from ...shared.context import Context, Declined
from ...shared.facts import Fact

ZERO, ONE = Polynomial.of(0), Polynomial.of(1)
Bounds = tuple[Polynomial, Polynomial]
"""Inclusive bounds, as polynomials in host values alone."""


def of_host(value: Expr) -> Polynomial:
    return Polynomial.of(value if isinstance(value, int) else Host(value))


def on_host(polynomial: Polynomial) -> Expr:
    if (value := polynomial.on_host()) is None:
        raise Declined("its sizes are too involved")
    return value


def host_part(polynomial: Polynomial) -> Polynomial:
    return polynomial.without(atom for atom in polynomial.atoms if not isinstance(atom, Host))


def is_host(polynomial: Polynomial) -> bool:
    return all(isinstance(atom, Host) for atom in polynomial.atoms)


def polynomial_of(term: Term) -> Polynomial:
    """An integer term's polynomial, which equals it modulo 2 to the power of its width."""
    if isinstance(term, Position):
        return term.polynomial
    return Polynomial.of(int(term.value) if isinstance(term, Const) else Opaque(term))


def ratio(multiple: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """`multiple / divisor` if it is plain from their terms, and else None.

    It has one term, or one for each of the multiple's.
    """
    if not divisor:
        return None
    first = next(iter(divisor.terms.items()))
    shares = [share for term in multiple.terms.items() if (share := _term_ratio(term, first)) is not None]
    return next((share for share in (sum(shares, ZERO), *shares) if share * divisor == multiple), None)


def _term_ratio(multiple: tuple[Monomial, int], divisor: tuple[Monomial, int]) -> Polynomial | None:
    powers = dict(multiple[0])
    for atom, power in divisor[0]:
        powers[atom] = powers.get(atom, 0) - power
    if multiple[1] % divisor[1] or any(power < 0 for power in powers.values()):
        return None
    return Polynomial({frozenset(each for each in powers.items() if each[1]): multiple[1] // divisor[1]})


class Ranges:
    """Bounds and assumptions.

    A `demand` method assumes its condition from then on, and `conditions` lists what the guard must check.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.extents: dict[Index, Polynomial] = {}
        self._least: dict[Host, int] = {}
        self._natural: set[Host] = set()
        """The host values that cannot be negative, by construction."""
        self._not_negative: dict[Polynomial, None] = {}
        self._others: dict[Expr, None] = {}
        self.shown_exact: set[Term] = set()
        self.doubtful: list[Expr] = []
        """Further conditions, which a launch of such a kernel is as likely to break as to meet."""
        self._opaque: dict[Term, Bounds | None] = {}

    def index(self, name: str, extent: Polynomial) -> Index:
        self.demand_positive(extent)
        index = Index(name, on_host(extent))
        self.extents[index] = extent
        return index

    def is_empty_remainder(self, size: Polynomial) -> bool:
        """Whether the size is a remainder after whole blocks, such as `n - n / 32 * 32`, and is zero in this launch."""
        if len(size.terms) < 2 or (value := size.on_host()) is None:
            return False
        is_zero = expr.equal(value, 0)
        leaves = list(expr.leaves_of(is_zero))
        round_, odd = (expr.holds(is_zero, dict.fromkeys(leaves, each)) for each in (2**13, 2**13 - 1))
        return round_ and not odd and self._context.assume(Fact.DIVISIBLE, is_zero)

    def demand(self, condition: Expr) -> None:
        if condition == 0:
            raise Declined("no launch could cover a box with its tiles")
        self._others[condition] = None

    def demand_at_most(self, small: Polynomial, large: Polynomial) -> None:
        if self.is_never_negative(small - large - ONE):
            self.demand(0)
        if not self.is_never_negative(large - small) and not _is_rounded_up(large, small):
            self._not_negative[large - small] = None

    def demand_equal(self, a: Polynomial, b: Polynomial) -> None:
        if a != b:
            self.demand(expr.equal(on_host(a), on_host(b)))

    def demand_positive(self, size: Polynomial) -> None:
        """Demands that the size is positive. For a product, it demands that of each factor."""
        if len(size.terms) == 1 and size.atoms and min(size.terms.values()) > 0:
            self._least |= {atom: 1 for atom in size.atoms if isinstance(atom, Host)}
        else:
            self.demand_at_most(ONE, size)

    def demand_fit(self, polynomial: Polynomial, dtype: DType = DType.I32) -> bool:
        """Demands that the polynomial fits both `dtype` and i32. Returns False if it has no bounds."""
        if (bounds := self.bounds(polynomial)) is None:
            return False
        self.demand_at_most(Polynomial.of(max(dtype.min, DType.I32.min)), bounds[0])
        self.demand_at_most(bounds[1], Polynomial.of(min(dtype.max, DType.I32.max)))
        return True

    def conditions(self) -> list[Expr]:
        """The demanded conditions, without those that another plainly implies."""
        asked = [(atom, low) for atom, low in self._least.items() if low or atom not in self._natural]
        least = sorted((expr.at_most(low, atom.value) for atom, low in asked), key=repr)
        kept = [each for each in self._not_negative if not self.is_never_negative(each)]
        for each in list(kept):
            if any(other is not each and self.is_never_negative(each - other) for other in kept):
                kept.remove(each)
        return [*least, *map(_as_comparison, kept), *self._others]

    def is_never_negative(self, size: Polynomial) -> bool:
        """Whether a polynomial in host values is never negative, going by their known lower bounds."""
        if any(atom not in self._least for atom in size.atoms):
            return False
        if min(size.terms.values(), default=0) >= 0:
            return True
        above: dict[Atom, Polynomial] = {
            atom: Polynomial.of(atom) + ONE for atom, low in self._least.items() if low and atom in size.atoms
        }
        return min(size.substituted(above).terms.values(), default=0) >= 0

    def is_below_zero(self, polynomial: Polynomial) -> bool:
        bounds = self.bounds(polynomial)
        return bounds is not None and self.is_never_negative(ZERO - bounds[1] - ONE)

    def is_at_least_zero(self, polynomial: Polynomial) -> bool:
        bounds = self.bounds(polynomial)
        return bounds is not None and self.is_never_negative(bounds[0])

    def exact(self, term: Term) -> Polynomial:
        """A polynomial that equals the term exactly.

        If the term's own has bounds, it is demanded not to wrap, and else the term stays opaque.
        """
        if not isinstance(term, Position):
            return polynomial_of(term)
        is_whole = term.dtype is DType.I64 and _is_lone(term.polynomial)
        if term in self.shown_exact or is_whole or self.demand_fit(term.polynomial, term.dtype):
            self.shown_exact.add(term)
            return term.polynomial
        return Polynomial.of(Opaque(term))

    def bounds(self, polynomial: Polynomial) -> Bounds | None:
        """The polynomial's bounds, or None unless it is linear in atoms that have bounds.

        It demands that their strides are not negative.
        """
        low = high = ZERO
        strides: set[Host] = set()
        for monomial, factor in polynomial.terms.items():
            moving = [atom for atom in factors(monomial) if not isinstance(atom, Host)]
            scale = Polynomial({frozenset(each for each in monomial if isinstance(each[0], Host)): factor})
            if len(moving) > 1 or (ends := self._of_atom(moving[0]) if moving else (ONE, ONE)) is None:
                return None
            strides.update(atom for atom in scale.atoms if moving and isinstance(atom, Host))
            low, high = low + scale * ends[factor < 0], high + scale * ends[factor > 0]
        self._least |= dict.fromkeys(strides.difference(self._least), 0)
        return low, high

    def most(self, polynomial: Polynomial, depth: int = 4) -> int | None:
        """A constant upper bound, or None. For `min(a + 3, n) - max(a, 0)` it is 3. The polynomial must have bounds."""
        if polynomial.constant is not None or not depth:
            return polynomial.constant
        for term in opaque_terms(polynomial):
            scale = polynomial.coefficient(Opaque(term)).constant
            if scale and isinstance(term, Apply) and term.code is (Opcode.MIN if scale > 0 else Opcode.MAX):
                for operand in term.operands:
                    either = polynomial.substituted({Opaque(term): polynomial_of(operand)})
                    if (found := self.most(either, depth - 1)) is not None:
                        return found
        return None

    def _of_atom(self, atom: Atom) -> Bounds | None:
        if isinstance(atom, Index):
            return ZERO, self.extents[atom] - ONE
        assert isinstance(atom, Opaque)
        if atom.term not in self._opaque:
            self._opaque[atom.term] = self._of_term(atom.term)
        return self._opaque[atom.term]

    def _of_term(self, term: Term) -> Bounds | None:
        if not isinstance(term, Apply) or term.code not in (
            *DIVISIONS,
            Opcode.MIN,
            Opcode.MAX,
            Opcode.SELECT,
        ):
            return None
        operands = term.operands[-2:]
        a, b = (self.bounds(polynomial_of(operand)) for operand in operands)
        if a is None or b is None or (term.code in DIVISIONS and not is_host(polynomial_of(operands[1]))):
            return None
        for operand in operands:
            self.exact(operand)
        if term.code is Opcode.SELECT:
            return self.extreme("min", a[0], b[0]), self.extreme("max", a[1], b[1])
        if term.code not in DIVISIONS:
            return self.extreme(term.code, a[0], b[0]), self.extreme(term.code, a[1], b[1])
        self.demand_positive(divisor := b[0])
        if term.code is Opcode.REM:
            return ZERO if self.is_never_negative(a[0]) else ONE - divisor, divisor - ONE
        head = "/" if term.code is Opcode.DIV else "cdiv"
        return self.quotient(head, a[0], divisor), self.quotient(head, a[1], divisor)

    def quotient(self, head: str, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        """The quotient of two host polynomials. The divisor must be positive."""
        if (whole := ratio(dividend, divisor)) is not None:
            return whole
        value = expr.apply(head, on_host(dividend), on_host(divisor))
        return self._named(value, self.is_never_negative(dividend))

    def extreme(self, head: str, a: Polynomial, b: Polynomial) -> Polynomial:
        """The `min` or the `max` of host values."""
        for small, large in ((a, b), (b, a)):
            if self.is_never_negative(large - small):
                return small if head == "min" else large
        is_natural = (all if head == "min" else any)(map(self.is_never_negative, (a, b)))
        return self._named(expr.apply(str(head), on_host(a), on_host(b)), is_natural)

    def _named(self, value: Expr, is_natural: bool) -> Polynomial:
        if not is_manageable(value):
            raise Declined("its sizes are too involved")
        if is_natural and not isinstance(value, int) and Host(value) not in self._least:
            self._natural.add(Host(value))
            self._least[Host(value)] = 0
        return of_host(value)


def _is_lone(polynomial: Polynomial) -> bool:
    return any(polynomial == Polynomial.of(atom) for atom in polynomial.atoms if not isinstance(atom, Opaque))


def _is_rounded_up(large: Polynomial, small: Polynomial) -> bool:
    """Whether `large` is `cdiv(small, c) * c`."""
    match [atom.value for atom in large.atoms if isinstance(atom, Host)]:
        case [("cdiv", size, int(block)) as count] if block > 0:
            return large == of_host(count) * Polynomial.of(block) and small == of_host(size)
    return False


def _as_comparison(not_negative: Polynomial) -> Expr:
    gains = Polynomial({monomial: max(factor, 0) for monomial, factor in not_negative.terms.items()})
    return expr.at_most(on_host(gains - not_negative), on_host(gains))
