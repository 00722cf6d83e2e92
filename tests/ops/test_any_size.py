"""Tiles whose sizes are not powers of two, and slices. Each runs with its padding, and with the optimiser's cuts."""

import numpy as np
import pytest

import teenyc
from teenyc import CompileError, KernelFault
from tests.buffers import Guarded
from tests.passes.harness import count_ops, plan_for, remarks, source


@pytest.fixture(params=[False, True], ids=["padded", "optimised"])
def kernel(request):
    return lambda parameters, body: teenyc.loads(source(parameters, body), optimize=request.param).k


def tile(name, rows, columns):
    return f"{name} + T::arange(0, {rows})[(.., None)] * {columns} + T::arange(0, {columns})"


def test_no_reduction_scan_or_sort_sees_the_padding(launch, kernel):
    rows = kernel(
        "x: *f32, totals: *f32, y: *f32",
        f"""fn later(a: f32, b: f32) -> f32 {{ if b < -20.0 {{ b }} else {{ a }} }}
        let v = T::load({tile("x", 3, 80)}) - 50.0; // The padding is -50 too, or the least of all.
        let parts = [T::sum(v, Some(1), true), T::max(-v, Some(1), true), T::argmin(v, 1, true, true).cast::<f32>()];
        T::store({tile("totals", 3, 3)}, T::concat(&parts, 1));
        T::store({tile("y", 3, 80)}, T::cumsum(v, 1, true));
        T::store({tile("y + 240", 3, 80)}, T::sort(v));
        T::store({tile("y + 480", 3, 80)}, T::flip(v));
        T::store({tile("y + 720", 3, 80)}, T::associative_scan(v, 1, later, true));""",
    )
    guarded = Guarded()
    x, totals, y = guarded.output(3, 80), guarded.output(3, 3), guarded.output(4, 3, 80)
    x[:] = np.random.default_rng(0).integers(1, 100, (3, 80))
    launch(rows, (1,), x, totals, y)
    v = x - 50.0
    np.testing.assert_array_equal(totals.T, [v.sum(1), (-v).max(1), v.argmin(1)])
    latest = [[next((e for e in row[n:] if e < -20), row[-1]) for n in range(80)] for row in v]
    np.testing.assert_array_equal(y, [v[:, ::-1].cumsum(1)[:, ::-1], np.sort(v), v[::-1, ::-1], latest])
    guarded.check()


@pytest.mark.parametrize("m, k, n", [(3, 5, 7), (48, 80, 96)])
def test_a_dot_ignores_padding_that_is_not_finite(launch, kernel, m, k, n):
    product = kernel(
        "a: *f32, b: *f32, c: *f32",
        f"""let (left, right) = (1.0 / T::load({tile("a", m, k)}), T::load({tile("b", k, n)}));
        T::store({tile("c", m, n)}, T::dot::<f32, f32>(left, right, None, InputPrecision::IEEE));
        T::device_assert(left.is_finite(), "finite");""",
    )
    rng = np.random.default_rng(0)
    a, b = (rng.choice([0.5, 1, -2], shape).astype(np.float32) for shape in ((m, k), (k, n)))
    launch(product, (1,), a, b, c := np.zeros((m, n), np.float32))
    np.testing.assert_array_equal(c, (1 / a.astype(float)) @ b)


@pytest.mark.parametrize("shape", [(5, 12), (15, 4), (2, 3, 10)])
def test_a_reshape_keeps_the_order_of_true_elements(launch, kernel, shape):
    regroup = kernel(
        "x: *i32, y: *i32",
        f"""let places = T::reshape(T::arange(0, 60), &{list(shape)});
        T::store(y + places, T::load(T::reshape({tile("x", 6, 10)}, &{list(shape)})) * 60 / (places + 1));""",
    )
    x, y = np.arange(1, 61, dtype=np.int32), np.zeros(60, np.int32)
    launch(regroup, (1,), x, y)
    assert (y == 60).all()


def test_atomics_histograms_and_gathers_take_true_lanes_only(launch, kernel):
    count = kernel(
        "x: *i32, y: *i32, bins: *i32",
        """let lane = T::arange(0, 6);
        let v = T::load(x + lane);
        T::atomic_add(y + lane * 0, 1);
        T::atomic_cas(y + 1 + lane, v * 0, T::gather(v, 5 - lane, 0) + 1);
        T::store(bins + T::arange(0, 3), T::histogram(v, 3));""",
    )
    guarded, x = Guarded(), np.array([0, 2, 3, 2, 1, 9], np.int32)
    y, bins = guarded.output(7, dtype=np.int32), guarded.output(3, dtype=np.int32)
    y[:] = 0
    launch(count, (1,), x, y, bins)
    assert y.tolist() == [6, 10, 2, 3, 4, 3, 1] and bins.tolist() == [1, 1, 2]
    guarded.check()


@pytest.mark.parametrize("row, column", [(0, 0), (2, 40), (-1, -8), (5, 100)])
def test_a_descriptor_moves_its_true_block_only(launch, kernel, row, column):
    copy = kernel(
        "x: *f32, y: *f32, row: i32, column: i32",
        """let xs = T::make_tensor_descriptor(x, &[7, 160], &[160, 1], &[3, 80]);
        let ys = T::make_tensor_descriptor(y, &[7, 160], &[160, 1], &[3, 80]);
        let v = T::load_tensor_descriptor(xs, &[row, column]);
        T::store_tensor_descriptor(ys, &[row, column], v + T::sum(v));""",
    )
    x, y = (np.arange(1120, dtype=np.float32).reshape(7, 160) * scale for scale in (1, 0))
    block, expected = np.s_[max(row, 0) : row + 3, max(column, 0) : column + 80], y.copy()
    expected[block] = x[block] + x[block].sum()
    launch(copy, (1,), x, y, row, column)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    "index, part",
    [
        ("1..3", np.s_[1:3]),
        ("(.., 8..)", np.s_[:, 8:]),
        ("(2, ..)", np.s_[2]),
        ("(..=1, 3..14)", np.s_[:2, 3:14]),
        ("(.., None, 5)", np.s_[:, None, 5]),
        ("(3, 15)", np.s_[3, 15]),
    ],
)
def test_slices(launch, kernel, index, part):
    x = np.arange(64, dtype=np.float32).reshape(4, 16)
    y = np.zeros(x[part].size, np.float32)
    body = f"T::store(y + T::arange(0, {y.size}), T::ravel(T::load({tile('x', 4, 16)})[{index}]));"
    launch(kernel("x: *f32, y: *f32", body), (1,), x, y)
    np.testing.assert_array_equal(y, x[part].ravel())


@pytest.mark.parametrize("cpu", ["native", "reference"])
def test_a_print_shows_true_elements(cpu, capsys):
    teenyc.loads(source("n: i32", 'T::device_print("i", T::arange(0, 3) + n);'), cpu=cpu).k[(1,)](5)
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["5", "6", "7"]


@pytest.mark.parametrize("options", [{"cpu": "native"}, {"sanitize": True}])
def test_a_gather_from_the_padding_is_a_fault(options):
    body = "let i = T::arange(0, 3); T::store(y + i, T::gather(i, i + 1, 0));"
    with pytest.raises(KernelFault, match="outside an axis of size 3"):
        teenyc.loads(source("y: *i32", body), **options).k[(1,)](np.zeros(3, np.int32))


@pytest.mark.parametrize(
    "expression, message",
    [
        ("v[4..]", "the range 4..4 is empty"),
        ("v[(.., 0..17)]", "the range 0..17 is outside an axis of size 16"),
        ("v[-1]", "index -1 is outside an axis of size 4"),
        ("v[(0, 0, 0)]", "more indices than axes"),
        ("v[n]", "a tensor's index"),
        ("v[0.5]", "an index is an integer, a range or `None`"),
        ("(x + T::arange(0, 4))[1..]", "takes numbers, not pointers"),
        ("T::concat(&[v, v[(.., 1..)]], 0)", r"\[4, 16\] and \[4, 15\] must agree on every axis but 0"),
        ("T::zeros::<f32>(&[257, 255])", r"counts as \[512, 256\]"),
        ("(1..)", "leave out an end only to slice"),
    ],
)
def test_errors(expression, message):
    with pytest.raises(CompileError, match=message):
        text = source("x: *f32, n: i32", f"let v = T::load({tile('x', 4, 16)}); let _ = {expression};")
        teenyc.loads(text).k[(1,)](np.zeros(64, np.float32), 1)


def test_slices_of_loads_and_stores_of_concatenations_move_no_data():
    body = f"""let v = T::load({tile("x", 16, 96)});
    T::store({tile("x", 16, 96)}, T::concat(&[v[(.., 32..)], -v[(.., ..32)]], 1));"""
    planned = plan_for(source("x: *f32", body), (1,))
    assert "cut into 32 + 32 + 32" in remarks(planned)
    assert not any(count_ops(planned, name) for name in ("gather", "split", "join", "transpose"))


def test_a_block_of_any_size_is_raised_to_a_formula():
    body = """let i = T::program_id(Axis::X) * 576 + T::arange(0, 576);
    T::store(y + i, T::load(x + i, Some(i < n)) * 2.0, Some(i < n));"""
    planned = plan_for(source("x: *f32, y: *f32, n: i32", body), (10_000,), n=5_759_999)
    assert (
        "schedule_formulas" in planned.variant.plan.passes and "pad_tiles" not in planned.variant.plan.passes
    )
