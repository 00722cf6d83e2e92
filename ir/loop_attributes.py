"""The tuning attributes that a kernel can put on a loop, such as `#[unroll(2)]`. None of them changes a result."""

from __future__ import annotations

from typing import Any

from .nodes import Op
from .opcodes import LOOPS

LOOP_ATTRIBUTES = ("unroll", "stages", "warp_specialize")
"""The attributes' names, which are the same in the source and in the IR."""


def asked_of(op: Op) -> dict[str, Any]:
    """A loop's attributes, for a pass to copy to the loop that replaces it."""
    return {name: op.attrs[name] for name in LOOP_ATTRIBUTES if name in op.attrs} if op.code in LOOPS else {}
