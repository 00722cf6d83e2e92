"""Times the reference kernels' matrix products at teenygrad's own constants, untuned, beside cuBLAS.

python -m benchmarks.products FOLDER [--only REGEX] [--without-layers]
"""

import argparse
import multiprocessing
import statistics
from functools import cache, partial
from pathlib import Path

import torch
import triton

import teenyc
from benchmarks import workloads
from benchmarks.command_line import only_matcher
from benchmarks.timing import interleaved, markdown_table, relative_error
from teenyc import nn

# M x N x K. The cost model was fitted on other shapes, but for a few squares.
SQUARE = [(n, n, n) for n in (256, 512, 1024, 2048, 3072, 4096, 8192)]
LAYERS = [(8192, 2304, 768), (8192, 768, 3072), (2048, 14336, 4096), (2048, 4096, 14336)]
LAYERS += [(512, 6144, 4096), (1024, 50304, 768), (192, 5120, 5120)]
FEW_ROWS = [(1, 4096, 4096), (1, 28672, 8192), (4, 1024, 1024), (16, 4096, 14336)]
FEW_ROWS += [(16, 6144, 4096), (32, 14336, 4096), (64, 4096, 4096)]
LONG_SUMS = [(64, 64, 262144), (128, 256, 65536), (512, 512, 32768), (768, 768, 8192)]
ODD = [(1000, 1000, 1000), (4095, 4097, 4099), (777, 3001, 1234), (2176, 2176, 4104)]
ODD += [(7, 50257, 768), (33, 1025, 4095), (100000, 10, 784)]
FORWARD = SQUARE + LAYERS + FEW_ROWS + LONG_SUMS + ODD
BACKWARD = [(256, 256, 256), (1024, 1024, 1024), (4096, 4096, 4096), (8192, 4096, 1024), (8192, 768, 3072)]
BACKWARD += [(512, 6144, 4096), (64, 4096, 4096), (65536, 256, 128), (777, 3001, 1234), (128, 10, 784)]
# Whether the columns are multiplied with one another, and the matrix's shape.
GRAM = [(False, 256, 256), (False, 768, 768), (False, 768, 3072), (True, 3072, 768), (False, 2048, 2048)]
GRAM += [(True, 2048, 2048), (False, 4096, 4096), (False, 128, 16384), (False, 1001, 1537), (True, 5000, 300)]

TABLES = {
    "`linear_forward`, bf16": [partial(workloads.linear_forward, *each, torch.bfloat16) for each in FORWARD],
    "`linear_forward`, TF32": [partial(workloads.linear_forward, *each) for each in FORWARD],
    "`linear_backward`, TF32": [partial(workloads.linear_backward, *each) for each in BACKWARD],
    "`muon_ns_xtx`, IEEE": [partial(workloads.muon_ns_xtx, *each) for each in GRAM],
}
load = cache(teenyc.load)


def checked_launches(folder, with_layers, make):
    work = make()
    torch.backends.cuda.matmul.allow_tf32 = work.tf32
    launches = {"kernel": work.launcher(getattr(load(folder / f"{work.file}.rs"), work.kernel), {})}
    work.check(launches["kernel"])
    if with_layers and work.kernel == "linear_forward":
        launches["layer"] = partial(nn.functional.linear, *work.arguments[:3])
        if not (error := relative_error(launches["layer"](), work.results[0][2])) <= work.tolerance:
            raise AssertionError(f"`nn.functional.linear` {work.shape} is off by {error:.1e}")
    return work, launches


def compile_into_cache(*case):
    checked_launches(*case)
    torch.cuda.empty_cache()


def speeds(*case):
    """The shape, cuBLAS's time, and each of ours as a share of its speed."""
    work, launches = checked_launches(*case)
    times = interleaved(launches | {"torch": work.with_torch})
    return work.shape, times["torch"], [times["torch"] / times[name] for name in launches]


def report(title, rows):
    columns = list(zip(*(ratios for _, _, ratios in rows), strict=True))
    lines = [[shape, f"{time:.1f}", *(f"{ratio:.2f}x" for ratio in ratios)] for shape, time, ratios in rows]
    for name, summary in (("geometric mean", statistics.geometric_mean), ("least", min)):
        lines.append([name, "", *(f"{summary(column):.2f}x" for column in columns)])
    header = [title, "torch (µs)", "teenyc", "`nn.functional.linear`"]
    print(markdown_table(header[: 2 + len(columns)], lines), end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds linear.rs and muon.rs")
    parser.add_argument("--only", default="", help="a regular expression for the tables' titles")
    parser.add_argument("--without-layers", action="store_true", help="leaves out `nn.functional.linear`")
    args = parser.parse_args()
    tables = {
        title: [(args.folder, not args.without_layers, make) for make in makers]
        for title, makers in TABLES.items()
        if only_matcher(parser, args.only)(title)
    }
    # Compiling takes far longer than timing. The workers are forked before this process starts CUDA.
    with multiprocessing.get_context("fork").Pool(min(12, multiprocessing.cpu_count())) as workers:
        workers.starmap(compile_into_cache, [case for cases in tables.values() for case in cases], 1)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n")
    for title, cases in tables.items():
        report(title, [speeds(*case) for case in cases])


if __name__ == "__main__":
    main()
