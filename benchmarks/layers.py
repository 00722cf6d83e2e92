"""Times `teenyc.nn` beside eager torch and `torch.compile`.

python -m benchmarks.layers [--only TEXT]

A layer's time is its forward and all its gradients. The first ratio is of CUDA-graph replays, which leave the
host out. The second is of plain calls in a row, so it counts the host wherever the GPU has to wait for it.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

# Each row runs in a forked process, so this one must look for a GPU without starting CUDA.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", TORCHINDUCTOR_COMPILE_THREADS="1")

import torch
from torch.nn.functional import gelu, linear
from torch.optim._muon import muon

from benchmarks.timing import interleaved, markdown_table, relative_error
from teenyc import nn
from teenyc.nn import functional

TOKENS = 8192
TRANSFORMER = [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12
HEADER = ["work", "teenyc µs", "eager µs", "compiled µs", "ratio", "with the host", "peak MiB", "torch's"]


def contenders(ours, theirs, inputs, tolerance, *, backward=True):
    leaves = [each.requires_grad_(backward) for each in inputs]
    with torch.no_grad():
        upstream = torch.randn_like(theirs(*leaves))

    def run(function, leaves=leaves, upstream=upstream):
        output = function(*leaves)
        return [output, *torch.autograd.grad(output, leaves, upstream)] if backward else [output]

    exact = run(theirs, [each.detach().double().requires_grad_() for each in leaves], upstream.double())
    functions = {"teenyc": ours, "eager": theirs, "compiled": torch.compile(theirs, dynamic=False)}
    for name, function in functions.items():
        for found, expected in zip(run(function), exact, strict=True):
            assert relative_error(found, expected) <= tolerance, f"{name} is wrong"
    return {name: functools.partial(run, function) for name, function in functions.items()}


def weights(*shapes):
    return [(torch.randn(shape, device="cuda") / shape[-1] ** 0.5).bfloat16() for shape in shapes]


def linear_layer(m, n, k):
    x = torch.randn(m, k, device="cuda").bfloat16()
    return contenders(functional.linear, lambda *inputs: linear(*inputs), [x, *weights((n, k), (n,))], 2e-2)


def mlp_layer(dim):
    def theirs(x, w1, b1, w2, b2):
        return linear(gelu(linear(x, w1, b1), approximate="tanh"), w2, b2)

    x = torch.randn(TOKENS, dim, device="cuda").bfloat16()
    return contenders(
        functional.mlp, theirs, [x, *weights((4 * dim, dim), (4 * dim,), (dim, 4 * dim), (dim,))], 2e-2
    )


def bias_layer(*shape):
    def theirs(x, bias):
        return x + bias.view(-1, *[1] * (x.dim() - 2))

    inputs = [torch.randn(each, device="cuda") for each in (shape, shape[1])]
    return contenders(functional.channel_bias, theirs, inputs, 1e-5)


def flatten_layer(side):
    x = torch.randn(side, side, device="cuda").T
    return contenders(functional.flatten, lambda x: x.flatten(), [x], 0, backward=False)


def muon_step(shapes):
    grads = [torch.randn(shape, device="cuda") for shape in shapes]

    def optimiser(kind):
        params = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        return kind(params)

    optimisers = {"teenyc": optimiser(nn.Muon), "eager": optimiser(torch.optim.Muon)}
    # Torch's step, compiled for one matrix at a time, as the graph of a whole model takes minutes to compile.
    settings = optimisers["eager"].defaults | {"has_complex": False}
    one_matrix = torch.compile(
        lambda w, grad, average: muon([w], [grad], [average], **settings), dynamic=False
    )
    states = [(torch.zeros_like(grad), grad, torch.zeros_like(grad)) for grad in grads]
    steps = {name: each.step for name, each in optimisers.items()}
    steps["compiled"] = lambda: [one_matrix(*state) for state in states]
    for step in steps.values():
        step()
    for ours, eager, (compiled, _, _) in zip(
        *(o.param_groups[0]["params"] for o in optimisers.values()), states, strict=True
    ):
        # Five iterations in bf16 magnify every rounding, in torch as well.
        assert all((each - eager).norm() < 5e-2 * eager.norm() for each in (ours, compiled))
    return steps


def named(shape):
    return "x".join(map(str, shape))


BIAS_SHAPES = [(64, 256, 3136), (8, 64, 50176), (2, 32, 409600), (256, 2048, 49)]
BIAS_SHAPES += [(200704, channels) for channels in (256, 64, 100)]
WORKS = {
    **{
        f"Linear {named(s)} bf16": functools.partial(linear_layer, *s)
        for s in [(TOKENS, 4096, 1024), (4096,) * 3]
    },
    "MLP dim 1024 bf16": functools.partial(mlp_layer, 1024),
    "MLP dim 4096 bf16": functools.partial(mlp_layer, 4096),
    **{f"ChannelBias {named(shape)} f32": functools.partial(bias_layer, *shape) for shape in BIAS_SHAPES},
    "Flatten 8192x8192 transposed f32": functools.partial(flatten_layer, 8192),
    "Muon 12 layers of width 768": functools.partial(muon_step, TRANSFORMER),
    "Muon 4096x4096": functools.partial(muon_step, [(4096, 4096)]),
}
"""Each checks the results, and returns a function to time for each contender."""


def with_the_host(runs, rounds=7, calls=30):
    seconds = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


def peak_mebibytes(run):
    """Over what an earlier run leaves allocated."""
    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run()
    torch.cuda.synchronize()
    return (torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / 2**20


def measured(name, runs):
    host = with_the_host(runs)
    # Before any graph is captured, which makes cuBLAS allocate its workspace again.
    peaks = {contender: peak_mebibytes(run) for contender, run in runs.items()}
    times = interleaved(runs)
    rival = min(("eager", "compiled"), key=times.get)
    return [
        name,
        *(f"{each:.0f}" for each in times.values()),
        f"{times[rival] / times['teenyc']:.2f}x",
        f"{min(host['eager'], host['compiled']) / host['teenyc']:.2f}x",
        *(f"{peaks[each]:.1f}" for each in ("teenyc", rival)),
    ]


def share(*barrier_and_lock):
    global everyone, turn
    everyone, turn = barrier_and_lock


def row_for(name):
    """All rows compile at once. Then each is timed while the others wait."""
    try:
        runs = WORKS[name]()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:
        everyone.wait()
    with turn:
        return torch.cuda.get_device_name(), measured(name, runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose names hold this")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU and a CUDA build of torch")
    if not (names := [name for name in WORKS if only in name]):
        parser.error(f"no row's name holds {only!r}")
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(names), fork, share, (fork.Barrier(len(names)), fork.Lock())) as pool:
        cards, rows = zip(*pool.map(row_for, names), strict=True)
    print(f"{cards[0]}, torch {torch.__version__}\n\n{markdown_table(HEADER, rows)}")


if __name__ == "__main__":
    main()
