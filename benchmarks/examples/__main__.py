"""Times the examples of language features against Python Triton twins, torch, or the memory's bandwidth.

python -m benchmarks.examples [--only REGEX] [--patience SECONDS]

With no GPU it checks small launches on the CPU, and times nothing.
"""

import argparse
import sys

import torch

from benchmarks.command_line import only_matcher
from benchmarks.examples import adamw, attention, fp8, grouped_gemm, rope, scans
from benchmarks.examples.comparison import BANDWIDTH
from benchmarks.examples.turns import in_turns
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


def prepared(name):
    """Compiles and checks every run. Gives what times them."""
    comparison = CASES[name].comparison("cuda")
    expected = comparison.expected()
    for peer, run in comparison.runs.items():
        check(f"{name} by {peer}", comparison, expected, run)
    del expected
    torch.cuda.empty_cache()

    def timed():
        copy = {BANDWIDTH: comparison.moved_bytes / copy_bandwidth()} if comparison.moved_bytes else {}
        return interleaved(comparison.runs) | copy, comparison.least_speeds

    return timed


def on_gpu(names, patience):
    print(markdown_table(["Case", "teenyc, µs", "Peers, µs (our speed)"], []), flush=True)
    misses = []
    for name, result in in_turns(prepared, names, patience):
        if isinstance(result, Exception):
            print(f"| `{name}` | failed | {result} |", flush=True)
            misses.append(f"{name} failed")
            continue
        times, least_speeds = result
        ours = times.pop("teenyc")
        peers = ", ".join(f"{peer} {time:.0f} ({time / ours:.2f}x)" for peer, time in times.items())
        print(f"| `{name}` | {ours:.0f} | {peers} |", flush=True)
        slower = (peer for peer, least in least_speeds.items() if times[peer] / ours < least)
        misses += [f"{name} is too slow against {peer}" for peer in slower]
    print(f"\nOn {torch.cuda.get_device_name()}.")
    if misses:
        sys.exit("\n".join(misses))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument(
        "--patience", type=float, default=60, help="seconds after which a case counts as hung"
    )
    args = parser.parse_args()
    if not (names := list(filter(only_matcher(parser, args.only), CASES))):
        parser.error(f"no case matches `{args.only}`")
    if torch.cuda.device_count():  # `is_available` would start CUDA.
        return on_gpu(names, args.patience)
    for name in names:
        check_small(name)
    print("there is no GPU to time them on; their small launches are right on the CPU")


if __name__ == "__main__":
    main()
