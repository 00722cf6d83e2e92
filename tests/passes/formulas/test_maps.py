"""The schedules of formulas with no product: that each is reached and is right, and how many variants they make."""

import random
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from teenyc.driver import Job
from teenyc.ir import expr
from teenyc.ir.options import Options
from teenyc.passes.shared.facts import judge_by_launch
from tests.passes.formulas import map_kernels as k
from tests.passes.harness import count_ops, fired, function_of, kernel, leaves_for, plan_for, remarks, source

pytestmark = pytest.mark.gpu_plans

EAGER = {"eager": True}
"""It takes the schedules of large launches. Without it, the same sizes reach those of small ones."""
FIXED_ORDER = EAGER | {"deterministic": True}
IN_TWO_STEPS, BY_ATOMICS = "a further step adds their parts", "pieces each add their own sums"


@pytest.mark.parametrize(
    ("check", "shape", "settings", "said"),
    [
        (k.shift_rows, (2, 5, 70), {}, "128 points to a program"),
        (k.shift_rows, (3, 37, 12), EAGER | {"padding": 4}, "in vectors of 4$"),
        (k.shift_rows, (3, 37, 24), EAGER | {"dtype": np.float16}, "in vectors of 8$"),
        (k.shift_rows, (7, 67, 3), EAGER, "but for its ends"),
        (k.shift_rows, (1, 1, 2), EAGER | {"skews": (1, 1)}, "but for its ends"),
        (k.shift_rows, (3, 37, 11), EAGER | {"padding": 2}, "1024 points to a program"),
        (k.update_in_place, (3, 37, 12), EAGER | {"skews": (3, 3)}, "but for its ends"),
        (k.update_in_place, (3, 37, 13), EAGER | {"skews": (2, 1)}, "but for its ends"),
        (k.transpose, (2, 70, 131), EAGER, "tiles of 64 x 64"),
        (k.transpose, (2, 131, 70), EAGER, "tiles of 64 x 64"),
        (k.transpose, (2, 300, 5), EAGER, "tiles of 4 x 256"),
        (k.transpose, (2, 3, 300), EAGER, "one flat range"),
        (k.convolve, (2, 5, 133), EAGER, "each for 16 results"),
        (k.convolve, (2, 5, 13), {}, "128 points to a program"),
        (k.pool_within_bounds, (2, 5, 61), EAGER, "256 points to a program"),
        (k.sum_rows, (3, 50, 8), {}, "read once, in tiles of 128 results"),
        (k.sum_rows, (3, 50, 131), {}, "swept, in tiles of 16 results"),
        (k.sum_rows, (2, 300, 600), {}, "swept, in tiles of 4 results"),
        (k.sum_rows, (1, 3, 5000), {"dtype": np.int32}, "swept, in tiles of 1 results"),
        (k.sum_rows, (1, 3, 5001), EAGER | {"dtype": np.float16}, IN_TWO_STEPS),
        (k.sum_rows_and_their_tails, (2, 9, 77), {}, "rows are swept"),
        (k.top_of_columns, (1, 700, 21), {}, "tiles of 8 results"),
        (k.top_of_columns, (2, 3, 17000), {}, "tiles of 512 results"),
        (k.top_of_columns, (16, 65, 1030), {}, "tiles of 64 results"),
        (k.top_of_columns, (300, 70, 3), {}, "tiles of 8 results"),
        (k.top_of_columns, (1, 9001, 3), {}, IN_TWO_STEPS),
        (k.top_of_columns, (1, 5, 3), EAGER, IN_TWO_STEPS),
        (k.top_of_columns, (2, 300, 70), EAGER | {"padding": 1}, IN_TWO_STEPS),
        (k.top_of_columns, (1, 301, 1027), EAGER, IN_TWO_STEPS),
        (k.copy_and_add_planes, (3, 5, 2100), {}, f"{BY_ATOMICS}, in tiles of 1 results"),
        (k.copy_and_add_planes, (5, 40, 9), {}, f"{BY_ATOMICS}, in tiles of 128 results"),
        (k.copy_and_add_planes, (131, 67, 3), EAGER, f"{BY_ATOMICS}, in tiles of 64 results"),
        (k.copy_and_add_planes, (33, 67, 49), EAGER, IN_TWO_STEPS),
        (k.copy_and_add_planes, (131, 67, 3), FIXED_ORDER, IN_TWO_STEPS),
        (k.copy_and_add_planes, (3, 5, 700), FIXED_ORDER | {"padding": 1}, IN_TWO_STEPS),
        (k.centre_rows, (2, 20, 100), {}, "read once"),
        (k.centre_rows, (2, 20, 131), {}, "swept"),
        (k.centre_rows, (1, 3, 3000), {"skews": (1, 2)}, "read once"),
        (k.centre_rows, (1, 3, 1001), EAGER | {"padding": 2}, "(?s)read once.*peel_edges: the block moves"),
        (k.centre_rows, (1, 3, 9000), {}, "swept"),
        (k.centre_rows, (1, 2, 9001), EAGER, f"(?s){IN_TWO_STEPS}.*one flat range"),
        (k.centre_columns, (1, 700, 21), {}, "columns are swept"),
        (k.centre_columns, (1, 701, 21), EAGER, f"(?s){IN_TWO_STEPS}.*one flat range"),
        (k.scale_by_plane, (3, 5, 28), {}, "read once"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_each_schedule_is_right(launch, check, shape, settings, said):
    check(case := k.Fresh(launch, shape, **settings))
    assert re.search(said, case.said, re.MULTILINE)


@pytest.mark.parametrize(
    "check", [k.update_in_place, k.transpose, k.top_of_columns, k.copy_and_add_planes, k.centre_rows]
)
def test_any_size_offset_and_pitch_is_right(launch, check):
    """One kernel meets them all, so a variant whose guard lets too much in shows too."""
    rng = random.Random(check.__name__)
    for _ in range(9):
        shape = rng.randint(1, 3), *(rng.choice([1, 2, 3, 4, 16, 17, 63, 64, 65, 130, 260]) for _ in "ab")
        skews = rng.choice([(0, 0), (0, 0), (1, 1), (0, 3), (2, 1)])
        check(k.Launch(launch, shape, skews, rng.choice([0, 0, 0, 1, 4]), eager=True))


def test_a_quotient_by_an_argument_is_exact_up_to_the_largest_index(launch):
    body = "let i = T::arange(0, 128); T::store(y + i, (first + i) / by * 3 + (first + i) % by);"
    divide, y = kernel(source("y: *i32, first: i32, by: i32", body)), np.zeros(128, np.int32)
    for by in (1, 2, 3, 7, 641, 2**16 + 1, 2**30, 2**30 + 1, 2**31 - 2, 2**31 - 1):
        for first in (0, min(by, 2**31 - 64) - 64, 2**31 - 128):
            launch(divide, 1, y, first := max(first, 0), by)
            quotients, remainders = np.divmod(first + np.arange(128), by)
            assert_array_equal(y, (quotients * 3 + remainders).astype(np.int32))
    (variant,) = divide._variants()
    assert "mulhi" in variant.plan.steps[0].ir


def planned(body, planes, rows, n, options=None):
    return plan_for(k.text_of(body), (rows, planes), options, planes=planes, rows=rows, n=n, pitch=n)


def test_a_row_that_fits_is_read_once():
    held, long = (planned(k.CENTRE_ROWS, 1, 4096, n) for n in (4096, 40_000))
    assert (count_ops(held, "load"), count_ops(held, "for")) == (1, 0)
    assert count_ops(long, "for") == 3


def test_only_a_kernel_with_atomics_gets_any_and_deterministic_gives_each_element_one():
    assert count_ops(planned(k.SUM_ROWS, 1, 2, 2**24), "atomic") == 0
    fixed = planned(k.COPY_AND_ADD, 4, 3, 2**22, Options(deterministic=True))
    _, last = fixed.variant.plan.steps
    assert count_ops(fixed, "atomic") == last.ir.count("= atomic ") == 1
    assert expr.evaluate(expr.mul(*last.grid), {expr.grid(0): 3}) == 3


def test_what_cannot_gain_keeps_its_tiles():
    body = """let (i, live) = (T::program_id(Axis::X) * n + T::arange(0, 4096), Some(T::arange(0, 4096) < n));
    let v = T::load(x + i, live);
    T::store(y + i, v / T::sum(v), live);"""
    text = source("x: *f32, y: *f32, n: i32", body)
    assert "too small to gain" in remarks(plan_for(text, (8,), n=4000))
    assert "its own tiles are the best" in remarks(plan_for(text, (8000,), n=4000))
    assert "rows are read once" in remarks(plan_for(text, (8000,), n=40))


def test_operands_that_lie_different_ways_keep_their_tiles():
    body = """let i = T::expand_dims(T::program_id(Axis::X) * 32 + T::arange(0, 32), 1);
    let mut total = T::zeros::<f32>(&[32, 32]);
    for step in 0..n / 32 {
        let j = step * 32 + T::arange(0, 32);
        total += T::load(x + (i * n + j)) * T::load(z + (j * n + i));
    }
    T::store(y + i, T::sum(total, Some(1), true));"""
    assert "lie different ways" in remarks(planned(body, 1, 128, 4096))


def test_a_range_at_an_odd_address_moves_vectors():
    job = Job(function_of(k.text_of(k.SHIFT_ROWS)), as_ptx=True)
    leaves = leaves_for(job.function, (999, 999), planes=999, rows=999, n=3, pitch=3)
    leaves |= {expr.address(name): leaves[expr.address(name)] + 4 for name in "xy"}
    (binary,) = job.compile(judge_by_launch(leaves)).variant.binaries
    assert b"ld.global.v4" in binary.image
    assert b"st.global.v4" in binary.image


@pytest.mark.parametrize(
    ("body", "planes", "rows"),
    [
        (k.SHIFT_ROWS, 8, 64),
        (k.SUM_ROWS, 1, 8),
        (k.COPY_AND_ADD, 32, 64),
        (k.CENTRE_ROWS, 1, 8),
        (k.CENTRE_ROWS, 1, 2000),
    ],
    ids=range(5),
)
def test_a_sweep_of_one_size_makes_few_variants(body, planes, rows):
    job, variants = Job(function_of(k.text_of(body))), []
    for n in sorted(
        {max(1, 2**power * m // 2 + d) for power in range(20) for m in (2, 3) for d in (-1, 0, 4)}
    ):
        leaves = leaves_for(job.function, (rows, planes), planes=planes, rows=rows, n=n, pitch=n)
        fitting = (each for each in variants if each.variant.plan.admits(leaves))
        if all(any(expr.holds(fact, leaves) for fact in each.refused) for each in fitting):
            variants.append(job.plan(judge_by_launch(leaves)))
    assert 2 <= len(variants) <= 12


@pytest.mark.parametrize("n", [5, 100, 131, 9001])
def test_lanes_past_a_row_do_not_show_in_a_softmax(launch, n):
    at = "T::program_id(Axis::X) * n + i"
    load = f"T::load(x + ({at}), live, Some(f32::NEG_INFINITY))"
    body = f"""let (mut tops, mut totals) = (T::full::<f32>(&[32], f32::NEG_INFINITY), T::zeros::<f32>(&[32]));
    {k.each_strip(f"tops = T::maximum(tops, {load});")}
    let top = T::max(tops);
    {k.each_strip(f"totals += T::exp({load} - top);")}
    T::store(y + T::program_id(Axis::X), top + T::log(T::sum(totals)));"""
    x = np.random.default_rng(n).normal(-50, 3, (5, n)).astype(np.float32)
    x[1], x[2, 1:], x[3, -1] = -np.inf, -np.inf, np.nan
    launch(summing := kernel(source("x: *f32, y: *f32, n: i32", body)), 5, x, y := np.zeros(5, np.float32), n)
    with np.errstate(invalid="ignore"):
        top = x.astype(np.float64).max(1)
        np.testing.assert_allclose(y, top + np.log(np.exp(x - top[:, None]).sum(1)), rtol=1e-6)
    assert "schedule_formulas" in fired(summing)


POINTS = """let i = T::program_id(Axis::X) * 256 + T::arange(0, 256);
for row in 0..3 {
    let mut total = T::zeros::<f32>(&[256]);
    for t in 0..3 { total += T::load(x + i * 3 + t, Some(i < n)) * T::load(w + row * 3 + t); }
    T::store(y + i * 3 + row, total, Some(i < n));
}"""


def test_loads_are_not_shared_where_that_would_leave_most_lanes_idle():
    """The points share the loads of `w`, but a block of lanes would then cover only its three rows."""
    n = 2**19
    (step,) = plan_for(
        source("x: *f32, w: *f32, y: *f32, n: i32", POINTS), (n // 256,), n=n
    ).variant.plan.steps
    leaves = {expr.arg("n"): n, expr.grid(0): n // 256}
    assert expr.evaluate(expr.mul(*step.grid), leaves) <= 3 * n // 128
