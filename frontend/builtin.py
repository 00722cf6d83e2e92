"""Declares a built-in function by one signature string, which both type-checks its calls and documents it.

An example is `exp<E: Float>(x: Tensor<E>) -> Tensor<E>`. `Tensor<E>` takes a scalar too. `const` marks an argument
that must be known while compiling, and which reaches the lowering function as a plain Python value. In `A | B`, the
second type is used only if the argument plainly has it.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from .source_types import ANY, Ty


class Parameter(NamedTuple):
    name: str
    type: Ty
    is_const: bool
    default: Any
    """The parameter's value when a call leaves it out."""
    alternatives: tuple[Ty, ...] = ()


_REQUIRED = object()
_SIGNATURE = re.compile(r"(\w+)(?:<(.*?)>)?\((.*?)\)(?: -> (.*))?")


def _read_type(text: str, generics: dict[str, str]) -> Ty:
    if text == "(..)":
        return ANY
    if text.startswith("("):
        return Ty("tuple", tuple(_read_type(part, generics) for part in text[1:-1].split(", ") if part))
    if text.startswith("&["):
        return Ty("array", (_read_type(text[2:-1], generics),))
    name, _, inner = text.partition("<")
    return Ty("?" * (name in generics) + name, (_read_type(inner[:-1], generics),) if inner else ())


@dataclass
class Builtin:
    signature: str
    doc: str
    lower: Callable[..., Any]

    @cached_property
    def _parts(self) -> tuple[str, ...]:
        match = _SIGNATURE.fullmatch(self.signature)
        assert match, self.signature
        return match.groups("")

    @property
    def name(self) -> str:
        return self._parts[0]

    @cached_property
    def generics(self) -> dict[str, str]:
        """The bound of each generic, by its name."""
        return dict(re.findall(r"(\w+): (\w+)", self._parts[1]))

    @cached_property
    def parameters(self) -> list[Parameter]:
        found = re.findall(r"(\w+): (const )?([^,=]+?)(?: = ([^,]+))?(?:, |$)", self._parts[2])
        defaults = {"": _REQUIRED, "None": None, "false": False, "&[]": (), "()": None, "IEEE": "IEEE"}
        parameters = []
        for name, const, types, default in found:
            usual, *others = (_read_type(each, self.generics) for each in types.split(" | "))
            parameters.append(Parameter(name, usual, bool(const), defaults[default], tuple(others)))
        return parameters

    @cached_property
    def required(self) -> int:
        return sum(parameter.default is _REQUIRED for parameter in self.parameters)

    @cached_property
    def result(self) -> Ty:
        return _read_type((self._parts[3] or "()").split(" | ")[0], self.generics)
