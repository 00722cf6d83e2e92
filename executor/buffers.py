"""The memory that a CPU launch is given."""

from __future__ import annotations

from typing import NamedTuple

from ..ir.dtypes import DType


class Buffer(NamedTuple):
    """Host memory. A pointer may reach elements `-before` to `extent - 1`. Null has address and extent 0."""

    name: str
    address: int
    dtype: DType
    before: int
    extent: int
    param: str = ""
    """The name of the parameter through which the kernel reaches this buffer. The executor fills it in."""

    @property
    def argument(self) -> str:
        """The name of the caller's array, also when this buffer is a view of it as another dtype."""
        return self.name.partition(" as ")[0]

    def viewed_as(self, dtype: DType) -> Buffer:
        """The same bytes as whole elements of `dtype`.

        The view's element 0 is the one that contains this buffer's address.
        """
        if dtype is self.dtype:
            return self
        own, width = self.dtype.bytes, dtype.bytes
        zero, first = self.address // width, -((self.before * own - self.address) // width)
        end = max(first, (self.address + self.extent * own) // width)
        return Buffer(f"{self.name} as {dtype}", zero * width, dtype, zero - first, end - zero, self.param)


class HostDescriptor(NamedTuple):
    """The argument for a descriptor parameter. Strides count elements."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    pad_nan: bool
