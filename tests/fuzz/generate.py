"""Turns a seed into a valid kernel. Nothing here, or in what it imports, uses teenyc."""

import random

from tests.fuzz import matmuls, nests, strips
from tests.fuzz.kernel import Kernel
from tests.fuzz.machine import Invalid

# Seeds take these in turn, so even a short run has every family, and half of it holds a nest.
_OPTIMISED = [
    *(strips.write_strips, strips.write_elementwise, matmuls.write_matmul, strips.write_strips),
    *(strips.write_atomics, strips.write_elementwise, matmuls.write_jobs, strips.write_strips),
    *(strips.write_windows, matmuls.write_tiles, strips.write_strips),
]


def generate(seed):
    """The kernel, and the machine that has run it."""
    rng = random.Random(seed)
    write = _OPTIMISED[seed // 2 % len(_OPTIMISED)] if seed % 2 else nests.write_nest
    # A near miss tests a pass's rule only if nothing else in the kernel makes the pass decline.
    most_twists = rng.choice([1, 1, 2, 99])
    while True:
        kernel = Kernel(rng)
        try:
            write(kernel)
            if kernel.twists > most_twists:
                continue
            machine = kernel.evaluate()
        except Invalid:
            continue
        kernel.features.add(f"family: {write.__name__.removeprefix('write_')}")
        has_effect = any(machine.memory[pool].tolist() != pool.initial for pool in kernel.pools)
        # A nest whose inner loop never runs is worth a test now and then.
        if (has_effect and (write is not nests.write_nest or machine.deepest > 1)) or rng.random() < 0.1:
            return kernel, machine
