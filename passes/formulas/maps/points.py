"""Schedules a formula whose points are independent: as one flat range, or as tiles if it transposes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.expr import Expr
from ....ir.formulas import Formula, Index, Load, walk
from ....ir.nodes import Value
from ....ir.opcodes import Hint, Opcode
from ....ir.plans import ALIGNMENT, GRID_LIMITS
from ...shared import cost_model, dealing_costs, map_costs
from ...shared.context import Context, Declined, Draft
from ...shared.divisibility import is_multiple, vector_length
from ...shared.facts import Fact
from ...shared.map_costs import MAP_THREADS, MAP_WARPS
from ..building import StepBuilder
from ..reindexing import Rewriting, flattened, from_host, require_range, volume
from .layouts import (
    Access,
    accesses_of,
    crosses,
    free_in,
    heaviest,
    in_memory_order,
    loads_among,
    made_dense,
    streams,
    stride,
    vector_of,
)
from .scopes import Scope, Window, digits


def schedule_points(draft: Draft, formula: Formula, *, may_be_small: bool, may_decline: bool) -> Draft:
    context, heavy = draft.context, heaviest([formula], formula.box)
    order = in_memory_order(formula, heavy, may_decline=may_decline)
    require_range(context, points := volume(order))
    windows = [term for term in formula.terms if isinstance(term, Window)]
    block = MAP_THREADS * (map_costs.WINDOWS_EACH if windows else map_costs.elements_each(len(heavy)))
    if not order or (may_be_small and not context.pays(map_costs.is_large_map(points, block), Fact.LARGE)):
        return _by_elements(draft, formula, order, MAP_THREADS)
    if windows:
        is_crossed = any(
            crosses(each, order[-1], order[:-1])
            for each in accesses_of([formula])
            if len(free_in(each)) > len(order)
        )
        if may_decline and (is_crossed or any(order[-1] not in window.free for window in windows)):
            raise Declined("its windows do not lie as its results do")
        shared = _sharing_loads(draft, formula, order, windows[0], block) if len(windows) == 1 else None
        return shared or _by_elements(draft, formula, order, block)
    if tiled := _transposed(draft, formula, order, heavy):
        return tiled
    inner, vector = order[-1], vector_of(heavy)
    moving = [each for each in accesses_of([formula]) if inner in free_in(each)]
    starts = [is_multiple(each.offset.without(order), vector) for each in heavy]
    is_aligned = all(streams(each, inner) for each in heavy) and _are_aligned(draft, heavy)
    is_aligned = is_aligned and context.assume(Fact.DIVISIBLE, *starts)
    is_regular = is_aligned and all(streams(each, inner) for each in moving)
    if is_regular and context.assume(Fact.DIVISIBLE, expr.divides(vector, inner.extent)):
        return _by_vectors(draft, formula, order, vector, loads_among(heavy))
    if not context.has_host:  # Peeling needs more cases than a foreign host's ladder has rungs for.
        depth = dealing_costs.depth_of(draft, block * dealing_costs.BYTES_OF_A_LANE * loads_among(heavy))
        return _by_elements(draft, formula, order, block * depth)
    if all(streams(each, inner) for each in heavy) and (dense := made_dense(context, [formula], order)):
        return _peeled(draft, dense[0], order, is_aligned=is_aligned)
    return _by_elements(draft, formula, order, block)


def _are_aligned(draft: Draft, accesses: Sequence[Access]) -> bool:
    own = {each.name for each in draft.context.scratch}
    names = dict.fromkeys(each.pointer.name for each in accesses if each.pointer.name not in own)
    return draft.context.assume(Fact.ALIGNED, *(expr.divides(ALIGNMENT, expr.address(n)) for n in names))


def _lanes(step: StepBuilder, block: Value, size: int) -> Value:
    return step.b.add(step.b.arange(size), step.b.mul(block, size))


def _by_elements(draft: Draft, formula: Formula, order: Sequence[Index], block: int) -> Draft:
    """Gives consecutive points to consecutive threads, which coalesces best for gathers and windows."""
    (formula,), flat = flattened([formula], order)
    step = StepBuilder(draft, [expr.cdiv(flat.extent, block)])

    def body() -> None:
        at = _lanes(step, step.program_id(0), block)
        live = step.b.less(at, step.host(flat.extent))
        Scope(step, formula.spans, {flat: at}, {flat: live}).write(formula.writes)

    draft.context.remark(formula.writes[0].span, f"one flat range, {block} points to a program")
    return replace(step.step(body, MAP_WARPS), aligned_from=None)


def _by_vectors(draft: Draft, formula: Formula, order: Sequence[Index], vector: int, streamed: int) -> Draft:
    """Gives each thread whole vectors.

    None straddles two rows, so indices and per-row values are computed once a vector.
    """
    inner, lane = order[-1], Index("lane", vector)
    formula = Rewriting({inner: Polynomial.of(inner) + Polynomial.of(lane)}).formula(formula)
    (formula,), flat = flattened([formula], order)
    count = MAP_THREADS * map_costs.vectors_each(len(accesses_of([formula])))
    count *= dealing_costs.depth_of(draft, count * ALIGNMENT * streamed)
    step = StepBuilder(draft, [expr.cdiv(flat.extent, count * vector)])

    def body() -> None:
        b = step.b
        at = b.along(b.mul(_lanes(step, step.program_id(0), count), vector), 0, 2)
        positions = {flat: at, lane: b.along(b.arange(vector), 1, 2)}
        Scope(step, formula.spans, positions, {flat: b.less(at, step.host(flat.extent))}).write(
            formula.writes
        )

    draft.context.remark(formula.writes[0].span, f"one flat range, in vectors of {vector}")
    return replace(step.step(body, MAP_WARPS), aligned_from=count * vector)


class _Aligned(Scope):
    """A scope that gives Triton alignment hints for the accesses that are 16-byte aligned where their index is 0."""

    accesses: frozenset[tuple[Value, Polynomial]] = frozenset()

    def pointers(self, base: Value, offset: Polynomial) -> Value:
        if (base, offset) not in self.accesses:
            return super().pointers(base, offset)
        start = super().pointers(base, fixed := offset.without(self.positions))
        self.b.emit(Opcode.HINT, [start], kind=Hint.MULTIPLE_OF, values=(ALIGNMENT,))
        return self.b.apply(Opcode.ADDPTR, start, self.integer(offset - fixed))


def _peeled(draft: Draft, formula: Formula, order: Sequence[Index], *, is_aligned: bool) -> Draft:
    """Schedules dense rows of any length and address: whole vectors, and one more program for the peeled ends."""
    context = draft.context
    (formula,), flat = flattened([formula], order)
    starts = {
        (each.pointer, each.offset): start
        for each in accesses_of([formula])
        if streams(each, flat) and (start := each.offset.without([flat]).on_host()) is not None
    }
    anchor = formula.writes[0].pointer, formula.writes[0].offset
    if anchor not in starts:
        return _by_elements(draft, formula, [flat], MAP_THREADS * map_costs.elements_each(len(starts)))
    line = map_costs.LINE_BYTES // anchor[0].dtype.bytes
    head, agreeing = (0, [*starts]) if is_aligned else _head(context, starts, anchor, line)
    vector = max((vector_length(pointer.dtype) for pointer, _ in agreeing), default=1)
    vectors = expr.apply(
        "/", expr.apply("max", expr.sub(flat.extent, head), 0) if head else flat.extent, vector
    )
    block = MAP_THREADS * map_costs.vectors_each(len(accesses_of([formula]))) * vector
    shifting = Rewriting({flat: Polynomial.of(flat) + from_host(head)})
    shifted = shifting.formula(formula)
    step = StepBuilder(draft, [expr.add(expr.cdiv(vectors, block // vector), 1)])
    b = step.b

    def ends() -> list[Value]:
        lanes = b.arange(2 * max(line, vector))
        at = b.select(b.less(lanes, step.host(head, "head")), lanes, b.add(lanes, length()))
        Scope(step, formula.spans, {flat: at}, {flat: b.less(at, step.host(flat.extent))}).write(
            formula.writes
        )
        return []

    def middle() -> list[Value]:
        at = _lanes(step, b.sub(step.program_id(0), 1), block)
        tile = _Aligned(step, shifted.spans, {flat: at}, {flat: b.less(at, length())})
        tile.accesses = frozenset((pointer, offset + from_host(head)) for pointer, offset in agreeing)
        tile.write(shifted.writes)
        return []

    def length() -> Value:
        return b.mul(step.host(vectors, "vectors"), vector)

    context.remark(formula.writes[0].span, f"one flat range, in vectors of {vector} but for its ends")
    made = step.step(lambda: b.if_(b.apply(Opcode.EQ, step.program_id(0), 0), ends, middle), MAP_WARPS)
    return replace(made, aligned_from=None)


_Stream = tuple[Value, Polynomial]


def _head(
    context: Context, starts: dict[_Stream, Expr], anchor: _Stream, line: int
) -> tuple[Expr, list[_Stream]]:
    """How many points come before the anchor reaches a cache line, and the accesses that are then aligned."""
    address, size = expr.address(anchor[0].name), anchor[0].dtype.bytes
    own = {each.name for each in context.scratch}
    if anchor[0].name in own or not context.assume(Fact.RANGE, expr.divides(size, address)):
        return 0, []
    first = expr.add(expr.apply("/", address, size), starts[anchor])
    head = expr.apply("%", expr.sub(line, expr.apply("%", first, line)), line)

    def agrees(stream: _Stream) -> bool:
        skipped = expr.mul(expr.add(starts[stream], head), stream[0].dtype.bytes)
        aligned = expr.divides(ALIGNMENT, expr.add(expr.address(stream[0].name), skipped))
        return context.assume(Fact.INCIDENTAL, aligned)

    return head, [each for each in starts if each == anchor or (each[0].name not in own and agrees(each))]


def _transposed(
    draft: Draft, formula: Formula, order: Sequence[Index], heavy: Sequence[Access]
) -> Draft | None:
    """Schedules 2-D tiles if some access is contiguous along another index, and has a long stride along the fastest."""
    context, across = draft.context, order[-1]
    crossing = (a for a in heavy if not 0 < abs(stride(a.offset, across) or 0) <= map_costs.SHORT_STRIDE)
    down = next((index for each in crossing for index in order[:-1] if streams(each, index)), None)
    if down is None or context.assume(Fact.INCIDENTAL, map_costs.gathers_as_fast(down.extent, across.extent)):
        return None
    is_flat = context.assume(Fact.INCIDENTAL, map_costs.is_narrow(down.extent))
    height, width = map_costs.FLAT_TILE if is_flat else map_costs.SQUARE_TILE
    (formula,), batch = flattened([formula], [index for index in order[:-1] if index != down])
    downs, acrosses = expr.cdiv(down.extent, height), expr.cdiv(across.extent, width)
    step = StepBuilder(draft, [expr.mul(batch.extent, downs, acrosses)])

    def body() -> None:
        b = step.b
        plane, number = (b.const(0), step.program_id(0))
        if batch.extent != 1:
            plane, number = digits(step, number, expr.mul(downs, acrosses))
        down_first = map_costs.walks_down_first(down.extent, across.extent)
        slow, fast = digits(step, number, expr.apply("if", down_first, downs, acrosses))
        is_swapped = b.less(0, step.host(expr.apply("if", down_first, 1, 0), "down_first"))
        row, column = b.select(is_swapped, fast, slow), b.select(is_swapped, slow, fast)
        positions = {
            down: b.along(_lanes(step, row, height), 0, 2),
            across: b.along(_lanes(step, column, width), 1, 2),
        }
        live = {index: b.less(at, step.host(index.extent)) for index, at in positions.items()}
        Scope(step, formula.spans, positions | {batch: plane}, live).write(formula.writes)

    context.remark(formula.writes[0].span, f"it transposes, in tiles of {height} x {width}")
    return step.step(body, cost_model.warps_for(height * width))


def _sharing_loads(
    draft: Draft, formula: Formula, order: Sequence[Index], window: Window, block: int
) -> Draft | None:
    """Reuses a window's loads: each thread takes several values of an index that they lack, such as a filter."""
    loads = [term for term in walk([window]) if isinstance(term, Load) and order[-1] in term.free]
    unused = [
        index for index in order[:-1] if index in window.free and all(index not in t.free for t in loads)
    ]
    if not loads or not unused:
        return None
    shared, count = unused[-1], map_costs.WINDOW_COPIES
    groups = expr.cdiv(shared.extent, count)
    worth = expr.all_of(
        expr.at_most(count // 2, shared.extent),
        expr.at_most(block // 2, volume([index for index in order if index != shared])),
        map_costs.is_large_map(volume(order), 2 * block * count),
    )
    if not draft.context.pays(worth) or not draft.context.assume(
        Fact.RANGE, expr.at_most(groups, GRID_LIMITS[1])
    ):
        return None
    (formula,), flat = flattened([formula], [index for index in order if index != shared])
    (window,) = (term for term in formula.terms if isinstance(term, Window))
    step = StepBuilder(draft, [expr.cdiv(flat.extent, block), groups])

    def body() -> None:
        b, extent = step.b, step.host(shared.extent)
        at = _lanes(step, step.program_id(0), block)
        scope = Scope(step, formula.spans, {flat: at}, {flat: b.less(at, step.host(flat.extent))})
        wanted = [b.add(b.mul(step.program_id(1), count), copy) for copy in range(count)]
        # A position past the box repeats the last one, so that the loop needs no mask for it.
        totals = scope.windows(
            window, [{shared: b.apply(Opcode.MIN, each, b.sub(extent, 1))} for each in wanted]
        )
        for each, total in zip(wanted, totals, strict=True):
            copy = scope.at({shared: each}, {shared: b.less(each, extent)})
            copy.known[window] = total
            copy.write(formula.writes)

    draft.context.remark(formula.writes[0].span, f"{block} windows to a program, each for {count} results")
    return replace(step.step(body, MAP_WARPS), aligned_from=None)
