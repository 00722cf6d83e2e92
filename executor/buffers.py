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
    """The function's parameter that leads to it, which the executor fills in."""

    @property
    def argument(self) -> str:
        """The name of the array that it is, or is a view of."""
        return self.name.partition(" as ")[0]

    def viewed_as(self, dtype: DType) -> Buffer:
        """The whole elements of that type among its bytes. Element 0 is the one that its address lies in."""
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
