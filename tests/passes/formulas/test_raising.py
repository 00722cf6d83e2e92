"""What kernels are raised to, and the near misses that must keep their tiles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.passes.formulas.pointwise import scheduling_pointwise
from tests.passes.harness import fired, integers, kernel, plan_for, remarks, source

LANES = "let p = T::program_id(Axis::X); let lane = T::arange(0, 8);"
COPY = "T::store(y + at, T::load(x + at, Some(at < n)), Some(at < n));"
VECTORS = "x: *f32, y: *f32, n: i32"
MATRICES = "x: *f32, y: *f32, m: i32, n: i32"


@pytest.fixture(autouse=True)
def every_formula_is_scheduled():
    with scheduling_pointwise():
        yield


def formulas(parameters, body, grid, **scalars):
    """As one line, or else why there are none."""
    said = plan_for(source(parameters, LANES + body), grid, **scalars).remarks
    (text,) = [each.message for each in said if each.message.startswith("schedule_formulas: ")]
    return " ".join(text.removeprefix("schedule_formulas: ").removeprefix("it computes").split())


def run(parameters, body, grid, *arguments):
    """Says whether the launch was raised."""
    launched = kernel(source(parameters, LANES + body), eager=False)
    launched[grid](*arguments)
    return "schedule_formulas" in fired(launched)


@pytest.mark.parametrize(
    ("body", "programs"),
    [
        (f"let at = p * 8 + lane; {COPY}", 13),
        (f"let at = p * 8 + lane; if p * 8 >= n {{ return; }} {COPY}", 40),
        (f"let at = (p << 3) + lane; {COPY}", 13),
        (f"for t in 0..4 {{ let at = (p * 4 + t) * 8 + lane; {COPY} }}", 4),
        (f"for s in (0..n).step_by(8).rev() {{ let at = s + lane; {COPY} }}", 1),
        (f"for s in (p * 8..n).step_by(T::num_programs(Axis::X) * 8) {{ let at = s + lane; {COPY} }}", 3),
        (f"let mut s = p * 8; while s < n {{ let at = s + lane; {COPY} s += 24; }}", 3),
        (f"let at = p * 64 + T::expand_dims(lane, 1) * 8 + lane; {COPY}", 2),
        (f"let at = T::reshape(p * 64 + T::arange(0, 64), &[4, 16]); {COPY}", 2),
        (
            "let live = Some(lane < n - p * 8); T::store(y + p * 8 + lane, T::load(x + p * 8 + lane, live), live);",
            13,
        ),
        ("let at = p * 8 + lane; T::store(y + at, T::load(x + at.min(n - 1)), Some(at < n));", 13),
        ("let at = p * 8 + lane; T::store(y + at, T::load(x + at % n), Some(!(at >= n)));", 13),
    ],
)
def test_every_tiling_of_a_copy_is_one_formula(body, programs):
    assert formulas(VECTORS, body, (programs,), n=100) == "for i < n: y[i] = x[i]"
    x, y = integers(100), np.full(104, 9, np.float32)
    assert run(VECTORS, body, (programs,), x, y, 100)
    assert_array_equal(y, [*x, 9, 9, 9, 9])


TRANSPOSE = """
let (row, column) = (T::expand_dims(i * 8 + lane, 1), j * 8 + lane);
let live = Some((row < m) & (column < n));
T::store(y + column * m + row, T::load(x + row * n + column, live), live);"""
COUNTS = "let (down, across) = (T::cdiv(m, 8), T::cdiv(n, 8));"
BANDS = "let first = p / (3 * across) * 3; let low = (down - first).min(3); let within = p % (3 * across);"


@pytest.mark.parametrize(
    "order",
    [
        "let (i, j) = (p / across, p % across);",
        "let j = p / down; let i = p - j * down;",
        "let (i, j) = T::swizzle2d(p / across, p % across, down, across, 3);",
        BANDS + "let (i, j) = (first + within % low, within / low);",
        BANDS + "let (i, j) = (first + p % low, within / low);",
    ],
)
def test_every_order_of_tiles_is_one_formula(order):
    assert (
        formulas(MATRICES, COUNTS + order + TRANSPOSE, (15,), m=37, n=20)
        == "for i < n, j < m: y[i*m + j] = x[i + j*n]"
    )
    x, y = integers(37, 20), np.zeros((20, 37), np.float32)
    assert run(MATRICES, COUNTS + order + TRANSPOSE, (15,), x, y, 37, 20)
    assert_array_equal(y, x.T)


def test_a_partial_grid_does_its_part_only():
    x, y = integers(37, 20), np.zeros((20, 37), np.float32)
    assert not run(
        MATRICES, COUNTS + "let (i, j) = (p / across, p % across);" + TRANSPOSE, (4,), x, y, 37, 20
    )
    expected = np.zeros_like(x)
    expected[:8], expected[8:16, :8] = x[:8], x[8:16, :8]
    assert_array_equal(y, expected.T)


ROW_SUM = """let mut total = T::zeros::<f32>(&[8]);
for t in 0..T::cdiv(n, 8) { let at = t * 8 + lane; total += T::load(x + p * n + at, Some(at < n), Some(FILL)); }
T::store(y + p, T::sum(total));"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (ROW_SUM.replace("FILL", "0.0"), "for i < grid.x: y[i] = sum(j < n: x[i*n + j])"),
        (
            "let at = p * 8 + lane; let _ = T::atomic_add(y, T::sum(T::load(x + at, Some(at < n))));",
            "once: y[0] += sum(i < n: x[i])",
        ),
        (
            "let v = T::load(x + p * n + lane, Some(lane < n), Some(f32::NEG_INFINITY));"
            "T::store(y + p * n + lane, v - T::max(v), Some(lane < n));",
            "for i < grid.x, j < n: y[i*n + j] = x[i*n + j] - max(j < n: x[i*n + j])",
        ),
        (
            "if p == 0 { T::store(y + lane, 1.0); } else { T::store(y + lane, 2.0); }",
            "declined: its mask may not be a box, or it may write an element more than once",
        ),
        (
            "if p < 1 { T::store(y + p, 1.0); } else { T::store(y + p, T::load(x + (p - 1))); }",
            "for i < grid.x: y[i] = select(i < 1, 1.0, (x[i - 1] if 0 < i else 0.0))",
        ),
    ],
)
def test_sums_and_branches(body, expected):
    assert formulas(VECTORS, body, (4,), n=7) == expected


def test_the_lanes_past_a_row_still_count():
    """Each adds `exp(-max)`, which is the kernel's mistake to make."""
    body = (
        "let v = T::load(x + p * n + lane, Some(lane < n)); T::store(y + p, T::sum(T::exp(v - T::max(v))));"
    )
    x, y = -1 - abs(integers(4, 5)), np.zeros(4, np.float32)
    assert run(VECTORS, body, (4,), x, y, 5)
    assert_allclose(y, np.exp(x.astype(np.float64)).sum(1) + 3, rtol=1e-5)


UPDATE = "T::store(y + at, T::load(y + at, Some(at < n)) + 1.0, Some(at < n));"
STEPS = np.arange(20)


@pytest.mark.parametrize(
    ("body", "programs", "expected"),
    [
        pytest.param(
            f"for t in 0..5 {{ let at = t * 4 + lane; {UPDATE} }}", 1, 1 + (STEPS >= 4), id="visited twice"
        ),
        pytest.param(f"for _ in 0..3 {{ let at = p * 8 + lane; {UPDATE} }}", 3, 3 + 0 * STEPS, id="repeated"),
        pytest.param(f"let at = p * 16 + lane; {UPDATE}", 2, STEPS % 16 < 8, id="skipped"),
        pytest.param(f"let at = p * 8 + lane; {UPDATE}", 2, STEPS < 16, id="a short grid"),
        pytest.param(
            f"for t in 0..n / 8 {{ let at = t * 8 + lane; {UPDATE} }}", 1, STEPS < 16, id="a short loop"
        ),
        pytest.param(
            "let at = p * 8 + lane; T::store(y + at, 1.0, Some((at < n) & (at % 3).eq(0)));",
            3,
            STEPS % 3 == 0,
            id="a mask that is not a box",
        ),
        pytest.param(
            "let at = p * 8 + lane; T::store(y + at, lane.cast::<f32>(), Some(at < n));",
            3,
            STEPS % 8,
            id="the lane as a value",
        ),
        pytest.param(ROW_SUM.replace("FILL", "1.0"), 1, 4 * (STEPS == 0), id="padding that counts"),
        pytest.param(
            "for t in 1..n { T::store(y + t, T::load(y + (t - 1)) + 1.0); }",
            1,
            STEPS,
            id="a running total in memory",
        ),
        pytest.param(
            "let mut total = 0.0f32; for t in 0..n { T::store(y + t, total); total += 1.0; }",
            1,
            STEPS,
            id="a running total in the loop",
        ),
        pytest.param(
            "let at = p * 8 + lane; T::store(x + at, 1.0, Some(at < n - 1));" + COPY,
            3,
            STEPS < 19,
            id="a load of a store",
        ),
        pytest.param(
            "let at = (p * 8 + lane) * 1073741824; T::store(y + p * 8 + lane, 1.0, Some(at < 0));",
            2,
            (STEPS < 16) & (STEPS % 4 >= 2),
            id="an index that wraps",
        ),
    ],
)
def test_near_misses_keep_their_tiles(body, programs, expected):
    x, y = np.zeros(20, np.float32), np.zeros(20, np.float32)
    assert not run(VECTORS, body, (programs,), x, y, 20)
    assert_array_equal(y, expected)


@pytest.mark.parametrize(("shift", "is_raised"), [(0, True), (1, False), (20, True)])
def test_buffers_may_be_one_or_apart(shift, is_raised):
    pool = np.arange(40, dtype=np.float32)
    body = "for t in 0..n { T::store(y + t, T::load(x + t) * 2.0); }"
    assert run(VECTORS, body, (1,), pool[:20], pool[shift : shift + 20], 20) == is_raised
    expected = list(range(40))
    for t in range(20):
        expected[shift + t] = 2 * expected[t]
    assert_array_equal(pool, expected)


def test_rows_that_overlap_are_not_a_box():
    body = "for row in 0..3 { T::store(y + row * n + lane, row as f32); }"
    y = np.zeros(24, np.float32)
    assert not run(VECTORS, body, (1,), y.copy(), y, 4)
    assert_array_equal(y[:16], [0] * 4 + [1] * 4 + [2] * 8)
    assert run(VECTORS, body, (1,), y.copy(), y, 8)


def test_a_product_is_raised_through_stepped_pointers():
    body = """let wide = T::arange(0, 16); let down = T::expand_dims(wide, 1);
    let (mut a, mut b, mut total) = (x + down * n + wide, x + wide * n + down, T::zeros::<f32>(&[16, 16]));
    for t in 0..T::cdiv(n, 16) {
        let rest = n - t * 16;
        total = T::dot(T::load(a, Some(wide < rest)), T::load(b, Some(down < rest)), Some(total), InputPrecision::IEEE);
        (a, b) = (a + 16, b + 16);
    }
    T::store(y + down * 16 + wide, total);"""
    expected = "for i < 16, j < 16: y[i*16 + j] = dot_ieee(k < n: x[i*n + k] * x[j*n + k])"
    assert formulas(VECTORS, body, (1,), n=40) == expected
    x, y = integers(16, 40), np.zeros((16, 16), np.float32)
    assert run(VECTORS, body, (1,), x, y, 40)
    assert_array_equal(y, x @ x.T)


def test_the_proof_does_not_grow_with_the_grid():
    text = source(
        MATRICES,
        LANES + COUNTS + "let (i, j) = T::swizzle2d(p / across, p % across, down, across, 3);" + TRANSPOSE,
    )
    small, large = (plan_for(text, ((size // 8) ** 2,), m=size, n=size) for size in (64, 32768))
    assert "it computes" in remarks(large)
    assert small.variant.plan.guard == large.variant.plan.guard
