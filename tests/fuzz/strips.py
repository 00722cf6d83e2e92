"""The elementwise, strip-mined and atomic kernels that the optimiser rewrites, and near misses of them."""

from contextlib import ExitStack, contextmanager

from tests.fuzz import expressions as e
from tests.fuzz.arithmetic import converted, mixed
from tests.fuzz.machine import INTEGERS
from tests.fuzz.statements import Jump, Loop

SUMMABLE = ["f32", "f32", "f32", "f32", "f64", "i32", "i32", "i64", "u32"]


def twist(k, name, probability=0.1):
    """Decides on one departure from the plain form, and counts it."""
    if k.chance(probability):
        k.features.add(name)
        k.twists += 1
        return True
    return False


def covering(k, needed):
    """A number of programs: enough, too few or too many."""
    if k.chance(0.15):
        k.features.add("partial grid")
        return k.rng.randint(1, max(1, needed - 1))
    return max(1, needed) + (k.rng.randint(1, 5) if twist(k, "oversized grid", 0.15) else 0)


def output(k, name, source, size):
    # A lone program cannot race, so any overlap is valid there.
    if k.chance(0.7 if k.grid == (1, 1, 1) else 0.3):
        shift = k.rng.choice([0, 0, 0, 1, -1, 16, -16, source.size // 2, source.size - 1, source.size])
        return k.overlapping(name, source, size, shift)
    return k.array(name, source.dtype, size)


def leave_early(k, pid, limit):
    if twist(k, "early return by program id", 0.15):
        with k.if_(k.rng.choice([pid >= limit, pid >= limit, e.equal(pid % 3, 1), pid < 2])):
            k.add(Jump("return"))


def extras(k, pid, *others):
    """Values that a rewrite of the grid or of the lanes could get wrong."""
    values = [value for value in (pid, *others) if twist(k, "an index used as a value")]
    return values + [e.num_programs()] * twist(k, "reads num_programs")


def write_elementwise(k):
    rng = k.rng
    dtype = rng.choice([*INTEGERS, *SUMMABLE, "f16", "bf16"])
    width, blocks = k.side(rng.choice([1, 4, 16, 32, 128])), rng.randint(1, 40)
    count = max(0, blocks * width - rng.choice([0, 0, rng.randrange(width + 1)]))
    stride = rng.choice([0, 2, 3]) if twist(k, "strided elements") else 1
    x, z = k.array("x", dtype, count * stride), k.array("z", rng.choice([dtype, "i32"]), count + 1)
    k.grid = (covering(k, blocks), 1, 1)
    y, n = output(k, "y", x, count), k.scalar("n", count)
    pid = e.program_id()
    if twist(k, "two grid axes"):
        k.grid = (columns := rng.randint(1, 5), -(-k.grid[0] // columns), 1)
        pid = e.program_id(1) * e.num_programs() + pid
    pid, lanes = k.let("pid", pid), k.let("lanes", e.arange(width))
    leave_early(k, pid, e.cdiv(n, width))

    def body(block):
        spread = twist(k, "interleaved programs", 0.05)
        offsets = k.let("offsets", lanes * e.num_programs() + block if spread else lanes + block * width)
        is_whole = count == blocks * width and k.chance(0.3)
        mask = None if is_whole else k.let("mask", offsets < n)
        loaded = k.let(
            "v", e.load(x, offsets if stride == 1 else offsets * stride, mask, rng.choice([None, 0, 1]))
        )
        period = k.scalar("period", rng.randint(1, 9))
        place = rng.choice([offsets, offsets, offsets + 1, offsets % period, offsets / period])
        others = [k.let("w", e.load(z, place, mask)), *extras(k, pid, lanes, offsets)]
        if dtype in SUMMABLE and twist(k, "lanes mix"):
            others = [
                k.let(
                    "across", rng.choice([e.reduce("sum", loaded), e.reduce("max", loaded), e.cumsum(loaded)])
                )
            ]
        target = n - 1 - offsets if twist(k, "reversed output", 0.05) else offsets
        k.do(e.store(y, target, mixed(k, loaded, others), mask))
        if twist(k, "second output", 0.25):
            again = e.load(rng.choice([x, y]), rng.choice([offsets, offsets ^ (width - 1)]), mask)
            k.do(e.store(output(k, "u", x, count), offsets, again + loaded, mask))

    if twist(k, "grid-stride loop"):
        block = k.let("block", pid, mutable=True)
        with k.while_(block * width < n):
            body(block)
            k.assign(block, e.num_programs(), "+")
    else:
        body(pid)


@contextmanager
def strip_loop(k, n, width):
    """Gives the first index of each strip, and the counter if it outlives the loop."""
    step = width * 2 if twist(k, "strips with gaps", 0.04) else width
    step = max(1, width // 2) if twist(k, "overlapping strips", 0.04) else step
    start = k.rng.choice([1, width]) if twist(k, "late first strip", 0.06) else 0
    match k.rng.choice(["while", "while", "loop", "tiles", "tiles", "step_by", "stepped"]):
        case "while":
            counter = k.let("i", start, mutable=True)
            with k.while_(counter + step <= n if twist(k, "whole strips only", 0.1) else counter < n):
                yield counter, counter
                k.assign(counter, step, "+")
        case "loop":
            counter = k.let("i", start, mutable=True)
            with k.inside(k.add(Loop())):
                with k.if_(counter >= n):
                    k.add(Jump("break"))
                yield counter, counter
                k.assign(counter, step, "+")
        case "stepped":
            counter = k.let("i", start, mutable=True)
            with k.for_(0, e.cdiv(n - start, step), ()):
                yield counter, counter
                k.assign(counter, step, "+")
        case "tiles":
            tiles = n / step if twist(k, "whole strips only", 0.1) else e.cdiv(n, step)
            with k.for_(min(start, 1), tiles, ("rev",) * k.chance(0.1)) as tile:
                yield tile * step, None
        case "step_by":
            with k.for_(start, n, (step,)) as first:
                yield first, None


def write_strips(k):
    """Each program walks a row, a column, or a column of one image."""
    rng = k.rng
    dtype = rng.choice([*SUMMABLE, "i8", "u16"])
    width, lines = rng.choice([1, 4, 16, 32, 128]), rng.choice([1, 1, 2, 3, 8, 13, 16, 20])
    length = rng.choice([0, width, 4 * width, *(rng.randint(1, 9 * width) for _ in range(6))])
    layout = rng.choice(["rows", "columns", "columns", "images"])
    images = rng.randint(2, 3) if layout == "images" else 1
    k.features.add(f"one program a line: {layout}")
    size = images * lines * length
    x, bias = k.array("x", dtype, size), k.array("bias", dtype, lines + 5)
    n, c = k.scalar("n", length), k.scalar("c", lines)
    k.grid = (covering(k, images * lines), 1, 1)
    pid, lanes = k.let("pid", e.program_id()), k.let("lanes", e.arange(width))
    if k.grid[0] > images * lines:
        with k.if_(pid >= c * images):
            k.add(Jump("return"))
    leave_early(k, pid, c * images)
    line = k.let("line", pid % c) if layout == "images" else pid
    shift = k.let("shift", e.load(bias, e.arange(1) + line))

    end = k.let("end", n - pid % 3) if twist(k, "lengths differ by program", 0.07) else n

    def place(index):
        offsets = index + pid * n if layout == "rows" else index * c + line
        return offsets + pid / c * n * c if layout == "images" else offsets

    def disturb(name, index, value):
        """Stores into the line that the loop reads."""
        if twist(k, name, 0.15):
            k.do(e.store(x, place(index), value, (index >= 0) & (index < n)))

    def strip(first):
        index = k.let("index", lanes + first)
        offsets, mask = k.let("offsets", place(index)), index < end
        if twist(k, "another mask"):
            mask = rng.choice(
                [index < end - 1, mask & (index > 0), mask & e.equal(lanes % 2, 0), index < end / 2]
            )
        mask = k.let("mask", mask)
        fill = 1 if twist(k, "padding that counts") else rng.choice([None, 0])
        return offsets, mask, k.let("v", e.load(x, offsets, mask, fill)), extras(k, pid, lanes, index, first)

    carry = rng.choice(["none"] * 2 + ["sum"] * 6 + ["max", "max", "no sum", "memory", "atomic"])
    carry = "sum" if carry == "atomic" and dtype not in SUMMABLE else carry
    k.features.add(f"strips carry: {carry}")
    totals = output(k, "totals", bias, images * lines + 5)
    slot = e.arange(1) + pid
    acc = k.let(
        "acc",
        e.full(rng.choice([(width,), (1,)]), 2 * twist(k, "carried value starts from two"), dtype),
        mutable=True,
    )
    disturb("a store before the loop", lanes + rng.choice([0, width]), shift + 1)
    with strip_loop(k, end, width) as (first, counter), ExitStack() as branch:
        if twist(k, "a strip is skipped", 0.07):
            branch.enter_context(k.if_(e.binary("!=", first, rng.choice([width, pid * width]))))
        offsets, mask, loaded, others = strip(first)
        term = rng.choice([loaded, loaded, loaded * loaded, mixed(k, loaded, [shift, *others], 1)])
        term = e.where(mask, term, 0) if k.chance(0.3) else term
        if acc.shape == (1,) or carry in ("memory", "atomic"):
            term = e.reduce("max" if carry == "max" else "sum", term, keep=True)
        match carry:
            case "sum":
                k.assign(acc, rng.choice([acc + term, acc + term, term + acc, acc - term]))
            case "max":
                k.assign(acc, e.binary("max", acc, term))
            case "no sum":
                k.assign(acc, rng.choice([term - acc, acc * 2 + term, e.binary("max", acc + term, 0), term]))
            case "memory":
                k.do(e.store(totals, slot, e.load(totals, slot) + term))
            case "atomic":
                k.do(e.atomic("add", totals, e.arange(1) + rng.choice([line, 0]), term))
        if carry == "none" or k.chance(0.4):
            others += [acc] * twist(k, "running value stored")
            k.do(
                e.store(
                    output(k, "y", x, size),
                    offsets,
                    mixed(k, loaded + shift, others, rng.randint(0, 1)),
                    mask,
                )
            )
        disturb("a strip feeds another", lanes + first + rng.choice([1, -1, width, -width]), loaded + 1)
        if twist(k, "strips share a target", 0.1):
            k.do(e.store(k.array("last", dtype, k.grid[0] * width), lanes + pid * width, loaded, mask))
        if twist(k, "break in a strip loop", 0.05):
            with k.if_(first > n / 2):
                k.add(Jump("break"))
    disturb("a store after the loop", lanes + rng.choice([0, width]), shift - 1)
    if twist(k, "lanes read after the loop"):
        reread = e.load(
            rng.choice([view for view in k.views if view.size == x.size]), place(lanes), lanes < n
        )
        k.do(e.store(k.array("kept", dtype, k.grid[0] * width), lanes + pid * width, reread + acc))
    if carry in ("sum", "max", "no sum"):
        kind = "max" if (carry == "max") != twist(k, "another reduction after the loop") else "sum"
        total = k.let("total", acc if acc.shape == (1,) else e.reduce(kind, acc, keep=True))
        if counter and twist(k, "counter read after the loop"):
            total += converted(counter, dtype)
        if dtype in SUMMABLE and k.chance(0.4):
            k.do(e.atomic("add", totals, e.arange(1) + rng.choice([line, line, 0]), total))
        else:
            k.do(e.store(totals, slot, total * 2 if k.chance(0.3) else total))
        if twist(k, "second pass", 0.2):
            with strip_loop(k, n, width) as (first, _):
                offsets, mask, loaded, _ = strip(first)
                k.do(e.store(output(k, "centred", x, size), offsets, loaded - total, mask))


def write_atomics(k):
    rng = k.rng
    dtype = rng.choice(SUMMABLE)
    width, blocks = k.side(rng.choice([1, 8, 32, 128])), rng.randint(1, 48)
    count = blocks * width - rng.randrange(width)
    x, n = k.array("x", dtype, count), k.scalar("n", count)
    cells = (
        k.overlapping("cells", x, 8, rng.choice([0, count])) if k.chance(0.1) else k.array("cells", dtype, 8)
    )
    k.grid = (covering(k, blocks), 1, 1)
    pid = k.let("pid", e.program_id())
    leave_early(k, pid, e.cdiv(n, width))
    offsets = k.let("offsets", e.arange(width) + pid * width)
    mask = k.let("mask", offsets < n)
    loaded = k.let("v", e.load(x, offsets, mask, rng.choice([0, 0, None, 1])))
    value = mixed(k, loaded, extras(k, pid, offsets), rng.randint(0, 1))
    kind = rng.choice(["add"] * 5 + ["max", "min"] + ["xor", "or"] * (dtype in INTEGERS))
    if k.chance(0.6):
        place = e.arange(1) + rng.choice([0, 0, 0, 3, pid % 4, pid / 8])
        partial = e.expand(e.reduce(rng.choice(["sum", "sum", "max"]), value), 0)
        k.do(e.atomic(kind, cells, place, partial, e.arange(1) + pid < 5 if k.chance(0.15) else None))
    else:
        place = rng.choice([offsets * 0, offsets % 8, e.cast(loaded, "i32") & 7, e.arange(width) & 7])
        k.do(e.atomic(kind, cells, place, value, mask))
    if twist(k, "an atomic's result is used", 0.3):
        # Which program draws which ticket is open, but the set of tickets is not.
        counter, seen = k.array("counter", "i32", 1, [0]), k.array("seen", "i32", count + 64)
        if k.chance(0.5):
            ticket = k.let("ticket", e.atomic("add", counter, e.arange(1), e.literal(1)))
            k.do(e.store(seen, ticket, ticket * 3))
        else:
            ticket = k.let("ticket", e.atomic("add", counter, offsets * 0, e.literal(1), mask))
            k.do(e.store(seen, ticket, ticket + 1, mask))


def write_windows(k):
    """Pooling, with the program id split into an image, a channel and a tile."""
    rng = k.rng
    dtype, width = rng.choice(SUMMABLE), rng.choice([4, 16, 32])
    images, channels, outputs = rng.randint(1, 3), rng.randint(1, 5), rng.randint(1, 3 * width)
    window, stride = rng.randint(0, 4), rng.randint(1, 2)
    length = outputs * stride + rng.randint(0, 2)
    x, weights = k.array("x", dtype, images * channels * length), k.array("weights", dtype, channels * 4)
    y = output(k, "y", x, images * channels * outputs)
    sizes = {"images": images, "c": channels, "length": length, "outputs": outputs}
    b, c, n, m = (k.scalar(name, value) for name, value in sizes.items())
    k.grid = (covering(k, images * channels * -(-outputs // width)), 1, 1)
    pid, tiles = k.let("pid", e.program_id()), k.let("tiles", e.cdiv(m, width))
    if k.chance(0.7):
        tile, channel, image = k.let("tile", pid % tiles), k.let("channel", pid / tiles % c), pid / tiles / c
    else:
        tile, channel, image = k.let("tile", pid / c % tiles), k.let("channel", pid % c), pid / (c * tiles)
    image = k.let("image", image)
    if k.chance(0.4):
        with k.if_(image >= b):
            k.add(Jump("return"))
    index, line = k.let("index", e.arange(width) + tile * width), k.let("line", image * c + channel)
    acc, symbol = k.let("acc", e.full((width,), 0, dtype), mutable=True), rng.choice(["+", "+", "max"])
    with k.for_(0, k.scalar("window", window) if k.chance(0.6) else window) as tap:
        place = k.let("place", index * stride + tap - 1)
        loaded = e.load(x, place + line * n, (index < m) & (place >= 0) & (place < n), 0)
        k.assign(acc, e.binary(symbol, acc, loaded * e.load(weights, e.arange(1) + (channel * 4 + tap))))
    k.do(e.store(y, index + line * m, mixed(k, acc, extras(k, pid, tile), rng.randint(0, 1)), index < m))
