"""Contiguous copies of tensors with any strides, and tensors read as matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import kernels
from ._checks import is_only_a_shape

Matrix = tuple[Tensor, int, int, int, int]
"""A tensor with its rows, columns, and strides down and across. A torch view would cost ten times as much to make."""
_Axis = tuple[int, int, int]
"""One axis of a copy: its size, the source's stride and the target's."""
_NO_AXIS = (1, 0, 0)


def new_like(tensor: Tensor) -> Tensor:
    """A new contiguous tensor like this one. It takes half the time of `tensor.new_empty(tensor.shape)`."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """Copies `source` into `target`, which must be contiguous and have as many elements, in any shape."""
    if not is_only_a_shape(source) and source.numel():
        _copy(target, source)
    return target


def _copy(target: Tensor, source: Tensor) -> None:
    across, *outer = _merged_axes(source.shape, source.stride()) or [_NO_AXIS]
    if len(outer) <= 1:
        return _copy_three_axes(target, source, _NO_AXIS, outer[0] if outer else _NO_AXIS, across)
    # The kernel copies matrices whose two axes are the target's contiguous one and the source's.
    down, *outer = sorted(outer, key=lambda axis: axis[1] or math.inf)
    *outer, batch = sorted(outer, key=lambda axis: axis[0])

    def copy(y: Tensor, x: Tensor, axes: int) -> None:
        if axes:
            for pair in zip(y, x, strict=True):
                copy(*pair, axes - 1)
        else:
            _copy_three_axes(y, x, batch, down, across)

    if outer:  # More axes than the kernel has.
        sizes, source_strides, target_strides = zip(*outer, batch, down, across, strict=True)
        target, source = target.as_strided(sizes, target_strides), source.as_strided(sizes, source_strides)
    copy(target, source, len(outer))


def _copy_three_axes(y: Tensor, x: Tensor, batch: _Axis, down: _Axis, across: _Axis) -> None:
    (count, x_next, y_next), (height, x_down, y_down), (width, x_across, _) = batch, down, across
    kernels.copies.copy[None](x, y, count, height, width, x_next, x_down, x_across, y_next, y_down)


def _merged_axes(shape: Sequence[int], strides: Sequence[int]) -> list[_Axis]:
    """The axes from last to first, with neighbours merged where they step through memory as one axis."""
    axes: list[_Axis] = []
    elements = 1
    for index in range(len(shape) - 1, -1, -1):
        size, stride = shape[index], strides[index]
        if size == 1:
            continue
        last_size, last_stride, target_stride = axes[-1] if axes else _NO_AXIS
        if axes and stride == last_size * last_stride and size * last_size <= 2**30:
            axes[-1] = (size * last_size, last_stride, target_stride)
        else:
            axes.append((size, stride, elements))
        elements *= size
    return axes


def contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else copy_into(new_like(tensor), tensor)


def as_matrix(tensor: Tensor) -> Matrix:
    """The tensor as a matrix, with its leading dimensions merged.

    It is copied unless it is contiguous along rows or columns.
    """
    shape = tensor.shape
    if len(shape) != 2:
        return contiguous(tensor), math.prod(shape[:-1]), shape[-1], shape[-1] or 1, 1
    (rows, columns), (down, across) = shape, tensor.stride()
    if (across == 1 and down) or (down == 1 and across):
        return tensor, rows, columns, down, across
    return contiguous(tensor), rows, columns, columns or 1, 1


def in_place(tensor: Tensor) -> Matrix:
    """A 2-D tensor as a matrix, with no copy whatever its strides."""
    (rows, columns), (down, across) = tensor.shape, tensor.stride()
    return tensor, rows, columns, down, across


def transposed(matrix: Matrix) -> Matrix:
    tensor, rows, columns, down, across = matrix
    return tensor, columns, rows, across, down
