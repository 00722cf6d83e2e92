import ml_dtypes
import numpy as np
import pytest

from tests.edges import FLOATS, INTEGERS, NUMBERS, edge_values
from tests.ops.harness import Case, check, exact, narrowed, small_numbers


@pytest.mark.parametrize("name", NUMBERS)
def test_dot_is_exact_on_whole_numbers(launch, name):
    shapes = {"a": (16, 32), "b": (32, 16), "c": (16, 16), "thin": (2, 4), "stack": (2, 16, 16)}
    rng = np.random.default_rng(0)
    tensors = {
        key: rng.choice(edge_values(name), shape) if name in INTEGERS else small_numbers(name, shape, seed)
        for seed, (key, shape) in enumerate(shapes.items())
    }
    a, b, c, thin, stack = map(exact, tensors.values())
    dot = f"T::dot::<{name}, {name}>"
    cases = [
        Case(f"{dot}(a, b, Some(c), InputPrecision::TF32, None)", a @ b + c, name, 0),
        Case(
            f"{dot}(thin, T::trans(thin, &[1, 0]), None, InputPrecision::IEEE, Some(0))",
            thin @ thin.T,
            name,
            0,
        ),
        Case(f"{dot}(stack, stack, None, InputPrecision::IEEE, None)", stack @ stack, name, 0),
    ]
    if wide := {"i8": "i32", "u8": "i32", "i32": "i64", "f16": "f32", "bf16": "f32", "f32": "f64"}.get(name):
        cases.append(
            Case(f"T::dot::<{name}, {wide}>(a, b, None, InputPrecision::IEEE, None)", a @ b, wide, 0)
        )
    check(launch, cases, **tensors)


@pytest.mark.parametrize("name", FLOATS)
def test_dot_keeps_the_precision_asked_for_and_propagates_nan(launch, name):
    left, right = np.random.default_rng(0).normal(size=(2, 64, 64))
    left[0, 0], left[1, 1] = np.nan, np.inf
    a, b = narrowed(left, name), narrowed(right, name)
    finite = np.nan_to_num(exact(a), nan=1, posinf=1)
    ulps = 1 if name.endswith("16") else 16
    dot = f"T::dot::<{name}, {name}>"
    cases = [Case(f"{dot}(a, b, None, InputPrecision::IEEE, None)", exact(a) @ exact(b), name, ulps, 16)]
    if name == "f32":
        # Three TF32 products of an infinity's parts need not sum to an infinity.
        cases.append(Case(f"{dot}(finite, b, None, InputPrecision::TF32x3, None)", finite @ b, name, 64, 16))
        for precision in "InputPrecision::TF32", "InputPrecision::TF32Rounded":
            cases.append(Case(f"{dot}(a, b, None, {precision}, None)", exact(a) @ b, name, 3e-3 * 2**23, 16))
    check(launch, cases, a=a, b=b, finite=narrowed(finite, name))


def decoded(packed, format_):
    """The values that bytes hold along their last axis, by ml_dtypes' definitions."""
    if format_.startswith("E2M1"):
        nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
        return nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    dtypes = {"E4M3": ml_dtypes.float8_e4m3fn, "E5M2": ml_dtypes.float8_e5m2, "BF16x2": ml_dtypes.bfloat16}
    return packed.view((dtypes | {"Int8": np.int8, "UInt8": np.uint8})[format_]).astype(np.float64)


@pytest.mark.parametrize(
    ("format_", "word"),
    [*((f, "u1") for f in ("E4M3", "E5M2", "E2M1x2", "Int8", "UInt8")), ("E2M1x4", "u2"), ("BF16x2", "u4")],
)
def test_dot_scaled(launch, format_, word):
    rng = np.random.default_rng(0)
    left, right = rng.integers(0, 256, (2, 16, 64), np.uint8)
    if format_ == "BF16x2":
        left, right = rng.normal(size=(2, 16, 32)).astype(ml_dtypes.bfloat16).view(np.uint8)
    left[4:] &= 0xBB  # The first rows keep the NaNs and infinities.
    right &= 0xBB
    scales = rng.integers(124, 130, (2, 16, 2), np.uint8)
    scales[0, 5, 0] = 255
    factors = np.where(scales == 255, np.nan, 2.0 ** (scales - 127.0))
    a, b = (decoded(packed, format_) for packed in (left, right))
    a, b = (values * np.repeat(f, values.shape[1] // 2, 1) for values, f in zip((a, b), factors, strict=True))
    sums = abs(a) @ abs(b).T
    scale, kind = sums[np.isfinite(sums)].max(), f"DotFormat::{format_}"
    call = f"T::dot_scaled::<u{8 * int(word[1])}, {{}}, f32>(a, {{}}, {kind}, b, {{}}, {kind}, {{}})"
    acc = small_numbers("f32", (16, 16))
    cases = [
        Case(call.format("u8", "a_scale", "b_scale", "Some(acc), false"), a @ b.T + acc, "f32", 16, scale),
        Case(call.format("f32", "a_factor", "b_factor", "None, true"), a @ b.T, "f32", 16, scale),
    ]
    tensors = {"a": left.view(word), "b": right.view(word).T, "a_scale": scales[0], "b_scale": scales[1]}
    tensors |= {"a_factor": factors[0].astype(np.float32), "b_factor": factors[1].astype(np.float32)}
    check(launch, cases, **tensors, acc=acc)
