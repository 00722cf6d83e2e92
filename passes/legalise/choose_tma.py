"""Uses TMA for each descriptor that meets all the hardware's rules.

The hardware reports no broken rule, so each is checked here.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.dependence import describe
from ...ir.analysis.indices import Indices
from ...ir.analysis.polynomial import Unknown
from ...ir.analysis.structure import remembered
from ...ir.codes import Code
from ...ir.dtypes import DType
from ...ir.errors import error
from ...ir.expr import Expr
from ...ir.nodes import Op, Value, descriptor_offsets, descriptor_parts
from ...ir.opcodes import WRITES, Opcode
from ...ir.plans import ALIGNMENT, Requirement
from ...ir.targets import CARDS, has_tma
from ..shared.aliasing import (
    MOST_ACCESSES_PAIRED,
    apart_in_shared_loops,
    apart_within_iteration,
    programs_communicate,
)
from ..shared.context import Declined, Draft
from ..shared.divisibility import vector_length
from ..shared.facts import Fact
from ..shared.promises import Promises
from .guard_tma import DeviceTest, Relation, TmaBuilding, site_of

MAX_RANK = 5
_MAX_BLOCK_SIDE = 1024
_MAX_STRIDE_BYTES = 2**40
SHARED_ALIGNMENT = 128


class Rule(NamedTuple):
    kind: Fact
    condition: Expr
    text: str
    test: DeviceTest | None = None
    """A test that the kernel can make at run time, where the rule is about a value that the host does not know."""

    @property
    def is_about_emptiness(self) -> bool:
        return self.test is not None and self.test.relation is Relation.NOT_EMPTY


def choose_tma(draft: Draft) -> Draft | None:
    context, chosen = draft.context, {}
    for op in draft.indices.having(Opcode.DESCRIPTOR):
        with draft.attempt(op.span):
            if context.options.descriptors == "pointers":
                raise Declined("`descriptors` is set to `pointers`")
            left = []
            for rule in sorted(tma_rules(draft, op), key=lambda rule: bool(rule.condition or rule.test)):
                if not context.assume(rule.kind, draft.where_it_runs(op, rule.condition)):
                    if rule.test is None:
                        raise Declined(rule.text)
                    left.append(rule)
            context.remark(op.span, f"the descriptor over {_argument(draft, op)} uses TMA")
            for rule in left:
                context.remark(op.span, f"the kernel tests a rule for itself: {rule.text}")
            chosen[op] = [rule.test for rule in left if rule.test]
    return TmaBuilding(draft, chosen).finish() if chosen else None


def strict_requirements(draft: Draft) -> list[Requirement]:
    """The TMA rules as requirements on the launch, for `descriptors="strict"`.

    Raises CompileError for one that no launch can meet.
    """
    requirements = []
    for op in draft.indices.having(Opcode.DESCRIPTOR):
        for rule in tma_rules(draft, op):
            if rule.is_about_emptiness and rule.condition == 0:
                continue  # The kernel handles an empty shape without falling back to pointers.
            message = f"the descriptor over {_argument(draft, op)} cannot use TMA: {rule.text}"
            if rule.condition == 0:
                help = "`auto` falls back to pointers here"
                if rule.test:
                    help = "promise it with `assume` or `multiple_of`; `auto` tests it on the device"
                raise error(Code.ILLEGAL_DESCRIPTOR, message, op.span, help=help)
            if rule.condition != 1:
                requirements.append(Requirement(draft.where_it_runs(op, rule.condition), message))
    return requirements


def _argument(draft: Draft, descriptor: Op) -> str:
    return " or ".join(f"`{root.name}`" for root in draft.indices.roots(descriptor.result))


class _ValueRules:
    """Builds the rules about the integers of a descriptor, or of one access through it."""

    def __init__(self, indices: Indices, descriptor: Op, access: Op | None = None) -> None:
        self.indices, self.descriptor, self.access = indices, descriptor, access
        self.promises = Promises(indices, access or descriptor)

    def test(self, value: Value, relation: Relation, number: int) -> DeviceTest | None:
        """A run-time test of the value.

        None if the value follows from the arguments and program ids, or the test would prevent pipelining.
        """
        indices, access, test = self.indices, self.access, DeviceTest(value, relation, number, self.access)
        is_followed = not value.type.is_pointer or indices.base(value) in indices.function.params
        if is_followed and not any(isinstance(atom, Unknown) for atom in indices.of(value).atoms):
            return None
        if access and access.code is Opcode.DESCRIPTOR_LOAD:
            loop = indices.loops_around(site := site_of(indices, self.descriptor, access, test))[:1]
            if site is access and not _loops_with_dots(indices).isdisjoint(loop):
                return None
        return test

    def whole_vectors(self, value: Value, text: str) -> Rule:
        vector = vector_length(self.descriptor.result.dtype)
        test = self.test(value, Relation.MULTIPLE_OF, ALIGNMENT if value.type.is_pointer else vector)
        return Rule(Fact.DIVISIBLE, self.promises.is_multiple(value, vector), text, test)

    def at_least(self, value: Value, least: int, text: str) -> Rule:
        test = self.test(value, Relation.AT_LEAST, least)
        return Rule(Fact.RANGE, self.promises.is_at_least(value, least), text, test)

    def not_empty(self, size: Value) -> Rule:
        test = DeviceTest(size, Relation.NOT_EMPTY, 1) if self.indices.host(size) is None else None
        return self.at_least(size, 1, "its shape must not be empty")._replace(test=test)

    def below(self, value: Value, limit: int, text: str) -> Rule:
        bounds, cast = self.indices.bounds(value), value.made_by(Opcode.CAST)
        if cast and cast.operands[0].type.is_int and cast.operands[0].dtype.max < limit:
            return Rule(Fact.RANGE, 1, text)
        holds = 0 if bounds is None else expr.all_of(bounds.given, expr.apply("<", bounds.high, limit))
        return Rule(Fact.RANGE, holds, text, self.test(value, Relation.BELOW, limit))


def view_rules(draft: Draft, descriptor: Op) -> Iterator[Rule]:
    """The rules for building the descriptor, whatever accesses then use it."""
    indices, rules = draft.indices, _ValueRules(draft.indices, descriptor)
    base, shape, strides = descriptor_parts(descriptor)
    inner = indices.host(strides[-1])
    if inner != 1 and any(stride.constant == 1 for stride in strides[:-1]):
        yield Rule(Fact.RANGE, 0, "its last stride must be 1, and it is column-major")
    yield Rule(Fact.ROW_MAJOR, 0 if inner is None else expr.equal(inner, 1), "its last stride must be 1")
    root, *other_roots = indices.roots(base)
    if other_roots:
        yield Rule(Fact.RANGE, 0, "its base must be an offset from one argument")
    elif root not in draft.scratch:
        yield Rule(
            Fact.ALIGNED,
            expr.divides(ALIGNMENT, expr.address(root.name)),
            "its base must be aligned to 16 bytes",
        )
    yield rules.whole_vectors(base, "its base must be aligned to 16 bytes")
    for stride in strides[:-1]:
        yield rules.whole_vectors(stride, "its row pitch must be a multiple of 16 bytes")
        yield rules.at_least(stride, 1, "its strides must be positive")
        if stride.dtype is DType.I64:
            limit = _MAX_STRIDE_BYTES // descriptor.result.dtype.bytes
            yield rules.below(stride, limit, "its strides must be under 2^40 bytes")
    yield from map(rules.not_empty, shape)


def tma_rules(draft: Draft, descriptor: Op) -> Iterator[Rule]:
    indices, arch, block = draft.indices, draft.context.arch, descriptor.result.type
    _, shape, _ = descriptor_parts(descriptor)
    accesses = indices.users[descriptor.result]
    width, vector = block.dtype.bytes, vector_length(block.dtype)

    def static(holds: bool, text: str) -> Rule:
        return Rule(Fact.RANGE, int(holds), text)

    yield static(has_tma(arch), f"sm_{arch} has no TMA")
    yield static(block.rank <= MAX_RANK, f"its rank must be at most {MAX_RANK}")
    yield static(block.dtype is not DType.BOOL, "its elements must be numbers")
    yield static(block.shape[-1] >= vector, "its block's rows must be at least 16 bytes long")
    fits = max(block.shape) <= _MAX_BLOCK_SIDE and block.size * width < CARDS[arch].shared_bytes
    yield static(fits, f"its block must fit in shared memory, with no side over {_MAX_BLOCK_SIDE}")
    pipelined = not _loops_with_dots(indices).isdisjoint(
        loop for op in accesses for loop in indices.loops_around(op)
    )
    yield static(
        not pipelined or block.size * width >= SHARED_ALIGNMENT,
        "in a loop with a `dot`, its block must be at least 128 bytes",
    )

    yield from view_rules(draft, descriptor)
    for op in accesses:
        rules, offsets = _ValueRules(indices, descriptor, op), descriptor_offsets(op)
        yield rules.whole_vectors(offsets[-1], "its last offset must be a multiple of 16 bytes")
        if op.code is Opcode.DESCRIPTOR_STORE:
            text = "the rows that it stores must be a multiple of 16 bytes long, or TMA writes past their end"
            yield rules.whole_vectors(shape[-1], text)
            for start in offsets:
                yield rules.at_least(start, 0, "the offsets of a store must not be negative")

    yield static(
        not programs_communicate(draft), "programs synchronise here, and TMA does not take part in that"
    )
    is_tractable = len(indices.accesses) <= 4 * MOST_ACCESSES_PAIRED
    yield static(is_tractable, "the kernel has too many accesses to compare")
    for op in accesses if is_tractable else ():
        text = "no other access of the program may depend on its order with TMA's"
        yield Rule(Fact.APART, _needs_no_order(draft, op), text)


@remembered
def _loops_with_dots(indices: Indices) -> set[Op]:
    return {loop for dot in indices.having(Opcode.DOT) for loop in indices.loops_around(dot)}


def _needs_no_order(draft: Draft, op: Op) -> Expr:
    """The condition that a TMA access needs no ordering against the program's other accesses.

    A barrier does not order TMA's writes, nor its reads after a write. It does order a write after a read.
    """
    indices = draft.indices
    mine, conditions = describe(indices, op), []
    for other_op in indices.accesses if op.code in WRITES else indices.having(*WRITES):
        if op.code is other_op.code and op.operands[0] is other_op.operands[0]:
            continue  # One TMA store can wait for another.
        other = describe(indices, other_op)
        first = op if indices.position[op] < indices.position[other_op] else other_op
        if other_op is not op and first.code in WRITES and not indices.are_exclusive(op, other_op):
            conditions.append(apart_within_iteration(draft, mine, other))
        conditions += apart_in_shared_loops(draft, mine, other)
    return expr.all_of(*conditions)
