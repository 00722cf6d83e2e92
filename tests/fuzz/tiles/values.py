"""Expressions on tiles: the text of each, and its value in NumPy. Axis 0 of a value is the program."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.edges import FP8
from tests.fuzz.machine import INTEGERS, Invalid, fit, limits
from tests.fuzz.tiles.numbers import FLOATS, exact, fused, rounded, storage

_BINARY = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "%": np.fmod},
    **{"&": np.bitwise_and, "|": np.bitwise_or, "^": np.bitwise_xor},
    **{"maximum": np.maximum, "minimum": np.minimum},
}
COMPARISONS = {
    **{"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal},
    **{"==": np.equal, "!=": np.not_equal},
}


def _operator(symbol):
    return lambda a, b: binary(symbol, a, b)


@dataclass(eq=False)
class Tile:
    text: str
    dtype: str
    shape: tuple
    compute: Callable

    __add__, __sub__, __mul__, __mod__, __and__, __or__, __lt__, __gt__ = map(_operator, "+-*%&|<>")

    def __str__(self):
        return self.text

    @property
    def rank(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    def evaluate(self, machine, shape=None):
        """Its value in every program, stretched to `shape` if that is given."""
        shape = self.shape if shape is None else shape
        value = np.asarray(self.compute(machine), storage(self.dtype))
        if value.shape == (machine.programs, *shape):
            return value
        value = value.reshape(-1, *(1,) * (len(shape) - self.rank), *self.shape)
        return np.broadcast_to(value, (machine.programs, *shape))


def apply(text, dtype, shape, function, *operands):
    return Tile(text, dtype, tuple(shape), lambda machine: function(*(x.evaluate(machine) for x in operands)))


def elementwise(text, dtype, function, *operands):
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    return Tile(text, dtype, shape, lambda machine: function(*(x.evaluate(machine, shape) for x in operands)))


def variable(name, dtype, shape=()):
    return Tile(name, dtype, shape, lambda machine: machine.variables[name])


def literal(value, dtype="i32"):
    if isinstance(value, Tile):
        return value
    if dtype == "bool":
        text = flag(value)
    elif dtype in FLOATS and not math.isfinite(value):
        text = f"{dtype}::{'NAN' if math.isnan(value) else 'NEG_' * (value < 0) + 'INFINITY'}"
    elif dtype in FLOATS:
        text = f"({float(value)!r} as {dtype})"
    else:
        value = fit(int(value), dtype)
        text = str(value) if dtype == "i32" and value >= 0 else f"({value}{dtype})"
    return Tile(text, dtype, (), lambda _: value)


def flag(value):
    return "true" if value else "false"


def full(shape, value, dtype):
    value = literal(value, dtype)
    if not shape:
        return value
    text = f"T::full::<{dtype}>(&{list(shape)}, {value})"
    return Tile(text, dtype, tuple(shape), lambda machine: value.evaluate(machine, shape))


def arange(size):
    return Tile(f"T::arange(0, {size})", "i32", (size,), lambda _: np.arange(size))


def binary(symbol, a, b, finish=exact):
    """`finish` is `rounded` where a float need not be exact."""
    b = literal(b, a.dtype)
    assert a.dtype == b.dtype
    text = f"T::{symbol}({a}, {b})" if symbol.isalpha() else f"({a} {symbol} {b})"
    if symbol in COMPARISONS:
        return elementwise(text, "bool", COMPARISONS[symbol], a, b)

    def compute(x, y):
        if finish is rounded and symbol.isalpha() and ((x == 0) & (y == 0)).any():
            raise Invalid("either zero may be chosen")
        return finish(_BINARY[symbol](x, y), a.dtype)

    return elementwise(text, a.dtype, compute, a, b)


def negated(x):
    return elementwise(f"(-{x})", x.dtype, np.negative, x)


def made_finite(x):
    """NaN becomes 3, and each infinity 2 with its sign."""
    bounded = f"T::where_({x}.is_infinite(), {x}.clamp(-2.0, 2.0), {x})"
    text = f"T::where_({x}.is_nan(), {literal(3, x.dtype)}, {bounded})"
    return elementwise(text, x.dtype, lambda value: np.nan_to_num(value, nan=3, posinf=2, neginf=-2), x)


def fma(a, b, c, as_method):
    text = f"{a}.mul_add({b}, {c})" if as_method else f"T::fma({a}, {b}, {c})"
    return elementwise(text, a.dtype, lambda *values: fused(*values, a.dtype), a, b, c)


def where(condition, a, b):
    b = literal(b, a.dtype)
    return elementwise(f"T::where_({condition}, {a}, {b})", a.dtype, np.where, condition, a, b)


def cast(x, dtype, finish=exact):
    def convert(value):
        if dtype in FLOATS:
            return finish(value.astype(np.float64), dtype)
        if dtype in INTEGERS and x.dtype in FLOATS:
            return np.clip(value, *map(float, limits(dtype))).astype(storage(dtype))
        return value.astype(storage(dtype))

    return x if x.dtype == dtype else elementwise(f"T::cast::<{x.dtype}, {dtype}>({x})", dtype, convert, x)


def to_fp8(x, name):
    limit = float(ml_dtypes.finfo(FP8[name]).max)

    def convert(value):
        return np.clip(value.astype(np.float64), -limit, limit).astype(np.float32).astype(FP8[name])

    return elementwise(f"T::cast::<{x.dtype}, {name}>({x})", name, convert, x)


def reshape(x, shape):
    return apply(f"T::reshape({x}, &{list(shape)})", x.dtype, shape, lambda v: v.reshape(-1, *shape), x)


def permute(x, order):
    text = f"T::trans({x})" if list(order) == [1, 0] else f"T::permute({x}, &{list(order)})"
    shape, axes = [x.shape[axis] for axis in order], [0, *(axis + 1 for axis in order)]
    return apply(text, x.dtype, shape, lambda v: v.transpose(axes), x)


def transpose(x):
    return permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def expand(x, axis):
    shape = (*x.shape[:axis], 1, *x.shape[axis:])
    return apply(f"T::expand_dims({x}, {axis})", x.dtype, shape, lambda v: np.expand_dims(v, axis + 1), x)


def along(vector, axis, rank):
    """The vector, laid along one axis of a tile of that rank."""
    for _ in range(axis + 1, rank):
        vector = expand(vector, vector.rank)
    return vector


def broadcast(x, shape):
    shape = tuple(shape)
    if shape == x.shape:
        return x
    return Tile(f"T::broadcast_to({x}, &{list(shape)})", x.dtype, shape, lambda m: x.evaluate(m, shape))


def join(a, b):
    return apply(f"T::join({a}, {b})", a.dtype, (*a.shape, 2), lambda *pair: np.stack(pair, -1), a, b)


def interleave(a, b):
    shape = (*a.shape[:-1], 2 * a.shape[-1])
    return apply(f"T::interleave({a}, {b})", a.dtype, shape, lambda v: v.reshape(-1, *shape), join(a, b))


def cat(a, b):
    shape = (2 * a.shape[0], *a.shape[1:])
    return apply(f"T::cat({a}, {b})", a.dtype, shape, lambda *pair: np.concatenate(pair, 1), a, b)


def concat(parts, axis):
    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
    text = f"T::concat(&[{', '.join(map(str, parts))}], {axis})"
    return apply(text, parts[0].dtype, shape, lambda *values: np.concatenate(values, axis + 1), *parts)


def sliced(x, parts):
    """Each part is as NumPy takes it."""

    def written(part):
        return f"{part.start or ''}..{part.stop or ''}" if isinstance(part, slice) else str(part)

    index = written(parts[0]) if len(parts) == 1 else f"({', '.join(map(written, parts))})"
    return apply(f"{x}[{index}]", x.dtype, np.empty(x.shape)[tuple(parts)].shape, lambda v: v[:, *parts], x)


def split(x, half):
    return apply(f"T::split({x}).{half}", x.dtype, x.shape[:-1], lambda v: v[..., half], x)


def flip(x, axis):
    axes = tuple(range(1, x.rank + 1)) if axis is None else axis + 1
    return apply(f"T::flip({x}, {option(axis)})", x.dtype, x.shape, lambda v: np.flip(v, axes), x)


def gather(x, index, axis):
    text = f"T::gather({x}, {index}, {axis})"
    return apply(text, x.dtype, index.shape, lambda v, at: np.take_along_axis(v, at, axis + 1), x, index)


def option(value):
    return "None" if value is None else f"Some({value})"
