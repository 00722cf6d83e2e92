"""Ops about the grid, and those that only inform the compiler or the user."""

import ctypes
import re

import numpy as np
import pytest

import teenyc
from tests.devices import launch_on_cpu, launch_on_gpu
from tests.edges import edge_values
from tests.ops.harness import Case, check, exact

GRID = """
#[kernel]
pub fn ids<T: Triton>(out: T::Pointer<i32>) {
    let (x, y, z) = (T::program_id(Axis::X), T::program_id(Axis::Y), T::program_id(Axis::Z));
    let (nx, ny, nz) = (T::num_programs(Axis::X), T::num_programs(Axis::Y), T::num_programs(Axis::Z));
    let digits = T::full(&[1], nz * 1000 + z * 100 + y * 10 + x);
    T::store(out.add_offsets(T::arange(0, 1) + (z * ny + y) * nx + x), digits);
}

#[kernel]
pub fn swizzled<T: Triton>(out: T::Pointer<i32>, group: i32) {
    let (i, j) = (T::program_id(Axis::X), T::program_id(Axis::Y));
    let (rows, columns) = (T::num_programs(Axis::X), T::num_programs(Axis::Y));
    let (row, column) = T::swizzle2d(i, j, rows, columns, group);
    T::store(out.add_offsets(T::arange(0, 1) + row * columns + column), T::full(&[1], i * columns + j));
}
"""


def test_program_ids(launch):
    out = np.zeros((2, 3, 5), np.int32)
    launch(teenyc.loads(GRID).ids, (5, 3, 2), out)
    np.testing.assert_array_equal(
        out, np.fromfunction(lambda z, y, x: 2000 + 100 * z + 10 * y + x, out.shape)
    )


def test_swizzle_runs_down_each_group_of_rows(launch):
    out = np.zeros((5, 3), np.int32)
    launch(teenyc.loads(GRID).swizzled, (5, 3), out, 3)
    assert out.tolist() == [[0, 3, 6], [1, 4, 7], [2, 5, 8], [9, 11, 13], [10, 12, 14]]


def test_scalar_cdiv_is_a_true_ceiling(launch):
    cases = [
        Case("T::cdiv(top, 2)", 2**30, "i32"),
        Case("T::cdiv(-seven, 2)", -3, "i32"),
        Case("T::cdiv(seven, -2)", -3, "i32"),
        Case("T::cdiv(-8, -seven)", 2, "i32"),
        Case("T::cdiv(0, seven)", 0, "i32"),
    ]
    check(launch, cases, top=np.int32(2**31 - 1), seven=np.int32(7))


def test_true_hints_and_assertions_change_nothing(launch):
    source = np.arange(1024, dtype=np.float32)
    setup = """
        let i = T::arange(0, 512) + start;
        T::assume(i.ge(0));
        T::assume(start > 0);
        T::device_assert(i.lt(1024), "inside", None);
        T::device_assert(i.lt(40), "only where unmasked", Some(i.lt(35)));
        T::static_assert(2 > 1, "arithmetic");
        T::debug_barrier();
    """
    loads = {
        "source.add_offsets(T::max_contiguous(T::multiple_of(i, &[16]), &[16]))": source[32:544],
        "T::multiple_of(source.add_offsets(i), &[16])": source[32:544],
        "source.add_offsets(T::max_constancy(i / 8, &[8]))": np.repeat(source[4:68], 8),
    }
    cases = [Case(f"T::load({pointers})", expected, "f32") for pointers, expected in loads.items()]
    check(launch, cases, setup=setup, pointers={"source": source}, start=np.int32(32))


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("T::assume(x.gt(0));", teenyc.KernelFault, "false assumption"),
        ('T::device_assert(x.gt(0), "x is positive", None);', teenyc.KernelFault, "x is positive"),
        ("let x = T::multiple_of(x, &[4]);", teenyc.KernelFault, "-3 is not a multiple of 4"),
        ("let x = T::max_contiguous(x, &[4]);", teenyc.KernelFault, "7 is not contiguous"),
        ("let x = T::max_constancy(x, &[2]);", teenyc.KernelFault, "-2 is not constant"),
        ('T::static_assert(1 > 2, "one is larger");', teenyc.CompileError, "one is larger"),
    ],
)
def test_false_promises_are_errors_on_the_cpu(statement, error, message):
    x = np.array([-3, -2, 7, 8], np.int32)
    with pytest.raises(error, match=message):
        check(launch_on_cpu, [Case("x", x, "i32")], setup=statement, x=x)


def test_printing(launch, capfd):
    setup = """
        T::static_print("while compiling");
        T::device_print("counts:", counts, false);
        T::device_print("bits:", counts, true);
        T::device_print("reals:", reals, false);
    """
    counts = np.array([-7, 255], np.int32)
    check(launch, [Case("counts", counts, "i32")], setup=setup, counts=counts, reals=np.float32([1.5, -2.25]))
    ctypes.CDLL(None).fflush(None)  # The CUDA driver prints through C's buffers.
    out, err = capfd.readouterr()
    for prefix, number in [("counts", "-7"), ("counts", "255"), ("bits", "0x000000ff"), ("reals", "-2.25")]:
        assert re.search(rf"{prefix}:+ *{number}", out)
    assert "while compiling" in err


ASSEMBLY = [
    'T::inline_asm_elementwise::<u32>("popc.b32 $0, $1;", "=r,r", true, 1, x)',
    'T::inline_asm_elementwise::<u32>("sub.u32 $0, $1, $2;", "=r,r,r", false, 1, (x, s))',
    'T::inline_asm_elementwise::<u8>("not.b32 $0, $1;", "=r,r", true, 4, bytes)',
    'T::inline_asm_elementwise::<i32>("mov.s32 $0, 41;", "=r", true, 1)',
]


def check_assembly(launch):
    x, bytes_ = edge_values("u32"), np.tile(edge_values("u8"), 32)
    expected = [(np.bitwise_count(x), "u32"), (exact(x) - 9, "u32"), (~bytes_, "u8"), (41, "i32")]
    cases = [Case(source, *result) for source, result in zip(ASSEMBLY, expected, strict=True)]
    check(launch, cases, x=x, bytes=bytes_, s=np.uint32(9))


@pytest.mark.gpu
def test_inline_assembly():
    check_assembly(launch_on_gpu)


def test_inline_assembly_is_refused_on_the_cpu():
    with pytest.raises(teenyc.CompileError, match="inline assembly cannot run on the CPU"):
        check_assembly(launch_on_cpu)
