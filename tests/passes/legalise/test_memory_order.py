import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.passes.harness import count_ops, fired, integers, ir_of, kernel, plan_for, source

pytestmark = pytest.mark.gpu_plans

LANES = "let i = T::arange(0, 1024);"


def barriers(parameters, body, grid=(1,), **scalars):
    return count_ops(plan_for(source(parameters, LANES + body), grid, **scalars), "barrier")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("T::store(y.add_offsets(i), T::load(x.add_offsets(i)));", 0),
        ("T::store(x.add_offsets(i), T::load(x.add_offsets(i)) * 2.0);", 0),
        ("T::store(x.add_offsets(i + 1024), T::load(x.add_offsets(i)));", 0),
        ("T::store(x.add_offsets(i + 1023), T::load(x.add_offsets(i)));", 1),
        ("T::store(x.add_offsets(1023 - i), T::load(x.add_offsets(i)));", 1),
        ("T::store(x + i, 1.0, Some(i < n)); T::store(y + i, T::load(x + i));", 1),
        ("T::store(x.add_offsets(i), 1.0); T::atomic_add(x.add_offsets(i / 2), 1.0);", 1),
        ("T::atomic_add(x.add_offsets(i), 1.0); T::atomic_add(x.add_offsets(i / 2), 1.0);", 0),
        ("T::atomic_add(x.add_offsets(i), 1.0); T::atomic_max(x.add_offsets(i / 2), 1.0);", 1),
        ("for t in 0..n { let p = x.add_offsets(i + t * 1024); T::store(p, T::load(p) + 1.0); }", 0),
        ("for t in 0..n { let p = x.add_offsets(i + t * 512); T::store(p, T::load(p) + 1.0); }", 1),
        ("for t in 0..n { let p = x.add_offsets(i * n + t); T::store(p, T::load(p) + 1.0); }", 0),
        ("if n > 0 { T::store(x.add_offsets(i), 1.0); } else { T::store(x.add_offsets(i + 1), 2.0); }", 0),
    ],
)
def test_a_barrier_goes_where_threads_may_conflict_and_only_there(body, expected):
    assert barriers("x: *f32, y: *f32, n: i32", body, n=5) == expected


def test_overlapping_arguments_get_a_barrier_and_separate_ones_do_not(launch):
    copy = kernel(
        source("x: *f32, y: *f32", LANES + "T::store(y.add_offsets(i), T::load(x.add_offsets(i)) + 1.0);")
    )
    memory = integers(2048)
    for start, needs_barrier in ((1024, False), (0, False), (4, True)):
        expected = memory.copy()
        expected[start : start + 1024] = memory[:1024] + 1
        launch(copy, 1, memory[:1024], memory[start : start + 1024])
        assert_array_equal(memory, expected)
        assert ("barrier" in ir_of(copy)) == needs_barrier


def test_a_value_carried_through_memory_reaches_other_lanes(launch):
    body = "for _ in 0..n { T::store(x.add_offsets(i), T::load(x.add_offsets((i + 100) % 1024)) + 1.0); }"
    x = integers(1024)
    expected = np.roll(x, -100 * 50) + 50
    launch(kernel(source("x: *f32, n: i32", LANES + body)), 1, x, 50)
    assert_array_equal(x, expected)


def test_a_dot_loop_that_feeds_itself_is_neither_pipelined_nor_given_tma(launch):
    body = """
    let blocks = T::make_tensor_descriptor(x, &[64 * (n + 1), 64], &[64, 1], &[64, 64]);
    let turn = T::load_tensor_descriptor(T::make_tensor_descriptor(w, &[64, 64], &[64, 1], &[64, 64]), &[0, 0]);
    for t in 0..n {
        let block = T::load_tensor_descriptor(blocks, &[64 * t, 0]);
        let product = T::dot::<f32, f32>(block, turn, None, InputPrecision::TF32);
        T::store_tensor_descriptor(blocks, &[64 * t + 64, 0], product);
    }"""
    chain, x = kernel(source("x: *f32, w: *f32, n: i32", body)), integers(7, 64, 64)
    launch(chain, 1, x, np.roll(np.eye(64, dtype=np.float32), 1, axis=1), 6)
    assert_array_equal(x, [np.roll(x[0], t, axis=1) for t in range(7)])
    assert "stages=1" in ir_of(chain)
    assert "descriptor_store" not in chain._variants()[-1].plan.steps[-1].ir


def test_tma_stores_that_may_overlap_wait_for_one_another(launch):
    body = """
    let view = T::make_tensor_descriptor(y, &[96, 64], &[64, 1], &[64, 64]);
    for t in 0..n { T::store_tensor_descriptor(view, &[t % 3 * 16, 0], T::full::<f32>(&[64, 64], t as f32)); }"""
    painter, y = kernel(source("y: *f32, n: i32", body)), np.zeros((96, 64), np.float32)
    launch(painter, 1, y, 200)
    assert_array_equal(y[:, 0], [198] * 16 + [199] * 64 + [197] * 16)
    assert "choose_tma" in fired(painter)
    assert "ordered=true" in ir_of(painter)


def test_past_a_number_of_accesses_barriers_stand_in_for_comparing_them():
    copies = "".join(
        f"T::store(y.add_offsets(i + n * {k}), T::load(x.add_offsets(i + n * {k})));" for k in range(100)
    )
    assert barriers("x: *f32, y: *f32, n: i32", copies, n=1024) == 4
    loads = " + ".join(f"T::load(x.add_offsets(i + n * {k}))" for k in range(40))
    assert barriers("x: *f32, y: *f32, n: i32", f"T::store(y.add_offsets(i), {loads});", n=1024) == 0


@pytest.mark.parametrize(
    ("pitch", "gap", "expected"), [(128, 64, 0), (128, 63, 1), (127, 64, 1), (200, 100, 0)]
)
def test_blocks_that_lie_between_each_other_s_rows_need_no_barrier(pitch, gap, expected):
    body = f"""let at = x + T::expand_dims(T::arange(0, 16), 1) * n + T::arange(0, 64);
    T::store(at, 1.0); T::store(at + {gap}, 2.0);"""
    assert barriers("x: *f32, n: i32", body, n=pitch) == expected


def test_a_persistent_matmul_keeps_its_stores_in_order_and_is_flattened(launch):
    body = """let view = T::make_tensor_descriptor(x, &[64, 64], &[64, 1], &[16, 16]);
    for tile in 0..n {
        let mut total = T::zeros::<f32>(&[16, 16]);
        for k in 0..n {
            let left = T::load_tensor_descriptor(view, &[tile * 16, k * 16]);
            total = T::dot(left, T::load_tensor_descriptor(view, &[k * 16, 0]), Some(total), InputPrecision::TF32);
        }
        T::store(y + (tile % 3 * 5 + T::expand_dims(T::arange(0, 16), 1)) * 16 + T::arange(0, 16), total);
    }"""
    x, y, expected = integers(64, 64), np.zeros((26, 16), np.float32), np.zeros((26, 16))
    launch(overlapping := kernel(source("x: *f32, y: *f32, n: i32", body)), 1, x, y, 4)
    for tile in range(4):
        expected[tile % 3 * 5 :][:16] = x[tile * 16 :][:16] @ x[:, :16]
    assert_array_equal(y, expected)
    assert "flatten_loops" in fired(overlapping)
    assert "ordered=true" in ir_of(overlapping)
