"""`TF32Rounded`: each operand is rounded once, by TMA or in registers, and nothing else sees that."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.backend.triton.harness import compiled
from tests.devices import launch_on_gpu
from tests.passes.harness import kernel, source

F32, TF32 = 7, 11
"""The driver's types for a tensor map."""


def product(left="u", after="", precision="TF32Rounded"):
    """`y = a @ b.T`, and `z` is for a second use of a tile."""
    view = "T::make_tensor_descriptor({}, &[64, 64], &[64, 1], &[64, 64])"
    body = f"""let u = T::load_tensor_descriptor({view.format("a")}, &[0, 0]);
    let v = T::load_tensor_descriptor({view.format("b")}, &[0, 0]);
    let cells = T::expand_dims(T::arange(0, 64), 1) * 64 + T::arange(0, 64);
    T::store(y + cells, T::dot::<f32, f32>({left}, T::trans(v), None, InputPrecision::{precision}));
    {after}"""
    return source("a: *f32, b: *f32, y: *f32, z: *f32", body)


WAYS = {
    "loaded": (product(), [TF32, TF32]),
    "computed": (product("-u"), [F32, TF32]),
    "also stored": (product(after="T::store(z + cells, v);"), [TF32, F32]),
}


def maps_and_conversions(text, arch=90):
    result = compiled(text, arch)
    (ptx,) = (each.text for each in result.trace if each.phase == "ptx")
    return [each.data_type for each in result.variant.binaries[0].tensor_maps], ".tf32.f32 %" in ptx


@pytest.mark.parametrize("name", WAYS)
def test_tma_rounds_only_what_nothing_else_sees(name):
    text, types = WAYS[name]
    assert maps_and_conversions(text) == (types, F32 in types)


def test_other_precisions_and_cards():
    assert maps_and_conversions(product(precision="TF32")) == ([F32, F32], False)
    assert maps_and_conversions(product(), 80) == ([], True)
    assert maps_and_conversions(product(), 75) == ([], False)


@pytest.mark.gpu
@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", WAYS)
def test_each_operand_goes_to_the_nearest(name, optimize):
    """TF32 keeps 11 bits, so from 1024 to 2048 it has the whole numbers."""
    rng = np.random.default_rng(0)
    exact = (
        rng.integers(1024, 2047, (64, 64)) + rng.choice([0, 0.25, 0.4375, 0.5625, 0.75], (64, 64))
    ).astype("f4")
    exact[0] = np.uint32(0x7FFFFFFF).view("f4")  # Adding half a unit to this NaN's bits would give -0.
    expected, sign = np.rint(exact), -1 if name == "computed" else 1
    multiply, one = kernel(WAYS[name][0], eager=False, optimize=optimize), np.eye(64, dtype="f4")
    y, z = np.zeros((2, 64, 64), "f4")
    launch_on_gpu(multiply, 1, exact, one, y, z)
    assert_array_equal(y, sign * expected)
    launch_on_gpu(multiply, 1, one, exact, y, z)
    assert_array_equal(y, sign * expected.T)
    assert name != "also stored" or np.array_equal(z, exact, equal_nan=True)
