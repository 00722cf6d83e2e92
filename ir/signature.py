"""A kernel's signature: its parameters, consts and launch attributes. It is plain data, with dtypes held as names."""

# Annotations here are not postponed: NamedTuple would compile each one, which slows every start.
import keyword
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from .expr import Expr, from_json

Bindings = dict[str, bool | int | str]
"""One instance of a kernel: a value for each const, and a dtype's name for each dtype parameter."""


class Param(NamedTuple):
    name: str
    dtype: str
    """A dtype, or the name of a dtype parameter."""
    is_pointer: bool
    is_list: bool = False
    """A list of pointers if `is_pointer`, and else of scalars. See `lists.py`."""
    is_optional: bool = False
    """Whether it is a pointer that the kernel can test for `None`. See `optional.py`."""

    @property
    def shown_type(self) -> str:
        item = "*" * self.is_pointer + self.dtype
        return f"[{item}]" if self.is_list else item + "?" * self.is_optional


class DTypeParam(NamedTuple):
    name: str
    allowed: tuple[str, ...]

    @property
    def default(self) -> str:
        return next((dtype for dtype in ("f32", "i32") if dtype in self.allowed), self.allowed[0])


class ConstParam(NamedTuple):
    name: str
    dtype: str
    default: bool | int | None = None


class Derivation(NamedTuple):
    """For a derived kernel, the forward kernel that it is the backward pass of, and which buffers have gradients."""

    forward: str
    inputs: tuple[tuple[str, str], ...]
    """Pairs of a buffer's name and the name of its gradient's parameter."""
    outputs: tuple[tuple[str, str], ...]
    overwrite: bool

    @property
    def gradients(self) -> tuple[str, ...]:
        """The names of the gradient parameters, in the signature's order."""
        return tuple(gradient for _, gradient in (*self.outputs, *self.inputs))


class Signature(NamedTuple):
    name: str
    """Unique within its file."""
    params: tuple[Param, ...]
    dtypes: tuple[DTypeParam, ...] = ()
    consts: tuple[ConstParam, ...] = ()
    doc: str = ""
    # From `#[launch(..)]`. The grid's `arg` leaves name integer parameters and consts.
    grid: tuple[Expr, ...] = ()
    num_warps: int | None = None
    num_stages: int | None = None
    # From `#[tune(..)]`: the candidates for consts, `num_warps` and `num_stages`, and the key's parameters.
    tune: tuple[tuple[str, tuple[bool | int, ...]], ...] = ()
    tune_key: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    """The disabled passes, sorted: those of `#[launch(..)]`, and once loaded or built those of the options too."""
    max_registers: int | None = None
    """The limit on registers for each GPU thread, from `#[launch(..)]`."""
    derivation: Derivation | None = None

    def disabling(self, passes: Iterable[str]) -> "Signature":
        return self._replace(disable=tuple(sorted({*self.disable, *passes})))

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Signature":
        fields: dict[str, Any] = {name: from_json(value) for name, value in data.items()}
        for name, record in (("params", Param), ("dtypes", DTypeParam), ("consts", ConstParam)):
            fields[name] = tuple(record(**{k: from_json(v) for k, v in item.items()}) for item in data[name])
        if derived := data.get("derivation"):
            fields["derivation"] = Derivation(**{name: from_json(value) for name, value in derived.items()})
        return Signature(**fields)


def python_name(name: str) -> str:
    """`lambda` is `lambda_`, and `my-ops` is `my_ops`."""
    if not name.isidentifier():
        name = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    return name + "_" if keyword.iskeyword(name) else name
