//! Biases and their gradients. Every sum is taken in f32 and in a fixed order.

const BLOCK: i32 = 1024;
const ROWS: i32 = 256;
const COLUMNS: i32 = 16;

/// `y = x + bias`, for contiguous `batch` x `channels` x `run` tensors.
#[kernel]
#[launch(grid = [batch * channels])]
#[differentiable(inputs = [bias], outputs = [y], overwrite = true)]
pub fn add_bias<T: Triton, D: Float>(
    x: T::Pointer<D>,
    bias: T::Pointer<D>,
    y: T::Pointer<D>,
    batch: i32,
    channels: i32,
    run: i32,
) {
    let plane = T::program_id(Axis::X);
    let (start, shift) = (plane as i64 * run as i64, T::load(bias + plane % channels).cast::<f32>());
    for step in 0..T::cdiv(run, BLOCK) {
        let at = step * BLOCK + T::arange(0, BLOCK);
        let sum = T::load(x + start + at, Some(at < run)).cast::<f32>() + shift;
        T::store(y + start + at, sum.cast::<D>(), Some(at < run));
    }
}

/// `y = x + bias`, for contiguous matrices.
#[kernel]
#[launch(grid = [cdiv(rows, 16) * cdiv(columns, 64)])]
pub fn add_row<T: Triton, D: Float>(x: T::Pointer<D>, bias: T::Pointer<D>, y: T::Pointer<D>, rows: i32, columns: i32) {
    let (number, wide) = (T::program_id(Axis::X), T::cdiv(columns, 64));
    let row = T::expand_dims(number / wide * 16 + T::arange(0, 16), 1);
    let column = T::expand_dims(number % wide * 64 + T::arange(0, 64), 0);
    let (at, live) = (row as i64 * columns as i64 + column as i64, (row < rows) & (column < columns));
    let sum = T::load(x + at, Some(live)).cast::<f32>() + T::load(bias + column, Some(column < columns)).cast::<f32>();
    T::store(y + at, sum.cast::<D>(), Some(live));
}

/// With `ADD`, they are added to what `sums` holds.
#[kernel]
#[launch(grid = [cdiv(columns, COLUMNS)])]
pub fn column_sums<T: Triton, D: Float, S: Float, const ADD: bool = false>(
    x: T::Pointer<D>,
    sums: T::Pointer<S>,
    rows: i32,
    columns: i32,
    down: i32,
    across: i32,
) {
    let left = T::program_id(Axis::X) * COLUMNS;
    let tiles = T::make_tensor_descriptor(x, &[rows, columns], &[down, across], &[ROWS, COLUMNS]);
    let mut partial = T::zeros::<f32>(&[ROWS, COLUMNS]);
    for step in 0..T::cdiv(rows, ROWS) {
        partial += T::load_tensor_descriptor(tiles, &[step * ROWS, left]).cast::<f32>();
    }
    let column = left + T::arange(0, COLUMNS);
    let mut total = T::sum(partial, Some(0));
    if ADD {
        total += T::load(sums + column, Some(column < columns)).cast::<f32>();
    }
    T::store(sums + column, total.cast::<S>(), Some(column < columns));
}
