"""Infers the *open* types, which Rust leaves for a later use to decide, as in `let mut total = 0.0;`.

Lowering is a single forward pass, so it builds with a default type and records what each use demands. If a default
that IR was built with proves wrong, the kernel is lowered again with those decisions.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from ..ir.dtypes import DType

Family = Literal["integer", "float", "any"]
Decisions = dict[Hashable, tuple[DType, bool]]
"""The dtype at each place in the source, and whether a use demanded it. If none did, it is only a better default."""


@dataclass(eq=False, slots=True)
class OpenType:
    family: Family
    dtype: DType
    """The default dtype, until the type is decided."""
    is_decided: bool = False
    is_built: bool = False
    """Whether some IR already has the default type."""
    merged_into: OpenType | None = None

    @property
    def root(self) -> OpenType:
        root = self
        while root.merged_into:
            root = root.merged_into
        if root is not self:
            self.merged_into = root
        return root

    def admits(self, dtype: DType) -> bool:
        if self.is_decided:
            return dtype is self.dtype
        return self.family == "any" or (dtype.is_int if self.family == "integer" else dtype.is_float)

    def __str__(self) -> str:
        return str(self.dtype) if self.is_decided or self.family == "any" else f"{{{self.family}}}"


class Inference:
    def __init__(self, decisions: Decisions) -> None:
        self._earlier = decisions
        self._opened: list[tuple[Hashable, OpenType]] = []
        self._guessed_wrong = False

    def open(self, place: Hashable, family: Family, default: DType) -> OpenType:
        """A new open type, for a place in the inlined source."""
        opened = OpenType(family, *self._earlier.get(place, (default, False)))
        self._opened.append((place, opened))
        return opened

    def decide(self, open_type: OpenType, dtype: DType) -> bool:
        """Decides the open type. Returns False if it cannot be that dtype."""
        root = open_type.root
        if not root.admits(dtype):
            return False
        self._guessed_wrong |= root.is_built and root.dtype is not dtype
        root.dtype, root.is_decided = dtype, True
        return True

    def merge(self, first: OpenType, second: OpenType) -> bool:
        """Unifies two open types. Returns False if they conflict."""
        a, b = first.root, second.root
        if a is b:
            return True
        # The more definite one stays.
        if b.is_decided or (not a.is_decided and a.family == "any"):
            a, b = b, a
        if not b.admits(a.dtype):
            return False
        self._guessed_wrong |= b.is_built and b.dtype is not a.dtype
        a.is_built |= b.is_built
        b.merged_into = a
        return True

    def revised_decisions(self) -> Decisions | None:
        """The decisions to lower the kernel again with, or None if every guess was right."""
        if not self._guessed_wrong:
            return None
        found = {place: (opened.root.dtype, opened.root.is_decided) for place, opened in self._opened}
        return self._earlier | found
