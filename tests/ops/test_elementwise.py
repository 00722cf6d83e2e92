import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.edges import DTYPES, FLOATS, INTEGERS, as_python, edge_pairs, edge_values
from tests.ops.harness import Case, check, exact, narrowed

COMPARISONS = {
    operator.lt: ("T::lt(x, y)", "T::lt_scalar(x, s)"),
    operator.le: ("T::le(x, y)", "T::le_scalar(x, s)"),
    operator.gt: ("T::gt(x, y)", "T::gt_scalar(x, s)"),
    operator.ge: ("T::ge(x, y)", "T::ge_scalar(x, s)"),
    operator.eq: ("T::eq(x, y)", "T::eq_scalar(x, s)"),
    operator.ne: ("T::ne(x, y)", "T::ne_scalar(x, s)"),
}


def shared_cases(name, x, y, limit):
    """What integers and floats both have. Either zero may be the larger."""
    low, high = np.minimum(y, limit), np.maximum(y, limit)
    return [
        Case("x + y", x + y, name),
        Case("x - y", x - y, name),
        Case("x * y", x * y, name),
        Case("T::abs(x)", abs(x), name),
        Case("T::maximum(x, y)", np.maximum(x, y), name, 0),
        Case("T::minimum(x, y)", np.minimum(x, y), name, 0),
        Case("T::clamp(x, T::minimum(y, s), T::maximum(y, s))", np.fmin(np.fmax(x, low), high), name, 0),
        Case("T::where_(T::lt(x, y), x, y)", np.where(x < y, x, y), name),
        *(Case(source, compare(x, y), "bool") for compare, (source, _) in COMPARISONS.items()),
        *(Case(source, compare(x, limit), "bool") for compare, (_, source) in COMPARISONS.items()),
        Case("T::eq(x, x)", x == x, "bool"),
    ]


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_arithmetic(launch, name):
    a, b = edge_pairs(name)
    info = np.iinfo(a.dtype)
    divisor = np.where((b == 0) | ((a == info.min) & (exact(b) == -1)), 5, b).astype(a.dtype)
    x, y, d = exact(a), exact(b), exact(divisor)
    ratios = [Fraction(top, bottom) for top, bottom in zip(x, d, strict=True)]
    quotient = np.array([math.trunc(ratio) for ratio in ratios], object)
    thirds = np.array([math.trunc(Fraction(top, 3)) for top in x], object)
    cases = [
        *shared_cases(name, x, y, 3),
        Case("x / d", quotient, name),
        Case("x % d", x - quotient * d, name),
        Case("x / s", thirds, name),
        Case("x % 3", x - 3 * thirds, name),
        Case("T::cdiv(x, d)", np.array([math.ceil(ratio) for ratio in ratios], object), name),
        Case("x & y", x & y, name),
        Case("x | y", x | y, name),
        Case("x ^ y", x ^ y, name),
        Case("!x", ~x, name),
        Case("x << y", x << y % info.bits, name),
        Case("x >> y", x >> y % info.bits, name),
    ]
    cases += [Case("-x", -x, name)] if info.min else []
    cases += [Case("T::umulhi(x, y)", x * y >> 32, name)] if name == "u32" else []
    check(launch, cases, x=a, y=b, d=divisor, s=a.dtype.type(3))


@pytest.mark.parametrize("name", FLOATS)
def test_float_arithmetic(launch, name):
    a, b = edge_pairs(name)
    x, y = exact(a), exact(b)
    cases = [
        *shared_cases(name, x, y, 3.0),
        Case("-x", -x, name),
        Case("x / y", x / y, name, 2),
        Case("x % y", np.fmod(x, y), name, 0),
        Case("T::fdiv(x, y, false)", x / y, name, 2),
        Case("T::fdiv(x, y, true)", x / y, name),
        Case("T::div_rn(x, y)", x / y, name),
    ]
    check(launch, cases, x=a, y=b, s=a.dtype.type(3))


def test_mask_logic(launch):
    x, y = edge_pairs("bool")
    cases = [
        Case("x & y", x & y, "bool"),
        Case("x | y", x | y, "bool"),
        Case("x ^ y", x ^ y, "bool"),
        Case("!x", ~x, "bool"),
        Case("T::abs(x)", x, "bool"),
        Case("T::where_(x, y, !y)", x == y, "bool"),
    ]
    check(launch, cases, x=x, y=y)


@pytest.mark.parametrize("name", FLOATS)
def test_float_functions(launch, name):
    a = np.concatenate([edge_values(name), narrowed(np.linspace(-9, 9, 48), name)])
    x, is_half = exact(a), name.endswith("16")
    # An f32 exponential is a power of two, so the error in its argument grows with the argument.
    close, exponential = (1, 1) if is_half else (4, 16)
    step = float(ml_dtypes.finfo(a.dtype).eps)
    near_one = 1 + step * np.arange(4)
    cases = [
        Case("T::floor(x)", np.floor(x), name),
        Case("T::ceil(x)", np.ceil(x), name),
        Case("T::sqrt_rn(x)", np.sqrt(x), name),
        Case("T::sqrt(x)", np.sqrt(x), name, close),
        Case("T::rsqrt(x)", 1 / np.sqrt(x), name, close),
        Case("T::exp(x)", np.exp(x), name, exponential),
        Case("T::exp2(x)", np.exp2(x), name, close),
        Case("T::sigmoid(x)", 1 / (1 + np.exp(-x)), name, exponential),
        Case("T::log(x)", np.log(x), name, close),
        Case("T::log2(x)", np.log2(x), name, close, scale=1),
        Case("T::sin(x)", np.sin(x), name, close),
        Case("T::cos(x)", np.cos(x), name, close),
        Case("T::atan(x)", np.arctan(x), name, close),
        Case("T::tanh(x)", np.tanh(x), name, close),
        Case("T::erf(x)", np.vectorize(math.erf)(x), name, close),
        Case("T::fma(x, T::full(&[64], s), T::floor(x))", x * 0.5 + np.floor(x), name, 1),
        # (1 + d)(1 - d) - 1 is -d², all of which a rounded product would lose.
        Case("T::fma(above, below, minus_one)", -((near_one - 1) ** 2), name, 0),
    ]
    exact_inputs = {"above": near_one, "below": 2 - near_one, "minus_one": -np.ones(4)}
    inputs = {key: narrowed(values, name) for key, values in exact_inputs.items()}
    check(launch, cases, x=a, s=a.dtype.type(0.5), **inputs)


def converted(value, name, rounding=round):
    """Rust's `as`, in exact arithmetic."""
    if name == "bool":
        return value != 0
    if name in INTEGERS:
        if not isinstance(value, float):
            return int(value)
        info = np.iinfo(INTEGERS[name])
        return 0 if math.isnan(value) else math.trunc(max(info.min, min(info.max, value)))
    if value == 0 or not math.isfinite(value):
        return float(value)
    info, ratio = ml_dtypes.finfo(FLOATS[name]), abs(Fraction(value))
    exponent = max(ratio.numerator.bit_length() - ratio.denominator.bit_length(), info.minexp)
    unit = Fraction(2) ** int(exponent - info.nmant)
    magnitude = rounding(ratio / unit) * unit
    if magnitude > float(info.max):
        magnitude = math.inf if rounding is round else float(info.max)
    return math.copysign(magnitude, value)


def cast_inputs(name):
    """Edge values, the limits of the integer types, and values just past a tie in each narrower float."""
    if name in FLOATS:
        nudge = float(ml_dtypes.finfo(FLOATS[name]).eps)
        extra = [1 + 2.0**-digits + nudge for digits in (8, 11, 24)] + [-1 - 3 * 2.0**-8, 65520, -0.9, 255.5]
        extra += [2.0**bits for bits in (7, 16, 31, 32, 63, 64)] + [-129, -(2.0**31), -(2.0**63)]
    else:
        ties = [
            2**top + 2 ** (top - digits) for top, digits in ((14, 8), (14, 11), (30, 8), (30, 24), (62, 8))
        ]
        extra = [
            *ties,
            *(tie + 1 for tie in ties),
            2**62 + 2**38 + 1,
            2**62 + 2**9 + 1,
            65519,
            65520,
            -257,
            256,
        ]
    return np.concatenate([edge_values(name), narrowed(np.array(extra, object), name)])


@pytest.mark.parametrize("name", DTYPES)
def test_casts(launch, name):
    x, cases = cast_inputs(name), []
    for target, dtype in DTYPES.items():
        call = f"T::cast::<{name}, {target}>"
        nearest = np.array([converted(value, target) for value in as_python(x)], object)
        cases.append(Case(f"{call}(x, None, false)", nearest, target))
        if name in FLOATS and target in FLOATS and dtype.itemsize < x.itemsize:
            truncated = [converted(value, target, math.floor) for value in as_python(x)]
            cases.append(Case(f"{call}(x, Some(FpDowncastRounding::Rtne), false)", nearest, target))
            cases.append(Case(f"{call}(x, Some(FpDowncastRounding::Rtz), false)", truncated, target))
        if dtype.itemsize == x.itemsize and "bool" not in (name, target):
            cases.append(Case(f"{call}(x, None, true)", exact(x.view(dtype)), target))
    check(launch, cases, x=x)
