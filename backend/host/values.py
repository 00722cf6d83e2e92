"""The integer values of a host program.

A launch expression such as `a / b` can be undefined, but a value cannot. So each expression is lowered to a pair: a
value that is always safe to compute, and the condition under which the expression is defined, here `b != 0`. A value
may therefore be computed early and once, and a printer needs no notion of overflow. Every value fits in 128 signed
bits.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ...ir import expr
from ...ir.expr import HIGHEST, LOWEST, Expr

Interval = tuple[int, int]
_PAIRS_WORTH_A_SWEEP = 6
"""A sweep for overlaps pays from this many pairs for each buffer. Fewer are quicker to compare one by one."""
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}


class Node:
    """A value that depends on the launch. Equal ones are one object. `head` is one of:

    input              `detail` is the leaf that it reads
    + - * // mod       `//` rounds down, `mod` goes with it, and neither is given a divisor of zero
    == != < <=         which give 0 or 1
    and or not if      whose conditions are 0 or 1
    apart              of a flag, some starts and as many ends: whether each pair of spans in `detail` is
                       disjoint or, if the flag is set, has one start
    """

    __slots__ = ("detail", "head", "high", "low", "number", "operands")

    def __init__(self, number: int, head: str, operands: tuple[Value, ...], span: Interval, detail: Any):
        self.number, self.head, self.operands, self.detail = number, head, operands, detail
        self.low, self.high = span


Value: TypeAlias = int | Node


def span_of(value: Value) -> Interval:
    return (value, value) if isinstance(value, int) else (value.low, value.high)


class Values:
    """Builds values, and folds whatever their ranges decide. `ranges` has the range of every leaf."""

    def __init__(self, ranges: Mapping[Expr, Interval]) -> None:
        self._ranges = ranges
        self._nodes: dict[Any, Node] = {}
        self._lowered: dict[Expr, tuple[Value, Value]] = {}

    def _node(self, head: str, operands: tuple[Value, ...], span: Interval, detail: Any = None) -> Value:
        if span[0] == span[1]:
            return span[0]
        if (node := self._nodes.get(key := (head, operands, span, detail))) is None:
            node = self._nodes[key] = Node(len(self._nodes), head, operands, span, detail)
        return node

    def input(self, leaf: Expr, unchecked: Interval | None = None) -> Value:
        """A value that reads a leaf.

        `unchecked` is a wider range, for a read before the program has checked the leaf.
        """
        return self._node("input", (), unchecked or self._ranges[leaf], leaf)

    def arithmetic(self, head: str, a: Value, b: Value) -> Value:
        if b == (0 if head in ("+", "-") else 1):
            return a
        if (head, a) in (("+", 0), ("*", 1)):
            return b
        left, right = span_of(a), span_of(b)
        if head == "//" and right[0] <= 0 <= right[1]:
            right = (-1, 1)
        corners = [_ARITHMETIC[head](x, y) for x in left for y in right]
        return self._node(head, (a, b), (min(corners), max(corners)))

    def compare(self, head: str, a: Value, b: Value) -> Value:
        (a_low, a_high), (b_low, b_high), test = span_of(a), span_of(b), expr.STRICT_OPERATORS[head]
        if a == b:
            return int(test(0, 0))
        if head in ("<", "<="):
            return self._node(head, (a, b), (int(test(a_high, b_low)), int(test(a_low, b_high))))
        return int(head == "!=") if a_high < b_low or b_high < a_low else self._node(head, (a, b), (0, 1))

    def within(self, value: Value, low: int, high: int) -> Value:
        return self.all_of([self.compare("<=", low, value), self.compare("<=", value, high)])

    def all_of(self, conditions: Iterable[Value]) -> Value:
        return self._logic("and", conditions)

    def any_of(self, conditions: Iterable[Value]) -> Value:
        return self._logic("or", conditions)

    def _logic(self, head: str, conditions: Iterable[Value]) -> Value:
        decisive, parts = int(head == "or"), dict.fromkeys(conditions)
        if decisive in parts:
            return decisive
        parts.pop(1 - decisive, None)
        return self._node(head, (*parts,), (0, 1)) if len(parts) > 1 else next(iter(parts), 1 - decisive)

    def negation(self, condition: Value) -> Value:
        if isinstance(condition, int):
            return 1 - condition
        return condition.operands[0] if condition.head == "not" else self._node("not", (condition,), (0, 1))

    def select(self, condition: Value, a: Value, b: Value, span: Interval | None = None) -> Value:
        """`a` if the condition holds, and else `b`.

        A caller that knows a tighter range than their union passes it as `span`.
        """
        if isinstance(condition, int) or a == b:
            return a if condition else b
        ends = (*span_of(a), *span_of(b))
        return self._node("if", (condition, a, b), span or (min(ends), max(ends)))

    def _truth(self, value: Value) -> Value:
        low, high = span_of(value)
        return value if low >= 0 and high <= 1 else self.compare("!=", value, 0)

    def holds(self, condition: Expr) -> Value:
        """A value that is 1 where the condition is defined and true."""
        if isinstance(condition, tuple) and condition[0] == "and":
            return self.all_hold(condition[1:])
        value, is_defined = self.of(condition)
        return self.all_of([is_defined, self._truth(value)])

    def all_hold(self, conditions: Iterable[Expr]) -> Value:
        """Whether all the conditions hold.

        Many tests that buffers are disjoint merge into one sweep, whose cost does not grow with the pairs.
        """
        others: list[Expr] = []
        by_proviso: dict[Expr, dict[Expr, tuple[Expr, ...]]] = {}
        for condition in conditions:
            if found := _as_overlap_test(condition):
                by_proviso.setdefault(found[1], {})[condition] = found[0]
            else:
                others.append(condition)
        sweeps = []
        for proviso, tests in by_proviso.items():
            spans = {span: 0 for bounds in tests.values() for span in (bounds[:2], bounds[2:])}
            starts, ends = ([self.of(span[side]) for span in spans] for side in (0, 1))
            is_plain = all(is_defined == 1 for _, is_defined in starts + ends) and all(
                isinstance(start, Node) and start.head == "input" for start, _ in starts
            )
            if not is_plain or len(tests) <= _PAIRS_WORTH_A_SWEEP * len(spans):
                others += tests
                continue
            places = {span: place for place, span in enumerate(spans)}
            pairs = tuple((places[bounds[:2]], places[bounds[2:]]) for bounds in tests.values())
            operands = (self.holds(proviso), *(value for value, _ in starts + ends))
            sweeps.append(self._node("apart", operands, (0, 1), pairs))
        return self.all_of([*map(self.holds, others), *sweeps])

    def of(self, expression: Expr) -> tuple[Value, Value]:
        """Lowers an expression to its value, and the condition that it is defined."""
        if isinstance(expression, int):
            return _clamped(int(expression), 2**126), 1
        if (known := self._lowered.get(expression)) is None:
            known = self._lowered[expression] = self._lower(expression)
        return known

    def _lower(self, expression: tuple[Any, ...]) -> tuple[Value, Value]:
        head = expression[0]
        if head in expr.LEAVES:
            return self._in_64_bits(self.input(expression), [])
        match expression:
            case ("==" | "!=", ("%", dividend, int(divisor)), 0) if 0 < divisor <= HIGHEST:
                # Whichever way the quotient rounds, its remainder is zero in the same cases.
                value, is_defined = self.of(dividend)
                return self.compare(head, self._modulo(value, divisor), 0), is_defined
        parts = [self.of(operand) for operand in expression[1:]]
        operands, needs = [value for value, _ in parts], [is_defined for _, is_defined in parts]
        if head in ("and", "or"):
            truths, is_defined = [self._truth(value) for value in operands], 1
            for truth, need in zip(reversed(truths), reversed(needs), strict=True):
                stops = truth if head == "or" else self.negation(truth)
                is_defined = self.all_of([need, self.any_of([stops, is_defined])])
            return self._logic(head, truths), is_defined
        if head == "if":
            truth = self._truth(operands[0])
            chosen = self.select(truth, operands[1], operands[2])
            return self._in_64_bits(chosen, [needs[0], self.select(truth, needs[1], needs[2])])
        if head in expr.DIVISIONS:
            needs.append(is_nonzero := self.compare("!=", operands[1], 0))
            low, high = span_of(operands[1])
            operands[1] = self.select(is_nonzero, operands[1], 1, (1 if low == 0 else low, max(high, 1)))
        return self._in_64_bits(self._strict(head, *operands), needs)

    def _in_64_bits(self, value: Value, needs: list[Value]) -> tuple[Value, Value]:
        low, high = span_of(value)
        if low >= LOWEST and high <= HIGHEST:
            return value, self.all_of(needs) if needs else 1
        fits, span = (
            self.within(value, LOWEST, HIGHEST),
            (min(max(low, LOWEST), 0), max(min(high, HIGHEST), 0)),
        )
        return self.select(fits, value, 0, span), self.all_of([*needs, fits])

    def _strict(self, head: str, a: Value, b: Value = 0, *rest: Value) -> Value:
        def minus(value: Value) -> Value:
            return self.arithmetic("-", 0, value)

        def rounded_up() -> Value:
            if isinstance(b, int) and 0 < b <= HIGHEST:
                return self.arithmetic("//", self.arithmetic("+", a, b - 1), b)
            return minus(self.arithmetic("//", minus(a), b))

        def is_exact_or_positive() -> Value:
            has_no_sign = self.compare("<=", 0, a)
            return self.select(self.compare("<", 0, b), has_no_sign, self.negation(has_no_sign))

        match head:
            case "+" | "-":
                return self.arithmetic(head, a, b)
            case "*":
                # Clamp literals: beyond this size, any product with a nonzero value overflows anyway.
                a, b = (_clamped(each, 2**63 + 1) if isinstance(each, int) else each for each in (a, b))
                return self.arithmetic(head, a, b)
            case "/":
                return self.select(is_exact_or_positive(), self.arithmetic("//", a, b), rounded_up())
            case "cdiv":
                return rounded_up()
            case "%":
                divisor = self._strict("abs", b)
                upward, downward = self._modulo(a, divisor), minus(self._modulo(minus(a), divisor))
                return self.select(self.compare("<=", 0, a), upward, downward)
            case "min" | "max":
                pick = min if head == "min" else max
                low, high = map(pick, span_of(a), span_of(b))
                first = self.compare("<=", a, b) if head == "min" else self.compare("<=", b, a)
                return self.select(first, a, b, (low, high))
            case "abs":
                largest = max(map(abs, span_of(a)))
                return self.select(self.compare("<=", 0, a), a, minus(a), (0, largest))
            case "i32":
                if self.within(a, -(2**31), 2**31 - 1) == 1:
                    return a
                return self.arithmetic("-", self._modulo(self.arithmetic("+", a, 2**31), 2**32), 2**31)
            case "not":
                return self.negation(self._truth(a))
            case "disjoint":
                return self.any_of([self.compare("<=", b, rest[0]), self.compare("<=", rest[1], a)])
        return self.compare(head, a, b)

    def _modulo(self, value: Value, divisor: Value) -> Value:
        """`value` modulo a positive divisor."""
        if isinstance(value, int) and isinstance(divisor, int):
            return value % divisor
        return self._node("mod", (value, divisor), (0, span_of(divisor)[1] - 1))


def _clamped(number: int, limit: int) -> int:
    return max(-limit, min(number, limit))


def _as_overlap_test(condition: Expr) -> tuple[tuple[Expr, ...], Expr] | None:
    """Matches "two buffers are disjoint, or else have one address and a proviso holds".

    It returns their bounds and the proviso.
    """
    match condition:
        case ("disjoint", *bounds):
            proviso: list[Expr] = [0]
            pointers = _pointers_of(bounds)
        case ("or", ("disjoint", *bounds), ("==", *pointers)):
            proviso = []
        case ("or", ("disjoint", *bounds), ("and", ("==", *pointers), *proviso)):
            pass
        case _:
            return None
    if len(pointers) != 2 or pointers != _pointers_of(bounds):
        return None
    return tuple(bounds), ("and", *proviso)


def _pointers_of(bounds: list[Expr]) -> list[Expr]:
    """The addresses of the two buffers, if each one's bounds are its address minus `before` and plus its extent."""
    pointers = []
    for start, end in (bounds[:2], bounds[2:]):
        match start, end:
            case ("-", address, ("before", _) | ("*", ("before", _), int())), ("+", same, reach):
                match reach:
                    case ("extent", _) | ("*", ("extent", _), int(1 | 2 | 4 | 8)) if same == address:
                        pointers.append(address)
    return pointers
