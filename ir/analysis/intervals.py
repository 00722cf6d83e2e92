"""Interval analysis of host expressions: their range over all launches, and when they are undefined.

Ranges come from the parameters' types. For example, the sum of two i32 arguments never overflows 64 bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set

from .. import expr
from ..dtypes import DType
from ..expr import DIVISIONS, HIGHEST, LOWEST, Expr
from ..nodes import Value
from ..plans import ADDRESS_SPACE, GRID_LIMITS
from .polynomial import is_manageable

Interval = tuple[int, int]
_Hazard = tuple[str, Expr]
"""What could make an expression undefined: `("zero", divisor)` or `("overflow", part)`."""

_I32 = (DType.I32.min, DType.I32.max)
_I64 = (LOWEST, HIGHEST)
_ADDRESSES = (0, ADDRESS_SPACE)
_CONDITIONS = frozenset({"==", "!=", "<", "<=", "not", "and", "or", "disjoint"})


class Intervals:
    def __init__(self, params: Iterable[Value] = ()) -> None:
        self._exact: dict[Expr, Interval] = {expr.SM_COUNT: (1, 2**12)}
        self._exact |= {expr.grid(axis): (1, limit) for axis, limit in enumerate(GRID_LIMITS)}
        self._exact |= {expr.arg(p.name): (p.dtype.min, p.dtype.max) for p in params if p.type.is_number}
        self._hazards: dict[Expr, frozenset[_Hazard]] = {}
        self._simpler: dict[tuple[Expr, frozenset[Expr]], Expr] = {}

    def of(self, value: Expr) -> Interval:
        """The expression's inclusive range, over the launches in which it is defined."""
        if isinstance(value, int):
            return value, value
        low, high = (max(LOWEST, min(end, HIGHEST)) for end in self._before_overflow(value))
        return low, high

    def may_overflow(self, value: Expr) -> bool:
        """Whether its outermost operator may give a result past 64 bits."""
        return not within(self._before_overflow(value), _I64)

    def _before_overflow(self, value: Expr) -> Interval:
        if isinstance(value, int):
            return value, value
        if (known := self._exact.get(value)) is None:
            known = self._exact[value] = self._derive(value[0], value[1:])
        return known

    def _derive(self, head: str, operands: tuple[Expr, ...]) -> Interval:
        if head in expr.LEAVES:
            return _I64 if head == "arg" else _ADDRESSES
        if head in _CONDITIONS:
            return 0, 1
        a, b = self.of(operands[-2 if len(operands) > 1 else 0]), self.of(operands[-1])
        largest = max(map(abs, a))
        match head:
            case "i32":
                return a if within(a, _I32) else _I32
            case "abs":
                return 0, largest
            case "if":
                return min(a[0], b[0]), max(a[1], b[1])
            case "%":
                return 0 if a[0] >= 0 else -largest, min(largest, max(1, *map(abs, b)) - 1)
            case "/" | "cdiv" if b[0] <= 0 <= b[1]:
                return 0 if min(a[0], b[0]) >= 0 else -largest, largest
        corners = [expr.STRICT_OPERATORS[head](x, y) for x in a for y in b]
        return min(corners), max(corners)

    def _hazards_in(self, value: Expr) -> frozenset[_Hazard]:
        if isinstance(value, int):
            return frozenset({("overflow", value)} if self.may_overflow(value) else ())
        if (known := self._hazards.get(value)) is None:
            found: set[_Hazard] = {("overflow", value)} if self.may_overflow(value) else set()
            if value[0] in DIVISIONS and within((0, 0), self.of(value[2])):
                found.add(("zero", value[2]))
            operands = () if value[0] in expr.LEAVES else value[1:]
            known = self._hazards[value] = frozenset(found.union(*map(self._hazards_in, operands)))
        return known

    def is_always_defined(self, value: Expr) -> bool:
        return not self._hazards_in(value)

    def defined(self, *values: Expr) -> Expr:
        """A condition that holds where all the values are defined. The condition itself is always defined.

        It is 0 if the exact condition would be too large.
        """
        return expr.all_of(*map(self._defined, values))

    def surely(self, condition: Expr) -> Expr:
        """The condition, but false where it is undefined, so that it can be negated."""
        return expr.all_of(self._defined(condition), condition)

    def _defined(self, value: Expr) -> Expr:
        if self.is_always_defined(value):
            return 1
        if isinstance(value, int) or value[0] in expr.LEAVES:
            return 0
        head, *operands = value
        each = [self._defined(operand) for operand in operands]
        if head == "if":
            result = expr.all_of(each[0], expr.apply("if", operands[0], *each[1:]))
        elif head in ("and", "or"):
            stops = [expr.negation(operand) if head == "and" else operand for operand in operands]
            result = expr.all_of(*(expr.any_of(*stops[:i], own) for i, own in enumerate(each)))
        else:
            if head in DIVISIONS and within((0, 0), self.of(operands[1])):
                each.append(expr.apply("!=", operands[1], 0))
            if self.may_overflow(value):
                each.append(_does_not_overflow(head, *operands))
            result = expr.all_of(*each)
        return result if is_manageable(result) else 0

    def simplify(self, value: Expr, nonzero: frozenset[Expr] = frozenset()) -> Expr:
        """The expression without the parts that are the same in every launch.

        The result is undefined exactly where `value` is, provided that no expression in `nonzero` is zero.
        """
        if isinstance(value, int) or value[0] in expr.LEAVES:
            return value
        key = (value, nonzero)
        if (known := self._simpler.get(key)) is None:
            operands = [self.simplify(operand, nonzero) for operand in value[1:]]
            known = self._simpler[key] = self._simplify_outermost(value[0], operands, nonzero)
        return known

    def _simplify_outermost(self, head: str, operands: list[Expr], nonzero: Set[Expr]) -> Expr:
        whole = (head, *operands)
        if head == "disjoint":
            # Skip these: a kernel of many pointers has thousands, and the addresses' ranges never decide one.
            return whole

        def is_safe(part: Expr) -> bool:
            return all(kind == "zero" and _is_nonzero(what, nonzero) for kind, what in self._hazards_in(part))

        if head in ("and", "or"):
            return _without_settled_parts(head, operands, is_safe)
        simpler = self._decided(head, operands)
        gathered = _gather_constants(simpler)
        if is_safe(whole):
            return gathered if is_safe(gathered) else simpler
        kept = next((index for index, operand in enumerate(operands) if operand == simpler), None)
        others = [operand for index, operand in enumerate(operands) if index != kept]
        # One operand may replace the whole operation only if nothing else in it can be undefined.
        return simpler if kept is not None and head not in DIVISIONS and all(map(is_safe, others)) else whole

    def _decided(self, head: str, operands: list[Expr]) -> Expr:
        """Simplifies the operation by its operands' ranges. The result equals it wherever it is defined."""
        a, b = self.of(operands[0]), self.of(operands[-1])
        if head in ("<", "<="):
            if expr.STRICT_OPERATORS[head](a[1], b[0]):
                return 1
            if not expr.STRICT_OPERATORS[head](a[0], b[1]):
                return 0
        if (head == "i32" and within(a, _I32)) or (head == "abs" and a[0] >= 0):
            return operands[0]
        if head in ("min", "max") and (a[1] <= b[0] or b[1] <= a[0]):
            return operands[1] if (a[1] <= b[0]) == (head == "max") else operands[0]
        return expr.apply(head, *operands)


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _is_nonzero(value: Expr, known: Set[Expr]) -> bool:
    if isinstance(value, int):
        return value != 0
    return value in known or (value[0] == "*" and all(_is_nonzero(factor, known) for factor in value[1:]))


def _without_settled_parts(head: str, operands: list[Expr], is_safe: Callable[[Expr], bool]) -> Expr:
    """Folds the constant operands of an `and` or an `or`.

    An operand that may be undefined stays if it is evaluated first.
    """
    deciding = [isinstance(operand, int) and bool(operand) == (head == "or") for operand in operands]
    if not any(deciding):
        return expr.apply(head, *operands)
    before, result = operands[: deciding.index(True)], int(head == "or")
    return result if all(map(is_safe, before)) else (head, *before, result)


def _does_not_overflow(head: str, a: Expr, b: Expr = 0) -> Expr:
    """The condition that the operator does not overflow, given defined operands and a divisor that is not zero."""
    apply, is_not_lowest = expr.apply, expr.apply("!=", a, LOWEST)
    if head in ("+", "-"):
        undo = "-" if head == "+" else "+"
        above, below = expr.at_most(apply(undo, LOWEST, b), a), expr.at_most(a, apply(undo, HIGHEST, b))
        return apply("if", apply("<", b, 0), *((above, below) if head == "+" else (below, above)))
    if head == "*":
        ends = [apply("/", limit, b) for limit in _I64]
        between = expr.all_of(expr.at_most(apply("min", *ends), a), expr.at_most(a, apply("max", *ends)))
        return expr.any_of(expr.equal(b, 0), apply("if", expr.equal(b, -1), is_not_lowest, between))
    if head in DIVISIONS:
        return expr.any_of(is_not_lowest, apply("!=", b, -1))
    return is_not_lowest if head == "abs" else 0


def _gather_constants(value: Expr) -> Expr:
    """`(x + 1) - 3` is `x - 2`."""
    if isinstance(value, int) or value[0] not in ("+", "-"):
        return value
    rest, constant = _split_constant(value)
    return expr.add(rest, constant) if constant >= 0 else expr.sub(rest, -constant)


def _split_constant(value: Expr) -> tuple[Expr, int]:
    if isinstance(value, int):
        return 0, value
    if value[0] not in ("+", "-"):
        return value, 0
    (a, left), (b, right) = map(_split_constant, value[1:])
    return expr.apply(value[0], a, b), expr.STRICT_OPERATORS[value[0]](left, right)
