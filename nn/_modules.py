"""The layers as modules."""

from __future__ import annotations

import torch
from torch import Tensor

from . import functional
from ._checks import check_approximate


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, on teenyc's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


_PLAIN_LINEARS = (Linear, torch.nn.Linear)
"""The layers whose weights may be read directly.

Any other must be called: one under its own `fully_shard` gathers its weight only then.
"""


class Flatten(torch.nn.Flatten):
    """`torch.nn.Flatten` with a result that is always contiguous."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.flatten(input, self.start_dim, self.end_dim)


class ChannelBias(torch.nn.Module):
    """Adds a bias, which starts at zero, along dimension 1."""

    def __init__(
        self, channels: int, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.channels = channels
        self.bias = torch.nn.Parameter(torch.zeros(channels, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return functional.channel_bias(input, self.bias)

    def extra_repr(self) -> str:
        return str(self.channels)


class MLP(torch.nn.Module):
    """`fc2(gelu(fc1(input)))`, fused. `hidden` is `4 * dim` unless it is given."""

    def __init__(
        self,
        dim: int,
        hidden: int | None = None,
        approximate: str = "tanh",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_approximate(approximate)
        hidden = 4 * dim if hidden is None else hidden
        self.approximate = approximate
        self.fc1 = Linear(dim, hidden, device=device, dtype=dtype)
        self.fc2 = Linear(hidden, dim, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        if type(fc1) not in _PLAIN_LINEARS or type(fc2) not in _PLAIN_LINEARS:
            form = "none" if self.approximate == "none" else "tanh"
            output: Tensor = fc2(torch.nn.functional.gelu(fc1(input), approximate=form))
            return output
        return functional.mlp(input, fc1.weight, fc1.bias, fc2.weight, fc2.bias, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"
