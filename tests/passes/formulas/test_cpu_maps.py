"""A CPU's schedules of formulas with no product: as native code, and on the executor, which tests every access."""

import random
import re

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds
from numpy.testing import assert_allclose, assert_array_equal

import teenyc
from teenyc.driver import Job
from teenyc.executor.buffers import Buffer
from teenyc.executor.run import run
from teenyc.executor.values import NUMPY_DTYPES
from teenyc.ir import expr
from teenyc.ir.dtypes import DTYPES
from teenyc.ir.processors import PROCESSORS
from teenyc.passes.shared import cpu_map_costs
from teenyc.passes.shared.facts import judge_by_launch
from tests.devices import on_cpu
from tests.passes.formulas import map_kernels as k
from tests.passes.harness import count_ops, fired, function_of, integers, kernel, leaves_for, remarks, source

AVX2 = PROCESSORS["x86-64-v3"]
IN_TWO_STEPS = "a further step adds their parts"
CHECKS = [
    *(k.shift_rows, k.update_in_place, k.transpose, k.convolve, k.pool_within_bounds, k.sum_rows),
    *(k.top_of_columns, k.copy_and_add_planes, k.centre_rows, k.centre_columns, k.scale_by_plane),
]


def natively(launched, grid, *arguments):
    on_cpu(launched, "native")[grid](*arguments)


def named(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize(
    ("check", "shape", "settings", "said"),
    [
        (k.shift_rows, (3, 37, 70), {"padding": 3}, "along each row"),
        (k.shift_rows, (2, 2, 70001), {"dtype": np.float16}, "along each row"),
        (k.shift_rows, (70, 670, 3), {"dtype": np.int8}, "along each row"),
        (k.update_in_place, (3, 37, 45), {"skews": (2, 1), "dtype": np.float64}, "along each row"),
        (k.transpose, (2, 170, 131), {}, "it transposes"),
        (k.transpose, (1, 37, 600), {"dtype": np.int8}, "it transposes"),
        (k.convolve, (2, 5, 133), {}, "share their loads"),
        (k.sum_rows, (3, 50, 5), {"dtype": np.int64}, "columns are swept"),
        (k.sum_rows, (1, 3, 70001), {}, IN_TWO_STEPS),
        (k.sum_rows_and_their_tails, (2, 9, 77), {}, "rows are swept"),
        (k.top_of_columns, (2, 1301, 77), {}, IN_TWO_STEPS),
        (k.copy_and_add_planes, (33, 67, 49), {}, IN_TWO_STEPS),
        (k.centre_rows, (2, 20, 131), {}, "rows are swept"),
        (k.scale_by_plane, (3, 5, 48), {}, "rows are swept"),
    ],
    ids=named,
)
def test_each_schedule_is_right(check, shape, settings, said):
    check(case := k.Fresh(natively, shape, **settings))
    assert re.search(said, case.said)


def interpreted(text, processor, grid, *arguments):
    """Runs the plan on the executor, which also reports any race among its programs. Gives what the passes said."""
    function = function_of(text)
    values = {param.name: value for param, value in zip(function.params, arguments, strict=True)}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    leaves = leaves_for(
        function, np.atleast_1d(grid).tolist(), **{n: values[n] for n in values.keys() - arrays}
    )

    def bind(name, array):
        low, high = byte_bounds(array)
        leaves.update({expr.address(name): low, expr.extent(name): (high - low) // array.itemsize})
        dtype = next(dtype for dtype, numpy in NUMPY_DTYPES.items() if numpy == array.dtype)
        values[name] = Buffer(name, low, dtype, 0, leaves[expr.extent(name)])

    for name, array in arrays.items():
        bind(name, array)
    planned = Job(function, processor=processor).plan(judge_by_launch(leaves))
    plan, _, functions = planned.variant
    values |= {name: expr.evaluate(value, leaves) for name, _, value in plan.computed}
    for name, dtype, elements in plan.scratch:
        arrays[name] = np.full(expr.evaluate(elements, leaves), 99, NUMPY_DTYPES[DTYPES[dtype]])
        bind(name, arrays[name])
    for step, code in zip(plan.steps, functions, strict=True):
        sizes = tuple(expr.evaluate(size, leaves) for size in step.grid)
        run(code, sizes, [values[name] for name in step.arguments], sanitize=True)
    return remarks(planned)


class Interpreted(k.Launch):
    def run(self, body, grid, z, y=None):
        y = self.y if y is None else y
        self.said = interpreted(k.text_of(body), self.launch, grid, self.x, y, z, *self.sizes)
        self.memory.check()
        # A size of 1 may be taken for a stride, and the kernel is then not raised.
        assert "schedule_formulas: declined" not in self.said or 1 in self.shape


@pytest.fixture
def small_programs(monkeypatch):
    """So that small launches have several programs, pieces and blocks."""
    sizes = {
        "PROGRAM_WORK": 64,
        "COLUMN_BLOCK": 32,
        "STREAMS": 2,
        "TRANSPOSED_ROWS": 16,
        "TRANSPOSED_COLUMNS": 32,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(cpu_map_costs, name, size)


def sweep_sizes(check, count, seed):
    rng = random.Random(f"{check.__name__} {seed}")
    for _ in range(count):
        shape = (
            rng.randint(1, 3),
            rng.choice([1, 2, 5, 17, 35]),
            rng.choice([1, 3, 9, 16, 17, 32, 33, 70, 131]),
        )
        padding = 0 if check is k.scale_by_plane else rng.choice([0, 0, 1])
        check(Interpreted(rng.choice(list(PROCESSORS.values())), shape, (rng.randint(0, 3), 0), padding))


@pytest.mark.parametrize("check", CHECKS, ids=named)
def test_no_size_makes_an_untested_access_stray_or_race(small_programs, check):
    sweep_sizes(check, 2, 0)


_SOFTMAX = """let (i, row) = (T::arange(0, 256), T::program_id(Axis::X) * n);
let v = T::load(x + (row + i), Some(i < n), Some(f32::NEG_INFINITY.cast::<D>())).cast::<f32>();
let e = T::exp(v - T::max(v));
T::store(y + (row + i), (e / T::sum(e)).cast::<D>(), Some(i < n));"""


def softmax_text(element="f32"):
    return source(f"x: *{element}, y: *{element}, n: i32", _SOFTMAX.replace("<D>", f"<{element}>"))


@pytest.mark.parametrize(("element", "dtype"), [("f32", np.float32), ("bf16", ml_dtypes.bfloat16)])
def test_a_softmax_is_right_at_every_length(element, dtype):
    softmax = kernel(softmax_text(element), eager=False)
    for n in (1, 5, 16, 17, 47, 48, 131, 256):
        x = np.random.default_rng(n).normal(-50, 3, (37, n)).astype(dtype)
        x[1], x[2, 1:], x[3, -1] = -np.inf, -np.inf, np.nan
        natively(softmax, 37, x, y := np.zeros_like(x), n)
        with np.errstate(invalid="ignore"):
            powers = np.exp((wide := x.astype(np.float64)) - wide.max(1, keepdims=True))
        expected = powers / powers.sum(1, keepdims=True)
        assert_allclose(y.astype(np.float64), expected, rtol=3e-6 if element == "f32" else 1e-2)
        assert "schedule_formulas" in fired(softmax)


def planned(text, grid, **scalars):
    function = function_of(text)
    return Job(function, processor=AVX2).plan(judge_by_launch(leaves_for(function, grid, **scalars)))


def test_a_softmax_works_out_each_power_once():
    """In the loop, in the last vector, and for the lanes that the kernel has past the row."""
    assert count_ops(planned(softmax_text(), (99,), n=200), "exp") == 3


def test_vectors_run_along_the_index_that_gathers_from_no_operand():
    body = """let (i, j) = (T::program_id(Axis::X), T::arange(0, 64));
    let mut least = T::full(&[64], 99.0);
    for k in 0..n { least = T::minimum(least, T::load(a + i * n + k) + T::load(b + k * 64 + j)); }
    T::store(y + i * 64 + j, least);"""
    min_plus, a, b = source("a: *f32, b: *f32, y: *f32, n: i32", body), integers(5, 70), integers(70, 64)
    natively(kernel(min_plus), 5, a, b, y := np.zeros((5, 64), np.float32), 70)
    assert_array_equal(y, (a[:, :, None] + b).min(1))
    assert "columns are swept" in remarks(planned(min_plus, (99,), n=70))


def test_a_view_that_leaves_its_buffer_faults_in_the_kernels_own_tiles():
    softmax, x = kernel(softmax_text(), eager=False), integers(4, 40)
    natively(softmax, 4, x, np.zeros_like(x), 40)
    y = np.zeros(x.size + 1, np.float32)
    with pytest.raises(teenyc.KernelFault, match="`y`"):
        natively(softmax, 4, x, y[:-2], 40)
    assert_array_equal(y[-2:], 0)


def test_a_gather_is_still_tested():
    body = "let i = T::arange(0, 64); T::store(y + i, T::load(x + T::load(at + i)));"
    gather, x = kernel(source("x: *f32, at: *i32, y: *f32", body)), integers(50)
    at = np.arange(64, dtype=np.int32) * 7 % 50
    natively(gather, 1, x, at, y := np.zeros(64, np.float32))
    assert_array_equal(y, x[at])
    assert "schedule_formulas" in fired(gather)
    at[37] = 50
    with pytest.raises(teenyc.KernelFault, match="`x`"):
        natively(gather, 1, x, at, y)


@pytest.mark.parametrize("skew", [0, 1])
def test_a_large_result_is_stored_past_the_cache_at_any_address(skew):
    body = """let i = T::program_id(Axis::X) * 128 + T::arange(0, 128);
    T::store(y + i, i * 3, Some(i < n));"""
    count, n = kernel(source("y: *i32, n: i32", body)), cpu_map_costs.STREAMED_BYTES // 4 + 5
    y = np.zeros(n + 2, np.int32)
    natively(count, -(-n // 128), y[skew:], n)
    assert_array_equal(y, np.pad(np.arange(n) * 3, (skew, 2 - skew)))
    assert "streamed" in count._variants()[-1].plan.steps[0].ir


@pytest.mark.parametrize(("ahead", "streams"), [(0, 1), (64, 0), (128, 0), (2048, 1), (-64, 1)])
def test_a_costly_map_is_not_streamed_just_ahead_of_its_loads(ahead, streams):
    body = """let i = T::program_id(Axis::X) * 128 + T::arange(0, 128);
    T::store(y + i, T::exp(T::load(x + i)));"""
    function = function_of(source("x: *f32, y: *f32", body))
    leaves = leaves_for(function, (2**16,)) | {expr.extent(name): 2**23 for name in "xy"}
    leaves |= {expr.address("x"): 2**32, expr.address("y"): 2**33 + ahead}
    plan = Job(function, processor=AVX2).plan(judge_by_launch(leaves)).variant.plan
    assert [expr.evaluate(value, leaves) for name, _, value in plan.computed if "streams" in name] == [
        streams
    ]


def test_sums_over_different_indices_get_steps_of_their_own():
    body = """let (i, j) = (T::expand_dims(T::arange(0, 32), 1), T::expand_dims(T::arange(0, 64), 0));
    let v = T::load(x + (i * 64 + j));
    T::store(y + (i * 64 + j), v + T::sum(v, Some(1), true) * T::sum(v, Some(0), true));"""
    x, y = integers(32, 64), integers(32, 64) * 0
    assert "columns are swept" in interpreted(source("x: *f32, y: *f32", body), AVX2, 1, x, y)
    assert_array_equal(y, x + x.sum(1, keepdims=True) * x.sum(0))


def test_a_sort_that_is_raised_is_not_written_out_for_each_of_its_stages():
    body = """let at = T::expand_dims(T::arange(0, 4), 1) * 8 + T::arange(0, 8);
    let ranks = T::trans(T::sort(T::load(x + at), Some(1), false)) * T::expand_dims(T::arange(0, 8), 1).cast::<f32>();
    T::store(y + T::arange(0, 4), T::sum(ranks, Some(0), false));"""
    x, y = integers(4, 8), np.zeros(4, np.float32)
    assert "too deep" in interpreted(source("x: *f32, y: *f32", body), AVX2, 1, x, y)
    assert_array_equal(y, np.sort(x) @ np.arange(8))


def test_a_transpose_may_be_added_in_place():
    body = """let (i, j) = (T::program_id(Axis::X), T::arange(0, 64));
    let (at, live) = (y + (i * n + j), Some(j < n));
    T::store(at, T::load(at, live) + T::load(x + (j * T::num_programs(Axis::X) + i), live), live);"""
    x, y = integers(21, 11), integers(11, 21)
    expected = y + x.T
    assert "it transposes" in interpreted(source("x: *f32, y: *f32, n: i32", body), AVX2, 11, x, y, 21)
    assert_array_equal(y, expected)


def test_a_long_column_is_summed_in_blocks():
    """One running total would be off by 3e-5."""
    body = f"""let mut total = T::zeros::<f32>(&[32]);
    {k.each_strip("total += T::load(x + (i * n + T::program_id(Axis::X)), live);", "rows")}
    T::store(y + T::program_id(Axis::X), T::sum(total));"""
    x, y = np.full((3000, 20), 0.1, np.float32), np.zeros(20, np.float32)
    natively(kernel(source("x: *f32, y: *f32, rows: i32, n: i32", body), eager=False), 20, x, y, *x.shape)
    assert_allclose(y, 300, rtol=2e-6)


def test_a_long_sum_has_the_same_bits_on_any_number_of_threads(monkeypatch):
    x, totals = np.random.default_rng(0).normal(size=(1, 2, 400_001)).astype(np.float32), []
    for threads in ("1", "3"):
        monkeypatch.setenv("TEENYC_NUM_THREADS", threads)
        summing, z = kernel(k.text_of(k.COPY_AND_ADD), eager=False), np.zeros(2, np.float32)
        natively(summing, (2, 1), x, np.empty_like(x), z, *x.shape, x.shape[-1])
        totals.append(z)
    assert_array_equal(*totals)
    assert_allclose(totals[0], x.sum((0, 2), np.float64), rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "planes", "rows"),
    [(k.SHIFT_ROWS, 8, 64), (k.SUM_ROWS, 1, 8), (k.COPY_AND_ADD, 32, 64), (k.CENTRE_ROWS, 1, 4)],
    ids=range(4),
)
def test_a_sweep_of_one_size_makes_few_variants(body, planes, rows):
    job, variants = Job(function_of(k.text_of(body)), processor=AVX2), []
    for n in sorted(
        {max(1, 2**power * m // 2 + d) for power in range(19) for m in (2, 3) for d in (-1, 0, 4)}
    ):
        leaves = leaves_for(job.function, (rows, planes), planes=planes, rows=rows, n=n, pitch=n)
        fitting = (each for each in variants if each.variant.plan.admits(leaves))
        if all(any(expr.holds(fact, leaves) for fact in each.refused) for each in fitting):
            variants.append(job.plan(judge_by_launch(leaves)))
    assert 2 <= len(variants) <= 6
