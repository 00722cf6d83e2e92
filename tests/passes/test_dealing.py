"""The kernel that teenygrad launches tests its own facts, and deals its work out. Here the executor runs it."""

import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from teenyc.driver import ForeignLadder
from teenyc.ir import expr
from teenyc.ir.analysis.indices import Indices
from teenyc.ir.options import Options
from teenyc.passes.shared.reach import reaches_of_tiles
from tests.buffers import Guarded, element_strides
from tests.passes.drop_in import run_as_drop_in, watching_rungs
from tests.passes.harness import function_of, integers, source
from tests.passes.optimise.test_matmul import matmul
from tests.passes.optimise.test_streaming import COPY, strips


class DropIn:
    def __init__(self, text, eager=False, **options):
        with watching_rungs() as self.rungs:
            ladder = ForeignLadder(function_of(text), 90, Options(eager=eager, **options))
            (self.function,) = ladder.plan().variant.functions

    def passes(self, grid, *arguments):
        return self.rungs.taken(grid, *arguments).passes

    def launch(self, grid, *arguments):
        """Gives the passes that made the rung which ran."""
        run_as_drop_in(self.function, grid, *arguments)
        return self.passes(grid, *arguments)


drop_in = functools.cache(DropIn)

COUNT = source(
    "y: *i32, down: i32, pitch: i32, start: i32",
    """let x = T::program_id(Axis::X); let row = T::program_id(Axis::Z) * down + T::program_id(Axis::Y);
    T::atomic_add(y.add_offsets(start + row * pitch + x), row * T::num_programs(Axis::X) + x + 1);""",
)
SMALL_GRIDS = [(1, 1, 1), (3, 1, 1), (4, 1, 1), (5, 3, 1), (1, 1, 17), (7, 3, 5), (1, 64, 2), (257, 1, 1)]
LARGE_GRIDS = [(1584, 1, 1), (1585, 1, 1), (4097, 1, 1), (3, 911, 2), (129, 5, 26), (16901, 1, 1)]


@pytest.mark.parametrize("step", [1, -1], ids=["by a schedule", "as written"])
@pytest.mark.parametrize("grid", SMALL_GRIDS + LARGE_GRIDS, ids=str)
def test_each_program_s_work_is_done_once(grid, step):
    count, kernel = math.prod(grid), drop_in(COUNT, eager=grid in SMALL_GRIDS)
    y = np.zeros(count, np.int32)
    passes = kernel.launch(grid, y, grid[1], step * grid[0], 0 if step > 0 else count - grid[0])
    assert_array_equal(y.reshape(-1, grid[0])[::step].ravel(), np.arange(count) + 1)
    # No formula has a negative stride, and the last grid of three waves is too small to gain.
    assert ("schedule_formulas" in passes) == (step > 0 and grid != (1584, 1, 1))


BIAS = source(
    "x: *f32, bias: *f32, y: *f32, rows: i32, columns: i32",
    """let c = T::program_id(Axis::X);
    for t in 0..T::cdiv(rows, 128) {
        let r = T::arange(0, 128) + t * 128; let i = r * columns + c;
        T::store(y + i, T::load(x + i, Some(r < rows)) + T::load(bias + c), Some(r < rows));
    }""",
)


@pytest.mark.parametrize(
    ("rows", "columns", "programs", "skew", "is_reshaped"),
    [(700, 12, 12, 0, True), (701, 3, 3, 1, True), (700, 12, 5, 0, False), (100, 12, 12, 0, False)],
    ids=["regular", "odd", "a grid that is too small", "a small launch"],
)
def test_programs_that_each_had_a_column_share_rows(rows, columns, programs, skew, is_reshaped):
    memory = Guarded()
    x, bias, y = integers(rows, columns), integers(columns), memory.output(rows, columns, skew=skew)
    y[:] = 7
    passes = drop_in(BIAS).launch((programs,), x, bias, y, rows, columns)
    assert_array_equal(y, np.where(np.arange(columns) < programs, x + bias, 7))
    assert ("schedule_formulas" in passes) == is_reshaped
    memory.check()


@pytest.mark.parametrize(("k", "skew", "order"), [(64, 0, "C"), (30, 0, "C"), (64, 1, "C"), (64, 0, "F")])
@pytest.mark.parametrize("keeps_tiles", [False, True])
def test_a_matmul_is_right_whatever_its_operands_are_like(k, skew, order, keeps_tiles):
    memory = Guarded()
    a, b, c = memory.output(70, k, skew=skew), np.asarray(integers(k, 64), order=order), memory.output(70, 64)
    a[:] = integers(70, k)
    kernel = drop_in(matmul(), True, disabled=frozenset(["schedule_formulas"] * keeps_tiles))
    passes = kernel.launch((2,), a, b, c, 70, 64, k, *element_strides(a, b))
    assert_array_equal(c, a @ b)
    assert ("schedule_formulas" in passes) == (not keeps_tiles and order == "C")
    memory.check()


def window(index, mask):
    return source(
        "x: *f32, y: *f32, n: i32",
        f"""let row = T::program_id(Axis::X); let j = T::arange(0, 16); let i = j - 2; let live = j < n + 4;
        let v = T::load(x + (row * n + {index}), Some(live & {mask}));
        T::store(y + (row * (n + 4) + j), v, Some(live));""",
    )


@pytest.mark.parametrize(
    "text",
    [
        window("i", "(i >= 0) & (i < n)"),
        window("T::where_(i < 0, -i, T::where_(i < n, i, 2 * n - 2 - i))", "live"),
    ],
    ids=["padded", "reflected"],
)
@pytest.mark.parametrize(("start", "is_apart"), [(150, True), (149, False), (30, True), (31, False)])
def test_buffers_may_lie_end_to_end_but_not_share_an_element(text, start, is_apart):
    memory = np.zeros(300, np.float32)  # `x` has 5 rows of 10, and `y` 5 of 14.
    passes = drop_in(text, True).passes((5,), memory[100:], memory[start:], 10)
    assert ("schedule_formulas" in passes) == is_apart


def test_what_is_gathered_may_lie_anywhere_so_programs_are_only_merged():
    text = source(
        "x: *f32, at: *i32, y: *f32",
        "let p = T::program_id(Axis::X); T::store(y + p, T::load(x + T::load(at + p)));",
    )
    x, at, y = integers(9), np.arange(3000, dtype=np.int32) % 9, np.zeros(3000, np.float32)
    assert "merge_programs" in drop_in(text).launch((3000,), x, at, y)
    assert_array_equal(y, x[at])


@pytest.mark.parametrize(
    ("start", "n", "is_apart"),
    [(1024, 1024, True), (0, 1024, True), (1020, 1024, False), (0, 2**31 - 1, False)],
)
def test_own_tiles_lose_their_barriers_by_how_far_the_kernel_reaches(start, n, is_apart):
    memory = np.zeros(2048, np.float32)
    passes = drop_in(strips(COPY), optimize=False).passes((1,), memory, memory[start:], n, 1)
    assert ("order_memory" not in passes) == is_apart


@pytest.mark.parametrize(("half", "extent"), [(4, 8), (50, 100), (50 - 2**31, 100)])
def test_the_reach_of_a_mask_is_that_of_its_wrapped_bound(half, extent):
    body = "let i = T::arange(0, 128); T::store(y + i, 1.0, Some(i < half + half));"
    reach = reaches_of_tiles(Indices(function_of(source("y: *f32, half: i32", body))), 1)["y"]
    assert [expr.evaluate(each, {expr.arg("half"): half}) for each in reach] == [0, extent, 1]


def test_a_kernel_that_moves_one_whole_block_tests_nothing():
    body = """let i = T::program_id(Axis::X) * 128 + T::arange(0, 128);
    T::store(y + i, T::load(x + i, Some(i < n)), Some(i < n));"""
    function = drop_in(source("x: *f32, y: *f32, n: i32", body)).function
    assert not any(op.regions for op in function.walk())


def test_programs_that_wait_for_one_another_all_stay():
    body = """let p = T::program_id(Axis::X);
    if p % 2 == 0 {
        while T::atomic_add(turn.add_offsets(0), 0) != p {}
        T::store(y + p, 1.0);  T::atomic_add(turn.add_offsets(0), 2);
    }"""
    assert not drop_in(source("turn: *i32, y: *f32", body), True).rungs.reshaped


def test_a_window_that_a_loop_clips_from_above_is_known_to_be_whole():
    """`taps` is the lesser of 2 and the rows that are left, which is 2 for every program of this launch."""
    body = """let pair = T::program_id(Axis::X); let i = T::arange(0, 4);
    let mut taps = rows - 2 * pair;
    while taps > 2 { taps -= 1; }
    for tap in 0..taps * 2 { T::atomic_add(y + pair * 16 + tap * 4 + i, T::load(x + pair * 4 + i)); }"""
    kernel = drop_in(source("x: *f32, y: *f32, rows: i32", body), eager=True)
    for rows in (10, 9):
        x, y = integers(5, 1, 4), np.zeros((5, 4, 4), np.float32)
        passes = kernel.launch((5,), x, y, rows)
        assert_array_equal(y, x * (np.arange(20) < 2 * rows).reshape(5, 4, 1))
        assert ("schedule_formulas" in passes) == (rows == 10)
