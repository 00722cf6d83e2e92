"""Reads what a kernel writes as scalar terms, in variables for its program ids, loop indices and lanes."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ....ir.analysis.indices import Indices, new_axes_of
from ....ir.analysis.polynomial import Polynomial
from ....ir.dtypes import DType
from ....ir.formulas import FALSE, TRUE, Argument, Index, Load, Opaque, Position, Term, credit, walk
from ....ir.nodes import Op, Value, descriptor_offsets, descriptor_parts, loop_body, loop_carried
from ....ir.opcodes import ELEMENTWISE, Combine, Opcode
from ....ir.types import Shape
from ...shared.context import Declined
from .algebra import Algebra
from .bounds import ONE, ZERO, is_host, of_host, polynomial_of
from .terms import OPCODES, Sum, const, identity, is_index_type, operands_of

_DEEPEST, _MOST_READS, _MOST_OFFSETS = 120, 6000, 12
_MOST_READS_OF_A_SUM = 32
"""How often one sum may be read.

Each stage of a sort doubles the reads, and the other limits would take seconds to reach.
"""
_POLYNOMIAL = (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.NEG, Opcode.CAST, Opcode.CONST)
_RESHAPING = (Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.TRANSPOSE, Opcode.RESHAPE, Opcode.HINT)
_ARITHMETIC = re.compile(
    r"\s*(add|sub|mul|fma|div|min|max|abs|neg|rcp|sqrt|rsqrt|ex2|lg2|sin|cos|tanh)(\.\w+)*\.b?f\d+\s+\$0(,\s*\$\d)+;\s*"
)
"""Matches one float instruction that reads only its operands.

Other assembly may fault, or depend on the thread that runs it.
"""

Lanes = tuple[Polynomial, ...]
"""A position along each axis of a tensor."""


@dataclass(frozen=True, eq=False)
class _Running(Term):
    """A placeholder for a loop's carried value at the start of an iteration."""

    value: Value
    lanes: Lanes


class _Place(NamedTuple):
    pointer: Value
    offsets: tuple[Term, ...] = ()


class Effect(NamedTuple):
    """A store or an atomic, which happens at each value of the variables for which `given` holds."""

    op: Op
    variables: tuple[Index, ...]
    given: Term
    place: Load
    value: Term


class _Loop(NamedTuple):
    variable: Index
    trips: Polynomial
    given: Term


def _is_elementwise(op: Op) -> bool:
    if op.code is Opcode.INLINE_ASM:
        return (
            op.is_pure
            and op.attrs["pack"] == len(op.results) == 1
            and bool(_ARITHMETIC.fullmatch(op.attrs["asm"]))
        )
    return op.code in ELEMENTWISE and op.code is not Opcode.ADDRESS


class Reader:
    def __init__(self, indices: Indices, algebra: Algebra) -> None:
        self.indices, self.algebra, self.ranges = indices, algebra, algebra.ranges
        self.loads: dict[Term, list[Op]] = {}
        used = {op.attrs["axis"] for op in indices.having(Opcode.PROGRAM_ID)}
        self._programs = {
            axis: self.ranges.index("xyz"[axis], of_host(indices.grid[axis])) for axis in sorted(used)
        }
        for axis in sorted({0, 1, 2} - used):
            self.ranges.demand_equal(of_host(indices.grid[axis]), ONE)
        self._terms: dict[tuple[Value, Lanes], Term] = {}
        self._reads_of_sums: Counter[Op] = Counter()
        self._loops: dict[Op, _Loop] = {}
        self._depth = 0

    def effect(self, op: Op) -> Effect:
        shape = op.operands[1].shape
        variables = [self._lane(f"lane{axis}", size) for axis, size in enumerate(shape)]
        at = tuple(map(self._at, variables))
        place, mask = self._access(op, at, 2)
        loops = [self._loop(outer) for outer in reversed(self.indices.loops_around(op))]
        given = self.algebra.both(mask, *(loop.given for loop in loops), *self._branches(op))
        value = self.term(op.operands[1], at)
        target = self.algebra.place(*place)
        if any(isinstance(term, _Running) for term in walk([given, value, target])):
            raise Declined("it reads what a loop carries, which is neither a step nor a finished sum", op)
        every = (*self._programs.values(), *(loop.variable for loop in loops), *variables)
        return Effect(op, tuple(each for each in every if each.extent != 1), given, target, value)

    def _lane(self, name: str, size: int) -> Index:
        self.algebra.lanes.add(lane := self.ranges.index(name, Polynomial.of(size)))
        return lane

    def _at(self, variable: Index) -> Polynomial:
        return ZERO if variable.extent == 1 else Polynomial.of(variable)

    def _branches(self, op: Op) -> list[Term]:
        """The conditions of the branches that enclose the op."""
        conditions = []
        for outer in self.indices.ancestors(op):
            if outer.code is Opcode.IF:
                condition = self.term(outer.operands[0], ())
                is_then = self.indices.block[op] is outer.regions[0]
                conditions.append(condition if is_then else self.algebra.negation(condition))
            op = outer
        return conditions

    def _loop(self, op: Op) -> _Loop:
        if op.code is not Opcode.FOR:
            raise Declined("a `while` does not count", op)
        if op not in self._loops:
            start, end = (self.ranges.exact(self.term(bound, ())) for bound in op.operands[:2])
            if (bounds := self.ranges.bounds(trips := end - start)) is None:
                raise Declined("the loop's bounds do not follow from the launch", op)
            name = f"loop{self.indices.position[op]}"
            if self.ranges.is_empty_remainder(trips):
                self._loops[op] = _Loop(self.ranges.index(name, ONE), ZERO, FALSE)
            else:
                most = self.ranges.most(trips) if bounds[1].constant is None else None
                variable = self.ranges.index(name, bounds[1] if most is None else Polynomial.of(most))
                given = TRUE if is_host(trips) else self.algebra.below(self._at(variable) - trips)
                self._loops[op] = _Loop(variable, trips, given)
        return self._loops[op]

    def term(self, value: Value, at: Lanes) -> Term:
        if (value, at) not in self._terms:
            if self._depth > _DEEPEST or len(self._terms) > _MOST_READS:
                raise Declined("it is too long")
            self._depth += 1
            term = self._terms[value, at] = self._read(value, at)
            self._depth -= 1
            if value.op:
                credit(self.algebra.spans, term, value.op.span)
        return self._terms[value, at]

    def _read(self, value: Value, at: Lanes) -> Term:
        algebra, op, dtype = self.algebra, value.op, value.dtype
        known = self.indices.whole(value) if is_index_type(dtype) else None
        if known is not None and not value.made_by(*_POLYNOMIAL):
            return algebra.position(of_host(known), dtype)
        if op is None:
            return self._carried(value, at) if value in self.indices.owner else Argument(dtype, value)
        match op.code:
            case Opcode.CONST:
                return const(op.attrs["value"], dtype)
            case Opcode.PROGRAM_ID:
                return algebra.position(self._at(self._programs[op.attrs["axis"]]))
            case Opcode.ARANGE:
                return algebra.position(at[0] + Polynomial.of(op.attrs["start"]))
            case code if code in _RESHAPING:
                return self.term(op.operands[0], self._source_lanes(op, at))
            case _ if _is_elementwise(op):
                operands = [self.term(operand, at) for operand in op.operands]
                return algebra.apply(code, dtype, *operands, attrs=tuple(op.attrs.items()))
            case Opcode.SPLIT:
                return self.term(op.operands[0], (*at, Polynomial.of(op.results.index(value))))
            case Opcode.JOIN:
                first, second = (self.term(operand, at[:-1]) for operand in op.operands)
                return algebra.select(algebra.below(at[-1] - ONE), first, second)
            case Opcode.SLICE:
                axis = op.attrs["axis"]
                moved = at[axis] + Polynomial.of(op.attrs["start"])
                return self.term(op.operands[0], (*at[:axis], moved, *at[axis + 1 :]))
            case Opcode.LOAD | Opcode.DESCRIPTOR_LOAD:
                return self._load(op, at)
            case Opcode.REDUCE | Opcode.DOT:
                return self._sum(op, at)
            case Opcode.IF:
                sides = (self.term(region.yields[op.results.index(value)], at) for region in op.regions)
                return algebra.select(self.term(op.operands[0], ()), *sides)
            case Opcode.FOR:
                return self._loop_result(op, op.results.index(value), at)
        raise Declined("a `while` does not count" if op.code is Opcode.WHILE else f"it uses `{op.code}`", op)

    def _source_lanes(self, op: Op, at: Lanes) -> Lanes:
        shape = op.operands[0].shape
        if op.code is Opcode.RESHAPE:
            return self._reshaped(at, op.result.shape, shape)
        axes = range(len(shape)) if op.code is Opcode.HINT else new_axes_of(op)
        return tuple(at[axis] if size > 1 else ZERO for axis, size in zip(axes, shape, strict=True))

    def _reshaped(self, at: Lanes, shape: Shape, source: Shape) -> Lanes:
        algebra, i32 = self.algebra, DType.I32
        places = (Polynomial.of(math.prod(shape[axis + 1 :])) for axis in range(len(shape)))
        rest = algebra.position(sum((lane * place for lane, place in zip(at, places, strict=True)), ZERO))
        digits = []
        for size in reversed(source):
            digits.append(polynomial_of(algebra.apply(Opcode.REM, i32, rest, const(size, i32))))
            rest = algebra.apply(Opcode.DIV, i32, rest, const(size, i32))
        return tuple(reversed(digits))

    def _sum(self, op: Op, at: Lanes) -> Term:
        self._reads_of_sums[op] += 1
        if self._reads_of_sums[op] > _MOST_READS_OF_A_SUM:
            raise Declined("it is too long")
        source, axis = op.operands[0], op.attrs.get("axis", -1)
        variable = self._lane(f"sum{self.indices.position[op]}", source.shape[axis])
        lane = self._at(variable)
        if op.code is Opcode.REDUCE:
            body = self.term(source, (*at[:axis], lane, *at[axis:]))
            return self.algebra.total(op.attrs["kind"], [variable] if lane else [], TRUE, body)
        sides = self.term(source, (*at[:-1], lane)), self.term(op.operands[1], (*at[:-2], lane, at[-1]))
        product = Sum(op.result.dtype, Combine.ADD, (variable,), TRUE, sides, op.attrs["precision"])
        self.algebra.spans[product] = op.span
        return self.algebra.combine(Combine.ADD, self.term(op.operands[2], at), product)

    def _load(self, op: Op, at: Lanes) -> Term:
        place, mask = self._access(op, at, 1)
        if (view := op.operands[0].made_by(Opcode.DESCRIPTOR)) is None:
            fill = self.term(op.operands[2], at)
        else:
            fill = const(math.nan if view.attrs.get("pad_nan") else 0, op.result.dtype)
        load = self.algebra.load(*place, self.algebra.both(mask, *self._branches(op)), fill)
        self.loads.setdefault(load, []).append(op)
        return load

    def _access(self, op: Op, at: Lanes, mask_slot: int) -> tuple[_Place, Term]:
        target, algebra, i64 = op.operands[0], self.algebra, DType.I64
        if target.type.is_pointer:
            return self._place(target, at), self.term(op.operands[mask_slot], at)
        if (view := target.made_by(Opcode.DESCRIPTOR)) is None:
            raise Declined("its descriptors are already bound to TMA", op)
        base, shape, strides = descriptor_parts(view)
        (pointer, offsets), inside = self._place(base, ()), []
        for lane, *scalars in zip(at, descriptor_offsets(op), shape, strides, strict=True):
            start, size, stride = (algebra.cast(self.term(scalar, ()), i64) for scalar in scalars)
            index = algebra.position(polynomial_of(start) + lane, i64)
            offsets += (algebra.apply(Opcode.MUL, i64, index, stride),)
            inside += [algebra.apply(Opcode.LE, DType.BOOL, const(0, i64), index)]
            inside += [algebra.apply(Opcode.LT, DType.BOOL, index, size)]
        return _Place(pointer, offsets), algebra.both(*inside)

    def _place(self, pointer: Value, at: Lanes) -> _Place:
        offsets: list[Term] = []
        while pointer not in self.indices.function.params:
            if len(offsets) > _MOST_OFFSETS:
                raise Declined("it is too long")
            if op := pointer.made_by(Opcode.ADDPTR):
                offsets.append(self.term(op.operands[1], at))
                pointer = op.operands[0]
            elif op := pointer.made_by(*_RESHAPING):
                pointer, at = op.operands[0], self._source_lanes(op, at)
            elif stepped := self._stepping(pointer, at):
                pointer, step, count = stepped
                step = self.algebra.cast(step, DType.I64)
                offsets.append(self.algebra.position(polynomial_of(step) * count, DType.I64))
            else:
                raise Declined("a pointer is not an offset from one argument", pointer.op)
        return _Place(pointer, tuple(reversed(offsets)))

    def _stepping(self, value: Value, at: Lanes) -> tuple[Value, Term, Polynomial] | None:
        """For an induction variable: its first value, its step, and the number of steps so far.

        None for any other value.
        """
        op = value.op or self.indices.owner[value]
        if op.code is not Opcode.FOR:
            return None
        slot = (op.results if value.op else loop_carried(op)).index(value)
        if (move := self.indices.fixed_step(op, slot)) is None:
            return None
        loop, amount = self._loop(op), self.term(move.operands[1], at)
        if value.op and not is_host(loop.trips):
            return None
        count = loop.trips if value.op else self._at(loop.variable)
        return op.operands[2 + slot], amount, ZERO - count if move.code is Opcode.SUB else count

    def _stepped(self, value: Value, at: Lanes) -> Term | None:
        if not is_index_type(value.dtype) or not (stepped := self._stepping(value, at)):
            return None
        first, step, count = stepped
        return self.algebra.position(
            polynomial_of(self.term(first, at)) + polynomial_of(step) * count, value.dtype
        )

    def _carried(self, value: Value, at: Lanes) -> Term:
        op = self.indices.owner[value]
        loop = self._loop(op)
        if value is loop_body(op).args[0]:
            start = polynomial_of(self.term(op.operands[0], ()))
            return self.algebra.position(start + self._at(loop.variable), value.dtype)
        return self._stepped(value, at) or _Running(value.dtype, value, at)

    def _loop_result(self, op: Op, slot: int, at: Lanes) -> Term:
        if stepped := self._stepped(op.results[slot], at):
            return stepped
        loop, following = self._loop(op), self.term(loop_body(op).yields[slot], at)
        running = _Running(following.dtype, loop_carried(op)[slot], at)
        touched: set[Term] = {running}
        touched.update(term for term in walk([following]) if not touched.isdisjoint(term.parts))
        for kind in OPCODES:
            if (addend := self._addend(following, running, touched, kind)) is not None:
                total = self.algebra.total(kind, [loop.variable], loop.given, addend)
                result = self.algebra.combine(kind, self.term(op.operands[2 + slot], at), total)
                credit(self.algebra.spans, result, self.algebra.spans.get(following))
                return result
        raise Declined("the loop carries a value that is neither a step nor a sum", op)

    def _addend(self, term: Term, running: Term, touched: set[Term], kind: Combine) -> Term | None:
        """The addend, if the term only combines the running total with something. Otherwise None."""
        algebra, dtype = self.algebra, term.dtype
        if term is running:
            return identity(kind, dtype)
        if choice := operands_of(term, Opcode.SELECT):
            a, b = (self._addend(side, running, touched, kind) for side in choice[1:])
            return None if choice[0] in touched or a is None or b is None else algebra.select(choice[0], a, b)
        parts = list(operands_of(term, OPCODES[kind]))
        if kind is Combine.ADD and (pair := operands_of(term, Opcode.SUB)):
            parts = [pair[0], algebra.apply(Opcode.NEG, dtype, pair[1])] if pair[1] not in touched else []
        elif kind is Combine.ADD and (three := operands_of(term, Opcode.FMA)):
            is_apart = touched.isdisjoint(three[:2])
            parts = [three[2], algebra.apply(Opcode.MUL, dtype, *three[:2])] if is_apart else []
        elif kind is Combine.ADD and isinstance(term, Position):
            inner = [part for part in term.parts if part in touched and part.dtype is dtype]
            rest = (
                algebra.position(term.polynomial - Polynomial.of(Opaque(inner[0])), dtype) if inner else None
            )
            parts = [inner[0], rest] if rest and touched.isdisjoint(walk([rest])) else []
        if len(carrying := [part for part in parts if part in touched]) != 1 or len(parts) != 2:
            return None
        earlier = self._addend(carrying[0], running, touched, kind)
        return earlier and algebra.combine(kind, earlier, parts[parts[0] is carrying[0]])
