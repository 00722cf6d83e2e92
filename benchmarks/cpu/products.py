"""Matrix products on the CPU, beside the fastest of torch on MKL, torch on oneDNN, and NumPy on OpenBLAS.

`linear_forward` has teenygrad's constants and a bias, which NumPy is spared. The other rows are teenyc.nn's `matmul`.
"""

from benchmarks.cpu import peers  # isort: skip

import argparse
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import teenyc
from benchmarks.command_line import only_matcher
from benchmarks.cpu import timing

UPSTREAM = {"USE_BIAS": True, "BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 32, "GROUP_M": 8}
LINEAR = [
    *((side,) * 3 for side in (256, 512, 1024, 2048)),
    *((rows, *weights) for weights in ((1024, 1024), (4096, 4096)) for rows in (1, 2, 4, 8, 16)),
]
OTHERS = [
    # Rows, columns, depth; whether each operand is row-major (C) or column-major (F); the dtype.
    *((333, 777, 555, orders, "f32") for orders in ("CC", "CF", "FC", "FF")),
    (48, 48, 48, "CC", "f32"),
    (40, 5000, 1100, "CF", "f32"),
    (3, 2500, 1300, "CC", "f32"),
    (11, 2500, 1300, "CF", "f32"),
    (20000, 10, 300, "CC", "f32"),
    (20000, 50, 50, "CC", "f32"),
    (100000, 3, 3, "CC", "f32"),
    (1500, 1500, 1, "CC", "f32"),
    (1500, 1500, 12, "CF", "f32"),
    (6, 6, 300000, "CF", "f32"),
    (20, 30, 100000, "FC", "f32"),
    (100, 100, 20000, "FC", "f32"),
    (600, 700, 800, "CF", "bf16"),
    (1, 4000, 4000, "CF", "bf16"),
    (600, 700, 800, "CC", "f16"),
]
DTYPES = {"f32": (torch.float32, 1e-5), "f16": (torch.float16, 2e-3), "bf16": (torch.bfloat16, 2e-2)}


def linear_forward(kernel, m, n, k):
    x, w, b, y = torch.randn(m, k), torch.randn(n, k), torch.randn(n), torch.empty(m, n)
    grid = (-(-m // UPSTREAM["BLOCK_M"]) * -(-n // UPSTREAM["BLOCK_N"]),)
    launches = {
        "teenyc": partial(
            kernel[grid], x, w, b, y, m, n, k, *x.stride(), *w.stride(), *y.stride(), **UPSTREAM
        ),
        "MKL": partial(torch.addmm, b, x, w.T, out=y),
        "OpenBLAS": partial(np.matmul, x.numpy(), w.numpy().T, out=y.numpy()),
    }
    if torch.backends.mkldnn.is_available():
        launches["oneDNN"] = partial(torch.ops.mkldnn._linear_pointwise, x, w, b, "none", [], "")
    return launches, y, torch.addmm(b.double(), x.double(), w.double().T), DTYPES["f32"][1]


@cache
def _layers_kernels():
    """Importing `teenyc.nn` itself would take seconds."""
    return teenyc.load(Path(__file__).parents[2] / "nn" / "kernels" / "products.rs")


def matmul(m, n, k, orders, dtype):
    """For more than one row of 16-bit floats, the peer widens them first: with AVX2, torch's own way is slower."""
    element, tolerance = DTYPES[dtype]
    a, b = (
        torch.randn(shape, dtype=element) if order == "C" else torch.randn(shape[::-1], dtype=element).T
        for shape, order in zip(((m, k), (k, n)), orders, strict=True)
    )
    c = torch.empty(m, n, dtype=element)
    arguments = a, b, m, n, k, *a.stride(), *b.stride(), None, c
    launches = {"teenyc": partial(_layers_kernels().matmul, *arguments, BIAS=False, IEEE=dtype == "f32")}
    if dtype == "f32":
        launches["MKL"] = partial(torch.mm, a, b, out=c)
        launches["OpenBLAS"] = partial(np.matmul, a.numpy(), b.numpy(), out=c.numpy())
    elif m == 1:
        launches["MKL"] = partial(torch.mm, a, b, out=c)
    else:
        launches["MKL"] = lambda: c.copy_(a.float() @ b.float())
    return launches, c, a.double() @ b.double(), tolerance


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu.products", description=__doc__)
    parser.add_argument(
        "--kernels", type=Path, help="the folder of teenygrad's linear.rs, without which it is left out"
    )
    parser.add_argument("--only", default="", help="a regular expression for the rows")
    parser.add_argument("--rounds", type=int, default=7)
    timing.add_threads_option(parser)
    args = parser.parse_args()
    is_wanted = only_matcher(parser, args.only)
    if args.kernels and not (args.kernels / "linear.rs").is_file():
        parser.error(f"{args.kernels} has no linear.rs")
    timing.use_threads(args.threads)
    torch.manual_seed(0)
    cases = {f"matmul {m}x{n}x{k} {' '.join(rest)}": (matmul, m, n, k, *rest) for m, n, k, *rest in OTHERS}
    if args.kernels:
        linear = partial(linear_forward, teenyc.load(args.kernels / "linear.rs").linear_forward)
        cases = {f"linear_forward {m}x{n}x{k}": (linear, m, n, k) for m, n, k in LINEAR} | cases
    print(timing.machine())
    peers.show_kernels()
    print(
        "\n| Rows x columns x depth | µs | GFLOP/s | Fastest peer | µs | Speed-up |\n|---|---|---|---|---|---|"
    )
    for name in filter(is_wanted, cases):
        case, m, n, k, *rest = cases[name]
        launches, result, expected, tolerance = case(m, n, k, *rest)
        result.fill_(torch.nan)
        launches["teenyc"]()
        error = (result - expected).abs().max() / expected.abs().max()
        assert error <= tolerance, f"{name} is off by {error:.1e}"
        times = timing.interleaved(launches, args.rounds)
        own, peer = times.pop("teenyc"), min(times, key=times.get)
        rate = 2e-3 * m * n * k / own
        print(
            f"| {name} | {own:.0f} | {rate:.0f} | {peer} | {times[peer]:.0f} | {times[peer] / own:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
