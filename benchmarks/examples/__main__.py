"""Times the examples of language features against Python Triton twins, torch, or the memory's bandwidth.

python -m benchmarks.examples [--only REGEX]

With no GPU it checks small launches on the CPU, and times nothing.
"""

import argparse
import multiprocessing
import os
import sys

import torch

from benchmarks.command_line import only_matcher
from benchmarks.examples import adamw, attention, fp8, grouped_gemm, rope, scans
from benchmarks.examples.comparison import BANDWIDTH
from benchmarks.llm.running import check
from benchmarks.timing import copy_bandwidth, interleaved, markdown_table

CASES = {
    **adamw.CASES,
    **attention.CASES,
    **fp8.CASES,
    **grouped_gemm.CASES,
    **rope.CASES,
    **scans.CASES,
}


def check_small(name):
    comparison = CASES[name].comparison("cpu")
    check(name, comparison, comparison.expected(), comparison.runs["teenyc"])


def _compile(name, share):
    """In a worker: one launch leaves the code in teenyc's or Triton's cache on disk."""
    for run in [*CASES[name].comparison("cuda").runs.values()][share::2]:
        run()
    torch.cuda.synchronize()


def timed(name, bandwidth):
    comparison = CASES[name].comparison("cuda")
    expected = comparison.expected()
    for peer, run in comparison.runs.items():
        check(f"{name} by {peer}", comparison, expected, run)
    copy = {BANDWIDTH: comparison.moved_bytes / bandwidth} if comparison.moved_bytes else {}
    return interleaved(comparison.runs) | copy, comparison.least_speeds


def on_gpu(names):
    # Forked before this process first uses CUDA.
    with multiprocessing.get_context("fork").Pool(min(16, os.cpu_count())) as workers:
        workers.starmap(_compile, [(name, share) for name in names for share in range(2)], chunksize=1)
    rows, slow, bandwidth = [], [], copy_bandwidth()
    for name in names:
        times, least_speeds = timed(name, bandwidth)
        ours = times.pop("teenyc")
        peers = ", ".join(f"{peer} {time:.0f} ({time / ours:.2f}x)" for peer, time in times.items())
        rows.append([f"`{name}`", f"{ours:.0f}", peers])
        slow += [
            f"{name} against {peer}" for peer, least in least_speeds.items() if times[peer] / ours < least
        ]
    print(markdown_table(["Case", "teenyc, µs", "Peers, µs (our speed)"], rows))
    print(f"\nOn {torch.cuda.get_device_name()}.")
    if slow:
        sys.exit(f"too slow: {', '.join(slow)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    args = parser.parse_args()
    if not (names := list(filter(only_matcher(parser, args.only), CASES))):
        parser.error(f"no case matches `{args.only}`")
    if torch.cuda.device_count():  # `is_available` would start CUDA.
        return on_gpu(names)
    for name in names:
        check_small(name)
    print("there is no GPU to time them on; their small launches are right on the CPU")


if __name__ == "__main__":
    main()
