"""Occupancy: how many programs of a step fit on one SM at a time, and what keeps out more."""

from __future__ import annotations

from typing import NamedTuple

from ...ir.plans import Binary
from ...ir.targets import CARDS

_REGISTERS, _QUARTERS, _REGISTER_UNIT = 65536, 4, 256
"""Each quarter of an SM has its share of the registers, and hands them to whole warps in such units."""
_WARP = 32
MOST_WARPS_AND_PROGRAMS = {
    75: (32, 16),
    80: (64, 32),
    86: (48, 16),
    87: (48, 16),
    89: (48, 24),
    90: (64, 32),
    100: (64, 32),
    103: (64, 32),
    120: (48, 24),
    121: (48, 24),
}


class Occupancy(NamedTuple):
    programs: int
    percent: int
    """Of the most warps that an SM can hold."""
    limits: tuple[str, ...]


def occupancy(binary: Binary, arch: int) -> Occupancy:
    (most_warps, most_programs), warps = MOST_WARPS_AND_PROGRAMS[arch], binary.threads // _WARP
    # From sm_80 on, the driver keeps some shared memory in each program for itself.
    reserved, unit = (1024, 128) if arch >= 80 else (0, 256)
    shared = _rounded_up(binary.shared_bytes + reserved, unit)
    warps_by_registers = _REGISTERS // _QUARTERS // _rounded_up(binary.registers * _WARP, _REGISTER_UNIT)
    room = {
        "registers": warps_by_registers * _QUARTERS // warps,
        "shared memory": (CARDS[arch].shared_bytes + reserved) // max(shared, 1),
        "the SM's warps": most_warps // warps,
        "the SM's slots for programs": most_programs,
    }
    programs = min(room.values())
    limits = tuple(name for name, count in room.items() if count == programs)
    return Occupancy(programs, round(100 * programs * warps / most_warps), limits)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
