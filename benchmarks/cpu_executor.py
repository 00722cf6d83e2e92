"""Times the CPU executor against Triton's interpreter, and measures what the sanitizer adds.

Usage: python benchmarks/cpu_executor.py KERNELS_FOLDER
"""

import argparse
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.

import torch
import triton
import triton.language as tl

import teenyc

ROUNDS = 7


@triton.jit
def update_twin(weights, gradient, count, rate, BLOCK_SIZE: tl.constexpr):
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    live = index < count
    tl.store(weights + index, tl.load(weights + index, live) - rate * tl.load(gradient + index, live), live)


@triton.jit
def linear_twin(
    x, w, bias, y, M, N, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    across = tl.cdiv(N, BLOCK_N)
    top, left = tl.program_id(0) // across * BLOCK_M, tl.program_id(0) % across * BLOCK_N
    inputs = tl.make_tensor_descriptor(x, [M, K], [K, 1], [BLOCK_M, BLOCK_K])
    weights = tl.make_tensor_descriptor(w, [N, K], [K, 1], [BLOCK_N, BLOCK_K])
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for depth in range(0, K, BLOCK_K):
        total = tl.dot(inputs.load([top, depth]), weights.load([left, depth]).T, total)
    columns = left + tl.arange(0, BLOCK_N)
    total += tl.load(bias + columns, columns < N, 0)[None, :]
    tl.make_tensor_descriptor(y, [M, N], [N, 1], [BLOCK_M, BLOCK_N]).store([top, left], total)


class Case(NamedTuple):
    name: str
    launches: dict[str, Callable[[], object]]
    output: torch.Tensor
    expected: torch.Tensor
    tensor_bytes: int


def both_ways(path, name):
    return {
        "executor": getattr(teenyc.load(path, cpu="reference"), name),
        "sanitizer": getattr(teenyc.load(path, sanitize=True), name),
    }


def update_case(folder, block, count=2**20):
    weights, gradient = torch.randn(2, count)
    kernels = both_ways(folder / "muon.rs", "muon_update") | {"triton": update_twin}
    launches = {
        who: partial(kernel[(count // block,)], weights, gradient, count, 0.25, BLOCK_SIZE=block)
        for who, kernel in kernels.items()
    }
    expected = weights.double() - 0.25 * gradient.double()
    return Case(f"`muon_update` 2^20, block {block}", launches, weights, expected, 2 * weights.nbytes)


def linear_case(folder, tile, size=512):
    (x, w, y), bias = torch.randn(3, size, size), torch.randn(size)
    grid, blocks = (
        (size // tile[0] * size // tile[1],),
        dict(zip(["BLOCK_M", "BLOCK_N", "BLOCK_K"], tile, strict=True)),
    )
    args = (x, w, bias, y, size, size, size)
    launches = {
        who: partial(kernel[grid], *args, *(size, 1) * 3, USE_BIAS=True, GROUP_M=8, **blocks)
        for who, kernel in both_ways(folder / "linear.rs", "linear_forward").items()
    }
    launches["triton"] = partial(linear_twin[grid], *args, **blocks)
    expected = x.double() @ w.double().T + bias
    return Case(
        f"`linear_forward` 512³, tile {'x'.join(map(str, tile))}", launches, y, expected, 3 * x.nbytes
    )


def check(case):
    initial = case.output.clone()
    for who, launch in case.launches.items():
        case.output.copy_(initial)
        launch()
        error = (case.output - case.expected).abs().max() / case.expected.abs().max()
        if not error < 1e-5:
            raise SystemExit(f"{case.name}: {who} is off by {error:.1e}")


def milliseconds(case):
    times = {who: [] for who in case.launches}
    for _ in range(ROUNDS):
        for who, launch in case.launches.items():
            start = time.perf_counter()
            launch()
            times[who].append(1e3 * (time.perf_counter() - start))
    return {who: statistics.median(samples) for who, samples in times.items()}


def peak_megabytes(launch):
    tracemalloc.start()
    launch()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds teenygrad's muon.rs and linear.rs")
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    cases = [update_case(folder, block) for block in (1024, 4096)]
    cases += [linear_case(folder, tile) for tile in ((32, 32, 32), (64, 64, 32), (128, 128, 64))]
    print(
        f"Triton {triton.__version__}; medians of {ROUNDS} interleaved runs. Memory is the peak allocated.\n"
    )
    print("| Kernel | Triton | Executor | Speed-up | Sanitizer's cost | Tensors | Memory | With sanitizer |")
    print("|---" * 8 + "|")
    for case in cases:
        check(case)
        ms = milliseconds(case)
        cells = [
            *(case.name, f"{ms['triton']:.0f} ms", f"{ms['executor']:.1f} ms"),
            *(f"{ms[who] / ms['executor']:.1f}x" for who in ("triton", "sanitizer")),
            f"{case.tensor_bytes / 1e6:.1f} MB",
            *(f"{peak_megabytes(case.launches[who]):.1f} MB" for who in ("executor", "sanitizer")),
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
