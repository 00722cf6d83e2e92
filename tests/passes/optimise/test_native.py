"""The passes that only a CPU's plan has."""

import numpy as np
import pytest

from teenyc import KernelFault
from tests.backend.cpu.kernels import native
from tests.buffers import Guarded
from tests.passes.harness import fired, ir_of

ROWS = "x: *f32, y: *f32, rows: i32, columns: i32, pitch: i32"
DOUBLE_ROWS = """
let r = T::expand_dims(T::program_id(Axis::X) * 4 + T::arange(0, 4), 1);
for start in (0..columns).step_by(32) {
    let c = T::expand_dims(start + T::arange(0, 32), 0);
    let live = r.lt(rows) & c.lt(columns);
    T::store(y + r * pitch + c, T::load(x + r * pitch + c, Some(live)) * 2.0, Some(live));
}
"""


def test_masked_accesses_are_proved_for_buffers_that_just_hold_them():
    double, guarded = native(ROWS, DOUBLE_ROWS), Guarded()
    x, y = guarded.random(7, 45, padding=3), guarded.output(7, 45, padding=3)
    double[(2,)](x, y, 7, 45, 48)
    assert ir_of(double).count("inside=true") == 2
    np.testing.assert_array_equal(y, 2 * x)
    guarded.check()


@pytest.mark.parametrize(
    "sizes, element",
    [((8, 45, 45), 315), ((7, 46, 45), 315), ((7, 45, -45), -45), ((7, 45, 2**31 - 1), 2**31 - 1)],
)
def test_a_launch_that_does_not_fit_is_tested_and_faults(sizes, element):
    double, guarded = native(ROWS, DOUBLE_ROWS), Guarded()
    x, y = guarded.random(8, 46), guarded.output(7, 45)
    double[(2,)](x, y, 7, 45, 45)
    with pytest.raises(KernelFault, match=f"at element {element} of"):
        double[(2,)](x, y, *sizes)
    guarded.check()


def test_a_mask_on_an_index_that_wraps_proves_nothing():
    fill = native(
        "y: *f32, start: i32, n: i32",
        "let i = start + T::arange(0, 32); T::store(y + i, T::full::<f32>(&[32], 1.0), Some(i.lt(n)));",
    )
    with pytest.raises(KernelFault, match=f"element {-(2**31)} of"):
        fill[(1,)](np.zeros(8, np.float32), 2**31 - 4, 8)


@pytest.mark.parametrize("loop", ["for _ in 0..n", "while T::sum(total) < n as f32 * 32.0"])
def test_a_loop_carries_how_far_its_pointers_and_indices_have_moved(loop):
    walk = native(
        "x: *f32, y: *f32, n: i32, step: i32",
        f"""let mut i = T::arange(0, 32);
        let mut p = x + i;
        let mut total = T::zeros::<f32>(&[32]);
        {loop} {{ total = total + T::load(p); p = p + step; i = i - 2; }}
        T::store(y + i + 2 * n, total + T::load(p));""",
    )
    x, y = np.ones(160, np.float32), np.zeros(32, np.float32)
    x[120:152] = np.arange(32)
    walk[(1,)](x, y, 3, 40)
    assert "carry_offsets" in fired(walk)
    np.testing.assert_array_equal(y, 3 + np.arange(32))
