"""Builds a loop of the forward kernel again, with more carried values or without its effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir.nodes import Op, Value
from ...ir.opcodes import Opcode
from ...ir.rewrite import Rewriter, has_effect

Trip = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
"""Builds one iteration.

From the body's arguments and the further carried values, it gives all the next carried values.
"""


def repeated(
    rewriter: Rewriter, loop: Op, inits: Sequence[Value], further: Sequence[Value], trip: Trip
) -> tuple[list[Value], list[Value]]:
    """Rebuilds the loop. Returns its own results, and the final values of the further ones."""
    b, own = rewriter.b, len(inits)
    if loop.code is Opcode.FOR:
        start, end = rewriter.mapped(loop.operands[:2])
        results = b.for_(start, end, [*inits, *further], lambda *args: trip(args[: own + 1], args[own + 1 :]))
    else:
        results = b.while_(
            [*inits, *further],
            lambda *args: rewriter.inline(loop.regions[0], args[:own])[0],
            lambda *args: trip(args[:own], args[own:]),
        )
    return results[:own], results[own:]


def has_effects(loop: Op) -> bool:
    """Whether running the loop a second time could change what the kernel does."""
    harmless = (Opcode.HINT, Opcode.ASSUME, Opcode.ASSERT, Opcode.PRINT, Opcode.BARRIER)
    return any(has_effect(op) and op.code not in harmless for op in loop.walk())
