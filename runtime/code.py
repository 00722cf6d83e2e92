"""What a kernel and its neighbours need of each other: the file or package behind it, its tuner, and a tracer."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..ir.expr import Expr, Leaves
from ..ir.plans import Contract, Variant
from ..ir.signature import Signature
from ..ir.targets import Arch
from .arguments import Config, Request, Settings

if TYPE_CHECKING:
    from ..ir.diagnostics import Source
    from ..ir.nodes import Function


class Origin(NamedTuple):
    """Where a kernel came from."""

    source: str
    """The file's name, without its folder. It is empty for `loads`."""
    checksum: str
    """Of the file's text. Early packages have none."""
    options: Mapping[str, Any]
    """Those of `load` that `teenyc compile` has too. A package has none."""


class Standing(NamedTuple):
    """A variant's place among those of its instance."""

    rivals: tuple[Expr, ...]
    """A launch that meets one of these deserves another variant. In a package, they are the earlier guards."""
    ladder: tuple[tuple[Expr, bool], ...] = ()
    """In a package, each variant's guard, and whether it was made for a recorded launch."""
    remarks: tuple[str, ...] = ()


class Code(Protocol):
    signature: Signature
    sanitize: bool
    cpu: str
    """As `cpu_setting` gives it."""

    @property
    def origin(self) -> Origin: ...

    def launch_class(self, config: Config, leaves: Leaves, arch: Arch) -> object:
        """Something whose `repr` is the same for launches that one variant serves equally well."""

    def processor(self, config: Config) -> str | None:
        """Whose native code runs the instance on CPU arrays. None leaves them to the executor."""

    def contract(self, config: Config) -> Contract: ...

    def variant(self, config: Config, leaves: Leaves, arch: Arch) -> Variant:
        """The variant for one launch. One for the executor need have no binaries."""

    def portable_variant(self, config: Config, leaves: Leaves, arch: int) -> Variant | None:
        """The same as PTX for the driver to compile, if that can be had."""

    def standing(self, variant: Variant) -> Standing: ...

    def variants(self) -> list[Variant]:
        """Those at hand so far."""

    def sources(self) -> Sequence[Source]:
        """The files whose lines a fault can show."""

    def derived(self, inputs: Sequence[str], outputs: Sequence[str], overwrite: bool) -> Any:
        """The code of the backward pass, which can be opened as a kernel."""

    def definition(self, config: Config) -> Function | str:
        """The instance's IR as the frontend made it, or else the reason that it cannot be had."""


Recall = Callable[[tuple[int, ...]], Settings | None]


class Choice(NamedTuple):
    settings: Settings
    recall: Recall | None
    """From `Request.key`, what is already chosen for a request that is otherwise the same.

    A stand-in has none, since a later launch should not repeat it unasked.
    """


class Chooser(Protocol):
    """Supplies the settings that the caller of a tuned kernel leaves out."""

    candidates: Sequence[Settings]
    key: Sequence[str]
    """The keywords of the integers that a choice may depend on."""

    def choose(self, request: Request, may_launch: bool = True) -> Choice:
        """One of the candidates. What the request fixes overrides it."""


class Traceable(Protocol):
    """A kernel, as a graph that torch traces sees it."""

    _code: Code
    _signature: Signature
    _candidates: Sequence[Settings]
    _tuned: set[str]

    def __getitem__(self, grid: Any) -> Callable[..., None]: ...


KERNELS: weakref.WeakValueDictionary[str, Traceable] = weakref.WeakValueDictionary()
"""By token, which is how a traced graph names one."""
