"""Compares derived kernels with finite differences, on many generated kernels."""

import argparse
import functools
import itertools
import math
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.devices import launch_natively, launch_on_cpu, launch_on_gpu
from tests.fuzz.compare import failed
from tests.fuzz.gradients import compare
from tests.fuzz.summary import Summary
from tests.fuzz.workers import run_all

_LAUNCHES = {"cpu": launch_on_cpu, "native": launch_natively, "gpu": launch_on_gpu}


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.gradients", description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=100)
    add("--seed", type=int, default=0, help="of the first kernel")
    add("--seeds", type=int, nargs="+", help="exactly these")
    add("--families", nargs="+", choices=compare.FAMILIES, help="skip the seeds of the others")
    add("--seconds", type=float, default=math.inf, help="start no kernel after this long")
    add("--device", choices=_LAUNCHES, default="cpu", help="of the derived kernel. cpu is the executor")
    add("--dtype", choices=["float64", "float32"], default="float64", help="of the derived kernel")
    add("--jobs", type=int, default=1)
    add("--patience", type=float, default=120, help="seconds after which a kernel counts as hung")
    add("--failures", type=Path, default=Path("build/fuzz-gradients"), help="where failing kernels go")
    add("--coverage", action="store_true", help="count the kernels with each feature")
    return parser


def _spoils_the_gpu(outcome):
    return bool(outcome.failure) and "gradient" not in outcome.kind


def main(argv=None):
    args = _parser().parse_args(argv)
    families = args.families or compare.FAMILIES
    wanted = (seed for seed in itertools.count(args.seed) if compare.family_of(seed) in families)
    seeds = args.seeds or list(itertools.islice(wanted, args.count))
    job = functools.partial(compare.check, launch=_LAUNCHES[args.device], dtype=args.dtype)
    summary, deadline = Summary(seeds, args.failures, compare.family_of), time.monotonic() + args.seconds
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, seeds)
    modules = [compare.__name__] + ["torch"] * (args.device == "gpu")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TEENYC_CACHE_DIR=cache, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        for seed, outcome, loss, stderr in run_all(
            job, in_time, args.jobs, args.patience, modules, _spoils_the_gpu
        ):
            summary.add(
                outcome or failed(seed, compare.generate(seed), "", f"the worker {loss}\n{stderr[-999:]}")
            )
    if args.coverage:
        summary.print_coverage()
    summary.print("have no wrong gradient")
    apart = sum(map(len, summary.notices.values()))
    print(
        f"{apart} of those were refused or not compared. The workers took {summary.seconds.total():.0f} CPU-seconds"
    )
    return bool(summary.failed)


if __name__ == "__main__":
    sys.exit(main())
