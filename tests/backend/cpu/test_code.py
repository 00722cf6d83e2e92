"""What the lowering makes, as opposed to what that computes."""

import re
import threading

import numpy as np
import pytest

from teenyc.ir.native import ANY_THREADS, IN_ORDER
from teenyc.ir.opcodes import DERIVATIVE_MARKS, Opcode
from tests.backend.cpu.kernels import compiled_for, native

CHAIN = """
let i = T::program_id(Axis::X) * 1024 + T::arange(0, 1024);
let v = T::load(x + i, Some(i.lt(n)));
T::store(y + i, T::sqrt(v * v + 1.0) * v - 3.0, Some(i.lt(n)));
"""


def test_every_op_has_a_lowering_or_a_reason():
    from teenyc.backend.cpu.lowering import CONTROL, LOWERINGS

    lowered_by_a_pass = {code for code in Opcode if "descriptor" in code} | {Opcode.SLICE, Opcode.CONCAT}
    assert set(Opcode) - set(LOWERINGS) - set(CONTROL) == lowered_by_a_pass | {
        Opcode.INLINE_ASM,
        *DERIVATIVE_MARKS,
    }


@pytest.mark.parametrize(
    "name, root",
    [("x86-64-v4", r"vsqrtps.*%zmm"), ("x86-64-v3", r"vsqrtps.*%ymm"), ("aarch64", r"fsqrt\s+v\d+\.4s")],
)
def test_a_chain_is_in_whole_vectors_and_stores_only_what_it_loaded(name, root):
    binary, texts = compiled_for(name, "x: *f32, y: *f32, n: i32", CHAIN, n=4000)
    assert re.search(root, texts["asm"]) and not re.search(r"vsqrtss|fsqrt\s+s", texts["asm"])
    assert 4096 <= binary.scratch_bytes < 2 * 4096


def test_the_workspace_of_a_long_kernel_is_used_again():
    step = "v = v - T::sum(v, Some(0), true);"
    body = f"""let i = T::reshape(T::arange(0, 4096), &[64, 64]); let mut v = T::load(x + i);
    {step * 20} T::store(x + i, v);"""
    assert compiled_for("x86-64-v3", "x: *f32", body)[0].scratch_bytes < 4 * 4 * 4096


def test_the_largest_tiles_run_on_a_small_stack():
    double = native(
        "x: *f64",
        """let i = T::reshape(T::arange(0, 65536), &[256, 256]);
        let mut v = T::load(x + i);
        for _ in 0..3 { v = T::trans(v) + v; }
        T::store(x + i, v);""",
    )
    x = np.arange(65536.0).reshape(256, 256)
    expected = 4 * (x + x.T)
    double[(1,)](x.copy())
    previous = threading.stack_size(128 * 1024)
    try:
        (thread := threading.Thread(target=double[(1,)], args=(x,))).start()
    finally:
        threading.stack_size(previous)
    thread.join()
    np.testing.assert_array_equal(x, expected)


def test_a_long_chain_of_indices_that_is_used_all_along_takes_code_in_step():
    def lines(count):
        body = "let mut i = T::arange(0, 64);" + "i = i * 3 + n; T::store(y + (i & 63), i);" * count
        return compiled_for("x86-64-v3", "y: *i32, n: i32", body, n=1)[1]["llir"].count("\n")

    assert lines(60) < 3.5 * lines(20)


@pytest.mark.parametrize(
    "body, threads",
    [
        ("T::atomic_add(x, 1);", ANY_THREADS),
        ("T::atomic_add(x, 1); T::atomic_max(y, 1);", ANY_THREADS),
        ("T::atomic_add(x, 1); T::atomic_max(x, 5);", IN_ORDER),
        ("T::atomic_xchg(x, T::program_id(Axis::X));", IN_ORDER),
        ("T::store(y + T::atomic_add(x, 1), T::program_id(Axis::X));", IN_ORDER),
        ('T::device_print("x", T::load(x));', IN_ORDER),
    ],
)
def test_programs_run_in_order_if_their_order_could_show(body, threads):
    assert compiled_for("x86-64-v3", "x: *i32, y: *i32", body)[0].threads == threads
