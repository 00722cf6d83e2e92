"""The interfaces around a `Kernel`: the file or package that supplies its code, its tuner, and torch's tracer."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..ir.expr import Expr, Leaves
from ..ir.plans import Contract, Variant
from ..ir.signature import Derivation, Signature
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
    """The checksum of the file's text. Packages from early releases have none."""
    options: Mapping[str, Any]
    """The options of `load` that `teenyc compile` has too. A package has none."""


class Standing(NamedTuple):
    """How a variant ranks among the others of its instance."""

    rivals: tuple[Expr, ...]
    """A launch that meets one of these conditions deserves another variant.

    In a package, they are the earlier guards.
    """
    ladder: tuple[tuple[Expr, bool], ...] = ()
    """In a package, each variant's guard, and whether it was made for a recorded launch."""
    remarks: tuple[str, ...] = ()


class Code(Protocol):
    signature: Signature
    sanitize: bool
    cpu: str
    """What runs CPU arrays, as `cpu_setting` gives it."""

    @property
    def origin(self) -> Origin: ...

    def launch_class(self, config: Config, leaves: Leaves, arch: Arch) -> object:
        """A value whose `repr` is the same for all the launches that one variant serves equally well."""

    def processor(self, config: Config) -> str | None:
        """The processor whose native code runs the instance on CPU arrays. None leaves them to the executor."""

    def contract(self, config: Config) -> Contract: ...

    def variant(self, config: Config, leaves: Leaves, arch: Arch) -> Variant:
        """The variant for one launch. A variant for the executor may have no binaries."""

    def portable_variant(self, config: Config, leaves: Leaves, arch: int) -> Variant | None:
        """The same variant as PTX, for the driver to compile. None if there is none."""

    def standing(self, variant: Variant) -> Standing: ...

    def variants(self) -> list[Variant]:
        """The variants that have been compiled or loaded so far."""

    def sources(self) -> Sequence[Source]:
        """The files whose lines a fault can show."""

    def derived(self, inputs: Sequence[str], outputs: Sequence[str], overwrite: bool) -> Any:
        """The backward pass, which can be opened as a kernel."""

    def sole_derivation(self) -> Derivation | None:
        """For a package's kernel, the one backward pass that `derived` can give."""

    def rereads(self, config: Config) -> Sequence[str]:
        """For a derived kernel, the buffers that may be None, but save it work if they are passed."""

    def adding(self) -> Code | None:
        """For a derived kernel that overwrites its gradients, the one that adds to them, if that is available."""

    def definition(self, config: Config) -> Function | Variant | str:
        """The instance's IR as the frontend made it, a derived kernel's plainest steps, or why there is neither."""


Recall = Callable[[tuple[int, ...]], Settings | None]


class Choice(NamedTuple):
    settings: Settings
    recall: Recall | None
    """Maps `Request.key` to the choice already made for a request that is otherwise the same.

    It is None for a stand-in choice, which a later launch should not reuse without asking again.
    """


class Chooser(Protocol):
    """Supplies the settings that the caller of a tuned kernel leaves out."""

    candidates: Sequence[Settings]
    key: Sequence[str]
    """The keywords of the integers that a choice may depend on."""

    def choose(self, request: Request, may_launch: bool = True) -> Choice:
        """Picks one of the candidates. Settings that the request fixes override the candidate's."""


class Traceable(Protocol):
    """A kernel, as a graph that torch traces sees it."""

    _code: Code
    _signature: Signature
    _candidates: Sequence[Settings]
    _tuned: set[str]

    def __getitem__(self, grid: Any) -> Callable[..., None]: ...


KERNELS: weakref.WeakValueDictionary[str, Traceable] = weakref.WeakValueDictionary()
"""The live kernels, by the token that a traced graph names them with."""
INTERCEPTOR: ContextVar[Callable[..., None] | None] = ContextVar("interceptor")
"""While it is set, it gets each launch's kernel, grid and named arguments, and makes the launch itself."""
WATCHERS: set[Callable[..., None]] = set()
"""Each is shown the kernel and named arguments of every launch, on any thread, whose context has no `INTERCEPTOR`."""
is_observed = functools.partial(INTERCEPTOR.get, WATCHERS)
"""True if a launch has an interceptor or watchers, and so must take the general path. It is one call, for speed."""
os.register_at_fork(after_in_child=WATCHERS.clear)  # The threads that would remove them are gone.
