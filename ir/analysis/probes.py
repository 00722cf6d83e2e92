"""Path conditions: whether an op runs in a given launch, as far as the host can tell."""

from __future__ import annotations

from collections.abc import Sequence

from .. import expr
from ..expr import Expr
from ..nodes import Block, Op, Value
from ..opcodes import Opcode
from . import host
from .indices import Indices
from .structure import conjuncts

Path = tuple[Expr | None, ...]
"""The condition for entering each region around an op, outermost first. None stands for an unknown condition."""

_KEEP_FIRST_LANE = (Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.TRANSPOSE, Opcode.RESHAPE)


class Probe:
    """Executes one program symbolically, following the first iteration of each loop and the first lane of each tensor.

    With no `program`, it follows only values that are the same in every program and iteration. The function must
    still have the caller's parameters. A pointer's value is its offset in elements from the parameter that it comes
    from.
    """

    def __init__(self, indices: Indices, program: Sequence[Expr] | None = None) -> None:
        self._grid, self._program = indices.grid, program
        params = indices.function.params
        self.values: dict[Value, Expr] = {p: 0 for p in params if p.type.is_pointer}
        self.values |= host.of_params(indices.function, {})
        self.paths: dict[Op, Path] = {}
        self._follow(indices.function.body, ())

    def reaches(self, op: Op) -> Expr | None:
        conditions = [condition for condition in self.paths[op] if condition is not None]
        return expr.all_of(*conditions) if len(conditions) == len(self.paths[op]) else None

    def _follow(self, block: Block, path: Path) -> None:
        for op in block.ops:
            self.paths[op] = path
            if op.code is Opcode.IF:
                self._follow_branches(op, path)
            elif op.code is Opcode.FOR:
                self._follow_for(op, path)
            elif op.code is Opcode.WHILE:
                self._follow_while(op, path)
            elif len(op.results) == 1 and not op.regions:
                self._set(op.result, self._value_of(op))

    def _set(self, value: Value, known: Expr | None) -> None:
        if known is not None:
            self.values[value] = known

    def _apply(self, head: str, *operands: Value) -> Expr | None:
        if not all(operand in self.values for operand in operands):
            return None
        return host.if_small(expr.apply(head, *(self.values[operand] for operand in operands)))

    def _value_of(self, op: Op) -> Expr | None:
        if op.code is Opcode.PROGRAM_ID:
            return None if self._program is None else self._program[op.attrs["axis"]]
        if op.code is Opcode.ARANGE:
            return int(op.attrs["start"])
        if op.code in _KEEP_FIRST_LANE:
            return self.values.get(op.operands[0])
        if op.code is Opcode.ADDPTR:
            return self._apply("+", *op.operands)
        return host.of_op(op, self.values, self._grid)

    def _follow_branches(self, op: Op, path: Path) -> None:
        (condition,), (then, otherwise) = op.operands, op.regions
        self._follow(then, (*path, self.values.get(condition)))
        self._follow(otherwise, (*path, self._apply("not", condition)))
        # Follow the branch's results, which are how an early return affects the code after it.
        for result, a, b in zip(op.results, then.yields, otherwise.yields, strict=True):
            self._set(result, self._apply("if", condition, a, b))

    def _enter(self, region: Block, firsts: Sequence[Value]) -> None:
        for arg, first in zip(region.args, firsts, strict=True):
            self._set(arg, self.values.get(first))

    def _follow_for(self, op: Op, path: Path) -> None:
        start, end, *inits = op.operands
        if self._program is not None:
            self._enter(op.regions[0], [start, *inits])
        self._follow(op.regions[0], (*path, self._apply("<", start, end)))

    def _follow_while(self, op: Op, path: Path) -> None:
        test, body = op.regions
        self._enter(test, op.operands)
        self._follow(test, path)
        is_entered = self.values.get(test.yields[0])
        if self._program is not None:
            self._enter(body, op.operands)
        else:
            # The values of the first test do not hold in later iterations.
            for inner in test.walk():
                self.paths[inner] = (*path, None)
                for result in inner.results:
                    self.values.pop(result, None)
            for arg in test.args:
                self.values.pop(arg, None)
        self._follow(body, (*path, is_entered))


def never_runs(indices: Indices, uniform: Probe, op: Op) -> list[Expr]:
    """Conditions that each prove that no program runs the op. `uniform` is a probe that was given no `program`."""
    found = [expr.negation(entered) for entered in uniform.paths[op] if entered is not None]
    inner = op
    for outer in indices.ancestors(op):
        if outer.code is Opcode.FOR:
            found.append(_always_at_most(indices, outer.operands[1], outer.operands[0]))
        elif outer.code is Opcode.IF and indices.block[inner] is outer.regions[0]:
            found += [_is_always(indices, part, False) for part in conjuncts(outer.operands[0])]
        elif outer.code is Opcode.IF:
            found.append(_is_always(indices, outer.operands[0], True))
        inner = outer
    return found


def _is_always(indices: Indices, condition: Value, truth: bool) -> Expr:
    test = condition.made_by(Opcode.LT, Opcode.LE, Opcode.GT, Opcode.GE)
    if test is None:
        return 0
    a, b = test.operands if (test.code in (Opcode.LT, Opcode.LE)) == truth else test.operands[::-1]
    return _always_at_most(indices, a, b, is_strict=(test.code in (Opcode.LT, Opcode.GT)) == truth)


def _always_at_most(indices: Indices, a: Value, b: Value, *, is_strict: bool = False) -> Expr:
    small, large = indices.bounds(a), indices.bounds(b)
    if small is None or large is None:
        return 0
    return expr.all_of(
        small.given, large.given, expr.apply("<" if is_strict else "<=", small.high, large.low)
    )
