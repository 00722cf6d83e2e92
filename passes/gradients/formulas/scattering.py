"""The gradient of a load whose positions are known only on the device, such as an embedding's rows."""

from __future__ import annotations

from ....ir import expr
from ....ir.formulas import Formula, Load, Term, Write
from ....ir.nodes import Value
from ....ir.opcodes import Opcode
from ...formulas.building import StepBuilder
from ...formulas.maps.scopes import Scope
from ...formulas.reindexing import flattened, require_range, volume
from ...shared.context import DEFAULT_WARPS, Draft
from ..totals import Access, Total
from .stages import Stages

_BLOCK = 512


def scattering(draft: Draft, stages: Stages, load: Load, adjoint: Term, total: Total) -> Draft:
    """A step with a lane for each element that was loaded. Neither term may hold a sum."""
    box = stages.ordered(load.free)
    require_range(draft.context, volume(box))
    pair = Formula(
        box, tuple(Write(load.pointer, load.offset, term) for term in (load, adjoint)), stages.spans
    )
    (pair,), flat = flattened([pair], box) if box else ([pair], None)
    step = StepBuilder(draft, [expr.cdiv(volume(box), _BLOCK)])
    b, (place, value) = step.b, (write.value for write in pair.writes)
    assert isinstance(place, Load)

    def build() -> None:
        b.span = stages.spans.get(load)
        at = b.add(b.mul(step.program_id(0), _BLOCK), b.arange(_BLOCK))
        live = b.less(at, step.host(volume(box)))
        tile = Scope(step, pair.spans, {flat: at} if flat else {}, {flat: live} if flat else {})
        offsets = [tile.integer(place.offset), *map(tile.value, place.indirect)]

        def locate(base: Value) -> Value:
            for offset in offsets:
                base = b.apply(Opcode.ADDPTR, base, offset)
            return base

        total.add(step, Access(locate, b.all_of(live, tile.value(place.mask))), tile.value(value))

    return step.step(build, DEFAULT_WARPS)
