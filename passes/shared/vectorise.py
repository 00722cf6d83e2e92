"""Rewrites a kernel to do the work of `count` programs at once.

A value that differs among those programs gets a leading axis. Control flow that differs becomes masks,
and so does the end of the grid, past which programs must neither touch memory nor fault.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ...ir import expr
from ...ir.analysis.structure import Structure
from ...ir.dtypes import DType
from ...ir.nodes import Block, Op, Value, loop_carried
from ...ir.opcodes import ACCESSES, CONTROL, DIVISIONS, LOOPS, MASK_SLOTS, WRITES, Combine, Opcode
from ...ir.types import I64, Shape
from .context import Draft, DraftRewriter
from .facts import Fact


def _control(op: Op) -> list[Value]:
    """What decides whether, or how often, the op's regions run."""
    return op.regions[0].yields if op.code is Opcode.WHILE else op.operands[: 1 + (op.code is Opcode.FOR)]


def varying_values(structure: Structure, axis: int) -> set[Value]:
    varying: set[Value] = set()
    found = [op.result for op in structure.having(Opcode.PROGRAM_ID) if op.attrs["axis"] == axis]

    def is_new(value: Value) -> bool:
        return value not in varying

    while found:
        reached = structure.downstream(found, is_new)
        varying |= reached
        # All that a branch or a loop gives differs too, once its control does.
        users = {op for value in reached for op in structure.users[value] if op.code in CONTROL}
        diverging = [op for op in users if reached.intersection(_control(op))]
        given = (
            v for op in diverging for v in (*op.results, *(a for region in op.regions for a in region.args))
        )
        found = list(filter(is_new, given))
    return varying


class Vectoriser(DraftRewriter):
    def __init__(self, draft: Draft, axis: int, count: int, varying: set[Value]) -> None:
        super().__init__(draft, [expr.cdiv(n, count) if a == axis else n for a, n in enumerate(draft.grid)])
        self.axis, self.count, self.varying = axis, count, varying

    def prologue(self) -> None:
        b = self.b
        self.programs = b.add(b.arange(self.count), b.mul(self.program_id(self.axis), self.count))
        self.active = b.less(self.programs, self.programs_before(self.axis))
        """The mask of the programs that run the current op.

        At least one does, unless the op is `_harmless_when_idle`.
        """

    def wide(self, old: Value) -> Value:
        """The value with the leading axis, whether or not it differs along it."""
        return self[old] if old in self.varying else self.b.broadcast(self[old], (self.count, *old.shape))

    def spread(self, each: Value, shape: Shape) -> Value:
        """Broadcasts one value for each program to a tile of `shape` for each program."""
        return self.b.broadcast(self.b.along(each, 0, 1 + len(shape)), (self.count, *shape))

    def like(self, olds: Sequence[Value], models: Sequence[Value]) -> list[Value]:
        return [
            self.wide(old) if model in self.varying else self[old]
            for old, model in zip(olds, models, strict=True)
        ]

    def choose(self, condition: Value, then: Sequence[Value], otherwise: Sequence[Value]) -> list[Value]:
        return [
            self.b.select(self.spread(condition, a.shape[1:]), a, b)
            for a, b in zip(then, otherwise, strict=True)
        ]

    @contextmanager
    def only(self, active: Value) -> Iterator[None]:
        outer, self.active = self.active, active
        yield
        self.active = outer

    def any_of(self, condition: Value) -> Value:
        return self.b.reduce(condition, Combine.OR, 0)

    def run_block(self, block: Block, args: Sequence[Value], models: Sequence[Value]) -> list[Value]:
        self.inline(block, args)
        return self.like(block.yields, models)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code in CONTROL:
            diverges = bool(self.varying.intersection(_control(op)))
            handlers = {Opcode.IF: self._if, Opcode.FOR: self._for, Opcode.WHILE: self._while}
            return handlers[op.code](op, diverges)
        if op.code is Opcode.PROGRAM_ID and op.result in self.varying:
            return [self.programs]
        if op.code not in WRITES and not self.varying.intersection(op.operands):
            return self.copy(op)
        return self._widen(op)

    def _widen(self, op: Op) -> Sequence[Value]:
        b, operands, attrs = self.b, [self.wide(operand) for operand in op.operands], dict(op.attrs)
        shape = op.results[0].shape if op.results else op.operands[0].shape
        if op.code in ACCESSES:
            slot = MASK_SLOTS[op.code]
            operands[slot] = b.all_of(operands[slot], self.spread(self.active, shape))
        elif op.code is Opcode.GATHER:
            operands[1] = b.select(self.spread(self.active, shape), operands[1], 0)
        elif op.code in DIVISIONS and op.can_fault and not self._is_positive(op.operands[1]):
            operands[1] = b.select(self.spread(self.active, shape), operands[1], 1)
        elif op.code is Opcode.BROADCAST:
            return [
                b.broadcast(operands[0], (self.count, *shape))
                if op.operands[0].shape
                else self.spread(operands[0], shape)
            ]
        elif op.code is Opcode.TRANSPOSE:
            attrs["order"] = (0, *(axis + 1 for axis in attrs["order"]))
        if "axis" in attrs:
            attrs["axis"] += 1
        result = op.results[0].type.with_shape((self.count, *shape)) if op.results else None
        return b.emit(op.code, operands, result, [self.copy_region(region) for region in op.regions], **attrs)

    def _is_positive(self, divisor: Value) -> bool:
        known = self.indices.host(divisor)
        return known is not None and self.context.assume(Fact.RANGE, expr.at_most(1, known))

    def _harmless_when_idle(self, op: Op) -> bool:
        """Whether the op may run while every program is masked off."""
        if op.code in LOOPS:
            return False
        masked = op.code in WRITES or bool(self.varying.intersection(op.operands))
        return masked or not (op.code in ACCESSES or op.can_fault)

    def _if(self, op: Op, diverges: bool) -> list[Value]:
        b = self.b
        then, otherwise = (self._branch(region, op.results) for region in op.regions)
        if not diverges:
            return b.if_(self[op.operands[0]], then, otherwise)
        condition, results = self[op.operands[0]], []
        for taken, region, branch in zip(
            (condition, b.apply(Opcode.NOT, condition)), op.regions, (then, otherwise), strict=True
        ):
            with self.only(b.all_of(self.active, taken)):
                if all(map(self._harmless_when_idle, region.walk())):
                    results.append(branch())
                else:
                    results.append(
                        b.if_(self.any_of(self.active), branch, lambda: self._placeholders(op.results))
                    )
        return self.choose(condition, *results)

    def _branch(self, region: Block, models: Sequence[Value]) -> Callable[[], list[Value]]:
        return lambda: self.run_block(region, [], models)

    def _placeholders(self, olds: Sequence[Value]) -> list[Value]:
        return [self.b.broadcast(self.placeholder(old), (self.count, *old.shape)) for old in olds]

    def _for(self, op: Op, diverges: bool) -> list[Value]:
        b, body = self.b, op.regions[0]
        inits = self.like(op.operands[2:], op.results)
        if not diverges:
            start, end = self.mapped(op.operands[:2])
            return b.for_(start, end, inits, lambda *args: self.run_block(body, args, op.results), **op.attrs)
        first, last = (self.wide(bound) for bound in op.operands[:2])
        trips = b.select(
            b.all_of(self.active, b.less(first, last)),
            b.sub(b.cast(last, DType.I64), b.cast(first, DType.I64)),
            0,
        )

        def iteration(step: Value, *carried: Value) -> list[Value]:
            with self.only(b.less(step, trips)):
                index = b.add(first, b.cast(step, first.dtype))
                return self.choose(self.active, self.run_block(body, [index, *carried], op.results), carried)

        return b.for_(b.const(0, I64), b.reduce(trips, Combine.MAX, 0), inits, iteration, **op.attrs)

    def _while(self, op: Op, diverges: bool) -> list[Value]:
        b, (test, body) = self.b, op.regions
        inits = self.like(op.operands, loop_carried(op))
        if not diverges:
            return b.while_(
                inits,
                lambda *args: self.inline(test, args)[0],
                lambda *args: self.run_block(body, args, op.results),
            )

        def still_running(carried: Sequence[Value]) -> Value:
            return b.all_of(self.active, self.inline(test, carried)[0])

        def iteration(running: Value, *carried: Value) -> list[Value]:
            with self.only(running):
                following = self.choose(running, self.run_block(body, carried, op.results), carried)
                return [still_running(following), *following]

        return b.while_([still_running(inits), *inits], lambda running, *_: self.any_of(running), iteration)[
            1:
        ]
