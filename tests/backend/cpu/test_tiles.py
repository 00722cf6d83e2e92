"""Tiles on both sides of the size that registers hold."""

import itertools

import numpy as np
import pytest

from teenyc import KernelFault
from tests.backend.cpu.kernels import native


def whole(name, *shape):
    return f"{name} + T::reshape(T::arange(0, {np.prod(shape)}), &{list(shape)})"


@pytest.mark.parametrize("name, dtype", [("f32", np.float32), ("i8", np.int8), ("f64", np.float64)])
def test_every_order_of_axes(name, dtype):
    shape, orders = (4, 32, 8), list(itertools.permutations(range(3)))
    stores = (
        f"T::store(y + {1024 * n} + T::arange(0, 1024), T::ravel(T::permute(v, &{list(order)})));"
        for n, order in enumerate(orders)
    )
    permute = native(f"x: *{name}, y: *{name}", f"let v = T::load({whole('x', *shape)}); {''.join(stores)}")
    x, y = np.random.default_rng(0).integers(-99, 99, shape).astype(dtype), np.zeros((6, 1024), dtype)
    permute[(1,)](x, y)
    np.testing.assert_array_equal(y, [x.transpose(order).ravel() for order in orders])


@pytest.mark.parametrize("shape", [(2, 2, 2), (8, 4, 2), (2, 8, 64), (64, 1, 4)])
@pytest.mark.parametrize("axis", range(3))
def test_sums_scans_and_searches_along_each_axis(shape, axis):
    kept = tuple(1 if n == axis else size for n, size in enumerate(shape))
    along = native(
        "x: *i32, sums: *i32, places: *i32, running: *i32",
        f"""let v = T::load({whole("x", *shape)});
        T::store({whole("sums", *kept)}, T::sum(v, Some({axis}), true));
        T::store({whole("places", *kept)}, T::argmax(v, {axis}, true, true));
        T::store({whole("running", *shape)}, T::cumsum(v, {axis}, true));""",
    )
    x = np.random.default_rng(axis).integers(-9, 9, shape, np.int32)
    sums, places, running = np.zeros(kept, np.int32), np.zeros(kept, np.int32), np.zeros_like(x)
    along[(1,)](x, sums, places, running)
    np.testing.assert_array_equal(sums, x.sum(axis, keepdims=True))
    np.testing.assert_array_equal(places, x.argmax(axis, keepdims=True))
    np.testing.assert_array_equal(running, np.flip(np.flip(x, axis).cumsum(axis), axis))


@pytest.mark.parametrize("size", [8, 128])
def test_a_loop_may_exchange_the_tiles_that_it_carries(size):
    fibonacci = native(
        "x: *i32, turns: i32",
        f"""let i = T::arange(0, {size});
        let (mut a, mut b) = (T::load(x + i), T::load(x + {size} + i));
        for turn in 0..turns {{ (a, b) = (b, if turn % 2 == 0 {{ T::flip(a) + b }} else {{ a }}); }}
        T::store(x + i, a);
        T::store(x + {size} + i, b);""",
    )
    for turns in range(5):
        a, b = (x := np.arange(2 * size, dtype=np.int32).reshape(2, size)).copy()
        for turn in range(turns):
            a, b = b, a if turn % 2 else a[::-1] + b
        fibonacci[(1,)](x, turns)
        np.testing.assert_array_equal(x, [a, b])


def test_a_loop_that_is_longer_than_the_stretch_between_polls():
    total = native(
        "y: *i64, start: i32, end: i32",
        "let mut sum = 0i64; for i in start..end { sum = sum + (i ^ 1) as i64; } T::store(y, sum);",
    )
    for start, end in [(2**31 - 3_000_002, 2**31 - 2), (-(2**31), 10 - 2**31), (5, -5)]:
        total[(1,)](y := np.ones(1, np.int64), start, end)
        assert y[0] == sum(range(start, end))  # Each pair of neighbours changes places.


@pytest.mark.parametrize(
    "statement, message",
    [
        ("T::store(x + i, 7 / (v - 40));", "division of 7 by zero"),
        (
            "T::store(x + i, (v + i32::MAX) % (v - 2 + 64 * v.gt(1).cast::<i32>()));",
            "division of -2147483648 by -1",
        ),
        ("T::store(x + i, T::gather(v, v + 9, 0));", "gather index 64 is outside"),
        ("T::store(x + T::max_contiguous(v ^ (v / 63), &[4]), v);", "62 is not contiguous"),
        ("T::store(x + T::multiple_of(v % 36 + v / 36 * 4, &[8]), v);", "4 is not a multiple of 8"),
        ('T::device_assert(v.lt(63), "small");', "assertion failed: small"),
    ],
)
def test_a_fault_in_any_chunk_of_a_tile_names_its_value(statement, message):
    faulty = native("x: *i32", f"let i = T::arange(0, 64); let v = T::load(x + i); {statement}")
    with pytest.raises(KernelFault, match=message):
        faulty[(1,)](np.arange(64, dtype=np.int32))
