"""The variant that a package picks for a launch on a CPU, beside the one that `load` would build for it."""

import functools

import pytest

from teenyc.driver import Job
from teenyc.ir import expr
from teenyc.ir.processors import PROCESSORS
from teenyc.passes.shared.facts import judge_by_launch
from tests.passes.harness import function_of, leaves_for, source

# `b` has any strides.
PRODUCT = source(
    "a: *f32, b: *f32, c: *f32, m: i32, n: i32, k: i32, down: i32, across: i32",
    """let (row, column) = (T::program_id(Axis::X) * 32, T::program_id(Axis::Y) * 32);
    let left = T::make_tensor_descriptor(a, &[m, k], &[k, 1], &[32, 32]);
    let right = T::make_tensor_descriptor(b, &[k, n], &[down, across], &[32, 32]);
    let mut sum = T::zeros::<f32>(&[32, 32]);
    for at in (0..k).step_by(32) {
        let tiles = (T::load_tensor_descriptor(left, &[row, at]), T::load_tensor_descriptor(right, &[at, column]));
        sum = T::dot(tiles.0, tiles.1, Some(sum), InputPrecision::IEEE);
    }
    T::store_tensor_descriptor(T::make_tensor_descriptor(c, &[m, n], &[n, 1], &[32, 32]), &[row, column], sum);""",
)
RUNNING_SUM = source(
    "x: *f32, n: i32",
    """let at = T::arange(0, 64);
    let row = x + T::program_id(Axis::X) * n + at;
    T::store(row, T::cumsum(T::load(row, Some(at < n)), 0, false), Some(at < n));""",
)


@functools.cache
def packaged(text):
    job = Job(function_of(text), processor=PROCESSORS["x86-64-v3"])
    return job, [job.plan(judge).variant.plan for judge in job.ladder()]


def both(text, leaves):
    job, plans = packaged(text)
    return next(plan for plan in plans if plan.admits(leaves)), job.plan(judge_by_launch(leaves)).variant.plan


@pytest.mark.parametrize(
    ("m", "n", "k", "is_transposed"),
    [
        (1001, 999, 515, False),
        (1, 3072, 768, False),
        (16, 8191, 64, False),
        (4096, 1, 512, False),
        (64, 64, 100_000, False),
        (1001, 999, 515, True),
        (1, 3072, 768, True),
    ],
)
def test_a_product_gets_the_code_that_load_would_make(m, n, k, is_transposed):
    strides = {"down": 1, "across": k} if is_transposed else {"down": n, "across": 1}
    leaves = leaves_for(packaged(PRODUCT)[0].function, (-(-m // 32), -(-n // 32)), m=m, n=n, k=k, **strides)
    package, load = both(PRODUCT, leaves | {expr.address("a"): leaves[expr.address("a")] + 4})
    assert "schedule_formulas" in package.passes and package.steps == load.steps
    assert len(packaged(PRODUCT)[1]) <= 20


def test_tiles_are_tested_only_where_a_launch_may_leave_its_buffer():
    leaves = leaves_for(packaged(RUNNING_SUM)[0].function, (10,), n=50)
    package, load = both(RUNNING_SUM, leaves | {expr.extent("x"): 500})
    assert "prove_accesses" in package.passes and package.steps == load.steps
    assert "prove_accesses" not in both(RUNNING_SUM, leaves | {expr.extent("x"): 499})[0].passes
