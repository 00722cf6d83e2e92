"""Emulates teenygrad's `#[kernel]` and `#[tiled_kernel]` macros: markers such as `In<..>`, and `Tile` parameters."""

from __future__ import annotations

from dataclasses import replace

from ..ir.codes import Code
from ..ir.diagnostics import Span
from ..ir.errors import error
from . import syntax
from .items import Item
from .syntax import MarkedPointer, Node, Path, Segment, named

MARKERS = {"In": "In", "InPtr": "In", "Out": "Out", "OutPtr": "Out", "InOut": "InOut", "InOutPtr": "InOut"}
"""Each spelling, with its meaning."""


def with_plain_pointers(kernel: Item, header: syntax.Header) -> syntax.Header:
    header = replace(header, parameters=[_unmarked(kernel, parameter) for parameter in header.parameters])
    for _, tile in _tiles(header)[:1]:
        has_count = any(
            _name_of(each.pattern) == "n_elements" and _name_of(each.type) == "i32"
            for each in header.parameters
        )
        has_size = any(generic.name == "BLOCK_SIZE" and generic.const_type for generic in header.generics)
        needs = ["`const BLOCK_SIZE: i32`"] * (not has_size) + ["a parameter `n_elements: i32`"] * (
            not has_count
        )
        if needs:
            message = f"`{header.name}` has a `Tile` parameter, so it must declare {' and '.join(needs)}"
            notes = ["a program's tile is its `BLOCK_SIZE` elements, as far as they are below `n_elements`"]
            raise error(Code.BAD_SIGNATURE, message, tile.span, notes=notes)
    return header


def _name_of(node: Node | None) -> str:
    return node.name if isinstance(node, Path | syntax.Binding) else ""


def _unmarked(kernel: Item, parameter: syntax.Let) -> syntax.Let:
    """The parameter with any marker unwrapped from its type. Only the last segment of a marker's path counts."""
    match parameter.type:
        case Path(segments=[*_, Segment(name="Option", arguments=[held]) as option]) as written:
            marked = _unmarked(kernel, replace(parameter, type=held))
            if not isinstance(marked, MarkedPointer) or not marked.type:
                return parameter
            if marked.tile:
                raise error(Code.BAD_SIGNATURE, "a `Tile` parameter cannot be optional", written.span)
            return replace(marked, type=replace(written, segments=[replace(option, arguments=[marked.type])]))
        case Path(segments=[*_, Segment(arguments=[Path(segments=[*_, last]) as inner]) as marker]) if (
            marker.name in MARKERS and last.name in ("Pointer", "Tile")
        ):
            plain = MarkedPointer(
                parameter.span, parameter.pattern, inner, None, Segment(marker.span, marker.name), None
            )
        case _:
            return parameter
    if last.name == "Pointer":
        return plain
    if not kernel.attribute("tiled_kernel"):
        help = "mark the function with `#[tiled_kernel]`"
        raise error(Code.BAD_SIGNATURE, "a `#[kernel]` cannot have a `Tile` parameter", inner.span, help=help)
    if len(last.arguments) != 2:
        raise error(Code.ARGUMENT_COUNT, "`Tile` takes 2 generic arguments, as in `Tile<T, f32>`", inner.span)
    ops, element = last.arguments
    pointer = Path(inner.span, [Segment(last.span, "Pointer", [element])], ops)
    return replace(plain, type=pointer, tile=None if MARKERS[marker.name] == "InOut" else inner)


def _tiles(header: syntax.Header) -> list[tuple[MarkedPointer, Path]]:
    """The `Tile` parameters, with those marked `In` first."""
    found = [(each, each.tile) for each in header.parameters if isinstance(each, MarkedPointer) and each.tile]
    return sorted(found, key=lambda pair: MARKERS[pair[0].marker.name] != "In")


def with_tiles(header: syntax.Header, body: syntax.Block) -> syntax.Block:
    """The body, after statements that define the locals of its `Tile` parameters.

    Those statements have their parameter's span.
    """
    tiles = _tiles(header)
    if not tiles:
        return body
    first, first_tile = tiles[0]
    w = _Writer(first.span, first_tile)
    lanes = w.op("arange", syntax.Literal(first.span, 0), w.name("BLOCK_SIZE"))
    statements = [
        w.let("pid", w.op("program_id", w.name("Axis", "X"))),
        w.let("block_start", syntax.Binary(first.span, "*", w.name("pid"), w.name("BLOCK_SIZE"))),
        w.let("offsets", syntax.Binary(first.span, "+", lanes, w.name("block_start"))),
        w.let("in_bounds", w.method("offsets", "lt", "n_elements")),
    ]
    for parameter, tile in tiles:
        w, name = _Writer(parameter.span, tile), _name_of(parameter.pattern)
        if name not in ("", "_"):
            addresses = w.method(name, "add_offsets", "offsets")
            is_loaded = MARKERS[parameter.marker.name] == "In"
            value = w.tile(w.op("load", addresses, w.mask()) if is_loaded else addresses)
            statements.append(syntax.Let(parameter.span, parameter.pattern, None, value))
    return syntax.Block(body.span, statements, body)


class _Writer:
    def __init__(self, span: Span, tile: Path) -> None:
        self._span, self._tile = span, tile

    def name(self, *names: str) -> Path:
        return named(self._span, *names)

    def let(self, name: str, value: Node) -> Node:
        return syntax.Let(self._span, self.name(name), None, value)

    def op(self, name: str, *arguments: Node) -> Node:
        ops = self._tile.segments[-1].arguments[0]
        return syntax.Call(self._span, replace(self.name(name), base=ops), list(arguments))

    def method(self, receiver: str, name: str, argument: str) -> Node:
        return syntax.MethodCall(
            self._span, self.name(receiver), Segment(self._span, name), [self.name(argument)]
        )

    def mask(self) -> Node:
        return syntax.Call(self._span, self.name("Some"), [self.name("in_bounds")])

    def tile(self, tensor: Node) -> Node:
        path = named(self._tile.span, *(segment.name for segment in self._tile.segments))
        values = {"tensor": tensor, "mask": self.mask()}
        fields = [
            syntax.FieldValue(self._span, Segment(self._span, name), each) for name, each in values.items()
        ]
        return syntax.Struct(self._span, path, fields, None)
