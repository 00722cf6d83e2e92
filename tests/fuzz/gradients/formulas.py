"""Kernels that can mostly be raised to formulas: maps, sums over rows, products and windows."""

from contextlib import contextmanager, nullcontext

from tests.fuzz.gradients.kernel import Size, cdiv

_REDUCTIONS = {
    "sum": ("0.0", "{} + {}"),
    "max": ("D::NEG_INFINITY", "T::maximum({}, {})"),
    "min": ("D::INFINITY", "T::minimum({}, {})"),
}


@contextmanager
def _box(k, sizes):
    """Tiles a box of three axes. It gives the indices, and the conditions under which they are inside."""
    a, b, c = sizes
    kind, block = k.pick("tiling", ["flat", "rows", "tiles", "by the grid"]), k.choice([4, 8, 16, 12])
    count = Size(f"{a} * {b} * {c}", a.value * b.value * c.value)
    if kind == "rows":
        row, strip = k.programs(a.value * b.value, cdiv(c, block))
        lanes = k.let(f"{strip} * {block} + T::arange(0, {block})", "j")
        with k.block(f"if {row} < {a} * {b}"):
            yield [f"{row} / {b}", f"{row} % {b}", lanes], [f"{lanes} < {c}"]
    elif kind == "tiles":
        plane, down, across = k.programs(a.value, cdiv(b, 4), cdiv(c, block))
        i = k.let(f"({down} * 4 + T::arange(0, 4))[(.., None)]", "i")
        j = k.let(f"({across} * {block} + T::arange(0, {block}))[(None, ..)]", "j")
        k.line(f"if {plane} >= {a} {{ return; }}")
        yield [plane, i, j], [f"{i} < {b}", f"{j} < {c}"]
    else:
        (first,) = k.programs(cdiv(count, block) if kind == "flat" else 3)
        head = f"for strip in ({first}..T::cdiv({count}, {block})).step_by(T::num_programs(Axis::X))"
        with nullcontext() if kind == "flat" else k.block(head):
            at = k.let(f"{first if kind == 'flat' else 'strip'} * {block} + T::arange(0, {block})", "i")
            yield [f"{at} / ({b} * {c})", f"{at} / {c} % {b}", f"{at} % {c}"], [f"{at} < {count}"]


def _operand(k, sizes, at, live):
    """One or more loads of a new input, at a point of the box."""
    kinds = ["whole", "broadcast"] * 2 + ["stencil", "halves", "embedding", "flipped", "transposed", "part"]
    kind, fill, (a, b, c), (h, i, j) = k.pick("operand", kinds), k.hazard(), sizes, at
    spread = f" + ({h} + {i} + {j}) * 0"

    def load(tensor, *indices, inside=(), fill=fill):
        return k.load(tensor.at(*indices) + spread, *live, *inside, fill=fill)

    if kind == "broadcast":
        axes = sorted(k.rng.sample(range(3), k.randint(0, 2)))
        tensor = k.input(*(sizes[axis] for axis in axes))
        return [load(tensor, *(at[axis] for axis in axes)) if axes else k.load(tensor.at())]
    if kind == "stencil":
        tensor, edge = k.input(*sizes), k.choice([None, "0.5", k.load(k.input().at())])
        moves = k.rng.sample([(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0), (1, 2), (-1, 1)], k.randint(1, 3))
        places = [(f"{i} + {down}", f"{j} + {across}") for down, across in moves]
        return [
            load(tensor, h, y, x, inside=[f"{y} >= 0", f"{y} < {b}", f"{x} >= 0", f"{x} < {c}"], fill=edge)
            for y, x in places
        ]
    if kind == "halves":
        if k.chance(0.5):
            tensor = k.input(a, b, 2, c)
            return [load(tensor, h, i, half, j) for half in range(2)]
        tensor = k.input(a, b, c, 3)
        return [load(tensor, h, i, j, part) for part in k.rng.sample(range(3), k.randint(1, 3))]
    if kind == "embedding":
        row = k.load(f"{k.indices(a.value * b.value, 4)} + ({h}) * {b} + ({i}){spread}", *live)
        tensor = k.input(4, c)
        return [load(tensor, row, j)] + [load(tensor, 1, j)] * k.chance(0.3)
    if kind == "transposed":
        side = k.size(max(b.value, c.value))
        tensor = k.input(side, side)
        return [load(tensor, *pair) for pair in k.rng.sample([(i, j), (j, i), (j, j)], 2)]
    if kind == "part":
        return [load(k.input(a, b, k.size(2 * c.value + 3)), h, i, f"({j}) * {k.randint(1, 2)} + 2")]
    tensor = k.input(*sizes)
    mirrored = [load(tensor, h, i, f"{c} - 1 - ({j})")] if kind == "flipped" else []
    return mirrored + ([load(tensor, *at)] if not mirrored or k.chance(0.5) else [])


def maps(k):
    sizes = [k.size(1, 2, 3), k.size(1, 3, 5, 8), k.size(1, 3, 8, 13, 37)]
    with _box(k, sizes) as (at, live):
        values = [value for _ in range(k.randint(1, 3)) for value in _operand(k, sizes, at, live)]
        for _ in range(k.choice([1, 1, 2])):
            kind = k.pick("result", ["whole"] * 4 + ["halves", "added", "scattered"])
            spread = f" + ({' + '.join(at)}) * 0"
            if kind == "halves":
                y = k.output(*sizes, 2)
                for half in range(2):
                    k.store(y.at(*at, half), k.mix(*values), *live)
            elif kind == "scattered":
                row = k.load(f"{k.indices(sizes[2].value, 5)} + ({at[2]}){spread}", *live)
                k.store(k.output(5).at(row), k.mix(*values), *live, adds=True)
            else:
                axes = range(3) if kind == "whole" else sorted(k.rng.sample(range(3), k.randint(0, 2)))
                y = k.output(*(sizes[axis] for axis in axes))
                k.store(
                    y.at(*(at[axis] for axis in axes)) + spread, k.mix(*values), *live, adds=kind == "added"
                )


def rows(k):
    """A chain of reductions of each row, as in a norm. By the layouts, they may be columns."""
    m, n, height = k.size(1, 3, 6, 9, 70, 300), k.size(1, 3, 7, 16, 21, 67, 260), k.choice([1, 1, 2, 4])
    is_looped = k.chance(0.5, "a loop for each reduction")
    width = (
        k.choice([4, 8]) * (1 + n.value // 64 * 3)
        if is_looped
        else k.choice([n.value + 3, 1 << n.value.bit_length()])
    )
    (program,) = k.programs(cdiv(m, height))
    i = k.let(f"({program} * {height} + T::arange(0, {height}))[(.., None)]", "i")
    x, others = k.input(m, n), [(k.input(n), 1), (k.input(m), 0)][: k.randint(0, 2)]
    others += [(k.input(m, n), None)] * k.chance(0.3)
    statistics = [k.picked(x, m, n, i)] if k.chance(0.2, "a pick from each row") else []

    @contextmanager
    def sweep():
        with k.block(f"for start in (0..{n}).step_by({width})") if is_looped else nullcontext():
            j = k.let(f"({'start' if is_looped else 0} + T::arange(0, {width}))[(None, ..)]", "j")
            live, values = [f"{i} < {m}", f"{j} < {n}"], []
            for tensor, axis in [(x, None), *k.rng.sample(others, k.randint(0, len(others)))]:
                at, inside = ((i, j), live) if axis is None else ([(i, j)[axis]], [live[axis]])
                values.append(k.load(tensor.at(*at), *inside, fill=k.hazard()))
            yield j, live, k.mix(*values, *k.rng.sample(statistics, min(len(statistics), k.randint(1, 2))))

    for _ in range(k.randint(not statistics, 3 - len(statistics))):
        kind = k.pick("reduction", ["sum", "sum", "sum", "max", "min"])
        (neutral, combine), by_lane = _REDUCTIONS[kind], k.chance(0.5)
        total = k.let(k.zeros(height, width if by_lane else 1, value=neutral), "total", mutable=True)
        with sweep() as (_, live, value):
            kept = k.let(f"T::where_({live[1]}, {value}, {neutral})")
            part = kept if by_lane else f"T::{kind}({kept}, Some(1), true)"
            k.line(f"{total} = {combine.format(total, part)};")
        total = f"T::{kind}({total}, Some(1), true)" if by_lane else total
        statistics.append(k.let(f"{total} / {n} as D" if kind == "sum" else total, "s"))
    results = k.rng.sample(["elements", "elements", "rows", "columns", "all"], k.randint(1, 2))
    for result in results:
        k.features.add(f"a result for {result}")
        if result in ("elements", "columns"):
            with sweep() as (j, live, value):
                if result == "elements":
                    k.store(k.output(m, n).at(i, j), value, *live)
                else:
                    part = f"T::sum(T::where_({live[0]}, {value}, 0.0), Some(0), true)"
                    k.store(k.output(n).at(j), part, live[1], adds=True)
        elif result == "rows":
            k.store(k.output(m).at(i), k.mix(*statistics), f"{i} < {m}")
        else:
            k.store(k.output().at(), f"T::sum(T::where_({i} < {m}, {k.mix(*statistics)}, 0.0))", adds=True)


def products(k):
    batches, m, n, depth = (
        k.size(1, 1, 2, 3),
        k.size(1, 5, 16, 20),
        k.size(1, 7, 16, 19),
        k.size(1, 9, 16, 35),
    )
    block = k.choice([8, 16])
    down, across, batch = k.programs(cdiv(m, block), cdiv(n, block), batches.value)
    k.line(f"if {batch} >= {batches} {{ return; }}")
    i = k.let(f"({down} * {block} + T::arange(0, {block}))[(.., None)]", "i")
    j = k.let(f"({across} * {block} + T::arange(0, {block}))[(None, ..)]", "j")
    live = [f"{i} < {m}", f"{j} < {n}"]

    def side(sizes, at, inside, along):
        is_batched = k.chance(0.6)
        tensor = k.input(*[batches] * is_batched, *sizes)
        value = k.load(tensor.at(*[batch] * is_batched, *at), inside, f"{at[along]} < {depth}")
        kind = k.pick(
            "factor", ["loaded"] * 8 + ["worked out"] * 2 + ["scaled", "NaN past the edge", "constant along"]
        )
        if kind == "loaded":
            return value
        if kind == "scaled":
            value = k.mix(value, k.load(k.input(depth).at(at[along]), f"{at[along]} < {depth}"))
        elif kind == "constant along":
            own = k.load(k.input(sizes[1 - along]).at(at[1 - along]), inside)
            return k.let(f"T::broadcast_to({own}, &[{block}, {block}])")
        else:
            value = k.mix(value) if kind == "worked out" else k.let(f"T::where_({inside}, {value}, D::NAN)")
        return k.let(f"T::where_({at[along]} < {depth}, {value}, 0.0)")

    totals = [k.let(k.zeros(block, block), "acc", mutable=True) for _ in range(k.choice([1, 1, 1, 2]))]
    with k.block(f"for start in (0..{depth}).step_by({block})"):
        at = k.let(f"start + T::arange(0, {block})", "k")
        left = side((m, depth), (i, f"{at}[(None, ..)]"), live[0], 1)
        for total in totals:
            right = side((depth, n), (f"{at}[(.., None)]", j), live[1], 0)
            form = k.choice([
                "{2} = T::dot::<D, D>({0}, {1}, Some({2}));",
                "{2} += T::dot::<D, D>({0}, {1});",
                "{2} += T::sum({0}[(.., .., None)] * {1}[(None, .., ..)], Some(1));",
            ])  # fmt: skip
            k.line(form.format(left, right, total))
    values = [k.let(f"{total} * 0.25") for total in totals]
    for sizes, at, inside in [([n], [j], live[1:]), ([m], [i], live[:1]), ([m, n], [i, j], live)]:
        if k.chance(0.3, "an epilogue"):
            values.append(k.load(k.input(*sizes).at(*at), *inside, fill=k.hazard()))
    value = k.mix(*values, plain=0.5)
    if k.chance(0.15, "a product that is reduced"):
        kind = k.choice(list(_REDUCTIONS))
        part = f"T::{kind}(T::where_({live[1]}, {value}, {_REDUCTIONS[kind][0]}), Some(1), true)"
        k.store(k.output(batches, m).at(batch, i), part, live[0], f"{across} * {block} < {n}", adds=True)
    else:
        k.store(k.output(batches, m, n).at(batch, i, j), value, *live)


class _Window:
    """Along one axis."""

    def __init__(self, k, is_flat):
        self.k, self.width = k, 1 if is_flat else k.choice([1, 2, 3, 3, 4, 5])
        self.step, self.dilation = (1, 1) if is_flat else (k.choice([1, 1, 2, 3]), k.choice([1, 1, 1, 2]))
        reach = (self.width - 1) * self.dilation + 1
        self.pad = k.randint(0, reach // 2)
        self.size = k.size(1) if is_flat else k.size(reach, reach + 1, reach + 4, reach + 9)
        self.count = k.size((self.size.value + 2 * self.pad - reach) // self.step + 1)
        self.border = k.pick("border", ["filled"] * 4 + ["reflected", "repeated", "wrapped"])
        numbers = self.width, self.step, self.dilation, self.pad
        if k.chance(0.15, "a window that the launch gives"):
            self.width, self.step, self.dilation, self.pad = (k.size(each) for each in numbers)

    def position(self, out, tap):
        """With the conditions under which it is inside."""
        k, last = self.k, f"({self.size} - 1)"
        at = k.let(f"{out} * {self.step} + {tap} * {self.dilation} - {self.pad}", "at")
        if self.border == "filled":
            return at, [f"{at} >= 0", f"{at} < {self.size}"]
        moved = {
            "reflected": f"{last} - T::abs({last} - T::abs({at}))",
            "repeated": f"T::minimum(T::maximum({at}, 0), {last})",
            "wrapped": f"({at} + {self.size}) % {self.size}",
        }
        return k.let(moved[self.border], "at"), []


def windows(k):
    kind = k.pick("window", ["convolution"] * 3 + ["depthwise", "sum", "max", "min"])
    tall, wide = _Window(k, k.chance(0.5, "a window of one axis")), _Window(k, False)
    batches, channels, filters = k.size(1, 2), k.size(1, 2, 3), k.size(1, 2, 5)
    filters = filters if kind == "convolution" else channels
    plane, row, strip = k.programs(batches.value * filters.value, tall.count.value, cdiv(wide.count, 8))
    k.line(f"if {plane} >= {batches} * {filters} || {row} >= {tall.count} {{ return; }}")
    batch, own, column = (
        f"{plane} / {filters}",
        f"{plane} % {filters}",
        k.let(f"{strip} * 8 + T::arange(0, 8)", "o"),
    )
    neutral, combine = _REDUCTIONS.get(kind, _REDUCTIONS["sum"])
    x, live = k.input(batches, channels, tall.size, wide.size), f"{column} < {wide.count}"
    total = k.let(k.zeros(8, value=neutral), "acc", mutable=True)
    with (
        k.block(f"for channel in 0..{channels}") if kind == "convolution" else nullcontext(),
        k.block(f"for down in 0..{tall.width}"),
        k.block(f"for across in 0..{wide.width}"),
    ):
        channel = "channel" if kind == "convolution" else own
        (y, in_height), (at, in_width) = tall.position(row, "down"), wide.position(column, "across")
        inside = [live, *in_height, *in_width]
        value = k.load(x.at(batch, channel, y, at), *inside, fill=neutral if kind in ("max", "min") else None)
        if kind in ("convolution", "depthwise"):
            axes = [(filters, own), (channels, channel)][kind == "depthwise" :]
            axes += [(tall.width, "down"), (wide.width, "across")]
            weight = k.load(k.input(*(size for size, _ in axes)).at(*(index for _, index in axes)))
            value = k.mix(value, weight) if k.chance(0.2) else f"{value} * {weight} * 0.5"
        elif kind == "sum":
            value = k.mix(value, plain=0.5)
        k.line(f"{total} = {combine.format(total, value)};")
    # A dilated window may hold nothing but padding.
    values = [k.let(f"T::clamp({total}, -9.0, 9.0)")] if kind in ("max", "min") else [total]
    values += [k.load(k.input(filters).at(own))] * k.chance(0.3)
    y = k.output(batches, filters, tall.count, wide.count)
    k.store(y.at(batch, own, row, column), k.mix(*values, plain=0.6), live)
