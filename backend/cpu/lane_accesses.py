"""Lowers the accesses that go one lane at a time: atomics, gathers, scatters, and chunks at a buffer's edge.

The loop over lanes is a function of its own, so an access adds only a call to the code.
"""

from __future__ import annotations

from llvmlite import ir

from ...ir.dtypes import DType
from ...ir.nodes import Op
from ...ir.opcodes import ATOMICS, Combine, Opcode
from .arithmetic.ops import apply
from .elementwise import from_nearest
from .frame import Buffer, Frame, memory_type
from .llvm import I1, I32, I64, POINTER, Builder, Register, lanes_of

_GROUP = ir.IntType(128)
_INTEGER_UPDATES = {Combine.MAX: ("umax", "max"), Combine.MIN: ("umin", "min")}
"""LLVM's names, unsigned and signed, where they are not ours."""


def by_lanes(frame: Frame, op: Op, pointers: Register, mask: Register, *values: Register) -> Register:
    """Does the access lane by lane. `values` have their in-memory types.

    Returns the first of them, with each unmasked lane replaced by what it read.
    """
    b, dtype = frame.b, op.operands[0].dtype
    if lanes_of(pointers) == 1 and op.code not in ATOMICS and not op.attrs.get("inside"):
        with b.if_then(mask):  # The caller's bounds test has already failed.
            _out_of_bounds(frame, op, pointers)
        return values[0]
    for vector, spare in zip((pointers, *values), frame.spare, strict=False):
        b.store(vector, spare, align=8)
    name = ".".join([op.code, op.operands[0].dtype, op.attrs.get("kind", ""), _ordering(op)])
    params = [POINTER, I64, I64, I32, POINTER, POINTER, POINTER, POINTER]
    helper = frame.helper(name, I32, params, lambda inner: _each_lane(inner, op))

    def first_among(lanes: Register) -> Register:
        return b.load(b.at(frame.spare[0], I64, b.lanewise("cttz", lanes, I1(1))), typ=I64)

    def serve(buffer: Buffer, lanes: Register) -> Register:
        return b.call(
            helper, [buffer.address, buffer.lowest, buffer.size, lanes, *frame.spare, frame.changes]
        )

    left = b.zext(b.bits_of(mask), I32)
    for root in frame.structure.roots(op.operands[0]):
        if not root.type.is_list:
            left = serve(frame.buffer_in(root, dtype, None), left)
            continue
        # Each iteration serves the list member of the first lane that is left.
        with b.loop([left, left]) as loop:
            waiting, left = loop.carried
            loop.go_on_if(b.icmp_unsigned("!=", waiting, I32(0)))
            rest = serve(frame.buffer_in(root, dtype, first_among(waiting)), waiting)
            loop.next = [b.and_(rest, b.sub(waiting, I32(1))), b.xor(left, b.xor(waiting, rest))]
    with b.rarely(b.icmp_unsigned("!=", left, I32(0))):
        _out_of_bounds(frame, op, first_among(left))
    return b.load(frame.spare[1], typ=values[0].type, align=8)


def may_go_in_groups(frame: Frame, op: Op, lanes: int) -> bool:
    """Whether a float atomic may update 16 bytes at once.

    On x86, that compare-and-swap loop is about as quick as one lane's.
    """
    is_float = op.code is Opcode.ATOMIC and op.attrs["kind"] != Combine.XCHG and op.result.dtype.is_float
    is_long = lanes * op.result.dtype.bytes >= _GROUP.width // 8
    return is_float and is_long and frame.b.processor.machine == "x86_64" and not frame.waiting_loops


def in_groups(frame: Frame, op: Op, address: Register, values: Register) -> Register:
    """An atomic on consecutive elements, from an address that divides by 16. Gives what they held."""
    b, dtype = frame.b, op.result.dtype
    group = ir.VectorType(memory_type(dtype), _GROUP.width // dtype.bits)
    b.store(values, frame.spare[1], align=8)
    with b.repeat(I64(lanes_of(values) // group.count)) as each:
        target, slot = (b.at(start, _GROUP, each.index) for start in (address, frame.spare[1]))
        operand = b.load(slot, typ=group, align=8)
        with b.loop([b.load_atomic(target, "monotonic", _GROUP.width // 8, typ=_GROUP)]) as loop:
            (old,) = loop.carried
            new = apply(b, Opcode(op.attrs["kind"]), dtype, [b.bitcast(old, group), operand])
            outcome = b.cmpxchg(target, old, b.bitcast(new, _GROUP), _ordering(op))
            loop.go_on_if(b.not_(b.extract_value(outcome, 1)))
            loop.next = [b.extract_value(outcome, 0)]
        b.store(old, slot, align=8)
    return b.load(frame.spare[1], typ=values.type, align=8)


def _out_of_bounds(frame: Frame, op: Op, pointer: Register) -> None:
    origin, position = from_nearest(frame, op.operands[0], pointer, "origin", "position")
    frame.fault(op, frame.b.sub(pointer, origin), position)


def _ordering(op: Op) -> str:
    return "seq_cst" if op.code in ATOMICS and op.attrs.get("sem") != "relaxed" else "monotonic"


def _each_lane(b: Builder, op: Op) -> None:
    """Serves the lanes that are within one buffer, in order, and returns the mask of the others."""
    start, lowest, size, mask, pointers, firsts, seconds, changes = b.function.args
    element = memory_type(op.operands[0].dtype)
    with b.loop([mask, mask]) as loop:
        waiting, left = loop.carried
        loop.go_on_if(b.icmp_unsigned("!=", waiting, I32(0)))
        lane = b.lanewise("cttz", waiting, I1(1))
        index = b.sub(b.load(b.at(pointers, I64, lane), typ=I64), lowest)
        is_within = b.icmp_unsigned("<", index, size)
        with b.if_then(is_within, likely=True):
            address, slot = b.at(start, element, index), b.at(firsts, element, lane)
            if op.code is Opcode.LOAD:
                b.store(b.load(address, typ=element, align=1), slot)
            elif op.code is Opcode.STORE:
                b.store(b.load(slot, typ=element), address, align=1)
            else:
                bits = ir.IntType(8 * op.result.dtype.bytes)
                operands = [b.load(each, typ=bits) for each in (slot, b.at(seconds, element, lane))]
                old, new = _update(b, op, address, *operands)
                b.store(old, slot)
                with b.if_then(b.icmp_unsigned("!=", old, new)):
                    b.store(b.add(b.load(changes, typ=I64), I64(1)), changes)
        rest = b.and_(waiting, b.sub(waiting, I32(1)))
        loop.next = [rest, b.select(is_within, b.xor(left, b.xor(waiting, rest)), left)]
    b.ret(left)


def _update(
    b: Builder, op: Op, address: Register, first: Register, second: Register
) -> tuple[Register, Register]:
    """One atomic, on bits. Gives what the element held before and after."""
    dtype, ordering = op.result.dtype, _ordering(op)
    if op.code is Opcode.ATOMIC_CAS:
        outcome = b.cmpxchg(address, first, second, ordering)
        old = b.extract_value(outcome, 0)
        return old, b.select(b.extract_value(outcome, 1), second, old)
    kind, element = op.attrs["kind"], memory_type(dtype)

    def combined(old: Register) -> Register:
        if kind == Combine.XCHG:
            return first
        operands = [b.bitcast(each, element) for each in (old, first)]
        return b.bitcast(apply(b, Opcode(kind), DType.U8 if dtype.bits == 1 else dtype, operands), first.type)

    if kind == Combine.XCHG or not dtype.is_float:
        name = _INTEGER_UPDATES[kind][dtype.is_signed] if kind in _INTEGER_UPDATES else str(kind)
        old = b.atomic_rmw(name, address, first, ordering)
        return old, combined(old)
    with b.loop([b.load_atomic(address, "monotonic", dtype.bytes, typ=first.type)]) as loop:
        (old,) = loop.carried
        new = combined(old)
        outcome = b.cmpxchg(address, old, new, ordering)
        loop.go_on_if(b.not_(b.extract_value(outcome, 1)))
        loop.next = [b.extract_value(outcome, 0)]
    return old, new
