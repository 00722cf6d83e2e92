"""The GPU sanitizer: an access outside its argument is masked off, and the first one is recorded."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.structure import addresses_memory
from ...ir.dtypes import DType
from ...ir.lists import extents_of
from ...ir.nodes import Block, Op, Value
from ...ir.opcodes import CONTROL, MASK_SLOTS, Combine, Opcode
from ...ir.plans import FAULT_RECORD, Scratch
from ...ir.types import I64, Kind, Type, pointer_to
from ..shared.context import Draft, DraftRewriter

_VERBS = {Opcode.LOAD: "load", Opcode.STORE: "store", Opcode.ATOMIC: "atomic", Opcode.ATOMIC_CAS: "atomic"}


def check_bounds(draft: Draft) -> Draft | None:
    return _Checks(draft).finish() if draft.indices.having(*_VERBS, Opcode.ITEM) else None


class _Limits(NamedTuple):
    """The addresses of a buffer's element 0, of its first byte, and of the byte after its last."""

    zero: Value
    start: Value
    end: Value


class _Tracking(DraftRewriter):
    """Carries a list member's limits with each pointer into it, since only the program knows which member it is."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        members = (op.result for op in self.indices.having(Opcode.ITEM) if op.result.type.is_pointer)
        joined = self.indices.upstream(self.indices.downstream(members, addresses_memory), addresses_memory)
        self.tracked = {value for value in joined if value.type.is_pointer}
        self.limits: dict[Value, _Limits] = {}

    def limits_of(self, pointer: Value) -> _Limits:
        """The limits of a pointer, which must be tracked or be a parameter."""
        if pointer in self.limits:
            return self.limits[pointer]
        b, name, zero = self.b, pointer.name, self.b.apply(Opcode.ADDRESS, pointer)
        below, above = (
            b.mul(
                self.from_host(self.context.without_scratch(leaf(name)), leaf.__name__, DType.I64),
                pointer.dtype.bytes,
            )
            for leaf in (expr.before, expr.extent)
        )
        return _Limits(zero, b.sub(zero, below), b.add(zero, above))

    def rewrite(self, op: Op) -> Sequence[Value]:
        if self.tracked.isdisjoint(op.results):
            return self.copy(op)
        if op.code in CONTROL:
            return self._with_more_slots(op)
        results = self.copy(op)
        self.limits.update(zip(op.results, self._derived(op, results[0]), strict=True))
        return results

    def _derived(self, op: Op, result: Value) -> list[_Limits]:
        b, operands = self.b, self.mapped(op.operands)
        if op.code in (Opcode.ADDPTR, Opcode.BITCAST):
            return [self.limits_of(op.operands[0])]
        if op.code is Opcode.ITEM:
            start, extent = b.apply(Opcode.ADDRESS, result), b.const(0, I64)
            if op.can_fault:
                extents = self.param(extents_of(operands[0].name), Type(DType.I64, (), Kind.NUMBERS))
                extent = b.one(Opcode.ITEM, [extents, *operands[1:]])
            return [_Limits(start, start, b.add(start, b.mul(extent, result.dtype.bytes)))]
        columns = [self.limits_of(old) if old.type.is_pointer else [self[old]] * 3 for old in op.operands]
        type_ = I64.with_shape(result.shape)
        moved = [b.emit(op.code, each, type_, **op.attrs) for each in zip(*columns, strict=True)]
        return [_Limits(*each) for each in zip(*moved, strict=True)]

    def _with_more_slots(self, op: Op) -> Sequence[Value]:
        b, count = self.b, len(op.results)
        slots = [slot for slot, result in enumerate(op.results) if result in self.tracked]

        def limits_among(olds: Sequence[Value]) -> list[Value]:
            return [limit for slot in slots for limit in self.limits_of(olds[slot - count])]

        def note(olds: Sequence[Value], limits: Sequence[Value]) -> None:
            for place, slot in enumerate(slots):
                self.limits[olds[slot - count]] = _Limits(*limits[3 * place : 3 * place + 3])

        regions, firsts = [], [] if op.code is Opcode.IF else limits_among(op.operands)
        for region in op.regions:
            own = [Value(arg.type, name=arg.name) for arg in region.args]
            with b.inside(Block([*own, *(Value(first.type) for first in firsts)])) as block:
                if firsts:
                    note(region.args, block.args[len(own) :])
                block.yields = self.inline(region, own)
                if op.code is not Opcode.WHILE or region is op.regions[1]:
                    block.yields += limits_among(region.yields)
            regions.append(block)
        b.span = op.span
        results = b.emit(op.code, [*self.mapped(op.operands), *firsts], None, regions, **op.attrs)
        note(op.results, results[count:])
        return results[:count]


class _Checks(_Tracking):
    def prologue(self) -> None:
        context = self.context
        if not context.fault_record:  # The steps of a plan share one.
            context.fault_record = context.fresh_name("fault_record")
            context.scratch.insert(0, Scratch(context.fault_record, "i64", len(FAULT_RECORD)))
        self.record = self.param(context.fault_record, pointer_to(DType.I64))

    def rewrite(self, op: Op) -> Sequence[Value]:
        b, operands = self.b, self.mapped(op.operands)
        if op.code is Opcode.ITEM and op.can_fault:
            is_outside = b.apply(Opcode.GE, *(b.cast(each, DType.U64) for each in operands[1:]))
            cause = f"index {{element}} is out of range for `{operands[0].name}`"
            self._record(op, cause, is_outside, operands[1])
        if op.code not in _VERBS or not (roots := self.indices.roots(old := op.operands[0])):
            return super().rewrite(op)
        addresses, width = b.apply(Opcode.ADDRESS, operands[0]), old.dtype.bytes
        limits = [self.limits_of(each) for each in ([old] if old in self.tracked else roots)]
        fits = (
            b.all_of(b.apply(Opcode.LE, start, addresses), b.apply(Opcode.LE, addresses, b.sub(end, width)))
            for _, start, end in limits
        )
        inside = reduce(lambda x, y: b.apply(Opcode.OR, x, y), fits)
        element = b.sub(
            *(b.apply(Opcode.SHR, at, width.bit_length() - 1) for at in (addresses, limits[0].zero))
        )
        names = " or ".join(f"{'a member of ' * root.type.is_list}`{root.name}`" for root in roots)
        tests = {f"out-of-bounds {_VERBS[op.code]}: element {{element}} of {names}": inside}
        if any(root.dtype.bytes < width for root in roots):
            is_aligned = b.apply(Opcode.EQ, b.apply(Opcode.AND, addresses, width - 1), 0)
            tests = {f"misaligned {_VERBS[op.code]} of {old.dtype} in {names}": is_aligned, **tests}
        slot = MASK_SLOTS.get(op.code)
        for cause, holds in tests.items():
            breaks = b.apply(Opcode.NOT, holds)
            self._record(op, cause, breaks if slot is None else b.all_of(operands[slot], breaks), element)
        if slot is None:
            return self._unless_any_outside(op, operands, b.all_of(*tests.values()))
        operands[slot] = b.all_of(operands[slot], *tests.values())
        return self.copy(op, operands)

    def _unless_any_outside(self, op: Op, operands: list[Value], inside: Value) -> list[Value]:
        """Runs a compare-and-swap only if all its lanes are in bounds, since it has no mask."""
        b = self.b
        return b.if_(
            b.reduce_all(inside, Combine.AND),
            lambda: self.copy(op, operands),
            lambda: [b.const(0, op.result.type)],
        )

    def _record(self, op: Op, cause: str, outside: Value, element: Value) -> None:
        b, sites = self.b, self.context.fault_sites
        site = f"{cause}, in program {{program}}"
        if op.span:
            site += f"\n --> {op.span}\n  | {op.span.source.line(op.span.line).strip()}"
        sites.append(site)

        def write_details() -> list[Value]:
            first = b.reduce_all(b.select(outside, element, DType.I64.max), Combine.MIN)
            for field, value in enumerate([first, *map(self.program_id, range(3))], 1):
                b.emit(
                    Opcode.STORE,
                    [b.apply(Opcode.ADDPTR, self.record, field), b.cast(value, DType.I64), b.mask(True)],
                )
            return []

        def claim() -> list[Value]:
            previous = b.one(Opcode.ATOMIC_CAS, [self.record, b.const(0, I64), b.const(len(sites), I64)])
            return b.if_(b.apply(Opcode.EQ, previous, 0), write_details)

        b.if_(b.reduce_all(outside, Combine.OR), claim)
