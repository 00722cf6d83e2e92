"""Gradients."""

from __future__ import annotations

from ...ir.nodes import Value
from .derivatives import held
from .table import Call, declare


@declare(
    "stop_gradient<E: Num>(x: Tensor<E>) -> Tensor<E>",
    "`x`, which [a derived kernel](gradients.md#your-own-derivatives) takes as a constant. Only teenyc has it.",
)
def stop_gradient(c: Call, x: Value) -> Value:
    return held(c.cx, x)
