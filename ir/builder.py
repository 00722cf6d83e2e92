"""Builds IR. Each op is type-checked as it is added, constants are folded, and common subexpressions are reused."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from .diagnostics import Span
from .dtypes import DType
from .nodes import Block, Number, Op, Value
from .opcodes import ELEMENTWISE, Combine, Opcode
from .rules import result_types
from .scalars import convert, fold
from .types import I32, Shape, Type, padded, resized

Operand = Value | Number


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """The shape that all stretch to, with axes aligned on the right. None if they disagree."""
    if len(distinct := set(shapes) - {()}) < 2:
        return distinct.pop() if distinct else ()
    rank = max(map(len, shapes))
    columns = list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    if any(set(sizes) - {1, max(sizes)} for sizes in columns):
        return None
    return tuple(max(sizes) for sizes in columns)


class Builder:
    def __init__(self, block: Block, span: Span | None = None) -> None:
        self.block = block
        self.span = span
        """The source position that each new op gets."""
        self._known: dict[Hashable, Op] = {}

    @contextmanager
    def at(self, span: Span | None) -> Iterator[None]:
        """Gives `span`, unless it is None, to the ops that are built within the block."""
        outer, self.span = self.span, span or self.span
        try:
            yield
        finally:
            self.span = outer

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Builds in `block`, which may use every value made so far. It can be entered again to add more."""
        outer, known, span = self.block, len(self._known), self.span
        self.block = block
        try:
            yield block
        finally:
            self.block, self.span = outer, span
            while len(self._known) > known:
                self._known.popitem()

    def emit(
        self,
        code: Opcode,
        operands: Sequence[Value] = (),
        type_: Type | None = None,
        regions: Sequence[Block] = (),
        **attrs: Any,
    ) -> list[Value]:
        """Adds one op as given, and returns its results. Attributes that are None are left out.

        `type_` is the result type, for the ops whose operands do not decide it. Raises IllTyped.
        """
        attrs = {name: value for name, value in attrs.items() if value is not None}
        op = Op(code, list(operands), attrs, self.span, list(regions), [Value(type_)] if type_ else [])
        op.results = [Value(result, op) for result in result_types(op)]
        if op.is_pure and not regions:
            # repr tells 0.0 from -0.0, and finds NaN equal to itself.
            key = (
                code,
                tuple(operands),
                op.results[0].type,
                repr(attrs) if code is Opcode.CONST else frozenset(attrs.items()),
            )
            known = self._known.setdefault(key, op)
            if known is not op:
                return list(known.results)
        self.block.ops.append(op)
        return list(op.results)

    def one(
        self, code: Opcode, operands: Sequence[Value] = (), type_: Type | None = None, **attrs: Any
    ) -> Value:
        return self.emit(code, operands, type_, **attrs)[0]

    def const(self, value: Number, type_: Type = I32) -> Value:
        scalar = self.one(Opcode.CONST, (), Type(type_.dtype), value=convert(value, type_.dtype))
        return self.broadcast(scalar, type_.shape)

    def mask(self, value: bool, shape: Shape = ()) -> Value:
        return self.const(value, Type(DType.BOOL, shape))

    def arange(self, size: int, start: int = 0) -> Value:
        return self.one(Opcode.ARANGE, (), I32.with_shape((size,)), start=start)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        """Stretches to `shape`, adding leading axes as needed."""
        if value.shape == shape:
            return value
        if inner := value.made_by(Opcode.BROADCAST):
            value = inner.operands[0]
        while 0 < value.type.rank < len(shape):
            value = self.expand_dims(value, 0)
        return (
            value
            if value.shape == shape
            else self.one(Opcode.BROADCAST, [value], value.type.with_shape(shape))
        )

    def expand_dims(self, value: Value, axis: int) -> Value:
        if (scalar := splatted(value)) is not None:
            return self.broadcast(scalar, (*value.shape[:axis], 1, *value.shape[axis:]))
        return self.one(Opcode.EXPAND_DIMS, [value], axis=axis)

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """The vector as a tensor of that rank, whose other axes have size 1."""
        for other in range(rank):
            if other != axis:
                vector = self.expand_dims(vector, other)
        return vector

    def reshape(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        if (scalar := splatted(value)) is not None:
            return self.broadcast(scalar, shape)
        if not shape and value.dtype.is_fp8:
            return self.bitcast(self.reshape(self.bitcast(value, DType.I8), shape), value.dtype)
        if not shape:
            return self.reduce_all(value, Combine.MAX if value.dtype.bits > 1 else Combine.OR)
        return self.one(Opcode.RESHAPE, [value], value.type.with_shape(shape))

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        if inner := value.made_by(Opcode.TRANSPOSE):
            value, order = inner.operands[0], [inner.attrs["order"][axis] for axis in order]
        if list(order) == list(range(value.type.rank)):
            return value
        return self.one(Opcode.TRANSPOSE, [value], order=tuple(order))

    def slice(self, value: Value, axis: int, start: int, size: int) -> Value:
        shape = resized(value.shape, axis, size)
        if shape == value.shape:
            return value
        if (scalar := splatted(value)) is not None:
            return self.broadcast(scalar, shape)
        return self.one(Opcode.SLICE, [value], value.type.with_shape(shape), axis=axis, start=start)

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        if len(values) == 1:
            return values[0]
        middle = padded((len(values),))[0] // 2
        halves = [self.concat(half, axis) for half in (values[:middle], values[middle:])]
        return self.one(Opcode.CONCAT, halves, axis=axis)

    def reduce(self, value: Value, kind: Combine, axis: int) -> Value:
        return self.one(Opcode.REDUCE, [value], kind=kind, axis=axis)

    def reduce_all(self, value: Value, kind: Combine) -> Value:
        for axis in reversed(range(value.type.rank)):
            value = self.reduce(value, kind, axis)
        return value

    def cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        if (constant := value.constant) is not None:
            return self.const(convert(constant, dtype), Type(dtype, value.shape))
        widening = value.made_by(Opcode.CAST)
        if (
            widening
            and widening.operands[0].dtype is dtype
            and dtype.is_int
            and value.dtype.is_int
            and value.dtype.bits >= dtype.bits
        ):
            return widening.operands[0]
        if (scalar := splatted(value)) is not None and value.shape:
            return self.broadcast(self.cast(scalar, dtype), value.shape)
        return self.one(Opcode.CAST, [value], Type(dtype, value.shape))

    def bitcast(self, value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        if value.type.is_pointer and value.shape and (scalar := splatted(value)) is not None:
            return self.broadcast(self.bitcast(scalar, dtype), value.shape)
        return self.one(Opcode.BITCAST, [value], Type(dtype, value.shape))

    def apply(self, code: Opcode, *operands: Operand) -> Value:
        """An elementwise op other than a cast. Operands broadcast; plain numbers take the others' dtype."""
        typed = operands[1:] if code is Opcode.SELECT else operands
        dtype = next((operand.dtype for operand in typed if isinstance(operand, Value)), DType.I32)
        if code is Opcode.ADDPTR:
            dtype = DType.I32
        values = [v if isinstance(v, Value) else self.const(v, Type(dtype)) for v in operands]
        shape = broadcast_shapes(*(value.shape for value in values))
        if shape is None:
            return self.one(code, values)  # The op's type rule reports the mismatch.
        simpler = self._simplified(code, values)
        if simpler is None:
            simpler = self.one(code, [self.broadcast(value, shape) for value in values])
        return self.broadcast(simpler, shape)

    def _simplified(self, code: Opcode, values: list[Value]) -> Value | None:
        assert code in ELEMENTWISE
        constants = [value.constant for value in values]
        if code is Opcode.SELECT:
            if constants[0] is not None or values[1] is values[2]:
                return values[1] if constants[0] else values[2]
            return None
        if code is Opcode.ADDPTR:
            return values[0] if constants[1] == 0 else None
        dtype = values[0].dtype
        if dtype.is_fp8 or any(value.dtype is not dtype for value in values):
            return None
        if None not in constants:
            result = fold(code, dtype, constants)
            if result is not None:
                return self.const(result, Type(DType.BOOL if isinstance(result, bool) else dtype))
        if dtype.is_float or len(values) != 2:
            return None
        return _integer_identity(code, values[0], values[1])

    def add(self, a: Operand, b: Operand) -> Value:
        return self.apply(Opcode.ADD, a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.apply(Opcode.SUB, a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.apply(Opcode.MUL, a, b)

    def less(self, a: Operand, b: Operand) -> Value:
        return self.apply(Opcode.LT, a, b)

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        return self.apply(Opcode.SELECT, condition, a, b)

    def all_of(self, *conditions: Value) -> Value:
        return (
            reduce(lambda a, b: self.apply(Opcode.AND, a, b), conditions) if conditions else self.mask(True)
        )

    def if_(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]] = tuple,
    ) -> list[Value]:
        if condition.constant is not None:
            return list(then() if condition.constant else otherwise())
        return self.emit(Opcode.IF, [condition], regions=[self.region([], then), self.region([], otherwise)])

    def for_(
        self,
        start: Value,
        end: Value,
        inits: Sequence[Value],
        body: Callable[..., Sequence[Value]],
        **attrs: Any,
    ) -> list[Value]:
        """`body(index, *carried)` builds one iteration and returns the next carried values."""
        region = self.region([start.type, *(init.type for init in inits)], body)
        return self.emit(Opcode.FOR, [start, end, *inits], regions=[region], **attrs)

    def while_(
        self,
        inits: Sequence[Value],
        condition: Callable[..., Value],
        body: Callable[..., Sequence[Value]],
        **attrs: Any,
    ) -> list[Value]:
        types = [init.type for init in inits]
        regions = [self.region(types, lambda *carried: [condition(*carried)]), self.region(types, body)]
        return self.emit(Opcode.WHILE, inits, regions=regions, **attrs)

    def region(self, args: Sequence[Type], body: Callable[..., Sequence[Value]]) -> Block:
        with self.inside(Block([Value(type_) for type_ in args])) as block:
            block.yields = list(body(*block.args))
        return block


def splatted(value: Value) -> Value | None:
    """The scalar that fills every lane, if the value is a scalar or was broadcast from one."""
    if op := value.made_by(Opcode.BROADCAST):
        value = op.operands[0]
    return None if value.shape else value


def _integer_identity(code: Opcode, a: Value, b: Value) -> Value | None:
    ones = -1 if a.dtype.is_signed else a.dtype.max
    neutral = {Opcode.ADD: 0, Opcode.OR: 0, Opcode.XOR: 0, Opcode.MUL: 1, Opcode.AND: ones}
    absorbing = {Opcode.MUL: 0, Opcode.AND: 0, Opcode.OR: ones}
    for x, y in ((a, b), (b, a)):
        if code in neutral and y.constant == neutral[code]:
            return x
        if code in absorbing and y.constant == absorbing[code]:
            return y
    right_neutral = {Opcode.SUB: 0, Opcode.SHL: 0, Opcode.SHR: 0, Opcode.DIV: 1, Opcode.CDIV: 1}
    if code in right_neutral and b.constant == right_neutral[code]:
        return a
    return a if a is b and code in (Opcode.AND, Opcode.OR, Opcode.MIN, Opcode.MAX) else None
