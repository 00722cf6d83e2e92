"""The tables of built-in ops and methods, and the `Call` that each one's lowering function gets."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ...ir.builder import Builder
from ...ir.codes import Code
from ...ir.diagnostics import Span
from ...ir.dtypes import DType
from ...ir.errors import CompileError, error
from ...ir.nodes import Value
from ...ir.types import Shape
from ..builtin import Builtin
from ..context import Context
from ..source_types import Ty
from ..typecheck import common_shape, shape_mismatch
from ..values import show_shape

OPS: dict[str, Builtin] = {}
METHODS: dict[str, Builtin] = {}
STATIC_METHODS: dict[str, Builtin] = {}
"""The functions that are called on a scalar type, such as `D::from_f64`. That type is their first generic."""

_F = TypeVar("_F", bound=Callable[..., Any])


def declare(signature: str, doc: str, table: dict[str, Builtin] = OPS) -> Callable[[_F], _F]:
    def register(lower: _F) -> _F:
        table[re.split(r"[<(]", signature, maxsplit=1)[0]] = Builtin(signature, doc, lower)
        return lower

    return register


@dataclass
class Call:
    """One use of a built-in. Its arguments have the right types; shapes and values are yet to be checked."""

    cx: Context
    name: str
    span: Span
    spans: dict[str, Span]
    generics: dict[str, Ty]

    @property
    def b(self) -> Builder:
        return self.cx.b

    def dtype(self, generic: str) -> DType:
        dtype = self.generics[generic].dtype
        if dtype is None:
            raise error(Code.BAD_OPERAND, f"`{self.name}` takes numbers, not pointers", self.span)
        return dtype

    def at(self, parameter: str) -> Span:
        return self.spans.get(parameter, self.span)

    def error(self, code: Code, parameter: str, message: str, **details: Any) -> CompileError:
        return error(code, message, self.at(parameter), **details)

    def bad_shape(self, parameter: str, value: Value, need: str) -> CompileError:
        label = f"this has shape {show_shape(value.shape)}" if value.shape else "this is a scalar"
        return self.error(Code.SHAPE_MISMATCH, parameter, f"`{self.name}` needs {need}", label=label)

    def disagreement(self, message: str, **shapes: Shape) -> CompileError:
        (other_name, other), (name, shape) = shapes.items()
        return shape_mismatch(shape, self.at(name), other, self.at(other_name), message)

    def shape(self, shape: Shape, parameter: str = "") -> Shape:
        return self.cx.check_shape(shape, self.at(parameter))

    def common_shape(self, /, **values: Value | None) -> Shape:
        shapes = [(value.shape, self.at(name)) for name, value in values.items() if value]
        return common_shape(self.cx, shapes, self.span)

    def stretched(self, parameter: str, value: Value, target: str, shape: Shape) -> Value:
        """The value, broadcast to the shape of the parameter `target`."""
        fits = len(value.shape) <= len(shape) and all(
            own in (1, size) for own, size in zip(reversed(value.shape), reversed(shape), strict=False)
        )
        if not fits:
            message = f"shape {show_shape(value.shape)} does not broadcast to {show_shape(shape)}"
            raise self.disagreement(message, **{target: shape, parameter: value.shape})
        return self.b.broadcast(value, shape)

    def axis(self, axis: int, rank: int, parameter: str = "axis") -> int:
        """The axis, checked and made non-negative. A negative one counts from the end."""
        if not -rank <= axis < rank:
            raise self.error(Code.BAD_VALUE, parameter, f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def numbers(self, /, **values: Value) -> None:
        """Refuses pointers, which the bound `Dtype` allows but this op does not."""
        for name, value in values.items():
            if not value.type.is_number:
                raise self.error(Code.BAD_OPERAND, name, f"`{self.name}` takes numbers, not pointers")
