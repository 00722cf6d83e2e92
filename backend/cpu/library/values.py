"""Prints a host program's values as LLVM IR. Each takes 64 bits where its range allows, and else 128."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from ....ir.expr import HIGHEST, LOWEST, Expr
from ...host.values import Node, Value, span_of
from ..llvm import I1, I64, Builder, LlvmType, Register

I128 = ir.IntType(128)


def _type_for(*values: Value) -> LlvmType:
    return I64 if all(low >= LOWEST and high <= HIGHEST for low, high in map(span_of, values)) else I128


class ValuePrinter:
    """`read` gives a leaf's value as a signed integer of any width."""

    def __init__(self, b: Builder, read: Callable[[Expr], Register]) -> None:
        self._b, self._read = b, read
        self._known: dict[Node, Register] = {}

    @contextmanager
    def branch(self, condition: Value) -> Iterator[None]:
        with self._b.if_then(self.truth(condition)):
            outer = dict(self._known)
            yield
            self._known = outer

    def truth(self, value: Value) -> Register:
        return self.of(value, I1)

    def of(self, value: Value, type_: LlvmType = I64) -> Register:
        if isinstance(value, int):
            return type_(value % 2**type_.width)
        if value not in self._known:
            self._known[value] = self._compute(value)
        found, b = self._known[value], self._b
        if found.type.width > type_.width:
            return b.trunc(found, type_)
        return b.zext(found, type_) if found.type == I1 else b.sext(found, type_)

    def _compute(self, node: Node) -> Register:
        b, head, operands = self._b, node.head, node.operands
        if head == "input":
            return self._read(node.detail)
        if head in ("and", "or"):
            return functools.reduce(b.and_ if head == "and" else b.or_, map(self.truth, operands))
        if head == "not":
            return b.not_(self.truth(operands[0]))
        if head == "if":
            return b.select(
                self.truth(operands[0]), *(self.of(each, _type_for(node)) for each in operands[1:])
            )
        if head == "apart":
            return self._are_apart(node)
        if head in ("//", "mod"):
            return self._divided(node)
        left, right = (self.of(each, _type_for(node, *operands)) for each in operands)
        arithmetic = {"+": b.add, "-": b.sub, "*": b.mul}
        return arithmetic[head](left, right) if head in arithmetic else b.icmp_signed(head, left, right)

    def _divided(self, node: Node) -> Register:
        """Divides the magnitudes, which fit 64 bits even where the signed values do not.

        A wider division would call libgcc.
        """
        b, wide = self._b, _type_for(node, *node.operands)
        dividend, divisor = (self.of(each, wide) for each in node.operands)
        spans = [*map(span_of, node.operands)]
        narrow = I64 if all(abs(end) < 2**64 for span in spans for end in span) else I128
        signs = [
            b.icmp_signed("<", each, wide(0)) if low < 0 else I1(0)
            for each, (low, _) in zip((dividend, divisor), spans, strict=True)
        ]
        top, bottom = (
            b.trunc(b.select(is_negative, b.neg(each), each), narrow)
            for each, is_negative in zip((dividend, divisor), signs, strict=True)
        )
        whole = b.zext(b.udiv(top, bottom), wide)
        is_inexact = b.zext(b.icmp_unsigned("!=", b.urem(top, bottom), narrow(0)), wide)
        quotient = b.select(b.xor(*signs), b.neg(b.add(whole, is_inexact)), whole)
        return quotient if node.head == "//" else b.sub(dividend, b.mul(quotient, divisor))

    def _are_apart(self, node: Node) -> Register:
        b, (may_share, *bounds) = self._b, node.operands
        wide, shares, result = _type_for(*bounds), self.truth(may_share), I1(1)
        values = [self.of(each, wide) for each in bounds]
        starts, ends = values[: len(values) // 2], values[len(values) // 2 :]
        for one, other in node.detail:
            below, above = (b.icmp_signed("<=", ends[x], starts[y]) for x, y in ((one, other), (other, one)))
            is_shared = b.and_(shares, b.icmp_signed("==", starts[one], starts[other]))
            result = b.and_(result, b.or_(b.or_(below, above), is_shared))
        return result
