"""Sums the columns of a matrix in the same pass that has its rows in the cache, as the backward pass of a norm needs.

Each program takes a fixed number of rows in order, and adds them to a row of scratch memory of its own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .....ir import expr
from .....ir.analysis.polynomial import Polynomial
from .....ir.dtypes import DType
from .....ir.formulas import Apply, Const, Formula, Index, Load, Position, Reduce, Term, Write
from .....ir.opcodes import Combine, Opcode
from ....shared import cpu_map_costs as costs
from ....shared.context import Declined, Draft
from ...maps.layouts import heaviest, streams
from ...maps.parts import scratch_buffer, whole_load
from ...reindexing import from_host, quotient, require_range, row_major, volume
from ..views import require_views
from .loops import ending_of
from .sweeps import Sweep


def rows_with_column_totals(
    draft: Draft, formulas: Sequence[Formula], totals: Sequence[Reduce], rows: Sequence[Index], column: Index
) -> tuple[Draft, Mapping[Term, Term]]:
    """The step, and for each total the sum of its parts. All other sums must be over a row. Raises Declined."""
    context, spans, box = draft.context, formulas[0].spans, (*rows, column)
    bodies = Formula(box, tuple(formulas[0].writes[0]._replace(value=each.body) for each in totals), spans)
    if not all(streams(each, column) for each in heaviest([*formulas, bodies], box)):
        raise Declined("its rows are not contiguous")
    require_range(context, volume(box))
    views, share = require_views(context, [*formulas, bodies]), costs.rows_with_totals(volume(rows))
    program, number = Index("program", expr.cdiv(volume(rows), share)), quotient(row_major(rows), share)
    place_in_program = Position(DType.I32, row_major(rows) - number * from_host(share))
    is_later = Apply(DType.BOOL, Opcode.LT, (Const(DType.I32, 0), place_in_program))
    offset = number * from_host(column.extent) + Polynomial.of(column)

    parts = {
        each: scratch_buffer(context, "partial_sums", each.dtype, volume([program, column]))
        for each in totals
    }
    adding = []
    for total, part in parts.items():
        so_far = Load(total.dtype, part, offset, is_later, Const(total.dtype, 0.0))
        adding.append(
            Write(part, offset, Apply(total.dtype, Opcode.ADD, (so_far, total.body)), None, spans.get(total))
        )
    own = {part.name for part in parts.values()}
    every = [*formulas, Formula(box, tuple(adding), spans)]
    sweep = Sweep(tuple(rows), None, {column: ending_of(context, column, every)}, ((column,),), share=share)
    context.remark(formulas[0].writes[0].span, "rows are swept, and their columns are summed on the way")
    return sweep.step(
        draft, every, views._replace(unmasked=views.unmasked | own, masked=views.masked | own)
    ), {
        total: Reduce(total.dtype, Combine.ADD, (program,), whole_load(part, row_major([program, column])))
        for total, part in parts.items()
    }
