"""Compiles the styles of ten kernels for an H100, and shows where one is plainly slower than it need be. Needs no GPU.

python -m benchmarks.cliffs [--only REGEX] [--size round|odd]

A cell gives the bytes of a load and of a store, then the copies, the tensor cores, and what is amiss.
"""

import contextlib
import io
import math
import re
import sys
import tempfile
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from benchmarks import profiles
from benchmarks.ahead import launch_of
from benchmarks.profiles import ARCH, Profile
from benchmarks.style_cases import chosen_on_command_line
from benchmarks.timing import markdown_table
from teenyc.ir import expr
from teenyc.passes.shared.facts import judge_by_launch


def compiled(kernel, *launch):
    """The variant that `load` builds, and the launch that it is for. The arrays are aligned and apart."""
    config, leaves = launch_of(kernel, *launch)
    job = kernel._code._job(config, ARCH)
    return replace(job, traced=True).compile(judge_by_launch(leaves)), leaves


def kernel_profile(kernel, *launch):
    """The profile of the step that does most of the work: the one with tensor cores, or else the first."""
    result, leaves = compiled(kernel, *launch)
    texts = [each.text for each in result.trace if each.phase == "ptx"]
    steps = [
        profiles.profile(ptx, binary.spilled_bytes, expr.evaluate(expr.mul(*step.grid), leaves))
        for ptx, binary, step in zip(texts, result.variant.binaries, result.variant.plan.steps, strict=True)
    ]
    return max(steps, key=lambda step: bool(step.tensor_cores))


def twin_profile(twin, grid, keywords):
    """Specialised as Triton's launcher would: on what divides by 16, and on integers that are 1."""
    keywords, types, constants, attributes = dict(keywords), {}, {}, {}
    for param in twin.params:
        value = keywords.pop(param.name)
        is_array, is_integer = isinstance(value, torch.Tensor), isinstance(value, int)
        if param.is_constexpr or (is_integer and value == 1):
            types[param.name], constants[param.name] = "constexpr", value
            continue
        types[param.name] = mangle_type(value)
        if is_array or (is_integer and value % 16 == 0):
            attributes[param.num,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(twin, types, constants, attributes)
    with (
        tempfile.TemporaryDirectory() as empty,
        triton.knobs.cache.scope(),
        triton.knobs.nvidia.scope(),
        contextlib.redirect_stdout(io.StringIO()) as log,
    ):
        # Only ptxas' log has the spills, and a cached kernel has no log.
        triton.knobs.cache.dir, triton.knobs.nvidia.dump_ptxas_log = empty, True
        kernel = triton.compile(source, GPUTarget("cuda", ARCH, 32), keywords)
    spilled_bytes = int(re.search(r"(\d+) bytes spill stores", log.getvalue())[1])
    return profiles.profile(kernel.asm["ptx"], spilled_bytes, math.prod(grid))


def cliffs_of(ours, peers, stores_matter=True):
    """`peers` has profiles by name. Each kind of cliff is given once, with the first peer that shows it."""
    found = {}
    for label, peer in peers.items():
        for cliff in profiles.cliffs(ours, peer, stores_matter=stores_matter):
            found.setdefault(cliff.split()[0], f"{cliff} ({label})")
    return list(found.values())


class Row(NamedTuple):
    style: str
    ours: Profile
    unoptimised: Profile
    twin: Profile
    cliffs: list


def compared(case, styles, size):
    """Each style against itself at `-O0`, the twin, and the other styles."""
    values = case.values(size, "meta")
    twin = twin_profile(case.twin, case.grid(None, values), case.keywords(None, values))
    ours = {style: kernel_profile(*case.described(style, size)) for style in styles}
    rows = []
    for style in styles:
        plain = kernel_profile(*case.described(style, size, optimize=False))
        peers = {"-O0": plain, "the twin": twin} | {f"`{other}`": ours[other] for other in styles}
        rows.append(Row(style, ours[style], plain, twin, cliffs_of(ours[style], peers, not case.is_sum)))
    return rows


def main():
    table = [
        [f"`{case.name}.{row.style}`", size, row.ours, row.unoptimised, row.twin, "; ".join(row.cliffs)]
        for case, styles, sizes in chosen_on_command_line(__doc__)
        for size in sizes
        for row in compared(case, styles, size)
    ]
    print(markdown_table(["Style", "Size", "teenyc", "-O0", "Triton", "Cliffs"], table))
    sys.exit(any(line[-1] for line in table))


if __name__ == "__main__":
    main()
