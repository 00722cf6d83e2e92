"""Gives a descriptor to the TMA hardware, where every rule that the hardware breaks silently is met."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.dependence import describe
from ...ir.analysis.indices import Indices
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
from ..shared.context import Declined, Draft, DraftRewriter, replace_ops
from ..shared.divisibility import is_multiple, vector_length
from ..shared.facts import Fact

MAX_RANK = 5
_MAX_BLOCK_SIDE = 1024
_MAX_STRIDE_BYTES = 2**40
SHARED_ALIGNMENT = 128


class Rule(NamedTuple):
    kind: Fact
    condition: Expr
    text: str


def choose_tma(draft: Draft) -> Draft | None:
    context = draft.context
    chosen = set()
    for op in draft.indices.having(Opcode.DESCRIPTOR):
        with draft.attempt(op.span):
            if context.options.descriptors == "pointers":
                raise Declined("`descriptors` is set to `pointers`")
            for rule in sorted(tma_rules(draft, op), key=lambda rule: rule.condition != 0):
                if not context.assume(rule.kind, draft.where_it_runs(op, rule.condition)):
                    raise Declined(rule.text)
            context.remark(op.span, f"the descriptor over {_argument(draft, op)} uses TMA")
            chosen.add(op)
    return replace_ops(draft, chosen, _with_tma)


def strict_requirements(draft: Draft) -> list[Requirement]:
    """The rules as demands on the launch. Raises CompileError for one that no launch can meet."""
    requirements = []
    for op in draft.indices.having(Opcode.DESCRIPTOR):
        for rule in tma_rules(draft, op):
            message = f"the descriptor over {_argument(draft, op)} cannot use TMA: {rule.text}"
            if rule.condition == 0:
                raise error(
                    Code.ILLEGAL_DESCRIPTOR, message, op.span, help="`auto` falls back to pointers here"
                )
            if rule.condition != 1:
                requirements.append(Requirement(draft.where_it_runs(op, rule.condition), message))
    return requirements


def _argument(draft: Draft, descriptor: Op) -> str:
    return " or ".join(f"`{root.name}`" for root in draft.indices.roots(descriptor.result))


def _at_least(indices: Indices, value: Value, least: int) -> Expr:
    bounds = indices.bounds(value)
    return 0 if bounds is None else expr.all_of(bounds.given, expr.at_most(least, bounds.low))


def view_rules(draft: Draft, descriptor: Op) -> Iterator[Rule]:
    """What building the descriptor takes, whatever is then done with it."""
    indices, dtype = draft.indices, descriptor.result.dtype
    base, shape, strides = descriptor_parts(descriptor)
    width, vector = dtype.bytes, vector_length(dtype)
    inner = indices.host(strides[-1])
    if inner != 1 and any(stride.constant == 1 for stride in strides[:-1]):
        yield Rule(Fact.RANGE, 0, "its last stride must be 1, and it is column-major")
    yield Rule(Fact.ROW_MAJOR, 0 if inner is None else expr.equal(inner, 1), "its last stride must be 1")
    root = indices.base(base)
    if root not in draft.function.params:
        yield Rule(Fact.RANGE, 0, "its base must be a known offset from one argument")
    elif root not in draft.scratch:
        yield Rule(
            Fact.ALIGNED,
            expr.divides(ALIGNMENT, expr.address(root.name)),
            "its base must be aligned to 16 bytes",
        )
    yield Rule(Fact.DIVISIBLE, is_multiple(indices.of(base), vector), "its base must be aligned to 16 bytes")
    for stride in strides[:-1]:
        yield Rule(
            Fact.DIVISIBLE,
            is_multiple(indices.of(stride), vector),
            "its row pitch must be a multiple of 16 bytes",
        )
        yield Rule(Fact.RANGE, _at_least(indices, stride, 1), "its strides must be positive")
        if stride.dtype is DType.I64 and (bounds := indices.bounds(stride)):
            yield Rule(
                Fact.RANGE,
                expr.apply("<", bounds.high, _MAX_STRIDE_BYTES // width),
                "its strides must be under 2^40 bytes",
            )
    for size in shape:
        yield Rule(Fact.RANGE, _at_least(indices, size, 1), "its shape must not be empty")


def tma_rules(draft: Draft, descriptor: Op) -> Iterator[Rule]:
    indices, arch, block = draft.indices, draft.context.arch, descriptor.result.type
    _, shape, _ = descriptor_parts(descriptor)
    accesses = indices.users[descriptor.result]
    stores = [op for op in accesses if op.code is Opcode.DESCRIPTOR_STORE]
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
        offset = indices.of(descriptor_offsets(op)[-1])
        yield Rule(
            Fact.DIVISIBLE, is_multiple(offset, vector), "its last offset must be a multiple of 16 bytes"
        )
    if stores:
        text = "the rows that it stores must be a multiple of 16 bytes long, or TMA writes past their end"
        yield Rule(Fact.DIVISIBLE, is_multiple(indices.of(shape[-1]), vector), text)
    for op in stores:
        for start in descriptor_offsets(op):
            yield Rule(
                Fact.RANGE, _at_least(indices, start, 0), "the offsets of a store must not be negative"
            )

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
    """A barrier does not order TMA's writes, nor its reads after a write. It does order a write after a read."""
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


def _with_tma(rewriter: DraftRewriter, op: Op) -> Sequence[Value]:
    operands = [*rewriter.mapped(op.operands[:-1]), rewriter.b.const(1)]
    return rewriter.b.emit(Opcode.TMA_DESCRIPTOR, operands, op.result.type, **op.attrs)
