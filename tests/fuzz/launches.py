"""Other launches of a generated kernel: on a grid that is too small or too large, and on buffers that meet."""

import random

from tests.fuzz.kernel import CANARIES
from tests.fuzz.machine import Invalid
from tests.fuzz.tiles.program import TileKernel

_ATTEMPTS = 6


def _with_smaller_grid(kernel, rng):
    axis = rng.choice([axis for axis, size in enumerate(kernel.grid) if size > 1] or [None])
    if axis is None:
        raise Invalid("its grid is one program")
    kernel.grid = tuple(rng.randint(1, n - 1) if a == axis else n for a, n in enumerate(kernel.grid))
    return "a grid that is too small"


def _with_larger_grid(kernel, rng):
    axis = rng.choice([0, 0, 0, 1, 2])
    kernel.grid = tuple(n + rng.choice([1, 2, n, 11]) * (a == axis) for a, n in enumerate(kernel.grid))
    return "a grid that is too large"


def _with_buffers_that_meet(kernel, rng):
    """One moves into another's pool: to its start, to its end, or to a little before either."""
    pairs = [
        (a, b) for a in kernel.views for b in kernel.views if a.pool is not b.pool and a.dtype == b.dtype
    ]
    if not pairs:
        raise Invalid("no two buffers have one dtype")
    fixed, moved = rng.choice(pairs)
    shift = min(
        max(0, rng.choice([0, 1, 4, fixed.size - 4, fixed.size - 1, fixed.size - 1, fixed.size])), fixed.size
    )
    values, start = moved.pool.initial[moved.start : moved.start + moved.size], fixed.start + shift
    initial = fixed.pool.initial + [77] * (start + moved.size + CANARIES - len(fixed.pool.initial))
    initial[fixed.start + fixed.size : start + moved.size] = values[fixed.size - shift :]
    fixed.pool.initial, moved.pool, moved.start = initial, fixed.pool, start
    return "buffers end to end" if shift == fixed.size else "overlapping buffers"


def relaunched(kernel, machine, seed):
    """Changes most kernels' launches, where the result stays defined. Gives the machine that has run the kernel."""
    if isinstance(kernel, TileKernel):
        return machine  # Its reference runs all programs at once, and would not notice a race.
    rng = random.Random(f"launch {seed}")
    change = rng.choice([None, _with_smaller_grid, _with_larger_grid, _with_buffers_that_meet])
    grid, places = kernel.grid, [(view, view.pool, view.start, view.pool.initial) for view in kernel.views]
    for _ in range(_ATTEMPTS if change else 0):
        try:
            feature = change(kernel, rng)
            changed = kernel.evaluate()
        except Invalid:
            kernel.grid = grid
            for view, pool, start, initial in places:
                view.pool, view.start, pool.initial = pool, start, initial
        else:
            kernel.features.add(feature)
            return changed
    return machine
