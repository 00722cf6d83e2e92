"""Inlay hints: the dtype and the shape that the editor shows after each variable's name."""

from __future__ import annotations

from collections import defaultdict

from lsprotocol import types

from ...frontend.brackets import OPENERS
from ...frontend.lexer import TokenFile, angle_change
from .program import Program
from .shapes import Shaped
from .workspace import Cursor, Document, Workspace

_LONGEST_HINT = 60


def inlay_hints(
    workspace: Workspace, document: Document, params: types.InlayHintParams
) -> list[types.InlayHint]:
    found: defaultdict[int, list[Shaped]] = defaultdict(list)
    hints = []
    if cursor := workspace.cursor(document, params.range.start):
        file, positions = cursor.file, workspace.positions(cursor.file.source)
        last = positions.offset(params.range.end)
        shown = file.span(cursor.offset, max(last, cursor.offset))
        for offset, shapes in _variables(cursor.program, file, range(shown.line, shown.end_line + 1)):
            found[offset] += shapes
        for offset, shapes in sorted(found.items()):
            end, label = _hint(Cursor(cursor.symbols, file, offset), shapes)
            if label and cursor.offset <= end <= last:
                label = label if len(label) <= _LONGEST_HINT else f"{label[:_LONGEST_HINT]}…"
                hints.append(types.InlayHint(positions.position(end), label, types.InlayHintKind.Type))
    return hints


def _variables(program: Program, file: TokenFile, lines: range) -> list[tuple[int, list[Shaped]]]:
    """The variables that these lines declare, each as the offset at which its name ends, and its shapes."""
    found = []
    for name, kernel in program.kernels.items():
        excerpts = program.dependencies(kernel).excerpts
        shown = {
            number
            for number, each in enumerate(excerpts)
            if each.source is file.source and each.lines.start < lines.stop and lines.start < each.lines.stop
            if not number or each.is_function
        }
        shapes = program.shapes(name) if shown else None
        for place, variable in shapes.declared.items() if shapes else ():
            if shapes and place[0] in shown:
                offset = file.offset(excerpts[place[0]].lines.start + place[1], place[2])
                # The locals that a `Tile` parameter brings are declared where their names are not.
                found += [(offset, shapes.at.get(place, []))] * file.source.text.endswith(variable, 0, offset)
    return found


def _hint(name_end: Cursor, shapes: list[Shaped]) -> tuple[int, str]:
    """A hint's offset and text. After a type that is written out, the hint gives only the shape."""
    file, index = name_end.file, name_end.before
    if file.tokens[index].text == "self":
        return 0, ""
    if file.tokens[index + 1].kind != ":":
        texts = [each.text for each in shapes if each.text != "closure"]
        return name_end.offset, ": " * bool(texts) + " | ".join(dict.fromkeys(texts))
    depth, end = 0, index + 2
    while (kind := file.tokens[end].kind) not in (*OPENERS, ";", "END") and (
        depth > 0 or kind not in ("=", ",", "|")
    ):
        depth, end = depth + angle_change(kind), file.after(end)
    last = file.tokens[end - 1]
    return last.start + len(last.text), " | ".join(dict.fromkeys(each.shape for each in shapes if each.shape))
