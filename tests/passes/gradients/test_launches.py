"""What a derived kernel does with None, with one array passed twice, and with many addends."""

import ml_dtypes
import numpy as np
import pytest

import teenyc
from tests.passes.gradients.harness import plan_of

SOURCE = """#[kernel] fn k<T: Triton, D: Float>(x: T::Pointer<D>, w: T::Pointer<D>, y: T::Pointer<D>, n: i32) {
    let j = T::arange(0, 8);
    let (at, live) = (T::program_id(Axis::X) * n + j, Some(j < n));
    T::store(y + at, T::load(x + at, live) * T::load(w + j, live), live);
}"""
WAYS = [{}, {"optimize": False}, {"sanitize": True}, {"deterministic": True, "disable": "schedule_formulas"}]


def derived(overwrite=False, **options):
    return teenyc.loads(SOURCE, **options).k.vjp(inputs=["x", "w"], outputs=["y"], overwrite=overwrite)


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_none_skips_a_gradient(options, launch):
    x, w, grad_y = np.arange(10.0).reshape(2, 5), np.arange(5.0), np.full((2, 5), 2.0)
    kernel, grad_x, grad_w = derived(True, **options), np.ones_like(x), np.ones_like(w)
    launch(kernel, 2, x, w, None, 5, grad_y, None, grad_w)
    launch(kernel, 2, x, w, None, 5, grad_y, grad_x, None)
    launch(kernel, 2, x, w, None, 5, grad_y, None, None)
    assert (grad_w == 2 * x.sum(0)).all() and (grad_x == 2 * w).all()
    launch(kernel, 2, x, w, None, 5, None, grad_x, grad_w)
    assert not grad_x.any() and not grad_w.any()


@pytest.mark.parametrize("overwrite", [False, True])
def test_one_array_passed_twice(overwrite, launch):
    x, gradient = np.arange(5.0), np.ones(5)
    launch(derived(overwrite), 1, x, x, None, 5, np.ones(5), gradient, gradient)
    assert (gradient == 2 * x + (not overwrite)).all()


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_half_types_sum_in_f32(options, launch):
    """In bf16, 256 + 1 is 256."""
    ones, gradient = np.ones((512, 3), ml_dtypes.bfloat16), np.zeros(3, ml_dtypes.bfloat16)
    launch(derived(**options), 512, ones, ones[0].copy(), None, 3, ones.copy(), None, gradient)
    assert gradient.tolist() == [512] * 3


def test_a_skipped_gradient_costs_no_step():
    kernel, x = derived(True, cpu="reference"), np.ones((3, 5), np.float32)
    kernel[3](x, x[0], None, 5, x, np.empty_like(x), None)
    (step,) = plan_of(kernel).steps
    assert not {"x", "grad_w"} & {*step.arguments}
