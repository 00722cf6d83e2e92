"""Gathers all that the page shows, as plain data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ...driver import Compiled
from ...ir.analysis.structure import Structure
from ...ir.diagnostics import Diagnostic, Source
from ...ir.expr import parts_of, show
from ...ir.native import IN_ORDER
from ...ir.opcodes import WRITES
from ...ir.pass_names import NEEDED_PASSES
from ...ir.plans import Binary, Plan, Step
from ...ir.processors import PROCESSORS
from ...ir.targets import CARDS, CPU_CORES
from ...ir.text import parse_functions
from ..building import Built
from ..describe import host_lines
from . import listings
from .changes import Change, changes
from .launch_form import LaunchForm, encoded
from .listings import Line, Place
from .occupancy import occupancy
from .reasons import REASONS, reason_for
from .weights import weights

_GPU_PHASES = {
    "ttir": listings.mlir_lines,
    "ttgir": listings.mlir_lines,
    "ptx": listings.ptx_lines,
    "sass": listings.sass_lines,
}
_CPU_PHASES = {"llir": listings.llvm_lines, "asm": listings.assembly_lines}
_FORMULAS = "it computes\n"
_NOWHERE = -1


class Sources:
    """The files one after another. The page names a source line by its row here."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.rows: list[tuple[int, str]] = []
        self._row_of: dict[Place, int] = {}
        for source in sources:
            self.rows += [(0, source.name)] * (len(sources) > 1)
            for number, text in enumerate(source.text.removesuffix("\n").split("\n"), 1):
                self._row_of[source.name, number] = len(self.rows)
                self.rows.append((number, text))

    def row(self, place: Place | None) -> int:
        return self._row_of.get(place, _NOWHERE) if place else _NOWHERE

    def listing(self, phase: str, lines: Sequence[Line]) -> list[tuple[str, int, int]]:
        pairs = zip(lines, weights(phase, lines), strict=True)
        return [(line.text, self.row(line.place), weight) for line, weight in pairs]

    def note(self, diagnostic: Diagnostic) -> dict[str, Any]:
        span = diagnostic.span
        kind: str = "declined" if ": declined: " in diagnostic.message else diagnostic.level
        owner, _, text = diagnostic.message.partition(": ")
        if not owner.isidentifier():
            owner, text = "", diagnostic.message
        if text.startswith(_FORMULAS):
            kind, text = "formulas", text.removeprefix(_FORMULAS)
        row = self.row(span and (span.source.name, span.line))
        return {"kind": kind, "pass": owner, "text": text.removeprefix("declined: "), "row": row}


def ladders(built: Built, sources: Sources) -> Iterator[dict[str, Any]]:
    """The page's data on an instance's ladder, for each of its targets."""
    request = built.request
    derived = request.file.module.signature(request.kernel).derivation
    function = request.file.module.instantiate(
        derived.forward if derived else request.kernel, request.bindings
    )
    for target, ladder in built.ladders.items():
        arch = None if target in PROCESSORS else int(target.removeprefix("sm_"))
        plans = [compiled.variant.plan for compiled in ladder]
        form = LaunchForm(built, function, plans, CARDS[arch].sms if arch else CPU_CORES)
        variants = [
            _variant(compiled, arch, sources, form)
            | {
                "rivals": form.rivals(place),
                "notes": [
                    sources.note(each) for each in (*built.warnings, *compiled.warnings, *compiled.remarks)
                ],
            }
            for place, compiled in enumerate(ladder)
        ]
        yield {
            "settings": str(request).removeprefix(request.kernel)[1:-1],
            "target": target,
            "isGpu": arch is not None,
            "kernelRow": sources.row(function.span and (function.span.source.name, function.span.line)),
            "form": form.data(),
            "variants": variants,
        }


def _variant(compiled: Compiled, arch: int | None, sources: Sources, form: LaunchForm) -> dict[str, Any]:
    plan, binaries, _ = compiled.variant
    phases = {"IR": [list(listings.ir_lines(step.ir)) for step in plan.steps]}
    for phase, read in (_GPU_PHASES if arch else _CPU_PHASES).items():
        phases[phase.upper()] = [list(read(trace.text)) for trace in compiled.trace if trace.phase == phase]
    return {
        "guard": [form.fact(part) for fact in plan.guard for part in parts_of(fact)],
        "host": [line for line in host_lines(plan) if not line.startswith("grid")],
        "scratch": [(name, dtype, encoded(elements)) for name, dtype, elements in plan.scratch],
        "steps": [
            _shape(step._replace(num_warps=binary.threads // 32) if arch else step)
            | {"writes": _written(plan, step), "resources": _resources(binary, arch)}
            for step, binary in zip(plan.steps, binaries, strict=True)
        ],
        "phases": [
            (phase, [sources.listing(phase, lines) for lines in steps]) for phase, steps in phases.items()
        ],
        "passes": [
            _pass(change, sources, form) | {"hasFired": change.name in plan.passes}
            for change in changes(compiled)
        ],
    }


def _shape(step: Step) -> dict[str, Any]:
    return {
        "grid": [*map(encoded, step.grid)],
        "gridText": ", ".join(map(show, step.grid)),
        "warps": step.num_warps,
        "stages": step.num_stages,
    }


def _written(plan: Plan, step: Step) -> list[str]:
    (function,) = parse_functions(step.ir, Source("", ""))
    structure, bases = Structure(function), {each.name: each.base for each in plan.descriptors}
    names = (root.name for op in structure.having(*WRITES) for root in structure.roots(op.operands[0]))
    return [*dict.fromkeys(bases.get(name, name) for name in names if name in step.arguments)]


def _resources(binary: Binary, arch: int | None) -> dict[str, Any]:
    if arch is None:
        return {"workspace": binary.scratch_bytes, "isInOrder": binary.threads == IN_ORDER}
    sizes = {"registers": binary.registers, "spilled": binary.spilled_bytes, "shared": binary.shared_bytes}
    return sizes | occupancy(binary, arch)._asdict()


def _pass(change: Change, sources: Sources, form: LaunchForm) -> dict[str, Any]:
    before, after = ([*map(_shape, steps)] for steps in (change.before, change.after))
    return {
        "name": change.name,
        "why": reason_for(change.name),
        "isNeeded": change.name in NEEDED_PASSES and change.name not in REASONS,
        "facts": [form.fact(part) for fact in change.facts for part in parts_of(fact)],
        "steps": len(after),
        "shapes": None if before == after else {"before": before, "after": after},
        "diffs": [
            (place, [(line.text, sources.row(line.place), sign if before else "") for line, sign in diff])
            for place, diff in change.diffs()
        ],
    }
