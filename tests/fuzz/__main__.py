"""Compares teenyc with an independent evaluation on many generated kernels."""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.devices import launch_on_cpu, launch_on_gpu
from tests.fuzz.compare import SETTINGS
from tests.fuzz.watchdog import check_in_time


def print_counts(title, counts):
    print(f"\n{title}")
    for name, count in sorted(counts.items()):
        print(f"{count:8}  {name}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first kernel; the others follow it")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--minimise", action="store_true", help="shrink each failing kernel")
    parser.add_argument("--failures", type=Path, default=Path("build/fuzz"), help="where failing kernels go")
    args = parser.parse_args()

    launch = launch_on_gpu if args.device == "gpu" else launch_on_cpu
    job = functools.partial(check_in_time, launch=launch, settings=args.settings, minimises=args.minimise)
    features, passes, failed = Counter(), Counter(), 0
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(args.jobs, context) as workers:
        os.environ["TEENYC_CACHE_DIR"] = cache
        for outcome in workers.map(job, range(args.seed, args.seed + args.count)):
            features.update(outcome.features)
            passes.update(outcome.passes)
            if outcome.failure:
                failed += 1
                args.failures.mkdir(parents=True, exist_ok=True)
                path = args.failures / f"{outcome.seed}.rs"
                path.write_text(outcome.failure)
                print(f"{path}: {outcome.failure.splitlines()[1].removeprefix('// ')}", flush=True)
    print_counts("Kernels with each shape", features)
    print_counts("Kernels on which each pass fired", passes)
    print(f"\n{args.count - failed} of {args.count} kernels agree on the {args.device.upper()}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
