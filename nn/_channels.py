"""Launches the kernels of channels.rs."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import kernels
from ._checks import is_only_a_shape
from ._copies import Matrix, contiguous, new_like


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
    else:
        kernels.channels.channel_sums[None](contiguous(x), sums, batch, channels, run)
    return sums


def sum_columns(matrix: Matrix, sums: Tensor) -> None:
    x, rows, columns, down, across = matrix
    kernels.channels.column_sums[None](x, sums, rows, columns, down, across)
