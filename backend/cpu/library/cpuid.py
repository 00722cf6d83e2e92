"""Generates the library's CPUID test of which x86-64 level (v3 or v4) the processor has."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from llvmlite import ir

from ..llvm import I8, I64
from ..words import Word
from .writing import Writer


class _Needs(NamedTuple):
    """Bits that must be set, as the x86-64 psABI defines the level."""

    leaf_1_ecx: int
    leaf_7_ebx: int
    extended_ecx: int
    saved_registers: int
    """The bits of XCR0 that show which vector registers the operating system saves on a thread switch."""


def _bits(*places: int) -> int:
    return sum(1 << place for place in places)


_OSXSAVE = 27
_V3 = _Needs(
    # SSE3 to SSE4.2, FMA, CX16, MOVBE, POPCNT, AVX, F16C
    _bits(0, 9, 12, 13, 19, 20, 22, 23, _OSXSAVE, 28, 29),
    _bits(3, 5, 8),  # BMI1, AVX2, BMI2
    _bits(0, 5),  # LAHF, LZCNT
    _bits(1, 2),
)
_LEVELS = {
    "x86-64-v3": _V3,
    "x86-64-v4": _V3._replace(
        leaf_7_ebx=_V3.leaf_7_ebx | _bits(16, 17, 28, 30, 31),  # AVX-512 F, DQ, CD, BW, VL
        saved_registers=_V3.saved_registers | _bits(5, 6, 7),
    ),
}
# These are bytes, since llvmlite has an assembler only for the machine that it runs on.
# push rbx; mov eax, edi; xor ecx, ecx; cpuid; mov [rsi], rax; mov [rsi+8], rbx; mov [rsi+16], rcx; pop rbx; ret
_CPUID = bytes.fromhex("53 89f8 31c9 0fa2 488906 48895e08 48894e10 5b c3")
_EAX, _EBX, _ECX = range(3)
# xor ecx, ecx; xgetbv; ret
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")


class _FromBytes(ir.Function):  # type: ignore[misc]
    """A function whose body is given as machine code. It is weak, so that LLVM assumes nothing about it."""

    def __init__(self, module: ir.Module, name: str, code: bytes) -> None:
        super().__init__(module, ir.FunctionType(I64, [], var_arg=True), name)
        self.linkage, self._code = "weak hidden", ir.ArrayType(I8, len(code))(bytearray(code))
        ir.IRBuilder(self.append_basic_block()).ret(I64(0))

    def descr_prototype(self, parts: list[str]) -> None:
        super().descr_prototype(parts)
        parts.append(f"prologue {self._code}\n")


def levels_present(code: Writer) -> dict[str, Word]:
    """For each level, whether the processor has it."""
    cpuid, xgetbv = (
        code.elsewhere(_FromBytes(code.module, name, instructions).name)
        for name, instructions in (("teenyc.cpuid", _CPUID), ("teenyc.xgetbv", _XGETBV))
    )

    def ask(leaf: int, register: int) -> Word:
        code.run(cpuid, leaf, answer := code.on_stack(3))
        return answer[register]

    def has(found: Word, wanted: int) -> Word:
        return (found & wanted).equals(wanted)

    basic, saved = ask(1, _ECX), code.variable(0)
    with code.when(has(basic, _bits(_OSXSAVE))):
        saved.set(code.run(xgetbv))
    answers = basic, code.choose(ask(0, _EAX) >= 7, ask(7, _EBX), 0), ask(0x80000001, _ECX), saved
    return {
        name: functools.reduce(operator.and_, map(has, answers, needs)) for name, needs in _LEVELS.items()
    }
