"""The GPUs that teenyc compiles for. An architecture is a number: 90 for sm_90."""

from typing import NamedTuple, TypeAlias

Arch: TypeAlias = int | str | None
"""What runs a plan: a GPU's architecture, the name of one of `PROCESSORS`, or None for the executor."""


class Card(NamedTuple):
    shared_bytes: int
    """The most that one program may use."""
    sms: int
    """Of a common card of the architecture, where no real one can be asked."""


class Target(NamedTuple):
    """A device that is at hand, as plans see it."""

    arch: Arch
    cores: int
    """What a plan takes for the number of SMs."""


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
"""Compiled for when there is no GPU. `cpu="reference"` runs the plan that this one would get."""
CPU_CORES = CARDS[DEFAULT_ARCH].sms
"""What plans on any CPU take for the number of SMs. It is fixed, so that no result depends on the machine."""
PORTABLE_ARCH = 80
"""Its PTX runs on every later card. Triton's PTX for sm_90 and up runs on that architecture alone."""


def nearest_target(arch: int) -> int:
    """What to compile for, to run on a card: one that is newer than any we know gets portable PTX."""
    return PORTABLE_ARCH if arch > PORTABLE_ARCH and arch not in CARDS else arch


def has_fp8(arch: int) -> bool:
    return arch >= 89


def has_tma(arch: int) -> bool:
    return arch >= 90


def has_warp_group_products(arch: int) -> bool:
    return 90 <= arch < 100


def has_tensor_memory(arch: int) -> bool:
    return 100 <= arch < 120
