"""Finds redundant conditions in guards and contracts. For example, `n >= 8` implies `n >= 1`, so the second can go."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from .. import expr
from ..expr import Expr
from .intervals import Intervals

_COMMUTATIVE = ("+", "*", "min", "max")


class _Claim(NamedTuple):
    """A condition in comparable form.

    Of claims with one topic, such as a lower bound on `n`, the strongest implies the rest.
    """

    topic: Hashable
    strength: int


class Premises:
    """A set of conditions that are known to hold, and so are also defined."""

    def __init__(self, intervals: Intervals, conditions: Iterable[Expr]) -> None:
        self._intervals = intervals
        self._conditions = dict.fromkeys(
            part for condition in conditions for part in expr.parts_of(condition)
        )
        self._strongest: dict[Hashable, tuple[int, Expr]] = {}
        for condition in self._conditions:
            if claim := self._claim_of(condition):
                known = self._strongest.get(claim.topic)
                if known is None or known[0] < claim.strength:
                    self._strongest[claim.topic] = claim.strength, condition

    def imply(self, condition: Expr) -> bool:
        """Whether the premises prove that the condition is defined and true."""
        if isinstance(condition, int):
            return bool(condition)
        return condition in self._conditions or self._imply_otherwise(condition)

    def needed(self) -> tuple[Expr, ...]:
        """The premises without the redundant ones. They hold in exactly the same launches as the whole set."""
        return tuple(each for each in self._conditions if not self._imply_otherwise(each))

    def _imply_otherwise(self, condition: Expr) -> bool:
        """Whether a stronger premise, or the condition's own parts, imply it.

        Two premises never imply each other this way.
        """
        match condition:
            case ("and", *parts):
                return all(map(self.imply, parts))
            case ("or", *alternatives):
                return self._imply_one_of(alternatives)
        if (claim := self._claim_of(condition)) is None or claim.topic not in self._strongest:
            return False
        strength, strongest = self._strongest[claim.topic]
        return strongest != condition and strength >= claim.strength

    def _imply_one_of(self, alternatives: Sequence[Expr]) -> bool:
        for alternative in alternatives:
            if self.imply(alternative):
                return True
            if not self._intervals.is_always_defined(alternative):
                break
        return False

    def _claim_of(self, condition: Expr) -> _Claim | None:
        match condition:
            case ("not", ("<" | "<=" as head, a, b)):
                return self._claim_of(("<=" if head == "<" else "<", b, a))
            case ("<" | "<=" as head, int(low), value):
                return self._bound(value, 1, low + (head == "<"))
            case ("<" | "<=" as head, value, int(high)):
                return self._bound(value, -1, (head == "<") - high)
            case ("==", ("%", value, int(divisor)), 0) if divisor > 0 and divisor.bit_count() == 1:
                return _Claim((_unordered(value), "is a multiple of"), divisor)
        return None

    def _bound(self, value: Expr, sign: int, least: int) -> _Claim:
        """The claim `least <= sign * value`, with the constants in `value` moved to the other side."""
        match value if not self._intervals.may_overflow(value) else None:
            case ("+", inner, int(term)):
                return self._bound(inner, sign, least - sign * term)
            case ("-", inner, int(term)):
                return self._bound(inner, sign, least + sign * term)
            case ("*", inner, int(factor)) if factor > 0:
                return self._bound(inner, sign, -(-least // factor))
            case ("cdiv", inner, int(divisor)) if divisor > 0:
                return self._bound(inner, sign, (least - 1) * divisor + 1 if sign > 0 else least * divisor)
        return _Claim((_unordered(value), "is at least" if sign > 0 else "is at most"), least)


def _unordered(value: Expr) -> Hashable:
    """A key that ignores the order of commutative operands, so it is the same for `a * b` and `b * a`."""
    if isinstance(value, int) or value[0] in expr.LEAVES:
        return value
    operands = map(_unordered, value[1:])
    return value[0], frozenset(operands) if value[0] in _COMMUTATIVE else tuple(operands)
