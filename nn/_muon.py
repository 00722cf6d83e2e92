"""The Muon optimiser. Matrices of one shape go through Newton-Schulz together, as a stack."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import kernels
from ._cards import card
from ._checks import check_alike, check_shape

_TILE = 128
"""Of the symmetric products. A stack's heights are padded to it."""
_ELEMENTWISE_TILE = 64
"""A stack's widths are padded to it."""
_MOST_STACKED_ELEMENTS = 2**26
_MOST_STEPS = 99
_GAINS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_GAINS["original"] = _GAINS[None]

Group = dict[str, Any]


class Muon(torch.optim.Muon):
    """`torch.optim.Muon`, with its arguments, defaults and `state_dict`, on teenyc's kernels."""

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Checks every group before it changes anything."""
        with torch.enable_grad():
            loss = closure() if closure else None
        stacks = [(group, stack) for group in self.param_groups for stack in self._stacks(group)]
        with torch.no_grad():
            for group, weights in stacks:
                for weight in weights:
                    if "momentum_buffer" not in self.state[weight]:
                        self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
                _step(weights, [self.state[weight]["momentum_buffer"] for weight in weights], group)
        return loss

    def _stacks(self, group: Group) -> list[list[Tensor]]:
        _check_settings(group)
        alike: defaultdict[tuple[torch.device, int, int], list[Tensor]] = defaultdict(list)
        for weight in group["params"]:
            if weight.dim() != 2:
                raise ValueError(f"Muon only supports 2D parameters, and one has shape {list(weight.shape)}")
            if weight.grad is not None:
                average = self.state.get(weight, {}).get("momentum_buffer")
                check_alike("Muon", {"param": weight, "grad": weight.grad}, momentum_buffer=average)
                check_shape("Muon", "momentum_buffer", average, *weight.shape)
                if weight.numel():
                    alike[weight.device, *_padded_shape(weight)].append(weight)
        stacks = []
        for (_, height, width), weights in alike.items():
            most = max(1, _MOST_STACKED_ELEMENTS // (height * width))
            stacks += [weights[start : start + most] for start in range(0, len(weights), most)]
        return stacks


def _check_settings(group: Group) -> None:
    if len(group["ns_coefficients"]) != 3:
        raise ValueError(f"`ns_coefficients` must be 3 numbers, not {group['ns_coefficients']}")
    if not isinstance(group["ns_steps"], int) or group["ns_steps"] > _MOST_STEPS:
        raise ValueError(f"`ns_steps` must be an integer of at most {_MOST_STEPS}, not {group['ns_steps']}")
    if group["adjust_lr_fn"] not in _GAINS:
        raise ValueError(f"`adjust_lr_fn` must be one of {list(_GAINS)}, not {group['adjust_lr_fn']!r}")


def _padded_shape(weight: Tensor) -> tuple[int, int]:
    rows, columns = sorted(weight.shape)
    return -(-rows // _TILE) * _TILE, -(-columns // _ELEMENTWISE_TILE) * _ELEMENTWISE_TILE


def _lying(matrix: Tensor) -> tuple[int, ...]:
    """The strides of the matrix, or of its transpose if that has fewer rows."""
    return matrix.stride()[::-1] if matrix.shape[0] > matrix.shape[1] else matrix.stride()


def _step(weights: Sequence[Tensor], averages: Sequence[Tensor], group: Group) -> None:
    count, (height, width), device = len(weights), _padded_shape(weights[0]), weights[0].device
    tiles = height * width // _ELEMENTWISE_TILE**2
    stack = torch.empty((count, height, width), dtype=torch.bfloat16, device=device)
    squares = torch.empty((count, tiles), dtype=torch.float32, device=device)
    scales = squares.new_empty(count)

    momentum = float(group["momentum"])
    for weight, average, x, own_squares in zip(weights, averages, stack, squares, strict=True):
        assert weight.grad is not None
        sizes = (*sorted(weight.shape), *_lying(weight.grad), *_lying(average), height, width)
        kernels.muon.take_gradient(
            weight.grad, average, x, own_squares, *sizes, momentum, 1 - momentum,
            NESTEROV=bool(group["nesterov"]), TILE=_ELEMENTWISE_TILE,
        )  # fmt: skip
    kernels.muon.find_scales(squares, scales, count, tiles, float(group["eps"]))

    stack = _newton_schulz(stack, scales, group["ns_coefficients"], group["ns_steps"])

    lr = group["lr"]
    lr_at = lr.to(device, torch.float32) if isinstance(lr, Tensor) and lr.is_cuda else None
    rates = float(lr) if lr_at is None else 0.0, float(group["weight_decay"])
    for weight, x, scale in zip(weights, stack, scales, strict=True):
        gain = _GAINS[group["adjust_lr_fn"]](*weight.shape)
        kernels.muon.update(
            weight, x, scale, lr_at, *sorted(weight.shape), *_lying(weight), height, width, *rates, gain,
            LR_IN_MEMORY=lr_at is not None, TILE=_ELEMENTWISE_TILE,
        )  # fmt: skip


def _newton_schulz(x: Tensor, scales: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    """No kernel writes what it reads: each iteration goes from one stack to another."""
    (count, height, width), (a, b, c) = x.shape, map(float, coefficients)
    following, factor = torch.empty_like(x), x.new_empty((count, height, height))
    gram = torch.empty_like(factor) if c else None
    sms, is_roomy, _ = card(x.device)
    columns = 256 if is_roomy and x.numel() >= sms * _TILE * 256 else 64
    for _ in range(steps):
        if c:
            kernels.newton_schulz.gram(x, scales, gram, count, height, width, 0.0, 1.0, TILE=_TILE)
            kernels.newton_schulz.quadratic(gram, factor, count, height, a, b, c, TILE=_TILE)
        else:
            kernels.newton_schulz.gram(x, scales, factor, count, height, width, a, b, TILE=_TILE)
        kernels.newton_schulz.multiply(
            factor, x, following, count, height, width, ROWS=_TILE, COLUMNS=columns
        )
        x, following = following, x
    return x
