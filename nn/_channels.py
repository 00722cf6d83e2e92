"""Launches the kernels of channels.rs."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import kernels
from ._checks import is_only_a_shape
from ._copies import Matrix, contiguous, new_like

_MOST_SCHEDULED = 2**31 - 2**24
"""With about 2³¹ elements, a derived kernel keeps the forward kernel's tiles, and is slow and takes much memory."""


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """Adds a bias along dimension 1. The result is channels-last if `x` is, and else contiguous."""
    batch, channels, *rest = x.shape
    is_channels_last = _is_channels_last(x)
    x = x if is_channels_last else contiguous(x)
    y = torch.empty_like(x) if is_channels_last else new_like(x)
    if is_only_a_shape(y):
        return y
    if (run := math.prod(rest)) == 1 or is_channels_last:
        kernels.channels.add_row[None](x, contiguous(bias), y, batch * run, channels)
    else:
        kernels.channels.add_bias[None](x, contiguous(bias), y, batch, channels, run)
    return y


def channel_sums(x: Tensor) -> Tensor:
    """The sums over every dimension but 1."""
    batch, channels, *rest = x.shape
    sums, run = x.new_empty(channels), math.prod(rest)
    if is_only_a_shape(x):
        return sums
    if run <= 1 or _is_channels_last(x):
        rows = contiguous(x.movedim(1, -1) if rest else x)
        sum_columns((rows, batch * run, channels, channels or 1, 1), sums)
    elif x.numel() <= _MOST_SCHEDULED:
        kernels.channels.add_bias_vjp[None](None, None, None, batch, channels, run, contiguous(x), sums)
    else:
        of_planes = x.new_empty(batch * channels, dtype=torch.float32)
        sum_columns((contiguous(x), run, batch * channels, 1, run), of_planes)
        sum_columns((of_planes, batch, channels, channels, 1), sums)
    return sums


def sum_columns(matrix: Matrix, sums: Tensor) -> None:
    x, rows, columns, down, across = matrix
    kernels.channels.column_sums[None](x, sums, rows, columns, down, across)
