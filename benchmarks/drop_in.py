"""Times the reference kernels as teenygrad gets and launches them, beside their Python Triton twins.

python -m benchmarks.drop_in FOLDER [--only REGEX]
"""

import argparse
import multiprocessing
import statistics
import sys
from functools import partial
from pathlib import Path

import torch
import triton

import teenyc
from benchmarks import twins, workloads
from benchmarks.ahead import launch_of
from benchmarks.command_line import only_matcher
from benchmarks.foreign_launch import ForeignKernel
from benchmarks.profiles import ARCH
from benchmarks.timing import interleaved, markdown_table
from benchmarks.workloads import placed
from teenyc.driver import compile_for_foreign_host

L2_BYTES = 50 * 2**20
PTX_VERSION = 87
LEAST_MEAN, LEAST_RATIO, LEAST_OF_A_PRODUCT = 3.5, 0.97, 2.0
_SMALL_BIASES = [(64, 128), (32, 4096), (4096, 64), (4, 64, 196), (32, 64, 196), (16, 64, 784)]
WORKLOADS = [
    *(make for make in workloads.WORKLOADS if make is not workloads.muon_ns_step),
    # These are outside the mean. In the small ones, the guards are much of the time.
    partial(workloads.bias_add, "forward", 802816, 32),
    *(partial(workloads.bias_add, "forward", *shape) for shape in _SMALL_BIASES),
    partial(workloads.linear_forward, 1024, 1024, 1024),
]
_BAR_OF_PRODUCTS = "`linear_forward` 4096x4096x4096 tf32"


def built(function):
    """What `ForeignKernel` takes. Loading it here leaves it in the driver's own cache."""
    (binary,) = compile_for_foreign_host(function, ARCH, PTX_VERSION).variant.binaries
    parts = binary, [str(param.dtype) for param in function.params]
    if torch.cuda.is_available():
        ForeignKernel(*parts)
    return parts


def _instance(folder, make):
    work = placed(make, "meta")
    kernel = getattr(teenyc.load(folder / f"{work.file}.rs"), work.kernel)
    config, _ = launch_of(kernel, work.grid(**work.upstream), work.arguments, work.upstream)
    return (work.kernel, config), kernel._code._job(config, ARCH).function


def _build(folder, make):
    return built(_instance(folder, make)[1])


def kernels_for(folder, makers):
    """Each instance is compiled once, on every core. It must come before the process first uses CUDA."""
    keys = [_instance(folder, make)[0] for make in makers]
    distinct = dict(zip(keys, makers, strict=True))
    with multiprocessing.get_context("fork").Pool(len(distinct)) as workers:
        building = workers.map_async(partial(_build, folder), distinct.values())
        twins.allow_device_descriptors()
        for work in (make() for make in makers):  # Triton compiles the twins meanwhile.
            if work.has_twin:
                work.launcher(getattr(twins, work.kernel), {})()
        parts = dict(zip(distinct, building.get(), strict=True))
    return [ForeignKernel(*parts[key]) for key in keys]


def measure(work, kernel):
    """Ours, and the twin's if Triton takes the strides."""
    kernels = {"teenyc": kernel} | ({"twin": getattr(twins, work.kernel)} if work.has_twin else {})
    launches = {name: work.launcher(each, {}) for name, each in kernels.items()}
    for launch in launches.values():
        work.check(launch)
    times = interleaved(launches)
    return times["teenyc"], times.get("twin")


def _name(make):
    work = placed(make, "meta")
    return f"{work.kernel} {work.shape}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "folder", type=Path, help="holds linear.rs, flatten.rs, channel_bias_add.rs and muon.rs"
    )
    parser.add_argument("--only", default="", help="a regular expression for rows such as `muon_update 2^26`")
    arguments = parser.parse_args()
    is_wanted = only_matcher(parser, arguments.only)
    if not (makers := [make for make in WORKLOADS if is_wanted(_name(make))]):
        parser.error("--only matches nothing")
    kernels = kernels_for(arguments.folder, makers)
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}. Times in µs.\n")
    print(markdown_table(["Work", "Grid", "Triton", "teenyc", "Speed-up"], []))
    streaming, misses = [], []
    for make, kernel in zip(makers, kernels, strict=True):
        work = make()
        (ours, twin), name = measure(work, kernel), f"`{work.kernel}` {work.shape}"
        grid = "x".join(map(str, work.grid(**work.upstream)))
        theirs, ratio = (f"{twin:.1f}", f"{twin / ours:.2f}x") if twin else ("refused", "")
        print(f"| {name} | {grid} | {theirs} | {ours:.1f} | {ratio} |", flush=True)
        if twin and work.traffic > L2_BYTES and make in workloads.WORKLOADS:
            streaming.append(twin / ours)
            misses += [name] * (twin / ours < LEAST_RATIO)
        misses += [name] * (name == _BAR_OF_PRODUCTS and twin / ours < LEAST_OF_A_PRODUCT)
    if streaming:
        mean = statistics.geometric_mean(streaming)
        print(
            f"\n{len(streaming)} memory-bound rows over 50 MB: {mean:.2f}x in the mean, at least {min(streaming):.2f}x"
        )
        misses += ["the mean"] * (mean < LEAST_MEAN and not arguments.only)
    if misses:
        sys.exit(f"too slow: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
