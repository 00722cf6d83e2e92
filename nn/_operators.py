"""The layers as `Op`s, on arguments that have been checked."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..op import Op
from ..pytorch.watchers import is_captured, needs_dispatcher
from ..runtime.torch_private import saved_tensor_hooks
from . import kernels
from ._channels import add_bias, channel_sums
from ._checks import GELU_FORMS, is_only_a_shape
from ._copies import as_matrix, contiguous, copy_into, new_like, transposed
from ._products import fill_gradients, is_ieee, multiply, operands, through_gelu

Gradients = tuple[Tensor | None, ...]
_SMALL_HIDDEN_LAYER = 2**23
"""Up to this many elements, freeing the hidden layer early is not worth the host time of a second autograd node."""


def gelu_consts(approximate: str, x: Tensor) -> dict[str, int]:
    return {"FORM": GELU_FORMS.index(approximate), "ON_GPU": x.is_cuda}


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x.new_empty(*x.shape[:-1], weight.shape[0])
    if not is_only_a_shape(y):
        multiply(as_matrix(x), transposed(as_matrix(weight)), y, None if bias is None else contiguous(bias))
    return y


def _linear_backward(grad_output: Tensor, x: Tensor, weight: Tensor, needs_grad: Sequence[bool]) -> Gradients:
    dx, dw, db = _new_gradients(x, weight, *needs_grad)
    if not is_only_a_shape(grad_output):
        fill_gradients(as_matrix(grad_output), x, weight, dx, dw, db)
    return dx, dw, db


def _new_gradients(x: Tensor, weight: Tensor, of_x: bool, of_weight: bool, of_bias: bool) -> Gradients:
    return (
        new_like(x) if of_x else None,
        new_like(weight) if of_weight else None,
        weight.new_empty(weight.shape[0]) if of_bias else None,
    )


def _flatten(x: Tensor, shape: list[int], flat_shape: list[int]) -> Tensor:
    return copy_into(x.new_empty(flat_shape), x)


def _flatten_backward(grad_output: Tensor, shape: list[int]) -> Tensor:
    return grad_output.view(shape)


def _channel_bias(x: Tensor, bias: Tensor) -> Tensor:
    return add_bias(x, bias)


def _channel_bias_backward(grad_output: Tensor, needs_grad: Sequence[bool]) -> Gradients:
    return grad_output, channel_sums(grad_output) if needs_grad[1] else None


linear = Op("teenyc_nn::linear", _linear, _linear_backward)
flatten = Op("teenyc_nn::flatten", _flatten, _flatten_backward)
channel_bias = Op("teenyc_nn::channel_bias", _channel_bias, _channel_bias_backward)


# The MLP's backward is two nodes, so that autograd frees the hidden layer before its gradient is allocated.
# `activate` computes outside autograd. `first_layer` computes nothing forward: it returns a stand-in for the
# output, through which `second_layer` hands it the output's gradient. Each backward names all that its
# results depend on, even what it does not read, so that a second derivative is always refused.


def _activate(
    x: Tensor, w1: Tensor, b1: Tensor | None, approximate: str, keeps_slopes: bool
) -> tuple[Tensor, Tensor]:
    hidden = x.new_empty(*x.shape[:-1], w1.shape[0])
    slopes = new_like(hidden) if keeps_slopes else x.new_empty(0)
    if not is_only_a_shape(hidden):
        kernels.products.matmul_gelu[None](
            *operands(as_matrix(x), transposed(as_matrix(w1))), None if b1 is None else contiguous(b1), hidden, slopes,
            BIAS=b1 is not None, SLOPES=keeps_slopes, IEEE=is_ieee(x), **gelu_consts(approximate, x),
        )  # fmt: skip
    return hidden, slopes


def _first_layer(x: Tensor, w1: Tensor, b1: Tensor | None, slopes: Tensor, w2: Tensor) -> Tensor:
    stand_in = x.new_empty_strided((*x.shape[:-1], w2.shape[0]), (0,) * x.dim())
    if not is_only_a_shape(x) and stand_in.numel():
        stand_in.as_strided((), ()).zero_()
    return stand_in


def _first_layer_backward(
    grad_output: Tensor,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    slopes: Tensor,
    w2: Tensor,
    needs_grad: Sequence[bool],
) -> Gradients:
    if is_only_a_shape(grad_output):
        return *_new_gradients(x, w1, *needs_grad[:3]), None, None
    wants_dx, wants_dw, wants_db = needs_grad[:3]
    early_db = through_gelu(as_matrix(grad_output), w2, slopes, grad := new_like(slopes), may_sum=wants_db)
    dx, dw, db = _linear_backward(grad, x, w1, (wants_dx, wants_dw, wants_db and early_db is None))
    return dx, dw, early_db if db is None else db, None, None


def _second_layer(stand_in: Tensor | None, hidden: Tensor, w2: Tensor, b2: Tensor | None) -> Tensor:
    return _linear(hidden, w2, b2)


def _second_layer_backward(
    grad_output: Tensor, stand_in: Tensor | None, hidden: Tensor, w2: Tensor, needs_grad: Sequence[bool]
) -> Gradients:
    _, dw2, db2 = _linear_backward(grad_output, hidden, w2, (False, needs_grad[2], needs_grad[3]))
    return grad_output, None, dw2, db2


activate = Op("teenyc_nn::mlp_activate", _activate, outputs=("hidden", "slopes"))
first_layer = Op("teenyc_nn::mlp_first_layer", _first_layer, _first_layer_backward)
second_layer = Op("teenyc_nn::mlp_second_layer", _second_layer, _second_layer_backward)


# An exported graph outlives its grad mode, so it gets one operator, which can be differentiated however it was
# traced. A small MLP gets it too, to save host time.


def _whole_mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    approximate: str,
    keeps_slopes: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    hidden, slopes = _activate(x, w1, b1, approximate, keeps_slopes)
    return _linear(hidden, w2, b2), hidden, slopes


def _whole_mlp_backward(
    grad_output: Tensor,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    hidden: Tensor,
    slopes: Tensor,
    approximate: str,
    keeps_slopes: bool,
    needs_grad: Sequence[bool],
) -> Gradients:
    if not is_only_a_shape(grad_output):
        grad_output = as_matrix(grad_output)[0]  # Both layers read it, and neither then has to copy it.
    _, dw2, db2 = _linear_backward(grad_output, hidden, w2, (False, needs_grad[3], needs_grad[4]))
    if not any(needs_grad[:3]):
        return None, None, None, dw2, db2
    if not keeps_slopes:
        slopes = _activate(x, w1, b1, approximate, True)[1]
    dx, dw1, db1, _, _ = _first_layer_backward(grad_output, x, w1, b1, slopes, w2, needs_grad)
    return dx, dw1, db1, dw2, db2


whole_mlp = Op("teenyc_nn::mlp", _whole_mlp, _whole_mlp_backward, intermediates=("hidden", "slopes"))


def _is_small_and_unwatched(x: Tensor, w1: Tensor) -> bool:
    """Whether the MLP is small, and no compiler, mode or saved-tensor hook sees it.

    A checkpoint must save the same tensors in both its runs, of which only one may be under a mode. Both runs have
    hooks.
    """
    if torch.compiler.is_compiling() or needs_dispatcher((x,)) or saved_tensor_hooks(False):
        return False
    width, dim = w1.shape
    return x.numel() * width <= _SMALL_HIDDEN_LAYER * dim


def mlp(x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, approximate: str) -> Tensor:
    has_grad_mode = torch.is_grad_enabled()
    is_recorded = has_grad_mode and (
        x.requires_grad or w1.requires_grad or (b1 is not None and b1.requires_grad)
    )
    if ((is_recorded or not has_grad_mode) and _is_small_and_unwatched(x, w1)) or is_captured():
        whole: Tensor = whole_mlp(x, w1, b1, w2, b2, approximate, is_recorded)
        return whole
    with torch.no_grad():
        hidden, slopes = activate(x, w1, b1, approximate, is_recorded)
    stand_in = first_layer(x, w1, b1, slopes, w2.detach()) if is_recorded else None
    y: Tensor = second_layer(stand_in, hidden, w2, b2)
    return y
