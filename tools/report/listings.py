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
_PTX_FILE = re.compile(rf"^\s*\.file\s+(\d+) ({_QUOTED})", re.MULTILINE)
_PTX_LOCATION = re.compile(r"\s*\.loc\s+(\d+) (\d+)")
_PTX_NOISE = re.compile(r"\s*(//.*|\$L__(tmp|func_begin|func_end)\d+:)?")
_SASS_LOCATION = re.compile(r'\s*//## File (".*?"), line (\d+)')
_SASS_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;")


def ir_lines(text: str) -> Iterator[Line]:
    for line in text.splitlines():
        if match := _IR_SPAN.search(line):
            yield Line(
                line[: match.start()],
                (json.loads(match[1]) if match[1][0] == '"' else match[1], int(match[2])),
            )
        elif not line.startswith("teenyc-ir"):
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

    for line in text.splitlines():
        if not _MLIR_ALIAS.fullmatch(line):
            locations = _MLIR_LOCATION.findall(line)
            yield Line(_MLIR_LOCATION.sub("", line), place(locations[-1]) if locations else None)


def ptx_lines(text: str) -> Iterator[Line]:
    files = {number: _unescaped(name, "[0-7]{3}", 8) for number, name in _PTX_FILE.findall(text)}
    place = None
    for line in _PTX_FILE.split(text)[0].splitlines():
        if match := _PTX_LOCATION.match(line):
            place = files.get(match[1], ""), int(match[2])
        elif not _PTX_NOISE.fullmatch(line):
            shown = re.sub(r"\s+", " ", line.partition("//")[0]).strip()
            is_instruction = line[0].isspace() and shown[0] not in ".{}"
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
    for line in text.splitlines():
        if shown := line.partition(";")[0].rstrip():
            yield Line(shown)


def assembly_lines(text: str) -> Iterator[Line]:
    """Instructions and labels, without the assembler's directives and the constants that they hold."""
    for line in text.splitlines():
        if line.strip() and not line.startswith(("\t.", ".LCPI")):
            yield Line(line.replace("\t", "  ", 1).replace("\t", " "))
