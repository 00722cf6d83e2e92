"""Kernels of freely nested loops and branches, whose results depend on the order of all that they do."""

from typing import NamedTuple

from tests.fuzz import expressions as e
from tests.fuzz.arithmetic import converted, mixed
from tests.fuzz.machine import INTEGERS
from tests.fuzz.statements import For, If, Jump, Loop, While, walk

SLOTS = 4
COUNTS = 8


class Scope(NamedTuple):
    loops: tuple = ()
    indices: tuple = ()
    positive: tuple = ()
    """Values known to be above zero here, and only here."""
    locals: tuple = ()


def write_nest(k):
    NestWriter(k).write(k.rng.choice([2, 2, 2, 2, 3, 3, 3, 4]))
    k.features |= shapes_of(k.body)


class NestWriter:
    def __init__(self, k):
        self.k, self.rng = k, k.rng
        self.width = width = self.rng.choice([4, 8, 16, 16, 64, 256])
        self.dtype = dtype = self.rng.choice([*INTEGERS, "i32", "f32", "f32", "f64"])
        programs = self.rng.randint(1, 4)
        k.grid = (programs, 1, 1)
        self.x = k.array("x", dtype, length := self.rng.randint(2 * width, 5 * width))
        self.counts = k.array("counts", "i32", COUNTS, [0, 1, 2, 3, 4])
        self.own = k.array("own", dtype, programs * SLOTS * width)
        self.hashes = k.array("hashes", "i64", programs * 2)
        self.total = k.array("total", self.rng.choice(["i32", "u32", "i64"]), 2)
        self.length = k.scalar("length", length)
        self.sizes = [k.scalar(name, self.rng.choice([-1, 0, 1, 2, 2, 3, 3, 3, 4, 4])) for name in "mn"]

        self.pid, self.lanes = k.let("pid", e.program_id()), k.let("lanes", e.arange(width))
        self.base = k.let("base", self.pid * (SLOTS * width))
        self.acc = k.let("acc", e.full((width,), 1, dtype), mutable=True)
        kinds = ("i32", self.rng.choice(INTEGERS))
        self.state = [k.let("h", e.literal(k.number(kind), kind), mutable=True) for kind in kinds]
        self.matrices = [self.matrix("a", 7), self.matrix("b", 2 * programs)] if k.chance(0.35) else []

    def matrix(self, name, rows):
        k, width = self.k, self.width
        rows -= k.chance(0.3)
        layout = self.rng.choice(["aligned"] * 3 + ["ragged", "odd pitch", "strided", "column-major"])
        columns = 2 * max(width, 16) - (0 if layout == "aligned" else self.rng.randint(1, 5))
        padded = 2 * max(width, 16) + 16
        pitch, step = {"odd pitch": (padded + 1, 1), "strided": (2 * padded, 2), "column-major": (1, 16)}.get(
            layout, (padded, 1)
        )
        view = k.array(name, self.dtype, (rows - 1) * pitch + (columns - 1) * step + 1)
        sizes = {"rows": rows, "columns": columns, "pitch": pitch, "step": step}
        values = [
            k.scalar(f"{name}_{size}", value) if k.chance(0.7) else value for size, value in sizes.items()
        ]
        k.features.add(f"descriptor: {layout}")
        return k.let("desc", e.descriptor(view, values[:2], values[2:], (2, width)))

    def write(self, depth):
        k = self.k
        self.is_plain = k.chance(0.25)
        self.block(Scope(), depth)
        k.do(e.store(self.own, self.lanes + self.base, self.acc))
        for slot, value in enumerate(self.state):
            k.do(e.store(self.hashes, e.arange(1) + (self.pid * 2 + slot), e.cast(value, "i64")))

    def block(self, scope, depth):
        """Statements that hold loops nested `depth` deep."""
        k = self.k
        if depth == 0:
            self.simple_statements(scope, self.rng.randint(1, 3))
            return
        is_perfect = self.is_plain and k.chance(0.7)
        scope = self.simple_statements(scope, 0 if is_perfect else self.rng.randint(0, 2))
        if not self.is_plain and k.chance(0.25):
            with k.if_(self.condition(scope)) as branch:
                self.loop(scope, depth)
            if k.chance(0.5):
                with k.inside(branch, 1):
                    self.block(scope, self.rng.randrange(2))
        else:
            self.loop(scope, depth)
        if not is_perfect:
            scope = self.simple_statements(scope, self.rng.randint(0, 1))
            if k.chance(0.22):
                self.loop(scope, self.rng.randint(1, min(depth, 2)))

    def bound(self, scope):
        k, kinds = self.k, ["size", "size", "constant"]
        if not self.is_plain:
            kinds += ["load", "program", "state"] + ["outer"] * 3 * bool(scope.indices)
        match self.rng.choice(kinds):
            case "size":
                return self.rng.choice(self.sizes)
            case "constant":
                return e.literal(self.rng.choice([0, 1, 2, 2, 3, 3]))
            case "program":
                return self.pid + self.rng.randint(0, 1)
            case "state":
                return k.let("bound", self.state[0] & 3)
            case "load":
                k.features.add("inner bound from a load" if scope.loops else "outer bound from a load")
                return k.let("bound", e.load_one(self.counts, self.index(scope) & (COUNTS - 1)))
        k.features.add("inner bound from an outer index")
        outer = self.rng.choice(scope.indices)
        return self.rng.choice([outer, outer + 1, e.literal(3) - outer])

    def loop(self, scope, depth):
        k, rng = self.k, self.rng
        start = rng.choice([0, 0, 0, 0, 1, -1]) if k.chance(0.88) else self.bound(scope)
        end, label = self.bound(scope), "'" + k.fresh("l")
        positive = scope.positive
        kind = (
            "for" if self.is_plain and k.chance(0.7) else rng.choice(["for", "for", "while", "while", "loop"])
        )
        step, steps_last = rng.choice([1, 1, 1, 2]), False
        if kind == "for":
            adapters = rng.choice([()] * 6 + [("rev",), ("rev",), (2,), ("rev", 2), (2, "rev")])
            loop = k.add(For(k.fresh("i"), e.literal(start), end, k.chance(0.15), adapters))
            index = e.variable(loop.index, "i32")
            if start in (0, 1) and not loop.inclusive:
                positive += (end, index) if start else (end,)
        else:
            index = k.let("i", start, mutable=True)
            steps_last = k.chance(0.7)
            loop = k.add(
                While(e.binary(rng.choice(["<", "<", "<="]), index, end)) if kind == "while" else Loop()
            )
        with k.inside(loop):
            if kind == "loop":
                with k.if_(index >= end):
                    k.add(Jump("break"))
            if kind != "for" and not steps_last:
                k.assign(index, step, "+")
            # A `continue` would skip a step that comes last.
            loops = (*scope.loops, (loop, label, not steps_last))
            self.block(Scope(loops, (*scope.indices, index), positive, scope.locals), depth - 1)
            if steps_last:
                k.assign(index, step, "+")
        if kind != "for" and k.chance(0.4):
            k.assign(self.state[0], self.state[0] * 5 + index)

    def index(self, scope):
        """A small i32."""
        terms = [*scope.indices, *scope.indices, self.pid]
        first, second = self.rng.choice(terms), self.rng.choice([*terms, *self.sizes, 1])
        return self.rng.choice([first, first + second, first * 2 + second])

    def scalars(self, scope):
        return [*scope.indices, *scope.indices, *scope.locals, *self.state, self.pid]

    def condition(self, scope):
        k, rng = self.k, self.rng
        value = rng.choice([self.index(scope), self.index(scope), self.state[0] & 3])
        simple = rng.choice([e.equal(value % 2, 0), value > rng.randint(0, 3), e.binary("!=", value, 1)])
        if k.chance(0.2):
            k.features.add("guarded division")
            divisor = self.index(scope)
            if k.chance(0.5):
                return e.both(e.binary("!=", divisor, 0), e.literal(7) / divisor > 2)
            return e.either(e.equal(divisor, 0), e.equal(e.literal(7) % divisor, 1))
        return simple

    def simple_statements(self, scope, count):
        k = self.k
        choices = [
            self.hash,
            self.hash,
            self.accumulate,
            self.accumulate,
            self.store,
            self.reread,
            self.count,
        ]
        choices += [self.guarded] * 2 * bool(scope.positive)
        choices += [self.load_block, self.store_block] * 2 * bool(self.matrices)
        if not self.is_plain:
            choices += [self.branch] + [self.jump] * 3 * bool(scope.loops)
        for _ in range(count):
            if k.chance(0.2):
                local = k.let("t", mixed(k, self.index(scope), self.scalars(scope), 1))
                scope = scope._replace(locals=(*scope.locals, local))
            self.rng.choice(choices)(scope)
        return scope

    def absorb(self, value):
        """Folds the value into the state, so that order and repetition both show."""
        target = self.acc if value.shape else self.rng.choice(self.state)
        value = converted(value, target.dtype)
        if target.dtype in INTEGERS and self.k.chance(0.75):
            self.k.assign(target, target * 3 + value)
        else:
            self.k.assign(target, target + value if self.k.chance(0.6) else value - target)

    def hash(self, scope):
        if self.k.chance(0.2):
            self.absorb(e.cast(e.reduce(self.rng.choice(["sum", "max"]), self.acc), "i32"))
        else:
            self.absorb(mixed(self.k, e.cast(self.index(scope), self.state[1].dtype), self.scalars(scope)))

    def accumulate(self, scope):
        k = self.k
        offsets = k.let("offsets", self.lanes + self.index(scope) * self.rng.choice([1, self.width]))
        mask = (offsets >= 0) & (offsets < self.length)
        loaded = k.let("v", e.load(self.x, offsets, mask, self.rng.choice([None, 0, 2])))
        self.absorb(mixed(k, loaded, [self.lanes, *self.scalars(scope)], self.rng.randint(0, 2)))

    def own_lanes(self, scope):
        last = self.width - 1
        order = self.rng.choice([self.lanes, self.lanes ^ last, (self.lanes + 1) & last])
        return order + (self.base + (self.index(scope) & (SLOTS - 1)) * self.width)

    def store(self, scope):
        mask = self.rng.choice([None, self.lanes < self.index(scope) + 2, e.equal(self.lanes % 3, 0)])
        value = self.acc + converted(self.rng.choice(self.scalars(scope)), self.dtype)
        self.k.do(e.store(self.own, self.own_lanes(scope), value, mask))

    def reread(self, scope):
        self.k.features.add("a store read on other lanes")
        self.store(scope)
        loaded = e.load(self.own, self.own_lanes(scope))
        self.absorb(loaded if self.dtype in INTEGERS else e.binary("min", e.binary("max", loaded, -9), 9))

    def count(self, scope):
        value = e.cast(self.rng.choice(self.scalars(scope)), self.total.dtype)
        self.k.do(e.atomic("add", self.total, e.arange(1) + (self.index(scope) & 1), value))

    def guarded(self, scope):
        known = self.rng.choice(scope.positive)
        if self.k.chance(0.5) and str(known) != "0i32":  # Even where it never runs, that does not compile.
            self.k.features.add("guarded division")
            self.absorb(
                e.binary(self.rng.choice("/%"), self.rng.choice([self.state[0], self.pid + 9]), known)
            )
        else:
            self.k.features.add("guarded load")
            self.absorb(e.load_one(self.counts, known - 1))

    def column(self, scope):
        return self.index(scope) * self.rng.choice([16, 16, self.width, 3]) - self.rng.choice([0, 0, 0, 16])

    def load_block(self, scope):
        source, row = self.rng.choice(
            [(self.matrices[0], self.index(scope)), (self.matrices[1], self.pid * 2)]
        )
        self.absorb(e.reduce("max", e.load_block(source, row, self.column(scope))))

    def store_block(self, scope):
        tile = e.expand(self.acc, 0) + e.expand(e.cast(e.arange(2), self.dtype), 1)
        self.k.do(e.store_block(self.matrices[1], self.pid * 2, self.column(scope), tile))

    def branch(self, scope):
        value = self.index(scope)
        guards = self.k.chance(0.4)
        with self.k.if_(value > 0 if guards else self.condition(scope)) as branch:
            self.simple_statements(scope._replace(positive=(value,)) if guards else scope, 1)
        if self.k.chance(0.5):
            with self.k.inside(branch, 1):
                self.simple_statements(scope, 1)

    def jump(self, scope):
        k = self.k
        loop, label, may_continue = self.rng.choice(scope.loops)
        keyword = self.rng.choice(["break"] * 3 + ["continue"] * 4 * may_continue + ["return"])
        if keyword != "return" and (loop is not scope.loops[-1][0] or k.chance(0.2)):
            loop.label = label
        with k.if_(self.condition(scope)):
            if keyword == "return" or k.chance(0.4):
                self.store(scope)
            k.add(Jump(keyword, "" if keyword == "return" else loop.label))


def shapes_of(body):
    """The shapes of nest that occur in the body."""
    found = set()
    for statement, block, ancestors in walk(body):
        loops = [outer for outer in ancestors if isinstance(outer, Loop)]
        if isinstance(statement, Jump) and len(loops) > 1:
            found.add(f"{'labelled ' * bool(statement.label)}{statement.keyword} in a nest")
        if isinstance(statement, Loop) and loops:
            shapes = {
                "nest": True,
                "perfect nest": loops[-1].blocks[0] == [statement],
                "imperfect nest": len(loops[-1].blocks[0]) > 1,
                "sibling inner loops": sum(isinstance(sibling, Loop) for sibling in block) > 1,
                "three or more levels": len(loops) > 1,
                "loop kinds mixed": any(type(outer) is not type(statement) for outer in loops),
                "inner loop under an if": isinstance(ancestors[-1], If),
                "reversed range in a nest": "rev" in getattr(statement, "adapters", ()),
            }
            found |= {name for name, occurs in shapes.items() if occurs}
    return found
