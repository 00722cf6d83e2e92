"""What a kernel needs of every launch. This reads the frontend's IR and assumes nothing."""

from __future__ import annotations

from collections.abc import Iterator

from ..ir import expr
from ..ir.analysis.indices import Indices
from ..ir.expr import Expr
from ..ir.nodes import Function, Op, Value, descriptor_parts
from ..ir.opcodes import MASK_SLOTS, WRITES, Opcode
from ..ir.plans import Contract, Requirement
from ..ir.types import DType


def contract_of(function: Function) -> Contract:
    indices = Indices(function)
    written = {root for op in indices.having(*WRITES) for root in indices.roots(op.operands[0])}
    requirements = [*_offsets_reach(indices), *_descriptors_fit(indices), *_pointers_are_set(indices)]
    return Contract(
        tuple(p.name for p in function.params if p in written), tuple(dict.fromkeys(requirements))
    )


def _offsets_reach(indices: Indices) -> Iterator[Requirement]:
    narrow: set[Value] = set()
    for access in indices.accesses:
        pointers = indices.upstream(access.operands[:1], lambda value: not value.type.is_number)
        steps = [op.operands[1] for value in pointers if (op := value.made_by(Opcode.ADDPTR))]
        if {offset.dtype for offset in steps if offset.constant is None} == {DType.I32}:
            narrow.update(indices.roots(access.operands[0]))
    for name in (param.name for param in indices.function.params if param in narrow):
        yield Requirement(
            expr.at_most(expr.add(expr.before(name), expr.extent(name)), DType.I32.max),
            f"`{name}` spans more than {DType.I32.max} elements, and the kernel's i32 offsets would overflow: "
            "compute them in i64",
        )


def _skipped(indices: Indices, op: Op) -> Iterator[Expr | None]:
    """For each `if` or loop around the op, when it keeps the op from running. None if the host cannot tell."""
    for outer in indices.ancestors(op):
        known = [value for operand in outer.operands[:2] if (value := indices.host(operand)) is not None]
        if outer.code is Opcode.IF and known:
            in_then = any(inner is op for inner in outer.regions[0].walk())
            yield expr.apply("not", known[0]) if in_then else known[0]
        elif outer.code is Opcode.FOR and len(known) == 2:
            yield expr.at_most(known[1], known[0])
        else:
            yield None


def _descriptors_fit(indices: Indices) -> Iterator[Requirement]:
    for op in indices.having(Opcode.DESCRIPTOR):
        base, shape, strides = descriptor_parts(op)
        root, start = indices.base(base), indices.range_of(indices.of(base))
        sizes = [known for value in (*shape, *strides) if (known := indices.host(value)) is not None]
        if root not in indices.function.params or start is None or len(sizes) < 2 * len(shape):
            continue
        skipped = list(_skipped(indices, op))
        if start.low != start.high and (None in skipped or not _is_attained(indices, op)):
            continue
        lengths = sizes[: len(shape)]
        spans = [
            expr.mul(expr.sub(n, 1), stride) for n, stride in zip(lengths, sizes[len(shape) :], strict=True)
        ]
        low = expr.add(start.low, *(expr.apply("min", span, 0) for span in spans))
        high = expr.add(start.high, *(expr.apply("max", span, 0) for span in spans))
        inside = expr.all_of(
            expr.at_most(expr.sub(0, expr.before(root.name)), low),
            expr.apply("<", high, expr.extent(root.name)),
        )
        excuses = [expr.at_most(length, 0) for length in lengths] + [
            when for when in skipped if when is not None
        ]
        if None in skipped:
            excuses.append(expr.equal(expr.extent(root.name), 0))
        yield Requirement(
            expr.any_of(*excuses, expr.apply("not", start.given), inside),
            f"the descriptor made at {_place(op)} reaches past `{root.name}`",
        )


def _is_attained(indices: Indices, descriptor: Op) -> bool:
    """Whether some program makes the descriptor at each end of its base's range, as in a batch."""
    from_ids = indices.upstream([descriptor.operands[0]], lambda value: indices.host(value) is None)
    plain = (Opcode.ADDPTR, Opcode.ADD, Opcode.MUL, Opcode.CAST, Opcode.PROGRAM_ID)
    return all(
        indices.host(v) is not None or v.made_by(*plain) or v in indices.function.params for v in from_ids
    )


def _pointers_are_set(indices: Indices) -> Iterator[Requirement]:
    """A null or empty buffer is refused where an access to it is sure to run. A mask may still excuse one."""
    for op in indices.having(*MASK_SLOTS):
        roots, skipped = indices.roots(op.operands[0]), list(_skipped(indices, op))
        mask = op.operands[MASK_SLOTS[op.code]]
        if len(roots) != 1 or None in skipped:
            continue
        excuses = [when for when in skipped if when is not None]
        if mask.constant is not True:
            limits = indices.limits(mask)
            first = indices.range_of(limits[0].position) if limits and mask.made_by(Opcode.LT) else None
            bound = indices.bounds(mask.op.operands[1]) if first and mask.op else None
            if first is None or first.low != 0 or bound is None or bound.low != bound.high:
                continue
            excuses += [expr.at_most(bound.low, 0), expr.apply("not", expr.all_of(first.given, bound.given))]
        yield Requirement(
            expr.any_of(expr.apply("<", 0, expr.extent(roots[0].name)), *excuses),
            f"`{roots[0].name}` is None or empty, and the kernel accesses it at {_place(op)}",
        )


def _place(op: Op) -> str:
    return f"{op.span.source.name}:{op.span.line}" if op.span else "an unknown line"
