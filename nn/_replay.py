"""Repeats what a host function allocated and launched, without running its Python again.

Choosing tiles, making views and checking launches take longer than a small layer's kernels, and come out the same
whenever the tensors have the same layouts.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..ir.plans import ALIGNMENT
from ..runtime.arguments import Call
from ..runtime.arrays import CPU, describe
from ..runtime.fast_path import layout_test
from ..runtime.kernel import RECORDERS
from ..runtime.on_gpu import Launcher
from ._checks import byte_range
from ._products import tf32_is_on

CALLS_BEFORE_RECORDING = 8
"""A recording prepares every launch anew, which is wasted on shapes that seldom come again."""
_MAX_SHAPES = 1024
_MAX_LAYOUTS = 8
_ALLOCATIONS = (torch.ops.aten.new_empty.default, torch.ops.aten.empty_like.default)
_NULL = 0
"""The slot of a null pointer. The arguments' slots follow it, then the allocations'."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def replayed(function: _Function) -> _Function:
    """What `function` does may depend on its tensors' layouts, its other arguments and the TF32 setting alone."""
    known: dict[Hashable, _Recordings] = {}

    @functools.wraps(function)
    def run(*args: Any, **keywords: Any) -> Any:
        tensors, key = [], [threading.get_ident(), tf32_is_on(), *keywords]
        for value in (*args, *keywords.values()):
            if isinstance(value, Tensor):
                tensors.append(value)
                key.append(value.shape)
            else:
                key.append((*value,) if type(value) is list else value)
        try:
            recordings = known[(*key,)]
        except KeyError:
            if len(known) >= _MAX_SHAPES:
                known.clear()
            recordings = known[(*key,)] = _Recordings()
        except TypeError:  # Symbolic sizes have no hash.
            return function(*args, **keywords)
        for fits, replay in recordings.by_layout:
            if fits(*tensors):
                result = replay(tensors) if replay else None
                return function(*args, **keywords) if result is None else result
        return recordings.run(functools.partial(function, *args, **keywords), tensors)

    return cast(_Function, run)


class _Recordings:
    """For one thread, since a launcher has memory of its own, and for one set of shapes."""

    def __init__(self) -> None:
        self.by_layout: list[tuple[Callable[..., bool], _Replay | None]] = []
        self._calls = 0

    def run(self, call: Callable[[], Any], tensors: Sequence[Tensor]) -> Any:
        self._calls += 1
        if self._calls <= CALLS_BEFORE_RECORDING or len(self.by_layout) >= _MAX_LAYOUTS:
            return call()
        self._calls = 0
        if torch._C._len_torch_dispatch_stack() or not all(map(_is_plain, tensors)):
            return call()
        recorder = _Recorder(tensors)
        if not recorder.has_usual_addresses():
            return call()
        result = recorder.run(call) if recorder.device != CPU else call()
        self.by_layout.append((layout_test(tensors), recorder.replay_of(result)))
        return result


def _is_plain(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and not (tensor.is_meta or tensor.is_neg())
    return is_ordinary and torch._C._has_storage(tensor) and tensor.data_ptr() != 0


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> _Layout:
        return _Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class _Launch(NamedTuple):
    launcher: Launcher
    pointers: list[tuple[int, int]]
    """Each a slot, and an offset in bytes."""
    floats: list[float]


class _Recorder(TorchDispatchMode):
    """Gives up at anything but an allocation, a view, or a launch that writes only what was allocated."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._arguments = tensors
        self._spans = [range(0), *map(byte_range, tensors)]
        self._layouts: dict[int, _Layout] = {}
        self._launches: list[_Launch] = []
        self.device = describe("", tensors[0]).device
        self._is_complete = self.device != CPU

    def has_usual_addresses(self) -> bool:
        """Aligned, as a replay's will be, and apart, so that an address tells which argument it came from."""
        spans = sorted(self._spans, key=lambda span: span.start)
        return not any(a.stop > b.start or b.start % ALIGNMENT for a, b in itertools.pairwise(spans))

    def run(self, call: Callable[[], Any]) -> Any:
        RECORDERS[threading.get_ident()] = self._launched
        try:
            with self:
                return call()
        finally:
            del RECORDERS[threading.get_ident()]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        result = op(*args, **(keywords or {}))
        if op in _ALLOCATIONS and result.device == self._arguments[0].device:
            self._layouts[len(self._spans)] = _Layout.of(result)
            self._spans.append(byte_range(result))
        elif not (op.is_view and _share_memory(args[0], *tree_leaves(result))):  # `reshape` may copy.
            self._is_complete = False
        return result

    def _slot_at(self, address: int) -> int:
        """The latest, since a freed block is handed out again."""
        slot = next((i for i, span in reversed(list(enumerate(self._spans))) if address in span), _NULL)
        self._is_complete &= slot != _NULL or not address
        return slot

    def _launched(self, call: Call, written: Collection[str], launcher: Launcher | None) -> None:
        slots = {name: self._slot_at(array.address) for name, array in call.arrays.items()}
        if launcher is None or any(_NULL < slots[name] <= len(self._arguments) for name in written):
            self._is_complete = False
            return
        pointers = [
            (slots[n], array.address - self._spans[slots[n]].start) for n, array in call.arrays.items()
        ]
        self._launches.append(_Launch(launcher, pointers, [call.scalars[n] for n in call.live]))

    def _slot_of_result(self, result: Tensor | None) -> int:
        if result is None:
            return _NULL
        for slot, argument in enumerate(self._arguments, _NULL + 1):
            if result is argument:
                return slot
        found = (byte_range(result), _Layout.of(result))
        slots = [slot for slot, layout in self._layouts.items() if (self._spans[slot], layout) == found]
        self._is_complete &= bool(slots) and result._base is None
        return max(slots, default=_NULL)

    def replay_of(self, result: Any) -> _Replay | None:
        if not self._is_complete:
            return None
        is_tuple = isinstance(result, tuple)
        slots = [self._slot_of_result(each) for each in (result if is_tuple else (result,))]
        if not (self._is_complete and self._launches and any(slots)):
            return None
        return _Replay(self._arguments[0].device, self._layouts, self._launches, slots, is_tuple)


def _share_memory(*tensors: Tensor) -> bool:
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1


class _Replay:
    """Each tensor is allocated just before its first launch and, unless it is a result, dropped after its last."""

    def __init__(
        self,
        device: torch.device,
        layouts: dict[int, _Layout],
        launches: Sequence[_Launch],
        results: Sequence[int],
        is_tuple: bool,
    ) -> None:
        used = [{slot for slot, _ in launch.pointers} & layouts.keys() for launch in launches]
        used[-1] |= layouts.keys() & set(results)
        self._steps = []
        for index, (launcher, pointers, floats) in enumerate(launches):
            new = [(slot, *layouts[slot]) for slot in sorted(used[index].difference(*used[:index]))]
            done = used[index].difference(results, *used[index + 1 :])
            calls = launcher.arguments.write, launcher.shortcut(), launcher.launch
            self._steps.append((new, pointers, floats, *calls, done))
        self._device = launches[0].launcher.device.ordinal
        self._empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
        self._room, self._results, self._is_tuple = len(layouts), results, is_tuple

    def __call__(self, arguments: Sequence[Tensor]) -> Any:
        """Does nothing and returns None where the launches' guards might not hold."""
        addresses = [0]
        for argument in arguments:
            if not (address := argument.data_ptr()) or address % ALIGNMENT:
                return None
            addresses.append(address)
        if torch._C._cuda_getDevice() != self._device:
            return None
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        tensors: list[Any] = [None, *arguments] + [None] * self._room
        addresses += [0] * self._room
        for new, pointers, floats, write, shortcut, launch, done in self._steps:
            for slot, shape, strides, dtype in new:
                tensors[slot] = self._empty(shape, strides, dtype)
                addresses[slot] = tensors[slot].data_ptr()
            values = [addresses[slot] + offset for slot, offset in pointers] + floats
            write(stream, *values)
            if shortcut():
                launch(stream, *values)
            for slot in done:
                tensors[slot] = None
        results = [tensors[slot] for slot in self._results]
        return (*results,) if self._is_tuple else results[0]
