"""Types as the source writes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..ir.dtypes import DTYPES, DType
from ..ir.nodes import Number
from .namespaces import Definition


class ConstArgument(NamedTuple):
    value: Number
    dtype: DType


class Ty(NamedTuple):
    """A type as the source writes it, without a shape. A name like `?E` is a generic yet to be inferred."""

    name: str
    arguments: tuple[Ty, ...] = ()
    struct: Definition | None = None
    """The struct's definition, where `name` is "struct". So a struct called `Tensor` is not the built-in."""
    constant: ConstArgument | None = None
    """A struct's const argument, where the name is `const`."""

    @property
    def dtype(self) -> DType | None:
        return DTYPES.get(self.name)

    def substitute(self, types: Mapping[str, Ty]) -> Ty:
        if self.name.startswith("?"):
            return types[self.name[1:]]
        if not self.arguments:
            return self
        return self._replace(arguments=tuple([each.substitute(types) for each in self.arguments]))

    def __str__(self) -> str:
        if self.constant:
            return str(self.constant.value).lower()
        inner = ", ".join("T" if each == TRITON else str(each) for each in self.arguments)
        if self.name in _BRACKETS:
            return inner.join(_BRACKETS[self.name])
        name = self.struct.item.name if self.struct else self.name.removeprefix("?")
        return f"{name}<{inner}>" if inner else name


_BRACKETS = {"tuple": ("(", ")"), "array": ("&[", "]")}
ANY = Ty("_")
TRITON = Ty("Triton")


def scalar_type(dtype: DType) -> Ty:
    return Ty(dtype.value)


def as_type(generic: Ty | ConstArgument) -> Ty:
    return generic if isinstance(generic, Ty) else Ty("const", constant=generic)
