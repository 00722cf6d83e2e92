"""Times kernels from a package, from a package built from a recording, and from `teenyc.load`.

python -m benchmarks.packages FOLDER [--against PYTHON] [--only REGEX]

With no GPU it checks small launches on the CPU, and gives only the packages' sizes and build times.
"""

import argparse
import importlib.util
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import teenyc
from benchmarks import workloads
from benchmarks.llm import cases as llm
from benchmarks.llm.running import check as check_llm
from benchmarks.timing import interleaved, markdown_table

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
OFFSETS = {"": (), ", first offset": (1,), ", second offset": (0, 1), ", all offset": (1,) * 6}


class Case(NamedTuple):
    name: str
    source: Path
    dtype: str
    launches: list
    """Each is a kernel's name, its grid, its arguments and its settings."""
    check: Callable
    """Takes what runs the launches, and raises if it gives a wrong result."""


def reference_makers():
    """Each at a round size, which also comes with offsets, and then at odd ones."""
    n, rows, power = (4096, 200704, 26) if ON_GPU else (64, 1024, 14)
    yield [partial(workloads.muon_update, power, extra) for extra in (0, 3)]
    yield [partial(workloads.muon_frob_norm_sq, power, extra) for extra in (0, 3)]
    for direction in ("forward", "backward"):
        shapes = [(rows, 256), (rows + 1, 255), (rows + 1, 33), (rows, 3)]
        yield [partial(workloads.bias_add, direction, *shape) for shape in shapes]
        shapes = [(n // 64, 256, 3136), (n // 64, 255, 3137), (2, 31, 2 * rows + 1)]
        yield [partial(workloads.bias_add, direction, *shape) for shape in shapes]
        for order in ("row", "column"):
            yield [partial(workloads.flatten, direction, order, size) for size in (2 * n, 2 * n - 1)]
    shapes = [(n, n, n), (n - 1, n, n), (n, n - 1, n), (n, n, n - 1), (n - 1, n + 1, n + 3)]
    for dtype in (torch.float32, torch.bfloat16):
        yield [partial(workloads.linear_forward, *shape, dtype) for shape in shapes]
    yield [partial(workloads.linear_backward, *shape) for shape in shapes]
    for transpose in (False, True):
        yield [partial(workloads.muon_ns_xtx, transpose, size) for size in (n // 2, n // 2 - 1)]
    if ON_GPU:  # Its programs race, so the CPU would show nothing.
        yield [partial(workloads.muon_ns_step, size) for size in (n // 2, n // 2 - 1)]


def reference_cases(folder, wanted):
    for round_size, *odd_sizes in reference_makers():
        placements = [(round_size, each) for each in OFFSETS] + [(make, "") for make in odd_sizes]
        for make, offsets in placements:
            shape = workloads.placed(make, "meta")
            if wanted(name := f"`{shape.kernel}` {shape.shape}{offsets}"):
                work = workloads.placed(make, DEVICE, OFFSETS[offsets])
                launch = (work.kernel, work.grid(**work.upstream), work.arguments, work.upstream)
                dtype = "bf16" if "bf16" in work.shape else "f32"
                yield Case(name, folder / f"{work.file}.rs", dtype, [launch], work.check)


def imported(path, name):
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def llm_cases(wanted):
    for name, case in llm.CASES.items():
        if wanted(name):
            work = case.work("full" if ON_GPU else "small", DEVICE)
            yield Case(
                name, case.source, "bf16", work.launches, partial(check_llm, name, work, work.expected())
            )


class Build(NamedTuple):
    folder: Path
    seconds: float
    size: int


@cache
def build(parent, python, *words):
    output, start = Path(tempfile.mkdtemp(dir=parent)), time.perf_counter()
    command = [python, "-m", "teenyc.tools", "compile", *words, "-o", output]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds, (folder,) = time.perf_counter() - start, output.iterdir()
    return Build(folder, seconds, sum(path.stat().st_size for path in folder.iterdir()))


def kernel_of(built, name):
    return getattr(imported(built.folder / "__init__.py", built.folder.parent.name), name)


def flags_for(case, launch):
    kernel, _, _, settings = launch
    flags = [
        f"--{name.replace('_', '-')}={value}" if name.startswith("num_") else f"-D{name}={str(value).lower()}"
        for name, value in settings.items()
    ]
    return case.source, "-k", kernel, f"-D*={case.dtype}", *flags


def run_all(kernels, launches):
    for kernel, (_, grid, arguments, settings) in zip(kernels, launches, strict=True):
        kernel[grid](*arguments, **settings)


def checked_runners(case, parent):
    names = [launch[0] for launch in case.launches]
    loaded = [getattr(teenyc.load(case.source), name) for name in names]
    recording = Path(tempfile.mkdtemp(dir=parent), "launches.jsonl")
    with mock.patch.dict(os.environ, TEENYC_RECORD=str(recording)):
        run_all(loaded, case.launches)
    recorded = build(
        parent, sys.executable, case.source, "--launches", recording, *(f"-k{name}" for name in names)
    )
    plain = [build(parent, sys.executable, *flags_for(case, launch)) for launch in case.launches]
    columns = {
        "package": list(map(kernel_of, plain, names)),
        "recorded": [kernel_of(recorded, name) for name in names],
        "load": loaded,
    }
    runners = {column: partial(run_all, kernels, case.launches) for column, kernels in columns.items()}
    for run in runners.values():
        case.check(run)
    return runners


def build_row(parent, flags, against):
    ours = build(parent, sys.executable, *flags)
    row = [f"`{flags[2]}` {' '.join(flags[3:])}", ours.size >> 10, f"{ours.seconds:.1f}"]
    if against:
        theirs = build(parent, against, *flags)
        row += [f"{ours.size / theirs.size:.2f}", f"{ours.seconds / theirs.seconds:.2f}"]
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path, help="holds linear.rs, flatten.rs, channel_bias_add.rs and muon.rs")
    add("--against", help="the Python of another install of teenyc, to compare sizes and build times with")
    add("--only", default="", help="a regular expression for the cases' names")
    args = parser.parse_args()
    wanted = re.compile(args.only).search
    warnings.simplefilter("ignore", teenyc.PerformanceWarning)
    cases = itertools.chain(reference_cases(args.folder, wanted), llm_cases(wanted))
    times, builds = [], {}
    with tempfile.TemporaryDirectory() as parent:
        for case in cases:
            for flags in (flags_for(case, launch) for launch in case.launches):
                builds[flags] = build_row(parent, flags, args.against)
            runners = checked_runners(case, parent)
            print(f"{case.name} is right", file=sys.stderr)
            if ON_GPU:
                taken = interleaved(runners)
                ratios = [f"{taken[column] / taken['load']:.3f}" for column in ("package", "recorded")]
                times.append([case.name, f"{taken['load']:.1f}", *ratios])
    if times:
        print(
            markdown_table(["Work", "`load` (µs)", "Package / `load`", "Recorded / `load`"], times),
            end="\n\n",
        )
    header = ["Package", "KiB", "Build (s)"] + ["Size / other", "Build / other"] * bool(args.against)
    print(markdown_table(header, builds.values()))


if __name__ == "__main__":
    main()
