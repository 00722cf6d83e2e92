"""Decides whether Triton may warp-specialise a kernel: split it into warps that load and warps that multiply.

Triton splits the whole kernel, and on Hopper halves each tile too. On code that it does not expect it may crash, or
leave a barrier that only some warps reach. So teenyc allows only a matrix product with an elementwise epilogue.
"""

from __future__ import annotations

from .analysis.structure import Structure, asks_for_order, contains
from .nodes import Function, Op, loop_body
from .opcodes import ELEMENTWISE, WRITES, Opcode
from .targets import has_tensor_memory, has_warp_group_products

_IN_THE_PRODUCT = (Opcode.DESCRIPTOR_LOAD, Opcode.TRANSPOSE, Opcode.DOT)
_EXPECTED = ELEMENTWISE | {
    *(Opcode.CONST, Opcode.PROGRAM_ID, Opcode.NUM_PROGRAMS, Opcode.ARANGE, Opcode.BROADCAST, Opcode.EXPAND_DIMS),
    *(Opcode.FOR, Opcode.HINT, Opcode.TMA_DESCRIPTOR, Opcode.DESCRIPTOR_STORE, Opcode.LOAD, Opcode.STORE),
    *_IN_THE_PRODUCT,
}  # fmt: skip
_FEWEST_ROWS, _FEWEST_COLUMNS, _LEAST_DEPTH_BYTES = 128, 64, 32
"""The smallest tile that may be specialised. Each of the two warp groups takes 64 rows."""


def specialized_loops(function: Function) -> list[Op]:
    return [op for op in function.walk() if op.attrs.get("warp_specialize")]


def obstacle(function: Function, arch: int) -> str:
    """Why the kernel's warps cannot be specialized. Empty if they can."""
    if not has_warp_group_products(arch) and not has_tensor_memory(arch):
        return f"sm_{arch} cannot specialize warps"
    structure = Structure(function)
    dots, loops = structure.having(Opcode.DOT), structure.having(Opcode.FOR)
    if len(dots) != 1 or len(loops) not in (1, 2) or list(structure.ancestors(dots[0])) != loops[::-1]:
        return "the kernel is not one `dot` in a loop, or in a nest of two"
    if any(loop.attrs.get("stages") == 1 for loop in loops):
        return "the loop has one stage"
    for op in structure.ops:
        if asks_for_order(op) or op.attrs.get("ordered") or op.code is Opcode.BARRIER:
            return "the kernel's accesses have to stay in order"
    return _in_product(structure, dots[0], loops[-1]) or _around_product(structure, dots[0], loops)


def _in_product(structure: Structure, dot: Op, loop: Op) -> str:
    left, right, total = dot.operands
    turned = right.made_by(Opcode.TRANSPOSE)
    loads = [each.made_by(Opcode.DESCRIPTOR_LOAD) for each in (left, turned.operands[0] if turned else right)]
    body = loop_body(loop)
    if not all(load in body.ops for load in loads):
        return "the operands of its `dot` do not come straight from TMA"
    if not left.dtype.is_half and not (left.dtype.is_fp8 and turned):
        return "the operands are not f16 or bf16, nor fp8 with the right one transposed"
    (*batch, rows, depth), columns = left.shape, right.shape[-1]
    if (
        batch
        or rows < _FEWEST_ROWS
        or columns < _FEWEST_COLUMNS
        or depth * left.dtype.bytes < _LEAST_DEPTH_BYTES
    ):
        return f"its tile is not a matrix of at least {_FEWEST_ROWS} by {_FEWEST_COLUMNS}"
    tiles = {op for op in body.ops if op.code in WRITES or any(each.shape for each in op.results)}
    is_plain = (
        tiles <= {*loads, turned, dot}
        and total in body.args
        and body.yields[body.args.index(total) - 1] is dot.result
        and sum(bool(each.shape) for each in body.args) == 1
        and len({load.operands[0] for load in loads if load}) == 2
    )
    return "" if is_plain else "the loop does more than load two tiles and add their product to a total"


def _around_product(structure: Structure, dot: Op, loops: list[Op]) -> str:
    inner = loops[-1]
    for op in structure.ops:
        is_outside = op.code in _IN_THE_PRODUCT and op not in loop_body(inner).ops
        if op.code not in _EXPECTED or is_outside or (op.code is Opcode.LOAD and not op.result.shape):
            return f"Triton cannot divide the kernel's `{op.code}` among warps"
    totals = [each for each in inner.results if each.shape]
    made_of_total = structure.downstream(totals)
    is_plain = (
        all(each.constant is not None for each in inner.operands if each.shape)
        and not any(each.shape for each in loops[0].results if each not in totals)
        and not contains(inner, [Opcode.LOAD])
        and all(
            op.operands[1] in made_of_total and op.operands[1].shape == dot.result.shape
            for op in structure.having(*WRITES)
        )
        and all(len(structure.users[op.result]) == 1 for op in structure.having(Opcode.TMA_DESCRIPTOR))
    )
    return "" if is_plain else "the kernel does more than sum one tile from a constant, and store it"
