"""Random numbers."""

from __future__ import annotations

import math

from ...ir.builder import Builder
from ...ir.codes import Code
from ...ir.dtypes import DType
from ...ir.nodes import Value
from ...ir.opcodes import Opcode
from ...ir.types import Type
from .table import Call, declare

# Philox 4x32, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_MAX_ROUNDS = 64
_BELOW_ONE_OVER_2_31 = 4.6566127342e-10
_INPUTS = "(seed: u32 | u64, offsets: Tensor<i32> | Tensor<i64>, rounds: const i32)"


def _halves(b: Builder, value: Value) -> list[Value]:
    """The low 32 bits, and the high ones if it has any."""
    high = b.apply(Opcode.SHR, value, 32) if value.dtype.bits == 64 else b.const(0)
    return [b.cast(value, DType.U32), b.cast(high, DType.U32)]


@declare(
    f"randint4x{_INPUTS} -> (Tensor<i32>, Tensor<i32>, Tensor<i32>, Tensor<i32>)",
    "Four streams of Philox bits, the same as Triton's for each seed and offset. 10 rounds is usual.",
)
def randint4x(c: Call, seed: Value, offsets: Value, rounds: int) -> tuple[Value, ...]:
    if not 0 <= rounds <= _MAX_ROUNDS:
        raise c.error(Code.BAD_VALUE, "rounds", f"`rounds` must be from 0 to {_MAX_ROUNDS}, not {rounds}")
    b = c.b
    zero = b.const(0, Type(DType.U32))
    words, keys = [*_halves(b, offsets), zero, zero], _halves(b, seed)
    for _ in range(rounds):
        mixed = []
        for source, multiplier, partner, key in zip(
            words[2::-2], _MULTIPLIERS[::-1], words[1::2], keys, strict=True
        ):
            high = b.apply(Opcode.MULHI, source, multiplier)
            mixed += [b.apply(Opcode.XOR, b.apply(Opcode.XOR, high, partner), key), b.mul(source, multiplier)]
        words, keys = mixed, list(map(b.add, keys, _KEY_STEPS))
    return tuple(b.broadcast(b.cast(word, DType.I32), offsets.shape) for word in words)


@declare(f"randint{_INPUTS} -> Tensor<i32>", "The first stream of `randint4x`.")
def randint(c: Call, seed: Value, offsets: Value, rounds: int) -> Value:
    return randint4x(c, seed, offsets, rounds)[0]


def _uniform(b: Builder, bits: Value) -> Value:
    folded = b.apply(Opcode.XOR, bits, b.apply(Opcode.SHR, bits, 31))
    return b.mul(b.cast(folded, DType.F32), _BELOW_ONE_OVER_2_31)


@declare(f"rand{_INPUTS} -> Tensor<f32>", "Uniform numbers from 0 up to 1, which is left out.")
def rand(c: Call, seed: Value, offsets: Value, rounds: int) -> Value:
    return _uniform(c.b, randint(c, seed, offsets, rounds))


@declare(f"randn{_INPUTS} -> Tensor<f32>", "Standard normal numbers, by the Box-Muller transform.")
def randn(c: Call, seed: Value, offsets: Value, rounds: int) -> Value:
    b = c.b
    first, second = (_uniform(b, bits) for bits in randint4x(c, seed, offsets, rounds)[:2])
    radius = b.apply(Opcode.SQRT, b.mul(-2.0, b.apply(Opcode.LOG, b.apply(Opcode.MAX, first, 1e-7))))
    return b.mul(radius, b.apply(Opcode.COS, b.mul(math.tau, second)))
