"""The layers' checks of their arguments. As in torch, a tensor that does not fit raises RuntimeError."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime.torch_private import FakeTensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
GELU_FORMS = ("none", "tanh", "fast")
"""The forms of GELU, in the order of the kernels' `FORM`."""


def is_only_a_shape(tensor: Tensor) -> bool:
    """Whether the tensor is fake or meta.

    Layers launch nothing for it, since choosing kernels would tie a compiled graph to its sizes.
    """
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def byte_range(tensor: Tensor) -> range:
    """The addresses from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1 if tensor.numel() else 0) * tensor.itemsize)


def can_pass_through(input: Tensor, *layers: tuple[Tensor, Tensor | None]) -> bool:
    """A quick test that the input fits each layer's weight and bias.

    The checks below say what is wrong, but take three times as long.
    """
    if not isinstance(input, Tensor) or input.is_nested or input.layout != torch.strided:
        return False
    kind, shape = (input.dtype, input.device, torch.strided, False), input.shape
    if not shape or kind[0] not in DTYPES:
        return False
    features = shape[-1]
    for weight, bias in layers:
        if (
            not isinstance(weight, Tensor)
            or (weight.dtype, weight.device, weight.layout, weight.is_nested) != kind
        ):
            return False
        shape = weight.shape
        if len(shape) != 2 or shape[1] != features:
            return False
        features = shape[0]
        if bias is None:
            continue
        if not isinstance(bias, Tensor) or (bias.dtype, bias.device, bias.layout, bias.is_nested) != kind:
            return False
        if bias.shape != (features,):
            return False
    return True


def check_dense(caller: str, name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{caller}: `{name}` must be a Tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise RuntimeError(
            f"{caller}: `{name}` must be dense, not {'nested' if tensor.is_nested else tensor.layout}"
        )


def check_dtype(caller: str, name: str, dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise RuntimeError(f"{caller}: `{name}` must be float32, bfloat16 or float16, not {dtype}")


def check_alike(caller: str, tensors: dict[str, Tensor], **optional: Tensor | None) -> None:
    """Raises unless all the tensors are dense, on one device, and of one dtype that the kernels take."""
    (first_name, first), *others = tensors.items()
    check_dense(caller, first_name, first)
    dtype, device = first.dtype, first.device
    check_dtype(caller, first_name, dtype)
    for name, tensor in others + [(name, each) for name, each in optional.items() if each is not None]:
        check_dense(caller, name, tensor)
        if tensor.dtype != dtype:
            raise RuntimeError(f"{caller}: `{name}` has dtype {tensor.dtype}, and `{first_name}` has {dtype}")
        if tensor.device != device:
            raise RuntimeError(f"{caller}: `{name}` is on {tensor.device}, and `{first_name}` is on {device}")


def check_shape(caller: str, name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise RuntimeError(f"{caller}: `{name}` must have shape {list(shape)}, not {list(tensor.shape)}")


def check_matrix(caller: str, name: str, tensor: Tensor) -> None:
    if tensor.dim() != 2:
        raise RuntimeError(f"{caller}: `{name}` must be 2-D, not of shape {list(tensor.shape)}")


def check_features(caller: str, input: Tensor, name: str, weight: Tensor) -> None:
    check_matrix(caller, name, weight)
    if input.dim() == 0 or input.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"{caller}: `input` has shape {list(input.shape)}, "
            f"and `{name}` of shape {list(weight.shape)} needs a last dimension of {weight.shape[1]}"
        )


def check_approximate(approximate: str) -> None:
    if approximate not in GELU_FORMS:
        raise ValueError(f"`approximate` must be one of {GELU_FORMS}, not {approximate!r}")
