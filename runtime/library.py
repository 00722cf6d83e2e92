"""The kernels of one source file, as attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING

from .names import python_names, respelled

if TYPE_CHECKING:
    from .kernel import Kernel

_ASKED_OF_MODULES_AND_OBJECTS = """
    __all__ __annotate__ __annotations__ __builtins__ __cached__ __copy__ __deepcopy__ __file__ __getattr__
    __loader__ __module__ __name__ __package__ __path__ __setstate__ __slots__ __spec__ __weakref__ __wrapped__
"""
_PYTHONS_OWN = frozenset([*dir(ModuleType), *_ASKED_OF_MODULES_AND_OBJECTS.split()])
_STATE = "kernels of"
"""The key under which a library keeps its own state. No kernel can have this name."""


def attribute_names(kernels: Iterable[str]) -> dict[str, str]:
    """The kernel behind each Python name."""
    return {spelled: name for name, spelled in python_names(kernels, _PYTHONS_OWN).items()}


class Library:
    """Each kernel of a source file is an attribute."""

    def __init__(self, origin: str, kernels: Iterable[str], open_kernel: Callable[[str], Kernel]) -> None:
        vars(self)[_STATE] = origin, attribute_names(kernels), open_kernel

    def __getattr__(self, attribute: str) -> Kernel:
        if _STATE not in vars(self):  # `copy` asks this of an instance that it has not filled in yet.
            raise AttributeError(attribute)
        origin, names, open_kernel = vars(self)[_STATE]
        if (own := respelled(attribute, names)) not in names:
            raise AttributeError(f"`{origin}` has no kernel `{attribute}`; it has {', '.join(names)}")
        kernel: Kernel = open_kernel(names[own]) if own == attribute else getattr(self, own)
        return vars(self).setdefault(attribute, kernel)  # type: ignore[no-any-return]

    def __dir__(self) -> list[str]:
        return list(vars(self)[_STATE][1])

    def __repr__(self) -> str:
        origin, names, _ = vars(self)[_STATE]
        return f"<teenyc kernels of {origin}: {', '.join(names)}>"
