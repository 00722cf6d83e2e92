"""Pointer loads that become descriptors. The executor faults on a broken rule of TMA, or on a stray lane."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from teenyc.ir.options import Options
from tests.passes.harness import OWN_TILES, count_ops, fired, integers, kernel, plan_for, source

pytestmark = pytest.mark.gpu_plans

PARAMETERS = "x: *f16, w: *f16, y: *f32, given: *i32, k: i32, pitch: i32"
LEFT = "T::load(lefts, Some((rows < end) & (at + lane < k)))"
RIGHT = "T::load(w + lane * pitch + at + down, Some(at + down < k))"
X, W = integers(40, 48, dtype=np.float16), integers(16, 48, dtype=np.float16)


def product(left=LEFT, right=RIGHT, step="16", size=16):
    """Rows `given[0]..given[1]` of `x`, by pointers that step, times the transpose of `w`, by indices."""
    body = f"""let (start, end) = (T::load(given), T::load(given + 1));
    let lane = T::arange(0, {size}); let down = T::expand_dims(lane, 1); let rows = start + down;
    let (mut lefts, mut total) = (x + (rows * pitch + lane), T::zeros::<f32>(&[{size}, {size}]));
    for at in (0..k).step_by({size}) {{
        total = T::dot({left}, {right}, Some(total), InputPrecision::IEEE);
        lefts = lefts + {step};
    }}
    T::store(y + down * {size} + lane, total);"""
    return source(PARAMETERS, body)


def run(launch, multiplying, start, end, k, x=X, w=W):
    launch(
        multiplying,
        1,
        x,
        w,
        y := np.zeros((16, 16), np.float32),
        np.array([start, end], np.int32),
        k,
        x.shape[1],
    )
    return y


def padded(rows):
    return np.pad(rows.astype(np.float64), ((0, 16 - len(rows)), (0, 0)))


def test_the_mask_becomes_the_shape(launch):
    described = kernel(product(), disabled=OWN_TILES)
    for start, end, k in [
        (0, 40, 48),
        (3, 12, 41),
        (33, 40, 7),
        (9, 9, 48),
        (900, 2, 48),
        (5, 30, 0),
        (5, 30, -4),
    ]:
        expected = padded(X[start:end][:16, : max(k, 0)]) @ W[:, : max(k, 0)].T
        assert_array_equal(run(launch, described, start, end, k), expected)
        assert k <= 0 or {"describe_loads", "choose_tma"} <= fired(described)


@pytest.mark.parametrize(
    ("before", "right", "after"),
    [
        (
            "let mut ws = T::make_block_ptr(w, &[k, 11], &[1, pitch], &[0, 0], &[16, 16], &[0, 1]);",
            "T::load(ws, None, None, &[0, 1])",
            "16; ws = T::advance(ws, &[16, 0])",
        ),
        (
            "let (wide, deep) = (lane as i64, down as i64);",
            "T::load(w + wide * pitch as i64 + (at as i64 + deep), Some((at + down < k) & (wide < 11)))",
            "16",
        ),
    ],
)
def test_block_pointers_and_wide_indices_are_read_too(launch, before, right, after):
    text = product(right=right, step=after).replace("for at in", f"{before} for at in")
    described = kernel(text, disabled=OWN_TILES)
    assert_array_equal(run(launch, described, 3, 12, 41), padded(X[3:12, :41]) @ padded(W[:11, :41]).T)
    assert "describe_loads" in fired(described)


def test_rows_whose_index_wraps_pass_their_mask_as_they_would_have(launch):
    # From the third on they are negative, and times an even pitch they come to rows 0 to 13.
    described = kernel(product(), disabled=OWN_TILES)
    expected = np.pad(X[:14].astype(np.float64), ((2, 0), (0, 0))) @ W.T
    assert_array_equal(run(launch, described, 2**31 - 2, 0, 48), expected)
    assert "describe_loads" in fired(described)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (
            product("T::load(lefts, Some(rows < end), Some(1.0))"),
            np.pad(X[:9, :32], ((0, 7), (0, 0)), constant_values=1),
        ),
        (
            product("T::load(lefts, Some((rows < end) & (rows >= 2)))"),
            padded(X[:9, :32] * (np.arange(9) > 1)[:, None]),
        ),
        (product("T::load(lefts, Some(lane < end))"), X[:16, :32] * (np.arange(32) % 16 < 9)),
        (product("T::load(lefts, Some(rows < end - at))"), padded(X[:9, :32] * (np.arange(32) < 16))),
        (
            product("T::load(lefts, Some(rows + lane < end))"),
            X[:16, :32] * (np.arange(16)[:, None] + np.arange(32) % 16 < 9),
        ),
        (product(step="8"), padded(np.hstack([X[:9, :16], X[:9, 8:24]]))),
        (product("T::load(x + rows * pitch + at + lane + 1)"), X[:16, 1:33]),
    ],
    ids=["fill", "lower limit", "limit on the block", "moving limit", "diagonal", "half steps", "misaligned"],
)
def test_near_misses_keep_their_pointers(text, left):
    kept = kernel(text, disabled=OWN_TILES)
    y = run(lambda function, grid, *arguments: function[grid](*arguments), kept, 0, 9, 32)
    assert_array_equal(y, left.astype(np.float64) @ W[:, :32].T)
    assert "describe_loads" not in fired(kept)


@pytest.mark.parametrize(("size", "k", "loads"), [(128, 8192, 2), (128, 1024, 0), (64, 2**16, 0)])
def test_only_a_long_loop_of_large_tiles_repays_its_descriptors(size, k, loads):
    plan = plan_for(product(step=size, size=size), (1,), Options(disabled=OWN_TILES), k=k, pitch=k)
    assert count_ops(plan, "descriptor_load") == loads


def test_a_nest_with_descriptors_for_each_tile_is_not_flattened():
    text = product(step=128, size=128).replace(
        "let (start", "for tile in 0..k { let given = given + tile; let (start"
    )
    text = text.replace("total);\n}", "total); }\n}").replace("start + down", "tile * 128 + down")
    plan = plan_for(text, (1,), Options(disabled=OWN_TILES), k=8192, pitch=8192)
    assert (count_ops(plan, "descriptor_load"), count_ops(plan, "for")) == (2, 2)


def test_programs_with_descriptors_of_their_own_are_not_made_persistent():
    text = product(step=128, size=128).replace("start + down", "T::program_id(Axis::X) * 128 + down")
    plan = plan_for(text, (1000,), Options(disabled=OWN_TILES), k=8192, pitch=8192)
    assert (count_ops(plan, "descriptor_load"), "persist" in plan.variant.plan.passes) == (2, False)
