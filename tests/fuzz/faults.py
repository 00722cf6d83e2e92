"""Spoils a generated kernel or its launch, until the reference finds that it faults."""

import random

from tests.fuzz.generate import generate
from tests.fuzz.machine import Faults, Invalid
from tests.fuzz.statements import walk
from tests.fuzz.tiles.program import Line


def _cut_a_buffer(kernel, rng):
    view = rng.choice(kernel.views)
    view.size = max(1, view.size - rng.choice([1, 1, 2, 17, view.size // 2, view.size]))


def _change_an_integer(kernel, rng):
    """It may be a size, a stride or an offset."""
    if kernel.scalars:
        name, value = rng.choice(list(kernel.scalars.items()))
        kernel.scalars[name] = rng.choice([value + 1, 2 * value, value + 64, -value, -1, 0, 2**14])


def _divide_badly(kernel, rng):
    """One lane of one program divides by zero, or the least integer by -1, somewhere in the kernel."""
    lanes, dtype = 2 ** rng.randrange(8), rng.choice(["i8", "i16", "i32", "i32", "i64", "u8", "u32", "u64"])
    program, zero = rng.randrange(kernel.grid[0]), kernel.fresh("zero")
    kernel.scalars[zero] = 0
    is_bad = f"T::eq(T::arange(0, {lanes}) + {zero}, {rng.randrange(lanes)}) & (T::program_id(Axis::X) == {program})"
    bad = rng.choice([0, -1]) if dtype[0] == "i" else 0
    quotient = f"{dtype}::MIN {rng.choice('/%')} T::where_({is_bad}, {bad}{dtype}, 3{dtype})"

    def run(machine):
        if machine.runs(program):
            raise Faults("a division faults")

    statement, block, _ = rng.choice(list(walk(kernel.body)))
    block.insert(
        block.index(statement), Line(f'T::device_assert(T::ne({quotient}, 7{dtype}), "never");', run)
    )


def generate_faulty(seed):
    """The seed's kernel with one flaw, and what the reference says of it."""
    rng = random.Random(f"faults {seed}")
    while True:
        kernel = generate(seed)[0]
        (spoil,) = rng.choices([_cut_a_buffer, _change_an_integer, _divide_badly], [3, 3, 1])
        spoil(kernel, rng)
        try:
            kernel.evaluate()
        except Faults as fault:
            kernel.features.add(f"fault: {fault}")
            return kernel, fault
        except Invalid:
            continue
