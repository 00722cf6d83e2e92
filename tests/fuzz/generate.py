"""Turns a seed into a valid kernel. Nothing here, or in what it imports, uses teenyc."""

import random

from tests.fuzz import formulas, kept_tiles, matmuls, nests, strips
from tests.fuzz.attributes import add_attributes
from tests.fuzz.kernel import Kernel
from tests.fuzz.machine import INTEGERS, Invalid
from tests.fuzz.tiles import chains, dots, loops, rounding
from tests.fuzz.tiles.program import TileKernel

# Seeds take these in turn, so even a short run has every family.
_OPTIMISED = [
    *(strips.write_strips, strips.write_elementwise, matmuls.write_matmul, strips.write_strips),
    *(strips.write_atomics, strips.write_elementwise, matmuls.write_jobs, strips.write_strips),
    *(strips.write_windows, matmuls.write_tiles, strips.write_strips),
    *(formulas.write_maps, formulas.write_sums, formulas.write_products),
    *(kept_tiles.write_rows, kept_tiles.write_triangles),
]
_ON_TILES = [
    *(chains.write_chains, loops.write_folds, dots.write_dot_loops, chains.write_merged, chains.write_chains),
    *(rounding.write_rounding, dots.write_dots, chains.write_chains, loops.write_searches, loops.write_folds),
    *(dots.write_attention, chains.write_chains, chains.write_merged, dots.write_dot_loops),
    *(chains.write_chains, loops.write_folds, chains.write_chains),
]
_NUMBERS = dict.fromkeys(INTEGERS, 1) | {"i32": 3, "f16": 2, "bf16": 2, "f32": 6, "f64": 2}
_DTYPES = {
    **dict.fromkeys((chains.write_chains, chains.write_merged), _NUMBERS | {"bool": 1}),
    **dict.fromkeys((loops.write_folds, loops.write_searches), _NUMBERS | {"f32": 16, "f64": 4}),
    **dict.fromkeys((dots.write_dots, dots.write_dot_loops, dots.write_attention), dots.DTYPES),
    rounding.write_rounding: {"f16": 1, "bf16": 1, "f32": 3, "f64": 1},
}
FIRST_EXTENDED = 1_000_000
"""From this seed on, kernels use the forms that only teenyc has."""
_WARPS = [1, 2, 4, 8, 16]


def _name(write):
    return write.__name__.removeprefix("write_")


PASS_FAMILIES = list(dict.fromkeys(map(_name, [nests.write_nest, *_OPTIMISED])))
"""These aim at teenyc's own passes, and have every third seed."""
TILE_FAMILIES = list(dict.fromkeys(map(_name, _ON_TILES)))


def _writer(seed):
    number, rest = divmod(seed, 3)
    if rest:
        return _ON_TILES[(2 * number + rest - 1) % len(_ON_TILES)]
    return _OPTIMISED[number // 2 % len(_OPTIMISED)] if number % 2 else nests.write_nest


def family_of(seed):
    return _name(_writer(seed))


def generate(seed, has_lists=True):
    """The kernel, and the machine that has run it."""
    write = _writer(seed)
    kernel, machine = _on_tiles(write, seed) if write in _DTYPES else _for_passes(write, seed)
    if kernel.is_extended:
        add_attributes(kernel, random.Random(f"attributes {seed}"))
    kernel.features.update([f"family: {_name(write)}", f"warps: {kernel.num_warps or 'not given'}"])
    if kernel.extends(0.6):
        kernel.passing_seed, kernel.has_lists = f"passing {seed}", has_lists
        kernel.features.update(kernel.passing.features)
    if kernel.num_stages:
        kernel.features.add(f"stages: {kernel.num_stages}")
    return kernel, machine


def _on_tiles(write, seed):
    rng, dtypes = random.Random(f"tiles {seed}"), _DTYPES[write]
    # These are chosen once, or the ones that are often invalid would be rare.
    (dtype,), warps = rng.choices(list(dtypes), list(dtypes.values())), rng.choice([*_WARPS, 4, None, None])
    while True:
        kernel = TileKernel(rng, dtype, seed >= FIRST_EXTENDED)
        kernel.num_warps = warps
        try:
            write(kernel)
            return kernel, kernel.evaluate()
        except Invalid:
            continue


def _for_passes(write, seed):
    rng = random.Random(seed // 3)
    # A near miss tests a pass's rule only if nothing else in the kernel makes the pass decline.
    most_twists = rng.choice([1, 1, 2, 99])
    while True:
        kernel = Kernel(rng, seed >= FIRST_EXTENDED)
        try:
            write(kernel)
            if kernel.twists > most_twists:
                continue
            machine = kernel.evaluate()
        except Invalid:
            continue
        has_effect = any(machine.memory[pool].tolist() != pool.initial for pool in kernel.pools)
        # A nest whose inner loop never runs is worth a test now and then.
        if (has_effect and (write is not nests.write_nest or machine.deepest > 1)) or rng.random() < 0.1:
            kernel.num_warps = rng.choice(_WARPS) if rng.random() < 0.3 else kernel.num_warps
            return kernel, machine
