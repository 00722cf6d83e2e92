"""Turns a loop nest into one loop.

A rectangular nest becomes a counted loop, which Triton can pipeline across the outer iterations:

    for i in a..b {                     for _ in 0..(b - a) * (d - c) {
        before(i)                           if j == c { before(i) }
        for j in c..d { body(i, j) }        body(i, j)
        after(i)                            if j == d - 1 { after(i) }
    }                                   }

Any other nest becomes a state machine.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from ...ir import expr
from ...ir.analysis.structure import contains
from ...ir.dtypes import DType
from ...ir.loop_attributes import asked_of
from ...ir.nodes import Op, Value
from ...ir.opcodes import LOOPS, Opcode
from ...ir.types import I32, Type
from ..shared.context import DEFAULT_WARPS, Declined, Draft, DraftRewriter
from ..shared.facts import Fact
from ..shared.state_machine import StateMachine
from ..shared.vector_widths import VectorWidths

_INDEXING = frozenset({
    *(Opcode.ARANGE, Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.CAST, Opcode.ADD, Opcode.SUB, Opcode.MUL),
    *(Opcode.ADDPTR, Opcode.LT, Opcode.LE, Opcode.GT, Opcode.GE, Opcode.AND),
    *(Opcode.DIV, Opcode.REM, Opcode.MIN, Opcode.MAX, Opcode.SELECT),
})  # fmt: skip


def flatten_loops(draft: Draft) -> Draft | None:
    mode, result = draft.context.options.flatten_loops, None
    if mode == "never":
        for nest in _nests(draft):
            draft.context.decline(nest.span, "`flatten_loops` is set to `never`")
        return None
    # From the inside out, so that a rectangular nest of any depth ends as one counted loop.
    while fused := _fusable(draft, mode):
        result = draft = _Fusion(draft, fused).finish()
    if mode == "always" and _nests(draft):
        result = _Machines(draft).finish()
    return result


def _nests(draft: Draft) -> list[Op]:
    return [loop for loop in draft.indices.having(*LOOPS) if contains(loop, LOOPS)]


def _fusable(draft: Draft, mode: str) -> dict[Op, Op]:
    """The outer loops that can be fused with their inner loop now, each mapped to that loop."""
    fused, reasons = {}, []
    for outer in _nests(draft):
        try:
            fused[outer] = _rectangular_inner(draft, outer, mode)
            draft.context.remark(outer.span, "the rectangular nest is now one counted loop")
        except Declined as declined:
            reasons.append((outer.span, str(declined)))
    for span, reason in () if fused else reasons:
        draft.context.decline(span, reason if mode == "auto" else f"no counted loop, as {reason}")
    return fused


def _rectangular_inner(draft: Draft, outer: Op, mode: str) -> Op:
    indices = draft.indices
    inner, *others = [op for op in outer.walk() if op.code in LOOPS][1:]
    if others or indices.parent[inner] is not outer:
        raise Declined("the nest is not one loop directly inside another")
    if not all(loop.code is Opcode.FOR and loop.operands[0].type == I32 for loop in (outer, inner)):
        raise Declined("the nest is not two counted i32 loops")
    if mode == "auto" and not _gains_by_fusing(outer, inner):
        raise Declined("only a nest around a pipelined `dot` gains by it")
    if mode == "auto" and draft.is_specialized:
        raise Declined("its warps are specialized")
    if mode == "auto" and any(loop.attrs.get("unroll", 1) > 1 for loop in (outer, inner)):
        raise Declined("one of its loops is to be unrolled")
    descriptors = (op.result for op in outer.walk() if op.code is Opcode.TMA_DESCRIPTOR)
    if mode == "auto" and not all(indices.is_invariant(each, outer) for each in descriptors):
        raise Declined("each step would have to build a descriptor, which would stop the pipeline")
    if any(indices.host(bound) is None for bound in inner.operands[:2]):
        raise Declined("the inner loop's bounds are not the same for the whole launch")
    start, end, first, last = (indices.bounds(bound) for bound in (*outer.operands[:2], *inner.operands[:2]))
    if start is None or end is None or first is None or last is None:
        raise Declined("the outer loop's trip count is not bounded")
    trips = expr.sub(last.low, first.low)
    extremes = [expr.sub(end.high, start.low), expr.sub(start.high, end.low)]
    fits = [expr.at_most(expr.mul(count, trips), DType.I32.max) for count in (1, *extremes)]
    # The inner bounds are then computed even if the outer loop does not run.
    hoisted = [value.op for bound in inner.operands[:2] for value in indices.upstream_within(bound, outer)]
    divisors = [indices.host(op.operands[1]) for op in hoisted if op and op.can_fault]
    fits += [0 if divisor is None else expr.at_most(1, divisor) for divisor in divisors]
    if not draft.context.assume(Fact.RANGE, start.given, end.given, expr.at_most(1, trips), *fits):
        raise Declined("the inner loop may be empty, or the total trip count may overflow")
    return inner


def _gains_by_fusing(outer: Op, inner: Op) -> bool:
    """Whether fusing pays, which it does when the next tile's loads can start while this tile's result is stored."""
    return contains(inner, [Opcode.DOT]) and not contains(outer, [Opcode.BARRIER])


def _is_remade(op: Op) -> bool:
    """Whether the op is recomputed in each iteration of a fused loop.

    A descriptor cannot be carried, and a tile of indices takes many registers.
    """
    if op.code is Opcode.HINT:
        return bool(op.operands[0].op and _is_remade(op.operands[0].op))
    if any(result.type.is_descriptor for result in op.results):
        return True
    return (
        op.code in _INDEXING
        and bool(op.result.shape)
        and (op.result.type.is_pointer or not op.result.dtype.is_float)
    )


def _uniform_step(carried: Value, following: Value) -> Value | None:
    """The scalar by which a loop moves a whole tile of pointers."""
    step = following.made_by(Opcode.ADDPTR)
    spread = step.operands[1].made_by(Opcode.BROADCAST) if step and step.operands[0] is carried else None
    return spread.operands[0] if spread and not spread.operands[0].shape else None


class _Flattener(DraftRewriter):
    @cached_property
    def _consecutive_axes(self) -> dict[Value, int]:
        return VectorWidths(self.indices, 32 * (self.draft.num_warps or DEFAULT_WARPS)).consecutive_axes()

    def placeholder(self, value: Value) -> Value:
        """An initial value for a carried tile.

        Triton's analysis assumes only what also holds of that value, so zeros would make accesses scalar.
        """
        zeros = super().placeholder(value)
        if not value.shape or (axis := self._consecutive_axes.get(value)) is None:
            return zeros
        b = self.b
        ramp = b.broadcast(b.along(b.arange(value.shape[axis]), axis, value.type.rank), value.shape)
        return b.apply(Opcode.ADDPTR, zeros, ramp) if value.type.is_pointer else b.cast(ramp, value.dtype)


class _Machines(_Flattener):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code not in LOOPS or not contains(op, LOOPS):
            return self.copy(op)
        self.context.remark(op.span, "the nest is now a state machine")
        return StateMachine(self, op).build()


class _Fusion(_Flattener):
    def __init__(self, draft: Draft, fused: dict[Op, Op]) -> None:
        super().__init__(draft)
        self.fused = fused

    def rewrite(self, op: Op) -> Sequence[Value]:
        return self._fuse(op, self.fused[op]) if op in self.fused else self.copy(op)

    def _fuse(self, outer: Op, inner: Op) -> list[Value]:
        b, block, body = self.b, outer.regions[0], inner.regions[0]
        position = block.ops.index(inner)
        first, end = (self.hoisted(bound, outer) for bound in inner.operands[:2])
        before, after = block.ops[:position], block.ops[position + 1 :]
        free = {op for op in before if op.results and self.indices.can_hoist(op.results[0], outer)}
        self.rewrite_all(op for op in before if op in free)
        before = [op for op in before if op not in free]
        remade = dict.fromkeys(filter(_is_remade, before))
        made = [value for op in before if op not in remade for value in op.results]
        inits = inner.operands[2:]
        # A fixed initial value is restored after the last inner iteration. Doing that before the first would stall
        # the `dot`.
        fixed = [init.op not in before and init not in block.args for init in inits]
        # For a tile of pointers that all move by one step, carry only the distance.
        moves = [
            None if keep else _uniform_step(carried, following)
            for keep, carried, following in zip(fixed, body.args[1:], body.yields, strict=True)
        ]
        b.span = outer.span
        no_distance = b.const(0, Type(DType.I64))
        sizes = [len(outer.results), len(made)]

        def step(_: Value, i: Value, j: Value, *values: Value) -> list[Value]:
            carried, kept, running = (
                values[: sizes[0]],
                values[sizes[0] : sum(sizes)],
                list(values[sum(sizes) :]),
            )
            is_first = b.apply(Opcode.EQ, j, first)
            # The index is stepped here and not at the end, so that no load's address waits for `after`.
            i = b.select(is_first, b.add(i, 1), i)
            self.values.update(zip(block.args, [i, *carried], strict=True))

            def begin() -> list[Value]:
                self.rewrite_all(before)
                return self.mapped(made)

            kept = tuple(b.if_(is_first, begin, lambda: kept))
            self.values.update(zip(made, kept, strict=True))
            self.rewrite_all(remade)
            running = [
                v if keep else b.select(is_first, no_distance if move else self[init], v)
                for v, init, keep, move in zip(running, inits, fixed, moves, strict=True)
            ]
            given = [
                b.apply(Opcode.ADDPTR, self[init], v) if move else v
                for v, init, move in zip(running, inits, moves, strict=True)
            ]
            results = self.inline(body, [j, *given])
            self.values.update(zip(inner.results, results, strict=True))
            running = [
                b.add(v, b.cast(self[move], DType.I64)) if move else result
                for v, result, move in zip(running, results, moves, strict=True)
            ]
            b.span = outer.span
            is_last = b.apply(Opcode.EQ, j, b.sub(end, 1))
            following = b.select(is_last, first, b.add(j, 1))

            def finish() -> list[Value]:
                self.rewrite_all(after)
                restored = [
                    self[init] if keep else v for v, init, keep in zip(running, inits, fixed, strict=True)
                ]
                return [*self.mapped(block.yields), *restored]

            ended = b.if_(is_last, finish, lambda: [*carried, *running])
            return [i, following, *ended[: sizes[0]], *kept, *ended[sizes[0] :]]

        start, stop, *carried = self.mapped(outer.operands)
        running = [
            self[init] if keep else no_distance if move else self.placeholder(init)
            for init, keep, move in zip(inits, fixed, moves, strict=True)
        ]
        state = [b.sub(start, 1), first, *carried, *map(self.placeholder, made), *running]
        total = b.mul(b.sub(stop, start), b.sub(end, first))
        attrs = asked_of(outer) | asked_of(inner)
        if contains(outer, [Opcode.BARRIER]):  # A pipeline would move loads past it.
            attrs["stages"] = 1
        return b.for_(b.const(0), total, state, step, **attrs)[2 : 2 + sizes[0]]
