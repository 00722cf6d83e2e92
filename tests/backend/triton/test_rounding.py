"""`a * b + c` rounds twice, `mul_add` once, and `exp` flushes."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.backend.triton.harness import phases, sass_of
from tests.edges import DTYPES
from tests.passes.harness import kernel, source

FORMATS = {"f16": (11, -14, 15), "bf16": (8, -126, 127), "f32": (24, -126, 127), "f64": (53, -1022, 1023)}
"""The bits of precision, and the lowest and highest exponents."""
COUNT = 1024


def lanewise(dtype, expression):
    body = f"""let i = T::arange(0, {COUNT});
    let (a, b, c) = (T::load(x + i), T::load(x + {COUNT} + i), T::load(x + {2 * COUNT} + i));
    T::store(y + i, {expression});"""
    return source(f"x: *{dtype}, y: *{dtype}", body)


def rounded(exact, dtype):
    bits, lowest, highest = FORMATS[dtype]
    if not exact:
        return 0.0
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, lowest) - bits + 1)
    nearest = round(exact / unit) * unit
    return float(nearest) if abs(nearest) < 2 ** (highest + 1) else math.inf if exact > 0 else -math.inf


def hard_operands(dtype):
    """Products that lie halfway between two floats or cancel, at every size, with addends large and tiny."""
    rng, (bits, lowest, highest) = np.random.default_rng(0), FORMATS[dtype]
    half = bits // 2 + 1
    a, b = (rng.integers(2 ** (size - 1), 2**size, COUNT) | 1 for size in (half, bits + 2 - half))
    scales = rng.integers(lowest // 2 - bits // 2, highest // 2 + 1, (2, COUNT)) * rng.integers(0, 2, COUNT)
    a, b = np.ldexp(a * rng.choice([-1.0, 1.0], COUNT), scales[0] - half), np.ldexp(b, scales[1] - half)
    tiny = np.ldexp(rng.choice([-1.0, 1.0], COUNT), rng.integers(lowest - bits + 1, -bits, COUNT))
    c = np.choose(rng.integers(0, 3, COUNT), [tiny, -a * b, rng.normal(size=COUNT)])
    return np.array([a, b, c]).astype(DTYPES[dtype])


def exactly(x):
    return [list(map(Fraction, lane)) for lane in x.astype(np.float64).T.tolist()]


@pytest.mark.parametrize("dtype", FORMATS)
def test_mul_add_rounds_once(launch, dtype):
    x, y = hard_operands(dtype), np.zeros(COUNT, DTYPES[dtype])
    launch(kernel(lanewise(dtype, "a.mul_add(b, c)"), eager=False), 1, x, y)
    assert_array_equal(y.astype(np.float64), [rounded(a * b + c, dtype) for a, b, c in exactly(x)])


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_product_and_a_sum_round_twice(launch, dtype):
    x, y = hard_operands(dtype), np.zeros(COUNT, DTYPES[dtype])
    launch(kernel(lanewise(dtype, "a * b + c"), eager=False), 1, x, y)
    twice = [rounded(Fraction(rounded(a * b, dtype)) + c, dtype) for a, b, c in exactly(x)]
    assert_array_equal(y.astype(np.float64), twice)
    assert twice != [rounded(a * b + c, dtype) for a, b, c in exactly(x)]


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_neither_llvm_nor_ptxas_fuses_them(dtype):
    text = lanewise(dtype, "a * b - c")
    assert not re.search("[FD]FMA", sass_of(text))
    assert "fma.rn" in phases(text, without=["fp_fusion"])["ptx"]


@pytest.mark.parametrize(
    ("dtype", "arch", "instruction"),
    [("f16", 75, "fma.rn.f16"), ("bf16", 80, "fma.rn.bf16"), ("bf16", 75, "fma.rm.f32")],
)
def test_a_narrow_mul_add_does_not_round_to_f32_first(dtype, arch, instruction):
    ptx = phases(lanewise(dtype, "a.mul_add(b, c)"), arch=arch)["ptx"]
    assert instruction in ptx
    assert "fma.rn.f32" not in ptx


def test_the_plain_multipliers_still_fuse_a_dot():
    body = """let at = T::reshape(T::arange(0, 256), &[16, 16]);
    let a = T::load(x + at);
    T::store(x + at, T::dot::<f32, f32>(a, a, None, InputPrecision::IEEE));"""
    sass = sass_of(source("x: *f32", body))
    assert "FFMA" in sass
    assert "FMUL" not in sass


def test_the_largest_of_huge_logits_less_itself_is_zero(launch):
    body = """let at = T::arange(0, 128);
    let logits = T::load(x + at) * scale;
    let weights = T::exp(logits - T::max(logits));
    T::store(x + at, weights / T::sum(weights));"""
    x = np.arange(128, dtype=np.float32) * 3e9
    launch(kernel(source("x: *f32, scale: f32", body), eager=False), 1, x, 0.3)
    assert_array_equal(x, np.arange(128) == 127)


@pytest.mark.parametrize("name", ["exp", "exp2"])
def test_a_power_is_one_instruction_that_flushes_subnormals(name):
    ptx = phases(source("x: *f32", f"T::store(x, T::{name}(T::load(x)));"))["ptx"]
    assert re.findall(r"ex2\.\S+", ptx) == ["ex2.approx.ftz.f32"]
