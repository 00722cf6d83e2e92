"""The Muon optimiser. Matrices of one shape go through Newton-Schulz together, as a stack."""

from __future__ import annotations

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.torch_private import hidden_from_dynamo
from . import _shards, kernels
from ._checks import check_dense, check_dtype, check_shape

_TILE, _DEPTH = 128, 64
"""The tile of the symmetric products. A stack's heights and widths are padded to multiples of these."""
_MOST_STACKED_ELEMENTS = 2**26
_MOST_STEPS = 99
_GAINS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_GAINS["original"] = _GAINS[None]

Group = dict[str, Any]


class Muon(torch.optim.Muon):
    """`torch.optim.Muon`, with its arguments, defaults and `state_dict`, on teenyc's kernels."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        # Torch checks and completes every setting but `adjust_lr_fn`, since older versions know fewer of its values.
        given = inspect.signature(torch.optim.Muon).bind(*args, **keywords).arguments
        params, rule = given.pop("params"), given.pop("adjust_lr_fn", None)
        _check_rule(rule)
        defaults = torch.optim.Muon([{"params": []}], **given).defaults | {"adjust_lr_fn": rule}
        torch.optim.Optimizer.__init__(self, params, defaults)
        for group in self.param_groups:
            _check_matrices(group)

    functools.update_wrapper(__init__, torch.optim.Muon.__init__)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state, keeping each momentum in its gradient's dtype. Torch would round it to its parameter's."""
        loaded: dict[str, Any] = {}
        with self.register_load_state_dict_pre_hook(
            lambda _, after_other_hooks: loaded.update(after_other_hooks)
        ):
            super().load_state_dict(state_dict)
        for saved_group, group in zip(loaded["param_groups"], self.param_groups, strict=True):
            for number, weight in zip(saved_group["params"], group["params"], strict=True):
                saved = loaded["state"].get(number, {}).get("momentum_buffer")
                if saved is not None and weight.is_leaf and weight.grad_dtype != weight.dtype:
                    self.state[weight]["momentum_buffer"] = saved.to(weight.device, weight.grad_dtype)

    @hidden_from_dynamo  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Checks every group before it changes anything."""
        with torch.enable_grad():
            loss = closure() if closure else None
        stacks = [(group, stack) for group in self.param_groups for stack in self._stacks(group)]
        with torch.no_grad():
            for group, weights in stacks:
                _step(weights, [self._average(weight) for weight in weights], group)
        return loss

    def _average(self, weight: Tensor) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight, dtype=weight.grad.dtype)
        elif _shards.is_sharded(weight):
            state["momentum_buffer"] = _shards.placed_like(weight, state["momentum_buffer"])
        average: Tensor = state["momentum_buffer"]
        return average

    def _stacks(self, group: Group) -> list[list[Tensor]]:
        _check_settings(group)
        _check_matrices(group)
        alike: defaultdict[tuple[torch.device, int, int], list[Tensor]] = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                _check_tensors(weight, weight.grad, self.state.get(weight, {}).get("momentum_buffer"))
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
    _check_rule(group["adjust_lr_fn"])


def _check_rule(rule: object) -> None:
    if rule not in [*_GAINS]:
        raise ValueError(f"`adjust_lr_fn` must be one of {list(_GAINS)}, not {rule!r}")


def _check_matrices(group: Group) -> None:
    for weight in group["params"]:
        if weight.dim() != 2:
            raise ValueError(f"Muon only supports 2D parameters, and one has shape {list(weight.shape)}")


def _check_tensors(weight: Tensor, grad: Tensor, average: Tensor | None) -> None:
    """Checks a parameter with its gradient and momentum. Their dtypes may differ, because of `grad_dtype`."""
    tensors = {"param": weight, "grad": grad} | ({} if average is None else {"momentum_buffer": average})
    device = weight.device
    for name, tensor in tensors.items():
        check_dense("Muon", name, tensor)
        check_dtype("Muon", name, tensor.dtype)
        if tensor.device != device:
            raise RuntimeError(f"Muon: `{name}` is on {tensor.device}, and `param` is on {device}")
    check_shape("Muon", "momentum_buffer", average, *weight.shape)
    if average is not None and _shards.is_sharded(average) and not _shards.is_sharded(weight):
        raise RuntimeError("Muon: `momentum_buffer` is a DTensor, and `param` is not")


def _padded_shape(weight: Tensor) -> tuple[int, int]:
    rows, columns = sorted(weight.shape)
    return -(-rows // _TILE) * _TILE, -(-columns // _DEPTH) * _DEPTH


def _lying(matrix: Tensor) -> tuple[int, ...]:
    """The strides of the matrix, or of its transpose if that has fewer rows."""
    return matrix.stride()[::-1] if matrix.shape[0] > matrix.shape[1] else matrix.stride()


def _step(weights: Sequence[Tensor], averages: Sequence[Tensor], group: Group) -> None:
    count, (height, width), device = len(weights), _padded_shape(weights[0]), weights[0].device
    is_padded = any(weight.numel() < height * width for weight in weights)
    stack = (torch.zeros if is_padded else torch.empty)(
        (count, height, width), dtype=torch.bfloat16, device=device
    )
    scales = torch.empty(count, dtype=torch.float32, device=device)

    momentum, nesterov = float(group["momentum"]), bool(group["nesterov"])
    for weight, average, x in zip(weights, averages, stack, strict=True):
        assert weight.grad is not None
        if _shards.is_sharded(weight):
            direction = _gathered_direction(weight, average, momentum, nesterov)
            # With no momentum, the kernel only rounds it.
            _take_gradient(direction, direction, x, 0.0, False)
        else:
            _take_gradient(weight.grad, average, x, momentum, nesterov)
    kernels.muon.find_scales(stack, scales, count, height * width, float(group["eps"]))

    stack = _newton_schulz(stack, scales, group["ns_coefficients"], group["ns_steps"])

    lr = group["lr"]
    lr_at = lr.to(device, torch.float32) if isinstance(lr, Tensor) and lr.is_cuda else None
    rates = float(lr) if lr_at is None else 0.0, float(group["weight_decay"])
    for weight, x, scale in zip(weights, stack, scales, strict=True):
        gain = _GAINS[group["adjust_lr_fn"]](*weight.shape)
        if _shards.is_sharded(weight):
            torch.autograd.graph.increment_version(weight)
            weight, x = _shards.local_part(weight, weight), _shards.local_part(weight, _unpadded(x, weight))
            x = (x.T if weight.shape[0] > weight.shape[1] else x).contiguous()
        kernels.muon.update(
            weight, x, scale, lr_at, *sorted(weight.shape), *_lying(weight), x.shape[1], *rates, gain,
            LR_IN_MEMORY=lr_at is not None,
        )  # fmt: skip


def _take_gradient(grad: Tensor, average: Tensor, x: Tensor, momentum: float, nesterov: bool) -> None:
    sizes = (*sorted(grad.shape), *_lying(grad), *_lying(average), x.shape[1])
    kernels.muon.take_gradient(grad, average, x, *sizes, momentum, 1 - momentum, NESTEROV=nesterov)


def _unpadded(x: Tensor, matrix: Tensor) -> Tensor:
    """The part of a padded matrix in the stack that corresponds to `matrix`, in that one's shape."""
    rows, columns = matrix.shape
    return (x.T if rows > columns else x)[:rows, :columns]


def _gathered_direction(weight: Tensor, average: Tensor, momentum: float, nesterov: bool) -> Tensor:
    """The whole update direction of a sharded weight.

    Each rank updates its own part of the momentum, and the parts are gathered in f32.
    """
    assert weight.grad is not None
    grad, average = _shards.local_part(weight, weight.grad), _shards.local_part(weight, average)
    x = grad.new_empty(_padded_shape(grad), dtype=torch.float32)
    _take_gradient(grad, average, x, momentum, nesterov)
    return _shards.gathered(weight, _unpadded(x, grad))


def _newton_schulz(x: Tensor, scales: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    """Orthogonalises a stack of matrices.

    Iterations alternate between two stacks, so no kernel writes what it reads.
    """
    (count, height, width), (a, b, c) = x.shape, map(float, coefficients)
    following, factor = torch.empty_like(x), x.new_empty((count, height, height))
    gram = torch.empty_like(factor) if c else None
    for _ in range(steps):
        if c:
            kernels.newton_schulz.gram(x, scales, gram, count, height, width, 0.0, 1.0)
            kernels.newton_schulz.quadratic(gram, factor, count, height, a, b, c)
        else:
            kernels.newton_schulz.gram(x, scales, factor, count, height, width, a, b)
        kernels.newton_schulz.multiply(factor, x, following, count, height, width)
        x, following = following, x
    return x
