"""The syntax tree. Types and patterns reuse the nodes of the expressions that they look like."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..ir.diagnostics import Diagnostic, Span
from ..ir.dtypes import DType
from .items import Item


@dataclass(eq=False, repr=False)
class Node:
    span: Span

    def children(self) -> Iterator[Node]:
        for value in vars(self).values():
            yield from (v for v in (value if isinstance(value, list) else [value]) if isinstance(v, Node))

    def walk(self) -> Iterator[Node]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.children()


@dataclass(eq=False, repr=False)
class Literal(Node):
    value: bool | int | float | str
    suffix: DType | None = None
    digits: str = ""
    """A float as written, to round it once whatever its type."""


@dataclass(eq=False, repr=False)
class Segment(Node):
    name: str
    arguments: list[Node] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Path(Node):
    segments: list[Segment]
    base: Node | None = None
    """The `X` of `<X as Trait>::name`."""

    @property
    def name(self) -> str:
        """The path's name if it is one bare name, and else ""."""
        first, *rest = self.segments
        return "" if rest or first.arguments or self.base else first.name


@dataclass(eq=False, repr=False)
class Tuple(Node):
    elements: list[Node]


@dataclass(eq=False, repr=False)
class Array(Node):
    elements: list[Node]


@dataclass(eq=False, repr=False)
class Repeat(Node):
    """`[value; length]`, or the type of an array or a slice."""

    element: Node
    length: Node | None


@dataclass(eq=False, repr=False)
class RawPointer(Node):
    """The type `*mut pointee`."""

    pointee: Node


@dataclass(eq=False, repr=False)
class Borrow(Node):
    """`&mut target`, as a type or as an argument."""

    target: Node


@dataclass(eq=False, repr=False)
class Unary(Node):
    operator: str
    operand: Node


@dataclass(eq=False, repr=False)
class Binary(Node):
    operator: str
    left: Node
    right: Node


@dataclass(eq=False, repr=False)
class Assign(Node):
    operator: str
    """Empty for a plain `=`."""
    target: Node
    value: Node


@dataclass(eq=False, repr=False)
class Cast(Node):
    operand: Node
    type: Node


@dataclass(eq=False, repr=False)
class Range(Node):
    start: Node | None
    end: Node | None
    is_inclusive: bool


@dataclass(eq=False, repr=False)
class Call(Node):
    callee: Node
    arguments: list[Node]


@dataclass(eq=False, repr=False)
class MethodCall(Node):
    receiver: Node
    method: Segment
    arguments: list[Node]


@dataclass(eq=False, repr=False)
class Index(Node):
    base: Node
    index: Node


@dataclass(eq=False, repr=False)
class Field(Node):
    """`point.x`, or `pair.0`."""

    base: Node
    name: Segment


@dataclass(eq=False, repr=False)
class FieldValue(Node):
    name: Segment
    value: Node


@dataclass(eq=False, repr=False)
class Struct(Node):
    """The literal or the pattern `Point { x, y: 0, .. }`. The `end` of its `rest` is the base, if it has one."""

    path: Path
    fields: list[FieldValue]
    rest: Range | None


@dataclass(eq=False, repr=False)
class Let(Node):
    """A `let` statement, or a function's parameter."""

    pattern: Node
    type: Node | None
    value: Node | None


@dataclass(eq=False, repr=False)
class Closure(Node):
    parameters: list[Let]
    result: Node | None
    body: Node


@dataclass(eq=False, repr=False)
class MarkedPointer(Let):
    """A kernel's parameter that is written in a marker. Its `type` is the plain pointer."""

    marker: Segment
    tile: Path | None
    """The `Tile<T, E>` that the body sees in its place."""


@dataclass(eq=False, repr=False)
class FieldDeclaration(Let):
    name: str
    """The field's name. A tuple struct's fields are named 0, 1 and so on."""
    visibility: tuple[str, ...]


@dataclass(eq=False, repr=False)
class Discard(Node):
    """`expression;`"""

    value: Node


@dataclass(eq=False, repr=False)
class Block(Node):
    statements: list[Node]
    tail: Node | None = None
    items: list[Item] = field(default_factory=list)
    label: str = ""


@dataclass(eq=False, repr=False)
class Disabled(Node):
    """A block or a `match` whose `#![cfg]` does not hold."""


@dataclass(eq=False, repr=False)
class Mended(Node):
    """The first statement of a function that had syntax errors. recovery.py says how it was parsed all the same."""

    errors: list[Diagnostic]
    guessed: list[Span]


@dataclass(eq=False, repr=False)
class If(Node):
    condition: Node
    then: Node
    otherwise: Node | None


@dataclass(eq=False, repr=False)
class Arm(Node):
    pattern: Node
    guard: Node | None
    body: Node


@dataclass(eq=False, repr=False)
class Match(Node):
    subject: Node
    arms: list[Arm]


@dataclass(eq=False, repr=False)
class Loop(Node):
    """`for pattern in head`, `while head`, or `loop`."""

    label: str
    pattern: Node | None
    head: Node | None
    body: Node
    attributes: list[Segment] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Jump(Node):
    keyword: str
    label: str
    value: Node | None


@dataclass(eq=False, repr=False)
class Binding(Node):
    """The patterns `mut name` and `name @ pattern`. A bare name is a Path, since it may be a const."""

    name: str
    pattern: Node | None


@dataclass(eq=False, repr=False)
class Either(Node):
    alternatives: list[Node]


@dataclass(eq=False, repr=False)
class Generic(Node):
    name: str
    bounds: list[Segment]
    const_type: Node | None
    default: Node | None

    @property
    def traits(self) -> list[str]:
        return [bound.name for bound in self.bounds]


@dataclass(eq=False, repr=False)
class Header(Node):
    """The header of a function, a struct, an alias or an `impl`.

    A struct's `parameters` are its fields. The type of an alias or an `impl` is its `result`.
    """

    name: str
    generics: list[Generic]
    parameters: list[Let]
    result: Node | None


def named(span: Span, *names: str) -> Path:
    return Path(span, [Segment(span, name) for name in names])


def unborrowed(node: Node) -> Node:
    return node.target if isinstance(node, Borrow) else node


def is_rest(pattern: Node) -> bool:
    return isinstance(pattern, Range) and not pattern.start and not pattern.end


def without_rest(patterns: list[Node], count: int) -> list[Node]:
    """The patterns, with `..` replaced by enough `_` to make `count` of them."""
    at = next((index for index, pattern in enumerate(patterns) if is_rest(pattern)), None)
    if at is None:
        return patterns
    return [
        *patterns[:at],
        *[named(patterns[at].span, "_")] * (count - len(patterns) + 1),
        *patterns[at + 1 :],
    ]


def show(root: Node) -> str:
    """The tree as an outline: one node a line, with its position."""
    lines, pending = [], [(root, "", 0)]
    while pending:
        node, role, depth = pending.pop()
        words, below = [type(node).__name__], []
        for name, value in vars(node).items():
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, Node):
                    below.append((part, f"{name}: ", depth + 1))
                elif isinstance(part, Item):
                    words.append(f"item={part.name or part.keyword}")
                elif name not in ("span", "digits") and part not in (None, ""):
                    words.append(f"{name}={part}")
        lines.append(f"{'  ' * min(depth, 64)}{role}{' '.join(words)} @{node.span.line}:{node.span.column}")
        pending += reversed(below)
    return "\n".join(lines) + "\n"
