"""The gradient of a load whose positions are known only on the device, such as an embedding's: a scatter-add."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial, reduce

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.formulas import Formula, Index, Load, Term, Write
from ....ir.nodes import Value
from ....ir.opcodes import Opcode
from ...formulas.building import StepBuilder
from ...formulas.cpu.maps.loops import Ending, Vectors, is_short
from ...formulas.cpu.maps.scopes import NativeScope
from ...formulas.maps.layouts import by_stride, gathers_rows
from ...formulas.maps.scopes import Scope, digits
from ...formulas.reindexing import flattened, require_range, volume
from ...shared.context import DEFAULT_WARPS, Draft
from ..totals import Access, Total
from .stages import Stages

_BLOCK = 512


def scattering(
    draft: Draft, stages: Stages, indices: Collection[Index], terms: Sequence[Term], total: Total
) -> Draft:
    """A step with a lane for each point of the indices. `terms` alternates loads and their adjoints."""
    box = stages.ordered(indices)
    if isinstance(lead := terms[0], Load) and gathers_rows(lead):
        box = tuple(by_stride(box, lead.offset))  # Neighbouring lanes then add to neighbouring elements.
    require_range(draft.context, volume(box))
    writes = tuple(Write(total.gradient.buffer, Polynomial.of(0), term) for term in terms)
    formula, processor = Formula(box, writes, stages.spans), draft.context.processor
    if processor and len(box) > 1:
        for across in reversed(box):
            if not is_short(draft.context, across.extent, processor.lanes, is_common=across == box[-1]):
                return _row_by_row(draft, formula, total, across)
    return _in_flat_tiles(draft, formula, total)


def _in_flat_tiles(draft: Draft, formula: Formula, total: Total) -> Draft:
    box = formula.box
    (formula,), flat = flattened([formula], box) if box else ([formula], None)
    step = StepBuilder(draft, [expr.cdiv(volume(box), _BLOCK)])
    b = step.b

    def build() -> None:
        at = b.add(b.mul(step.program_id(0), _BLOCK), b.arange(_BLOCK))
        live = b.less(at, step.host(volume(box)))
        tile = Scope(step, formula.spans, {flat: at} if flat else {}, {flat: live} if flat else {})
        _add(tile, live, formula, total)

    return step.step(build, DEFAULT_WARPS)


def _row_by_row(draft: Draft, formula: Formula, total: Total, across: Index) -> Draft:
    """Gives each program a block of one row, so that a CPU finds the row's address once, and not for each lane."""
    rows = [index for index in formula.box if index != across]
    (formula,), row = flattened([formula], rows)
    blocks = expr.cdiv(across.extent, _BLOCK)
    step = StepBuilder(draft, [expr.mul(volume(rows), blocks)])
    b = step.b

    def build() -> None:
        number, block = digits(step, step.program_id(0), blocks)
        first = b.mul(block, _BLOCK)
        end = b.apply(Opcode.MIN, b.add(first, _BLOCK), step.host(across.extent))
        scope = NativeScope(step, formula.spans, {row: number}, {})
        scope.hoist(part for write in formula.writes for part in write.value.parts)

        def visit(vector: NativeScope, totals: Sequence[Value] = ()) -> list[Value]:
            _add(vector, vector.mask(frozenset([across])), formula, total)
            return []

        vectors = Vectors(scope, across, first, end, Ending.MASKED)
        vectors.loop(visit, [[]])
        visit(vectors.last())

    return step.step(build, DEFAULT_WARPS)


def _add(tile: Scope, live: Value, formula: Formula, total: Total) -> None:
    """Adds each adjoint at the tile's points to the elements that its load read there."""
    b, values = tile.b, (write.value for write in formula.writes)
    for place, adjoint in zip(values, values, strict=True):
        assert isinstance(place, Load)
        b.span = formula.spans.get(place)
        offsets = [tile.integer(place.offset), *map(tile.value, place.indirect)]
        locate = partial(reduce, partial(b.apply, Opcode.ADDPTR), offsets)
        total.add(tile.step, Access(locate, b.all_of(live, tile.value(place.mask))), tile.value(adjoint))
