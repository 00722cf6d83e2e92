"""Writes gradients with no atomics, where an exchange leaves each of their elements to one lane of one program.

A 16-bit gradient then needs no wider copy, and `deterministic=True` no fixed point.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....ir.analysis.structure import conjuncts
from ....ir.nodes import Op, Value
from ....ir.opcodes import CONTROL, WRITES, Opcode
from ....ir.types import Type, pointer_to
from ...legalise.check_descriptors import check_descriptors
from ...shared.context import Context, Declined, Draft, DraftRewriter
from ..footprints import elements_touched_once
from ..rules import wide
from ..totals import Place, Total
from .gather_atomics import gather_atomics


@dataclass
class Promised(Total):
    """A total whose atomics add to a buffer that does not exist. `with_promises_kept` has to replace them all."""

    target: Value

    @staticmethod
    def of(context: Context, gradient: Place) -> Promised:
        stand_in = Value(pointer_to(wide(gradient.buffer.dtype)), name=context.fresh_name("promised"))
        return Promised(gradient._replace(buffer=stand_in), gradient.buffer)


def with_promises_kept(swept: Draft, totals: Sequence[Promised], is_cleared: bool) -> list[Draft]:
    """Raises Declined."""
    swept = replace(check_descriptors(swept) or swept, has_checked_descriptors=True)
    steps = gather_atomics(swept) or [swept]
    for total in totals:
        adding = [at for at, step in enumerate(steps) if _atomics(step, total)]
        if len(adding) > 1 or adding == [0]:
            raise Declined(f"no second step sums all of `{total.target.name}`")
        for at in adding:
            stores = _Footprint(steps[at], total).finish()
            elements_touched_once(stores, stores.indices.having(Opcode.STORE))
            steps[at] = (_Storing if is_cleared else _Updating)(steps[at], total).finish()
    return steps


def _atomics(step: Draft, total: Promised) -> list[Op]:
    indices, name = step.indices, total.gradient.buffer.name
    atomics = indices.having(Opcode.ATOMIC)
    return [op for op in atomics if any(root.name == name for root in indices.roots(op.operands[0]))]


class _Storing(DraftRewriter):
    """Turns a total's atomics into stores to its real buffer."""

    def __init__(self, step: Draft, total: Promised) -> None:
        super().__init__(step)
        self.atomics = _atomics(step, total)
        params = {param.name: param for param in step.function.params}
        self.values[params[total.gradient.buffer.name]] = params[total.target.name]

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code is Opcode.RESHAPE:  # A plain copy would keep the stand-in's type of pointer.
            return [self.b.reshape(self[op.operands[0]], op.result.shape)]
        if op not in self.atomics:
            return self.copy(op)
        pointers, (value, mask) = self[op.operands[0]], self.stored(op)
        self.b.emit(Opcode.STORE, [pointers, self.b.cast(value, pointers.dtype), mask])
        return [self.placeholder(op.result)]

    def stored(self, atomic: Op) -> Sequence[Value]:
        """The value and the mask."""
        return self.mapped(atomic.operands[1:])


class _Updating(_Storing):
    def stored(self, atomic: Op) -> Sequence[Value]:
        b, (pointers, value, mask) = self.b, self.mapped(atomic.operands)
        earlier = b.one(Opcode.LOAD, [pointers, mask, b.const(0, Type(pointers.dtype, value.shape))])
        return b.add(b.cast(earlier, value.dtype), value), mask


class _Footprint(_Storing):
    """Only stores zeros, wherever the atomics might add. It ignores what the step's loops found out."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        is_other = op.code in WRITES and op not in self.atomics
        return [*map(self.placeholder, op.results)] if is_other else super().rewrite(op)

    def stored(self, atomic: Op) -> Sequence[Value]:
        b, indices, mask = self.b, self.indices, atomic.operands[2]
        found = indices.downstream(value for op in indices.having(*CONTROL) for value in op.results)
        known = b.all_of(*self.mapped(part for part in conjuncts(mask) if part not in found))
        return b.const(0, atomic.result.type), b.broadcast(known, mask.shape)
