"""Launches the kernels of products.rs and gradients.rs."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..runtime.processors import runnable
from ..runtime.torch_private import f32_precision
from . import kernels
from ._channels import sum_columns
from ._copies import Matrix, as_matrix, contiguous, transposed

_FEW_TOKENS, _FEW_WEIGHTS = 1024, 2**20
"""Up to these sizes, an eager training step is mostly host time."""
_BAND = 128
"""The rows in a band of `gelu_gradients`, as in gradients.rs."""
_BAND_SHARED_BYTES = 100 * 1024
"""The shared memory that a program of `gelu_gradients` takes."""
_SHORT_SUM, _MANY_ELEMENTS = 2048, 2**22
"""A product's column sums are fused into it if its depth is within the first, and its elements past the second."""


def is_ieee(tensor: Tensor) -> bool:
    """Whether products of this tensor must keep full f32 precision, and so cannot use TF32."""
    return tensor.dtype is torch.float32 and not _uses_tf32(tensor)


def _uses_tf32(f32: Tensor) -> bool:
    return f32.is_cuda and _tf32_is_on()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _tf32_is_on() -> bool:
    """`torch.backends.cuda.matmul.fp32_precision` asks the same, five times as slowly."""
    return bool(f32_precision("cuda", "matmul") == "tf32")


def is_native(tensor: Tensor) -> bool:
    """Whether the tensor's kernels run as native CPU code, which is slow on kernels that keep a GPU's tiles."""
    return tensor.is_cpu and _has_native_code()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_native_code() -> bool:
    code = kernels.products.matmul._code
    return not code.sanitize and bool(runnable(code.cpu))


def operands(a: Matrix, b: Matrix) -> tuple[Any, ...]:
    """The arguments that a kernel for `a @ b` starts with."""
    left, m, k, a_down, a_across = a
    right, _, n, b_down, b_across = b
    return left, right, m, n, k, a_down, a_across, b_down, b_across


def multiply(a: Matrix, b: Matrix, out: Tensor, bias: Tensor | None = None) -> None:
    """Computes `a @ b`, plus any bias, into `out`, which is contiguous and may have its rows in several dimensions."""
    kernels.products.matmul[None](*operands(a, b), bias, out, BIAS=bias is not None, IEEE=is_ieee(out))


def fill_gradients(
    grad: Matrix, x: Tensor, weight: Tensor, dx: Tensor | None, dw: Tensor | None, db: Tensor | None
) -> None:
    """Computes those of a linear layer's gradients that are not None. For a small layer they take one launch."""
    dy, tokens, outputs, _, _ = grad
    is_contiguous = dy.is_contiguous() and x.is_contiguous() and weight.is_contiguous()
    is_small = tokens <= _FEW_TOKENS and weight.numel() <= _FEW_WEIGHTS
    if dw is not None and is_contiguous and is_small and not is_native(dy):
        rows, columns, depth, stages = _small_tiling(dy, tokens, ieee := is_ieee(dy))
        (kernels.ieee_gradients if ieee else kernels.gradients).linear_gradients[None](
            dy, x, weight, dx, dw, db, tokens, outputs, weight.shape[1], DX=dx is not None, DB=db is not None,
            IEEE=ieee, ROWS=rows, COLUMNS=columns, DEPTH=depth, num_stages=stages,
        )  # fmt: skip
        return
    if dx is not None:
        multiply(grad, as_matrix(weight), dx)
    if dw is not None:
        multiply(transposed(grad), as_matrix(x), dw)
    if db is not None:
        sum_columns(grad, db)


def _small_tiling(dy: Tensor, tokens: int, ieee: bool) -> tuple[int, int, int, int]:
    """The rows, columns, depth and stages."""
    if ieee:
        return (32, 32, 32, 3) if tokens <= 256 else (64, 64, 32, 3)
    # Under 64 rows, Triton uses the older tensor-core instructions, which take TF32 in any layout.
    return (32, 64, 32, 4) if dy.dtype is torch.float32 else (64, 64, 64, 4)


def through_gelu(
    grad: Matrix, weight: Tensor, slopes: Tensor, out: Tensor, *, may_sum: bool
) -> Tensor | None:
    """Fills `out` with `(grad @ weight) * slopes`. It returns the column sums too, if they come cheaply."""
    (dy, tokens, depth, _, _), width, slopes = grad, weight.shape[1], contiguous(slopes)
    pays = (
        may_sum
        and depth <= _SHORT_SUM
        and tokens * width > _MANY_ELEMENTS
        and dy.dtype is not torch.float32
        and not is_native(dy)
    )
    if not (pays and dy.is_contiguous() and weight.is_contiguous() and _fits_two_bands(dy.device)):
        kernels.products.matmul_gelu_backward[None](
            *operands(grad, as_matrix(weight)), slopes, out, IEEE=is_ieee(out)
        )
        return None
    bands = out.new_empty(-(-tokens // _BAND), width, dtype=torch.float32)
    kernels.gradients.gelu_gradients[None](dy, weight, slopes, out, bands, tokens, width, depth)
    sum_columns(as_matrix(bands), sums := out.new_empty(width))
    return sums


@functools.cache
def _fits_two_bands(device: torch.device) -> bool:
    """Whether two bands fit in the card's shared memory.

    The executor answers as an H100 would, so that it tests that path.
    """
    card: Any = device.type == "cuda" and torch.cuda.get_device_properties(device)
    return not card or bool(card.shared_memory_per_block_optin >= 2 * _BAND_SHARED_BYTES)
