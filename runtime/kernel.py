"""A kernel as users launch it, whether it is compiled on demand or comes from a package."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from types import MethodType
from typing import Any, Protocol

from ..ir.expr import Leaves
from ..ir.plans import Contract, Variant
from ..ir.signature import Signature
from ..ir.targets import CARDS, DEFAULT_ARCH
from . import cuda, fast_path, on_gpu
from .arguments import Call, Config, check_call, check_contract, name_arguments, spellings
from .arrays import CPU, is_torch_tensor


class Code(Protocol):
    """Where a kernel's variants come from."""

    signature: Signature
    sanitize: bool

    def contract(self, config: Config) -> Contract: ...

    def variant(self, config: Config, leaves: Leaves, arch: int | None) -> Variant:
        """The variant for one launch, on a GPU of that architecture or, given None, on the CPU."""

    def variants(self) -> list[Variant]:
        """Those at hand so far."""


_SOURCE_GRID = object()


class Kernel:
    """Launch it with `kernel[grid](*args, **consts)`, or without `[grid]` if its source gives one."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._signature = code.signature
        self._memory: dict[Hashable, fast_path.Remembered] = {}
        self.__name__ = code.signature.name
        self.__doc__ = code.signature.doc

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return MethodType(self._entry_point, _SOURCE_GRID if grid is None else grid)

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        self._entry_point(_SOURCE_GRID, *args, **keywords)

    def __repr__(self) -> str:
        return f"<teenyc kernel {self.__name__}({', '.join(spellings(self._signature).values())})>"

    def _variants(self) -> list[Variant]:
        return self._code.variants()

    @functools.cached_property
    def _entry_point(self) -> Callable[..., None]:
        return fast_path.entry_point(self._signature, self._memory, self._full_path)  # type: ignore[no-any-return]

    def _full_path(
        self,
        grid: Any,
        key: Hashable,
        named: Mapping[str, Any],
        extra: tuple[Any, ...],
        unknown: Mapping[str, Any],
    ) -> None:
        given = {name: value for name, value in named.items() if value is not fast_path.ABSENT}
        args = [*given.values()][: len(self._signature.params)] + list(extra) if extra else []
        named = name_arguments(self._signature, args, given | dict(unknown))
        self._run(check_call(self._signature, None if grid is _SOURCE_GRID else grid, named), key)

    def _run(self, call: Call, key: Hashable = None) -> None:
        """Launches a checked call. Given the entry point's `key`, it remembers how."""
        device = None if call.device == CPU else cuda.device(call.device)
        leaves = call.leaves(device.sms if device else CARDS[DEFAULT_ARCH].sms)
        contract = self._code.contract(call.config)
        if 0 in call.grid:
            return
        check_contract(contract, call, leaves)
        variant = self._code.variant(call.config, leaves, device.arch if device else None)
        tensors = {name: array.owner for name, array in call.arrays.items() if is_torch_tensor(array.owner)}
        if written := [tensors[name] for name in contract.written if name in tensors]:
            sys.modules["torch"]._C._increment_version(written)
        if device is None:
            from .on_cpu import run_on_cpu  # NumPy and the executor stay off a GPU launch's imports.

            run_on_cpu(variant, call, leaves, self._code.sanitize)
            return

        launches = on_gpu.prepare(variant, call, leaves, device)
        addresses = [array.address for array in call.arrays.values()]
        floats = [call.scalars[name] for name in call.live_floats]
        launches[1](_stream_for(call, bool(tensors)), *addresses, *floats)
        only_torch = all(name in tensors or array.dtype is None for name, array in call.arrays.items())
        if key is not None and only_torch:
            if len(self._memory) >= fast_path.MAX_REMEMBERED:
                self._memory.clear()
            entry = self._memory.get(key) or self._memory.setdefault(
                key, fast_path.remember(call, contract.written)
            )
            entry.launches[entry.placement(*addresses)] = launches


def _stream_for(call: Call, has_torch_tensors: bool) -> int:
    """The stream to launch on, made to wait for whatever other streams still owe the arrays."""
    producers = list(dict.fromkeys(array.stream for array in call.arrays.values() if array.stream))
    if call.stream is not None:
        stream = call.stream
    elif has_torch_tensors:
        stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(call.device)
    else:
        stream = producers[0] if producers else 0
    for producer in producers:
        if producer != (stream or cuda.LEGACY_STREAM):
            cuda.device(call.device).order_streams(producer, stream)
    return stream
