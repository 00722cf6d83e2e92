"""Times kernels from a package, from a package built from a recording, and from `teenyc.load`.

python -m benchmarks.packages FOLDER [--only REGEX] [--sizes [--against PYTHON]]

With no GPU it only checks small launches, on the CPU. `--sizes` needs none.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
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
from benchmarks.command_line import only_matcher
from benchmarks.llm import cases as llm
from benchmarks.llm.running import check as check_llm
from benchmarks.timing import interleaved, markdown_table

ON_GPU = torch.cuda.device_count() > 0  # `is_available` would start CUDA before the workers are forked.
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


def reference_case(folder, name, make, offsets):
    work = workloads.placed(make, DEVICE, offsets)
    launch = (work.kernel, work.grid(**work.upstream), work.arguments, work.upstream)
    return Case(
        name, folder / f"{work.file}.rs", "bf16" if "bf16" in work.shape else "f32", [launch], work.check
    )


def llm_case(name):
    work = llm.CASES[name].work("full" if ON_GPU else "small", DEVICE)
    expected = cache(work.expected)
    return Case(
        name,
        llm.CASES[name].source,
        "bf16",
        work.launches,
        lambda run: check_llm(name, work, expected(), run),
    )


def families(folder, wanted):
    """Lists of what makes each case. Those of one list share their packages."""
    for round_size, *odd_sizes in reference_makers():
        family = []
        for make, offsets in [(round_size, each) for each in OFFSETS] + [(make, "") for make in odd_sizes]:
            shape = workloads.placed(make, "meta")
            if wanted(name := f"`{shape.kernel}` {shape.shape}{offsets}"):
                family.append(partial(reference_case, folder, name, make, OFFSETS[offsets]))
        yield family
    yield from ([partial(llm_case, name)] for name in llm.CASES if wanted(name))


def imported(path, name):
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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


@cache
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


load = cache(teenyc.load)


def loaded(case):
    return [getattr(load(case.source), launch[0]) for launch in case.launches]


def packages_for(parent, family):
    """One built from a recording of all its cases, and the usual one for each launch of a case."""
    recording = Path(tempfile.mkdtemp(dir=parent), "launches.jsonl")
    load.cache_clear()  # A kernel records only launches that are new to it.
    for make in family:
        case = make()
        with mock.patch.dict(os.environ, TEENYC_RECORD=str(recording)):
            run_all(loaded(case), case.launches)
    names = [f"-k{launch[0]}" for launch in case.launches]
    torch.cuda.empty_cache()
    recorded = build(parent, sys.executable, case.source, "--launches", recording, "-j3", *names)
    return recorded, [build(parent, sys.executable, *flags_for(case, each), "-j3") for each in case.launches]


def checked_runners(case, recorded, plain):
    names = [launch[0] for launch in case.launches]
    columns = {
        "package": list(map(kernel_of, plain, names)),
        "recorded": [kernel_of(recorded, name) for name in names],
        "load": loaded(case),
    }
    runners = {column: partial(run_all, kernels, case.launches) for column, kernels in columns.items()}
    for run in runners.values():
        case.check(run)
    return runners


def print_times(parent, chosen):
    with multiprocessing.get_context("fork").Pool() as workers:
        built = workers.map(partial(packages_for, parent), chosen, chunksize=1)
    print(markdown_table(["Work", "`load` (µs)", "Package / `load`", "Recorded / `load`"], []))
    found = []
    for family, packages in zip(chosen, built, strict=True):
        for case in (make() for make in family):
            runners = checked_runners(case, *packages)
            if not ON_GPU:
                print(f"| {case.name} | right | right | right |")
                continue
            taken = interleaved(runners)
            found.append(ratios := [taken[column] / taken["load"] for column in ("package", "recorded")])
            print(f"| {case.name} | {taken['load']:.1f} | {ratios[0]:.3f} | {ratios[1]:.3f} |")
    for name, summary in (("geometric mean", statistics.geometric_mean), ("most", max)) if found else ():
        print(f"| {name} | | {' | '.join(f'{summary(each):.3f}' for each in zip(*found, strict=True))} |")


def print_sizes(parent, chosen, against):
    rows = {}
    for case in (family[0]() for family in chosen):
        for flags in (flags_for(case, launch) for launch in case.launches):
            ours = build(parent, sys.executable, *flags)
            rows[flags] = [f"`{flags[2]}` {' '.join(flags[3:])}", ours.size >> 10, f"{ours.seconds:.1f}"]
            if against:
                theirs = build(parent, against, *flags)
                rows[flags] += [f"{ours.size / theirs.size:.2f}", f"{ours.seconds / theirs.seconds:.2f}"]
    header = ["Package", "KiB", "Build (s)"] + ["Size / other", "Build / other"] * bool(against)
    print(markdown_table(header, rows.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path, help="holds linear.rs, flatten.rs, channel_bias_add.rs and muon.rs")
    add("--only", default="", help="a regular expression for the cases' names")
    add("--sizes", action="store_true", help="gives each package's size and build time instead")
    add("--against", help="the Python of another install of teenyc, to compare those with")
    args = parser.parse_args()
    warnings.simplefilter("ignore", teenyc.PerformanceWarning)
    chosen = list(filter(None, families(args.folder, only_matcher(parser, args.only))))
    with tempfile.TemporaryDirectory() as parent:
        if args.sizes:
            print_sizes(parent, chosen, args.against)
        else:
            print_times(parent, chosen)


if __name__ == "__main__":
    main()
