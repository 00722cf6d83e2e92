"""Maps, sums and products over a box, in random tilings."""

from contextlib import ExitStack

from tests.fuzz import expressions as e
from tests.fuzz.tilings import Array, axis, looped, near_miss, tiled

_SMALL = [-2, -1, 0, 1, 2, 3]
_BLOCKS = [2, 4, 8, 16, 32, 64]
_LIMITS = {"max": -9, "min": 9}
"""Past every element, though not the least or the greatest number."""


def _some(k, axes):
    return [each for each in axes if k.chance(0.6)] or axes[-1:]


def _combined(k, a, b):
    return k.let("value", e.binary(k.rng.choice(["+", "+", "-", "*", "max"]), a, b))


def _finished(k, value, axes, slots):
    """With what may follow any formula: other arrays, a position, or something that only tiles have."""
    for _ in range(k.rng.choice([0, 0, 1, 1, 2])):
        other = Array(k, k.fresh("other"), _some(k, axes), value.dtype, _SMALL)
        value = _combined(k, value, other.load(slots))
    each = k.rng.choice(axes)
    if k.chance(0.15):
        value += e.cast(each.at(slots.get(each)) % k.rng.choice([3, 4]), value.dtype)
    if near_miss(k, "a result depends on the block size", 0.05):
        value += e.cast(each.start % 5, value.dtype)
    return value


def _output(k, name, axes, dtype, source=None):
    is_over = source and source.axes == axes and source.view.dtype == dtype and k.chance(0.25)
    return Array(k, name, axes, dtype, _SMALL, source if is_over else None)


def write_maps(k):
    dtype = k.rng.choice(["f32", "f32", "f16", "bf16", "i32", "i8", "i64", "f64"])
    rows, columns = axis(k, "M", [None, *_BLOCKS[:4]]), axis(k, "N", [None, *_BLOCKS, 128], 4)
    axes = [*(axis(k, name, [None], 3) for name in "AB"[: k.rng.choice([0, 0, 1, 2])]), rows, columns]
    axes, slots = axes[-1:] if k.chance(0.15) else axes, {rows: 0, columns: 1}
    x = Array(k, "x", axes, dtype, _SMALL)
    with tiled(k, axes):
        value = x.load(slots)
        if k.chance(0.25):
            k.features.add("a window")
            width, reach = k.scalar("width", k.rng.randint(1, 3)) if k.chance(0.3) else 3, k.rng.randint(0, 2)
            kind, value = k.rng.choice(["+", "max"]), k.let("window", value, mutable=True)
            with k.for_(0, e.literal(width) * 2) as tap:
                shifts = {axes[0]: tap / width - reach, columns: tap % width - 1}
                k.assign(value, e.binary(kind, value, x.load(slots, k.rng.choice([0, -3]), shifts)))
        results = [_finished(k, value, axes, slots) for _ in range(k.rng.choice([1, 1, 2]))]
        for number, result in enumerate(results):
            y = _output(k, f"y{number}", axes, dtype, x)
            if k.chance(0.1):
                edge = k.rng.choice([each for each in axes if not each.block] or axes).start
                with k.if_(edge < 1) as branch:
                    y.write(slots, result + 1)
                with k.inside(branch, 1):
                    y.write(slots, result)
            else:
                y.write(slots, result, "add" if dtype in ("f32", "i32") and k.chance(0.15) else None)
            if near_miss(k, "a load follows the store"):
                Array(k, k.fresh("echo"), axes, dtype).write(slots, y.load(slots))


def write_sums(k):
    dtype, kind = (
        k.rng.choice(["f32", "f32", "f32", "i32", "f64"]),
        k.rng.choice(["sum"] * 4 + ["max", "min"]),
    )
    kept, along = axis(k, "M", [None, None, *_BLOCKS[:4]]), axis(k, "N", [None, *_BLOCKS, 128], 6)
    outer, summed = [*[axis(k, "A", [None], 3)] * k.chance(0.3), kept], [along]
    summed += [axis(k, "B", [None], 3)] * k.chance(0.3)
    slot = k.rng.randrange(2)
    slots, every = {kept: 1 - slot, along: slot}, k.rng.sample(outer + summed, len(outer + summed))
    x, weights = Array(k, "x", every, dtype, _SMALL), Array(k, "weights", _some(k, every), dtype, _SMALL)
    copy = _output(k, "copy", every, dtype, x) if k.chance(0.2) else None
    is_atomic, is_weighted = dtype != "f64" and k.chance(0.35), kind == "sum" and k.chance(0.4)
    dealt = [each for each in summed if is_atomic and k.chance(0.6)]
    fill = _LIMITS.get(kind, 0) + near_miss(k, "the padding counts", 0.08) * 11 * (-1 if kind == "min" else 1)
    shape = tuple((each.block or 1) for each in sorted(slots, key=slots.get))
    is_by_lane = k.chance(0.5)
    with tiled(k, outer + dealt):
        narrow = tuple(1 if place == slot else size for place, size in enumerate(shape))
        total = k.let(
            "total", e.full(shape if is_by_lane else narrow, _LIMITS.get(kind, 0), dtype), mutable=True
        )
        with ExitStack() as loops:
            for each in k.rng.sample(summed, len(summed)):
                if each not in dealt:
                    loops.enter_context(looped(k, each))
            tile = x.load(slots, fill)
            if copy:
                copy.write(slots, tile)
            term = tile * weights.load(slots) if is_weighted else tile
            if k.chance(0.2) and along.block:
                term = e.where(along.at(slot) < along.size, term + 1, e.full(shape, fill, dtype))
            term = term if is_by_lane else e.reduce(kind, term, slot, keep=True)
            k.assign(total, e.binary("+" if kind == "sum" else kind, total, term))
        result = k.let("result", e.reduce(kind, total, slot, keep=True)) if is_by_lane else total
        if is_atomic:
            own = [each for each in outer if each is kept or k.chance(0.5)]
            _output(k, "y", own, dtype).write(slots, result, "add" if kind == "sum" else kind)
            return
        is_by_rows = k.chance(0.4)
        if not is_by_rows or k.chance(0.5):
            _output(k, "y", outer, dtype).write(slots, _finished(k, result, outer, slots))
        if is_by_rows:
            k.features.add("a row is read again")
            z = _output(k, "z", every, dtype, x)
            with ExitStack() as loops:
                for each in summed:
                    loops.enter_context(looped(k, each))
                z.write(slots, _finished(k, x.load(slots) - result, every, slots))


def write_products(k):
    dtype, wide = k.rng.choice([("f32", "f32")] * 3 + [("f16", "f32"), ("bf16", "f32")] * 2 + [("i8", "i32")])
    blocks, precision = [32] if dtype == "i8" else [16, 16, 32, 64], k.rng.choice(["TF32", "TF32", "IEEE"])
    rows, columns, inner = (axis(k, name, blocks, most) for name, most in (("M", 4), ("N", 4), ("K", 7)))
    batch, slices = ([axis(k, name, [None], 3)] * k.chance(0.25) for name in "AB")
    left = Array(k, "a", [*batch, *slices, rows, inner], dtype, _SMALL)
    right = Array(k, "b", [*batch * k.chance(0.6), *slices, inner, columns], dtype, _SMALL)
    if k.chance(0.12):
        k.features.add("a matrix times its transpose")
        columns.extent, columns.size, columns.block = rows.extent, rows.size, rows.block
        right.view, right.axes = left.view, [columns if each is rows else each for each in left.axes]
        right.strides = {columns if each is rows else each: stride for each, stride in left.strides.items()}
    outer, slots = [*batch, rows, columns], {rows: 0, columns: 1}
    dealt = [each for each in (*slices, inner) if k.chance(0.15)]

    def operand(array, own):
        tile = array.load(own, int(near_miss(k, "the padding counts")))
        if k.chance(0.15):
            k.features.add("a prologue")
            scale = Array(k, k.fresh("scale"), _some(k, list(own)), dtype, _SMALL)
            return _combined(k, tile, scale.load(own))
        return tile

    with tiled(k, outer + dealt):
        total = k.let("total", e.full((rows.block, columns.block), int(k.chance(0.1)), wide), mutable=True)
        for _ in range(1 + k.chance(0.1)):
            with ExitStack() as loops:
                for each in (*slices, inner):
                    if each not in dealt:
                        loops.enter_context(looped(k, each))
                a, b = operand(left, {rows: 0, inner: 1}), operand(right, {inner: 0, columns: 1})
                zero = e.full(total.shape, 0, wide)
                k.assign(
                    total,
                    e.dot(a, b, total, precision) if k.chance(0.8) else total + e.dot(a, b, zero, precision),
                )
        if not dealt and k.chance(0.15):
            k.features.add("a sum beside a product")
            norms = k.let("norms", e.full((rows.block, 1), 0, wide), mutable=True)
            with ExitStack() as loops:
                for each in (*slices, inner):
                    loops.enter_context(looped(k, each))
                k.assign(
                    norms, norms + e.reduce("sum", e.cast(left.load({rows: 0, inner: 1}), wide), 1, keep=True)
                )
            total = total - norms
        c = _output(k, "c", outer, wide)
        if dealt:
            c.write(slots, total, "add")
            return
        c.write(slots, _finished(k, total + c.load(slots) if k.chance(0.15) else total, outer, slots))
        if k.chance(0.1):
            _output(k, "d", outer, wide).write(slots, total * 2)
