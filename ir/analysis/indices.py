"""Index analysis: writes integers and pointers as polynomials in parameters, program ids, loop indices and lanes.

For example, `x + pid * 128 + arange(0, 128)` has the base `x` and the offset `128 * pid + lane`. A polynomial equals
its value modulo 2 to the power of the dtype's width. It is exact only where `bounds` proves that nothing wraps.
`host.py` has the rule for the host expressions within a polynomial.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from .. import expr
from ..dtypes import DType
from ..expr import Expr
from ..nodes import Function, Op, Value, loop_body, loop_carried
from ..opcodes import Opcode
from ..scalars import wrap
from . import host
from .host import USER_GRID
from .polynomial import Atom, Host, Lane, Polynomial, ProgramId, Unknown, factors, is_manageable, product
from .structure import Structure

__all__ = ["USER_GRID", "Bounds", "Indices", "Limit", "lanes_of", "varies_by_lane"]

_MAX_TERMS = 32
_MAX_DEGREE = 8
_MAX_BOUND_DEPTH = 12
_MAX_LIMITS = 8
_UNSIGNED = (DType.U32, DType.U64)
"""Scalars of these types have bounds, as do values computed from them, but a polynomial treats them as unknowns."""


class Bounds(NamedTuple):
    """An inclusive range, valid in every launch that satisfies the condition `given`."""

    low: Expr
    high: Expr
    given: Expr = 1

    def within(self, dtype: DType) -> Expr:
        high = min(dtype.max, DType.I64.max)
        return expr.all_of(self.given, expr.at_most(dtype.min, self.low), expr.at_most(self.high, high))


class Limit(NamedTuple):
    """A mask is false unless `position < bound`, both wrapped to i32. `position` is the polynomial of `value`."""

    position: Polynomial
    bound: Polynomial
    value: Value

    @property
    def ceiling(self) -> Expr | None:
        """The bound as the kernel compares it, if the host can work it out."""
        exact = self.bound.on_host()
        return None if exact is None else expr.apply("i32", exact)


class Indices(Structure):
    def __init__(
        self, function: Function, grid: Sequence[Expr] = USER_GRID, computed: Mapping[str, Expr] | None = None
    ) -> None:
        super().__init__(function)
        self.grid = grid
        self._host = {
            p: known for p, known in host.of_params(function, computed or {}).items() if _is_plain(p)
        }
        self._polynomials: dict[Value, Polynomial] = {}
        self._bases: dict[Value, Value] = {}
        self._bounds: dict[Value, Bounds | None] = {}
        self._depth = 0
        # Visit the ops in source order, so that no later query has to recurse along a chain of them.
        for op in self.ops:
            if op.code is Opcode.FOR:
                self._follow_steps(op)
            elif len(op.results) == 1 and not op.regions:
                self._follow(op)

    def host(self, value: Value) -> Expr | None:
        """The host expression for a signed scalar or a bool, or None if the host cannot compute it."""
        return None if value.dtype in _UNSIGNED else self._host.get(value)

    def whole(self, value: Value) -> Expr | None:
        """Like `host`, but for unsigned scalars too."""
        return self._host.get(value)

    def of(self, value: Value) -> Polynomial:
        """The polynomial of an integer, or of a pointer's offset in elements from its `base`."""
        if value in self._polynomials:
            return self._polynomials[value]
        if value.type.is_pointer:
            return Polynomial.of(0)
        if (known := self.host(value)) is not None:
            return Polynomial.of(known if isinstance(known, int) else Host(known))
        return Polynomial.of(Unknown(value, lanes_of(value)))

    def is_polynomial(self, value: Value) -> bool:
        """Whether `of` analyses the op that defines the value, rather than treating the value as an atom."""
        return value in self._polynomials

    def base(self, pointer: Value) -> Value:
        """The parameter that the pointer is an offset from, or else the earlier pointer at which the analysis stops."""
        return self._bases.get(pointer, pointer)

    def _follow(self, op: Op) -> None:
        result = op.result
        if _is_plain(result) and (known := host.of_op(op, self._host, self.grid)) is not None:
            self._host[result] = known
        if not (result.type.is_pointer or (result.type.is_int and result.dtype.bits >= 32)):
            return
        if (polynomial := self._polynomial_of(op)) is not None and len(polynomial.terms) <= _MAX_TERMS:
            if result.type.is_pointer:
                self._bases[result] = self.base(op.operands[0])
            else:
                polynomial = _with_wrapped_factors(polynomial, result.dtype)
            self._polynomials[result] = polynomial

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
                if any(len(factors(monomial)) > _MAX_DEGREE for monomial in result.terms):
                    return None
                return result
            case Opcode.CAST if operands[0].dtype is DType.I32 and op.result.dtype is DType.I64:
                # A lone atom cannot have wrapped.
                source = self.of(operands[0])
                return source if any(source == Polynomial.of(atom) for atom in source.atoms) else None
            case Opcode.BROADCAST | Opcode.EXPAND_DIMS | Opcode.TRANSPOSE:
                if operands[0].type.is_pointer and self.base(operands[0]).shape:
                    return None
                source = self.of(operands[0])
                return source if op.code is Opcode.BROADCAST else with_axes(source, new_axes_of(op))
        return None

    def _follow_steps(self, loop: Op) -> None:
        """Finds pointer induction variables.

        A pointer that each iteration advances by one amount is linear in the index.
        """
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
            if (size := self._step_size(amount, loop)) is not None:
                self._polynomials[carried] = self.of(init) + index * size
                self._bases[carried] = self.base(init)

    def _step_size(self, amount: Value, loop: Op) -> Polynomial | None:
        if amount.shape:
            return None
        if amount.constant is not None:
            return Polynomial.of(int(amount.constant))
        if self.is_inside(amount, loop):
            # The step is often computed inside the loop, as in `pointers + BLOCK * stride`. Those ops are not
            # analysed yet.
            for op in (
                self.makers_of(self.upstream_within(amount, loop)) if self.can_hoist(amount, loop) else ()
            ):
                if len(op.results) == 1:
                    self._follow(op)
            if self.host(amount) is None:
                return None
        return self.of(amount)

    def limits(self, mask: Value | None) -> list[Limit]:
        """The comparisons of the form `index < scalar` among the conditions that a mask ands together."""
        return self._limits.get(mask, []) if mask else []

    @cached_property
    def _limits(self) -> dict[Value, list[Limit]]:
        """The limits of every mask. They are found in source order, since a mask often extends an earlier one."""
        found: dict[Value, list[Limit]] = {}
        for op in self.ops:
            if op.code in (Opcode.LT, Opcode.GT) and op.operands[0].dtype is DType.I32:
                small, large = op.operands if op.code is Opcode.LT else op.operands[::-1]
                if not varies_by_lane(bound := self.of(large)):
                    found[op.result] = [Limit(self.of(small), bound, small)]
            elif not (parts := [limit for operand in op.operands for limit in found.get(operand, ())]):
                continue
            elif op.code in (Opcode.AND, Opcode.BROADCAST):
                found[op.result] = list(dict.fromkeys(parts))[:_MAX_LIMITS]
            elif op.code in (Opcode.EXPAND_DIMS, Opcode.TRANSPOSE):
                axes = new_axes_of(op)
                found[op.result] = [each._replace(position=with_axes(each.position, axes)) for each in parts]
        return found

    def bounds(self, value: Value) -> Bounds | None:
        """The range of an integer over all lanes, programs and iterations, or None if it is unknown."""
        if value not in self._bounds:
            if self._depth >= _MAX_BOUND_DEPTH or not value.type.is_int:
                return None
            self._depth += 1
            found = self._bounds_without_wrap(value)
            self._bounds[value] = found if found and is_manageable(*found) else None
            self._depth -= 1
        return self._bounds[value]

    def _bounds_without_wrap(self, value: Value) -> Bounds | None:
        if (known := self._host.get(value)) is not None:
            return Bounds(known, known)
        if (constant := value.constant) is not None:
            # Host expressions are i64, so they cannot hold the largest u64 values.
            return Bounds(int(constant), int(constant)) if constant <= DType.I64.max else None
        polynomial = self.of(value)
        if polynomial == Polynomial.of(Unknown(value, lanes_of(value))):
            return self._unknown_bounds(value)
        exact = self.range_of(polynomial)
        return exact and exact._replace(given=exact.within(value.dtype))

    def range_of(self, polynomial: Polynomial) -> Bounds | None:
        """The range of the polynomial in exact arithmetic. Its `given` requires multiplied atoms not to be negative."""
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
        return result if is_manageable(*result) else None

    def _atom_bounds(self, atom: Atom) -> Bounds | None:
        match atom:
            case Host(value):
                return Bounds(value, value)
            case ProgramId(axis):
                return Bounds(0, expr.sub(self.grid[axis], 1))
            case Lane(_, size):
                return Bounds(0, size - 1)
        return self.bounds(atom.value) if isinstance(atom, Unknown) else None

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
        return Bounds(low, expr.apply(host.OPERATORS[op.code], high, b.low), given)


def _is_plain(value: Value) -> bool:
    """Whether the value is a scalar with an expression short enough for guards. The contract's `Probe` accepts more."""
    is_long = value.made_by(Opcode.NEG, Opcode.ABS, Opcode.SHL, Opcode.SHR)
    return not value.shape and value.dtype in (DType.BOOL, DType.I32, DType.I64, *_UNSIGNED) and not is_long


def _with_wrapped_factors(polynomial: Polynomial, dtype: DType) -> Polynomial:
    """Wraps the coefficients to the dtype's width. Otherwise each squaring would double their length."""
    if all(abs(factor) <= dtype.max for factor in polynomial.terms.values()):
        return polynomial
    signed = DType.integer(dtype.bits, signed=True)
    return Polynomial({monomial: wrap(factor, signed) for monomial, factor in polynomial.terms.items()})


def lanes_of(value: Value) -> tuple[Lane, ...]:
    return tuple(Lane(axis, size) for axis, size in enumerate(value.shape) if size > 1)


def varies_by_lane(polynomial: Polynomial) -> bool:
    return any(
        isinstance(atom, Lane) or (isinstance(atom, Unknown) and atom.lanes) for atom in polynomial.atoms
    )


def new_axes_of(op: Op) -> list[int]:
    """Where a BROADCAST, EXPAND_DIMS or TRANSPOSE puts each axis of its operand."""
    axes = range(op.operands[0].type.rank)
    if op.code is Opcode.TRANSPOSE:
        return [op.attrs["order"].index(axis) for axis in axes]
    return [axis + (op.code is Opcode.EXPAND_DIMS and axis >= op.attrs["axis"]) for axis in axes]


def with_axes(polynomial: Polynomial, new_axes: Sequence[int]) -> Polynomial:
    def moved(lane: Lane) -> Lane:
        return Lane(new_axes[lane.axis], lane.size)

    def rename(atom: Atom) -> Atom:
        if isinstance(atom, Unknown):
            return Unknown(atom.value, tuple(map(moved, atom.lanes)))
        return moved(atom) if isinstance(atom, Lane) else atom

    return polynomial.renamed(rename)
