"""The attributes that each op takes, such as a reduction's axis, and the values that they may have."""

from __future__ import annotations

from typing import Any

from . import opcodes
from .nodes import Op
from .opcodes import Combine, Hint, Opcode, Precision

# An attribute is described by its Python type or by its allowed words. A `?` makes it optional.
_INSIDE = {"inside?": bool}
_CACHING = {**_INSIDE, "cache?": opcodes.CACHE_MODIFIERS, "evict?": opcodes.EVICTION_POLICIES}
_ORDERING = {**_INSIDE, "sem?": opcodes.MEMORY_ORDERS, "scope?": opcodes.MEMORY_SCOPES}
_LOOPING = {"unroll?": range(1, 2**31), "stages?": range(2**31), "warp_specialize?": bool}
ATTRIBUTES: dict[Opcode, dict[str, Any]] = {
    Opcode.CONST: {"value": bool | int | float},
    Opcode.PROGRAM_ID: {"axis": int},
    Opcode.NUM_PROGRAMS: {"axis": int},
    Opcode.ARANGE: {"start": int},
    Opcode.CAST: {"toward_zero?": bool},
    Opcode.EXPAND_DIMS: {"axis": int},
    Opcode.TRANSPOSE: {"order": tuple},
    Opcode.SLICE: {"axis": int, "start": int},
    Opcode.CONCAT: {"axis": int},
    Opcode.GATHER: {"axis": int},
    Opcode.REDUCE: {"kind": tuple(Combine), "axis": int},
    Opcode.FOLD: {"axis": int},
    Opcode.SCAN: {"axis": int, "reverse": bool},
    Opcode.DOT: {"precision": tuple(Precision)},
    Opcode.LOAD: {**_CACHING, "volatile?": bool, "finished?": bool},
    Opcode.STORE: {**_CACHING, "ordered?": bool, "repeated?": bool, "streamed?": bool},
    Opcode.ATOMIC: {"kind": tuple(Combine), **_ORDERING},
    Opcode.ATOMIC_CAS: _ORDERING,
    Opcode.PRIVATE: {"elements": int},
    Opcode.DESCRIPTOR: {"pad_nan?": bool},
    Opcode.TMA_DESCRIPTOR: {"pad_nan?": bool},
    Opcode.DESCRIPTOR_LOAD: {"as_tf32?": bool, "finished?": bool},
    Opcode.DESCRIPTOR_STORE: {"ordered?": bool, "repeated?": bool},
    Opcode.BARRIER: {"copies?": bool},
    Opcode.HINT: {"kind": tuple(Hint), "values": tuple},
    Opcode.ASSERT: {"message": str},
    Opcode.PRINT: {"prefix": str, "hex": bool, "sizes?": tuple},
    Opcode.IF: {"alone?": bool},
    Opcode.FOR: {**_LOOPING, "independent?": bool, "stagger?": bool, "brief?": bool},
    Opcode.WHILE: _LOOPING,
    Opcode.INLINE_ASM: {"asm": str, "constraints": str, "pure": bool, "pack": int, "more?": str},
}


def attribute_fault(op: Op) -> str | None:
    """What is wrong with the op's attributes, if anything."""
    described = ATTRIBUTES.get(op.code, {})
    for name, value in op.attrs.items():
        allowed: Any = described.get(name, described.get(name + "?"))
        if allowed is None:
            return f"has no attribute `{name}`"
        if isinstance(allowed, range):
            allowed = int if isinstance(value, int) and value in allowed else ()
        if not (value in allowed if isinstance(allowed, tuple) else isinstance(value, allowed)):
            return f"`{name}` cannot be {value!r}"
    for name in described:
        if name not in op.attrs and not name.endswith("?"):
            return f"needs the attribute `{name}`"
    return None
