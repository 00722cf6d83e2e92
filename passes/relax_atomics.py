"""Drops the fences around atomics, in a kernel whose programs never learn anything from one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..ir.nodes import Op, Value
from ..ir.opcodes import ATOMICS
from .context import Stage, StageRewriter


def relax_atomics(stage: Stage) -> Stage | None:
    unordered = [op for op in stage.indices.having(*ATOMICS) if "sem" not in op.attrs]
    for op in unordered:
        if stage.indices.reads_atomic_results:
            stage.context.decline(op.span, "the kernel reads an atomic's result")
        else:
            stage.context.remark(op.span, "the atomic is relaxed")
    return _Relaxing(stage).finish() if unordered and not stage.indices.reads_atomic_results else None


class _Relaxing(StageRewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code in ATOMICS:
            op = replace(op, attrs={"sem": "relaxed"} | op.attrs)
        return self.copy(op)
