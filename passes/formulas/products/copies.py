"""Computes awkward operands into scratch memory, as aligned matrices in the layout that the hardware wants."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ....ir import expr
from ....ir.analysis.polynomial import Host, Polynomial
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.formulas import TRUE, Const, Formula, Index, Load, Write
from ....ir.nodes import Value
from ....ir.plans import Scratch
from ....ir.types import pointer_to
from ...shared.context import Context, Declined, Draft
from ...shared.facts import Fact
from ...shared.product_costs import COPY_TILE, LINE_BYTES
from ..building import StepBuilder
from .contractions import Axis, Operand, loads_in
from .matrix_tiles import MatrixTile, digits, run_of


class Copy(NamedTuple):
    source: Operand
    target: Operand
    batch: tuple[Index, ...]


class Matrices(NamedTuple):
    """A stack of matrices in scratch memory. Rows are padded, so that no mask cuts a vector."""

    element: Load
    slow: Axis
    fast: Axis

    @staticmethod
    def of(
        context: Context,
        stem: str,
        dtype: DType,
        batch: Sequence[Index],
        slow: Axis,
        fast: Axis,
        line: int,
        is_needed: Expr = 1,
    ) -> Matrices:
        """Allocates the matrices, with each row padded to a multiple of `line` elements."""
        size = expr.mul(expr.cdiv(fast.length, line), line)
        down, across = Index("scratch_row", slow.length), Index("scratch_column", size)
        offset = Polynomial.of(across)
        for index in reversed([*batch, *slow.outer, *fast.outer, down]):
            offset += Polynomial.of(index) * Polynomial.of(size if isinstance(size, int) else Host(size))
            size = expr.mul(size, index.extent)
        if not context.assume(Fact.RANGE, expr.at_most(size, DType.I32.max)):
            raise Declined("its scratch memory would be too large")
        context.scratch.append(
            Scratch(name := context.fresh_name(stem), str(dtype), expr.mul(size, is_needed))
        )
        element = Load(dtype, Value(pointer_to(dtype), name=name), offset, TRUE, Const(dtype, 0))
        return Matrices(element, Axis((down,), slow.outer), Axis((across,), fast.outer))


def plan_copy(context: Context, operand: Operand, batch: Sequence[Index], along_depth: bool) -> Copy:
    term, side, depth = operand
    own = tuple(index for index in batch if index in term.free)
    stem = next((load.pointer.name for load in loads_in(term)), "operand")
    axes = (side, depth) if along_depth else (depth, side)
    element, *made = Matrices.of(
        context, f"{stem}_copy", term.dtype, own, *axes, LINE_BYTES // term.dtype.bytes
    )
    return Copy(operand, Operand(element, *(made if along_depth else made[::-1])), own)


def copying_step(draft: Draft, formula: Formula, copies: Sequence[Copy]) -> Draft:
    """One step that makes all the copies. Each copy gets a range of the programs."""
    size = COPY_TILE // 4 if draft.context.options.eager else COPY_TILE
    counts = [expr.mul(*_tile_counts(copy, size)) for copy in copies]
    step = StepBuilder(draft, [expr.add(*counts)])
    b = step.b

    def one(copy: Copy, number: Value) -> list[Value]:
        *items, down, across = digits(step, number, _tile_counts(copy, size))
        source, target = (
            MatrixTile(
                step,
                formula.spans,
                dict(zip(copy.batch, items, strict=True)),
                (
                    run_of(step, copy.target.side, size, down)._replace(axis=each.side),
                    run_of(step, copy.target.depth, size, across)._replace(axis=each.depth),
                ),
            )
            for each in (copy.source, copy.target)
        )
        element = copy.target.term
        assert isinstance(element, Load)
        value = source.padded(copy.source.term, copy.source.depth.inner[0])
        with b.at(formula.spans.get(element)):
            target.store(Write(element.pointer, element.offset, element), value)
        return []

    def from_on(first: int, number: Value) -> list[Value]:
        if first == len(copies) - 1:
            return one(copies[first], number)
        count = step.host(counts[first], "programs")
        others = partial(from_on, first + 1, b.sub(number, count))
        return b.if_(b.less(number, count), partial(one, copies[first], number), others)

    return step.step(lambda: from_on(0, step.program_id(0)), num_warps=4)


def _tile_counts(copy: Copy, size: int) -> list[Expr]:
    return [
        *(index.extent for index in copy.batch),
        copy.target.side.tiles(size),
        copy.target.depth.tiles(size),
    ]
