"""From a step's IR to an object file."""

from __future__ import annotations

from ...ir.analysis.dataflow import observers
from ...ir.analysis.structure import Structure
from ...ir.codes import Code
from ...ir.errors import error
from ...ir.native import ANY_THREADS, IN_ORDER
from ...ir.nodes import Function, Value
from ...ir.opcodes import Combine, Opcode
from ...ir.plans import Binary
from ...ir.processors import Processor
from .frame import Frame
from .line_table import LineTable
from .lowering import lower
from .machine_code import Listener, object_file


def compile_function(
    function: Function,
    processor: Processor,
    listener: Listener | None = None,
    symbol: str = "teenyc_step",
    *,
    with_lines: bool = False,
) -> Binary:
    """Compiles one step. `with_lines` adds debug sections for the report, and the loader cannot load such a file."""
    frame = Frame(function, processor, symbol)
    for op in frame.structure.having(Opcode.INLINE_ASM):
        message = "inline assembly cannot run on the CPU"
        raise error(Code.UNSUPPORTED_ON_TARGET, message, op.span, help="run this kernel on a GPU")
    lower(frame, LineTable(frame.b, function.span) if with_lines and function.span else None)
    return Binary(
        object_file(frame.b.module, processor, listener),
        symbol,
        threads=IN_ORDER if _order_shows(frame.structure) else ANY_THREADS,
        shared_bytes=0,
        scratch_bytes=frame.workspace.size + frame.workspace.MARGIN,
        tensor_maps=(),
        registers=0,
        spilled_bytes=0,
    )


def _order_shows(structure: Structure) -> bool:
    """Whether the order of programs could change a result by more than a float's rounding."""
    if observers(structure.function) or structure.having(Opcode.PRINT, Opcode.ATOMIC_CAS):
        return True
    kinds: dict[Value, tuple[str, str]] = {}
    return any(
        (kind := (op.attrs["kind"], op.result.dtype))[0] == Combine.XCHG
        or kinds.setdefault(root, kind) != kind
        for op in structure.having(Opcode.ATOMIC)
        for root in structure.roots(op.operands[0])
    )
