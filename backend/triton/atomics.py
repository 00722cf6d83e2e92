"""TTIR for atomics."""

from __future__ import annotations

from typing import Any

from ...ir.dtypes import DType
from ...ir.nodes import Op
from ...ir.opcodes import Combine, Opcode
from .arithmetic import Arithmetic, Tile
from .bindings import ir

_ORDERS = {"relaxed": "RELAXED", "acquire": "ACQUIRE", "release": "RELEASE", "acq_rel": "ACQUIRE_RELEASE"}
_SCOPES = {"cta": "CTA", "gpu": "GPU", "sys": "SYSTEM"}


def _ordering(op: Op) -> tuple[Any, Any]:
    order, scope = _ORDERS[op.attrs.get("sem", "acq_rel")], _SCOPES[op.attrs.get("scope", "gpu")]
    return getattr(ir.MEM_SEMANTIC, order), getattr(ir.MEM_SYNC_SCOPE, scope)


def _as_bits(math: Arithmetic, *tiles: Tile) -> list[Tile]:
    return [math.bitcast(tile, DType.integer(tile.type.dtype.bits, signed=True)) for tile in tiles]


def compare_and_swap(math: Arithmetic, op: Op, *operands: Tile) -> Tile:
    pointers, expected, values = _as_bits(math, *operands)
    old = math.builder.create_atomic_cas(pointers.handle, expected.handle, values.handle, *_ordering(op))
    return math.bitcast(Tile(old, values.type), op.result.dtype)


def read_modify_write(math: Arithmetic, op: Op, pointers: Tile, values: Tile, mask: Tile) -> Tile:
    dtype, kind = op.result.dtype, Combine(op.attrs["kind"])
    if not dtype.is_float:
        unsigned = kind in (Combine.MAX, Combine.MIN) and not dtype.is_signed
        old = _emit(math, op, "U" * unsigned + kind.name, pointers, values, mask)
    elif kind is Combine.ADD:
        old = _emit(math, op, "FADD", pointers, values, mask)
    elif kind is Combine.XCHG:
        pointers, values = _as_bits(math, pointers, values)
        old = math.bitcast(_emit(math, op, "XCHG", pointers, values, mask), dtype)
    else:
        old = _float_extremum(math, op, kind, pointers, values, mask)
    return math.select(mask, old, math.constant(0, dtype, op.result.shape))


def _emit(math: Arithmetic, op: Op, name: str, pointers: Tile, values: Tile, mask: Tile) -> Tile:
    kind = getattr(ir.ATOMIC_OP, name)
    return Tile(
        math.builder.create_atomic_rmw(kind, pointers.handle, values.handle, mask.handle, *_ordering(op)),
        values.type,
    )


def _float_extremum(
    math: Arithmetic, op: Op, kind: Combine, pointers: Tile, values: Tile, mask: Tile
) -> Tile:
    """A float atomic min or max, as integer atomics.

    Positive floats sort as signed integers, and negative ones in reverse as unsigned.
    """
    is_nan = math.apply(Opcode.NE, values, values)
    pointers, bits = _as_bits(math, pointers, values)
    by_sign, reversed_ = ("MAX", "UMIN") if kind is Combine.MAX else ("MIN", "UMAX")
    winning_nan = math.constant(
        bits.type.dtype.max if kind is Combine.MAX else -1, bits.type.dtype, bits.type.shape
    )
    bits = math.select(is_nan, winning_nan, bits)
    negative = math.apply(Opcode.LT, bits, 0)
    lanes = [math.apply(Opcode.AND, mask, x) for x in (negative, math.apply(Opcode.NOT, negative))]
    olds = [
        _emit(math, op, name, pointers, bits, x) for name, x in zip((reversed_, by_sign), lanes, strict=True)
    ]
    old = math.bitcast(math.select(negative, *olds), values.type.dtype)
    # A NaN of the other sign in memory loses those comparisons, so it is put back.
    _emit(
        math, op, "XCHG", pointers, winning_nan, math.apply(Opcode.AND, mask, math.apply(Opcode.NE, old, old))
    )
    return old
