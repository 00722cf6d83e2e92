"""Expressions of generated kernels: each knows its source text, its type and its meaning."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.fuzz.machine import INTEGERS, Faults, Invalid, fit, limits


@dataclass(eq=False)
class Expr:
    form: str
    """The source, with `{}` for each operand."""
    operands: tuple
    dtype: str | None
    shape: tuple
    meaning: Callable
    """Takes the machine and the operands' values."""

    def __str__(self):
        return self.form.format(*self.operands)

    def evaluate(self, machine):
        return self.meaning(machine, *[operand.evaluate(machine) for operand in self.operands])


class ShortCircuit(Expr):
    def evaluate(self, machine):
        left, right = self.operands
        return (
            right.evaluate(machine)
            if left.evaluate(machine) == (self.meaning is all)
            else self.meaning is any
        )


def within(form, value):
    """The value, with more source around it that changes nothing."""
    return Expr(form, (value,), value.dtype, value.shape, lambda _, inner: inner)


class _ThroughClosure(Expr):
    def __str__(self):
        first, *rest = self.operands[0].operands
        return f"(|given| {self.operands[0].form.format('given', *rest)})({first})"


def through_closure(value):
    """Its first operand becomes a closure's argument, and the closure captures what the others name."""
    return _ThroughClosure("{}", (value,), value.dtype, value.shape, lambda _, inner: inner)


def both(a, b):
    return ShortCircuit("({} && {})", (a, b), "bool", (), all)


def either(a, b):
    return ShortCircuit("({} || {})", (a, b), "bool", (), any)


def literal(value, dtype="i32"):
    if isinstance(value, Expr):
        return value
    value = fit(value, dtype)
    text = f"({value}.0 as {dtype})" if dtype.endswith("f16") else f"{value}{dtype}"
    return Expr(f"({text})" if value < 0 else text, (), dtype, (), lambda _: value)


def variable(name, dtype, shape=()):
    return Expr(name, (), dtype, shape, lambda machine: machine.variables[name])


def program_id(axis=0):
    return Expr(f"T::program_id(Axis::{'XYZ'[axis]})", (), "i32", (), lambda machine: machine.ids[axis])


def num_programs(axis=0):
    return Expr(f"T::num_programs(Axis::{'XYZ'[axis]})", (), "i32", (), lambda machine: machine.grid[axis])


def _pure(form, operands, dtype, shape, function):
    return Expr(form, tuple(operands), dtype, shape, lambda _, *values: fit(function(*values), dtype))


def _lanewise(form, operands, dtype, function):
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    return _pure(
        form, operands, dtype, shape, np.frompyfunc(function, len(operands), 1) if shape else function
    )


def _quotient(a, b, dtype):
    if b == 0 or (b == -1 and a == limits(dtype)[0]):
        raise Faults("a division faults")
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


def binary(symbol, a, b):
    dtype = (a if isinstance(a, Expr) else b).dtype
    operands = a, b = literal(a, dtype), literal(b, dtype)
    assert a.dtype == b.dtype
    if symbol in COMPARISONS:
        name = COMPARISONS[symbol]
        form = (
            f"T::{name}({{}}, {{}})"
            if b.shape
            else f"{{}}.{name}({{}})"
            if a.shape
            else f"({{}} {symbol} {{}})"
        )
        return _lanewise(form, operands, "bool", getattr(operator, name))
    if symbol in ("min", "max"):
        form = f"T::{symbol}imum({{}}, {{}})" if a.shape or b.shape else f"{{}}.{symbol}({{}})"
        return _lanewise(form, operands, dtype, min if symbol == "min" else max)
    function = {
        **{"+": operator.add, "-": operator.sub, "*": operator.mul},
        **{"&": operator.and_, "|": operator.or_, "^": operator.xor},
        "/": lambda x, y: _quotient(x, y, dtype),
        "%": lambda x, y: x - y * _quotient(x, y, dtype),
        "<<": lambda x, y: x << y % int(dtype[1:]),
        ">>": lambda x, y: x >> y % int(dtype[1:]),
    }[symbol]
    return _lanewise(f"({{}} {symbol} {{}})", operands, dtype, function)


_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "mod": "%", "and": "&", "xor": "^"}
for _name, _symbol in (_OPERATORS | {"lt": "<", "gt": ">", "ge": ">="}).items():
    setattr(Expr, f"__{_name}__", lambda a, b, symbol=_symbol: binary(symbol, a, b))


def equal(a, b):
    return binary("==", a, b)


def cdiv(a, b):
    return _lanewise("T::cdiv({}, {})", (a, literal(b)), "i32", lambda x, y: -(-x // y))


def cast(value, dtype):
    if value.dtype == dtype:
        return value
    form = f"T::cast::<{value.dtype}, {dtype}>({{}}, None, false)" if value.shape else f"({{}} as {dtype})"
    if dtype in INTEGERS and "f" in value.dtype:
        return _lanewise(form, [value], dtype, lambda x: max(limits(dtype)[0], min(limits(dtype)[1], x)))
    return _lanewise(form, [value], dtype, int)


def where(condition, a, b):
    form = "T::where_({}, {}, {})" if condition.shape else "(if {} {{ {} }} else {{ {} }})"
    return _lanewise(form, (condition, a, literal(b, a.dtype)), a.dtype, lambda c, x, y: x if c else y)


def arange(size):
    return _pure(f"T::arange(0, {size})", (), "i32", (size,), lambda: np.arange(size).astype(object))


def full(shape, value, dtype):
    form = f"T::full::<{dtype}>(&{list(shape)}, {{}})"
    return _pure(form, [literal(value, dtype)], dtype, shape, lambda x: np.full(shape, x, object))


def expand(value, axis):
    shape = (*value.shape[:axis], 1, *value.shape[axis:])
    form = f"T::expand_dims({{}}, {axis})"
    return _pure(form, [value], value.dtype, shape, lambda x: np.asarray(x, object).reshape(shape))


def transpose(value):
    return _pure("T::trans({}, &[1, 0])", [value], value.dtype, value.shape[::-1], np.transpose)


def reduce(kind, value, axis=0, keep=False):
    shape = (*value.shape[:axis], *[1] * keep, *value.shape[axis + 1 :])
    form = f"T::{kind}({{}}, Some({axis}), {str(keep).lower()})"
    return _pure(form, [value], value.dtype, shape, lambda x: getattr(np, kind)(x, axis, keepdims=keep))


def cumsum(value):
    return _pure("T::cumsum({}, 0, false)", [value], value.dtype, value.shape, np.cumsum)


def dot(a, b, accumulator, precision):
    def product(x, y, z):
        if max(abs(x).max(), abs(y).max()) > 2**10:
            raise Invalid("an operand is too large to be exact in TF32")
        return z + (x.astype(np.int64) @ y.astype(np.int64)).astype(object)

    form = (
        f"T::dot::<{a.dtype}, {accumulator.dtype}>({{}}, {{}}, Some({{}}), InputPrecision::{precision}, None)"
    )
    return _pure(form, (a, b, accumulator), accumulator.dtype, accumulator.shape, product)


def _optional(value, default):
    return Expr("None", (), None, (), lambda _: default) if value is None else _some(value)


def _some(value):
    return within("Some({})", value)


def load(view, offsets, mask=None, fill=None):
    fill = None if fill is None or mask is None else full(offsets.shape, fill, view.dtype)
    operands = (offsets, _optional(mask, True), _optional(fill, 0))
    form = f"T::load({view.name}.add_offsets({{}}), {{}}, {{}})"
    return Expr(
        form, operands, view.dtype, offsets.shape, lambda machine, *values: machine.load(view, *values)
    )


def load_one(view, index):
    return reduce("sum", load(view, arange(1) + index))


def _write(name, view, offsets, values, mask, action):
    values = values if values.shape else full(offsets.shape, values, view.dtype)
    assert values.dtype == view.dtype
    form = f"T::{name}({view.name}.add_offsets({{0}}), {{2}}, {{1}})"
    return Expr(form, (offsets, _optional(mask, True), values), view.dtype, offsets.shape, action)


def store(view, offsets, values, mask=None):
    return _write("store", view, offsets, values, mask, lambda machine, *lanes: machine.store(view, *lanes))


def atomic(kind, view, offsets, values, mask=None):
    combine = {"add": operator.add, "max": max, "min": min, "xor": operator.xor, "or": operator.or_}[kind]
    return _write(
        f"atomic_{kind}",
        view,
        offsets,
        values,
        mask,
        lambda machine, *lanes: machine.atomic(combine, view, *lanes),
    )


def descriptor(view, shape, strides, block):
    def describe(_, rows, columns, pitch, step):
        if rows > 0 and columns > 0 and (rows - 1) * pitch + (columns - 1) * step >= view.size:
            raise Invalid("a descriptor reaches past its tensor")
        return view, rows, columns, pitch, step

    form = f"T::make_tensor_descriptor({view.name}, &[{{}}, {{}}], &[{{}}, {{}}], &{list(block)}, None)"
    return Expr(form, tuple(map(literal, (*shape, *strides))), view.dtype, block, describe)


def _block(block, described, top, left):
    view, rows, columns, pitch, step = described
    row, column = top + np.arange(block[0])[:, None], left + np.arange(block[1])
    return view, row * pitch + column * step, (row >= 0) & (row < rows) & (column >= 0) & (column < columns)


def load_block(source, row, column):
    def meaning(machine, *place):
        return machine.load(*_block(source.shape, *place), 0)

    operands = (source, literal(row), literal(column))
    return Expr("T::load_tensor_descriptor({}, &[{}, {}])", operands, source.dtype, source.shape, meaning)


def store_block(target, row, column, values):
    def meaning(machine, described, top, left, tile):
        machine.store(*_block(target.shape, described, top, left), tile)

    operands = (target, literal(row), literal(column), values)
    return Expr("T::store_tensor_descriptor({}, &[{}, {}], {})", operands, None, (), meaning)
