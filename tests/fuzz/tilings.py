"""Ways to cover a box with programs, loops and lanes, and ways to just fail to. `formulas.py` fills the box in."""

import math
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce

from tests.fuzz import expressions as e
from tests.fuzz.statements import Jump
from tests.fuzz.strips import covering, twist

_RARE = 0.025


def near_miss(k, name, probability=_RARE):
    return twist(k, f"near miss: {name}", probability)


@dataclass(eq=False)
class Axis:
    name: str
    extent: int
    size: e.Expr
    block: int | None
    """None where a program or a trip takes one position."""
    start: e.Expr = None

    @property
    def tiles(self):
        return -(-self.extent // (self.block or 1))

    @property
    def count(self):
        return e.cdiv(self.size, self.block) if self.block else self.size

    def at(self, slot):
        """The positions, along that axis of a tile of rank 2."""
        return e.expand(e.arange(self.block) + self.start, 1 - slot) if self.block else self.start


def axis(k, name, blocks, most_tiles=5):
    block = k.side(k.rng.choice(blocks))
    extent = k.rng.randint(1, most_tiles) * (block or 1)
    if block and k.chance(0.6):
        extent -= k.rng.randrange(block)
    size = e.literal(extent) if k.chance(0.1) else k.scalar(name, extent)
    return Axis(name, extent, size, block)


def _begin(k, axis, number):
    step = axis.block or 1
    if axis.block and near_miss(k, "a tile is visited twice"):
        step //= 2
    elif near_miss(k, "a tile is skipped"):
        step *= 2 if axis.block else 1
    axis.start = k.let(f"{axis.name.lower()}_start", number * step)


@contextmanager
def looped(k, axis):
    """A loop over the whole axis."""
    form, step = k.rng.choice(["tiles", "tiles", "step_by", "while", "whole"]), axis.block or 1
    first = int(near_miss(k, "a loop starts late"))
    if form == "whole" and axis.block and axis.extent <= axis.block:
        axis.start = e.literal(0)
        yield
    elif form == "step_by":
        with k.for_(first * step, axis.size, (step, *["rev"] * k.chance(0.2))) as axis.start:
            yield
    elif form == "while":
        axis.start = start = k.let("start", first * step, mutable=True)
        with k.while_(start < axis.size):
            yield
            k.assign(start, step, "+")
    else:
        count = axis.size / step if near_miss(k, "a loop leaves out the last tile") else axis.count
        with k.for_(first, count, ("rev",) * k.chance(0.15)) as number:
            _begin(k, axis, number)
            yield


@contextmanager
def tiled(k, axes):
    """Sets the grid, and opens whatever loops it takes to cover the axes."""
    rng, grid = k.rng, []
    axes = rng.sample(axes, len(axes))
    with ExitStack() as stack:
        while axes and len(grid) < 3 and (not grid or k.chance(0.6)):
            together = [axes.pop() for _ in range(rng.randint(1, len(axes)))]
            pid = k.let("pid", e.program_id(len(grid)))
            grid.append(stack.enter_context(_dealt(k, together, pid, e.num_programs(len(grid)))))
        for each in axes:
            stack.enter_context(looped(k, each))
        k.grid = (*grid, 1, 1, 1)[:3]
        yield


@contextmanager
def _dealt(k, axes, pid, programs):
    """Deals the tiles of some axes to the programs along one axis of the grid, and gives their number."""
    tiles, count = (
        math.prod(each.tiles for each in axes),
        reduce(lambda a, b: a * b, (each.count for each in axes)),
    )
    way = k.rng.choice(["one each"] * 4 + ["strided", "strided while", "chunks"])
    k.features.add(f"tiles dealt: {way}")
    if way == "one each":
        if k.chance(0.3):
            with k.if_(pid >= count):
                k.add(Jump("return"))
        _number(k, axes, pid)
        yield covering(k, tiles) if k.chance(0.4) else tiles
    elif way == "chunks":
        share = k.rng.randint(1, tiles)
        chunk = k.scalar(k.fresh("share"), share)
        with k.for_(pid * chunk, e.binary("min", pid * chunk + chunk, count)) as number:
            _number(k, axes, number)
            yield -(-tiles // share)
    elif way == "strided":
        with k.for_(0, e.cdiv(count - pid, programs)) as turn:
            _number(k, axes, k.let("number", pid + turn * programs))
            yield k.rng.randint(1, tiles + 1)
    else:
        number, workers = k.let("number", pid, mutable=True), k.rng.randint(1, tiles)
        stride = k.scalar(k.fresh("workers"), workers + near_miss(k, "a stride past the grid", 0.2))
        with k.while_(number < count):
            _number(k, axes, number)
            yield workers
            k.assign(number, k.rng.choice([programs, stride]), "+")


def _number(k, axes, number):
    """Takes a tile's number apart. The first axis varies fastest."""
    if len(axes) > 1 and k.chance(0.35):
        across, down, *outer = axes
        plane = k.let("plane", across.count * down.count)
        _in_bands(k, down, across, k.let("within", number % plane) if outer else number)
        axes, number = outer, number / plane
    for place, each in enumerate(axes, 1):
        rest = k.let("rest", number / each.count)
        digit = k.rng.choice([number % each.count, number - rest * each.count])
        _begin(k, each, digit if place < len(axes) else number)
        number = rest


def _in_bands(k, down, across, number):
    k.features.add("tiles in bands")
    height = k.rng.choice([1, 2, 3, 8])
    height = k.scalar(k.fresh("height"), height) if k.chance(0.2) else e.literal(height)
    band = k.let("band", across.count * height)
    first = k.let("first", number / band * height)
    left = down.count - first
    low = k.rng.choice([e.binary("min", left, height), e.where(left < height, left, height)])
    low = k.let("low", height if near_miss(k, "the last band is taken to be whole", 0.15) else low)
    _begin(k, down, first + k.rng.choice([number % band, number]) % low)
    _begin(k, across, number % band / low)


class Array:
    """A strided view over some axes, in any order."""

    def __init__(self, k, name, axes, dtype, values=None, like=None):
        self.k, self.axes, self.strides, size = k, axes, {}, 1
        order = axes[::-1] if k.chance(0.7) else k.rng.sample(axes, len(axes))
        implied = e.literal(1)
        for each in order:
            if size > 1 and k.chance(0.2):
                size, implied = size + k.rng.choice([1, 3, 16]), None
            if implied is None or k.chance(0.25):
                implied = k.scalar(f"{name}_{each.name.lower()}", size)
            self.strides[each] = implied
            size, implied = size * each.extent, implied * each.size
        if like:
            self.strides, size = like.strides, like.view.size
            self.view = k.overlapping(name, like.view, size, k.rng.choice([0, 0, 0, 1]))
        else:
            self.view = k.array(name, dtype, size, values)

    def place(self, slots, shifts=None):
        """The offsets and the mask. `slots` says which axis of the tile each of the box's axes takes."""
        k, offsets, masks = self.k, e.expand(e.arange(1), 0), []
        is_wide = k.chance(0.1)
        offsets = e.cast(offsets, "i64") if is_wide else offsets
        for each, stride in self.strides.items():
            at = each.at(slots.get(each))
            if each.block:
                rest = each.size - each.start
                masks.append(
                    k.rng.choice([at < each.size] * 3 + [at - each.start < rest, at - 1 < each.size - 1])
                )
            if shifts and each in shifts:
                at = e.full((1, 1), 0, "i32") + at + shifts[each]
                masks += [at >= 0, at < each.size]
            offsets += e.cast(at, "i64") * e.cast(stride, "i64") if is_wide else at * stride
        return k.let("offsets", offsets), reduce(lambda a, b: a & b, masks) if masks else None

    def described(self, slots):
        """The descriptor and the tile's corner, or None."""
        axes = sorted(self.axes, key=lambda each: slots.get(each, 0))
        if [bool(each.block) for each in axes] != [True, True] or self.k.chance(0.6):
            return None
        sizes, strides = [each.size for each in axes], [self.strides[each] for each in axes]
        described = e.descriptor(self.view, sizes, strides, tuple(each.block for each in axes))
        return self.k.let("desc", described), *(each.start for each in axes)

    def load(self, slots, fill=0, shifts=None):
        if not fill and not shifts and (corner := self.described(slots)):
            return self.k.let("tile", e.load_block(*corner))
        return self.k.let("tile", e.load(self.view, *self.place(slots, shifts), fill))

    def write(self, slots, values, kind=None):
        k = self.k
        offsets, mask = self.place(slots)
        if values.shape != offsets.shape:
            values = values + e.full(offsets.shape, 0, values.dtype)
        if near_miss(k, "a mask is not a box", 0.05):
            first, last = (
                e.full(offsets.shape, 0, "i32") + each.at(slots.get(each))
                for each in (self.axes[0], self.axes[-1])
            )
            odd = k.rng.choice(
                [last < first + 2, e.equal((first + last) % 3, 0), first + last < self.axes[0].size]
            )
            mask = mask & odd if mask else odd
        elif not kind and (corner := self.described(slots)):
            k.do(e.store_block(*corner, values))
            return
        k.do(
            e.atomic(kind, self.view, offsets, values, mask)
            if kind
            else e.store(self.view, offsets, values, mask)
        )
