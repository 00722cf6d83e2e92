"""Ping-pong scheduling for attention: one warp group uses the tensor cores while the other computes its softmax.

Triton's barriers keep the two groups in step, so the tensor cores idle while both do arithmetic. In a loop that reads
only by TMA and `wgmma`, an iteration needs just one barrier. It must come after each warp has waited for the last
iteration's products, and before any warp refills a buffer. So one group arrives at the start of that stretch, and the
other near its end:

    s = first(i);  wait;  [one group arrives]  p = f(s);  [the other arrives]  start total = second(p, i);  refill

The places are marked in the TTGIR, where the loop's form is plain. The barriers are set in the PTX, which shows
whether anything else in the loop goes through shared memory, and so still needs Triton's barriers.
"""

from __future__ import annotations

import re

from . import ptx_loops
from .async_products import WGMMA, WGMMA_WAIT, rehearsed
from .ttgir import Module, Op

ATTRIBUTE = "stagger"
"""The attribute that marks a loop to be rewritten."""

_EARLY, _LATE = "// one warp group waits here", "// the other warp group waits here"
_COPY = "ttng.async_tma_copy_global_to_local"
_REFILLS = ("ttng.barrier_expect", _COPY)
_WAIT_FOR_TILE = "ttng.wait_barrier"
_NEEDS_A_BARRIER = re.compile(
    r"\b(?:ld\.shared|st\.|ldmatrix|stmatrix|atom\.|red\.|fence\.proxy|call\b|cp\.async\.c[ag]|mbarrier\.in"
    r"|cp\.(?:async|reduce)\S*\.global\.shared)"
)
_GROUPS = """.reg .pred is_early; .reg .b32 thread; mov.b32 thread, %tid.x;
shfl.sync.idx.b32 thread, thread, 0, 31, -1; setp.lt.u32 is_early, thread, 128;"""
"""The shuffle shows ptxas that the value is uniform across a warp."""
_BARRIER = re.compile(r"\bbar(?:rier)?\.(?:cta\.)?sync(?:\.aligned)?\s+0;")


def mark_places(module: Module) -> bool:
    """Marks where each group arrives at the barrier. A loop that is not in the expected form stays as it is."""
    loops = [op for op in module.having("scf.for") if ATTRIBUTE in module.lines[op.last]]
    return any([_mark(module, loop) for loop in loops])  # noqa: C419 (each has to be marked)


def _mark(module: Module, loop: Op) -> bool:
    steps = [op for op in loop.walk() if op.name in (WGMMA, WGMMA_WAIT, *_REFILLS)]
    products = [op for op in steps if op.name not in _REFILLS]
    waits = [op for op in products if op.name == WGMMA_WAIT]
    if (
        not waits
        or waits[0].number("pendings")
        or products[-1].name != WGMMA
        or steps[: len(products)] != products
        or len(steps) == len(products)
        or any(op.parent is not loop for op in steps)
        or any(op.name == WGMMA and "isAsync = true" not in op.rest for op in products)
        or any(op.name in ("ttg.local_load", "ttg.local_alloc", "ttg.async_wait") for op in loop.walk())
        or _refills_what_is_read(module, waits[1:])
    ):
        return False
    wait, last, lines, where = waits[0], products[-1], module.lines, module.location(loop)

    def comment(name: str, text: str) -> str:
        attributes = 'constraints = "=r", packed_element = 1 : i32, pure = false'
        return f'%{name}{loop.first} = tt.elementwise_inline_asm "{text}" {{{attributes}}} -> i32{where}'

    # ptxas moves arithmetic past a barrier, but not past the loop that waits for a tile. So such a wait goes beside
    # each barrier.
    tile_wait = _wait_for_operand(loop, last)
    again = [lines[tile_wait.first]] if tile_wait else []
    is_ahead = tile_wait is not None and tile_wait.first < wait.first
    lines[wait.last] = "\n".join([lines[wait.last], comment("early", _EARLY), *again * is_ahead])
    lines[last.first] = "\n".join([*again, comment("late", _LATE), lines[last.first]])
    # Triton relies on the loop's barriers to separate the code before the loop from the code after it.
    following = module.after(loop)[0]
    lines[loop.first] = f"gpu.barrier{where}\n{lines[loop.first]}"
    lines[(following if following.name == WGMMA_WAIT else loop).last] += f"\ngpu.barrier{where}"
    return True


def _wait_for_operand(loop: Op, product: Op) -> Op | None:
    """The wait for the product's right-hand tile.

    This iteration does not refill that tile, so a repeated wait returns at once.
    """
    (body,) = loop.regions
    views = {op.results[0]: op.values[0] for op in body if op.name.startswith("ttg.memdesc_")}

    def buffers(names: list[str]) -> set[str]:
        return {buffer for name in names for buffer in (buffers([views[name]]) if name in views else [name])}

    copies = [op for op in body if op.name == _COPY and buffers(product.values[1:2]) <= buffers(op.values)]
    filled = {buffer for op in copies for buffer in buffers(op.values)}
    return next((op for op in body if op.name == _WAIT_FOR_TILE and buffers(op.values[:1]) <= filled), None)


def _refills_what_is_read(module: Module, later_waits: list[Op]) -> bool:
    """Whether a refill could overwrite a buffer that is still being read.

    One group may be just past the iteration's first wait when the other refills, so the later waits do not count.
    """
    lines = list(module.lines)
    for wait in later_waits:
        lines[wait.first] = re.sub(r"pendings = \d+", "pendings = 99", lines[wait.first])
    return bool(rehearsed(Module("\n".join(lines))).overtaken)


def with_staggered_barriers(ptx: str) -> str:
    if _EARLY not in ptx:
        return ptx
    blocks = ptx_loops.blocks_of(ptx)
    staggered = set()
    for loop in {block.loop for block in blocks if block.depth and _EARLY in block.text}:
        text = "".join(block.text for block in blocks if block.loop == loop)
        if text.count(_EARLY) == text.count(_LATE) == 1 and not _NEEDS_A_BARRIER.search(text):
            staggered.add(loop)
    ptx = "".join(_staggered(block.text) if block.loop in staggered else block.text for block in blocks)
    return ptx.replace("// %bb.0:", _GROUPS, 1) if staggered else ptx


def _staggered(text: str) -> str:
    text = _BARRIER.sub("", text)
    return text.replace(_EARLY, "@is_early bar.sync 1, 256;").replace(_LATE, "@!is_early bar.sync 1, 256;")
