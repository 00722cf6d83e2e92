"""Implements `backward="auto"`: `forward` runs with autograd on, and each of its launches becomes a node of the graph.

So torch differentiates the views and the ops between the launches, and `torch.compile` traces both passes.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.code import INTERCEPTOR, WATCHERS
from ..runtime.kernel import Kernel
from ..runtime.torch_private import (
    any_requires_grad,
    base_of,
    bump_versions,
    is_under_functorch,
    share_storage,
    version_of,
)
from .backward_kernels import Roles, buffers_of
from .operators import tensors_in
from .placements import may_overlap
from .recorded_launch import record
from .unseen_launches import any_derives_from, is_checkpointed
from .watchers import has_tangents

_FORWARDS: weakref.WeakValueDictionary[str, RecordedForward] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class RecordedForward:
    def __init__(self, name: str, forward: Callable[..., Any]) -> None:
        self._name, self._forward = name, forward
        self._token = f"{name}#{next(_serial_numbers)}"
        _FORWARDS[self._token] = self

    def in_graph(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return _run_traced(self._token, args, keywords)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if INTERCEPTOR.get(None):  # The Op that calls this one records its launches too.
            return self._forward(*args, **keywords)
        recording = _Recording(self._name, tensors_in([*args, *keywords.values()]))
        earlier = INTERCEPTOR.set(recording.intercept)
        WATCHERS.add(recording.watch)
        try:
            results = self._forward(*args, **keywords)
        finally:
            WATCHERS.discard(recording.watch)
            INTERCEPTOR.reset(earlier)
        recording.check_threads()
        recording.check_kept()
        return results


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _run_traced(token: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Calls a forward, hidden from Dynamo.

    Torch does not cache graphs traced through here, so `forward` may be edited.
    """
    return _FORWARDS[token](*args, **keywords)


class _Recording:
    """One call of `forward`."""

    def __init__(self, op: str, given: Sequence[Tensor]) -> None:
        self._op, self._given = op, given
        self._is_meta = any(each.is_meta for each in given)
        self._wants_gradients = torch.is_grad_enabled()
        self._kept: list[tuple[Kernel, str, Tensor, int]] = []
        self._on_another_thread: Kernel | None = None

    def watch(self, kernel: Kernel, named: Mapping[str, Any]) -> None:
        """Notes a launch on another thread, if it uses this call's tensors. Other launches may belong to other work."""
        if not (self._wants_gradients and torch.is_grad_enabled() and any_requires_grad(*named.values())):
            return
        if any_derives_from(tensors_in([*named.values()]), self._given):
            roles = buffers_of(kernel).roles(kernel, named)
            if roles.inputs and roles.outputs:
                self._on_another_thread = kernel

    def check_threads(self) -> None:
        if self._on_another_thread:
            raise self._refusal(
                self._on_another_thread,
                "it ran on another thread. Launch it on this one, or through an Op of its own. "
                "If it is no part of this Op, launch it under `no_grad`",
            )

    def intercept(self, kernel: Kernel, grid: Any, named: Mapping[str, Any]) -> None:
        if self._wants_gradients and is_checkpointed(sys._getframe(1)):
            self._check_repeatable(kernel, named)
        earlier = INTERCEPTOR.set(None)
        try:
            self._launch(kernel, grid, named)
        finally:
            INTERCEPTOR.reset(earlier)

    def _launch(self, kernel: Kernel, grid: Any, named: Mapping[str, Any]) -> None:
        run: Callable[[], None] = (
            (lambda: None) if self._is_meta else functools.partial(kernel[grid], **named)
        )
        if has_tangents([*named.values()]):
            raise RuntimeError(f"`{self._op}` has no forward-mode derivative")
        if is_under_functorch():
            raise RuntimeError(f"`{self._op}` does not work under the transforms of `torch.func`")
        is_recorded = torch.is_grad_enabled() and any_requires_grad(*named.values())
        if not (is_recorded or self._kept):
            return run()
        buffers = buffers_of(kernel)
        roles = buffers.roles(kernel, named)
        if is_recorded and buffers.lists:
            self._check_lists(kernel, roles, named, buffers.lists)
        if not (roles.inputs and roles.outputs):
            run()
            # A traced launch does not bump them.
            bump_versions(tensors_in([named[name] for name in roles.written]))
            return None
        self._check_outputs(kernel, roles, named)
        kept = record(self._op, run, roles, grid, named, buffers)
        self._kept += [(kernel, name, tensor, version_of(tensor)) for name, tensor in kept.items()]
        return None

    def _refusal(self, kernel: Kernel, reason: str) -> RuntimeError:
        return RuntimeError(f"`{self._op}` cannot differentiate its launch of `{kernel.__name__}`: {reason}")

    def _check_repeatable(self, kernel: Kernel, named: Mapping[str, Any]) -> None:
        roles = buffers_of(kernel).roles(kernel, named)
        # A reentrant checkpoint first runs under `no_grad`, which hides whether there will be a gradient.
        if roles.outputs and (roles.inputs or not torch.is_grad_enabled()):
            raise self._refusal(
                kernel,
                "a checkpoint would repeat it after the Op has returned. "
                "Checkpoint the whole Op, or launch the kernel through an Op of its own",
            )

    def _check_lists(
        self, kernel: Kernel, roles: Roles, named: Mapping[str, Any], lists: Sequence[str]
    ) -> None:
        for name in lists:
            is_used = name in roles.read or name in roles.written
            if roles.outputs and ((is_used and any_requires_grad(named[name])) or name in roles.outputs):
                raise self._refusal(
                    kernel,
                    f"a gradient would pass through the list `{name}`. "
                    "Launch a kernel for each member, or write the backward by hand",
                )

    def _check_outputs(self, kernel: Kernel, roles: Roles, named: Mapping[str, Any]) -> None:
        for name in roles.outputs:
            if not isinstance(output := named[name], Tensor):
                raise self._refusal(kernel, f"it writes `{name}`, which is not a torch tensor")
            if base_of(output).dtype != output.dtype:
                raise self._refusal(kernel, f"it writes `{name}`, which is a view of a complex tensor")
            for given in self._given:
                if share_storage(output, given):
                    raise self._refusal(
                        kernel, f"it writes `{name}`, which is an argument of the Op. Write to a new tensor"
                    )
        for name in roles.written:
            for other in (*roles.read, *roles.written):
                if other != name and _overlap(named[name], named[other]):
                    raise self._refusal(
                        kernel, f"it writes `{name}`, which overlaps `{other}`. Write to a new tensor"
                    )

    def check_kept(self) -> None:
        """Refuses if a saved tensor was overwritten.

        Autograd's own check names no kernel, and is off in a checkpoint.
        """
        for kernel, name, tensor, version in self._kept:
            if version_of(tensor) != version:
                raise self._refusal(
                    kernel,
                    f"its backward pass needs `{name}`, and that tensor or another view of it was written "
                    "afterwards. Write to a new tensor",
                )


def _overlap(written: Any, other: Any) -> bool:
    if not isinstance(written, Tensor):
        return False
    if isinstance(other, Tensor):
        return share_storage(written, other) and may_overlap(written, other)
    return any(_overlap(written, member) for member in tensors_in([other]))
