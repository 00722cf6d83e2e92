"""Kernels of the kinds that have no formula: rows with a running maximum, and products over a triangle."""

from tests.fuzz import expressions as e
from tests.fuzz.strips import covering, output, twist

_SMALL = [-2, -1, 0, 1, 2, 3]


def write_rows(k):
    """Rows of any length, which start anywhere."""
    dtype, block = (
        k.rng.choice(["f16", "bf16", "f32", "i8", "i16", "i32"]),
        k.side(k.rng.choice([32, 64, 128])),
    )
    wide, rows, length = "i32" if dtype[0] == "i" else "f32", k.rng.randint(1, 5), k.rng.randint(1, 3 * block)
    pitch, k.grid = length + k.rng.choice([0, 0, 1, 5]), (covering(k, rows), 1, 1)
    x = k.array("x", dtype, rows * pitch + 1, _SMALL)
    y = output(k, "y", x, rows * pitch + 1)
    n, row = k.scalar("n", length), k.let("row", e.program_id() * k.scalar("pitch", pitch))
    if k.chance(0.7):  # A promise keeps programs from being merged, as a large block would.
        k.do(e.Expr("T::assume({})", (n > 0,), None, (), lambda *_: None))
    top, total = (k.let(name, e.literal(0, wide), mutable=True) for name in ("top", "total"))
    with k.for_(0, n, (block, *["rev"] * k.chance(0.2))) as start:
        at = k.let("at", e.arange(block) + start)
        live = k.let("live", at < n)
        if twist(k, "a row's mask has two limits"):
            live = k.let("live", live & (at >= 3))
        values = k.let("values", e.cast(e.load(x, at + row, live, k.rng.choice([0, 0, -3, 1])), wide))
        if k.chance(0.3):
            values = values * e.cast(e.load(k.array("gain", dtype, length, _SMALL), at, live, 0), wide)
        if k.chance(0.3):
            values = e.where(e.equal(at, k.scalar("label", k.rng.randrange(length + 2))), values + 5, values)
        highest = k.let("highest", e.binary("max", top, e.reduce(k.rng.choice(["max", "min"]), values)))
        k.assign(total, total - (highest - top) + e.reduce("sum", values))
        k.assign(top, highest)
        if k.chance(0.6):
            shift = int(twist(k, "a row is stored one further on"))
            k.do(e.store(y, at + row + shift, e.cast(values - top, dtype), live))
    k.do(e.store(k.array("totals", wide, rows), e.arange(1) + e.program_id(), total + top))


def write_triangles(k):
    """Causal attention with no softmax, in one loop or in two."""
    dtype, height, width = (
        k.rng.choice(["f16", "bf16", "f32"]),
        k.rng.choice([16, 32, 64, 128]),
        k.rng.choice([16, 32]),
    )
    heads, depth, k.num_warps = k.rng.randint(1, 3), 48 if k.extends(0.5) else 16, 8 if height >= 64 else None
    length = k.rng.randint(1, 4) * height - k.rng.choice([0, 0, 3])
    k.grid = (covering(k, -(-length // height)), heads, 1)
    n, head = k.scalar("n", length), e.program_id(1)
    q, keys, values = (
        k.array(name, dtype, heads * length * depth, [-1, 0, 0, 1]) for name in ("q", "keys", "values")
    )
    out, first = k.array("out", "f32", heads * length * depth), k.let("first", e.program_id() * height)
    by_descriptors = k.chance(0.5)

    def place(start, size):
        positions = e.expand(e.arange(size) + start, 1)
        return (positions + head * n) * depth + e.expand(e.arange(depth), 0), positions < n

    def loader(view, size):
        if not by_descriptors:
            return lambda start: k.let("tile", e.load(view, *place(start, size), 0))
        described = k.let("desc", e.descriptor(view, [head * n + n, depth], [depth, 1], (size, depth)))
        return lambda start: k.let("tile", e.load_block(described, head * n + start, 0))

    queries, key_tile, value_tile = loader(q, height)(first), loader(keys, width), loader(values, width)
    total = k.let("total", e.full((height, depth), 0, "f32"), mutable=True)
    rows, fill = k.let("rows", e.expand(e.arange(height) + first, 1)), k.rng.choice([0, 0, 1])

    def sweep(start, end, is_masked):
        with k.for_(start, end, (width,)) as column:
            scores = e.dot(queries, e.transpose(key_tile(column)), e.full((height, width), 0, "f32"), "TF32")
            if is_masked:
                columns = e.expand(e.arange(width) + column, 0)
                seen = k.rng.choice([rows >= columns, columns < rows, (rows >= columns) & (columns < n)])
                scores = e.where(seen, scores, e.full(scores.shape, fill, "f32"))
            if twist(k, "the loops differ"):
                scores += 1
            k.assign(total, e.dot(e.cast(k.let("scores", scores), dtype), value_tile(column), total, "TF32"))

    diagonal = k.let("diagonal", first / width * width)
    for part in k.rng.choice(
        [
            [(0, first + height, True)],
            [(diagonal, n, True)],
            [(0, diagonal, False), (diagonal, first + height, True)],
            [(diagonal, first + height, True), (0, diagonal, False)],
        ]
    ):
        sweep(*part)
    offsets, live = place(first, height)
    k.do(e.store(out, offsets, total, live))
