"""Inline assembly is part of a formula only if it is plain arithmetic."""

import pytest

from tests.passes.harness import plan_for, remarks, source


@pytest.mark.parametrize(
    ("ptx", "is_raised"),
    [
        ("tanh.approx.f32 $0, $1;", True),
        ("mul.sat.f32 $0, $1, $1;", True),
        ("cvt.rn.f32.u32 $0, %laneid;", False),
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", False),
        ("neg.f32 $0, $1; shfl.sync.bfly.b32 $0, $0, 1, 31, -1;", False),
    ],
)
def test_which_assembly_is_raised(ptx, is_raised):
    body = f"""let i = T::program_id(Axis::X) * 128 + T::arange(0, 128);
    let value = T::inline_asm_elementwise::<f32>("{ptx}", "=f,f", true, 1, T::load(x + i, Some(i < n)));
    T::store(y + i, value, Some(i < n));"""
    said = remarks(plan_for(source("x: *f32, y: *f32, n: i32", body), (2**13,), n=2**20))
    assert ("y[i] = inline_asm(x[i])" in said, "it uses `inline_asm`" in said) == (is_raised, not is_raised)
