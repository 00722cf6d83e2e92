"""The gradient of a load whose positions are known only on the device, such as an embedding's: a scatter-add."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial, reduce

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.formulas import Formula, Index, Load, Term, Write
from ....ir.opcodes import Opcode
from ...formulas.building import StepBuilder
from ...formulas.maps.scopes import Scope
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
    require_range(draft.context, volume(box))
    writes = tuple(Write(total.gradient.buffer, Polynomial.of(0), term) for term in terms)
    formula = Formula(box, writes, stages.spans)
    (formula,), flat = flattened([formula], box) if box else ([formula], None)
    step = StepBuilder(draft, [expr.cdiv(volume(box), _BLOCK)])
    b = step.b

    def build() -> None:
        at = b.add(b.mul(step.program_id(0), _BLOCK), b.arange(_BLOCK))
        live = b.less(at, step.host(volume(box)))
        tile = Scope(step, formula.spans, {flat: at} if flat else {}, {flat: live} if flat else {})
        values = (write.value for write in formula.writes)
        for place, adjoint in zip(values, values, strict=True):
            assert isinstance(place, Load)
            b.span = formula.spans.get(place)
            offsets = [tile.integer(place.offset), *map(tile.value, place.indirect)]
            locate = partial(reduce, partial(b.apply, Opcode.ADDPTR), offsets)
            total.add(step, Access(locate, b.all_of(live, tile.value(place.mask))), tile.value(adjoint))

    return step.step(build, DEFAULT_WARPS)
