"""Finds a file's items by their brackets alone. An item is parsed only when a kernel reaches it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..ir.codes import Code
from ..ir.diagnostics import Span
from ..ir.errors import error
from ..ir.loop_attributes import LOOP_ATTRIBUTES
from .lexer import Token, TokenFile, angle_change
from .limits import MAX_NESTING, too_deep

ITEM_STARTS = frozenset(
    {"fn", "const", "static", "type", "use", "struct", "enum", "impl", "trait", "mod", "pub", "extern"}
)
_NAMED = frozenset({"fn", "const", "static", "type", "mod", "struct", "enum", "trait"})
KERNEL_ATTRIBUTES = ("kernel", "tiled_kernel")
_END_AT_SEMICOLON = frozenset({"const", "static", "type", "use"})


class Attribute(NamedTuple):
    name: str
    span: Span
    arguments: range
    """The tokens between its parentheses."""
    owner: str
    """The `rustfmt` of `rustfmt::skip`."""


class Attributes(NamedTuple):
    found: list[Attribute]
    """The attributes, including those that a `cfg_attr` brings in."""
    is_enabled: bool
    """Whether every `cfg` holds."""
    end: int
    """The index after them."""


@dataclass(eq=False)
class Item:
    file: TokenFile
    extent: range
    """The item's tokens, from its keyword to its last."""
    attributes: list[Attribute]
    doc: str
    is_enabled: bool
    """False if a `#[cfg]` leaves it out."""
    visibility: tuple[str, ...]
    """The path of the module within which it can be named: `crate` for `pub`, and `self` if it is private."""
    owner: Item | None = None
    """The `impl` block that it is in."""
    parsed: dict[str, Any] = field(default_factory=dict)

    @property
    def keyword(self) -> str:
        return self.file.tokens[self.extent.start].kind

    @property
    def name_token(self) -> Token:
        return self.file.tokens[self.extent.start + 1]

    @property
    def name(self) -> str:
        return self.name_token.name if self.keyword in _NAMED and self.name_token.kind == "NAME" else ""

    @property
    def is_entry_point(self) -> bool:
        """Whether it is an `extern "C" fn`."""
        before = self.file.tokens[self.extent.start - 1]
        return self.keyword == "fn" and before.kind in ("extern", "STRING")

    @property
    def body(self) -> int | None:
        """The `{` that the item's last token closes."""
        file, last = self.file, self.extent.stop - 1
        return next(
            (i for i in self.extent if file.closer.get(i) == last and file.tokens[i].kind == "{"), None
        )

    def attribute(self, name: str) -> Attribute | None:
        return next((attribute for attribute in self.attributes if attribute.name == name), None)

    @property
    def kernel_attribute(self) -> Attribute | None:
        return next((attribute for attribute in self.attributes if attribute.name in KERNEL_ATTRIBUTES), None)

    def covers(self, span: Span) -> bool:
        """Whether the span starts within the item or its attributes."""
        first = min(
            [self.name_token.span, *(attribute.span for attribute in self.attributes)],
            key=lambda each: each[1:3],
        )
        last = self.file.tokens[self.extent.stop - 1].span
        return span.source is self.file.source and first[1:3] <= span[1:3] <= last[1:3]

    def derives(self, trait: str) -> bool:
        lists = (attribute.arguments for attribute in self.attributes if attribute.name == "derive")
        return any(self.file.tokens[index].text == trait for extent in lists for index in extent)

    def find(self, kind: str) -> int | None:
        """The first such token outside all brackets and generic lists."""
        return next((i for i in _outermost(self.file, self.extent) if self.file.tokens[i].kind == kind), None)


def _outermost(file: TokenFile, extent: range) -> Iterator[int]:
    index, angles = extent.start, 0
    while index < extent.stop:
        if angles <= 0:
            yield index
        angles += angle_change(file.tokens[index].kind)
        index = file.after(index)


def _holds(file: TokenFile, predicate: range, depth: int = 0) -> bool:
    """Evaluates a `cfg` predicate. Every feature is on, as is `teenyc`. `test` and everything else is off."""
    first = file.tokens[predicate.start]
    if depth > MAX_NESTING:
        raise too_deep(first.span)
    if first.text in ("not", "all", "any") and predicate.start + 1 in file.closer:
        parts = [
            _holds(file, part, depth + 1) for part in file.split_at_commas(file.inside(predicate.start + 1))
        ]
        return {"not": not any(parts), "all": all(parts), "any": any(parts)}[first.text]
    return first.text in ("feature", "teenyc", "true")


def read_attributes(file: TokenFile, index: int, *, inner: bool = False) -> Attributes:
    """Reads the `#[..]` attributes from `index` on, or with `inner` the `#![..]` ones. It skips the other sort."""
    tokens, pending = file.tokens, []
    while tokens[index].kind == "#":
        is_inner = tokens[index + 1].kind == "!"
        bracket = index + 1 + is_inner
        if tokens[bracket].kind != "[":
            break
        pending += file.split_at_commas(file.inside(bracket)) if is_inner == inner else []
        index = file.after(bracket)

    attributes, is_enabled = [], True
    for extent in pending:
        last = first = extent.start + (tokens[extent.start].kind == "::")
        while last + 2 < extent.stop and tokens[last + 1].kind == "::":
            last += 2
        name, owner = tokens[last].name, tokens[first].name if first < last else ""
        arguments = file.inside(last + 1) if last + 1 in file.closer else range(0)
        attributes.append(Attribute(name, tokens[last].span, arguments, owner))
        parts = file.split_at_commas(arguments) if name in ("cfg", "cfg_attr") else []
        if parts and name == "cfg":
            is_enabled &= _holds(file, parts[0])
        elif parts and _holds(file, parts[0]):
            pending += parts[1:]
    return Attributes(attributes, is_enabled, index)


def loop_attributes(file: TokenFile, attributes: Attributes) -> list[Attribute]:
    """The loop attributes among them, such as `#[unroll]`, if they stand before a loop."""
    keyword = attributes.end + 2 * (file.tokens[attributes.end].kind == "LABEL")
    if keyword >= len(file.tokens) or file.tokens[keyword].kind not in ("for", "while", "loop"):
        return []
    return [
        each for each in attributes.found if each.name in LOOP_ATTRIBUTES and each.owner in ("", "teenyc")
    ]


def read_visibility(file: TokenFile, index: int) -> tuple[tuple[str, ...], int]:
    """Reads a visibility in the form of `Item.visibility`, and returns it with the index after it."""
    tokens = file.tokens
    if tokens[index].kind != "pub":
        return ("self",), index
    # A tuple struct's field may be `pub (i32, i32)`.
    if tokens[index + 1].kind == "(" and tokens[index + 2].text in ("crate", "self", "super", "in"):
        names = tuple(tokens[i].name for i in file.inside(index + 1) if tokens[i].kind == "NAME")
        return names, file.after(index + 1)
    return ("crate",), index + 1


def scan_item(file: TokenFile, start: int, stop: int) -> Item:
    """The item that begins at `start`, attributes included."""
    tokens = file.tokens
    attributes, is_enabled, index = read_attributes(file, start)
    doc = "\n".join(line for at in range(start, index + 1) for line in file.docs.get(at, ()))
    visibility, index = read_visibility(file, index)
    while tokens[index].kind in ("unsafe", "extern", "STRING") or (
        tokens[index].kind == "const" and tokens[index + 1].kind in ("fn", "unsafe", "extern")
    ):
        index += 1

    keyword, end, angles = tokens[index].kind, index, 0
    # An attribute ends an item too, so that a missing `;` cannot swallow the kernel after it.
    while end < stop and (end == index or tokens[end].kind != "#" or (angles > 0 and keyword == "fn")):
        kind, last = tokens[end].kind, end
        angles += angle_change(kind)
        end = file.after(end)
        is_const_argument = angles > 0 and (tokens[end].kind == "," or angle_change(tokens[end].kind) < 0)
        if kind == "{" and keyword not in _END_AT_SEMICOLON and not is_const_argument:
            if keyword in ITEM_STARTS:
                is_enabled &= read_attributes(file, last + 1, inner=True).is_enabled
            break
        if kind == ";" or (keyword in _END_AT_SEMICOLON and _starts_next_item(tokens[last], tokens[end])):
            break
    return Item(file, range(index, end), attributes, doc, is_enabled, visibility)


def _starts_next_item(before: Token, token: Token) -> bool:
    """Whether an item whose `;` is missing ends between the two tokens. It does not in `: fn()` or `*const u8`."""
    may_end = before.kind in ("NAME", "NUMBER", "STRING", "true", "false", "{", "(", "[", ">", "*")
    return may_end and token.kind in ITEM_STARTS and token.span.line > before.span.line


def scan_items(file: TokenFile, extent: range) -> Iterator[Item]:
    index = extent.start
    while index < extent.stop:
        item = scan_item(file, index, extent.stop)
        marker = item.kernel_attribute
        if marker and item.is_enabled and not (item.keyword == "fn" and item.name):
            message = f"`#[{marker.name}]` must be followed by a function"
            file.report(
                error(Code.BAD_ATTRIBUTE, message, marker.span, label="expected `fn` and a name after this")
            )
        elif item.is_enabled and item.extent:
            yield item
        index = item.extent.stop


def members_of_impl(impl: Item) -> Iterator[Item]:
    """The functions and consts of an `impl` block."""
    if impl.body is not None:
        inside = impl.file.inside(impl.body)
        index = inside.start
        while index < inside.stop:
            item = scan_item(impl.file, index, inside.stop)
            if item.is_enabled and item.extent and item.keyword in ("fn", "const") and item.name:
                item.owner = impl
                yield item
            index = item.extent.stop


class Use(NamedTuple):
    """One name that a `use` brings in."""

    name: Token
    """The name's token, which for a glob is `*`."""
    path: tuple[Token, ...]
    is_self: bool
    """Whether it is written `module::{self}`, which does not import a function of the same name."""


def uses_of(item: Item) -> Iterator[Use]:
    file = item.file
    pending: list[tuple[tuple[Token, ...], range]] = [((), item.extent[1:])]
    while pending:
        path, extent = pending.pop()
        alias, is_self = None, False
        for index in extent:
            token = file.tokens[index]
            if token.kind == "{":
                if len(path) < MAX_NESTING:
                    pending += [(path, part) for part in reversed(file.split_at_commas(file.inside(index)))]
                break
            if token.kind == "*" or file.tokens[index - 1].kind == "as":
                alias = token
            elif token.text == "self" and path:
                is_self = True
            elif token.kind == "NAME" and len(path) < MAX_NESTING:
                path += (token,)
        else:
            if path and (alias or path[-1]).text != "_":
                yield Use(alias or path[-1], path, is_self)


def where_bounds(item: Item) -> Iterator[tuple[Token, Token]]:
    """The `(parameter, trait)` pairs of an item's `where` clause. The rest of it only serves rustc."""
    file, start = item.file, item.find("where")
    if start is None:
        return
    end = item.find("{") or item.find(";") or start
    for predicate in file.split_at_commas(range(start + 1, end), in_types=True):
        subject, *rest = (file.tokens[index] for index in _outermost(file, predicate))
        if rest and rest[0].kind == ":":
            yield from ((subject, token) for token in rest if token.kind == "NAME")
