"""Proves bounds and divisibility of integers that the host cannot know, such as loaded values and loop counters.

The evidence is in the kernel: its `assume`s and `multiple_of`s, the conditions of enclosing branches, and how the
value is computed.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from ...ir import expr
from ...ir.analysis.indices import Indices
from ...ir.analysis.structure import remembered
from ...ir.expr import Expr
from ...ir.nodes import Op, Value, loop_body
from ...ir.opcodes import CONTROL, Hint, Opcode
from .divisibility import dividend_of, is_multiple

_MOST_STEPS = 200
"""The most steps of one search, since a value can be reached by very many paths."""
_MOST_DEPTH = 24
_OPPOSITES = {Opcode.LT: Opcode.GE, Opcode.LE: Opcode.GT, Opcode.GT: Opcode.LE, Opcode.GE: Opcode.LT}
_OPPOSITES |= {Opcode.EQ: Opcode.NE, Opcode.NE: Opcode.EQ}
_KEEP_MULTIPLES = (Opcode.ADD, Opcode.SUB, Opcode.NEG, Opcode.MIN, Opcode.MAX, Opcode.ADDPTR, *CONTROL)


def _comparisons(condition: Value, holds: bool, depth: int = 0) -> Iterator[tuple[Opcode, Value, Value]]:
    """The comparisons of scalar integers that must be true if the condition equals `holds`."""
    op = condition.op
    if op is None or condition.shape or depth > 4:
        return
    if op.code in _OPPOSITES and op.operands[0].type.is_int:
        yield op.code if holds else _OPPOSITES[op.code], op.operands[0], op.operands[1]
    elif op.code is Opcode.NOT:
        yield from _comparisons(op.operands[0], not holds, depth + 1)
    elif op.code is (Opcode.AND if holds else Opcode.OR):
        for part in op.operands:
            yield from _comparisons(part, holds, depth + 1)
    elif op.code is Opcode.SELECT and op.operands[1 + holds].constant == (not holds):  # `&&`, or `||`
        for part in (op.operands[0], op.operands[2 - holds]):
            yield from _comparisons(part, holds, depth + 1)


@remembered
def _promising_ops(indices: Indices) -> list[Op]:
    return [op for op in indices.having(Opcode.ASSUME, Opcode.HINT) if not op.operands[0].shape]


class Promises:
    """What the kernel promises about its integers at one op."""

    def __init__(self, indices: Indices, at: Op) -> None:
        self.indices = indices
        self._floors: defaultdict[Value, list[tuple[Value, int]]] = defaultdict(list)
        """Lower bounds: each value is at least the other value plus the number."""
        self._multiples: dict[Value, int] = {}
        self._steps = 0
        chain = [at, *indices.ancestors(at)]
        for inner in chain[:-1]:
            if (outer := indices.parent[inner]).code is Opcode.IF:
                self._learn(outer.operands[0], indices.block[inner] is outer.regions[0])
        blocks = {indices.block.get(inner) for inner in chain}
        for op in _promising_ops(indices):
            subject, block = op.operands[0], indices.block.get(op)
            has_run = block in blocks and indices.position[op] < indices.position[at]
            if op.code is Opcode.ASSUME and has_run:
                self._learn(subject, True)
            # A hint in the block that defines the value holds wherever the value goes, such as into the next
            # iteration.
            elif op.attrs.get("kind") == Hint.MULTIPLE_OF and (
                has_run or (subject.op is not None and indices.block.get(subject.op) is block)
            ):
                bytes_or_units = subject.dtype.bytes if subject.type.is_pointer else 1
                self._divides(max(1, op.attrs["values"][0] // bytes_or_units), subject)

    def _divides(self, multiple: int, value: Value) -> None:
        self._multiples[value] = math.lcm(multiple, self._multiples.get(value, 1))

    def _learn(self, condition: Value, holds: bool) -> None:
        for code, a, b in _comparisons(condition, holds):
            if code in (Opcode.GT, Opcode.GE, Opcode.EQ):
                self._floors[a].append((b, code is Opcode.GT))
            if code in (Opcode.LT, Opcode.LE, Opcode.EQ):
                self._floors[b].append((a, code is Opcode.LT))
            rest = a.made_by(Opcode.REM, Opcode.AND) if code is Opcode.EQ and b.constant == 0 else None
            if rest and (number := rest.operands[1].constant):
                self._divides(
                    int(number) if rest.code is Opcode.REM else _lowest_bit(~int(number)), rest.operands[0]
                )

    def is_at_least(self, value: Value, least: int) -> Expr:
        """The condition on the launch under which the value is at least `least`."""
        self._steps = 0
        return self._is_at_least(value, least, ())

    def is_multiple(self, value: Value, multiple: int) -> Expr:
        """The condition on the launch under which a power of two divides the value.

        A pointer counts in elements from its argument.
        """
        self._steps = 0
        return self._is_multiple(value, multiple, ())

    def _gives_up(self, path: tuple[object, ...]) -> bool:
        self._steps += 1
        return self._steps > _MOST_STEPS or len(path) > _MOST_DEPTH

    def _is_at_least(self, value: Value, least: int, path: tuple[Value, ...]) -> Expr:
        if value in path or self._gives_up(path):
            return 0
        indices, path = self.indices, (*path, value)
        bounds = indices.bounds(value)
        by_bounds = 0 if bounds is None else expr.all_of(bounds.given, expr.at_most(least, bounds.low))
        if indices.host(value) is not None:
            return by_bounds  # A false promise about an argument then costs only speed.

        def each(values: list[Value], least: int = least) -> list[Expr]:
            return [self._is_at_least(other, least, path) for other in values]

        ways = [self._is_at_least(other, least - gap, path) for other, gap in self._floors[value]]
        op, sources = value.op or indices.owner.get(value), indices.sources(value)
        match op.code if op else None:
            case Opcode.MAX:
                ways += each(sources)
            case Opcode.MIN | Opcode.IF:
                ways.append(expr.all_of(*each(sources)))
            case Opcode.SELECT:
                ways.append(expr.all_of(*each(sources[1:])))
            case Opcode.CAST if sources[0].type.is_int and sources[0].dtype.max <= value.dtype.max:
                ways += each(sources) if value.dtype.is_signed else []
            case Opcode.FOR if op and value is loop_body(op).args[0]:
                ways += each(sources[:1])
        ways.append(int(value.dtype.min >= least))
        return 1 if 1 in ways else by_bounds or expr.any_of(*ways)

    def _is_multiple(self, value: Value, multiple: int, path: tuple[tuple[Value, int], ...]) -> Expr:
        indices = self.indices
        # A value that a loop carries is a multiple if all that flows into it is.
        if multiple == 1 or (value, multiple) in path:
            return 1
        if indices.host(value) is None and self._multiples.get(value, 1) % multiple == 0:
            return 1
        op = value.op or indices.owner.get(value)
        if value.made_by(Opcode.ITEM):
            # A member is the start of its buffer.
            size = dividend_of(indices, value)
            return 1 if size is None else expr.divides(multiple, size)
        is_followed = not value.type.is_pointer or indices.base(value) in indices.function.params
        if is_followed and (known := is_multiple(indices.of(value), multiple)):
            return known
        if op is None or self._gives_up(path) or (op.code is Opcode.FOR and value is loop_body(op).args[0]):
            return 0
        sources, path = indices.sources(value), (*path, (value, multiple))

        def each(values: list[Value], multiple: int = multiple) -> list[Expr]:
            return [self._is_multiple(other, multiple, path) for other in values]

        if op.code in (Opcode.MUL, Opcode.AND):
            for factor, other in (sources, sources[::-1]) if op.code is Opcode.MUL else ():
                if factor.constant is not None:
                    return each([other], multiple // math.gcd(multiple, int(factor.constant)))[0]
            return expr.any_of(*each(sources))
        if op.code is Opcode.SHL and (count := sources[1].constant) is not None:
            return each(sources[:1], max(1, multiple >> int(count) % value.dtype.bits))[0]
        if op.code is Opcode.SELECT:
            return expr.all_of(*each(sources[1:]))
        if op.code in _KEEP_MULTIPLES or (op.code is Opcode.CAST and sources[0].type.is_int):
            return expr.all_of(*each(sources))
        return 0


def _lowest_bit(number: int) -> int:
    return number & -number or 1
