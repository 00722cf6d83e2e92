"""What a launch expression can be in any launch at all, going by its leaves' types."""

from __future__ import annotations

from collections.abc import Iterable

from .. import expr
from ..expr import Expr
from ..nodes import Value
from ..plans import GRID_LIMITS
from ..types import DType

Interval = tuple[int, int]

_I32 = (DType.I32.min, DType.I32.max)
_ADDRESSES = (0, 2**57)
_CONDITIONS = frozenset({"==", "!=", "<", "<=", "not", "and", "or", "disjoint"})


class Intervals:
    def __init__(self, params: Iterable[Value] = ()) -> None:
        self._known: dict[Expr, Interval] = {expr.SM_COUNT: (1, 2**12)}
        self._known |= {expr.grid(axis): (1, limit) for axis, limit in enumerate(GRID_LIMITS)}
        self._known |= {expr.arg(p.name): (p.dtype.min, p.dtype.max) for p in params if p.type.is_number}

    def of(self, value: Expr) -> Interval:
        """Inclusive. It may be wider than 64 bits, where the expression can overflow."""
        if isinstance(value, int):
            return value, value
        if value not in self._known:
            self._known[value] = self._derive(value[0], value[1:])
        return self._known[value]

    def _derive(self, head: str, operands: tuple[Expr, ...]) -> Interval:
        if head in expr.LEAVES:
            return (DType.I64.min, DType.I64.max) if head == "arg" else _ADDRESSES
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
                return 0 if a[0] >= 0 else -largest, min(largest, max(map(abs, b)) - 1)
            case "/" | "cdiv" if b[0] <= 0 <= b[1]:
                return 0 if min(a[0], b[0]) >= 0 else -largest, largest
        corners = [expr.STRICT_OPERATORS[head](x, y) for x in a for y in b]
        return min(corners), max(corners)

    def simplify(self, value: Expr) -> Expr:
        """Without the parts that are the same in every launch. It is equal wherever `value` is defined."""
        if isinstance(value, int) or value[0] in expr.LEAVES:
            return value
        head: str = value[0]
        operands = [self.simplify(operand) for operand in value[1:]]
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
        return _gather_constants(expr.apply(head, *operands))


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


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
