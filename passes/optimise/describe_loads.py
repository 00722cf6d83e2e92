"""Turns the masked pointer loads of a long, large `dot` loop into descriptor loads, where TMA can then serve them.

Each descriptor starts at the first lane of the first iteration, and the mask becomes its shape. The threads then
spend no instructions on addresses between one product and the next.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.dependence import describe
from ...ir.analysis.indices import Indices, lanes_of, new_axes_of, with_axes
from ...ir.analysis.polynomial import Atom, Polynomial, Unknown
from ...ir.builder import splatted
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.nodes import Op, Value, loop_body, loop_carried, loop_inits
from ...ir.opcodes import LOOPS, Opcode
from ...ir.targets import has_tma
from ...ir.types import I32, Kind, Type
from ..legalise.choose_tma import tma_rules
from ..shared import cost_model
from ..shared.context import Declined, Draft, DraftRewriter
from ..shared.facts import Fact
from ..shared.lanes import at_first_lane, functions_of_lanes


class _Limit(NamedTuple):
    """`position < bound`, along one axis of a block."""

    position: Value
    bound: Value
    may_wrap: bool


class _View(NamedTuple):
    """How a load moves through a matrix. Its pairs are in the order of the block's axes."""

    first_pointers: Value
    strides: tuple[Expr, ...]
    steps: tuple[int, ...]
    limits: dict[int, _Limit]


def describe_loads(draft: Draft) -> Draft | None:
    context, indices = draft.context, draft.indices
    if draft.is_scheduled or not has_tma(context.arch) or context.options.descriptors != "auto":
        return None
    loops = {}
    for loop in indices.having(Opcode.FOR):
        ops = loop_body(loop).ops
        loads, dots = ([op for op in ops if op.code is code] for code in (Opcode.LOAD, Opcode.DOT))
        if (
            loads
            and dots
            and not any(op.code in LOOPS for op in ops)
            and cost_model.gains_by_tma(draft, dots)
        ):
            loops[loop] = [op for op in loads if op.result.type.rank == 2], dots
    if not loops:
        return None
    with draft.attempt(next(iter(loops)).span):
        views = {}
        for loop, (loads, dots) in loops.items():
            start, end = map(indices.bounds, loop.operands[:2])
            if not loads or start is None or end is None or loop.operands[0].type != I32:
                raise Declined("it is not a counted loop that loads matrices", loop)
            views[loop] = {load: _Reading(draft, loop).view(load) for load in loads}
            turns = expr.sub(end.high, start.low)
            if not context.pays(cost_model.repays_descriptors(turns, dots)):
                raise Declined("the loop is too short to repay the building of descriptors", loop)
            longest = max(side for load in loads for side in load.result.shape)
            fits = expr.at_most(expr.mul(expr.add(turns, 1), longest), DType.I32.max)
            if not context.assume(Fact.RANGE, start.given, end.given, fits):
                raise Declined("its offsets may overflow", loop)
        describing = _Describing(draft, views)
        described = describing.finish()
        for rule in (
            rule
            for op in describing.made
            if described.indices.users[op.result]
            for rule in tma_rules(described, op)
        ):
            if not rule.is_about_emptiness and not context.assume(rule.kind, rule.condition):
                raise Declined(f"TMA could not serve a descriptor: {rule.text}")
        for load in (load for loads in views.values() for load in loads):
            context.remark(load.span, "the masked pointers are now a descriptor")
        return described
    return None


def _comparisons(mask: Value, axes: Sequence[int]) -> Iterator[tuple[Op, Sequence[int]]]:
    """The comparisons that a mask ands together, each with the block's axes that its own axes map to."""
    if mask.constant is True:
        return
    op = mask.made_by(Opcode.AND, Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.LT, Opcode.GE)
    if op is None or not mask.shape:
        raise Declined("its mask is more than a limit on each axis", mask.op)
    if op.code in (Opcode.LT, Opcode.GE):
        yield op, axes
    else:
        inner = [axes[axis] for axis in new_axes_of(op)]
        for part in op.operands:
            yield from _comparisons(part, inner)


class _Reading:
    """Analyses the loads of one loop."""

    def __init__(self, draft: Draft, loop: Op) -> None:
        self.draft, self.indices, self.loop = draft, draft.indices, loop
        self.turn = Unknown(loop_body(loop).args[0])

    def _counted(self, index: Polynomial, *, widened: bool) -> Polynomial:
        """The index with the loop's induction variables in terms of its iteration.

        With `widened` it looks through casts, which is exact only modulo 2^32.
        """
        indices, known = self.indices, dict[Atom, Polynomial]()
        turns = Polynomial.of(self.turn) - indices.of(self.loop.operands[0])
        for atom in (atom for atom in index.atoms if isinstance(atom, Unknown)):
            value = atom.value
            if (
                widened
                and value.made_by(Opcode.CAST)
                and (source := indices.sources(value)[0]).dtype is DType.I32
            ):
                axes = {old.axis: new.axis for old, new in zip(lanes_of(value), atom.lanes, strict=True)}
                inner = self._counted(indices.of(source), widened=False) if value.dtype is DType.I64 else None
                known |= (
                    {atom: with_axes(inner, [axes.get(a, a) for a in range(value.type.rank)])}
                    if inner
                    else {}
                )
            elif value.type == I32 and value in loop_carried(self.loop):
                step = indices.fixed_step(self.loop, slot := loop_carried(self.loop).index(value))
                if step and step.code is Opcode.ADD and step.operands[1].constant is not None:
                    known[atom] = indices.of(loop_inits(self.loop)[slot]) + turns * indices.of(
                        step.operands[1]
                    )
        return index.substituted(known)

    def _is_linear(self, index: Polynomial, tile: Value) -> bool:
        """Whether the index depends only on the lanes, the iteration, and scalars known before the loop."""
        indices = self.indices
        unknowns = (atom for atom in index.atoms if isinstance(atom, Unknown) and atom != self.turn)
        return (
            tile in functions_of_lanes(indices)
            and all(not atom.lanes and indices.is_invariant(atom.value, self.loop) for atom in unknowns)
            and all(op.is_pure and not op.can_fault for op in _makers_in_one_turn(indices, tile, self.loop))
        )

    def view(self, load: Op) -> _View:
        indices, loop, (pointers, mask, fill) = self.indices, self.loop, load.operands
        access = describe(indices, load)
        first_pointers = dict(zip(loop_carried(loop), loop_inits(loop), strict=True)).get(pointers, pointers)
        offset = access.offset and self._counted(access.offset, widened=True)
        if offset is None or len(access.lanes) != 2 or not self._is_linear(offset, first_pointers):
            raise Declined("its addresses are not those of a matrix", load)
        if load.attrs or (mask.constant is not True and repr(fill.constant) not in ("0", "0.0")):
            raise Declined("it has a hint, or a fill that is not zero", load)
        weights = [offset.coefficient(lane) for lane in access.lanes]
        strides = tuple(stride for weight in weights if (stride := weight.on_host()) is not None)
        height, width = load.result.shape
        moves = {
            weights[0] * Polynomial.of(height): (height, 0),
            weights[1] * Polynomial.of(width): (0, width),
        }
        if (
            len(strides) < 2
            or 1 not in strides
            or (steps := moves.get(offset.coefficient(self.turn))) is None
        ):
            raise Declined("it does not move through a matrix a block at a time", load)
        # If the buffer and the strides are small enough, addresses that are equal modulo 2^32 are equal.
        (root,) = access.roots
        parts = max(1, root.dtype.bytes // pointers.dtype.bytes)  # Parts of an element, after a cast.
        reaches = [*strides, expr.mul(expr.add(expr.extent(root.name), expr.before(root.name)), parts)]
        are_short = (expr.at_most(reach, DType.I32.max) for reach in reaches)
        if root in self.draft.scratch or not self.draft.context.assume(Fact.RANGE, *are_short):
            raise Declined("its tensor is too large", load)
        return _View(first_pointers, strides, steps, self._limits(mask, steps))

    def _limits(self, mask: Value, steps: Sequence[int]) -> dict[int, _Limit]:
        indices, context, limits = self.indices, self.draft.context, dict[int, _Limit]()
        for comparison, axes in _comparisons(mask, range(2)):
            position, bound = comparison.operands[0], splatted(comparison.operands[1])
            is_index = position.dtype in (DType.I32, DType.I64)
            index = indices.of(position) if is_index else Polynomial.of(0)
            if position.dtype is DType.I32:  # A counter wraps with it.
                index = self._counted(index, widened=False)
            values = indices.range_of(index)
            if comparison.code is Opcode.GE:  # The lower bound that a block pointer tests.
                is_met: Expr = 0
                if values and bound and bound.constant == 0 and is_index:
                    is_met = expr.all_of(values.within(DType.I32), expr.at_most(0, values.low))
                if not context.assume(Fact.RANGE, is_met):
                    raise Declined("its mask has a lower limit", comparison)
                continue
            lane = index.lanes[0] if len(index.lanes) == 1 else None
            if (
                lane is None
                or bound is None
                or (axis := axes[lane.axis]) in limits
                or [index.coefficient(atom).constant for atom in (lane, self.turn)] != [1, steps[axis]]
                or not self._is_linear(index, position)
                or not indices.can_hoist(bound, self.loop)
            ):
                raise Declined("its mask is more than a limit on each axis", comparison)
            never_wraps = values is not None and context.assume(Fact.RANGE, values.within(DType.I32))
            limits[axis] = _Limit(position, bound, not never_wraps)
        return limits


def _makers_in_one_turn(indices: Indices, value: Value, loop: Op) -> list[Op]:
    def is_made_in_the_loop(each: Value) -> bool:
        return each.op is not None and indices.is_inside(each, loop)

    return indices.makers_of(filter(is_made_in_the_loop, indices.upstream([value], is_made_in_the_loop)))


class _Describing(DraftRewriter):
    def __init__(self, draft: Draft, views: dict[Op, dict[Op, _View]]) -> None:
        super().__init__(draft)
        self.views = views
        self.descriptors: dict[Op, Value] = {}
        """The descriptor for each load, while a loop is being built with them."""
        self.made: list[Op] = []

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.descriptors:
            return [self._block(op)]
        if op not in self.views:
            return self.copy(op)
        b, (start, end) = self.b, self.mapped(op.operands[:2])
        turns = b.apply(Opcode.MAX, b.sub(b.cast(end, DType.I64), b.cast(start, DType.I64)), 1)
        parts, never_wraps = {}, []
        for load, view in self.views[op].items():
            shape = []
            for axis, side in enumerate(load.result.shape):
                size = b.mul(turns, side) if view.steps[axis] else b.const(side, turns.type)
                if limit := view.limits.get(axis):
                    first = b.cast(self._at_the_start(limit.position, op), DType.I64)
                    never_wraps += [b.apply(Opcode.LE, first, b.sub(2**31, size))] * limit.may_wrap
                    bound = b.apply(
                        Opcode.MIN, b.cast(self.hoisted(limit.bound, op), DType.I64), b.add(first, size)
                    )
                    size = b.sub(b.apply(Opcode.MAX, bound, first), first)
                shape.append(b.cast(size, DType.I32))
            parts[load] = self._at_the_start(view.first_pointers, op), shape

        def described() -> Sequence[Value]:
            self.descriptors = {
                load: self._descriptor(load, self.views[op][load], *parts[load]) for load in parts
            }
            b.span = op.span
            results = self.copy(op)
            self.descriptors = {}
            return results

        # An index that wraps would pass its mask again, which a descriptor's shape cannot express.
        return b.if_(b.all_of(*never_wraps), described, lambda: self.copy(op))

    def _at_the_start(self, tile: Value, loop: Op) -> Value:
        firsts = self.mapped([loop.operands[0], *loop_inits(loop)])
        self.values.update(zip(loop_body(loop).args, firsts, strict=True))
        self.rewrite_all(_makers_in_one_turn(self.indices, tile, loop))
        return at_first_lane(self, tile)

    def _descriptor(self, load: Op, view: _View, base: Value, shape: Sequence[Value]) -> Value:
        order = _order(view)
        block = Type(load.result.dtype, tuple(load.result.shape[axis] for axis in order), Kind.DESCRIPTOR)
        pitch = self.from_host(view.strides[order[0]], "pitch")
        self.b.span = load.span
        made = self.b.one(
            Opcode.DESCRIPTOR, [base, *(shape[axis] for axis in order), pitch, self.b.const(1)], block
        )
        self.made += filter(None, [made.op])
        return made

    def _block(self, load: Op) -> Value:
        b, loop = self.b, self.indices.parent[load]
        view, turn = self.views[loop][load], b.sub(self[loop_body(loop).args[0]], self[loop.operands[0]])
        offsets = [b.mul(turn, view.steps[axis]) for axis in _order(view)]
        return b.transpose(b.one(Opcode.DESCRIPTOR_LOAD, [self.descriptors[load], *offsets]), _order(view))


def _order(view: _View) -> tuple[int, int]:
    """The order of the block's axes in the descriptor, whose last stride must be 1."""
    return (0, 1) if view.strides[1] == 1 else (1, 0)
