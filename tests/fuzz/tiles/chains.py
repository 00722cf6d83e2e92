"""Chains of shape ops that end in reductions, scans, sorts and histograms."""

import itertools
import math

from tests.edges import FP8
from tests.fuzz.machine import INTEGERS
from tests.fuzz.tiles import reductions as r
from tests.fuzz.tiles import values as v
from tests.fuzz.tiles.memory import ONCE, load, load_flat, store
from tests.fuzz.tiles.numbers import FLOATS, NUMBERS, bits

MOST_AXES = 4
_MOST_SORTED = 512
"""A sort of more elements is slow to compile."""


def _primes(size):
    first = next((factor for factor in range(2, size + 1) if size % factor == 0), None)
    return [first, *_primes(size // first)] if first else []


def shape_of(k, size, rank):
    """Any shape of that size and rank. Some axes have size 1."""
    shape = [1] * rank
    axes = [axis for axis in range(rank) if k.chance(0.88)] or [k.rng.randrange(rank)]
    weights = [k.rng.random() + 0.2 for _ in axes]
    primes = _primes(size)
    for axis, prime in zip(k.rng.choices(axes, weights, k=len(primes)), primes, strict=True):
        shape[axis] *= prime
    return tuple(shape)


def _factors(k, size, count):
    """A shape with no axis of size 1."""
    primes = _primes(size)
    cuts = [0, *sorted(k.rng.sample(range(1, len(primes)), count - 1)), len(primes)]
    return tuple(math.prod(primes[low:high]) for low, high in itertools.pairwise(cuts))


def converted(x, dtype):
    """Keeps the numbers small on their way to a float that may not hold them."""
    if dtype in FLOATS and x.dtype not in (dtype, "bool") and not (x.dtype in FLOATS and bits(dtype) > 16):
        x = (v.cast(x, "i32") if x.dtype in FLOATS else x) % (5 if dtype == "bf16" else 13)
    return v.cast(x, dtype)


def combined(k, a, b):
    """An elementwise op in which both operands show."""
    if a.dtype == "bool":
        return v.binary("^", a, converted(b, "bool"))
    symbols = ["+", "-", "^", "*"] if a.dtype in INTEGERS else ["+", "-", "+", "-", "*", "maximum"]
    return v.binary(k.rng.choice(symbols), a, converted(b, a.dtype))


class Chain:
    """Each step is a method that gives the next tile, or None if it does not suit this one."""

    def __init__(self, k, most, turn=ONCE):
        self.k, self.rng, self.most, self.turn = k, k.rng, most, turn

    def _take(self, steps, x):
        while (result := getattr(self, name := self.k.pick(steps))(x)) is None:
            pass
        self.k.features.update([f"op: {name}", f"rank: {result.rank}"])
        return self.k.let("t", result)

    def rearranged(self, x, count):
        for _ in range(count):
            x = self._take(_CUTS if self.k.extends(0.35) and x.shape else _REARRANGEMENTS, x)
        return x

    def ended(self, x):
        if not x.shape:
            x = self.k.let("t", self.stretch(x) or v.full((1,), x, x.dtype))
        return self._take(_EXTENDED_ENDINGS if self.k.extends(0.3) else _ENDINGS, x)

    def _fresh(self, dtype, shape, **options):
        return load(self.k, dtype, shape, self.turn, **options)

    def _twin(self, x):
        return self._fresh(x.dtype, x.shape) if self.k.chance(0.6) else combined(self.k, x, v.literal(3))

    def _axis(self, x):
        return self.rng.choices(range(x.rank), [size.bit_length() ** 2 for size in x.shape])[0]

    def _can_double(self, x):
        return x.shape and 2 * x.size <= self.most

    def _stretched_shape(self, x):
        shape = list(x.shape)
        if 1 not in shape and x.rank < MOST_AXES:
            shape.insert(0, 1)
        for axis in self.rng.sample(range(len(shape)), len(shape)):
            if shape[axis] == 1:
                shape[axis] = max(1, min(2 ** self.rng.randint(1, 5), self.most // math.prod(shape)))
        return shape if math.prod(shape) > x.size else None

    def reshape(self, x):
        return v.reshape(x, shape_of(self.k, x.size, self.rng.choice([1, 2, 2, 2, 3, 3, 4])))

    def permute(self, x):
        order = self.rng.sample(range(x.rank), x.rank)
        return v.permute(x, order) if order != sorted(order) else None

    def regroup(self, x):
        """Deals the elements out into new rows, so that each row has some from far apart."""
        if len(_primes(x.size)) < 3:
            return None
        if sum(size > 1 for size in x.shape) < 2 or self.k.chance(0.3):
            x = self.k.let("t", v.reshape(x, _factors(self.k, x.size, self.rng.choice([2, 2, 3]))))
        return v.reshape(
            self.permute(x) or v.transpose(x), _factors(self.k, x.size, self.rng.choice([2, 2, 3]))
        )

    def expand_dims(self, x):
        return v.expand(x, self.rng.randint(0, x.rank)) if x.rank < MOST_AXES else None

    def broadcast(self, x):
        shape = self._stretched_shape(x)
        return shape and v.broadcast(x, shape)

    def stretch(self, x):
        """Meets a larger tile."""
        shape = self._stretched_shape(x)
        return shape and combined(self.k, x, self._fresh(x.dtype, shape))

    def join(self, x):
        return v.join(x, self._twin(x)) if self._can_double(x) and x.rank < MOST_AXES else None

    def interleave(self, x):
        return v.interleave(x, self._twin(x)) if self._can_double(x) else None

    def cat(self, x):
        return v.cat(x, self._twin(x)) if self._can_double(x) else None

    def split(self, x):
        if x.size % 2:
            return None
        if x.shape[-1] != 2:
            x = self.k.let("t", v.reshape(x, (*shape_of(self.k, x.size // 2, self.rng.randint(1, 3)), 2)))
        halves = [v.split(x, half) for half in self.rng.sample([0, 1], 2)]
        return halves[0] if self.k.chance(0.4) else combined(self.k, *halves)

    def flip(self, x):
        if x.shape and x.size <= 4 * _MOST_SORTED:
            return v.flip(x, None if self.k.chance(0.2) else self._axis(x))

    def gather(self, x):
        if not x.shape:
            return None
        axis, shape = self._axis(x), list(x.shape)
        shape[axis] = max(1, shape[axis] * self.rng.choice([1, 2, 2, 4 if self._can_double(x) else 2]) // 2)
        picks, size = self._fresh("i32", shape), x.shape[axis]
        return v.gather(x, (picks & 0xFFFF) % size if size & size - 1 else picks & (size - 1), axis)

    def through_fp8(self, x):
        """Rearranged while it is that narrow."""
        narrow = self.k.let("t", v.to_fp8(x, self.rng.choice(list(FP8))))
        return v.cast(self.permute(narrow) or self.slice(narrow), "f32")

    def _stretch_of(self, size):
        """Most start and end on a quarter."""
        grain = size // 4 if size % 4 == 0 and self.k.chance(0.7) else 1
        start, end = sorted(self.rng.sample(range(0, size + 1, grain), 2))
        return slice(start, end)

    def slice(self, x):
        parts = [
            self.rng.randrange(size)
            if self.k.chance(0.15)
            else self._stretch_of(size)
            if self.k.chance(0.6)
            else slice(None)
            for size in x.shape[: self.rng.randint(1, x.rank)]
        ]
        if x.rank < MOST_AXES and self.k.chance(0.15):
            parts.insert(self.rng.randint(0, len(parts)), None)
        return v.sliced(x, parts)

    def concat(self, x):
        if not self._can_double(x):
            return None
        axis = self._axis(x)
        sizes = (self.rng.randint(1, x.shape[axis]) for _ in range(self.rng.choice([1, 1, 2])))
        parts = [x, *(self._fresh(x.dtype, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes)]
        return v.concat(self.rng.sample(parts, len(parts)), axis)

    def rotate(self, x):
        """Its two parts change places, as in a rotary embedding."""
        if (size := x.shape[axis := self._axis(x)]) == 1:
            return x
        border = size // 2 if self.k.chance(0.6) else self.rng.randrange(1, size)
        low, high = (
            v.sliced(x, [*[slice(None)] * axis, part]) for part in (slice(border), slice(border, None))
        )
        return v.concat([high, combined(self.k, low, v.literal(3))], axis)

    def cast(self, x):
        dtype = self.rng.choice(NUMBERS)
        return x > 1 if x.dtype != "bool" and self.k.chance(0.08) else converted(x, dtype)

    def elementwise(self, x):
        shape = [size if self.k.chance(0.7) else 1 for size in x.shape][self.k.chance(0.2) :]
        if self.k.chance(0.25):
            return v.where(self._fresh("bool", shape), x, self._twin(x))
        return combined(self.k, x, self._fresh(x.dtype if self.k.chance(0.8) else "i8", shape))

    def meet_a_scan(self, x):
        """Of a thinner tile, which Triton may give the layout of this one."""
        if x.rank < 2:
            return None
        thin = x.rank - 1 if self.k.chance(0.5) else self._axis(x)
        other = self._fresh(x.dtype, [1 if axis == thin else size for axis, size in enumerate(x.shape)])
        return combined(self.k, x, self._take(_SCANS, other))

    def _number(self, x):
        return v.cast(x, self.rng.choice(NUMBERS)) if x.dtype == "bool" else x

    def _function(self, x, combiners):
        combiner = self.rng.choice([each for each in combiners if x.dtype in each.dtypes])
        return self.k.function(combiner, x.dtype), combiner

    def _plain(self, x, axis, keep):
        x = self._number(x)
        name = self.k.pick({"sum": 5, "max": 2, "min": 1, "xor_sum": 2 * (x.dtype in INTEGERS)})
        self.k.features.add(f"op: {name}")
        return r.reduce(name, x, axis, keep)

    def reduce(self, x):
        return self._plain(x, None if self.k.chance(0.12) else self._axis(x), self.k.chance(0.3))

    def reuse(self, x):
        """As in a softmax, a reduction goes back onto its tile."""
        x, axis = self._number(x), self._axis(x)
        keep = self.k.chance(0.6)
        total = self.k.let("t", self._plain(x, axis, keep))
        return x - (total if keep else v.expand(total, axis))

    def index_of(self, x):
        name, first = self.rng.choice(["argmax", "argmin"]), self.k.chance(0.5)
        return r.index_of(name, self._number(x), self._axis(x), first, self.k.chance(0.3))

    def fold(self, x):
        return r.fold(x, self._axis(x), *self._function(x, r.COMMUTATIVE), self.k.chance(0.3))

    def cumsum(self, x):
        return r.cumulative("cumsum", self._number(x), self._axis(x), self.k.chance(0.3))

    def cumprod(self, x):
        x = self._number(x)
        factors = x | 1 if x.dtype in INTEGERS else v.where(x > 0, v.literal(1, x.dtype), -1)
        return r.cumulative("cumprod", factors, self._axis(x), self.k.chance(0.3))

    def scan(self, x):
        function = self._function(x, r.ORDERED * 3 + r.COMMUTATIVE)
        return r.scan(x, self._axis(x), *function, self.k.chance(0.4))

    def sort(self, x):
        axis = self._axis(x)
        if x.size <= _MOST_SORTED and x.shape[axis] <= 64:
            return r.sort(self._number(x), axis, self.k.chance(0.4))

    def topk(self, x):
        axis = self._axis(x)
        if x.size <= _MOST_SORTED:
            return r.topk(self._number(x), self.rng.randint(1, min(x.shape[axis], 12)), axis)

    def _paired(self, x, body):
        """The tile as integers, one of another type to go with it, and the name of a function of two such pairs."""
        x, name = v.cast(x, "i64" if x.dtype in ("i64", "u64") else "i32"), self.k.fresh("combine")
        other = self._fresh(self.rng.choice(["i8", "u16", "i32"]), x.shape, spread=3)
        pair = f"({x.dtype}, {other.dtype})"
        self.k.helpers.append(f"fn {name}(a: {pair}, b: {pair}) -> {pair} {{\n    {body}\n}}\n\n")
        return x, other, name

    def fold_of_pairs(self, x):
        return r.sum_at_largest_key(*self._paired(x, r.SUM_AT_LARGEST_KEY), self._axis(x))

    def scan_of_pairs(self, x):
        return r.segmented_sum(*self._paired(x, r.SEGMENTED_SUM), self._axis(x), self.k.chance(0.4))

    def with_indices(self, x):
        x, axis, name = self._number(x), self._axis(x), self.rng.choice(["max", "min"])
        best, index = r.with_indices(name, x, axis, self.k.chance(0.5))
        store(self.k, index, self.turn)
        return best

    def among_nans(self, x):
        """Some elements are NaN or infinite while they are compared."""
        if x.dtype not in FLOATS:
            return None
        axis, rare = self._axis(x), self._fresh("u8", x.shape, spread=255) < 8
        x = self.k.let(
            "t", v.where(rare, v.literal(self.rng.choice([math.nan, math.inf, -math.inf]), x.dtype), x)
        )
        name = self.rng.choice(["max", "min", "argmax", "argmin", "sort"])
        if name.startswith("arg"):
            return r.index_of(name, x, axis, self.k.chance(0.5))
        result = self.sort(x) if name == "sort" else r.reduce(name, x, axis)
        return result and v.made_finite(self.k.let("t", result))

    def histogram(self, x):
        bins = self.k.side(min(2 ** self.rng.randint(0, 7), self.most))
        mask = self._fresh("bool", x.shape) if self.k.chance(0.4) else None
        return r.histogram(v.cast(x, "i32") % (bins + 2), bins, mask)


_REARRANGEMENTS = {
    **{"reshape": 6, "permute": 9, "regroup": 12, "expand_dims": 1, "broadcast": 1.5, "stretch": 1.5},
    **{"join": 1.5, "interleave": 1.5, "cat": 2, "split": 2, "flip": 1.5, "gather": 1.5},
    **{"cast": 2, "elementwise": 2, "meet_a_scan": 3},
}
_CUTS = {"slice": 3, "concat": 2, "rotate": 2, "through_fp8": 1}
_EXTENDED_ENDINGS = {"topk": 1, "fold_of_pairs": 2, "scan_of_pairs": 2}
_SCANS = {"cumsum": 3, "cumprod": 1, "scan": 3, "sort": 2}
_ENDINGS = _SCANS | {
    **{"reduce": 9, "reuse": 3, "index_of": 2, "with_indices": 0.7, "fold": 2},
    **{"among_nans": 2, "histogram": 1},
}


def _write(k, size, most):
    chain, shape = Chain(k, most), shape_of(k, size, k.rng.choice([1, 2, 2, 2, 3, 3, 4]))
    shape = tuple(map(k.side, shape))
    x = (load_flat if k.chance(0.25) else load)(k, k.dtype, shape)
    if k.chance(0.25 if size >= 256 else 0.05) and (met := chain.meet_a_scan(x)):
        k.features.add("op: meet_a_scan")
        x = k.let("t", met)
    for _ in range(k.rng.choice([1, 1, 1, 2, 2, 3])):
        source = chain.rearranged(x, k.rng.choice([0, 1, 2, 2, 3, 3, 4]))
        x = chain.ended(source)
        if k.chance(0.15):
            store(k, chain.ended(source) if k.chance(0.7) else source)
        if k.chance(0.6 if 1 in x.shape else 0.1) and (larger := chain.stretch(x)):
            x = k.let("t", larger)
        if x.size < 4:
            break
    store(k, chain.rearranged(x, k.chance(0.2)))


def write_chains(k):
    size = 2 ** k.rng.choice([0, 1, 2, 3, 3, 4, 4, 4, 5, 5, 5, 6, 6, 6, 7, 7, 7, 8, 8, 9, 9, 10, 11, 12])
    k.grid = (k.rng.choice([1, 1, 2, 3]), 1, 1)
    _write(k, size, min(max(4 * size, 256), 1024 * min(k.num_warps or 4, 4)))


def write_merged(k):
    """Small tiles in so many programs that several run as one."""
    most = k.rng.choice([8, 16, 32, 32, 32, 64, 128, 256])
    size = max(most >> k.rng.choice([0, 0, 1, 2]), 2)
    # With the default options, programs merge only if that leaves one for each of the card's cores.
    programs = 132 * 128 // size + k.rng.randint(0, 40) if most <= 32 else k.rng.randint(3, 70)
    k.grid = (programs, 1, 1)
    _write(k, size, most)
