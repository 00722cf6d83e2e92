"""What a kernel's author may ask of a loop. None of it changes a result."""

from __future__ import annotations

from typing import Any

from .nodes import Op
from .opcodes import LOOPS

LOOP_ATTRIBUTES = ("unroll", "stages", "warp_specialize")
"""They have the same names in the source and in the IR."""


def asked_of(op: Op) -> dict[str, Any]:
    """Those of a loop, for a pass to give to the loop that takes its place."""
    return {name: op.attrs[name] for name in LOOP_ATTRIBUTES if name in op.attrs} if op.code in LOOPS else {}
