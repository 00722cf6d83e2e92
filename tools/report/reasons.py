"""Why each pass does what it does. Its remarks say what it did to this kernel."""

from __future__ import annotations

from ...ir.pass_names import NEEDED_PASSES

_FOR_ANALYSES = "Later passes can reason only about plain counted loops and indices."
REASONS = {
    "differentiate": "This kernel is the backward pass of the one in the source, and is derived from it here. Each of "
    "its instructions belongs to the forward line whose gradient it works out.",
    "fold_options": "A launch settles which optional arguments are given, so the code for the other case can go.",
    "select_branches": "Without the branch, later passes can follow the values that it chooses between.",
    "lift_breaks": _FOR_ANALYSES,
    "count_loops": "Only a counted loop can be pipelined or given other tiles.",
    "shorten_indices": "Arithmetic on 32 bits is cheaper than on 64, and later passes can follow it.",
    "unit_strides": "Elements that are known to be neighbours can be moved as whole vectors.",
    "relax_atomics": "No program waits for another here, so the atomics need no fences.",
    "solve_loops": "A multiplication gives the same result as the loop.",
    "forward_stores": "The value is still in registers, which saves a trip to memory.",
    "drop_dead_stores": "Nothing could see the first value, so writing it only costs time.",
    "schedule_formulas": "The best tiles and grid depend on the sizes and the hardware, and the formulas give the "
    "same result with any. So the source's block sizes no longer matter.",
    "carry_scalars": "Each lane would do the same arithmetic, on the same numbers.",
    "gather_atomics": "A sum in registers costs far less than an atomic from every program.",
    "cut_tiles": "Pieces can be sliced and joined without moving data, and need no padding.",
    "split_jobs": "Each job then gets only the grid, registers and shared memory that it needs.",
    "drop_idle_programs": "A program that does nothing still takes time to start.",
    "lay_out_operands": "The product runs several times slower in the other layout, and the copy costs little.",
    "flip_descriptors": "TMA, the GPU's copy engine, moves only matrices whose last stride is 1.",
    "narrow_dots": "With the wider block, the pipeline's stages would not fit in shared memory.",
    "defer_sums": "Summing across threads is slow, so it is done once and not in every iteration.",
    "resize_strips": "The width of a strip sets how many loads are in flight, and so how busy memory is kept.",
    "split_loops": "The grid had too few programs to keep every SM busy, and the loop is long enough to share.",
    "describe_loads": "TMA, the GPU's copy engine, can then fetch the tiles while the threads multiply.",
    "choose_tma": "TMA, the GPU's copy engine, moves a whole tile with one instruction and tests the bounds itself.",
    "merge_programs": "Each program was too small to fill a block of threads, or to coalesce its accesses.",
    "skip_zero_atomics": "Adding zero changes nothing, but would still cost an access to memory.",
    "combine_atomics": "Atomics on one address take turns, so one is much quicker than many.",
    "orient_accesses": "Neighbouring threads then touch nearby addresses, so their accesses coalesce.",
    "pick_resources": "The source leaves warps or stages open. A larger tile needs more warps to fit in registers, "
    "and a smaller one would leave some idle. Shared memory that no other program can use buys a further stage.",
    "persist": "A persistent program loads its next tile while it stores this one.",
    "split_stores": "The whole tile would not fit in shared memory beside the pipeline.",
    "join_loops": "Each loop would fill a pipeline of its own, while the tensor cores wait.",
    "place_descriptors": "A descriptor that the GPU builds costs every program a few microseconds.",
    "fuse_sums": "A fused multiply-add is one instruction, and rounds once.",
    "peel_edges": "A row that starts or ends off a 16-byte boundary would otherwise move an element at a time.",
    "skip_masks": "In most iterations the mask keeps every element.",
    "align_accesses": "A thread can then move 16 bytes with one instruction.",
    "unsigned_division": "A signed division would keep the accesses that depend on it from moving vectors.",
    "flatten_loops": "One loop can be pipelined from one outer iteration into the next.",
    "order_programs": "If long programs started last, most SMs would idle while those end.",
    "stagger_warps": "The tensor cores then stay busy while the other warps do their arithmetic.",
    "unroll_loops": "The source asks for it with `#[unroll]`.",
    "prove_accesses": "One test for the launch replaces a bounds check on every vector.",
    "carry_offsets": "The accesses are then still known to be contiguous, and no tile of pointers is copied.",
}


def reason_for(name: str) -> str:
    return REASONS.get(name, f"It is needed because {NEEDED_PASSES[name]}." if name in NEEDED_PASSES else "")
