"""Converts between a DTensor, such as a parameter under FSDP2, and the plain tensors that kernels take."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. A torch without `torch.distributed` has no such class to ask."""
    return hasattr(tensor, "placements")


def placed_like(sharded: Any, tensor: Any) -> Any:
    """`tensor` as a DTensor with the placements of `sharded`.

    A plain tensor is assumed to be whole, and the same on every rank.
    """
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = sharded.device_mesh, sharded.placements
    if not is_sharded(tensor):
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None).to(sharded.device)
    return tensor if tensor.placements == placements else tensor.redistribute(mesh, placements)


def local_part(sharded: Tensor, tensor: Tensor) -> Tensor:
    """The elements of `tensor` that this rank holds of `sharded`."""
    part: Tensor = placed_like(sharded, tensor).to_local()
    return part


def gathered(sharded: Any, part: Tensor) -> Tensor:
    """The whole matrix, from each rank's `local_part` of it."""
    from torch.distributed.tensor import DTensor

    columns = sharded.shape[1]
    spread = DTensor.from_local(
        part.contiguous(), sharded.device_mesh, sharded.placements, shape=sharded.shape, stride=(columns, 1)
    )
    return spread.full_tensor().to(part.device)
