"""`#[warp_specialize]`. These are apart from the other tests, since a wrong barrier would hang the card."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from teenyc.driver import Job, compile_for_foreign_host
from teenyc.passes.shared.facts import judge_by_launch
from tests.passes.harness import function_of, integers, leaves_for, remarks, source

BY_DESCRIPTOR = """let cs = T::make_tensor_descriptor(c, &[m, n], &[n, 1], &[128, 128]);
    T::store_tensor_descriptor(cs, &[i, j], sum);"""
BY_POINTERS = """let (rows, columns) = (T::expand_dims(i + T::arange(0, 128), 1), j + T::arange(0, 128));
    let sum = T::maximum(sum + T::load(bias + columns, Some(columns < n)), 0.0);
    T::store(c + (rows * n + columns), sum, Some((rows < m) & (columns < n)));"""
OWN_TILE = "let (i, j) = (T::program_id(Axis::X) * 128, T::program_id(Axis::Y) * 128); {"
SEVERAL_TILES = "let i = T::program_id(Axis::X) * 128; #[warp_specialize] for j in (0..n).step_by(128) {"


def gemm(attributes="#[warp_specialize]", ending=BY_DESCRIPTOR, tiles=OWN_TILE, left="left"):
    body = f"""let xs = T::make_tensor_descriptor(a, &[m, k], &[k, 1], &[128, 64]);
    let ws = T::make_tensor_descriptor(b, &[n, k], &[k, 1], &[128, 64]);
    {tiles}
    let mut sum = T::zeros::<f32>(&[128, 128]);
    {attributes}
    for at in (0..k).step_by(64) {{
        let (left, right) = (T::load_tensor_descriptor(xs, &[i, at]), T::load_tensor_descriptor(ws, &[j, at]));
        sum = T::dot({left}, T::trans(right), Some(sum));
    }}
    {ending}
    }}"""
    return source("a: *f16, b: *f16, bias: *f32, c: *f32, m: i32, n: i32, k: i32", body)


def compiled(text, arch=90, **settings):
    function = function_of(text)
    judge = judge_by_launch(leaves_for(function, (64,), m=1024, n=1024, k=1024))
    result = Job(function, arch=arch, traced=True, **settings).compile(judge)
    assert not result.warnings
    return result, {trace.phase: trace.text for trace in result.trace}


KERNELS = {
    "by_descriptor": gemm("#[warp_specialize] #[stages(2)]"),
    "by_pointers": gemm(ending=BY_POINTERS),
    "several_tiles": gemm("", tiles=SEVERAL_TILES),
    "not_specialized": gemm(left="-left"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_product_is_right(launch, name):
    m, n, k = 200, 256, 456
    a, b, bias = integers(m, k, dtype=np.float16), integers(n, k, dtype=np.float16), integers(n)
    c = np.zeros((m, n), np.float32)
    launch(teenyc.loads(KERNELS[name]).k, (2, 1 if name == "several_tiles" else 2), a, b, bias, c, m, n, k)
    product = a.astype(np.float64) @ b.astype(np.float64).T
    expected = {"by_pointers": np.maximum(product + bias, 0), "not_specialized": -product}.get(name, product)
    assert_array_equal(c, expected)


@pytest.mark.parametrize("name", ["by_descriptor", "by_pointers", "several_tiles"])
def test_on_hopper_one_warp_group_loads_and_two_multiply(name):
    result, phases = compiled(KERNELS[name])
    (binary,) = result.variant.binaries
    loader, *multipliers = re.split(r"partition\d\(", phases["ttgir"])
    assert "async_tma_copy_global_to_local" in loader and "warp_group_dot" not in loader
    assert len(multipliers) == 2
    assert all(
        re.search(r"warp_group_dot.*(tt\.store|local_to_global)", each, re.DOTALL) for each in multipliers
    )
    assert f"memdesc<{2 if name == 'by_descriptor' else 4}x64x64xf16" in loader
    # The groups trade registers, and would wait for ever for ones that the program was not given.
    assert (binary.threads, binary.registers) == (384, 168)


@pytest.mark.parametrize("name", ["by_descriptor", "by_pointers"])
def test_the_second_group_s_rows_are_moved_once(name):
    """On the diagonal a tile's row is also its column, and both are among the offsets of its pointers."""
    ttgir = compiled(KERNELS[name].replace("let mut sum", "let j = i; let mut sum"))[1]["ttgir"]
    second = ttgir[ttgir.index("partition1(") :]
    moved = re.findall(r"(%\w+) = arith.addi %\w+, %c64_i32", second)
    uses = sum(len(re.findall(rf"{each}\b", second)) - 1 for each in moved)
    assert uses + second.count("start = 64") == 1


def test_blackwell_specializes_too():
    result, phases = compiled(KERNELS["by_descriptor"], 100)
    assert "ttg.warp_specialize(" in phases["ttgir"]
    assert result.variant.binaries[0].threads > 32 * result.variant.plan.steps[0].num_warps


@pytest.mark.parametrize(
    ("text", "arch", "reason"),
    [
        (gemm(), 80, "sm_80 cannot specialize warps"),
        (gemm(left="-left"), 90, "do not come straight from TMA"),
        (gemm("#[warp_specialize] #[stages(1)]"), 90, "one stage"),
        (gemm(ending="T::store(c + i, T::sum(sum));"), 90, "cannot divide the kernel's `reduce`"),
        (gemm(ending=BY_DESCRIPTOR + "T::store(bias + i, 1.0);"), 90, "does more than sum one tile"),
        (gemm(ending=BY_DESCRIPTOR + 'T::device_assert(n > 0, "n");'), 90, "`assert`"),
    ],
    ids=range(6),
)
def test_other_kernels_keep_their_warps_and_are_told_why(text, arch, reason):
    function = function_of(text)
    planned = Job(function, arch=arch).plan(
        judge_by_launch(leaves_for(function, (64,), m=1024, n=1024, k=1024))
    )
    assert re.search(f"specialize_warps: declined: .*{reason}", remarks(planned))
    assert "warp_specialize" not in planned.variant.plan.steps[0].ir


def test_a_limit_on_registers_comes_first():
    result, phases = compiled(gemm(), max_registers=200)
    assert "without specialized warps" in remarks(result) and "warp_specialize" not in phases["ttgir"]
    assert result.variant.binaries[0].threads == 32 * result.variant.plan.steps[0].num_warps


def test_a_foreign_host_gets_its_four_warps():
    assert compile_for_foreign_host(function_of(gemm()), 90, None).variant.binaries[0].threads == 128
