"""Dots, alone and in loops, with operands and results that pass through other ops."""

from tests.fuzz.machine import INTEGERS, Invalid
from tests.fuzz.tiles import reductions as r
from tests.fuzz.tiles import values as v
from tests.fuzz.tiles.chains import Chain, converted
from tests.fuzz.tiles.loops import finish, loop, perhaps_read, perhaps_under_an_if, total
from tests.fuzz.tiles.memory import ONCE, load, load_flat, store
from tests.fuzz.tiles.numbers import bits

DTYPES = {"f16": 6, "bf16": 3, "f32": 6, "f64": 2, "i8": 3, "u8": 0.2, "i16": 0.2, "i32": 0.3, "i64": 0.1}
_NARROWER = {
    **{"f16": ["i8", "u8", "f32"], "bf16": ["i8", "f32"], "f32": ["f16", "bf16", "i8", "i16", "f64"]},
    **{"f64": ["f32", "f16", "bf16", "i8", "i32"], "i8": ["i32", "f16"]},
}
"""What an operand may be loaded as. A few are wider."""
_SHARED_BYTES = 96 * 1024
_MOST_MULTIPLICATIONS = 256
"""For each thread, in a dot that has no tensor cores. Triton unrolls them all."""


class _Dots:
    def __init__(self, k):
        self.k, self.dtype = k, k.dtype
        self.precision = k.pick({"IEEE": 2, "TF32": 3, "TF32x3": 1}) if k.dtype == "f32" else "IEEE"
        self.wide = {"f64": "f64", "i64": "i64"}.get(k.dtype, "i32" if k.dtype in INTEGERS else "f32")
        if k.dtype == "f16" and k.chance(0.1):
            self.wide = "f16"
        k.features.add(f"dot: {k.dtype}" + f" {self.precision}" * (k.dtype == "f32"))
        k.grid = (k.rng.choice([1, 1, 2]), 1, 1)
        k.num_stages = k.rng.choice([None, None, 1, 2, 3, 4])
        self.descriptors = k.rng.choice([0, 0, 0.5, 1])
        self.batch = (k.rng.choice([1, 2, 4]),) if k.chance(0.08) else ()
        sizes = k.pick({(1, 2, 4, 8, 16): 1.5, (8, 16, 16, 32, 32): 3, (16, 32, 32, 64, 64): 2, None: 9})
        if sizes:
            self.m, self.n, self.inner = k.rng.choices(sizes, k=3)
        else:
            self.m, self.n = k.rng.choice([64, 64, 128]), k.rng.choice([8, 16, 32, 32, 64, 64, 128])
            self.inner = k.rng.choice([16, 32, 32, 64])
        self._check_cost()
        self.m, self.n, self.inner = map(k.side, (self.m, self.n, self.inner))
        k.features.update(["dot: 64 rows or more"] * (self.m >= 64) + ["dot: batched"] * bool(self.batch))
        self._shared_bytes, self.fp8 = 0, "f8e4m3" if k.extends(0.5) else "f8e5m2"

    def _check_cost(self):
        threads, outputs = 32 * (self.k.num_warps or 4), self.m * self.n * max(self.batch, default=1)
        on_tensor_cores = self.dtype in ("f16", "bf16", "i8") or self.precision != "IEEE"
        limit = (
            _MOST_MULTIPLICATIONS * (8 if on_tensor_cores else 1) * (1 if self.precision == "TF32x3" else 2)
        )
        if outputs > 64 * threads or outputs * max(self.inner, 16) > limit * threads:
            raise Invalid("it would be slow to compile")

    def operand(self, rows, columns, turn, spread=3):
        k, dtype = self.k, self.dtype
        if k.chance(0.4 if dtype == "f64" else 0.15):
            k.features.add("dot: operand cast")
            dtype = k.rng.choice(_NARROWER.get(dtype, ["i8"]))
        if dtype == self.dtype and dtype in INTEGERS:
            spread = None
        elif dtype != self.dtype:
            spread = min(spread, 3)
        is_transposed = k.chance(0.25)
        shape = (*self.batch, *((columns, rows) if is_transposed else (rows, columns)))
        source = load_flat if k.chance(0.05) else load
        x = source(k, dtype, shape, turn, spread=spread, descriptors=self.descriptors)
        self._shared_bytes += x.size * max(bits(dtype), bits(self.dtype)) // 8 * (k.num_stages or 3)
        if self._shared_bytes > _SHARED_BYTES:
            raise Invalid("it may not fit in shared memory")
        steps = [lambda x: v.cast(x, self.dtype)] + [v.transpose] * is_transposed
        steps += [lambda x: x + 1] * k.chance(0.1)
        k.features.update(["dot: operand transposed"] * is_transposed)
        for step in k.rng.sample(steps, len(steps)):
            x = step(x)
        return x

    def pair(self, turn):
        # Numbers of 13 bits show a product that was taken in TF32 unasked.
        is_long = self.dtype in ("f32", "f64") and self.precision != "TF32" and self.k.chance(0.3)
        left = self.operand(self.m, self.inner, turn, 5000 if is_long else 3)
        return left, self.operand(self.inner, self.n, turn)

    def dot(self, a, b, start=None):
        if self.dtype in ("f16", "bf16") and self.k.extends(0.3):
            self.k.features.add("dot: fp8")
            a, b = (v.to_fp8(v.binary("maximum", v.binary("minimum", x, 4), -4), self.fp8) for x in (a, b))
        return r.dot(a, b, start, self.wide, self.precision)

    def total(self, columns):
        return total(self.k, self.wide, (*self.batch, self.m, columns), spread=9)

    def add(self, carried, a, b):
        k = self.k
        form = k.pick({"accumulator": 7, "added": 2, "subtracted": 0.5, "maximum": 0.5, "scaled": 1})
        k.features.add(f"dot into a total: {form}")
        if form in ("accumulator", "scaled"):
            k.assign(carried, self.dot(a, b, carried if form == "accumulator" else carried * 2))
        else:
            symbol = {"added": "+", "subtracted": "-"}.get(form, form)
            k.assign(carried, v.binary(symbol, carried, self.dot(a, b)))

    def as_operand(self, scores):
        """A dot's result, made small enough to enter another."""
        if self.dtype in INTEGERS:
            return v.cast(scores, self.dtype)
        if self.k.chance(0.5):
            return v.cast(v.binary("maximum", v.binary("minimum", scores, 60), -60), self.dtype)
        return converted(v.cast(scores, "i32"), self.dtype)


def write_dots(k):
    """One dot or two, with no loop."""
    d = _Dots(k)
    x = k.let("product", d.dot(*d.pair(ONCE), d.total(d.n) if k.chance(0.3) else None))
    if k.chance(0.25):
        k.features.add("dot: chained")
        y = d.as_operand(x)
        pair = (y, d.operand(d.n, d.inner, ONCE)) if k.chance(0.6) else (d.operand(d.inner, d.m, ONCE), y)
        x = k.let("product", d.dot(*pair))
    if k.chance(0.25):
        store(k, x, descriptors=d.descriptors)
    chain = Chain(k, max(x.size, 256))
    x = chain.rearranged(x, k.rng.choice([0, 0, 1, 2]))
    store(k, chain.ended(x) if k.chance(0.8) else x)


def write_dot_loops(k):
    d = _Dots(k)
    totals = [d.total(d.n) for _ in range(k.rng.choice([1, 1, 1, 2]))]
    fixed = k.let("fixed", d.operand(d.m, d.inner, ONCE)) if k.chance(0.2) else None
    sums = total(k, d.wide, (*d.batch, d.m)) if k.chance(0.2) else None
    with loop(k) as turn:
        for carried in totals:
            perhaps_read(k, carried, turn, 0.1)
            count = k.rng.choice([1, 1, 2]) if len(totals) == 1 else 1
            k.features.update(["two dots into one total"] * (count == 2))
            for _ in range(count):
                with perhaps_under_an_if(k, 0.1, turn):
                    d.add(carried, *((fixed, d.operand(d.inner, d.n, turn)) if fixed else d.pair(turn)))
                perhaps_read(k, carried, turn, 0.12)
            if k.chance(0.08):
                with k.if_(v.binary("==", turn.index, 1)):
                    k.assign(carried, v.full(carried.shape, 0, d.wide))
        if sums:
            k.assign(sums, sums + r.reduce(k.rng.choice(["sum", "max"]), totals[0], sums.rank))
    finish(k, totals + [sums] * bool(sums))


def write_attention(k):
    """The result of one dot, less its rows' running maximum, is an operand of the next."""
    d, last = _Dots(k), 1
    k.features.add("dot: chained")
    last += len(d.batch)
    queries = k.let("queries", d.operand(d.m, d.inner, ONCE))
    mixed = d.total(d.inner)
    highest, sums = (total(k, d.wide, (*d.batch, d.m), spread=9) for _ in range(2))
    with loop(k) as turn:
        scores = k.let("scores", d.dot(queries, d.operand(d.inner, d.n, turn)))
        if k.chance(0.75):
            raised = k.let("raised", v.binary("maximum", highest, r.reduce("max", scores, last)))
            scores = k.let("scores", scores - v.expand(raised, last))
            if k.chance(0.7):
                k.assign(mixed, mixed * v.expand(v.where(raised > highest, v.literal(-1, d.wide), 1), last))
            k.assign(highest, raised)
        if k.chance(0.7):
            k.assign(sums, sums + r.reduce("sum", scores, last))
        d.add(mixed, k.let("weights", d.as_operand(scores)), d.operand(d.n, d.inner, turn))
        perhaps_read(k, mixed, turn, 0.1)
    store(k, mixed + v.expand(sums, last) if k.chance(0.6) else mixed, descriptors=d.descriptors)
    finish(k, [highest, sums])
