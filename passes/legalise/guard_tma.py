"""Builds TMA descriptors, with run-time tests for the rules that the host cannot check.

A shape that may be empty needs no fallback: the descriptor gets a stand-in shape, and every access is moved past its
end. For any other rule, a branch picks TMA or pointers. The branch is hoisted out of as many loops as possible (loop
unswitching), so that each version of a loop is pipelined as a whole.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ...ir.analysis.indices import Indices
from ...ir.nodes import Op, Value, descriptor_parts
from ...ir.opcodes import Opcode
from ..shared.context import Draft, DraftRewriter
from ..shared.divisibility import vector_length


class Relation(Enum):
    NOT_EMPTY = auto()
    AT_LEAST = auto()
    BELOW = auto()
    MULTIPLE_OF = auto()


class DeviceTest(NamedTuple):
    value: Value
    relation: Relation
    number: int
    access: Op | None = None
    """The access that the test is about, or None if it is about the descriptor itself."""


def site_of(indices: Indices, descriptor: Op, access: Op, test: DeviceTest) -> Op:
    """The access, or the outermost loop around it throughout which the test has one outcome."""
    site, around_both = access, indices.loops_around(descriptor)
    for loop in indices.loops_around(access):
        if loop in around_both or not indices.can_hoist(test.value, loop):
            break
        site = loop
    return site


class TmaBuilding(DraftRewriter):
    def __init__(self, draft: Draft, chosen: Mapping[Op, Sequence[DeviceTest]]) -> None:
        super().__init__(draft)
        self.chosen = chosen
        self.sites: defaultdict[Op, list[tuple[Op, DeviceTest]]] = defaultdict(list)
        for descriptor, tests in chosen.items():
            for test in (test for test in tests if test.relation is not Relation.NOT_EMPTY):
                for access in [test.access] if test.access else self.indices.users[descriptor.result]:
                    self.sites[site_of(self.indices, descriptor, access, test)].append((access, test))
        self.by_pointers: set[Op] = set()
        """The accesses whose tests have failed, in the branch that is being built."""
        self.plain: dict[Op, Value] = {}
        self.is_filled: dict[Op, Value] = {}

    def _passes(self, test: DeviceTest, value: Value) -> Value:
        b = self.b
        if test.relation is not Relation.MULTIPLE_OF:
            return b.apply(Opcode.LT if test.relation is Relation.BELOW else Opcode.GE, value, test.number)
        number = b.apply(Opcode.ADDRESS, value) if value.type.is_pointer else value
        return b.apply(Opcode.EQ, b.apply(Opcode.AND, number, test.number - 1), 0)

    def rewrite(self, op: Op) -> Sequence[Value]:
        b, failed = self.b, self.by_pointers
        tested = [(access, test) for access, test in self.sites.get(op, ()) if access not in failed]
        if not tested:
            return self._rebuilt(op)
        values = [self.hoisted(test.value, op) if op.regions else self[test.value] for _, test in tested]
        b.span = op.span

        def otherwise() -> Sequence[Value]:
            self.by_pointers = failed | {access for access, _ in tested}
            results = self._rebuilt(op)
            self.by_pointers = failed
            return results

        passed = b.all_of(
            *(self._passes(test, value) for (_, test), value in zip(tested, values, strict=True))
        )
        return b.if_(passed, lambda: self._rebuilt(op), otherwise)

    def _rebuilt(self, op: Op) -> Sequence[Value]:
        if op in self.chosen:
            return [self._descriptor(op)]
        descriptor = op.operands[0].op if op.operands else None
        if descriptor is None or descriptor not in self.chosen:
            return self.copy(op)
        b, operands = self.b, self.mapped(op.operands)
        if op in self.by_pointers:
            return self._by_pointers(op, descriptor, operands[1:])
        first, past_the_end = -descriptor.result.type.rank, vector_length(descriptor.result.dtype)
        operands[first] = b.select(self.is_filled[descriptor], operands[first], past_the_end)
        return self.copy(op, operands)

    def _by_pointers(self, access: Op, descriptor: Op, operands: Sequence[Value]) -> Sequence[Value]:
        stores = [op for op in self.indices.users[descriptor.result] if op.code is Opcode.DESCRIPTOR_STORE]
        follows_tma = access in stores and (len(stores) > 1 or bool(self.indices.loops_around(access)))
        if follows_tma:
            self.b.emit(Opcode.BARRIER, copies=True)
        results = self.copy(access, [self.plain[descriptor], *operands])
        if follows_tma:
            self.b.emit(Opcode.BARRIER, copies=True)
        return results

    def _descriptor(self, op: Op) -> Value:
        """Builds the TMA descriptor. It comes before the tests' branches, so it must be legal whatever they give."""
        b, vector, (old_base, old_shape, old_strides) = (
            self.b,
            vector_length(op.result.dtype),
            descriptor_parts(op),
        )
        (self.plain[op],) = self.copy(op)
        of_view = [test for test in self.chosen[op] if test.access is None]
        is_filled, is_legal = (
            b.all_of(
                *(
                    self._passes(t, self[t.value])
                    for t in of_view
                    if (t.relation is Relation.NOT_EMPTY) == about
                )
            )
            for about in (True, False)
        )
        self.is_filled[op] = is_filled
        base = b.select(is_legal, self[old_base], self.placeholder(old_base))
        shape = [b.select(is_filled, size, vector) for size in self.mapped(old_shape)]
        strides = [b.select(is_legal, stride, vector) for stride in self.mapped(old_strides[:-1])]
        return b.one(Opcode.TMA_DESCRIPTOR, [base, *shape, *strides, b.const(1)], op.result.type, **op.attrs)
