"""Which text a kernel depends on, so that an edit has only the kernels that it touches checked again.

A kernel is taken to depend on every item whose name it mentions, and on whatever those mention in turn. That
is a little more than it really uses, and can be told from the tokens without parsing anything.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from ...frontend.crate import Crate
from ...frontend.items import Item, uses_of
from ...frontend.namespaces import Definition
from ...ir.diagnostics import Diagnostic, Label, Source, Span

Place = tuple[int, int, int]
"""A position that survives edits elsewhere: the number of an excerpt, a line within it, and a column."""


class Excerpt(NamedTuple):
    """The whole lines that an item stands on."""

    source: Source
    lines: range
    content: Hashable
    """Its text, and all else that decides what it means."""
    is_function: bool


class Dependencies(NamedTuple):
    excerpts: tuple[Excerpt, ...]
    """The function's own comes first."""

    @property
    def content(self) -> Hashable:
        return tuple(excerpt.content for excerpt in self.excerpts)

    def place(self, source: Source, line: int, column: int) -> Place | None:
        for number, excerpt in enumerate(self.excerpts):
            if excerpt.source is source and line in excerpt.lines:
                return number, line - excerpt.lines.start, column
        return None

    def moved_from(self, old: Dependencies, diagnostic: Diagnostic) -> Diagnostic:
        """A diagnostic of an earlier version of the file, at the lines where the same text now stands."""

        def moved(span: Span) -> Span:
            if not (place := old.place(span.source, *span.start)):
                return span
            source, lines, *_ = self.excerpts[place[0]]
            line = lines.start + place[1]
            return Span(source, line, span.column, line + span.end_line - span.line, span.end_column)

        labels = tuple(Label(moved(label.span), label.text) for label in diagnostic.secondary)
        return replace(diagnostic, span=diagnostic.span and moved(diagnostic.span), secondary=labels)


class ItemIndex:
    """The items of a file and its module files, by the names that can bring them into a kernel."""

    def __init__(self, crate: Crate) -> None:
        self._named: defaultdict[str, list[Definition]] = defaultdict(list)
        self._read: dict[Item, tuple[Excerpt, list[str]]] = {}
        structs = {each.item.name for each in crate.definitions if each.item.keyword in ("struct", "type")}
        members = (member for named in crate.root.members.values() for member in named)
        for definition in (*crate.definitions, *members):
            item = definition.item
            if item.keyword == "use":
                names = [use.name.name for use in uses_of(item)]
            elif item.keyword == "impl":
                names = [name for name in _names_in(item, _own_tokens(item)) if name in structs]
            else:
                names = [item.name]
            for name in names:
                self._named[name].append(definition)
        self.names = frozenset(self._named).union(source.path for source in crate.sources)
        """A "did you mean" depends on all of them."""

    def reached_from(self, definition: Definition) -> list[Definition]:
        reached, seen = [definition], set[str]()
        for each in reached:  # It grows on the way.
            for name in ("*", *self._excerpt(each)[1]):  # A glob import may matter to anything.
                if name not in seen and name in self._named:
                    seen.add(name)
                    reached += self._named[name]
        return list(dict.fromkeys(reached))

    def dependencies(self, definition: Definition) -> Dependencies:
        return Dependencies(tuple(self._excerpt(each)[0] for each in self.reached_from(definition)))

    def _excerpt(self, definition: Definition) -> tuple[Excerpt, list[str]]:
        """The definition's text, and the names that it mentions."""
        item, file = definition.item, definition.item.file
        if item not in self._read:
            own = _own_tokens(item)
            first, last, text = file.tokens[own.start], file.tokens[own.stop - 1], file.source.text
            end = text.find("\n", last.start + len(last.text))
            written = text[text.rfind("\n", 0, first.start) + 1 : end if end >= 0 else None]
            names, around = _names_in(item, own), None
            if item.owner:
                owner, owners_names = self._excerpt(Definition(item.owner, definition.namespace))
                names, around = names + owners_names, owner.content
            lines = range(first.span.line, last.span.end_line + 1)
            # How its brackets were mended can depend on the rest of the file.
            marks = [*(each.span for each in file.errors), *(token.span for token in file.guesses)]
            mends = frozenset((at.line - lines.start, at.column) for at in marks if at and at.line in lines)
            home = file.source.path, definition.namespace.path, item.visibility, around
            content = written, len(own), mends, home
            self._read[item] = Excerpt(file.source, lines, content, item.keyword == "fn"), names
        return self._read[item]


def first_token(item: Item) -> int:
    """Where the item starts, with its attributes and its `pub`."""
    tokens, index = item.file.tokens, item.extent.start
    while index and tokens[index - 1].kind in ("pub", "extern", "unsafe", "const", "STRING"):
        index -= 1
    if item.attributes:
        earliest = min(attribute.span.start for attribute in item.attributes)
        while index and (tokens[index].kind != "#" or tokens[index].span.start > earliest):
            index -= 1
    return index


def _own_tokens(item: Item) -> range:
    """The item's tokens, without the body of a module or an `impl`, which belongs to other items."""
    body = item.body if item.keyword in ("mod", "impl") else None
    return range(first_token(item), item.extent.stop if body is None else body + 1)


def _names_in(item: Item, extent: range) -> list[str]:
    texts = dict.fromkeys([token.text for token in item.file.tokens[extent.start : extent.stop]])
    return [text.removeprefix("r#").strip('"') for text in texts]
