"""Compares teenyc with an independent evaluation on many generated kernels."""

import argparse
import functools
import itertools
import math
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.devices import launch_on_cpu, launch_on_gpu
from tests.fuzz import compare
from tests.fuzz.generate import PASS_FAMILIES, TILE_FAMILIES, family_of
from tests.fuzz.summary import Summary
from tests.fuzz.workers import run_all

_SECONDS_TO_MINIMISE = 3600
_LAST_LINES = 8


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument_group("which kernels").add_argument
    add("--count", type=int, help="the default is 100, or every package")
    add("--seed", type=int, default=0, help="of the first kernel. From 1000000, they use teenyc's own forms")
    add("--seeds", type=int, nargs="+", help="exactly these")
    add("--families", nargs="+", choices=PASS_FAMILIES + TILE_FAMILIES, help="skip the seeds of the others")
    add("--seconds", type=float, default=math.inf, help="start no kernel after this long")

    add = parser.add_argument_group("what is done with each").add_argument
    add("--device", choices=["cpu", "native", "gpu"], default="cpu", help="cpu is the executor")
    add("--settings", nargs="+", choices=compare.SETTINGS, help="the default is all that suit the device")
    add("--one-setting", action="store_true", help="chosen by the seed, and most often the default options")
    add("--minimise", action="store_true", help="shrink each failing kernel")
    add(
        "--without", type=_workarounds, default=(), metavar="NAME[,NAME]", help="switch off these workarounds"
    )
    add("--arch", choices=["sm_80", "sm_90", "sm_100"], default="sm_90", help="where nothing is launched")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--faults", action="store_true", help="spoil each kernel, and expect native code to fault")
    add("--compile-only", action="store_true", help="compile the variant that the launch would get")
    add(
        "--drop-in",
        action="store_true",
        help="as teenygrad's compiler, often on other grids or buffers that meet",
    )
    add("--build-packages", type=Path, metavar="FOLDER", help="build a package, with one setting")
    add("--packages", type=Path, metavar="FOLDER", help="launch the packages that were built there")

    add = parser.add_argument_group("the run").add_argument
    add("--jobs", type=int, default=1)
    add("--patience", type=float, default=120, help="seconds after which a kernel counts as hung")
    add("--failures", type=Path, default=Path("build/fuzz"), help="where failing kernels go")
    add("--coverage", action="store_true", help="count the kernels with each feature, and for each pass")
    return parser


def _seeds(args):
    if args.seeds:
        return args.seeds
    if args.packages:
        built = sorted(int(path.name.removeprefix("seed_")) for path in args.packages.glob("seed_*"))
        seeds, count = (seed for seed in built if seed >= args.seed), args.count
    else:
        seeds, count = itertools.count(args.seed), 100 if args.count is None else args.count
    wanted = (seed for seed in seeds if not args.families or family_of(seed) in args.families)
    return list(itertools.islice(wanted, count))


def _way(args):
    """How to try a kernel, and what is said of the kernels that pass."""
    arch, verdict = int(args.arch.removeprefix("sm_")), f"agree on the {args.device.upper()}"
    launch = launch_on_gpu if args.device == "gpu" else launch_on_cpu
    if args.faults:
        return compare.NativeFault(), "fault safely"
    if args.compile_only:
        return compare.CompileOnly(arch), f"compile for {args.arch}"
    if args.drop_in:
        return compare.DropIn(args.device == "gpu", arch), f"in drop-in form {verdict}"
    if args.build_packages:
        return compare.BuildPackage(args.build_packages, arch), "are built"
    if args.packages:
        return compare.LaunchPackage(args.packages, launch), f"from packages {verdict}"
    return (
        (compare.Native(), "agree natively") if args.device == "native" else (compare.Launch(launch), verdict)
    )


def _workarounds(text):
    if unknown := set(text.split(",")) - set(compare.WORKAROUNDS):
        raise argparse.ArgumentTypeError(f"`{min(unknown)}` is not one of {', '.join(compare.WORKAROUNDS)}")
    return text.split(",")


def _spoils_the_gpu(outcome):
    """After an illegal address, say, every later call in that process fails too."""
    return bool(outcome.failure) and not outcome.kind.startswith(("wrong values", "CompileError"))


def _outcome(result, settings, way):
    if not result.loss:
        return result.value
    setting = " or ".join(settings or [compare.setting_of(result.seed, way)])
    problem = "\n".join([f"the worker {result.loss}", *result.stderr.splitlines()[-_LAST_LINES:]])
    return compare.failed(result.seed, compare.kernel_for(result.seed, way)[0], setting, problem)


def main(argv=None):
    parser = _parser()
    args = parser.parse_args(argv)
    if not (seeds := _seeds(args)):
        parser.error("that leaves no kernels")
    if args.faults and args.minimise:
        parser.error("--minimise cannot shrink a kernel that faults")
    if args.device == "native" and (
        args.compile_only or args.drop_in or args.build_packages or args.packages
    ):
        parser.error("--device native compiles and launches each kernel from its source")
    way, verdict = _way(args)
    modules = [compare.__name__] + ["torch"] * (args.device == "gpu")
    usual = compare.NATIVE_SETTINGS if args.faults or args.device == "native" else list(compare.SETTINGS)
    usual = compare.DROP_IN_SETTINGS if args.drop_in else usual
    settings = None if args.one_setting or args.build_packages or args.packages else args.settings or usual
    job = functools.partial(
        compare.check, way=way, settings=settings, minimises=args.minimise, without=args.without
    )
    summary, deadline = Summary(seeds, args.failures), time.monotonic() + args.seconds
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, seeds)
    patience = _SECONDS_TO_MINIMISE if args.minimise else args.patience
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TEENYC_CACHE_DIR=cache, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        for result in run_all(job, in_time, args.jobs, patience, modules, _spoils_the_gpu):
            summary.add(_outcome(result, settings, way))
    if args.coverage:
        summary.print_coverage()
    summary.print(verdict)
    return bool(summary.failed)


if __name__ == "__main__":
    sys.exit(main())
