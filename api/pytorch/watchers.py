"""Tells whether a compiler, tracer, mode or profiler must see a call.

If none must, the call may skip torch's dispatcher.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..runtime.torch_private import (
    DefaultDeviceMode,
    ProfilerEvent,
    dispatch_mode_count,
    dual_level,
    function_modes,
    has_function_modes,
    is_exporting,
    is_profiled,
    is_traced_by_jit,
    is_under_functorch,
    is_wrapped_by_functorch,
)
from .operators import tensors_in

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_ordinary(values: Sequence[Any]) -> bool:
    """Whether there is no compiler, mode, tracer, profiler or transform, and every tensor is a plain one."""
    if is_compiling() or dispatch_mode_count() or has_function_modes() or is_traced_by_jit():
        return False
    if is_profiled() or is_under_functorch() or dual_level() >= 0:
        return False
    for value in values:
        if type(value) in _PLAIN:
            if value.is_meta or is_wrapped_by_functorch(value):
                return False
        elif isinstance(value, torch.Tensor):
            return False
    return True


def needs_dispatcher(values: Sequence[Any]) -> bool:
    """Whether a mode, a tracer, a tensor subclass or a meta tensor needs the call to go through the dispatcher."""
    if dispatch_mode_count() or is_traced_by_jit():
        return True
    for value in values:
        if value.is_meta if type(value) in _PLAIN else isinstance(value, torch.Tensor):
            return True
    # A default device is a mode too. It would slow every call, and not apply inside an operator.
    return has_function_modes() and not all(isinstance(mode, DefaultDeviceMode) for mode in function_modes())


def is_captured() -> bool:
    """Whether the call is being exported to a graph that may later run in another grad mode.

    That excludes `torch.compile`, which traces again when the grad mode changes.
    """
    if torch.compiler.is_dynamo_compiling():
        return is_exporting()
    has_modes = dispatch_mode_count() or has_function_modes()
    return bool(is_traced_by_jit() or (has_modes and get_proxy_mode() is not None))


def profiled(name: str, inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
    """Calls `run` inside the profiler event that the operator would give, so profiling does not change the work."""
    with ProfilerEvent(name, list(inputs)):
        return run()


def has_tangents(values: Sequence[Any]) -> bool:
    """Whether any tensor carries a tangent for forward-mode differentiation."""
    unpack: Callable[..., Any] = forward_ad.unpack_dual
    return dual_level() >= 0 and any(unpack(each).tangent is not None for each in tensors_in(values))


def is_transformed(value: Any) -> bool:
    """Whether the value is a tensor that a transform of `torch.func` has wrapped."""
    return isinstance(value, torch.Tensor) and is_wrapped_by_functorch(value)
