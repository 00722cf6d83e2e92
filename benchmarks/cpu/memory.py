"""Times kernels that memory bounds beside torch, in f32, each with the constants that teenygrad launches it with.

python -m benchmarks.cpu.memory KERNELS [--teenygrad CHECKOUT] [--threads N] [--only NAME] [--unseen]

Torch writes to `out=`, but for its layer norm, which allocates. Freed memory is kept, so that it pays no page faults.
"""

import argparse
import ctypes
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

import teenyc
from benchmarks import workloads
from benchmarks.command_line import only_matcher
from benchmarks.cpu.corpus_cases import SOURCES
from benchmarks.cpu.timing import add_threads_option, interleaved, machine, use_threads
from benchmarks.timing import markdown_table
from benchmarks.workloads import NAN, Workload, bias_add, flatten, muon_update

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def frob_norm_sq(power, extra=0):
    """On a CPU, torch's `dot` is far quicker than its norm."""
    workload = workloads.muon_frob_norm_sq(power, extra)
    x = workload.arguments[0]
    return replace(workload, with_torch=partial(torch.dot, x, x), tolerance=1e-5)


def softmax(rows, n):
    x, y = torch.randn(rows, n), torch.empty(rows, n)
    return Workload(
        "nn/activation/softmax", "softmax_forward", f"{rows}x{n}", (x, y, rows, n), lambda **_: rows,
        {"BLOCK_SIZE": n}, [], [(y, NAN, x.double().softmax(1))], lambda: torch.softmax(x, 1, out=y),
        traffic=2 * x.nbytes,
    )  # fmt: skip


def layer_norm(rows, n):
    x, y, (weight, bias), statistics_ = (
        torch.randn(rows, n),
        torch.empty(rows, n),
        torch.randn(2, n),
        torch.empty(2, rows),
    )
    expected = functional.layer_norm(x.double(), [n], weight.double(), bias.double())
    return Workload(
        "nn/norm/layernorm", "layer_norm_forward", f"{rows}x{n}", (x, y, weight, bias, *statistics_, rows, n, 1e-5),
        lambda **_: rows, {"BLOCK_N": 256}, [], [(y, NAN, expected)],
        lambda: torch.native_layer_norm(x, [n], weight, bias, 1e-5), traffic=2 * x.nbytes,
    )  # fmt: skip


def gelu(power, extra=0):
    n = 2**power + extra
    x, y = torch.randn(n), torch.empty(n)
    return Workload(
        "nn/activation/gelu", "gelu_forward", f"2^{power}" + f"+{extra}" * bool(extra), (x, y, n),
        lambda BLOCK_SIZE: -(-n // BLOCK_SIZE), {"BLOCK_SIZE": 128}, [],
        [(y, NAN, functional.gelu(x.double(), approximate="tanh"))],
        lambda: functional.gelu(x, approximate="tanh", out=y), traffic=2 * x.nbytes,
    )  # fmt: skip


_WAYS = ("forward", "backward")


def _reference(ranges, biases, matrices):
    return [
        *(partial(make, *size) for make in (muon_update, frob_norm_sq) for size in ranges),
        *(partial(bias_add, way, *shape) for shape in biases for way in _WAYS),
        *(
            partial(flatten, way, order, *size)
            for size in matrices
            for order in ("row", "column")
            for way in _WAYS
        ),
    ]


def _corpus(softmaxes, norms, ranges):
    groups = ((softmax, softmaxes), (layer_norm, norms), (gelu, ranges))
    return [partial(make, *size) for make, sizes in groups for size in sizes]


# Each kernel has tensors of 50 MB or more, and ones of 2 to 4 MB that stay in the last cache.
TUNED_ON = (
    _reference(
        [(24,), (20,)],
        [
            (16, 256, 3136),
            (1, 32, 409600),
            (128, 2048, 49),
            (4, 64, 3136),
            (50176, 256),
            (131072, 100),
            (4096, 128),
        ],
        [(4096,), (1024,)],
    ),
    _corpus(
        [(16384, 1024), (131072, 128), (1024, 1024)],
        [(4096, 4096), (16384, 768), (1024, 768)],
        [(24,), (20,)],
    ),
)
UNSEEN = (
    _reference(
        [(23, 12345), (15, 1)],
        [(37, 96, 3025), (300, 640, 25), (3, 3, 100003), (9, 40, 196),
         (1000003, 3), (77777, 130), (50, 20000), (999, 17)],
        [(3001, 3333), (250, 300), (400000, 12)],
    ),
    _corpus([(300, 32768), (400000, 16), (999, 64)], [(1500, 5000), (100000, 50), (77, 333)], [(23, 777), (14, 3)]),
)  # fmt: skip


def keep_freed_memory():
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernels", type=Path, help="the folder of teenygrad's reference kernels")
    parser.add_argument("--teenygrad", type=Path, help="a checkout, for its softmax, layer norm and GELU")
    parser.add_argument(
        "--only", default="", help="a regular expression for the work, such as softmax or bias_add"
    )
    parser.add_argument(
        "--unseen", action="store_true", help="odd shapes, which the schedules were not tuned on"
    )
    add_threads_option(parser)
    options = parser.parse_args()
    is_wanted = only_matcher(parser, options.only)
    folders = [options.kernels, *([options.teenygrad / SOURCES] if options.teenygrad else [])]
    for folder in folders:
        if not folder.is_dir():
            parser.error(f"{folder} is no folder")
    use_threads(options.threads)
    keep_freed_memory()
    torch.manual_seed(0)
    print(machine() + "\n\n" + markdown_table(["Work", "teenyc, µs", "torch, µs", "Speed-up", "GB/s"], []))
    ratios = []
    for folder, makers in zip(folders, UNSEEN if options.unseen else TUNED_ON, strict=False):
        for make in (make for make in makers if is_wanted(f"{make.func.__name__} {make.args}")):
            work = workloads.placed(make, "cpu")
            launch = work.launcher(
                getattr(teenyc.load(folder / f"{work.file}.rs", cpu="native"), work.kernel), {}
            )
            work.check(launch)
            ours, theirs = interleaved({"teenyc": launch, "torch": work.with_torch}).values()
            ratios.append(theirs / ours)
            cells = f"{ours:.0f} | {theirs:.0f} | {ratios[-1]:.2f}x | {work.traffic / ours / 1e3:.0f}"
            print(f"| `{work.kernel}` {work.shape} | {cells} |", flush=True)
    if not ratios:
        parser.error("--only matches nothing")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, and at least {min(ratios):.2f}x.")


if __name__ == "__main__":
    main()
