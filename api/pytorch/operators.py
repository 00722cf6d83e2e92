"""Registers host functions as torch operators, and keeps `torch.compile`'s disk cache from serving stale graphs of
them.
"""

from __future__ import annotations

import hashlib
import inspect
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import torch_private
from ..runtime.torch_private import FakeTensor, FakeTensorMode, schema_of, share_storage, tree_map_only


class Operator:
    """A custom operator, which torch does not look inside.

    `on_fakes` gives the results' layouts. `lasting` is whatever else a compiled graph depends on, for the cache key.
    """

    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        function: Callable[..., Any],
        on_fakes: Callable[..., Any],
        lasting: object = None,
        mutates: Sequence[str] = (),
    ) -> None:
        def run(*args: Any) -> Any:
            return _unaliased(function(*args), args)

        def lay_out(*args: Any) -> Any:
            results = _unaliased(_on_shapes(on_fakes, args), args)
            if torch_private.node_in_dynamo() is not None:
                self._add_to_cache_key(args, results)
            return results

        run.__signature__ = signature  # type: ignore[attr-defined]
        self.definition = torch.library.custom_op(name, run, mutates_args=mutates)
        self.definition.register_fake(lay_out)
        namespace, _, local_name = name.partition("::")
        self.overload = getattr(getattr(torch.ops, namespace), local_name).default
        self._name, self._lasting = name, repr((schema_of(self.overload), lasting))
        self._layouts: dict[str, str] = {}

    def _add_to_cache_key(self, args: Sequence[Any], results: Any) -> None:
        self._layouts[_described(args)] = _described(results)
        digest = hashlib.sha256(repr((self._lasting, sorted(self._layouts.items()))).encode()).hexdigest()
        _set_cache_key(self._name, digest)


def composite_operator(name: str, signature: inspect.Signature, function: Callable[..., Any]) -> Any:
    """An operator that torch differentiates and compiles by looking inside it."""
    occasion = uuid.uuid4().hex  # Never reuse another process's graph: it names that process's kernels.

    def run(*args: Any) -> Any:
        if torch_private.node_in_dynamo() is not None:
            _set_cache_key(name, occasion)
        return _unaliased(function(*args), args)

    run.__signature__ = signature  # type: ignore[attr-defined]
    namespace, _, local_name = name.partition("::")
    library = torch_private.library_replacing(namespace, local_name)
    library.define(torch.library.infer_schema(run, mutates_args=(), op_name=local_name))
    library.impl(local_name, run, "CompositeImplicitAutograd")
    return getattr(getattr(torch.ops, namespace), local_name).default


def _set_cache_key(name: str, key: str) -> None:
    """Adds `key` to torch's cache keys, which otherwise hold only an operator's name.

    Call this while Dynamo traces, which is before any cache is read. Later phases run only on a cache miss.
    """
    config = torch_private.inductor_config
    # Torch notices an assignment, and would miss a change in place.
    config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, name: key}


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among `values`, including those in lists."""
    groups = (value if isinstance(value, (list, tuple)) else (value,) for value in values)
    return [each for group in groups for each in group if isinstance(each, Tensor)]


def _described(values: Any) -> str:
    def layout(tensor: Tensor) -> str:
        placing = (
            (tensor.stride(), tensor.storage_offset()) if tensor.layout == torch.strided else tensor.layout
        )
        return str((tensor.shape, placing, tensor.dtype, tensor.device))

    return str(tree_map_only(Tensor, layout, values))


def _on_shapes(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Runs `function` for its results' shapes. Meta tensors become fake ones, on which a launch does nothing."""
    tensors = tensors_in(args)
    if not tensors or any(isinstance(tensor, FakeTensor) for tensor in tensors):
        return function(*args)
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fakes = tree_map_only(Tensor, mode.from_tensor, args)
    with mode:
        results = function(*fakes)
    return tree_map_only(
        Tensor,
        lambda fake: torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta"),
        results,
    )


def _unaliased(results: Any, args: Sequence[Any]) -> Any:
    """Clones the results that share memory with an argument or with each other, which torch forbids in an operator."""
    if results is None:
        return None
    seen = tensors_in(args)

    def own(result: Tensor) -> Tensor:
        is_shared = any(share_storage(result, other) for other in seen)
        seen.append(result.clone() if is_shared else result)
        return seen[-1]

    return own(results) if isinstance(results, Tensor) else type(results)(map(own, results))
