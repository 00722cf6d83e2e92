"""Finds what keeps a product's operands from streaming straight to the multipliers, and decides which to copy first."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from ....ir import expr
from ....ir.dtypes import DType
from ....ir.expr import Expr
from ....ir.formulas import Index, Load
from ....ir.opcodes import Precision
from ....ir.plans import ALIGNMENT
from ....ir.rules import DOT_ACCUMULATORS
from ....ir.targets import has_tensor_memory, has_warp_group_products
from ...shared import product_costs
from ...shared.context import Context, Declined
from ...shared.divisibility import is_multiple, vector_length
from ...shared.facts import Fact
from ...shared.product_costs import SECTOR_BYTES, Form, Problem, asks
from .contractions import Contraction, Operand, has_unit_stride, loads_in
from .matrix_tiles import View, aligned_view, is_scratch, may_use_tma


class Unit(Enum):
    """The hardware that does the multiplying."""

    TENSOR_CORES = auto()
    THREE_PASSES = auto()
    PLAIN = auto()


class Feeding(NamedTuple):
    copies: dict[Operand, bool]
    """The operands to copy, each with whether its copy is contiguous along the depth."""
    forms: tuple[Form, Form]
    """The forms of the left operands and of the right ones, once the copies are made."""
    is_swapped: bool = False
    is_left_uneven: bool = False


def unit_of(work: Contraction) -> Unit:
    units = set()
    for product, left, _ in work.sums:
        dtype = left.term.dtype
        if dtype not in (DType.F32, *DOT_ACCUMULATORS):
            raise Declined(f"products of `{dtype}` have no schedule")
        slower = {Precision.IEEE: Unit.PLAIN, Precision.TF32X3: Unit.THREE_PASSES}
        units.add(
            slower.get(product.precision, Unit.TENSOR_CORES) if dtype is DType.F32 else Unit.TENSOR_CORES
        )
    if len(units) > 1:
        raise Declined("its products differ in precision")
    return units.pop()


def view_of(context: Context, operand: Operand) -> View | None:
    """The operand's view if TMA can load it, and else None."""
    term = operand.term
    if not may_use_tma(context) or not isinstance(term, Load) or not term.is_plain:
        return None
    return aligned_view(context, term.pointer, term.offset, (operand.side, operand.depth))


def consecutive_index(load: Load, operand: Operand) -> Index | None:
    lanes = (axis.inner[0] for axis in (operand.depth, operand.side) if len(axis.inner) == 1)
    is_clear = (index for index in lanes if not any(index in part.free for part in load.parts))
    return next((index for index in is_clear if has_unit_stride(load.offset, index)), None)


def _moves_in_vectors(context: Context, load: Load, operand: Operand) -> bool:
    if view_of(context, operand._replace(term=load)):
        return True
    if (index := consecutive_index(load, operand)) is None:
        return False
    vector = vector_length(load.dtype)
    is_whole = is_multiple(load.offset.without([index]), vector), expr.divides(vector, index.extent)
    is_aligned = int(is_scratch(context, load.pointer)) or expr.divides(
        ALIGNMENT, expr.address(load.pointer.name)
    )
    return context.assume(Fact.ALIGNED, is_aligned) and context.assume(Fact.DIVISIBLE, *is_whole)


def _form_of(context: Context, operand: Operand, along_depth: bool | None) -> Form:
    """Classifies an operand.

    `along_depth` says whether the hardware wants it contiguous along the depth, or is None for either.
    """
    axes = operand.side, operand.depth
    matrices = [
        load for load in loads_in(operand.term) if not any(load.free.isdisjoint(axis.inner) for axis in axes)
    ]
    if not all(_moves_in_vectors(context, load, operand) for load in matrices):
        return Form.SCATTERED
    if matrices != [operand.term]:
        return Form.COMPUTED
    lies = consecutive_index(matrices[0], operand) in operand.depth.inner
    return Form.READY if along_depth in (None, lies) else Form.TURNED


def _worst(context: Context, operands: list[Operand], along_depth: bool | None) -> Form:
    return max((_form_of(context, each, along_depth) for each in operands), key=lambda form: form.value)


def _sides(work: Contraction) -> tuple[list[Operand], list[Operand]]:
    return [each.left for each in work.sums], [each.right for each in work.sums]


def _lies_along_depth(operand: Operand) -> bool:
    """Whether the operand may be contiguous along the depth.

    Its copy keeps that layout, since not transposing is quicker.
    """
    found = [
        consecutive_index(load, operand)
        for load in loads_in(operand.term)
        if not load.free.isdisjoint(operand.depth.inner)
    ]
    return not found or not all(index in operand.side.inner for index in found)


def feed_tensor_cores(context: Context, work: Contraction, problem: Problem) -> Feeding:
    """Chooses the copies for tensor cores. The right operands end up ready, unless neither side is worth a copy."""
    sides, extents = _sides(work), (problem.rows, problem.columns)
    dtypes = {each.term.dtype for each in sides[0]}
    # From Hopper on, Triton has the tensor cores transpose only 16-bit float operands.
    turns_no_f32 = has_warp_group_products(context.arch) or has_tensor_memory(context.arch)
    along_depth = (
        True if any(each.bits == 8 for each in dtypes) or (turns_no_f32 and DType.F32 in dtypes) else None
    )
    forms = [_worst(context, side, along_depth) for side in sides]
    awkward = [number for number in (0, 1) if forms[number] is not Form.READY]
    if not context.has_host:  # There is nowhere to copy to.
        is_swapped = awkward == [1]
        return Feeding({}, (forms[is_swapped], forms[not is_swapped]), is_swapped)
    if not awkward:
        return _evened(context, work, problem)
    if not context.is_thrifty and asks(context, problem.is_tiny):
        return Feeding({}, (Form.SCATTERED, Form.SCATTERED))

    def is_worth_a_copy(number: int) -> bool:
        # A convolution reads each element again for every tap, so its (im2col) copy is larger than its source.
        is_window = any(_reads_again(load, each) for each in sides[number] for load in loads_in(each.term))
        form = Form.COMPUTED if is_window else forms[number]
        # On Blackwell, the loop is not pipelined if an operand is transposed in it.
        if (context.is_thrifty and not is_window) or (
            form is Form.TURNED and has_tensor_memory(context.arch)
        ):
            return True
        return asks(context, product_costs.worth_a_copy(problem, form, extents[number], extents[1 - number]))

    copied = list(filter(is_worth_a_copy, awkward))
    if len(awkward) == 2 and not copied:
        if asks(context, product_costs.is_too_thin_to_copy(problem)):
            return Feeding({}, (forms[0], forms[1]))
        copied = [int(asks(context, expr.at_most(problem.columns, problem.rows)))]
    copies = {each: along_depth or _lies_along_depth(each) for number in copied for each in sides[number]}
    left, right = (
        Form.READY if copies.keys() >= set(side) else form for side, form in zip(sides, forms, strict=True)
    )
    return Feeding(copies, (left, right)) if right is Form.READY else Feeding(copies, (right, left), True)


def _reads_again(load: Load, operand: Operand) -> bool:
    """Whether the load may reach an element by both its side and its depth, as a convolution does."""
    side, depth = (
        [load.offset.coefficient(index) for index in axis.outer + axis.inner]
        for axis in (operand.side, operand.depth)
    )
    return len(depth) > 1 and any(side) and (not load.is_plain or any(step in side for step in depth))


def starts_on_sectors(context: Context, operand: Operand) -> Expr:
    """The condition that the operand's rows start on memory sectors. It is 1 if TMA does not load the operand."""
    view = view_of(context, operand)
    return (
        expr.divides(SECTOR_BYTES // operand.term.dtype.bytes, list(view.strides.values())[-2]) if view else 1
    )


def _evened(context: Context, work: Contraction, problem: Problem) -> Feeding:
    """Copies an operand whose rows do not start on sectors.

    One copy is enough: in the widest tile, two rows in three are the right operand's.
    """
    ready, extents = (Form.READY, Form.READY), (problem.rows, problem.columns)
    for number in (1, 0):
        side = _sides(work)[number]
        pays = product_costs.worth_evening(problem, extents[number], extents[1 - number])
        if context.assume(Fact.INCIDENTAL, expr.negation(starts_on_sectors(context, side[0])), pays):
            return Feeding({each: _lies_along_depth(each) for each in side}, ready, number == 0, True)
    return Feeding({}, ready)


def feed_plain_multipliers(context: Context, work: Contraction, problem: Problem) -> Feeding:
    """Chooses the copies for FMA units.

    Those are three times slower on a right operand that is not contiguous along its columns.
    """
    lefts, rights = _sides(work)
    ready = Form.READY, Form.READY
    if _worst(context, rights, False) is Form.READY:
        return Feeding({}, ready)
    if _worst(context, lefts, False) is Form.READY:
        return Feeding({}, ready, True)
    if not context.has_host:
        return Feeding({}, ready)
    if context.is_thrifty:
        return Feeding(dict.fromkeys(rights, False), ready)
    if asks(context, product_costs.is_too_small_to_turn(problem)):
        return Feeding({}, ready)
    is_swapped = not asks(context, expr.at_most(problem.columns, problem.rows))
    return Feeding(dict.fromkeys(lefts if is_swapped else rights, False), ready, is_swapped)
