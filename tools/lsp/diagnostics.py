"""The errors and warnings of the open files, and the quick fixes for them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from lsprotocol import types

from ...ir.diagnostics import Diagnostic, Label, Span
from ...ir.errors import CompileError
from ..causes import identity
from .program import Program, file_key
from .workspace import Document, Workspace

_SEVERITIES = {"error": types.DiagnosticSeverity.Error, "warning": types.DiagnosticSeverity.Warning}
_FILE_START = types.Range(types.Position(0, 0), types.Position(0, 0))


def check_everything(workspace: Workspace) -> Iterator[types.PublishDiagnosticsParams | None]:
    """The diagnostics of each open file, the one just edited first, and then those of module files that are not open.

    It gives None after each kernel, so that the caller can answer a request or drop the check in between.
    """
    elsewhere: dict[str, list[Diagnostic]] = {}
    for key, document in reversed(list(workspace.documents.items())):
        found: list[Diagnostic] = []
        for program, batch in _batches(workspace, document):
            for each in batch:
                home = file_key(each.span.source.path) if each.span else key
                if home == key:
                    found.append(each)
                elif home not in workspace.documents:
                    elsewhere.setdefault(home, []).append(each)
                found += _echo(program, each, key) if home != key and program else []
            yield None
        yield types.PublishDiagnosticsParams(document.uri, _for_editor(workspace, found), document.version)
    for path, found in elsewhere.items():
        yield types.PublishDiagnosticsParams(workspace.uri(path), _for_editor(workspace, found))


def _batches(workspace: Workspace, document: Document) -> Iterator[tuple[Program | None, list[Diagnostic]]]:
    try:
        workspace.load(document.path)
    except CompileError as failure:
        yield None, list(failure.diagnostics)
    programs = [symbols.program for symbols in workspace.programs_with(document.path)]
    for program in programs:
        file = program.files[file_key(document.path)]
        helpers = program.diagnostics_of_unused_helpers(file) if program is programs[0] else ()
        yield from ((program, batch) for batch in chain(program.diagnostics(), helpers))


def _echo(program: Program, diagnostic: Diagnostic, key: str) -> list[Diagnostic]:
    """An error in a module file is also shown in the kernel's file, at the call that leads to it."""
    span = diagnostic.span
    if not span or diagnostic.level != "error" or file_key(program.module.source.path) != key:
        return []
    calls = [label.span for label in diagnostic.secondary if label.span.source is program.module.source]
    kernels = [program.kernels[name].item.name_token.span for name in program.kernels_using(span)]
    message, origin = f"in `{span.source.name}`: {diagnostic.message}", Label(span, "the error is here")
    return [
        replace(diagnostic, message=message, span=at, label="", secondary=(origin,), help="")
        for at in calls[-1:] or kernels[:1]
    ]


def _for_editor(workspace: Workspace, found: Iterable[Diagnostic]) -> list[types.Diagnostic]:
    """Converts diagnostics to the protocol's form, and drops the repeats that several kernels found."""
    return [_converted(workspace, each) for each in {identity(each): each for each in found}.values()]


def _converted(workspace: Workspace, diagnostic: Diagnostic) -> types.Diagnostic:
    lines = [": ".join(filter(None, [diagnostic.message, diagnostic.label]))]
    lines += [f"note: {note}" for note in diagnostic.notes] + [f"help: {diagnostic.help}"] * bool(
        diagnostic.help
    )
    related = [
        types.DiagnosticRelatedInformation(workspace.location(label.span), label.text)
        for label in diagnostic.secondary
        if _is_in_a_file(label.span)
    ]
    return types.Diagnostic(
        workspace.range(diagnostic.span) if diagnostic.span else _FILE_START,
        "\n".join(lines),
        _SEVERITIES.get(diagnostic.level, types.DiagnosticSeverity.Information),
        code=diagnostic.code.number if diagnostic.code else None,
        source="teenyc",
        related_information=related or None,
    )


def _is_in_a_file(span: Span) -> bool:
    return not span.source.path.startswith("<")


def quick_fixes(
    workspace: Workspace, document: Document, params: types.CodeActionParams
) -> list[types.CodeAction]:
    """For each "did you mean" on the chosen lines, an edit that takes the advice."""
    actions = {}
    for diagnostic in (each for _, batch in _batches(workspace, document) for each in batch):
        span = diagnostic.span
        if span and diagnostic.replacement and file_key(span.source.path) == file_key(document.path):
            shown = _converted(workspace, diagnostic)
            if params.range.start.line <= shown.range.start.line <= params.range.end.line:
                actions[span.start] = types.CodeAction(
                    f"Change `{span.text}` to `{diagnostic.replacement}`",
                    types.CodeActionKind.QuickFix,
                    [shown],
                    is_preferred=True,
                    edit=types.WorkspaceEdit(
                        {document.uri: [types.TextEdit(shown.range, diagnostic.replacement)]}
                    ),
                )
    return list(actions.values())
