"""The kernels of one source file, as attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ..ir.signature import python_name

if TYPE_CHECKING:
    from .kernel import Kernel


def attribute_names(kernels: Iterable[str]) -> dict[str, str]:
    """The kernel behind each Python name."""
    names = list(kernels)
    result: dict[str, str] = {}
    for name in names:
        spelled = python_name(name)
        while spelled in result or (spelled != name and spelled in names):
            spelled += "_"
        result[spelled] = name
    return result


class Library:
    """Each kernel of a source file is an attribute."""

    def __init__(self, origin: str, kernels: Iterable[str], open_kernel: Callable[[str], Kernel]) -> None:
        self.__origin, self.__names, self.__open = origin, attribute_names(kernels), open_kernel

    def __getattr__(self, attribute: str) -> Kernel:
        if attribute.startswith("_Library__"):  # Asked of an instance that `copy` has not filled in yet.
            raise AttributeError(attribute)
        if attribute not in self.__names:
            raise AttributeError(
                f"`{self.__origin}` has no kernel `{attribute}`; it has {', '.join(self.__names)}"
            )
        return self.__dict__.setdefault(attribute, self.__open(self.__names[attribute]))  # type: ignore[no-any-return]

    def __dir__(self) -> list[str]:
        return list(self.__names)

    def __repr__(self) -> str:
        return f"<teenyc kernels of {self.__origin}: {', '.join(self.__names)}>"
