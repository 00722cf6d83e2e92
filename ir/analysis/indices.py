"""Integers as functions of parameters, program ids, loop indices and lanes.

A value's polynomial equals it modulo its width. It is the value itself only where `bounds` shows that
nothing wraps.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .. import expr
from ..expr import Expr
from ..nodes import Function, Op, Value, loop_body, loop_carried
from ..opcodes import Opcode
from ..types import DType
from .polynomial import Atom, Host, Lane, Polynomial, ProgramId, Unknown, factors, product
from .structure import Structure

USER_GRID = (expr.grid(0), expr.grid(1), expr.grid(2))
_MAX_TERMS = 32
_MAX_EXPRESSION = 200
_MAX_BOUND_DEPTH = 12
_HOST_DTYPES = (DType.BOOL, DType.I32, DType.I64)
_HOST_OPERATORS = {
    Opcode.ADD: "+",
    Opcode.SUB: "-",
    Opcode.MUL: "*",
    Opcode.DIV: "/",
    Opcode.REM: "%",
    Opcode.CDIV: "cdiv",
    Opcode.MIN: "min",
    Opcode.MAX: "max",
    Opcode.LT: "<",
    Opcode.LE: "<=",
    Opcode.EQ: "==",
    Opcode.NE: "!=",
    Opcode.SELECT: "if",
}
_HOST_LOGIC = {Opcode.AND: "and", Opcode.OR: "or", Opcode.NOT: "not"}
_MIRRORED = {Opcode.GT: Opcode.LT, Opcode.GE: Opcode.LE}


class Bounds(NamedTuple):
    """Inclusive, and true of any launch in which `given` holds."""

    low: Expr
    high: Expr
    given: Expr = 1

    def within(self, dtype: DType) -> Expr:
        high = min(dtype.max, DType.I64.max)
        return expr.all_of(self.given, expr.at_most(dtype.min, self.low), expr.at_most(self.high, high))


class Limit(NamedTuple):
    """A mask is false unless `position < bound`, where `position` is the polynomial of `value`."""

    position: Polynomial
    bound: Polynomial
    value: Value


class Indices(Structure):
    def __init__(
        self, function: Function, grid: Sequence[Expr] = USER_GRID, computed: Mapping[str, Expr] | None = None
    ) -> None:
        super().__init__(function)
        self.grid = grid
        self._host: dict[Value, Expr] = {}
        self._host_sizes: dict[Value, int] = {}
        self._polynomials: dict[Value, Polynomial] = {}
        self._bases: dict[Value, Value] = {}
        self._bounds: dict[Value, Bounds | None] = {}
        self._depth = 0
        for param in function.params:
            if param.type.is_number and param.dtype in _HOST_DTYPES:
                self._host[param] = (computed or {}).get(param.name, expr.arg(param.name))
        # In source order, so that no query has to recurse along a chain of ops.
        for op in self.ops:
            if op.code is Opcode.FOR:
                self._follow_steps(op)
            elif len(op.results) == 1 and not op.regions:
                self._follow_on_host(op)
                self._follow(op)

    def host(self, value: Value) -> Expr | None:
        """A scalar's value, if the host can work it out."""
        return self._host.get(value)

    def of(self, value: Value) -> Polynomial:
        """An integer, or a pointer's offset in elements from its `base`."""
        if value in self._polynomials:
            return self._polynomials[value]
        if value.type.is_pointer:
            return Polynomial.of(0)
        if (known := self.host(value)) is not None:
            return Polynomial.of(known if isinstance(known, int) else Host(known))
        return Polynomial.of(Unknown(value, lanes_of(value)))

    def is_polynomial(self, value: Value) -> bool:
        """Whether `of` looks through the op that gives the value."""
        return value in self._polynomials

    def base(self, pointer: Value) -> Value:
        """The parameter that the pointer is an offset from, or else the last pointer that cannot be followed."""
        return self._bases.get(pointer, pointer)

    def _follow_on_host(self, op: Op) -> None:
        result = op.result
        known = [self._host[operand] for operand in op.operands if operand in self._host]
        if (
            result.shape
            or not result.type.is_number
            or result.dtype not in _HOST_DTYPES
            or len(known) < len(op.operands)
        ):
            return
        size = self._host_sizes[result] = 1 + sum(self._host_sizes.get(v, 1) for v in op.operands)
        code = op.code
        if code in _MIRRORED:
            code, known = _MIRRORED[code], known[::-1]
        if size > _MAX_EXPRESSION:
            return
        if code is Opcode.CONST:
            value: Expr = int(op.attrs["value"])
        elif code is Opcode.NUM_PROGRAMS:
            value = self.grid[op.attrs["axis"]]
        elif code is Opcode.CAST and result.dtype is not DType.BOOL:
            value = known[0]
        elif code in _HOST_OPERATORS:
            value = expr.apply(_HOST_OPERATORS[code], *known)
        elif code in _HOST_LOGIC and result.dtype is DType.BOOL:
            value = expr.apply(_HOST_LOGIC[code], *known)
        else:
            return
        wraps = result.dtype is DType.I32 and code in (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.CAST)
        self._host[result] = expr.apply("i32", value) if wraps else value

    def _follow(self, op: Op) -> None:
        result = op.result
        if not (result.type.is_pointer or (result.type.is_int and result.dtype.bits >= 32)):
            return
        if (polynomial := self._polynomial_of(op)) is not None and len(polynomial.terms) <= _MAX_TERMS:
            self._polynomials[result] = polynomial
            if result.type.is_pointer:
                self._bases[result] = self.base(op.operands[0])

    def _polynomial_of(self, op: Op) -> Polynomial | None:
        operands = op.operands
        match op.code:
            case Opcode.CONST:
                return Polynomial.of(op.attrs["value"])
            case Opcode.PROGRAM_ID:
                return Polynomial.of(ProgramId(op.attrs["axis"]))
            case Opcode.ARANGE:
                return sum(map(Polynomial.of, lanes_of(op.result)), Polynomial.of(op.attrs["start"]))
            case Opcode.ADD | Opcode.ADDPTR:
                return self.of(operands[0]) + self.of(operands[1])
            case Opcode.SUB:
                return self.of(operands[0]) - self.of(operands[1])
            case Opcode.NEG:
                return Polynomial.of(0) - self.of(operands[0])
            case Opcode.MUL:
                result = self.of(operands[0]) * self.of(operands[1])
                return result if all(len(factors(m)) <= 8 for m in result.terms) else None
            case Opcode.CAST if operands[0].dtype is DType.I32 and op.result.dtype is DType.I64:
                # A lone atom cannot have wrapped.
                source = self.of(operands[0])
                return source if any(source == Polynomial.of(atom) for atom in source.atoms) else None
            case Opcode.BROADCAST | Opcode.EXPAND_DIMS | Opcode.TRANSPOSE:
                if operands[0].type.is_pointer and self.base(operands[0]).shape:
                    return None
                return through_reshaping(op, self.of(operands[0]))
        return None

    def _follow_steps(self, loop: Op) -> None:
        """A pointer that each iteration advances by the same amount is linear in the loop's index."""
        index = Polynomial.of(Unknown(loop_body(loop).args[0])) - self.of(loop.operands[0])
        for init, carried, following in zip(
            loop.operands[2:], loop_carried(loop), loop_body(loop).yields, strict=True
        ):
            step = following.made_by(Opcode.ADDPTR)
            if step is None or step.operands[0] is not carried:
                continue
            amount = step.operands[1]
            if spread := amount.made_by(Opcode.BROADCAST):
                amount = spread.operands[0]
            if not amount.shape and (amount.constant is not None or not self.is_inside(amount, loop)):
                size = self.of(amount) if amount.constant is None else Polynomial.of(int(amount.constant))
                self._polynomials[carried] = self.of(init) + index * size
                self._bases[carried] = self.base(init)

    def limits(self, mask: Value | None) -> list[Limit]:
        """The comparisons `index < scalar` that a mask is a conjunction of, among other things."""
        found: list[Limit] = []
        pending: list[tuple[Value, tuple[Op, ...]]] = [(mask, ())] if mask else []
        while pending and len(found) < 8:
            value, reshapes = pending.pop()
            if op := value.made_by(Opcode.AND):
                pending += [(operand, reshapes) for operand in reversed(op.operands)]
            elif op := value.made_by(Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.TRANSPOSE):
                pending.append((op.operands[0], (op, *reshapes)))
            elif (op := value.made_by(Opcode.LT, Opcode.GT)) and op.operands[0].dtype is DType.I32:
                small, large = op.operands if op.code is Opcode.LT else op.operands[::-1]
                index, bound = self.of(small), self.of(large)
                for reshape in reshapes:
                    index = through_reshaping(reshape, index)
                if not varies_by_lane(bound):
                    found.append(Limit(index, bound, small))
        return found

    def bounds(self, value: Value) -> Bounds | None:
        """Of an integer, in every lane, program and iteration."""
        if value not in self._bounds:
            if self._depth >= _MAX_BOUND_DEPTH or not value.type.is_int:
                return None
            self._depth += 1
            self._bounds[value] = self._bounds_without_wrap(value)
            self._depth -= 1
        return self._bounds[value]

    def _bounds_without_wrap(self, value: Value) -> Bounds | None:
        if (known := self.host(value)) is not None:
            return Bounds(known, known)
        if (constant := value.constant) is not None:
            # No expression can go past i64, so the largest u64 are out of reach.
            return Bounds(int(constant), int(constant)) if constant <= DType.I64.max else None
        polynomial = self.of(value)
        if polynomial == Polynomial.of(Unknown(value, lanes_of(value))):
            return self._unknown_bounds(value)
        exact = self.range_of(polynomial)
        return exact and exact._replace(given=exact.within(value.dtype))

    def range_of(self, polynomial: Polynomial) -> Bounds | None:
        """Of the exact polynomial. It is given that atoms which multiply one another are not negative."""
        lows, highs, given = [], [], []
        for monomial, factor in polynomial.terms.items():
            ranges = [found for atom in factors(monomial) if (found := self._atom_bounds(atom))]
            if len(ranges) < len(factors(monomial)):
                return None
            conditions = [found.given for found in ranges]
            if len(ranges) > 1 and any(found.low != found.high for found in ranges):
                conditions += [expr.at_most(0, found.low) for found in ranges]
            given += sorted(conditions, key=repr)
            ends = [product(factor, (found[end] for found in ranges)) for end in (0, 1)]
            lows.append(ends[factor < 0])
            highs.append(ends[factor > 0])
        result = Bounds(expr.add(*lows), expr.add(*highs), expr.all_of(*given))
        return result if len(repr(result)) < 100 * _MAX_EXPRESSION else None

    def _atom_bounds(self, atom: Atom) -> Bounds | None:
        match atom:
            case Host(value):
                return Bounds(value, value)
            case ProgramId(axis):
                return Bounds(0, expr.sub(self.grid[axis], 1))
            case Lane(_, size):
                return Bounds(0, size - 1)
        return self.bounds(atom.value)

    def _unknown_bounds(self, value: Value) -> Bounds | None:
        loop = self.owner.get(value)
        if loop is not None and loop.code is Opcode.FOR and value is loop_body(loop).args[0]:
            start, end = map(self.bounds, loop.operands[:2])
            if start is None or end is None:
                return None
            last = expr.apply("max", start.low, expr.sub(end.high, 1))
            return Bounds(start.low, last, expr.all_of(start.given, end.given))
        if value.made_by(Opcode.CAST):
            source = self.bounds(self.sources(value)[0])
            return source and source._replace(given=source.within(value.dtype))
        op = value.made_by(Opcode.DIV, Opcode.CDIV, Opcode.REM, Opcode.MIN, Opcode.MAX, Opcode.SELECT)
        if op is None:
            return None
        a, b = map(self.bounds, op.operands[-2:])
        if a is None or b is None:
            return None
        given = expr.all_of(a.given, b.given)
        if op.code in (Opcode.MIN, Opcode.MAX, Opcode.SELECT):
            lower, upper = ("min", "max") if op.code is Opcode.SELECT else (str(op.code),) * 2
            return Bounds(expr.apply(lower, a.low, b.low), expr.apply(upper, a.high, b.high), given)
        given = expr.all_of(given, expr.at_most(1, b.low))
        low, high = expr.apply("min", a.low, 0), expr.apply("max", a.high, 0)
        if op.code is Opcode.REM:
            return Bounds(low, expr.apply("min", high, expr.sub(b.high, 1)), given)
        return Bounds(low, expr.apply(_HOST_OPERATORS[op.code], high, b.low), given)


def lanes_of(value: Value) -> tuple[Lane, ...]:
    return tuple(Lane(axis, size) for axis, size in enumerate(value.shape) if size > 1)


def varies_by_lane(polynomial: Polynomial) -> bool:
    return any(
        isinstance(atom, Lane) or (isinstance(atom, Unknown) and atom.lanes) for atom in polynomial.atoms
    )


def through_reshaping(op: Op, polynomial: Polynomial) -> Polynomial:
    """The polynomial of a BROADCAST, EXPAND_DIMS or TRANSPOSE, from its operand's."""
    if op.code is Opcode.BROADCAST:
        return polynomial
    new_axis: Callable[[int], int] = (
        op.attrs["order"].index
        if op.code is Opcode.TRANSPOSE
        else lambda axis: axis + (axis >= op.attrs["axis"])
    )

    def moved(lane: Lane) -> Lane:
        return Lane(new_axis(lane.axis), lane.size)

    def rename(atom: Atom) -> Atom:
        if isinstance(atom, Unknown):
            return Unknown(atom.value, tuple(map(moved, atom.lanes)))
        return moved(atom) if isinstance(atom, Lane) else atom

    return polynomial.renamed(rename)
