"""Kernels that keep their tiles: random branches, loops, scans, shape ops and accesses."""

from contextlib import contextmanager
from typing import NamedTuple

from tests.fuzz.gradients.kernel import HAZARDS

_TRIPS = 4
"""Each program has that many tiles of a tensor."""
_SCANS = {
    "sum": "T::cumsum({0}, {axis}, {reverse})",
    "product": "T::cumprod(T::sin({0}) + 0.5, {axis}, {reverse})",
    "maximum": "T::associative_scan({0}, {axis}, |a, b| if a > b {{ a }} else {{ b }}, {reverse})",
    "log-sum-exp": "T::associative_scan(T::sin({0}), {axis}, |a, b| (a.exp() + b.exp()).ln(), {reverse})",
    "recurrence": "T::associative_scan((T::tanh({0}), {1}), {axis}, |(a, b), (c, d)| (a * c, b * c + d), {reverse}).1",
    "captured gain": "T::associative_scan(T::sin({0}), {axis}, |a, b| a + b + a * b * {gain}, {reverse})",
    "segments": "T::associative_scan(({0}, {1} > 0.3), {axis}, "
    "|(a, f), (b, g)| (if g {{ b }} else {{ a + b }}, f | g)).0",
}
_FOLDS = {
    "product": "T::reduce::<D, D>(T::sin({0}) + 0.5, {axis}, |a, b| a * b, true)",
    "complex product": "T::reduce((T::sin({0}), T::cos({1})), {axis}, "
    "|(a, b), (c, d)| (a * c - b * d, a * d + b * c), true).1",
    "with indices": "T::max_with_indices({0}, {axis}, true, true).0",
    "at the index of": "T::gather({1}, T::argmin({0}, {axis}, true, true), {axis})",
}
_UPDATES = [
    "{h} + {v}", "{h} - {v} * 0.5", "T::tanh({h} * {v} + {v})", "T::maximum({h}, {v})", "T::minimum({v}, {h})", "{v}",
    "{h} * T::cos({v})", "{h} * 0.5 + {v}", "T::where_({v} > 0.3, {h}, {v} + {h})", "T::sin({h}) + {v}",
]  # fmt: skip


class Value(NamedTuple):
    name: str
    shape: tuple

    def __str__(self):
        return self.name


class Program:
    def __init__(self, k):
        self.k, self.rows, self.columns = k, k.choice([2, 3, 4]), k.choice([4, 6, 8])
        self.whole = self.rows, self.columns
        self.shapes = [(), (1, self.columns), (self.rows, 1), self.whole, self.whole]
        self.count, self.n = k.size(1, 2, 3), k.size(self.columns, self.columns - 1)
        self.sizes = self.count, _TRIPS, self.rows, self.n
        (self.program,) = k.programs(self.count.value)
        k.line(f"if {self.program} >= {self.count} {{ return; }}")
        self.i = k.let(f"T::arange(0, {self.rows})[(.., None)]", "i")
        self.j = k.let(f"T::arange(0, {self.columns})[(None, ..)]", "j")
        self.live = f"{self.j} < {self.n}"
        self.sources = [k.input(*self.sizes) for _ in range(k.randint(1, 2))]
        self.results = [k.output(*self.sizes)]
        self.values, self.integers, self.variables, self.loops = [], [self.program], [], 0

    def let(self, text, shape):
        self.values.append(value := Value(self.k.let(text), shape))
        return value

    def any(self, shape=None):
        """A recent value, most often. It is summed or stretched to the shape."""
        value = self.k.choice(self.values[-3:] if self.k.chance(0.7) else self.values + self.variables)
        if shape is None or value.shape == shape:
            return value
        if not shape:
            return self.let(f"T::sum({value}) * 0.25", ())
        text = value.name
        for axis in range(2) if value.shape else ():
            if shape[axis] < value.shape[axis]:
                text = f"T::sum({text}, Some({axis}), true) * 0.5"
        return self.let(f"T::broadcast_to({text}, &{list(shape)})", shape)

    def slot(self):
        return f"({self.k.choice(self.integers[-2:])} + {self.k.randint(0, 3)}) % {_TRIPS}"

    def tile(self, tensor, program=None):
        return tensor.at(program or self.program, self.slot(), self.i, self.j)

    def descriptor(self, tensor):
        strides = ", ".join(tensor.strides[2:])
        corner = tensor.at(self.program, self.slot(), 0, 0)
        return self.k.let(
            f"T::make_tensor_descriptor({corner}, &[{self.rows}, {self.n}], &[{strides}], &{list(self.whole)})",
            "d",
        )

    def condition(self):
        k = self.k
        if k.chance(0.5):
            return f"T::sin({self.any(())} * 3.0) > {k.choice(['0.3', '-0.4'])}"
        return f"{k.choice(self.integers)} % {k.randint(2, 3)} {k.choice(['==', '!='])} 1"

    def load(self):
        k, x = self.k, self.k.choice(self.sources)
        kinds = ["own", "own", "shared", "scalar", "row", "descriptor", "poisoned", "filled", "chosen"]
        kind = k.pick("load", kinds if self.values else kinds[:3])
        if kind == "scalar":
            self.let(f"T::load({x.at(0, self.slot(), 1, 1)})", ())
        elif kind == "row":
            self.let(k.load(x.at(self.program, 1, 0, self.j), self.live), (1, self.columns))
        elif kind == "descriptor":
            corner = f"{k.randint(-1, 1)}, {k.randint(0, 1)}"
            self.let(f"T::load_tensor_descriptor({self.descriptor(x)}, &[{corner}])", self.whole)
        elif kind == "poisoned":
            mixed = k.mix(k.load(self.tile(x), self.live, fill=k.choice(HAZARDS)), self.any().name)
            self.let(f"T::where_({self.live}, {mixed}, 0.5)", self.whole)
        elif kind == "chosen":
            choice = f"if {self.condition()} {{ {self.tile(x)} }} else {{ {self.tile(self.sources[0])} }}"
            self.let(k.load(k.let(choice, "from"), self.live), self.whole)
        else:
            fill = self.any().name if kind == "filled" else None
            self.let(
                k.load(self.tile(x, "0" if kind == "shared" else None), self.live, fill=fill), self.whole
            )

    def arithmetic(self):
        a, b = self.any(), self.any()
        shape = tuple(map(max, a.shape, b.shape)) or a.shape or b.shape
        self.let(self.k.mix(a.name, b.name), shape)

    def reduction(self):
        k, axis, pair = self.k, self.k.randint(0, 1), (self.any(self.whole), self.any(self.whole))
        if k.chance(0.4):
            text = _FOLDS[k.pick("fold", list(_FOLDS))].format(*pair, axis=axis)
        else:
            text = f"T::{k.choice(['sum', 'max', 'min'])}({pair[0]} * 0.5, Some({axis}), true)"
        self.let(text, (self.rows, 1) if axis else (1, self.columns))

    def scan(self):
        k, pair, gain = self.k, (self.any(self.whole), self.any(self.whole)), self.any(())
        gain, reverse = k.let(f"T::sin({gain}) * 0.25"), k.choice(["true", "false"])
        text = _SCANS[k.pick("scan", list(_SCANS))].format(
            *pair, axis=k.randint(0, 1), reverse=reverse, gain=gain
        )
        self.let(f"T::atan({text})", self.whole)

    def rearrangement(self):
        k, (a, b), (rows, columns) = self.k, (self.any(self.whole), self.any(self.whole)), self.whole
        cut, whole = k.randint(1, columns - 1), f"&{list(self.whole)}"
        forms = {
            "transpose": f"T::reshape(T::trans({a}), {whole})",
            "concat": f"T::concat(&[{a}[(.., {cut}..)], {b}[(.., ..{cut})]], 1)",
            "split": f"T::interleave(T::split(T::reshape({a}, &[{rows}, {columns // 2}, 2])).1, "
            f"{b}[(.., ..{columns // 2})])",
            "join": f"T::sum(T::sin(T::join({a}, {b})), Some(2))",
            "gather": f"T::gather({a}, ({self.i} * {self.j} + {k.choice(self.integers)}) % {columns}, 1)",
            "gather rows": f"T::gather({a}, ({self.i} + {self.j} * {self.j}) / 2 % {rows}, 0)",
            "flip": f"T::flip({a}, Some({k.randint(0, 1)}))",
            "sort": f"T::sort({a}, Some(1))",
            "softmax": f"T::softmax({a}, Some({k.randint(0, 1)}))",
            "dot": f"T::tanh(T::dot::<D, D>(T::dot::<D, D>({a}, T::trans({b})) * 0.125, {a}, Some({b})))",
        }
        self.let(forms[k.pick("rearrangement", list(forms))], self.whole)

    def store(self):
        k, value = self.k, self.any(self.whole)
        if k.chance(0.2):
            self.results.append(k.output(*self.sizes))
        y, kind = (
            k.choice(self.results),
            k.pick("store", ["whole"] * 3 + ["part", "added", "descriptor", "shared"]),
        )
        if kind == "descriptor":
            k.line(f"T::store_tensor_descriptor({self.descriptor(y)}, &[{k.randint(0, 1)}, 0], {value});")
        elif kind == "shared":
            k.store(k.output(3).at(f"({self.i} + {self.j}) % 3"), value, adds=True)
        else:
            part = kind == "part" and k.choice([f"({self.i} + {self.j}) % 3 != 0", f"{self.any()} > 0.3"])
            k.store(self.tile(y), value, self.live, part, adds=kind == "added")

    def assignment(self):
        k = self.k
        if self.variables:
            h = k.choice(self.variables[-3:])
            twins = [each for each in self.variables if each.shape == h.shape and each != h]
            if twins and k.chance(0.2, "variables that change places"):
                k.line(f"({h}, {twins[-1]}) = ({twins[-1]}, {h});")
            else:
                k.line(f"{h} = {k.choice(_UPDATES).format(h=h, v=self.any(h.shape))};")

    @contextmanager
    def scope(self, head):
        saved = self.values[:], self.integers[:], self.variables[:]
        with self.k.block(head):
            yield
        self.values, self.integers, self.variables = saved

    @contextmanager
    def carrying(self):
        """New variables, whose last values count."""
        k, own = self.k, []
        for _ in range(k.randint(1, 2)):
            shape = k.choice(self.shapes)
            own.append(
                Value(k.let(k.zeros(*shape) if k.chance(0.3) else self.any(shape), "h", mutable=True), shape)
            )
        self.variables += own
        yield
        for each in own:
            self.let(each.name, each.shape)
        self.arithmetic()

    def branch(self, budget):
        k = self.k
        with self.carrying():
            with self.scope(f"if {self.condition()}"):
                self.statements(budget // 2)
                self.assignment()
                if k.chance(0.3):
                    self.store()
                    k.line(k.pick("jump", ["return;", *["break;", "continue;"] * 2 * bool(self.loops)]))
            if k.chance(0.6):
                with self.scope("else"):
                    self.statements(budget // 2)
                    self.assignment()

    def loop(self, budget):
        k = self.k
        kind = k.pick(
            "loop",
            ["for", "for", "reversed", "uneven", "while", "until the data says"]
            + ["long"] * (not self.loops),
        )
        trips = k.size(70) if kind == "long" else k.size(0, 1, 2, 3, 3, 5)
        with self.carrying():
            t, wander = k.let("0", "t", mutable=True), k.let("1", "c", mutable=True)
            flag, x = k.let("false", "flag", mutable=True), k.choice(self.sources)
            pointers = k.let(x.at(self.program, 0, self.i, self.j), "from", mutable=True)
            first, index = k.let(pointers, "first"), k.fresh("t")
            head = {
                "for": f"for {index} in 0..{trips}",
                "reversed": f"for {index} in (1..{trips} * 2).step_by(2).rev()",
                "uneven": f"for {index} in {k.choice(self.integers)} % 3..{trips}",
                "until the data says": f"while {t} < {trips} && T::sum({self.variables[-1]} + {k.zeros(1)}) < 1.3",
                "long": f"while {t} * {t} < {trips} * {trips}",
            }.get(kind, f"while {t} < {trips}")
            self.loops += 1
            with self.scope(head):
                k.line(f"{t} += 1;")
                self.integers.append(index if head.startswith("for") else t)
                self._carry_others(t, wander, flag, pointers, first, x.strides[1])
                self.load()
                self.statements(0 if kind == "long" else budget // 2)
                for _ in range(k.randint(1, 2)):
                    self.assignment()
                    if k.chance(0.15, "a break"):
                        k.line(f"if {self.condition()} {{ break; }}")
                for each in self.variables if kind == "long" else ():
                    k.line(f"{each} = T::sin({each}) * 0.25;")
            self.loops -= 1

    def _carry_others(self, t, wander, flag, pointers, first, stride):
        k = self.k
        kind = k.pick(
            "a loop carries", ["floats", "floats", "an integer", "a flag", "stepped pointers", "pointers"]
        )
        if kind == "an integer":
            k.line(f"{wander} = ({wander} * 3 + {t}) % 7;")
            self.integers.append(wander)
        elif kind == "a flag":
            self.let(f"T::where_({flag}, {self.any(self.whole)}, T::sin({self.any()}))", self.whole)
            k.line(f"{flag} = {flag} != ({self.condition()});")
        elif kind != "floats":
            self.let(k.load(pointers, self.live, f"{t} <= {_TRIPS}"), self.whole)
            following = (
                f"{pointers} + {stride}"
                if kind == "stepped pointers"
                else f"{first} + {t} * {t} % 3 * {stride}"
            )
            k.line(f"{pointers} = {following};")

    def statements(self, budget):
        simple = [self.load, self.arithmetic, self.arithmetic, self.reduction, self.scan, self.rearrangement]
        for _ in range(self.k.randint(budget > 0, min(budget, 3))):
            if budget > 1 and self.k.chance(0.45):
                self.k.choice([self.branch, self.loop, self.loop])(budget)
            else:
                self.k.choice([*simple, self.store, self.assignment])()

    def finish(self):
        self.arithmetic()
        self.k.store(self.tile(self.results[0]), self.any(self.whole), self.live)


def control(k):
    program = Program(k)
    program.load()
    k.choice([program.branch, program.loop, program.loop])(k.choice([2, 2, 4]))
    program.statements(k.randint(0, 2))
    program.finish()


def lanes(k):
    program = Program(k)
    program.load()
    program.load()
    for _ in range(k.randint(1, 3)):
        k.choice([program.reduction, program.scan, program.rearrangement, program.rearrangement])()
        program.statements(k.randint(0, 1))
    program.finish()


def memory(k):
    """Buffers that are both read and written. What is overwritten later is used only linearly, as it is lost."""
    program = Program(k)
    kind = k.pick("rewritten", ["scratch", "an output", "an input", "in place", "in place"])
    buffer = k.tensor("z", program.sizes)
    k.inputs += [buffer.name] * (kind in ("an input", "in place"))
    k.outputs += [buffer.name] * (kind in ("an output", "in place"))
    total = k.let(k.zeros(*program.whole), "total", mutable=True)

    def read():
        i, j = k.choice(
            [(program.i, program.j), (f"{program.rows - 1} - {program.i}", program.j)] * 2 + [(0, program.j)]
        )
        return k.load(buffer.at(program.program, program.slot(), i, j), program.live)

    def step():
        if k.chance(0.5):
            k.line(f"{total} = {total} * 0.5 + {read()};")
        earlier = (
            f"{read()} * {k.choice(['0.75', f'({program.j} as D - 1.5) * 0.25'])} + " if k.chance(0.7) else ""
        )
        value = earlier + k.choice([program.any(program.whole).name] * 3 + ["0.5", total])
        part = k.chance(0.3) and f"{program.j} % 2 == 0"
        k.store(program.tile(buffer), value, program.live, part, adds=k.chance(0.2))

    program.load()
    program.arithmetic()
    step()
    for _ in range(k.randint(0, 2)):
        t = k.fresh("t")
        head = k.choice([f"for {t} in 0..{k.size(1, 2, 5)}", f"if {program.condition()}"])
        with program.scope(head):
            program.integers += [t] * head.startswith("for")
            program.load()
            step()
    last = k.mix(k.let(f"{read()} + {k.zeros(*program.whole)}"), program.any().name)
    k.store(program.tile(program.results[0]), f"{last} + {total}", program.live)
