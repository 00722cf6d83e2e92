"""Memory and atomics."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ...ir.builder import Builder
from ...ir.codes import Code
from ...ir.dtypes import DType
from ...ir.nodes import Value
from ...ir.opcodes import Combine, Opcode
from ...ir.tiles import tile_pointers
from ...ir.types import Shape, Type
from ..values import View, show_shape
from .table import Call, declare

_EVICTIONS = {"EvictFirst": "evict_first", "EvictLast": "evict_last"}
_ORDERS = {"Relaxed": "relaxed", "Acquire": "acquire", "Release": "release", "AcqRel": "acq_rel"}
_CACHING = "cache: Option<CacheModifier> = None, evict: Option<EvictionPolicy> = None"
_ORDERING = "sem: Option<MemSem> = None, scope: Option<MemScope> = None"
_MASK = "mask: Option<Tensor<bool>> = None"

Values = tuple[Value, ...]


def offset_pointers(b: Builder, pointers: Value, offsets: Value, *, backwards: bool = False) -> Value:
    fits_i32 = offsets.dtype.bits < 32 or offsets.dtype is DType.I32
    signed = b.cast(offsets, DType.I32 if fits_i32 else DType.I64)
    return b.apply(Opcode.ADDPTR, pointers, b.apply(Opcode.NEG, signed) if backwards else signed)


def _addressed(c: Call, ptr: Value | View, mask: Value | None, checked: Shape) -> Values:
    """The pointers and the mask of an access, in one shape."""
    b = c.b
    if isinstance(ptr, View):
        axes = [c.axis(axis, len(ptr.block), "boundary_check") for axis in checked]
        pointers, inside = tile_pointers(b, ptr.base, ptr.shape, ptr.strides, ptr.offsets, ptr.block, axes)
        return pointers, b.all_of(inside, c.stretched("mask", mask or b.mask(True), "ptr", ptr.block))
    if checked:
        raise c.error(
            Code.BAD_VALUE, "boundary_check", "`boundary_check` needs a block pointer", help="use a mask"
        )
    return ptr, c.stretched("mask", mask or b.mask(True), "ptr", ptr.shape)


def _caching(
    c: Call, cache: str | None, evict: str | None, allowed: tuple[str, ...]
) -> dict[str, str | None]:
    if cache and cache not in allowed:
        notes = [f"it takes {', '.join(allowed)}"]
        raise c.error(Code.BAD_VALUE, "cache", f"`{c.name}` has no cache modifier `{cache}`", notes=notes)
    return {"cache": cache and cache.lower(), "evict": _EVICTIONS.get(evict or "")}


def _pads_with_nan(c: Call, padding: str | None, dtype: DType) -> bool:
    if padding == "Nan" and not dtype.is_float:
        raise c.error(Code.BAD_OPERAND, "padding", f"`{dtype}` has no NaN to pad with")
    return padding == "Nan"


@declare(
    f"load<E: Dtype>(ptr: Tensor<Pointer<E>>, {_MASK}, other: Option<Tensor<E>> = None, "
    f"boundary_check: const &[i32] = &[], padding: Option<PaddingOption> = None, {_CACHING}, "
    "volatile: const bool = false) -> Tensor<E>",
    "Reads through pointers or a block pointer. A lane that is masked, or outside a checked axis of a block "
    "pointer, reads nothing and gives `other`, else the padding, else zero. `cache` may be `Ca`, "
    "`Cg` or `Cv`.",
)
def load(
    c: Call,
    ptr: Value | View,
    mask: Value | None,
    other: Value | None,
    checked: Shape,
    padding: str | None,
    cache: str | None,
    evict: str | None,
    volatile: bool,
) -> Value:
    if isinstance(ptr, Value):
        ptr = c.b.broadcast(ptr, c.common_shape(ptr=ptr, mask=mask, other=other))
    pointers, live = _addressed(c, ptr, mask, checked)
    pad = float("nan") if _pads_with_nan(c, padding, pointers.dtype) else 0
    fill = c.stretched("other", other or c.b.const(pad, Type(pointers.dtype)), "ptr", pointers.shape)
    options = _caching(c, cache, evict, ("Ca", "Cg", "Cv"))
    return c.b.emit(Opcode.LOAD, [pointers, live, fill], None, (), volatile=volatile or None, **options)[0]


@declare(
    f"store<E: Dtype>(ptr: Tensor<Pointer<E>>, value: Tensor<E>, {_MASK}, boundary_check: const "
    f"&[i32] = &[], {_CACHING})",
    "Writes through pointers or a block pointer. `value` and `mask` broadcast to the pointers' shape. "
    "`cache` may be `Wb`, `Cg` or `Cs`.",
)
def store(
    c: Call,
    ptr: Value | View,
    value: Value,
    mask: Value | None,
    checked: Shape,
    cache: str | None,
    evict: str | None,
) -> None:
    if isinstance(ptr, Value) and value.type.size == 1 and (mask is None or mask.type.size == 1):
        # A single pointer is broadcast to any rank. Broadcasting more would send several lanes to one address.
        ptr = c.b.broadcast(ptr, c.common_shape(ptr=ptr, value=value, mask=mask))
    pointers, live = _addressed(c, ptr, mask, checked)
    operands = [pointers, c.stretched("value", value, "ptr", pointers.shape), live]
    c.b.emit(Opcode.STORE, operands, None, (), **_caching(c, cache, evict, ("Wb", "Cg", "Cs")))


@declare(
    "load_scalar_f32_as_i32(base: Pointer<f32>, offset: i32) -> i32",
    "Reads one f32, and converts it with `as`.",
)
def load_scalar_f32_as_i32(c: Call, base: Value, offset: Value) -> Value:
    operands = [offset_pointers(c.b, base, offset), c.b.mask(True), c.b.const(0, Type(DType.F32))]
    return c.b.cast(c.b.one(Opcode.LOAD, operands), DType.I32)


def _one_for_each_axis(c: Call, block: Shape, **lists: tuple[object, ...]) -> None:
    if not block:
        raise c.error(Code.SHAPE_MISMATCH, "block_shape", "a block needs at least one axis")
    for name, given in lists.items():
        if len(given) != len(block):
            message = (
                f"`{name}` has {len(given)} entries, but the block {show_shape(block)} has {len(block)} axes"
            )
            raise c.error(Code.SHAPE_MISMATCH, name, message)


@declare(
    "make_tensor_descriptor<E: Dtype>(base: Pointer<E>, shape: &[i32], strides: &[i32] | &[i64], "
    "block_shape: const &[i32], "
    "padding: Option<PaddingOption> = None) -> Descriptor<E>",
    "A view with any base, shape and strides, read and written a block at a time. Its Rust type is "
    "`T::Pointer<E>`.",
)
def make_descriptor(
    c: Call, base: Value, shape: Values, strides: Values, block: Shape, padding: str | None
) -> View:
    _one_for_each_axis(c, c.shape(block, "block_shape"), shape=shape, strides=strides)
    return View(base, shape, strides, (), block, _pads_with_nan(c, padding, base.dtype)).with_handle(c.b)


@declare(
    "load_tensor_descriptor<E: Dtype>(desc: Descriptor<E>, offsets: &[i32]) -> Tensor<E>",
    "The block at those offsets, counted in elements. Lanes outside the shape give the padding.",
)
def load_descriptor(c: Call, desc: View, offsets: Values) -> Value:
    _one_for_each_axis(c, desc.block, offsets=offsets)
    assert desc.handle
    return c.b.one(Opcode.DESCRIPTOR_LOAD, [desc.handle, *offsets])


@declare(
    "store_tensor_descriptor<E: Dtype>(desc: Descriptor<E>, offsets: &[i32], value: Tensor<E>)",
    "Writes the block at those offsets. Lanes outside the shape write nothing.",
)
def store_descriptor(c: Call, desc: View, offsets: Values, value: Value) -> None:
    _one_for_each_axis(c, desc.block, offsets=offsets)
    assert desc.handle
    c.b.emit(
        Opcode.DESCRIPTOR_STORE, [desc.handle, c.stretched("value", value, "desc", desc.block), *offsets]
    )


@declare(
    "make_block_ptr<E: Dtype>(base: Pointer<E>, shape: &[i32], strides: &[i32] | &[i64], offsets: &[i32], "
    "block_shape: const &[i32], order: const &[i32]) -> BlockPointer<E>",
    "One block of a strided view, for `load` and `store`. `order` is a permutation of the axes, and changes "
    "nothing. Its Rust type is `T::Pointer<E>`.",
)
def make_block_ptr(
    c: Call, base: Value, shape: Values, strides: Values, offsets: Values, block: Shape, order: Shape
) -> View:
    _one_for_each_axis(c, c.shape(block, "block_shape"), shape=shape, strides=strides, offsets=offsets)
    if sorted(order) != list(range(len(block))):
        raise c.error(
            Code.BAD_VALUE, "order", f"{show_shape(order)} is not a permutation of {len(block)} axes"
        )
    return View(base, shape, strides, offsets, block)


@declare(
    "advance<E: Dtype>(ptr: BlockPointer<E>, offsets: &[i32]) -> BlockPointer<E>", "Moves a block pointer."
)
def advance(c: Call, ptr: View, offsets: Values) -> View:
    _one_for_each_axis(c, ptr.block, offsets=offsets)
    return replace(ptr, offsets=tuple(map(c.b.add, ptr.offsets, offsets)))


def _ordering(sem: str | None, scope: str | None) -> dict[str, str | None]:
    return {"sem": sem and _ORDERS[sem], "scope": scope and scope.lower()}


def _atomic(
    kind: Combine,
    c: Call,
    ptr: Value | View,
    value: Value,
    mask: Value | None,
    sem: str | None,
    scope: str | None,
) -> Value:
    if isinstance(ptr, Value):
        ptr = c.b.broadcast(ptr, c.common_shape(ptr=ptr, value=value, mask=mask))
    pointers, live = _addressed(c, ptr, mask, ())
    operands = [pointers, c.stretched("value", value, "ptr", pointers.shape), live]
    return c.b.emit(Opcode.ATOMIC, operands, None, (), kind=kind, **_ordering(sem, scope))[0]


for _kind, _bound, _doc in [
    (Combine.ADD, "Num", "Adds to memory"),
    (Combine.MAX, "Num", "Keeps the larger in memory"),
    (Combine.MIN, "Num", "Keeps the smaller in memory"),
    (Combine.AND, "Int", "Applies `&` to memory"),
    (Combine.OR, "Int", "Applies `|` to memory"),
    (Combine.XOR, "Int", "Applies `^` to memory"),
    (Combine.XCHG, "Dtype", "Writes `value`"),
]:
    declare(
        f"atomic_{_kind}<E: {_bound}>(ptr: Tensor<Pointer<E>>, value: Tensor<E>, {_MASK}, "
        f"{_ORDERING}) -> Tensor<E>",
        f"{_doc}, atomically, and gives what was there. Masked lanes give zero. The default is "
        "`AcqRel` and `Gpu`.",
    )(partial(_atomic, _kind))


@declare(
    "atomic_add_tensor_descriptor<E: Num>(desc: Descriptor<E>, offsets: &[i32], value: Tensor<E>)",
    "Adds to the block at those offsets, atomically and `Relaxed`. Lanes outside the shape add nothing. "
    "Only teenyc has it.",
)
def add_through_descriptor(c: Call, desc: View, offsets: Values, value: Value) -> None:
    _one_for_each_axis(c, desc.block, offsets=offsets)
    axes = range(len(desc.block))
    pointers, inside = tile_pointers(c.b, desc.base, desc.shape, desc.strides, offsets, desc.block, axes)
    operands = [pointers, c.stretched("value", value, "desc", desc.block), inside]
    c.b.emit(Opcode.ATOMIC, operands, kind=Combine.ADD, sem="relaxed")


@declare(
    f"atomic_cas<E: Dtype>(ptr: Tensor<Pointer<E>>, cmp: Tensor<E>, value: Tensor<E>, {_ORDERING}) "
    "-> Tensor<E>",
    "Writes `value` where memory has the bits of `cmp`, atomically, and gives what was there.",
)
def atomic_cas(
    c: Call, ptr: Value | View, cmp: Value, value: Value, sem: str | None, scope: str | None
) -> Value:
    pointers, _ = _addressed(c, ptr, None, ())
    shape = c.common_shape(ptr=pointers, cmp=cmp, value=value)
    operands = [c.b.broadcast(operand, shape) for operand in (pointers, cmp, value)]
    return c.b.emit(Opcode.ATOMIC_CAS, operands, None, (), **_ordering(sem, scope))[0]
