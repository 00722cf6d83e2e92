"""The CPUs that teenyc compiles for, by the names that `--arch` takes."""

from typing import NamedTuple


class Processor(NamedTuple):
    name: str
    machine: str
    """The machine, as `platform.machine()` names it on Linux."""
    vector_bytes: int
    registers: int
    """How many vector registers it has."""
    lanes: int
    """A tile of up to this many elements is held in registers. A larger one is processed in chunks of this size."""
    masked_bytes: int
    """The smallest element, in bytes, for which the processor has masked loads and stores."""


PROCESSORS = {
    each.name: each
    for each in (
        Processor("x86-64-v4", "x86_64", 64, 32, 32, 1),
        Processor("x86-64-v3", "x86_64", 32, 16, 16, 4),
        Processor("aarch64", "aarch64", 16, 32, 16, 16),
    )
}
"""The processors by name. For each machine, the best comes first."""
