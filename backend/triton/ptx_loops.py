"""Finds the loops of PTX. LLVM starts each block with its name, and with comments that say which loop it is in."""

from __future__ import annotations

import re
from typing import NamedTuple

_START = re.compile(r"^(?=\$L__BB\d+_\d+:|// %bb\.\d+:)", re.MULTILINE)
_HEAD = re.compile(r"(?:\$L__BB\d+_|// %bb\.)(\d+):(.*(?:\n\s+//.*)*)")


class Block(NamedTuple):
    text: str
    depth: int = 0
    loop: str = ""
    """The name of the header block of the innermost loop around this block."""


def blocks_of(ptx: str) -> list[Block]:
    """Splits the PTX into basic blocks. Joining their texts gives the PTX back."""
    blocks = []
    for text in _START.split(ptx):
        name, comments = head.groups() if (head := _HEAD.match(text)) else ("", "")
        if header := re.search(r"Loop Header: Depth=(\d+)", comments):
            blocks.append(Block(text, int(header[1]), name))
        elif member := re.search(r"in Loop: Header=BB\d+_(\d+) Depth=(\d+)", comments):
            blocks.append(Block(text, int(member[2]), member[1]))
        else:
            blocks.append(Block(text))
    return blocks
