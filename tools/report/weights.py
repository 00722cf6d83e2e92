"""Ranks a listing's instructions, so that the page can go to those that do a source line's real work."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .listings import Line

_MLIR = (
    r"\b(math\.\w+|arith\.\w+f|scf\.(for|while|if)|tt\.(mulhiui|precise_\w+))\b",
    r"\b(tt\.(load|store|atomic_\w+|descriptor_\w+|reduce|scan|gather|histogram|extern_elementwise)"
    r"|async_(tma_)?copy\w+)\b(?!\.)",
    r"\b(tt\.dot\w*|warp_group_dot|tc_gen5_mma\w*)\b(?<!_wait)",
)
_KINDS = {
    "IR": (
        r": b?f\d+\S* = (?!const|broadcast|expand_dims|reshape|select)|(^|= )\s*(for|while|if)\b",
        r"(^|= )\s*(load|store|descriptor_(load|store)|atomic\w*|reduce|scan|fold|gather|histogram)\b",
        r"= (dot|fma) ",
    ),
    "TTIR": _MLIR,
    "TTGIR": _MLIR,
    "PTX": (
        r"\.b?f(16|32|64)\b|\.b?f16x2\b|\bbra\b",
        r"\b((ld|st)\S*\.global|atom\.|red\.|redux\.|shfl\.sync\.(bfly|up)|cp\.async\.(c[ag]|bulk\.tensor)|\w+\.approx)",
        r"\b(wgmma\.mma_async|mma\.sync|tcgen05\.mma)",
    ),
    "SASS": (
        r"\b([FDH](ADD|MUL|FMA|MNMX)\d?|F2FP?|BRA)\b",
        r"\b(LDG|STG|LDGSTS|UTMA(LDG|STG|REDG)|ATOMG?|REDG?|REDUX|MUFU|SHFL\.(BFLY|UP))\b",
        r"\b\w*MMA\b(?<!\.MMA)",
    ),
    "LLIR": (
        r"= f(add|sub|mul|div|neg|cmp)\b|\bbr i1\b",
        r"\b(load|store) <|\batomicrmw\b|@llvm\.(masked|vector\.reduce|sqrt)",
        r"@llvm\.fm(a|uladd)\.",
    ),
    "ASM": (
        r"%[xyz]mm|\b[vqsd]\d+\b",
        r"^\s+(v?(add|sub|mul|div|max|min|sqrt)[ps][sd]|f(add|sub|mul|div|max|min|sqrt)\w*)\b"
        r"|^\s+v\w*mov\w+ .*\((?!%r[si]p)|^\s+(ld|st)\w+ [qv{].*\[(?!sp)",
        r"^\s+(vfn?m(add|sub)|fml[as])",
    ),
}
"""For each phase: arithmetic and branches; then accesses to memory, reductions and special functions; then products."""
_LOOP = re.compile(r"(^|= )\s*(scf\.)?(for|while)\b")
_LABEL = re.compile(r"([\w.$]+):")
_BRANCH = re.compile(r"@!?%?U?[pP]\d+ +(bra|BRA)|^\s+(j(?!mp)\w+|b\.\w+|[ct]bn?z|br i1) ")
"""Only one with a condition. The others that lead backwards come from code that was moved out of the way."""
DEPTHS = 8


def weights(phase: str, lines: Sequence[Line]) -> list[int]:
    """`kind * DEPTHS + depth`: the kind of instruction counts most, and then how many loops it is in."""
    kinds = [re.compile(pattern) for pattern in _KINDS[phase]]
    depths = _by_indent(lines) if phase in ("IR", "TTIR", "TTGIR") else _by_branches(lines)
    return [
        max((kind for kind, pattern in enumerate(kinds, 1) if pattern.search(line.text)), default=0) * DEPTHS
        + min(depth, DEPTHS - 1)
        for line, depth in zip(lines, depths, strict=True)
    ]


def _by_indent(lines: Sequence[Line]) -> list[int]:
    depths, loops = [], list[int]()
    for text, _ in lines:
        indent = len(text) - len(text.lstrip())
        while loops and indent <= loops[-1] and not text.lstrip().startswith("}"):
            loops.pop()
        depths.append(len(loops))
        loops += [indent] * bool(_LOOP.search(text))
    return depths


def _by_branches(lines: Sequence[Line]) -> list[int]:
    labels: dict[str, int] = {}
    ends: dict[int, int] = {}
    for number, (text, _) in enumerate(lines):
        if label := _LABEL.fullmatch(text.strip()):
            labels[label[1]] = number
        elif _BRANCH.search(text):
            ends |= {labels[word]: number for word in re.findall(r"[\w.$]+", text) if word in labels}
    depths = [0] * len(lines)
    for start, end in ends.items():
        for number in range(start, end + 1):
            depths[number] += 1
    return depths
