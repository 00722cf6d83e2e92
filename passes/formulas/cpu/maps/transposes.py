"""Schedules a map that reads along one index and writes along another, as a cache-blocked transpose.

A program takes a block. It transposes each such operand into private memory, in squares of registers, and then
computes the block's rows. So both reads and writes cover runs of whole cache lines.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .....ir import expr
from .....ir.formulas import Formula, Index, Load
from .....ir.nodes import Value
from .....ir.opcodes import Opcode
from ....shared import cpu_map_costs as costs
from ....shared.context import Draft
from ....shared.facts import Fact
from ...maps.layouts import heaviest, streams, stride
from ...maps.scopes import digits
from ...reindexing import volume
from ..products import operands
from ..steps import NativeStep, processor_of
from ..views import Views
from . import caching
from .loops import Ending, Vectors, cut, range_of, terms_of
from .scopes import NativeScope


def _crossing(formula: Formula, order: Sequence[Index]) -> list[Load]:
    loads = (each for each in heaviest([formula], order) if isinstance(each, Load))
    return [each for each in loads if stride(each.offset, order[-1]) not in (0, 1, -1)]


def crossed_along(formula: Formula, order: Sequence[Index]) -> Index | None:
    """The index along which some operand is contiguous, if that operand has a long stride along the last of `order`."""
    return next(
        (index for each in _crossing(formula, order) for index in order[:-1] if streams(each, index)), None
    )


def transposed(
    draft: Draft, formula: Formula, order: Sequence[Index], down: Index, views: Views
) -> Draft | None:
    context, (*outer, across) = draft.context, order
    turned = [each for each in _crossing(formula, order) if streams(each, down)][: costs.MOST_TURNED]
    side = max(costs.square_side(processor_of(context), each.dtype.bytes) for each in turned)
    if not context.assume(
        Fact.PROFIT, expr.at_most(side, down.extent), expr.at_most(processor_of(context).lanes, across.extent)
    ):
        return None
    context.remark(formula.writes[0].span, f"it transposes, in squares of {side} x {side}")
    builder = _Transposing(draft, views, formula, [i for i in outer if i != down], down, across, turned)
    return builder.native(builder.program)


class _Transposing(NativeStep):
    def __init__(
        self,
        draft: Draft,
        views: Views,
        formula: Formula,
        batch: Sequence[Index],
        down: Index,
        across: Index,
        turned: Sequence[Load],
    ) -> None:
        self.formula, self.down, self.across, self.turned = formula, down, across, turned
        self.cuts = {down: cut(down, costs.TRANSPOSED_ROWS), across: cut(across, costs.TRANSPOSED_COLUMNS)}
        self.places = [*batch, *(each.piece for each in self.cuts.values())]
        super().__init__(draft, [volume(self.places)], views)
        # A last piece may be almost twice as long. The extra vector keeps rows from mapping to the same cache sets.
        self.pitch = 2 * costs.TRANSPOSED_COLUMNS + self.processor.lanes

    def program(self) -> None:
        b, number, positions = self.b, self.program_id(0), {}
        for index in reversed(self.places):
            number, positions[index] = digits(self, number, index.extent)
        root = NativeScope(self, self.formula.spans, positions, {})
        self.ranges = {index: range_of(self, root, index, by) for index, by in self.cuts.items()}
        root.hoist(terms_of(self.formula.writes))
        self.blocks = {
            load: operands.Private(self, load.dtype, 2 * costs.TRANSPOSED_ROWS * self.pitch)
            for load in self.turned
        }
        for load in self.turned:
            with b.at(root.spans.get(load)):
                self._turn(root, load)
        b.for_(*self.ranges[self.down], [], lambda row: self._row(root.within({self.down: row})), brief=True)

    def _slot(self, load: Load, row: Value, column: Value) -> Value:
        b, (top, _), (left, _) = self.b, self.ranges[self.down], self.ranges[self.across]
        return self.blocks[load].at(b.mul(b.sub(row, top), self.pitch), b.sub(column, left))

    def _turn(self, root: NativeScope, load: Load) -> None:
        """Transposes a block of the load into private memory.

        The last square of each side moves back, so none needs a mask.
        """
        b, side = self.b, costs.square_side(self.processor, load.dtype.bytes)

        def squares(index: Index, visit: Callable[[Value], list[Value]]) -> list[Value]:
            start, end = self.ranges[index]
            count, last = b.apply(Opcode.CDIV, b.sub(end, start), side), b.sub(end, side)
            return b.for_(
                b.const(0),
                count,
                [],
                lambda n: visit(b.apply(Opcode.MIN, b.add(start, b.mul(n, side)), last)),
                brief=True,
            )

        def square(row: Value, column: Value) -> list[Value]:
            lines = [
                root.within({self.across: b.add(column, n)}).vector(self.down, row, side) for n in range(side)
            ]
            for line in lines:
                caching.fetch_ahead(line, [load], self.across, side)
            first = self._slot(load, row, column)
            for n, value in enumerate(operands.transposed(b, [line.value(load) for line in lines])):
                operands.store(b, b.apply(Opcode.ADDPTR, first, n * self.pitch), value)
            return []

        squares(self.across, lambda column: squares(self.down, lambda row: square(row, column)))

    def _row(self, scope: NativeScope) -> list[Value]:
        b, writes, lanes = self.b, self.formula.writes, self.processor.lanes
        scope.hoist(terms_of(writes))

        def worked_out(vector: NativeScope) -> NativeScope:
            for load in self.turned:
                slot = self._slot(load, scope.positions[self.down], vector.first[self.across])
                with b.at(vector.spans.get(load)):
                    vector.known[load] = operands.load(b, slot, (lanes,))
            vector.hoist(terms_of(writes))
            return vector

        def store(vector: NativeScope) -> list[Value]:
            for write in writes:
                streams = caching.streaming(self.context, [self.formula], write, is_in_order=False)
                caching.store(vector, write, vector.value(write.value), streams)
            return []

        ending = Ending.MASKED if any(write.combine for write in writes) else Ending.MOVED_BACK
        vectors = Vectors(scope, self.across, *self.ranges[self.across], ending)
        # Compute it before the vector that it overlaps, which may store in place.
        last = worked_out(vectors.last())
        vectors.loop(lambda vector, _: store(worked_out(vector)), [[]])
        return store(last)
