"""Times launches on the CPU against one another, all on the same number of threads."""

import os
import platform
import statistics
import time
from pathlib import Path

import torch

_ROUNDS = 7
_TURN_SECONDS = 0.004
_REST_SECONDS = 0.01
_LONG_SECONDS = 0.02
"""A longer launch needs none before it to warm the caches and wake the threads."""


def add_threads_option(parser):
    cores = len(os.sched_getaffinity(0))
    parser.add_argument(
        "--threads", type=int, default=cores, help=f"for teenyc and its peers (default {cores})"
    )


def use_threads(count):
    """Comes before the first launch, which starts teenyc's pool."""
    os.environ["TEENYC_NUM_THREADS"] = str(count)
    torch.set_num_threads(count)


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
    return f"{name}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"


def _seconds(launch, repeats):
    """One thread is timed by its own clock, which leaves out the turns of other processes."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    for _ in range(repeats):
        launch()
    return (clock() - start) / repeats


def interleaved(launches, rounds=_ROUNDS):
    """The microseconds that each named launch takes: the median of its turns, of a few milliseconds or one launch."""
    repeats, is_long = {}, {}
    for name, launch in launches.items():
        # A kernel's first launch compiles it, and its second prepares a quicker way in.
        once = min(_seconds(launch, 1) for _ in range(3))
        repeats[name] = max(1, min(2000, round(_TURN_SECONDS / once)))
        is_long[name] = once > _LONG_SECONDS
    times = {name: [] for name in launches}
    for _ in range(rounds):
        for name, launch in launches.items():
            # The last one's threads spin for a while, on the cores that this needs.
            if torch.get_num_threads() > 1:
                time.sleep(_REST_SECONDS)
            if not is_long[name]:
                launch()
            times[name].append(1e6 * _seconds(launch, repeats[name]))
    return {name: statistics.median(each) for name, each in times.items()}
