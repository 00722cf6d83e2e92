"""Rewrites any loop nest as one `while` over its straight-line pieces.

    while state != DONE { if state == 0 { ..; state = 1 }  if state == 1 { ..; state = c ? 2 : 4 }  .. }

The pieces stand in source order, so a step forward is taken in the same iteration. Each runs only when
the source would have run it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from ...ir.analysis.structure import contains
from ...ir.nodes import Op, Value, loop_carried, loop_inits
from ...ir.opcodes import LOOPS, Opcode
from .context import DraftRewriter

_DONE = -1


@dataclass(eq=False)
class _Piece:
    ops: list[Op] = field(default_factory=list)
    moves: list[tuple[Value, Value]] = field(default_factory=list)
    """Variables and their new values, assigned together after the ops."""
    counts: Value | None = None
    """A loop index that goes up by one."""
    condition: Sequence[Value] = ()
    """What the piece branches on after its moves: nothing, a bool, or an index and the end that it must be below."""
    then: _Piece | None = None
    otherwise: _Piece | None = None


class StateMachine:
    def __init__(self, rewriter: DraftRewriter, nest: Op) -> None:
        self.rewriter, self.b, self.nest = rewriter, rewriter.b, nest
        self.pieces = [_Piece()]
        self.variable_of: dict[Value, Value] = {}
        """The values that are aliases of a variable, as a loop's results are of its carried values."""
        self._add(nest)

    def _start_piece(self) -> _Piece:
        self.pieces.append(_Piece())
        return self.pieces[-1]

    def _add(self, op: Op) -> None:
        if op.code in LOOPS:
            self._add_loop(op)
        elif op.code is Opcode.IF and contains(op, LOOPS):
            self._add_branches(op)
        else:
            self.pieces[-1].ops.append(op)

    def _add_all(self, ops: list[Op]) -> _Piece:
        for op in ops:
            self._add(op)
        return self.pieces[-1]

    def _add_branches(self, op: Op) -> None:
        fork = self.pieces[-1]
        fork.condition = op.operands
        starts, ends = [], []
        for region in op.regions:
            starts.append(self._start_piece())
            ends.append(self._add_all(region.ops))
            ends[-1].moves = list(zip(op.results, region.yields, strict=True))
        fork.then, fork.otherwise = starts
        ends[0].then = ends[1].then = self._start_piece()

    def _add_loop(self, op: Op) -> None:
        carried, body = loop_carried(op), op.regions[-1]
        self.variable_of.update(zip(op.results, carried, strict=True))
        entry = self.pieces[-1]
        entry.moves = list(zip(carried, loop_inits(op), strict=True))
        first = entry.then = self._start_piece()
        if op.code is Opcode.WHILE:
            self.variable_of.update(zip(op.regions[0].args, carried, strict=True))
            test = self._add_all(op.regions[0].ops)
            test.condition = op.regions[0].yields
            test.then = self._start_piece()
        last = self._add_all(body.ops)
        last.moves, last.then = list(zip(carried, body.yields, strict=True)), first
        after = self._start_piece()
        if op.code is Opcode.WHILE:
            test.otherwise = after
        else:
            index = last.counts = body.args[0]
            entry.moves.append((index, op.operands[0]))
            entry.condition = last.condition = (index, op.operands[1])
            entry.otherwise = last.otherwise = after

    def _reads(self, piece: _Piece) -> list[Value]:
        values = [source for _, source in piece.moves] + list(piece.condition)
        for op in (inner for outer in piece.ops for inner in outer.walk()):
            values += op.operands + [value for region in op.regions for value in region.yields]
        # A descriptor cannot be carried, so it is made again from its parts.
        return values + [part for v in values if v.type.is_descriptor and v.op for part in v.op.operands]

    def build(self) -> list[Value]:
        b = self.b
        home = {result: piece for piece in self.pieces for op in piece.ops for result in op.results}
        assigned: dict[_Piece, dict[Value, None]] = {
            piece: dict.fromkeys(
                [variable for variable, _ in piece.moves] + ([piece.counts] if piece.counts else [])
            )
            for piece in self.pieces
        }
        self.remade: dict[_Piece, dict[Op, None]] = {piece: {} for piece in self.pieces}
        for piece in self.pieces:
            for value in self._reads(piece):
                if home.get(value, piece) is piece:
                    continue
                if value.op is not None and (value.type.is_descriptor or value.op.code is Opcode.CONST):
                    self.remade[piece][value.op] = None
                else:
                    assigned[home[value]][value] = None
        variables = list(dict.fromkeys(variable for each in assigned.values() for variable in each))

        def iteration(state: Value, *values: Value) -> list[Value]:
            current = dict(zip(variables, values, strict=True))
            for number, piece in enumerate(self.pieces):
                changed = list(assigned[piece])
                kept = [state, *(current[variable] for variable in changed)]
                run = partial(self._run, piece, current, changed)
                state, *updated = b.if_(b.apply(Opcode.EQ, state, number), run, kept.copy)
                current.update(zip(changed, updated, strict=True))
            return [state, *current.values()]

        inits = [b.const(0), *map(self.rewriter.placeholder, variables)]
        _, *final = b.while_(inits, lambda state, *_: b.apply(Opcode.NE, state, _DONE), iteration)
        return [final[variables.index(self.variable_of[result])] for result in self.nest.results]

    def _run(self, piece: _Piece, current: dict[Value, Value], changed: list[Value]) -> list[Value]:
        b, rewriter = self.b, self.rewriter
        rewriter.values.update(current)
        rewriter.values.update({alias: current[variable] for alias, variable in self.variable_of.items()})
        rewriter.rewrite_all(sorted(self.remade[piece], key=lambda op: op.code is not Opcode.CONST))
        rewriter.rewrite_all(piece.ops)
        b.span = self.nest.span
        # A condition is read as it was before the moves, but for the loop index that they set.
        condition = rewriter.mapped(piece.condition)
        rewriter.values.update({variable: rewriter[source] for variable, source in piece.moves})
        if piece.counts:
            rewriter.values[piece.counts] = b.add(current[piece.counts], 1)
        then, otherwise = (
            b.const(self.pieces.index(p) if p else _DONE) for p in (piece.then, piece.otherwise)
        )
        if len(condition) == 2:
            condition = [b.less(rewriter[piece.condition[0]], condition[1])]
        return [b.select(condition[0], then, otherwise) if condition else then, *rewriter.mapped(changed)]
