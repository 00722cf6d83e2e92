//! What the matrix kernels share. A tile has `R` rows and `C` columns, and is placed by its corner.

/// The tile of a kernel that leaves the choice to the optimiser. It serves where that is off.
pub const ROWS: i32 = 128;
pub const COLUMNS: i32 = 64;

/// Rows of tiles that are walked together, so that their operands stay in the L2 cache.
const GROUP: i32 = 8;

/// That of the `number`th tile of an `m` x `n` matrix.
pub fn corner<T: Triton, const R: i32, const C: i32>(number: i32, m: i32, n: i32) -> [i32; 2] {
    let (rows, columns) = (T::cdiv(m, R), T::cdiv(n, C));
    let first = number / (GROUP * columns) * GROUP;
    let height = (rows - first).min(GROUP);
    let within = number % (GROUP * columns);
    [(first + within % height) * R, within / height * C]
}

/// A tile of `a @ b`, in f32. Without `IEEE`, f32 operands are rounded to TF32.
pub fn product<T: Triton, D: Float, const R: i32, const C: i32, const DEPTH: i32, const IEEE: bool>(
    [row, column]: [i32; 2],
    a: T::Pointer<D>,
    b: T::Pointer<D>,
    (m, n, k): (i32, i32, i32),
    a_strides: [i32; 2],
    b_strides: [i32; 2],
) -> T::Tensor<f32> {
    let a_tiles = T::make_tensor_descriptor(a, &[m, k], &a_strides, &[R, DEPTH]);
    let b_tiles = T::make_tensor_descriptor(b, &[k, n], &b_strides, &[DEPTH, C]);
    let mut sum = T::zeros::<f32>(&[R, C]);
    for step in 0..T::cdiv(k, DEPTH) {
        let left = T::load_tensor_descriptor(a_tiles, &[row, step * DEPTH]);
        let right = T::load_tensor_descriptor(b_tiles, &[step * DEPTH, column]);
        sum = if IEEE {
            // Summing each step apart keeps the error of a long sum low. A plain `+` would be folded into the dot.
            T::fma(T::dot::<D, f32>(left, right, None, InputPrecision::IEEE), 1.0, sum)
        } else {
            T::dot(left, right, Some(sum), InputPrecision::TF32Rounded)
        };
    }
    sum
}

/// Elements of a vector, as a row in f32.
pub fn row_of<T: Triton, D: Float, const C: i32>(vector: T::Pointer<D>, start: i32, n: i32) -> T::Tensor<f32> {
    let at = T::arange(0, C) + start;
    T::expand_dims(T::load(vector + at, Some(at < n)).cast::<f32>(), 0)
}

/// A tile of a contiguous `m` x `n` matrix, in f32.
pub fn load<T: Triton, D: Float, const R: i32, const C: i32>(
    matrix: T::Pointer<D>,
    (m, n): (i32, i32),
    corner: [i32; 2],
) -> T::Tensor<f32> {
    let tiles = T::make_tensor_descriptor(matrix, &[m, n], &[n, 1], &[R, C]);
    T::load_tensor_descriptor(tiles, &corner).cast::<f32>()
}

/// Rounds a tile, and writes it into a contiguous `m` x `n` matrix.
pub fn store<T: Triton, D: Float, const R: i32, const C: i32>(
    matrix: T::Pointer<D>,
    (m, n): (i32, i32),
    corner: [i32; 2],
    tile: T::Tensor<f32>,
) {
    let tiles = T::make_tensor_descriptor(matrix, &[m, n], &[n, 1], &[R, C]);
    T::store_tensor_descriptor(tiles, &corner, tile.cast::<D>());
}
