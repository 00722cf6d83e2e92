"""Shares a long loop's iterations among more programs, as split-K does, along a grid axis that the kernel does not use.

The iterations must not conflict in memory, and may carry only sums and induction variables. If the kernel just adds
those sums to memory atomically, each piece adds its own. Otherwise the pieces leave partial sums in scratch memory,
and a further step adds them up in a fixed order and does the rest of the kernel.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.dependence import describe
from ...ir.analysis.structure import contains, largest_tile
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.nodes import Op, Value, loop_body
from ...ir.opcodes import ACCESSES, LOOPS, WRITES, Combine, Opcode
from ...ir.plans import GRID_LIMITS, Scratch
from ...ir.rewrite import has_effect
from ...ir.types import I32, Type, pointer_to
from ..shared import cost_model
from ..shared.aliasing import (
    MOST_ACCESSES_PAIRED,
    apart_across_iterations,
    programs_communicate,
    share_no_buffer,
)
from ..shared.context import Declined, Draft, DraftRewriter
from ..shared.cost_model import MOST_PARTIAL_SUMS
from ..shared.facts import Fact
from .combine_atomics import is_combinable
from .defer_sums import is_linear


class _Sum(NamedTuple):
    """What the rest of the kernel needs of a carried sum: its value after the reductions that follow the loop."""

    reductions: list[Op]
    value: Value


class _Split(NamedTuple):
    loop: Op
    before: list[Op]
    after: list[Op]
    axis: int
    pieces: Expr
    trips_each: Expr
    finishes: bool
    """Whether each piece can do the rest of the kernel by itself."""
    sums: list[_Sum]
    """The sums that have to pass through scratch memory."""
    most_pieces: int
    steps: dict[int, Op]
    """The op that advances each induction variable, by slot.

    A piece computes their values at its own first iteration.
    """


def split_loops(draft: Draft, added: int = 0) -> list[Draft] | None:
    """Splits the draft's first loop. `added` counts the steps that splitting earlier loops has already added."""
    loop = next((op for op in draft.function.body.ops if op.code in LOOPS or contains(op, LOOPS)), None)
    if loop is None:
        return None
    with draft.attempt(loop.span):
        return _steps(draft, _plan(draft, loop), added)
    return None


def _steps(draft: Draft, split: _Split, added: int) -> list[Draft]:
    # If the rest were split too, each of its pieces would add up all the partial sums again. So the totals get their
    # own step.
    has_totals = bool(split.sums) and any(op.code in LOOPS for op in split.after)
    added += 0 if split.finishes else 1 + has_totals
    cost_model.require_steps(draft, added)
    rest = "" if split.finishes else ", and a further step does the rest"
    draft.context.remark(
        split.loop.span, f"its iterations are shared among programs along grid axis {'XYZ'[split.axis]}{rest}"
    )
    if split.finishes:
        return [_Pieces(draft, split, []).finish()]

    partials = [_scratch(draft, "partial_sums", value, split.most_pieces) for _, value in split.sums]
    drafts = [_Pieces(draft, split, partials).finish()]
    totals = [_scratch(draft, "sums", value, 1) for _, value in split.sums] if has_totals else []
    if totals:
        drafts.append(_Totals(draft, split, partials, totals).finish())
    remainder = _Remainder(draft, split, partials, totals).finish()
    return drafts + (split_loops(remainder, added) or [remainder])


def _scratch(draft: Draft, stem: str, value: Value, copies: int) -> Scratch:
    elements = expr.mul(draft.programs, copies * value.type.size)
    draft.context.scratch.append(Scratch(draft.context.fresh_name(stem), str(value.dtype), elements))
    return draft.context.scratch[-1]


def _accesses(ops: Sequence[Op]) -> list[Op]:
    return [inner for op in ops for inner in op.walk() if inner.code in ACCESSES]


def _acts(op: Op) -> bool:
    return any(has_effect(inner) and inner.code is not Opcode.HINT for inner in op.walk())


def _plan(draft: Draft, loop: Op) -> _Split:
    indices, context, ops = draft.indices, draft.context, draft.function.body.ops
    before, after = ops[: ops.index(loop)], ops[ops.index(loop) + 1 :]
    bounds = [known for bound in loop.operands[:2] if (known := indices.host(bound)) is not None]
    if loop.code is not Opcode.FOR or len(bounds) < 2 or loop.operands[0].type != I32:
        raise Declined("it is not a counted loop that every program runs alike")
    if programs_communicate(draft):
        raise Declined("programs synchronise with one another")
    if contains(loop, [Opcode.DOT]):
        raise Declined("a loop around a `dot` is left whole for its pipeline")
    steps = {
        slot: step
        for slot, result in enumerate(loop.results)
        if not indices.users[result] and (step := indices.fixed_step(loop, slot))
    }
    totals = {slot: result for slot, result in enumerate(loop.results) if slot not in steps}
    if any(
        indices.added_terms(loop, slot) is None or loop.operands[2 + slot].constant != 0 for slot in totals
    ):
        raise Declined("it carries a value that is neither a sum from zero nor moved by fixed steps")
    if any(_acts(op) and op.results and any(indices.users[r] for r in op.results) for op in before):
        raise Declined("it depends on earlier code that cannot be run twice")
    used_axes = {op.attrs["axis"] for op in indices.having(Opcode.PROGRAM_ID)}
    axis = next((axis for axis in (2, 1) if axis not in used_axes), None)
    if axis is None:
        raise Declined("the kernel uses the whole grid")

    finishes = _only_adds_sums(loop, after)
    if not finishes and not context.has_host:
        raise Declined("the rest of the kernel would need a launch of its own")
    sums = [] if finishes else [_reduced(draft, result) for result in totals.values()]
    largest = max((value.type.size for _, value in sums), default=1)
    if largest > MOST_PARTIAL_SUMS or any(value.dtype.bits < 32 for _, value in sums):
        raise Declined("its sums are too large, or too narrow, to pass through memory")
    trips, columns = expr.sub(bounds[1], bounds[0]), cost_model.column_axis(draft) is not None
    length = context.loop_lengths.get(trips, expr.mul(trips, largest_tile(loop.walk())))
    if finishes:
        pays = context.pays(cost_model.is_long(length))
    else:
        pays = context.pays(cost_model.worth_more_launches(draft.programs, length, columns=columns))
    if not pays:
        raise Declined("the grid is large enough for the loop's length")

    inside = [describe(indices, op) for op in _accesses([loop])]
    if len(inside) > MOST_ACCESSES_PAIRED:
        raise Declined("it has too many accesses to compare")
    first = _accesses(before)
    apart = [apart_across_iterations(draft, a, b, loop) for i, a in enumerate(inside) for b in inside[i:]]
    apart.append(share_no_buffer(draft, first, _accesses([loop])))
    apart.append(_reads_miss_writes(draft, first))
    if finishes:
        apart.append(share_no_buffer(draft, _accesses([*before, loop]), _accesses(after)))
        apart.append(_reads_miss_writes(draft, _accesses(after)))
    if not context.assume(Fact.APART, *apart):
        raise Declined("its iterations may touch the same memory as one another, or as the code around them")
    fits = [
        expr.at_most(1, trips),
        expr.at_most(trips, 2**30),
        expr.at_most(expr.apply("abs", bounds[0]), 2**29),
    ]
    if not finishes:
        fits.append(expr.at_most(draft.programs, 2**16))
    if not context.assume(Fact.RANGE, expr.equal(draft.grid[axis], 1), *fits):
        raise Declined("it may be empty, or the grid has no axis to spare")

    wanted = cost_model.pieces_wanted(draft.programs, columns=columns, sums=bool(totals))
    most = min(MOST_PARTIAL_SUMS, cost_model.SUMMING_BLOCK // largest) if sums else GRID_LIMITS[axis]
    trips_each = expr.cdiv(trips, expr.apply("min", wanted, most))
    pieces = expr.cdiv(trips, trips_each)
    return _Split(loop, before, after, axis, pieces, trips_each, finishes, sums, most, steps)


def _reads_miss_writes(draft: Draft, accesses: list[Op]) -> Expr:
    writes = [op for op in accesses if op.code in WRITES]
    return share_no_buffer(draft, writes, [op for op in accesses if op.code not in WRITES])


def _only_adds_sums(loop: Op, after: list[Op]) -> bool:
    """Whether all that follows the loop is atomic additions of its sums."""
    linear, tainted = set(loop.results), set(loop.results)
    for op in after:
        if _acts(op):
            if (
                not is_combinable(op)
                or op.operands[1] not in linear
                or tainted & {op.operands[0], op.operands[2]}
            ):
                return False
        elif op.regions or tainted.intersection(op.operands):
            tainted.update(op.results)
            if (is_linear(op) or op.code is Opcode.ADD) and linear.issuperset(op.operands):
                linear.update(op.results)
    return True


def _reduced(draft: Draft, value: Value) -> _Sum:
    reductions = []
    while len(users := draft.indices.users[value]) == 1 and users[0] not in draft.indices.parent:
        if users[0].code is not Opcode.REDUCE or not is_linear(users[0]):
            break
        reductions.append(users[0])
        value = users[0].result
    return _Sum(reductions, value)


class _Step(DraftRewriter):
    def __init__(
        self, draft: Draft, split: _Split, partials: list[Scratch], grid: Sequence[Expr] | None = None
    ) -> None:
        super().__init__(draft, grid)
        self.split, self.partials = split, partials

    def pointers(self, scratch: Scratch, like: Value, copies: int = 1, copy: Value | int = 0) -> Value:
        """Pointers to one of the scratch copies of a sum that belong to this program of the original grid."""
        b, number, size = self.b, self.b.const(0), like.type.size
        for axis in (2, 1, 0):
            if axis != self.split.axis:
                number = b.add(b.mul(number, b.one(Opcode.NUM_PROGRAMS, axis=axis)), self.program_id(axis))
        buffer = self.param(scratch.name, pointer_to(like.dtype))
        start = b.apply(Opcode.ADDPTR, buffer, b.mul(b.add(b.mul(number, copies), copy), size))
        return b.apply(Opcode.ADDPTR, start, b.arange(size)) if size > 1 else start

    def store(self, pointers: Value, value: Value) -> None:
        self.b.emit(
            Opcode.STORE, [pointers, self.b.reshape(value, pointers.shape), self.b.mask(True, pointers.shape)]
        )

    def load(self, pointers: Value, mask: Value) -> Value:
        zeros = self.b.const(0, Type(pointers.dtype, pointers.shape))
        return self.b.one(Opcode.LOAD, [pointers, self.b.broadcast(mask, pointers.shape), zeros])

    def sums(self) -> Iterator[tuple[int, Value]]:
        """Each sum with its slot.

        Ops that the caller builds for it get the source position of the op that finished that sum.
        """
        for slot, (reductions, value) in enumerate(self.split.sums):
            loop = self.split.loop
            last = reductions[-1] if reductions else loop_body(loop).yields[loop.results.index(value)].op
            with self.b.at(last.span if last else None):
                yield slot, value

    def total(self, slot: int) -> Value:
        b, like, most = self.b, self.split.sums[slot].value, self.split.most_pieces
        pieces = b.along(b.arange(most), 0, 1 + (like.type.size > 1))
        pointers = self.pointers(self.partials[slot], like, most, pieces)
        return b.reduce(
            self.load(pointers, b.less(pieces, self.from_host(self.split.pieces, "pieces"))), Combine.ADD, 0
        )


class _Pieces(_Step):
    def __init__(self, draft: Draft, split: _Split, partials: list[Scratch]) -> None:
        super().__init__(
            draft, split, partials, [split.pieces if a == split.axis else n for a, n in enumerate(draft.grid)]
        )

    def build(self) -> None:
        b, split = self.b, self.split
        piece = self.program_id(split.axis)
        for op in split.before:
            if _acts(op):
                b.if_(b.apply(Opcode.EQ, piece, 0), partial(self._copy_alone, op))
            else:
                self.rewrite_all([op])
        b.span = split.loop.span
        start, end, *inits = self.mapped(split.loop.operands)
        trips = self.from_host(split.trips_each, "trips_each")
        start = b.add(start, skipped := b.mul(piece, trips))
        for slot, step in split.steps.items():
            amount = self.hoisted(step.operands[1], split.loop)
            # A pointer accumulates its steps in 64 bits, whatever their own type.
            dtype = DType.I64 if step.code is Opcode.ADDPTR else amount.dtype
            inits[slot] = b.apply(
                step.code, inits[slot], b.mul(b.cast(skipped, dtype), b.cast(amount, dtype))
            )
        loop = replace(split.loop, attrs=split.loop.attrs | {"independent": True})
        results = self.copy(loop, [start, b.apply(Opcode.MIN, b.add(start, trips), end), *inits])
        self.values.update(zip(split.loop.results, results, strict=True))
        if split.finishes:
            self.rewrite_all(split.after)
        for slot, value in self.sums():
            self.rewrite_all(split.sums[slot].reductions)
            self.store(self.pointers(self.partials[slot], value, split.most_pieces, piece), self[value])

    def _copy_alone(self, op: Op) -> list[Value]:
        self.rewrite_all([op])
        return []


class _Totals(_Step):
    def __init__(self, draft: Draft, split: _Split, partials: list[Scratch], totals: list[Scratch]) -> None:
        super().__init__(draft, split, partials)
        self.totals = totals

    def build(self) -> None:
        for slot, value in self.sums():
            self.store(self.pointers(self.totals[slot], value), self.total(slot))


class _Remainder(_Totals):
    def build(self) -> None:
        b, split = self.b, self.split
        self.rewrite_all(op for op in split.before if not _acts(op))
        for slot, value in self.sums():
            total = (
                self.load(self.pointers(self.totals[slot], value), b.mask(True))
                if self.totals
                else self.total(slot)
            )
            self.values[value] = b.reshape(total, value.shape)
        done = {op for reductions, _ in split.sums for op in reductions}
        self.rewrite_all(op for op in split.after if op not in done)
