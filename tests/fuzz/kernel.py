"""A generated kernel with its launch, and the calls that write one."""

import itertools
from contextlib import contextmanager, suppress

from tests.fuzz.expressions import literal, through_closure, variable, within
from tests.fuzz.machine import INTEGERS, Machine, Pool, View, fit, limits
from tests.fuzz.passing import Passing
from tests.fuzz.statements import For, If, Jumped, Simple, While, block_lines, run_block

CANARIES = 32
CELL = """struct Cell<V> { value: V }
impl<V> Cell<V> {
    fn new(value: V) -> Self { Self { value } }
    fn swap(&mut self, value: V) -> V { let old = self.value; self.value = value; old }
}"""


class Kernel:
    def __init__(self, rng, is_extended=False):
        self.rng, self.is_extended = rng, is_extended
        """Whether it may use the forms that only teenyc has, such as slices."""
        self.grid, self.num_warps, self.num_stages = (1, 1, 1), None, None
        self.max_registers = None
        self.compares_bits = False
        """Whether the sign of a zero counts."""
        self.passing_seed, self.has_lists = None, True
        self.views, self.scalars, self.body = [], {}, []
        self.features, self.twists = set(), 0
        self._block, self._numbers = self.body, itertools.count()

    @property
    def pools(self):
        return list(dict.fromkeys(view.pool for view in self.views))

    @property
    def passing(self):
        """Worked out afresh, since a spoilt or changed launch has other views and scalars."""
        return Passing(self.views, self.scalars, self.passing_seed, self.has_lists)

    def extends(self, probability):
        """A chance that only an extended kernel takes. The others draw no number, so they stay as they are."""
        return self.is_extended and self.chance(probability)

    def side(self, size):
        """A tile's side: the power of two, or perhaps another size that is padded to it."""
        if not size or size < 4 or not self.extends(0.4):
            return size
        self.features.add("size: no power of two")
        return self.rng.choice(
            [size * 3 // 4, max(3, size * 5 // 8), self.rng.randrange(size // 2 + 1, size)]
        )

    def source(self):
        passing = self.passing
        header = f"pub fn generated<T: Triton>({', '.join(passing.parameters)}) {{"
        given = [
            f"{name} = {value}"
            for name in ("num_warps", "num_stages", "max_registers")
            if (value := getattr(self, name))
        ]
        bindings = [f"    {line}" for line in passing.lines]
        launch = [f"#[launch({', '.join(given)})]"] * bool(given)
        items = [CELL] * ("methods" in self.features)
        return "\n".join([*items, "#[kernel]", *launch, header, *bindings, *block_lines(self.body), "}\n"])

    def launch_comment(self):
        views = [
            f"// {view.name} = pool {self.pools.index(view.pool)}[{view.start}..{view.start + view.size}]\n"
            for view in self.views
        ]
        return f"// grid {self.grid}, {self.scalars}\n// arguments {self.passing.values}\n" + "".join(views)

    def evaluate(self):
        """The machine after the launch. Raises Invalid."""
        machine = Machine(self.pools, self.grid)
        for machine.program, ids in enumerate(itertools.product(*map(range, self.grid[::-1]))):
            machine.ids, machine.variables, machine.depth = ids[::-1], dict(self.scalars), 0
            with suppress(Jumped):
                run_block(self.body, machine)
        return machine

    def chance(self, probability):
        return self.rng.random() < probability

    def number(self, dtype):
        if dtype in INTEGERS and self.chance(0.3):
            low, high = limits(dtype)
            return self.rng.choice([low, high, self.rng.randint(low, high), self.rng.randint(low, high)])
        return fit(self.rng.randint(-4, 6), dtype)

    def array(self, name, dtype, size, values=None):
        """A pointer argument in a pool of its own, which is most often aligned."""
        size, start = max(size, 1), CANARIES + self.chance(0.12)
        numbers = [self.number(dtype) for _ in range(61)] if values is None else values
        inside = self.rng.choices(numbers, k=size)
        self.views.append(View(name, Pool(dtype, [77] * start + inside + [77] * CANARIES), start, size))
        return self.views[-1]

    def overlapping(self, name, other, size, shift):
        """A pointer argument that starts `shift` elements into another."""
        view = View(name, other.pool, other.start + shift, max(size, 1))
        view.pool.initial += [77] * (view.start + view.size + CANARIES - len(view.pool.initial))
        self.features.add("overlapping buffers" if shift else "in place")
        self.views.append(view)
        return view

    def scalar(self, name, value):
        self.scalars[name] = value
        return variable(name, "i32")

    def fresh(self, stem):
        return f"{stem}{next(self._numbers)}"

    def add(self, statement):
        self._block.append(statement)
        return statement

    def let(self, stem, value, mutable=False):
        name, value = self.fresh(stem), literal(value)
        if value.operands and value.operands[0].dtype and self.extends(0.1):
            self.features.add("closures")
            value = through_closure(value)
        prefix = f"let {'mut ' * mutable}{name} = "
        if mutable and self.extends(0.3):
            self.features.add("methods")
            name, value = f"{name}.value", within("Cell::new({})", value)
        self.add(Simple(prefix, name, value))
        return variable(name, value.dtype, value.shape)

    def assign(self, target, value, symbol=""):
        """`target = value`, or `target += value` for the symbol "+"."""
        value = literal(value, target.dtype)
        if symbol:
            total = target + value if symbol == "+" else target - value
            total.form = "{1}"
            value = total
        assert (value.dtype, value.shape) == (target.dtype, target.shape)
        prefix = f"{target} {symbol}= "
        if str(target).endswith(".value") and not symbol:
            prefix, value = str(target).removesuffix("value"), within("swap({})", value)
        self.add(Simple(prefix, str(target), value))

    def do(self, effect):
        self.add(Simple("let _ = " if effect.form.startswith("T::atomic") else "", "_", effect))

    @contextmanager
    def inside(self, statement, block=0):
        outer, self._block = self._block, statement.blocks[block]
        yield statement
        self._block = outer

    def if_(self, condition):
        return self.inside(self.add(If(condition)))

    def while_(self, condition):
        return self.inside(self.add(While(condition)))

    @contextmanager
    def for_(self, start, end, adapters=()):
        with self.inside(
            self.add(For(self.fresh("i"), literal(start), literal(end), adapters=adapters))
        ) as loop:
            yield variable(loop.index, "i32")
