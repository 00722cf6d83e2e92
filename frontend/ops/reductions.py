"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...ir.codes import Code
from ...ir.diagnostics import Label
from ...ir.errors import error
from ...ir.nodes import Op, Value
from ...ir.opcodes import ELEMENTWISE, Combine, Opcode
from ...ir.rewrite import Rewriter
from ...ir.types import I32, Type
from ..context import Diverged
from ..source_types import Ty, scalar_type
from ..typecheck import common_shape, conform
from ..values import Group, Loose, Object
from .arithmetic import in_f32
from .table import Call, declare

_PLAIN = {
    "sum": (Combine.ADD, "Num", "The sum. 16-bit floats are summed in f32 and rounded once; integers wrap."),
    "max": (Combine.MAX, "Num", "The largest element, or NaN if there is one."),
    "min": (Combine.MIN, "Num", "The smallest element, or NaN if there is one."),
    "xor_sum": (Combine.XOR, "Int", "The exclusive or of the elements."),
}


def _reduce(kind: Combine, c: Call, x: Value, axis: int | None, keep_dims: bool) -> Value:
    axes = range(x.type.rank) if axis is None else [c.axis(axis, x.type.rank)]
    result = in_f32(c.b, x) if kind is Combine.ADD and x.shape else x
    for each in reversed(axes):
        result = c.b.reduce(result, kind, each)
    for each in axes if keep_dims else ():
        result = c.b.expand_dims(result, each)
    return c.b.cast(result, x.dtype)


for _name, (_kind, _bound, _doc) in _PLAIN.items():
    declare(
        f"{_name}<E: {_bound}>(x: Tensor<E>, axis: const Option<i32> = None, keep_dims: const bool "
        "= false) -> Tensor<E>",
        _doc + " With `None` it is over every axis.",
    )(partial(_reduce, _kind))


def _extreme(
    beats: Opcode, c: Call, x: Value, axis: int, tie_left: bool, keep_dims: bool
) -> tuple[Value, ...]:
    b, axis = c.b, c.axis(axis, x.type.rank)

    # A total order on (value, index) pairs, since they may be combined in any order.
    def combine(first: Value, first_at: Value, second: Value, second_at: Value) -> list[Value]:
        wins, ties = b.apply(beats, first, second), b.apply(Opcode.EQ, first, second)
        if x.dtype.is_float:
            first_nan, second_nan = (b.apply(Opcode.NE, value, value) for value in (first, second))
            wins = b.apply(Opcode.OR, wins, b.all_of(first_nan, b.apply(Opcode.NOT, second_nan)))
            ties = b.apply(Opcode.OR, ties, b.all_of(first_nan, second_nan))
        preferred = b.apply(Opcode.LT if tie_left else Opcode.GT, first_at, second_at)
        wins = b.apply(Opcode.OR, wins, b.all_of(ties, preferred))
        return [b.select(wins, first, second), b.select(wins, first_at, second_at)]

    index = b.broadcast(b.along(b.arange(x.shape[axis]), axis, x.type.rank), x.shape)
    region = b.region([Type(x.dtype), I32] * 2, combine)
    results = b.emit(Opcode.FOLD, [x, index], regions=[region], axis=axis)
    return tuple(b.expand_dims(result, axis) if keep_dims else result for result in results)


def _extreme_index(beats: Opcode, c: Call, x: Value, axis: int, tie_left: bool, keep_dims: bool) -> Value:
    return _extreme(beats, c, x, axis, tie_left, keep_dims)[1]


for _name, _beats, _word in (("max", Opcode.GT, "largest"), ("min", Opcode.LT, "smallest")):
    _inputs = (
        "<E: Num>(x: Tensor<E>, axis: const i32, tie_left: const bool = false, keep_dims: const bool = false)"
    )
    _doc = "NaN beats every number. Among equals the first wins if `tie_left`, else the last."
    declare(
        f"{_name}_with_indices{_inputs} -> (Tensor<E>, Tensor<i32>)",
        f"The {_word} element and its index. {_doc}",
    )(partial(_extreme, _beats))
    declare(f"arg{_name}{_inputs} -> Tensor<i32>", f"The index of the {_word} element. {_doc}")(
        partial(_extreme_index, _beats)
    )


def _running(code: Opcode, c: Call, x: Value, axis: int, reverse: bool) -> Value:
    b, axis, wide = c.b, c.axis(axis, x.type.rank), in_f32(c.b, x)
    region = b.region([Type(wide.dtype)] * 2, lambda total, item: [b.apply(code, total, item)])
    return b.cast(b.one(Opcode.SCAN, [wide], regions=[region], axis=axis, reverse=reverse), x.dtype)


for _name, _code, _word in (("cumsum", Opcode.ADD, "sum"), ("cumprod", Opcode.MUL, "product")):
    declare(
        f"{_name}<E: Num>(x: Tensor<E>, axis: const i32, reverse: const bool = false) -> Tensor<E>",
        f"The running {_word}, each element included. 16-bit floats run in f32.",
    )(partial(_running, _code))


class _Scalarizer(Rewriter):
    """If-converts a combining function into straight-line scalar arithmetic, which is all that its region may hold."""

    def __init__(self, call: Call) -> None:
        super().__init__(call.b)
        self._call = call
        self._reached: list[Value] = []

    def rewrite(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.code is Opcode.IF:
            condition, sides = self[op.operands[0]], []
            for region, taken in zip(op.regions, (condition, b.apply(Opcode.NOT, condition)), strict=True):
                self._reached.append(taken)
                sides.append(self.inline(region))
                self._reached.pop()
            return [b.select(condition, *pair) for pair in zip(*sides, strict=True)]
        if op.code is Opcode.DERIVE_BY:
            message = "in a combining function, a helper's derivative must work lane by lane"
            help = "write it with no parameter for the gradient, to give the derivative by each argument"
            raise error(Code.NOT_DIFFERENTIABLE, message, op.span, help=help)
        if not (op.code is Opcode.CONST or (op.code in ELEMENTWISE and not op.result.shape)):
            labels = [Label(op.span, "this is more than that")] if op.span else []
            message = "a combining function may use only scalar arithmetic and branches"
            raise self._call.error(Code.UNSUPPORTED, "combine", message, secondary=labels)
        operands = self.mapped(op.operands)
        if op.can_fault:  # Both sides of a branch now run, so the side not taken divides by one.
            operands[1] = b.select(b.all_of(*self._reached), operands[1], 1)
        return self.copy(op, operands)


def _tensors_of(c: Call, x: Value | Group) -> list[Value]:
    """The one tensor, or those of a tuple in their common shape."""
    tensors = [c.cx.built(each) for each in (x.elements if isinstance(x, Group) else [x])]
    numbers = [each for each in tensors if isinstance(each, Value)]
    if not tensors or len(numbers) < len(tensors):
        raise c.error(Code.TYPE_MISMATCH, "x", f"`{c.name}` takes a tensor, or a tuple of tensors")
    for each in numbers:
        c.numbers(x=each)
    shape = common_shape(c.cx, [(each.shape, c.at("x")) for each in numbers], c.span)
    return [c.b.broadcast(each, shape) for each in numbers]


def _like(given: Group, scalars: Sequence[Value]) -> Group:
    """A tuple of the scalars, in which a literal's type stays open for the combining function to decide."""
    pairs = zip(given.elements, scalars, strict=True)
    return Group(
        "tuple", tuple(Loose(each.type, new) if isinstance(each, Loose) else new for each, new in pairs)
    )


def _combined(
    c: Call, code: Opcode, x: Value | Group, axis: int, combine: Callable[..., Object], **attrs: Any
) -> list[Value]:
    tensors, is_tuple = _tensors_of(c, x), isinstance(x, Group)
    types, count = [Ty("Tensor", (scalar_type(each.dtype),)) for each in tensors], len(tensors)

    def call(*args: Value) -> list[Value]:
        sides = (_like(x, args[:count]), _like(x, args[count:])) if isinstance(x, Group) else args
        given = conform(
            c.cx, combine(*sides), Ty("tuple", tuple(types)) if is_tuple else types[0], c.at("combine")
        )
        results = list(given.elements) if is_tuple else [given]
        for result in results:
            if result.shape:
                raise c.bad_shape("combine", result, "a function that gives a scalar for two scalars")
        return results

    axis = c.axis(axis, tensors[0].type.rank)
    try:
        written = c.b.region([Type(each.dtype) for each in tensors] * 2, call)
    except Diverged:
        raise c.error(Code.UNSUPPORTED, "combine", "the combining function never returns") from None
    return c.b.emit(code, tensors, None, [_Scalarizer(c).copy_region(written)], axis=axis, **attrs)


_SEVERAL = " Given a tuple of tensors, the function takes two tuples of scalars, and both it and the op give a tuple."


@declare(
    "reduce<E: Dtype, O: Dtype>(x: Tensor<E> | (..), axis: const i32, combine: fn, keep_dims: const bool = "
    "false) -> Tensor<O> | (..)",
    "Casts to `O`, and folds an axis with a function of two scalars. Elements meet in any order, so "
    "it must be associative and commutative." + _SEVERAL,
)
def reduce(
    c: Call, x: Value | Group, axis: int, combine: Callable[..., Object], keep_dims: bool
) -> Value | tuple[Value, ...]:
    if isinstance(x, Value):
        c.numbers(x=x)
        x = c.b.cast(x, c.dtype("O"))
    results = _combined(c, Opcode.FOLD, x, axis, combine)
    if keep_dims:
        results = [c.b.expand_dims(result, axis % (result.type.rank + 1)) for result in results]
    return tuple(results) if isinstance(x, Group) else results[0]


@declare(
    "associative_scan<E: Dtype>(x: Tensor<E> | (..), axis: const i32, combine: fn, reverse: const bool = "
    "false) -> Tensor<E> | (..)",
    "The running result of an associative function, which gets what has accumulated and then the "
    "next element." + _SEVERAL,
)
def associative_scan(
    c: Call, x: Value | Group, axis: int, combine: Callable[..., Object], reverse: bool
) -> Value | tuple[Value, ...]:
    results = _combined(c, Opcode.SCAN, x, axis, combine, reverse=reverse)
    return tuple(results) if isinstance(x, Group) else results[0]


@declare(
    "softmax<E: Float>(x: Tensor<E>, dim: const Option<i32> = None, keep_dims: const bool = false, "
    "ieee_rounding: const bool = false) -> Tensor<E>",
    "The softmax along an axis, the last with `None`. It has the shape of `x` whatever `keep_dims` says.",
)
def softmax(c: Call, x: Value, dim: int | None, keep_dims: bool, ieee_rounding: bool) -> Value:
    b, wide = c.b, in_f32(c.b, x)
    axis = c.axis(-1 if dim is None else dim, x.type.rank, "dim")
    powers = b.apply(Opcode.EXP, b.sub(wide, _reduce(Combine.MAX, c, wide, axis, True)))
    total = _reduce(Combine.ADD, c, powers, axis, True)
    return b.cast(b.apply(Opcode.DIV_RN if ieee_rounding else Opcode.DIV, powers, total), x.dtype)


@declare(
    "histogram(x: Tensor<i32>, num_bins: const i32, mask: Option<Tensor<bool>> = None) -> Tensor<i32>",
    "How many elements equal each of 0 to `num_bins - 1`. Other values are not counted.",
)
def histogram(c: Call, x: Value, num_bins: int, mask: Value | None) -> Value:
    counted = c.stretched("mask", mask or c.b.mask(True), "x", x.shape)
    flat = [c.b.reshape(value, (x.type.size,)) for value in (x, counted)]
    return c.b.one(Opcode.HISTOGRAM, flat, I32.with_shape(c.shape((num_bins,), "num_bins")))
