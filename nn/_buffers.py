"""A two-layer MLP on the caller's buffers: no allocation, no autograd, and the same bits on every run."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime.library import Library
from . import kernels
from ._checks import byte_range, check_alike, check_dense, check_matrix, check_shape
from ._copies import Matrix, in_place, transposed
from ._operators import gelu_consts
from ._products import is_ieee, is_native, operands


def mlp_token_parallel(
    input: Tensor,
    W_fc1: Tensor,
    b_fc1: Tensor,
    W_fc2: Tensor,
    b_fc2: Tensor,
    fc1_output: Tensor,
    output: Tensor,
) -> None:
    """Writes `gelu(input @ W_fc1.T + b_fc1)` to `fc1_output`, and the second layer of that to `output`.

    GELU has its tanh form, with the hardware's tanh.
    """
    _forward("mlp_token_parallel", "fast", input, W_fc1, b_fc1, W_fc2, b_fc2, fc1_output, output)


def mlp_token_parallel_exact(
    input: Tensor,
    W_fc1: Tensor,
    b_fc1: Tensor,
    W_fc2: Tensor,
    b_fc2: Tensor,
    fc1_output: Tensor,
    output: Tensor,
) -> None:
    """`mlp_token_parallel` with a tanh that is accurate in f32."""
    _forward("mlp_token_parallel_exact", "tanh", input, W_fc1, b_fc1, W_fc2, b_fc2, fc1_output, output)


def fc1_backward_kernel(
    d_output: Tensor, fc1_input: Tensor, W_fc1: Tensor, d_input: Tensor, d_W_fc1: Tensor, d_b_fc1: Tensor
) -> None:
    """The first linear layer's gradients. It overwrites `d_input` and `d_W_fc1`, and adds to `d_b_fc1`."""
    _backward("fc1", d_output, fc1_input, W_fc1, d_input, d_W_fc1, d_b_fc1)


def fc2_backward_kernel(
    d_output: Tensor, fc2_input: Tensor, W_fc2: Tensor, d_input: Tensor, d_W_fc2: Tensor, d_b_fc2: Tensor
) -> None:
    """The second linear layer's gradients. It overwrites `d_input` and `d_W_fc2`, and adds to `d_b_fc2`."""
    _backward("fc2", d_output, fc2_input, W_fc2, d_input, d_W_fc2, d_b_fc2)


def _forward(
    caller: str,
    approximate: str,
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    hidden: Tensor,
    y: Tensor,
) -> None:
    for name, matrix in ("input", x), ("W_fc1", w1), ("W_fc2", w2):
        check_dense(caller, name, matrix)
        check_matrix(caller, name, matrix)
    (tokens, dim), width, features = x.shape, w1.shape[0], w2.shape[0]
    read: _Buffers = {
        "input": (x, tokens, dim),
        "W_fc1": (w1, width, dim),
        "b_fc1": (b1, width),
        "W_fc2": (w2, features, width),
        "b_fc2": (b2, features),
    }
    _check(caller, read, {"fc1_output": (hidden, tokens, width), "output": (y, tokens, features)})
    with torch.no_grad():
        consts = _consts(x) | gelu_consts(approximate, x)
        _products_for(x).matmul_gelu(
            *operands(in_place(x), transposed(in_place(w1))),
            b1,
            hidden,
            None,
            BIAS=True,
            SLOPES=False,
            **consts,
        )
        _multiply(in_place(hidden), transposed(in_place(w2)), y, b2)


def _backward(layer: str, dy: Tensor, x: Tensor, w: Tensor, dx: Tensor, dw: Tensor, db: Tensor) -> None:
    caller = f"{layer}_backward_kernel"
    for name, matrix in ("d_output", dy), (f"{layer}_input", x):
        check_dense(caller, name, matrix)
        check_matrix(caller, name, matrix)
    (tokens, outputs), inputs = dy.shape, x.shape[1]
    _check(
        caller,
        {
            "d_output": (dy, tokens, outputs),
            f"{layer}_input": (x, tokens, inputs),
            f"W_{layer}": (w, outputs, inputs),
        },
        {
            "d_input": (dx, tokens, inputs),
            f"d_W_{layer}": (dw, outputs, inputs),
            f"d_b_{layer}": (db, outputs),
        },
    )
    with torch.no_grad():
        grad = in_place(dy)
        _multiply(grad, in_place(w), dx)
        _multiply(transposed(grad), in_place(x), dw)
        channels = kernels.channels if is_native(dy) else kernels.channels_as_written
        channels.column_sums(dy, db, *grad[1:], ADD=True, num_warps=8)


def _products_for(x: Tensor) -> Library:
    """The products to launch.

    A CPU keeps the optimiser, since its scratch memory is reused from one launch to the next.
    """
    return kernels.products if is_native(x) else kernels.products_as_written


def _consts(x: Tensor) -> dict[str, int]:
    """A product's consts.

    Each K step takes 128 bytes of a row. An IEEE product keeps two totals, so it needs more threads.
    """
    warps, stages = (8, 3) if (ieee := is_ieee(x)) else (4, 4)
    return {"IEEE": ieee, "DEPTH": 128 // x.element_size(), "num_warps": warps, "num_stages": stages}


def _multiply(a: Matrix, b: Matrix, out: Tensor, bias: Tensor | None = None) -> None:
    _products_for(out).matmul(*operands(a, b), bias, out, BIAS=bias is not None, **_consts(out))


_Buffers = dict[str, tuple[Tensor, *tuple[int, ...]]]
"""Each name's tensor, then the shape that it must have."""


def _check(caller: str, read: _Buffers, written: _Buffers) -> None:
    buffers = {**read, **written}
    check_alike(caller, {name: entry[0] for name, entry in buffers.items()})
    for name, (tensor, *shape) in buffers.items():
        check_shape(caller, name, tensor, *shape)
        if (name in written or len(shape) == 1) and not tensor.is_contiguous():
            raise RuntimeError(f"{caller}: `{name}` must be contiguous")
    if torch.compiler.is_compiling():  # There are no addresses yet.
        return
    spans = {name: byte_range(entry[0]) for name, entry in buffers.items() if entry[0].numel()}
    for name in filter(spans.__contains__, written):
        for other, span in spans.items():
            if other != name and span.start < spans[name].stop and spans[name].start < span.stop:
                raise RuntimeError(f"{caller}: `{name}` is written, so it must not overlap `{other}`")
