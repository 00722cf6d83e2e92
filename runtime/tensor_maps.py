"""Encodes the TMA descriptors that a plan builds on the host."""

from __future__ import annotations

import ctypes
from ctypes import c_uint32, c_uint64, c_void_p

from ..ir.expr import Leaves
from ..ir.plans import HostDescriptor, TensorMap
from . import cuda
from .formulas import values_of

SIZE = 128
_L2_PROMOTION_128_BYTES = 2


class Encoder:
    """Keeps the descriptor at `destination` pointing at the latest address."""

    def __init__(
        self, destination: int, descriptor: HostDescriptor, layout: TensorMap, leaves: Leaves
    ) -> None:
        # The driver lists axes innermost first, and takes only the outer strides, in bytes.
        shape = values_of(descriptor.shape, leaves)[::-1]
        strides = [
            stride * layout.element_bytes for stride in reversed(values_of(descriptor.strides, leaves))
        ]
        rank = len(shape)
        self._destination, self._address = c_void_p(destination), c_void_p()
        self._replace_address = cuda.driver().cuTensorMapReplaceAddress
        self._encode = cuda.driver().cuTensorMapEncodeTiled
        self._arguments = (
            self._destination,
            layout.data_type,
            rank,
            self._address,
            (c_uint64 * rank)(*shape),
            (c_uint64 * rank)(*strides[1:]),
            (c_uint32 * rank)(*reversed(layout.box)),
            (c_uint32 * rank)(*[1] * rank),
            0,
            layout.swizzle,
            _L2_PROMOTION_128_BYTES,
            int(descriptor.pad_nan),
        )
        # Drivers up to 13.1 set a bit that lets the hardware read past a small tensor.
        span = (
            sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            + layout.element_bytes
        )
        needs_repair = span < 128 * 1024 and cuda.driver_version() <= 13010
        self._flags = ctypes.c_uint64.from_address(destination + 8) if needs_repair else None

    def point_at(self, address: int) -> int:
        """Returns the driver's status."""
        previous = self._address.value
        if address == previous:
            return 0
        self._address.value = address
        status: int = (
            self._replace_address(self._destination, self._address)
            if previous
            else self._encode(*self._arguments)
        )
        if status:
            self._address.value = None
        elif self._flags is not None:
            self._flags.value &= ~(1 << 21)
        return status
