"""The ops that are sound IR, but that no GPU can compile."""

from __future__ import annotations

import re

from .codes import Code
from .diagnostics import Diagnostic
from .nodes import Function, Op
from .opcodes import CPU_ONLY, Combine, Opcode

_FOREIGN_CONSTRAINT = re.compile(r"=?&?[^bchrlNfdniXmp\d]")
"""One letter that is no class of PTX register, none of LLVM's general ones, and not the number of an output."""
_REFERENCE = re.compile(r"\$\$|\$\{?(\d+)")


def gpu_refusals(function: Function) -> list[Diagnostic]:
    """An error for each such op."""
    return [
        Diagnostic(Code.UNSUPPORTED_ON_TARGET, refusal[0], op.span, help=refusal[1])
        for op in function.walk()
        if op.code in _CHECKS and (refusal := _CHECKS[op.code](op))
    ]


def _atomic(op: Op) -> tuple[str, str] | None:
    dtype, kind = op.result.dtype, op.attrs.get("kind", "cas")
    has_16_bits = kind == "cas" or (dtype.is_half and kind == Combine.ADD)
    if dtype.bits >= (16 if has_16_bits else 32):
        return None
    return f"the GPU has no `atomic_{kind}` for {dtype}", "use a 32-bit or 64-bit type"


def _inline_asm(op: Op) -> tuple[str, str] | None:
    """LLVM aborts on these. The instructions themselves are left to ptxas."""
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
