"""Each phase's text as lines, with the source line that each came from and without the notes that say so."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

Place = tuple[str, int]
"""A source's name, and a line of it."""


class Line(NamedTuple):
    text: str
    place: Place | None = None


_QUOTED = r'"(?:[^"\\]|\\.)*"'
_IR_SPAN = re.compile(rf"  @ ({_QUOTED}|[\w./-]+):(\d+):\d+-[\d:]+$")
_MLIR_PLACE = re.compile(rf"({_QUOTED}):(\d+):\d+|#loc\d*")
_MLIR_ALIAS = re.compile(r"(#loc\d*) = loc\((.*)\)")
_MLIR_LOCATION = re.compile(rf" loc\((#loc\d*|unknown|{_QUOTED}:\d+:\d+)\)")
_FILE = re.compile(rf"^\s*\.file\s+(\d+) ({_QUOTED})", re.MULTILINE)
_LOCATION = re.compile(r"\s*\.loc\s+(\d+) (\d+)")
_PTX_NOISE = re.compile(r"\s*(//.*|\$L__(tmp|func_begin|func_end)\d+:)?")
_PTX_INSTRUCTION = re.compile(r"[\s{}]*[@a-z]")
_LLVM_FILE = re.compile(rf"^(!\d+) = !DIFile\(filename: ({_QUOTED})", re.MULTILINE)
_LLVM_SCOPE = re.compile(r"^(!\d+) = !DILexicalBlockFile\(.*file: (!\d+)", re.MULTILINE)
_LLVM_LOCATION = re.compile(r"^(!\d+) = (?:distinct )?!DILocation\(line: (\d+),.*scope: (!\d+)", re.MULTILINE)
_LLVM_NOTE = re.compile(r",? !dbg (!\d+)")
_SASS_LOCATION = re.compile(r'\s*//## File (".*?"), line (\d+)')
_SASS_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;")


def ir_lines(text: str) -> Iterator[Line]:
    for line in text.splitlines():
        if match := _IR_SPAN.search(line):
            yield Line(
                line[: match.start()],
                (json.loads(match[1]) if match[1][0] == '"' else match[1], int(match[2])),
            )
        elif line and not line.startswith("teenyc-ir"):
            yield Line(line)


def _unescaped(quoted: str, digits: str, base: int) -> str:
    """MLIR writes unusual bytes in hexadecimal, and LLVM in octal."""

    def byte(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], base)]) if match[1] else match[2]

    return re.sub(rf"\\(?:({digits})|(.))".encode(), byte, quoted[1:-1].encode()).decode(errors="replace")


def mlir_lines(text: str) -> Iterator[Line]:
    aliases = {match[1]: match[2] for line in text.splitlines() if (match := _MLIR_ALIAS.fullmatch(line))}

    def place(location: str) -> Place | None:
        for match in _MLIR_PLACE.finditer(location):
            name = match[1] and _unescaped(match[1], "[0-9A-F]{2}", 16)
            if found := (name, int(match[2])) if name else place(aliases.get(match[0], "")):
                return found
        return None

    lines: list[Line] = []
    unclosed: list[int] = []
    for line in text.splitlines():
        if not _MLIR_ALIAS.fullmatch(line):
            locations, shown = _MLIR_LOCATION.findall(line), _MLIR_LOCATION.sub("", line)
            lines.append(Line(shown, place(locations[-1]) if locations else None))
            # An op with regions, such as a loop, has its location at its end.
            opens, closes = shown.endswith("{"), shown.lstrip().startswith("}")
            if opens and not closes:
                unclosed.append(len(lines) - 1)
            elif closes and not opens and unclosed:
                first = unclosed.pop()
                lines[first] = lines[first]._replace(place=lines[-1].place)
    yield from lines


def _numbered_files(text: str) -> dict[str, str]:
    return {number: _unescaped(name, "[0-7]{3}", 8) for number, name in _FILE.findall(text)}


def ptx_lines(text: str) -> Iterator[Line]:
    files, place = _numbered_files(text), None
    for line in _FILE.split(text)[0].splitlines():
        if match := _LOCATION.match(line):
            place = files.get(match[1], ""), int(match[2])
        elif not _PTX_NOISE.fullmatch(line):
            shown = re.sub(r"\s+", " ", line.partition("//")[0]).strip()
            is_instruction = any(_PTX_INSTRUCTION.match(part) for part in shown.split(";")[:-1])
            yield Line("  " * line[0].isspace() + shown, place if is_instruction else None)


def sass_lines(text: str) -> Iterator[Line]:
    place = None
    for line in text.splitlines():
        if match := _SASS_LOCATION.match(line):
            # ptxas keeps the PTX's escapes, and turns some of their backslashes into slashes.
            name = re.sub(r"/(?=[0-7]{3})", r"\\", match[1])
            place = _unescaped(name, "[0-7]{3}", 8), int(match[2])
        elif (match := _SASS_INSTRUCTION.match(line)) and match[2] != "NOP":
            yield Line(f"{match[1]}  {match[2]}", place)
        elif line.endswith(":") and not line.startswith(".text"):
            yield Line(line)


def llvm_lines(text: str) -> Iterator[Line]:
    files = {node: _unescaped(name, "[0-9A-F]{2}", 16) for node, name in _LLVM_FILE.findall(text)}
    scopes = {node: files[file] for node, file in _LLVM_SCOPE.findall(text)}
    places = {node: (scopes.get(scope, ""), int(line)) for node, line, scope in _LLVM_LOCATION.findall(text)}
    for line in text.splitlines():
        if (shown := line.partition(";")[0].rstrip()) and not shown.startswith("!"):
            note = _LLVM_NOTE.search(shown)
            yield Line(_LLVM_NOTE.sub("", shown), places.get(note[1]) if note else None)


def assembly_lines(text: str) -> Iterator[Line]:
    """Instructions and labels, without the assembler's directives and the constants that they hold."""
    files, place = _numbered_files(text), None
    for line in text.partition(".Lfunc_end")[0].splitlines():
        if match := _LOCATION.match(line):
            place = files.get(match[1], ""), int(match[2])
        elif line.strip() and not line.startswith(("\t.", ".LCPI", ".Ltmp", ".Lfunc")):
            yield Line(line.replace("\t", "  ", 1).replace("\t", " "), place if line[0] == "\t" else None)
