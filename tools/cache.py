"""`teenyc cache`: shows or clears the disk cache."""

from __future__ import annotations

import argparse

from .. import cache
from ..ir.codes import Code
from ..ir.errors import error
from .console import Console, counted


def run(args: argparse.Namespace, console: Console) -> None:
    sizes = [size for _, size, _ in cache.files()]
    contents, folder = f"{counted(len(sizes), 'file')}, {sum(sizes) / 2**20:.1f} MB", cache.entries_folder()
    if args.action == "info":
        console.say(f"folder: {folder}\nholds:  {contents}\nlimit:  {cache.limit_bytes() / 2**20:g} MB")
        return
    cache.clear()
    if left := cache.files():
        raise error(Code.UNWRITABLE, f"cannot remove {counted(len(left), 'file')} from `{folder}`")
    console.say(f"removed {contents} from {folder}")
