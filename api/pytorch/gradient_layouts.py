"""Gives each gradient in a compiled graph the layout of its input, whatever the Op's backward returns.

The graph then depends only on the backward's parameters, so a cached graph stays right when the backward's body
changes.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.torch_private import FakeTensor, FunctionalTensor


def is_traced_and_plain(tensor: Tensor) -> bool:
    """Whether this is a tracer's stand-in for an ordinary tensor. A subclass may pass on tensors of other sizes."""
    return type(tensor) in (FakeTensor, FunctionalTensor) and tensor.layout == torch.strided


class Layout(NamedTuple):
    shape: Sequence[int]
    order: tuple[int, ...]
    """The dimensions, from the outermost in memory."""
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of_gradient(tensor: Tensor) -> Layout:
        dtype = (tensor.is_leaf and tensor.grad_dtype) or tensor.dtype
        return Layout(tensor.shape, tensor.dim_order(), dtype, tensor.device)

    def empty(self) -> Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=self.device)

    def imposed_on(self, grad: Tensor) -> Tensor:
        """The gradient in this layout. As autograd does, this sums a gradient that was broadcast, and casts it."""
        if grad.shape != (*self.shape,):
            grad = grad.sum_to_size(self.shape)
        is_alike = grad.dtype == self.dtype and grad.device == self.device and not grad.storage_offset()
        return grad if is_alike and grad.permute(self.order).is_contiguous() else self.empty().copy_(grad)


def packed(layouts: Sequence[Layout]) -> tuple[str, list[int]]:
    """Encodes layouts as an operator's arguments. The sizes are kept out of the text, since they may be symbolic."""
    text = json.dumps([(order, str(dtype), str(device)) for _, order, dtype, device in layouts])
    return text, [size for layout in layouts for size in layout.shape]


def unpacked(text: str, sizes: Sequence[int]) -> list[Layout]:
    rest = iter(sizes)
    return [Layout([*itertools.islice(rest, len(order))], order, *where) for order, *where in _parsed(text)]


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> list[tuple[Any, ...]]:
    return [
        ((*order,), getattr(torch, dtype.removeprefix("torch.")), torch.device(device))
        for order, dtype, device in json.loads(text)
    ]
