"""Schedules a formula with matrix products: it copies awkward operands, multiplies, and adds up any pieces."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ....ir import expr
from ....ir.dtypes import DType
from ....ir.formulas import Formula, Index, Load, Term, credit
from ....ir.opcodes import Opcode, Precision
from ....ir.targets import PORTABLE_ARCH
from ...shared import cost_model, product_costs, product_tilings
from ...shared.aliasing import buffers_apart
from ...shared.context import Context, Declined, Draft
from ...shared.divisibility import vector_length
from ...shared.facts import Fact
from ...shared.product_costs import Choices, Form, Problem, Tiling
from .contractions import (
    Contraction,
    Operand,
    Sum,
    contraction_of,
    has_unit_stride,
    is_unpacked,
    loads_in,
    points_in,
)
from .copies import Matrices, copying_step, plan_copy
from .matrix_tiles import aligned_view, is_scratch
from .multiplying import Multiplying, Split, Traffic, adding_step, tile_count
from .operand_forms import (
    Feeding,
    Unit,
    consecutive_index,
    feed_plain_multipliers,
    feed_tensor_cores,
    starts_on_sectors,
    unit_of,
    view_of,
)


def schedule_product(draft: Draft, formula: Formula) -> list[Draft]:
    context = draft.context
    if context.arch < PORTABLE_ARCH:
        raise Declined(f"products have no schedule for sm_{context.arch}")
    work = contraction_of(
        formula,
        lambda index: product_costs.fills_a_side(context, index.extent),
        lambda index: product_costs.fills_a_step(context, index.extent),
    )
    if any(is_unpacked(operand) for each in work.sums for operand in (each.left, each.right)):
        raise Declined(
            "an operand is unpacked from what it loads, which the kernel's own tiles read as vectors"
        )
    unit = unit_of(work)
    axes = [work.rows, work.columns, *work.loops]
    sizes = [axis.extent for axis in axes if len(axis.outer + axis.inner) > 1]
    sizes += [points_in(formula.box)] * (len(formula.box) > 2)
    if not context.assume(Fact.RANGE, *(expr.at_most(size, DType.I32.max) for size in sizes)):
        raise Declined("it has too many points")

    problem = _problem(draft, work)
    # The author's tiles cannot do better on a grid that leaves most SMs idle, as a long sum's does for its gradients.
    is_starved = expr.negation(cost_model.fills_card(draft.programs, 0.5)) if context.has_host else 0
    reasons = (problem.fills_its_tiles, is_starved)
    if not context.is_thrifty and not any(product_costs.asks(context, each) for each in reasons):
        raise Declined("its matrices are smaller than the schedules' tiles")

    feed = feed_plain_multipliers if unit is Unit.PLAIN else feed_tensor_cores
    feeding = feed(context, work, problem)
    copies, forms = feeding.copies, feeding.forms
    steps, work = _with_copies(draft, work.transposed() if feeding.is_swapped else work, copies)
    is_ready = unit is Unit.TENSOR_CORES and forms == (Form.READY, Form.READY)
    is_ragged = is_ready and context.has_host and _is_ragged(context, work, bool(copies))
    tiling = product_tilings.choose(context, _choices(draft, work, unit, feeding, is_ragged))
    work = work.transposed() if tiling.is_swapped else work
    lefts, stored = len({each.left for each in work.sums}), len(formula.writes) + len(_tiles_loaded(work))
    tiling = product_costs.fitted(context, tiling, len(work.sums), lefts, stored)
    traffic = _traffic(draft, work, unit, forms, tiling)
    tiling = tiling if traffic.workers or len(work.sums) > 1 else product_costs.without_persisting(tiling)
    context.remark(formula.writes[0].span, _described(work, tiling, traffic, len(copies)))
    if is_ragged and copies and all(view_of(context, operand) for operand in work.operands):
        # Some such results could be stored in vectors, but too few to be worth the extra variants.
        draft, traffic = replace(draft, aligned_from=None), traffic._replace(stores_by_tma=False)
    if tiling.pieces == 1:
        return [*steps, Multiplying(draft, work, tiling, traffic).finish()]
    return [*steps, *_in_pieces(draft, work, tiling, traffic)]


def _problem(draft: Draft, work: Contraction) -> Problem:
    depth = expr.add(
        *(expr.mul(axis.extent, sums[0].left.term.dtype.bytes) for axis, sums in work.loops.items())
    )
    problem = Problem(
        work.rows.extent,
        work.columns.extent,
        depth,
        lambda rows, columns: tile_count(work, rows, columns),
        points_in(work.batch),
        may_split=len(work.loops) == 1,
        is_alone=len(draft.indices.having(Opcode.DOT)) <= len(work.sums),
    )
    return problem.in_miniature() if draft.context.options.eager else problem


def _with_copies(
    draft: Draft, work: Contraction, along_depth: Mapping[Operand, bool]
) -> tuple[list[Draft], Contraction]:
    copies = {each: plan_copy(draft.context, each, work.batch, way) for each, way in along_depth.items()}
    for source, target, _ in copies.values():
        credit(work.formula.spans, target.term, work.formula.spans.get(source.term))

    def read(operand: Operand) -> Operand:
        return copies[operand].target if operand in copies else operand

    steps = [copying_step(draft, work.formula, list(copies.values()))] if copies else []
    return steps, work.with_sums(lambda each: Sum(each.product, read(each.left), read(each.right)))


def _choices(draft: Draft, work: Contraction, unit: Unit, feeding: Feeding, is_ragged: bool) -> Choices:
    context, forms = draft.context, feeding.forms
    problem = replace(_problem(draft, work), is_left_uneven=feeding.is_left_uneven)
    is_roomy, is_plain = product_costs.is_roomy(context), unit is Unit.PLAIN
    is_busy = bool(_tiles_loaded(work))
    is_ready, is_simple = forms == (Form.READY, Form.READY), problem.is_alone and not feeding.copies
    if not context.has_host:
        own = (
            0
            if context.options.eager
            else max((dot.result.type.size for dot in draft.indices.having(Opcode.DOT)), default=0)
        )
        return product_tilings.for_a_foreign_host(problem, forms, own, is_fast=unit is Unit.TENSOR_CORES)
    if context.is_thrifty:
        if unit is Unit.THREE_PASSES or not is_ready:
            return iter(())
        if is_simple and not (is_plain or is_ragged):
            is_even = starts_on_sectors(context, work.sums[0].right)
            return product_tilings.for_a_package(problem, is_even, is_busy=is_busy, is_roomy=is_roomy)
        return product_tilings.for_a_package_with_copies(
            problem, is_plain=is_plain, is_ragged=is_ragged, is_roomy=is_roomy
        )
    if is_plain:
        return product_tilings.for_plain_multipliers(problem)
    if forms[1] is not Form.READY:
        return product_tilings.for_any_layout(problem)
    if unit is Unit.THREE_PASSES:
        return product_tilings.for_short_registers(problem)
    if not is_ready:
        return product_tilings.through_registers(problem, forms[0])
    if any(each.left.term.dtype.is_fp8 and each.product.precision is Precision.IEEE for each in work.sums):
        return product_tilings.for_two_totals(problem)
    if is_ragged:
        return product_tilings.for_ragged_results(problem, is_roomy=is_roomy)
    choices = product_tilings.for_ready_operands if is_simple else product_tilings.for_few_variants
    return choices(problem, is_busy=is_busy, is_roomy=is_roomy)


def _is_ragged(context: Context, work: Contraction, has_copies: bool) -> bool:
    """Whether a result is stored an element at a time, where other sizes or addresses would let it go in vectors."""
    axes = work.rows, work.columns
    if any(len(axis.inner) > 1 for axis in axes):
        return False
    for write in work.formula.writes:
        # A length that made a narrower operand ragged counts as ragged for the result too.
        vector = max(map(vector_length, [write.pointer.dtype, *[work.sums[0].left.term.dtype] * has_copies]))
        fastest = (axis.length for axis in axes if has_unit_stride(write.offset, axis.inner[0]))
        if not context.assume(Fact.DIVISIBLE, *(expr.divides(vector, length) for length in fastest)):
            return True
        if aligned_view(context, write.pointer, write.offset, axes) is None:
            return True
    return False


def _tiles_loaded(work: Contraction) -> list[Load]:
    """The whole tiles that the epilogue loads."""
    loads = loads_in(*(write.value for write in work.formula.writes))
    return [
        load
        for load in loads
        if not any(load.free.isdisjoint(axis.inner) for axis in (work.rows, work.columns))
    ]


def _traffic(
    draft: Draft, work: Contraction, unit: Unit, forms: tuple[Form, Form], tiling: Tiling
) -> Traffic:
    context, left = draft.context, work.sums[0].left
    if unit is Unit.PLAIN:
        # Triton spills registers when it reads a TMA block that the FMA units need transposed.
        lies_well = isinstance(left.term, Load) and consecutive_index(left.term, left) in left.depth.inner
        return Traffic(loads_by_tma=(lies_well, lies_well))
    is_split, options = tiling.pieces != 1 and not tiling.may_be_whole, context.options
    short = (
        _has_too_few_rows(context, work, tiling) if is_split and forms[0] is Form.READY else (False, False)
    )
    views = [view_of(context, operand) for operand in work.operands]
    # With two accumulators in one flattened loop, ptxas waits for each tensor-core instruction before the next.
    persists = all(views) and tiling.part and len(work.sums) == 1 and options.flatten_loops != "never"
    return Traffic(
        loads_by_tma=(not short[0], not short[1]),
        stores_by_tma=product_costs.is_worth_a_descriptor(
            context, tiling, sum(write.pointer.dtype.bytes for write in work.formula.writes)
        ),
        turns_left=forms == (Form.TURNED, Form.READY) and left.term.dtype is DType.F32,
        may_overlap=any(views) and unit is Unit.TENSOR_CORES and (is_split or _may_repeat(context, work)),
        workers=_problem(draft, work).sms if persists and "persist" not in options.disabled else 0,
    )


def _has_too_few_rows(context: Context, work: Contraction, tiling: Tiling) -> tuple[bool, bool]:
    """For each side, whether to load it through pointers, since TMA is slow to fill most of a tile with zeros."""
    product, left, right = work.sums[0]
    operand = right if tiling.is_swapped else left
    term, depth = operand.term, operand.depth
    # Only TMA rounds to TF32 at no cost.
    if not isinstance(term, Load) or (term.dtype is DType.F32 and product.precision is Precision.TF32ROUNDED):
        return False, False
    is_short = (
        consecutive_index(term, operand) in depth.inner
        and (tiling.is_swapped or product_costs.leaves_rows_empty(context, left.side.length, tiling))
        and context.assume(Fact.DIVISIBLE, expr.divides(vector_length(term.dtype), depth.length))
    )
    return is_short and not tiling.is_swapped, is_short and tiling.is_swapped


def _may_repeat(context: Context, work: Contraction) -> bool:
    """Whether it is safe to compute and store a point twice."""
    writes = work.formula.writes
    loads = [load for load in _tiles_loaded(work) if not is_scratch(context, load.pointer)]
    apart = [buffers_apart(frozenset(), write.pointer, load.pointer, 0) for write in writes for load in loads]
    return not any(write.combine for write in writes) and context.assume(Fact.APART, *apart)


def _in_pieces(draft: Draft, work: Contraction, tiling: Tiling, traffic: Traffic) -> list[Draft]:
    (depth,) = work.loops
    steps = depth.tiles(work.in_a_step(tiling.depth))
    share = expr.cdiv(steps, tiling.pieces)
    piece = Index("piece", expr.cdiv(steps, share))
    is_needed = expr.apply("<", 1, piece.extent) if tiling.may_be_whole else 1
    is_turned = has_unit_stride(work.formula.writes[0].offset, work.rows.inner[-1])
    lying = work.transposed() if is_turned else work
    partials: dict[Term, Load] = {}
    for product, _, _ in work.sums:
        partials[product], rows, columns = Matrices.of(
            draft.context,
            "partial",
            product.dtype,
            [piece, *work.batch],
            lying.rows,
            lying.columns,
            vector_length(product.dtype),
            is_needed,
        )
    split = Split(piece, share, partials, rows, columns, is_needed)
    as_multiplied = split._replace(rows=columns, columns=rows) if is_turned else split
    return [
        Multiplying(draft, work, tiling, traffic, as_multiplied).finish(),
        adding_step(draft, lying, split),
    ]


def _described(work: Contraction, tiling: Tiling, traffic: Traffic, copies: int) -> str:
    rows, columns = ("*".join(index.name for index in axis.inner) for axis in (work.rows, work.columns))
    depth, is_split = work.in_a_step(tiling.depth), tiling.pieces != 1
    parts = {
        f"its tiles are {tiling.rows} of `{rows}` by {tiling.columns} of `{columns}`, {depth} deep": True,
        f"it first copies {'an operand' if copies == 1 else f'{copies} operands'}": copies,
        "half are mirror images": work.is_symmetric and tiling.rows == tiling.columns,
        "the left operand is turned in registers": traffic.turns_left,
        "one program for each SM loops over them": traffic.workers,
        f"programs {'may ' * tiling.may_be_whole}share each sum, and a further step adds their pieces": is_split,
    }
    return "; ".join(text for text, holds in parts.items() if holds)
