"""Launches the kernels of channels.rs."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import kernels
from ._checks import is_only_a_shape
from ._copies import contiguous
from ._products import card

_BIAS_BYTES = 4096
_SUM_BYTES = 16384
"""What a program loads at a time."""
_LONG_RUN = 1024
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
    x = contiguous(x)
    if run >= _LONG_RUN:
        block = min(_SUM_BYTES // x.element_size(), 1 << (run - 1).bit_length())
        left = -(-run // block)
        partial = x.new_empty((batch, channels * left), dtype=torch.float32)
        kernels.channels.block_sums(x, partial, batch * channels, run, BLOCK=block)
    else:
        partial, left = _band_sums(x.view(batch, channels * run)), run
    sums = x.new_empty(channels)
    kernels.channels.channel_sums(partial, sums, partial.shape[0], channels, left)
    return sums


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
    wanted = max(_PROGRAMS_PER_SM * card(matrix.device)[0] // -(-max(columns, 1) // width), 1)
    steps = max(-(-rows // (wanted * height)), 1)
    bands = -(-rows // (steps * height))
    sums = matrix.new_empty((bands, columns), dtype=torch.float32)
    sizes = (rows, columns, *matrix.stride(), bands, steps)
    kernels.channels.column_sums(matrix, sums, *sizes, ADD=False, ROWS=height, COLUMNS=width)
    return sums
