"""Times teenygrad's kernels as native code, beside the same without schedules and beside the executor.

python -m benchmarks.cpu.corpus CHECKOUT [--threads N] [--only NAME]

The executor runs the GPU's plan, as `cpu="reference"` does, and has one thread.
"""

import argparse
import statistics
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import teenyc
from benchmarks.command_line import only_matcher
from benchmarks.cpu.corpus_cases import CASES, SOURCES, Array
from benchmarks.cpu.timing import add_threads_option, interleaved, machine, use_threads
from benchmarks.timing import markdown_table

_WAYS = {
    "executor": {"cpu": "reference"},
    "native": {"cpu": "native"},
    "own tiles": {"cpu": "native", "disable": "schedule_formulas"},
}


def checked_launches(case, folder):
    """Each has arrays of its own, and has given the executor's results."""
    launches = {}
    for way, options in _WAYS.items():
        rng = np.random.default_rng(0)
        arguments = [each.made(rng) if isinstance(each, Array) else each for each in case.arguments]
        kernel = getattr(teenyc.load(folder / f"{case.file}.rs", **options), case.kernel)
        launches[way] = partial(kernel[case.grid], *arguments, **case.consts)
        launches[way]()
        for given, found, expected in zip(case.arguments, arguments, launches["executor"].args, strict=True):
            if isinstance(given, Array) and given.is_result:
                error = np.abs(found - expected).max() / np.abs(expected).max()
                if not error <= case.tolerance:
                    raise SystemExit(f"{case.kernel}: {way} is off by {error:.1e}")
    return launches


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path, help="of teenygrad")
    parser.add_argument("--only", default="", help="a regular expression for the kernels' names")
    add_threads_option(parser)
    options = parser.parse_args()
    is_wanted = only_matcher(parser, options.only)
    if not (folder := options.checkout / SOURCES).is_dir():
        parser.error(f"{folder} is no folder")
    if not (cases := [case for case in CASES if is_wanted(case.kernel)]):
        parser.error("--only matches nothing")
    use_threads(options.threads)
    warnings.simplefilter("ignore")  # Two of the kernels race, on results that are not compared.
    print(
        machine()
        + "\n\n"
        + markdown_table(["Kernel", "Native, µs", "Over the executor", "Over its own tiles"], [])
    )
    ratios = {"executor": [], "own tiles": []}
    for case in cases:
        times = interleaved(checked_launches(case, folder), rounds=3)
        for way, found in ratios.items():
            found.append(times[way] / times["native"])
        cells = " | ".join(f"{found[-1]:.1f}x" for found in ratios.values())
        print(f"| `{case.kernel}` | {times['native']:.0f} | {cells} |", flush=True)
    print()
    for way, found in ratios.items():
        print(
            f"Over {way}: geometric mean {statistics.geometric_mean(found):.1f}x, and at least {min(found):.2f}x."
        )


if __name__ == "__main__":
    main()
