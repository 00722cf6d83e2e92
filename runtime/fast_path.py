"""Generates each kernel's entry point, which repeats a checked launch in a few microseconds.

A call on CUDA torch tensors is keyed by all that the checks and guards read, but for addresses. Those
are tested on every call, for alignment and overlap. A call that is not remembered takes the full path.
"""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..ir.plans import ALIGNMENT
from ..ir.signature import DTYPE_BYTES, Signature
from .arguments import Call, live_floats, spellings, stream_handle
from .on_gpu import Launch

ABSENT = object()
MAX_REMEMBERED = 4096

_ENTRY_POINT = """\
def launch({_}grid, /, {params}*{_}extra, {consts}num_warps=None, num_stages=None, stream=None, **{_}unknown):
    {_}key = None
    try:
        if {_}callable({_}grid):
            {_}sizes = {_}grid({{{named}}})
        else:
            {_}sizes = {_}grid
        if {_}type({_}sizes) is {_}list:
            {_}sizes = (*{_}sizes,)
{pointers}
        {_}key = ({_}sizes, num_warps, num_stages, {key})
        {_}placement, {_}launches, {_}device, {_}written, {_}device_now, {_}stream_now, {_}bump = {_}memory[{_}key]
        {_}launch = {_}launches[{_}placement({addresses})][{_}device_now() != {_}device]
    except {_}Exception:
        pass
    else:
        if not ({_}extra or {_}unknown):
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
_POINTER = """\
        if {name} is None:
            {_}view{index} = {_}at{index} = 0
        else:
            {_}view{index} = {name}.dtype, {name}.shape, {name}.stride(), {name}.get_device()
            {_}at{index} = {name}.data_ptr()"""


class Remembered(NamedTuple):
    placement: Callable[..., Hashable]
    launches: dict[Hashable, tuple[Launch, Launch]]
    device: int
    written: Callable[[Sequence[Any]], Sequence[Any]]
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    bump_versions: Callable[[Sequence[Any]], None]


def entry_point(
    signature: Signature, memory: Mapping[Hashable, Remembered], full_path: Callable[..., None]
) -> Any:
    """`full_path(grid, key, named, extra, unknown)` is called where `memory` has no launch for the call."""
    spelled = spellings(signature)
    prefix = "_"
    while any(name.startswith(prefix) for name in spelled.values()):
        prefix += "t_"
    pointers = [spelled[param.name] for param in signature.params if param.is_pointer]
    floats = [spelled[name] for name in live_floats(signature)]
    by_value = [name for name in spelled.values() if name not in pointers and name not in floats]
    # 1, 1.0 and True are equal keys, so the types are part of the key too.
    key = [*by_value, *(f"{prefix}type({name})" for name in by_value + floats)]
    # So are 0.0 and -0.0, which matters for the floats that are not passed afresh.
    exact = {"bool", *(dtype for dtype in DTYPE_BYTES if dtype[0] in "iu")}
    key += [
        f"{prefix}repr({spelled[p.name]})"
        for p in signature.params
        if spelled[p.name] in by_value and p.dtype not in exact
    ]
    key += [f"{prefix}view{index}" for index in range(len(pointers))]

    def listed(items: Any) -> str:
        return "".join(f"{item}, " for item in items)

    absent = f"{prefix}absent"
    source = _ENTRY_POINT.format(
        _=prefix,
        params=listed(f"{spelled[param.name]}={absent}" for param in signature.params),
        consts=listed(
            f"{spelled[c.name]}={absent if c.default is None else c.default}" for c in signature.consts
        ),
        named=listed(f"{name!r}: {name}" for name in spelled.values()),
        pointers="\n".join(_POINTER.format(_=prefix, name=name, index=i) for i, name in enumerate(pointers)),
        key=listed(key),
        addresses=listed(f"{prefix}at{index}" for index in range(len(pointers))),
        floats=listed(floats),
        tensors=listed(pointers),
    )
    # Parameters may be called `type` or `list`, so even builtins go by private names.
    helpers = {
        builtin.__name__: builtin for builtin in (callable, type, list, repr, Exception, OverflowError)
    }
    scope: dict[str, Any] = {
        prefix + name: value
        for name, value in (
            helpers | {"absent": ABSENT, "memory": memory, "full_path": full_path, "handle": stream_handle}
        ).items()
    }
    exec(compile(source, f"<launcher of {signature.name}>", "exec"), scope)
    return scope["launch"]


@functools.cache
def _placement_maker(written: tuple[bool, ...]) -> Callable[..., Callable[..., Hashable]]:
    indices = range(len(written))
    pairs = [(a, b) for a, b in itertools.combinations(indices, 2) if written[a] or written[b]]
    overlaps = [f"(at{a} < at{b} + size{b} and at{b} < at{a} + size{a})" for a, b in pairs]
    misaligned = f"({' | '.join(f'at{i}' for i in indices)}) & {ALIGNMENT - 1}"
    details = [f"at{i} & {ALIGNMENT - 1}" for i in indices] + overlaps + [f"at{a} == at{b}" for a, b in pairs]
    sizes, addresses = (", ".join(f"{word}{i}" for i in indices) for word in ("size", "at"))
    unusual = " or ".join([misaligned, *overlaps])
    return eval(f"lambda {sizes}: lambda {addresses}: ({', '.join(details)},) if {unusual} else 0")  # type: ignore[no-any-return]


def remember(call: Call, written: Collection[str]) -> Remembered:
    """An entry with no launches yet."""
    sizes = [array.extent * DTYPE_BYTES[call.dtypes[name]] for name, array in call.arrays.items()]
    placement = _placement_maker(tuple(name in written for name in call.arrays))(*sizes)
    bumped = [i for i, (name, array) in enumerate(call.arrays.items()) if name in written and array.dtype]
    # Given one index, itemgetter would return the item and not a sequence.
    pick = operator.itemgetter(
        *bumped if len(bumped) > 1 else [slice(*(bumped[0], bumped[0] + 1) if bumped else (0, 0))]
    )
    torch = sys.modules["torch"]._C
    return Remembered(
        placement,
        {},
        call.device,
        pick,
        torch._cuda_getDevice,
        torch._cuda_getCurrentRawStream,
        torch._increment_version,
    )
