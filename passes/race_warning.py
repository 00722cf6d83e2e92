"""Warns where one program may overwrite what another reads.

The rule: a kernel loads from and stores to one argument, the program id chooses where it stores, and the
load does not follow that choice. Then other programs, which store elsewhere, load the same elements.
"""

from __future__ import annotations

from ..ir.analysis.dependence import Access, describe
from ..ir.analysis.indices import Indices
from ..ir.analysis.polynomial import Atom, ProgramId, Unknown
from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Label
from ..ir.nodes import Function, Op, Value
from ..ir.opcodes import Opcode
from .aliasing import programs_communicate
from .context import Context, Stage
from .count_loops import count_loops
from .facts import Facts


def race_warnings(function: Function) -> list[Diagnostic]:
    stage = Stage(function, Context(Facts(lambda kind, condition: True)))
    stage = count_loops(stage) or stage
    indices = stage.indices
    if programs_communicate(stage) or not indices.having(Opcode.PROGRAM_ID):
        return []
    loads, stores = (
        [access for op in indices.having(*codes) if (access := describe(indices, op)).offset is not None]
        for codes in ((Opcode.LOAD, Opcode.DESCRIPTOR_LOAD), (Opcode.STORE, Opcode.DESCRIPTOR_STORE))
    )
    warnings: dict[Value, Diagnostic] = {}
    for store in stores:
        for load in loads:
            if load.roots == store.roots and (reason := _hazard(indices, load, store)):
                warnings.setdefault(store.roots[0], _warning(load, store, reason))
    return list(warnings.values())


def _ids_behind(indices: Indices, values: list[Value]) -> set[int]:
    return {
        op.attrs["axis"] for value in indices.upstream(values) if (op := value.made_by(Opcode.PROGRAM_ID))
    }


def _choosers(indices: Indices, access: Access) -> set[Atom]:
    """The parts of the address that differ from program to program."""
    atoms = access.offset.atoms if access.offset else set()
    return {
        a
        for a in atoms
        if isinstance(a, ProgramId) or (isinstance(a, Unknown) and _ids_behind(indices, [a.value]))
    }


def _is_conditional_on_program(indices: Indices, op: Op) -> bool:
    """Such an access may be one program's alone."""
    conditions = [outer.operands[0] for outer in indices.ancestors(op) if outer.code is Opcode.IF]
    conditions += op.operands[2:] if op.code is Opcode.STORE else []
    tests = [test for value in indices.upstream(conditions) if (test := value.made_by(Opcode.EQ, Opcode.NE))]
    return any(_ids_behind(indices, test.operands) for test in tests)


def _hazard(indices: Indices, load: Access, store: Access) -> str:
    assert load.offset is not None
    stored_by, loaded_by = _choosers(indices, store), _choosers(indices, load)
    if _is_conditional_on_program(indices, store.op):
        return ""
    if not stored_by:
        return "every program loads and stores the same elements" if load.offset == store.offset else ""
    sweeps = any(
        isinstance(atom, Unknown) and atom.value in indices.owner for atom in load.offset.atoms - loaded_by
    )
    if sweeps and loaded_by < stored_by:
        return "each program loads across the parts that other programs store"
    return ""


def _warning(load: Access, store: Access, reason: str) -> Diagnostic:
    return Diagnostic(
        Code.PROGRAMS_RACE,
        f"programs may overwrite elements of `{store.roots[0].name}` that other programs read",
        store.op.span,
        "stored here",
        (Label(load.op.span, "loaded here"),) if load.op.span else (),
        (reason, "programs have no order among themselves, so the result can change from run to run"),
        "store to another buffer, or use an atomic",
        "warning",
    )
