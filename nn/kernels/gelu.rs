//! GELU is `x * gate(x)`. Its three forms differ in the gate.

use core::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

/// Values of `FORM`. Any other is the hardware's tanh.
const ERF: i32 = 0;
const TANH: i32 = 1;

/// The tanh forms take the tanh of `LINEAR * x + CUBIC * x^3`.
const LINEAR: f32 = 0.797_884_56;
const CUBIC: f32 = 0.044_715 * LINEAR;

/// The value and the derivative, which share most of their work.
pub fn with_slope<T: Triton, const FORM: i32>(x: T::Tensor<f32>) -> (T::Tensor<f32>, T::Tensor<f32>) {
    let square = x * x;
    if FORM == ERF {
        let gate = 0.5 * T::erf(x * FRAC_1_SQRT_2) + 0.5;
        let density = 0.5 * LINEAR * T::exp2(-0.5 * LOG2_E * square);
        return (x * gate, gate + x * density);
    }
    let (gate, rest) = if FORM == TANH {
        // (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), and a squared `rsqrt` takes fewer instructions than `/`.
        let odds = T::exp2(x * (-2.0 * LOG2_E * CUBIC * square - 2.0 * LOG2_E * LINEAR));
        let root = T::rsqrt(1.0 + odds);
        let gate = root * root;
        // `1 - gate` would lose digits. Where `odds` is infinite the product is NaN, which `min` ignores.
        (gate, (odds * gate).min(1.0))
    } else {
        let u = x * (CUBIC * square + LINEAR);
        let tanh = T::inline_asm_elementwise::<f32>("tanh.approx.f32 $0, $1;", "=f,f", true, 1, u);
        (0.5 + 0.5 * tanh, 0.5 - 0.5 * tanh)
    };
    let value = x * gate;
    (value, gate + value * rest * (6.0 * CUBIC * square + 2.0 * LINEAR))
}
