"""Builds the page. It gets its contents as JSON, and shows all of them as text."""

from __future__ import annotations

import argparse
import difflib
import html
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...driver import Compiled
from ...ir.codes import Code
from ...ir.diagnostics import Diagnostic, Source
from ...ir.errors import error
from ...ir.expr import show
from ...ir.processors import PROCESSORS
from ..building import Built, Settings, build, plain_requests
from ..console import Console
from ..describe import host_lines, resources
from ..output import write_file
from ..selection import select
from . import listings
from .listings import Line, Place

_GPU_PHASES = {
    "ttir": listings.mlir_lines,
    "ttgir": listings.mlir_lines,
    "ptx": listings.ptx_lines,
    "sass": listings.sass_lines,
}
_CPU_PHASES = {"llir": listings.llvm_lines, "asm": listings.assembly_lines}
_VALUE = re.compile(r"%[\w.]+")
_NOWHERE = -1


def run(args: argparse.Namespace, console: Console) -> None:
    files, defines = select([args.file], args.kernels, args.defines, console)
    if console.errors:
        return
    kernels = [(file, name) for file in files for name in file.kernels]
    if len(kernels) > 1:
        names = ", ".join(f"`{name}`" for _, name in kernels)
        raise error(
            Code.UNKNOWN_KERNEL, "a report is about one kernel", help=f"choose with `-k` from {names}"
        )
    [(file, name)] = kernels
    if any(os.path.realpath(source.path) == os.path.realpath(args.output) for source in file.module.sources):
        raise error(Code.UNWRITABLE, f"the report would overwrite its source, `{args.output}`")
    requests = plain_requests(file, file.module.signature(name), defines, args)
    results = list(
        build(requests, Settings.from_arguments(args)._replace(traced=True, with_sass=True), console)
    )
    if None in results:
        return
    sources = _Sources(file.module.sources)
    data = {
        "kernel": name,
        "file": file.path.name,
        "source": sources.rows,
        "variants": [variant for built in filter(None, results) for variant in _variants(built, sources)],
    }
    write_file(args.output, _page(name, data))
    console.say(f"wrote {args.output}")


def _page(title: str, data: dict[str, Any]) -> str:
    def asset(suffix: str) -> str:
        return Path(__file__).with_suffix(f".{suffix}").read_text(encoding="utf-8")

    # With no `<` in it, nothing can close the script element that holds the JSON.
    parts = {
        "title": html.escape(title),
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        "style": asset("css"),
        "script": asset("js"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], asset("html"))


class _Sources:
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

    def listing(self, lines: Sequence[Line]) -> list[tuple[str, int]]:
        return [(line.text, self.row(line.place)) for line in lines]

    def note(self, diagnostic: Diagnostic) -> dict[str, Any]:
        span = diagnostic.span
        kind = "declined" if ": declined: " in diagnostic.message else diagnostic.level
        owner, _, text = diagnostic.message.partition(": ")
        if not owner.isidentifier():
            owner, text = "", diagnostic.message
        row = self.row(span and (span.source.name, span.line))
        return {"kind": kind, "pass": owner, "text": text.removeprefix("declined: "), "row": row}


def _variants(built: Built, sources: _Sources) -> Iterator[dict[str, Any]]:
    for target, ladder in built.ladders.items():
        for number, compiled in enumerate(ladder, 1):
            plan, binaries, _ = compiled.variant
            phases = {"ir": [list(listings.ir_lines(step.ir)) for step in plan.steps]}
            for phase, read in (_CPU_PHASES if target in PROCESSORS else _GPU_PHASES).items():
                phases[phase] = [list(read(trace.text)) for trace in compiled.trace if trace.phase == phase]
            yield {
                "instance": str(built.request),
                "title": f"{target}, variant {number} of {len(ladder)}",
                # Native code has no line table, so only its IR can be shared out among the source's lines.
                "weighed": "IR" if target in PROCESSORS else "SASS",
                "guard": [show(fact, 2) for fact in plan.guard],
                "host": list(host_lines(plan)),
                "steps": [
                    {"name": binary.symbol, "resources": list(resources(step, binary).items())}
                    for step, binary in zip(plan.steps, binaries, strict=True)
                ],
                "phases": [
                    (
                        phase.upper(),
                        sources.listing([line for step in steps for line in (Line(""), *step)][1:]),
                    )
                    for phase, steps in phases.items()
                ],
                "passes": list(_passes(compiled, sources)),
                "notes": [
                    sources.note(each) for each in (*built.warnings, *compiled.warnings, *compiled.remarks)
                ],
            }


def _passes(compiled: Compiled, sources: _Sources) -> Iterator[dict[str, Any]]:
    before: list[Line] = []
    for phase, step, text, _ in compiled.trace:
        if step is None:
            after = list(listings.ir_lines(text))
            changes = list(_diff(before or after, after)) if after != before else []
            yield {
                "name": phase,
                "diff": [(line.text, sources.row(line.place), sign) for line, sign in changes],
            }
            before = after


def _diff(before: list[Line], after: list[Line]) -> Iterator[tuple[Line, str]]:
    """One new op renumbers every value after it, so lines are matched without their values' names."""
    old, new = (
        [(_VALUE.sub("%", line.text.strip()), line.place) for line in lines] for lines in (before, after)
    )
    if old == new:  # The pass changed only operands.
        old, new = ([(line.text, line.place) for line in lines] for lines in (before, after))
    for change, old_start, old_end, start, end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if change != "equal":
            yield from ((line, "-") for line in before[old_start:old_end])
        yield from ((line, "" if change == "equal" else "+") for line in after[start:end])
