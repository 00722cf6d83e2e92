"""Makes a large matmul a persistent kernel: one program for each SM, which loops over the original programs.

Once the nest is flattened, the next tile's loads are in flight while this tile is stored.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import expr
from ...ir.nodes import Op, Value
from ...ir.opcodes import LOOPS, Opcode
from ..shared import cost_model
from ..shared.aliasing import programs_communicate
from ..shared.context import Declined, Draft, DraftRewriter
from ..shared.dot_operands import looped_dots
from ..shared.facts import Fact


def persist(draft: Draft) -> Draft | None:
    dots, context = looped_dots(draft), draft.context
    if not dots:
        return None
    indices, loop = draft.indices, draft.indices.parent[dots[0]]
    with draft.attempt(loop.span):
        if len(indices.having(*LOOPS)) > 1 or loop in indices.parent or len(dots) > 1:
            raise Declined("the kernel is more than one loop around one `dot`")
        if loop.attrs.get("unroll", 1) > 1:
            raise Declined("its loop is to be unrolled")
        if programs_communicate(draft) or indices.having(Opcode.BARRIER):
            raise Declined("its accesses have to stay in order")
        if context.options.flatten_loops == "never" or any(
            indices.host(bound) is None for bound in loop.operands[:2]
        ):
            raise Declined("the nest could not be flattened")
        along_x = indices.downstream(
            op.result for op in indices.having(Opcode.PROGRAM_ID) if not op.attrs["axis"]
        )
        if any(op.result in along_x for op in indices.having(Opcode.TMA_DESCRIPTOR)):
            raise Declined("each tile builds descriptors of its own")
        if not context.options.eager and _has_tiles_of_its_own(draft, loop):
            raise Declined(
                "each step would have to work out the pointers that are now set up before the loop"
            )
        if not context.options.eager and not cost_model.has_sm_to_itself(draft, dots[0]):
            raise Declined("several programs share an SM, and overlap already")
        if (
            cost_model.spare_shared_bytes(draft) < cost_model.SMALLEST_STORE_BYTES
            and not context.options.eager
        ):
            raise Declined("its pipeline would leave no shared memory for the code after the loop")
        if not context.pays(cost_model.fills_card(draft.grid[0], 2), Fact.SLIGHT):
            raise Declined("the grid is too small")
        if not context.assume(Fact.RANGE, expr.at_most(draft.grid[0], 2**30)):
            raise Declined("the grid is too large")
        context.remark(loop.span, "one program for each SM loops over the tiles")
        return _Looping(draft).finish()
    return None


def _has_tiles_of_its_own(draft: Draft, loop: Op) -> bool:
    """Whether the loop's load addresses depend on tiles that are computed before it, and differ between programs."""
    indices = draft.indices
    by_program = indices.downstream(op.result for op in indices.having(Opcode.PROGRAM_ID))
    behind = indices.upstream(op.operands[0] for op in loop.walk() if op.code is Opcode.LOAD)
    return any(value.shape and value in by_program and not indices.is_inside(value, loop) for value in behind)


class _Looping(DraftRewriter):
    def __init__(self, draft: Draft) -> None:
        workers = 3 if draft.context.options.eager else expr.SM_COUNT
        super().__init__(draft, [expr.apply("min", draft.grid[0], workers), *draft.grid[1:]])

    def build(self) -> None:
        b = self.b
        worker, workers = self.program_id(0), b.one(Opcode.NUM_PROGRAMS, axis=0)
        left = b.sub(self.from_host(self.draft.grid[0], "grid_x"), worker)

        def program(turn: Value) -> list[Value]:
            self.number = b.add(worker, b.mul(turn, workers))
            return self.inline(self.draft.function.body, self.draft.function.params)

        b.for_(b.const(0), b.apply(Opcode.CDIV, left, workers), [], program)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.code is Opcode.PROGRAM_ID and op.attrs["axis"] == 0:
            return [self.number]
        return self.copy(op)
