"""Contiguous copies of tensors with any strides."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import kernels
from ._checks import is_only_a_shape

_TILE_ELEMENTS = 64 * 64
_SHORT_SIDE = 8


class _Axis(NamedTuple):
    size: int
    source_stride: int
    target_stride: int


_NO_AXIS = _Axis(1, 0, 0)


def copy_into(target: Tensor, source: Tensor, *, to_tf32: bool = False) -> Tensor:
    """`target` is contiguous and has as many elements, in any shape."""
    if is_only_a_shape(source) or not source.numel():
        return target
    across, *outer = _merged_axes(source) or [_NO_AXIS]
    # A tile spans the axis along which the target is consecutive, and the one along which the source is.
    outer.sort(key=lambda axis: axis.source_stride or source.numel())
    down = outer.pop(0) if outer else _NO_AXIS
    outer.sort(key=lambda axis: axis.size)
    batch = outer.pop() if outer else _NO_AXIS

    rows = 64
    if down.size <= _SHORT_SIDE:
        rows = 1 if down is _NO_AXIS else _SHORT_SIDE
    elif across.size <= _SHORT_SIDE:
        rows = _TILE_ELEMENTS // _SHORT_SIDE
    inner = (batch, down, across)
    arguments = [axis.size for axis in inner] + [axis.source_stride for axis in inner]
    arguments += [batch.target_stride, down.target_stride]

    def copy(x: Tensor, y: Tensor, axes: int) -> None:
        if axes:
            for pair in zip(x, y, strict=True):
                copy(*pair, axes - 1)
        else:
            kernels.copies.copy(x, y, *arguments, TO_TF32=to_tf32, ROWS=rows, COLUMNS=_TILE_ELEMENTS // rows)

    if outer:  # More axes than the kernel has.
        sizes, source_strides, target_strides = zip(*outer, *inner, strict=True)
        copy(source.as_strided(sizes, source_strides), target.as_strided(sizes, target_strides), len(outer))
    else:
        copy(source, target, 0)
    return target


def _merged_axes(source: Tensor) -> list[_Axis]:
    """From the last to the first, with neighbours that step through memory as one axis made into one."""
    axes: list[_Axis] = []
    elements = 1
    for size, stride in zip(reversed(source.shape), reversed(source.stride()), strict=True):
        if size == 1:
            continue
        if axes and stride == axes[-1].size * axes[-1].source_stride and size * axes[-1].size <= 2**30:
            axes[-1] = axes[-1]._replace(size=size * axes[-1].size)
        else:
            axes.append(_Axis(size, stride, elements))
        elements *= size
    return axes


def contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else copy_into(tensor.new_empty(tensor.shape), tensor)


def as_matrix(tensor: Tensor) -> Tensor:
    """With all leading dimensions as one, and consecutive along its rows or its columns."""
    if tensor.dim() != 2:
        tensor = contiguous(tensor).view(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    strides = tensor.stride()
    return tensor if is_only_a_shape(tensor) or min(strides) == 1 else contiguous(tensor)


def rounded_to_tf32(matrix: Tensor) -> Tensor:
    return copy_into(torch.empty_like(matrix, memory_format=torch.contiguous_format), matrix, to_tf32=True)
