"""The C MLP of `examples/c_mlp` on its own pthreads, beside the same work in torch. Neither allocates a result."""

from benchmarks.cpu import peers  # isort: skip

import argparse
import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path

import torch

from benchmarks.cpu import timing

EXAMPLE = Path(__file__).parents[2] / "examples" / "c_mlp"
DIM, TOKENS = 768, (1, 128, 1024)
TOLERANCE = 1e-5


class Cpu(ctypes.Structure):
    """A `teenyc_cpu`."""

    _fields_ = (
        ("workspace", c_void_p),
        ("workspace_size", c_size_t),
        ("parallel_for", c_void_p),
        ("pool", c_void_p),
        ("workers", c_int),
        ("results", ctypes.c_int64 * 3),
    )


def linked(package, folder):
    if package is None:
        words = ["compile", EXAMPLE / "mlp.rs", "--arch", "cpu", "--c-api", "-o", folder]
        subprocess.run([sys.executable, "-m", "teenyc.tools", *words], check=True)
        package = folder / "mlp"
    inputs = [EXAMPLE / "mlp_kernels.c", EXAMPLE / "pool.c", package / "mlp_cpu.a"]
    flags = ["-O2", "-shared", "-fPIC", "-pthread", f"-I{package}"]
    subprocess.run([os.environ.get("CC", "gcc"), *flags, *inputs, "-o", folder / "mlp.so"], check=True)
    library = ctypes.CDLL(folder / "mlp.so")
    library.pool_start.restype, library.mlp_workspace_size.restype = c_void_p, c_size_t
    library.mlp_cpu_target.restype = ctypes.c_char_p
    return library


def bound(function, tensors, *sizes):
    return functools.partial(function, *(c_void_p(each.data_ptr()) for each in tensors), *sizes)


def forward(function, tokens, threads):
    """Ours, torch's, the results that both write, and what those should be."""
    x, b1, b2 = torch.randn(tokens, DIM), torch.randn(4 * DIM), torch.randn(DIM)
    w1, w2 = torch.randn(4 * DIM, DIM) / DIM**0.5, torch.randn(DIM, 4 * DIM) / DIM**0.5
    hidden, y = torch.empty(tokens, 4 * DIM), torch.empty(tokens, DIM)

    def theirs():
        torch.addmm(b1, x, w1.T, out=hidden)
        torch.ops.aten.gelu_(hidden, approximate="tanh")
        torch.addmm(b2, hidden, w2.T, out=y)

    exact = torch.nn.functional.gelu(x.double() @ w1.double().T + b1, approximate="tanh")
    ours = bound(function, [x, w1, b1, w2, b2, hidden, y], tokens, DIM, threads)
    return ours, theirs, [hidden, y], [exact, exact @ w2.double().T + b2]


def backward(library, tokens, threads):
    """The backward pass of both layers."""
    layers, calls, results, expected = [], [], [], []
    for name, inputs, outputs in ("fc2", 4 * DIM, DIM), ("fc1", DIM, 4 * DIM):
        dy, x, w = torch.randn(tokens, outputs), torch.randn(tokens, inputs), torch.randn(outputs, inputs)
        layers.append(layer := [dy, x, w, torch.empty_like(x), torch.empty_like(w), torch.empty(outputs)])
        calls.append(
            bound(getattr(library, f"{name}_backward_kernel"), layer, tokens, inputs, outputs, threads)
        )
        results += layer[3:]
        expected += [dy.double() @ w.double(), dy.double().T @ x.double(), 1 + dy.double().sum(0)]

    def ours():
        for call in calls:
            call()

    def theirs():
        for dy, x, w, dx, dw, db in layers:
            torch.mm(dy, w, out=dx)
            torch.mm(dy.T, x, out=dw)
            db += dy.sum(0)

    return ours, theirs, results, expected


def check(launch, results, expected):
    for result in results:
        result.fill_(1)
    launch()
    for result, wanted in zip(results, expected, strict=True):
        error = (result - wanted).abs().max() / wanted.abs().max()
        assert error <= TOLERANCE, f"a result is off by {error:.1e}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu.mlp_from_c", description=__doc__)
    timing.add_threads_option(parser)
    parser.add_argument("--package", type=Path, help="mlp.rs, already compiled with --c-api")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    threads = args.threads
    timing.use_threads(threads)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        library = linked(args.package, Path(folder))
    size = max(library.mlp_workspace_size(tokens, DIM, threads) for tokens in args.tokens)
    workspace, parallel_for = torch.empty(size, dtype=torch.uint8), ctypes.cast(library.pool_for, c_void_p)
    cpu = Cpu(workspace.data_ptr(), size, parallel_for, library.pool_start(threads), threads)
    library.mlp_use(ctypes.byref(cpu))
    print(f"{timing.machine()}; {library.mlp_cpu_target().decode()}, {size / 2**20:.1f} MiB of workspace")
    peers.show_kernels()
    print("| Work | Tokens | From C, µs | torch, µs | Speed-up |\n|---|---|---|---|---|")
    for name, case, subject in (
        ("forward", forward, library.mlp_token_parallel),
        ("forward, exact", forward, library.mlp_token_parallel_exact),
        ("backward", backward, library),
    ):
        for tokens in args.tokens:
            ours, theirs, results, expected = case(subject, tokens, threads)
            for launch in ours, theirs:
                check(launch, results, expected)
            own, peer = timing.interleaved({"ours": ours, "torch": theirs}, args.rounds).values()
            print(f"| {name} | {tokens} | {own:.0f} | {peer:.0f} | {peer / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
