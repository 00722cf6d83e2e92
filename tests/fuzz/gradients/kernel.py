"""A generated forward kernel: its text, its arguments, and which of those have gradients."""

import itertools
import random
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

UNARY = [
    "T::tanh({})", "T::sin({})", "T::cos({})", "T::atan({})", "T::erf({})", "T::sigmoid({})", "T::exp(T::sin({}))",
    "T::exp2(-T::abs({}))", "T::sqrt({0} * {0} + 0.5)", "T::rsqrt({0} * {0} + 1.0)", "T::log({0} * {0} + 0.75)",
    "T::log2(T::abs({}) + 1.0)", "T::abs({})", "-{}", "{} * 0.75 + 0.25", "{0} * {0} * 0.25", "T::maximum({}, 0.125)",
    "T::clamp({}, -0.75, 0.875)", "{}.max(-0.25)", "T::atan({}).exp_m1()", "({0} * {0}).ln_1p()", "({} + 0.3).fract()",
    "T::tanh({}).powi(3)", "({} + 0.3) % 0.875", "{0} * T::floor(T::sin({0}) + 1.5)",
    "T::where_({0} > 0.25, T::sqrt({0}) * T::log({0}), {0} * 0.5)",
]  # fmt: skip
BINARY = [
    "{} + {}", "{} - {} * 0.5", "{} * {}", "{} * T::tanh({})", "{0} / ({1} * {1} + 1.0)", "T::maximum({}, {})",
    "T::minimum({}, {})", "T::fma({0}, T::cos({1}), {1})", "(T::abs({}) + 0.5).powf(T::sin({}))",
    "T::where_({0} < {1} + 0.0625, {0} * 0.5, {1})", "T::div_rn({}, T::cos({}) + 2.0)",
]  # fmt: skip
HAZARDS = ["D::NAN", "D::INFINITY", "D::NEG_INFINITY"]


class Size(NamedTuple):
    """A literal, or a parameter."""

    text: str
    value: int

    def __str__(self):
        return self.text


class Tensor(NamedTuple):
    name: str
    strides: tuple

    def at(self, *indices):
        steps = [
            f"({index})" if stride == "1" else f"({index}) * {stride}"
            for index, stride in zip(indices, self.strides, strict=True)
        ]
        return f"{self.name} + ({' + '.join(steps)})" if steps else self.name


def some(*conditions):
    parts = [f"({each})" for each in conditions if each]
    return f"Some({' & '.join(parts)})" if parts else "None"


class Kernel:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(f"gradients {seed}"), np.random.default_rng(seed)
        self.choice, self.randint = self.rng.choice, self.rng.randint
        self.arguments, self.inputs, self.outputs, self.features = {}, [], [], set()
        self.grid, self.lines = (1,), []
        self._depth, self._count = 1, itertools.count()

    def source(self):
        params = ", ".join(f"{name}: {_type_of(value)}" for name, value in self.arguments.items())
        return "\n".join(["#[kernel]", f"fn generated<T: Triton, D: Float>({params}) {{", *self.lines, "}\n"])

    def launch_comment(self):
        values = (f"{name}={v if np.isscalar(v) else [len(v)]}" for name, v in self.arguments.items())
        return f"// grid {self.grid}, {', '.join(values)}\n// inputs {self.inputs}, outputs {self.outputs}\n"

    def chance(self, probability, feature=None):
        if (happens := self.rng.random() < probability) and feature:
            self.features.add(feature)
        return happens

    def pick(self, topic, options):
        self.features.add(f"{topic}: {(chosen := self.choice(options))}")
        return chosen

    def fresh(self, stem):
        return f"{stem}{next(self._count)}"

    def line(self, text):
        self.lines.append("    " * self._depth + text)

    def let(self, text, stem="v", mutable=False):
        self.line(f"let {'mut ' * mutable}{(name := self.fresh(stem))} = {text};")
        return name

    @contextmanager
    def block(self, head, end="}"):
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line(end)

    def argument(self, stem, value):
        self.arguments[name := self.fresh(stem)] = value
        return name

    def size(self, *values):
        value = self.choice(values)
        return Size(str(value) if self.chance(0.2) else self.argument("n", value), value)

    def indices(self, count, below):
        return self.argument("picks", self.numbers.integers(0, below, count).astype(np.int32))

    def input(self, *sizes, layout=None):
        """Now and then it is a constant, which has no gradient."""
        tensor = self.tensor("x", sizes, layout)
        self.inputs += [tensor.name] if not self.inputs or self.chance(0.9) else []
        return tensor

    def output(self, *sizes, layout=None):
        self.outputs.append((tensor := self.tensor("y", sizes, layout)).name)
        return tensor

    def tensor(self, stem, sizes, layout=None):
        """It is a flat array, with NaN in the gaps of an input. Its numbers are exact in f32 too."""
        sizes = [Size(str(each), each) if isinstance(each, int) else each for each in sizes]
        layout = layout or self.pick("layout", ["dense"] * 5 + ["permuted", "strided", "with gaps"])
        order, strides, step = list(reversed(range(len(sizes)))), {}, Size("1", 1)
        if layout != "dense" and self.chance(0.9 if layout == "permuted" else 0.3):
            self.rng.shuffle(order)
        for axis in order:
            if layout in ("strided", "with gaps"):
                value = step.value + (self.randint(0, 2) if layout == "with gaps" else 0)
                step = Size(self.argument("stride", value), value)
            strides[axis], size = step, sizes[axis]
            step = Size(size.text if step.text == "1" else f"({size} * {step})", step.value * size.value)
        offsets = np.zeros(1, int)
        for axis, size in enumerate(sizes):
            offsets = np.add.outer(offsets, np.arange(size.value) * strides[axis].value).ravel()
        array = np.full(offsets.max() + 1, np.nan if stem == "x" else 0.0)
        array[offsets] = self.numbers.standard_normal(len(offsets)).astype(np.float32)
        return Tensor(self.argument(stem, array), tuple(strides[axis].text for axis in range(len(sizes))))

    def load(self, pointers, *conditions, fill=None):
        return self.let(f"T::load({pointers}, {some(*conditions)}{f', Some({fill})' if fill else ''})")

    def picked(self, matrix, rows, columns, i):
        """An element of each row. Now and then the picks reach into the next row, or some are ignored."""
        inside, spills = f"{i} < {rows}", matrix.strides == (columns.text, "1") and self.chance(0.3)
        picks = self.indices(rows.value, columns.value)
        self.arguments[picks][: (rows.value - 1) * spills : 2] += columns.value
        pick = self.load(f"{picks} + {i}", inside)
        pointers = f"{matrix.at(i, 0)} + {pick}" if matrix.strides[1] == "1" else matrix.at(i, pick)
        return self.load(pointers, inside, self.chance(0.3) and f"{pick} != 1")

    def store(self, pointers, value, *conditions, adds=False):
        self.line(f"T::{'atomic_add' if adds else 'store'}({pointers}, {value}, {some(*conditions)});")

    def hazard(self):
        """A fill for lanes that nothing may depend on."""
        return self.choice(HAZARDS) if self.chance(0.3, "NaN or infinity in masked lanes") else None

    def mix(self, *values, plain=0.25):
        """A function of all the values, which is smooth almost everywhere and grows slowly."""
        values, is_plain = list(values), self.chance(plain)
        self.rng.shuffle(values)
        total = values[0]
        for value in values[1:] + [self.choice(values)] * (not is_plain and self.chance(0.25)):
            if not is_plain and self.chance(0.3):
                value = self.let(self.choice(UNARY).format(value))
            total = self.let(self.choice(BINARY[:3] if is_plain else BINARY).format(total, value))
        return total if is_plain or self.chance(0.3) else self.let(self.choice(UNARY).format(total))

    def programs(self, *counts):
        """The usual grid, or one that does a part of the work. Each axis must be masked, as it may be too long."""
        kind = self.pick("grid", ["exact"] * 6 + ["partial", "oversized"])
        self.grid, axis = list(counts), self.rng.randrange(len(counts))
        self.grid[axis] = max(1, counts[axis] + {"exact": 0, "partial": -1, "oversized": 2}[kind])
        self.grid = tuple(self.grid)
        return [self.let(f"T::program_id(Axis::{axis})", "p") for axis in "XYZ"[: len(counts)]]

    def zeros(self, *shape, value="0.0"):
        return f"T::full::<D>(&{list(shape)}, {value})"


def _type_of(value):
    if isinstance(value, np.ndarray):
        return "T::Pointer<i32>" if value.dtype == np.int32 else "T::Pointer<D>"
    return "i32" if isinstance(value, int) else "D"


def cdiv(size, block):
    return -(-size.value // block)
