"""What each module and block defines and imports, as written. lookup.py says what a name means there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Span
from .items import Item, Use, members_of_impl, scan_items, uses_of
from .limits import MAX_NESTING, too_deep


class Space(Enum):
    """Rust's two namespaces: a type or a module may have the same name as a function or a const."""

    TYPES = "types"
    VALUES = "values"


class Definition(NamedTuple):
    item: Item
    namespace: Namespace


class External(NamedTuple):
    """A path that leads out of the files that teenyc reads, such as into `core` or `teeny_triton`."""

    path: tuple[str, ...]


class Binding(NamedTuple):
    """What a name stands for in one namespace."""

    target: Definition | Namespace | External
    reach: Namespace
    """The module within which the name is visible."""
    span: Span | None
    """The item or the import that gave the name."""
    flaws: tuple[Diagnostic, ...] = ()
    """Diagnostics about the binding, or about the imports that led to it. They are reported only where it is used."""
    is_hidden: bool = False
    """Whether Rust's own rules would not have found it."""


@dataclass(frozen=True, eq=False)
class Import:
    use: Use
    namespace: Namespace
    reach: Namespace


class Namespace:
    """A module, or a block that has items of its own."""

    def __init__(self, parent: Namespace | None, name: str = "") -> None:
        self.parent, self.name = parent, name
        self.root: Namespace = parent.root if parent else self
        self.module: Namespace = parent.module if parent and not name else self
        self.path: tuple[str, ...] = (*parent.path, name) if parent else ()
        self.items: dict[tuple[str, Space], list[Binding]] = {}
        self.imports: dict[str, list[Import]] = {}
        self.globs: list[Import] = []
        self.failure: tuple[Diagnostic, ...] = ()
        """Why the module's file could not be read. That matters only to a kernel that looks inside it."""
        self.outer_locals: frozenset[str] = frozenset()
        """For a block, the variables and generics just around it, which its items cannot use."""
        self.answers: dict[Any, Binding | None] = {}
        """A cache of the look-ups in this namespace."""
        self.destructors: dict[str, Span] = {}
        """In the root only: the name of each type that has an `impl Drop`."""
        self.members: dict[str, list[Definition]] = {}
        """In the root only: the functions and consts of every inherent `impl` block, by name."""
        self._blocks: dict[Item, Namespace] = {}

    def add(self, item: Item, module: Namespace | None = None) -> None:
        """`module` is the inside of a `mod` item."""
        reach = self.reach(item.visibility)
        if item.keyword == "use":
            for use in uses_of(item):
                imports = self.globs if use.name.kind == "*" else self.imports.setdefault(use.name.name, [])
                imports.append(Import(use, self, reach))
        elif item.keyword == "impl":
            tokens = item.file.tokens
            if (at := item.find("for")) and tokens[at - 1].text == "Drop":
                self.root.destructors[tokens[at + 1].name] = tokens[at - 1].span
            for member in (
                () if at and at < (item.find("where") or item.extent.stop) else members_of_impl(item)
            ):
                self.root.members.setdefault(member.name, []).append(Definition(member, self))
        elif item.name:
            binding = Binding(module or Definition(item, self), reach, item.name_token.span)
            for space in _spaces_of(item):
                self.items.setdefault((item.name, space), []).append(binding)

    def submodule(self, item: Item) -> Namespace:
        if len(self.path) >= MAX_NESTING:
            raise too_deep(item.name_token.span)
        return Namespace(self, item.name)

    def block(self, items: list[Item], outer_locals: Iterable[str]) -> Namespace:
        """The namespace of a block in here. It is the same one each time the block is met."""
        if items[0] not in self._blocks:
            block = Namespace(self)
            block.outer_locals = frozenset(outer_locals)
            block._add_inline(items)
            self._blocks.setdefault(items[0], block)
        return self._blocks[items[0]]

    def _add_inline(self, items: Iterable[Item]) -> None:
        for item in items:
            module = self.submodule(item) if item.keyword == "mod" and item.name else None
            if module and item.body is not None:
                module._add_inline(scan_items(item.file, item.file.inside(item.body)))
            elif module:
                message = "a module inside a function must be written there, between braces"
                module.failure = (Diagnostic(Code.UNSUPPORTED, message, item.name_token.span),)
            self.add(item, module)

    def reach(self, visibility: tuple[str, ...]) -> Namespace:
        """The module within which a visibility applies.

        A path that names no enclosing module may do so in a larger crate, so it hides nothing.
        """
        module, around = self.module, {outer.path: outer for outer in self.outward()}
        for name in visibility:
            if name == "super":
                module = module.parent.module if module.parent else module
            elif name != "self":
                module = around.get((*module.path, name), self.root)
        return module

    def outward(self) -> Iterator[Namespace]:
        namespace: Namespace | None = self
        while namespace:
            yield namespace
            namespace = namespace.parent

    def is_within(self, other: Namespace) -> bool:
        return other in self.outward()

    def names(self) -> list[str]:
        return [*(name for name, _ in self.items), *self.imports]


def _spaces_of(item: Item) -> list[Space]:
    if item.keyword in ("fn", "const", "static"):
        return [Space.VALUES]
    has_constructor = item.keyword == "struct" and item.body is None
    return [Space.TYPES, *[Space.VALUES] * has_constructor]
