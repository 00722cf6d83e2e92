"""Makes a loop carry one scalar offset, in place of a tile of pointers or indices that all move by the same step.

    for .. { load(p); p += step }      for .. { load(p + moved); moved += step }

The CPU backend then still sees which of the tile's elements are consecutive, and copies no tile in each iteration.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.dtypes import DType
from ...ir.nodes import Block, Op, Value, loop_body, loop_carried, loop_inits
from ...ir.opcodes import LOOPS, Opcode
from ...ir.types import Type
from ..shared.context import Draft, DraftRewriter, replace_ops


def carry_offsets(draft: Draft) -> Draft | None:
    loops = [loop for loop in draft.indices.having(*LOOPS) if _moves(loop)]
    for loop in loops:
        draft.context.remark(loop.span, "the loop carries how far its tiles have moved, and not the tiles")
    return replace_ops(draft, loops, _with_offsets)


def _moves(loop: Op) -> dict[int, tuple[Opcode, Value]]:
    """For each carried tile that moves by a scalar, by slot: the opcode that moves it, and that scalar."""
    moves = {}
    for slot, (carried, following) in enumerate(zip(loop_carried(loop), loop_body(loop).yields, strict=True)):
        op = following.made_by(Opcode.ADD, Opcode.SUB, Opcode.ADDPTR)
        if op is None or op.operands[0] is not carried or not op.operands[1].type.is_int:
            continue
        spread = op.operands[1].made_by(Opcode.BROADCAST)
        if spread and not spread.operands[0].shape:
            moves[slot] = op.code, spread.operands[0]
    return moves


def _with_offsets(rewriter: DraftRewriter, loop: Op) -> Sequence[Value]:
    b, moves, inits = rewriter.b, _moves(loop), rewriter.mapped(loop_inits(loop))
    counted = loop.code is Opcode.FOR
    starts = [
        b.const(0, Type(DType.I64 if init.type.is_pointer else init.dtype)) if slot in moves else init
        for slot, init in enumerate(inits)
    ]

    def tiles(carried: Sequence[Value]) -> list[Value]:
        return [
            b.apply(moves[n][0], inits[n], each) if n in moves else each for n, each in enumerate(carried)
        ]

    regions = []
    for region in loop.regions:
        args = [Value(each.type, name=each.name) for each in (*region.args[:counted], *starts)]
        with b.inside(Block(args)) as block:
            block.yields = rewriter.inline(region, [*args[:counted], *tiles(args[counted:])])
            for slot, (_, step) in moves.items() if region is loop_body(loop) else ():
                moved = args[counted + slot]
                block.yields[slot] = b.add(moved, b.cast(rewriter[step], moved.dtype))
        regions.append(block)
    b.span = loop.span
    bounds = rewriter.mapped(loop.operands[: 2 * counted])
    return tiles(b.emit(loop.code, [*bounds, *starts], None, regions, **loop.attrs))
