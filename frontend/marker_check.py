"""Warns where a kernel writes through a pointer that it has marked `In`.

The compiler relies on markers for nothing else.
"""

from __future__ import annotations

from ..ir.analysis.structure import Structure
from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Label
from ..ir.nodes import Function, Value
from ..ir.opcodes import READS, WRITES
from . import syntax
from .kernel_macros import MARKERS


def marker_warnings(header: syntax.Header, function: Function) -> list[Diagnostic]:
    """The kernel's marker warnings, at most one for each parameter."""
    read_only = {
        param: written.marker
        for param, written in zip(function.params, header.parameters, strict=False)
        if isinstance(written, syntax.MarkedPointer) and MARKERS[written.marker.name] == "In"
    }
    if not read_only:
        return []
    structure = Structure(function)
    read = {root for op in structure.having(*READS) for root in structure.roots(op.operands[0])}
    found: dict[Value, Diagnostic] = {}
    for op in structure.having(*WRITES):
        roots = structure.roots(op.operands[0])
        for param in (root for root in roots if root in read_only and root not in found):
            marker = read_only[param]
            found[param] = Diagnostic(
                Code.INPUT_WRITTEN,
                f"`{param.name}` is marked `{marker.name}`, but {'may be' if len(roots) > 1 else 'is'} written",
                op.span,
                "written here",
                (Label(marker.span, "marked as only read"),),
                ("teenygrad goes by the markers when it chooses what to fuse",),
                f"mark it `{marker.name.replace('In', 'InOut' if param in read else 'Out')}`",
                "warning",
                function.name,
            )
    return list(found.values())
