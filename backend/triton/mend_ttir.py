"""The useful rewrites of Triton's `combine` pass, which teenyc leaves out, that cannot be written in teenyc's IR."""

from __future__ import annotations

import re

from .ttgir import Module

_RESULT = re.compile(r"-> tensor<((?:\d+x)+)\w+>")


def fold_reshapes_into_loads(module: Module) -> bool:
    """Folds into a descriptor load a reshape that only drops leading axes of size 1.

    The block would otherwise pass through registers.
    """
    changed = False
    for load in module.having("tt.descriptor_load"):
        reshape, *others = [op for op in module.after(load) if load.results[0] in op.values] or [load]
        old, new = (_RESULT.search(op.rest) for op in (load, reshape))
        if (
            reshape.name == "tt.reshape"
            and not others
            and old
            and new
            and re.fullmatch(f"(1x)+{new[1]}", old[1])
        ):
            module.lines[load.first] = module.lines[load.first].replace(old[0], new[0])
            module.lines[reshape.first] = module.lines[reshape.first].replace(
                f": {old[0][3:]}", f": {new[0][3:]}"
            )
            changed = True
    return changed
