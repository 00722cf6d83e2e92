"""Schedules a map that reads along one index and writes along another."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir import expr
from .....ir.formulas import Formula, Index, Load
from .....ir.nodes import Value
from .....ir.opcodes import Opcode
from ....shared import cpu_map_costs as costs
from ....shared.context import Draft
from ....shared.facts import Fact
from ...maps.layouts import accesses_of, heaviest, streams, stride
from ...maps.scopes import digits
from ...reindexing import volume
from ..steps import NativeStep
from ..views import Views
from .scopes import NativeScope


def transposed(draft: Draft, formula: Formula, order: Sequence[Index], views: Views) -> Draft | None:
    """In square tiles. An access that runs down them is made in its own direction, and turned in registers."""
    context, (*outer, across) = draft.context, order
    crossing = [each for each in heaviest([formula], order) if stride(each.offset, across) not in (0, 1, -1)]
    down = next((index for each in crossing for index in outer if streams(each, index)), None)
    if down is None or context.assume(
        Fact.INCIDENTAL, costs.is_short(expr.apply("min", down.extent, across.extent))
    ):
        return None
    turned = [each for each in accesses_of([formula]) if each in crossing and streams(each, down)]
    batch, tile, block = (
        [index for index in outer if index != down],
        costs.TRANSPOSED_TILE,
        costs.TRANSPOSED_BLOCK,
    )
    blocks = {index: expr.cdiv(index.extent, block) for index in (across, down)}
    step = NativeStep(draft, [expr.mul(volume(batch), *blocks.values())], views)
    b = step.b

    def body() -> None:
        number, places = step.program_id(0), {}
        for index, radix in (*blocks.items(), *((index, index.extent) for index in reversed(batch))):
            number, places[index] = digits(step, number, radix)
        root = NativeScope(step, formula.spans, {index: places[index] for index in batch}, {})

        def tiles(index: Index) -> tuple[Value, Value]:
            first = b.mul(places[index], block // tile)
            return first, b.apply(
                Opcode.MIN, b.add(first, block // tile), step.host(expr.cdiv(index.extent, tile))
            )

        def scope(numbers: dict[Index, Value]) -> NativeScope:
            positions = {
                index: b.along(b.add(b.arange(tile), b.mul(number, tile)), axis, 2)
                for axis, (index, number) in enumerate(numbers.items())
            }
            return root.within(positions, {i: b.less(at, step.host(i.extent)) for i, at in positions.items()})

        def one(row: Value, column: Value) -> list[Value]:
            own, mirror = scope({down: row, across: column}), scope({across: column, down: row})
            for load in (each for each in turned if isinstance(each, Load)):
                own.known[load] = b.transpose(b.broadcast(mirror.value(load), (tile, tile)), (1, 0))
            for write, value in [(write, own.value(write.value)) for write in formula.writes]:
                b.span = write.span
                if write in turned:
                    mirror.store(write, b.transpose(b.broadcast(value, (tile, tile)), (1, 0)))
                else:
                    own.store(write, value)
            return []

        b.for_(*tiles(down), [], lambda row: b.for_(*tiles(across), [], lambda column: one(row, column)))

    context.remark(formula.writes[0].span, f"it transposes, in tiles of {tile} x {tile}")
    return step.native(body)
