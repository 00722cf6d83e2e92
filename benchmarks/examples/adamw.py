"""AdamW over a list of tensors of mixed sizes, in one launch."""

import itertools

import torch

from benchmarks.examples.comparison import Case, Comparison, example

BLOCK = 1024
LR, BETAS, EPS, DECAY = 0.1, (0.9, 0.999), 1e-8, 0.01


def adamw(make, tensors, largest):
    """Sizes are spread evenly in their logarithms, so most are odd. Each run has a state of its own."""
    sizes = [round(largest ** make.random.uniform(0.3, 1)) for _ in range(tensors)]
    starts, grads = ([make.normal(size, dtype=torch.float32) for size in sizes] for _ in range(2))
    *firsts, blocks = itertools.accumulate((-(-size // BLOCK) for size in sizes), initial=0)

    def by_teenyc(**options):
        weights = [start.clone() for start in starts]
        means, squares = ([torch.zeros_like(start) for start in starts] for _ in range(2))
        arguments = weights, grads, means, squares, sizes, firsts, blocks, 1.0, LR, *BETAS, EPS, DECAY
        return lambda: example("adamw", **options).adamw(*arguments, BLOCK=BLOCK) or weights

    def by_torch(dtype, **options):
        weights = [start.to(dtype, copy=True) for start in starts]
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad.to(dtype)
        optimiser = torch.optim.AdamW(weights, LR, BETAS, EPS, DECAY, **options)
        return lambda: optimiser.step() or weights

    runs = {"teenyc": by_teenyc(), "`-O0`": by_teenyc(optimize=False)}
    runs["torch"] = by_torch(torch.float32, fused=True, capturable=make.device == "cuda")
    return Comparison(
        runs, (), lambda: by_torch(torch.float64)(), {"torch": 1.0}, moved_bytes=28 * sum(sizes)
    )


CASES = {"adamw": Case(adamw, {"tensors": (7, 200), "largest": (5000, 2**22)})}
