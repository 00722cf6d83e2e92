"""Reads what was passed for a list parameter. `ir/lists.py` says what the host program is told of it."""

# Annotations here are not postponed: NamedTuple would compile each one, which slows every start.
import functools
import operator
import struct
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..ir.dtypes import DTYPES
from ..ir.errors import LaunchError
from ..ir.lists import MAX_ITEMS, WORD_BYTES, member_name, parameter_of
from .arrays import NULL, Array, describe, describe_all

_DTYPE_AND_DEVICE = operator.attrgetter("dtype", "device")


class Items(NamedTuple):
    values: tuple[Any, ...]
    """The scalars, or the members' addresses."""
    table: bytes
    extents: tuple[int, ...] = ()
    owners: Sequence[Any] = ()
    described: tuple[Array, ...] = ()
    """The members as `Array`s. It is empty for torch tensors that were read on the fast path."""

    @property
    def extent_table(self) -> bytes:
        return packed("i64", self.extents)

    def members(self, name: str) -> dict[str, Array]:
        arrays = self.described or [describe(name, owner) for owner in self.owners]
        return {member_name(name, index): array for index, array in enumerate(arrays)}


def packed(dtype: str, values: Sequence[Any]) -> bytes:
    if dtype == "bf16":
        table = b"".join(struct.pack("=f", value)[2:] for value in values)
    else:
        table = struct.pack(f"={len(values)}{DTYPES[dtype].struct_code}", *values)
    return table + bytes(-len(table) % WORD_BYTES)


def checked_list(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise LaunchError(f"`{name}` takes a list or a tuple, not {type(value).__name__}")
    if len(value) > MAX_ITEMS:
        raise LaunchError(f"`{name}` has {len(value)} items, which is past the limit of {MAX_ITEMS}")
    return tuple(value)


def joint_bits(values: Sequence[int]) -> int:
    return functools.reduce(operator.or_, values, 0)


def read_members(name: str, values: Sequence[Any], stream: int | None) -> tuple[Array, Items]:
    """Reads a list of arrays, and returns its summary and its items."""
    if quickly := _read_tensors(name, values):
        return quickly
    named = {member_name(name, index): value for index, value in enumerate(values)}
    return _gathered(describe_all(named, stream))


def _read_tensors(name: str, tensors: Sequence[Any]) -> tuple[Array, Items] | None:
    """The fast path for contiguous torch tensors of one kind.

    Reading one field of all at a time is ten times as quick as describing each.
    """
    torch = sys.modules.get("torch")
    if not (torch and tensors and {*map(type, tensors)} <= {torch.Tensor, torch.nn.Parameter}):
        return None
    kind = torch.Tensor
    try:
        is_plain = all(map(kind.is_contiguous, tensors)) and not any(map(kind.is_neg, tensors))
        addresses, extents = tuple(map(kind.data_ptr, tensors)), tuple(map(kind.numel, tensors))
    except RuntimeError:
        return None
    if not is_plain or len({*map(_DTYPE_AND_DEVICE, tensors)}) > 1:
        return None
    first, bits = describe(member_name(name, 0), tensors[0]), joint_bits(addresses)
    lacks_memory = 0 in addresses and any(n and not at for at, n in zip(addresses, extents, strict=True))
    if lacks_memory or bits % DTYPES[str(first.dtype)].bytes:
        return None
    summary = first._replace(address=bits, extent=max(extents))
    return summary, Items(addresses, packed("u64", addresses), extents, tensors)


def _gathered(members: Mapping[str, Array]) -> tuple[Array, Items]:
    arrays = tuple(members.values())
    kinds = {}
    for field in ("dtype", "device"):
        found = {getattr(array, field): name for name, array in reversed([*members.items()])}
        found.pop(None, None)
        if len(found) > 1:
            *_, other, first = found.values()
            raise LaunchError(f"`{first}` and `{other}` differ in {field}, and the members of a list may not")
        kinds[field] = next(iter(found), None)
    if backward := next((name for name, array in members.items() if array.before), None):
        raise LaunchError(f"`{backward}` has a negative stride, which a member of a list may not")
    addresses, extents = tuple(each.address for each in arrays), tuple(each.extent for each in arrays)
    summary = next((each for each in arrays if each.dtype), NULL)._replace(
        address=joint_bits(addresses),
        extent=max(extents, default=0),
        writable=all(each.writable for each in arrays),
        device=kinds["device"],
    )
    return summary, Items(
        addresses, packed("u64", addresses), extents, [each.owner for each in arrays], arrays
    )


def shared_among(arrays: Mapping[str, Array], lists: Mapping[str, Items]) -> frozenset[str]:
    """The pointer parameters with a buffer that overlaps some other buffer."""
    spans = []
    for name, array in arrays.items():
        width = DTYPES[array.dtype or "u8"].bytes
        own = (array.address - array.before * width,), (array.before + array.extent,)
        spans.append((name, width, *((lists[name].values, lists[name].extents) if name in lists else own)))
    return _overlapping(tuple(spans))


@functools.lru_cache(maxsize=64)
def _overlapping(spans: tuple[tuple[Any, ...], ...]) -> frozenset[str]:
    each = sorted(
        (start, start + count * width, name)
        for name, width, starts, counts in spans
        for start, count in zip(starts, counts, strict=True)
        if count
    )
    found: set[str] = set()
    furthest, holder = 0, ""
    for start, end, name in each:
        if start < furthest:
            found |= {name, holder}
        if end > furthest:
            furthest, holder = end, name
    return frozenset(found)


def buffers_of(arrays: Mapping[str, Array], lists: Mapping[str, Items]) -> dict[str, Array]:
    """The arrays, with each list's members in place of its summary."""
    groups = (lists[name].members(name) if name in lists else {name: array} for name, array in arrays.items())
    return {name: array for group in groups for name, array in group.items()}


def ordered_buffers(arrays: dict[str, Array], lists: Mapping[str, Items]) -> dict[str, Array]:
    """The arrays, and those members that may have a stream of their own."""
    members = (items.members(name) for name, items in lists.items() if items.described)
    return functools.reduce(operator.or_, members, arrays)


def regrouped(
    buffers: Mapping[str, Array], arrays: Mapping[str, Array], lists: Mapping[str, Items]
) -> tuple[dict[str, Array], dict[str, Items]]:
    """The inverse of `buffers_of`: the arrays and lists, rebuilt from replacement buffers."""
    new_arrays, new_lists = {name: buffers.get(name, array) for name, array in arrays.items()}, dict(lists)
    for name in arrays.keys() & lists.keys():
        own = {member: array for member, array in buffers.items() if parameter_of(member) == name}
        new_arrays[name], new_lists[name] = _gathered(own)
    return new_arrays, new_lists


def among(buffers: Collection[str], params: Collection[str]) -> list[str]:
    """The buffers that belong to those parameters."""
    return [name for name in buffers if parameter_of(name) in params]
