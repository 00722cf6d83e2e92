//! Biases and their gradients. Every sum is taken in f32 and in a fixed order.

/// `y = x + bias`, where memory runs through the channels again and again, `run` elements to each.
#[kernel]
#[launch(grid = [cdiv(size, BLOCK)])]
pub fn add_bias<T: Triton, D: Float, const BLOCK: i32>(
    x: T::Pointer<D>,
    bias: T::Pointer<D>,
    y: T::Pointer<D>,
    size: i64,
    channels: u32,
    run: u32,
) {
    let start = T::program_id(Axis::X) as i64 * BLOCK as i64;
    // With no mask, a whole block moves as vectors whatever `size` divides by.
    if size - start >= BLOCK as i64 {
        add_to_block::<T, D, BLOCK>(x, bias, y, start, channels, run, None);
    } else {
        let live = T::arange(0, BLOCK) < (size - start) as i32;
        add_to_block::<T, D, BLOCK>(x, bias, y, start, channels, run, Some(live));
    }
}

fn add_to_block<T: Triton, D: Float, const BLOCK: i32>(
    x: T::Pointer<D>,
    bias: T::Pointer<D>,
    y: T::Pointer<D>,
    start: i64,
    channels: u32,
    run: u32,
    live: Option<T::BoolTensor>,
) {
    let lanes = T::arange(0, BLOCK);
    // The divisions run while this load is under way. Only the block's start is divided in 64 bits.
    let values = T::load(x + start + lanes, live);
    let runs = start as u64 / run as u64;
    let into_run = (start as u64 - runs * run as u64) as u32;
    let channel = ((runs % channels as u64) as u32 + (into_run + lanes as u32) / run) % channels;
    let sum = values.cast::<f32>() + T::load(bias + channel).cast::<f32>();
    T::store(y + start + lanes, sum.cast::<D>(), live);
}

/// Row `i` of `sums` gets the column sums of the `i`th band of `x`, or with `ADD` has them added.
/// A band has `steps * ROWS` rows.
#[kernel]
#[launch(grid = [cdiv(columns, COLUMNS), bands], num_warps = 8)]
pub fn column_sums<T: Triton, D: Float, S: Float, const ADD: bool, const ROWS: i32, const COLUMNS: i32>(
    x: T::Pointer<D>,
    sums: T::Pointer<S>,
    rows: i32,
    columns: i32,
    down: i32,
    across: i32,
    bands: i32,
    steps: i32,
) {
    let (left, band) = (T::program_id(Axis::X) * COLUMNS, T::program_id(Axis::Y));
    let tiles = T::make_tensor_descriptor(x, &[rows, columns], &[down, across], &[ROWS, COLUMNS]);
    let mut partial = T::zeros::<f32>(&[ROWS, COLUMNS]);
    for step in 0..steps {
        partial += T::load_tensor_descriptor(tiles, &[(band * steps + step) * ROWS, left]).cast::<f32>();
    }
    let column = left + T::arange(0, COLUMNS);
    let target = sums + (band as i64 * columns as i64 + column as i64);
    let mut total = T::sum(partial, Some(0));
    if ADD {
        total += T::load(target, Some(column < columns)).cast::<f32>();
    }
    T::store(target, total.cast::<S>(), Some(column < columns));
}

/// With `ONCE`, what it loads is the first to leave the cache, and does not push out what may be read again.
fn load_as_f32<T: Triton, D: Float, const ONCE: bool>(
    at: T::Tensor<T::Pointer<D>>,
    live: T::BoolTensor,
) -> T::Tensor<f32> {
    let evict = if ONCE { Some(EvictionPolicy::EvictFirst) } else { None };
    T::load(at, Some(live), None, &[], None, None, evict).cast::<f32>()
}

/// The sum of each `BLOCK` elements of each row of a contiguous matrix.
#[kernel]
#[launch(grid = [rows * blocks])]
pub fn block_sums<T: Triton, D: Float, const ONCE: bool, const BLOCK: i32>(
    x: T::Pointer<D>,
    sums: T::Pointer<f32>,
    rows: i32,
    columns: i32,
    blocks: u32,
) {
    let (number, lanes) = (T::program_id(Axis::X), T::arange(0, BLOCK));
    let row = (number as u32 / blocks) as i32;
    let left = (number - row * blocks as i32) * BLOCK;
    let block = load_as_f32::<T, D, ONCE>(x + row as i64 * columns as i64 + left + lanes, lanes < columns - left);
    T::store(sums + number, T::sum(block));
}

/// Sums a contiguous `batch` x `channels` x `run` tensor over its first and last axes. `run` is at most `COLUMNS`.
#[kernel]
#[launch(grid = [channels])]
pub fn channel_sums<T: Triton, D: Float, S: Float, const ONCE: bool, const ROWS: i32, const COLUMNS: i32>(
    x: T::Pointer<D>,
    sums: T::Pointer<S>,
    batch: i32,
    channels: i32,
    run: i32,
) {
    let (channel, image) = (T::program_id(Axis::X), channels as i64 * run as i64);
    let (high, wide) = (T::expand_dims(T::arange(0, ROWS), 1), T::expand_dims(T::arange(0, COLUMNS), 0));
    let tile = x + channel as i64 * run as i64 + high as i64 * image + wide;
    let mut partial = load_as_f32::<T, D, ONCE>(tile, (high < batch) & (wide < run));
    for step in 1..T::cdiv(batch, ROWS) {
        let top = step * ROWS;
        partial += load_as_f32::<T, D, ONCE>(tile + top as i64 * image, (high < batch - top) & (wide < run));
    }
    T::store(sums + channel, T::sum(T::sum(partial, Some(0))) as S);
}
