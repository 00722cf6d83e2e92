"""The IR's data structure: SSA values, ops and nested blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .diagnostics import Span
from .dtypes import DType
from .opcodes import DIVISIONS, PURE, Opcode
from .signature import Derivation
from .types import Shape, Type

Number = bool | int | float


@dataclass(eq=False, slots=True)
class Value:
    type: Type
    op: Op | None = field(default=None, repr=False)
    """The op that defines this value. None for a block's argument."""
    name: str = ""
    """The value's name in the source. A parameter's name is unique and identifies it; other names only aid reading."""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def constant(self) -> Number | None:
        """The number in every lane, if it is known."""
        op = self.op
        while op is not None and op.code in (Opcode.BROADCAST, Opcode.EXPAND_DIMS):
            op = op.operands[0].op
        return op.attrs["value"] if op is not None and op.code is Opcode.CONST else None

    def made_by(self, *codes: Opcode) -> Op | None:
        return self.op if self.op is not None and self.op.code in codes else None


@dataclass(eq=False, slots=True)
class Op:
    code: Opcode
    operands: list[Value]
    attrs: dict[str, Any]
    span: Span | None
    regions: list[Block] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def is_pure(self) -> bool:
        return self.code in PURE or (self.code is Opcode.INLINE_ASM and self.attrs["pure"])

    @property
    def can_fault(self) -> bool:
        """Whether a pure op can fault, and so must not be run speculatively."""
        if self.code in DIVISIONS and self.result.dtype.is_int:
            return self.operands[1].constant in (None, 0, -1)
        if self.code in (Opcode.FOLD, Opcode.SCAN):
            return any(op.can_fault for op in self.regions[0].ops)
        if self.code is Opcode.ITEM:
            return len(self.operands) > 1
        return self.code in (Opcode.GATHER, Opcode.TMA_DESCRIPTOR)

    def walk(self) -> Iterator[Op]:
        """This op and all inside it, in source order."""
        yield self
        for region in self.regions:
            yield from region.walk()


@dataclass(eq=False, slots=True)
class Block:
    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        pending = self.ops[::-1]
        while pending:
            op = pending.pop()
            yield op
            for region in reversed(op.regions):
                pending.extend(reversed(region.ops))


@dataclass(eq=False, slots=True)
class Function:
    name: str
    body: Block
    span: Span | None = None
    derivation: Derivation | None = None
    """Set for a derived kernel.

    The body is then still the forward kernel's, until the pass `differentiate` replaces it.
    """

    @property
    def params(self) -> list[Value]:
        return self.body.args

    def walk(self) -> Iterator[Op]:
        return self.body.walk()


def loop_inits(loop: Op) -> list[Value]:
    return loop.operands[2:] if loop.code is Opcode.FOR else loop.operands


def loop_body(loop: Op) -> Block:
    return loop.regions[-1]


def loop_carried(loop: Op) -> list[Value]:
    """The carried values as the loop's body sees them."""
    return loop.regions[0].args[1:] if loop.code is Opcode.FOR else loop.regions[1].args


def descriptor_parts(descriptor: Op) -> tuple[Value, list[Value], list[Value]]:
    """The base, shape and strides of a DESCRIPTOR or TMA_DESCRIPTOR."""
    base, *rest = descriptor.operands
    return base, rest[: len(rest) // 2], rest[len(rest) // 2 :]


def descriptor_offsets(access: Op) -> list[Value]:
    return access.operands[-access.operands[0].type.rank :]
