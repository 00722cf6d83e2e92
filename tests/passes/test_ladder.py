"""The variant that a package picks for a launch, beside the one that `load` would build for it."""

import functools
import random
import re

import pytest

from benchmarks import profiles
from teenyc.driver import Job
from teenyc.ir import expr
from teenyc.ir.analysis.structure import Structure
from teenyc.ir.options import Options
from teenyc.passes.shared.facts import judge_by_launch
from teenyc.passes.shared.variant_costs import bulk_of
from teenyc.passes.shared.vector_widths import VectorWidths
from tests.backend.triton.test_vector_widths import COLUMNS, ROWS, N, random_index
from tests.passes.harness import OWN_TILES, function_of, leaves_for, source

# Each program takes every `workers`-th tile, with pointers that the loop moves along.
DEALT = source(
    "a: *f16, b: *f16, c: *f16, tiles: i32, n: i32, k: i32, workers: i32",
    """let mut tile = T::program_id(Axis::X);
    let (lane, down) = (T::arange(0, 64), T::expand_dims(T::arange(0, 64), 1));
    while tile < tiles {
        let (mut left, mut right) = (a + ((tile * 64 + down) * k + lane), b + (down * n + lane));
        let mut sum = T::zeros::<f32>(&[64, 64]);
        for _ in 0..k / 64 {
            sum = T::dot(T::load(left), T::load(right), Some(sum), InputPrecision::TF32);
            (left, right) = (left + 64, right + 64 * n);
        }
        T::store(c + ((tile * 64 + down) * n + lane), sum.cast::<f16>());
        tile += workers;
    }""",
)
# Sums rows that a table points to.
LOOKED_UP = source(
    "table: *i32, rows: *f16, y: *f32, width: i32",
    """let (p, lane) = (T::program_id(Axis::X), T::arange(0, 128));
    let mut sum = T::zeros::<f32>(&[32, 128]);
    for step in 0..width / 8 {
        let slot = step * 32 + T::arange(0, 32);
        let row = T::load(table + p * width + slot / 4) * 4 + slot % 4;
        sum += T::load(rows + (T::expand_dims(row, 1) * 128 + lane)).cast::<f32>();
    }
    T::store(y + p * 128 + lane, T::sum(sum, Some(0)));""",
)
LINEAR = source(
    "x: *f16, w: *f16, bias: *f32, y: *f32, m: i32, n: i32, k: i32, x_row: i32, w_row: i32",
    """let (row, column) = (T::program_id(Axis::X) * 64, T::program_id(Axis::Y) * 64);
    let xs = T::make_tensor_descriptor(x, &[m, k], &[x_row, 1], &[64, 64]);
    let ws = T::make_tensor_descriptor(w, &[n, k], &[w_row, 1], &[64, 64]);
    let ys = T::make_tensor_descriptor(y, &[m, n], &[n, 1], &[64, 64]);
    let mut sum = T::zeros::<f32>(&[64, 64]);
    for at in (0..k).step_by(64) {
        let right = T::trans(T::load_tensor_descriptor(ws, &[column, at]));
        sum = T::dot(T::load_tensor_descriptor(xs, &[row, at]), right, Some(sum), InputPrecision::TF32);
    }
    let lane = column + T::arange(0, 64);
    T::store_tensor_descriptor(ys, &[row, column], sum + T::load(bias + lane, Some(lane < n)));""",
)
# A program for each column.
COLUMNS_OF = source(
    "x: *f32, y: *f32, rows: i32, columns: i32",
    """for at in (0..rows).step_by(128) {
        let row = at + T::arange(0, 128);
        let place = row * columns + T::program_id(Axis::X);
        T::store(y + place, T::load(x + place, Some(row < rows)) * 2.0, Some(row < rows));
    }""",
)
SQUARE = {"m": 4096, "n": 4096, "k": 4096, "x_row": 4096, "w_row": 4096}


@functools.cache
def packaged(text):
    job = Job(
        function_of(text), Options(disabled=frozenset() if text == COLUMNS_OF else OWN_TILES), as_ptx=True
    )
    return job, job.ladder()


def launch_of(text, grid, skewed=(), **scalars):
    leaves = leaves_for(packaged(text)[0].function, grid, **scalars)
    return leaves | {expr.address(name): leaves[expr.address(name)] + 4 for name in skewed}


def picked(job, judges, leaves):
    return next(judge for judge in judges if job.plan(judge).variant.plan.admits(leaves))


def both(text, leaves):
    """The judges of the package's variant, and of `load`'s."""
    job, judges = packaged(text)
    return job, picked(job, judges, leaves), judge_by_launch(leaves)


def instructions(job, judge):
    """Those that move global memory, or multiply on tensor cores."""
    ptx = "".join(binary.image.decode() for binary in job.compile(judge).variant.binaries)
    return profiles.instructions(ptx)


@pytest.mark.parametrize(
    ("text", "scalars", "skewed"),
    [
        (DEALT, {"tiles": 1001, "n": 64, "k": 4096, "workers": 131}, []),
        (LOOKED_UP, {"width": 257}, ["table"]),
    ],
    ids=["dealt", "looked_up"],
)
def test_what_widens_no_access_is_not_asked_for(text, scalars, skewed):
    job, package, load = both(text, launch_of(text, (131,), skewed, **scalars))
    assert package is packaged(text)[1][0]
    found = instructions(job, package)
    assert found == instructions(job, load)
    assert any(".v4" in name or "cp.async.cg" in name for name in found)


@pytest.mark.parametrize(
    ("changes", "skewed", "by_tma"),
    [
        ({}, [], "x w y"),
        ({"m": 4095}, ["bias"], "x w y"),
        ({"n": 4095}, [], "x w"),
        ({}, ["y", "bias"], "x w"),
        ({}, ["x"], "w y"),
        ({"x_row": 4097}, [], "w y"),
    ],
)
def test_a_missed_fact_costs_only_the_descriptor_that_needed_it(changes, skewed, by_tma):
    job, *judges = both(LINEAR, launch_of(LINEAR, (64, 64), skewed, **SQUARE | changes))
    for judge in judges:
        assert [each.base for each in job.plan(judge).variant.plan.descriptors] == by_tma.split()


def test_buffers_that_overlap_keep_their_vectors():
    leaves = launch_of(DEALT, (132,), tiles=1024, n=64, k=4096, workers=132)
    job, package, _ = both(DEALT, leaves | {expr.address("c"): leaves[expr.address("a")] + 1024})
    assert "cp.async.cg.shared.global" in instructions(job, package)


@pytest.mark.parametrize(
    ("rows", "columns"), [(200_000, 256), (200_001, 255), (200_001, 13), (200_001, 3), (500, 4099), (20, 20)]
)
@pytest.mark.parametrize("skewed", [[], ["x", "y"]])
def test_odd_sizes_and_offsets_get_the_grid_of_their_size(rows, columns, skewed):
    leaves = launch_of(COLUMNS_OF, (columns,), skewed, rows=rows, columns=columns)
    job, *judges = both(COLUMNS_OF, leaves)
    package, load = (
        [(step.grid, step.num_warps) for step in job.plan(judge).variant.plan.steps] for judge in judges
    )
    assert package == load


@pytest.mark.parametrize("text", [DEALT, LOOKED_UP, LINEAR, COLUMNS_OF], ids=range(4))
def test_no_variant_is_out_of_reach_and_the_last_takes_any_launch(text):
    job, judges = packaged(text)
    guards = [set(job.plan(judge).variant.plan.guard) for judge in judges]
    assert not guards[-1]
    assert not any(earlier <= guard for index, guard in enumerate(guards) for earlier in guards[:index])


def test_many_pointers_do_not_make_a_long_ladder():
    names = [f"p{index}" for index in range(40)]
    total = " + ".join(f"T::load({name} + i)" for name in names)
    body = f"let i = T::program_id(Axis::X) * 1024 + T::arange(0, 1024); T::store(y + i, {total});"
    job, judges = packaged(source(", ".join(f"{name}: *f16" for name in ["y", *names]), body))
    bulks = [bulk_of(job.plan(judge).variant) for judge in judges]
    assert 3 < len(bulks) <= 6
    assert sum(bulks) < 4 * bulks[-1]


def random_launch(rng):
    rows, columns = (
        rng.choice(sizes) + rng.randrange(2) for sizes in ([8, 500, 200_000], [2, 12, 256, 4096])
    )
    return launch_of(COLUMNS_OF, (columns,), rng.sample("xy", rng.randrange(3)), rows=rows, columns=columns)


def test_a_recorded_variant_takes_the_launches_that_load_would_give_it_and_no_others():
    rng, (job, usual) = random.Random(0), packaged(COLUMNS_OF)
    recorded = [random_launch(rng) for _ in range(12)]
    judges = job.ladder(launches=recorded)
    assert judges[-len(usual) :] == usual
    ahead, caught = judges[: -len(usual)], 0
    for leaves in recorded + [random_launch(rng) for _ in range(40)]:
        takers = [judge for judge in ahead if job.plan(judge).variant.plan.admits(leaves)]
        assert takers or leaves not in recorded
        for judge in takers:
            own, wanted = (job.plan(each).variant.plan for each in (judge, judge_by_launch(leaves)))
            assert own._replace(guard=()) == wanted._replace(guard=())
            caught += leaves not in recorded
    assert 0 < caught < 40


def test_triton_moves_no_wider_vectors_than_are_predicted():
    """Else a package would do without a fact that `load` gains by. One in hundreds cancels, as `a ^ b ^ a` does."""
    exact = 0
    for seed in range(20):
        rng = random.Random(seed)
        index, _ = random_index(rng, "cccrn", rng.randint(1, 3))
        row, _ = random_index(rng, "rrn", rng.randint(1, 3))
        offsets, mask = rng.choice([(index, "true"), (f"{row} + c", "true"), ("r * n + c", f"({index}) < n")])
        body = f"""let c = T::expand_dims(T::arange(0, {COLUMNS}), 0);
        let r = T::expand_dims(T::arange(0, {ROWS}), 1);
        T::store(y + (T::zeros::<i32>(&[{ROWS}, {COLUMNS}]) + {offsets}), 1, Some({mask}));"""
        job = Job(
            function := function_of(source("y: *u8, n: i32", body)), Options(optimize=False), as_ptx=True
        )
        variant = job.compile(judge_by_launch(leaves_for(function, (1,), n=N))).variant
        stores = re.findall(r"st\.global(?:\.v(\d))?\.b(\d+)", variant.binaries[0].image.decode())
        actual = max((int(count or 1) * int(bits) // 8 for count, bits in stores), default=1)
        predicted = max(VectorWidths(Structure(variant.functions[0]), 128).given({}).values(), default=1)
        assert actual <= predicted, f"{offsets} under {mask}"
        exact += actual == predicted
    assert exact > 15
