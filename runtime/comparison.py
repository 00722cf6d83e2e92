"""The check behind `verify=True`: compares a launch's writes with the executor's, on copies of the same memory."""

from __future__ import annotations

import ctypes
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..executor.buffers import Buffer
from ..executor.rounding import disturbances
from ..executor.values import Array as Values
from ..executor.values import bits_of
from ..executor.witness import NoVerdict, OrderWitness, Witness
from ..ir import expr
from ..ir.dtypes import DType
from ..ir.errors import KernelFault
from ..ir.lists import parameter_of
from ..ir.nodes import Function
from ..ir.opcodes import Opcode
from ..ir.plans import Variant
from ..ir.targets import CPU_CORES
from . import cuda, streams
from .arguments import Call
from .arrays import CPU, Array
from .lists import among, buffers_of
from .regions import Region, regions_of
from .witnesses import Witnesses, as_steps

__all__ = ["Comparison", "NoVerdict"]

_PAGE = 4096
"""A copy keeps its address modulo this, so that the kernel's hints about alignment still hold."""
_MARGIN = 2
"""A result may be off by this many times the largest change that injected rounding errors made to it."""

_Witness = TypeVar("_Witness", bound=Witness)


class _Suspects(NamedTuple):
    """The elements of one argument that differ from the reference, by more than is explained so far."""

    number: int
    """The argument's position among the pointers."""
    slots: Values
    got: Values
    expected: Values
    allowed: Values
    """The error that each element may have."""

    def only(self, kept: Values) -> _Suspects:
        return _Suspects(self.number, *(each[kept] for each in self[1:]))


class Comparison:
    """One verification.

    Create it before the launch, which need not run if the reference faults, and call `difference` after it.
    """

    def __init__(self, definition: Function | Variant, call: Call, written: Collection[str]) -> None:
        self._steps, self._call = as_steps(definition), call
        ops = (op for function in self._steps.functions for op in function.walk())
        if asm := next((op for op in ops if op.code is Opcode.INLINE_ASM), None):
            raise NoVerdict(f"the definition cannot run the inline assembly at {asm.span}")
        self._arrays = buffers_of(call.arrays, call.lists)
        self._regions, written = regions_of(self._arrays), set(among(self._arrays, written))
        self._is_written = [not region.spans.keys().isdisjoint(written) for region in self._regions]
        try:
            self._before = [self._read(region) for region in self._regions]
            self._definition, self._expected = self._witness(Witness)
            self._definition.run()
        except MemoryError:
            raise NoVerdict("the host has no room for copies of its arrays") from None
        self.has_outputs = any(self._definition.writers)

    def _read(self, region: Region) -> Values:
        call, copy = self._call, _room_for(region)
        if call.device == CPU:
            ctypes.memmove(copy.ctypes.data, region.start, copy.size)
            return copy
        device = cuda.device(call.device)
        with device.current():
            cuda.read(
                copy.ctypes.data,
                region.start,
                copy.size,
                streams.stream_for(call, device),
            )
        return copy

    def _witness(self, kind: type[_Witness]) -> tuple[Witnesses[_Witness], list[Values]]:
        """A reference run on copies of the memory from before the launch, and the copies, which must outlive it."""
        call, copies, addresses = self._call, list(self._before), dict[str, int]()
        for index, region in enumerate(self._regions):
            if self._is_written[index]:
                copies[index] = _room_for(region)
                copies[index][:] = self._before[index]
            shift = copies[index].ctypes.data - region.start
            addresses |= {name: self._arrays[name].address + shift for name in region.spans}
        values: dict[str, Any] = {**call.scalars}
        values |= {name: [] if name in call.arrays else [*items.values] for name, items in call.lists.items()}
        for name, array in self._arrays.items():
            param, address = parameter_of(name), addresses.get(name, array.address)
            buffer = Buffer(name, address, DType(call.dtypes[param]), array.before, array.extent)
            if param in call.lists:
                values[param].append(buffer)
            else:
                values[param] = buffer
        moved = {expr.address(name): address for name, address in addresses.items()}
        return Witnesses(kind, self._steps, values, call.leaves(CPU_CORES) | moved), copies

    def difference(self) -> str:
        """What is wrong, or "" if the results agree."""
        with np.errstate(all="ignore"):
            suspects = [each for each in self._differing() if len(each.slots)]
            for errors in zip(*map(disturbances, self._steps.functions), strict=True):
                if not suspects:
                    return ""
                disturbed, _memory = self._witness(Witness)
                try:
                    # Injected errors can keep a loop from converging, or send an index out of bounds.
                    disturbed.run(errors, limit=4 * self._definition.most_ops + 1000)
                except (NoVerdict, KernelFault):
                    continue
                left = (_unexcused(each, disturbed.arrays[each.number][each.slots]) for each in suspects)
                suspects = [each for each in left if len(each.slots)]
        if not suspects:
            return ""
        report = self._report(min(suspects, key=lambda each: each.number))
        ordered, _memory = self._witness(OrderWitness)
        try:
            for step in ordered.steps:
                step.require_one_result()
        except NoVerdict as reason:
            raise NoVerdict(f"{reason}\nnote: {report}") from None
        return report

    def _differing(self) -> Iterator[_Suspects]:
        definition = self._definition
        numbers: defaultdict[str, list[int]] = defaultdict(list)
        for number, buffer in enumerate(definition.buffers):
            numbers[buffer.argument].append(number)
        for region, is_written, copy in zip(self._regions, self._is_written, self._expected, strict=True):
            if not is_written:
                continue
            after, touched = self._read(region), np.zeros(region.end - region.start, np.bool_)
            views = {n: definition.arrays[n] for name in region.spans for n in numbers[name]}
            places = {
                number: slice(start := view.ctypes.data - copy.ctypes.data, start + view.nbytes)
                for number, view in views.items()
                if view.size
            }
            for number, place in places.items():
                touched[place] |= np.repeat(
                    definition.written[number], definition.buffers[number].dtype.bytes
                )
            for number, place in places.items():
                expected, written = definition.arrays[number], definition.written[number]
                got = after[place].view(expected.dtype)
                slots = np.flatnonzero(bits_of(got) != bits_of(expected))
                # Bytes that were written through an overlapping argument are compared in that argument's dtype.
                slots = slots[written[slots] | ~touched[place].reshape(len(got), -1)[slots].any(1)]
                if len(slots):
                    allowed = np.where(written[slots], self._allowed_error(number), 0)
                    found = _Suspects(number, slots, got[slots], expected[slots], allowed)
                    yield found.only(~_are_close(found.got, found.expected, allowed))

    def _allowed_error(self, number: int) -> float:
        """The error allowed in one argument.

        Only written elements set the scale, since the others may hold anything.
        """
        definition = self._definition
        dtype, values = (
            definition.buffers[number].dtype,
            definition.arrays[number][definition.written[number]],
        )
        if not dtype.is_float:
            return 0
        largest = float(np.abs(values[np.isfinite(values)]).max(initial=0))
        tolerance = definition.tolerance(number)
        least = np.ones(1, bits_of(values).dtype).view(values.dtype)[0]
        return max(tolerance * largest, float(least))

    def _report(self, suspects: _Suspects) -> str:
        buffer, slot = self._definition.buffers[suspects.number], int(suspects.slots[0])
        element = f"element {slot - buffer.before} of `{buffer.name}`"
        if array := self._arrays.get(buffer.name):  # Otherwise it is a view, through a cast.
            element = _element_name(buffer.name, array, slot - buffer.before)
        verb = "gives" if self._definition.written[suspects.number][slot] else "leaves it as"
        others = f"; {len(suspects.slots)} elements of `{buffer.name}` differ" * (len(suspects.slots) > 1)
        return f"{element} is {suspects.got[0]!s}, and the definition {verb} {suspects.expected[0]!s}{others}"


def _room_for(region: Region) -> Values:
    size = region.end - region.start
    block = np.empty(size + _PAGE, np.uint8)
    return block[(region.start - block.ctypes.data) % _PAGE :][:size]


def _are_close(a: Values, b: Values, allowed: Values) -> Values:
    if a.dtype.kind in "iub":
        return np.equal(a, b)
    x, y = a.astype(np.float64), b.astype(np.float64)
    close: Values = (x == y) | (np.abs(x - y) <= allowed) | (np.isnan(x) & np.isnan(y))
    return close


def _unexcused(suspects: _Suspects, disturbed: Values) -> _Suspects:
    _, _, got, expected, allowed = suspects
    if got.dtype.kind in "iub":  # An integer may be an argmax, which rounding errors can move any distance.
        return suspects.only(disturbed == expected)
    moved = np.abs(disturbed.astype(np.float64) - expected.astype(np.float64))
    is_unstable = ~np.isfinite(moved) & ~_are_close(disturbed, expected, allowed)
    return suspects.only(~(is_unstable | _are_close(got, expected, allowed + _MARGIN * moved)))


def _element_name(name: str, array: Array, offset: int) -> str:
    if array.strides is None:
        index = np.unravel_index(offset, array.shape)
    else:
        axes = [
            np.arange(size if stride else 1) * stride
            for size, stride in zip(array.shape, array.strides, strict=True)
        ]
        offsets = functools.reduce(np.add.outer, axes, np.zeros((), np.int64))
        if not (offsets == offset).any():
            return f"the memory at offset {offset} of `{name}`, between its elements,"
        index = np.unravel_index(np.argmax(offsets == offset), offsets.shape)
    return f"element [{', '.join(map(str, index))}] of `{name}`"
