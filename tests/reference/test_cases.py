"""Faults that users of other GPU compilers have reported. Each file's header gives the expected values."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc


@pytest.fixture
def case(shared):
    return lambda name, **options: getattr(teenyc.load(shared / "cases" / f"{name}.rs", **options), name)


def unset(size, dtype=np.float32):
    return np.full(size, -1, dtype)


@pytest.mark.parametrize("descriptors", ["auto", "strict", "pointers"])
@pytest.mark.parametrize(
    ("pitch", "start", "expected", "rule"),
    [
        (8, 0, [10, 50, 90, 130], None),
        (5, 0, [10, 35, 60, 85], "row pitch"),
        (8, 1, [15, 55, 95, 135], "base"),
    ],
)
def test_desc_odd_pitch(launch, case, descriptors, pitch, start, expected, rule):
    kernel, x, y = case("desc_odd_pitch", descriptors=descriptors), np.arange(40, dtype=np.float32), unset(4)
    if descriptors == "strict" and rule:
        with pytest.raises(teenyc.LaunchError, match=f"`x_ptr`.*{rule}"):
            launch(kernel, 1, x[start:], y, 4, 5, pitch)
        expected = unset(4)
    else:
        launch(kernel, 1, x[start:], y, 4, 5, pitch)
    assert_array_equal(y, expected)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("columns", [4, 5])
def test_desc_store_edge(launch, case, columns, optimize):
    y = unset(16)
    launch(case("desc_store_edge", optimize=optimize), 1, y, 2, columns, 8)
    assert_array_equal(y, ([3] * columns + [-1] * (8 - columns)) * 2)


def test_grid_axis_limit(launch, case):
    kernel, count = case("grid_axis_limit"), np.zeros(1, np.int32)
    launch(kernel, (1, 65535, 1), count)
    assert count[0] == 65535
    count[0] = 0
    for grid, axis in (((1, 65536, 1), "Y"), ((1, 1, 65536), "Z")):
        with pytest.raises(teenyc.LaunchError, match=f"axis {axis}.*65536.*65535"):
            launch(kernel, grid, count)
    launch(kernel, (65536, 1, 1), count)
    assert count[0] == 65536


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_half_sum(launch, case, dtype):
    x, y = np.array([49152, -24576, -24576] * 256 + [3], dtype), unset(1, dtype)
    launch(case("half_sum"), 1, x, y, 769, BLOCK=1024)
    assert y[0] == 3


def test_masked_no_other(launch, case):
    y = unset(1)
    launch(case("masked_no_other"), 1, np.array([2, 3, 4] + [np.nan] * 5, np.float32), y, 3, BLOCK=8)
    assert y[0] == 9


def test_nan_max(launch, case):
    nan, y = np.nan, unset(9)
    launch(case("nan_max"), 1, np.float32([nan, 5, nan, -2]), np.float32([1, nan, nan, -7]), y)
    assert_array_equal(y, [nan, nan, nan, -2] * 2 + [nan])


@pytest.mark.parametrize("flatten_loops", ["always", "never"])
@pytest.mark.parametrize(
    ("bounds", "expected"), [((3, 2, 5), 3327), ((3, 2, 2), 3300), ((3, 7, -4), 3300), ((0, 2, 5), 0)]
)
def test_nested_empty_inner(launch, case, flatten_loops, bounds, expected):
    y = unset(1, np.int32)
    launch(case("nested_empty_inner", flatten_loops=flatten_loops), 1, y, *bounds)
    assert y[0] == expected


def test_offset_overflow(launch, case):
    x, y = np.zeros(2**31 + 1, np.int8), unset(3, np.int8)
    with pytest.raises(teenyc.LaunchError, match=r"`x_ptr` spans more than 2147483647 elements.*overflow"):
        launch(case("offset_overflow"), 3, x, y, 2**30)
    assert_array_equal(y, unset(3))


def test_signed_tile_div(launch, case):
    y = unset(512)
    launch(case("signed_tile_div"), 1, np.arange(64, dtype=np.float32), y)
    assert_array_equal(y, np.trunc((np.arange(512) - 256) / 8) + 32)


def test_marked_pointers(launch, case):
    x, total, before = np.arange(1, 9, dtype=np.float32), np.full(8, 10, np.float32), unset(8)
    launch(case("marked_pointers"), 2, x, total, before, 6, BLOCK=4)
    assert_array_equal([total, before], [[11, 12, 13, 14, 15, 16, 10, 10], [10] * 6 + [-1] * 2])


def test_tiled_axpy(launch, case):
    x, out = np.arange(1, 7, dtype=np.float32), unset(8)
    launch(case("tiled_axpy"), 2, x, 10 * x, out, 2.0, 6, BLOCK_SIZE=4)
    assert_array_equal(out, [12, 24, 36, 48, 60, 72, -1, -1])
