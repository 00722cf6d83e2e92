import numpy as np
import pytest
from numpy.testing import assert_array_equal

from teenyc.ir import expr
from teenyc.ir.options import Options
from tests.buffers import cdiv, element_strides
from tests.passes.harness import (
    OWN_TILES,
    fired,
    function_of,
    integers,
    kernel,
    leaves_for,
    plan_for,
    remarks,
    source,
)

pytestmark = pytest.mark.gpu_plans


def matmul(precision="TF32", rows=64, columns=64, depth=64):
    body = f"""
    let across = T::cdiv(n, {columns});
    let (top, left) = (T::program_id(Axis::X) / across * {rows}, T::program_id(Axis::X) % across * {columns});
    let a_view = T::make_tensor_descriptor(a, &[m, k], &[am, ak], &[{rows}, {depth}]);
    let b_view = T::make_tensor_descriptor(b, &[k, n], &[bk, bn], &[{depth}, {columns}]);
    let mut total = T::zeros::<f32>(&[{rows}, {columns}]);
    for step in 0..T::cdiv(k, {depth}) {{
        let x = T::load_tensor_descriptor(a_view, &[top, step * {depth}]);
        let y = T::load_tensor_descriptor(b_view, &[step * {depth}, left]);
        total = T::dot::<f32, f32>(x, y, Some(total), InputPrecision::{precision});
    }}
    let c_view = T::make_tensor_descriptor(c, &[m, n], &[n, 1], &[{rows}, {columns}]);
    T::store_tensor_descriptor(c_view, &[top, left], total);"""
    return source(
        "a: *f32, b: *f32, c: *f32, m: i32, n: i32, k: i32, am: i32, ak: i32, bk: i32, bn: i32", body
    )


@pytest.mark.parametrize(
    ("precision", "a_order", "b_order", "copies"),
    [
        ("TF32", "C", "F", 0),
        ("TF32", "C", "C", 1),
        ("TF32", "F", "C", 2),
        ("IEEE", "C", "C", 0),
        ("IEEE", "F", "F", 1),
    ],
)
def test_operands_are_copied_only_where_their_layout_is_slow(launch, precision, a_order, b_order, copies):
    m, n, k = 132, 200, 100
    a, b, c = (
        np.asarray(integers(m, k), order=a_order),
        np.asarray(integers(k, n), order=b_order),
        integers(m, n),
    )
    product = kernel(matmul(precision), disabled=OWN_TILES)
    launch(product, cdiv(m, 64) * cdiv(n, 64), a, b, c, m, n, k, *element_strides(a, b))
    assert_array_equal(c, a @ b)
    plan = product._variants()[-1].plan
    assert (len(plan.scratch), len(plan.steps)) == (copies, copies + 1)
    assert {"narrow_dots", "persist", "flatten_loops", "split_stores", "place_descriptors"} <= fired(product)
    assert f"precision={precision.lower()}" in plan.steps[-1].ir


def test_a_partial_grid_computes_only_its_tiles(launch):
    a, b, c = integers(128, 64), integers(64, 256), np.full((128, 256), 9, np.float32)
    launch(kernel(matmul()), 5, a, b, c, 128, 256, 64, *element_strides(a, b))
    expected = a @ b
    expected[64:, 64:] = 9
    assert_array_equal(c, expected)


def test_an_operand_that_the_kernel_overwrites_is_not_copied(launch):
    a, b, product = integers(64, 64), integers(64, 128), kernel(matmul())
    expected = a @ b
    launch(product, 1, a, b[:, :64], b, 64, 64, 64, 64, 1, 128, 1)
    assert_array_equal(b.ravel()[: 64 * 64].reshape(64, 64), expected[:, :64])
    assert "lay_out_operands" not in fired(product)


def test_only_a_large_product_is_made_persistent():
    def plan(size):
        sizes = {"m": size, "n": size, "k": size, "am": size, "ak": 1, "bk": 1, "bn": size}
        text, grid = matmul(rows=128, columns=256, depth=32), (size // 128 * size // 256,)
        return plan_for(text, grid, Options(disabled=OWN_TILES), **sizes)

    (step,) = plan(4096).variant.plan.steps
    assert (expr.show(step.grid[0]), step.num_warps, step.num_stages) == ("min(grid.x, sms)", 8, 4)
    assert "persist: declined: the grid is too small" in remarks(plan(1024))


JOBS = source(
    "a: *f32, across: *f32, down: *f32, tiles: i32",
    """
    let (row, column) = (T::program_id(Axis::X) / tiles, T::program_id(Axis::X) % tiles);
    let size = tiles * 16;
    let view = T::make_tensor_descriptor(a, &[size, size], &[size, 1], &[16, 16]);
    let ones = T::full::<f32>(&[16, 16], 1.0);
    if column == 0 {
        let mut total = T::zeros::<f32>(&[16, 16]);
        for t in 0..tiles {
            let block = T::load_tensor_descriptor(view, &[row * 16, t * 16]);
            total = T::dot::<f32, f32>(block, ones, Some(total), InputPrecision::IEEE);
        }
        T::store(across.add_offsets(row * 16 + T::arange(0, 16)), T::max(total, Some(1)));
    }
    if row == 0 {
        let mut total = T::zeros::<f32>(&[16]);
        for t in 0..tiles { total += T::sum(T::load_tensor_descriptor(view, &[t * 16, column * 16]), Some(0)); }
        T::store(down.add_offsets(column * 16 + T::arange(0, 16)), total);
    }""",
)


@pytest.mark.parametrize(("programs", "rows", "columns"), [(16, 4, 4), (9, 3, 4), (8, 2, 4), (3, 1, 3)])
def test_separate_jobs_become_steps_of_only_the_programs_that_work(launch, programs, rows, columns):
    jobs = kernel(JOBS, disabled=frozenset({"persist"}))
    a, across, down = integers(64, 64), np.zeros(64, np.float32), np.zeros(64, np.float32)
    launch(jobs, programs, a, across, down, 4)
    assert_array_equal(across, a.sum(1) * (np.arange(64) < 16 * rows))
    assert_array_equal(down, a.sum(0) * (np.arange(64) < 16 * columns))
    assert {"split_jobs", "drop_idle_programs"} <= fired(jobs)
    leaves = leaves_for(function_of(JOBS), (programs,), tiles=4)
    assert [expr.evaluate(step.grid[0], leaves) for step in jobs._variants()[-1].plan.steps[:2]] == [
        rows,
        columns,
    ]


def test_jobs_that_share_a_buffer_stay_together(launch):
    jobs, a, sums = kernel(JOBS), integers(16, 16), np.zeros(16, np.float32)
    launch(jobs, 1, a, sums, sums, 1)
    assert_array_equal(sums, a.sum(0))
    assert "split_jobs" not in fired(jobs)
