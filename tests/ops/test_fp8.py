import re

import ml_dtypes
import numpy as np
import pytest

import teenyc
from teenyc.driver import Job
from teenyc.ir.dtypes import DType
from teenyc.ir.scalars import convert, fp8_bits
from teenyc.passes.shared.facts import assume_nothing
from tests.edges import DTYPES, FP8
from tests.passes.harness import function_of, source

each_type = pytest.mark.parametrize("name", FP8)


def every_value(name):
    return np.arange(256, dtype=np.uint8).view(FP8[name])


def saturated(values, name):
    limit = float(ml_dtypes.finfo(FP8[name]).max)
    return np.clip(values, -limit, limit).astype(np.float32).astype(FP8[name])


def cast(launch, values, source_name, name, **options):
    body = f"""let i = T::program_id(Axis::X) * 256 + T::arange(0, 256);
    T::store(y + i, T::load(x + i, Some(i < n)).cast::<{name}>(), Some(i < n));"""
    y = np.zeros(len(values), (DTYPES | FP8)[name])
    kernel = teenyc.loads(source(f"x: *{source_name}, y: *{name}, n: i32", body), **options).k
    launch(kernel, (-(-len(y) // 256),), values, y, len(y))
    return y


def assert_same(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


@each_type
@pytest.mark.parametrize("target", ["f32", "bf16", "i16", "bool", "other"])
def test_every_value_casts_as_ml_dtypes_has_it(launch, name, target):
    exact = every_value(name).astype(np.float64)
    if target == "other":
        (target,) = FP8.keys() - {name}
        expected = saturated(exact, target)
    else:
        expected = {
            "i16": np.trunc(np.clip(np.nan_to_num(exact), -32768, 32767)) + 0,
            "bool": exact != 0,
        }.get(target, exact)
    assert_same(cast(launch, every_value(name), name, target), expected)


def near_every_value(name):
    """Each finite one, each tie, and the f32 on either side of those."""
    exact = np.unique(every_value(name).astype(np.float32))
    points = np.concatenate([exact := exact[np.isfinite(exact)], (exact[1:] + exact[:-1]) / 2])
    extremes = np.float32([-0.0, 1e-30, -1e-42, 465, 61440, -1e30, np.inf, -np.inf, np.nan])
    return np.concatenate(
        [points, *(np.nextafter(points, np.float32(side)) for side in (-1e9, 1e9)), extremes]
    )


@each_type
@pytest.mark.parametrize("source_name", ["f32", "f16"])
def test_a_cast_to_fp8_rounds_to_nearest_and_saturates(launch, name, source_name):
    with np.errstate(over="ignore"):
        values = near_every_value(name).astype(DTYPES[source_name])
    assert_same(cast(launch, values, source_name, name), saturated(values.astype(np.float32), name))


@each_type
def test_constants_round_alike(name):
    values = near_every_value(name)
    bits = np.uint8([fp8_bits(convert(value, DType(name)), DType(name)) for value in values.tolist()])
    assert_same(bits.view(FP8[name]), saturated(values, name))


def test_wide_numbers_round_once(launch):
    # Through an f32, the first two would be the tie between 1 and 1.125.
    values = np.array([1.0625 + 2**-40, 1.0625 - 2**-40, 1e300, -1e-300])
    assert_same(cast(launch, values, "f64", "f8e4m3"), np.array([1.125, 1, 448, -0.0]))
    assert_same(cast(launch, np.array([2**62, -9, 11, 0]), "i64", "f8e5m2"), np.array([57344, -8, 12, 0]))


PRODUCT = """
let (top, left) = (T::program_id(Axis::X) * 64, T::program_id(Axis::Y) * 32);
let xs = T::make_tensor_descriptor(x, &[m, k], &[k, 1], &[64, DEPTH]);
let (inner, columns) = (T::arange(0, DEPTH)[(.., None)], left + T::arange(0, 32));
let mut total = T::zeros::<f32>(&[64, 32]);
for at in (0..k).step_by(DEPTH) {
    let right = T::load(w + (at + inner) * n + columns, Some((at + inner < k) & (columns < n)));
    total = T::dot(T::load_tensor_descriptor(xs, &[top, at]), right, Some(total));
}
T::store_tensor_descriptor(T::make_tensor_descriptor(y, &[m, n], &[n, 1], &[64, 32]), &[top, left], total);
"""


def product(name, depth):
    return source(
        f"x: *{name}, w: *{name}, y: *f32, m: i32, n: i32, k: i32", PRODUCT.replace("DEPTH", str(depth))
    )


@each_type
@pytest.mark.parametrize("optimize, depth, k", [(True, 64, 2064), (False, 64, 2064), (False, 8, 21)])
def test_a_dot_sums_in_f32(launch, name, optimize, depth, k):
    rng, y = np.random.default_rng(0), np.zeros((70, 48), np.float32)
    x, w = (rng.integers(1, 8, shape).astype(FP8[name]) for shape in ((70, k), (k, 48)))
    launch(teenyc.loads(product(name, depth), optimize=optimize).k, (2, 2), x, w, y, 70, 48, k)
    np.testing.assert_array_equal(y, x.astype(float) @ w.astype(float))


@pytest.mark.parametrize("arch, instruction", [(80, rb"mma\.sync\S*f16\.f16"), (90, rb"wgmma\S*e4m3\.e4m3")])
def test_a_card_without_fp8_widens(arch, instruction):
    job = Job(function_of(product("f8e4m3", 64)), arch=arch, as_ptx=True)
    assert re.search(instruction, job.compile(assume_nothing).variant.binaries[0].image)


@each_type
def test_fp8_moves_like_any_other_type(launch, name):
    body = f"""let i = T::arange(0, 12);
    let v = T::load(x + i, Some(i < 11), Some(-1.5));
    T::store(y + i, T::where_(i == 0, {name}::MAX, T::flip(v)));
    T::store(y + 12 + i, T::sort(v));
    T::store(y + 24, v[11]);
    T::store(y + 25, (T::load(x) as f32 + 1.0) as {name});"""
    x, y = np.array([3, -2, 0.5, 8, 0, 1, -6, 4, 2, -1, 12], FP8[name]), np.zeros(26, FP8[name])
    launch(teenyc.loads(source(f"x: *{name}, y: *{name}", body)).k, (1,), x, y)
    v = [*x.astype(float), -1.5]
    assert y.astype(float).tolist() == [ml_dtypes.finfo(x.dtype).max, *v[-2::-1], *sorted(v), -1.5, 4]


def test_dot_scaled_takes_two_types_and_leaves_out_a_scale(launch):
    body = """let at = T::arange(0, 32)[(.., None)] * 32 + T::arange(0, 32);
    let scales = T::load(s + T::arange(0, 32))[(.., None)];
    let (left, right) = (T::load(a + at), T::load(b + at));
    T::store(y + at, T::dot_scaled(left, None, DotFormat::BF16x2, right, Some(scales), DotFormat::E5M2));
    T::store(y + 1024 + at, T::dot_scaled(right, scales, DotFormat::E5M2, left, None, DotFormat::BF16x2));"""
    rng, y = np.random.default_rng(0), np.zeros((2, 32, 32), np.float32)
    a, b, s = rng.integers(-4, 5, (32, 32)), rng.integers(-4, 5, (32, 32)), rng.integers(125, 130, 32)
    kernel = teenyc.loads(source("a: *bf16, b: *f8e5m2, s: *u8, y: *f32", body)).k
    launch(kernel, (1,), a.astype(DTYPES["bf16"]), b.astype(FP8["f8e5m2"]), s.astype(np.uint8), y)
    np.testing.assert_array_equal(y, [a @ (b * 2.0 ** (s - 127)), (b.T * 2.0 ** (s - 127)).T @ a])


@pytest.mark.parametrize(
    "parameters, statement, message",
    [
        ("x: *f8e4m3", "T::load(x) * 2.0", "`f8e4m3` has no arithmetic"),
        ("x: *f8e4m3", "f8e4m3::ONE + f8e4m3::ONE", "has no arithmetic"),
        ("x: *f8e5m2", "T::sum(T::load(x + T::arange(0, 4)))", "`f8e5m2` has no arithmetic"),
        ("x: *f8e5m2", "T::atomic_add(x, 1.0)", "has no arithmetic"),
        ("x: *f32", "T::cast::<f32, f8e5m2>(T::load(x), Some(FpDowncastRounding::Rtz))", "to nearest only"),
        ("x: f8e5m2", "x", "pass it as an `f32`"),
    ],
)
def test_errors(parameters, statement, message):
    with pytest.raises(teenyc.CompileError, match=message):
        function_of(source(parameters, f"let _ = {statement};"))
