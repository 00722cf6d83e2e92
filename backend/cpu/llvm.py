"""Maps our dtypes to LLVM's types, and extends llvmlite's builder with vector operations and loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from llvmlite import ir

from ...ir.dtypes import DType
from ...ir.processors import Processor

Register: TypeAlias = Any
"""An LLVM value: a scalar or a vector."""
LlvmType: TypeAlias = Any

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()


def element_type(dtype: DType) -> LlvmType:
    """A 16-bit float is held as its bits, and a bool as one bit."""
    return F32 if dtype is DType.F32 else F64 if dtype is DType.F64 else ir.IntType(dtype.bits)


def vector_of(element: LlvmType, lanes: int) -> LlvmType:
    """The vector type with that many lanes, or the scalar type for one lane."""
    return element if lanes == 1 else ir.VectorType(element, lanes)


def lanes_of(value: Register) -> int:
    return value.type.count if isinstance(value.type, ir.VectorType) else 1


def element_of(type_: LlvmType) -> LlvmType:
    return type_.element if isinstance(type_, ir.VectorType) else type_


def like(value: Register, element: LlvmType) -> LlvmType:
    """The type with that element and the value's lanes."""
    return vector_of(element, lanes_of(value))


def constant(type_: LlvmType, number: float) -> Register:
    """The number in every lane."""
    return _constant(type_, number, repr(number))


@functools.lru_cache(maxsize=4096)
def _constant(type_: LlvmType, number: float, spelling: str) -> Register:
    """Cached, since llvmlite is slow to make a vector. `spelling` keeps 0.0 and -0.0 apart in the cache."""
    return ir.Constant(type_, number)


def constants(element: LlvmType, numbers: Sequence[int]) -> Register:
    return _constants(element, tuple(numbers))


@functools.lru_cache(maxsize=4096)
def _constants(element: LlvmType, numbers: tuple[int, ...]) -> Register:
    return ir.Constant(vector_of(element, len(numbers)), numbers if len(numbers) > 1 else numbers[0])


def is_constant(value: Register) -> bool:
    """Whether it is a constant, or shuffled from constants."""
    if isinstance(value, ir.ShuffleVector | ir.InsertElement | ir.ExtractElement):
        return all(map(is_constant, value.operands))
    return isinstance(value, ir.Constant)


def _suffix(type_: LlvmType) -> str:
    if type_ == POINTER:
        return "p0"
    lanes = f"v{type_.count}" if isinstance(type_, ir.VectorType) else ""
    return lanes + str(element_of(type_).intrinsic_name)


class Builder(ir.IRBuilder):  # type: ignore[misc]
    def __init__(self, block: Any, processor: Processor) -> None:
        super().__init__(block)
        self.processor = processor

    def intrinsic(
        self, name: str, result: LlvmType, operands: Sequence[Register], overloads: Sequence[LlvmType]
    ) -> Register:
        """Calls `llvm.NAME`, in its version for the `overloads`."""
        full = ".".join(["llvm", name, *map(_suffix, overloads)])
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        return self.call(self.module.globals.get(full) or ir.Function(self.module, signature, full), operands)

    def lanewise(self, name: str, *operands: Register) -> Register:
        """Calls an intrinsic whose result has its first operand's type, such as `fma`."""
        return self.intrinsic(name, operands[0].type, operands, [operands[0].type])

    def splat(self, scalar: Register, lanes: int) -> Register:
        return self.shuffle(scalar, [0] * lanes)

    def shuffle(self, value: Register, picks: Sequence[int], second: Register | None = None) -> Register:
        """The picked lanes, numbered through `value` and then `second`. A scalar counts as one lane."""
        count = lanes_of(value)
        if list(picks) == list(range(count)):
            return value
        if len(picks) == 1:
            chosen = value if picks[0] < count else second
            return chosen if count == 1 else self.extract_element(chosen, I32(picks[0] % count))
        first = self._as_vector(value)
        other = first if second is None else self._as_vector(second)
        return self.shuffle_vector(first, other, constants(I32, picks))

    def _as_vector(self, value: Register) -> Register:
        if isinstance(value.type, ir.VectorType):
            return value
        return self.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, I32(0))

    def bits_of(self, mask: Register) -> Register:
        """The mask as an integer with one bit for each lane."""
        return mask if lanes_of(mask) == 1 else self.bitcast(mask, ir.IntType(lanes_of(mask)))

    def any(self, mask: Register) -> Register:
        bits = self.bits_of(mask)
        return self.icmp_unsigned("!=", bits, bits.type(0))

    def all(self, mask: Register) -> Register:
        bits = self.bits_of(mask)
        return self.icmp_unsigned("==", bits, bits.type(-1))

    @contextmanager
    def rarely(self, condition: Register) -> Iterator[None]:
        """A branch that is laid out away from the usual path."""
        with self.if_then(condition, likely=False):
            yield

    def joined(self, parts: Sequence[Register]) -> Register:
        """Concatenates scalars, or vectors of one type, into one vector. Their number must be a power of two."""
        if lanes_of(parts[0]) == 1 and len(parts) > 1:
            whole = ir.VectorType(parts[0].type, len(parts))(ir.Undefined)
            for lane, part in enumerate(parts):
                whole = self.insert_element(whole, part, I32(lane))
            return whole
        while len(parts) > 1:
            picks = range(2 * lanes_of(parts[0]))
            parts = [
                self.shuffle(low, picks, high) for low, high in zip(parts[::2], parts[1::2], strict=True)
            ]
        return parts[0]

    def at(self, address: Register, element: LlvmType, index: Register) -> Register:
        return self.gep(address, [index], source_etype=element)

    def merge(self, *arrivals: tuple[Register, ir.Block]) -> Register:
        phi = self.phi(arrivals[0][0].type)
        for arrival in arrivals:
            phi.add_incoming(*arrival)
        return phi

    def either(
        self, condition: Register, usual: Callable[[], Register], otherwise: Callable[[], Register]
    ) -> Register:
        """Builds an if-else, and returns the taken branch's result, or None if the branches have none."""
        arrivals = []
        with self.if_else(condition, likely=True) as branches:
            for branch, build in zip(branches, (usual, otherwise), strict=True):
                with branch:
                    arrivals.append((build(), self.block))
        return None if arrivals[0][0] is None else self.merge(*arrivals)

    @contextmanager
    def loop(self, inits: Sequence[Register]) -> Iterator[Loop]:
        """The body calls `go_on_if` once, and sets `next`."""
        entry, head = self.block, self.append_basic_block("loop")
        self.branch(head)
        self.position_at_end(head)
        phis = [self.merge((init, entry)) for init in inits]
        loop = Loop(self, phis, ir.Block(self.function, "done"))
        yield loop
        for phi, value in zip(phis, loop.next, strict=True):
            phi.add_incoming(value, self.block)
        self.branch(head)
        self.function.blocks.append(loop.done)
        self.position_at_end(loop.done)

    @contextmanager
    def repeat(self, count: Register, inits: Sequence[Register] = ()) -> Iterator[Loop]:
        """Builds a loop of `count` iterations. It runs at least once, so its body's values may be used after it."""
        with self.loop([I64(0), *inits]) as whole:
            body = Loop(self, whole.carried[1:], whole.done, whole.carried[0])
            yield body
            whole.next = [self.add(body.index, I64(1), flags=["nuw", "nsw"]), *body.next]
            whole.go_on_if(self.icmp_unsigned("!=", whole.next[0], count))


@dataclass
class Loop:
    b: Builder
    carried: Sequence[Register]
    done: ir.Block
    index: Register = None
    next: list[Register] = field(default_factory=list)

    def go_on_if(self, condition: Register) -> None:
        rest = self.b.append_basic_block("on")
        self.b.cbranch(condition, rest, self.done)
        self.b.position_at_end(rest)
