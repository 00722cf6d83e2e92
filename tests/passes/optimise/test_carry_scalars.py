"""A loop carries one number for a tile whose lanes are equal."""

import numpy as np
import pytest

from tests.passes.harness import OWN_TILES, fired, ir_of, kernel, source

LOOP = """let lane = T::arange(0, 8);
let (mut top, mut total) = (T::full::<f32>(&[8], -3.0), T::zeros::<f32>(&[8]));
for t in 0..n {
    let row = T::load(x + t * 8 + lane);
    let higher = T::maximum(top, SCORE * T::full::<f32>(&[8], 0.5));
    total = total * T::exp(top - higher) + row;
    top = higher;
}
T::store(y + lane, total + top);"""
SUM = "T::sum(row, Some(0), true)"


def compiled(score):
    text = source("x: *f32, y: *f32, n: i32", LOOP.replace("SCORE", score))
    return kernel(text, disabled=OWN_TILES)


def expected(x, score):
    top, total = np.full(8, -3.0), np.zeros(8)
    for t, row in enumerate(x.astype(float)):
        higher = np.maximum(top, score(t, row) / 2)
        top, total = higher, total * np.exp(top - higher) + row
    return total + top


@pytest.mark.parametrize(
    ("text", "score", "is_even"),
    [
        (SUM, lambda t, row: row.sum(), True),
        ("T::load(x + t + T::arange(0, 1))", lambda t, row: t / 8, True),
        ("row", lambda t, row: row, False),
        (f"T::where_(lane < t, {SUM}, 0.0)", lambda t, row: np.where(np.arange(8) < t, row.sum(), 0), False),
        (f"({SUM} + total * 0.0 + row)", lambda t, row: row.sum() + row, False),
    ],
)
def test_only_equal_lanes_become_a_scalar(text, score, is_even, launch):
    x, y, launched = (
        np.arange(40, dtype=np.float32).reshape(5, 8) / 8,
        np.zeros(8, np.float32),
        compiled(text),
    )
    launch(launched, 1, x, y, 5)
    np.testing.assert_allclose(y, expected(x, score), rtol=1e-5)
    assert ("carry_scalars" in fired(launched)) == is_even == (": f32 = exp" in ir_of(launched))


def test_a_loop_that_does_not_run_leaves_its_first_value(launch):
    y = np.zeros(8, np.float32)
    launch(compiled(SUM), 1, y.copy(), y, 0)
    assert y.tolist() == [-3] * 8


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f64", "f8e4m3"])
def test_a_nest_with_branches_in_any_float_type(dtype, launch):
    body = f"""let mut state = T::zeros::<{dtype}>(&[3, 8]);
    for t in 0..n {{ for _ in 0..2 {{
        let wide = state.cast::<f32>();
        state = T::where_(wide.cast::<i32>() % 2 == 0, wide + T::load(x + t), wide * 2.0).cast::<{dtype}>();
        if t == 0 {{ T::store(y + 24 + T::arange(0, 8), T::sum(wide, Some(0))); }}
    }} }}
    T::store(y + T::arange(0, 3)[(.., None)] * 8 + T::arange(0, 8), state.cast::<f32>());"""
    launched = kernel(source("x: *f32, y: *f32, n: i32", body), disabled=OWN_TILES)
    launch(launched, 1, np.float32([1, 3]), y := np.zeros(32, np.float32), 2)
    assert y.tolist() == [10] * 24 + [3] * 8  # 0 + 1, 1 * 2, 2 + 3, 5 * 2.
    assert "carry_scalars" in fired(launched)
