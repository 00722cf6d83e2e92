"""Times the host's side of a launch, beside `@triton.jit`.

python -m benchmarks.launch FOLDER
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path

import torch

import teenyc
from benchmarks import twins
from benchmarks.timing import markdown_table, relative_error

_BATCHES, _BATCH_SIZE = 20, 200


def update(kernel, sizes=None, grid=(8,), **consts):
    w, g = torch.randn(2**20, device="cuda"), torch.randn(2**20, device="cuda")
    expected = w[:1000].double() - 0.01 * g[:1000].double()
    kernel[grid](w, g, 1000, 0.01, **consts)
    assert relative_error(w[:1000], expected) < 1e-5
    if sizes:
        return lambda: kernel[((n := next(sizes)) // 128,)](w, g, n, 0.01, BLOCK_SIZE=128)
    if consts:
        return lambda: kernel[grid](w, g, 1000, 0.01, BLOCK_SIZE=128)
    return lambda: kernel[grid](w, g, 1000, 0.01)


def dropout(kernel):
    x, y, seeds = torch.randn(1000, device="cuda"), torch.empty(1000, device="cuda"), itertools.count()

    def launch():
        kernel[(8,)](x, y, 1000, next(seeds), BLOCK=128)

    masks = set()
    for _ in range(8):
        launch()
        assert torch.equal(y, 2 * x * (y != 0)) and 400 < y.count_nonzero() < 600
        masks.add(tuple((y != 0).tolist()))
    assert len(masks) == 8
    return launch


def linear(kernel, buffers):
    """With several sets of buffers, each launch has descriptors for other addresses than the last."""
    sets = [
        [torch.randn(*shape, device="cuda") for shape in ((64, 64), (64, 64), (64,), (64, 64))]
        for _ in range(buffers)
    ]
    turns = itertools.cycle(sets)

    def launch():
        x, w, b, y = next(turns)
        kernel[(2,)](
            x, w, b, y, 64, 64, 64, 64, 1, 64, 1, 64, 1,
            USE_BIAS=True, BLOCK_M=32, BLOCK_N=64, BLOCK_K=32, GROUP_M=8,
        )  # fmt: skip

    for x, w, b, y in sets:
        launch()
        assert relative_error(y, x.double() @ w.double().T + b) < 3e-3
    return launch


def host_microseconds(launches):
    """The median of batches, taken in turns. A batch is too short to fill the GPU's queue."""
    times = [[] for _ in launches]
    for _ in range(_BATCHES):
        for launch, each in zip(launches, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_BATCH_SIZE):
                launch()
            each.append(1e6 * (time.perf_counter() - start) / _BATCH_SIZE)
    return [statistics.median(each) for each in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the reference kernels")
    folder = parser.parse_args().folder
    twins.allow_device_descriptors()
    updates = teenyc.load(folder / "muon.rs").muon_update, twins.muon_update
    linears = teenyc.load(folder / "linear.rs").linear_forward, twins.linear_forward
    dropouts = teenyc.load(Path(__file__).with_name("kernels") / "dropout.rs").dropout, twins.dropout

    def grid(named):
        return (-(-named["n_elements"] // named["BLOCK_SIZE"]),)

    tuned = updates[0].tune(BLOCK_SIZE=[128, 256], key=["n_elements"])
    cases = {
        "`muon_update`": [update(kernel, BLOCK_SIZE=128) for kernel in updates],
        "`muon_update`, with a grid function": [
            update(kernel, grid=grid, BLOCK_SIZE=128) for kernel in updates
        ],
        "`muon_update`, tuned, with a grid function": [
            update(tuned, grid=grid),
            update(updates[1], grid=grid, BLOCK_SIZE=128),
        ],
        "`muon_update`, a new length and grid each time": [
            update(kernel, itertools.count(1024, 128), BLOCK_SIZE=128) for kernel in updates
        ],
        "dropout, a new seed each time": [dropout(kernel) for kernel in dropouts],
        "`linear_forward`": [linear(kernel, 1) for kernel in linears],
        "`linear_forward`, other buffers each time": [linear(kernel, 2) for kernel in linears],
    }
    rows = []
    for name, launches in cases.items():
        ours, theirs = host_microseconds(launches)
        rows.append([name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"])
    print(markdown_table(["Launch", "teenyc (µs)", "`@triton.jit` (µs)", "Ratio"], rows))


if __name__ == "__main__":
    main()
