"""Launches of 67 of teenygrad's kernels, with the constants of its own tests. Most have about a million elements."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

SOURCES = Path("kernels/teeny-kernels/src")
"""Within a checkout."""


class Array(NamedTuple):
    size: int
    low: float = -1.0
    high: float = 1.0
    is_result: bool = False
    whole: type | None = None
    """The dtype of an array of whole numbers."""

    def made(self, rng):
        values = rng.uniform(self.low, self.high, self.size)
        return np.floor(values).astype(self.whole) if self.whole else values.astype(np.float32)


class Case(NamedTuple):
    kernel: str
    file: str
    grid: int | tuple
    arguments: tuple
    consts: dict
    tolerance: float = 2e-5


def cdiv(a, b):
    return -(-a // b)


def _arrays(kinds, *sizes):
    """A letter for each: an input, a positive one, an output, one that starts at zero, one that is updated, one that
    the kernel races on, and levels that often tie. The last size serves for all further letters."""
    ranges = {
        "i": (-1, 1), "p": (0.5, 1.5), "o": (0, 1, True), "z": (0, 0, True), "u": (0.5, 1.5, True), "r": (0, 0),
        "l": (0, 4, False, np.float32),
    }  # fmt: skip
    return [Array(sizes[min(place, len(sizes) - 1)], *ranges[kind]) for place, kind in enumerate(kinds)]


def _ranges(n=2**20):
    for kernel, file, block, kinds, *scalars in [
        ("relu_forward", "activation/relu", 128, "io"),
        ("gelu_forward", "activation/gelu", 128, "io"),
        ("gelu_backward", "activation/gelu", 128, "iio"),
        ("silu_backward", "activation/sigmoid", 128, "iio"),
        ("prelu_backward", "activation/extra", 1024, "iiioo"),
        ("mse_loss_forward", "loss/elementwise", 1024, "iio"),
        ("bce_with_logits_loss_backward", "loss/bce", 1024, "iipo"),
        ("adam_step", "optim/adam", 128, "uiuu", 1e-3, 0.9, 0.9, 0.999, 1e-8, 0.01),
        ("sgd_momentum_step", "optim/sgd", 128, "uiu", 0.01, 0.9, 0.0, 0.01),
        ("rmsprop_step", "optim/rmsprop", 128, "uiu", 0.01, 0.99, 1e-8, 0.01),
        ("elemwise_add_forward", "tensor/elemwise_add", 128, "iio"),
        ("elemwise_where_forward", "tensor/elemwise_binary", 1024, "iiio"),
        ("elemwise_exp_forward", "tensor/elemwise_unary", 1024, "io"),
    ]:
        yield Case(
            kernel, f"nn/{file}", cdiv(n, block), (*_arrays(kinds, n), n, *scalars), {"BLOCK_SIZE": block}
        )
    yield Case(
        "muon_frob_norm_sq", "nn/optim/muon", cdiv(n, 128), (*_arrays("iz", n, 1), n), {"BLOCK_SIZE": 128}
    )


def _rows():
    def case(kernel, file, arrays, *scalars, block=None):
        consts = {"BLOCK_SIZE": block} if block else {}
        return Case(kernel, f"nn/{file}", rows, (*arrays, rows, n, *scalars), consts)

    rows, n = 2**13, 128
    yield case("softmax_forward", "activation/softmax", _arrays("io", rows * n), block=n)
    yield case("softmax_backward", "activation/softmax", _arrays("iio", rows * n), block=n)
    rows, n = 2**10, 1024
    yield case("log_softmax_forward", "activation/extra", _arrays("io", rows * n), block=n)
    rows, n = 2**16, 10
    (dy, x, dx, loss), targets = (
        _arrays("iioo", rows, rows * n, rows * n, rows),
        Array(rows, 0, n, whole=np.int32),
    )
    yield case("cross_entropy_loss_forward", "loss/nll", (x, targets, loss), block=16)
    yield case("cross_entropy_loss_backward", "loss/nll", (dy, x, targets, dx), block=16)
    yield case("multi_margin_loss_forward", "loss/ranking", (x, targets, loss), 1.0, block=16)
    yield case("nll_loss_forward", "loss/nll", (x, targets, loss))
    rows, n = 2**13, 64
    pair, triple = _arrays("iiio", rows * n, rows * n, rows), _arrays("iiio", *[rows * n] * 3, rows)
    yield case("cosine_embedding_loss_forward", "loss/embedding", pair, 0.1, block=64)
    yield case("triplet_margin_loss_forward", "loss/embedding", triple, 1.0, 1e-6, block=64)
    rows = 2**14
    lengths = {
        "reduce_sum": 64,
        "reduce_log_sum_exp": 64,
        "cum_sum": 64,
        "global_avg_pool": 49,
        "global_max_pool": 49,
    }
    for name, n in lengths.items():
        arrays = _arrays("io", rows * n, rows * n if name == "cum_sum" else rows)
        yield Case(f"{name}_forward", "nn/tensor/reduction", rows, (*arrays, n, rows), {"BLOCK_INNER": 64})


def _channels_last(rows=3136, c=256):
    n, block = rows * c, {"BLOCK_N": 128}
    for kernel, arrays, *scalars in [
        ("batch_norm_forward_inference", _arrays("ioiiip", n, n, c), 1e-5),
        ("batch_norm_stats_forward", _arrays("ioouu", n, c), 1e-5, 0.1),
        ("batch_norm_normalize_forward", _arrays("ioiiip", n, n, c)),
        ("batch_norm_backward", _arrays("iioiipoo", n, n, n, c)),
    ]:
        yield Case(kernel, "nn/norm/batchnorm", c, (*arrays, rows, c, *scalars), block)
    yield Case(
        "channel_bias_add_forward",
        "nn/tensor/channel_bias_add",
        c,
        (*_arrays("iio", n, c, n), rows, c),
        block,
    )
    for name, sizes, widths in [("cat", (n, 2 * n), (c, 2 * c)), ("chunk", (2 * n, n), (2 * c, c))]:
        arguments, grid = (*_arrays("io", *sizes), *widths, c), rows * cdiv(c, 128)
        yield Case(
            f"channel_{name}_forward", f"nn/tensor/channel_{name}", grid, arguments, {"BLOCK_SIZE": 128}
        )


def _planes(b=4, c=64, hw=3136, groups=8):
    n, norms, block = b * c * hw, "nn/norm/batchnorm", {"BLOCK_HW": 128}
    arguments = (*_arrays("ioiiip", n, n, c), c, hw, 1e-5)
    yield Case("batch_norm_2d_nchw_forward_inference", norms, (c, b), arguments, block)
    arguments = (*_arrays("iioiipoo", n, n, n, c), b, c, hw, 1e-5)
    yield Case("batch_norm_2d_nchw_backward", norms, c, arguments, block)
    arguments = (*_arrays("ioz", n, n, c), c, hw)
    yield Case("nchw_bias_add_backward", "nn/tensor/channel_bias_add", (c, b), arguments, block)
    shared = (*_arrays("ioii", n, n, c), b, c, hw)
    yield Case(
        "group_norm_forward_inference",
        "nn/norm/groupnorm",
        b * groups,
        (*shared, groups, 1e-5),
        {"BLOCK_NL": 256},
    )
    yield Case(
        "instance_norm_forward_inference", "nn/norm/instancenorm", b * c, (*shared, 1e-5), {"BLOCK_L": 256}
    )


def _tokens(rows=256, c=4096):
    n = rows * c
    for kernel, file, arrays, *scalars in [
        ("layer_norm_forward", "layernorm", _arrays("ioiioo", n, n, c, c, rows), 1e-5),
        ("layer_norm_backward", "layernorm", _arrays("iioirrip", n, n, n, c, c, c, rows)),
        ("rms_norm_forward", "rmsnorm", _arrays("ioio", n, n, c, rows), 1e-5),
        ("rms_norm_backward", "rmsnorm", _arrays("iioirp", n, n, n, c, c, rows)),
    ]:
        yield Case(kernel, f"nn/norm/{file}", rows, (*arrays, rows, c, *scalars), {"BLOCK_N": 256})
    arguments = (*_arrays("io", n), rows, c, 1, rows)
    yield Case("flatten_forward", "nn/mlp/flatten", n // 32**2, arguments, {"BLOCK_B": 32, "BLOCK_N": 32})


def _window(side, step, axes="HW"):
    return {name: size for axis in axes for name, size in ((f"K{axis}", side), (f"STRIDE_{axis}", step))}


_BORDER = {"PAD_H": 1, "PAD_W": 1}


def _windows(b=2, c=32):
    def case(kernel, folder, kinds, inner, outer, consts, *scalars):
        """In `kinds`, a capital is an array of the outer shape."""
        sizes = [b * c * int(np.prod(outer if kind.isupper() else inner)) for kind in kinds]
        block = 16 if folder == "pad" else 4
        grid = b * c * int(np.prod(outer[:-1])) * cdiv(outer[-1], block)
        arguments = (*_arrays(kinds.lower(), *sizes), b, c, *inner, *outer, *scalars)
        consts = consts | {"BLOCK_OL" if len(inner) == 1 else "BLOCK_OW": block}
        return Case(kernel, f"nn/{folder}/{kernel.rpartition('_')[0]}", grid, arguments, consts)

    plane, half, padded = (112, 112), (56, 56), (114, 114)
    sides = dict.fromkeys(("PT", "PB", "PL", "PR"), 1)
    yield case("avgpool2d_forward", "pool", "iO", plane, half, _window(2, 2))
    yield case("avgpool2d_backward", "pool", "Iz", plane, half, _window(2, 2))
    yield case("maxpool2d_forward", "pool", "iO", plane, half, _window(3, 2) | _BORDER)
    yield case("maxpool2d_backward", "pool", "IlLz", plane, half, _window(3, 2) | _BORDER)
    yield case("lppool2d_forward", "pool", "iO", plane, half, _window(2, 2), 2.0)
    yield case("constant_pad2d_forward", "pad", "iO", plane, padded, sides, 0.5)
    yield case("reflection_pad2d_forward", "pad", "iO", plane, padded, sides)
    yield case("upsample_nearest2d_forward", "tensor", "iO", half, plane, {"SCALE_H": 2, "SCALE_W": 2})
    yield case("maxpool1d_forward", "pool", "iO", (16000,), (8000,), {"KL": 2, "STRIDE": 2})
    yield case("replication_pad1d_forward", "pad", "iO", (16000,), (16005,), {"PAD_LEFT": 2, "PAD_RIGHT": 3})
    cube, sides = (4, 56, 56), {f"P{axis}{end}": 1 for axis in "DHW" for end in (1, 2)}
    yield case("circular_pad3d_forward", "pad", "iO", cube, (6, 58, 58), sides)
    yield case("constant_pad3d_backward", "pad", "Io", cube, (6, 58, 58), sides)
    yield case("avgpool3d_forward", "pool", "iO", cube, (2, 28, 28), _window(2, 2, "DHW"))


def _convolutions(inputs=16, filters=16, side=56, length=4096):
    x, w, y = inputs * side**2, filters * inputs * 9, filters * side**2
    for kernel, file, block, arrays in [
        ("conv2d_forward", "conv/conv2d", 8, _arrays("iio", x, w, y)),
        ("conv2d_bias_forward", "conv/conv2d", 16, _arrays("iiio", x, w, filters, y)),
        ("conv2d_backward_dw", "conv/conv2d", 8, _arrays("iiz", y, x, w)),
        ("conv2d_bn_silu_forward", "fused/conv2d_bn_silu", 8, _arrays("iiiio", x, w, filters, filters, y)),
    ]:
        arguments, consts = (*arrays, 1, inputs, filters, *[side] * 4), _window(3, 1) | _BORDER
        yield Case(
            kernel,
            f"nn/{file}",
            filters * side * cdiv(side, block),
            arguments,
            consts | {"G": 1, "BLOCK_OW": block},
        )
    arguments = (
        *_arrays("iio", inputs * length, w // 3, filters * length),
        1,
        inputs,
        filters,
        length,
        length,
    )
    consts = {"KL": 3, "STRIDE": 1, "PAD": 1, "BLOCK_OL": 8}
    yield Case("conv1d_forward", "nn/conv/conv1d", filters * cdiv(length, 8), arguments, consts)


def _products(side=512, inputs=64, filters=128, pixels=6400, heads=2, tokens=128):
    """The executor rounds to TF32, and native code does not."""
    tiles, n = {"BLOCK_M": 32, "BLOCK_N": 32, "BLOCK_K": 32, "GROUP_M": 8}, side**2
    arrays = _arrays("iiiio", inputs * pixels, filters * inputs, filters, filters, filters * pixels)
    arguments, grid = (*arrays, 1, inputs, filters, pixels, pixels), pixels * filters // 32**2
    yield Case("conv2d_bn_silu_gemm_forward", "nn/fused/conv2d_bn_silu_gemm", grid, arguments, tiles, 3e-3)
    yield Case("matmul_forward", "math/gemm", n // 32**2, (*_arrays("iio", n), *[side] * 3), tiles, 3e-3)
    arguments = (*_arrays("iiio", n, n, side, n), *[side] * 3, *[side, 1] * 3)
    yield Case("linear_forward", "nn/mlp/linear", n // 32**2, arguments, tiles | {"USE_BIAS": True}, 3e-3)
    arguments = (
        *_arrays("iiioo", *[heads * tokens * 64] * 4, heads * tokens),
        tokens,
        tokens,
        0.125,
        -np.inf,
    )
    yield Case(
        "flash_attention2_forward", "nn/attention/flash_attn2", (tokens, heads), arguments, {"HEAD_DIM": 64}
    )


_FAMILIES = (_ranges, _rows, _channels_last, _planes, _tokens, _windows, _convolutions, _products)
CASES = [case for family in _FAMILIES for case in family()]
