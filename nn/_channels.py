"""Launches the kernels of channels.rs."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import kernels
from ._cards import card
from ._checks import is_only_a_shape
from ._copies import contiguous

_BIAS_BYTES = 4096
_SUM_BYTES = 16384
"""What a program loads at a time."""
_LONG_RUN = 512
_FEW_ELEMENTS = 8192
"""Of one channel. A single program sums them sooner than a second launch starts."""
_MANY_CHANNELS, _COALESCED_BYTES = 1024, 64
"""With that many channels, and runs of that length, a program for each channel keeps the card busy."""
_ONE_BAND = 1024
"""Rows that are summed faster by one program for each few columns than by two launches."""
_PROGRAMS_PER_SM = 4
_MANY_COLUMNS = 2**16
"""They fill the card even in wide tiles."""


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """Along dimension 1. The result is channels-last if `x` is, and else contiguous."""
    if _is_channels_last(x):
        y, run = torch.empty_like(x), 1
    else:
        x = contiguous(x)
        y, run = x.new_empty(x.shape), math.prod(x.shape[2:])
    if not is_only_a_shape(y):
        block = _BIAS_BYTES // x.element_size()
        kernels.channels.add_bias(x, contiguous(bias), y, x.numel(), x.shape[1], run, BLOCK=block)
    return y


def channel_sums(x: Tensor) -> Tensor:
    """The sums over every dimension but 1."""
    if is_only_a_shape(x):
        return x.new_empty(x.shape[1])
    batch, channels, run = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    if run <= 1 or _is_channels_last(x):
        return column_sums(contiguous(x.movedim(1, -1)).view(batch * run, channels), x.dtype)
    return _run_sums(contiguous(x).view(batch, channels, run), x.dtype)


def _run_sums(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a contiguous tensor, over the first and last of its three axes."""
    (batch, channels, run), width = x.shape, 1 << (x.shape[2] - 1).bit_length()
    if run >= _LONG_RUN:
        block = min(_SUM_BYTES // x.element_size(), width)
        blocks, warps = -(-run // block), max(block * x.element_size() // 2048, 1)
        partial = x.new_empty((batch, channels, blocks), dtype=torch.float32)
        sizes = (batch * channels, run, blocks)
        kernels.channels.block_sums(
            x, partial, *sizes, ONCE=_outgrows_the_cache(x), BLOCK=block, num_warps=warps
        )
        return _run_sums(partial, dtype)
    fills_the_card = channels >= _MANY_CHANNELS and run * x.element_size() >= _COALESCED_BYTES
    if batch * run > _FEW_ELEMENTS and not fills_the_card:
        bands = _band_sums(x.view(batch, channels * run))
        x = bands.view(len(bands), channels, run)
    sums, width = x.new_empty(channels, dtype=dtype), max(width, 4)
    tile, warps = (256, 1) if max(len(x), 1) * width <= 256 else (2048, 4)
    kernels.channels.channel_sums(
        x, sums, *x.shape, ONCE=_outgrows_the_cache(x), ROWS=tile // width, COLUMNS=width, num_warps=warps
    )
    return sums


def _outgrows_the_cache(x: Tensor) -> bool:
    """Each half of the L2 cache keeps its own copy of what its SMs read."""
    return 2 * x.nbytes > card(x.device).cache_bytes


def column_sums(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    sums = matrix.new_empty(matrix.shape[1], dtype=dtype)
    if not is_only_a_shape(sums):
        sum_in_one_launch(_band_sums(matrix) if matrix.shape[0] > _ONE_BAND else matrix, sums, add=False)
    return sums


def sum_in_one_launch(matrix: Tensor, sums: Tensor, *, add: bool) -> None:
    height, width = 512, 32 // matrix.element_size()
    sizes = (*matrix.shape, *matrix.stride(), 1, -(-matrix.shape[0] // height))
    kernels.channels.column_sums(matrix, sums, *sizes, ADD=add, ROWS=height, COLUMNS=width)


def _band_sums(matrix: Tensor) -> Tensor:
    """The column sums of each band of rows, in f32. There are enough bands to keep the card busy."""
    rows, columns = matrix.shape
    height, width = (16, 256) if columns >= _MANY_COLUMNS else (128, 64)
    wanted = max(_PROGRAMS_PER_SM * card(matrix.device).sms // -(-max(columns, 1) // width), 1)
    steps = max(-(-rows // (wanted * height)), 1)
    bands = -(-rows // (steps * height))
    sums = matrix.new_empty((bands, columns), dtype=torch.float32)
    sizes = (rows, columns, *matrix.stride(), bands, steps)
    kernels.channels.column_sums(matrix, sums, *sizes, ADD=False, ROWS=height, COLUMNS=width)
    return sums
