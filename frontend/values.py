"""What an expression can evaluate to: an IR value, or a compile-time structure that may hold some."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..ir.builder import Builder
from ..ir.codes import Code
from ..ir.diagnostics import Span
from ..ir.dtypes import DType
from ..ir.errors import error
from ..ir.nodes import Value
from ..ir.opcodes import Opcode
from ..ir.types import Kind, Shape, Type
from . import syntax
from .builtin import Builtin
from .inference import OpenType
from .limits import MAX_AGGREGATE
from .literals import number_for
from .namespaces import Definition
from .source_types import ANY, ConstArgument, Ty, scalar_type

ENUMS = {
    "Axis": ("X", "Y", "Z"),
    "PaddingOption": ("Zero", "Nan"),
    "InputPrecision": ("TF32", "TF32x3", "IEEE", "TF32Rounded"),
    "CacheModifier": ("Ca", "Cg", "Cv", "Wb", "Cs"),
    "EvictionPolicy": ("EvictFirst", "EvictLast", "NoEvict"),
    "FpDowncastRounding": ("Rtne", "Rtz"),
    "MemSem": ("Relaxed", "Acquire", "Release", "AcqRel"),
    "MemScope": ("Cta", "Gpu", "Sys"),
    "DotFormat": ("E4M3", "E5M2", "E2M1x2", "E2M1x4", "BF16x2", "Int8", "UInt8"),
}


@dataclass(frozen=True, eq=False, slots=True)
class Loose:
    """A number whose type is still open, such as the literal `0.0`. See `inference.py`."""

    type: OpenType
    content: Value | syntax.Literal

    @property
    def dtype(self) -> DType:
        return self.type.root.dtype

    @property
    def shape(self) -> Shape:
        return self.content.shape if isinstance(self.content, Value) else ()

    def build(self, b: Builder) -> Value:
        """The value in the type that it has so far."""
        root = self.type.root
        root.is_built = True
        if isinstance(self.content, Value):
            return b.cast(self.content, root.dtype)
        return b.const(number_for(self.content, root.dtype), Type(root.dtype))


@dataclass(frozen=True, slots=True)
class Group:
    """A tuple, an array, or an `Option`, which has one element or none."""

    kind: str
    elements: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Record(Group):
    """A value of a struct. Its elements are its fields, in the order of their declaration."""

    struct: Definition
    generics: dict[str, Ty | OpenType]
    """The type of each generic, or `_` for one that nothing has settled yet."""
    fields: dict[str, Ty]
    """The declared type of each field, in terms of the generics."""

    def field_types(self) -> list[Ty]:
        """The fields' types, with `_` for whatever is still open."""
        known = {name: own if isinstance(own, Ty) else ANY for name, own in self.generics.items()}
        return [declared.substitute(known) for declared in self.fields.values()]


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Closure(Group):
    """A closure. Its elements are the values that it captured, so control flow takes it apart like a tuple."""

    node: syntax.Closure
    captured: tuple[str, ...]
    generics: dict[str, Ty | ConstArgument]
    run: Callable[[Closure, Sequence[tuple[Any, Span]], Span], Any]
    """Inlines the closure, given the arguments with their spans, and the span of the call."""


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Maybe(Group):
    """An `Option` that is known only at launch. Its one element is valid if `is_some` holds."""

    is_some: Value


UNIT = Group("tuple")
NONE = Group("Option")


@dataclass(frozen=True, slots=True)
class Variant:
    enum: str
    name: str


@dataclass(frozen=True, slots=True)
class Helper:
    """A function, a tuple struct or a member of an `impl` that was named, with the generic arguments so far."""

    definition: Definition
    generics: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Intrinsic:
    """An op or a method that was named. `owner` is the `f32` of `f32::max`."""

    builtin: Builtin
    owner: Ty | None = None
    generics: tuple[tuple[Ty, Span], ...] = ()


@dataclass(frozen=True, eq=False, slots=True)
class Steps:
    """A range, with the iterator methods that were applied to it: a step, or None for `rev`."""

    start: Value | Loose
    end: Value | Loose
    is_inclusive: bool
    adapters: tuple[Value | None, ...] = ()


@dataclass(frozen=True, eq=False, slots=True)
class View:
    """A tensor descriptor, or a block pointer if it has offsets. Only its parts pass through control flow."""

    base: Value
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    offsets: tuple[Value, ...]
    block: Shape
    pad_nan: bool = False
    handle: Value | None = None

    @property
    def parts(self) -> list[Value]:
        return [self.base, *self.shape, *self.strides, *self.offsets]

    @property
    def noun(self) -> str:
        return "block pointer" if self.offsets else "descriptor"

    def with_parts(self, parts: list[Value]) -> View:
        base, rest, rank = parts[0], tuple(parts[1:]), len(self.block)
        return View(base, rest[:rank], rest[rank : 2 * rank], rest[2 * rank :], self.block, self.pad_nan)

    def with_handle(self, b: Builder) -> View:
        """The view with its IR descriptor. The builder reuses an existing one, if one with these parts is in scope."""
        if self.offsets:
            return self
        type_ = Type(self.base.dtype, self.block, Kind.DESCRIPTOR)
        return replace(self, handle=b.one(Opcode.DESCRIPTOR, self.parts, type_, pad_nan=self.pad_nan or None))


@dataclass(frozen=True, slots=True)
class Listed:
    """A list parameter. Unlike an array, it has its length and its items only at run time."""

    items: Value
    length: Value

    @property
    def element(self) -> Ty:
        scalar = scalar_type(self.items.dtype)
        return Ty("Pointer", (scalar,)) if self.items.type.kind is Kind.POINTERS else scalar

    def at(self, b: Builder, index: Value) -> Value:
        return b.one(Opcode.ITEM, [self.items, b.cast(index, DType.I64), self.length])


Object = Value | Loose | Group | Listed | Variant | Helper | Intrinsic | Steps | View | str


def element_type(value: Value) -> Ty:
    return Ty("Pointer", (scalar_type(value.dtype),)) if value.type.is_pointer else scalar_type(value.dtype)


def type_of(value: Object) -> Ty:
    match value:
        case Value() | Loose():
            element = element_type(value) if isinstance(value, Value) else Ty(str(value.type.root))
            return Ty("Tensor", (element,)) if value.shape else element
        case Record():
            arguments = [own if isinstance(own, Ty) else Ty(str(own.root)) for own in value.generics.values()]
            return Ty("struct", tuple(arguments), value.struct)
        case Closure():
            return Ty("fn")
        case Group(kind="tuple"):
            return Ty("tuple", tuple(map(type_of, value.elements)))
        case Group():
            return Ty(value.kind, (type_of(value.elements[0]) if value.elements else ANY,))
        case Listed():
            return Ty("array", (value.element,))
        case Variant():
            return Ty(value.enum)
        case View():
            return Ty("BlockPointer" if value.offsets else "Descriptor", (scalar_type(value.base.dtype),))
        case Steps():
            return Ty("Range", (type_of(value.start),))
    return Ty("&str" if isinstance(value, str) else "fn")


def is_some(option: Group, b: Builder) -> Value:
    return option.is_some if isinstance(option, Maybe) else b.mask(bool(option.elements))


def show_shape(shape: Shape) -> str:
    return str(list(shape))


def leaves(value: Object, b: Builder) -> list[Value]:
    """The IR values inside, in the order that `with_leaves` takes them."""
    match value:
        case Value():
            return [value]
        case Loose():
            return [value.build(b)]
        case Maybe():
            return [value.is_some, *leaves(value.elements[0], b)]
        case Group():
            return [leaf for element in value.elements for leaf in leaves(element, b)]
        case View():
            return value.parts
        case Steps():
            return [*leaves(value.start, b), *leaves(value.end, b), *filter(None, value.adapters)]
    return []


def with_leaves(value: Any, new: Iterator[Value], b: Builder) -> Any:
    """The same structure around other IR values."""
    match value:
        case Value():
            return next(new)
        case Loose():
            return Loose(value.type, next(new))
        case Maybe():
            return replace(value, is_some=next(new), elements=(with_leaves(value.elements[0], new, b),))
        case Group():
            return replace(
                value, elements=tuple([with_leaves(element, new, b) for element in value.elements])
            )
        case View():
            return value.with_parts([next(new) for _ in value.parts]).with_handle(b)
        case Steps():
            start, end = with_leaves(value.start, new, b), with_leaves(value.end, new, b)
            return Steps(start, end, value.is_inclusive, tuple([s and next(new) for s in value.adapters]))
    return value


def within_limit(group: Group, span: Span) -> Group:
    if _count_values(group) > MAX_AGGREGATE + 1:
        noun = "struct" if isinstance(group, Record) else "tuple or array"
        raise error(Code.LIMIT, f"a {noun} is past the limit of {MAX_AGGREGATE} values", span)
    return group


def _count_values(value: Object) -> int:
    return 1 + sum(map(_count_values, value.elements)) if isinstance(value, Group) else 1
