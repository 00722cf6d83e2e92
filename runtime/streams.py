"""Keeps a launch in order with the work that its arrays' libraries have on other streams."""

from __future__ import annotations

from collections.abc import Mapping

from . import cuda
from .arguments import Call, Request
from .arrays import Array, launch_stream
from .lists import ordered_buffers


def stream_for(call: Call | Request, device: cuda.Device) -> int:
    """The stream to launch on. It is made to wait for any work on the arrays that is queued on other streams."""
    arrays = ordered_buffers(call.arrays, call.lists)
    stream = launch_stream(arrays.values(), call.stream, device)
    for other in _other_streams(arrays, stream, device):
        device.order_streams(other, stream)
    return stream


def hand_back(call: Call, stream: int, device: cuda.Device) -> None:
    """After a launch, makes the arrays' own streams wait for it, and keeps borrowed arrays alive until it has run."""
    arrays = ordered_buffers(call.arrays, call.lists)
    if call.stream is None:  # The caller does not know which stream to wait for.
        for other in _other_streams(arrays, stream, device):
            device.order_streams(stream, other)
    loans = [array.owner for array in arrays.values() if array.is_on_loan]
    if loans and not device.is_capturing(stream):
        device.keep_until_done(loans, stream)


def _other_streams(arrays: Mapping[str, Array], stream: int, device: cuda.Device) -> set[int]:
    others = {array.stream for array in arrays.values() if array.stream} - {stream or cuda.LEGACY_STREAM}
    # A graph runs when it is replayed, so it has no order with the work of streams outside it.
    return set(filter(device.is_capturing, others)) if others and device.is_capturing(stream) else others
