"""The reference's memory. It also rejects a kernel whose results would not be fully defined."""

import re
from dataclasses import dataclass

import numpy as np

EXACT_FLOATS = {"f16": 2**11, "bf16": 2**8, "f32": 2**18, "f64": 2**40}
"""The largest magnitude allowed. The wide types keep some room, so that sums are exact in any order."""
INTEGERS = [f"{sign}{bits}" for sign in "iu" for bits in (8, 16, 32, 64)]
MAX_STATEMENTS = 6000
NOBODY, SEVERAL = -1, -2


class Invalid(Exception):
    """The kernel faults, races, rounds or runs too long."""


class Faults(Invalid):
    """A launch on the CPU has to fail."""


def limits(dtype):
    bits = int(dtype[1:])
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype[0] == "i" else (0, 2**bits - 1)


def bytes_of(dtype):
    return 1 if dtype == "bool" else int(re.search(r"\d+", dtype)[0]) // 8


def fit(value, dtype):
    """Every number is a Python integer, alone or in an array of objects."""
    if dtype in INTEGERS:
        low, high = limits(dtype)
        return (value - low) % (high - low + 1) + low
    if dtype in EXACT_FLOATS and np.any(abs(value) > EXACT_FLOATS[dtype]):
        raise Invalid("a float is too large to be exact")
    return value


@dataclass(eq=False)
class Pool:
    """One allocation, with canaries at both ends."""

    dtype: str
    initial: list[int]


@dataclass(eq=False)
class View:
    """A pointer argument."""

    name: str
    pool: Pool
    start: int
    size: int

    @property
    def dtype(self):
        return self.pool.dtype


class Machine:
    """Runs one program at a time."""

    def __init__(self, pools, grid):
        self.grid = grid
        self.memory = {pool: np.array(pool.initial, object) for pool in pools}
        self.users = {pool: {} for pool in pools}
        self.program, self.ids, self.variables = 0, (0, 0, 0), {}
        self.statements = self.depth = self.deepest = 0

    def tick(self):
        self.statements += 1
        if self.statements > MAX_STATEMENTS:
            raise Invalid("it runs too long")

    def runs(self, x):
        return self.ids[0] == x

    def _places(self, kind, view, offsets):
        offsets = offsets.astype(np.int64)
        if ((offsets < 0) | (offsets >= view.size)).any():
            raise Faults("an access is out of bounds")
        places, users = offsets + view.start, self.users[view.pool]
        for other, programs in users.items():
            if (other != kind or kind == "store") and (
                (programs[places] != NOBODY) & (programs[places] != self.program)
            ).any():
                raise Invalid("programs race")
        if kind not in users:
            users[kind] = np.full(len(view.pool.initial), NOBODY)
        earlier = users[kind][places]
        users[kind][places] = np.where((earlier == NOBODY) | (earlier == self.program), self.program, SEVERAL)
        return places

    def load(self, view, offsets, mask, fill):
        offsets, mask, result = _lanes(offsets, mask, fill)
        result[mask] = self.memory[view.pool][self._places("load", view, offsets[mask])]
        return result

    def store(self, view, offsets, mask, values):
        offsets, mask, values = _lanes(offsets, mask, values)
        places = self._places("store", view, offsets[mask])
        if len(set(places)) < len(places):
            raise Invalid("lanes race")
        self.memory[view.pool][places] = values[mask]

    def atomic(self, combine, view, offsets, mask, values):
        offsets, mask, values = _lanes(offsets, mask, values)
        memory, found = self.memory[view.pool], []
        for place, value in zip(self._places(combine, view, offsets[mask]), values[mask], strict=True):
            found.append(memory[place])
            memory[place] = fit(combine(memory[place], value), view.dtype)
        values[...] = 0
        values[mask] = found
        return values


def _lanes(offsets, mask, values):
    offsets, mask, values = np.broadcast_arrays(offsets, np.asarray(mask, bool), np.asarray(values, object))
    return offsets, mask, values.copy()
