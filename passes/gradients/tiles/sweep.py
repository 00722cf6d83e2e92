"""The reverse sweep: replays a block, and then goes through its ops from the last to the first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ....ir.nodes import Block, Op, Value
from ....ir.opcodes import LOOPS, Opcode
from ...formulas.building import StepBuilder
from ..activity import Activity
from ..rules import DERIVATIVES, Adjoint, Row, through_elementwise, wide
from ..totals import Seed, Total
from .adjoints import Adjoints, Given, OnTiles, Passed, or_zeros
from .loops import Loops
from .memory import Memory
from .replay import Replay
from .tapes import Tapes
from .tensors import TENSOR_RULES, summed_to


class Sweep:
    def __init__(
        self,
        step: StepBuilder,
        activity: Activity,
        seeds: Mapping[Value, Seed],
        totals: Mapping[Value, Total],
    ) -> None:
        self.b, self.activity = step.b, activity
        self.forward = Replay(step.b, activity)
        self.memory = Memory(step, self.forward, seeds, totals)
        self._loops = Loops(self, self.memory, Tapes(step))

    def through(self, block: Block, args: Sequence[Value], seeds: Passed) -> Adjoints:
        self.forward.inline(block, args)
        adjoints = Adjoints(self.b, self.activity.active)
        adjoints.add(seeds)
        for op in reversed(block.ops):
            given = [adjoints.pop(result, None) for result in op.results]
            if any(given) or any(map(self.memory.has_seed, op.walk())):
                self.b.span = op.span
                is_loop = op.code in LOOPS
                adjoints.add(
                    self._loops.through(op, given, adjoints) if is_loop else self._through_op(op, given)
                )
        return adjoints

    def captured(self, op: Op) -> list[Value]:
        used = [
            *(value for inner in op.walk() if inner is not op for value in inner.operands),
            *(value for inner in op.walk() for region in inner.regions for value in region.yields),
        ]
        active, structure = self.activity.active, self.activity.structure
        return [
            value
            for value in dict.fromkeys(used)
            if value in active and value.type.is_number and not structure.is_inside(value, op)
        ]

    def _through_op(self, op: Op, given: Given) -> Passed:
        row = DERIVATIVES[op.code]
        if row is Row.TENSOR:
            return TENSOR_RULES[op.code](self, op, given)
        if row is Row.MEMORY:
            return self.memory.through(op, given)
        if row is Row.CONTROL:
            return (
                self._through_branches(op, given)
                if op.code is Opcode.IF
                else self._through_own_rule(op, given)
            )
        if not any(given):  # A compare-and-swap, on a buffer that no gradient reaches.
            return []
        (adjoint,), replayed = filter(None, given), self.forward.__getitem__
        passed = through_elementwise(OnTiles(self.b), op.code, adjoint, op.result, op.operands, replayed)
        return zip(op.operands, passed, strict=True)

    def _through_branches(self, op: Op, given: Given) -> Passed:
        b, blocks, sides = self.b, [Block(), Block()], []
        for block, region in zip(blocks, op.regions, strict=True):
            with b.inside(block):
                sides.append(self.through(region, [], zip(region.yields, given, strict=True)))
        passed: list[tuple[Value, Adjoint | None]] = []
        chosen = []
        for value in self.captured(op):
            ours, theirs = (side.get(value) for side in sides)
            if ours == theirs:  # As for a total that both branches only add to.
                passed.append((value, ours))
            else:
                chosen.append(value)
        for block, side in zip(blocks, sides, strict=True):
            with b.inside(block):
                block.yields = [or_zeros(b, side.get(value), value) for value in chosen]
        results = b.emit(Opcode.IF, [self.forward[op.operands[0]]], regions=blocks)
        return passed + [
            (value, Adjoint(result, True)) for value, result in zip(chosen, results, strict=True)
        ]

    def _through_own_rule(self, op: Op, given: Given) -> Passed:
        """Runs the function that `#[derivative]` names. It works in the types of the helper that it is for."""
        b, pairs = self.b, zip(given, op.results, strict=True)
        gradients = [b.cast(or_zeros(b, adjoint, result), result.dtype) for adjoint, result in pairs]
        found = self.forward.inline(op.regions[0], gradients)
        is_idle = all(each is None or each.may_be_idle for each in given)
        for argument, gradient in zip(op.operands[len(op.results) :], found, strict=True):
            gradient = b.cast(gradient, wide(argument.dtype))
            if is_idle and all(each.shape == gradient.shape for each in gradients):
                is_zero = b.all_of(*(b.apply(Opcode.EQ, each, 0) for each in gradients))
                gradient = b.select(b.all_of(is_zero, b.apply(Opcode.NE, gradient, gradient)), 0, gradient)
            yield argument, Adjoint(summed_to(b, gradient, argument.shape), True)
