"""Times kernels of language models against `-O0`, their Python Triton twins, and torch.

python -m benchmarks.llm [--only REGEX] [--kernels FOLDER]

With no GPU it checks small launches on the CPU, and times nothing.
"""

import multiprocessing
import os
import statistics
import sys

import torch

from benchmarks.llm.cases import CASES
from benchmarks.llm.running import COLUMNS, check, chosen_on_command_line, runner
from benchmarks.timing import interleaved, markdown_table
from benchmarks.twins import allow_device_descriptors

LEAST_SPEEDS = {"-O0": 0.98, "Triton": 0.97}


def _compile(name, source, column):
    """Launches a case once in a worker process, which leaves its code in teenyc's or Triton's disk cache."""
    allow_device_descriptors()
    runner(source, CASES[name].work("full", "cuda"), column)()
    torch.cuda.synchronize()


def timed(name, source):
    work = CASES[name].work("full", "cuda")
    runs = {column: run for column in COLUMNS if (run := runner(source, work, column))}
    expected = work.expected()
    for column, run in runs.items():
        check(f"{name} by {column}", work, expected, run)
    return interleaved(runs)


def on_gpu(sources):
    jobs = [(*each, column) for each in sources.items() for column in COLUMNS if column != "torch"]
    # Forked before this process first uses CUDA. Each worker takes a share of the card's memory.
    with multiprocessing.get_context("fork").Pool(min(16, os.cpu_count())) as workers:
        workers.starmap(_compile, jobs, chunksize=1)
    allow_device_descriptors()
    rows, slow, over_twins = [], [], []
    for name, source in sources.items():
        times = timed(name, source)
        speeds = {column: taken / times["teenyc"] for column, taken in times.items()}
        cells = [f"{times[each]:.0f} ({speeds[each]:.2f}x)" if each in times else "" for each in COLUMNS[1:]]
        rows.append([f"`{name}`", f"{times['teenyc']:.0f}", *cells])
        slow += [
            f"{name} against {column}" for column, least in LEAST_SPEEDS.items() if speeds[column] < least
        ]
        over_twins.append(speeds["Triton"])
    print(markdown_table(["Case", *COLUMNS], rows))
    mean = statistics.geometric_mean(over_twins)
    print(f"\nOn {torch.cuda.get_device_name()}, the geometric mean is {mean:.3f}x the twins.")
    if slow:
        sys.exit(f"too slow: {', '.join(slow)}")


def main():
    sources = chosen_on_command_line(__doc__)
    if torch.cuda.device_count():  # `is_available` would start CUDA.
        return on_gpu(sources)
    for name, source in sources.items():
        work = CASES[name].work("small", "cpu")
        check(name, work, work.expected(), runner(source, work, "teenyc"))
    print("there is no GPU to time them on; their small launches are right on the CPU")


if __name__ == "__main__":
    main()
