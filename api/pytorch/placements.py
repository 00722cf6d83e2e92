"""Where a tensor's elements lie in memory. A derived kernel addresses a gradient just as it would the tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.torch_private import is_lazy


class Placement(NamedTuple):
    """A tensor's shape, strides, dtype and device. It holds no tensor, and so keeps no memory alive."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    is_contiguous: bool

    @staticmethod
    def of(tensor: Tensor) -> Placement:
        return Placement(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_contiguous())

    @property
    def _axes(self) -> list[tuple[int, int]]:
        """The stride and size of each axis that has several elements, from the innermost in memory."""
        return sorted(
            (stride, size) for stride, size in zip(self.strides, self.shape, strict=True) if size > 1
        )

    @property
    def span(self) -> int:
        return 1 + sum(stride * (size - 1) for stride, size in self._axes)

    @property
    def may_overlap_itself(self) -> bool:
        """Whether two elements may share an address, as they do after `expand` or `unfold`."""
        return not self.is_contiguous and not _are_nested(self._axes)

    @property
    def is_dense(self) -> bool:
        """Whether it has neither gaps nor overlaps."""
        return self.is_contiguous or (math.prod(self.shape) == self.span and not self.may_overlap_itself)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def new_gradient(self, is_zeroed: bool) -> Tensor:
        """Allocates a gradient for a kernel to fill.

        With gaps or overlaps it is flat, so the kernel may write all of it.
        """
        flat = self if self.is_dense else self._replace(shape=[self.span], strides=[1])
        return flat.empty().zero_() if is_zeroed else flat.empty()

    def elements_of(self, gradient: Tensor) -> Tensor:
        """Views a buffer from `new_gradient` in the tensor's own shape."""
        return gradient if self.is_dense else gradient.as_strided(self.shape, self.strides)

    def holding(self, tensor: Tensor) -> Tensor:
        """The tensor, copied to this placement if need be.

        Autograd's gradients and saved tensors may have any strides.
        """
        if tensor.layout is not torch.strided:
            tensor = tensor.to_dense()
        is_alike = tensor.is_contiguous() if self.is_contiguous else tensor.stride() == self.strides
        return tensor if is_alike and not is_lazy(tensor) else self.filled(self.empty(), tensor)

    def filled(self, target: Tensor, values: Tensor) -> Tensor:
        """Copies `values` to `target`, which has this placement. Elements that share an address must be equal."""
        if not self.may_overlap_itself:
            return target.copy_(values)
        target.as_strided([self.span], [1], target.storage_offset())[self._addresses()] = values
        return target

    def shared_out(self, gradient: Tensor) -> Tensor:
        """Elements that share an address each get an equal part of its gradient, as with `as_strided`."""
        if not self.may_overlap_itself:
            return gradient
        if _are_nested([axis for axis in self._axes if axis[0] != 0]):
            once = gradient[tuple(slice(1 if stride == 0 else None) for stride in self.strides)]
            return (once / (gradient.numel() // once.numel())).expand(self.shape)
        addresses = self._addresses()
        counts = addresses.new_zeros(self.span).index_put_([addresses], addresses.new_ones(()), True)
        return gradient / counts[addresses]

    def _addresses(self) -> Tensor:
        return torch.arange(self.span, device=self.device).as_strided(self.shape, self.strides)


@torch.library.custom_op("teenyc::in_own_storage", mutates_args=())
def in_own_storage(values: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy at storage offset 0. This is an operator because `torch.compile` would drop a plain copy as needless."""
    return values.new_empty_strided(values.shape, strides).copy_(values)


in_own_storage.register_fake(lambda values, strides: values.new_empty_strided(values.shape, strides))


def _are_nested(axes: Sequence[tuple[int, int]]) -> bool:
    """Whether each axis's stride is past all that the earlier axes reach, so that no elements overlap."""
    reach = 0
    for stride, size in axes:
        if stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


class Window(NamedTuple):
    """Where a view lies in its base, for a view that covers only part of the base."""

    placement: Placement
    offset: int | torch.SymInt

    @staticmethod
    def of(view: Tensor, base: Tensor) -> Window | None:
        """The view's window. None if it has all of the base's elements, since a kernel cannot then tell them apart."""
        if view is base:
            return None
        placement, offset = Placement.of(view), view.storage_offset() - base.storage_offset()
        is_whole = placement.is_dense and offset == 0 and view.numel() == Placement.of(base).span
        return None if is_whole else Window(placement, offset)

    def within(self, base: Tensor) -> Tensor:
        """The same part of another tensor that is laid out as the base is."""
        shape, strides, *_ = self.placement
        return base.as_strided(shape, strides, base.storage_offset() + self.offset)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors in one storage may share an element. Different columns of one matrix do not."""
    if a.numel() == 0 or b.numel() == 0:
        return False
    places = [
        (each.storage_offset() * each.itemsize, each.itemsize, Placement.of(each)._axes) for each in (a, b)
    ]

    def are_apart_in_rows(pitch: int | None) -> bool:
        """Whether they take different columns, when memory is cut into rows of that many bytes, or is one row."""
        columns = []
        for first, width, axes in places:
            steps = [(stride * width, size) for stride, size in axes]
            reach = sum(step * (size - 1) for step, size in steps if pitch is None or step % pitch != 0)
            start = first if pitch is None else first % pitch
            columns.append((start, start + reach + width))
        (start, end), (other_start, other_end) = columns
        fit = pitch is None or (end <= pitch and other_end <= pitch)
        return bool(fit and (end <= other_start or other_end <= start))

    pitches = [stride * width for _, width, axes in places for stride, _ in axes if stride != 0]
    return not any(map(are_apart_in_rows, [None, *pitches]))
