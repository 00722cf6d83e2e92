"""Products that are written in pieces, without a `dot`, or beside another sum."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.buffers import cdiv
from tests.passes.harness import fired, integers, ir_of, kernel, source

pytestmark = pytest.mark.gpu_plans

PARAMETERS = "a: *f32, b: *f32, c: *f32, m: i32, n: i32, k: i32"
TILES = """let lane = T::arange(0, 16);
let (row, column) = (T::expand_dims(T::program_id(Axis::X) * 16 + lane, 1), T::program_id(Axis::Y) * 16 + lane);
let mut total = T::zeros::<f32>(&[16, 16]);"""
STORE = "T::store(c + row * n + column, total, Some((row < m) & (column < n)));"


def step(start, across="", down=""):
    return f"""let (at, down) = ({start} + lane, T::expand_dims({start} + lane, 1));
    let left = T::load(a + row * k + at, Some((row < m){across}));
    let right = T::load(b + down * n + column, Some((column < n){down}));
    total = T::dot(left, right, Some(total), InputPrecision::TF32);"""


def masked_step(start):
    return step(start, " & (at < k)", " & (down < k)")


def outer_products(first):
    return f"""for t in {first}..k {{
        total += T::load(a + row * k + t, Some(row < m)) * T::load(b + t * n + column, Some(column < n));
    }}"""


WHOLE_STEPS = f"for t in 0..k / 16 {{ {step('t * 16')} }}"
PEELED = {
    "under a branch": WHOLE_STEPS + f"if k % 16 != 0 {{ {masked_step('k / 16 * 16')} }}",
    "under a mask alone": WHOLE_STEPS + masked_step("k / 16 * 16"),
    "in a loop of its own": WHOLE_STEPS + outer_products("k / 16 * 16"),
}


def multiplied(launch, body, m, n, k, grid=None):
    a, b, c = integers(m, k), integers(k, n), np.zeros((m, n), np.float32)
    launched = kernel(source(PARAMETERS, body), eager=False)
    launch(launched, grid or (cdiv(m, 16), cdiv(n, 16)), a, b, c, m, n, k)
    return launched, a, b, c


@pytest.mark.sweep(6)
@pytest.mark.parametrize("k", [48, 53, 5])
@pytest.mark.parametrize("tail", PEELED)
def test_a_peeled_last_step(launch, tail, k):
    launched, a, b, c = multiplied(launch, TILES + PEELED[tail] + STORE, 40, 36, k)
    assert_array_equal(c, a @ b)
    assert k != 48 or "schedule_formulas" in fired(launched)


ONE_ELEMENT = """let (i, j) = (T::program_id(Axis::X), T::program_id(Axis::Y));
let at = T::arange(0, 64);
T::store(c + i * n + j, T::sum(T::load(a + i * k + at, Some(at < k)) * T::load(b + at * n + j, Some(at < k))));"""


@pytest.mark.parametrize(("n", "has_dot"), [(36, True), (3, False)])
@pytest.mark.parametrize("is_tiled", [True, False])
def test_a_wide_sum_of_products_becomes_an_ieee_dot(launch, is_tiled, n, has_dot):
    body, grid = (TILES + outer_products(0) + STORE, None) if is_tiled else (ONE_ELEMENT, (40, n))
    launched, a, b, c = multiplied(launch, body, 40, n, 53, grid)
    assert_array_equal(c, a @ b)
    assert ("precision=ieee" in ir_of(launched)) == has_dot


def test_a_statistic_of_each_row_is_worked_out_first(launch):
    body = f"""let mut squares = T::zeros::<f32>(&[16, 1]);
    for t in 0..T::cdiv(k, 16) {{ {masked_step("t * 16")} squares += T::sum(left * left, Some(1), true); }}
    total -= squares;"""
    launched, a, b, c = multiplied(launch, TILES + body + STORE, 40, 36, 53)
    assert_array_equal(c, a @ b - (a * a).sum(1, keepdims=True))
    assert launched._variants()[-1].plan.scratch[0].name == "totals"


@pytest.mark.parametrize(("m", "has_dot"), [(1, False), (2, True)])
def test_a_small_f32_product_of_one_row_becomes_a_sum(launch, m, has_dot):
    loop = f"for t in 0..T::cdiv(k, 16) {{ {masked_step('t * 16')} }}".replace(
        "down * n + column", "column * k + down"
    )
    a, b, c = integers(m, 260), integers(300, 260), np.zeros((m, 300), np.float32)
    launched = kernel(source(PARAMETERS, TILES + loop + STORE), eager=False)
    launch(launched, (1, cdiv(300, 16)), a, b, c, m, 300, 260)
    assert_array_equal(c, a @ b.T)
    assert "schedule_formulas" in fired(launched)
    assert ("= dot" in ir_of(launched)) == has_dot
