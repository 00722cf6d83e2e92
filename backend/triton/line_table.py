"""Repairs the notes in the PTX and the SASS that give each instruction's source line."""

from __future__ import annotations

import bisect
import itertools
import re

from ...ir.nodes import Function

_INLINE_ASM = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_LOCATION = re.compile(r"^\s*?\.loc\s+1 (\d+) (\d+).*\n", re.MULTILINE)
_FIRST_FILE = re.compile(r"^\s*?\.file\s+1 .*\n", re.MULTILINE)
_PTX_PLACE = re.compile(r"\s*\.loc\s+(\d+) (\d+)")
_PTX_FILE = re.compile(r'^\s*\.file\s+(\d+) (".*")', re.MULTILINE)
_SASS_PLACE = re.compile(r'\s*//## File (".*?"), line (\d+)')
_PTX_TEXT = '".nv_debug_ptx_txt"'
_SASS_PRODUCT = re.compile(r"\*/\s+(@\S+ )?\wGMMA\.")
_SASS_CALL = re.compile(r"\bCALL\.\S+ `\((\S+)\)")


def columns_of(function: Function) -> dict[tuple[str, int, int], int]:
    """Maps each file, line and column to the column that Triton is given.

    Triton keeps an op's line and column, but attributes it to the kernel's file even if it is from a module. So a
    column is moved to the right until no other file has that position, which lets the true file be recovered later.
    """
    spans = [span for span in (function.span, *(op.span for op in function.walk())) if span]
    places = sorted({(span.source.name, span.line, span.column) for span in spans})
    columns, owners = {}, dict[tuple[int, int], str]()
    for name, line, column in sorted(places, key=lambda place: place[0] != spans[0].source.name):
        free = (each for each in itertools.count(column) if owners.setdefault((line, each), name) == name)
        columns[name, line, column] = next(free)
    return columns


def with_true_lines(ptx: str, function: Function) -> str:
    # Newer LLVMs count the lines of an inline asm as lines of the source.
    ptx = _INLINE_ASM.sub(lambda block: _LOCATION.sub("", block[0]), ptx)
    if function.span is None:
        return ptx
    own = function.span.source.name
    places = {(line, told): (name, column) for (name, line, column), told in columns_of(function).items()}
    names = dict.fromkeys([own, *(name for name, _ in places.values())])
    numbers = {name: number for number, name in enumerate(names, 1)}

    def located(match: re.Match[str]) -> str:
        line, told = int(match[1]), int(match[2])
        name, column = places.get((line, told), (own, told))
        return f"\t.loc\t{numbers[name]} {line} {column}\n"

    # ptxas takes only octal escapes, and LLVM writes others.
    declarations = "".join(f'\t.file\t{n} "{_escaped(name)}"\n' for name, n in numbers.items())
    return _FIRST_FILE.sub(lambda first: declarations, _LOCATION.sub(located, ptx))


def sass_with_true_lines(sass: str, ptx: str) -> str:
    """Corrects the source lines in `sass`, using its notes of PTX lines, and drops those notes.

    ptxas gives no line to a `wgmma`, which then seems part of whatever was scheduled before it. But products keep
    their order, so each is found in the PTX by counting from the fence that opens its group. A subroutine, such as
    the slow path of a division, has no line either, and gets that of its first caller.
    """
    files = dict(_PTX_FILE.findall(ptx))
    fences, numbers, products, note = set(), [], [], ""
    for number, line in enumerate(ptx.split("\n"), 1):
        if match := _PTX_PLACE.match(line):
            note = f"\t//## File {files.get(match[1])}, line {match[2]}"
        elif "wgmma.mma_async" in line:
            numbers.append(number)
            products.append(note)
        elif "wgmma.fence" in line:
            fences.add(number)

    lines: list[str] = []
    callers: dict[str, str] = {}
    note = shown = caller = ""
    ptx_line = following = 0
    for line in sass.split("\n"):
        if match := _SASS_PLACE.match(line):
            ptx_line, note = (int(match[2]), note) if match[1] == _PTX_TEXT else (ptx_line, line)
            continue
        caller = callers.get(line.removesuffix(":"), caller)
        if line.rstrip().endswith(";"):
            own = caller or note
            if "WARPGROUP.ARRIVE" in line and ptx_line in fences:
                following = bisect.bisect(numbers, ptx_line)
            elif products and _SASS_PRODUCT.search(line):
                own, following = products[min(following, len(products) - 1)], following + 1
            elif (call := _SASS_CALL.search(line)) and not call[1].startswith(".L"):
                callers.setdefault(call[1], own)
            lines += [own] * (own != shown)
            shown, ptx_line = own, 0
        lines.append(line)
    return "\n".join(lines)


def printable(name: str) -> str:
    """A file's name as Triton can take it: as UTF-8, and on one line, since it ends up in comments."""
    return "".join(letter if letter.isprintable() else "?" for letter in name)


def _escaped(name: str) -> str:
    return re.sub(rb"[^\w./-]", lambda byte: b"\\%03o" % byte[0][0], name.encode(errors="replace")).decode()
