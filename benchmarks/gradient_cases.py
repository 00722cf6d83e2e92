"""The backward passes that `benchmarks/gradients.py` times, each with its float64 result and its peer."""

import functools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

import teenyc
from benchmarks.llm.cases import causal, cdiv

aten = torch.ops.aten
_ROWS, _ATTENTION = (Path(__file__).parent / name for name in ("kernels/rows.rs", "llm/attention.rs"))
_EPS = 1e-5
_library = functools.cache(teenyc.load)


class Work(NamedTuple):
    derived: tuple
    """A launch: a kernel, a grid, arguments and settings."""
    gradients: list
    expected: Callable
    """Gives the gradients in float64, or their first rows."""
    peer: Callable
    """Runs the peer's forward pass, and gives what runs its backward pass."""
    tolerance: float
    forward: tuple
    """The launch that must come first, since a derived kernel may read its outputs."""
    peer_launches: tuple = ()


def run(*launches):
    for kernel, grid, arguments, settings in launches:
        kernel[grid](*arguments, **settings)


def _work(kernel, grid, arguments, settings, inputs, output, formula, peer, tolerance=1e-4):
    """`inputs` and `output` are tensors among the arguments. `peer` takes the output's gradient."""
    names = {id(value): param.name for param, value in zip(kernel._signature.params, arguments, strict=True)}
    derived = kernel.vjp(inputs=[names[id(x)] for x in inputs], outputs=[names[id(output)]], overwrite=True)
    seed, gradients = torch.randn_like(output), [*map(torch.empty_like, inputs)]

    def expected():
        leaves = [x.double().requires_grad_() for x in inputs]
        result = formula(*leaves)
        return torch.autograd.grad(result, leaves, seed[: len(result)].double())

    launch = derived, grid, (*arguments, seed, *gradients), settings
    tolerance = 2e-2 if output.itemsize == 2 else tolerance
    return Work(
        launch, gradients, expected, partial(peer, seed), tolerance, (kernel, grid, arguments, settings)
    )


def linear(folder, random, m, n, k):
    x, w, b, y = random(m, k), random(n, k), random(n), random(m, n)
    arguments = x, w, b, y, m, n, k, *x.stride(), *w.stride(), *y.stride()
    tiles = {"USE_BIAS": True, "BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 32, "GROUP_M": 8}

    def peer(dy):
        return lambda: (dy @ w, dy.T @ x, dy.sum(0))

    kernel, grid = _library(folder / "linear.rs").linear_forward, (cdiv(m, 32) * cdiv(n, 64),)
    return _work(kernel, grid, arguments, tiles, [x, w, b], y, functional.linear, peer, 3e-3)


def bias_add(folder, random, *shape):
    """Channels-last for a shape (N, C), and else (B, C, HW). Both sides write the gradient of `x`, which is a copy."""
    x, bias, y = random(*shape), random(shape[1]), random(*shape)
    kernels, others = _library(folder / "channel_bias_add.rs"), [0, 2][: len(shape) - 1]
    if len(shape) == 2:
        launch = kernels.channel_bias_add_forward, shape[1:], (x, bias, y, *shape), {"BLOCK_N": 128}
    else:
        launch = kernels.nchw_bias_add_forward, shape[1::-1], (x, bias, y, *shape[1:]), {"BLOCK_HW": 128}

    def formula(x, bias):
        return x + bias.view(-1, *[1] * (x.dim() - 2))

    return _work(*launch, [x, bias], y, formula, lambda dy: lambda: (dy.clone(), dy.sum(others)))


def _whole_row(n):
    return {"BLOCK": 1 << (n - 1).bit_length()}


def softmax(folder, random, rows, n):
    x, y = random(rows, n), random(rows, n)

    def peer(dy):
        return partial(aten._softmax_backward_data, dy, x.softmax(1), 1, x.dtype)

    launch = _library(_ROWS).softmax, (rows,), (x, y, n), _whole_row(n)
    return _work(*launch, [x], y, partial(torch.softmax, dim=1), peer)


def layer_norm(folder, random, rows, n):
    x, weight, bias, y = random(rows, n), random(n), random(n), random(rows, n)

    def formula(x, weight, bias):
        return functional.layer_norm(x, [n], weight, bias, _EPS)

    def peer(dy):
        _, *statistics = aten.native_layer_norm(x, [n], weight, bias, _EPS)
        return partial(aten.native_layer_norm_backward, dy, x, [n], *statistics, weight, bias, [True] * 3)

    launch = _library(_ROWS).layer_norm, (rows,), (x, weight, bias, y, n, _EPS), _whole_row(n)
    return _work(*launch, [x, weight, bias], y, formula, peer)


def rms_norm(folder, random, rows, n):
    x, weight, y = random(rows, n), random(n), random(rows, n)

    def formula(x, weight):
        return functional.rms_norm(x, [n], weight, _EPS)

    def peer(dy):
        if x.is_cuda:
            _, scales = aten._fused_rms_norm(x, [n], weight, _EPS)
            return partial(aten._fused_rms_norm_backward, dy, x, [n], scales, weight, [True] * 2)
        leaves = [each.detach().requires_grad_() for each in (x, weight)]  # A CPU has no fused kernel.
        return partial(torch.autograd.grad, formula(*leaves), leaves, dy, retain_graph=True)

    launch = _library(_ROWS).rms_norm, (rows,), (x, weight, y, n, _EPS), _whole_row(n)
    return _work(*launch, [x, weight], y, formula, peer)


def cross_entropy(folder, random, rows, n):
    x, y = random(rows, n), random(rows)
    labels = torch.randint(n, (rows,), device=x.device)

    def peer(dy):
        logs, count = x.log_softmax(1), x.new_zeros(())
        return lambda: aten._log_softmax_backward_data(
            aten.nll_loss_backward(dy, logs, labels, None, 0, -100, count), logs, 1, x.dtype
        )

    launch = _library(_ROWS).cross_entropy, (rows,), (x, labels, y, n), {"BLOCK": 1024}
    return _work(*launch, [x], y, partial(functional.cross_entropy, target=labels, reduction="none"), peer)


def attention(folder, random, heads, n, d, *tiles):
    """The peer is the hand-written backward pass, with the tiles that `benchmarks.llm` gives it."""
    kernels, (q, k, v, o) = _library(_ATTENTION), (random(heads, n, d) for _ in range(4))
    lse, delta = (random(heads, n, dtype=torch.float32) for _ in range(2))
    sizes, settings = (
        (heads, n, d**-0.5),
        dict(zip(("BM", "BN", "num_warps", "num_stages"), tiles, strict=True)),
    )
    forward = q, k, v, o, lse, *sizes

    def first_head(q, k, v):
        return causal(q[0], k[0], v[0])[None]

    def peer(_):
        run(launches[0])
        return partial(run, *launches[1:])

    launch = kernels.flash_forward, (n // settings["BM"], heads), forward, settings | {"HEAD": d}
    work = _work(*launch, [q, k, v], o, first_head, peer)
    d_o, d_q, d_k, d_v = work.derived[2][-4:]
    grid, shared = (n // 128, heads), {"HEAD": d, "BM": 128, "BN": 128, "num_warps": 8, "num_stages": 3}
    launches = (
        (kernels.flash_forward, grid, forward, shared),
        (kernels.flash_backward_q, grid, (q, k, v, o, d_o, d_q, lse, delta, *sizes), shared | {"BN": 64}),
        (kernels.flash_backward_kv, grid, (q, k, v, d_o, d_k, d_v, lse, delta, *sizes), shared | {"BM": 64}),
    )

    return work._replace(expected=lambda: [each[:1] for each in work.expected()], peer_launches=launches)


def _cases(*groups):
    """Maps each case's name to its builder, dtype and sizes."""
    return {
        f"{build.__name__} {'x'.join(map(str, sizes))} {str(dtype).removeprefix('torch.')}": (
            build,
            dtype,
            sizes,
        )
        for build, dtypes, *shapes in groups
        for sizes in shapes
        for dtype in dtypes
    }


_F32, _BF16, _BOTH = [torch.float32], [torch.bfloat16], [torch.float32, torch.bfloat16]
_TILES = (128, 64, 8, 2), (128, 64, 8, 3), (64, 64, 4, 2)
ON_GPU = _cases(
    (attention, _BF16, *((32, 4096, 128, *tiles) for tiles in _TILES)),
    (attention, _BF16, *((32, 4096, 64, *tiles) for tiles in (_TILES[0], _TILES[2]))),
    (linear, _BOTH, (4096, 4096, 4096), (16384, 3072, 768)),
    (bias_add, _BOTH, (32, 256, 3136), (65536, 512)),
    *((build, _BOTH, (32768, 1024), (8192, 4096)) for build in (softmax, layer_norm, rms_norm)),
    (cross_entropy, _BOTH, (2048, 32000), (32768, 1000)),
)
ON_CPU = _cases(
    (linear, _F32, (1024, 1024, 1024), (2048, 512, 784)),
    (bias_add, _F32, (16, 256, 3136), (50176, 256)),
    *((build, _F32, (8192, 1024), (1024, 768)) for build in (softmax, layer_norm, rms_norm)),
    (cross_entropy, _F32, (256, 32000), (4096, 1000)),
)
