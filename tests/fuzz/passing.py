"""How a generated kernel gets its arguments: each by itself, in a list or an option, or as another dtype.

The body is the same every way, since lines ahead of it bind each argument's name. So the reference needs to know
nothing of this.
"""

import random
from collections import defaultdict
from typing import NamedTuple

from tests.fuzz.machine import INTEGERS, View, bytes_of

_STAND_INS = [*INTEGERS, "f16", "f32", "f64"]
_OPTIONS = {
    "matched": "match NAME { Some(p) => p, None => return }",
    "tested and unwrapped": "{ if NAME.is_none() { return; } NAME.unwrap() }",
    "None, with a default": "NAME_absent.unwrap_or(NAME)",
    "None, and not written": "if let Some(p) = NAME_absent { T::store(p + 1, T::load(p)); p } else { NAME }",
}


class Pointer(NamedTuple):
    """The bytes of a view, as the dtype that the kernel declares."""

    view: View
    dtype: str

    def __repr__(self):
        return self.view.name

    @property
    def size(self):
        return self.view.size * bytes_of(self.view.dtype) // bytes_of(self.dtype)


class Passing:
    """With no seed, each argument goes by itself. A value is an integer, a `Pointer`, None, or a list of those."""

    def __init__(self, views, scalars, seed=None, has_lists=True):
        self.parameters, self.values, self.lines, self.features = [], [], [], set()
        self._rng, self._indices = random.Random(seed), {}
        listed = self._rng.choice([0, 0.5, 1]) if seed is not None and has_lists else 0
        recast = self._rng.choice([0, 0.3, 0.8]) if seed is not None else 0
        options = random.Random(f"options {seed}")
        optional = options.choice([0.2, 0.5]) if seed is not None and has_lists else 0
        groups = defaultdict(list)
        for view in views:
            is_alone = sum(other.pool is view.pool for other in views) == 1
            pointer = Pointer(view, self._stand_in(view, is_alone) if self._chance(recast) else view.dtype)
            if self._chance(listed):
                groups[f"list{self._rng.randrange(2)}_{pointer.dtype}", pointer.dtype].append(pointer)
            elif options.random() < optional:
                self._add_optional(pointer, options)
            else:
                self._add(view.name, f"T::Pointer<{pointer.dtype}>", pointer)
                self._bind(pointer, view.name)
        for (name, dtype), pointers in groups.items():
            self._add_pointers(name, dtype, pointers)
        items = {name: value for name, value in scalars.items() if self._chance(listed / 2)}
        if items:
            self.features.add("list: of integers")
            self._add("numbers", "&[i32]", [*items.values()])
            self.lines += [
                f"let {n} = numbers[{self._index('numbers', i, len(items))}];" for i, n in enumerate(items)
            ]
        for name, value in (scalars | self._indices).items():
            if name not in items:
                self._add(name, "i32", value)

    def _chance(self, probability):
        return self._rng.random() < probability

    def _add(self, name, type_, value):
        self.parameters.append(f"{name}: {type_}")
        self.values.append(value)

    def _stand_in(self, view, is_alone):
        """A wider type must fit the view at both ends, and no other view may move it off its alignment."""
        own = bytes_of(view.dtype)

        def fits(width):
            return width <= own or (is_alone and view.start * own % width == view.size * own % width == 0)

        return self._rng.choice([dtype for dtype in _STAND_INS if fits(bytes_of(dtype))])

    def _bind(self, pointer, text):
        view = pointer.view
        if pointer.dtype != view.dtype:
            text += f".cast::<{view.dtype}>()"
            change = bytes_of(view.dtype) - bytes_of(pointer.dtype)
            self.features.add(
                f"pointer cast: {'wider' if change > 0 else 'narrower' if change else 'one width'}"
            )
        if text != view.name:
            self.lines.append(f"let {view.name} = {text};")

    def _add_optional(self, pointer, rng):
        """The pointer itself is optional and given, or else one beside it is None."""
        name, type_ = pointer.view.name, f"T::Pointer<{pointer.dtype}>"
        way, text = rng.choice([*_OPTIONS.items()])
        self.features.add(f"option: {way}")
        if "_absent" in text:
            self._add(name, type_, pointer)
            self._add(f"{name}_absent", f"Option<{type_}>", None)
        else:
            self._add(name, f"Option<{type_}>", pointer)
        self._bind(pointer, f"({text.replace('NAME', name)})")

    def _index(self, name, place, length):
        way = self._rng.choice(["constant", "from the end", "an argument"])
        self.features.add(f"list index: {way}")
        if way == "an argument":
            self._indices[index := f"index{len(self._indices)}"] = place
            return index
        return str(place) if way == "constant" else f"{name}.len() - {length - place}"

    def _add_pointers(self, name, dtype, pointers):
        """A member may be there twice, so that programs can reach it by different items."""
        self.features.add("list: of pointers")
        twice = [pointer for pointer in pointers if self._chance(0.1)]
        members = [*pointers, *twice, *[None] * self._rng.randrange(3)]
        self._rng.shuffle(members)
        self._add(name, f"&[T::Pointer<{dtype}>]", members)
        for pointer in pointers:
            places = [place for place, member in enumerate(members) if member == pointer]
            first, *second = (f"{name}[{self._index(name, place, len(members))}]" for place in places)
            if second:
                self.features.add("list: the item depends on the program")
                by_branch = f"(if T::program_id(Axis::X) % 2 == 0 {{ {first} }} else {{ {second[0]} }})"
                by_index = f"{name}[{places[0]} + T::program_id(Axis::X) % 2 * {places[1] - places[0]}]"
                first = self._rng.choice([by_branch, by_index])
            elif self._chance(0.1):
                self.features.add("list: searched by a loop")
                first = (
                    f"({{ let (mut found, mut turn) = ({name}[0], 0); for item in {name} "
                    f"{{ if turn == {places[0]} {{ found = item; }} turn += 1; }} found }})"
                )
            self._bind(pointer, first)
