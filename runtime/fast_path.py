"""Generates each kernel's entry point, which repeats a checked launch in a few microseconds.

A call on CUDA torch tensors is remembered by all that the checks and guards read, but for addresses. Those
are tested on every call, for alignment and overlap. A call that is not remembered takes the full path.
"""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ..ir.plans import ALIGNMENT, Grid
from ..ir.signature import DTYPE_BYTES, Signature
from .arguments import Call, const_keywords, live_floats, spellings, stream_handle
from .on_gpu import Launch

ABSENT = object()
SOURCE_GRID = object()
MAX_REMEMBERED = 4096
_MAX_LAYOUTS = 16

_ENTRY_POINT = """\
def launch({_}grid, /, {params}*{_}extra, {consts}num_warps=None, num_stages=None, stream=None, **{_}unknown):
    {_}key = {_}launch = None
    try:
        {_}key = (num_warps, num_stages, {key})
        for {tests}{_}layout in {_}memory[{_}key]:
            if {all_fit}:
                {_}place, {_}launches, {_}consts, {_}device, {_}written, {_}current, {_}stream_now, {_}bump = {_}layout
                {_}sizes = {_}grid({{{named_params}**{_}consts}}) if {_}callable({_}grid) else {_}grid
                if {_}type({_}sizes) is {_}list:
                    {_}sizes = (*{_}sizes,)
{read_addresses}
                {_}launch = {_}launches[{_}sizes, {_}place({addresses})][{_}current() != {_}device]
                break
    except {_}Exception:
        pass
    if {_}launch and not ({_}extra or {_}unknown):
        try:
            {_}launch({_}stream_now({_}device) if stream is None else {_}handle(stream), {addresses}{floats})
        except {_}OverflowError:
            pass
        else:
            {_}bump({_}written(({tensors})))
            return
    {_}named = {{{named}"num_warps": num_warps, "num_stages": num_stages, "stream": stream}}
    {_}full_path({_}grid, {_}key, {_}named, {_}extra, {_}unknown)
"""
_READ_ADDRESS = "                {_}at{index} = 0 if {name} is None else {name}.data_ptr()"
_EXACT_DTYPES = ("bool", *(dtype for dtype in DTYPE_BYTES if dtype[0] in "iu"))


class _Layout(NamedTuple):
    """The launches of calls that differ only in their grids, addresses and floats."""

    placement: Callable[..., Hashable]
    launches: dict[tuple[Any, Hashable], tuple[Launch, Launch]]
    consts: dict[str, Any]
    device: int
    written: Callable[[Sequence[Any]], Sequence[Any]]
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    bump_versions: Callable[[Sequence[Any]], None]


class Memory:
    """For each tuple of scalars, some rows: a test for each pointer, then the layout that they lead to."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.rows: dict[Hashable, tuple[tuple[Any, ...], ...]] = {}
        self._count = 0

    def remember(
        self, key: Hashable, grid: Any, call: Call, written: Collection[str], launches: tuple[Launch, Launch]
    ) -> None:
        self._count += 1
        if self._count > MAX_REMEMBERED:
            self.rows.clear()
            self._count = 0
        rows, tensors = self.rows.get(key, ()), [array.owner for array in call.arrays.values()]
        row = next((row for row in rows if all(map(operator.call, row, tensors))), None)
        if row is None:
            row = (*map(_test_for, tensors), self._layout(call, written))
            self.rows[key] = (row, *rows[: _MAX_LAYOUTS - 1])
        layout: _Layout = row[-1]
        placement = layout.placement(*(array.address for array in call.arrays.values()))
        for sizes in [SOURCE_GRID] if grid is SOURCE_GRID else _ways_to_write(call.grid):
            layout.launches[sizes, placement] = launches

    def _layout(self, call: Call, written: Collection[str]) -> _Layout:
        arrays = call.arrays
        sizes = [array.extent * DTYPE_BYTES[call.dtypes[name]] for name, array in arrays.items()]
        placement = _placement_maker(tuple(name in written for name in arrays), tuple(map(bool, sizes)))
        bumped = [i for i, (name, array) in enumerate(arrays.items()) if name in written and array.dtype]
        torch = sys.modules["torch"]._C
        return _Layout(
            placement(*sizes),
            {},
            const_keywords(self.signature, call.config),
            call.device,
            _picker(bumped),
            torch._cuda_getDevice,
            torch._cuda_getCurrentRawStream,
            torch._increment_version,
        )


def _test_for(tensor: Any) -> Callable[[Any], bool]:
    """Compares class, dtype, device, shape, strides and view flags, in a third of the time that Python takes."""
    if tensor is None:
        return functools.partial(operator.is_, None)
    guards = sys.modules["torch"]._C._dynamo.guards
    return guards.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def _ways_to_write(grid: Grid) -> list[Any]:
    x, y, z = grid
    return [grid] if z != 1 else [grid, (x, y)] if y != 1 else [grid, (x, y), (x,), x]


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    # Given one index, itemgetter would return the item and not a sequence.
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


@functools.cache
def _placement_maker(
    written: tuple[bool, ...], filled: tuple[bool, ...]
) -> Callable[..., Callable[..., Hashable]]:
    """From sizes, a function of addresses that gives all that a guard may ask of them. It is mostly 0."""
    indices = range(len(written))
    pairs = [(a, b) for a, b in itertools.combinations(indices, 2) if written[a] or written[b]]
    accidents = [f"(at{a} < at{b} + size{b} and at{b} < at{a} + size{a})" for a, b in pairs]
    accidents += [f"not at{i}" for i in indices if filled[i]]  # A tensor whose storage was released.
    misaligned = f"({' | '.join(f'at{i}' for i in indices)}) & {ALIGNMENT - 1}"
    details = (
        [f"at{i} & {ALIGNMENT - 1}" for i in indices] + accidents + [f"at{a} == at{b}" for a, b in pairs]
    )
    sizes, addresses = (", ".join(f"{word}{i}" for i in indices) for word in ("size", "at"))
    unusual = " or ".join([misaligned, *accidents])
    return eval(f"lambda {sizes}: lambda {addresses}: ({', '.join(details)},) if {unusual} else 0")  # type: ignore[no-any-return]


def _listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)


def entry_point(memory: Memory, full_path: Callable[..., None]) -> Callable[..., None]:
    """`full_path(grid, key, named, extra, unknown)` is called where `memory` has no launch for the call."""
    signature = memory.signature
    spelled = spellings(signature)
    prefix = "_"
    while any(name.startswith(prefix) for name in spelled.values()):
        prefix += "t_"
    params = [spelled[param.name] for param in signature.params]
    pointers = [spelled[param.name] for param in signature.params if param.is_pointer]
    floats = [spelled[name] for name in live_floats(signature)]
    by_value = [name for name in spelled.values() if name not in pointers and name not in floats]
    # 1, 1.0 and True are equal keys, so the types are part of the key too.
    key = [*by_value, *(f"{prefix}type({name})" for name in by_value + floats)]
    # So are 0.0 and -0.0, which matters for the floats that are not passed afresh.
    key += [
        f"{prefix}repr({spelled[p.name]})"
        for p in signature.params
        if spelled[p.name] in by_value and p.dtype not in _EXACT_DTYPES
    ]
    source = _ENTRY_POINT.format(
        _=prefix,
        params=_listed(f"{name}={prefix}absent" for name in params),
        consts=_listed(f"{spelled[const.name]}={prefix}absent" for const in signature.consts),
        key=_listed(key),
        tests=_listed(f"{prefix}fits{index}" for index in range(len(pointers))),
        all_fit=" and ".join(f"{prefix}fits{index}({name})" for index, name in enumerate(pointers)) or False,
        named_params=_listed(f"{name!r}: {name}" for name in params),
        named=_listed(f"{name!r}: {name}" for name in spelled.values()),
        read_addresses="\n".join(
            _READ_ADDRESS.format(_=prefix, name=name, index=index) for index, name in enumerate(pointers)
        ),
        addresses=_listed(f"{prefix}at{index}" for index in range(len(pointers))),
        floats=_listed(floats),
        tensors=_listed(pointers),
    )
    # Parameters may be called `type` or `list`, so even builtins go by private names.
    helpers: dict[str, Any] = {
        builtin.__name__: builtin for builtin in (callable, type, list, repr, Exception, OverflowError)
    }
    helpers |= {"absent": ABSENT, "memory": memory.rows, "full_path": full_path, "handle": stream_handle}
    scope = {prefix + name: value for name, value in helpers.items()}
    exec(compile(source, f"<launcher of {signature.name}>", "exec"), scope)
    launch: Callable[..., None] = scope["launch"]
    launch.__qualname__ = signature.name
    return launch
