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
_SHORT_RUN, _FEW_RUNS = 128, 64
"""Short runs are slow to read one channel at a time, so a batch of more than a few is summed first."""
_FEW_STEPS = 8
"""A program takes this many rather than leave a second launch to do."""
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
    runs = x.view(batch, channels, run)
    if run <= _SHORT_RUN and batch > _FEW_RUNS:
        bands = _band_sums(x.view(batch, channels * run))
        runs = bands.view(len(bands), channels, run)
    return _run_sums(runs, x.dtype)


def _run_sums(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a contiguous tensor, over the first and last of its three axes."""
    batch, channels, run = x.shape
    tile = _SUM_BYTES // x.element_size()
    width = min(tile, max(64, 1 << (run - 1).bit_length()))
    height = tile // width if batch > 1 else 1
    steps, parts = max(-(-batch // height), 1), -(-run // width)
    if parts > 1 or steps > _FEW_STEPS:
        wanted = max(_PROGRAMS_PER_SM * card(x.device).sms // max(channels, 1), 1)
        steps = 1 if height == 1 else -(-steps // wanted)
    bands = max(-(-batch // (steps * height)), 1)
    is_last = bands * parts == 1
    sums = (
        x.new_empty(channels, dtype=dtype)
        if is_last
        else x.new_empty((1, channels, bands * parts), dtype=torch.float32)
    )
    warps = 4 if height > 1 else max(8 * width // tile, 1)
    sizes, once = (batch, channels, run, bands, steps), _outgrows_the_cache(x)
    kernels.channels.run_sums(x, sums, *sizes, ONCE=once, ROWS=height, COLUMNS=width, num_warps=warps)
    return sums if is_last else _run_sums(sums, dtype)


def _outgrows_the_cache(x: Tensor) -> bool:
    """Each half of the L2 cache keeps its own copy of what its SMs read."""
    return 2 * x.numel() * x.element_size() > card(x.device).cache_bytes


def column_sums(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    sums = matrix.new_empty(matrix.shape[1], dtype=dtype)
    if not is_only_a_shape(sums):
        sum_in_one_launch(_band_sums(matrix) if matrix.shape[0] > _ONE_BAND else matrix, sums, add=False)
    return sums


def sum_in_one_launch(matrix: Tensor, sums: Tensor, *, add: bool) -> None:
    height, width = 512, 32 // matrix.element_size()
    sizes = (*matrix.shape, *matrix.stride(), 1, -(-matrix.shape[0] // height))
    kernels.channels.column_sums(matrix, sums, *sizes, ADD=add, ONCE=False, ROWS=height, COLUMNS=width)


def _band_sums(matrix: Tensor) -> Tensor:
    """The column sums of each band of rows, in f32. There are enough bands to keep the card busy."""
    rows, columns = matrix.shape
    height, width = (16, 256) if columns >= _MANY_COLUMNS else (128, 64)
    wanted = max(_PROGRAMS_PER_SM * card(matrix.device).sms // -(-max(columns, 1) // width), 1)
    steps = max(-(-rows // (wanted * height)), 1)
    bands = -(-rows // (steps * height))
    sums = matrix.new_empty((bands, columns), dtype=torch.float32)
    sizes = (rows, columns, *matrix.stride(), bands, steps)
    once = _outgrows_the_cache(matrix)
    kernels.channels.column_sums(matrix, sums, *sizes, ADD=False, ONCE=once, ROWS=height, COLUMNS=width)
    return sums
