"""Infers a call's generic types from its arguments. Ops, methods and helpers all go through here."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from ..ir.codes import Code
from ..ir.diagnostics import Label, Span
from ..ir.dtypes import DType
from ..ir.errors import error
from ..ir.nodes import Value
from .context import Context
from .inference import OpenType
from .source_types import ANY, Ty, scalar_type
from .typecheck import BOUNDS, conform
from .values import Group, Listed, Loose, Object, Record, View, element_type, type_of


class Generics:
    def __init__(self, cx: Context, call: Span) -> None:
        self._cx, self._call = cx, call
        self.types: dict[str, Ty] = {}
        self._sources: dict[str, Span] = {}
        self._open: dict[str, OpenType] = {}

    def bind(self, name: str, type_: Ty, span: Span) -> None:
        if name not in self.types and type_ != ANY:
            self.types[name], self._sources[name] = type_, span

    def learn(self, value: Object, declared: Ty, span: Span) -> None:
        """Infers what an argument implies about the generics in its parameter's type.

        `conform` later finds any conflicts.
        """
        name = declared.name[1:]
        if declared.name.startswith("?"):
            if not isinstance(value, Loose):
                self.bind(name, without_open_types(type_of(value)), span)
            elif value.type.root.is_decided or value.shape:
                self.bind(name, type_of(self._cx.built(value)), span)
            else:
                self._learn_open(name, value.type)
        elif isinstance(value, Record):
            wanted_ones = declared.arguments if value.struct == declared.struct else ()
            for own, wanted in zip(value.generics.values(), wanted_ones, strict=False):
                self._learn_type(own, wanted, span)
        elif isinstance(value, Listed) and declared.name == "array":
            self._learn_type(value.element, declared.arguments[0], span)
        elif isinstance(value, Group) and value.kind == declared.name:
            types = declared.arguments * (1 if value.kind == "tuple" else len(value.elements))
            for element, type_ in zip(value.elements, types, strict=False):
                self.learn(element, type_, span)
        elif isinstance(value, Loose) and declared.name == "Tensor" and declared.arguments[0].name[0] == "?":
            if value.type.root.is_decided:
                self.bind(declared.arguments[0].name[1:], scalar_type(value.dtype), span)
            else:
                self._learn_open(declared.arguments[0].name[1:], value.type)
        elif isinstance(value, Value | View) and declared.arguments:
            found = element_type(value.base if isinstance(value, View) else value)
            wanted = declared.arguments[0] if declared.name == "Tensor" else declared
            if wanted.arguments and found.arguments:
                found, wanted = found.arguments[0], wanted.arguments[0]
            if wanted.name.startswith("?"):
                self.bind(wanted.name[1:], found, span)

    def _learn_type(self, found: Ty | OpenType, declared: Ty, span: Span) -> None:
        if isinstance(found, OpenType) and found.root.is_decided:
            found = scalar_type(found.root.dtype)
        if declared.name == "Tensor" and (isinstance(found, OpenType) or found.name != "Tensor"):
            declared = declared.arguments[0]
        if not declared.name.startswith("?"):
            for own, wanted in zip(
                found.arguments if isinstance(found, Ty) else (), declared.arguments, strict=False
            ):
                self._learn_type(own, wanted, span)
        elif isinstance(found, Ty):
            self.bind(declared.name[1:], found, span)
        else:
            self._learn_open(declared.name[1:], found)

    def _learn_open(self, name: str, open_type: OpenType) -> None:
        self._cx.inference.merge(self._open.setdefault(name, open_type), open_type)

    def is_learnt(self, name: str) -> bool:
        return name in self.types or name in self._open

    def complete(self, name: str, place: Hashable, default: DType = DType.F32) -> Ty:
        """The generic's type. One that no argument has fixed stays open, for the result's use to decide."""
        if name in self.types:
            self._open.pop(name, None)
        else:
            if name not in self._open:
                self._open[name] = self._cx.open_type((place, name), "any", default)
            self._open[name].root.is_built = True
            self.types[name] = scalar_type(self._open[name].root.dtype)
        return self.types[name]

    def check_bounds(self, name: str, bounds: Sequence[str], callee: str) -> None:
        type_ = self.types[name]
        for bound in bounds:
            is_pointer = bound == "Dtype" and type_.name == "Pointer"
            if bound in BOUNDS and type_.dtype not in BOUNDS[bound] and not is_pointer:
                raise error(
                    Code.BAD_OPERAND,
                    f"`{callee}` needs a `{bound}` type, not `{type_}`",
                    self._sources.get(name, self._call),
                    notes=[f"`{bound}` is {', '.join(map(str, BOUNDS[bound]))}"],
                )

    def conform(self, value: Object, declared: Ty, span: Span) -> Any:
        inner = declared
        while len(inner.arguments) == 1:
            inner = inner.arguments[0]
        source = self._sources.get(inner.name[1:], span) if inner.name.startswith("?") else span
        because = (
            None if source is span else Label(source, f"this calls for `{inner.substitute(self.types)}`")
        )
        left_open = [open_type.root for open_type in self._open.values()]
        return conform(self._cx, value, declared.substitute(self.types), span, because, left_open)

    def reopen(self, result: Object, declared: Ty) -> Object:
        """The call's result, with its type open again wherever that is a generic which stayed open."""
        if not self._open:
            return result
        if isinstance(result, Record) and result.struct == declared.struct:
            written = dict(zip(result.generics, declared.arguments, strict=True))
            types = [field.substitute(written) for field in result.fields.values()]
            generics = {name: self._open_at(written[name]) or own for name, own in result.generics.items()}
            return replace(
                result, elements=tuple(map(self.reopen, result.elements, types)), generics=generics
            )
        if isinstance(result, Group) and result.kind == declared.name:
            parts = declared.arguments * (1 if result.kind == "tuple" else len(result.elements))
            return replace(result, elements=tuple(map(self.reopen, result.elements, parts)))
        open_type = self._open_at(declared)
        return Loose(open_type, result) if open_type and isinstance(result, Value) else result

    def _open_at(self, declared: Ty) -> OpenType | None:
        element = declared.arguments[0] if declared.name == "Tensor" else declared
        return self._open.get(element.name[1:]) if element.name.startswith("?") else None


def without_open_types(type_: Ty) -> Ty:
    """The type with `_` for each `{integer}` and `{float}`, so that the numbers inside a group stay open."""
    if type_.name.startswith("{"):
        return ANY
    return type_._replace(arguments=tuple(map(without_open_types, type_.arguments)))
