"""Operators, literals, casts and scalar methods, both folded and at run time."""

import math

import numpy as np
import pytest

import teenyc
from teenyc.ir.opcodes import Opcode
from tests.frontend.helpers import in_kernel, lower, map_scalars, ops_of

MIN, MAX = -(2**31), 2**31 - 1

# An expression in `x`, a value of `x`, and the result that Rust gives.
INTEGER_CASES = [
    ("x / 2 * 10 + x % 2", -7, -31),
    ("x + 1", MAX, MIN),
    ("1 + x * 3 << 1 | 1 ^ 4 & 6", 2, 15),
    ("-x as u8 as i32", 1, 255),
    ("(x << 33) + (x >> 1) + (x as u32 >> 28) as i32", -8, -5),
    ("!x", 5, -6),
    ("(x & 1 == 1) as i32 + (x>=3) as i32 + (x>>1>=1) as i32", 3, 3),
    (
        "{ let mut y = x; y += 3; y *= 4; y -= 1; y /= 2; y %= 7; y <<= 4; y >>= 1; y |= 3; y &= 29; y ^= 1; y }",
        2,
        16,
    ),
    ("x + 0xFF_i32 + 0o17 + 0b1010 + 1_000 + b'a' as i32", 0, 1377),
    ("T::cdiv(x, 4) * 100 + T::cdiv(x, -4)", -9, -197),
    ("x.min(3) + x.max(9) + (-x).abs() + x.clamp(0, 2) + x.signum()", 5, 20),
    ("x.pow(3) + 2_i32.pow(x as u32)", 5, 157),
    ("x.rem_euclid(4) * 10 + x.div_euclid(4)", -7, 8),
    ("x.saturating_add(9)", MAX - 2, MAX),
    ("(x as u8).saturating_sub(9) as i32", 4, 0),
    ("(x as u32).next_power_of_two() as i32 + (x as u32).is_power_of_two() as i32", 65, 128),
    ("(x as u8).rotate_left(1) as i32", 0x81, 3),
    ("i32::max(x, 2) + core::cmp::min(x, 2) + <i32>::MAX / i32::MAX", 7, 10),
    ("(x.count_ones() * 10000 + x.leading_zeros() * 100 + x.trailing_zeros()) as i32", 88, 32503),
    ("((x as i64).count_ones() * 100 + (x as i8).leading_zeros() + (x as u16).ilog2()) as i32", -2, 6315),
    ("(x as u32).next_multiple_of(8) as i32", 17, 24),
    ("(2..5).contains(&x) as i32", 4, 1),
    ("{ let wide: i64 = x.into(); ((wide << 32) / i64::from(x) >> 32) as i32 }", 9, 1),
    ("{ let big = 1 << 40; ((x as i64 + big) >> 39) as i32 }", 1, 2),
    ("(x as f32 * 1e10) as i32", -3, MIN),
    ("(x as f32 * 100.9) as u8 as i32 + (x as f32 * f32::NAN) as i32", 3, 255),
    ("(x as f32 / -2.0) as i32", 7, -3),
]
FLOAT_CASES = [
    ("x + 1. + 2.5e-1 + 1_0f32 + 1E1_f32", 0.5, 21.75),
    ("x % 2.0", -5.5, -1.5),
    ("x.max(f32::NAN) + f32::NAN.min(x)", 2.0, 4.0),
    ("T::clamp(x * f32::NAN, 1.0, 2.0) + (x * f32::NAN).clamp(1.0, 2.0).is_nan() as u8 as f32", 5.0, 2.0),
    ("x.sqrt() + x.recip() + x.powi(-2) + x.powi(3)", 4.0, 66.3125),
    ("x.round() * 1000.0 + x.trunc() * 100.0 + x.floor() * 10.0 + x.ceil() + x.fract()", -2.5, -3232.5),
    ("x.round()", 0.49999997, 0.0),
    ("x.signum() * 3.0_f32.copysign(x) + x.mul_add(2.0, 1.0)", -4.0, -4.0),
    ("f32::from_bits(x.to_bits() + 1) - x", 1.0, 2.0**-23),
    ("x / 0.0", -1.0, -math.inf),
    ("(x.is_finite() && f32::INFINITY.is_infinite() && (x * f32::NAN).is_nan()) as i32 as f32", 1.0, 1.0),
    ("x * core::f32::consts::PI", 1.0, float(np.float32(math.pi))),
    ("x * f32::MAX + f32::MIN + f32::EPSILON", 1.0, 2.0**-23),
    # Just above the midpoint of 1 and the next f32, but on it when first rounded to f64.
    ("x * 1.00000005960464477539062500000001", 1.0, 1 + 2.0**-23),
    # The later use makes `total` an f32, in which adding 1 to 2^24 is lost.
    ("{ let mut total = 16777216.0; total += 1.0; total += 1.0; total - x }", 16777216.0, 0.0),
    ("{ let total = 16777216.0 + 1.0 + 1.0; total as f32 - x }", 16777216.0, 2.0),
]


@pytest.mark.parametrize(
    ("dtype", "text", "x", "expected"),
    [("i32", *case) for case in INTEGER_CASES] + [("f32", *case) for case in FLOAT_CASES],
)
def test_expression(launch, dtype, text, x, expected):
    # The first input takes the branch where `x` is a constant.
    body = f"if x == 123 as {dtype} {{ let x: {dtype} = {x}; {text} }} else {{ {text} }}"
    assert map_scalars(launch, body, [123, x], dtype, dtype) == [expected, expected]


def test_scalars_divide_exactly_and_tensors_fast():
    body = """let x = n as f32;
              T::device_print("", (x / 3.0).sqrt());
              T::device_print("", T::sqrt(T::full(&[2], x) / 3.0));"""
    function = lower(in_kernel(body))
    shapes = [
        [op.result.shape for op in ops_of(function, code)]
        for code in (Opcode.DIV_RN, Opcode.SQRT_RN, Opcode.DIV, Opcode.SQRT)
    ]
    assert shapes == [[()], [()], [(2,)], [(2,)]]


def test_strings_are_unescaped():
    body = r"""T::device_print("a\t\"\x41\u{e9}\
                 b", n); T::device_print(r#"\n"q""#, n);"""
    prefixes = [op.attrs["prefix"] for op in ops_of(lower(in_kernel(body)), Opcode.PRINT)]
    assert prefixes == ['a\t"Aéb', '\\n"q"']


def test_short_forms_and_scalars_on_either_side(launch):
    module = teenyc.loads("""
        #[kernel]
        fn k<T: Triton, In: Num, Out: Float>(x: T::Pointer<In>, y: T::Pointer<Out>, n: i32) {
            let i = T::arange(0, 8);
            let live = (n > i) & !(i % 4 == 3);
            let values = T::load(x + (7 - i), Some(live)).cast::<Out>();
            let offset = T::zeros(&[8]) + T::full(&[8], 0.25);
            let bits = T::cast::<_, Out>(1 << i) + (In::BITS as Out);
            T::store(y.add_offsets(i as u8), 1.0 - values * Out::from_f64(2.0) + offset + bits - Out::ONE);
        }
    """)
    x, y, i = np.arange(10, 18, dtype=np.int16), np.zeros(8, np.float64), np.arange(8)
    launch(module.k, 1, x, y, 6)
    assert y.tolist() == (np.where((i < 6) & (i % 4 != 3), x[::-1], 0) * -2 + 0.25 + 2**i + 16).tolist()
