"""What the choice of tiles and grids needs to know of a GPU."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

_WIDE_SHARED_BYTES = 200 * 1024


class Card(NamedTuple):
    sms: int
    is_roomy: bool
    """Whether an SM has the shared memory for the widest tiles."""
    cache_bytes: int


@functools.cache
def card(device: torch.device) -> Card:
    """The CPU takes an H100's choices, so that it tests them."""
    if device.type != "cuda":
        return Card(132, True, 50 * 2**20)
    found: Any = torch.cuda.get_device_properties(device)
    is_roomy = found.shared_memory_per_block_optin >= _WIDE_SHARED_BYTES
    return Card(found.multi_processor_count, is_roomy, found.L2_cache_size)
