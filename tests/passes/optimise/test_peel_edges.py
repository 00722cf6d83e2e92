"""Rows that start and end anywhere. The executor faults on a false hint, or on a lane outside its argument."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.backend.triton.harness import phases
from tests.buffers import Guarded
from tests.passes.harness import OWN_TILES, fired, integers, kernel, source

pytestmark = pytest.mark.gpu_plans

PARAMETERS = "x: *f16, y: *f16, z: *f32, n: i32"
OPTIONS = {"disabled": OWN_TILES | {"merge_programs", "resize_strips", "split_loops", "defer_sums"}}
ROW = "let row = T::program_id(Axis::X);"


def in_blocks(size):
    """Each block's result depends on which elements it has, and on the fill of those that it lacks."""
    return f"""{ROW} let mut score = 0.0f32;
    for at in (0..n).step_by({size}) {{
        let i = at + T::arange(0, {size});
        let values = T::load(x + row * n + i, Some(i < n), Some(1.0)).cast::<f32>();
        let least = T::min(values - (i % 3) as f32);
        score = score / 2.0 + T::sum(values) + T::max(values);
        T::store(y + row * n + i, (values - least).cast::<f16>(), Some(i < n));
    }}
    T::store(z + row, score);"""


def by_hand(x, size):
    rows, n = x.shape
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, -n % size)), constant_values=1)
    blocks, places = padded.reshape(rows, -1, size), np.arange(padded.shape[1]).reshape(-1, size)
    terms = blocks.sum(2) + blocks.max(2)
    y = (blocks - (blocks - places % 3).min(2, keepdims=True)).reshape(rows, -1)[:, :n]
    return y, terms @ 0.5 ** np.arange(terms.shape[1])[::-1]


@pytest.mark.parametrize(
    ("size", "lengths"), [(32, [1, 3, 7, 9, 23, 25, 31, 33, 39, 63, 101]), (1024, [2049])]
)
@pytest.mark.parametrize("in_place", [False, True])
def test_each_block_keeps_its_elements_at_every_skew(launch, size, lengths, in_place):
    peeled = kernel(source(PARAMETERS, in_blocks(size)), **OPTIONS)
    for n in lengths:
        memory = Guarded()
        x, z = memory.output(9, n, dtype=np.float16), memory.output(9)
        x[:], y = integers(9, n), x if in_place else memory.output(9, n, dtype=np.float16)
        expected = by_hand(x, size)
        launch(peeled, 9, x, y, z, n)
        assert_array_equal(y, expected[0])
        assert_allclose(z, expected[1], rtol=1e-6)
        assert "peel_edges" in fired(peeled)
        memory.check()


def test_elements_of_two_widths_and_a_gain_that_lies_otherwise(launch):
    body = f"""{ROW} let i = T::arange(0, 64); let (at, live) = (row * n + i, Some(i < n));
    T::store(z + at, (T::load(y + i, live) * T::load(x + at, live)).cast::<f32>(), live);"""
    scaling, memory = kernel(source(PARAMETERS, body), **OPTIONS), Guarded()
    x, gain, z = integers(9, 53, dtype=np.float16), integers(53, dtype=np.float16), memory.output(9, 53)
    launch(scaling, 9, x, gain, z, 53)
    assert_array_equal(z, x * gain)
    assert "peel_edges" in fired(scaling)
    memory.check()


@pytest.mark.parametrize(
    ("stored", "n", "skew", "expected"),
    [
        ("y + at, values, live", 40, 0, lambda x: x),  # It moves vectors as it is.
        ("y + at, values, live", 41, 1, lambda x: x),
        ("y + at + 1, values, Some(i < n - 1)", 41, 0, lambda x: np.pad(x[:, :-1], ((0, 0), (1, 0)))),
        ("y + at, values, Some((i < n) & (i % 2 == 0))", 41, 0, lambda x: x * (np.arange(41) % 2 == 0)),
        ("y + at, T::cumsum(values, 0), live", 41, 0, lambda x: x.cumsum(1)),
        ("y + row * n + (n - 1 - i), values, live", 41, 0, lambda x: x[:, ::-1]),
        ("y + at, values * (64 / (64 - i)) as f16, live", 41, 0, lambda x: x * (64 // (64 - np.arange(41)))),
    ],
)
def test_near_misses_are_left_alone(stored, n, skew, expected):
    body = f"""{ROW} let i = T::arange(0, 64); let (at, live) = (row * n + i, Some(i < n));
    let values = T::load(x + at, live); T::store({stored});"""
    copy = kernel(source(PARAMETERS, body), **OPTIONS)
    x, y = integers(9, n, dtype=np.float16), Guarded().output(9, n, dtype=np.float16, skew=skew)
    y[:] = 0
    copy[9](x, y, integers(1), n)
    assert_array_equal(y, expected(x))
    assert "peel_edges" not in fired(copy)


def test_triton_moves_the_body_as_vectors_and_unpeeled_indices_stay_narrow():
    text = source(PARAMETERS, in_blocks(2048))
    ptx = phases(text, n=5001)["ptx"]
    assert (ptx.count("ld.global.v4"), ptx.count("ld.global.b16"), ptx.count("st.global.v4")) == (2, 1, 2)
    ptx = phases(text, without=["peel_edges"], n=5001)["ptx"]
    assert (ptx.count("ld.global.b16"), ptx.count("setp.lt.s64")) == (16, 0)
