"""Derived kernels give torch's gradients, by every way through the compiler."""

import ml_dtypes
import numpy as np
import pytest

from teenyc.ir.analysis.host import USER_GRID
from tests.devices import launch_on_cpu
from tests.passes.gradients.cases import KEPT, RAISED, SCATTERED
from tests.passes.gradients.harness import Case, check, has_atomics, plan_of

EVERY = RAISED | SCATTERED | KEPT
SHARING = ["a bias and a scale", "an embedding", "a recurrence", "branches and an early return"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", EVERY)
def test_gradients_overwrite(name, launch):
    check(EVERY[name], launch, np.float32, overwrite=True)


@pytest.mark.parametrize("name", EVERY)
def test_gradients_of_the_definition_add(name):
    check(EVERY[name], launch_on_cpu, sanitize=True)


@pytest.mark.parametrize("name", RAISED)
def test_formulas_need_no_atomics(name):
    assert not has_atomics(check(RAISED[name], launch_on_cpu, np.float32, deterministic=True))


@pytest.mark.sweep
@pytest.mark.parametrize("name", SHARING)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_deterministic_sums_have_no_float_atomics(name, dtype, launch):
    derived = check(EVERY[name], launch, dtype, deterministic=True, disable="schedule_formulas")
    lines = [line for step in plan_of(derived).steps for line in step.ir.splitlines() if " atomic " in line]
    assert not [line for line in lines if ": f" in line and "xchg" not in line]


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["a map", "layer norm", "a product", "an embedding", "a recurrence"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types(name, dtype, launch):
    check(EVERY[name], launch, dtype, overwrite=dtype is np.float16)


@pytest.mark.parametrize("name", ["attention", "attention a key at a time"])
def test_attention_keeps_no_scores(name):
    assert not plan_of(check(KEPT[name], launch_on_cpu)).scratch


def test_a_long_chain_of_sums_within_one_tile_takes_one_step():
    plan = plan_of(check(KEPT["columns and rows normalised in turn"], launch_on_cpu))
    assert len(plan.steps) == 1 and not plan.scratch


def test_a_norms_weights_are_summed_in_the_pass_over_its_rows():
    steps = plan_of(check(RAISED["layer norm of many long rows"], launch_on_cpu, np.float32)).steps
    assert [("x" in step.arguments, "grad_w" in step.arguments) for step in steps] == [
        (True, False),
        (False, True),
    ]


def test_a_pick_needs_no_wide_copy_of_a_half_gradient():
    assert not plan_of(check(SCATTERED["cross-entropy"], launch_on_cpu, np.float16)).scratch


@pytest.mark.gpu_plans
@pytest.mark.parametrize(
    ("name", "op"),
    [("softmax", "exp"), ("a product with an activation", "tanh"), ("attention with its log-sum-exp", "max")],
)
def test_outputs_that_are_passed_save_work(name, op, launch):
    steps = plan_of(check(EVERY[name], launch, np.float32, with_outputs=True)).steps
    assert any("y" in step.arguments for step in steps)
    assert not [
        line for step in steps for line in step.ir.splitlines() if ": f32" in line and f"= {op} " in line
    ]


@pytest.mark.gpu_plans
def test_the_gradients_of_one_programs_long_product_are_spread_over_the_card(launch):
    body = """let (i, j) = (T::arange(0, 16)[(.., None)], T::arange(0, 16)[(None, ..)]);
    let mut total = T::zeros::<D>(&[16, 16]);
    for t in (0..n).step_by(16) {
        let left = T::load(x + i * n + t + j, Some((i < m) & (t + j < n)));
        let right = T::load(w + (t + i) * m + j, Some((t + i < n) & (j < m)));
        total += T::dot(left, right, None, InputPrecision::IEEE);
    }
    T::store(y + i * m + j, total, Some((i < m) & (j < m)));"""
    case = Case(body, {"x": (3, 20000), "w": (20000, 3)}, lambda x, w: x @ w, 1, {"m": 3, "n": 20000})
    assert USER_GRID not in [step.grid for step in plan_of(check(case, launch, np.float32)).steps]
