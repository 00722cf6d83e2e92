"""A kernel ten times the size takes about ten times the work, and no more steps than a plan may have."""

import cProfile
import pstats

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from benchmarks import growing_kernels
from teenyc.driver import Job
from teenyc.ir import expr
from teenyc.passes.pipeline import CHECK_PASSES
from teenyc.passes.race_warning import race_warnings
from teenyc.passes.shared.cost_model import MOST_STEPS
from teenyc.passes.shared.facts import judge_by_launch
from tests.passes.harness import function_of, integers, kernel, leaves_for, plan_for, remarks, source


def calls_to_plan(text):
    function = function_of(text)
    with cProfile.Profile(builtins=False) as profile:
        race_warnings(function)
        Job(function).contract()
        Job(function).plan(judge_by_launch(leaves_for(function, (8,), n=65536, m=4096)))
    return pstats.Stats(profile).total_calls


# Some get more than ten, since the larger kernel also has more steps, or more accesses to compare each one with.
@pytest.mark.parametrize(
    ("name", "most"),
    {
        "loops_in_place": 16,
        "loops_that_use_the_last_sum": 10,
        "loops_with_dots": 10,
        "jobs_with_dots": 11,
        "streaming_loads": 14,
        "descriptors": 14,
        "blocks_in_one_loop": 11,
        "nested_loops": 11,
        "nested_branches": 15,
    }.items(),
)
def test_ten_times_the_kernel_takes_about_ten_times_the_work(name, most, monkeypatch):
    monkeypatch.delenv(CHECK_PASSES)
    text_of, usual = growing_kernels.GROWTHS[name]
    assert calls_to_plan(text_of(10 * usual)) < most * calls_to_plan(text_of(usual))


def calls_to_derive(line, count):
    body = f"""let at = T::program_id(Axis::X) * 64 + T::arange(0, 64);
    let u = T::load(x + at); let mut v = u; {line * count} T::store(y + at, v);"""
    derived = kernel(source("x: *f32, y: *f32", body), eager=False).vjp(inputs=["x"], outputs=["y"])
    x, y, grad_y, grad_x = np.zeros((4, 64), np.float32)
    with cProfile.Profile(builtins=False) as profile:
        explained = str(teenyc.explain(derived[1], x, y, grad_y, grad_x))
    assert "it computes" in explained, "the gradient is made of formulas"
    return pstats.Stats(profile).total_calls


# Each further sum is a further pass over the row, which has to look through the sums that are left.
@pytest.mark.parametrize(
    ("line", "most"),
    [("v = T::maximum(v * u, T::sqrt(v));", 11), ("v = v * u * T::rsqrt(T::sum(v * v));", 20)],
)
def test_the_formulas_of_a_gradient_take_about_ten_times_the_work_too(line, most, monkeypatch):
    monkeypatch.delenv(CHECK_PASSES)
    calls_to_derive(line, 1)  # The first one imports the passes.
    assert calls_to_derive(line, 30) < most * calls_to_derive(line, 3)


def steps_of(launched):
    return len(launched._variants()[-1].plan.steps)


def test_loops_past_the_last_step_run_whole():
    count, n = MOST_STEPS + 2, 1500
    scale, y = kernel(growing_kernels.loops_in_place(count)), np.ones((2, n), np.float32)
    expected = np.prod(np.arange(2, count + 2, dtype=np.float32))
    scale[2](y.copy(), y, n, 0)
    assert_array_equal(y, np.full((2, n), expected))
    assert steps_of(scale) == MOST_STEPS


def test_sums_past_the_last_step_run_whole():
    count, n = MOST_STEPS // 2 + 1, 1500
    sums, x = kernel(growing_kernels.loops_that_sum(count)), integers(2, n)
    sums[2](x, y := np.zeros((2, count), np.float32), n, 0)
    assert_array_equal(y, np.outer(x.sum(1), range(2, count + 2)))
    assert MOST_STEPS - 1 <= steps_of(sums) <= MOST_STEPS


@pytest.mark.parametrize("grow", [growing_kernels.loops_with_dots, growing_kernels.jobs_with_dots])
@pytest.mark.parametrize("count", [MOST_STEPS - 1, MOST_STEPS + 1])
def test_copies_and_jobs_share_the_steps(grow, count):
    planned = plan_for(grow(count), (4096,), n=4096, m=4096)
    assert len(planned.variant.plan.steps) == MOST_STEPS
    is_refused = f"more than {MOST_STEPS} steps" in remarks(planned)
    assert is_refused == ((grow, count) != (growing_kernels.loops_with_dots, MOST_STEPS - 1))


def test_loops_do_not_each_rebuild_all_the_vectors_before_them():
    def ops_planned(count):
        planned = plan_for(growing_kernels.loops_that_move_on(count), (4096,), n=800, m=4096)
        return sum(len(list(function.walk())) for function in planned.variant.functions)

    assert ops_planned(64) < 2 * ops_planned(32)


@pytest.mark.parametrize("grow", [growing_kernels.early_returns, growing_kernels.while_loops])
def test_a_contract_asks_for_a_buffer_once(grow):
    one, many = (Job(function_of(grow(count))).contract().requirements for count in (1, 20))
    assert [each.condition for each in many] == [each.condition for each in one]


def test_a_guard_has_only_the_strongest_bound_on_a_length():
    guard = plan_for(growing_kernels.loops_that_sum(2), (8,), n=65536, m=0).variant.plan.guard
    # Widening the strip asks for 768 elements, and splitting the loop for 16,384 and for one iteration.
    lower_bounds = [fact for fact in guard if fact[0] == "<=" and isinstance(fact[1], int)]
    assert list(map(expr.show, lower_bounds)) == ["16384 <= cdiv(n, 128) * 128"]


def test_a_later_access_that_more_launches_make_is_still_required():
    store = kernel(
        source("y: *f32, n: i32", "if n > 9 { T::store(y, 1.0); } if n > 3 { T::store(y + 1, 1.0); }")
    )
    store[1](None, 3)
    with pytest.raises(teenyc.LaunchError, match="`y` is None or empty"):
        store[1](None, 4)
