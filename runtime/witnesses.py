"""Runs the reference for `verify=True`. That of a derived kernel has several steps, and scratch memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from ..executor.batch import Meaning
from ..executor.buffers import Buffer
from ..executor.rounding import tolerance_of
from ..executor.witness import Witness
from ..ir import expr
from ..ir.dtypes import DTYPES
from ..ir.nodes import Function
from ..ir.opcodes import Opcode
from ..ir.plans import Plan, Step, Variant

_Witness = TypeVar("_Witness", bound=Witness)


def as_steps(definition: Function | Variant) -> Variant:
    if isinstance(definition, Variant):
        return definition
    step = Step("", (), tuple(map(expr.grid, range(3))), 0, 0)
    return Variant(Plan((), (step,)), (), (definition,))


class Witnesses(Generic[_Witness]):
    """A reference run for each step. Their lists are joined, so a buffer has an item for each step that takes it."""

    def __init__(
        self, kind: type[_Witness], steps: Variant, arguments: Mapping[str, Any], leaves: expr.Leaves
    ) -> None:
        plan, self._functions = steps.plan, steps.functions
        values = {**arguments, **{name: expr.evaluate(value, leaves) for name, _, value in plan.computed}}
        self._scratch = []
        for name, dtype, elements in plan.scratch:
            count = expr.evaluate(elements, leaves)
            self._scratch.append(block := np.zeros(count, f"u{DTYPES[dtype].bytes}"))
            values[name] = Buffer(name, block.ctypes.data, DTYPES[dtype], 0, count)
        self.steps: list[_Witness] = []
        for step, function in zip(plan.steps, self._functions, strict=True):
            x, y, z = (expr.evaluate(size, leaves) for size in step.grid)
            self.steps.append(kind(function, (x, y, z), [values[param.name] for param in function.params]))
        self.buffers = [each for step in self.steps for each in step.buffers]
        self.arrays = [each for step in self.steps for each in step.memory.arrays]
        self.written = [each for step in self.steps for each in step.written]
        self.writers = [each for step in self.steps for each in step.writers]

    def run(self, changed: Sequence[Mapping[Opcode, Meaning]] = (), limit: float = math.inf) -> None:
        """Runs each step with its own replaced op implementations, and for at most `limit` ops."""
        for step, meanings in zip(self.steps, changed or [{}] * len(self.steps), strict=True):
            step.run(meanings, limit)

    @property
    def most_ops(self) -> int:
        return max(step.steps for step in self.steps)

    def tolerance(self, number: int) -> float:
        """The tolerance for one buffer. With several steps, the errors of any of them may have reached it."""
        dtype = self.buffers[number].dtype
        if len(self.steps) == 1:
            return tolerance_of(self._functions[0], dtype, self.writers[number])
        pairs = zip(self._functions, self.steps, strict=True)
        return max(tolerance_of(function, dtype, set().union(*step.writers)) for function, step in pairs)
