"""The MLP of `teenyc.nn` on the CPU, beside torch's, in f32 and through autograd. Both allocate their results."""

from benchmarks.cpu import peers  # isort: skip

import argparse
from functools import partial

import torch
from torch.nn.functional import gelu, linear

from benchmarks.cpu import timing
from teenyc.nn import functional

DIM, TOKENS = 768, (1, 128, 1024)
TOLERANCE = 1e-5


def torch_mlp(x, w1, b1, w2, b2):
    return linear(gelu(linear(x, w1, b1), approximate="tanh"), w2, b2)


def forward(mlp, inputs, grad):
    with torch.no_grad():
        return [mlp(*inputs)]


def forward_and_backward(mlp, inputs, grad):
    return torch.autograd.grad(mlp(*inputs), inputs, grad)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu.mlp", description=__doc__)
    parser.add_argument("--dim", type=int, default=DIM)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--rounds", type=int, default=7)
    timing.add_threads_option(parser)
    args = parser.parse_args()
    timing.use_threads(args.threads)
    torch.manual_seed(0)
    print(timing.machine())
    peers.show_kernels()
    print("| Work | Tokens | teenyc.nn, µs | torch, µs | Speed-up |\n|---|---|---|---|---|")
    for tokens in args.tokens:
        dim, width = args.dim, 4 * args.dim
        weights = [
            torch.randn(shape) / shape[-1] ** 0.5 for shape in ((width, dim), (width,), (dim, width), (dim,))
        ]
        inputs, grad = (
            [each.requires_grad_() for each in (torch.randn(tokens, dim), *weights)],
            torch.randn(tokens, dim),
        )
        for work in forward, forward_and_backward:
            launches = {mlp: partial(work, mlp, inputs, grad) for mlp in (functional.mlp, torch_mlp)}
            expected = work(torch_mlp, [each.double() for each in inputs], grad.double())
            for result, wanted in zip(launches[functional.mlp](), expected, strict=True):
                error = (result - wanted).abs().max() / wanted.abs().max()
                assert error <= TOLERANCE, f"a result is off by {error:.1e}"
            own, peer = timing.interleaved(launches, args.rounds).values()
            name = work.__name__.replace("_", " ")
            print(f"| {name} | {tokens} | {own:.0f} | {peer:.0f} | {peer / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
