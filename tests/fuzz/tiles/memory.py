"""Loads and stores of tiles. Each has a buffer of its own, laid out in one of many ways."""

import functools
import math
import operator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tests.fuzz.machine import INTEGERS, Faults, Invalid, bytes_of, limits
from tests.fuzz.tiles import values as v
from tests.fuzz.tiles.numbers import FLOATS, bits, exact, storage
from tests.fuzz.tiles.program import Line

_MOST_ELEMENTS = 2**17
_SPREAD = {"f16": 12, "bf16": 3, "f32": 150, "f64": 10_000}
_LAYOUTS = {"rows": 10, "permuted": 3, "padded": 2, "strided": 1, "programs innermost": 1}


class Turn(NamedTuple):
    """Which of a loop's turns this is, and how many there can be."""

    index: v.Tile | None = None
    count: int = 1


ONCE = Turn()


class _Placement:
    """Tiles within a larger array: programs lie along one axis of it, and turns along one.

    `way` is how the kernel reaches them. The reference goes by offsets and a mask, whichever it is.
    """

    def __init__(self, k, dtype, shape, turn, may_be_ragged, descriptors):
        self.k, self.shape, self.way, rank = k, shape, "pointers", max(len(shape), 1)
        if 1 <= len(shape) <= 3 and dtype != "bool" and k.chance(descriptors):
            self.way = "descriptor" if k.chance(0.85) else "block pointer"
        elif turn.index and k.chance(0.2):
            self.way, may_be_ragged = "advancing pointers", False
        self.is_described = self.way in ("descriptor", "block pointer")
        layout = k.pick({"rows": 6, "padded": 2, "permuted": 1} if self.is_described else _LAYOUTS)
        k.features.update([f"layout: {layout}", f"access: {self.way}"])

        self.extents, self.origins = list(shape or (1,)), [None] * rank
        self.turn_axis = k.rng.choice([0, rank - 1])
        if turn.index:
            self._repeat(self.turn_axis, None if self.way == "advancing pointers" else turn.index, turn.count)
        self.base, step = None, k.rng.choice([2, 3]) if layout == "strided" else 1
        if layout == "programs innermost":
            self.base, step = k.pid, k.programs
        elif k.programs > 1:
            self._repeat(0, k.pid, k.programs)
        self.ragged = None
        if may_be_ragged and shape and k.chance(0.2) and shape[axis := k.rng.randrange(rank)] > 1:
            self.ragged = axis
            self.extents[axis] -= k.rng.randint(1, shape[axis] // 2)
            k.features.add("masked")
        self.order = k.rng.sample(range(rank), rank) if layout == "permuted" else list(range(rank))
        self.strides = [0] * rank
        for axis in reversed(self.order):
            self.strides[axis] = step
            step *= self.extents[axis] + (layout == "padded" and axis == rank - 1) * k.rng.choice([1, 4, 16])
        self.size = step
        if self.size > _MOST_ELEMENTS:
            raise Invalid("a buffer is too large to evaluate quickly")

    def _repeat(self, axis, index, count):
        if index:
            offset = index if self.extents[axis] == 1 else index * self.extents[axis]
            self.origins[axis] = offset + self.origins[axis] if self.origins[axis] else offset
        self.extents[axis] *= count

    def _number(self, stem, value):
        return self.k.argument(stem, value) if self.k.chance(0.25) else v.literal(value)

    def _offsets_and_mask(self):
        number = (lambda _, value: v.literal(value)) if self.is_described else self._number
        terms, starts, mask = [], [self.base] if self.base else [], None
        for axis, (origin, stride) in enumerate(zip(self.origins, self.strides, strict=True)):
            scale = None if stride == 1 else number("stride", stride)
            if origin:
                starts.append(origin * scale if scale else origin)
            if self.shape:
                lanes = v.along(v.arange(self.shape[axis]), axis, len(self.shape))
                terms.append(lanes * scale if scale else lanes)
                if axis == self.ragged:
                    mask = (lanes + origin if origin else lanes) < number("extent", self.extents[axis])
        lanes = functools.reduce(operator.add, terms) if terms else v.literal(0)
        if terms and not self.is_described:
            lanes = self.k.hoist("at", lanes)
        return functools.reduce(operator.add, starts, lanes), mask

    def pointers_and_mask(self, view):
        """The text of the first is pointers, and its value is their offsets."""
        offsets, mask = self._offsets_and_mask()
        pointers = replace(offsets, text=f"{view.name} + {offsets}")
        if self.k.extends(0.15):
            self.k.features.add("pointer cast: of each lane")
            in_bytes = f"{view.name}.cast::<u8>() + ({offsets}).cast::<i64>() * {bytes_of(view.dtype)}"
            by_way_of = f"({pointers}).cast::<{self.k.rng.choice(['u8', view.dtype])}>()"
            pointers = replace(
                offsets, text=f"({self.k.rng.choice([in_bytes, by_way_of])}).cast::<{view.dtype}>()"
            )
        if self.way == "advancing pointers":
            pointers = self.k.hoist("pointers", pointers, mutable=True)
        return pointers, mask

    def advance(self, pointers):
        if self.way == "advancing pointers":
            length = (self.shape or (1,))[self.turn_axis]
            self.k.assign(pointers, pointers + self._number("step", length * self.strides[self.turn_axis]))

    def described_access(self, view, stored=None):
        """The text of the load or the store."""
        extents = ", ".join(str(self._number("extent", extent)) for extent in self.extents)
        array, block = f"{view.name}, &[{extents}], &{self.strides}", f"&{list(self.shape)}"
        origins = f"&[{', '.join(str(origin or 0) for origin in self.origins)}]"
        if self.way == "block pointer":
            pointer = f"T::make_block_ptr({array}, {origins}, {block}, &{self.order[::-1]})"
            checked = f"&{[] if self.ragged is None else [self.ragged]}"
            return f"T::{'store' if stored else 'load'}({pointer}, {stored}, None, {checked})"
        made = v.Tile(f"T::make_tensor_descriptor({array}, {block})", "i32", (), lambda _: 0)
        place = f"{self.k.hoist('desc', made)}, {origins}"
        return (
            f"T::store_tensor_descriptor({place}, {stored})"
            if stored
            else f"T::load_tensor_descriptor({place})"
        )


def _lanes(machine, view, offsets, mask):
    """The lanes that touch memory, and their places in the pool."""
    live = np.broadcast_to(machine.active_lanes(offsets.rank), (machine.programs, *offsets.shape))
    if mask:
        live = live & mask.evaluate(machine, offsets.shape)
    places = offsets.evaluate(machine)[live]
    if len(places) and not 0 <= places.min() <= places.max() < view.size:
        raise Faults("an access is out of bounds")
    return live, places + view.start


def whole_numbers(k, dtype, count, spread=None):
    """Integers have any value of their type, unless `spread` bounds their magnitude."""
    if dtype == "bool":
        return k.numpy.random(count) < 0.5
    if dtype in INTEGERS and spread is None and k.chance(0.7):
        return k.numpy.integers(*limits(dtype), count, storage(dtype), endpoint=True)
    spread = spread or _SPREAD.get(dtype, 20)
    return k.numpy.integers(0 if dtype[0] == "u" else -spread, spread, count, endpoint=True)


def load(k, dtype, shape, turn=ONCE, *, spread=None, draw=None, descriptors=0.06, may_be_ragged=True):
    """A tile of new data: whole numbers, or what `draw` gives for a count."""
    shape = tuple(shape)
    place = _Placement(k, dtype, shape, turn, may_be_ragged, descriptors)
    view = k.buffer("x", dtype, draw(place.size) if draw else whole_numbers(k, dtype, place.size, spread))
    pointers, mask = place.pointers_and_mask(view)
    fill = v.literal(k.rng.randint(0, 2) if mask and not place.is_described else 0, dtype)
    if place.is_described:
        text = place.described_access(view)
    else:
        text = f"T::load({pointers}, Some({mask}), Some({fill}))" if mask else f"T::load({pointers})"

    def compute(machine):
        live, places = _lanes(machine, view, pointers, mask)
        result = fill.evaluate(machine, shape).copy()
        result[live] = machine.memory[view.pool][places]
        return result

    k.features.add(f"rank: {len(shape)}")
    loaded = k.let("tile", v.Tile(text, dtype, shape, compute))
    place.advance(pointers)
    return loaded


def load_flat(k, dtype, shape, turn=ONCE, **options):
    """A vector that is then reshaped, which gives a tile another layout than a load of that shape."""
    return k.let("tile", v.reshape(load(k, dtype, (math.prod(shape),), turn, **options), shape))


def store(k, value, turn=ONCE, *, descriptors=0.04):
    place = _Placement(k, value.dtype, value.shape, turn, k.chance(0.4), descriptors)
    view = k.buffer("y", value.dtype, np.full(place.size, -77 if value.dtype in FLOATS else 99))
    pointers, mask = place.pointers_and_mask(view)
    # Several threads hold each element of a small tile. An atomic shows whether only one of them writes it.
    adds = (
        bits(value.dtype) >= (16 if k.is_extended and value.size <= 256 else 32)
        and not (place.is_described or k.compares_bits)
        and k.chance(0.08)
    )
    if place.is_described:
        text = place.described_access(view, value)
    elif adds:
        k.features.add("access: atomic")
        order = k.rng.choice(["None", "Some(MemSem::Relaxed)"])
        text = f"let _ = T::atomic_add({pointers}, {value}, {v.option(mask)}, {order})"
    else:
        text = f"T::store({pointers}, {value}, {v.option(mask)})"

    def run(machine):
        live, places = _lanes(machine, view, pointers, mask)
        memory, values = machine.memory[view.pool], value.evaluate(machine)[live]
        memory[places] = exact(memory[places] + values, value.dtype) if adds else values

    k.add(Line(f"{text};", run))
    place.advance(pointers)
