"""The GPUs that teenyc compiles for. An architecture is a number: 90 for sm_90."""

from typing import NamedTuple, TypeAlias

Arch: TypeAlias = int | str | None
"""What runs a plan: a GPU's architecture, the name of one of `PROCESSORS`, or None for the executor."""


class Card(NamedTuple):
    shared_bytes: int
    """The most shared memory that one program may use."""
    sms: int
    """The number of SMs on a common card of this architecture, for when there is no real card to ask."""


class Target(NamedTuple):
    """The properties of an actual device that plans depend on."""

    arch: Arch
    cores: int
    """The number of SMs that a plan assumes."""


CARDS = {
    75: Card(64 * 1024, 40),
    80: Card(163 * 1024, 108),
    86: Card(99 * 1024, 84),
    87: Card(163 * 1024, 16),
    89: Card(99 * 1024, 128),
    90: Card(227 * 1024, 132),
    100: Card(227 * 1024, 148),
    103: Card(227 * 1024, 148),
    120: Card(99 * 1024, 170),
    121: Card(99 * 1024, 48),
}
DEFAULT_ARCH = 90
"""The architecture to compile for when there is no GPU. `cpu="reference"` runs the plan for it too."""
CPU_CORES = CARDS[DEFAULT_ARCH].sms
"""The number of SMs that plans assume on any CPU. It is fixed, so that no result depends on the machine."""
PORTABLE_ARCH = 80
"""PTX for this architecture runs on every later card.

Triton's PTX for sm_90 and up runs on its own architecture alone.
"""


def nearest_target(arch: int) -> int:
    """The architecture to compile for, to run on a card of `arch`. An unknown newer card gets portable PTX."""
    return PORTABLE_ARCH if arch > PORTABLE_ARCH and arch not in CARDS else arch


def has_fp8(arch: int) -> bool:
    return arch >= 89


def has_tma(arch: int) -> bool:
    return arch >= 90


def has_warp_group_products(arch: int) -> bool:
    return 90 <= arch < 100


def has_tensor_memory(arch: int) -> bool:
    return 100 <= arch < 120
