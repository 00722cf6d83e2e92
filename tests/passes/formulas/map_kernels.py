"""Kernels with no product, each with a check of one launch against NumPy. The values are whole, so sums are exact."""

import functools

import numpy as np
from numpy.testing import assert_array_equal

from tests.buffers import Guarded, cdiv
from tests.passes.harness import kernel, source

_SIZES = "planes: i32, rows: i32, n: i32, pitch: i32"
"""Of `x[planes, rows, n]`, whose rows start `pitch` apart."""


def text_of(body, element="f32"):
    return source(
        f"x: *{element}, y: *{element}, z: *{element}, {_SIZES}", body.replace("<D>", f"<{element}>")
    )


def each_strip(body, length="n"):
    return f"""for start in (0..{length}).step_by(32) {{
        let i = start + T::arange(0, 32);
        let live = Some(i < {length});
        {body}
    }}"""


_ROW = "let (row, plane) = (T::program_id(Axis::X), T::program_id(Axis::Y));"
_AT = "(plane * rows + row) * pitch + i"
_IN_COLUMN = "(T::program_id(Axis::Y) * rows + i) * pitch + T::program_id(Axis::X)"


class Launch:
    """One kernel at a time, on arrays with canaries around them. `said` is what its schedule was."""

    def __init__(self, launch, shape, skews=(0, 0), padding=0, dtype=np.float32, **options):
        self.launch, self.shape, self.options, self.dtype = launch, shape, options, np.dtype(dtype)
        self.memory = Guarded()
        self.x, self.y = (self.whole(*shape, skew=skew, padding=padding) for skew in skews)
        self.sizes, self.skews = (*shape, shape[-1] + padding), skews

    def whole(self, *shape, **layout):
        array = self.memory.output(*shape, dtype=self.dtype, **layout)
        array[...] = self.memory.rng.integers(-2, 3, shape)
        return array

    def run(self, body, grid, z, y=None):
        text = text_of(body, f"{self.dtype.kind}{8 * self.dtype.itemsize}")
        launched = _kernel(text, **{"eager": False} | self.options)
        self.launch(launched, grid, self.x, self.y if y is None else y, z, *self.sizes)
        self.memory.check()
        self.variant = launched._variants()[-1]
        self.said = "\n".join(launched._code.standing(self.variant).remarks)


class Fresh(Launch):
    """With a kernel of its own, whose only variant is the one for this launch."""

    def run(self, *arguments, **keywords):
        _kernel.cache_clear()
        super().run(*arguments, **keywords)


_kernel = functools.cache(kernel)
SHIFT_ROWS = _ROW + each_strip(f"T::store(y + ({_AT}), T::load(x + ({_AT}), live) + T::load(z + row), live);")


def shift_rows(case):
    z = case.whole(case.shape[1])
    case.run(SHIFT_ROWS, case.shape[1::-1], z)
    assert_array_equal(case.y, case.x + z[:, None])


def update_in_place(case):
    z, before = case.whole(case.shape[2]), case.y.copy()
    value = f"T::load(y + ({_AT}), live) + T::load(x + ({_AT}), live) * T::load(z + i, live)"
    case.run(_ROW + each_strip(f"T::store(y + ({_AT}), {value}, live);"), case.shape[1::-1], z)
    assert_array_equal(case.y, before + case.x * z)


def transpose(case):
    planes, rows, n = case.shape
    y = case.whole(planes, n, rows, skew=case.skews[1])
    body = each_strip(f"T::store(y + ((plane * n + i) * rows + row), T::load(x + ({_AT}), live), live);")
    case.run(_ROW + body, (rows, planes), case.whole(1), y)
    assert_array_equal(y, case.x.swapaxes(1, 2))


def convolve(case, filters=19):
    """Along the rows, which are the channels, with 3 taps and a border of zeros."""
    planes, rows, n = case.shape
    z, y = case.whole(filters, rows, 3), case.whole(planes, filters, n)
    body = """let (filter, plane) = (T::program_id(Axis::X), T::program_id(Axis::Y));
    let i = T::program_id(Axis::Z) * 8 + T::arange(0, 8);
    let mut total = T::zeros::<D>(&[8]);
    for tap in 0..rows * 3 {
        let at = i + tap % 3 - 1;
        let inside = Some((i < n) & (at >= 0) & (at < n));
        total += T::load(x + ((plane * rows + tap / 3) * pitch + at), inside) * T::load(z + (filter * rows * 3 + tap));
    }
    T::store(y + ((plane * T::num_programs(Axis::X) + filter) * n + i), total, Some(i < n));"""
    case.run(body, (filters, planes, cdiv(n, 8)), z, y)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(case.x, ((0, 0), (0, 0), (1, 1))), 3, 2)
    assert_array_equal(y, np.einsum("prit,frt->pfi", windows.astype(np.float64), z))


def pool_within_bounds(case):
    """Adds each row to its neighbours, in a loop that is shorter at the edges."""
    body = _ROW + each_strip(f"""let mut total = T::zeros::<D>(&[32]);
        for near in (row - 1).max(0)..(row + 2).min(rows) {{
            total += T::load(x + ((plane * rows + near) * pitch + i), live);
        }}
        T::store(y + ({_AT}), total, live);""")
    case.run(body, case.shape[1::-1], case.whole(1))
    padded = np.pad(case.x, ((0, 0), (1, 1), (0, 0)))
    assert_array_equal(case.y, padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:])


SUM_ROWS = f"""{_ROW} let mut total = T::zeros::<D>(&[32]);
    {each_strip(f"total += T::load(x + ({_AT}), live);")}
    T::store(z + (plane * rows + row), T::sum(total));"""


def sum_rows(case):
    z = case.whole(*case.shape[:2])
    case.run(SUM_ROWS, case.shape[1::-1], z)
    assert_array_equal(z, case.x.sum(2, np.float64))


def sum_rows_and_their_tails(case):
    z, load = case.whole(*case.shape[:2]), f"T::load(x + ({_AT})"
    body = f"""{_ROW} let mut total = T::zeros::<D>(&[32]);
    for step in 0..n / 32 {{ let i = step * 32 + T::arange(0, 32); total += {load}); }}
    let i = n / 32 * 32 + T::arange(0, 32);
    T::store(z + (plane * rows + row), T::sum(total + {load}, Some(i < n))));"""
    case.run(body, case.shape[1::-1], z)
    assert_array_equal(z, case.x.sum(2, np.float64))


def top_of_columns(case):
    """Of values below zero, so that a lane past the box would show."""
    planes, _, n = case.shape
    z = case.whole(planes, n)
    case.x -= case.memory.rng.integers(3, 900, case.shape).astype(case.dtype)
    load = f"T::load(x + ({_IN_COLUMN}), live, Some((-999.0).cast::<D>()))"
    body = f"""let mut top = T::full::<D>(&[32], (-999.0).cast::<D>());
    {each_strip(f"top = T::maximum(top, {load});", "rows")}
    T::store(z + (T::program_id(Axis::Y) * n + T::program_id(Axis::X)), T::max(top));"""
    case.run(body, (n, planes), z)
    assert_array_equal(z, case.x.max(1))


COPY_AND_ADD = f"""{_ROW} let mut total = T::zeros::<D>(&[32]);
    {each_strip(f"let v = T::load(x + ({_AT}), live); total += v; T::store(y + ({_AT}), v, live);")}
    T::atomic_add(z + row, T::sum(total));"""


def copy_and_add_planes(case):
    """As the gradient of a bias does."""
    z = case.whole(case.shape[1])
    expected = z + case.x.sum((0, 2), np.float64)
    case.run(COPY_AND_ADD, case.shape[1::-1], z)
    assert_array_equal(case.y, case.x)
    assert_array_equal(z, expected)


def _centring(at, length, result):
    """Two sums, of which the second waits on the first, and a map that waits on both."""
    load = f"T::load(x + ({at}), live)"
    return f"""let (mut first, mut second) = (T::zeros::<D>(&[32]), T::zeros::<D>(&[32]));
    {each_strip(f"first += {load};", length)}
    let total = T::sum(first);
    {each_strip(f"second += T::where_(i < {length}, T::minimum({load}, total), T::zeros::<D>(&[32]));", length)}
    let clipped = T::sum(second);
    T::store(z + ({result}), T::sum(first) + T::zeros::<D>(&[1]));
    {each_strip(f"T::store(y + ({at}), {load} + total - clipped, live);", length)}"""


def _check_centred(case, z, axis):
    x = case.x.astype(np.float64)
    total = x.sum(axis, keepdims=True)
    assert_array_equal(z, total.squeeze(axis))
    assert_array_equal(case.y, x + total - np.minimum(x, total).sum(axis, keepdims=True))


CENTRE_ROWS = _ROW + _centring(_AT, "n", "plane * rows + row + T::arange(0, 1)")


def centre_rows(case):
    z = case.whole(*case.shape[:2])
    case.x[..., 0] -= case.x.sum(2) + 1  # So that the second sum stays small enough to be exact.
    case.run(CENTRE_ROWS, case.shape[1::-1], z)
    _check_centred(case, z, 2)


def centre_columns(case):
    planes, _, n = case.shape
    z = case.whole(planes, n)
    case.x[:, 0] -= case.x.sum(1) + 1
    result = "T::program_id(Axis::Y) * n + T::program_id(Axis::X) + T::arange(0, 1)"
    case.run(_centring(_IN_COLUMN, "rows", result), (n, planes), z)
    _check_centred(case, z, 1)


def scale_by_plane(case):
    """As a group norm does: one sum over a dense plane, and a factor for each of its rows."""
    z = case.whole(case.shape[1])
    load = "T::load(x + (T::program_id(Axis::X) * rows * n + i), live)"
    store = f"T::store(y + (T::program_id(Axis::X) * rows * n + i), {load} * T::load(z + i / n, live) + total, live);"
    body = f"""let mut lanes = T::zeros::<D>(&[32]);
    {each_strip(f"lanes += {load};", "rows * n")}
    let total = T::sum(lanes);
    {each_strip(store, "rows * n")}"""
    case.run(body, case.shape[0], z)
    assert_array_equal(case.y, case.x * z[:, None] + case.x.sum((1, 2), keepdims=True))
