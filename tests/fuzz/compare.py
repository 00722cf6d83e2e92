"""Runs a generated kernel through teenyc, and compares its memory with the reference's."""

import random
import traceback
from typing import NamedTuple
from unittest import mock

import numpy as np

from teenyc.driver import Options
from teenyc.executor.run import run
from teenyc.library import loads_with
from teenyc.passes.pipeline import OPTIONAL_PASSES
from teenyc.runtime import on_cpu
from tests.edges import DTYPES, as_python
from tests.fuzz.generate import generate
from tests.fuzz.machine import Invalid
from tests.fuzz.statements import If, walk

SETTINGS = {
    "plain": {"optimize": False, "flatten_loops": "never", "descriptors": "pointers"},
    "flat": {"optimize": False, "flatten_loops": "always"},
    "optimised": {"flatten_loops": "never"},
    "optimised-flat": {"flatten_loops": "always", "descriptors": "pointers"},
    "eager": {"eager": True},
    "eager-less-one": {"eager": True},
    "sanitized": {"sanitize": True},
}


class Outcome(NamedTuple):
    seed: int
    features: set
    passes: set
    failure: str
    """The kernel's source under comments that say what went wrong. Empty if all agreed."""


def options_for(setting, seed, fired):
    if setting != "eager-less-one":
        return Options(**SETTINGS[setting])
    # Leaving out a pass that did not fire would change nothing.
    rng = random.Random(seed)
    left_out = rng.choice(sorted(fired.intersection(OPTIONAL_PASSES) or OPTIONAL_PASSES))
    return Options(eager=True, disabled=frozenset([left_out]), flatten_loops=rng.choice(["auto", "always"]))


def disagreement(kernel, machine, options, launch, fired):
    """What went wrong, or an empty string. Adds to `fired` the passes that changed the kernel."""
    pools = {pool: np.array(pool.initial, DTYPES[pool.dtype]) for pool in kernel.pools}
    arrays = [pools[view.pool][view.start : view.start + view.size] for view in kernel.views]
    try:
        loaded = loads_with(kernel.source(), options).generated
        # The CPU runs programs in lockstep, which could hide a race that a pass has made.
        with mock.patch.object(on_cpu, "run", lambda *args, sanitize: run(*args, sanitize=True)):
            launch(loaded, kernel.grid, *arrays, *kernel.scalars.values())
    except Exception as error:
        codes = "".join(f" {diagnostic.code.number}" for diagnostic in getattr(error, "diagnostics", ()))
        return f"{type(error).__name__}{codes}\n{traceback.format_exc(limit=-4)}"
    passes = [name for variant in loaded._variants() for name in variant.plan.passes]
    fired.update(passes)
    for number, (pool, array) in enumerate(pools.items()):
        actual, expected = np.array(as_python(array), object), machine.memory[pool]
        if len(wrong := np.flatnonzero(actual != expected)):
            return (
                f"wrong values\n{len(wrong)} in pool {number}, from {wrong[:4]}: "
                f"{actual[wrong[:4]]} should be {expected[wrong[:4]]}\npasses: {', '.join(passes)}"
            )
    return ""


def minimise(kernel, still_fails):
    """Drops statements and lifts branches, for as long as the kernel stays valid and fails."""
    shrinking = True
    while shrinking:
        shrinking = False
        for statement, block, _ in reversed(list(walk(kernel.body))):
            original, place = block[:], block.index(statement)
            for replacement in ([], *(statement.blocks if isinstance(statement, If) else ())):
                block[place : place + 1] = replacement
                try:
                    if still_fails(kernel.evaluate()):
                        shrinking = True
                        break
                except (Invalid, KeyError):  # The KeyError is a variable whose `let` has gone.
                    pass
                block[:] = original


def check(seed, launch, settings=tuple(SETTINGS), minimises=False):
    kernel, machine = generate(seed)
    fired = set()
    for setting in settings:
        options = options_for(setting, seed, fired)

        def attempt(machine, options=options):
            return disagreement(kernel, machine, options, launch, fired)

        if problem := attempt(machine):
            if minimises:
                kind = problem.splitlines(keepends=True)[0]
                minimise(kernel, lambda machine, kind=kind: attempt(machine).startswith(kind))
                problem = attempt(kernel.evaluate()) or problem
            comments = "".join(f"// {line}\n" for line in [f"seed {seed}, {options}", *problem.splitlines()])
            return Outcome(seed, kernel.features, fired, comments + kernel.launch_comment() + kernel.source())
    return Outcome(seed, kernel.features, fired, "")
