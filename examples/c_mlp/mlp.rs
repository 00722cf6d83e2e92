//! The kernels of a two-layer MLP. Every matrix is row-major, and a weight is `outputs` x `inputs`.
//! The tiles only say what is computed: the compiler chooses its own for each processor.

const TILE: i32 = 32;

/// GELU's tanh form takes the tanh of `LINEAR * x + CUBIC * x^3`.
const LINEAR: f32 = 0.797_884_56;
const CUBIC: f32 = 0.044_715 * LINEAR;

/// `y = x @ w.T + bias`.
#[kernel]
#[launch(grid = [cdiv(tokens, TILE), cdiv(outputs, TILE)])]
pub fn linear<T: Triton>(
    x: T::Pointer<f32>,
    w: T::Pointer<f32>,
    bias: T::Pointer<f32>,
    y: T::Pointer<f32>,
    tokens: i32,
    inputs: i32,
    outputs: i32,
) {
    store::<T>(y, (tokens, outputs), affine::<T>(x, w, bias, (tokens, outputs, inputs)));
}

/// `y = gelu(x @ w.T + bias)`, with the tanh worked out from one power of two.
#[kernel]
#[launch(grid = [cdiv(tokens, TILE), cdiv(outputs, TILE)])]
pub fn linear_gelu<T: Triton>(
    x: T::Pointer<f32>,
    w: T::Pointer<f32>,
    bias: T::Pointer<f32>,
    y: T::Pointer<f32>,
    tokens: i32,
    inputs: i32,
    outputs: i32,
) {
    let z = affine::<T>(x, w, bias, (tokens, outputs, inputs));
    let power = -2.0 * core::f32::consts::LOG2_E * z * (z * z).mul_add(CUBIC, LINEAR);
    store::<T>(y, (tokens, outputs), z / (1.0 + T::exp2(power)));
}

/// The same with a true tanh.
#[kernel]
#[launch(grid = [cdiv(tokens, TILE), cdiv(outputs, TILE)])]
pub fn linear_gelu_exact<T: Triton>(
    x: T::Pointer<f32>,
    w: T::Pointer<f32>,
    bias: T::Pointer<f32>,
    y: T::Pointer<f32>,
    tokens: i32,
    inputs: i32,
    outputs: i32,
) {
    let z = affine::<T>(x, w, bias, (tokens, outputs, inputs));
    store::<T>(y, (tokens, outputs), 0.5 * z * (1.0 + T::tanh(z * (z * z).mul_add(CUBIC, LINEAR))));
}

/// `dx = dy @ w`.
#[kernel]
#[launch(grid = [cdiv(tokens, TILE), cdiv(inputs, TILE)])]
pub fn input_gradient<T: Triton>(
    dy: T::Pointer<f32>,
    w: T::Pointer<f32>,
    dx: T::Pointer<f32>,
    tokens: i32,
    inputs: i32,
    outputs: i32,
) {
    store::<T>(dx, (tokens, inputs), product::<T>(dy, w, (tokens, inputs, outputs), [outputs, 1], [inputs, 1]));
}

/// `dw = dy.T @ x`.
#[kernel]
#[launch(grid = [cdiv(outputs, TILE), cdiv(inputs, TILE)])]
pub fn weight_gradient<T: Triton>(
    dy: T::Pointer<f32>,
    x: T::Pointer<f32>,
    dw: T::Pointer<f32>,
    tokens: i32,
    inputs: i32,
    outputs: i32,
) {
    store::<T>(dw, (outputs, inputs), product::<T>(dy, x, (outputs, inputs, tokens), [1, outputs], [inputs, 1]));
}

/// Adds the sum of each column of `dy` to `db`.
#[kernel]
#[launch(grid = [cdiv(outputs, TILE)])]
pub fn add_bias_gradient<T: Triton>(dy: T::Pointer<f32>, db: T::Pointer<f32>, tokens: i32, outputs: i32) {
    let columns = T::program_id(Axis::X) * TILE + T::arange(0, TILE);
    let live = Some(columns < outputs);
    let mut sum = T::zeros::<f32>(&[TILE]);
    for token in 0..tokens {
        sum += T::load(dy + (token as i64 * outputs as i64) + columns, live);
    }
    T::store(db + columns, T::load(db + columns, live) + sum, live);
}

/// Where this program's tile of the result starts.
fn corner<T: Triton>() -> [i32; 2] {
    [T::program_id(Axis::X) * TILE, T::program_id(Axis::Y) * TILE]
}

/// This program's tile of `a @ b`, where `a` is `m` x `k` and `b` is `k` x `n`.
fn product<T: Triton>(
    a: T::Pointer<f32>,
    b: T::Pointer<f32>,
    (m, n, k): (i32, i32, i32),
    a_strides: [i32; 2],
    b_strides: [i32; 2],
) -> T::Tensor<f32> {
    let [row, column] = corner::<T>();
    let a_tiles = T::make_tensor_descriptor(a, &[m, k], &a_strides, &[TILE, TILE]);
    let b_tiles = T::make_tensor_descriptor(b, &[k, n], &b_strides, &[TILE, TILE]);
    let mut sum = T::zeros::<f32>(&[TILE, TILE]);
    for step in 0..T::cdiv(k, TILE) {
        let left = T::load_tensor_descriptor(a_tiles, &[row, step * TILE]);
        let right = T::load_tensor_descriptor(b_tiles, &[step * TILE, column]);
        sum = T::dot(left, right, Some(sum), InputPrecision::IEEE);
    }
    sum
}

/// This program's tile of `x @ w.T + bias`.
fn affine<T: Triton>(
    x: T::Pointer<f32>,
    w: T::Pointer<f32>,
    bias: T::Pointer<f32>,
    (m, n, k): (i32, i32, i32),
) -> T::Tensor<f32> {
    let columns = corner::<T>()[1] + T::arange(0, TILE);
    product::<T>(x, w, (m, n, k), [k, 1], [1, k]) + T::expand_dims(T::load(bias + columns, Some(columns < n)), 0)
}

/// Writes this program's tile of an `m` x `n` matrix.
fn store<T: Triton>(matrix: T::Pointer<f32>, (m, n): (i32, i32), tile: T::Tensor<f32>) {
    let tiles = T::make_tensor_descriptor(matrix, &[m, n], &[n, 1], &[TILE, TILE]);
    T::store_tensor_descriptor(tiles, &corner::<T>(), tile);
}
