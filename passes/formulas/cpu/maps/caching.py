"""Prefetches and non-temporal (streamed) stores, which tell the caches what will soon be needed and what will not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from .....ir import expr
from .....ir.analysis.polynomial import Polynomial
from .....ir.dtypes import DType
from .....ir.expr import Expr
from .....ir.formulas import Apply, Formula, Index, Load, Write, strides_of
from .....ir.nodes import Value
from .....ir.opcodes import Opcode
from ....shared import cpu_map_costs as costs
from ....shared.context import Context
from ...maps.layouts import Access, stride
from ...reindexing import volume
from .loops import are_apart
from .scopes import NativeScope


def streaming(context: Context, formulas: Sequence[Formula], write: Write, *, is_in_order: bool) -> Expr:
    """The condition for making a write's stores non-temporal.

    It is tested at each launch, so it needs no extra variant.
    """
    box = next(each.box for each in formulas if write in each.writes)
    is_alone = sum(len(each.writes) for each in formulas if each.box == box) == 1
    strides, size = strides_of(write.offset), write.pointer.dtype.bytes
    row = next((index for index in box if stride(write.offset, index) == 1), None)
    if (
        write.combine
        or not strides
        or not row
        or any(each.name == write.pointer.name for each in context.scratch)
    ):
        return 0
    # Interleaved outputs each leave a cache line partly written, unless their vectors are whole lines.
    if is_in_order and is_alone:
        fills_lines = costs.rows_share_few_lines(row.extent, size)
    else:
        starts = [strides.start, *(step for index, step in strides.steps.items() if index != row)]
        on_lines = (expr.divides(costs.LINE_BYTES // size, each) for each in starts)
        fills_lines = expr.all_of(expr.divides(costs.LINE_BYTES, expr.address(write.pointer.name)), *on_lines)
    pays = expr.all_of(
        costs.outgrows_cache(volume(box), size),
        fills_lines,
        are_apart(context, [write], formulas),
        *_clear_of_loads(context, formulas, write, box),
    )
    return context.facts.intervals.surely(pays)


def _clear_of_loads(
    context: Context, formulas: Sequence[Formula], write: Write, box: Sequence[Index]
) -> list[Expr]:
    """Conditions that keep loads from stalling behind a streamed store.

    That matters only if the store waits for a costly op.
    """
    terms = [term for each in formulas for term in each.terms]
    if costs.COSTLY.isdisjoint(term.code for term in terms if isinstance(term, Apply)):
        return []
    own = {each.name for each in context.scratch}
    loaded = (term.pointer.name for term in terms if isinstance(term, Load) and term.free.issuperset(box))
    return [
        costs.is_clear_in_page(expr.address(write.pointer.name), expr.address(name))
        for name in dict.fromkeys(loaded)
        if name not in own
    ]


def store(scope: NativeScope, write: Write, value: Value, streams: Expr) -> None:
    def stored(streamed: bool | None) -> list[Value]:
        scope.store(write, value, streamed=streamed)
        return []

    is_run = any(stride(write.offset, index) == 1 for index in scope.first)
    with scope.b.at(write.span):
        scope.b.if_(_flag(scope, streams if is_run else 0), partial(stored, True), partial(stored, None))


def fetch_unless_streamed(
    scope: NativeScope, write: Write, index: Index, distance: int, streams: Expr
) -> None:
    def fetch() -> list[Value]:
        fetch_ahead(scope, [write], index, distance)
        return []

    scope.b.if_(_flag(scope, streams), list, fetch)


def _flag(scope: NativeScope, condition: Expr) -> Value:
    return scope.b.less(0, scope.step.host(expr.apply("if", condition, 1, 0), "streams"))


def fetch_ahead(scope: NativeScope, accesses: Iterable[Access], index: Index, distance: int) -> None:
    """Prefetches the cache lines that each access will touch once `index` has advanced by `distance`."""
    b, ((along, _),) = scope.b, scope.first.items()
    places = {
        (each.pointer, each.offset): each.span if isinstance(each, Write) else scope.spans.get(each)
        for each in accesses
        if stride(each.offset, along) == 1 and stride(each.offset, index) != 0 and not _gathers(each)
    }
    for (pointer, offset), span in places.items():
        if (step := (offset.coefficient(index) * Polynomial.of(distance))).on_host() is None:
            continue
        first = scope.at(scope.first)
        with b.at(span):
            ahead = b.apply(Opcode.ADDPTR, first.pointers(pointer, offset), first.integer(step, DType.I64))
            for lane in range(0, scope.positions[along].type.size, costs.LINE_BYTES // pointer.dtype.bytes):
                b.emit(Opcode.PREFETCH, [b.apply(Opcode.ADDPTR, ahead, lane)])


def _gathers(access: Access) -> bool:
    return isinstance(access, Load) and bool(access.indirect)
