"""Sums of rows whose positions come from memory, as in an embedding bag, and their gradients."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from tests.devices import launch_natively
from tests.passes.harness import fired, integers, kernel, plan_for, remarks, source

BAG = source(
    "x: *f32, picks: *i32, y: *f32, n: i32, count: i32",
    """let (bag, j) = (T::program_id(Axis::X), T::arange(0, 1024));
    let mut total = T::zeros::<f32>(&[1024]);
    for k in 0..count { total += T::load(x + T::load(picks + bag * count + k) * n + j, Some(j < n)); }
    T::store(y + bag * n + j, total, Some(j < n));""",
)
SIZES = [(1, 1, 1), (40, 3, 20), (7, 37, 3), (5, 700, 40)]


def bags(bag_count, n, count):
    picks = np.random.default_rng(0).integers(0, 9, (bag_count, count), dtype=np.int32)
    return integers(9, n), picks, np.zeros((bag_count, n), np.float32), n, count


def shapes_of_integer_loads(launched):
    functions = launched._variants()[-1].functions
    loads = (op.result for function in functions for op in function.walk() if op.code == "load")
    return {each.shape for each in loads if each.dtype.is_int}


@pytest.mark.parametrize("size", SIZES)
def test_a_bag_sums_its_rows(launch, size):
    x, picks, y, *sizes = bags(*size)
    launch(kernel(BAG), len(y), x, picks, y, *sizes)
    assert_array_equal(y, x[picks].sum(1))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("deterministic", [False, True])
def test_each_row_gets_the_gradient_of_its_bags(launch, size, deterministic):
    x, picks, y, *sizes = bags(*size)
    derived = kernel(BAG, deterministic=deterministic).vjp(inputs=["x"], outputs=["y"])
    grad_y, grad_x, expected = integers(*y.shape), np.zeros_like(x), np.zeros_like(x)
    launch(derived, len(y), x, picks, None, *sizes, grad_y, grad_x)
    np.add.at(expected, picks, grad_y[:, None])
    np.testing.assert_allclose(grad_x, expected, atol=1e-5)


def test_a_cpu_finds_each_rows_position_once_for_a_whole_vector():
    forward, (x, picks, y, *sizes) = kernel(BAG, eager=False), bags(64, 128, 20)
    derived = forward.vjp(inputs=["x"], outputs=["y"])
    launch_natively(forward, len(y), x, picks, y, *sizes)
    launch_natively(derived, len(y), x, picks, None, *sizes, y, np.zeros_like(x))
    assert "schedule_formulas" in fired(forward)
    assert shapes_of_integer_loads(forward) == shapes_of_integer_loads(derived) == {()}


@pytest.mark.parametrize("pick", [-1, 9])
def test_a_gradient_for_a_row_outside_the_table_faults(pick):
    x, picks, y, *sizes = bags(4, 40, 3)
    picks[2, 1], around = pick, np.zeros((11, 40), np.float32)
    derived = kernel(BAG).vjp(inputs=["x"], outputs=["y"])
    with pytest.raises(teenyc.KernelFault, match="`grad_x`"):
        launch_natively(derived, len(y), x, picks, None, *sizes, y + 1, around[1:10])
    assert not around[[0, 10]].any()


def test_on_a_gpu_a_bag_keeps_its_tiles():
    assert "it sums gathered rows" in remarks(plan_for(BAG, (4096,), n=1000, count=10))
