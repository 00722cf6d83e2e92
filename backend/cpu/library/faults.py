"""The message that a C caller gets for each op that can fault. The messages are fixed text, made at compile time."""

from __future__ import annotations

import struct
from collections.abc import Mapping

from ....ir.analysis.structure import Structure
from ....ir.diagnostics import Source
from ....ir.nodes import Op
from ....ir.opcodes import ACCESSES, ATOMICS, Opcode
from .writing import encoded

_ROW = struct.Struct("<qq")
_CAUSES = {
    Opcode.GATHER: "a gather's index is outside its axis",
    Opcode.HINT: "false hint",
    Opcode.ASSUME: "false assumption",
    Opcode.WHILE: "this loop never ends",
}


def fault_table(kernel: str, step: Structure, sources: Mapping[str, Source]) -> bytes:
    """A table of rows (site, offset of its message), then the messages.

    The last row has the site -1, and matches any.
    """
    said = {
        site: f"{cause}, in `{kernel}`{_excerpt(op, sources)}"
        for site, op in enumerate(step.ops)
        if (cause := _cause(step, op))
    }
    said[-1] = f"a fault in `{kernel}`"
    starts, texts = {}, b""
    for text in dict.fromkeys(said.values()):
        starts[text] = _ROW.size * len(said) + len(texts)
        texts += encoded(text)
    return b"".join(_ROW.pack(site, starts[text]) for site, text in said.items()) + texts


def _cause(step: Structure, op: Op) -> str:
    if op.code in ACCESSES and not op.attrs.get("inside"):
        buffers = " or ".join(f"`{root.name}`" for root in step.roots(op.operands[0]))
        is_cast = any(root.dtype.bytes < op.operands[0].dtype.bytes for root in step.roots(op.operands[0]))
        return f"out-of-bounds {'or misaligned ' * is_cast}{'atomic' if op.code in ATOMICS else op.code} of {buffers}"
    if op.code is Opcode.ITEM:
        return f"an index is out of range for `{op.operands[0].name}`"
    if op.code is Opcode.ASSERT:
        return f"assertion failed: {op.attrs['message']}"
    if op.code in _CAUSES:
        return _CAUSES[op.code]
    return "integer division by zero, or one that overflows" if op.can_fault and not op.regions else ""


def _excerpt(op: Op, sources: Mapping[str, Source]) -> str:
    if op.span is None:
        return ""
    line = sources.get(op.span.source.name, op.span.source).line(op.span.line).strip()
    return f"\n  --> {op.span}" + f"\n   | {line}" * bool(line)
