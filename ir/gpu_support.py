"""Finds ops that are valid IR but cannot be compiled for a GPU."""

from __future__ import annotations

import re

from .analysis.structure import Structure
from .codes import Code
from .diagnostics import Diagnostic
from .nodes import Function, Op
from .opcodes import CPU_ONLY, Combine, Opcode

_FOREIGN_CONSTRAINT = re.compile(r"=?&?[^bchrlNfdniXmp\d]")
"""Matches a one-letter constraint that is not a PTX register class, a generic LLVM constraint or an output's number."""
_MIXED = "on the GPU, a masked 16-bit atomic must keep to one buffer", "write one for each buffer"
_REFERENCE = re.compile(r"\$\$|\$\{?(\d+)")


def gpu_refusals(function: Function) -> list[Diagnostic]:
    """An error for each such op."""
    refusals = [(op, _CHECKS[op.code](op)) for op in function.walk() if op.code in _CHECKS]
    if masked := [
        op for op in function.walk() if needs_swaps(op) and op.result.shape and not op.operands[2].constant
    ]:
        anchor = Structure(function).anchor
        refusals += [(op, _MIXED) for op in masked if anchor(op.operands[0]) is None]
    return [
        Diagnostic(Code.UNSUPPORTED_ON_TARGET, said[0], op.span, help=said[1])
        for op, said in refusals
        if said
    ]


def needs_swaps(op: Op) -> bool:
    """Whether it is an atomic that the GPU has only as a loop of compare-and-swaps."""
    is_narrow = op.code is Opcode.ATOMIC and op.result.dtype.bits == 16
    return is_narrow and not (op.result.dtype.is_float and op.attrs["kind"] == Combine.ADD)


def _atomic(op: Op) -> tuple[str, str] | None:
    if (dtype := op.result.dtype).bits >= 16:
        return None
    return (
        f"the GPU has no `atomic_{op.attrs.get('kind', 'cas')}` for {dtype}",
        "use a type of 16 bits or more",
    )


def _inline_asm(op: Op) -> tuple[str, str] | None:
    """The error and help for constraints on which LLVM would abort. ptxas checks the instructions themselves."""
    entries = [
        entry for entry in map(str.strip, op.attrs["constraints"].split(",")) if not entry.startswith("~")
    ]
    for entry in entries:
        if _FOREIGN_CONSTRAINT.fullmatch(entry):
            return (
                f"the GPU has no constraint `{entry}`",
                "use `h`, `r` or `l` for 16, 32 or 64 bits, `f` or `d` for floats",
            )
        if entry in ("n", "i") and all(value.constant is None for value in op.operands):
            return f"the constraint `{entry}` needs a constant operand", "pass the value in a register"
    if entries != sorted(entries, key=lambda entry: not entry.startswith("=")):
        return "an output's constraint follows an input's", "list the outputs first"
    for number in filter(None, _REFERENCE.findall(op.attrs["asm"])):
        if len(number) > 9 or int(number) >= len(entries):
            return f"the assembly names `${number}`, which has no constraint", "they count from `$0`"
    return None


def _cpu_only(op: Op) -> tuple[str, str]:
    return f"the GPU has no `{op.code}`", "this IR was scheduled for a CPU"


_CHECKS = {
    Opcode.ATOMIC: _atomic,
    Opcode.ATOMIC_CAS: _atomic,
    Opcode.INLINE_ASM: _inline_asm,
    **dict.fromkeys(CPU_ONLY, _cpu_only),
}
