//! Newton-Schulz on a stack of bf16 matrices that are `height` x `width` each, padded with zeros to whole tiles.
//!
//! The matrices are never divided by their norms. Each has a scale instead, which its Gram matrix takes in.
//! An iteration is `x = (a I + b g + c g g) x`, where `g` is the scaled `x x^T`.

mod tiles;

use tiles::{COLUMNS, ROWS};

/// The symmetric products keep these tiles, which are faster than the optimiser's.
const TILE: i32 = 128;
const DEPTH: i32 = 64;

/// `out = a I + b (s x) (s x)^T`, where `s` is the matrix's scale.
#[kernel]
#[launch(grid = [(height / TILE) * (height / TILE + 1) / 2, count], num_warps = 8)]
pub fn gram<T: Triton>(
    x: T::Pointer<bf16>,
    scales: T::Pointer<f32>,
    out: T::Pointer<bf16>,
    count: i32,
    height: i32,
    width: i32,
    a: f32,
    b: f32,
) {
    let (sum, row, column) = times_transpose::<T>(x, count, height, width);
    let scale = T::load(scales + T::program_id(Axis::Y));
    store_mirrored::<T>(out, height, row, column, sum * scale * (scale * b), a);
}

/// `out = a I + b g + c g g`, for a symmetric `g`.
#[kernel]
#[launch(grid = [(height / TILE) * (height / TILE + 1) / 2, count], num_warps = 4)]
pub fn quadratic<T: Triton>(
    g: T::Pointer<bf16>,
    out: T::Pointer<bf16>,
    count: i32,
    height: i32,
    a: f32,
    b: f32,
    c: f32,
) {
    let (square, row, column) = times_transpose::<T>(g, count, height, height);
    let g_tiles = T::make_tensor_descriptor(g, &[count * height, height], &[height, 1], &[TILE, TILE]);
    let linear = T::load_tensor_descriptor(g_tiles, &[T::program_id(Axis::Y) * height + row, column]);
    store_mirrored::<T>(out, height, row, column, b * linear.cast::<f32>() + c * square, a);
}

/// `out = p x`, matrix by matrix.
#[kernel]
#[launch(grid = [cdiv(height, ROWS) * cdiv(width, COLUMNS), count])]
pub fn multiply<T: Triton>(
    p: T::Pointer<bf16>,
    x: T::Pointer<bf16>,
    out: T::Pointer<bf16>,
    count: i32,
    height: i32,
    width: i32,
) {
    let corner = tiles::corner::<T, ROWS, COLUMNS>(T::program_id(Axis::X), height, width);
    let top = T::program_id(Axis::Y) as i64 * height as i64;
    let sum = tiles::product::<T, bf16, ROWS, COLUMNS, DEPTH, false>(
        corner, p + top * height as i64, x + top * width as i64, (height, width, height), [height, 1], [width, 1],
    );
    tiles::store::<T, bf16, ROWS, COLUMNS>(out + top * width as i64, (height, width), corner, sum);
}

/// This program's tile of `x x^T`, on or below the diagonal, and the row and column at which it starts.
fn times_transpose<T: Triton>(
    x: T::Pointer<bf16>,
    count: i32,
    height: i32,
    width: i32,
) -> (T::Tensor<f32>, i32, i32) {
    // The triangle folds into a rectangle: row `r` and row `side - 1 - r` have `side + 1` tiles between them.
    let (number, side) = (T::program_id(Axis::X), height / TILE);
    let (r, at) = (number / (side + 1), number % (side + 1));
    let (i, j) = if at <= r { (r, at) } else { (side - 1 - r, side - at) };
    let top = T::program_id(Axis::Y) * height;
    let x_tiles = T::make_tensor_descriptor(x, &[count * height, width], &[width, 1], &[TILE, DEPTH]);
    let mut sum = T::zeros::<f32>(&[TILE, TILE]);
    for step in 0..width / DEPTH {
        let left = T::load_tensor_descriptor(x_tiles, &[top + i * TILE, step * DEPTH]);
        let right = T::load_tensor_descriptor(x_tiles, &[top + j * TILE, step * DEPTH]);
        sum = T::dot(left, T::trans(right), Some(sum), InputPrecision::TF32);
    }
    (sum, i * TILE, j * TILE)
}

/// Writes a tile of a symmetric matrix on both sides of the diagonal, and adds `shift` along the diagonal.
fn store_mirrored<T: Triton>(
    out: T::Pointer<bf16>,
    height: i32,
    row: i32,
    column: i32,
    tile: T::Tensor<f32>,
    shift: f32,
) {
    let rows = T::expand_dims(row + T::arange(0, TILE), 1);
    let columns = T::expand_dims(column + T::arange(0, TILE), 0);
    let shifted = T::where_(rows == columns, tile + shift, tile).cast::<bf16>();
    let matrix = out + T::program_id(Axis::Y) as i64 * height as i64 * height as i64;
    T::store(matrix + (rows as i64 * height as i64 + columns as i64), shifted);
    if row != column {
        T::store(matrix + (columns as i64 * height as i64 + rows as i64), shifted);
    }
}
