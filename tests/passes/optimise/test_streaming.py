"""Merging programs, and resizing and splitting loops: where they fire, and the near misses where they must not."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from teenyc.driver import Job
from teenyc.ir import expr
from teenyc.ir.options import Options
from teenyc.passes.shared.facts import judge_by_launch
from tests.buffers import CANARY, Guarded, cdiv
from tests.passes import harness
from tests.passes.harness import OWN_TILES, fired, function_of, integers, leaves_for, remarks, source

pytestmark = pytest.mark.gpu_plans

kernel = partial(harness.kernel, disabled=OWN_TILES)
plan_for = partial(harness.plan_for, options=Options(disabled=OWN_TILES))

BLOCK = "let i = T::program_id(Axis::X) * 128 + T::arange(0, 128); let live = Some(i.lt(n));"
DOUBLE = source(
    "x: *f32, y: *f32, n: i32",
    BLOCK + "T::store(y.add_offsets(i), T::load(x.add_offsets(i), live) * 2.0, live);",
)
TOTAL = source(
    "x: *f32, y: *f32, n: i32",
    BLOCK + "T::atomic_add(y.add_offsets(0), T::sum(T::load(x.add_offsets(i), live)));",
)


def strips(each, before="", after="", at="line * n + j"):
    """One program for each line of `n` elements, which it takes 128 at a time."""
    body = f"""
    let line = T::program_id(Axis::X);
    {before}
    let mut start = 0;
    while start < n {{
        let lane = T::arange(0, 128);
        let j = start + lane;
        let (at, live) = ({at}, Some(j.lt(n)));
        let v = T::load(x.add_offsets(at), live);
        {each}
        start += 128;
    }}
    {after}"""
    return source("x: *f32, y: *f32, n: i32, lines: i32", body)


COPY = "T::store(y.add_offsets(at), v + 1.0, live);"
SUM = {"each": "total += T::sum(v);", "before": "let mut total = 0.0f32;"}
COLUMNS = "j * lines + line"


@pytest.mark.parametrize("programs", [3, 9, 11])
def test_merged_programs_cover_just_the_grid(launch, programs):
    memory = Guarded()
    x, y, double = memory.random(1100), memory.output(1100), kernel(DOUBLE)
    launch(double, programs, x, y, 1100)
    assert_array_equal(y, np.where(np.arange(1100) < 128 * programs, 2 * x, CANARY))
    assert "merge_programs" in fired(double)
    memory.check()


def test_programs_past_the_grid_neither_load_nor_divide(launch):
    body = """let p = T::program_id(Axis::X);
    let share = 60 / (T::num_programs(Axis::X) - p);
    if p % 2 == 0 { for t in 0..p { T::atomic_add(y.add_offsets(p), T::load(x.add_offsets(t)) + share); } }"""
    uneven, x, y = kernel(source("x: *i32, y: *i32", body)), np.int32([1, 2, 3, 4]), np.zeros(5, np.int32)
    launch(uneven, 5, x, y)
    assert_array_equal(y, [0, 0, 3 + 2 * 20, 0, 10 + 4 * 60])
    assert "merge_programs" in fired(uneven)


def test_atomics_on_one_address_are_combined(launch):
    total, x, y = kernel(TOTAL), integers(3000), np.float32([5])
    launch(total, cdiv(3000, 128), x, y, 3000)
    assert y[0] == 5 + x.sum()
    assert {"merge_programs", "relax_atomics", "combine_atomics"} <= fired(total)


def test_a_kernel_that_reads_an_atomic_keeps_its_programs(launch):
    body = "let ticket = T::atomic_add(next.add_offsets(0), 1); T::store(y.add_offsets(ticket), ticket + 1);"
    tickets, y = kernel(source("next: *i32, y: *i32", body)), np.zeros(70, np.int32)
    launch(tickets, 70, np.zeros(1, np.int32), y)
    assert_array_equal(y, np.arange(1, 71))
    assert not {"merge_programs", "relax_atomics", "combine_atomics"} & fired(tickets)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("at", "shape"), [("line * n + j", (5, 2500)), (COLUMNS, (2500, 5))])
def test_a_strip_mined_loop_is_resized_and_split(launch, at, shape, in_place):
    copy, x = kernel(strips(COPY, at=at)), integers(*shape)
    y, expected = x if in_place else np.zeros_like(x), x + 1
    launch(copy, 5, x, y, 2500, 5)
    assert_array_equal(y, expected)
    assert {"resize_strips", "split_loops"} <= fired(copy)
    assert "order_memory" not in fired(copy)


@pytest.mark.parametrize(
    ("after", "steps", "finish"),
    [
        ("T::atomic_add(y.add_offsets(line), total);", 1, lambda total: 1 + total),
        ("T::store(y.add_offsets(line), total);", 2, lambda total: total),
        ("T::atomic_add(y.add_offsets(line), total + 2.0);", 2, lambda total: 3 + total),
        ("T::atomic_add(y.add_offsets(line), total * total);", 2, lambda total: 1 + total**2),
    ],
)
def test_a_split_sum_is_finished_once(launch, after, steps, finish):
    total, x, y = kernel(strips(**SUM, after=after, at=COLUMNS)), integers(2500, 5), np.ones(5, np.float32)
    launch(total, 5, x, y, 2500, 5)
    assert_array_equal(y, finish(x.sum(0)))
    assert {"defer_sums", "split_loops"} <= fired(total)
    assert len(total._variants()[-1].plan.steps) == steps


@pytest.mark.parametrize(
    ("before", "loaded", "step"),
    [
        ("let mut p = x + row * 5 + column;", "p, Some(row < n - t * 64)", "p = p + 64 * lines;"),
        ("let mut j = row + 2500;", "x + (j - 64) * 5 + column, Some(j >= 64)", "j -= 64;"),
        (
            "let mut p = T::make_block_ptr(x + column, &[n], &[lines], &[0], &[64], &[0]);",
            "p, None, None, &[0]",
            "p = T::advance(p, &[64]);",
        ),
    ],
    ids=["pointers", "indices", "block pointer"],
)
def test_a_loop_that_steps_along_is_split(launch, before, loaded, step):
    body = f"""let (column, row) = (T::program_id(Axis::X), T::arange(0, 64)); {before} let mut total = 0.0f32;
    for t in 0..T::cdiv(n, 64) {{ total += T::sum(T::load({loaded})); {step} }} T::store(y + column, total);"""
    total, x = kernel(source("x: *f32, y: *f32, n: i32, lines: i32", body)), integers(2500, 5)
    launch(total, 5, x, y := np.zeros(5, np.float32), 2500, 5)
    assert_array_equal(y, x.sum(0))
    assert "split_loops" in fired(total)


def test_a_loop_whose_pointer_is_used_after_it_stays_whole(launch):
    body = """let mut p = y + T::arange(0, 64);
    for t in 0..n { T::store(p, t); p = p + 64; } T::store(p, -1);"""
    filler = kernel(source("y: *i32, n: i32", body))
    launch(filler, 1, y := np.zeros((41, 64), np.int32), 40)
    assert_array_equal(y.T, [[*range(40), -1]] * 64)
    assert "split_loops" not in fired(filler)


@pytest.mark.parametrize(
    ("dtype", "passes"),
    [
        ("i64", {"resize_strips", "split_loops", "merge_programs"}),
        ("usize", {"split_loops"}),
        ("u32", {"split_loops"}),
    ],
)
def test_a_loop_need_not_count_in_i32(launch, dtype, passes):
    body = f"""let column = T::program_id(Axis::X) as {dtype}; let mut total = 0.0f32;
    for top in (0..n).step_by(128) {{
        let row = top + T::arange(0, 128) as {dtype};
        total += T::sum(T::load(x + (row * lines + column), Some(row < n)));
    }}
    T::store(y + column, total);"""
    total, x = kernel(source(f"x: *f32, y: *f32, n: {dtype}, lines: {dtype}", body)), integers(2500, 5)
    launch(total, 5, x, y := np.zeros(5, np.float32), 2500, 5)
    assert_array_equal(y, x.sum(0))
    assert passes <= fired(total)


def test_padding_lanes_that_count_in_the_source_still_count(launch):
    text = strips("total += T::sum(v + 1.0);", SUM["before"], "T::store(y.add_offsets(line), total);")
    total, x, y = kernel(text), integers(2, 1100), np.zeros(2, np.float32)
    launch(total, 2, x, y, 1100, 2)
    assert_array_equal(y, x.sum(1) + 9 * 128)
    assert "resize_strips" in fired(total)


@pytest.mark.parametrize(
    ("each", "expected"),
    [
        ("T::store(y.add_offsets(at), v + lane.cast::<f32>(), live);", lambda x: x + np.arange(1024) % 128),
        ("T::store(y.add_offsets(at), v + start as f32, live);", lambda x: x + np.arange(1024) // 128 * 128),
        (
            "T::store(y.add_offsets(at), v - T::max(v), live);",
            lambda x: x - x.reshape(8, 128).max(1).repeat(128),
        ),
        (
            "total += T::sum(v); T::store(y.add_offsets(at), total, live);",
            lambda x: x.cumsum()[127::128].repeat(128),
        ),
    ],
)
def test_a_loop_that_depends_on_its_strips_keeps_them(launch, each, expected):
    strict, x, y = kernel(strips(each, SUM["before"])), integers(1024), integers(1024)
    launch(strict, 1, x, y, 1024, 1)
    assert_array_equal(y, expected(x))
    assert "resize_strips" not in fired(strict)


def test_a_loop_that_feeds_itself_through_overlapping_arguments_stays_whole(launch):
    copy, memory = kernel(strips(COPY)), np.zeros(1024 + 128, np.float32)
    launch(copy, 1, memory[:1024], memory[128:], 1024, 1)
    assert_array_equal(memory, np.arange(9).repeat(128))
    assert not {"resize_strips", "split_loops"} & fired(copy)


def test_a_short_loop_is_narrowed_and_its_programs_merged(launch):
    compiled = plan_for(strips(COPY), (500_000,), n=49, lines=0)
    assert "takes 64 elements, not 128" in remarks(compiled)
    assert "16 programs along grid axis X run as one" in remarks(compiled)
    copy, x, y = kernel(strips(COPY), eager=False), integers(9001, 49), integers(9001, 49)
    launch(copy, 9001, x, y, 49, 0)
    assert_array_equal(y, x + 1)
    assert {"resize_strips", "merge_programs"} <= fired(copy)


def test_a_small_launch_and_an_unoptimised_one_run_as_written():
    for compiled in (
        plan_for(DOUBLE, (8,), n=1024),
        plan_for(DOUBLE, (2**19,), options=Options(optimize=False), n=2**26),
    ):
        assert [step.grid for step in compiled.variant.plan.steps] == [tuple(map(expr.grid, range(3)))]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (DOUBLE, 0),
        (TOTAL, 0),
        (strips(COPY), 64),
        (strips(COPY), 20_000),
        (strips(**SUM, after="T::store(y.add_offsets(line), total);", at=COLUMNS), 256),
    ],
)
def test_sweeping_a_length_makes_few_variants(text, lines):
    function, variants = function_of(text), []
    lengths = {round(1.3**power) + nudge for power in range(53) for nudge in (0, 1, 2, 3)}
    for n in sorted(length for length in lengths if length * max(lines, 1) < 2**30):
        leaves = leaves_for(function, (lines or cdiv(n, 128),), n=n, lines=lines)
        if not any(
            v.variant.plan.admits(leaves) and not any(expr.holds(f, leaves) for f in v.refused)
            for v in variants
        ):
            variants.append(Job(function).plan(judge_by_launch(leaves)))
    assert 2 <= len(variants) <= 8


def test_a_strided_access_of_merged_programs_is_walked_along_its_lanes(launch):
    body = BLOCK + "T::store(y.add_offsets(i), T::load(x.add_offsets(2 * i + 1), live), live);"
    odd, x, y = kernel(source("x: *f32, y: *f32, n: i32", body)), integers(2000), integers(1000)
    launch(odd, 8, x, y, 1000)
    assert_array_equal(y, x[1::2])
    assert "orient_accesses" in fired(odd)


def test_a_full_block_is_merged_only_if_its_mask_leaves_little_of_it():
    body = """let (row, lane) = (T::program_id(Axis::X), T::arange(0, 1024));
    T::store(y.add_offsets(row), T::sum(T::load(x.add_offsets(row * n + lane), Some(lane.lt(n)))));"""
    text = source("x: *f32, y: *f32, n: i32", body)
    assert ["merge_programs" in plan_for(text, (10**5,), n=n).variant.plan.passes for n in (49, 900)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("lines", "n"), [(64, 400_000), (64, 400_001), (500_000, 48), (500_000, 49), (50_000, 301)]
)
def test_a_package_has_the_code_that_a_large_launch_would_compile(lines, n):
    job = Job(function_of(strips(COPY)))
    leaves = leaves_for(job.function, (lines,), n=n, lines=lines)
    plans = [job.plan(judge).variant.plan for judge in job.ladder()]
    assert (
        next(plan for plan in plans if plan.admits(leaves)).steps
        == job.plan(judge_by_launch(leaves)).variant.plan.steps
    )


@pytest.mark.parametrize(
    ("call", "factor", "is_masked"),
    [
        ("T::atomic_add(y + i % 7, T::where_(v > 0.0, v, 0.0), live);", lambda x: x * (x > 0), True),
        ("T::atomic_add(y + i % 7, T::where_(v > 0.0, 0.0, v), live);", lambda x: x * (x <= 0), True),
        (
            "T::atomic_add(y + i % 7, T::where_(v > 0.0, v, 1.0), live);",
            lambda x: np.where(x > 0, x, 1),
            False,
        ),
    ],
)
def test_lanes_that_would_add_zero_are_masked_off(launch, call, factor, is_masked):
    add = kernel(source("x: *f32, y: *f32, n: i32", BLOCK + "let v = T::load(x + i, live);" + call))
    x, y = integers(300), np.zeros(7, np.float32)
    launch(add, 3, x, y, 300)
    assert_array_equal(y, np.bincount(np.arange(300) % 7, factor(x)))
    assert ("skip_zero_atomics" in fired(add)) == is_masked


def test_a_long_row_that_is_read_twice_takes_wider_strips(launch):
    again = """for start in (0..n).step_by(128) {
        let j = start + T::arange(0, 128);
        T::store(y + (line * n + j), T::load(x + (line * n + j), Some(j < n)) - total, Some(j < n));
    }"""
    text, x = strips(**SUM, after=again), integers(3, 5000)
    launch(kernel(text, eager=False), 3, x, y := np.zeros_like(x), 5000, 3)
    assert_array_equal(y, x - x.sum(1, keepdims=True))
    widths = [remarks(plan_for(each, (9000,), n=5000, lines=0)) for each in (text, strips(COPY))]
    assert ["takes 4096 elements" in each for each in widths] == [True, False]
