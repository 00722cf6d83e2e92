"""Each workaround fires on its trigger and keeps the meaning. tests/backend shows that each mends its fault."""

from pathlib import Path

import numpy as np
import pytest

import teenyc
from teenyc.driver import Job, Options
from teenyc.executor.buffers import Buffer
from teenyc.executor.run import run
from teenyc.ir.opcodes import Opcode
from teenyc.passes.pipeline import WITHOUT_TENSOR_CORES, WORKAROUNDS
from teenyc.passes.shared.facts import assume_nothing
from tests.passes.harness import function_of, integers, kernel, source
from tests.tools.command import succeed, write

N = 3
X = integers(1024)
LANES = np.arange(16)
A, B = X[:256].reshape(16, 16), X[256:512].reshape(16, 16)
PROLOGUE = """let i = T::arange(0, 16); let square = T::expand_dims(i, 1) * 16 + i;
let (a, b) = (T::load(x + square), T::load(x + 256 + square));"""


def dot(left, right, total="None", dtype="f32"):
    return f"T::dot::<{dtype}, f32>({left}, {right}, {total}, InputPrecision::IEEE)"


TRIGGERS = {
    "add_in_dots": (f"T::store(y + square, b + {dot('a', 'b')});", B + A @ B),
    "round_operands": (f"T::store(y + square, {dot('a', 'b').replace('IEEE', 'TF32Rounded')});", A @ B),
    "break_runs": ("T::store(y + i, T::load(x + (2 * i + i)));", X[3 * LANES]),
    "guard_divisors": ("T::store(y + i, T::load(x + i % n));", X[LANES % N]),
    "hide_constants": (
        "let mut k = 0; for _ in 0..n { if k > 0 { T::store(y + i, T::load(x + i) + k as f32); } k += 1; }",
        X[:16] + N - 1,
    ),
    "double_columns": (
        f"""let (left, right) = (T::load(x + T::arange(0, 512)), T::load(x + T::arange(0, 32)));
        let product = {dot("T::reshape(left, &[2, 16, 16], false)", "T::reshape(right, &[2, 16, 1], false)")};
        T::store(y + T::arange(0, 32), T::reshape(product, &[32], false));""",
        X[:512].reshape(2, 16, 16) @ X[:32].reshape(2, 16, 1),
    ),
    "hide_reshapes": (
        f"T::store(y + square, {dot('T::reshape(T::load(x + T::arange(0, 256)), &[16, 16], false)', 'b')});",
        A @ B,
    ),
    "hide_selects": (
        f"T::store(y + square, T::where_(a > 0.0, {dot('a', 'b')}, b));",
        np.where(A > 0, A @ B, B),
    ),
    "keep_carried": (
        "let mut k = 0; let mut t = i; while T::sum(t) > 0 { k += 1; t = i - k * n; } T::store(y, k as f32);",
        np.array([3]),  # 120 - 16 * 3 * 3 is the first sum below zero.
    ),
    "unpipeline": (
        'for k in 0..n { T::device_assert(k < 9, "few"); T::store(y + k, T::load(x + k)); }',
        X[:N],
    ),
    "widen_dots": (
        f"""let (a, b) = (T::cast::<f32, f16>(a, None, false), T::cast::<f32, f16>(b, None, false));
        T::store(y + square, {dot("a", "b", dtype="f16")});""",
        A @ B,
    ),
}


def text_of(name):
    return source("x: *f32, y: *f32, n: i32", PROLOGUE + TRIGGERS[name][0])


def for_triton(text, arch=100, disabled=()):
    job = Job(function_of(text), Options(optimize=False, disabled=frozenset(disabled)), arch, has_host=False)
    planned = job.plan(assume_nothing)
    return job.for_triton(planned, planned.variant.functions, [*WORKAROUNDS, *WITHOUT_TENSOR_CORES])


@pytest.mark.parametrize("name", [each.__name__ for each in (*WORKAROUNDS, *WITHOUT_TENSOR_CORES)])
def test_it_fires_says_so_and_keeps_the_meaning(name):
    compiled, (function,) = for_triton(text_of(name))
    assert name in compiled.variant.plan.passes
    assert any(remark.message.startswith(f"{name}: ") and remark.span for remark in compiled.remarks)
    assert name not in for_triton(text_of(name), disabled=[name])[0].variant.plan.passes

    for region in (region for op in list(function.walk()) for region in op.regions):
        region.ops = [op for op in region.ops if op.code is not Opcode.INLINE_ASM or op.attrs["asm"]]
    for op in function.walk():
        if "tf32" in op.attrs.get("asm", ""):  # Small whole numbers are their own nearest.
            op.code, op.attrs = Opcode.BITCAST, {}
    y, expected = np.zeros(256, np.float32), TRIGGERS[name][1].ravel()
    buffers = [
        Buffer(p.name, a.ctypes.data, p.dtype, 0, a.size)
        for p, a in zip(function.params, (X, y), strict=False)
    ]
    run(function, (1, 1, 1), [*buffers, N])
    np.testing.assert_array_equal(y[: expected.size], expected)


def test_a_plain_kernel_is_left_alone():
    compiled, functions = for_triton(source("x: *f32", "T::store(x + T::arange(0, 16), 1.0);"))
    assert functions == list(compiled.variant.functions)


@pytest.mark.parametrize(("row", "fires"), [("T::load(x + t * 16 + i)", False), ("i as f32", True)])
def test_a_row_that_the_loop_loads_is_no_accumulator(row, fires):
    body = f"{PROLOGUE} for t in 0..n {{ T::store(y + t * 256 + square, {dot('a', 'b')} + {row}); }}"
    compiled, _ = for_triton(source("x: *f32, y: *f32, n: i32", body))
    assert ("add_in_dots" in compiled.variant.plan.passes) == fires


def test_one_for_blackwell_spares_other_cards():
    assert "hide_selects" not in for_triton(text_of("hide_selects"), arch=90)[0].variant.plan.passes


def test_the_cpu_still_sees_a_division_by_zero():
    with pytest.raises(teenyc.KernelFault, match="by zero"):
        kernel(text_of("guard_divisors"))[1](X, np.zeros(16, np.float32), 0)


def test_dumps_remarks_and_inspect_show_them(tmp_path):
    path = write(tmp_path / "k.rs", text_of("guard_divisors"))
    said = succeed(
        "compile", path, "-O0", "--arch", "sm_90", "--remarks", "--dump-dir", tmp_path / "d", "-o", tmp_path
    )
    assert "guard_divisors: another divisor" in said.err
    assert "guard_divisors" in succeed("inspect", tmp_path / "k").out
    dumps = {each.name[3:]: each.read_text() for each in Path(tmp_path, "d/k/k/sm_90.1").iterdir()}
    assert (dumps["break_runs.ir"].count("select"), dumps["guard_divisors.ir"].count("select")) == (0, 1)
    assert not any("select" in each.read_text() for each in tmp_path.glob("k/*.ir"))
