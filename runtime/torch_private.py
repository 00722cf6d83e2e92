"""Every private name of torch that teenyc uses. Any of them may change with torch's version.

Importing this does not import torch. Each name is looked up when it is first asked for, and is then torch's own
object, so calling it costs nothing more and Dynamo knows it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

OBJECTS = {
    # Modes and tracers.
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "has_function_modes": "torch._C:_is_torch_function_mode_enabled",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "DefaultDeviceMode": "torch.utils._device:DeviceContext",
    "is_traced_by_jit": "torch._C:_is_tracing",
    "is_under_functorch": "torch._C:_are_functorch_transforms_active",
    "is_wrapped_by_functorch": "torch._C:_functorch.is_functorch_wrapped_tensor",
    "ProfilerEvent": "torch._C:_profiler._RecordFunctionFast",
    # The compiler.
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "node_in_dynamo": "torch._dynamo.utils:get_current_node",
    "hidden_from_dynamo": "torch:_disable_dynamo",
    "library_replacing": "torch._library.custom_ops:get_library_allowing_overwrite",
    "inductor_config": "torch._inductor.config",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # Tensors and autograd.
    "any_requires_grad": "torch._C:_any_requires_grad",
    "bump_versions": "torch._C:_increment_version",
    "saved_tensor_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "share_storage": "torch._C:_is_alias_of",
    # Precision.
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "f32_precision": "torch._C:_get_fp32_precision_getter",
}
VARIABLES = {
    "dual_level": ("torch.autograd.forward_ad", "_current_level"),
    "is_profiled": ("torch.autograd.profiler", "_is_profiler_enabled"),
}
"""Each of these names is a function that reads one of those values."""


def __getattr__(name: str) -> Any:
    if name not in OBJECTS and name not in VARIABLES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in VARIABLES:
        module, variable = VARIABLES[name]
        return globals().setdefault(name, functools.partial(getattr, import_module(module), variable))
    module, _, path = OBJECTS[name].partition(":")
    return globals().setdefault(
        name, functools.reduce(getattr, path.split(".") if path else (), import_module(module))
    )


class CudaCalls(NamedTuple):
    """Torch's private CUDA calls. The public ones take 5 µs each."""

    current_stream: Callable[[int], int]
    allocate: Callable[[int, int], int]
    """Takes the size and the stream."""
    free: Callable[[int], None]


def cuda_calls() -> CudaCalls:
    """Looks the calls up. Only a CUDA build of torch has them."""
    import torch

    names = (
        "getCurrentRawStream",
        "cudaCachingAllocator_raw_alloc",
        "cudaCachingAllocator_raw_delete",
    )
    return CudaCalls(*(getattr(torch._C, f"_cuda_{name}") for name in names))


def is_fake(value: object) -> bool:
    """Whether it is one of the tensors without memory on which torch traces a function."""
    import torch

    if type(value) is torch.Tensor or not isinstance(value, torch.Tensor):
        return False
    return bool(torch._subclasses.fake_tensor.is_fake(value))


def is_traced_by_make_fx() -> bool:
    """Whether `make_fx` is tracing, which it may do with real tensors."""
    import torch

    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_exporting() -> bool:
    """Whether torch is exporting. In torch 2.11, Dynamo takes `torch.compiler.is_exporting()` to be always true."""
    import torch

    return torch.compiler._is_exporting_flag


def without_dispatch_key(key: str) -> Any:
    """A context in which operators skip that key's kernels."""
    import torch

    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)))


def direct_apply(function: Any) -> Callable[..., Any]:
    """A `torch.autograd.Function`'s `apply`, less the Python that torch runs around it for `torch.func`.

    Autograd's engine is also made to call its `backward` directly.
    """
    import torch

    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which it is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """Torch's version counter, which counts the writes to the tensor and to its views."""
    return int(tensor._version)


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values, as with a negated view, or the zeros that autograd makes."""
    return tensor.is_neg() or tensor._is_zerotensor()


def schema_of(operator: Any) -> str:
    return str(operator._schema)


def likeness_test(tensors: Sequence[Tensor], fixed_from: int | None) -> Callable[..., bool]:
    """A quick test that other values are distinct tensors with these classes, dtypes, devices, ranks and view flags.

    With `fixed_from` they must also have the same strides, and the same sizes from that axis on.
    """
    import torch

    guards: Any = torch._C._dynamo.guards
    is_fixed = fixed_from is not None
    sizes = [
        [n if is_fixed and axis >= (fixed_from or 0) else None for axis, n in enumerate(each.shape)]
        for each in tensors
    ]
    strides = [[stride if is_fixed else None for stride in each.stride()] for each in tensors]
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]
