"""The type rule of each op. The builder and the verifier both apply them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from . import opcodes
from .attributes import ATTRIBUTES, attribute_fault
from .dtypes import DTYPES, DType
from .nodes import Block, Op, Value
from .opcodes import Combine, Opcode
from .scalars import convert
from .types import BOOL, I32, I64, MAX_TENSOR_RANK, Kind, Type, is_power_of_two, padded, pointer_to, resized

MAX_TRITON_ELEMENTS = 2**20
DOT_ACCUMULATORS = {dtype: DType.F32 for dtype in DType if dtype.is_half or dtype.is_fp8} | {
    DType.I8: DType.I32
}
"""The accumulator's dtype for a `dot` of narrow operands. Every other dtype accumulates in itself."""


class IllTyped(Exception):
    """An op breaks its rule."""


class NoArithmetic(IllTyped):
    """An op would compute in fp8."""


def require_arithmetic(dtype: DType) -> None:
    if dtype.is_fp8:
        raise NoArithmetic(f"`{dtype}` has no arithmetic")


def require(condition: object, message: str) -> None:
    """Raises IllTyped unless the condition holds.

    Hot rules raise directly instead, to avoid formatting a message each time.
    """
    if not condition:
        raise IllTyped(message)


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _mask_of(type_: Type) -> Type:
    return Type(DType.BOOL, type_.shape)


def _operands(op: Op, count: int) -> list[Type]:
    if len(op.operands) != count:
        raise IllTyped(f"takes {count} operands, not {len(op.operands)}")
    return _types(op.operands)


def _declared(op: Op) -> Type:
    """The result type, for ops whose operands do not decide it."""
    require(len(op.results) == 1, "has one result")
    return op.result.type


def _axis(op: Op, rank: int) -> int:
    axis: int = op.attrs["axis"]
    require(0 <= axis < rank, f"axis {axis} is out of range")
    return axis


def _without(type_: Type, axis: int) -> Type:
    return type_.with_shape(type_.shape[:axis] + type_.shape[axis + 1 :])


def _is_number(dtype: DType) -> bool:
    return dtype is not DType.BOOL


def _is_float(dtype: DType) -> bool:
    return dtype.is_float


def _is_int(dtype: DType) -> bool:
    return dtype.is_int


def _is_bits(dtype: DType) -> bool:
    return not dtype.is_float


Rule = Callable[[Op], list[Type]]


def _uniform(count: int, allows: Callable[[DType], bool], *, compares: bool = False) -> Rule:
    def rule(op: Op) -> list[Type]:
        first, *rest = _operands(op, count)
        require(all(other == first for other in rest), "its operands differ in type")
        if not (first.is_number and allows(first.dtype)):
            raise IllTyped(f"does not take {first}")
        require_arithmetic(first.dtype)
        return [_mask_of(first) if compares else first]

    return rule


def _const(op: Op) -> list[Type]:
    _operands(op, 0)
    result, value = _declared(op), op.attrs["value"]
    require(result.is_number and not result.shape, "gives a scalar number")
    require(repr(convert(value, result.dtype)) == repr(value), f"{value} is no {result.dtype}")
    return [result]


def _grid_query(op: Op) -> list[Type]:
    _operands(op, 0)
    _axis(op, 3)
    return [I32]


def _arange(op: Op) -> list[Type]:
    _operands(op, 0)
    result = _declared(op)
    require(result.rank == 1, "gives a vector")
    require(DType.I32.min <= op.attrs["start"] <= DType.I32.max - result.size, "overflows i32")
    return [I32.with_shape(result.shape)]


def _select(op: Op) -> list[Type]:
    condition, a, b = _operands(op, 3)
    require(a == b and not a.is_descriptor, "chooses between numbers or pointers of one type")
    require(condition == _mask_of(a), "needs a mask of the same shape")
    return [a]


def _cast(op: Op) -> list[Type]:
    (source,), result = _operands(op, 1), _declared(op)
    if source.is_pointer and op.code is Opcode.BITCAST:
        return [source._replace(dtype=result.dtype)]
    require(source.is_number, "converts numbers")
    require(op.code is Opcode.CAST or source.dtype.bits == result.dtype.bits, "keeps the width")
    narrows_floats = source.dtype.is_float and result.dtype.is_float and result.dtype.bits < source.dtype.bits
    may_cut = narrows_floats and not result.dtype.is_fp8
    require(may_cut or "toward_zero" not in op.attrs, "rounds only when it narrows floats")
    return [Type(result.dtype, source.shape)]


def _addptr(op: Op) -> list[Type]:
    pointer, offset = _operands(op, 2)
    require(pointer.is_pointer, "needs a pointer")
    require(
        offset in (I32.with_shape(pointer.shape), I64.with_shape(pointer.shape)), "needs i32 or i64 offsets"
    )
    return [pointer]


def _address(op: Op) -> list[Type]:
    (pointer,) = _operands(op, 1)
    require(pointer.is_pointer, "needs a pointer")
    return [I64.with_shape(pointer.shape)]


def _tensor(op: Op) -> Type:
    (source,) = _operands(op, 1)
    require(source.shape and not source.is_descriptor, "needs a tensor")
    return source


def _broadcast(op: Op) -> list[Type]:
    (source,), shape = _operands(op, 1), _declared(op).shape
    require(shape and not source.is_descriptor and source.rank in (0, len(shape)), "keeps the rank")
    require(all(a in (1, b) for a, b in zip(source.shape, shape, strict=False)), "stretches only ones")
    return [source.with_shape(shape)]


def _expand_dims(op: Op) -> list[Type]:
    source = _tensor(op)
    axis = _axis(op, source.rank + 1)
    return [source.with_shape((*source.shape[:axis], 1, *source.shape[axis:]))]


def _reshape(op: Op) -> list[Type]:
    source, result = _tensor(op), _declared(op)
    require(result.shape and result.size == source.size, "keeps the number of elements")
    return [source.with_shape(result.shape)]


def _transpose(op: Op) -> list[Type]:
    source, order = _tensor(op), op.attrs["order"]
    require(sorted(order) == list(range(source.rank)), "needs a permutation of the axes")
    return [source.with_shape(tuple(source.shape[axis] for axis in order))]


def _join(op: Op) -> list[Type]:
    a, b = _operands(op, 2)
    require(a == b and a.shape and not a.is_descriptor, "needs two tensors of one type")
    return [a.with_shape((*a.shape, 2))]


def _split(op: Op) -> list[Type]:
    source = _tensor(op)
    require(source.rank > 1 and source.shape[-1] == 2, "needs two axes or more, the last of size 2")
    return [source.with_shape(source.shape[:-1])] * 2


def _slice(op: Op) -> list[Type]:
    source, result = _tensor(op), _declared(op)
    axis = _axis(op, source.rank)
    require(source.is_number and result.rank == source.rank, "takes numbers, and keeps the rank")
    require(0 <= op.attrs["start"] <= source.shape[axis] - result.shape[axis], "reaches outside its axis")
    return [source.with_shape(resized(source.shape, axis, result.shape[axis]))]


def _concat(op: Op) -> list[Type]:
    a, b = _operands(op, 2)
    axis = _axis(op, min(a.rank, b.rank))
    require(
        a.is_number and _without(a, axis) == _without(b, axis), "needs numbers that agree on the other axes"
    )
    return [a.with_shape(resized(a.shape, axis, a.shape[axis] + b.shape[axis]))]


def _gather(op: Op) -> list[Type]:
    source, index = _operands(op, 2)
    axis = _axis(op, source.rank)
    require(source.is_number and index == I32.with_shape(index.shape), "takes numbers by i32 indices")
    require(index.rank == source.rank, "needs one rank")
    require(_without(source, axis).shape == _without(index, axis).shape, "its other axes differ")
    return [source.with_shape(index.shape)]


def _histogram(op: Op) -> list[Type]:
    (values, mask), bins = _operands(op, 2), _declared(op)
    require(
        values == I32.with_shape((values.size,)) and mask == _mask_of(values),
        "needs an i32 vector and its mask",
    )
    return [I32.with_shape((bins.size,))]


def _combines(kind: str, dtype: DType) -> bool:
    if kind != Combine.XCHG:
        require_arithmetic(dtype)
    if kind in (Combine.AND, Combine.OR, Combine.XOR):
        return _is_bits(dtype)
    return kind == Combine.XCHG or _is_number(dtype)


def _reduce(op: Op) -> list[Type]:
    source, kind = _tensor(op), op.attrs["kind"]
    require(
        source.is_number and kind != Combine.XCHG and _combines(kind, source.dtype), f"cannot {kind} {source}"
    )
    return [_without(source, _axis(op, source.rank))]


def _region(block: Block, args: list[Type], yields: list[Type]) -> None:
    require(_types(block.args) == args, "a region's arguments have the wrong types")
    require(_types(block.yields) == yields, "a region yields the wrong types")
    require(not any(type_.is_descriptor for type_ in yields), "a descriptor cannot leave its region")


def _fold_or_scan(op: Op) -> list[Type]:
    sources = _types(op.operands)
    require(
        sources and all(s.is_number and s.shape == sources[0].shape for s in sources),
        "needs tensors of one shape",
    )
    axis = _axis(op, sources[0].rank)
    elements = [source.with_shape(()) for source in sources]
    _region(op.regions[0], elements * 2, elements)
    for inner in op.regions[0].ops:
        scalar_arithmetic = inner.code is Opcode.CONST or inner.code in opcodes.ELEMENTWISE
        require(scalar_arithmetic and not inner.result.shape, "combines with scalar arithmetic only")
    return sources if op.code is Opcode.SCAN else [_without(source, axis) for source in sources]


def _derive_as(op: Op) -> list[Type]:
    value, model = _operands(op, 2)
    require(value == model and value.is_number, "needs two numbers of one type")
    return [value]


def _derive_by(op: Op) -> list[Type]:
    """An argument's gradient may have a shape that the argument broadcasts to."""
    operands, region = _types(op.operands), op.regions[0]
    results = operands[: len(region.args)]
    require(all(each.is_number and each.dtype.is_float for each in operands), "takes floats")
    require(_types(region.args) == results, "its region gets the gradient of each result")
    require(
        len(results) + len(region.yields) == len(operands), "its region yields a gradient for each argument"
    )
    return results


def _dot(op: Op) -> list[Type]:
    a, b, accumulator = _operands(op, 3)
    require(a.is_number and b.is_number and a.dtype is b.dtype and _is_number(a.dtype), "needs one dtype")
    require(a.rank == b.rank and a.rank in (2, 3) and a.shape[:-2] == b.shape[:-2], "needs two matrices")
    require(a.shape[-1] == b.shape[-2], "the inner sizes differ")
    result = Type(DOT_ACCUMULATORS.get(a.dtype, a.dtype), (*a.shape[:-1], b.shape[-1]))
    require(accumulator == result, f"accumulates in {result}")
    return [result]


def _pointer_access(op: Op) -> list[Type]:
    pointer, *rest = _operands(op, 3)
    require(pointer.is_pointer, "needs pointers")
    element, mask = Type(pointer.dtype, pointer.shape), _mask_of(pointer)
    expected = {Opcode.LOAD: [mask, element], Opcode.ATOMIC_CAS: [element, element]}.get(
        op.code, [element, mask]
    )
    if rest != expected:
        raise IllTyped(f"needs {expected[0]} and {expected[1]} after its pointers")
    require(
        op.code is not Opcode.ATOMIC or _combines(op.attrs["kind"], pointer.dtype), f"does not take {pointer}"
    )
    return [] if op.code is Opcode.STORE else [element]


def _item(op: Op) -> list[Type]:
    require(op.operands and op.operands[0].type.is_list, "needs a list")
    items, *rest = _types(op.operands)
    if items.kind is Kind.POINTERS and rest in ([], [I64, I32]):
        return [pointer_to(items.dtype)]
    require(rest == [I64, I32], "needs an i64 index and an i32 length")
    return [Type(items.dtype)]


def _private(op: Op) -> list[Type]:
    _operands(op, 0)
    require(0 < op.attrs["elements"] <= MAX_TRITON_ELEMENTS, f"has 1 to {MAX_TRITON_ELEMENTS} elements")
    return [pointer_to(_declared(op).dtype)]


def _prefetch(op: Op) -> list[Type]:
    (pointer,) = _operands(op, 1)
    require(pointer.is_pointer and not pointer.shape, "needs a scalar pointer")
    return []


def _descriptor(op: Op) -> list[Type]:
    block = _declared(op)
    base, *sizes = _operands(op, 1 + 2 * block.rank)
    require(base.is_pointer and not base.shape and block.shape, "needs a scalar pointer and a block")
    require(all(size == I32 for size in sizes[: block.rank]), "needs an i32 shape")
    require(all(size in (I32, I64) for size in sizes), "needs i32 or i64 strides")
    require(base.dtype.is_float or not op.attrs.get("pad_nan"), "pads only floats with NaN")
    return [Type(base.dtype, block.shape, Kind.DESCRIPTOR)]


def _descriptor_access(op: Op) -> list[Type]:
    require(op.operands and op.operands[0].type.is_descriptor, "needs a descriptor")
    descriptor, *rest = _types(op.operands)
    block = Type(descriptor.dtype, descriptor.shape)
    stored = [block] if op.code is Opcode.DESCRIPTOR_STORE else []
    require(rest == stored + [I32] * block.rank, "needs one i32 offset an axis, after the block if it stores")
    return [] if stored else [block]


def _hint(op: Op) -> list[Type]:
    (subject,), values = _operands(op, 1), op.attrs["values"]
    require(subject.is_pointer or subject.is_int, "is about integers or pointers")
    require(
        len(values) == max(1, subject.rank) and all(map(is_power_of_two, values)),
        "needs a power of two an axis",
    )
    return []


def _condition(op: Op) -> list[Type]:
    (condition,) = _operands(op, 1)
    require(condition == _mask_of(condition), "needs a condition")
    return []


def _print(op: Op) -> list[Type]:
    require(_operands(op, 1)[0].is_number, "prints numbers")
    return []


def _barrier(op: Op) -> list[Type]:
    _operands(op, 0)
    return []


def _inline_asm(op: Op) -> list[Type]:
    more = op.attrs.get("more", "").split()
    require(op.results and set(more) <= set(DTYPES), "needs the type of each result")
    result = op.results[0].type
    require(all(v.shape == result.shape and not v.type.is_descriptor for v in op.operands), "needs one shape")
    require(is_power_of_two(op.attrs["pack"]), "packs a power of two")
    return [Type(DTYPES[dtype], result.shape) for dtype in (result.dtype, *more)]


def _if(op: Op) -> list[Type]:
    require(_operands(op, 1) == [BOOL], "needs a scalar condition")
    results = _types(op.regions[0].yields)
    for region in op.regions:
        _region(region, [], results)
    return results


def _for(op: Op) -> list[Type]:
    bounds, carried = _types(op.operands[:2]), _types(op.operands[2:])
    require(bounds in ([I32, I32], [I64, I64]), "needs i32 or i64 bounds")
    _region(op.regions[0], [bounds[0], *carried], carried)
    return carried


def _while(op: Op) -> list[Type]:
    carried = _types(op.operands)
    _region(op.regions[0], carried, [BOOL])
    _region(op.regions[1], carried, carried)
    return carried


def _each(codes: Sequence[Opcode] | frozenset[Opcode], rule: Rule) -> dict[Opcode, Rule]:
    return dict.fromkeys(codes, rule)


RULES: dict[Opcode, Rule] = {
    Opcode.CONST: _const,
    **_each([Opcode.PROGRAM_ID, Opcode.NUM_PROGRAMS], _grid_query),
    Opcode.ARANGE: _arange,
    **_each([Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.DIV, Opcode.REM], _uniform(2, _is_number)),
    **_each([Opcode.MIN, Opcode.MAX], _uniform(2, _is_number)),
    **_each([Opcode.DIV_RN, Opcode.POW], _uniform(2, _is_float)),
    **_each([Opcode.CDIV, Opcode.SHL, Opcode.SHR], _uniform(2, _is_int)),
    Opcode.MULHI: _uniform(2, lambda dtype: dtype in (DType.U32, DType.U64)),
    **_each([Opcode.AND, Opcode.OR, Opcode.XOR], _uniform(2, _is_bits)),
    **_each(opcodes.COMPARISONS, _uniform(2, lambda dtype: True, compares=True)),
    **_each([Opcode.NEG, Opcode.ABS], _uniform(1, _is_number)),
    Opcode.NOT: _uniform(1, _is_bits),
    **_each(opcodes.FLOAT_FUNCTIONS, _uniform(1, _is_float)),
    Opcode.FMA: _uniform(3, _is_float),
    Opcode.DERIVE_AS: _derive_as,
    Opcode.DERIVE_BY: _derive_by,
    Opcode.SELECT: _select,
    **_each([Opcode.CAST, Opcode.BITCAST], _cast),
    Opcode.ADDPTR: _addptr,
    Opcode.ADDRESS: _address,
    Opcode.BROADCAST: _broadcast,
    Opcode.EXPAND_DIMS: _expand_dims,
    Opcode.RESHAPE: _reshape,
    Opcode.TRANSPOSE: _transpose,
    Opcode.JOIN: _join,
    Opcode.SPLIT: _split,
    Opcode.SLICE: _slice,
    Opcode.CONCAT: _concat,
    Opcode.GATHER: _gather,
    Opcode.HISTOGRAM: _histogram,
    Opcode.REDUCE: _reduce,
    **_each([Opcode.FOLD, Opcode.SCAN], _fold_or_scan),
    Opcode.ITEM: _item,
    Opcode.DOT: _dot,
    **_each([Opcode.LOAD, Opcode.STORE, Opcode.ATOMIC, Opcode.ATOMIC_CAS], _pointer_access),
    Opcode.PRIVATE: _private,
    Opcode.PREFETCH: _prefetch,
    **_each([Opcode.DESCRIPTOR, Opcode.TMA_DESCRIPTOR], _descriptor),
    **_each([Opcode.DESCRIPTOR_LOAD, Opcode.DESCRIPTOR_STORE], _descriptor_access),
    Opcode.HINT: _hint,
    **_each([Opcode.ASSUME, Opcode.ASSERT], _condition),
    Opcode.PRINT: _print,
    Opcode.BARRIER: _barrier,
    Opcode.INLINE_ASM: _inline_asm,
    Opcode.IF: _if,
    Opcode.FOR: _for,
    Opcode.WHILE: _while,
}

_REGION_COUNTS = {
    Opcode.DERIVE_BY: 1,
    Opcode.FOLD: 1,
    Opcode.SCAN: 1,
    Opcode.FOR: 1,
    Opcode.IF: 2,
    Opcode.WHILE: 2,
}


@functools.cache
def check_shape(type_: Type) -> None:
    require(all(size > 0 for size in type_.shape), f"{type_} is empty")
    require(
        math.prod(padded(type_.shape)) <= MAX_TRITON_ELEMENTS and type_.rank <= MAX_TENSOR_RANK,
        f"{type_} is too large",
    )


def result_types(op: Op) -> list[Type]:
    """The types of the op's results. Raises IllTyped if the op breaks its type rule."""
    if (op.attrs or op.code in ATTRIBUTES) and (fault := attribute_fault(op)):
        raise IllTyped(fault)
    if len(op.regions) != (regions := _REGION_COUNTS.get(op.code, 0)):
        raise IllTyped(f"has {regions} regions")
    types = RULES[op.code](op)
    for type_ in types:
        check_shape(type_)
    return types
