"""A kernel on tiles, and the machine that runs all of its programs in step."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tests.fuzz import statements
from tests.fuzz.kernel import CANARIES, Kernel
from tests.fuzz.machine import Invalid, Pool, View
from tests.fuzz.statements import run_block
from tests.fuzz.tiles.numbers import FLOATS, storage
from tests.fuzz.tiles.values import Tile, literal, variable

_MOST_STATEMENTS = 600


class Machine:
    def __init__(self, pools, programs):
        self.programs, self.variables, self.statements = programs, {}, 0
        self.memory = {pool: pool.initial.copy() for pool in pools}
        self.active = np.ones(programs, bool)

    def tick(self):
        self.statements += 1
        if self.statements > _MOST_STATEMENTS:
            raise Invalid("it runs too long")

    def runs(self, program):
        return self.active[program]

    def active_lanes(self, rank):
        return self.active.reshape(-1, *(1,) * rank)

    def run_where(self, condition, block):
        """Whether any program ran the block."""
        outer, self.active = self.active, self.active & condition
        if has_run := self.active.any():
            run_block(block, self)
        self.active = outer
        return has_run


@dataclass(eq=False)
class Line:
    text: str
    run: Callable
    blocks = ()

    def lines(self):
        return [self.text]


class If(statements.If):
    def run(self, machine):
        condition = self.condition.evaluate(machine)
        machine.run_where(condition, self.blocks[0])
        machine.run_where(~condition, self.blocks[1])


class While(statements.While):
    def run(self, machine):
        running = self.condition.evaluate(machine)
        while machine.run_where(running, self.blocks[0]):
            machine.tick()
            running = running & self.condition.evaluate(machine)


class For(statements.For):
    """From zero, with at most one adapter."""

    def run(self, machine):
        end, (adapter,) = self.end.evaluate(machine), self.adapters or (1,)
        for index in range(0, end.max(), 1 if adapter == "rev" else adapter):
            machine.variables[self.index] = end - 1 - index if adapter == "rev" else index
            machine.run_where(index < end, self.blocks[0])


class TileKernel(Kernel):
    """`dtype` is the type that the kernel is mostly about."""

    def __init__(self, rng, dtype, is_extended=False):
        super().__init__(rng, is_extended)
        self.dtype, self.helpers = dtype, []
        self.numpy = np.random.default_rng(rng.getrandbits(64))
        self._hoisted, self._busyness = 0, rng.choice([0.15, 1, 1.3])
        self.pid = self.hoist(
            "pid", Tile("T::program_id(Axis::X)", "i32", (), lambda m: np.arange(m.programs))
        )

    @property
    def programs(self):
        return self.grid[0]

    def source(self):
        return "".join(self.helpers) + super().source()

    def evaluate(self):
        machine = Machine(self.pools, self.programs)
        machine.variables.update(self.scalars)
        with np.errstate(all="ignore"):
            run_block(self.body, machine)
        return machine

    def complicates(self, probability):
        """A chance that is small throughout some kernels, since many of Triton's rewrites take only plain code."""
        return self.chance(probability * self._busyness)

    def pick(self, weights):
        """One of a dictionary's keys."""
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def buffer(self, stem, dtype, values):
        start = CANARIES + self.chance(0.08)
        initial = np.full(start + len(values) + CANARIES, 77).astype(storage(dtype))
        initial[start:-CANARIES] = values
        self.views.append(View(self.fresh(stem), Pool(dtype, initial), start, len(values)))
        self.features.add(f"dtype: {dtype}")
        return self.views[-1]

    def argument(self, stem, value):
        """An integer that is not known while compiling."""
        name = self.fresh(stem)
        self.scalars[name] = value
        return variable(name, "i32")

    def function(self, combiner, dtype):
        name = self.fresh("combine")
        body = combiner.body.replace("ZERO", "0.0" if dtype in FLOATS else "0")
        self.helpers.append(f"fn {name}(a: {dtype}, b: {dtype}) -> {dtype} {{\n    {body}\n}}\n\n")
        return name

    def let(self, stem, value, mutable=False):
        name, value = self.fresh(stem), literal(value)

        def run(machine):
            machine.variables[name] = value.evaluate(machine)

        self.add(Line(f"let {'mut ' * mutable}{name} = {value};", run))
        return variable(name, value.dtype, value.shape)

    def hoist(self, stem, value, mutable=False):
        """A `let` at the top of the kernel, before any loop."""
        result = self.let(stem, value, mutable)
        self.body.insert(self._hoisted, self._block.pop())
        self._hoisted += 1
        return result

    def assign(self, target, value):
        value = literal(value, target.dtype)
        assert (value.dtype, value.shape) == (target.dtype, target.shape)

        def run(machine):
            new, old = value.evaluate(machine), target.evaluate(machine)
            machine.variables[target.text] = np.where(machine.active_lanes(target.rank), new, old)

        self.add(Line(f"{target} = {value};", run))

    def if_(self, condition):
        return self.inside(self.add(If(condition)))

    def while_(self, condition):
        return self.inside(self.add(While(condition)))

    @contextmanager
    def for_(self, end, adapters=()):
        with self.inside(self.add(For(self.fresh("i"), literal(0), literal(end), adapters=adapters))) as loop:
            yield variable(loop.index, "i32")
