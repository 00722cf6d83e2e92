"""Raises the forward kernel, writes each input's gradient as formulas, and schedules those."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ....ir import expr
from ....ir.expr import Expr
from ....ir.formula_text import print_formulas
from ....ir.formulas import TRUE, Formula, Index, Load, Product, Term, Write, indices_of, strides_of, walk
from ....ir.nodes import Value
from ....ir.opcodes import LOOPS, Opcode
from ...formulas.maps.parts import whole_load
from ...formulas.maps.preparing import taps_of
from ...formulas.raising.bounds import Ranges, of_host
from ...formulas.raising.kernel import raise_kernel
from ...formulas.raising.one_to_one import demand_interleaved
from ...formulas.reindexing import volume, with_plain_digits, with_shared_digits
from ...formulas.schedule_formulas import scheduled
from ...shared.context import Declined, Draft
from ...shared.cost_model import MOST_GRADIENT_STAGES, MOST_STEPS
from ...shared.facts import Fact
from ...shared.map_costs import MOST_TAPS
from ..request import Request
from ..totals import InFixedPoint, InScratch, Place, Total, cleared, shared_total
from .adjoints import Adjoints
from .axes import likely_axes
from .gathering import gathered
from .norms import with_column_totals
from .outputs import with_outputs_read
from .picking import with_picks_in_rows
from .scattering import scattering
from .stages import Stages, Sum
from .taps import small_window, tap_by_tap
from .terms import ON_TERMS, summed


def steps_of_formulas(forward: Draft, request: Request, needed: Collection[Value]) -> list[Draft]:
    """The backward steps, which read only the `needed` forward buffers.

    It raises Declined, so call it within `Draft.attempt`.
    """
    context = forward.context
    if not request.inputs.keys().isdisjoint(request.outputs):
        raise Declined("it updates a buffer in place")
    formulas = with_shared_digits(with_plain_digits(context, raise_kernel(forward, may_interleave=True)))
    if not request.has_own_gradients():
        raise Declined("two of its gradients may overlap")
    seeds = {buffer: place.buffer for buffer, place in request.outputs.items()}
    adjoints = Adjoints(formulas, request.inputs, seeds)
    places = [*request.inputs.values(), *request.outputs.values()]
    if any(place.is_given != 1 or place.span.before != 0 for place in places):
        raise Declined("a gradient may be None, or a reversed view")
    used = walk(
        term for each, adjoint in adjoints.of_loads.items() for term in (each.mask, *each.indirect, adjoint)
    )
    if any(isinstance(term, Load) and term.pointer not in (*needed, *seeds.values()) for term in used):
        raise Declined("its formulas would read a buffer that the caller need not pass")

    of_loads = with_outputs_read(request, formulas, adjoints)
    gradients = _Gradients(forward, request, Stages(context, formulas, adjoints.spans))
    for buffer, gradient in request.inputs.items():
        gradients.add(gradient, {each: share for each, share in of_loads.items() if each.pointer is buffer})
    return gradients.steps()


class _Gradients:
    def __init__(self, forward: Draft, request: Request, stages: Stages) -> None:
        self.forward, self.context, self.request, self.stages = forward, forward.context, request, stages
        self.clearing: list[Draft] = []
        self.scattering: list[Draft] = []
        self.formulas: list[Formula] = []
        self._started: set[Place] = set()

    def add(self, gradient: Place, adjoints: Mapping[Load, Term]) -> None:
        strays: list[Load] = []
        if not self.context.options.deterministic:
            adjoints, strays = with_picks_in_rows(
                adjoints, lambda count: self.request.overwrite and self.request.is_filled(gradient, count)
            )
        strided = {
            each: share for each, share in adjoints.items() if strides_of(each.offset) and not each.indirect
        }
        if strided and (self._in_place(gradient, strided) or self._gathered(gradient, strided)):
            adjoints = {each: share for each, share in adjoints.items() if each not in strided}
        left = {
            each: share
            for each, share in adjoints.items()
            if len(strided) == 1 or each not in strided or not self._in_place(gradient, {each: share})
        }
        if left:
            # A pick from another row is too rare to be worth a wider copy of the gradient.
            is_rare = set(left) <= set(strays)
            self._scatter(
                gradient, left, Total(gradient) if is_rare else shared_total(self.context, gradient)
            )
        self._start(gradient, 0)

    def _start(self, gradient: Place, distinct_elements: Expr) -> bool:
        """Call this before each write to the gradient. It returns True if that write may store, and need not add."""
        is_first = self.request.overwrite and gradient not in self._started
        self._started.add(gradient)
        if is_first and not (distinct_elements and self.request.is_filled(gradient, distinct_elements)):
            self.clearing.append(cleared(self.forward, gradient))
        return is_first

    def _write(self, gradient: Place, box: Sequence[Index], shares: Sequence[Write]) -> None:
        replaces = self._start(gradient, expr.mul(volume(box), len(shares)))
        pointer, writes = gradient.buffer, []
        for write in shares:
            earlier = ON_TERMS.cast(whole_load(pointer, write.offset), write.value.dtype)
            value = write.value if replaces else ON_TERMS.apply(Opcode.ADD, earlier, write.value)
            writes.append(write._replace(pointer=pointer, value=ON_TERMS.cast(value, pointer.dtype)))
        self.formulas.append(Formula(tuple(box), tuple(writes), self.stages.spans))

    def _in_place(self, gradient: Place, adjoints: Mapping[Load, Term]) -> bool:
        """Writes the gradient at the loads' own offsets, if they read no element twice. Returns whether it did."""
        boxes: defaultdict[frozenset[Index], list[Load]] = defaultdict(list)
        for each in adjoints:
            boxes[indices_of(each.offset)].append(each)
        if len(boxes) > 1 or any(each.mask is not TRUE for each in adjoints):
            return False
        ((indices, loads),), ranges = boxes.items(), Ranges(self.context)
        shares: list[Write] = []

        def is_no_window(term: Sum) -> bool:
            """Whether the sum is not a pooling window, which is too short to be swept as a row."""
            return (
                isinstance(term, Product)
                or len(term.over) < 2
                or not indices.issuperset(term.over)
                or taps_of(term) > MOST_TAPS
            )

        with self.forward.attempt(self.stages.spans.get(loads[0])):
            for index in sorted(indices, key=repr):
                ranges.extents[index] = of_host(index.extent)
                ranges.demand_positive(ranges.extents[index])
            box = demand_interleaved(ranges, [each.offset for each in loads], self.stages.ordered(indices))
            # Loads of one buffer at several offsets are as likely a stencil as the parts of a row.
            if not self.context.assume(
                Fact.RANGE if len(loads) == 1 else Fact.INCIDENTAL, *ranges.conditions()
            ):
                raise Declined(f"`{loads[0].pointer.name}` may be read twice at one element")
            shares = [
                Write(
                    each.pointer,
                    each.offset,
                    self.stages.with_sums_saved(summed(adjoints[each], each.free - indices), is_no_window),
                    None,
                    self.stages.spans.get(each),
                )
                for each in loads
            ]
        if shares:
            self._write(gradient, box, shares)
        return bool(shares)

    def _gathered(self, gradient: Place, adjoints: Mapping[Load, Term]) -> bool:
        span, found = self.stages.spans.get(next(iter(adjoints))), None
        for axes in likely_axes(adjoints):
            with self.forward.attempt(span):
                found = gathered(self.stages, adjoints, gradient.span.extent, axes)
            if found:
                write = Write(gradient.buffer, found.offset, found.value, None, span)
                self._write(gradient, found.box, [write])
                return True
        return False

    def _scatter(self, gradient: Place, adjoints: Mapping[Load, Term], total: Total) -> None:
        forward, stages = self.forward, self.stages
        groups: defaultdict[frozenset[Index], list[Term]] = defaultdict(list)
        for each, share in adjoints.items():
            place = Load(
                each.dtype, each.pointer, each.offset, each.mask, ON_TERMS.const(0, each.dtype), each.indirect
            )
            stages.spans[place] = stages.spans[each] = stages.spans.get(each) or stages.spans.get(share)
            if taps := small_window(stages, each, share):
                groups[each.free.difference(taps)] += tap_by_tap(stages, taps, (place, share))
            else:
                groups[each.free] += map(stages.with_sums_saved, (place, share))
        if isinstance(total, InScratch):
            self.scattering.append(total.clear(forward))
        for run in (total.measuring, total) if isinstance(total, InFixedPoint) else (total,):
            self.scattering += [scattering(forward, stages, box, terms, run) for box, terms in groups.items()]
        if isinstance(total, InScratch):
            self.scattering.append(total.finish(forward, replaces=self._start(gradient, gradient.span.size)))
        for each in adjoints:
            self.context.remark(
                stages.spans.get(each), f"the gradient of `{each.pointer.name}` is scattered by atomics"
            )

    def steps(self) -> list[Draft]:
        rows, left = with_column_totals(self.forward, self.stages, self.formulas)
        for formula in left:
            self.stages.add(formula.box, formula.writes)
        most = MOST_STEPS if self.forward.indices.having(*LOOPS) else MOST_GRADIENT_STAGES
        if self.stages.saving_count + 1 > most:
            raise Declined(f"its formulas would pass sums through more than {most} stages")
        stages = self.stages.in_turn()
        formulas = [formula for stage in stages for formula in stage]
        if formulas and not rows:
            self.context.remark(self.forward.function.span, f"it computes\n{print_formulas(formulas)}")
        made = [step for stage in stages for step in scheduled(self.forward, stage, at_any_cost=True)]
        return [*self.clearing, *rows, *made, *self.scattering]
