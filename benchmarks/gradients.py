"""Times derived backward kernels beside torch's, and attention's beside the hand-written one.

python -m benchmarks.gradients KERNELS [--only REGEX] [--cpu] [--threads N]

Attention's sizes are its heads, length and head size, then its two blocks, warps and stages.
"""

from benchmarks.cpu import peers  # noqa: F401  # isort: skip

import argparse
import multiprocessing
import sys
import time
from functools import partial
from pathlib import Path

import torch

import teenyc
from benchmarks import timing
from benchmarks.ahead import launch_of
from benchmarks.command_line import only_matcher
from benchmarks.cpu import timing as cpu_timing
from benchmarks.cpu.memory import keep_freed_memory
from benchmarks.gradient_cases import ON_CPU, ON_GPU, attention, run
from benchmarks.profiles import ARCH
from teenyc.ir import expr
from teenyc.ir.dtypes import DTYPES

_BARS = {"cuda": 0.85, "cpu": 0.7, attention: 0.5}


def built(folder, case, device):
    build, dtype, sizes = case
    torch.manual_seed(0)
    return build(folder, partial(torch.randn, device=device, dtype=dtype), *sizes)


def _compiled(kernel, *launch):
    """The launch's variant for an H100, and the bytes of scratch memory that it takes."""
    config, leaves = launch_of(kernel, *launch)
    variant = kernel._code.variant(config, leaves, ARCH)
    sizes = (
        expr.evaluate(count, leaves) * DTYPES[dtype].bits // 8 for _, dtype, count in variant.plan.scratch
    )
    return variant, sum(sizes)


def _compile(folder, name):
    """Compiles a case into the disk cache, in a worker process. Gives its name, and a summary of its plan."""
    try:
        build, dtype, sizes = ON_GPU[name]
        work = built(folder, ON_GPU[name], "meta")
        variant, scratch = _compiled(*work.derived)
        said = f"{len(variant.plan.steps)} step(s), {scratch / 1e6:.1f} MB of scratch"
        if build is attention:
            longer = built(folder, (build, dtype, (sizes[0], 10 * sizes[1], *sizes[2:])), "meta")
            said += f", {_compiled(*longer.derived)[1] / 1e6:.1f} MB at ten times the length"
        for launch in (work.forward, *work.peer_launches):
            _compiled(*launch)
    except teenyc.TeenycError as error:
        said = str(error).splitlines()[0]
    return name, said


def _compiled_in_turn(folder, names):
    """The workers are forked before this process first uses CUDA."""
    with multiprocessing.get_context("fork").Pool(max(1, multiprocessing.cpu_count() - 1)) as workers:
        yield from workers.imap_unordered(partial(_compile, folder), names)


def check(work):
    for gradient in work.gradients:
        gradient.fill_(torch.nan)
    run(work.forward, work.derived)
    for place, (found, expected) in enumerate(zip(work.gradients, work.expected(), strict=True), 1):
        if not (error := timing.relative_error(found[: len(expected)], expected)) <= work.tolerance:
            raise AssertionError(f"gradient {place} is off by {error:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernels", type=Path, help="the folder of teenygrad's reference kernels")
    parser.add_argument(
        "--only", default="", help="a regular expression for the work, such as norm.*bfloat16"
    )
    parser.add_argument("--cpu", action="store_true", help="as native code")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no row after this long")
    cpu_timing.add_threads_option(parser)
    options, began = parser.parse_args(), time.monotonic()
    cases, device = (ON_CPU, "cpu") if options.cpu else (ON_GPU, "cuda")
    if not (names := [*filter(only_matcher(parser, options.only), cases)]):
        parser.error("--only matches nothing")
    if not options.kernels.is_dir():
        parser.error(f"{options.kernels} is no folder")
    if options.cpu:
        cpu_timing.use_threads(options.threads)
        keep_freed_memory()
        print(cpu_timing.machine() + "\n")
        ready, interleaved = ((name, "") for name in names), cpu_timing.interleaved
    elif torch.cuda.device_count():  # `is_available` would start CUDA.
        torch.backends.cuda.matmul.allow_tf32 = True  # As `linear_forward` asks.
        ready, interleaved = _compiled_in_turn(options.kernels, names), timing.interleaved
    else:
        parser.error("there is no GPU: pass --cpu")

    print(timing.markdown_table(["Work", "Derived, µs", "Peer, µs", "Speed", "Plan"], []), flush=True)
    missed = dict.fromkeys(names)
    for name, plan in ready:
        if time.monotonic() - began > options.seconds:
            break
        try:
            check(work := built(options.kernels, cases[name], device))
            ours, theirs = interleaved({"derived": partial(run, work.derived), "peer": work.peer()}).values()
        except (AssertionError, RuntimeError, teenyc.TeenycError) as error:
            print(f"| {name} | {str(error).splitlines()[0]} | | | {plan} |", flush=True)
            continue
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f}x | {plan} |", flush=True)
        if theirs / ours >= _BARS.get(cases[name][0], _BARS[device]):
            del missed[name]
    if missed:
        sys.exit(f"under their bar, or not timed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
