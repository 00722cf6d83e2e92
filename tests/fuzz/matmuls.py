"""Tiled matrix products and copies, through descriptors."""

from tests.fuzz import expressions as e
from tests.fuzz.arithmetic import mixed
from tests.fuzz.strips import covering, extras, leave_early, twist


class Matrices:
    def __init__(self, k, *extents):
        self.k = k
        self.dtype, self.wide = k.rng.choice(
            [("f32", "f32")] * 4 + [("f16", "f32"), ("bf16", "f32"), ("i8", "i32")]
        )
        self.precision = k.rng.choice(["TF32", "TF32", "IEEE"])
        self.block = {
            name: 32 if self.dtype == "i8" else k.side(k.rng.choice([16, 16, 32, 64])) for name in extents
        }
        is_ragged = k.chance(0.35)
        self.extent = {
            name: k.rng.randint(1, 6) * 16 - (k.rng.randrange(16) if is_ragged else 0) for name in extents
        }
        self.size = {name: k.scalar(name, value) for name, value in self.extent.items()}

    def tiles(self, name):
        return -(-self.extent[name] // self.block[name])

    def tile_count(self, name):
        return e.cdiv(self.size[name], self.block[name])

    def matrix(self, name, axes, dtype, over=None):
        """The view, and a function that describes it with given axes."""
        k, (rows, columns) = self.k, (self.extent[axis] for axis in axes)
        pitch, step = k.rng.choice([(columns, 1), (columns, 1), (-(-columns // 16) * 16 + 16, 1)])
        if twist(k, "descriptor: column-major", 0.08):
            pitch, step = 1, rows
        size = (rows - 1) * pitch + (columns - 1) * step + 1
        view = (
            k.overlapping(name, over, size, 0) if over else k.array(name, dtype, size, [-2, -1, 0, 1, 2, 3])
        )
        strides = k.scalar(f"{name}_pitch", pitch), k.scalar(f"{name}_step", step) if k.chance(0.5) else step
        shape, block = [self.size[axis] for axis in axes], tuple(self.block[axis] for axis in axes)
        return view, (k.let("desc", e.descriptor(view, shape, strides, block)), axes)

    def place(self, axes, tile_of):
        return [tile_of[axis] * self.block[axis] for axis in axes]

    def tile(self, operand, wanted, tile_of):
        described, axes = operand
        loaded = self.k.let("tile", e.load_block(described, *self.place(axes, tile_of)))
        return loaded if axes == wanted else e.transpose(loaded)

    def product(self, left, right, target, inner, tile_of):
        """Stores one tile of `left` times `right`, summed over the axis `inner`."""
        k, (described, (row, column)) = self.k, target
        start = 1 if twist(k, "product starts from one", 0.1) else 0
        acc = k.let("acc", e.full(described.shape, start, self.wide), mutable=True)

        def step(index):
            at = tile_of | {inner: index}
            a, b = self.tile(left, row + inner, at), self.tile(right, inner + column, at)
            k.assign(acc, e.dot(a, b, acc, self.precision))

        if k.chance(0.75):
            first, adapters = int(twist(k, "product skips a block")), ("rev",) * k.chance(0.1)
            with k.for_(first, self.tile_count(inner), adapters) as index:
                step(index)
        else:
            index = k.let("i", 0, mutable=True)
            with k.while_(index < self.tile_count(inner)):
                step(index)
                k.assign(index, 1, "+")
        result = acc
        if twist(k, "product added to its output", 0.2):
            result = acc + self.tile(target, row + column, tile_of)
        if twist(k, "product with a bias", 0.3):
            bias = k.array(k.fresh("bias"), self.wide, self.extent[column])
            columns = k.let("columns", e.arange(self.block[column]) + tile_of[column] * self.block[column])
            result = result + e.expand(e.load(bias, columns, columns < self.size[column], 0), 0)
        k.do(e.store_block(described, *self.place(row + column, tile_of), result))


def write_matmul(k):
    m = Matrices(k, *"MNK")
    a_view, a = m.matrix("a", k.rng.choice(["MK", "MK", "KM"]), m.dtype)
    _, b = m.matrix("b", k.rng.choice(["KN", "NK"]), m.dtype, a_view if k.chance(0.15) else None)
    _, c = m.matrix("c", "MN", m.wide, a_view if m.dtype == m.wide and k.chance(0.2) else None)
    k.grid = (covering(k, m.tiles("M") * m.tiles("N")), 1, 1)
    pid, down, across = k.let("pid", e.program_id()), m.tile_count("M"), m.tile_count("N")
    leave_early(k, pid, down * across)
    order = k.rng.choice(["rows", "grouped", "two grid axes", "persistent"])
    k.features.add(f"tile order: {order}")
    if order == "persistent":
        k.grid = (k.rng.randint(1, 4), 1, 1)
        tile = k.let("tile", pid, mutable=True)
        with k.while_(tile < down * across):
            m.product(a, b, c, "K", {"M": tile / across, "N": tile % across})
            k.assign(tile, e.num_programs(), "+")
        return
    if order == "rows":
        row, column = pid / across, pid % across
    elif order == "grouped":
        first = k.let("first", pid / (across * 2) * 2)
        height, within = k.let("height", e.where(down - first < 2, down - first, 2)), pid % (across * 2)
        row, column = first + within % height, within / height
    else:
        k.grid = (covering(k, m.tiles("M")), covering(k, m.tiles("N")), 1)
        row, column = pid, e.program_id(1)
    m.product(a, b, c, "K", {"M": k.let("row", row), "N": k.let("column", column)})


def write_tiles(k):
    """Moves a matrix tile by tile, perhaps transposed or onto itself."""
    m = Matrices(k, *"MN")
    source_view, source = m.matrix("source", "MN", m.dtype)
    axes = k.rng.choice(["MN", "MN", "NM"])
    _, (target, _) = m.matrix("target", axes, m.dtype, source_view if k.chance(0.3) else None)
    pid, across = k.let("pid", e.program_id()), m.tile_count("N")

    def move(tile_of):
        lag = k.rng.choice([1, -1]) if twist(k, "a tile feeds another", 0.2) else 0
        tile = m.tile(source, axes, tile_of | {"N": tile_of["N"] + lag})
        k.do(
            e.store_block(
                target, *m.place(axes, tile_of), mixed(k, tile, extras(k, pid), k.rng.randint(0, 1))
            )
        )

    if k.chance(0.5):
        k.grid = (covering(k, m.tiles("M") * m.tiles("N")), 1, 1)
        move({"M": pid / across, "N": pid % across})
    else:
        k.grid = (covering(k, m.tiles("M")), 1, 1)
        with k.for_(0, across) as column:
            move({"M": pid, "N": column})


def write_jobs(k):
    """A program for each triple of tiles, where only those on a face of the cube do anything."""
    m = Matrices(k, *"MNK")
    x_view, x = m.matrix("x", "MK", m.dtype)
    (_, w), (_, g) = m.matrix("w", "NK", m.dtype), m.matrix("g", "MN", m.dtype)
    _, first = m.matrix("first", "MK", m.wide, x_view if m.dtype == m.wide and k.chance(0.15) else None)
    _, second = m.matrix("second", "NK", m.wide)
    if k.chance(0.7):
        k.grid = (covering(k, m.tiles("M") * m.tiles("N") * m.tiles("K")), 1, 1)
        pid = k.let("pid", e.program_id())
        rest = k.let("rest", pid / m.tile_count("K"))
        ids = {"K": pid % m.tile_count("K"), "N": rest % m.tile_count("N"), "M": rest / m.tile_count("N")}
    else:
        k.grid = tuple(covering(k, m.tiles(axis)) for axis in "KNM")
        ids = {axis: e.program_id(number) for number, axis in enumerate("KNM")}
    tile_of = {axis: k.let(f"tile_{axis.lower()}", value) for axis, value in ids.items()}
    with k.if_(e.equal(tile_of["N"], int(twist(k, "a job on another face")))):
        m.product(g, w, first, "N", tile_of)
    with k.if_(e.equal(tile_of["M"], 0)):
        m.product(g, x, second, "M", tile_of)
        if k.chance(0.5):
            sums = k.array("sums", m.wide, m.extent["N"])
            with k.if_(e.equal(tile_of["K"], 0)):
                acc = k.let("acc", e.full((m.block["N"],), 0, m.wide), mutable=True)
                with k.for_(0, m.tile_count("M")) as index:
                    k.assign(
                        acc, acc + e.reduce("sum", e.cast(m.tile(g, "MN", tile_of | {"M": index}), m.wide))
                    )
                columns = k.let("columns", e.arange(m.block["N"]) + tile_of["N"] * m.block["N"])
                k.do(e.store(sums, columns, acc, columns < m.size["N"]))
    if m.tiles("N") == 1 and twist(k, "a job's output is read afterwards", 0.4):
        _, (echo, axes) = m.matrix("echo", "MK", m.wide)
        k.do(e.store_block(echo, *m.place(axes, tile_of), m.tile(first, axes, tile_of)))
    if twist(k, "every program has an effect", 0.15):
        k.do(e.atomic("add", k.array("visits", "i32", 1), e.arange(1), e.literal(1)))
