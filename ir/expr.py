"""The integer expressions that guards, grids and sizes are written in.

An expression is an int or a tuple `(operator, operands...)`, so it is also JSON. Values are 64-bit
and signed, division truncates, and comparisons give 0 or 1. An overflow or a division by zero makes
the expression undefined, and an undefined guard does not hold. `and`, `or` and `if` are lazy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

Expr: TypeAlias = int | tuple[Any, ...]
Leaves: TypeAlias = Mapping[Expr, int]


class Undefined(ArithmeticError):
    """An expression overflowed, or divided by zero."""


def arg(name: str) -> Expr:
    """An integer or bool parameter. In a launch attribute, a const too."""
    return ("arg", name)


def address(name: str) -> Expr:
    """The byte address that a pointer parameter holds."""
    return ("address", name)


def extent(name: str) -> Expr:
    """How many elements a pointer may reach, from its address upward."""
    return ("extent", name)


def before(name: str) -> Expr:
    """How many elements a pointer may reach below its address: zero unless a stride is negative."""
    return ("before", name)


def grid(axis: int) -> Expr:
    return ("grid", axis)


LOWEST, HIGHEST = -(2**63), 2**63 - 1
SM_COUNT: Expr = ("device", "sms")
LEAVES = frozenset({"arg", "address", "extent", "before", "grid", "device"})
LAZY_OPERATORS = frozenset({"and", "or", "if"})
DIVISIONS = frozenset({"/", "%", "cdiv"})


def truncating_div(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


STRICT_OPERATORS: dict[str, Callable[..., int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": truncating_div,
    "%": lambda a, b: a - truncating_div(a, b) * b,
    "cdiv": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    "not": operator.not_,
    "abs": abs,
    "disjoint": lambda a_start, a_end, b_start, b_end: a_end <= b_start or b_end <= a_start,
    "i32": lambda a: (a + 2**31) % 2**32 - 2**31,
}


def evaluate(expr: Expr, leaves: Leaves) -> int:
    if isinstance(expr, int):
        return expr
    head, *operands = expr
    if head in LEAVES:
        result = leaves[expr]
    elif head == "and":
        result = all(evaluate(operand, leaves) for operand in operands)
    elif head == "or":
        result = any(evaluate(operand, leaves) for operand in operands)
    elif head == "if":
        result = evaluate(operands[1] if evaluate(operands[0], leaves) else operands[2], leaves)
    else:
        try:
            result = STRICT_OPERATORS[head](*[evaluate(operand, leaves) for operand in operands])
        except ZeroDivisionError:
            raise Undefined(f"`{show(expr)}` divides by zero") from None
    if not LOWEST <= result <= HIGHEST:
        raise Undefined(f"`{show(expr)}` overflows")
    return int(result)


def holds(condition: Expr, leaves: Leaves) -> bool:
    try:
        return bool(evaluate(condition, leaves))
    except Undefined:
        return False


_RIGHT_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1, "cdiv": 1}


def apply(head: str, *operands: Expr) -> Expr:
    """Builds `(head, *operands)` with simple folding.

    An operand is dropped only if its value cannot affect the result.
    """
    if head in ("and", "or"):
        decisive = int(head == "or")
        flat = [part for e in operands for part in (e[1:] if isinstance(e, tuple) and e[0] == head else [e])]
        if any(isinstance(part, int) and bool(part) == decisive for part in flat):
            return decisive
        rest = list(dict.fromkeys(part for part in flat if not isinstance(part, int)))
        return (head, *rest) if len(rest) > 1 else rest[0] if rest else 1 - decisive
    if head == "if" and isinstance(operands[0], int):
        return operands[1] if operands[0] else operands[2]
    if all(isinstance(operand, int) for operand in operands):
        try:
            return evaluate((head, *operands), {})
        except Undefined:
            return (head, *operands)
    if len(operands) == 2:
        a, b = operands
        if b == _RIGHT_NEUTRAL.get(head) or (a == b and head in ("min", "max")):
            return a
        if head in ("+", "*") and a == _RIGHT_NEUTRAL[head]:
            return b
        if (head == "*" and 0 in operands) or (head in DIVISIONS and a == 0):
            return 0
        if a == b and head in ("==", "<=", "!=", "<"):
            return int(head in ("==", "<="))
    return (head, *operands)


def _chain(head: str, start: int, operands: tuple[Expr, ...]) -> Expr:
    result: Expr = start
    for operand in operands:
        result = apply(head, result, operand)
    return result


def add(*terms: Expr) -> Expr:
    return _chain("+", 0, terms)


def mul(*factors: Expr) -> Expr:
    return _chain("*", 1, factors)


def sub(a: Expr, b: Expr) -> Expr:
    return apply("-", a, b)


def cdiv(a: Expr, b: Expr) -> Expr:
    return apply("cdiv", a, b)


def at_most(a: Expr, b: Expr) -> Expr:
    return apply("<=", a, b)


def equal(a: Expr, b: Expr) -> Expr:
    return apply("==", a, b)


def divides(divisor: int, value: Expr) -> Expr:
    return 1 if divisor == 1 else equal(apply("%", value, divisor), 0)


def all_of(*conditions: Expr) -> Expr:
    return apply("and", *conditions)


def any_of(*conditions: Expr) -> Expr:
    return apply("or", *conditions)


def negation(condition: Expr) -> Expr:
    return condition[1] if isinstance(condition, tuple) and condition[0] == "not" else apply("not", condition)


def is_within(expr: Expr, most_nodes: int, most_levels: int) -> bool:
    """Whether the expression is within these limits as a tree, the form in which it is hashed, stored and evaluated."""
    level = [expr]
    for _ in range(most_levels):
        most_nodes -= len(level)
        if not level or most_nodes < 0:
            break
        level = [
            part for each in level if isinstance(each, tuple) and each[0] not in LEAVES for part in each[1:]
        ]
    return not level


def leaves_of(expr: Expr) -> Iterator[tuple[Any, ...]]:
    if isinstance(expr, tuple):
        if expr[0] in LEAVES:
            yield expr
        else:
            for operand in expr[1:]:
                yield from leaves_of(operand)


def parts_of(condition: Expr) -> tuple[Expr, ...]:
    """The conjuncts of a condition: `a and b and c` gives `(a, b, c)`."""
    if isinstance(condition, tuple) and condition[0] == "and":
        return tuple(part for operand in condition[1:] for part in parts_of(operand))
    return (condition,)


def substitute(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """The expression with some of its leaves replaced."""
    if isinstance(expr, int) or expr[0] in LEAVES:
        return replacements.get(expr, expr)
    return apply(expr[0], *(substitute(operand, replacements) for operand in expr[1:]))


def from_json(data: Any) -> Any:
    """Turns JSON's lists back into the tuples that expressions are made of."""
    return tuple(map(from_json, data)) if isinstance(data, list) else data


_PRECEDENCE = {"or": 1, "and": 2, "==": 3, "!=": 3, "<": 3, "<=": 3, "+": 4, "-": 4, "*": 5, "/": 5, "%": 5}


def show(expr: Expr, context: int = 0) -> str:
    """The expression as readable text. `context` is the precedence of the operator around it."""
    if isinstance(expr, int):
        return str(expr)
    head, *operands = expr
    if head in ("arg", "device"):
        return str(operands[0])
    if head == "grid":
        return f"grid.{'xyz'[operands[0]]}"
    if head in LEAVES:
        return f"{head}({operands[0]})"
    if head == "disjoint":
        pointers = dict.fromkeys(leaf[1] for leaf in leaves_of(expr) if leaf[0] == "address")
        return f"disjoint({', '.join(pointers)})"
    if head not in _PRECEDENCE:
        return f"{head}({', '.join(map(show, operands))})"
    level = _PRECEDENCE[head]
    text = f" {head} ".join(show(operand, level + (index > 0)) for index, operand in enumerate(operands))
    return f"({text})" if level < context else text


def show_leaves(expr: Expr, leaves: Leaves) -> str:
    """The values of the expression's leaves as text, such as `n = 8`. A `before` of zero is left out."""
    return ", ".join(
        f"{show(leaf)} = {leaves[leaf]:{'#x' if leaf[0] == 'address' else 'd'}}"
        for leaf in dict.fromkeys(leaves_of(expr))
        if leaf[0] != "before" or leaves[leaf]
    )
