"""Builds the LLVM module of one step: a loop over programs, and in it each op in turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir.analysis.dataflow import last_uses
from ...ir.native import Outcome
from ...ir.nodes import Block, Op
from ...ir.opcodes import DERIVATIVE_MARKS, ELEMENTWISE, Opcode
from . import accesses, control, dots, reductions, statements
from .arithmetic.ops import number
from .elementwise import elementwise
from .frame import Frame
from .keeping import kept_ops
from .line_table import LineTable
from .llvm import I32, I64
from .places import Place
from .ramps import Chunk
from .tiles import Lazy, Reader, Tile, Tiles, is_scalar, rooms_of
from .views import VIEWS, transposed_in_blocks


def _elementwise(tiles: Tiles, op: Op) -> list[Tile]:
    operands = [tiles[operand] for operand in op.operands]
    if all(map(is_scalar, operands)):
        return [elementwise(tiles.frame, op, operands, 1)]

    def at(reader: Reader, place: Place) -> Chunk:
        return elementwise(
            tiles.frame, op, [reader.chunk(operand, place) for operand in operands], place.lanes
        )

    return [Lazy(at, rooms_of(*operands))]


LOWERINGS: dict[Opcode, Callable[[Tiles, Op], list[Tile]]] = {
    Opcode.CONST: lambda tiles, op: [number(op.attrs["value"], op.result.dtype)],
    Opcode.PROGRAM_ID: lambda tiles, op: [tiles.frame.program_ids[op.attrs["axis"]]],
    Opcode.NUM_PROGRAMS: lambda tiles, op: [tiles.frame.grid[op.attrs["axis"]]],
    **dict.fromkeys(ELEMENTWISE - DERIVATIVE_MARKS, _elementwise),
    **VIEWS,
    Opcode.GATHER: reductions.gather,
    Opcode.HISTOGRAM: reductions.histogram,
    Opcode.REDUCE: reductions.reduce,
    Opcode.FOLD: reductions.fold,
    Opcode.SCAN: reductions.scan,
    Opcode.ITEM: accesses.item,
    Opcode.DOT: dots.dot,
    Opcode.LOAD: accesses.load,
    Opcode.STORE: accesses.store,
    Opcode.ATOMIC: accesses.atomic,
    Opcode.ATOMIC_CAS: accesses.atomic,
    Opcode.PRIVATE: accesses.private,
    Opcode.PREFETCH: accesses.prefetch,
    Opcode.HINT: statements.hint,
    Opcode.ASSUME: statements.require,
    Opcode.ASSERT: statements.require,
    Opcode.PRINT: statements.print_,
    Opcode.BARRIER: lambda tiles, op: [],  # A program is one thread.
}
CONTROL = {Opcode.IF: control.if_, Opcode.FOR: control.for_, Opcode.WHILE: control.while_}


def lower(frame: Frame, lines: LineTable | None = None) -> None:
    b, body = frame.b, frame.structure.function.body
    width, height = (b.zext(size, I64) for size in frame.grid[:2])
    with b.if_then(b.icmp_signed(">=", frame.first, frame.end), likely=False):
        b.ret(I32(Outcome.DONE))
    row = b.udiv(frame.first, width)
    ids = [
        b.trunc(id_, I32) for id_ in (b.urem(frame.first, width), b.urem(row, height), b.udiv(row, height))
    ]
    with b.loop([frame.first, *ids]) as loop:
        frame.program, *frame.program_ids = loop.carried
        frame.spend(I64(control.work_of(body.ops, b.processor.lanes)))
        _Lowering(frame, lines).inline(body, list(frame.params.values()))
        loop.next, carry = [b.add(frame.program, I64(1))], I32(1)
        for id_, size in zip(frame.program_ids, frame.grid, strict=True):
            following = b.add(id_, carry)
            wraps = b.icmp_signed("==", following, size)
            loop.next.append(b.select(wraps, I32(0), following))
            carry = b.zext(wraps, I32)
        loop.go_on_if(b.icmp_signed("<", loop.next[0], frame.end))
    accesses.finish_streams(frame)
    b.ret(I32(Outcome.DONE))


class _Lowering:
    def __init__(self, frame: Frame, lines: LineTable | None) -> None:
        self.tiles, self.workspace, self.lines = Tiles(frame), frame.workspace, lines
        self.kept = kept_ops(frame.structure, self.tiles.lanes)
        self.dying = last_uses(frame.structure.function.body)

    def inline(self, block: Block, args: Sequence[Tile]) -> None:
        of, older = self.tiles.of, len(self.workspace.taken)
        of.update(zip(block.args, args, strict=True))
        for op in block.ops:
            of.update(zip(op.results, self._located(op), strict=True))
            for value in self.dying[op]:
                del of[value]
            for region in op.regions:
                for value in (*region.args, *(result for inner in region.ops for result in inner.results)):
                    of.pop(value, None)
            if len(self.workspace.taken) > older:
                self.workspace.release(older, set(rooms_of(*of.values())))

    def _located(self, op: Op) -> list[Tile]:
        """Lowers the op with its source line. A lazy tile keeps that line, although its reader emits its code later."""
        if (lines := self.lines) is None:
            return self._lower(op)

        def with_line(tile: Lazy) -> Lazy:
            def at(reader: Reader, place: Place) -> Chunk:
                with lines.at(op.span):
                    return tile.at(reader, place)

            return Lazy(at, tile.rooms)

        with lines.at(op.span):
            made = self._lower(op)
        older = [self.tiles.of.get(operand) for operand in op.operands]
        return [
            with_line(tile) if isinstance(tile, Lazy) and not any(tile is each for each in older) else tile
            for tile in made
        ]

    def _lower(self, op: Op) -> list[Tile]:
        tiles = self.tiles
        if op.code in CONTROL:
            return CONTROL[op.code](tiles, op, self.inline)
        made = LOWERINGS[op.code](tiles, op)
        is_kept = op in self.kept or not any(result.shape for result in op.results)
        if not is_kept or not any(isinstance(tile, Lazy) for tile in made):
            return made
        if op.code is Opcode.TRANSPOSE and (stored := transposed_in_blocks(tiles, op)):
            return [tiles.settled(stored, op.result.type)]
        return tiles.make(op.results, lambda reader, place: [reader.chunk(tile, place) for tile in made])
