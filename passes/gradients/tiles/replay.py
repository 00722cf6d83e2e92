"""Recomputes the forward kernel's values, without writing anything."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.builder import Builder
from ....ir.errors import CompileError
from ....ir.nodes import Function, Op, Value
from ....ir.opcodes import ATOMICS, READS, Opcode
from ....ir.rewrite import Rewriter, has_effect
from ..activity import Activity, no_gradient


class Replay(Rewriter):
    """Recomputes values.

    One that cannot be recomputed gets a stand-in, which is an error only if a gradient needs it.
    """

    def __init__(self, builder: Builder, activity: Activity) -> None:
        super().__init__(builder)
        self.activity = activity
        self._lost: dict[Value, CompileError] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code in (Opcode.DERIVE_AS, Opcode.DERIVE_BY):
            return self.mapped(op.operands[: len(op.results)])
        if op.attrs.get("finished"):  # This load is meant to see the forward pass's results.
            return self.b.emit(op.code, self.mapped(op.operands))
        if op.results and (refusal := self._why_lost(op)):
            return [self.lost(result, refusal) for result in op.results]
        if op.code is Opcode.LOAD:
            return self.b.emit(op.code, self.mapped(op.operands))
        return [] if has_effect(op) else self.copy(op)

    def lost(self, value: Value, refusal: CompileError) -> Value:
        self._lost[stand_in := Value(value.type)] = refusal
        return stand_in

    def _why_lost(self, op: Op) -> CompileError | None:
        if op.code in ATOMICS or (op.code is Opcode.INLINE_ASM and not op.is_pure):
            what = "an atomic" if op.code in ATOMICS else "assembly that has effects"
            message = f"the backward pass needs the result of {what}, which it cannot work out again"
            return no_gradient(op, message, "store the result in one kernel, and load it in the next")
        activity = self.activity
        for buffer in activity.buffers(op) if op.code in READS else ():
            for write in activity.writes[buffer]:
                if activity.structure.communicates or activity.may_precede(op, write):
                    message = f"the backward pass needs what is loaded here, but the kernel overwrites `{buffer.name}`"
                    help = "write to another buffer, or keep the value in a variable"
                    return no_gradient(op, message, help, (write, "it is overwritten here"))
        return None

    def require_all(self, function: Function) -> None:
        """Raises if the function uses a stand-in. Its dead code must already have been removed."""
        for op in function.walk():
            for value in (*op.operands, *(each for region in op.regions for each in region.yields)):
                if value in self._lost:
                    raise self._lost[value]
