import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.devices import launch_natively_with_gpu_plan
from tests.passes.harness import fired, kernel, source

pytestmark = pytest.mark.gpu_plans

A, B = 1 + 2.0**-12, 1 - 2.0**-13
LOST = A * B - float(np.float32(A * B))
"""What rounding takes from the product. The total starts at minus the rest, so only a fused sum keeps it."""


def summing(step):
    body = f"""let (a, b) = (T::load(x), T::load(x + 1));
    let (mut total, mut other) = (T::load(x + 2), 0.0f32);
    for i in 0..n {{ {step} }}
    T::store(y, total);
    T::store(y + 1, other);"""
    return source("x: *f32, y: *f32, n: i32", body)


def run(launch, step, **options):
    x, y = np.array([A, B, -A * B], np.float32), np.ones(2, np.float32)
    launch(loaded := kernel(summing(step), eager=False, **options), 1, x, y, 1)
    return y[0], "fuse_sums" in fired(loaded)


@pytest.mark.parametrize(
    "step",
    [
        "total += a * b;",
        "total = a * b + total;",
        "total -= -a * b;",
        "if i < 5 { total += a * b; }",
        "if i < 5 { total += a * T::load(x + 1 + i); }",
        "for _ in 0..n { total += a * b; }",
    ],
)
def test_a_product_is_added_to_a_loop_s_total_with_one_rounding(launch, step):
    assert LOST != 0
    total, is_fused = run(launch, step)
    assert is_fused
    # The language allows both.
    assert total == LOST or (launch is launch_natively_with_gpu_plan and total == 0)


@pytest.mark.parametrize(
    "step",
    [
        "total += a * b; other = total;",
        "total += a * b; T::store(x + 2, total);",
        "let product = a * b; total += product; other += product;",
        "total = (total + a * b) * 0.5;",
        "total = a * b - -total;",
        "total += a * b; total += total;",
        "total += a * b; if total > 9.0 { other += 1.0; }",
        "let next = total + a * b; other += next - total; total = next;",
    ],
)
def test_a_total_that_the_loop_reads_rounds_as_written(launch, step):
    assert run(launch, step) == (0, False)


def test_nothing_is_fused_without_the_optimiser(launch):
    assert run(launch, "total += a * b;", optimize=False) == (0, False)


def test_integers_are_left_alone():
    body = "let mut total = 0; for i in 0..n { total += i * i; } T::store(y, total);"
    (loaded := kernel(source("y: *i32, n: i32", body)))[1](y := np.zeros(1, np.int32), 4)
    assert_array_equal(y, [14])
    assert "fuse_sums" not in fired(loaded)
