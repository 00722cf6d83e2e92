"""Joins two consecutive loops that differ only in their indices and in a mask, as in causal attention.

Each loop would fill a software pipeline of its own, and the tensor cores idle until its first tiles arrive. The mask
goes under a branch, so the iterations that had none still skip it.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from ...ir import expr
from ...ir.analysis.indices import Indices
from ...ir.nodes import Op, Value, loop_body, loop_carried, loop_inits
from ...ir.opcodes import Opcode
from ...ir.rewrite import has_effect
from ...ir.types import I32
from ..shared import cost_model
from ..shared.context import Declined, Draft, DraftRewriter
from ..shared.facts import Fact

_MOST_OPS = 200
_MOST_TRIPS = 2**30 - 1

_Pair = tuple[Value, Value]


def join_loops(draft: Draft) -> Draft | None:
    indices, joins = draft.indices, dict[Op, _Join]()
    for first, second in itertools.pairwise(indices.having(Opcode.FOR)):
        is_continued = first.results and first.results == loop_inits(second)
        if not is_continued or first in joins or not cost_model.can_branch_beside_products(draft, first):
            continue
        with draft.attempt(second.span):
            join = _Join(indices, first, second)
            if not draft.context.assume(Fact.RANGE, _is_short(indices, first), _is_short(indices, second)):
                raise Declined("together they may have too many turns to count")
            draft.context.remark(second.span, "the loop is joined to the one before it")
            joins[second] = join
    return _Joining(draft, joins).finish() if joins else None


def _is_short(indices: Indices, loop: Op) -> expr.Expr:
    start, end = map(indices.bounds, loop.operands[:2])
    if start is None or end is None or loop.operands[0].type != I32:
        return 0
    extremes = expr.sub(end.high, start.low), expr.sub(start.high, end.low)
    return expr.all_of(start.given, end.given, *(expr.at_most(each, _MOST_TRIPS) for each in extremes))


class _Join:
    """Pairs each value of the first loop's body with its counterpart in the second's."""

    def __init__(self, indices: Indices, first: Op, second: Op) -> None:
        self.indices, self.loops = indices, (first, second)
        bodies = [loop_body(loop) for loop in self.loops]
        if any(
            len(body.ops) > _MOST_OPS or any(op.regions or has_effect(op) for op in body.ops)
            for body in bodies
        ):
            raise Declined("the loops do more than load and compute")
        shift = len(indices.function.params)
        between = indices.ops[
            indices.position[first] - shift + len(bodies[0].ops) + 1 : indices.position[second] - shift
        ]
        if (
            indices.block.get(first) is not indices.block.get(second)
            or first.attrs != second.attrs
            or any(has_effect(op) for op in between)
            or any(indices.users[value] != [second] for value in first.results)
        ):
            raise Declined("something comes between the loops")
        fixed = [*loop_carried(first), *loop_carried(second)]
        fixed += [
            value
            for body in bodies
            for op in body.ops
            for value in op.results
            if not op.is_pure or op.can_fault
        ]
        self._tied = indices.downstream(
            fixed, lambda value: any(indices.is_inside(value, x) for x in self.loops)
        )
        """The rest can be worked out in any turn, from the index."""
        self.carried = list(zip(loop_carried(first), loop_carried(second), strict=True))
        self.yields = list(zip(bodies[0].yields, bodies[1].yields, strict=True))
        self.sources: dict[_Pair, list[_Pair]] = {}
        """An empty list stands for scalars that each loop works out for itself."""
        self.masked: dict[_Pair, int] = {}
        """For a pair in which one value is the other with a mask, which of the two has the mask."""
        for pair in self.yields:
            self._match(pair)
        costly = Counter(value for pair in self.sources if pair not in self.masked for value in pair)
        if any(
            n > 1 and value.made_by(Opcode.DOT, Opcode.LOAD, Opcode.DESCRIPTOR_LOAD)
            for value, n in costly.items()
        ):
            raise Declined("the loops differ in more than their indices and a mask")

    def _match(self, pair: _Pair) -> None:
        a, b = pair
        if len(self.sources) > 2 * _MOST_OPS:
            raise Declined("the loops are too long to compare")
        if a is b or pair in self.sources or pair in self.carried:
            return
        if a.type == b.type and not a.shape and not a.type.is_descriptor and self._tied.isdisjoint(pair):
            self.sources[pair] = []
            return
        ops = [
            value.op if self.indices.is_inside(value, x) else None
            for value, x in zip(pair, self.loops, strict=True)
        ]
        # One of the pair may be computed before its loop, while the other is computed inside.
        can_move = all(
            op or (value.op and value.op.is_pure and not value.op.can_fault)
            for op, value in zip(ops, pair, strict=True)
        )
        if a.type == b.type and a.op and b.op and can_move and _are_alike(a.op, b.op):
            self.sources[pair] = list(zip(a.op.operands, b.op.operands, strict=True))
        else:
            side, kept = next(self._masks(ops), (0, None))
            if kept is None:
                raise Declined("the loops differ in more than their indices and a mask", b.op)
            self.masked[pair], self.sources[pair] = side, [(a, kept) if side else (kept, b)]
        for source in self.sources[pair]:
            self._match(source)

    def _masks(self, ops: Sequence[Op | None]) -> Iterator[tuple[int, Value]]:
        for side, op in enumerate(ops):
            kept = [value for value in op.operands if value in self._tied] if op else []
            if op and op.code is Opcode.SELECT and len(kept) == 1 and kept[0] is not op.operands[0]:
                yield side, kept[0]


def _are_alike(a: Op, b: Op) -> bool:
    types = [[value.type for value in op.operands] for op in (a, b)]
    return (
        a.code is b.code
        and repr(a.attrs) == repr(b.attrs)
        and types[0] == types[1]
        and len(a.results) == 1
        and not a.regions
    )


class _Joining(DraftRewriter):
    def __init__(self, draft: Draft, joins: dict[Op, _Join]) -> None:
        super().__init__(draft)
        self.joins = joins
        self.firsts = {join.loops[0] for join in joins.values()}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.firsts:
            return self.mapped(loop_inits(op))
        if op not in self.joins:
            return self.copy(op)
        b, join = self.b, self.joins[op]
        (start, end), (restart, last) = (self.mapped(loop.operands[:2]) for loop in join.loops)
        early, late = (b.apply(Opcode.MAX, b.sub(*ends), 0) for ends in ((end, start), (last, restart)))

        def turn(number: Value, *carried: Value) -> list[Value]:
            indices = b.add(start, number), b.add(restart, b.sub(number, early))
            return self._turn(join, b.less(number, early), indices, carried)

        return b.for_(b.const(0), b.add(early, late), self.mapped(loop_inits(op)), turn, **op.attrs)

    def _turn(
        self, join: _Join, is_first: Value, indices: Sequence[Value], carried: Sequence[Value]
    ) -> list[Value]:
        b, position = self.b, self.indices.position
        made = dict(zip(join.carried, carried, strict=True))

        def own(side: int, value: Value) -> Value:
            """The value, as the loop on that side computes it from its index."""
            self.values[loop_body(join.loops[side]).args[0]] = indices[side]
            return self.hoisted(value, join.loops[side])

        def masked(side: int, select: Op, kept: Value, new: Value) -> Value:
            def applied() -> list[Value]:
                return self.copy(
                    select, [new if value is kept else own(side, value) for value in select.operands]
                )

            return b.if_(is_first, *((lambda: [new], applied) if side else (applied, lambda: [new])))[0]

        for pair in sorted(join.sources, key=lambda pair: [position[x.op] if x.op else 0 for x in pair]):
            sources = [made.get(source) or self[source[0]] for source in join.sources[pair]]
            op = pair[side := join.masked.get(pair, 0)].op
            b.span = op.span if op else b.span
            if op and pair in join.masked:
                made[pair] = masked(side, op, join.sources[pair][0][side], sources[0])
            elif op and (sources or pair[0].shape):
                (made[pair],) = self.copy(op, sources)
            else:
                made[pair] = b.select(is_first, own(0, pair[0]), own(1, pair[1]))
        return [made.get(pair) or self[pair[0]] for pair in join.yields]
