"""Derives a kernel's contract: the buffers that it writes, and the preconditions that every launch must meet.

For example, a descriptor must fit within its tensor. The analysis reads the frontend's IR and assumes no facts. It
refuses a launch for an op only if some program is sure to run that op, and every expression involved is defined.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ..ir import expr
from ..ir.analysis.implication import Premises
from ..ir.analysis.indices import Indices
from ..ir.analysis.intervals import Intervals
from ..ir.analysis.polynomial import ProgramId
from ..ir.analysis.probes import Probe
from ..ir.analysis.structure import addresses_memory
from ..ir.dtypes import DType
from ..ir.expr import Expr
from ..ir.nodes import Function, Op, Value, descriptor_parts
from ..ir.opcodes import MASK_SLOTS, READS, WRITES, Opcode
from ..ir.plans import Contract, Requirement

_AXES = frozenset(range(3))
_MOST_COMPARED = 8
"""How many earlier requirements are checked for one that makes a new requirement redundant."""


def contract_of(function: Function) -> Contract:
    indices = Indices(function)
    launch = Launch(indices)
    written = {root for op in indices.having(*WRITES) for root in indices.roots(op.operands[0])}
    readers = indices.having(*READS, Opcode.INLINE_ASM, Opcode.ADDRESS)
    read = {root for op in readers for operand in op.operands for root in indices.roots(operand)}
    impure = (op for op in indices.having(Opcode.INLINE_ASM) if not op.is_pure)
    exposed = {root for op in impure for operand in op.operands for root in indices.roots(operand)}
    messages: dict[Expr, str] = {}
    for condition, message in (
        *_offsets_reach(indices),
        *_descriptors_fit(launch),
        *_pointers_are_set(launch),
    ):
        messages.setdefault(launch.intervals.simplify(condition), message)
    return Contract(
        tuple(p.name for p in function.params if p in written),
        tuple(Requirement(*each) for each in messages.items() if each[0] != 1),
        tuple(p.name for p in function.params if p in read),
        tuple(p.name for p in function.params if p in exposed),
    )


class View(NamedTuple):
    """A descriptor as the host sees it. `start` counts elements from `root`."""

    root: Value
    start: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    @property
    def parts(self) -> tuple[Expr, ...]:
        return (self.start, *self.shape, *self.strides)

    def fits(self) -> Expr:
        spans = [expr.mul(expr.sub(n, 1), stride) for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = (
            expr.add(self.start, *(expr.apply(end, span, 0) for span in spans)) for end in ("min", "max")
        )
        inside = expr.all_of(
            expr.at_most(expr.sub(0, expr.before(self.root.name)), low),
            expr.apply("<", high, expr.extent(self.root.name)),
        )
        return expr.any_of(*(expr.at_most(n, 0) for n in self.shape), inside)


class Launch:
    """What the host can tell of a launch, by following the programs at the corners of its grid."""

    def __init__(self, indices: Indices) -> None:
        self.indices, self.intervals = indices, Intervals(indices.function.params)
        self._corners: dict[frozenset[int], Probe] = {}

    @cached_property
    def uniform(self) -> Probe:
        return Probe(self.indices)

    def corner(self, last_along: frozenset[int] = frozenset()) -> Probe:
        if last_along not in self._corners:
            program = [
                expr.sub(size, 1) if a in last_along else 0 for a, size in enumerate(self.indices.grid)
            ]
            self._corners[last_along] = Probe(self.indices, program)
        return self._corners[last_along]

    def surely_runs(self, op: Op) -> Expr:
        """The condition that some program is sure to run the op. The condition is defined in every launch."""
        probes = (
            [self.uniform] if self.uniform.reaches(op) is not None else map(self.corner, (frozenset(), _AXES))
        )
        known = [condition for probe in probes if (condition := probe.reaches(op)) is not None]
        return expr.any_of(*map(self.intervals.surely, known))

    def view(self, descriptor: Op, probe: Probe) -> View | None:
        """The descriptor's view, if its shape and strides are launch-uniform and the probe knows its base."""
        base, shape, strides = descriptor_parts(descriptor)
        roots, known = self.indices.roots(base), self.uniform.values
        if (
            len(roots) != 1
            or base not in probe.values
            or not all(size in known for size in (*shape, *strides))
        ):
            return None
        return View(
            roots[0], probe.values[base], tuple(known[n] for n in shape), tuple(known[s] for s in strides)
        )


def _offsets_reach(indices: Indices) -> Iterator[Requirement]:
    varying = [op for op in indices.having(Opcode.ADDPTR) if op.operands[1].constant is None]
    by_i32, by_others = (
        indices.downstream(
            (op.result for op in varying if (op.operands[1].dtype is DType.I32) == is_i32), addresses_memory
        )
        for is_i32 in (True, False)
    )
    accessed = {op.operands[0] for op in indices.accesses}
    limits: dict[Value, int] = {}
    for pointer in accessed & (by_i32 - by_others):
        for root in indices.roots(pointer):
            # The two widths differ after a cast.
            most = DType.I32.max * pointer.dtype.bytes // root.dtype.bytes
            limits[root] = min(most, limits.get(root, most))
    for root in indices.params_among(limits):
        name, subject = root.name, "a member of " * root.type.is_list
        yield Requirement(
            expr.at_most(expr.add(expr.before(name), expr.extent(name)), limits[root]),
            f"{subject}`{name}` spans more than {limits[root]} elements, and the kernel's i32 offsets would "
            "overflow: compute them in i64",
        )


def _descriptors_fit(launch: Launch) -> Iterator[Requirement]:
    for op in launch.indices.having(Opcode.DESCRIPTOR):
        for view in _views_made(launch, op):
            applies = expr.all_of(launch.surely_runs(op), launch.intervals.defined(*view.parts))
            # A kernel may be given None for a tensor that only some of its programs could have used.
            is_unset = expr.equal(expr.extent(view.root.name), 0) if launch.uniform.reaches(op) is None else 0
            yield Requirement(expr.any_of(expr.negation(applies), is_unset, view.fits()), overreach(op, view))


def overreach(descriptor: Op, view: View) -> str:
    return f"the descriptor made at {_place(descriptor)} reaches past `{view.root.name}`"


def _views_made(launch: Launch, descriptor: Op) -> list[View]:
    """The view that all programs make. If each program has its own, as in a batch, the views at the two ends."""
    if view := launch.view(descriptor, launch.uniform):
        return [view]
    if launch.uniform.reaches(descriptor) is None or not _is_a_batch(launch.indices, descriptor):
        return []
    base = launch.indices.of(descriptor.operands[0])
    falling = frozenset(a for a in _AXES if min(base.coefficient(ProgramId(a)).terms.values(), default=0) < 0)
    ends = (launch.view(descriptor, launch.corner(axes)) for axes in (falling, _AXES - falling))
    return [view for view in ends if view]


def _is_a_batch(indices: Indices, descriptor: Op) -> bool:
    """Whether the descriptor's base is only sums and products of program ids and host values."""
    from_ids = indices.upstream([descriptor.operands[0]], lambda value: indices.host(value) is None)
    plain = (Opcode.ADDPTR, Opcode.ADD, Opcode.MUL, Opcode.CAST, Opcode.PROGRAM_ID)
    return all(
        indices.host(v) is not None or v.made_by(*plain) or v in indices.function.params for v in from_ids
    )


def _pointers_are_set(launch: Launch) -> Iterator[Requirement]:
    """A null or empty buffer is refused where the first lane of the first program is sure to access it."""
    first, intervals = launch.corner(), launch.intervals
    demanded: defaultdict[Value, list[Expr]] = defaultdict(list)
    """For each buffer, the conditions under which it has been required so far."""
    for op in launch.indices.having(*MASK_SLOTS):
        roots, reached = launch.indices.roots(op.operands[0]), first.reaches(op)
        mask = first.values.get(op.operands[MASK_SLOTS[op.code]])
        if len(roots) == 1 and reached is not None and mask is not None:
            is_accessed = intervals.surely(expr.all_of(reached, mask))
            plainly = intervals.simplify(is_accessed)
            premises = Premises(intervals, [plainly])
            if plainly == 0 or any(map(premises.imply, demanded[roots[0]][:_MOST_COMPARED])):
                continue
            demanded[roots[0]].append(plainly)
            yield Requirement(
                expr.any_of(expr.apply("<", 0, expr.extent(roots[0].name)), expr.negation(is_accessed)),
                f"`{roots[0].name}` is None or empty, and the kernel accesses it at {_place(op)}",
            )


def _place(op: Op) -> str:
    return f"{op.span.source.name}:{op.span.line}" if op.span else "an unknown line"
