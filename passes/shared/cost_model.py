"""The sizes at which each rewrite pays. Every threshold is here, or in a `_costs` module beside this one.

A pass asks one of a few fixed yes-or-no questions about the launch, so that a kernel has few variants. What can vary
without new code, such as how many pieces a loop is cut into, is computed at each launch instead.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import expr
from ...ir.analysis.dependence import describe
from ...ir.analysis.indices import Indices
from ...ir.analysis.polynomial import Polynomial, ProgramId
from ...ir.analysis.structure import bytes_of, contains, largest_tile, remembered
from ...ir.expr import Expr
from ...ir.nodes import Op, Value
from ...ir.opcodes import LOADS, LOOPS, Opcode
from ...ir.targets import CARDS, has_tensor_memory
from ...ir.types import Type, is_power_of_two
from .context import DEFAULT_STAGES, DEFAULT_WARPS, Declined, Draft
from .dot_operands import looped_dots, stage_bytes, uses_plain_multipliers

FULL_BLOCK = 1024
"""Elements that give each of 128 threads two 16-byte loads of f32: enough to saturate memory."""
SMALL_BLOCK = 128
"""One element for each thread."""
SUMMING_BLOCK = 8192
"""The block for a kernel that ends in an atomic.

Atomics on one address serialise, so it is as large as registers allow.
"""
LONG_LOOP = 768
"""A loop that covers at least this many elements is worth a FULL_BLOCK in each iteration."""
WIDE_BLOCK = 4096
"""The block for loops that read one long row several times.

Fewer programs then run at once, so their rows stay in the cache.
"""
SHORT_LOOP = 64
COLUMN_ROWS = 64
"""The rows in each iteration, where programs read columns and are about to be merged."""
COLUMN_COUNTS = (64, 8)
"""How many columns to merge: two cache lines of f32, or failing that one sector."""
MOST_PARTIAL_SUMS = 256
"""The limit both on the pieces that leave a partial sum, and on the elements of each partial sum."""
MOST_STEPS = 10
"""The most steps in one plan. Each is a launch, and a cubin to compile for every variant of a package."""
MOST_GRADIENT_STAGES = 3
"""The most stages of formulas for the gradient of a kernel with no loop.

Each stage reads the inputs again, while the kernel's own tiles read them once. From four stages on, the tiles were at
least twice as fast on Zen 3.
"""
MOST_REBUILT_VECTORS = 32
"""The most vector ops from before a loop that are rebuilt to change its width.

Each of several loops may depend on all before it.
"""
LARGE_ACCUMULATOR = 128 * 128
"""A `dot` this large takes 8 warps."""
LANES_WORTH_A_BRANCH = 16
FEW_TURNS = 4
PRODUCTS_WORTH_DESCRIPTORS = 48 * 128 * 256 * 64
"""The multiplications in a loop that repay building its descriptors: about 30 µs of an SM's tensor cores."""
LEAST_GROWTH = 1 / 16
"""Programs are reordered only if a loop gains or loses at least this many iterations from one program to the next."""
CACHED_BYTES = 16 * 2**20
"""What stays in an H100's L2 cache: each half of its 50 MB keeps its own copy, and the outputs pass through too."""
_RESERVED_SHARED_BYTES = 2048
"""Shared memory for barriers, and whatever else Triton keeps beside the tiles."""
SMALLEST_STORE_BYTES = 16 * 1024
COPY_TILE = 64


def require_steps(draft: Draft, more: int) -> None:
    """Declines a rewrite that would add more steps than the plan has room for."""
    if draft.context.steps + more > MOST_STEPS:
        raise Declined(f"the plan would have more than {MOST_STEPS} steps")


def fills_card(programs: Expr, per_sm: float) -> Expr:
    return expr.at_most(expr.mul(expr.SM_COUNT, int(4 * per_sm)), expr.mul(programs, 4))


def is_long(length: Expr) -> Expr:
    return expr.at_most(LONG_LOOP, length)


def is_wide(length: Expr) -> Expr:
    return expr.at_most(3 * WIDE_BLOCK // 4, length)


def reads_rows_again(draft: Draft) -> bool:
    """Whether two loops load from one buffer."""
    loads = [op for op in draft.indices.having(Opcode.LOAD) if draft.indices.loops_around(op)]
    pairs = {(draft.indices.roots(op.operands[0]), draft.indices.loops_around(op)[-1]) for op in loads}
    return len({roots for roots, _ in pairs}) < len(pairs)


def worth_merging(grid: tuple[Expr, ...], axis: int, count: int, block: int, *, columns: bool) -> Expr:
    """The condition that merging `count` programs leaves enough to fill the card, and few lanes past the grid."""
    left = expr.mul(*(expr.cdiv(size, count) if a == axis else size for a, size in enumerate(grid)))
    if columns:
        return expr.all_of(expr.at_most(count // 2, grid[axis]), fills_card(left, 0.5))
    return expr.all_of(expr.at_most(count, grid[axis]), fills_card(left, 4 if block > SMALL_BLOCK else 1))


def is_mostly_masked(draft: Draft, tile: int) -> Expr:
    """Whether `lane < n` cuts every access of the largest block to a quarter, so that it is really a small one."""
    conditions = []
    for op in draft.indices.accesses:
        access = describe(draft.indices, op)
        if op.operands[0].type.size == tile:
            lanes = [Polynomial.of(lane) for lane in access.lanes if lane.size == tile]
            bounds = [limit.ceiling for limit in access.limits if limit.position in lanes]
            conditions.append(0 if not bounds or bounds[0] is None else expr.at_most(bounds[0], tile // 4))
    return expr.all_of(*conditions) if conditions else 0


def has_sm_to_itself(draft: Draft, dot: Op) -> bool:
    return (
        dot.result.type.size >= LARGE_ACCUMULATOR
        and (draft.num_warps or 8) >= 8
        and not uses_plain_multipliers(dot)
    )


def _lanes_of_a_thread(draft: Draft, tile: Type) -> int:
    return tile.size // (32 * (draft.num_warps or DEFAULT_WARPS))


def is_worth_peeling(draft: Draft, pointers: Type) -> bool:
    """Whether peeling pays: the elements are narrow, and each thread has a whole vector.

    Wider elements saturate memory one at a time.
    """
    is_narrow = pointers.dtype.bytes <= 2 and _lanes_of_a_thread(draft, pointers) * pointers.dtype.bytes >= 16
    # Peeling does each reduction twice, which a block of one vector for each thread does not repay.
    is_narrow &= pointers.size > FULL_BLOCK or not draft.indices.having(Opcode.REDUCE)
    return pointers.rank == 1 and (is_narrow or (draft.context.options.eager and pointers.size >= 32))


def can_branch_beside_products(draft: Draft, loop: Op) -> bool:
    """Whether the loop has a `dot`, on a card whose totals stay in registers through a branch."""
    return not has_tensor_memory(draft.context.arch) and any(
        op.code is Opcode.DOT for op in loop.regions[-1].ops
    )


def is_worth_a_branch(draft: Draft, tile: Value, loop: Op) -> bool:
    """Whether a `dot` loop should branch round some arithmetic on the tile, in iterations that do not need it."""
    is_large = _lanes_of_a_thread(draft, tile.type) >= LANES_WORTH_A_BRANCH or draft.context.options.eager
    return is_large and can_branch_beside_products(draft, loop) and not _has_few_turns(draft.indices, loop)


def _has_few_turns(indices: Indices, loop: Op) -> bool:
    turns = constant_turns(indices, loop) if loop.code is Opcode.FOR else None
    return turns is not None and turns <= FEW_TURNS


def constant_turns(indices: Indices, loop: Op) -> int | None:
    """The iterations of a loop such as `(first..first + BM).step_by(BN)`, if nothing in its bounds wraps."""

    def estimate(value: Value) -> Polynomial:
        op = value.made_by(Opcode.CAST, Opcode.SUB, Opcode.CDIV)
        if op is None or not op.operands[0].type.is_int:
            return indices.of(value)
        first, *others = map(estimate, op.operands)
        if op.code is Opcode.CDIV:
            length, step = first.constant, others[0].constant
            return Polynomial.of(-(-length // step)) if length is not None and step else indices.of(value)
        return first - others[0] if others else first

    return (estimate(loop.operands[1]) - estimate(loop.operands[0])).constant


def gains_by_tma(draft: Draft, dots: list[Op]) -> bool:
    """Whether a loop's pointer loads hold up its products.

    Programs that share an SM hide each other's loads instead.
    """
    is_large = any(has_sm_to_itself(draft, dot) for dot in dots) or draft.context.options.eager
    return is_large and all(dot.operands[0].dtype.bytes <= 2 for dot in dots)


def repays_descriptors(turns: Expr, dots: list[Op]) -> Expr:
    """The condition that a loop repays its descriptors.

    Each takes about 1 µs to build, and TMA saves about a tenth of the loop's time.
    """
    multiplications = sum(dot.result.type.size * dot.operands[0].shape[-1] for dot in dots)
    return expr.at_most(-(-PRODUCTS_WORTH_DESCRIPTORS // multiplications), turns)


def rows_sharing_the_cache(total_bytes: Expr, rows: Expr) -> Expr:
    """How many rows of the grid may run together, if each reads its own share of those bytes many times."""
    fitting = expr.apply(
        "/", CACHED_BYTES, expr.add(expr.apply("/", total_bytes, expr.apply("max", rows, 1)), 1)
    )
    return expr.apply("max", fitting, 1)


def spare_shared_bytes(draft: Draft) -> int:
    """The shared memory that is left beside a matmul's pipeline and the blocks that it loads outside its loop."""
    stages, parent = draft.num_stages or DEFAULT_STAGES, draft.indices.parent
    pipeline = max(
        (stage_bytes(dot) * parent[dot].attrs.get("stages", stages) for dot in looped_dots(draft)), default=0
    )
    pipelined = {op for dot in looped_dots(draft) for op in draft.indices.parent[dot].walk()}
    blocks = [op.result for op in draft.indices.having(Opcode.DESCRIPTOR_LOAD) if op not in pipelined]
    return CARDS[draft.context.arch].shared_bytes - _RESERVED_SHARED_BYTES - pipeline - bytes_of(blocks)


def stages_for_two_programs(draft: Draft) -> int:
    """The deepest pipeline with which two programs share an SM, and so hide each other's waits."""
    indices, room = draft.indices, CARDS[draft.context.arch].shared_bytes // 2 - _RESERVED_SHARED_BYTES
    loop = next(op for op in indices.having(Opcode.FOR) if contains(op, [Opcode.DOT]))
    around = indices.block.get(loop, draft.function.body)
    tiles = [op.result for op in around.walk() if op.code in LOADS and op.result.type.rank > 1]
    staged = bytes_of(value for value in tiles if indices.is_inside(value, loop))
    held = bytes_of(tiles) - staged
    return DEFAULT_STAGES if held + DEFAULT_STAGES * staged <= room else DEFAULT_STAGES - 1


def gaining_by_vectors(draft: Draft, accesses: list[Op]) -> list[Op]:
    """The accesses that are worth vectorising: all but small tiles outside a loop, such as a matmul's bias."""
    indices = draft.indices
    small = largest_tile(indices.ops) // 16 if indices.having(*LOOPS) else 0
    return [op for op in accesses if op.operands[0].type.size > small or indices.loops_around(op)]


def warps_for(tile: int) -> int:
    """The warps for a kernel with no `dot`: 16 to 32 elements a thread in a large block, and no idle thread."""
    return 16 if tile > SUMMING_BLOCK else 8 if tile >= 4 * FULL_BLOCK else max(1, min(4, tile // 32))


def pieces_wanted(programs: Expr, *, columns: bool, sums: bool) -> Expr:
    """How many pieces to split a loop into.

    Many short programs even out the last wave, but each one that sums pays for a reduction.
    """
    per_sm = 16 if sums else 64
    merged = expr.cdiv(programs, COLUMN_COUNTS[0]) if columns else programs
    return expr.cdiv(expr.mul(expr.SM_COUNT, per_sm), merged)


def worth_more_launches(programs: Expr, length: Expr, *, columns: bool) -> Expr:
    """Whether a loop that sums is slow enough to be worth a second step, which costs about 3 µs."""
    starved = expr.apply("<", programs, expr.mul(expr.SM_COUNT, COLUMN_COUNTS[0] if columns else 2))
    return expr.all_of(starved, expr.at_most(2048 if columns else 16 * FULL_BLOCK, length))


def worth_exchanging(
    draft: Draft,
    axis: int,
    grid: Sequence[Expr],
    atomics: Sequence[Op],
    loaded: Sequence[Value],
    dots: Sequence[Op],
) -> Expr:
    """Whether a second step on that grid should take over a loop's atomics, for those loads and products in each trip.

    Adding a byte atomically takes about as long as loading four. Doing a product twice pays only in a long launch on
    16-bit tensor cores, if each element of its result saves an atomic. On a CPU, no step with a `dot` gained.
    """
    added, programs = [op.result for op in atomics], expr.mul(*grid)
    if draft.context.options.deterministic:  # Its fixed-point sums take two runs, and far slower atomics.
        return expr.at_most(16, programs) if draft.context.processor else fills_card(programs, 0.5)
    saves_enough = sum(op.result.type.size for op in dots) <= sum(value.type.size for value in added)
    if (
        bytes_of(loaded) > 4 * bytes_of(added)
        or not saves_enough
        or any(op.operands[0].dtype.bytes > 2 for op in dots)
    ):
        return 0
    if draft.context.processor:
        is_spread = 0 if draft.indices.having(Opcode.DOT) else expr.at_most(16, programs)
    else:
        is_spread = fills_card(programs, 4 if dots else 1)
    return expr.all_of(expr.at_most(8 if dots else 4, draft.grid[axis]), is_spread)


def worth_a_band(draft: Draft, axis: int) -> Expr:
    """Whether to exchange a loop that starts and ends apart in each program, so that few may share an iteration.

    Each program of the second step has to look through all of the first's for those few.
    """
    return expr.at_most(draft.grid[axis], 1024) if draft.context.options.deterministic else 0


def worth_copying(elements: Expr, elements_loaded: Expr) -> Expr:
    """The condition that a transposed copy pays. It moves each element twice, and costs a launch."""
    return expr.all_of(expr.at_most(2**19, elements), expr.at_most(expr.mul(elements, 4), elements_loaded))


MOST_PIECES = 4
"""The most pieces that one axis of a tile is cut into. Each piece repeats the code."""


def may_cut(sizes: Sequence[int], is_in_dot: bool) -> bool:
    """Whether to cut an axis at a slice's borders.

    One wide product and a shuffle of its result beat several narrow products.
    """
    return len(sizes) <= MOST_PIECES and not (is_in_dot and (min(sizes) < 16 or is_power_of_two(sum(sizes))))


def cuts_odd_size(first: int, rest: int, is_in_dot: bool) -> bool:
    """Whether to cut a size into a power of two and a rest, which is padded separately.

    A tensor-core instruction is 16 deep.
    """
    return 2 * rest <= first and (rest >= 16 if is_in_dot else first >= 64)


def column_axis(draft: Draft) -> int | None:
    """The grid axis along which programs take neighbouring elements, if each one's own lanes are strided."""
    return _column_axis(draft.indices, draft.scratch)


@remembered
def _column_axis(indices: Indices, scratch: frozenset[Value]) -> int | None:
    accesses = [describe(indices, op) for op in indices.accesses]
    accesses = [a for a in accesses if a.lanes and scratch.isdisjoint(a.roots)]
    largest = max((access.op.operands[0].type.size for access in accesses), default=0)
    offsets = [access.offset for access in accesses if access.op.operands[0].type.size == largest]
    for axis in range(3):
        columns = [
            offset
            for offset in offsets
            if offset is not None
            and offset.coefficient(ProgramId(axis)).constant == 1
            and offset.lanes
            and all(offset.coefficient(lane).constant != 1 for lane in offset.lanes)
        ]
        if 2 * len(columns) >= len(offsets) > 0:
            return axis
    return None
